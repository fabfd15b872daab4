//! A model provider that follows a script, on Anthropic's Messages API and both of OpenAI's.
//!
//! A conversation's first message selects a rule, and its length selects the turn. So the script needs no order
//! between conversations, and one that is started again gets the same replies.

mod improvise;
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
pub(crate) use improvise::improvise;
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
    api: Api,
}

impl Request {
    /// The agent's feature, node and round.
    pub(crate) fn step(&self) -> &str {
        let line = self.opening.rsplit_once("# This step\n\nFeature ").and_then(|(_, rest)| rest.lines().next());
        line.unwrap_or_default().trim_end_matches('.')
    }

    pub(crate) fn scripted(&self, rules: &[Rule]) -> Option<Turn> {
        let rule = rules.iter().find(|rule| rule.when.iter().all(|text| self.opening.contains(text)))?;
        rule.turns.get(self.turn).or(rule.turns.last()).cloned()
    }

    pub(crate) fn reply(&self, turn: Turn, stalls: bool) -> Response {
        self.api.write(self, &turn.for_tools(&self.tools), stalls)
    }
}

impl Turn {
    pub fn call(tool: &str, arguments: Value) -> Self {
        Self { tool: Some(tool.to_owned()), arguments, text: String::new() }
    }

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

pub(crate) fn read(path: &str, headers: &HeaderMap, body: Value) -> Result<Request, Failure> {
    Api::of(path).read(headers, body).map_err(|why| refusal(400, "invalid_request_error", why))
}

async fn reply(
    State(shared): State<Shared<Model>>,
    uri: Uri,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Result<Response, Failure> {
    let request = read(uri.path(), &headers, body)?;
    let turn = handle(&shared, |model| {
        let offered = request.api.key(&headers).unwrap_or_default();
        if offered != model.key {
            return Err(refusal(401, "authentication_error", &format!("Incorrect API key provided: {offered}")));
        }
        model.requests.push(request.clone());
        let turn = request.scripted(&model.rules);
        turn.ok_or_else(|| refusal(400, "invalid_request_error", "the simulated model has no script for this request"))
    })?;
    let is_held = |model: &Model| model.hold.as_ref().is_some_and(|text| request.opening.contains(text));
    let _ = shared.subscribe().wait_for(|state| !is_held(&state.now)).await;
    let mut stalls = false;
    shared.send_modify(|state| stalls = state.now.stall.take_if(|text| request.opening.contains(&*text)).is_some());
    Ok(request.reply(turn, stalls))
}
