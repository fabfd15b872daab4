//! Graphs. A [`Graph`] exists only once its source has passed all five proofs, so the rest of the program
//! need not doubt a name, a bound or an edge.

mod condition;
mod edges;
mod fields;
mod include;
mod order;
mod parse;
mod proofs;
mod staff;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use include::SHIPPED;
pub use staff::{Program, Staff};

use crate::artifact::Type;
use crate::budget::Overrides;
use crate::words;

/// An index into [`Graph::nodes`].
pub type NodeId = usize;
/// Bytes of the graph's text.
pub type Span = Range<usize>;

/// A graph's text with every file that it names: what a run pins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Source {
    pub text: String,
    pub files: BTreeMap<String, String>,
}

/// One thing that is wrong with a graph, where it stands, and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub at: Span,
    /// Which of the five proofs fails.
    pub proof: u8,
    pub message: String,
    pub fix: String,
}

#[derive(Debug)]
pub struct Graph {
    pub name: String,
    pub description: String,
    pub takes: Vec<Type>,
    /// For a graph that includes this one: the node that gives each type.
    gives: BTreeMap<Type, NodeId>,
    /// Stands in if the text that is given as its spec has no criteria.
    pub criterion: Option<String>,
    /// In the order of the file.
    pub nodes: Vec<Node>,
    /// The nodes outside all loops, each after those it waits for. Subagents are not scheduled, so not listed.
    pub top: Vec<NodeId>,
    /// How many of `top` do not follow a delivery. They come first, and a delivery waits for them all.
    pub before_delivery: usize,
    /// The JSON Schemas of the graph's own types.
    pub schemas: BTreeMap<String, Value>,
    pub source: Source,
    ids: HashMap<String, NodeId>,
}

#[derive(Debug, Default)]
pub struct Node {
    pub name: String,
    pub kind: Kind,
    /// The loop whose body holds this node.
    pub parent: Option<NodeId>,
    pub early: bool,
    pub takes: Vec<Input>,
    pub gives: Vec<Type>,
    /// The node runs if any of these holds, or if there are none.
    pub when: Vec<Condition>,
    pub after: Vec<(NodeId, Span)>,
    pub limits: Overrides,
    /// For an agent: its own choice, which goes before its role's.
    pub staff: Staff,
    /// For a builder: its `submit` is refused while the project's checks are red.
    pub must_pass_checks: bool,
    /// It judges its loop's `condition`, last in a round, and only if the rest of the goal holds.
    pub is_condition: bool,
    /// The siblings that must have settled first, because of this node's edges or those of nodes inside it.
    pub waits_for: Vec<NodeId>,
    /// Some `when` or `until` names this node, so its failure does not stop the run.
    pub routed: bool,
    /// Some `when` or `until` names its failure itself, so a delivery can go ahead in spite of it.
    pub may_fail: bool,
    /// Its words may hold a holdout, so they are shown only to the operator.
    pub private: bool,
    /// For a `graph` node.
    included: Option<include::Included>,
    at: Span,
    gives_at: Span,
    /// The node has a fault, so proofs that would only repeat it stay silent.
    broken: bool,
}

#[derive(Debug)]
pub enum Kind {
    Agent {
        role: String,
        prompt: String,
    },
    Loop {
        /// Each after those it waits for.
        body: Vec<NodeId>,
        until: Vec<Condition>,
        max_rounds: u32,
    },
    Subagent {
        of: NodeId,
        prompt: String,
    },
    Command {
        run: String,
    },
    /// A `command` node that runs one of the project's deployment commands, with their secrets.
    Deploy {
        command: String,
    },
    Publish {
        /// The graph's own words, above those that the node takes.
        text: String,
    },
    Verify {
        /// The prompt of the agent that rules on a disputed holdout.
        arbiter: Option<String>,
    },
    Approval {
        question: String,
        /// It asks only in a supervised project, and otherwise approves.
        is_supervision: bool,
    },
    Deliver {
        /// The `verify` node that is proven to have passed on the delivered commit.
        verified_by: NodeId,
    },
}

/// An incoming edge.
#[derive(Clone, Debug)]
pub struct Input {
    /// As written, without a trailing `?`.
    pub name: String,
    /// None for an input of the graph itself.
    pub from: Option<NodeId>,
    pub ty: Type,
    pub last: bool,
    pub optional: bool,
    at: Span,
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub node: NodeId,
    pub outcome: Outcome,
    at: Span,
}

words! {
    Outcome {
        Done = "done",
        Passed = "passed",
        Failed = "failed",
        Accepted = "accepted",
        Rejected = "rejected",
        Split = "split",
        Approved = "approved",
        ChangesRequested = "changes_requested",
    }
}

impl Outcome {
    /// A command that gives a verdict has `passed` as well, so that one rules out only `failed`.
    fn excludes(self, other: Self) -> bool {
        self != other && (![self, other].contains(&Self::Passed) || [self, other].contains(&Self::Failed))
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::ChangesRequested)
    }
}

impl Graph {
    /// Reads and proves a graph. `read` supplies the prompts and schemas that it names.
    pub fn check(text: &str, read: &dyn Fn(&str) -> Result<String, String>) -> Result<Graph, Vec<Fault>> {
        let mut faults = Vec::new();
        let Some(mut graph) =
            parse::parse(text, include::Files { read, folder: "", includes: &Cell::new(0) }, &mut faults)
        else {
            return Err(faults);
        };
        let acyclic = order::order(&mut graph, &mut faults);
        proofs::prove(&mut graph, acyclic, &mut faults);
        faults.sort_by_key(|fault| fault.at.start);
        if faults.is_empty() { Ok(graph) } else { Err(faults) }
    }

    pub fn from_source(source: &Source) -> Result<Graph, Vec<Fault>> {
        Self::check(&source.text, &|path| source.files.get(path).cloned().ok_or_else(|| "it was not pinned".into()))
    }

    pub fn id(&self, name: &str) -> Option<NodeId> {
        self.ids.get(name).copied()
    }

    /// `id`, then the loops around it from the inside out.
    pub fn outwards(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| self.nodes[id].parent)
    }

    /// The innermost loop around `id` that can go round.
    pub fn loop_around(&self, id: NodeId) -> Option<NodeId> {
        self.outwards(id).skip(1).find(|&around| self.nodes[around].included.is_none())
    }

    pub fn delivers(&self) -> bool {
        self.before_delivery < self.top.len()
    }

    /// Whether some node cannot do without the graph's input of this type.
    pub fn needs(&self, ty: &Type) -> bool {
        self.nodes.iter().flat_map(|node| node.inputs(ty)).any(|input| input.from.is_none() && !input.optional)
    }

    /// The innermost loop that holds both nodes.
    pub fn shared_loop(&self, a: NodeId, b: NodeId) -> Option<NodeId> {
        self.outwards(a).skip(1).find(|&around| self.holds(around, b))
    }

    /// Whether `inner` lies inside the loop `around`, at any depth.
    pub fn holds(&self, around: NodeId, inner: NodeId) -> bool {
        self.outwards(inner).skip(1).any(|id| id == around)
    }

    /// Every node inside the loop `id`, at any depth.
    pub fn inside(&self, id: NodeId) -> Vec<NodeId> {
        self.nodes[id].body().iter().flat_map(|&member| [vec![member], self.inside(member)]).flatten().collect()
    }

    /// The subagents that `id` may start, as name and prompt.
    pub fn subagents(&self, id: NodeId) -> impl Iterator<Item = (&str, &str)> {
        self.nodes.iter().filter_map(move |node| match &node.kind {
            Kind::Subagent { of, prompt } if *of == id => Some((node.name.as_str(), prompt.as_str())),
            _ => None,
        })
    }
}

impl Node {
    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            _ if self.included.is_some() => "graph",
            Kind::Agent { .. } => "agent",
            Kind::Loop { .. } => "loop",
            Kind::Subagent { .. } => "subagent",
            Kind::Command { .. } | Kind::Deploy { .. } => "command",
            Kind::Verify { .. } => "verify",
            Kind::Approval { .. } => "approval",
            Kind::Deliver { .. } => "deliver",
            Kind::Publish { .. } => "publish",
        }
    }

    pub fn is_builder(&self) -> bool {
        self.gives.contains(&Type::BuildResult)
    }

    pub fn inputs<'a>(&'a self, ty: &'a Type) -> impl Iterator<Item = &'a Input> {
        self.takes.iter().filter(move |input| input.ty == *ty)
    }

    pub fn body(&self) -> &[NodeId] {
        if let Kind::Loop { body, .. } = &self.kind { body } else { &[] }
    }

    pub fn until(&self) -> &[Condition] {
        if let Kind::Loop { until, .. } = &self.kind { until } else { &[] }
    }

    /// The outcomes that `when` and `until` can name.
    pub fn outcomes(&self) -> Vec<Outcome> {
        use Outcome::*;
        let mut outcomes = match self.kind {
            Kind::Command { .. } | Kind::Deploy { .. } | Kind::Verify { .. } => vec![Passed, Failed],
            Kind::Approval { .. } => vec![Approved, Rejected],
            _ => vec![],
        };
        if self.gives.contains(&Type::Intake) {
            outcomes.extend([Accepted, Rejected, Split]);
        }
        if self.gives.contains(&Type::Review) {
            outcomes.extend([Approved, ChangesRequested]);
        }
        if outcomes.is_empty() { vec![Done] } else { outcomes }
    }
}

impl Default for Kind {
    fn default() -> Self {
        Self::Verify { arbiter: None }
    }
}

fn fault(proof: u8, at: &Span, message: impl Into<String>, fix: impl Into<String>) -> Fault {
    Fault { at: at.clone(), proof, message: message.into(), fix: fix.into() }
}
