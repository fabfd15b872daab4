//! The HTTP API under `/api/v1`, and its description.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, RawPathParams, RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use nachtwerk_engine::Factory;
use nachtwerk_engine::operator::News;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::App;
use crate::access::{Refusal, SignedIn};
use crate::operations::{ALL, Arguments, Operation};

/// A spec of the largest size fits, however it is escaped.
const MAX_BODY: usize = 16 << 20;
/// How soon a revoked token loses a stream on which nothing happens.
const RECHECK: Duration = Duration::from_secs(30);

pub fn routes() -> Router<App> {
    let add = |router: Router<App>, operation: &'static Operation| {
        let handler = move |SignedIn(me), path: RawPathParams, RawQuery(query): RawQuery, body: Bytes| async move {
            let arguments = arguments(operation, &path, query, &body)?;
            Ok::<_, Refusal>(([(header::CONTENT_TYPE, "application/json")], (operation.call)(me, arguments).await?))
        };
        router.route(&format!("/api/v1{}", operation.path), if operation.reads { get(handler) } else { post(handler) })
    };
    ALL.iter()
        .fold(Router::new(), add)
        .route("/api/v1/events", get(events))
        .route("/metrics", get(async |SignedIn(me)| me.metrics().await.map_err(Refusal::from)))
        .route("/openapi.json", get(async || Json(description())))
        .layer(DefaultBodyLimit::max(MAX_BODY))
}

fn arguments(
    operation: &Operation,
    path: &RawPathParams,
    query: Option<String>,
    body: &[u8],
) -> Result<Arguments, Refusal> {
    if operation.reads {
        let own = serde_urlencoded::to_string(Vec::from_iter(path)).unwrap_or_default();
        return Ok(Arguments::Query(format!("{own}&{}", query.unwrap_or_default())));
    }
    let wrong = |error| Refusal(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {error}"));
    let mut fields: Map<_, _> = serde_json::from_slice(body).map_err(wrong)?;
    fields.extend(path.iter().map(|(name, value)| (name.to_owned(), value.into())));
    Ok(Arguments::Json(fields.into()))
}

pub async fn health(State(factory): State<Arc<Factory>>) -> (StatusCode, &'static str) {
    match factory.is_healthy().await {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the database does not answer\n"),
    }
}

async fn events(State(app): State<App>, SignedIn(me): SignedIn, headers: HeaderMap) -> Result<Response, Refusal> {
    let since = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let (feed, secret) = (me.feed(since).await?, Arc::<str>::from(app.secret(&headers).unwrap_or_default()));
    let start = stream::iter([Ok(Event::default().id(feed.since.to_string()))]);
    let stream = stream::unfold(feed, move |mut feed| {
        let (factory, secret) = (app.factory.clone(), secret.clone());
        async move {
            let news = tokio::time::timeout(RECHECK, feed.next()).await.ok().transpose().ok()?;
            factory.authenticate(&secret).await.ok()??;
            let event =
                |news: News| Event::default().id(news.at.as_millisecond().to_string()).data(json!(news).to_string());
            Some((Ok::<_, Infallible>(news.map_or_else(|| Event::default().comment(""), event)), feed))
        }
    });
    Ok(([("x-accel-buffering", "no")], Sse::new(start.chain(stream)).keep_alive(KeepAlive::default())).into_response())
}

fn description() -> Value {
    let settings = || SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let (mut inputs, mut outputs) = (
        settings().with(|it| it.inline_subschemas = true).into_generator(),
        settings().for_serialize().into_generator(),
    );
    let content = |kind: &str, schema: Value| json!({ kind: { "schema": schema } });
    let error = json!({ "type": "object", "required": ["error"], "properties": { "error": { "type": "string" } } });
    let refused =
        json!({ "description": "The cause, and what to do about it", "content": content("application/json", error) });
    let mut paths = json!({});
    for Operation { name, reads, path, about, input, output, .. } in ALL.iter() {
        let (mut input, mut parameters) = (input(&mut inputs).to_value(), Vec::new());
        let required = input["required"].as_array().cloned().unwrap_or_default();
        let is_in_path = |name: &str| path.contains(&format!("{{{name}}}"));
        for (name, schema) in
            input["properties"].as_object().into_iter().flatten().filter(|(name, _)| *reads || is_in_path(name))
        {
            let place = if is_in_path(name) { "path" } else { "query" };
            parameters.push(json!({ "name": name, "in": place, "required": required.contains(&json!(name)), "schema": without_null(schema) }));
        }
        let done =
            json!({ "description": "Done", "content": content("application/json", output(&mut outputs).to_value()) });
        let mut entry = json!({ "operationId": name, "summary": about, "parameters": parameters, "responses": { "200": done, "4XX": refused, "503": refused } });
        if !reads {
            input["properties"].as_object_mut().into_iter().for_each(|it| it.retain(|name, _| !is_in_path(name)));
            input["required"] =
                required.into_iter().filter(|name| !is_in_path(name.as_str().unwrap_or_default())).collect();
            entry["requestBody"] = json!({ "required": true, "content": content("application/json", input) });
        }
        paths[format!("/api/v1{path}")][if *reads { "get" } else { "post" }] = entry;
    }
    let stream = json!({ "description": "Each event's data", "content": content("text/event-stream", outputs.subschema_for::<News>().to_value()) });
    paths["/api/v1/events"]["get"] = json!({
        "operationId": "events",
        "summary": "Server-sent events. After `Last-Event-ID` nothing is missed, and the 30 seconds before it are repeated",
        "parameters": [{ "name": "Last-Event-ID", "in": "header", "schema": { "type": "string" } }],
        "responses": { "200": stream, "4XX": refused },
    });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Nachtwerk", "version": env!("CARGO_PKG_VERSION") },
        "security": [{ "token": [] }],
        "components": { "schemas": outputs.take_definitions(true), "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
        "paths": paths,
    })
}

/// A query has no null; a parameter is just left out.
fn without_null(schema: &Value) -> Value {
    let mut schema = schema.clone();
    for (key, null) in [("type", json!("null")), ("enum", Value::Null), ("anyOf", json!({ "type": "null" }))] {
        schema
            .get_mut(key)
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|items| items.retain(|item| *item != null));
    }
    schema
}
