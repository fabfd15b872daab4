//! Who works at an agent node: the program, the model, and who stands in for them.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

/// The program that an agent is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("examples" = ["builtin", "claude-code", "codex"]))]
pub enum Program {
    #[default]
    Builtin,
    ClaudeCode,
    Codex,
    /// One that the configuration describes under this name.
    Acp(String),
}

impl Program {
    pub const CHOICES: &str = "`builtin`, `claude-code`, `codex` or `acp:<name>`";
}

impl FromStr for Program {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        match (word, word.strip_prefix("acp:")) {
            ("builtin", _) => Ok(Self::Builtin),
            ("claude-code", _) => Ok(Self::ClaudeCode),
            ("codex", _) => Ok(Self::Codex),
            (_, Some(name)) => Ok(Self::Acp(name.to_owned())),
            _ => Err(format!("there is no agent `{word}`; use {}", Self::CHOICES)),
        }
    }
}

impl TryFrom<String> for Program {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        word.parse()
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin => f.write_str("builtin"),
            Self::ClaudeCode => f.write_str("claude-code"),
            Self::Codex => f.write_str("codex"),
            Self::Acp(name) => write!(f, "acp:{name}"),
        }
    }
}

/// A choice of program and model. What it leaves open is chosen further out.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Staff {
    /// `builtin`, `claude-code`, `codex` or `acp:<name>`.
    pub agent: Option<Program>,
    /// Such as `anthropic/claude-sonnet-4-6`.
    pub model: Option<String>,
    /// Works while this one's account is paused or its provider is down.
    pub fallback: Option<Box<Staff>>,
}

impl Staff {
    /// The role of the agent that judges a loop's `condition`.
    pub const JUDGE: &str = "judge";
    /// The role of the agent that rules on a disputed holdout.
    pub const ARBITER: &str = "arbiter";

    pub(super) fn read(fields: &mut super::fields::Fields) -> Self {
        let agent =
            fields.get("agent", &format!("{}, in quotes", Program::CHOICES), |value| value.as_str()?.parse().ok());
        let model = fields.text("model").map(|(model, _)| model);
        let fallback = fields.within("fallback", "`fallback = { agent = \"…\", model = \"…\" }`", Self::read);
        Self { agent: agent.map(|(agent, _)| agent), model, fallback: fallback.map(Box::new) }
    }
}
