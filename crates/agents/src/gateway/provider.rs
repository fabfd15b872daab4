//! The model proxy. It adds the key, retries what may pass, and writes each call to the ledger before the agent
//! sees the reply.

use std::error::Error as _;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use nachtwerk_core::budget::Usage;
use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_core::text::line;
use secrecy::ExposeSecret;
use serde_json::{Map, Value, json};
use tracing::Instrument;

use super::{MAX_BODY, OVER};
use crate::model::read_reply;
use crate::session::Session;
use crate::{Api, Model};

/// The headers that are passed on, since they say how the body is to be read.
const PASSED_ON: [&str; 2] = ["anthropic-beta", "x-openai-internal-codex-responses-lite"];
const ATTEMPTS: u32 = 5;
/// A provider that asks for a longer pause ends the attempt, which frees the slot.
const MAX_PAUSE: Duration = Duration::from_mins(5);

/// It follows no redirect, which would take the key along.
static CLIENT: LazyLock<reqwest::Result<reqwest::Client>> = LazyLock::new(|| {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(30))
        .read_timeout(Duration::from_mins(10))
        .build()
});

struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: String,
}

pub async fn forward(
    State(session): State<Arc<Session>>,
    headers: HeaderMap,
    Json(request): Json<Map<String, Value>>,
) -> Response {
    let response = answer(session.clone(), headers, request).await;
    session.was_refused.store(response.status().is_client_error(), Ordering::Relaxed);
    response
}

async fn answer(session: Arc<Session>, headers: HeaderMap, mut request: Map<String, Value>) -> Response {
    let model = &session.assignment.model;
    if let Some(why) = reaches_outside(&request) {
        return refuse(why);
    }
    request.insert("model".into(), model.name.clone().into());
    if model.api == Api::OpenAiCompatible && request.get("stream") == Some(&Value::Bool(true)) {
        request.insert("stream_options".into(), json!({ "include_usage": true }));
    }
    // Nobody reads summaries of reasoning, and OpenAI refuses them to organisations that it has not verified.
    if let Some(Value::Object(reasoning)) = request.get_mut("reasoning") {
        reasoning.remove("summary");
    }
    // A task of its own, so that the call is charged even if the agent hangs up.
    let span = session.span.clone();
    let call = async move {
        call(&session, Value::Object(request).to_string(), &headers).await.unwrap_or_else(|halt| {
            let _ = session.meter.halt.set(halt);
            refuse(OVER)
        })
    };
    tokio::spawn(call.instrument(span)).await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
}

fn refuse(why: &str) -> Response {
    let error = json!({ "type": "error", "error": { "type": "invalid_request_error", "message": why } });
    (StatusCode::BAD_REQUEST, Json(error)).into_response()
}

/// Providers can browse and call servers on a request's behalf, which would be a way around the sandbox.
fn reaches_outside(request: &Map<String, Value>) -> Option<&'static str> {
    fn fetches(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(fetches),
            Value::Object(part) => part.iter().any(|(key, value)| match key.as_str() {
                "url" | "image_url" | "file_url" if value.is_string() => {
                    !value.as_str().is_some_and(|url| url.starts_with("data:"))
                }
                "content" | "source" | "image_url" | "output" => fetches(value),
                _ => false,
            }),
            _ => false,
        }
    }
    let inputs = request.get("input").and_then(Value::as_array).into_iter().flatten().map(|item| &item["tools"]);
    let tools = inputs.chain(request.get("tools")).filter_map(Value::as_array).flatten();
    fn is_local(tool: &Value) -> bool {
        match tool["type"].as_str() {
            Some("namespace") => tool["tools"].as_array().into_iter().flatten().all(is_local),
            kind => matches!(kind, None | Some("function" | "custom" | "tool_search")),
        }
    }
    let hosted = !tools.into_iter().all(is_local);
    if hosted
        || ["mcp_servers", "web_search_options", "plugins", "search_parameters"]
            .iter()
            .any(|key| request.contains_key(*key))
    {
        return Some("tools that run at the provider are not available");
    }
    let linked = ["messages", "input"].iter().filter_map(|key| request.get(*key)).any(fetches);
    linked.then_some("content must be sent inline, not by address")
}

async fn call(session: &Session, request: String, headers: &HeaderMap) -> Result<Response, Halt> {
    let (assignment, meter) = (&session.assignment, &session.meter);
    let model = &assignment.model;
    let _place = meter.in_flight.acquire().await;
    if session.has_ended() {
        return Ok(refuse(OVER));
    }
    meter.admit(assignment).await?;
    let mut attempt = 1;
    loop {
        let (trouble, asked_pause) = match send(model, &request, headers).await {
            Err(why) => (format!("cannot be reached: {why}"), None),
            Ok(reply) => {
                let reading = read_reply(model.api, &reply.body);
                // A server that reports no usage must not be free of the token limits.
                let guess =
                    Usage { input: request.len() as u64 / 3, output: reply.body.len() as u64 / 30, ..Usage::default() };
                let answered = reply.status.is_success() && reading.error.is_none();
                if let Some(usage) = reading.usage.or(answered.then_some(guess)) {
                    meter.charge(assignment, usage).await?;
                }
                let said =
                    format!("answered {}: {}", reply.status, line(reading.error.as_ref().unwrap_or(&reply.body), 400));
                match reply.status.as_u16() {
                    200..300 if answered => return Ok(pass_on(reply)),
                    200..300
                        if ["context_length", "invalid_request", "too long"].iter().any(|sign| said.contains(sign)) =>
                    {
                        return Ok(refuse(&said));
                    }
                    // The agent may be able to mend these, by sending less.
                    400 | 413 | 422 => return Ok(pass_on(reply)),
                    200..300 | 408 | 409 | 429 | 500.. if !reply.body.contains("insufficient_quota") => (
                        said,
                        reply
                            .headers
                            .get(header::RETRY_AFTER)
                            .and_then(|v| v.to_str().ok()?.parse().ok())
                            .map(Duration::from_secs),
                    ),
                    _ => {
                        let advice = "Check the provider's key, address and credit, and the model's name.";
                        return Err(Halt::Stop(Stop::Environment(format!(
                            "The provider of {} {said}\n{advice}",
                            model.name
                        ))));
                    }
                }
            }
        };
        let trouble = format!("The provider of {} {trouble}", model.name);
        let pause = asked_pause.unwrap_or(assignment.patience * (1 << (attempt - 1)));
        if attempt == ATTEMPTS || pause > MAX_PAUSE || session.has_ended() {
            return Err(Halt::Fault { cause: trouble, wait: asked_pause.unwrap_or_default().as_secs() });
        }
        tracing::warn!("{trouble}; trying again in {pause:.0?}");
        tokio::time::sleep(pause).await;
        if session.has_ended() {
            return Ok(refuse(OVER));
        }
        attempt += 1;
    }
}

fn pass_on(mut reply: Reply) -> Response {
    let kind = reply.headers.remove(header::CONTENT_TYPE).map(|kind| [(header::CONTENT_TYPE, kind)]);
    (reply.status, kind, reply.body).into_response()
}

/// Reads a streamed reply to its end too: nobody watches it, and only a whole reply can be retried.
async fn send(model: &Model, body: &str, headers: &HeaderMap) -> Result<Reply, String> {
    let describe = |error: &reqwest::Error| {
        std::iter::successors(error.source(), |&cause| cause.source())
            .last()
            .map_or("the request failed".into(), |c| c.to_string())
    };
    let client = CLIENT.as_ref().map_err(describe)?;
    let mut request =
        client.post(model.endpoint()).header(header::CONTENT_TYPE, "application/json").body(body.to_owned());
    for (name, value) in headers.iter().filter(|(name, _)| PASSED_ON.contains(&name.as_str())) {
        request = request.header(name, value);
    }
    let key = model.key.as_ref().map(ExposeSecret::expose_secret);
    request = match (model.api, key) {
        (Api::Anthropic, key) => {
            request.header("anthropic-version", "2023-06-01").header("x-api-key", key.unwrap_or_default())
        }
        (_, Some(key)) => request.bearer_auth(key),
        (_, None) => request,
    };
    let mut response = request.send().await.map_err(|error| describe(&error))?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| describe(&error))? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY {
            return Err(format!("its reply is larger than {} MiB", MAX_BODY >> 20));
        }
    }
    let mut body = String::from_utf8_lossy(&body).into_owned();
    // Some providers quote the key in an error.
    if let Some(key) = key.filter(|_| !response.status().is_success()) {
        body = body.replace(key, "[key]");
    }
    Ok(Reply { status: response.status(), headers: response.headers().clone(), body })
}
