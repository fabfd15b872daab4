//! What can be asked of a run without changing it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Finish, Phase, Run, Status, Terms};
use crate::Digest;
use crate::artifact::Type;
use crate::graph::{Graph, Kind, NodeId, Outcome};

impl Run {
    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    pub fn is_released(&self) -> bool {
        self.released
    }

    pub fn terms(&self) -> Terms {
        Terms { consents: self.grants.consents.clone(), ..self.terms.clone() }
    }

    pub fn inputs(&self) -> &BTreeMap<Type, Digest> {
        &self.inputs
    }

    pub fn spec(&self) -> Option<&Digest> {
        self.inputs.get(&Type::Spec)
    }

    /// The spec with which a new run is to follow this one.
    pub fn successor(&self) -> Option<&Digest> {
        self.ended.and(self.successor.as_ref())
    }

    /// The result that rejected or split the feature.
    pub fn ending(&self) -> Option<&Finish> {
        self.finished(self.ending?.0)
    }

    /// Why the feature was rejected or split, or which nodes failed in a run that is done.
    pub fn reason(&self) -> String {
        match (self.ending, self.ended) {
            (Some((id, _)), _) if !self.graph.nodes[id].private => {
                self.ending().map(|finish| finish.summary.clone()).unwrap_or_default()
            }
            (_, Some(Status::Done)) => self
                .failures()
                .filter(|&id| {
                    self.finished(id).is_some_and(|finish| finish.outcomes.contains(&Outcome::Failed))
                        || !self.graph.nodes[id].may_fail
                })
                .map(|id| format!("`{}` failed.", self.graph.nodes[id].name))
                .collect::<Vec<_>>()
                .join(" "),
            _ => String::new(),
        }
    }

    pub fn status(&self) -> Status {
        match (self.ended, self.asking.map(|id| &self.nodes[id].phase)) {
            (Some(status), _) => status,
            _ if self.successor.is_some() || self.terms.doubt.is_some() => Status::Escalated,
            (_, Some(Phase::Stopped(stop))) if stop.is_approval() => Status::Waiting,
            (_, Some(_)) => Status::Escalated,
            _ if self.released => Status::Running,
            _ => Status::Queued,
        }
    }

    /// A node's state in a word, and for a loop that has begun, its round and its bound.
    pub fn state(&self, id: NodeId) -> (&'static str, Option<(u32, u32)>) {
        let (node, state) = (&self.graph.nodes[id], &self.nodes[id]);
        let word = match &state.phase {
            Phase::Pending => "pending",
            Phase::Skipped => "skipped",
            // It lets the run pass, but nobody has approved anything.
            Phase::Finished(..)
                if matches!(node.kind, Kind::Approval { is_supervision: true, .. }) && !self.terms.is_supervised =>
            {
                "skipped"
            }
            Phase::Finished(_, finish) => finish.outcomes.last().map_or("done", |outcome| outcome.as_str()),
            _ if self.ended.is_some() => "cancelled",
            Phase::Stopped(_) => "asking",
            Phase::Running | Phase::Looping => "running",
        };
        let rounds = match node.kind {
            Kind::Loop { max_rounds, .. } if node.kind_name() == "loop" && state.round > 0 => {
                Some((state.round, max_rounds.saturating_add(state.more_rounds)))
            }
            _ => None,
        };
        (word, rounds)
    }

    /// How many rounds building has taken.
    pub fn rounds(&self) -> u32 {
        let builders = (0..self.nodes.len()).filter(|&id| self.graph.nodes[id].is_builder());
        let rounds = |id| self.graph.outwards(id).map(|id| self.nodes[id].round).chain([self.nodes[id].attempt.min(1)]);
        self.forgotten_rounds + builders.flat_map(rounds).max().unwrap_or(0)
    }
}
