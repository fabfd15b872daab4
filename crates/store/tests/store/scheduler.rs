//! A seeded night on a fake clock: the real store and state machine, with workers that crash, freeze and wake, operators
//! who pause, and a clock that jumps a day either way.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use nachtwerk_core::graph::{Graph, Outcome};
use nachtwerk_core::run::{Halt, Run};
use nachtwerk_store::DAY;

use super::*;

const GRAPH: &str = "format = 1\nname = 'night'\n[nodes]
    a = { kind = 'command', run = 'x' }
    b = { kind = 'command', run = 'x' }
    again = { kind = 'loop', after = ['a', 'b'], body = ['c'], until = ['c.passed'], max_rounds = 99 }
    c = { kind = 'command', run = 'x' }";
const FEATURES: usize = 6;
const LIMIT: usize = 3;
const CAP: u64 = 150;

struct Night {
    store: Store,
    graph: Arc<Graph>,
    dice: fastrand::Rng,
    /// What workers think that they hold, each with the money that it has reserved.
    held: Vec<(Lease, u64)>,
    recorded: HashSet<i64>,
    spent: u64,
    /// Results that came too late.
    refused: usize,
}

pub async fn d10_every_seeded_night_ends_with_each_step_recorded_once(mut store: Store) {
    let clock = store.clock.insert(Arc::new(AtomicI64::new(100 * DAY))).clone();
    let graph = Arc::new(Graph::check(GRAPH, &|_| Err(String::new())).unwrap());
    let mut refused = 0;
    for seed in 0..6 {
        let (store, graph, dice) = (store.clone(), graph.clone(), fastrand::Rng::with_seed(seed));
        let mut night = Night { store, graph, dice, held: Vec::new(), recorded: HashSet::new(), spent: 0, refused: 0 };
        night.play(seed, &clock).await;
        refused += night.refused;
    }
    assert!(refused > 5, "hardly a worker was overtaken, so the nights show little");
}

impl Night {
    async fn play(&mut self, seed: u64, clock: &AtomicI64) {
        let ids = Vec::from_iter((0..FEATURES).map(|n| format!("{seed}-{n}")));
        for id in &ids {
            let queued = Event::Queued {
                inputs: Default::default(),
                base: String::new(),
                released: true,
                terms: Default::default(),
            };
            self.record(&Feature { client: seed.to_string(), ..feature(id) }, &queued, None).await.unwrap();
        }
        let pass = |millis| _ = clock.fetch_add(millis, Ordering::Relaxed);
        for _ in 0..150 {
            let scope = Scope::Feature(ids[self.dice.usize(..FEATURES)].clone());
            let one = self.dice.choice(0..self.held.len());
            match (self.dice.u8(..20), one) {
                (0, _) => pass(if self.dice.bool() { DAY } else { -DAY }),
                (1..4, _) => pass(self.dice.i64(0..90_000)),
                (4, _) => self.store.set_paused(&scope, self.dice.bool()).await.unwrap(),
                (5, Some(one)) => drop(self.held.swap_remove(one)),
                (6, Some(one)) => drop(self.store.renew(&self.held[one].0).await),
                (7..11, Some(one)) => self.spend(one).await,
                (11..14, Some(one)) => self.finish(one).await,
                _ => self.claim().await,
            }
        }
        // All workers die, the clock is set back once more, and then nothing else goes wrong.
        self.held.clear();
        pass(-DAY);
        for id in &ids {
            self.store.set_paused(&Scope::Feature(id.clone()), false).await.unwrap();
        }
        for _ in 0..200 {
            self.claim().await;
            if self.held.is_empty() { pass(60_000) } else { self.finish(0).await }
        }
        for id in &ids {
            assert_eq!(self.store.feature(id).await.unwrap().unwrap().status, Status::Done, "seed {seed}");
        }
        assert!(self.spent <= CAP, "seed {seed}");
    }

    async fn claim(&mut self) {
        let Some(lease) = self.store.claim(Claimant { limit: Some(LIMIT), ..by("", "worker") }).await.unwrap() else {
            return;
        };
        assert!(!self.recorded.contains(&lease.step()), "a recorded step is claimed again");
        assert!(!self.store.feature(&lease.feature).await.unwrap().unwrap().paused);
        assert!(self.store.load().await.unwrap()[0] <= LIMIT as i64);
        self.held.push((lease, 0));
    }

    /// Spends all that the worker has reserved, and reserves anew.
    async fn spend(&mut self, one: usize) {
        let ((lease, reserved), caps) =
            (&mut self.held[one], [Cap { covers: Covers::Client { since: 0 }, allowed: money(CAP) }]);
        let call = Some(Call { counted: money(*reserved), ..Call::default() });
        self.spent += *reserved;
        *reserved = self.store.book(lease, &Booking { call, ..booking(20, &caps) }).await.unwrap().reserved.cost;
        assert!(*reserved == 0 || self.store.check(lease).await.is_ok(), "a stale worker got more money");
    }

    async fn finish(&mut self, one: usize) {
        let (lease, _) = self.held.swap_remove(one);
        let task = lease.task().unwrap();
        let outcome = if task.node == "c" && self.dice.bool() { Outcome::Failed } else { Outcome::Passed };
        let end = match self.dice.u8(..6) {
            0 if task.faults < 3 => StepEnd::Halted { halt: Halt::fault("away"), snapshot: None },
            _ => StepEnd::Finished(Finish { outcomes: vec![outcome], ..Finish::default() }),
        };
        let is_held = self.store.check(&lease).await.is_ok();
        let recorded = self
            .record(
                &self.store.feature(&lease.feature).await.unwrap().unwrap(),
                &Event::StepEnded { node: task.node, end },
                Some(&lease),
            )
            .await;
        assert_eq!(recorded.is_some(), is_held);
        assert!(!is_held || self.recorded.insert(lease.step()));
        self.refused += usize::from(!is_held);
    }

    async fn record(&self, feature: &Feature, event: &Event, lease: Option<&Lease>) -> Option<()> {
        let mut run = Run::new(self.graph.clone());
        self.store.events(&feature.run, 0).await.unwrap().iter().for_each(|earlier| drop(run.apply(earlier).unwrap()));
        let effects = run.apply(event).ok()?;
        let step = lease.map(|lease| (lease, ""));
        self.store
            .record(&[Change { event, step, status: run.status(), ..change(feature, run.events(), effects) }], None)
            .await
            .ok()
            .map(drop)
    }
}
