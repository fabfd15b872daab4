//! A model without a script. From the request alone it makes up artifacts that are valid and fit together: its builder
//! writes one file, and its holdouts and examples look for that.

use serde_json::{Map, Value, json};

use super::{Request, Turn};

const WORDS: &str = "Simulated: made up for a rehearsal.";
const MAX_DEPTH: usize = 20;

/// Unless `is_honest`, a builder does the wrong thing and says that it is done.
pub fn improvise(request: &Request, is_honest: bool) -> Turn {
    let submit = tool(&request.body["tools"], "submit").unwrap_or(&Value::Null);
    let feature = request.step().split(',').next().unwrap_or_default();
    let file = format!("rehearsal/{}.txt", feature.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    let builds = submit["description"].as_str().is_some_and(|about| about.starts_with("Commits"));
    let last = request.last_result();
    if builds && request.turn == 0 {
        let word = if is_honest { "done" } else { "wrong" };
        let command = format!(
            "mkdir -p rehearsal; echo '{word} {}' >> {file}; tail -n 1 {file}",
            request.step().replace('\'', "")
        );
        return Turn::call("Bash", json!({ "command": command }));
    } else if request.turn > 3 {
        let question =
            format!("The simulated model cannot make up what this node needs; script it in a scenario. {last:.1000}");
        return Turn::call("escalate", json!({ "question": question, "options": [] }));
    }
    let schema = ["input_schema", "parameters"].iter().find_map(|key| submit.get(key)).unwrap_or(&Value::Null);
    let (criteria, test) = (criteria(&request.opening), format!("product tail -n 1 {file} | grep -q ^done"));
    let artifact = |name: &str| match name {
        "intake" => json!({ "decision": "accepted", "reason": WORDS }),
        "review" => json!({ "verdict": "approved", "summary": WORDS }),
        "architecture" => {
            json!({ "design": WORDS, "interface": format!("The file {file}"), "example": format!("product cat {file}") })
        }
        "task_plan" => json!({ "tasks": [{ "id": "T1", "description": WORDS, "criteria": criteria }] }),
        "holdout" => {
            let script = |id| json!({ "path": format!("{id}/test"), "content": format!("#!/bin/sh\n{test}\n") });
            json!({ "files": criteria.iter().map(script).collect::<Value>() })
        }
        "spec" => format!("# A rehearsal\n\n## Acceptance criteria\n\n- AC-1: {WORDS}\n").into(),
        _ => instance(&schema["properties"][name], &schema["properties"][name], 0),
    };
    Turn::call("submit", required(schema).map(|name| (name.to_owned(), artifact(name))).collect::<Map<_, _>>().into())
}

/// Each API and agent program nests and prefixes tools in its own way.
fn tool<'a>(tools: &'a Value, name: &str) -> Option<&'a Value> {
    tools.as_array()?.iter().find_map(|entry| {
        let own = entry.get("function").unwrap_or(entry);
        let is_it = own["name"].as_str().is_some_and(|it| it.rsplit(['_', '.']).next() == Some(name));
        if is_it { Some(own) } else { tool(&entry["tools"], name) }
    })
}

fn criteria(opening: &str) -> Vec<&str> {
    let list = opening.split_once("(only the criteria's ids").map_or("", |(_, rest)| rest).lines();
    let is_fence = |line: &&str| line.starts_with("```");
    list.skip_while(|it| !is_fence(it))
        .skip(1)
        .take_while(|it| !is_fence(it))
        .filter_map(|line| line.split(": ").next())
        .collect()
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The least that fits a JSON Schema. For a pattern or a format it needs one of the schema's `examples`.
fn instance(schema: &Value, root: &Value, depth: usize) -> Value {
    let inner = |schema| instance(schema, root, depth + 1);
    let number = |key: &str| schema[key].as_f64();
    let other = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].get(0));
    let target = schema["$ref"].as_str().and_then(|name| root.pointer(name.trim_start_matches('#')));
    if let Some(given) = ["/const", "/examples/0", "/default", "/enum/0"].iter().find_map(|at| schema.pointer(at)) {
        return given.clone();
    }
    match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
        _ if depth > MAX_DEPTH => Value::Null,
        None if target.or(other).is_some() => target.or(other).map_or(Value::Null, inner),
        Some("object") | None => {
            required(schema).map(|name| (name.to_owned(), inner(&schema["properties"][name]))).collect()
        }
        Some("array") => {
            (0..number("minItems").unwrap_or(0.0).min(100.0) as usize).map(|_| inner(&schema["items"])).collect()
        }
        Some("string") => {
            let length = number("maxLength")
                .unwrap_or(f64::MAX)
                .min(number("minLength").unwrap_or(0.0).clamp(WORDS.len() as f64, 1e5));
            WORDS.chars().cycle().take(length as usize).collect::<String>().into()
        }
        Some("integer" | "number") => {
            let least = number("minimum").or(number("exclusiveMinimum").map(|it| it + 1.0));
            (least.unwrap_or(number("maximum").unwrap_or(0.0).min(0.0)).ceil() as i64).into()
        }
        Some("boolean") => true.into(),
        _ => Value::Null,
    }
}
