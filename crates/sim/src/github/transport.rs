//! What all requests have in common: signing in, ETags, paging, lost replies, and git over HTTP.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::process::{Command, Stdio};

use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Exchange, Repository};
use crate::{Failure, Shared, handle};

pub type Parameters = HashMap<String, String>;

pub fn refusal(status: u16, message: &str) -> Failure {
    Failure::new(status, json!({ "message": message }))
}

fn header<'a>(parts: &'a Parts, name: &str) -> &'a str {
    parts.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub(crate) fn credential(parts: &Parts) -> &str {
    header(parts, "authorization").split(' ').nth(1).unwrap_or_default()
}

pub async fn serve(State(shared): State<Shared<Repository>>, parts: Parts, body: Bytes) -> Result<Response, Failure> {
    if let Some((_, path)) = parts.uri.path().split_once(".git/") {
        let repository = &shared.borrow().now;
        if credential(&parts) != BASE64_STANDARD.encode(format!("x-access-token:{}", repository.token)) {
            return Err(refusal(401, "Bad credentials").with("www-authenticate", "Basic realm=\"GitHub\""));
        }
        return repository.serve_git(&parts, path, &body).ok_or(refusal(500, "git failed"));
    }
    // That is where GitHub Enterprise Server has its API.
    handle(&shared, |repository| repository.respond(&parts, parts.uri.path().trim_start_matches("/api/v3"), &body))
}

/// Its signature is not checked.
fn is_fresh_jwt(token: &str) -> bool {
    let part = |n| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(n)?).ok()?).ok();
    let (head, claims, now) = (part(0).unwrap_or_default(), part(1).unwrap_or_default(), Timestamp::now().as_second());
    head["alg"] == "RS256"
        && claims["iat"].as_i64() <= Some(now)
        && (Some(now)..=Some(now + 600)).contains(&claims["exp"].as_i64())
}

impl Repository {
    pub(crate) fn respond(&mut self, parts: &Parts, path: &str, body: &[u8]) -> Result<Response, Failure> {
        let (method, credential) = (&parts.method, credential(parts));
        let Query(query) = Query::<Parameters>::try_from_uri(&parts.uri).unwrap_or_default();
        if let Some(job) = path.strip_prefix("/logs/") {
            return Ok(self.log(job).into_response());
        } else if header(parts, "user-agent").is_empty() {
            return Err(Failure::new(403, "Please make sure your request has a User-Agent header"));
        } else if !if path.contains("/installation") { is_fresh_jwt(credential) } else { credential == self.token } {
            return Err(refusal(401, "Bad credentials"));
        }
        if let Some(refusal) = self.refusal.take_if(|_| *method != Method::GET) {
            return Err(refusal);
        }
        self.follow_branches();
        let (mut status, mut reply) =
            self.answer(method.as_str(), path, &query, serde_json::from_slice(body).unwrap_or_default())?;
        let has_more = self.turn_page(&mut reply, &query);
        let tag = format!("W/\"{:x}\"", BuildHasherDefault::<DefaultHasher>::default().hash_one(reply.to_string()));
        if *method == Method::GET && header(parts, "if-none-match") == tag {
            status = 304;
        }
        self.exchanges.push(Exchange { method: method.to_string(), path: path.into(), status, reply: reply.clone() });
        if *method != Method::GET && self.replies_to_lose > 0 {
            self.replies_to_lose -= 1;
            return Err(Failure::new(502, "<html><h1>502 Bad Gateway</h1></html>"));
        }
        let link = has_more.then(|| ("link", "<https://api.github.simulated.invalid/next>; rel=\"next\"".to_owned()));
        let location =
            reply.as_str().map(|place| ("location", format!("{}{place}", parts.uri.path().trim_end_matches(path))));
        let headers =
            [("etag", tag), ("content-type", "application/json".into())].into_iter().chain(link).chain(location);
        let text = if status < 300 { reply.to_string() } else { String::new() };
        Ok((StatusCode::from_u16(status).unwrap_or_default(), AppendHeaders(headers), text).into_response())
    }

    /// Cuts a list down to the page that is asked for. Returns whether another follows.
    fn turn_page(&self, reply: &mut Value, query: &Parameters) -> bool {
        let key = ["check_runs", "statuses"].into_iter().find(|key| reply.get(key).is_some());
        let Some(items) = (if let Some(key) = key { &mut reply[key] } else { reply }).as_array_mut() else {
            return false;
        };
        let number =
            |name: &str, usual: usize| query.get(name).and_then(|text| text.parse().ok()).unwrap_or(usual).max(1);
        let size = number("per_page", 30).min(100);
        let start = ((number("page", 1) - 1) * size).saturating_sub(self.shifts_pages.into());
        let has_more = items.len() > start + size;
        *items = items.drain(..).skip(start).take(size).collect();
        has_more
    }

    pub(crate) fn serve_git(
        &self,
        Parts { method, uri, headers, .. }: &Parts,
        path: &str,
        body: &[u8],
    ) -> Option<Response> {
        let mut backend = Command::new("git");
        backend
            .arg("http-backend")
            .env("GIT_PROJECT_ROOT", &self.git)
            .env("GIT_HTTP_EXPORT_ALL", "1")
            .env("REMOTE_USER", "app");
        backend
            .env("REQUEST_METHOD", method.as_str())
            .env("PATH_INFO", format!("/{path}"))
            .env("QUERY_STRING", uri.query().unwrap_or_default());
        for (variable, name) in [
            ("CONTENT_TYPE", "content-type"),
            ("HTTP_CONTENT_ENCODING", "content-encoding"),
            ("GIT_PROTOCOL", "git-protocol"),
        ] {
            backend.envs(headers.get(name).and_then(|value| Some((variable, value.to_str().ok()?))));
        }
        let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        child.stdin.take()?.write_all(body).ok()?;
        let output = child.wait_with_output().ok()?.stdout;
        let (head, rest) = output.split_at(output.windows(4).position(|it| it == b"\r\n\r\n")? + 4);
        let kind = str::from_utf8(head).ok()?.lines().find_map(|line| line.strip_prefix("Content-Type: "))?;
        Some(([("content-type", kind.to_owned())], rest.to_vec()).into_response())
    }
}
