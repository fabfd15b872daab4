//! Going back to a node. All that followed from it is forgotten, so no verdict outlives what it was about.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Illegal, NodeState, Phase, Run, Task};
use crate::graph::Kind;

impl Run {
    /// A loop starts and ends as a whole, so for a node inside one, it is the outermost that starts again.
    pub(super) fn rewind(&mut self, name: &str, text: &str) -> Result<(), Illegal> {
        let graph = Arc::clone(&self.graph);
        let has_run = |&id: &usize| {
            !matches!(self.nodes[graph.outwards(id).last().unwrap_or(id)].phase, Phase::Pending | Phase::Skipped)
        };
        let id = graph.id(name).filter(has_run).ok_or_else(|| Illegal::NotReached(name.to_owned()))?;
        let mut forgotten: HashSet<_> = graph.outwards(id).last().into_iter().collect();
        for &later in &graph.top {
            if graph.nodes[later].waits_for.iter().any(|earlier| forgotten.contains(earlier)) {
                forgotten.insert(later);
            }
        }
        let members = || forgotten.iter().flat_map(|&top| graph.inside(top).into_iter().chain([top]));
        let has_pushed = |id: usize| {
            matches!(graph.nodes[id].kind, Kind::Deliver { .. })
                && matches!(self.nodes[id].phase, Phase::Running | Phase::Finished(..))
        };
        // An approval, a check or a command cannot read, so its loop is told, unless the words may concern a holdout.
        let reader = match graph.nodes[id].kind {
            Kind::Agent { .. } | Kind::Loop { .. } => Some(id),
            Kind::Command { .. } if graph.loop_around(id).is_none() => Some(id),
            _ => graph.loop_around(id).filter(|_| !graph.nodes[id].private),
        };
        match self.ending {
            _ if self.successor.is_some() || self.terms.doubt.is_some() => return Err(Illegal::Undecided),
            _ if members().any(has_pushed) => return Err(Illegal::Pushed),
            _ if reader.is_none() && !text.is_empty() => return Err(Illegal::Deaf(name.to_owned())),
            Some((ender, status)) if members().all(|id| id != ender) => return Err(Illegal::Ended(status)),
            _ => {}
        }
        let rounds = self.rounds();
        for member in members() {
            let answers = std::mem::take(&mut self.nodes[member].answers);
            self.nodes[member] =
                NodeState { answers, answered: true, forgotten_in: self.events + 1, ..NodeState::default() };
        }
        self.forgotten_rounds += rounds - self.rounds();
        // The steps of the other nodes are stopped with these. A node may have been skipped only because the run was ending.
        for node in self.nodes.iter_mut().filter(|node| matches!(node.phase, Phase::Running | Phase::Skipped)) {
            node.phase = Phase::Pending;
        }
        if let Some(reader) = reader.filter(|_| !text.is_empty()) {
            self.nodes[reader].answers.push(text.to_owned());
        }
        (self.asking, self.ending, self.ended) = (None, None, None);
        Ok(())
    }

    /// Whether a human has since gone back to before this task.
    pub fn has_forgotten(&self, task: &Task) -> bool {
        self.graph.id(&task.node).is_some_and(|id| task.event < self.nodes[id].forgotten_in)
    }
}
