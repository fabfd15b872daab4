//! Codex, on the JSON events of `codex exec`.

use std::path::Path;

use nachtwerk_workspace::sandbox::{Command, PROJECT};
use serde_json::{Value, json};

use super::{Entry, PATIENCE_SECONDS, SETTINGS, text_of, variables};
use crate::builtin::Brief;

/// Some models get MCP tools only on request, and must be told that they exist.
const TOOLS: &str = "`submit`, `escalate` and the other tools named here belong to the MCP server `nachtwerk`.";

pub fn command(program: &Path, brief: &Brief) -> Command {
    let Brief { port, has_shell, .. } = brief;
    // A JSON string is a TOML string too.
    let (model, instructions) = (json!(brief.model), json!(format!("{} {TOOLS}", brief.system)));
    let settings = format!(
        r#"model = {model}
        model_provider = "nachtwerk"
        developer_instructions = {instructions}
        web_search = "disabled"
        analytics.enabled = false
        agents.enabled = false
        features = {{ plugins = false, unbounded_connection_retries = false, shell_tool = {has_shell} }}
        # These three keep the repository's instructions, skills, settings and servers from being loaded.
        project_doc_max_bytes = 0
        skills.include_instructions = false
        projects."{PROJECT}".trust_level = "untrusted"
        [model_providers.nachtwerk]
        name = "nachtwerk"
        base_url = "http://127.0.0.1:{port}/v1"
        env_key = "NACHTWERK_TOKEN"
        wire_api = "responses"
        request_max_retries = 0
        stream_max_retries = 0
        stream_idle_timeout_ms = {PATIENCE_SECONDS}000
        [mcp_servers.nachtwerk]
        url = "http://127.0.0.1:{port}/mcp"
        bearer_token_env_var = "NACHTWERK_TOKEN"
        required = true
        tool_timeout_sec = {PATIENCE_SECONDS}"#
    );
    let mut command = Command::shell(
        r#"mkdir "$CODEX_HOME" && printf %s "$1" > "$CODEX_HOME/config.toml" &&
        exec "$0" exec --json --strict-config --ignore-rules --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox -"#,
    );
    command.argv.extend([program.display().to_string(), settings]);
    Command {
        env: variables([("CODEX_HOME", SETTINGS), ("NACHTWERK_TOKEN", &brief.token)]),
        stdin: brief.message.clone().into_bytes(),
        ..command
    }
}

pub fn read(event: &Value) -> String {
    let item = &event["item"];
    let call = |name: &str, arguments: &Value, result: String| {
        format!("{}{}", Entry::Call(name, arguments), Entry::Result(&result))
    };
    match (event["type"].as_str(), item["type"].as_str()) {
        (Some("turn.failed"), _) => Entry::Error(&text_of(&event["error"]["message"])).to_string(),
        (Some("item.completed"), Some("agent_message")) => Entry::Text(&text_of(&item["text"])).to_string(),
        (Some("item.completed"), Some("command_execution")) => {
            call("shell", &json!({ "command": item["command"] }), text_of(&item["aggregated_output"]))
        }
        (Some("item.completed"), Some("file_change")) => call("edit", &item["changes"], text_of(&item["status"])),
        (Some("item.completed"), Some("mcp_tool_call")) => call(
            &text_of(&item["tool"]),
            &item["arguments"],
            text_of(&item["result"]["content"]) + &text_of(&item["error"]["message"]),
        ),
        _ => String::new(),
    }
}
