//! The dashboard: pages made on the server, which escapes all text. Its one script loads a page again when something
//! happens, and sends its forms to the API.

mod artifact;
mod feature;
mod figures;
mod overview;
mod parts;
mod step;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Form, Router};
use maud::{DOCTYPE, Markup, html};
use nachtwerk_engine::Error;
use nachtwerk_engine::operator::Operator;
use serde::Deserialize;

use crate::App;
use crate::access::Refusal;

const ASSETS: [(&str, &str, &str); 3] = [
    ("/assets/style.css", "text/css", include_str!("../../assets/style.css")),
    ("/assets/live.js", "text/javascript", include_str!("../../assets/live.js")),
    ("/assets/moon.svg", "image/svg+xml", include_str!("../../assets/moon.svg")),
];
const PLACES: [(&str, &str); 5] =
    [("/", "Overview"), ("/features", "Features"), ("/figures", "Figures"), ("/actions", "Log"), ("/submit", "Submit")];

type Page = Result<Markup, Trouble>;

struct Trouble(Refusal);

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Trouble {
    fn into_response(self) -> Response {
        let Refusal(status, why) = self.0;
        let title = status.canonical_reason().unwrap_or_default();
        (
            status,
            frame(
                None,
                "",
                title,
                html! { h1 { (title) } p.sentence { (why) "." } p { a href="/" { "To the overview" } } },
            ),
        )
            .into_response()
    }
}

pub fn routes() -> Router<App> {
    let asset = |router: Router<App>, (path, kind, text)| {
        router.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }))
    };
    ASSETS
        .into_iter()
        .fold(Router::new(), asset)
        .route("/", get(overview::since_yesterday))
        .route("/features", get(overview::list))
        .route("/submit", get(overview::submit))
        .route("/actions", get(overview::actions))
        .route("/figures", get(figures::page))
        .route("/features/{feature}", get(feature::criteria))
        .route("/features/{feature}/{tab}", get(feature::tab))
        .route("/features/{feature}/steps/{step}", get(step::page))
        .route("/signin", get(ask).post(sign_in))
        .route("/signout", post(sign_out))
        .fallback(async || Refusal(StatusCode::NOT_FOUND, "there is no such page or route; see /openapi.json".into()))
}

fn frame(me: Option<&Operator>, place: &str, title: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Nachtwerk" }
                link rel="icon" href="/assets/moon.svg";
                link rel="stylesheet" href="/assets/style.css";
                @if me.is_some() { script src="/assets/live.js" defer {} }
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                header {
                    a.brand href="/" { img src="/assets/moon.svg" alt="" width="20" height="20"; "Nachtwerk" }
                    @if let Some(me) = me {
                        nav aria-label="Main" {
                            @for (path, name) in PLACES.into_iter().filter(|it| me.may_act || it.0 != "/submit") {
                                a href=(path) aria-current=[(path == place).then_some("page")] { (name) }
                            }
                        }
                        form.me method="post" action="/signout" {
                            span #live role="status" {}
                            button.quiet title={ "Signed in as " (me.name) } { "Sign out" }
                        }
                    }
                }
                main #main tabindex="-1" { (content) }
            }
        }
    }
}

#[derive(Deserialize)]
struct Secret {
    #[serde(default)]
    token: String,
}

/// Chat and mail programs fetch links for a preview, so a link is spent only by its button.
fn sign_in_form(link: &str, trouble: Option<&str>) -> Markup {
    let form = html! {
        form.card.narrow method="post" action="/signin" {
            h1 { "Sign in" }
            @if link.is_empty() {
                p { "Open the link that the daemon printed, or get a new one with " code { "nachtwerk token link" } "." }
                label { "Or paste a token" input name="token" type="password" autocomplete="off" required; }
            } @else {
                p { "This browser then stays signed in for 30 days." }
                input name="token" type="hidden" value=(link);
            }
            @if let Some(trouble) = trouble { p.error role="alert" { (trouble) } }
            button.primary autofocus[!link.is_empty()] { "Sign in" }
        }
    };
    frame(None, "", "Sign in", form)
}

async fn ask(Query(Secret { token }): Query<Secret>) -> Markup {
    sign_in_form(&token, None)
}

async fn sign_in(State(app): State<App>, Form(Secret { token }): Form<Secret>) -> Result<Response, Trouble> {
    let token = app.factory.redeem(token.trim()).await?.unwrap_or(token.trim().to_owned());
    let trouble = "That link has been used or is over 15 minutes old, or that token is not known.";
    Ok(match app.factory.authenticate(&token).await? {
        Some(_) => (app.cookie(&token), Redirect::to("/")).into_response(),
        None => (StatusCode::UNAUTHORIZED, sign_in_form("", Some(trouble))).into_response(),
    })
}

async fn sign_out(State(app): State<App>, headers: HeaderMap) -> Result<Response, Trouble> {
    app.factory.sign_out(app.secret(&headers).unwrap_or_default()).await?;
    Ok((app.cookie(""), Redirect::to("/signin")).into_response())
}
