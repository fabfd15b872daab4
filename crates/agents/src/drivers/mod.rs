//! One driver for each agent program: how it is found, how it is started, and how its output reads as a transcript.
//!
//! A driver enforces nothing. Tools, budgets and isolation are the gateway's and the sandbox's, the same for all.

mod claude;
mod codex;

use std::path::{Path, PathBuf};

use nachtwerk_core::graph::Program;
use nachtwerk_core::text::clip;
use nachtwerk_workspace::sandbox::{self, Command};
use serde_json::Value;

use crate::Api;
use crate::builtin::{self, Brief};

/// Where a program keeps its settings. It is empty, so nothing that set-up left in the home folder configures it.
const SETTINGS: &str = "/tmp/agent";
/// The gateway may wait out a provider's outage, or prove a holdout, before it answers.
const PATIENCE_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Debug)]
pub enum Driver {
    Builtin,
    ClaudeCode(PathBuf),
    Codex(PathBuf),
}

/// One entry of a transcript, whichever program it comes from.
pub(crate) enum Entry<'a> {
    Text(&'a str),
    Call(&'a str, &'a Value),
    Result(&'a str),
    Error(&'a str),
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => writeln!(f, "\n[model] {}", text.trim()),
            Self::Call(name, arguments) => writeln!(f, "\n[{name}] {}", clip(&arguments.to_string(), 8000)),
            Self::Result(text) => writeln!(f, "{}", clip(text, 4000)),
            Self::Error(text) => writeln!(f, "\n[error] {text}"),
        }
    }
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
                .find(|file| file.is_file())
        };
        let found = path.map(Path::to_owned).or_else(on_path).and_then(|path| path.canonicalize().ok());
        let found = found.ok_or_else(|| {
            format!("`{name}` was not found; run `npm install -g {package}`, or give its path under `[programs]`")
        })?;
        // npm installs a launcher that needs Node. The native program beside it needs nothing.
        let platform = format!(
            "node_modules/{package}-linux-{}/{native}",
            if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" }
        );
        let is_from_npm = found.iter().any(|part| part == "node_modules");
        let native =
            found.ancestors().filter(|_| is_from_npm).map(|folder| folder.join(&platform)).find(|file| file.is_file());
        Ok(driver(native.unwrap_or(found)))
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

    pub(crate) fn command(&self, brief: &Brief) -> Command {
        match self {
            Self::Builtin => Command {
                argv: vec![sandbox::PROGRAM.to_owned(), builtin::AGENT.to_owned()],
                env: Vec::new(),
                stdin: serde_json::to_vec(brief).expect("a brief is plain data"),
            },
            Self::ClaudeCode(path) => claude::command(path, brief),
            Self::Codex(path) => codex::command(path, brief),
        }
    }

    /// Lines that are no events, such as a crash's, are kept as they are.
    pub(crate) fn transcript(&self, output: &str) -> String {
        let read = match self {
            Self::Builtin => return output.to_owned(),
            Self::ClaudeCode(_) => claude::read,
            Self::Codex(_) => codex::read,
        };
        let line =
            |line: &str| serde_json::from_str(line).map_or_else(|_| clip(line, 2000) + "\n", |event| read(&event));
        output.lines().map(line).collect()
    }
}

/// A string, or the texts of a list of content blocks.
fn text_of(content: &Value) -> String {
    let blocks = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
    content.as_str().into_iter().chain(blocks).collect()
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}
