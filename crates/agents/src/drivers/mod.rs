//! One driver for each agent program: how it is found, how it is started, and how its output reads as a transcript.
//!
//! A driver enforces nothing. Tools, budgets and isolation are the gateway's and the sandbox's, the same for all.

mod claude;
mod codex;
mod transcript;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nachtwerk_core::graph::Program;
use nachtwerk_workspace::sandbox::{self, Command};
use serde_json::Value;

pub(crate) use transcript::{Entry, Transcript};

use crate::Api;
use crate::builtin::{self, Brief};

/// Where a program keeps its settings. It is empty, so nothing that set-up left in the home folder configures it.
/// Under `/tmp`, Codex would not put its helpers on the `PATH`.
const SETTINGS: &str = "/nachtwerk/out/agent";
/// The gateway may wait out a provider's outage, or prove a holdout, before it answers.
const PATIENCE_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Debug)]
pub enum Driver {
    Builtin,
    ClaudeCode(PathBuf),
    Codex(PathBuf),
}

impl Driver {
    /// `path` is the program as installed; without it, the `PATH` is searched.
    pub fn find(program: Program, path: Option<&Path>) -> Result<Self, String> {
        let (name, package, native, driver): (_, _, _, fn(_) -> _) = match program {
            Program::Builtin => return Ok(Self::Builtin),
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
    pub fn api(program: Program) -> Option<Api> {
        match program {
            Program::Builtin => None,
            Program::ClaudeCode => Some(Api::Anthropic),
            Program::Codex => Some(Api::OpenAi),
        }
    }

    /// What the sandbox must show of the machine.
    pub(crate) fn files(&self) -> Option<PathBuf> {
        match self {
            Self::Builtin => None,
            // Its helpers lie beside it.
            Self::Codex(path) if path.iter().any(|part| part == "vendor") => {
                path.ancestors().nth(2).map(Path::to_owned)
            }
            Self::ClaudeCode(path) | Self::Codex(path) => Some(path.clone()),
        }
    }

    /// The start, and then each command that reminds a program that has ended without submitting.
    pub(crate) fn commands(&self, brief: &Brief) -> Vec<Command> {
        let (path, command): (_, fn(_, _, _) -> Command) = match self {
            Self::Builtin => {
                return vec![Command {
                    argv: vec![sandbox::PROGRAM.to_owned(), builtin::AGENT.to_owned()],
                    env: Vec::new(),
                    stdin: serde_json::to_vec(brief).expect("a brief is plain data"),
                }];
            }
            Self::ClaudeCode(path) => (path.as_path(), claude::command),
            Self::Codex(path) => (path.as_path(), codex::command),
        };
        let messages = std::iter::once(&*brief.message).chain([builtin::REMINDER; builtin::REMINDERS]);
        messages
            .enumerate()
            .map(|(n, message)| Command { stdin: message.into(), ..command(path, brief, n > 0) })
            .collect()
    }

    /// Whether a fresh conversation would mend what the program ended on.
    pub(crate) fn has_overflowed(&self, last_entry: &str) -> bool {
        matches!(self, Self::Codex(_)) && codex::has_overflowed(last_entry)
    }

    pub(crate) fn transcript(&self) -> Transcript {
        Transcript::new(match self {
            Self::Builtin => None,
            Self::ClaudeCode(_) => Some(claude::read),
            Self::Codex(_) => Some(codex::read),
        })
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A string, or the texts of a list of content blocks.
fn text_of(content: &Value) -> String {
    let blocks = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
    content.as_str().into_iter().chain(blocks).collect()
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}
