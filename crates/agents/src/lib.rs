//! Agents, and the gateway that is their only way out of the sandbox.
//!
//! An agent is a program in a sandbox that holds a token for one step. The provider's key, the budget and the
//! judgement of what it submits all stay on the daemon's side.

pub mod builtin;
pub mod client;
mod drivers;
mod gateway;
mod model;
mod rpc;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_core::artifact::{TestReport, Type, Valid};
use nachtwerk_core::budget::{Amount, Limits, Usage};
use nachtwerk_core::guard::Guard;
use nachtwerk_core::run::Halt;
use nachtwerk_workspace::{Commit, Environment, Scratch, Stack, Workspace};
use serde_json::{Map, Value};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use drivers::{Acp, Driver, read_streams};
pub use gateway::{Decision, Event, Hook, Server, Verdict, parse, tool, try_model};
pub use model::{Api, Model};
pub use session::run;

/// One step's work for an agent.
pub struct Assignment {
    pub node: String,
    pub prompt: String,
    /// The first message: the project's brief, the inputs, and humans' answers.
    pub message: String,
    /// Follows the message for the agent, but not for its subagents.
    pub earlier_attempt: String,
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
    /// How long the agent, or its provider, may do nothing that we can see.
    pub silence: Duration,
    /// Those that [`Step::call`] serves, as MCP lists them.
    pub tools: Vec<Value>,
    pub servers: Vec<Server>,
    pub hooks: Vec<Hook>,
    /// Humans' answers to hooks that asked.
    pub consents: BTreeMap<String, bool>,
    pub has_checks: bool,
    pub must_pass_checks: bool,
    pub guard: Arc<Guard>,
    /// Whether agent programs take a file as their instructions or settings.
    pub is_instruction: fn(&std::path::Path) -> bool,
    pub tasks: TaskTracker,
    /// Gets the transcript as it grows.
    pub progress: UnboundedSender<String>,
    /// Once cancelled, the attempt ends as a pause, which keeps a builder's files.
    pub interrupt: CancellationToken,
    /// The pause after a provider's first failure. It doubles with each further one.
    pub patience: Duration,
    pub workspace: Arc<Workspace>,
    pub environment: Environment,
    pub stack: Stack,
    pub inputs: Arc<Scratch>,
    /// Another name for our binary on its `PATH`.
    pub alias: &'static str,
    /// For the agent and what it runs, on top of the environment's.
    pub variables: Vec<(String, String)>,
    /// What its shell may reach.
    pub hosts: Vec<String>,
    /// The project's key that would allow another.
    pub hosts_setting: &'static str,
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
    /// Writes a call to the ledger, if there is one, and sets the step's reservation to as much of `wanted` as is free.
    fn book(&self, call: Option<Usage>, wanted: Amount) -> BoxFuture<'_, Result<Room, Halt>>;

    /// What follows if the cap at this place in [`Room::left`] has too little left.
    fn exhausted(&self, cap: usize, left: Amount, needed: Amount) -> BoxFuture<'_, Halt>;

    /// Keeps other steps from the model, and says what follows for this one if it gives up.
    fn suspend(&self, outage: Outage, cause: String) -> BoxFuture<'_, Halt>;

    fn audit(&self, decision: Decision) -> BoxFuture<'_, Result<(), Halt>>;

    /// Verifies a commit without holdouts.
    fn check<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<TestReport, Halt>>;

    fn call<'a>(&'a self, tool: &'a str, arguments: Value) -> BoxFuture<'a, Result<String, Refusal>>;

    fn accept(&self, submitted: Map<String, Value>) -> BoxFuture<'_, Result<Accepted, Refusal>>;
}

pub struct Room {
    pub reserved: Amount,
    /// What each cap would have left if no running step had reserved anything.
    pub left: Vec<Amount>,
}

/// Why a provider will not serve any step for now.
#[derive(Clone, Copy, Debug)]
pub enum Outage {
    /// A rate or usage limit, with the time until its reset.
    Limit(Duration),
    /// The key is rejected, or has no credit.
    Credential,
    /// The key may not use this model, or there is none of that name.
    Model,
}

#[derive(Default)]
pub struct Accepted {
    pub artifacts: Vec<(Type, Valid)>,
    /// The criteria whose holdouts a builder takes to be wrong.
    pub disputes: Vec<String>,
}

pub enum Refusal {
    /// The author is told, and may try again.
    Invalid(String),
    Halt(Halt),
}

impl From<Halt> for Refusal {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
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
    pub result: Result<Accepted, Halt>,
    /// A builder's changes, whether or not it got to the end.
    pub commit: Option<Commit>,
    pub transcript: String,
}
