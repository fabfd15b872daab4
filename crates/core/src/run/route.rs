//! The routing rules: which nodes start, which are skipped, when a loop goes round, and when a run ends.
//!
//! After every event, a run that has not ended has a running step, an open question, or waits for its takt.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Dated, Effect, Finish, Given, Phase, Question, Run, Status, Stop, Task};
use crate::Digest;
use crate::artifact::Type;
use crate::graph::{Condition, Input, Kind, NodeId, Outcome};

impl Run {
    pub(super) fn advance(&mut self) -> Vec<Effect> {
        let graph = Arc::clone(&self.graph);
        let halts = |phase: &Phase| matches!(phase, Phase::Stopped(stop) if *stop != Stop::Approval);
        let halted = self.ending.is_none() && self.nodes.iter().any(|node| halts(&node.phase));
        let mut effects = Vec::new();
        if self.asking.is_some() {
            return effects;
        }
        if !halted && self.settle(&graph.top, &mut effects) {
            self.conclude();
        }
        // A question waits for running steps, so that an escalated feature holds no slot. A paused one may
        // be waiting for this very answer.
        if self.ended.is_none() && !self.nodes.iter().any(|node| node.phase == Phase::Running && node.pause.is_none()) {
            let stopped = self.nodes.iter().enumerate().filter_map(|(id, node)| match &node.phase {
                Phase::Stopped(stop) => Some((id, stop)),
                _ => None,
            });
            if let Some((id, stop)) = stopped.min_by_key(|(_, stop)| **stop == Stop::Approval) {
                self.asking = Some(id);
                let taken: BTreeSet<_> = graph.nodes[id].takes.iter().filter_map(|input| input.from).collect();
                let said: Vec<_> = taken.into_iter().filter_map(|from| Some(&*self.finished(from)?.summary)).collect();
                effects.push(Effect::Ask(Question::new(&graph.nodes[id], stop, said.join("\n\n").trim())));
            }
        }
        effects
    }

    /// Moves each of `members` as far as it can go. Returns whether all are finished or skipped.
    fn settle(&mut self, members: &[NodeId], effects: &mut Vec<Effect>) -> bool {
        let mut all = true;
        for &id in members {
            match self.nodes[id].phase {
                Phase::Pending if self.graph.nodes[id].waits_for.iter().all(|&id| self.is_settled(id)) => {
                    self.begin(id, effects);
                }
                Phase::Stopped(_) if self.ending.is_some() => self.skip(id),
                _ => {}
            }
            if matches!(self.nodes[id].phase, Phase::Looping) {
                self.turn(id, effects);
            }
            all &= self.is_settled(id);
        }
        all
    }

    fn is_settled(&self, id: NodeId) -> bool {
        matches!(self.nodes[id].phase, Phase::Finished(..) | Phase::Skipped)
    }

    fn holds(&self, condition: &Condition) -> bool {
        self.finished(condition.node).is_some_and(|finish| finish.outcomes.contains(&condition.outcome))
    }

    fn begin(&mut self, id: NodeId, effects: &mut Vec<Effect>) {
        let graph = Arc::clone(&self.graph);
        let node = &graph.nodes[id];
        let (delivers, earlier) = (matches!(node.kind, Kind::Deliver { .. }), &graph.top[..graph.before_delivery]);
        if delivers && !earlier.iter().all(|&id| self.is_settled(id)) {
            return;
        }
        let around = || graph.outwards(id).map(|id| &graph.nodes[id]);
        let routed_from = |ender| around().flat_map(|node| &node.when).any(|c| c.node == ender && self.holds(c));
        let runs = (node.when.is_empty() || node.when.iter().any(|condition| self.holds(condition)))
            && node.after.iter().all(|(id, _)| self.finished(*id).is_some())
            && node.takes.iter().all(|input| input.optional || self.artifact(id, input).is_some())
            && (!node.is_condition || self.needs_judging(id))
            && (!delivers || self.failures().all(|id| graph.nodes[id].may_fail))
            && self.ending.is_none_or(|(ender, _)| routed_from(ender));
        if !runs {
            return self.skip(id);
        }
        if matches!(node.kind, Kind::Loop { .. }) {
            (self.nodes[id].phase, self.nodes[id].round) = (Phase::Looping, 1);
        } else if !self.released && !around().any(|node| node.early) {
            // It stays pending until the takt.
        } else if matches!(node.kind, Kind::Approval { is_supervision: true, .. }) && !self.terms.is_supervised {
            self.finish(id, Finish { outcomes: vec![Outcome::Approved], ..Finish::default() });
        } else if matches!(node.kind, Kind::Approval { .. }) {
            self.nodes[id].phase = Phase::Stopped(Stop::Approval);
        } else {
            self.nodes[id].phase = Phase::Running;
            self.nodes[id].attempt += 1;
            self.nodes[id].is_behind = false;
            effects.push(Effect::Start(self.task(id)));
        }
    }

    /// A model is asked only about a round that did something, and that nothing else has already failed.
    fn needs_judging(&self, judge: NodeId) -> bool {
        let node = &self.graph.nodes[judge];
        let mut goals = node.parent.iter().flat_map(|&around| self.graph.nodes[around].until());
        goals.all(|goal| goal.node == judge || self.holds(goal))
            && node.waits_for.iter().any(|&id| self.finished(id).is_some())
    }

    /// What a loop's round came to. Where there are builders, others' words do not count, since a judge never says the
    /// same twice. Their outcomes do, and so does a holdout that an arbiter has revised.
    fn made(&self, id: NodeId) -> Option<Digest> {
        let finishes: Vec<_> = self.graph.inside(id).into_iter().filter_map(|member| self.finished(member)).collect();
        let has_builder = finishes.iter().any(|finish| finish.work.is_some());
        let artifacts = finishes.iter().flat_map(|finish| &finish.artifacts);
        let counted = artifacts.filter(|(ty, _)| !has_builder || **ty == Type::Holdout).map(|(_, digest)| digest);
        let made: Vec<_> = counted.chain(finishes.iter().flat_map(|finish| &finish.work)).collect();
        let outcomes: Vec<_> = finishes.iter().map(|finish| &finish.outcomes).collect();
        // A loop that gives nothing may be waiting for something outside.
        (!made.is_empty()).then(|| Digest::of(format!("{made:?} {outcomes:?}")))
    }

    fn skip(&mut self, id: NodeId) {
        for id in self.graph.inside(id).into_iter().chain([id]) {
            self.nodes[id].phase = Phase::Skipped;
        }
    }

    /// Runs a loop's body, and at the end of a round decides between its goal, another round and a human.
    fn turn(&mut self, id: NodeId, effects: &mut Vec<Effect>) {
        let graph = Arc::clone(&self.graph);
        let Kind::Loop { body, until, max_rounds } = &graph.nodes[id].kind else { return };
        while self.settle(body, effects) {
            let (round, more_rounds) = (self.nodes[id].round, self.nodes[id].more_rounds);
            let is_skipped = body.iter().all(|&member| self.finished(member).is_none());
            self.nodes[id].phase = if !is_skipped && until.iter().all(|goal| self.holds(goal)) {
                Phase::Finished(self.events, Finish { outcomes: vec![Outcome::Done], ..Finish::default() })
            } else if self.ending.is_some() || is_skipped {
                Phase::Skipped
            } else if round >= max_rounds.saturating_add(more_rounds) {
                Phase::Stopped(Stop::Exhausted { rounds: round, last: self.shortfall(id) })
            } else if self.nodes[id].made.is_some() && self.nodes[id].made == self.made(id) {
                Phase::Stopped(Stop::Stalled { rounds: round, last: self.shortfall(id) })
            } else {
                self.next_round(id);
                continue;
            };
            return;
        }
    }

    pub(super) fn next_round(&mut self, id: NodeId) {
        self.nodes[id].made = self.made(id);
        for member in self.graph.inside(id) {
            let state = &mut self.nodes[member];
            state.made = None;
            (state.attempt, state.round, state.more_rounds) = (0, 0, 0);
            let mut given = state.earlier.clone();
            if let Phase::Finished(event, finish) = std::mem::take(&mut state.phase) {
                given.extend(finish.artifacts.into_iter().map(|(ty, digest)| ((member, ty), (event, digest))));
            }
            // An inner loop remembers the round that just ended too.
            for around in self.graph.outwards(member).skip(1) {
                for (key, dated) in &given {
                    let known = self.nodes[around].earlier.entry(key.clone()).or_insert_with(|| dated.clone());
                    if known.0 < dated.0 {
                        known.clone_from(dated);
                    }
                }
                if around == id {
                    break;
                }
            }
        }
        self.nodes[id].phase = Phase::Looping;
        self.nodes[id].round += 1;
    }

    /// What went wrong in or under `id`, without the words of any node that saw a holdout.
    fn shortfall(&self, id: NodeId) -> String {
        let told = self.graph.inside(id).into_iter().chain([id]).filter_map(|member| {
            let (node, finish) = (&self.graph.nodes[member], self.finished(member)?);
            let outcome = finish.outcomes.iter().find(|o| o.is_failure() || **o == Outcome::Rejected)?;
            let why = if node.private { "" } else { finish.summary.trim() };
            Some(format!("{} {outcome}{}{why}", node.name, if why.is_empty() { "" } else { ": " }))
        });
        told.collect::<Vec<_>>().join("\n")
    }

    /// The nodes whose last result is a failure.
    pub(super) fn failures(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len())
            .filter(|&id| self.finished(id).is_some_and(|finish| finish.outcomes.iter().any(|o| o.is_failure())))
    }

    /// Ends a run whose nodes have all settled. One that was meant to deliver and failed asks instead.
    fn conclude(&mut self) {
        let graph = Arc::clone(&self.graph);
        let delivers: Vec<_> =
            graph.top.iter().filter(|&&id| matches!(graph.nodes[id].kind, Kind::Deliver { .. })).collect();
        // What a delivery's own edges lead from is the likeliest cause.
        let mut upstream: BTreeSet<_> = delivers.iter().map(|&&id| id).collect();
        for id in graph.top.iter().rev() {
            if upstream.contains(id) {
                upstream.extend(&graph.nodes[*id].waits_for);
            }
        }
        let outermost = |id| graph.outwards(id).last().unwrap_or(id);
        let suspects = self.failures().map(|id| (upstream.contains(&outermost(id)), !graph.nodes[id].may_fail, id));
        let culprit =
            suspects.filter(|&(upstream, unforeseen, _)| !delivers.is_empty() && (upstream || unforeseen)).max();
        if delivers.iter().any(|&&id| self.finished(id).is_some()) {
            self.ended = Some(Status::Delivered);
        } else if let Some((_, status)) = self.ending {
            self.ended = Some(status);
        } else if let Some(outermost) = culprit.map(|(.., id)| outermost(id)) {
            self.nodes[outermost].phase = Phase::Stopped(Stop::Failed(self.shortfall(outermost)));
            self.reopen_after(outermost);
        } else {
            self.ended = Some(Status::Done);
        }
    }

    /// Forgets all that followed from `id`, because another try may route differently and give other artifacts.
    fn reopen_after(&mut self, id: NodeId) {
        let graph = Arc::clone(&self.graph);
        for &later in &graph.top {
            let node = &graph.nodes[later];
            if later != id
                && (matches!(node.kind, Kind::Deliver { .. }) || !node.waits_for.iter().all(|&id| self.is_settled(id)))
            {
                for member in graph.inside(later).into_iter().chain([later]) {
                    self.nodes[member].phase = Phase::Pending;
                }
            }
        }
    }

    fn artifact(&self, taker: NodeId, input: &Input) -> Option<Dated> {
        let Some(from) = input.from else { return Some((0, self.inputs.get(&input.ty)?.clone())) };
        if input.last {
            let around = self.graph.shared_loop(taker, from)?;
            return self.nodes[around].earlier.get(&(from, input.ty.clone())).cloned();
        }
        let Phase::Finished(event, finish) = &self.nodes[from].phase else { return None };
        Some((*event, finish.artifacts.get(&input.ty)?.clone()))
    }

    fn task(&self, id: NodeId) -> Task {
        let (node, state) = (&self.graph.nodes[id], &self.nodes[id]);
        let given = |input: &Input| {
            Some(Given { name: input.name.clone(), ty: input.ty.clone(), digest: self.artifact(id, input)?.1 })
        };
        let mut inputs: Vec<_> = node.takes.iter().filter_map(given).collect();
        if let Kind::Deliver { verified_by } = node.kind
            && let Some(digest) = self.finished(verified_by).and_then(|finish| finish.artifacts.get(&Type::TestReport))
        {
            let name = format!("{}.test_report", self.graph.nodes[verified_by].name);
            inputs.insert(0, Given { name, ty: Type::TestReport, digest: digest.clone() });
        }
        let builds = node.inputs(&Type::BuildResult).filter_map(|input| self.artifact(id, input));
        let newest = builds.max_by_key(|(event, _)| *event).map(|(_, digest)| digest);
        Task {
            node: node.name.clone(),
            round: self.graph.loop_around(id).map_or(1, |parent| self.nodes[parent].round),
            attempt: state.attempt,
            event: self.events,
            faults: state.faults,
            pause: state.pause.clone(),
            resumes: state.resumes,
            base: self.base.clone(),
            start: state.snapshot.clone().or(newest),
            spec: self.spec().cloned(),
            inputs,
            answers: self
                .graph
                .outwards(id)
                .flat_map(|id| &self.nodes[id].answers)
                .chain(&self.told)
                .cloned()
                .collect(),
            answered: state.answered,
            previous: state.previous.clone(),
            grants: self.grants.clone(),
        }
    }
}
