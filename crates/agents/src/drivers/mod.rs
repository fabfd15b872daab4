//! One driver for each agent program: how it is found, how it is started, and how its output reads as a transcript.
//!
//! A driver enforces nothing. Tools, budgets and isolation are the gateway's and the sandbox's, the same for all.

mod acp;
mod claude;
mod codex;
mod transcript;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nachtwerk_core::graph::Program;
use nachtwerk_core::guard::Guard;
use nachtwerk_core::run::Halt;
use nachtwerk_workspace::sandbox::{self, Command};
use nachtwerk_workspace::{Commit, Stack};
use serde_json::{Value, json};

pub use acp::Acp;
pub(crate) use transcript::{Entry, REPEATS, Transcript};

use crate::builtin::{self, Brief};
use crate::gateway::reply::Reply;
use crate::session::Session;
use crate::{Api, Assignment, Event, client};

/// Where a program keeps its settings. It is empty, so nothing that set-up left in the home folder configures it.
/// Under `/tmp`, Codex would not put its helpers on the `PATH`.
const SETTINGS: &str = "/nachtwerk/out/agent";
/// The gateway may wait out a provider's outage, or prove a holdout, before it answers.
const PATIENCE_SECONDS: u64 = 24 * 3600;
/// How often a program asks again after a reply has broken off. All else the gateway retries.
pub(crate) const STREAM_RETRIES: u32 = 3;
/// Replies in a row without a tool call, after which the model is taken to have given up.
pub(crate) const REMINDERS: usize = 2;
pub(crate) const REMINDER: &str =
    "Nobody reads plain messages. Go on working with your tools, and end by calling `submit`.";
/// An event can hold a whole file. One that is longer is kept as a clipped line.
const MAX_EVENT: usize = 8 << 20;

#[derive(Clone, Debug)]
pub enum Driver {
    Builtin,
    ClaudeCode(PathBuf),
    Codex(PathBuf),
    Acp(Acp),
}

impl Driver {
    /// `path` is the program as installed; without it, the `PATH` is searched.
    pub fn find(program: &Program, path: Option<&Path>, acp: &BTreeMap<String, Acp>) -> Result<Self, String> {
        let (name, package, native, driver): (_, _, _, fn(_) -> _) = match program {
            Program::Builtin => return Ok(Self::Builtin),
            Program::Acp(name) => {
                let is_there = |program: &String| Path::new(program).is_absolute() && is_executable(program.as_ref());
                let found = acp.get(name).filter(|acp| acp.command.first().is_some_and(is_there));
                let fix = "needs a `command` that starts with the absolute path of an executable";
                return found.cloned().map(Self::Acp).ok_or(format!("`[acp.{name}]` in nachtwerk.toml {fix}"));
            }
            Program::ClaudeCode => ("claude", "@anthropic-ai/claude-code", "claude".to_owned(), Self::ClaudeCode),
            Program::Codex => (
                "codex",
                "@openai/codex",
                format!("vendor/{}-unknown-linux-musl/bin/codex", std::env::consts::ARCH),
                Self::Codex,
            ),
        };
        let on_path = || {
            std::env::split_paths(&std::env::var_os("PATH")?)
                .map(|folder| folder.join(name))
                .find(|file| is_executable(file))
        };
        let found = match path {
            Some(path) => {
                path.canonicalize().ok().filter(|file| path.is_absolute() && is_executable(file)).ok_or_else(|| {
                    format!("`[programs]` names {}; give the absolute path of an executable `{name}`", path.display())
                })
            }
            None => on_path().and_then(|path| path.canonicalize().ok()).ok_or_else(|| {
                format!("`{name}` was not found; run `npm install -g {package}`, or give its path under `[programs]`")
            }),
        }?;
        // npm installs a launcher that needs Node. The native program beside it needs nothing.
        let platform = format!(
            "node_modules/{package}-linux-{}/{native}",
            if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" }
        );
        let is_from_npm = found.iter().any(|part| part == "node_modules");
        let native =
            found.ancestors().filter(|_| is_from_npm).map(|folder| folder.join(&platform)).find(|file| file.is_file());
        let (file, mut start) = (native.unwrap_or(found), [0; 4]);
        if File::open(&file).and_then(|mut file| file.read_exact(&mut start)).is_err() || start != *b"\x7fELF" {
            let file = file.display();
            return Err(format!(
                "{file} is not a native program, so it cannot run in a sandbox; give the path of `{name}` itself under `[programs]`"
            ));
        }
        Ok(driver(file))
    }

    /// The one API that the program speaks, if it is limited to one.
    pub fn api(program: &Program) -> Option<Api> {
        match program {
            Program::Builtin | Program::Acp(_) => None,
            Program::ClaudeCode => Some(Api::Anthropic),
            Program::Codex => Some(Api::OpenAi),
        }
    }

    pub fn honours(program: &Program, event: Event) -> bool {
        event == Event::Stop || !matches!(program, Program::Acp(_))
    }

    /// What the sandbox must show of the machine.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Builtin => Vec::new(),
            // Its helpers lie beside it.
            Self::Codex(path) if path.iter().any(|part| part == "vendor") => {
                path.ancestors().skip(2).take(1).map(Path::to_owned).collect()
            }
            Self::ClaudeCode(path) | Self::Codex(path) => vec![path.clone()],
            Self::Acp(Acp { command, folders, .. }) => {
                let is_shown = |program: &PathBuf| folders.iter().any(|folder| program.starts_with(folder));
                folders
                    .iter()
                    .cloned()
                    .chain(Some(PathBuf::from(&command[0])).filter(|program| !is_shown(program)))
                    .collect()
            }
        }
    }

    /// The files that the program gets to see. One that we cannot tell what to ignore sees no agent's settings at all;
    /// its commit is still made on the whole of `stack`.
    pub(crate) async fn view(&self, assignment: &Assignment, stack: &Stack) -> nachtwerk_workspace::Result<Stack> {
        let Assignment { workspace, environment, is_instruction, .. } = assignment;
        if !matches!(self, Self::Acp(_)) || !stack.has_project() {
            return Ok(stack.clone());
        }
        workspace.stack_as(&workspace.without(&stack.commit, *is_instruction).await?, &stack.commit, environment).await
    }

    /// Refuses a commit that replaces a file which the program could not see. It may have meant to append to it.
    pub(crate) async fn spare_hidden(
        &self,
        assignment: &Assignment,
        stack: &Stack,
        commit: &Commit,
    ) -> nachtwerk_workspace::Result<()> {
        let workspace = &assignment.workspace;
        let changed = if matches!(self, Self::Acp(_)) { workspace.changed(&commit.id).await? } else { Vec::new() };
        for path in changed.iter().map(|file| &file.path).filter(|path| (assignment.is_instruction)(path)) {
            let before = workspace.file(&stack.commit, path).await?;
            if !before.is_empty() && before != workspace.file(&commit.id, path).await? {
                let why = format!(
                    "`{}` exists but is hidden from you, so you cannot change it; remove your file",
                    path.display()
                );
                return Err(nachtwerk_workspace::Error::Uncommittable(why));
            }
        }
        Ok(())
    }

    /// Runs the program, and reminds it if it ends without submitting. Returns its exit code.
    pub(crate) async fn converse(&self, session: &Session, brief: &Brief) -> Result<i32, Halt> {
        let (path, command, read): (_, fn(_, _, _) -> Command, Reader) = match self {
            Self::Acp(acp) => return acp.converse(session, brief).await,
            Self::Builtin => {
                let argv = vec![sandbox::PROGRAM.to_owned(), builtin::AGENT.to_owned()];
                let command = Command { argv, env: Vec::new(), stdin: json!(brief).to_string().into() };
                return follow(session, command, |event| serde_json::from_value(event).into_iter().collect()).await;
            }
            Self::ClaudeCode(path) => (path.as_path(), claude::command, claude::read),
            Self::Codex(path) => (path.as_path(), codex::command, codex::read),
        };
        for (n, message) in messages(&brief.message).into_iter().enumerate() {
            let code = follow(session, Command { stdin: message.into(), ..command(path, brief, n > 0) }, read).await?;
            if code != 0 || session.has_ended() {
                return Ok(code);
            }
        }
        Ok(0)
    }
}

/// It gets a line that is no event as a string.
type Reader = fn(Value) -> Vec<Entry>;

fn messages(first: &str) -> Vec<&str> {
    [&[first][..], &[REMINDER; REMINDERS]].concat()
}

fn entries(line: &[u8], read: Reader) -> impl Iterator<Item = Entry> {
    let text = || String::from_utf8_lossy(line).into_owned();
    let event = serde_json::from_slice(line).ok().filter(Value::is_object);
    let is_plain = event.is_none();
    let entries = read(event.unwrap_or_else(|| text().into()));
    let plain = (is_plain && entries.is_empty()).then(|| Entry::Plain(text()));
    entries.into_iter().chain(plain)
}

/// Reads `bytes` as each program's output and as each provider's reply, for the fuzzer.
#[doc(hidden)]
pub fn read_streams(bytes: &[u8]) {
    let (mut transcript, guard) = (Transcript::default(), Guard::new(vec!["made-up-secret".into()], Vec::new()));
    for line in bytes.split(|byte| *byte == b'\n') {
        entries(line, claude::read)
            .chain(entries(line, codex::read))
            .for_each(|entry| transcript.push(&entry, &guard, drop));
    }
    let _ = (transcript.goes_in_circles(), transcript.to_string());
    for api in [Api::Anthropic, Api::OpenAi, Api::OpenAiCompatible] {
        let mut reply = Reply::default();
        reply.status = Some(axum::http::StatusCode::OK);
        bytes.chunks(bytes.len() % 97 + 1).for_each(|chunk| reply.push(api, chunk));
        let _ = (reply.usage(0), reply.failure());
    }
}

/// Runs a program that prints one event a line. Events are read as they arrive, so that what is cut is never raw JSON.
async fn follow(session: &Session, command: Command, read: Reader) -> Result<i32, Halt> {
    let record = |line: Vec<u8>| entries(&line, read).for_each(|entry| session.record(entry));
    let mut line = Vec::new();
    let take = |output: &[u8]| {
        for part in output.split_inclusive(|byte| *byte == b'\n') {
            line.extend(&part[..part.len().min(MAX_EVENT - line.len())]);
            if part.ends_with(b"\n") {
                record(std::mem::take(&mut line));
            }
        }
    };
    let exit = session.spawn(command).await?.wait_into(take).await?;
    if !line.is_empty() {
        record(line);
    }
    Ok(exit.code)
}

/// Settings that make Claude Code or Codex ask the gateway about their own tools. Both read the same form.
fn hooks(brief: &Brief) -> Value {
    let command = format!("{} {} {} {}", sandbox::PROGRAM, client::HOOK, brief.url(), brief.token);
    let hook = json!({ "type": "command", "command": command, "timeout": PATIENCE_SECONDS, "onFailure": "block" });
    let events = brief.hooks.iter().map(|event| (event.to_string(), json!([{ "matcher": ".*", "hooks": [hook] }])));
    json!({ "hooks": events.collect::<serde_json::Map<_, _>>() })
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A string, or the texts of a list of content blocks.
pub(crate) fn text_of(content: &Value) -> String {
    let blocks = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
    content.as_str().into_iter().chain(blocks).collect()
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}
