//! A model provider that follows a script, on Anthropic's Messages API and both of OpenAI's.
//!
//! A conversation's first message selects a rule, and its length selects the turn. So the script needs no order
//! between conversations, and one that is started again gets the same replies.

mod wire;

use std::io;

use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Failure, Server, Shared, handle};
use wire::Api;

pub type Provider = Server<Model>;

#[derive(Default)]
pub struct Model {
    pub key: String,
    /// The first that fits applies.
    pub rules: Vec<Rule>,
    pub requests: Vec<Request>,
    /// A request whose opening holds this text gets no reply until it is taken away.
    pub hold: Option<String>,
    /// The next streamed reply to such a request stops after its first event.
    pub stall: Option<String>,
    pub delay: std::time::Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Texts that the system prompt or the first message must all hold.
    pub when: Vec<String>,
    /// The last one repeats.
    pub turns: Vec<Turn>,
}

/// A call to `tool`, or else plain text.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Turn {
    pub tool: Option<String>,
    pub arguments: Value,
    pub text: String,
}

#[derive(Clone, Debug)]
pub struct Request {
    /// The system prompt and the first message.
    pub opening: String,
    /// How many replies the conversation already holds.
    pub turn: usize,
    /// The names of the tools that it offers. One in a namespace is `namespace.name`.
    pub tools: Vec<String>,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Turn {
    /// The same call in the terms of another agent program, so that one script serves them all.
    fn for_tools(self, offered: &[String]) -> Self {
        let Some(wanted) = self.tool.as_ref().filter(|wanted| !offered.contains(wanted)) else { return self };
        let has = |name: &str| offered.iter().any(|offered| offered == name);
        let (name, arguments) = match wanted.as_str() {
            "Bash" if has("exec_command") => ("exec_command", json!({ "cmd": self.arguments["command"] })),
            "Bash" => ("bash", json!({ "command": self.arguments["command"], "description": "Runs a command" })),
            other => (other, self.arguments.clone()),
        };
        let found = offered.iter().find(|offered| {
            offered.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with(['_', '.']))
        });
        found.map_or(self.clone(), |found| Self { tool: Some(found.clone()), arguments, text: String::new() })
    }
}

pub async fn start(key: &str, rules: Vec<Rule>) -> io::Result<Provider> {
    let routes = ["/v1/messages", "/v1/responses", "/v1/chat/completions"]
        .iter()
        .fold(Router::new(), |routes, path| routes.route(path, post(reply)));
    Server::serve(Model { key: key.to_owned(), rules, ..Model::default() }, routes).await
}

fn refusal(status: u16, kind: &str, message: &str) -> Failure {
    Failure::new(status, json!({ "type": "error", "error": { "type": kind, "message": message } }))
}

async fn reply(
    State(shared): State<Shared<Model>>,
    uri: Uri,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Result<Response, Failure> {
    let api = Api::of(uri.path());
    let request = api.read(&headers, body).map_err(|why| refusal(400, "invalid_request_error", why))?;
    let turn = handle(&shared, |model| {
        let offered = api.key(&headers).unwrap_or_default();
        if offered != model.key {
            return Err(refusal(401, "authentication_error", &format!("Incorrect API key provided: {offered}")));
        }
        model.requests.push(request.clone());
        let rule = model.rules.iter().find(|rule| rule.when.iter().all(|text| request.opening.contains(text)));
        let turn = rule.and_then(|rule| rule.turns.get(request.turn).or(rule.turns.last())).cloned();
        turn.ok_or_else(|| refusal(400, "invalid_request_error", "the simulated model has no script for this request"))
    })?;
    let is_held = |model: &Model| model.hold.as_ref().is_some_and(|text| request.opening.contains(text));
    let _ = shared.subscribe().wait_for(|state| !is_held(&state.now)).await;
    let (mut stalls, delay) = (false, shared.borrow().now.delay);
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    shared.send_modify(|state| stalls = state.now.stall.take_if(|text| request.opening.contains(&*text)).is_some());
    Ok(api.write(&request, &turn.for_tools(&request.tools), stalls))
}
