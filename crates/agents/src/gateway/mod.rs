//! The gateway: an HTTP server on a sandbox's own loopback, served from the daemon.
//!
//! It offers the step's model under the provider's own paths, and our tools over MCP. Each agent has its own
//! socket and token, and both end with its sandbox.

mod meter;
mod provider;
mod tools;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub(crate) use meter::Meter;
pub(crate) use tools::{MAX_RESULT, tool};

use crate::session::Session;

/// The answer to whatever an agent asks after its end.
pub(crate) const OVER: &str = "the step is over";
/// The most that Anthropic accepts, and far more than a context holds.
const MAX_BODY: usize = 32 << 20;

/// Serves `session` until the result is dropped.
pub(crate) fn serve(listener: TcpListener, session: Arc<Session>) -> JoinSet<()> {
    let router = Router::new()
        .route(&format!("/v1/{}", session.assignment.model.api.path()), post(provider::forward))
        .route("/mcp", post(mcp))
        .layer(middleware::from_fn_with_state(session.clone(), authorise))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(session);
    nachtwerk_workspace::sandbox::serve(listener, move |client| {
        let service = TowerToHyperService::new(router.clone());
        async move { drop(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(client), service).await) }
    })
}

async fn authorise(State(session): State<Arc<Session>>, request: Request, next: Next) -> Response {
    let offered = ["authorization", "x-api-key"].map(|name| request.headers().get(name)?.to_str().ok());
    if offered.into_iter().flatten().any(|token| token.trim_start_matches("Bearer ") == session.token) {
        next.run(request).await
    } else {
        StatusCode::UNAUTHORIZED.into_response()
    }
}

/// The part of MCP's HTTP transport that a server with fixed tools needs: requests in, plain JSON out.
async fn mcp(State(session): State<Arc<Session>>, Json(mut request): Json<Value>) -> Response {
    const VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];
    let Some(id) = request.get("id").cloned() else { return StatusCode::ACCEPTED.into_response() };
    let mut params = request["params"].take();
    let result = match request["method"].as_str() {
        Some("initialize") => json!({
            "protocolVersion": VERSIONS.into_iter().find(|version| params["protocolVersion"] == *version).unwrap_or(VERSIONS[0]),
            "capabilities": { "tools": {} },
            "serverInfo": { "name": "nachtwerk", "version": env!("CARGO_PKG_VERSION") },
        }),
        Some("ping") => json!({}),
        Some("tools/list") => json!({ "tools": tools::list(&session) }),
        Some("tools/call") => {
            let arguments = params.get_mut("arguments").map_or(json!({}), Value::take);
            let result = tools::call(&session, params["name"].as_str().unwrap_or_default(), arguments).await;
            let (Ok(text) | Err(text)) = &result;
            json!({ "content": [{ "type": "text", "text": text }], "isError": result.is_err() })
        }
        _ => {
            let error = json!({ "code": -32601, "message": "method not found" });
            return Json(json!({ "jsonrpc": "2.0", "id": id, "error": error })).into_response();
        }
    };
    Json(json!({ "jsonrpc": "2.0", "id": id, "result": result })).into_response()
}
