//! The three wire formats. Requests are held to the rules that the real services enforce most often.
//! Usage is simulated: a token for every four bytes.

use std::io;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{Request, Turn};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Messages,
    Responses,
    Chat,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(content: &Value) -> String {
    content
        .as_str()
        .map_or_else(|| list(content).iter().filter_map(|part| part["text"].as_str()).collect(), str::to_owned)
}

impl Request {
    /// In and out.
    pub(crate) fn tokens(&self, turn: &Turn) -> (usize, usize) {
        let arguments = if turn.arguments.is_null() { 2 } else { turn.arguments.to_string().len() };
        (self.body.to_string().len() / 4, (arguments + turn.text.len()) / 4 + 1)
    }

    pub(super) fn last_result(&self) -> String {
        let last = list(self.body.get("messages").unwrap_or(&self.body["input"])).last().unwrap_or(&Value::Null);
        [&last["output"], &last["content"], &last["content"][0]["content"]].map(text).concat()
    }
}

impl Api {
    pub fn of(path: &str) -> Self {
        match path {
            "/v1/messages" => Self::Messages,
            "/v1/responses" => Self::Responses,
            _ => Self::Chat,
        }
    }

    pub fn key(self, headers: &HeaderMap) -> Option<&str> {
        let header = |name| headers.get(name)?.to_str().ok();
        // Anthropic takes a subscription's token only together with this flag.
        match self == Self::Messages && !header("anthropic-beta").is_some_and(|flags| flags.contains("oauth-")) {
            true => header("x-api-key"),
            false => header("authorization")?.strip_prefix("Bearer "),
        }
    }

    pub fn read(self, headers: &HeaderMap, body: Value) -> Result<Request, &'static str> {
        if self == Self::Messages && !(headers.contains_key("anthropic-version") && body["max_tokens"].is_u64()) {
            return Err("the anthropic-version header and max_tokens are required");
        }
        let items = list(&body[if self == Self::Responses { "input" } else { "messages" }]);
        let parts = || {
            items
                .iter()
                .flat_map(|item| [std::slice::from_ref(item), list(&item["content"]), list(&item["tool_calls"])])
                .flatten()
        };
        let calls =
            parts().filter(|part| matches!(part["type"].as_str(), Some("tool_use" | "function_call" | "function")));
        let results = parts().filter(|part| {
            part["role"] == "tool" || matches!(part["type"].as_str(), Some("tool_result" | "function_call_output"))
        });
        if items.is_empty() || !body["model"].is_string() || calls.count() != results.count() {
            return Err("a model and messages are required, and each tool call needs one result");
        }
        let is_reply = |item: &&Value| item["role"] == "assistant" || item["type"] == "function_call";
        let first = items.iter().take_while(|item| !is_reply(item)).map(|item| &item["content"]);
        let opening =
            [&body["system"], &body["instructions"]].into_iter().chain(first).map(text).collect::<Vec<_>>().join("\n");
        let names = |tool: &Value| {
            let name = text(&tool["name"]) + &text(&tool["function"]["name"]);
            let inner: Vec<_> =
                list(&tool["tools"]).iter().map(|inner| format!("{name}.{}", text(&inner["name"]))).collect();
            if inner.is_empty() { vec![name] } else { inner }
        };
        let tools = list(&body["tools"]).iter().flat_map(names).collect();
        Ok(Request {
            opening,
            tools,
            turn: items.iter().filter(is_reply).count(),
            headers: headers.clone(),
            body,
            api: self,
        })
    }

    pub fn write(self, request: &Request, turn: &Turn, stalls: bool) -> Response {
        let arguments = if turn.arguments.is_null() { json!({}) } else { turn.arguments.clone() };
        let tokens = request.tokens(turn);
        let reply =
            Reply { id: format!("call_{}", request.turn), model: &request.body["model"], turn, arguments, tokens };
        let (whole, events) = match self {
            Self::Messages => reply.messages(),
            Self::Responses => reply.responses(),
            Self::Chat => reply.chat(request.body["stream_options"]["include_usage"] == true),
        };
        if request.body["stream"] != true {
            return Json(whole).into_response();
        }
        let frame = |event: &Value| {
            event["type"].as_str().map_or(String::new(), |name| format!("event: {name}\n"))
                + &format!("data: {event}\n\n")
        };
        let end = if self == Self::Chat { "data: [DONE]\n\n" } else { "" };
        let body = match stalls {
            true => Body::from_stream(stream::iter([Ok::<_, io::Error>(frame(&events[0]))]).chain(stream::pending())),
            false => Body::from(events.iter().map(frame).collect::<String>() + end),
        };
        ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
    }
}

/// Each format gives the reply whole, and as a stream of events.
struct Reply<'a> {
    id: String,
    model: &'a Value,
    turn: &'a Turn,
    arguments: Value,
    tokens: (usize, usize),
}

impl Reply<'_> {
    fn messages(&self) -> (Value, Vec<Value>) {
        let Self { id, model, turn: Turn { tool, text, .. }, arguments, tokens: (input, output) } = self;
        let block = |text: &str, input: &Value| match tool {
            Some(name) => json!({ "type": "tool_use", "id": id, "name": name, "input": input }),
            None => json!({ "type": "text", "text": text }),
        };
        let (delta, stop) = match tool {
            Some(_) => (json!({ "type": "input_json_delta", "partial_json": arguments.to_string() }), "tool_use"),
            None => (json!({ "type": "text_delta", "text": text }), "end_turn"),
        };
        let message = |content: Value, stop: Option<&str>, output: usize| {
            let usage = json!({ "input_tokens": input, "output_tokens": output });
            json!({ "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model, "content": content, "stop_reason": stop, "usage": usage })
        };
        let events = vec![
            json!({ "type": "message_start", "message": message(json!([]), None, 1) }),
            json!({ "type": "content_block_start", "index": 0, "content_block": block("", &json!({})) }),
            json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
            json!({ "type": "content_block_stop", "index": 0 }),
            json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": { "output_tokens": output } }),
            json!({ "type": "message_stop" }),
        ];
        (message(json!([block(text, arguments)]), Some(stop), *output), events)
    }

    fn responses(&self) -> (Value, Vec<Value>) {
        let Self { id, model, turn: Turn { tool, text, .. }, arguments, tokens: (input, output) } = self;
        let item = |text: &str, arguments: &str| match tool {
            Some(name) => {
                let (namespace, name) =
                    name.split_once('.').map_or((None, name.as_str()), |(namespace, name)| (Some(namespace), name));
                json!({ "type": "function_call", "id": format!("fc_{id}"), "call_id": id, "namespace": namespace, "name": name, "arguments": arguments })
            }
            None => {
                json!({ "type": "message", "id": "msg_sim", "role": "assistant", "content": [{ "type": "output_text", "text": text }] })
            }
        };
        let done = item(text, &arguments.to_string());
        let (kind, delta) = if tool.is_some() {
            ("function_call_arguments", arguments.to_string())
        } else {
            ("output_text", text.clone())
        };
        let usage = json!({ "input_tokens": input, "output_tokens": output, "total_tokens": input + output });
        let whole = json!({ "id": "resp_sim", "object": "response", "status": "completed", "model": model, "output": [done], "usage": usage });
        let events = vec![
            json!({ "type": "response.created", "response": { "id": "resp_sim", "status": "in_progress", "model": model, "output": [] } }),
            json!({ "type": "response.output_item.added", "output_index": 0, "item": item("", "") }),
            json!({ "type": format!("response.{kind}.delta"), "item_id": done["id"], "output_index": 0, "content_index": 0, "delta": delta }),
            json!({ "type": "response.output_item.done", "output_index": 0, "item": done }),
            json!({ "type": "response.completed", "response": whole }),
        ];
        (whole, events)
    }

    fn chat(&self, streams_usage: bool) -> (Value, Vec<Value>) {
        let Self { id, model, turn: Turn { tool, text, .. }, arguments, tokens: (input, output) } = self;
        let (message, stop) = match tool {
            Some(name) => {
                let function = json!({ "name": name, "arguments": arguments.to_string() });
                (
                    json!({ "role": "assistant", "tool_calls": [{ "index": 0, "id": id, "type": "function", "function": function }] }),
                    "tool_calls",
                )
            }
            None => (json!({ "role": "assistant", "content": text }), "stop"),
        };
        let usage = json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output });
        let part = |object: &str, choices: Value, usage: &Value| json!({ "id": "chatcmpl-sim", "object": object, "model": model, "choices": choices, "usage": usage });
        let chunk = |choices, usage| part("chat.completion.chunk", choices, usage);
        let mut events = vec![
            chunk(json!([{ "index": 0, "delta": message }]), &Value::Null),
            chunk(json!([{ "index": 0, "delta": {}, "finish_reason": stop }]), &Value::Null),
        ];
        events.extend(streams_usage.then(|| chunk(json!([]), &usage)));
        (part("chat.completion", json!([{ "index": 0, "message": message, "finish_reason": stop }]), &usage), events)
    }
}
