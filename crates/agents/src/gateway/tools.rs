//! The gateway's tools. They run in the daemon, so every agent program gets the same ones.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_core::text::{clip, line};
use nachtwerk_workspace::sandbox::{self, Command, Mounts, Sandbox};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::session::{self, Part, Session, Submission};
use crate::{Access, Refusal};

const MAX_TASKS: usize = 8;
const SUBAGENTS_AT_ONCE: usize = 4;
const RUN_TIME: Duration = Duration::from_mins(10);
pub const MAX_RESULT: usize = 30_000;

/// A tool as MCP lists it.
pub fn tool(name: &str, description: &str, properties: Value, required: &[&str]) -> Value {
    let schema = json!({ "type": "object", "properties": properties, "required": required });
    json!({ "name": name, "description": description, "inputSchema": schema })
}

pub fn list(session: &Session) -> Vec<Value> {
    let assignment = &session.assignment;
    let text = json!({ "type": "string" });
    let texts = json!({ "type": "array", "items": text });
    let mut tools = Vec::new();
    if assignment.access == Access::Judge {
        let about = "Runs a shell command in a fresh copy of the project. Nothing is kept between calls, so experiment freely. It may take 10 minutes.";
        tools.push(tool("run", about, json!({ "command": text }), &["command"]));
    }
    if assignment.is_apart() {
        let about =
            "Runs a shell command beside your inputs in /nachtwerk/in, without the project. Use it to read long ones.";
        tools.push(tool("inspect", about, json!({ "command": text }), &["command"]));
    }
    if let Part::Subagent { .. } = session.part {
        let about = "Ends your work. `text` is all that your parent will read; your changes reach it as a patch.";
        tools.push(tool("submit", about, json!({ "text": text }), &["text"]));
        return tools;
    }
    if !assignment.subagents.is_empty() {
        let about = "Starts one subagent for each task, side by side. Each has your inputs and a copy of your files as \
                     they are now, but none of this conversation. Each returns text and a patch, for you to judge.";
        let names: Vec<_> = assignment.subagents.iter().map(|(name, _)| name).collect();
        tools.push(tool(
            "delegate",
            about,
            json!({ "subagent": { "type": "string", "enum": names }, "tasks": texts }),
            &["tasks"],
        ));
    }
    let about = "Stops the work and asks a human one question, for when you are blocked or the spec is ambiguous or \
                 impossible. This is a good outcome; guessing or pretending is not. Put the option you recommend first.";
    tools.push(tool("escalate", about, json!({ "question": text, "options": texts }), &["question", "options"]));
    let about = match assignment.access {
        Access::Build => {
            "Commits your files as they are now and ends your work. If it is refused, mend that and call again."
        }
        _ => "Hands in your result and ends your work. If it is refused, mend that and call again.",
    };
    let required: Vec<_> = assignment.gives.keys().map(String::as_str).collect();
    tools.push(tool(
        "submit",
        about,
        assignment.gives.clone().into_iter().chain(assignment.may_give.clone()).collect(),
        &required,
    ));
    tools
}

/// An error is a result too: it is what the agent reads.
pub async fn call(session: &Arc<Session>, name: &str, arguments: Value) -> Result<String, String> {
    // One at a time, so that an agent cannot make the daemon start sandboxes without bound.
    let _turn = session.tool_turn.lock().await;
    if session.has_ended() || !list(session).iter().any(|tool| tool["name"] == name) {
        return Err(format!("`{name}` is not available"));
    }
    let result = match name {
        "submit" => submit(session, arguments).await,
        "escalate" => escalate(session, arguments),
        "delegate" => delegate(session, arguments).await,
        "inspect" => run(session, arguments, true).await,
        _ => run(session, arguments, false).await,
    };
    result.map_err(|refusal| match refusal {
        Refusal::Invalid(why) => clip(&why, MAX_RESULT),
        Refusal::Halt(halt) => {
            let _ = session.meter.halt.set(halt);
            super::OVER.to_owned()
        }
    })
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, Refusal> {
    serde_json::from_value(arguments)
        .map_err(|error| Refusal::Invalid(format!("the arguments do not fit the schema: {error}")))
}

async fn submit(session: &Session, arguments: Value) -> Result<String, Refusal> {
    #[derive(Deserialize)]
    struct Answer {
        text: String,
    }
    let assignment = &session.assignment;
    let mut submission = Submission::default();
    match session.part {
        Part::Agent => submission.artifacts = session.meter.step.accept(parse(arguments)?).await?,
        Part::Subagent { .. } => submission.text = parse::<Answer>(arguments)?.text,
    }
    if assignment.access == Access::Build {
        submission.commit = session.commit().await?;
        let unchanged = submission.commit.is_none() && session.stack.commit == assignment.workspace.base();
        if unchanged && matches!(session.part, Part::Agent) {
            return Err(Refusal::Invalid(
                "nothing has changed; do the work, or escalate if there is none to do".into(),
            ));
        }
    }
    session.end(Ok(submission));
    Ok("accepted".to_owned())
}

fn escalate(session: &Session, arguments: Value) -> Result<String, Refusal> {
    #[derive(Deserialize)]
    struct Question {
        question: String,
        #[serde(default)]
        options: Vec<String>,
    }
    let Question { question, options } = parse(arguments)?;
    if question.trim().is_empty() || question.len() > 2000 || options.len() > 5 || options.iter().any(|o| o.len() > 500)
    {
        return Err(Refusal::Invalid(
            "ask one question of up to 2000 bytes, with up to five options of 500 bytes".into(),
        ));
    }
    let options = options.iter().map(|option| line(option, 500)).filter(|option| !option.is_empty()).collect();
    session.end(Err(Halt::Stop(Stop::Blocked { question, options })));
    Ok("a human will be asked".to_owned())
}

/// The project and the inputs are never in one sandbox, where the builder's code could read what its judge was given.
async fn run(session: &Session, arguments: Value, on_inputs: bool) -> Result<String, Refusal> {
    #[derive(Deserialize)]
    struct Run {
        command: String,
    }
    let Run { command } = parse(arguments)?;
    if command.len() > MAX_RESULT {
        return Err(Refusal::Invalid(format!("a command can have at most {MAX_RESULT} bytes")));
    }
    let (assignment, (no_stack, no_environment)) = (&session.assignment, Default::default());
    let (mounts, environment) = if on_inputs {
        (Mounts { inputs: Some(&assignment.inputs), ..Mounts::of(&no_stack) }, &no_environment)
    } else {
        (Mounts { alias: Some(assignment.alias), ..Mounts::of(&session.stack) }, &assignment.environment)
    };
    let deadline = Instant::now() + RUN_TIME;
    let command = Command { env: assignment.variables.clone(), ..Command::shell(&command) };
    let (output, _) = Sandbox::once(assignment.workspace.site(), environment, mounts, command, deadline).await?;
    Ok(format!("{}\n[it {}]", clip(&output.text, MAX_RESULT), output.ending()))
}

async fn delegate(session: &Arc<Session>, arguments: Value) -> Result<String, Refusal> {
    #[derive(Deserialize)]
    struct Delegate {
        subagent: Option<String>,
        tasks: Vec<String>,
    }
    let Delegate { subagent, tasks } = parse(arguments)?;
    let assignment = &session.assignment;
    let chosen = assignment.subagents.iter().find(|(name, _)| subagent.as_ref().is_none_or(|wanted| wanted == name));
    let Some((name, prompt)) = chosen.filter(|_| (1..=MAX_TASKS).contains(&tasks.len())) else {
        return Err(Refusal::Invalid(format!("name one of your subagents, and give it 1 to {MAX_TASKS} tasks")));
    };
    let stack = match session.commit().await? {
        Some(snapshot) => assignment.workspace.stack(&snapshot.id, &assignment.environment).await?,
        None => session.stack.clone(),
    };
    let work = |task: String| {
        let stack = &stack;
        async move {
            let number = session.delegated.fetch_add(1, Ordering::Relaxed) + 1;
            let part = Part::Subagent { prompt: prompt.clone(), task };
            let ended = session::attend(assignment.clone(), session.meter.clone(), stack.clone(), part).await;
            session.note(&format!("\n=== subagent {name} {number} ===\n{}", ended.transcript));
            let Ok(submission) = ended.result else {
                return Ok(format!("## Subagent {number}\nIt ended without a result."));
            };
            let mut text = format!("## Subagent {number}\n{}", clip(&submission.text, MAX_RESULT / MAX_TASKS * 2));
            if let Some(commit) = submission.commit {
                let patch = format!("patches/{number}.patch");
                assignment.inputs.write(
                    &patch,
                    assignment.workspace.diff(&stack.commit, &commit.id, true).await?,
                    0o644,
                )?;
                text +=
                    &format!("\nIts changes are not applied. Read them, then run: git apply {}/{patch}", sandbox::IN);
            }
            Ok::<_, Refusal>(text)
        }
    };
    let texts: Vec<_> = stream::iter(tasks).map(work).buffered(SUBAGENTS_AT_ONCE).try_collect().await?;
    Ok(texts.join("\n\n"))
}
