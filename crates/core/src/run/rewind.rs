//! Going back to a node. All that followed from it is forgotten, so no verdict outlives what it was about.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Illegal, NodeState, Phase, Run};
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
            let node = &graph.nodes[later];
            // A node may have been skipped only because the run was ending, or a delivery because of any failure.
            let is_open = self.nodes[later].phase == Phase::Skipped || matches!(node.kind, Kind::Deliver { .. });
            if is_open || node.waits_for.iter().any(|earlier| forgotten.contains(earlier)) {
                forgotten.insert(later);
            }
        }
        if self.ending.is_some_and(|(ender, _)| graph.outwards(ender).any(|it| forgotten.contains(&it))) {
            self.ending = None;
        } else if let Some((_, status)) = self.ending {
            return Err(Illegal::Ended(status));
        }
        for member in forgotten.into_iter().flat_map(|top| graph.inside(top).into_iter().chain([top])) {
            let answers = std::mem::take(&mut self.nodes[member].answers);
            self.nodes[member] = NodeState { answers, answered: true, ..NodeState::default() };
        }
        // The steps of the other nodes are stopped with these, and start again.
        self.nodes.iter_mut().filter(|node| node.phase == Phase::Running).for_each(|node| node.phase = Phase::Pending);
        self.nodes[id].answers.extend(Some(text.trim().to_owned()).filter(|text| !text.is_empty()));
        (self.asking, self.ended, self.successor) = (None, None, None);
        Ok(())
    }
}
