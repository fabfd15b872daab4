//! What can happen to a run, and what a run asks for in return.
//!
//! Events, tasks and stops are stored as JSON, so their shape is part of the database's format.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Question;
use crate::artifact::{Change, Type};
use crate::budget::{Grants, Micros};
use crate::graph::Outcome;
use crate::{Digest, words};

words! {
    /// The status of a feature.
    #[derive(Default, JsonSchema)]
    Status {
        #[default]
        Queued = "queued",
        Running = "running",
        Waiting = "waiting",
        Escalated = "escalated",
        Delivered = "delivered",
        Merged = "merged",
        Rejected = "rejected",
        Split = "split",
        Cancelled = "cancelled",
        Done = "done",
    }
}

impl Status {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running | Self::Waiting | Self::Escalated)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The first event of every run. Until it is released, only `early` nodes run.
    Queued {
        inputs: BTreeMap<Type, Digest>,
        base: String,
        released: bool,
        terms: Terms,
    },
    /// The takt has come, and the base branch stands at this commit. None if the remote would not say.
    Released {
        base: Option<String>,
    },
    StepEnded {
        node: String,
        end: StepEnd,
    },
    Answered(Answer),
    /// Someone has changed what the spec requires. Running steps are stopped, and a human is asked.
    SpecChanged {
        spec: Digest,
        changes: String,
    },
    /// A human's words to a node. Its running step is to take them up.
    Told {
        node: String,
        text: String,
    },
    /// A human wants the run to go on from an earlier node, even after it has ended without a delivery.
    Rewound {
        node: String,
        text: String,
    },
    Cancelled,
    /// Its branch is on base, wherever the run stands.
    Merged,
}

/// What holds for one run, whatever its graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub is_supervised: bool,
    /// Humans' answers about changes, from the run that this one repairs.
    pub consents: BTreeMap<String, bool>,
    /// Why this repair starts only if a human says so.
    pub doubt: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepEnd {
    Finished(Finish),
    /// `snapshot` is a `build_result` of what a builder had so far.
    Halted {
        halt: Halt,
        snapshot: Option<Digest>,
    },
}

/// Why a step has no result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Halt {
    /// Only a human can help.
    Stop(Stop),
    /// The surroundings failed. The step is tried again, using no round, after at least `wait` seconds.
    Fault { cause: String, wait: u64 },
    /// An account or a cap allows no call for now. The step starts again once `pause` is lifted, or without one at
    /// once. That uses no round and is no fault.
    Paused { cause: String, pause: Option<String> },
}

impl Halt {
    pub fn fault(cause: impl ToString) -> Self {
        Self::Fault { cause: cause.to_string(), wait: 0 }
    }

    pub fn environment(cause: impl ToString) -> Self {
        Self::Stop(Stop::Environment(cause.to_string()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    /// Two for a command that gives a verdict: `passed`, and the verdict.
    pub outcomes: Vec<Outcome>,
    pub artifacts: BTreeMap<Type, Digest>,
    /// Why, in a few lines, for a human.
    pub summary: String,
    /// For a builder: the digest of its files and disputes, which unlike a commit is the same for the same work.
    pub work: Option<Digest>,
}

/// Why a node cannot go on without a human.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// The agent has a question.
    Blocked {
        question: String,
        options: Vec<String>,
    },
    /// The step met one of its own bounds, or ended without a result.
    Limit(String),
    /// The feature's budget is spent.
    Budget(String),
    /// Something in the surroundings that another try will not mend.
    Environment(String),
    /// A failure that the graph does not route.
    Failed(String),
    Exhausted {
        rounds: u32,
        last: String,
    },
    /// A loop's last round made the same as the one before.
    Stalled {
        rounds: u32,
        last: String,
    },
    /// A hook wants a human to allow a tool call.
    Permission {
        key: String,
        call: String,
        reason: String,
    },
    /// Base does not build, so nothing has been spent.
    BrokenBase(String),
    Approval,
    /// A commit would pass, but changes old tests or protected paths that the plan does not name.
    Undeclared(Vec<Change>),
}

impl Stop {
    /// Whether it is answered with `approve` or `reject`.
    pub fn is_approval(&self) -> bool {
        matches!(self, Self::Approval | Self::Undeclared(_) | Self::Permission { .. })
    }
}

words! {
    #[derive(Default, JsonSchema)]
    Choice {
        #[default]
        Retry = "retry",
        Cancel = "cancel",
        Approve = "approve",
        Reject = "reject",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    pub choice: Choice,
    pub text: String,
    pub rounds: Option<u32>,
    pub budget: Option<Micros>,
    /// Who gave it.
    pub by: Option<String>,
    /// The event that raised the question, if the answer must not go to a later one.
    pub to: Option<u64>,
}

/// What must follow once an event is recorded.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Start(Task),
    Ask(Question),
    Remember(Source, String),
}

words! {
    /// Where an entry of a project's memory comes from.
    Source {
        Answer = "answer",
        Lesson = "lesson",
    }
}

/// All that a worker needs to know to run one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub node: String,
    /// Of the innermost loop; 1 outside loops.
    pub round: u32,
    pub attempt: u32,
    /// The number of the event that led to it.
    pub event: u64,
    /// Faults in a row so far, for the pause before this attempt.
    pub faults: u32,
    /// It cannot start while this pause is in force.
    pub pause: Option<String>,
    /// The attempt before was cut short by a fault, a pause or a hook's question, and this one carries on.
    pub resumes: bool,
    pub base: String,
    /// The `build_result` to start from; otherwise base.
    pub start: Option<Digest>,
    /// The run's spec, for validation. The step sees it only if it is among the inputs too.
    pub spec: Option<Digest>,
    pub inputs: Vec<Given>,
    /// What humans said to this node or its loops.
    pub answers: Vec<String>,
    /// A human's `retry` led to this attempt.
    pub answered: bool,
    /// For a verify node: the newest of what it made in earlier rounds.
    pub previous: BTreeMap<Type, Digest>,
    pub grants: Grants,
}

/// An input as the node names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Given {
    pub name: String,
    pub ty: Type,
    pub digest: Digest,
}

impl StepEnd {
    /// What happened in a word, and why.
    pub fn describe(&self) -> (&'static str, &str) {
        match self {
            Self::Finished(finish) => (finish.outcomes.last().map_or("done", |o| o.as_str()), &finish.summary),
            Self::Halted { halt: Halt::Fault { cause, .. }, .. } => ("fault", cause),
            Self::Halted { halt: Halt::Paused { cause, .. }, .. } => ("paused", cause),
            Self::Halted { halt: Halt::Stop(stop), .. } => match stop {
                Stop::Blocked { question, .. } => ("blocked", question),
                Stop::Limit(why) | Stop::Budget(why) | Stop::Environment(why) | Stop::Failed(why) => ("stopped", why),
                Stop::BrokenBase(why) => ("stopped", why),
                Stop::Undeclared(_) => ("stopped", "changes need approval"),
                Stop::Permission { .. } => ("stopped", "a tool call needs approval"),
                Stop::Exhausted { .. } | Stop::Stalled { .. } | Stop::Approval => ("stopped", ""),
            },
        }
    }
}
