//! Runs a suite of specs several times on a simulated project, and says how often all of them came out right.

mod judge;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use nachtwerk_core::budget::By;
use nachtwerk_core::odds::{Odds, pass_all};
use nachtwerk_core::run::{Event, Status};
use nachtwerk_store::Filter;
use nachtwerk_workspace::{Site, random_hex};
use serde::{Deserialize, Serialize};

use crate::config::{self, Config, Project};
use crate::costs::{Total, total};
use crate::{Error, Factory, Order, Result, Shift, Worker};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    /// A project's file.
    project: PathBuf,
    pub k: Option<NonZeroU16>,
    /// The least pass^k that is good enough.
    pub threshold: Option<f64>,
    pub scenario: Option<PathBuf>,
    cases: Vec<Case>,
    /// Each holds keys that replace the project's.
    #[serde(default)]
    variants: BTreeMap<String, toml::Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    spec: PathBuf,
    ends: Option<Status>,
    judge: Option<String>,
    judge_counterparts: Option<String>,
    rubric: Option<String>,
}

#[derive(Serialize)]
pub struct Evaluation {
    pub variant: String,
    pub simulated_model: bool,
    /// From pass^1 to pass^k.
    pub odds: Vec<Odds>,
    /// Of the trials, without their judges.
    pub cost: Total,
    pub mean_seconds: f64,
    pub trials: Vec<Trial>,
}

#[derive(Serialize)]
pub struct Trial {
    pub case: String,
    pub feature: String,
    pub seconds: f64,
    /// Null if it passed.
    pub failure: Option<String>,
}

impl Suite {
    pub fn load(path: &Path) -> Result<Self> {
        let mut suite: Self = config::read(path)?;
        let folder = std::path::absolute(path).unwrap_or_default().with_file_name("");
        let paths =
            suite.cases.iter_mut().map(|case| &mut case.spec).chain([&mut suite.project]).chain(&mut suite.scenario);
        paths.for_each(|path| *path = config::resolve(&folder, &path));
        for graph in suite.variants.values_mut().filter_map(|variant| variant.get_mut("graph")) {
            if let Some(file) = graph.as_str().map(|name| config::resolve(&folder, name)).filter(|file| file.is_file())
            {
                *graph = file.to_string_lossy().into_owned().into();
            }
        }
        let is_beyond = |case: &Case| {
            matches!(case.ends, Some(Status::Queued | Status::Running | Status::Merged | Status::Cancelled))
        };
        let why = match () {
            () if suite.cases.is_empty() => "it has no case; add one under `[[cases]]`",
            () if suite.cases.iter().any(is_beyond) => {
                "a trial `ends` as delivered, rejected, split, done, escalated or waiting"
            }
            () => return Ok(suite),
        };
        Err(Error::Input(format!("{}: {why}", path.display())))
    }

    pub fn counterparts(&self) -> Result<Vec<String>> {
        Ok(self.variants.values().chain([&config::read(&self.project)?]).flat_map(config::counterparts_in).collect())
    }

    /// For each variant, an order for each case. Nothing is spent unless all can be made.
    async fn orders(&self, config: &Config) -> Result<Vec<(String, Vec<Order>)>> {
        let own: toml::Table = config::read(&self.project)?;
        let name = self.project.file_stem().unwrap_or_default().to_string_lossy();
        Project::load(&self.project, &name)?;
        let specs: Vec<_> = self.cases.iter().map(|case| case.spec.clone()).collect();
        let only = self.variants.is_empty().then(|| (name.to_string(), toml::Table::new()));
        let mut all = Vec::new();
        for (variant, changes) in self.variants.clone().into_iter().chain(only) {
            let text = toml::Table::from_iter(own.clone().into_iter().chain(changes)).to_string();
            let project = Project::parse(&self.project, &text, &name);
            let mut project = project.map_err(|error| {
                Error::Input(format!("with the keys of the variant `{variant}`, the project is wrong: {error}"))
            })?;
            let scripts = self.cases.iter().filter_map(|case| case.judge_counterparts.clone());
            project.deployment.commands.extend(scripts.map(|script| (script.clone(), script)));
            let orders = Order::for_specs(config, config.swap(project, true)?, &specs).await?;
            orders[0].project.check_credentials(config, &orders[0].graph)?;
            all.push((variant, orders));
        }
        Ok(all)
    }
}

impl Factory {
    /// `reset` gives the project's counterparts a fresh start. Whether it ends or `stop` comes, no trial is left under way.
    pub async fn evaluate(
        self: &Arc<Self>,
        suite: &Suite,
        k: u32,
        reset: impl AsyncFn(),
        stop: impl Future,
    ) -> Result<Vec<Evaluation>> {
        let tag = random_hex(3);
        let result = tokio::select! {
            result = self.play_all(suite, k, &tag, reset) => result,
            _ = stop => Err(Error::Input("the evaluation was interrupted; start it again".into())),
        };
        for feature in
            self.store.features(Filter::UnderWay("")).await?.iter().filter(|it| it.simulated && it.queue.contains(&tag))
        {
            self.record_if_legal(feature, &Event::Cancelled, Default::default()).await?;
        }
        result
    }

    async fn play_all(
        self: &Arc<Self>,
        suite: &Suite,
        k: u32,
        tag: &str,
        reset: impl AsyncFn(),
    ) -> Result<Vec<Evaluation>> {
        let (config, mut all) = (self.config(), Vec::new());
        let (variants, site) = (suite.orders(&config).await?, Worker::prepare(self).await?);
        for (variant, orders) in variants {
            let project = &orders[0].project;
            let each = suite.cases.iter().zip(&orders).flat_map(|it| std::iter::repeat_n(it, k as usize));
            let trial = async |(case, order)| {
                if !project.counterparts.is_empty() {
                    reset().await;
                }
                self.trial(&site, case, order, tag).await
            };
            // Counterparts have one state.
            let width = if project.counterparts.is_empty() { config.slots() } else { 1 };
            let trials: Vec<_> = stream::iter(each).map(trial).buffered(width).try_collect().await?;
            let mut calls = Vec::new();
            for trial in &trials {
                for id in self.parts_of(&trial.feature).await?.iter().map(|part| &part.id).chain([&trial.feature]) {
                    calls.extend(self.store.costs(Some(id), By::Project, 0..i64::MAX).await?);
                }
            }
            let passed = |trials: &[Trial]| trials.iter().filter(|trial| trial.failure.is_none()).count() as u32;
            let passes: Vec<_> = trials.chunks(k as usize).map(passed).collect();
            all.push(Evaluation {
                simulated_model: calls.iter().any(|call| call.simulated),
                odds: (1..=k).map(|all| pass_all(&passes, k, all)).collect(),
                cost: total(&calls),
                mean_seconds: trials.iter().map(|trial| trial.seconds).sum::<f64>() / trials.len() as f64,
                variant,
                trials,
            });
        }
        Ok(all)
    }

    async fn trial(self: &Arc<Self>, site: &Arc<Site>, case: &Case, order: &Order, tag: &str) -> Result<Trial> {
        let started = Instant::now();
        let id = self
            .play(site, order, &format!("{tag}{}-{}-{}", random_hex(3), order.project.plain_name(), order.name))
            .await?;
        let seconds = started.elapsed().as_secs_f64();
        let failure = self.judge(site, case, order, &id).await?;
        tracing::info!("{id}: the trial {}", failure.as_ref().map_or("passed".into(), |why| format!("failed: {why}")));
        Ok(Trial { case: order.name.clone(), feature: id, seconds, failure })
    }

    /// Runs `order` until it has ended or asks.
    async fn play(self: &Arc<Self>, site: &Arc<Site>, order: &Order, name: &str) -> Result<String> {
        let id = self.start_foreground(order, name.parse().ok()).await?;
        let shift = Shift::Foreground { feature: id.clone(), project: order.project.clone() };
        Arc::new(Worker::new(self.clone(), site.clone(), shift)).work().await;
        Ok(id)
    }
}
