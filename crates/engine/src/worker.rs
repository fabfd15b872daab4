//! The worker: claims steps, keeps their leases, and records how they end. The daemon and `run` are both this.
//!
//! It holds nothing that a restart needs. No error of one step, project or record stops it.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use nachtwerk_core::run::{Event, Halt, MAX_FAULTS, Status, StepEnd, Task};
use nachtwerk_core::text::line;
use nachtwerk_store::{Claimant, Error as StoreError, Feature, Lease, Presence};
use nachtwerk_workspace::{Site, sandbox};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::config::Project;
use crate::crash::Point;
use crate::factory::With;
use crate::housekeeping::{Housekeeping, check_space};
use crate::notices::Watch;
use crate::queue::Beat;
use crate::step::{self, Done};
use crate::troubles::Troubles;
use crate::{Error, Factory, Result};

/// How soon the work of other processes is noticed.
pub(crate) const POLL: Duration = Duration::from_millis(500);

/// Takes the place of every step: from a feature's id and the note that the node takes, it makes the one that it gives.
pub type StandIn = fn(&str, Option<String>) -> String;

/// Which steps a worker takes, and for how long.
pub enum Shift {
    /// All projects' steps, until it is stopped.
    Daemon,
    /// All projects' steps, until none is left.
    Once,
    /// The steps of one `run`, until none is left.
    Foreground { feature: String, project: Arc<Project> },
}

pub struct Worker {
    pub(crate) factory: Arc<Factory>,
    pub(crate) site: Arc<Site>,
    shift: Shift,
    stand_in: Option<StandIn>,
    /// What steps leave to be finished even if they are killed: entering their last calls in the ledger.
    pub(crate) tasks: TaskTracker,
    /// Once cancelled, no step is started, and the worker returns when the running ones have ended.
    pub drain: CancellationToken,
    /// Once cancelled, running steps are killed and given back.
    pub abort: CancellationToken,
    /// What is running, for a display.
    pub running: watch::Sender<BTreeMap<i64, String>>,
}

impl Worker {
    /// Proves the sandbox, and frees the steps of workers that died on this machine.
    pub async fn prepare(factory: &Factory) -> Result<Arc<Site>> {
        let site = Site::open(&factory.config().home.cache)?;
        sandbox::probe(&site).await?;
        free_abandoned(factory, &site).await?;
        Ok(site)
    }

    pub fn new(factory: Arc<Factory>, site: Arc<Site>, shift: Shift) -> Self {
        let abort = CancellationToken::new();
        Self {
            factory,
            site,
            shift,
            stand_in: None,
            tasks: TaskTracker::new(),
            drain: abort.child_token(),
            abort,
            running: watch::Sender::default(),
        }
    }

    /// For measuring the engine alone. No command offers it.
    pub fn with_stand_in(self, stand_in: StandIn) -> Self {
        Self { stand_in: Some(stand_in), ..self }
    }

    /// The pause after a first fault. Someone who watches a run wants to hear of a lasting one sooner.
    pub(crate) fn backoff(&self) -> Duration {
        let usual = if matches!(self.shift, Shift::Foreground { .. }) { 2 } else { 30 };
        self.factory.config().backoff.map_or(Duration::from_secs(usual), |time| time.0)
    }

    pub(crate) fn project(&self, feature: &Feature) -> Result<Arc<Project>> {
        if let Shift::Foreground { project, .. } = &self.shift {
            return Ok(project.clone());
        }
        let project = self.factory.project(&feature.project)?;
        project.check_toolchains(&self.factory.config())?;
        if !project.is_that_of(feature) {
            let was = format!("it was queued for {} with `simulated = {}`", feature.repository, feature.simulated);
            return Err(Error::Input(format!(
                "the project has changed since {was}; change it back, or cancel the feature and submit its spec again"
            )));
        }
        Ok(project)
    }

    pub async fn work(self: &Arc<Self>) {
        let mut rounds = Rounds::default();
        if matches!(self.shift, Shift::Foreground { .. }) {
            rounds.troubles.note("the disk", check_space(&self.factory.config(), &self.site));
        } else {
            rounds.make(self).await;
        }
        // Apart from the steps, since a remote or a webhook that hangs must not hold them up.
        let stop = CancellationToken::new();
        let send_notices = self.factory.send_notices(|| self.backoff(), &stop);
        let run_steps = async {
            match self.shift {
                Shift::Foreground { .. } => self.run_steps().await,
                Shift::Daemon => tokio::select! { () = self.run_steps() => {}, () = rounds.keep_up(self) => {} },
                // A delivery can free a feature that depends on it.
                Shift::Once => loop {
                    rounds.beat.settle().await;
                    if self.drain.is_cancelled()
                        || !self.has_room()
                        || matches!(self.factory.store.has_work("", self.factory.only_simulates()).await, Ok(false))
                    {
                        break;
                    }
                    self.run_steps().await;
                    rounds.make(self).await;
                },
            }
            stop.cancel();
        };
        tokio::join!(run_steps, self.abort.run_until_cancelled(send_notices), stop.run_until_cancelled(self.report()));
        self.tasks.close();
        let _ = tokio::time::timeout(POLL * 10, self.tasks.wait()).await;
        if !matches!(self.shift, Shift::Foreground { .. }) {
            let _ = tokio::time::timeout(POLL * 4, self.factory.store.expire(self.site.worker())).await;
        }
    }

    /// Keeps a daemon on the list of workers, and drains it once a newer one has changed the tables.
    async fn report(&self) {
        let (store, mut troubles) = (&self.factory.store, Troubles::default());
        if matches!(self.shift, Shift::Foreground { .. }) {
            return;
        }
        loop {
            let presence = Presence {
                name: self.site.worker().to_owned(),
                host: rustix::system::uname().nodename().to_string_lossy().into(),
                version: env!("CARGO_PKG_VERSION").into(),
                slots: self.factory.config().slots() as i64,
                draining: self.drain.is_cancelled(),
                running: 0,
            };
            if troubles.note("reporting", store.report(&presence).await.map_err(Error::from)) == Some(false)
                && !presence.draining
            {
                tracing::warn!("draining: a newer Nachtwerk has changed the database; upgrade this one");
                self.drain.cancel();
            }
            troubles.note("announcing", self.factory.announce_again().await);
            tokio::select! {
                () = sleep(store.lease / 4) => {}
                () = self.drain.cancelled(), if !presence.draining => {}
            }
        }
    }

    fn has_room(&self) -> bool {
        check_space(&self.factory.config(), &self.site).is_ok()
    }

    fn queue(&self) -> &str {
        if let Shift::Foreground { feature, .. } = &self.shift { feature } else { "" }
    }

    /// None unless it may start a step beside `others`.
    fn claimant<'a>(&'a self, others: usize, busy: &'a [i64]) -> Option<Claimant<'a>> {
        let (config, queue) = (self.factory.config(), self.queue());
        let limit = config.concurrency.map(usize::from).filter(|_| queue.is_empty());
        let claimant = Claimant { queue, worker: self.site.worker(), busy, limit, only_simulated: config.switches.all };
        (others < config.slots() && !self.drain.is_cancelled() && self.has_room()).then_some(claimant)
    }

    fn busy(&self) -> Vec<i64> {
        self.running.borrow().keys().copied().collect()
    }

    async fn run_steps(self: &Arc<Self>) {
        let (store, mut slots, mut troubles) = (&self.factory.store, JoinSet::new(), Troubles::default());
        loop {
            while let Some(claimant) = self.claimant(slots.len(), &self.busy()) {
                let claimed = store.claim(claimant).await.map_err(Error::from);
                let Some(Some(lease)) = troubles.note("claiming steps", claimed) else { break };
                slots.spawn(self.clone().fill_slot(lease));
            }
            if slots.is_empty() {
                let is_idle =
                    async { matches!(store.has_work(self.queue(), self.factory.only_simulates()).await, Ok(false)) };
                if self.drain.is_cancelled()
                    || (!matches!(self.shift, Shift::Daemon) && (!self.has_room() || is_idle.await))
                {
                    return;
                }
            }
            tokio::select! {
                Some(_) = slots.join_next() => {}
                () = self.factory.forked.notified() => {}
                () = self.drain.cancelled(), if slots.is_empty() => {}
                () = sleep(POLL.min(self.backoff())) => {}
            }
        }
    }

    /// Runs a step, and then each that is claimed as the one before is recorded.
    async fn fill_slot(self: Arc<Self>, first: Lease) {
        let (mut next, mut feature) = (Some(first), None);
        while let Some(lease) = next.take().map(Arc::new) {
            Point::Claimed.pass();
            let span = tracing::info_span!("step", feature = lease.feature, run = lease.run, step = lease.step());
            match self.attend(&lease, &mut feature).instrument(span).await {
                Ok(claimed) => next = claimed,
                Err(Error::Illegal { .. } | Error::Store(StoreError::LeaseLost)) => {
                    tracing::info!(
                        "{}: step {} was cancelled or has passed to another worker",
                        lease.feature,
                        lease.step()
                    );
                }
                Err(error) => {
                    tracing::error!("{}: step {} is left for another try: {error}", lease.feature, lease.step())
                }
            }
            self.running.send_modify(|running| drop(running.remove(&lease.step())));
        }
    }

    /// `known` is the feature of the step before, unless anything that steps read of it may have changed since.
    async fn attend(&self, lease: &Arc<Lease>, known: &mut Option<Feature>) -> Result<Option<Lease>> {
        let feature = match known.take().filter(|known| known.run == lease.run) {
            Some(feature) => feature,
            None => self.factory.feature(&lease.feature).await?,
        };
        let task = lease.task()?;
        let round = if task.round > 1 { format!(" (round {})", task.round) } else { String::new() };
        let name = format!("{}: {}{round}", feature.id, task.node);
        self.running.send_modify(|running| drop(running.insert(lease.step(), name.clone())));
        let started = Instant::now();
        let done = tokio::select! {
            done = self.execute(&feature, &task, lease) => done,
            lost = self.hold(lease) => return Err(lost.into()),
            () = self.abort.cancelled() => return Ok(self.factory.store.release(lease).await.map(|()| None)?),
        };
        let (status, next) = self.finish(&feature, &task, lease, &done).await?;
        let (outcome, summary) = done.end.describe();
        let why =
            if done.is_private || summary.is_empty() { String::new() } else { format!(": {}", line(summary, 160)) };
        tracing::info!("{name} {outcome} in {:.1}s{why}", started.elapsed().as_secs_f32());
        if !matches!(status, Status::Running | Status::Queued) {
            tracing::info!("{}: {status}", feature.id);
        }
        *known = Some(feature).filter(|feature| !feature.held && done.delivery.branch.is_none());
        match next {
            Some(next) if self.drain.is_cancelled() => Ok(self.factory.store.release(&next).await.map(|()| None)?),
            next => Ok(next),
        }
    }

    async fn execute(&self, feature: &Feature, task: &Task, lease: &Arc<Lease>) -> Done {
        if lease.crashes >= MAX_FAULTS.into() {
            return Halt::environment(format!(
                "A worker died {} times while it ran this step. Check its memory and log.",
                lease.crashes
            ))
            .into();
        }
        if let Some(stand_in) = self.stand_in {
            let taken = self.factory.load(task.inputs.first().map(|input| &input.digest)).await;
            return taken
                .map_or_else(|error| Halt::from(error).into(), |note| Done::note(&stand_in(&feature.id, note)));
        }
        let done = AssertUnwindSafe(step::execute(self, feature, task, lease)).catch_unwind().await;
        done.unwrap_or_else(|_| {
            Halt::environment("Nachtwerk met a bug of its own; please report it with the daemon's log.").into()
        })
    }

    /// Renews the lease, and returns when the step must stop: before another worker may take it.
    async fn hold(&self, lease: &Lease) -> StoreError {
        let store = &self.factory.store;
        let (mut renewed, renewal) = (Instant::now(), store.lease / 4);
        loop {
            sleep(renewal.min(POLL * 2)).await;
            let (asked, limit) = (Instant::now(), renewed + store.lease - renewal);
            let renews = renewed.elapsed() >= renewal;
            let held = async { if renews { store.renew(lease).await } else { store.check(lease).await } };
            let end = limit.max(asked + (renewal / 2).min(POLL * 4));
            match tokio::time::timeout_at(end, held).await.unwrap_or(Err(StoreError::LeaseLost)) {
                Ok(()) if renews => renewed = asked,
                Err(error) if matches!(error, StoreError::LeaseLost) || Instant::now() >= limit => return error,
                _ => {}
            }
        }
    }

    /// Records the step's end. The work is paid for, so it waits out a database that is down.
    async fn finish(
        &self,
        feature: &Feature,
        task: &Task,
        lease: &Lease,
        done: &Done,
    ) -> Result<(Status, Option<Lease>)> {
        let wait = if let StepEnd::Halted { halt: Halt::Fault { wait, .. }, .. } = done.end { wait } else { 0 };
        let pause = (self.backoff() * (1 << task.faults)).max(Duration::from_secs(wait).min(Duration::from_hours(24)));
        let busy = self.busy();
        let mut with = With {
            blobs: &done.blobs,
            step: Some((lease, &done.log)),
            delivery: done.delivery.clone(),
            pause,
            notices: &done.notices,
            model: &done.model,
            next: None,
            claimant: self.claimant(busy.len().saturating_sub(1), &busy),
        };
        let event = Event::StepEnded { node: task.node.clone(), end: done.end.clone() };
        let mut troubles = Troubles::default();
        loop {
            match self.factory.record(feature, &event, &with).await {
                failed @ Err(Error::Store(StoreError::Query(_))) if !self.abort.is_cancelled() => {
                    troubles.note(&feature.id, failed)
                }
                other => return other,
            };
            // By the time that the database is back, it may be draining.
            with.claimant = None;
            sleep(POLL).await;
        }
    }
}

/// What a daemon does every second, beside its steps.
#[derive(Default)]
struct Rounds {
    beat: Beat,
    housekeeping: Housekeeping,
    watch: Watch,
    troubles: Troubles,
}

impl Rounds {
    async fn make(&mut self, worker: &Arc<Worker>) {
        worker.factory.settings.reload();
        worker.factory.sweep();
        self.troubles.note("recovery", free_abandoned(&worker.factory, &worker.site).await);
        self.beat.strike(worker).await;
        self.troubles.note("collecting", self.housekeeping.keep(worker).await);
        self.troubles.note("reminders and the digest", self.watch.keep(&worker.factory).await);
    }

    async fn keep_up(&mut self, worker: &Arc<Worker>) {
        loop {
            sleep(POLL * 2).await;
            self.make(worker).await;
        }
    }
}

async fn free_abandoned(factory: &Factory, site: &Arc<Site>) -> Result<()> {
    for (worker, _leftovers) in site.abandoned()? {
        factory.store.expire(&worker).await?;
    }
    Ok(())
}
