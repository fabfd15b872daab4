//! Reading features and their escalations.

use std::collections::BTreeSet;

use nachtwerk_core::Digest;
use nachtwerk_core::run::{Answer, Question, Status, Task};
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::record::PRIORITY;
use crate::{Delivery, Error, Result, Store, flag, from_json, json_column, text, to_json};

/// A feature with whether it is paused and its open question.
const SELECT: &str = "SELECT features.*, escalations.question, escalations.number AS asked_in, asked_at,
        (SELECT COUNT(*) FROM pauses WHERE scope IN ('all', 'project:' || project, 'feature:' || id)) AS paused,
        (SELECT MIN(cause) FROM steps JOIN pauses ON scope IN (pause, window_pause)
         WHERE status = 'running' AND feature = features.id AND open = 1 AND (ends_at IS NULL OR ends_at > {now})) AS waits_for,
        (SELECT COUNT(*) FROM steps WHERE status = 'running' AND feature = features.id AND open = 1 AND due_at > {now}) AS worked_on,
        (SELECT task FROM steps WHERE status = 'running' AND feature = features.id AND open = 1 ORDER BY id DESC LIMIT 1) AS task
    FROM features LEFT JOIN escalations
        ON escalations.run = features.run AND answer IS NULL AND status IN ('escalated', 'waiting')";

const CURRENT: &str =
    "project = $1 AND status IN ('queued', 'running', 'waiting', 'escalated', 'delivered', 'cancelled')
    AND closed = 0 AND (status <> 'cancelled' OR branch IS NOT NULL)";

#[derive(Clone, Debug, Default)]
pub struct Feature {
    pub id: String,
    pub project: String,
    /// Empty if its project names none.
    pub client: String,
    /// As it may be shown: without credentials.
    pub repository: String,
    pub title: String,
    pub spec: Option<Digest>,
    pub parent: Option<String>,
    /// Empty if any daemon may run it.
    pub queue: String,
    /// The current run.
    pub run: String,
    pub queued_at: i64,
    pub place: Place,
    pub origin: Origin,
    /// What other specs call it, if they can.
    pub spec_id: String,
    /// Its pull request or branch is gone.
    pub closed: bool,
    pub simulated: bool,
    pub status: Status,
    pub reason: String,
    pub held: bool,
    pub paused: bool,
    /// The cause of an account's or a cap's pause that one of its steps waits for.
    pub waits_for: Option<String>,
    /// A worker holds one of its steps, or one waits out a fault.
    pub is_worked_on: bool,
    /// Of its newest open step.
    pub node: Option<String>,
    pub question: Option<Question>,
    /// The event that raised the question, and its time.
    pub asked: (u64, i64),
    pub updated_at: i64,
    pub delivery: Delivery,
}

/// What decides when a feature starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// It is due from the first tick after this. With 0 it is due at once, whatever the hour.
    pub due_from: i64,
    pub priority: i64,
    pub dependencies: Vec<String>,
}

/// Where a feature came from, and what has been dealt with since its delivery. It changes only when a run starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub is_scanned: bool,
    /// Unless it is the project's own.
    pub graph: Option<String>,
    /// The number of its issue on GitHub, or of the pull request that set it off.
    pub thread: Option<u64>,
    /// For an issue: the event by which it got its label.
    pub labelled: Option<u64>,
    /// Features of one lane run one after the other.
    pub lane: Option<String>,
    /// For one in a lane: whether it counts against the project's open pull requests.
    pub delivers: bool,
    /// The head of its branch, from which this run repairs it.
    pub repairs: Option<String>,
    /// How often feedback has gone back to a builder.
    pub rounds: u32,
    /// The comments and red commits that have.
    pub handled: BTreeSet<String>,
}

impl Origin {
    pub fn issue(&self) -> Option<u64> {
        self.labelled.and(self.thread)
    }
}

impl Feature {
    /// Whether it has ended with nothing to show, so that a new run would not be a repair.
    pub fn can_start_anew(&self) -> bool {
        matches!(self.status, Status::Cancelled | Status::Rejected | Status::Done) && self.delivery.branch.is_none()
    }

    /// The number of its pull request.
    pub fn pull(&self) -> Option<u64> {
        self.delivery.pull_request.as_ref()?.rsplit('/').next()?.parse().ok()
    }

    fn run_number(&self) -> u64 {
        self.run.rsplit('#').next().and_then(|number| number.parse().ok()).unwrap_or(1)
    }

    /// No other question of this feature has it, in any of its runs.
    pub fn question_id(&self) -> u64 {
        (self.run_number() << 32) + self.asked.0
    }

    /// The same feature with the id of its next run.
    pub fn next_run(&self) -> Self {
        Self { run: format!("{}#{}", self.id, self.run_number() + 1), ..self.clone() }
    }

    /// Clients take turns. A project without one is its own.
    pub(crate) fn share(&self) -> String {
        text(&if self.client.is_empty() { format!("project:{}", self.project) } else { self.client.to_lowercase() })
    }
}

pub enum Filter<'a> {
    All,
    Project(&'a str),
    PartsOf(&'a str),
    /// Those of a project that have a branch and are not merged.
    Pushed(&'a str),
    /// Those of a project, or with `""` of all, that have not ended.
    UnderWay(&'a str),
    /// The same, with those that are delivered and open or changed within a day, and the latest of the rest.
    Recent(&'a str),
    /// Those of a project that have not ended, or are open.
    Current(&'a str),
    /// The same, without those that are `queued`.
    Started(&'a str),
}

/// An empty text stands for all.
pub struct Page {
    pub project: String,
    pub client: String,
    pub status: Option<Status>,
    /// The time of queueing and the id of the last one on the page before.
    pub before: Option<(i64, String)>,
    pub limit: usize,
}

#[derive(Debug)]
pub struct Escalation {
    pub question: Question,
    pub answer: Option<Answer>,
    pub asked_at: i64,
}

fn feature(row: &AnyRow) -> Result<Feature> {
    let status: String = row.try_get("status")?;
    Ok(Feature {
        id: row.try_get("id")?,
        project: row.try_get("project")?,
        client: row.try_get("client")?,
        repository: row.try_get("repository")?,
        title: row.try_get("title")?,
        spec: row.try_get::<Option<String>, _>("spec")?.map(Digest),
        parent: row.try_get("parent")?,
        queue: row.try_get("queue")?,
        run: row.try_get("run")?,
        queued_at: row.try_get("queued_at")?,
        place: Place {
            due_from: row.try_get("due_from")?,
            priority: row.try_get("priority")?,
            dependencies: json_column(row, "dependencies")?.unwrap_or_default(),
        },
        origin: json_column(row, "origin")?.unwrap_or_default(),
        spec_id: row.try_get("spec_id")?,
        closed: flag(row, "closed")?,
        simulated: flag(row, "simulated")?,
        status: Status::parse(&status).ok_or(Error::Corrupt(status))?,
        reason: row.try_get("reason")?,
        held: flag(row, "held")?,
        paused: flag(row, "paused")?,
        is_worked_on: flag(row, "worked_on")?,
        node: json_column::<Task>(row, "task").unwrap_or_default().map(|task| task.node),
        waits_for: row.try_get("waits_for")?,
        // One unreadable question must not hide every other feature.
        question: json_column(row, "question").unwrap_or_default(),
        asked: (
            row.try_get::<Option<i64>, _>("asked_in")?.unwrap_or(0) as u64,
            row.try_get::<Option<i64>, _>("asked_at")?.unwrap_or(0),
        ),
        updated_at: row.try_get("updated_at")?,
        delivery: Delivery {
            commit: row.try_get("commit_id")?,
            branch: row.try_get("branch")?,
            pull_request: row.try_get("pull_request")?,
            onto: Some(row.try_get::<String, _>("onto")?).filter(|branch| !branch.is_empty()),
        },
    })
}

impl Store {
    pub async fn feature(&self, id: &str) -> Result<Option<Feature>> {
        Ok(self.rows(self.sql(&format!("{SELECT} WHERE id = $1")).bind(text(id)), feature).await?.pop())
    }

    /// In the order in which they were queued.
    pub async fn features(&self, filter: Filter<'_>) -> Result<Vec<Feature>> {
        let (condition, value) = match filter {
            Filter::All => ("$1 = ''", ""),
            Filter::Project(project) => ("project = $1", project),
            Filter::Pushed(project) => ("project = $1 AND branch IS NOT NULL AND status <> 'merged'", project),
            Filter::UnderWay(project) => {
                ("$1 IN ('', project) AND status IN ('queued', 'running', 'waiting', 'escalated')", project)
            }
            Filter::Recent(project) => (
                "id IN (SELECT id FROM features WHERE status IN ('queued', 'running', 'waiting', 'escalated', 'delivered') AND closed = 0
                        UNION SELECT id FROM features WHERE updated_at >= (SELECT {now} - 86400000)
                        UNION SELECT id FROM (SELECT id FROM features WHERE $1 IN ('', project) ORDER BY updated_at DESC LIMIT 50) AS latest)
                 AND $1 IN ('', project)",
                project,
            ),
            Filter::Current(project) => (CURRENT, project),
            Filter::Started(project) => (&*CURRENT.replace("'queued', ", ""), project),
            Filter::PartsOf(parent) => ("parent = $1", parent),
        };
        // Without `+ 0`, SQLite would go through all features in that order.
        let query = self.sql(&format!("{SELECT} WHERE {condition} ORDER BY queued_at + 0, id"));
        self.rows(query.bind(text(value)), feature).await
    }

    /// The newest first.
    pub async fn page(&self, Page { project, client, status, before, limit }: &Page) -> Result<Vec<Feature>> {
        let conditions = [
            (!project.is_empty(), "project = $1"),
            (!client.is_empty(), "LOWER(client) = LOWER($2)"),
            (status.is_some(), "status = $3"),
            (true, "(queued_at, id) < ($4, $5)"),
        ];
        let conditions: Vec<_> =
            conditions.iter().filter(|(holds, _)| *holds).map(|(_, condition)| *condition).collect();
        let (time, id) = before.clone().unwrap_or((i64::MAX, String::new()));
        let query =
            self.sql(&format!("{SELECT} WHERE {} ORDER BY queued_at DESC, id DESC LIMIT $6", conditions.join(" AND ")));
        let query = query.bind(text(project)).bind(text(client)).bind(status.map_or("", Status::as_str));
        self.rows(query.bind(time).bind(text(&id)).bind(*limit as i64), feature).await
    }

    /// Those with one of two ids or with this spec id, and their parts.
    pub async fn named(&self, ids: [&str; 2], spec_id: &str) -> Result<Vec<Feature>> {
        let own = "SELECT id FROM features WHERE id IN ($1, $2) UNION SELECT id FROM features WHERE spec_id = $3 AND spec_id <> ''";
        let query =
            self.sql(&format!("{SELECT} WHERE id IN ({own} UNION SELECT id FROM features WHERE parent IN ({own}))"));
        self.rows(query.bind(text(ids[0])).bind(text(ids[1])).bind(text(spec_id)), feature).await
    }

    /// The first few ids that start with `prefix`.
    pub async fn ids(&self, prefix: &str) -> Result<Vec<String>> {
        let query =
            self.sql("SELECT id FROM features WHERE SUBSTR(id, 1, LENGTH($1)) = $1 ORDER BY LENGTH(id), id LIMIT 6");
        self.rows(query.bind(text(prefix)), |row| Ok(row.try_get(0)?)).await
    }

    /// Its waiting steps move too.
    pub async fn set_priority(&self, feature: &Feature, priority: i64) -> Result<()> {
        let mut tx = self.begin().await?;
        let steps = format!(
            "UPDATE steps SET turn = {} - $2 * {PRIORITY} WHERE feature = $1 AND open = 1 AND turn > {}",
            feature.queued_at,
            -(PRIORITY << 10)
        );
        // As in recording an event, the run's row comes first.
        self.sql("UPDATE runs SET events = events WHERE id = $1").bind(feature.run.clone()).execute(&mut *tx).await?;
        for query in ["UPDATE features SET priority = $2 WHERE id = $1", &steps] {
            self.sql(query).bind(feature.id.clone()).bind(priority).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Each project with features that wait for its takt, and the earliest time that one is due from.
    pub async fn held_projects(&self) -> Result<Vec<(String, i64)>> {
        let query =
            self.sql("SELECT project, MIN(due_from) FROM features WHERE held = 1 AND queue = '' GROUP BY project");
        self.all(query).await
    }

    pub async fn simulated_projects(&self) -> Result<Vec<String>> {
        self.rows(self.sql("SELECT DISTINCT project FROM features WHERE simulated = 1 AND queue = ''"), |row| {
            Ok(row.try_get(0)?)
        })
        .await
    }

    /// Whether a project has features that a change on its remote could concern.
    pub async fn is_active(&self, project: &str) -> Result<bool> {
        let query = self.sql(
            "SELECT 1 FROM features WHERE project = $1 AND queue = '' AND closed = 0
             AND (status IN ('queued', 'running', 'waiting', 'escalated') OR (branch IS NOT NULL AND status <> 'merged')) LIMIT 1",
        );
        Ok(query.bind(project.to_owned()).fetch_optional(&self.read).await?.is_some())
    }

    /// When anything last happened to a feature of the daemons'.
    pub async fn last_change(&self, simulated: bool) -> Result<i64> {
        let query = self
            .sql("SELECT COALESCE(MAX(updated_at), 0) FROM features WHERE queue = '' AND held = 0 AND simulated = $1")
            .bind(i64::from(simulated));
        Ok(query.fetch_one(&self.read).await?.try_get(0)?)
    }

    /// Changes nothing of a feature that has started.
    pub async fn set_place(&self, id: &str, place: &Place) -> Result<()> {
        let query =
            self.sql("UPDATE features SET due_from = $2, priority = $3, dependencies = $4 WHERE id = $1 AND held = 1");
        query
            .bind(id.to_owned())
            .bind(place.due_from)
            .bind(place.priority)
            .bind(to_json(&place.dependencies))
            .execute(&self.write)
            .await?;
        Ok(())
    }

    /// Makes a feature that was due from `due_from` wait for the next tick.
    pub async fn defer(&self, id: &str, due_from: i64) -> Result<()> {
        let query = self.sql("UPDATE features SET due_from = {now} WHERE id = $1 AND due_from = $2");
        query.bind(id.to_owned()).bind(due_from).execute(&self.write).await?;
        Ok(())
    }

    pub async fn set_closed(&self, id: &str, closed: bool) -> Result<()> {
        self.sql("UPDATE features SET closed = $2 WHERE id = $1 AND closed <> $2")
            .bind(id.to_owned())
            .bind(i64::from(closed))
            .execute(&self.write)
            .await?;
        Ok(())
    }

    pub async fn escalations(&self, run: &str) -> Result<Vec<Escalation>> {
        let query = self.sql("SELECT question, answer, asked_at FROM escalations WHERE run = $1 ORDER BY number");
        let escalation = |row: &AnyRow| {
            Ok(Escalation {
                question: from_json(&row.try_get::<String, _>("question")?)?,
                answer: json_column(row, "answer")?,
                asked_at: row.try_get("asked_at")?,
            })
        };
        self.rows(query.bind(run.to_owned()), escalation).await
    }
}
