//! Users' hooks, in Claude Code's convention: JSON on standard input, and an exit code or JSON back.
//!
//! The daemon runs them, so every agent program gets the same ones. A hook that fails in any way blocks, and each
//! decision is in the audit log before it takes effect.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_core::text::{clip, line};
use nachtwerk_core::{Digest, words};
use nachtwerk_workspace::sandbox::{Capture, Command, PROJECT, read_until};
use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::OWN_TOOLS;
use crate::Refusal;
use crate::session::Session;

const MAX_REASON: usize = 10_000;
/// A human must be able to read all that they approve.
const MAX_ASKED: usize = 20_000;

words! {
    #[derive(PartialOrd, Ord, JsonSchema)]
    Event {
        PreToolUse = "PreToolUse",
        PostToolUse = "PostToolUse",
        Stop = "Stop",
    }
}

#[derive(Clone, Debug)]
pub struct Hook {
    pub event: Event,
    /// For a tool's name. Without one it runs for all.
    pub matcher: Option<Regex>,
    pub command: String,
    pub time: Duration,
}

words! {
    Verdict {
        Allow = "allow",
        Rewrite = "rewrite",
        Deny = "deny",
        /// It crashed, hung or printed broken JSON, which blocks too.
        Failed = "failed",
        Ask = "ask",
        /// It asked, and a human had already answered.
        Approved = "approved",
        Rejected = "rejected",
        /// It ended the step.
        Halt = "halt",
    }
}

/// An entry of the audit log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub event: Event,
    pub hook: String,
    pub call: String,
    pub verdict: Verdict,
    pub reason: String,
}

/// What a hook may print. Unknown keys are Claude Code's, and of no use here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Output {
    r#continue: Option<bool>,
    stop_reason: Option<String>,
    decision: Option<String>,
    reason: Option<String>,
    hook_specific_output: Specific,
    /// It belongs inside, but a guard that is written so must not let all through.
    permission_decision: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Specific {
    permission_decision: Option<String>,
    permission_decision_reason: Option<String>,
    updated_input: Option<serde_json::Map<String, Value>>,
    additional_context: Option<String>,
    #[serde(alias = "updatedMCPToolOutput")]
    updated_tool_output: Option<Value>,
}

impl Output {
    fn verdict(&self) -> (Verdict, String) {
        let own = &self.hook_specific_output;
        let reason = own.permission_decision_reason.clone().or(self.reason.clone()).unwrap_or_default();
        match (own.permission_decision.as_deref().or(self.permission_decision.as_deref()), self.decision.as_deref()) {
            // It may have meant to keep that output from the model.
            _ if own.updated_tool_output.is_some() => {
                (Verdict::Halt, "It replaces a tool's output, which hooks cannot do here; use `personal_data`.".into())
            }
            _ if self.r#continue == Some(false) => (Verdict::Halt, self.stop_reason.clone().unwrap_or(reason)),
            (Some("deny"), _) | (_, Some("block")) => (Verdict::Deny, reason),
            (Some("ask" | "defer"), _) => (Verdict::Ask, reason),
            (None | Some("allow"), None | Some("approve")) if own.updated_input.is_some() => (Verdict::Rewrite, reason),
            (None | Some("allow"), None | Some("approve")) => (Verdict::Allow, reason),
            _ => (Verdict::Failed, "The hook printed a decision that does not exist.".into()),
        }
    }
}

/// Runs the hooks for `event` in their order, each on the input as the one before left it. `call` has the keys
/// `tool_name`, `tool_input` and so on. Returns what the agent should be told.
pub async fn run(session: &Session, event: Event, call: &mut Value) -> Result<String, Refusal> {
    let tool = call["tool_name"].as_str().unwrap_or_default().to_owned();
    let fits =
        |hook: &&Hook| hook.event == event && hook.matcher.as_ref().is_none_or(|matcher| matcher.is_match(&tool));
    let (mut told, mut objections) = (Vec::new(), Vec::new());
    for hook in session.assignment.hooks.iter().filter(fits) {
        (call["hook_event_name"], call["session_id"]) = (json!(event), json!(session.id));
        call["cwd"] = call.get("cwd").cloned().unwrap_or(session.assignment.environment.working_folder().into());
        let (output, (mut verdict, mut reason)) = match execute(session, hook, call).await? {
            Ok(output) => {
                let verdict = output.verdict();
                (output.hook_specific_output, verdict)
            }
            Err(ending) => (Specific::default(), ending),
        };
        let asked = describe(call);
        if let Some(input) = output.updated_input.filter(|_| event == Event::PreToolUse) {
            call["tool_input"] = input.into();
        }
        let shown = describe(call);
        let key = Digest::of(format!("{}\n{}\n{shown}", session.assignment.node, hook.command)).0;
        match (verdict, session.assignment.consents.get(&key)) {
            (Verdict::Ask, _) if event != Event::PreToolUse => verdict = Verdict::Deny,
            (Verdict::Ask, _) if shown.len() > MAX_ASKED => {
                (verdict, reason) = (
                    Verdict::Deny,
                    format!("A human must approve this call, and cannot if it has over {MAX_ASKED} bytes."),
                )
            }
            (Verdict::Ask, Some(true)) => verdict = Verdict::Approved,
            (Verdict::Ask, Some(false)) => {
                (verdict, reason) = (Verdict::Rejected, "A human has rejected this call.".into())
            }
            _ => {}
        }
        let cut = |text: &str, limit| clip(&session.assignment.guard.redact(text.trim()), limit);
        let reason = cut(&reason, MAX_REASON);
        let logged =
            if asked == shown { cut(&asked, 2000) } else { format!("{} → {}", cut(&asked, 2000), cut(&shown, 2000)) };
        let decision = Decision { event, hook: hook.command.clone(), call: logged, verdict, reason: reason.clone() };
        session.meter.step.audit(decision).await?;
        told.extend(output.additional_context.map(|context| clip(&context, MAX_REASON)));
        match verdict {
            Verdict::Allow | Verdict::Rewrite | Verdict::Approved => {}
            Verdict::Halt => return Err(Halt::environment(format!("A hook ended the step. {reason}")).into()),
            Verdict::Ask => {
                return Err(Halt::Stop(Stop::Permission { key, call: shown, reason: line(&reason, 500) }).into());
            }
            Verdict::Deny | Verdict::Failed | Verdict::Rejected => objections.push(format!(
                "A {event} hook objects. {}",
                if reason.is_empty() { "It gives no reason." } else { &reason }
            )),
        }
        if event == Event::PreToolUse && !objections.is_empty() {
            break;
        }
    }
    if objections.is_empty() {
        Ok(told.join("\n"))
    } else {
        Err(Refusal::Invalid([objections, told].concat().join("\n")))
    }
}

/// A call without what a model words anew each time, so that an approval fits its repetition.
fn describe(call: &Value) -> String {
    let mut input = call["tool_input"].clone();
    if let (Some(input), true) = (input.as_object_mut(), call["tool_name"] == "Bash") {
        input.retain(|key, _| !["description", "timeout"].contains(&key.as_str()));
    }
    input.sort_all_objects();
    call["tool_name"].as_str().map_or(String::new(), |name| format!("{name} {input}"))
}

async fn execute(session: &Session, hook: &Hook, call: &Value) -> Result<Result<Output, (Verdict, String)>, Halt> {
    // `timeout` kills the hook's children too. Our own limit holds if the agent has tampered with it.
    let seconds = format!("{:.3}", hook.time.as_secs_f64());
    let argv = ["/usr/bin/timeout", "-s", "KILL", &seconds, "/bin/sh", "-c", &hook.command].map(str::to_owned).into();
    let env = vec![("CLAUDE_PROJECT_DIR".to_owned(), session.assignment.environment.working_folder())];
    let limit = tokio::time::sleep(hook.time);
    let (mut stdin, mut stdout, mut process) =
        session.pipe(&session.base_sandbox, Command { argv, env, stdin: Vec::new() }).await?;
    let mut printed = Capture::default();
    let feed = async move {
        let _ = stdin.write_all(call.to_string().as_bytes()).await;
        drop(stdin);
        limit.await
    };
    let code = tokio::select! {
        biased;
        () = feed => None,
        exit = read_until(&mut stdout, process.wait(), |bytes| printed.push(bytes)) => Some(exit?.code),
    };
    let (printed, errors) = (printed.text(), process.output.text());
    let failed =
        |what: String| (Verdict::Failed, format!("It {what}, which blocks.\n{}\n{}", printed.trim(), errors.trim()));
    // A shell's profile or a package runner may print lines before it.
    let json = printed.trim_start().starts_with('{').then_some(&*printed).or(printed
        .trim_end()
        .lines()
        .last()
        .filter(|last| last.starts_with('{')));
    Ok(match (code, json) {
        (None, _) => Err(failed(format!("did not end within {} seconds", hook.time.as_secs()))),
        (Some(0), Some(json)) => {
            serde_json::from_str(json).map_err(|error| failed(format!("printed JSON that cannot be read ({error})")))
        }
        (Some(0), None) => Ok(Output::default()),
        (Some(2), _) => Err((Verdict::Deny, if errors.trim().is_empty() { printed.clone() } else { errors.clone() })),
        (Some(code), _) => Err(failed(format!("exited with {code}"))),
    })
}

/// Answers an agent program that asks about one of its own tools, with what a hook of its own would print.
pub async fn answer(session: &Session, asked: Value) -> Value {
    let event = if asked["hook_event_name"] == "PostToolUse" { Event::PostToolUse } else { Event::PreToolUse };
    let mut output = json!({ "hookEventName": event });
    // The gateway has the hooks run for its own tools, whoever calls them.
    let is_own = asked["tool_name"].as_str().is_none_or(|name| name.starts_with(OWN_TOOLS));
    let _turn = session.hook_turn.lock().await;
    let mut told = Vec::new();
    for mut call in if is_own { Vec::new() } else { by_file(asked.clone(), event) } {
        if let Some(path) = call["tool_input"]["file_path"].as_str() {
            call["tool_input"]["file_path"] =
                json!(normalised(&Path::new(asked["cwd"].as_str().unwrap_or(PROJECT)).join(path)));
        }
        let before = call["tool_input"].clone();
        let mut result = run(session, event, &mut call).await.map_err(|refusal| session.refuse(refusal));
        if call["tool_input"] != before && call["tool_name"] == asked["tool_name"] {
            (output["permissionDecision"], output["updatedInput"]) = ("allow".into(), call["tool_input"].take());
        } else if call["tool_input"] != before {
            result = result.and(Err(format!("A hook allows this edit only as: {}", call["tool_input"])));
        }
        match result {
            Err(why) if event == Event::PreToolUse => {
                (output["permissionDecision"], output["permissionDecisionReason"]) = ("deny".into(), why.into());
                break;
            }
            Ok(text) | Err(text) => told.extend((!text.is_empty()).then_some(text)),
        }
    }
    if !told.is_empty() {
        output["additionalContext"] = told.join("\n").into();
    }
    json!({ "hookSpecificOutput": output })
}

/// A guard on `/project/locked/*` must see `./locked/../locked/a` too.
fn normalised(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, part| {
        if part == Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
        path
    })
}

/// Codex changes many files in one patch. Hooks expect an `Edit` or `Write` with a `file_path` for each.
fn by_file(call: Value, event: Event) -> Vec<Value> {
    const HEADINGS: [(&str, &str); 4] =
        [("Add File", "Write"), ("Update File", "Edit"), ("Delete File", "Edit"), ("Move to", "Write")];
    let Some(patch) = call["tool_input"]["command"].as_str().filter(|_| call["tool_name"] == "apply_patch") else {
        return vec![call];
    };
    let mut files: Vec<(&str, &str, [String; 2])> = Vec::new();
    for line in patch.lines() {
        // Afterwards there is nothing at these paths for a hook to look at.
        if event == Event::PostToolUse && line.starts_with("*** Delete File: ") {
            continue;
        } else if event == Event::PostToolUse && line.starts_with("*** Move to: ") {
            files.pop();
        }
        let heading = line.trim().strip_prefix("*** ").and_then(|rest| rest.split_once(": "));
        if let Some(((_, tool), path)) =
            heading.and_then(|(word, path)| Some((HEADINGS.iter().find(|it| it.0 == word)?, path)))
        {
            files.push((tool, path, Default::default()));
        } else if let (Some((.., sides)), Some(side)) =
            (files.last_mut(), ['-', '+'].iter().position(|&sign| line.starts_with(sign)))
        {
            sides[side] += &format!("{}\n", &line[1..]);
        }
    }
    let one = |(tool, path, [old, new]): (&str, &str, [String; 2])| {
        let input = match tool {
            "Write" => json!({ "file_path": path, "content": new }),
            _ => json!({ "file_path": path, "old_string": old, "new_string": new }),
        };
        json!({ "cwd": call["cwd"], "tool_name": tool, "tool_input": input, "tool_response": call["tool_response"] })
    };
    files.into_iter().map(one).collect()
}
