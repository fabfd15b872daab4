//! Decide, commit, then act: every change to a feature goes through [`Factory::record`].
//!
//! A run's state is its events replayed. The state kept here is only a head start: the store refuses a decision that
//! another process has overtaken, and the events are then read again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{Blob, Intake, Spec, Type};
use nachtwerk_core::graph::Graph;
use nachtwerk_core::run::{Effect, Event, Run, Status};
use nachtwerk_store::{Change, Claimant, Delivery, Feature, Lease, NewRun, Notice, Presence, Store};
use nachtwerk_workspace::{Site, Workspace};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

use crate::config::{self, Config, Project};
use crate::crash::Point;
use crate::start::{Inputs, Start};
use crate::{Error, Result};

/// How long at most a run's state and workspace are kept while none of its steps runs here.
const IDLE: Duration = Duration::from_mins(10);

const KEPT_GRAPHS: usize = 16;

pub struct Factory {
    pub(crate) settings: config::Settings,
    pub(crate) store: Store,
    /// Tells feeds that an event is recorded.
    pub(crate) changed: watch::Sender<()>,
    /// Tells the worker that there is more to claim than it has taken.
    pub(crate) forked: Notify,
    /// Tells the sender that the outbox has more.
    pub(crate) posted: Notify,
    /// The projects that a webhook has asked us to look at.
    pub(crate) woken: Mutex<HashSet<String>>,
    /// Where this process serves the dashboard, if it does.
    pub(crate) address: OnceLock<SocketAddr>,
    graphs: Mutex<VecDeque<(Digest, Arc<Graph>)>>,
    live: Mutex<HashMap<String, (Instant, Arc<Live>)>>,
}

/// What this process has at hand for one run.
#[derive(Default)]
pub(crate) struct Live {
    run: tokio::sync::Mutex<Option<Run>>,
    pub workspace: tokio::sync::Mutex<Option<Arc<Workspace>>>,
    pub builds: nachtwerk_verify::Builds,
}

/// What is recorded together with an event.
#[derive(Default)]
pub(crate) struct With<'a> {
    pub blobs: &'a [Blob],
    pub step: Option<(&'a Lease, &'a str)>,
    pub delivery: Delivery,
    pub pause: Duration,
    pub notices: &'a [Notice],
    pub model: &'a str,
    /// The run that takes the place of this one.
    pub next: Option<&'a Start>,
    /// The worker, if it wants another step.
    pub claimant: Option<Claimant<'a>>,
}

impl Factory {
    pub async fn open(config: Config) -> Result<Arc<Self>> {
        crate::crash::check()?;
        let store = crate::database::open(&config).await?;
        Ok(Arc::new(Self {
            settings: config::Settings::new(config),
            store,
            forked: Notify::new(),
            posted: Notify::new(),
            changed: watch::Sender::new(()),
            woken: Mutex::default(),
            address: OnceLock::new(),
            graphs: Mutex::default(),
            live: Mutex::default(),
        }))
    }

    pub async fn is_healthy(&self) -> bool {
        tokio::time::timeout(Duration::from_secs(5), self.store.now()).await.is_ok_and(|now| now.is_ok())
    }

    pub async fn workers(&self) -> Result<Vec<Presence>> {
        Ok(self.store.workers().await?)
    }

    /// With `--simulate`, real work is left alone.
    pub(crate) fn only_simulates(&self) -> bool {
        self.config().switches.all
    }

    /// Each under the name of its twin if it is simulated.
    pub(crate) fn project_names(&self) -> Vec<String> {
        self.config().project_names().iter().map(|name| self.name_of(name)).collect()
    }

    /// What is wrong with each project's file that cannot be read.
    pub fn broken_projects(&self) -> impl Iterator<Item = Error> {
        self.config().project_names().into_iter().filter_map(|name| self.project(&name).err())
    }

    pub(crate) fn name_of(&self, project: &str) -> String {
        self.project(project).map_or(project.to_owned(), |it| it.name.clone())
    }

    pub fn config(&self) -> Arc<Config> {
        self.settings.config()
    }

    /// For work on disk outside a step.
    pub(crate) fn site(&self) -> Result<Arc<Site>> {
        Ok(Site::open(&self.config().home.cache)?)
    }

    /// As its file last stood without a mistake.
    pub(crate) fn project(&self, name: &str) -> Result<Arc<Project>> {
        self.settings.project(name)
    }

    pub(crate) fn live(&self, run: &str) -> Arc<Live> {
        let mut all = self.live.lock().expect("no holder panics");
        let (used, live) = all.entry(run.to_owned()).or_insert_with(|| (Instant::now(), Arc::default()));
        *used = Instant::now();
        live.clone()
    }

    /// Lets go of runs that have moved on to other workers, or were paused or cancelled from elsewhere. Nobody says which
    /// those are, so it keeps only the latest few that are not in use.
    pub(crate) fn sweep(&self) {
        let mut all = self.live.lock().expect("no holder panics");
        let mut ages: Vec<_> =
            all.values().filter(|(_, live)| Arc::strong_count(live) == 1).map(|(used, _)| used.elapsed()).collect();
        ages.sort();
        let oldest = ages.get(2 * self.config().slots()).map_or(IDLE, |age| IDLE.min(*age));
        all.retain(|_, (used, live)| used.elapsed() < oldest || Arc::strong_count(live) > 1);
    }

    pub(crate) async fn load<T: DeserializeOwned>(&self, digest: Option<&Digest>) -> Result<Option<T>> {
        match digest {
            Some(digest) => Ok(Some(self.store.artifact(digest).await?)),
            None => Ok(None),
        }
    }

    /// The graph that a run has pinned. Reading and proving it costs more than a step, so the latest few are kept.
    pub(crate) async fn graph(&self, run: &str) -> Result<Arc<Graph>> {
        let digest = self.store.graph_of(run).await?;
        if let Some((_, graph)) =
            self.graphs.lock().expect("no holder panics").iter().find(|(known, _)| *known == digest)
        {
            return Ok(graph.clone());
        }
        let source: nachtwerk_core::graph::Source = self.store.artifact(&digest).await?;
        let pinned = Graph::from_source(&source);
        let graph = Arc::new(pinned.map_err(|faults| Error::Graph {
            file: format!("the graph of {run}"),
            text: source.text,
            faults,
        })?);
        let mut kept = self.graphs.lock().expect("no holder panics");
        kept.push_front((digest, graph.clone()));
        kept.truncate(KEPT_GRAPHS);
        Ok(graph)
    }

    /// Applies `event` to the feature's run and records it with all that follows, in one transaction. Returns the status,
    /// and the step that was claimed with it.
    pub(crate) async fn record(
        &self,
        feature: &Feature,
        event: &Event,
        with: &With<'_>,
    ) -> Result<(Status, Option<Lease>)> {
        let live = self.live(&feature.run);
        let mut known = live.run.lock().await;
        let result = loop {
            // Taken out, so that a state that was never recorded is never used again.
            let (is_fresh, mut run) = match known.take() {
                Some(run) => (false, run),
                None => (true, self.replay(feature).await?),
            };
            match self.decide(feature, &mut run, event, with).await {
                Err(Error::Store(nachtwerk_store::Error::Conflict)) => {}
                Err(Error::Illegal { .. }) if !is_fresh => {}
                Err(error) => break Err(error),
                Ok(next) => break Ok((known.insert(run).status(), next)),
            }
        };
        if !matches!(result, Ok((Status::Running, _))) {
            self.live.lock().expect("no holder panics").remove(&feature.run);
        }
        result
    }

    /// False if the run is past the point for `event`, as when another worker was quicker.
    pub(crate) async fn record_if_legal(&self, feature: &Feature, event: &Event, with: With<'_>) -> Result<bool> {
        match self.record(feature, event, &with).await {
            Err(Error::Illegal { .. }) => Ok(false),
            other => other.map(|_| true),
        }
    }

    pub(crate) async fn mark_merged(&self, feature: &Feature) -> Result<()> {
        if self.record_if_legal(feature, &Event::Merged, With::default()).await? {
            tracing::info!("{}: {}", feature.id, Status::Merged);
        }
        Ok(())
    }

    /// The state of a feature's run, from its events.
    pub(crate) async fn replay(&self, feature: &Feature) -> Result<Run> {
        let mut run = Run::new(self.graph(&feature.run).await?);
        for earlier in self.store.events(&feature.run, 0).await? {
            run.apply(&earlier)
                .map_err(|illegal| nachtwerk_store::Error::Corrupt(format!("{}: {illegal}", feature.run)))?;
        }
        Ok(run)
    }

    async fn decide(&self, feature: &Feature, run: &mut Run, event: &Event, with: &With<'_>) -> Result<Option<Lease>> {
        let effects = run.apply(event).map_err(|source| Error::Illegal { feature: feature.id.clone(), source })?;
        let mut parts = self.parts(feature, run, with.blobs).await?;
        if let Some(spec) = self.load::<Spec>(run.successor()).await? {
            let mut next = feature.next_run();
            let old = self.load::<Spec>(feature.spec.as_ref()).await?.unwrap_or_default();
            if old.dependencies != spec.dependencies {
                next.place.dependencies.clone_from(&spec.dependencies);
            }
            // It is held until the next beat, which gives it today's base.
            parts.push(Start::new(
                next,
                run.graph(),
                Some(&spec),
                &Inputs::of(run),
                run.base(),
                false,
                Some(feature.run.clone()),
            )?);
        }
        let none = With::default();
        let mut changes = vec![self.change(feature, event, run, effects, with).await?];
        for part in parts.iter().chain(with.next) {
            changes.push(self.first_change(part, &none).await?);
        }
        self.commit(&changes, with.claimant).await
    }

    async fn commit(&self, changes: &[Change<'_>], next: Option<Claimant<'_>>) -> Result<Option<Lease>> {
        Point::Deciding.pass();
        let next = self.store.record(changes, next).await?;
        Point::Recorded.pass();
        self.changed.send_replace(());
        let started = changes.iter().flat_map(|change| &change.effects).filter(|it| matches!(it, Effect::Start(_)));
        if started.count() > usize::from(next.is_some()) {
            self.forked.notify_one();
        }
        if changes.iter().any(|change| !change.notices.is_empty()) {
            self.posted.notify_one();
        }
        Ok(next)
    }

    /// For notices that report no change of state.
    pub(crate) async fn post(&self, notices: impl IntoIterator<Item = Notice>, simulated: bool) -> Result<()> {
        let notices = Vec::from_iter(notices);
        if !notices.is_empty() {
            self.store.post(&notices, simulated).await?;
            self.posted.notify_one();
        }
        Ok(())
    }

    /// The features that a split leads to. They share their parent's graph, base and place in the queue.
    async fn parts(&self, parent: &Feature, run: &Run, fresh: &[Blob]) -> Result<Vec<Start>> {
        let intake = run.ending().and_then(|finish| finish.artifacts.get(&Type::Intake));
        let (Status::Split, Some(intake), Some(spec)) = (run.status(), intake, run.spec()) else {
            return Ok(Vec::new());
        };
        let unstored =
            fresh.iter().find(|blob| blob.digest == *intake).and_then(|blob| serde_json::from_slice(&blob.bytes).ok());
        let intake: Intake = match unstored {
            Some(intake) => intake,
            None => self.store.artifact(intake).await?,
        };
        let (whole, parent): (Spec, _) = (self.store.artifact(spec).await?, self.feature(&parent.id).await?);
        let start = |(part, number): (_, u32)| {
            // No other id has a dot, so these are free.
            let id = format!("{}.{number}", parent.id);
            let feature = Feature { run: format!("{id}#1"), id, parent: Some(parent.id.clone()), ..parent.clone() };
            Start::new(
                feature,
                run.graph(),
                Some(&whole.part(part)),
                &Inputs::of(run),
                run.base(),
                run.is_released(),
                None,
            )
        };
        intake.parts.iter().zip(1..).map(start).collect()
    }

    pub(crate) async fn start(&self, start: &Start) -> Result<()> {
        self.commit(&[self.first_change(start, &With::default()).await?], None).await.map(drop)
    }

    async fn first_change<'a>(&self, start: &'a Start, none: &'a With<'a>) -> Result<Change<'a>> {
        let new_run = Some(NewRun { graph: start.blobs[0].digest.clone(), after: start.after.clone() });
        let change = self.change(&start.feature, &start.event, &start.run, start.effects.clone(), none).await?;
        Ok(Change { blobs: &start.blobs, new_run, ..change })
    }

    async fn change<'a>(
        &self,
        feature: &'a Feature,
        event: &'a Event,
        run: &Run,
        effects: Vec<Effect>,
        with: &'a With<'a>,
    ) -> Result<Change<'a>> {
        let status = run.status();
        Ok(Change {
            feature,
            number: run.events(),
            event,
            status,
            held: !run.is_released() && !status.has_ended(),
            pause: with.pause,
            reason: run.reason(),
            blobs: with.blobs,
            step: with.step,
            delivery: &with.delivery,
            notices: self.notices(feature, run, event, &effects, with).await?,
            new_run: None,
            model: with.model,
            delivered_in: (status == Status::Delivered && feature.origin.repairs.is_none())
                .then(|| run.rounds().max(1)),
            effects,
        })
    }
}
