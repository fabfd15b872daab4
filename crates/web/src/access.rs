//! Who is asking. Every request needs a token, in a header or a cookie, and must be meant for this host. A browser sends
//! its cookie for any site that asks, so a request with one can change something only if it comes from our own pages.

use axum::Json;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use nachtwerk_engine::Error;
use nachtwerk_engine::operator::Operator;
use serde_json::json;

use crate::App;

const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; \
         base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Refusal(pub StatusCode, pub String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Missing(_) => StatusCode::NOT_FOUND,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::Illegal { .. } => StatusCode::CONFLICT,
            _ if error.is_conflict() => StatusCode::CONFLICT,
            _ if error.is_bad_input() => StatusCode::BAD_REQUEST,
            _ => {
                tracing::error!("a request failed: {error}");
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

impl App {
    /// Cookies know no ports, and one machine can have several factories.
    fn cookie_name(&self) -> String {
        format!("nachtwerk-{}", self.address.port())
    }

    /// An empty token signs out.
    pub fn cookie(&self, token: &str) -> [(header::HeaderName, String); 1] {
        let is_tls = self.factory.config().url.as_ref().is_some_and(|url| url.starts_with("https://"));
        let (age, secure) = (if token.is_empty() { 0 } else { 30 * 86_400 }, if is_tls { "; Secure" } else { "" });
        [(
            header::SET_COOKIE,
            format!("{}={token}; Path=/; HttpOnly; SameSite=Lax; Max-Age={age}{secure}", self.cookie_name()),
        )]
    }

    fn public_host(&self) -> Option<String> {
        Some(self.factory.config().url.as_ref()?.split('/').nth(2)?.to_lowercase())
    }

    /// A stranger's page can get its own name pointed at this machine, but not an address or our name.
    fn is_ours(&self, host: &str) -> bool {
        let name =
            host.parse::<Authority>().map(|it| it.host().trim_matches(['[', ']']).to_lowercase()).unwrap_or_default();
        name == "localhost"
            || name.parse::<std::net::IpAddr>().is_ok()
            || self.public_host() == Some(host.to_lowercase())
    }

    pub fn secret<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        let name = self.cookie_name() + "=";
        // Other programs on this host set cookies too, with any bytes in them.
        let pairs = headers.get_all(header::COOKIE).iter().flat_map(|all| all.as_bytes().split(|byte| *byte == b';'));
        bearer(headers)
            .or(pairs.filter_map(|pair| str::from_utf8(pair).ok()).find_map(|pair| pair.trim().strip_prefix(&name)))
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

pub async fn guard(State(app): State<App>, request: Request, next: Next) -> Response {
    let (headers, is_safe) = (request.headers(), request.method().is_safe());
    let host = text(headers, header::HOST).unwrap_or_default();
    let origin = text(headers, header::ORIGIN).map(|origin| origin.split_once("://").map_or(origin, |(_, host)| host));
    let is_own_page = origin.is_some_and(|origin| origin == host || app.public_host().as_deref() == Some(origin));
    let is_browser = bearer(headers).is_none() && (origin.is_some() || headers.contains_key(header::COOKIE));
    let mut response = if !app.is_ours(host) {
        Refusal(StatusCode::MISDIRECTED_REQUEST, "this is not the factory's name; set `url` in nachtwerk.toml".into())
            .into_response()
    } else if !is_safe && is_browser && !is_own_page {
        Refusal(StatusCode::FORBIDDEN, "this request comes from another site; send a token in `Authorization`".into())
            .into_response()
    } else {
        next.run(request).await
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

pub struct SignedIn(pub Operator);

impl FromRequestParts<App> for SignedIn {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let is_page = !parts.uri.path().starts_with("/api/") && parts.uri.path() != "/metrics";
        match app.factory.authenticate(app.secret(&parts.headers).unwrap_or_default()).await {
            Ok(Some(operator)) => Ok(Self(operator)),
            Ok(None) if is_page => Err(Redirect::to("/signin").into_response()),
            Ok(None) => {
                let why = "send `Authorization: Bearer TOKEN`; `nachtwerk token create NAME` makes one";
                Err(([(header::WWW_AUTHENTICATE, "Bearer")], Refusal(StatusCode::UNAUTHORIZED, why.into()))
                    .into_response())
            }
            Err(error) => Err(Refusal::from(error).into_response()),
        }
    }
}
