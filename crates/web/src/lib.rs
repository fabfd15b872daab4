//! The daemon's HTTP interface and the operator's MCP server. Each route and tool calls one operation of the engine.

mod access;
mod api;
mod dashboard;
mod hooks;
pub mod mcp;
mod operations;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use nachtwerk_engine::Factory;
use tokio::net::TcpListener;

#[derive(Clone)]
struct App {
    factory: Arc<Factory>,
    address: SocketAddr,
}

pub async fn serve(listener: TcpListener, factory: Arc<Factory>) -> io::Result<()> {
    let app = App { factory: factory.clone(), address: listener.local_addr()? };
    let wrong_method =
        async || access::Refusal(StatusCode::METHOD_NOT_ALLOWED, "use another method; see /openapi.json".into());
    let guarded = api::routes()
        .merge(dashboard::routes())
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), access::guard));
    // Their callers name this machine as they please, and learn nothing.
    let open = Router::new().nest("/api/v1/hooks", hooks::routes()).route("/healthz", get(api::health));
    // Or an event would wait for the acknowledgement of the one before.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, guarded.with_state(app).merge(open.with_state(factory))).await
}
