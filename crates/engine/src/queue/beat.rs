//! A daemon's beat. Each project is tended apart from the others, so a remote that hangs holds up only its own.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use nachtwerk_core::artifact::Spec;
use nachtwerk_core::run::{Event, MAX_FAULTS};
use nachtwerk_formats::takt::Takt;
use nachtwerk_store::{Delivery, Feature, Filter, Pause};
use nachtwerk_workspace::Remote;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{Verdict, WINDOW, due, judge};
use crate::config::Project;
use crate::troubles::Troubles;
use crate::views::{local, timestamp};
use crate::{Error, Factory, Result, Worker, order};

/// Each starts git, and all projects may share one takt.
static LOOKS: Semaphore = Semaphore::const_new(8);

#[derive(Default)]
pub struct Beat {
    projects: HashMap<String, Arc<Mutex<Tending>>>,
    tasks: JoinSet<()>,
    troubles: Troubles,
}

#[derive(Default)]
struct Tending {
    /// When the last scan and the last look at the triggers began, by the database's clock.
    scanned: Option<i64>,
    fired: Option<i64>,
    polled: Option<Instant>,
    /// When the window opens, as the store was last told.
    opens: Option<Option<Timestamp>>,
    troubles: Troubles,
}

/// Why a project is tended.
struct Occasion {
    now: i64,
    is_tick: bool,
    is_cron: bool,
    /// It is time to ask the remote between takts, or a webhook says that it is.
    is_poll: bool,
}

impl Beat {
    /// Returns once steps can be claimed without breaking a window. The rest goes on in the background.
    pub async fn strike(&mut self, worker: &Arc<Worker>) {
        while self.tasks.try_join_next().is_some() {}
        let store = &worker.factory.store;
        let state = async {
            let held: HashMap<_, _> = store.held_projects().await?.into_iter().collect();
            Ok((store.now().await?, held, store.simulated_projects().await?))
        };
        let Some((now, held, twins)) = self.troubles.note("the takt", state.await) else { return };
        let others = held.keys().chain(&twins).map(|name| worker.factory.name_of(name));
        let names: BTreeSet<_> = others.chain(worker.factory.project_names()).collect();
        for name in names {
            let Ok(mut tending) = self.projects.entry(name.clone()).or_default().clone().try_lock_owned() else {
                continue;
            };
            let prepare = async {
                let project = worker.factory.project(&name)?;
                let takt = project.takt().map_err(|error| Error::Input(error.to_string()))?;
                tending.keep_window(&worker.factory, &project, &takt, now).await?;
                Ok((project, takt))
            };
            let Some((project, takt)) = self.troubles.note(&format!("the project {name}"), prepare.await) else {
                continue;
            };
            let has_come = |from| due(&takt, from).is_some_and(|due| due <= timestamp(now));
            let is_tick = tending.scanned.is_none_or(has_come);
            let is_cron = project
                .crons()
                .filter_map(|(_, cron)| cron.ok())
                .any(|cron| tending.fired.is_none_or(|last| due(&cron, last).is_some_and(|due| due <= timestamp(now))));
            let is_poll = worker.factory.woken.lock().expect("no holder panics").remove(&name)
                || tending.polled.is_none_or(|last| last.elapsed() >= project.github.poll());
            if is_tick || is_cron || is_poll || held.get(&name).is_some_and(|from| has_come(*from)) {
                let (worker, why) = (worker.clone(), Occasion { now, is_tick, is_cron, is_poll });
                self.tasks.spawn(async move { tending.tend(&worker, &project, &takt, why).await });
            }
        }
    }

    pub async fn settle(&mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}

impl Tending {
    async fn keep_window(&mut self, factory: &Factory, project: &Project, takt: &Takt, now: i64) -> Result<()> {
        let opens = project.window.and_then(|window| window.opens(timestamp(now), takt.zone()));
        if self.opens != Some(opens) {
            let scope = format!("window:{}", project.name);
            factory.store.lift(&scope).await?;
            if let Some(opens) = opens {
                let cause = format!("{WINDOW}, from {}.", local(opens));
                factory
                    .store
                    .pause(&Pause { scope, cause, ends_at: Some(opens.as_millisecond()), asked_by: None })
                    .await?;
            }
            self.opens = Some(opens);
        }
        Ok(())
    }

    async fn tend(&mut self, worker: &Worker, project: &Arc<Project>, takt: &Takt, occasion: Occasion) {
        let (factory, backoff, Occasion { now, is_tick, is_cron, is_poll }) =
            (&worker.factory, worker.backoff(), occasion);
        let about = format!("the scan of {}", project.name);
        if is_poll || (is_tick && self.troubles.may_retry(&about, backoff)) {
            self.polled = Some(Instant::now());
            let _turn = LOOKS.acquire().await;
            let look = async {
                project.prepare().await?;
                let looks = is_tick || factory.store.is_active(&project.name).await?;
                if looks {
                    factory.look(project, &worker.site, self.scanned.unwrap_or(now), None).await
                } else {
                    Ok(())
                }
            };
            let looked = look.await;
            self.scanned = self.troubles.note(&about, looked).map(|()| now).or(self.scanned);
            let followed = factory.follow_github(project, &worker.site, is_tick).await;
            self.troubles.note(&format!("{} on GitHub", project.name), followed);
        }
        let about = format!("the triggers of {}", project.name);
        if is_cron && self.troubles.may_retry(&about, backoff) {
            self.fired =
                self.troubles.note(&about, factory.fire_crons(project, now).await).map(|()| now).or(self.fired);
        }
        let about = format!("the takt of {}", project.name);
        if self.troubles.may_retry(&about, backoff) {
            let regardless = self.troubles.times(&about) + 1 >= MAX_FAULTS;
            self.troubles.note(&about, factory.release(project, takt, regardless).await);
        }
    }
}

impl Factory {
    /// The features that decide whether a project's queued ones may start, in the order in which they were queued.
    pub(crate) async fn queue_of(&self, project: &str) -> Result<Vec<Feature>> {
        let mut features = self.store.features(Filter::Current(project)).await?;
        let needed = features.iter().filter(|it| it.held).flat_map(|it| it.place.dependencies.clone());
        for name in needed.collect::<BTreeSet<_>>() {
            let (own, key) = (order::feature_id(project, &order::name_of(&name)), Spec::key(&name));
            features.extend(
                self.store
                    .named([&own, &name.to_lowercase()], &key)
                    .await?
                    .into_iter()
                    .filter(|it| it.project == project),
            );
        }
        features.sort_by(|a, b| (a.queued_at, &a.id).cmp(&(b.queued_at, &b.id)));
        features.dedup_by(|a, b| a.id == b.id);
        Ok(features)
    }

    /// With `regardless`, a remote that does not answer holds features back no longer. They start on the base that they
    /// were queued with, and the first step that needs the remote asks a human.
    async fn release(&self, project: &Project, takt: &Takt, regardless: bool) -> Result<()> {
        if !self.store.held_projects().await?.iter().any(|(name, _)| *name == project.name) {
            return Ok(());
        }
        let (features, now) = (self.queue_of(&project.name).await?, timestamp(self.store.now().await?));
        let (scan, mut heads) = (self.last_scan(&project.name).await?, HashMap::new());
        let mut trouble = Ok(());
        for (feature, verdict) in judge(project, takt, &features, scan.as_ref(), now) {
            let due_from = feature.place.due_from;
            let onto = match verdict {
                Verdict::Start(onto) => onto.and_then(|below| below.delivery.branch.clone()),
                Verdict::Later(_) if due_from != 0 && due(takt, due_from).is_some_and(|due| due <= now) => {
                    self.store.defer(&feature.id, due_from).await?;
                    continue;
                }
                _ => continue,
            };
            if !heads.contains_key(&onto) {
                let head = Remote { branch: onto.clone().or(project.base.clone()), ..project.remote() }.head().await;
                heads.insert(onto.clone(), head.map_err(|error| trouble = Err(error.into())).ok().map(|head| head.0));
            }
            let base = heads[&onto].clone();
            if base.is_none() && !(regardless && onto.is_none()) {
                continue;
            }
            let delivery = Delivery { onto: base.as_ref().map(|_| onto.unwrap_or_default()), ..Delivery::default() };
            match self
                .record_if_legal(
                    feature,
                    &Event::Released { base },
                    crate::factory::With { delivery, ..Default::default() },
                )
                .await
            {
                Ok(true) => tracing::info!("{}: released by the takt", feature.id),
                Ok(false) => {}
                Err(error) => trouble = Err(error),
            }
        }
        trouble
    }
}
