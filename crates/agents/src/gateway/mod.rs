//! The gateway: an HTTP server on a sandbox's own loopback, served from the daemon.
//!
//! It offers the step's model under the provider's own paths, our tools over MCP, and hooks. Each agent has its own
//! socket and token, and both end with its sandbox.

mod delegate;
mod hooks;
mod meter;
mod provider;
pub(crate) mod reply;
mod request;
mod servers;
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

pub use hooks::{Decision, Event, Hook, Verdict};
pub(crate) use meter::Meter;
pub use provider::try_model;
pub(crate) use reply::is_overflow;
pub use servers::Server;
pub(crate) use servers::Servers;
pub(crate) use tools::{MAX_RESULT, announce};
pub use tools::{parse, tool};

use crate::session::Session;

/// The answer to whatever an agent asks after its end.
pub(crate) const OVER: &str = "the step is over";
/// How hooks, and programs that have other MCP servers too, name the gateway's tools.
pub(crate) const OWN_TOOLS: &str = "mcp__nachtwerk__";
const MCP_VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];
/// The most that Anthropic accepts, and far more than a context holds.
const MAX_BODY: usize = 32 << 20;

/// Serves `session` until the result is dropped.
pub(crate) fn serve(listener: TcpListener, session: Arc<Session>) -> JoinSet<()> {
    let router = Router::new()
        .route(&format!("/v1/{}", session.assignment.model.api.path()), post(provider::forward))
        .route("/mcp", post(mcp))
        .route(
            "/hook",
            post(async |State(session): State<Arc<Session>>, Json(asked)| Json(hooks::answer(&session, asked).await)),
        )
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
        let _busy = session.busy();
        next.run(request).await
    } else {
        StatusCode::UNAUTHORIZED.into_response()
    }
}

/// The part of MCP's HTTP transport that a server with fixed tools needs: requests in, plain JSON out.
async fn mcp(State(session): State<Arc<Session>>, Json(mut request): Json<Value>) -> Response {
    let Some(id) = request.get("id").cloned() else { return StatusCode::ACCEPTED.into_response() };
    let mut params = request["params"].take();
    let result = match request["method"].as_str() {
        Some("initialize") => json!({
            "protocolVersion": MCP_VERSIONS.into_iter().find(|it| params["protocolVersion"] == *it).unwrap_or(MCP_VERSIONS[0]),
            "capabilities": { "tools": {} },
            "serverInfo": identity(),
        }),
        Some("ping") => json!({}),
        Some("tools/list") => json!({ "tools": tools::list(&session) }),
        Some("tools/call") => {
            let arguments = params.get_mut("arguments").map_or(json!({}), Value::take);
            let result = tools::call(&session, params["name"].as_str().unwrap_or_default(), arguments).await;
            json!({ "isError": result.is_err(), "content": result.unwrap_or_else(|why| vec![text(why)]) })
        }
        _ => return Json(crate::rpc::not_found(&id)).into_response(),
    };
    Json(json!({ "jsonrpc": "2.0", "id": id, "result": result })).into_response()
}

pub(crate) fn identity() -> Value {
    json!({ "name": "nachtwerk", "version": env!("CARGO_PKG_VERSION") })
}

/// A part of a tool's result.
fn text(text: String) -> Value {
    json!({ "type": "text", "text": text })
}
