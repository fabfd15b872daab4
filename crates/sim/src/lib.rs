//! The far side of the wire: a model provider, a GitHub and a receiver of notices that keep state and speak real HTTP
//! on loopback. A client is given only another address. Nothing here knows of the rest of Nachtwerk.

pub mod github;
pub mod hub;
pub mod model;
pub mod receiver;

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

/// A simulator with its state. It serves until it is dropped.
pub struct Server<S> {
    pub url: String,
    state: Shared<S>,
    _serving: JoinSet<io::Result<()>>,
}

type Shared<S> = watch::Sender<State<S>>;

pub struct State<S> {
    pub now: S,
    /// Each is the answer to one coming request.
    pub failures: VecDeque<Failure>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Failure {
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self { status, headers: Vec::new(), body: body.to_string() }
    }

    pub fn with(mut self, header: &str, value: impl ToString) -> Self {
        self.headers.push((header.to_owned(), value.to_string()));
        self
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // A stream's events come one by one, so that a client has passed the first on before it meets the failure.
        let events: Vec<_> =
            self.body.split_inclusive("\n\n").map(|event| Ok::<_, io::Error>(event.to_owned())).collect();
        let later = async |event| tokio::time::sleep(Duration::from_millis(20)).map(|()| event).await;
        let body =
            if events.len() > 1 { Body::from_stream(stream::iter(events).then(later)) } else { self.body.into() };
        (StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY), AppendHeaders(self.headers), body)
            .into_response()
    }
}

impl<S: Send + Sync + 'static> Server<S> {
    async fn serve(now: S, routes: Router<Shared<S>>) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let state = watch::Sender::new(State { now, failures: VecDeque::new() });
        let router = routes.layer(DefaultBodyLimit::max(32 << 20)).with_state(state.clone());
        let mut serving = JoinSet::new();
        serving.spawn(axum::serve(listener, router).into_future());
        Ok(Self { url, state, _serving: serving })
    }

    pub fn fail_next(&self, failure: Failure) {
        self.state.send_modify(|state| state.failures.push_back(failure));
    }

    pub fn read<T>(&self, read: impl FnOnce(&S) -> T) -> T {
        read(&self.state.borrow().now)
    }

    pub fn change(&self, change: impl FnOnce(&mut S)) {
        self.state.send_modify(|state| change(&mut state.now));
    }

    /// Returns once `holds` is true of the state.
    pub async fn until(&self, holds: impl Fn(&S) -> bool) {
        let _ = self.state.subscribe().wait_for(|state| holds(&state.now)).await;
    }
}

/// Answers a request from the state, unless a failure is next in line.
fn handle<S, T>(shared: &Shared<S>, answer: impl FnOnce(&mut S) -> Result<T, Failure>) -> Result<T, Failure> {
    let mut result = None;
    shared.send_modify(|state| result = Some(state.failures.pop_front().map_or_else(|| answer(&mut state.now), Err)));
    result.expect("`send_modify` runs its closure")
}
