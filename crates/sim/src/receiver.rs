//! Keeps every notice that is posted to it: as a webhook at `/hook`, as Slack at `/slack`, and as ntfy at its root.

use std::io;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::routing::post;
use serde_json::Value;

use crate::{Failure, Server, Shared, handle};

pub type Receiver = Server<Vec<Received>>;

#[derive(Clone, Debug)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    /// As it was sent, which is what a signature is about.
    pub raw: String,
    pub body: Value,
}

pub async fn start() -> io::Result<Receiver> {
    Server::serve(Vec::new(), Router::new().fallback(post(receive))).await
}

async fn receive(
    State(shared): State<Shared<Vec<Received>>>,
    uri: Uri,
    headers: HeaderMap,
    raw: String,
) -> Result<&'static str, Failure> {
    handle(&shared, |received| read(uri.path(), headers, raw).map(|notice| received.push(notice)).map(|()| "ok"))
}

pub(crate) fn read(path: &str, headers: HeaderMap, raw: String) -> Result<Received, Failure> {
    let body: Value = serde_json::from_str(&raw).unwrap_or_default();
    let fits = |key: &str, most: usize| body[key].as_str().is_some_and(|text| (1..=most).contains(&text.len()));
    let is_valid = match path {
        "/slack" => fits("text", 40_000),
        "/" | "" => fits("topic", 64) && fits("message", 4096),
        _ => body.is_object(),
    };
    is_valid.then(|| Received { path: path.to_owned(), headers, raw, body }).ok_or(Failure::new(400, "invalid_payload"))
}
