//! The run state machine: state and an event give new state and effects.
//!
//! A run's state is its events applied in order, so live runs and recovery take the same path. This file holds
//! the legal transitions; `route` decides what runs next.

mod event;
mod look;
mod question;
mod rewind;
mod route;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use event::{Answer, Choice, Effect, Event, Finish, Given, Halt, Source, Status, StepEnd, Stop, Task, Terms};
pub use question::{Offer, Problem, Question};

use crate::Digest;
use crate::artifact::{Blob, Type};
use crate::budget::Grants;
use crate::graph::{Graph, Kind, NodeId, Outcome};

/// Faults in a row after which a human is asked.
pub const MAX_FAULTS: u32 = 5;

#[derive(Clone, Debug)]
pub struct Run {
    graph: Arc<Graph>,
    /// How many events have been applied.
    events: u64,
    inputs: BTreeMap<Type, Digest>,
    base: String,
    released: bool,
    nodes: Vec<NodeState>,
    /// The node whose question is open.
    asking: Option<NodeId>,
    /// The event that raised the newest question.
    asked_in: u64,
    terms: Terms,
    /// What a human said before any node ran.
    told: Vec<String>,
    /// A changed spec. While the run lasts, it waits for a human's word on it; after that, a new run takes it.
    successor: Option<Digest>,
    grants: Grants,
    /// The node whose `rejected` or `split` ends the feature, once what it routes to has run.
    ending: Option<(NodeId, Status)>,
    ended: Option<Status>,
    /// What reviewers sent back. It is remembered if the run ends well, which shows that it could be mended.
    lessons: Vec<String>,
    /// Of building, before a human went back.
    forgotten_rounds: u32,
}

#[derive(Clone, Debug, Default)]
struct NodeState {
    phase: Phase,
    attempt: u32,
    faults: u32,
    pause: Option<String>,
    resumes: bool,
    snapshot: Option<Digest>,
    answers: Vec<String>,
    answered: bool,
    /// A message has come since its step was made.
    is_behind: bool,
    /// The event by which a human last went back to before it.
    forgotten_in: u64,
    previous: BTreeMap<Type, Digest>,
    /// For a loop: the current round, the rounds that humans added, and the newest artifacts of earlier rounds.
    round: u32,
    more_rounds: u32,
    earlier: BTreeMap<(NodeId, Type), Dated>,
    /// For a loop: what the round before made.
    made: Option<Digest>,
}

/// An artifact with the number of the event that brought it.
type Dated = (u64, Digest);

#[derive(Clone, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Pending,
    Running,
    Looping,
    Stopped(Stop),
    Skipped,
    Finished(u64, Finish),
}

/// An event that cannot happen in the run's state. The state is unchanged.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Illegal {
    #[error("it has already ended as {0}")]
    Ended(Status),
    #[error("it has no open question, or another one by now")]
    NoQuestion,
    #[error("its question is answered with {0}")]
    WrongChoice(&'static str),
    #[error("`{0}` is not running")]
    NotRunning(String),
    #[error("`{0}` has no such outcome")]
    WrongOutcome(String),
    #[error("`{0}` has not run yet")]
    NotReached(String),
    #[error("that would deliver it again; to change a pull request, retry without a node")]
    Pushed,
    #[error("its question is about the whole run; answer that first")]
    Undecided,
    #[error("`{0}` cannot read a hint; go back to an agent, or leave the text out")]
    Deaf(String),
    #[error("it is queued once and released once, in that order")]
    OutOfOrder,
}

impl Run {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self {
            nodes: vec![NodeState::default(); graph.nodes.len()],
            graph,
            events: 0,
            inputs: BTreeMap::new(),
            base: String::new(),
            released: false,
            asking: None,
            asked_in: 0,
            terms: Terms::default(),
            told: Vec::new(),
            successor: None,
            grants: Grants::default(),
            ending: None,
            ended: None,
            lessons: Vec::new(),
            forgotten_rounds: 0,
        }
    }

    pub fn apply(&mut self, event: &Event) -> Result<Vec<Effect>, Illegal> {
        let may_follow = |status| match event {
            Event::Merged => status != Status::Merged,
            Event::Rewound { .. } => matches!(status, Status::Cancelled | Status::Rejected | Status::Done),
            _ => false,
        };
        if let Some(status) = self.ended.filter(|status| !may_follow(*status)) {
            return Err(Illegal::Ended(status));
        }
        let mut effects = Vec::new();
        match (event, self.events) {
            (Event::Queued { inputs, base, released, terms }, 0) => {
                (self.terms, self.grants.consents) = (terms.clone(), terms.consents.clone());
                effects.extend(terms.doubt.as_deref().map(|why| Effect::Ask(Question::about_repair(why))));
                (self.inputs, self.base, self.released) = (inputs.clone(), base.clone(), *released);
            }
            (Event::Queued { .. }, _) | (_, 0) => return Err(Illegal::OutOfOrder),
            (Event::Released { .. }, _) if self.released => return Err(Illegal::OutOfOrder),
            (Event::Released { base }, _) => {
                (self.base, self.released) = (base.as_ref().unwrap_or(&self.base).clone(), true)
            }
            (Event::StepEnded { node, end }, _) => self.end_step(node, end)?,
            (Event::Told { node, text }, _) => {
                let id = self.graph.id(node).filter(|&id| self.nodes[id].phase == Phase::Running);
                let state = &mut self.nodes[id.ok_or_else(|| Illegal::NotRunning(node.clone()))?];
                state.answers.push(text.clone());
                state.is_behind = true;
            }
            (Event::Rewound { node, text }, _) => self.rewind(node, text)?,
            (Event::Merged, _) => (self.ended, self.successor) = (Some(Status::Merged), None),
            (Event::SpecChanged { spec, changes }, _) => {
                self.nodes
                    .iter_mut()
                    .filter(|node| node.phase == Phase::Running)
                    .for_each(|node| node.phase = Phase::Pending);
                (self.asking, self.terms.doubt, self.successor) = (None, None, Some(spec.clone()));
                effects.push(Effect::Ask(Question::about_spec(changes)));
            }
            (Event::Answered(answer), _) if answer.to.is_some_and(|to| to != self.asked_in) => {
                return Err(Illegal::NoQuestion);
            }
            (Event::Answered(answer), _) if self.terms.doubt.is_some() => match answer.choice {
                Choice::Retry => {
                    self.told.extend(Some(answer.text.clone()).filter(|text| !text.is_empty()));
                    self.terms.doubt = None;
                }
                Choice::Cancel => self.ended = Some(Status::Cancelled),
                _ => return Err(Illegal::WrongChoice("`retry` or `cancel`")),
            },
            (Event::Answered(answer), _) if self.successor.is_some() => match answer.choice {
                Choice::Retry => self.ended = Some(Status::Cancelled),
                Choice::Approve => self.successor = None,
                Choice::Cancel => (self.ended, self.successor) = (Some(Status::Cancelled), None),
                Choice::Reject => return Err(Illegal::WrongChoice("`retry`, `approve` or `cancel`")),
            },
            (Event::Answered(answer), _) => effects.extend(self.answer(answer)?),
            (Event::Cancelled, _) => (self.ended, self.successor) = (Some(Status::Cancelled), None),
        }
        self.events += 1;
        if self.ended.is_none() && self.successor.is_none() && self.terms.doubt.is_none() {
            effects.extend(self.advance());
        }
        if effects.iter().any(|effect| matches!(effect, Effect::Ask(_))) {
            self.asked_in = self.events;
        }
        if matches!(self.ended, Some(Status::Delivered | Status::Done)) && self.failures().next().is_none() {
            effects.extend(self.lessons.drain(..).map(|lesson| Effect::Remember(Source::Lesson, lesson)));
        }
        Ok(effects)
    }

    fn end_step(&mut self, name: &str, end: &StepEnd) -> Result<(), Illegal> {
        let running = self.graph.id(name).filter(|&id| self.nodes[id].phase == Phase::Running);
        let id = running.ok_or_else(|| Illegal::NotRunning(name.to_owned()))?;
        let state = &mut self.nodes[id];
        let (phase, snapshot) = match end {
            StepEnd::Finished(finish) if state.is_behind => {
                state.resumes = true;
                (Phase::Pending, &finish.artifacts.get(&Type::BuildResult).cloned())
            }
            StepEnd::Finished(finish) => {
                let possible = self.graph.nodes[id].outcomes();
                if finish.outcomes.is_empty() || !finish.outcomes.iter().all(|outcome| possible.contains(outcome)) {
                    return Err(Illegal::WrongOutcome(name.to_owned()));
                }
                state.pause = None;
                self.finish(id, finish.clone());
                return Ok(());
            }
            StepEnd::Halted { halt: Halt::Stop(stop), snapshot } => {
                state.resumes = matches!(stop, Stop::Permission { .. });
                (Phase::Stopped(stop.clone()), snapshot)
            }
            StepEnd::Halted { halt: Halt::Paused { .. }, snapshot } => {
                state.resumes = true;
                (Phase::Pending, snapshot)
            }
            StepEnd::Halted { halt: Halt::Fault { cause, .. }, snapshot } => {
                (state.faults, state.resumes) = (state.faults + 1, true);
                let again = state.faults < MAX_FAULTS;
                (if again { Phase::Pending } else { Phase::Stopped(Stop::Environment(cause.clone())) }, snapshot)
            }
        };
        state.phase = phase;
        state.pause =
            if let StepEnd::Halted { halt: Halt::Paused { pause, .. }, .. } = end { pause.clone() } else { None };
        state.snapshot = snapshot.clone().or(state.snapshot.take());
        Ok(())
    }

    fn finish(&mut self, id: NodeId, finish: Finish) {
        let node = &self.graph.nodes[id];
        let is_goal = || self.graph.outwards(id).flat_map(|l| self.graph.nodes[l].until()).any(|goal| goal.node == id);
        // A loop that waits for an approval takes a rejection as a request for another round.
        let asks_again = matches!(node.kind, Kind::Approval { .. }) && is_goal();
        if finish.outcomes.contains(&Outcome::Split) {
            self.ending.get_or_insert((id, Status::Split));
        } else if finish.outcomes.contains(&Outcome::Rejected) && !asks_again {
            self.ending.get_or_insert((id, Status::Rejected));
        }
        let unrouted = !node.routed && finish.outcomes.iter().any(|outcome| outcome.is_failure());
        if finish.outcomes.contains(&Outcome::ChangesRequested) && !node.private && !node.is_condition {
            self.lessons.push(format!("`{}` sent work back: {}", node.name, finish.summary));
        }
        let state = &mut self.nodes[id];
        (state.faults, state.snapshot, state.answered, state.resumes) = (0, None, false, false);
        if matches!(node.kind, Kind::Verify { .. }) {
            state.previous.extend(finish.artifacts.clone());
        }
        state.phase =
            if unrouted { Phase::Stopped(Stop::Failed(finish.summary)) } else { Phase::Finished(self.events, finish) };
    }

    fn answer(&mut self, answer: &Answer) -> Result<Option<Effect>, Illegal> {
        let id = self.asking.ok_or(Illegal::NoQuestion)?;
        let Phase::Stopped(stop) = self.nodes[id].phase.clone() else { return Err(Illegal::NoQuestion) };
        let graph = Arc::clone(&self.graph);
        let node = &graph.nodes[id];
        match (answer.choice, &stop) {
            (Choice::Cancel, _) => self.ended = Some(Status::Cancelled),
            (Choice::Retry, stop) if stop.is_approval() => return Err(Illegal::WrongChoice("`approve` or `reject`")),
            (Choice::Retry, _) => self.retry(id, &stop, answer),
            (Choice::Approve | Choice::Reject, Stop::Approval) => {
                let outcome = if answer.choice == Choice::Approve { Outcome::Approved } else { Outcome::Rejected };
                let artifacts = node.gives.iter().map(|ty| (ty.clone(), answer.note().digest)).collect();
                self.finish(
                    id,
                    Finish { outcomes: vec![outcome], artifacts, summary: answer.text.clone(), work: None },
                );
            }
            (Choice::Approve | Choice::Reject, Stop::Undeclared(changes)) => {
                self.grants
                    .consents
                    .extend(changes.iter().map(|change| (change.key.clone(), answer.choice == Choice::Approve)));
                self.nodes[id].phase = Phase::Pending;
            }
            (Choice::Approve | Choice::Reject, Stop::Permission { key, call, .. }) => {
                self.grants.consents.insert(key.clone(), answer.choice == Choice::Approve);
                let told = match answer.choice {
                    Choice::Approve => "This call was approved but has not run. If you still need it, make exactly it",
                    _ => "This call was rejected. Find another way",
                };
                self.nodes[id].answers.push(format!("{told}: {call}"));
                self.nodes[id].phase = Phase::Pending;
            }
            _ => return Err(Illegal::WrongChoice("`retry` or `cancel`")),
        }
        let mut remembered = None;
        if !answer.text.trim().is_empty() {
            // An approval or a check cannot read, so its loop is told, unless the words may concern a holdout.
            let deaf = matches!(node.kind, Kind::Approval { .. } | Kind::Verify { .. }) && !node.private;
            let reader = graph.loop_around(id).filter(|_| deaf).unwrap_or(id);
            let question = Question::new(node, &stop, "");
            let told = format!("Question: {}\nAnswer: {}", question.text, answer.text);
            // What is said about money, the machine or one tool call is of no use to a later feature.
            let is_lasting = !matches!(question.problem, Problem::Budget | Problem::Environment)
                && !matches!(stop, Stop::Permission { .. });
            remembered = (is_lasting && !node.private).then(|| Effect::Remember(Source::Answer, told.clone()));
            self.nodes[reader].answers.push(told);
        }
        self.asking = None;
        Ok(remembered)
    }

    fn retry(&mut self, id: NodeId, stop: &Stop, answer: &Answer) {
        match answer.budget {
            Some(sum) => {
                (self.grants.sums, self.grants.cost) = (self.grants.sums + 1, self.grants.cost.saturating_add(sum))
            }
            None if matches!(stop, Stop::Budget(_)) => self.grants.whole += 1,
            None => {}
        }
        let is_loop = matches!(self.graph.nodes[id].kind, Kind::Loop { .. });
        if let Some(around) = if is_loop { Some(id) } else { self.graph.loop_around(id) } {
            let more = answer.rounds.unwrap_or(0).max(is_loop.into());
            self.nodes[around].more_rounds = self.nodes[around].more_rounds.saturating_add(more);
        }
        self.grants.broken_base |= matches!(stop, Stop::BrokenBase(_));
        self.nodes[id].faults = 0;
        for id in self.graph.inside(id).into_iter().chain([id]) {
            self.nodes[id].answered = true;
        }
        if is_loop {
            self.next_round(id);
        } else {
            self.nodes[id].phase = Phase::Pending;
        }
    }

    fn finished(&self, id: NodeId) -> Option<&Finish> {
        if let Phase::Finished(_, finish) = &self.nodes[id].phase { Some(finish) } else { None }
    }
}

impl Answer {
    /// The `note` that an approval gives.
    pub fn note(&self) -> Blob {
        Blob::json(&self.text)
    }
}
