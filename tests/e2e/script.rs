//! Short ways to write what the simulated model says, and to read what it was told.

use nachtwerk_sim::model::{Provider, Rule, Turn};
use serde_json::{Value, json};

pub const BUILDER: &str =
    "build = { kind = 'agent', role = 'builder', prompt = 'p.md', takes = ['spec'], gives = ['build_result'] }\n";
pub const COMMAND_BUILDER: &str = r#"build = { kind = 'command', run = 'echo "echo hello \$1" > greet', gives = ['build_result'] }
"#;
pub const DELIVERY: &str = "
    accept = { kind = 'verify', takes = ['build.build_result'] }
    out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report'] }\n";

pub fn rule(when: &str, turns: impl Into<Vec<Turn>>) -> Rule {
    Rule { when: vec![when.to_owned()], turns: turns.into() }
}

pub fn call(tool: &str, arguments: Value) -> Turn {
    Turn::call(tool, arguments)
}

pub fn say(text: &str) -> Turn {
    Turn { text: text.to_owned(), ..Turn::default() }
}

pub fn shell(command: &str) -> Turn {
    call("Bash", json!({ "command": command }))
}

pub fn submit(artifacts: Value) -> Turn {
    call("submit", artifacts)
}

pub fn done() -> Turn {
    submit(json!({}))
}

pub fn implement() -> Turn {
    call("Edit", json!({ "file_path": "greet", "old_string": "hello", "new_string": "hello $1" }))
}

pub fn holdout(script: &str) -> Turn {
    submit(json!({ "holdout": { "files": [{ "path": "AC-1/test", "content": format!("#!/bin/sh\n{script}\n") }] } }))
}

/// Every request whose opening holds `text`, whole.
pub fn requests(provider: &Provider, text: &str) -> Vec<String> {
    provider.read(|model| {
        model
            .requests
            .iter()
            .filter(|request| request.opening.contains(text))
            .map(|request| request.body.to_string())
            .collect()
    })
}

/// The tool results of the latest conversation whose opening holds `text`, on Anthropic's API.
pub fn results(provider: &Provider, text: &str) -> Vec<String> {
    let last: Value = serde_json::from_str(requests(provider, text).last().unwrap()).unwrap();
    let parts =
        last["messages"].as_array().unwrap().iter().filter_map(|message| message["content"].as_array()).flatten();
    parts
        .filter(|part| part["type"] == "tool_result")
        .map(|part| part["content"].as_str().unwrap().to_owned())
        .collect()
}
