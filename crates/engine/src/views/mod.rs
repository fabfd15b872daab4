//! What an operator can see. These types are the `--json` output, so keys are only ever added.
//!
//! This file finds features and sums them up, without the words of any node that saw a holdout.

mod detail;

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use nachtwerk_core::run::{Question, Status};
use nachtwerk_core::text::{SIMULATED, printable, suggest, unmarked};
use nachtwerk_store::{Feature, Filter};
use schemars::JsonSchema;
use serde::Serialize;

pub use detail::{AuditEntry, Detail, EscalationView, MemoryEntry, StepView};
pub(crate) use detail::{artifacts, is_called};

use crate::queue::{self, Verdict};
use crate::{Error, Factory, Result, Sighting, Standing};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Summary {
    pub id: String,
    pub project: String,
    pub title: String,
    pub status: Status,
    pub simulated: bool,
    pub paused: bool,
    pub priority: i64,
    pub dependencies: Vec<String>,
    /// Another feature's branch that it is built on.
    pub onto: Option<String>,
    /// What keeps it from going on, other than its takt or its question, in words.
    pub waits_for: Option<String>,
    /// It is running, but no worker has one of its steps.
    pub waits_for_slot: bool,
    /// Nothing but the factory itself keeps it from going on.
    #[serde(skip)]
    pub(crate) is_due: bool,
    pub client: String,
    /// The node of its newest open step.
    pub node: Option<String>,
    #[schemars(with = "String")]
    pub updated_at: Timestamp,
    /// Its pull request or branch is gone without a merge.
    pub closed: bool,
    /// Tells its question from earlier and later ones.
    pub question_id: Option<u64>,
    /// The number of the issue that it came from.
    pub issue: Option<u64>,
    /// Started by `run`, so no daemon takes it.
    pub foreground: bool,
    pub parent: Option<String>,
    /// Why it was rejected or split, or what failed in a run that is done.
    pub reason: Option<String>,
    /// When it will be released, if it waits for its takt.
    #[schemars(with = "Option<String>")]
    pub takt: Option<Timestamp>,
    pub question: Option<Question>,
    pub branch: Option<String>,
    pub commit: Option<String>,
    pub pull_request: Option<String>,
}

impl Summary {
    /// What came of it, or what it waits for.
    pub fn remark(&self) -> String {
        let remark = match self.status {
            _ if self.question.is_some() => self.question.as_ref().map(|question| question.text.clone()),
            _ if self.waits_for.is_some() => self.waits_for.clone(),
            Status::Queued => Some(self.takt.map_or("its project's file is missing or broken".into(), |tick| {
                format!("waits for the takt of {}", local(tick))
            })),
            Status::Running if self.foreground => {
                Some(format!("works only while `nachtwerk run … --key {}` does", self.key()))
            }
            Status::Running if !self.paused && self.waits_for_slot => {
                Some("waits for a daemon with a free slot".into())
            }
            Status::Running => self.node.as_ref().map(|node| format!("at {node}")),
            Status::Delivered | Status::Merged => self.pull_request.clone().or(self.branch.clone()),
            _ => self.reason.clone(),
        };
        remark.unwrap_or_default()
    }

    /// For a foreground run: what resumes it.
    pub fn key(&self) -> &str {
        self.parent.as_ref().unwrap_or(&self.id)
    }
}

type Wait = (Option<Timestamp>, Option<String>);
const DUE: &str = "It is due, and starts on a daemon's next beat.";
const ONLY_SIMULATED: &str = "Its project is simulated; take `simulated` out of the project's file to have it built.";

pub(crate) fn timestamp(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or_default()
}

pub fn local(time: Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%a %F %R %Z").to_string()
}

impl Factory {
    pub(crate) async fn feature(&self, id: &str) -> Result<Feature> {
        if let Some(feature) = self.store.feature(&printable(id)).await? {
            return Ok(feature);
        }
        let all = self.store.features(Filter::All).await?;
        Err(Error::Input(format!(
            "there is no feature `{id}`; {}",
            suggest(id, all.iter().map(|feature| feature.id.as_str()))
        )))
    }

    /// The one feature whose id is or starts with `prefix`, or else the one simulated feature.
    pub async fn resolve(&self, prefix: &str) -> Result<String> {
        let marked = format!("{SIMULATED}{}", unmarked(prefix));
        let prefix = if self.only_simulates() { &marked } else { prefix };
        let mut ids = self.store.ids(prefix).await?;
        if ids.is_empty() {
            ids = self.store.ids(&marked).await?;
        }
        match &ids[..] {
            [first, ..] if first == prefix || unmarked(first) == prefix => Ok(first.clone()),
            [only] if !prefix.is_empty() => Ok(only.clone()),
            [] | [_] => Ok(self.feature(prefix).await?.id),
            several => Err(Error::Input(format!("`{prefix}` could be {}; write more of the id", several.join(", ")))),
        }
    }

    /// For each of the `held` features of the project `name`: its takt, or what else it waits for.
    async fn waits(&self, name: &str, held: Vec<&Feature>) -> Result<Vec<(String, Wait)>> {
        let Some((project, takt)) = self.project(name).ok().and_then(|it| it.takt().ok().map(|takt| (it, takt))) else {
            return Ok(Vec::new());
        };
        if project.name != name {
            // With `--simulate` every project is, whatever its file says.
            let why = Some(ONLY_SIMULATED.to_owned()).filter(|_| !self.only_simulates());
            return Ok(held.iter().map(|it| (it.id.clone(), (None, why.clone()))).collect());
        }
        let (now, scan) = (timestamp(self.store.now().await?), self.last_scan(name).await?);
        let features = match held.iter().all(|it| queue::stands_alone(it, &takt, now)) {
            true => self
                .store
                .features(Filter::Started(name))
                .await?
                .into_iter()
                .filter(|it| !it.held)
                .chain(held.into_iter().cloned())
                .collect(),
            false => self.queue_of(name).await?,
        };
        let verdicts = queue::judge(&project, &takt, &features, scan.as_ref(), now);
        let wait = |(feature, verdict): (&Feature, _)| {
            let why = match verdict {
                Verdict::Takt => None,
                Verdict::Start(_) => Some(DUE.to_owned()),
                Verdict::Soon(why) | Verdict::Later(why) => Some(why),
            };
            (
                feature.id.clone(),
                (queue::due(&takt, feature.place.due_from).filter(|_| feature.place.due_from != 0), why),
            )
        };
        Ok(verdicts.into_iter().map(wait).collect())
    }

    pub(crate) async fn summaries(&self, features: Vec<Feature>) -> Result<Vec<Summary>> {
        let mut waits = HashMap::new();
        let held = || features.iter().filter(|it| it.held);
        for project in held().map(|it| it.project.as_str()).collect::<BTreeSet<_>>() {
            waits.extend(self.waits(project, held().filter(|it| it.project == project).collect()).await?);
        }
        let summary = |feature: Feature| Summary {
            is_due: match feature.status {
                Status::Running => !feature.waits_for.as_ref().is_some_and(|why| why.starts_with(queue::WINDOW)),
                _ => waits.get(&feature.id).is_some_and(|wait| wait.1.as_deref() == Some(DUE)),
            },
            question_id: feature.question.as_ref().map(|_| feature.question_id()),
            issue: feature.origin.issue(),
            client: feature.client,
            node: feature.node,
            updated_at: timestamp(feature.updated_at),
            closed: feature.closed,
            takt: waits.get(&feature.id).and_then(|wait| wait.0),
            waits_for: feature.waits_for.or_else(|| waits.remove(&feature.id)?.1).or_else(|| {
                (feature.closed && feature.status != Status::Merged)
                    .then(|| "Its pull request or branch was closed without a merge.".into())
            }),
            priority: feature.place.priority,
            dependencies: feature.place.dependencies,
            onto: feature.delivery.onto,
            paused: feature.paused && !feature.status.has_ended(),
            waits_for_slot: feature.status == Status::Running && !feature.is_worked_on,
            foreground: !feature.queue.is_empty(),
            question: feature.question.as_ref().map(Question::public),
            reason: Some(feature.reason).filter(|reason| !reason.is_empty()),
            id: feature.id,
            project: feature.project,
            title: feature.title,
            status: feature.status,
            simulated: feature.simulated,
            parent: feature.parent,
            branch: feature.delivery.branch,
            commit: feature.delivery.commit,
            pull_request: feature.delivery.pull_request,
        };
        Ok(features.into_iter().map(summary).collect())
    }

    pub async fn summary(&self, id: &str) -> Result<Summary> {
        Ok(self.summaries(vec![self.feature(id).await?]).await?.remove(0))
    }

    pub async fn summaries_of(&self, ids: impl Iterator<Item = &str>) -> Result<Vec<Summary>> {
        let mut features = Vec::new();
        for id in ids {
            features.push(self.feature(id).await?);
        }
        self.summaries(features).await
    }

    /// The specs that the last scans found ready and did not queue, each with its project.
    pub async fn unqueued(&self, project: Option<&str>) -> Result<Vec<(String, Sighting)>> {
        let mut found = Vec::new();
        for name in self.project_names().into_iter().filter(|name| project.is_none_or(|only| only == name)) {
            let specs = self.last_scan(&name).await?.into_iter().flat_map(|scan| scan.specs);
            for spec in
                specs.filter(|it| matches!(it.standing, Standing::Offered | Standing::Refused)).collect::<Vec<_>>()
            {
                // It may have been submitted since.
                if self
                    .store
                    .feature(&crate::order::feature_id(&name, &crate::order::name_of(&spec.name)))
                    .await?
                    .is_none()
                    || spec.standing == Standing::Refused
                {
                    found.push((name.clone(), spec));
                }
            }
        }
        Ok(found)
    }

    /// The features that `id` was split into.
    pub async fn parts_of(&self, id: &str) -> Result<Vec<Summary>> {
        self.summaries(self.store.features(Filter::PartsOf(id)).await?).await
    }

    pub async fn pauses(&self) -> Result<Vec<String>> {
        Ok(self.store.pauses().await?.into_iter().map(|pause| pause.scope).collect())
    }
}
