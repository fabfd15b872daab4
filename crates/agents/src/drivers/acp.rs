//! Any program that speaks the Agent Client Protocol on standard input and output.
//!
//! The protocol says nothing of providers, so the configuration points the program at the gateway. Nor does it announce
//! every tool call beforehand, so it cannot serve hooks around them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use nachtwerk_core::run::Halt;
use nachtwerk_workspace::sandbox::Command;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Entry, SETTINGS, text_of};
use crate::builtin::Brief;
use crate::rpc::Peer;
use crate::session::Session;

/// Calls that have begun and not ended. A program that announces more is not listened to.
const MAX_OPEN: usize = 1000;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acp {
    /// An absolute path, and its arguments. `{url}`, `{token}` and `{model}` stand for the gateway's.
    pub command: Vec<String>,
    /// What it needs outside `/usr`, besides its own file.
    #[serde(default)]
    pub folders: Vec<PathBuf>,
    /// Its variables, with the same placeholders.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

impl Acp {
    fn start(&self, brief: &Brief) -> Command {
        let usual = [
            ("ANTHROPIC_BASE_URL", "{url}"),
            ("ANTHROPIC_API_KEY", "{token}"),
            ("OPENAI_BASE_URL", "{url}/v1"),
            ("OPENAI_API_KEY", "{token}"),
            ("XDG_CONFIG_HOME", SETTINGS),
        ];
        let fill = |text: &str| {
            text.replace("{url}", &brief.url()).replace("{token}", &brief.token).replace("{model}", &brief.model)
        };
        let env = usual.into_iter().chain(self.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        Command {
            argv: self.command.iter().map(|word| fill(word)).collect(),
            env: env.map(|(name, value)| (name.to_owned(), fill(value))).collect(),
            stdin: Vec::new(),
        }
    }

    /// Returns an exit code, as the other programs do.
    pub(super) async fn converse(&self, session: &Session, brief: &Brief) -> Result<i32, Halt> {
        let mut peer = Peer::new(session.pipe(&None, self.start(brief)).await?);
        let unfit = |why| Halt::environment(format!("`{}` does not start as an ACP agent: {why}", self.command[0]));
        let hello = json!({ "protocolVersion": 1, "clientCapabilities": {}, "clientInfo": crate::gateway::identity() });
        let agent = peer.request("initialize", hello, |_, _| None).await.map_err(unfit)?;
        if agent["protocolVersion"] != 1 || agent["agentCapabilities"]["mcpCapabilities"]["http"] != true {
            return Err(unfit("it must speak version 1 of the protocol, and reach MCP servers over HTTP".into()));
        }
        let headers = json!([{ "name": "Authorization", "value": format!("Bearer {}", brief.token) }]);
        let server =
            json!({ "type": "http", "name": "nachtwerk", "url": format!("{}/mcp", brief.url()), "headers": headers });
        let opened = peer
            .request("session/new", json!({ "cwd": brief.folder, "mcpServers": [server] }), |_, _| None)
            .await
            .map_err(unfit)?;

        let mut updates = Updates { session, text: String::new(), calls: HashMap::new() };
        // The protocol has no system prompt.
        for text in super::messages(&format!(
            "{} The tools named here belong to the MCP server `nachtwerk`.\n\n{}",
            brief.system, brief.message
        )) {
            let prompt = json!({ "sessionId": opened["sessionId"], "prompt": [{ "type": "text", "text": text }] });
            let result = peer.request("session/prompt", prompt, |method, params| updates.serve(method, params)).await;
            updates.flush();
            if let Err(why) = result {
                session.record(Entry::Error(why));
                return Ok(1);
            } else if session.has_ended() {
                break;
            }
        }
        Ok(0)
    }
}

/// Gathers pieces of text and of tool calls into whole entries.
struct Updates<'a> {
    session: &'a Session,
    text: String,
    calls: HashMap<String, Value>,
}

impl Updates<'_> {
    fn serve(&mut self, method: &str, params: &Value) -> Option<Value> {
        let update = &params["update"];
        match (method, update["sessionUpdate"].as_str()) {
            // The sandbox is what limits it.
            ("session/request_permission", _) => {
                let options = params["options"].as_array()?;
                let allow = ["allow_once", "allow_always"]
                    .iter()
                    .find_map(|kind| options.iter().find(|it| it["kind"] == *kind));
                let outcome = allow.map_or(
                    json!({ "outcome": "cancelled" }),
                    |it| json!({ "outcome": "selected", "optionId": it["optionId"] }),
                );
                return Some(json!({ "outcome": outcome }));
            }
            ("session/update", Some("agent_message_chunk")) => {
                self.text += update["content"]["text"].as_str()?;
                if self.text.len() > crate::gateway::MAX_RESULT {
                    self.flush();
                }
            }
            ("session/update", Some("tool_call" | "tool_call_update")) => self.call(update),
            _ => {}
        }
        None
    }

    fn flush(&mut self) {
        if !self.text.trim().is_empty() {
            self.session.record(Entry::Text(std::mem::take(&mut self.text)));
        }
    }

    fn call(&mut self, update: &Value) {
        self.flush();
        let id = update["toolCallId"].to_string();
        // The first title is the tool's name; later ones describe what it did.
        let mut call = self.calls.remove(&id).unwrap_or(json!({ "title": update["title"] }));
        for key in ["rawInput", "content", "rawOutput"].into_iter().filter(|key| !update[key].is_null()) {
            call[key] = update[key].clone();
        }
        if update["status"] == "completed" || update["status"] == "failed" {
            let texts: String = call["content"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|it| it["content"]["text"].as_str())
                .collect();
            let name = text_of(&call["title"]).trim_start_matches("nachtwerk_").to_owned();
            self.session.record(Entry::Call(name, call["rawInput"].take()));
            self.session.record(Entry::Result(if texts.is_empty() { call["rawOutput"].to_string() } else { texts }));
        } else if self.calls.len() < MAX_OPEN {
            self.calls.insert(id, call);
        }
    }
}
