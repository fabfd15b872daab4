//! Agents, and the gateway that is their only way out of the sandbox.
//!
//! An agent is a program in a sandbox that holds a token for one step. The provider's key, the budget and the
//! judgement of what it submits all stay on the daemon's side.

pub mod builtin;
mod drivers;
mod gateway;
mod model;
mod session;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_core::artifact::{Type, Valid};
use nachtwerk_core::budget::{Amount, Limits, Micros, Usage};
use nachtwerk_core::run::Halt;
use nachtwerk_workspace::{Commit, Environment, Scratch, Stack, Workspace};
use serde_json::{Map, Value};

pub use drivers::Driver;
pub use model::{Api, Model};
pub use session::run;

/// One step's work for an agent.
pub struct Assignment {
    pub prompt: String,
    /// The first message: the project's brief, the inputs, and humans' answers.
    pub message: String,
    pub access: Access,
    /// The JSON Schema of each artifact to submit.
    pub gives: Map<String, Value>,
    /// The same for what may be left out.
    pub may_give: Map<String, Value>,
    /// The name and prompt of each subagent.
    pub subagents: Vec<(String, String)>,
    pub commit_message: String,
    pub driver: Driver,
    pub model: Model,
    pub limits: Limits,
    /// For the whole run.
    pub budget: Amount,
    /// The pause after a provider's first failure. It doubles with each further one.
    pub patience: Duration,
    pub workspace: Arc<Workspace>,
    pub environment: Environment,
    pub stack: Stack,
    pub inputs: Scratch,
    /// Another name for our binary on its `PATH`.
    pub alias: &'static str,
    /// For the agent and what it runs, on top of the environment's.
    pub variables: Vec<(String, String)>,
    /// What its shell may reach.
    pub hosts: Vec<String>,
}

impl Assignment {
    /// Other people's programs run helpers and read files from their surroundings, where a builder could have put its
    /// own. So when one judges, it gets no project and no set-up, and looks through the gateway's tools.
    fn is_apart(&self) -> bool {
        self.access == Access::Judge && !matches!(self.driver, Driver::Builtin)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Its changes are committed.
    Build,
    /// It has a shell, and its changes are thrown away.
    Explore,
    /// It judges a build. It has no shell, or the builder's code could use its token.
    Judge,
}

/// What the gateway needs from the step that it serves.
pub trait Step: Send + Sync + 'static {
    /// What the run has used so far.
    fn spent(&self) -> BoxFuture<'_, Result<Amount, Halt>>;

    /// Writes a call to the ledger.
    fn charge(&self, usage: Usage, cost: Option<Micros>) -> BoxFuture<'_, Result<(), Halt>>;

    fn accept(&self, submitted: Map<String, Value>) -> BoxFuture<'_, Result<Vec<(Type, Valid)>, Refusal>>;
}

pub enum Refusal {
    /// The author is told, and may try again.
    Invalid(String),
    Halt(Halt),
}

impl From<nachtwerk_workspace::Error> for Refusal {
    fn from(error: nachtwerk_workspace::Error) -> Self {
        match error {
            nachtwerk_workspace::Error::Uncommittable(why) => Self::Invalid(why),
            other => Self::Halt(other.into()),
        }
    }
}

pub struct Report {
    pub result: Result<Vec<(Type, Valid)>, Halt>,
    /// A builder's changes, whether or not it got to the end.
    pub commit: Option<Commit>,
    pub transcript: String,
}
