//! Counts a step's model calls and enforces its bounds, for the agent and its subagents together.
//!
//! Bounds are checked before each call, so they can be overshot only by the calls in flight.

use std::sync::{Arc, Mutex};

use nachtwerk_core::budget::{Amount, Limits, Usage, dollars};
use nachtwerk_core::run::{Halt, Stop};
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::Instant;

use crate::{Assignment, Step};

/// Model calls of one step that may be in flight at once.
const IN_FLIGHT: usize = 4;

pub(crate) struct Meter {
    pub step: Arc<dyn Step>,
    pub deadline: Instant,
    pub in_flight: Semaphore,
    /// Set once. It ends the agent and all its subagents.
    pub halt: SetOnce<Halt>,
    used: Mutex<(u64, Amount)>,
}

impl Meter {
    pub fn new(step: Arc<dyn Step>, limits: &Limits) -> Self {
        let deadline = Instant::now() + limits.time;
        Self { step, deadline, in_flight: Semaphore::new(IN_FLIGHT), halt: SetOnce::new(), used: Mutex::default() }
    }

    /// Takes a turn, if every bound allows one more call.
    pub async fn admit(&self, assignment: &Assignment) -> Result<(), Halt> {
        if let Some(halt) = self.halt.get() {
            return Err(halt.clone());
        }
        if let Some(what) = exceeded(self.step.spent().await?, assignment.budget) {
            return Err(Halt::Stop(Stop::Budget(format!("The feature has used {what}."))));
        }
        let limits = &assignment.limits;
        let (turns, amount) = &mut *self.used.lock().expect("no holder panics");
        let what =
            exceeded(*amount, limits.amount).or((*turns >= limits.turns).then(|| format!("all its {turns} turns")));
        *turns += 1;
        what.map_or(Ok(()), |what| Err(Halt::Stop(Stop::Limit(format!("The step has used {what}.")))))
    }

    pub async fn charge(&self, assignment: &Assignment, usage: Usage) -> Result<(), Halt> {
        let cost = assignment.model.price.map(|price| price.of(&usage));
        {
            let (_, amount) = &mut *self.used.lock().expect("no holder panics");
            amount.tokens += usage.counted();
            amount.cost += cost.unwrap_or(0);
        }
        self.step.charge(usage, cost).await
    }
}

fn exceeded(used: Amount, allowed: Amount) -> Option<String> {
    if used.cost >= allowed.cost {
        return Some(format!("${:.2} of ${:.2}", dollars(used.cost), dollars(allowed.cost)));
    }
    (used.tokens >= allowed.tokens)
        .then(|| format!("{} of {} tokens, with cached ones counted as a tenth", used.tokens, allowed.tokens))
}
