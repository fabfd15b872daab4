//! The one transaction that records an event with its artifacts, the feature's status and all that follows.
//!
//! The decision is made outside, from the run's events. It is recorded only if no other event came in between.

use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::Blob;
use nachtwerk_core::run::{Effect, Event, Status};
use sqlx::Row;

use crate::{Error, Feature, Lease, Measure, Notice, Result, Store, Tx, from_json, text, to_json};

/// What one level of priority is worth in milliseconds of waiting: more than any feature will.
pub(crate) const PRIORITY: i64 = 1 << 42;

/// An event and its consequences.
pub struct Change<'a> {
    pub feature: &'a Feature,
    /// Counted from 1 in each run.
    pub number: u64,
    pub event: &'a Event,
    pub status: Status,
    pub held: bool,
    pub effects: Vec<Effect>,
    /// How long a step that follows a fault waits.
    pub pause: Duration,
    /// Why the feature ended.
    pub reason: String,
    pub blobs: &'a [Blob],
    /// The step that the event ends, with its log.
    pub step: Option<(&'a Lease, &'a str)>,
    /// That worked at that step, if one did.
    pub model: &'a str,
    pub delivery: &'a Delivery,
    pub notices: Vec<Notice>,
    /// How many rounds of building it took, if this is the feature's first delivery.
    pub delivered_in: Option<u32>,
    /// Present on a run's first event.
    pub new_run: Option<NewRun>,
}

/// An event with what it belongs to.
pub struct Recorded {
    pub run: String,
    pub number: i64,
    pub at: i64,
    pub feature: String,
    pub client: String,
    /// The feature's, now.
    pub status: String,
    pub event: Event,
}

pub struct NewRun {
    pub graph: Digest,
    /// The ended run that this one follows, if the feature is not new.
    pub after: Option<String>,
}

/// What is known of a feature's result. None leaves a field as it is.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    pub commit: Option<String>,
    pub branch: Option<String>,
    pub pull_request: Option<String>,
    /// The branch of another feature that it is built on. Empty for the project's base.
    pub onto: Option<String>,
}

impl Store {
    /// Records all of `changes` or none. A split has several: the parent's end and each child's start.
    pub async fn record(&self, changes: &[Change<'_>]) -> Result<()> {
        let mut tx = self.begin().await?;
        for change in changes {
            self.advance(&mut tx, change).await?;
            self.close(&mut tx, change).await?;
            self.follow(&mut tx, change).await?;
            self.count_in(&mut tx, change).await?;
        }
        // After all that can wait for a lock, so that an event's time is close to its commit.
        for Change { feature, number, event, .. } in changes {
            self.sql("INSERT INTO events (run, number, body, at, simulated) VALUES ($1, $2, $3, {now}, $4)")
                .bind(feature.run.clone())
                .bind(*number as i64)
                .bind(to_json(event))
                .bind(i64::from(feature.simulated))
                .execute(&mut *tx)
                .await?;
        }
        Ok(tx.commit().await?)
    }

    /// Updating the run's row first makes concurrent writers take turns.
    async fn advance(&self, tx: &mut Tx, change: &Change<'_>) -> Result<()> {
        let Change { feature, delivery, .. } = change;
        let (number, simulated) = (change.number as i64, i64::from(feature.simulated));
        if let Some(new) = &change.new_run {
            self.start(tx, feature, new).await?;
        }
        let counted = self.sql("UPDATE runs SET events = $2 WHERE id = $1 AND events = $2 - 1");
        if counted.bind(feature.run.clone()).bind(number).execute(&mut **tx).await?.rows_affected() == 0 {
            return Err(Error::Conflict);
        }
        self.sql(
            "UPDATE features SET status = $2, held = $3, reason = $4, commit_id = COALESCE($5, commit_id),
                 branch = COALESCE($6, branch), pull_request = COALESCE($7, pull_request), onto = COALESCE($8, onto),
                 updated_at = {now}
             WHERE id = $1",
        )
        .bind(feature.id.clone())
        .bind(change.status.as_str())
        .bind(i64::from(change.held))
        .bind(text(&change.reason))
        .bind(delivery.commit.clone())
        .bind(delivery.branch.clone())
        .bind(delivery.pull_request.as_deref().map(text))
        .bind(delivery.onto.clone())
        .execute(&mut **tx)
        .await?;
        for blob in change.blobs {
            self.sql("INSERT INTO blobs (digest, simulated, body) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .bind(blob.digest.0.clone())
                .bind(simulated)
                .bind(blob.bytes.clone())
                .execute(&mut **tx)
                .await?;
        }
        Ok(())
    }

    async fn start(&self, tx: &mut Tx, feature: &Feature, new: &NewRun) -> Result<()> {
        let query = match &new.after {
            Some(_) => self.sql(
                "UPDATE features SET run = $2, title = $3, spec = $4, spec_id = $5, dependencies = $6, onto = $7, queued_at = $8,
                     due_from = $9, priority = $10, origin = $11, commit_id = NULLIF($15, ''), closed = 0,
                     branch = NULLIF($13, ''), pull_request = NULLIF($14, '') WHERE id = $1 AND run = $12",
            ),
            None => self.sql(
                "INSERT INTO features (id, run, title, spec, spec_id, dependencies, onto, queued_at, due_from, priority,
                     origin, project, client, repository, queue, parent, simulated, status, held, updated_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, 'queued', 1, {now})
                 ON CONFLICT DO NOTHING",
            ),
        };
        let query = query
            .bind(feature.id.clone())
            .bind(feature.run.clone())
            .bind(text(&feature.title))
            .bind(feature.spec.clone().map(|digest| digest.0))
            .bind(text(&feature.spec_id))
            .bind(to_json(&feature.place.dependencies))
            .bind(feature.delivery.onto.clone().unwrap_or_default())
            .bind(feature.queued_at)
            .bind(feature.place.due_from)
            .bind(feature.place.priority)
            .bind(to_json(&feature.origin));
        let query = match &new.after {
            Some(earlier) => [
                &Some(earlier.clone()),
                &feature.delivery.branch,
                &feature.delivery.pull_request,
                &feature.delivery.commit,
            ]
            .into_iter()
            .fold(query, |query, value| query.bind(value.clone().unwrap_or_default())),
            None => [&feature.project, &feature.client, &feature.repository, &feature.queue]
                .into_iter()
                .fold(query, |query, value| query.bind(text(value)))
                .bind(feature.parent.clone())
                .bind(i64::from(feature.simulated)),
        };
        self.sql("INSERT INTO shares (name) VALUES ($1) ON CONFLICT DO NOTHING")
            .bind(feature.share())
            .execute(&mut **tx)
            .await?;
        if query.execute(&mut **tx).await?.rows_affected() == 0 {
            return Err(Error::Conflict);
        }
        self.sql("INSERT INTO runs (id, feature, graph, events, simulated) VALUES ($1, $2, $3, 0, $4)")
            .bind(feature.run.clone())
            .bind(feature.id.clone())
            .bind(new.graph.0.clone())
            .bind(i64::from(feature.simulated))
            .execute(&mut **tx)
            .await?;
        Ok(())
    }

    /// Closes the step or the question that the event settles, and all steps of a run that has ended.
    async fn close(&self, tx: &mut Tx, change: &Change<'_>) -> Result<()> {
        if let (Some((lease, log)), Event::StepEnded { end, .. }) = (change.step, change.event) {
            let closed = self
                .sql("UPDATE steps SET open = 0, ended_at = {now}, result = $3, log = $4 WHERE id = $1 AND epoch = $2 AND open = 1")
                .bind(lease.step)
                .bind(lease.epoch)
                .bind(to_json(end))
                .bind(text(log));
            if closed.execute(&mut **tx).await?.rows_affected() == 0 {
                return Err(Error::LeaseLost);
            }
        }
        if let Event::Answered(answer) = change.event {
            let answered = self.sql("UPDATE escalations SET answer = $2 WHERE run = $1 AND answer IS NULL");
            answered.bind(change.feature.run.clone()).bind(to_json(answer)).execute(&mut **tx).await?;
        }
        let is_stopped = matches!(change.event, Event::SpecChanged { .. } | Event::Rewound { .. });
        if is_stopped {
            // If the run goes on, it asks again.
            let withdrawn = self.sql("DELETE FROM escalations WHERE run = $1 AND answer IS NULL");
            withdrawn.bind(change.feature.run.clone()).execute(&mut **tx).await?;
        }
        if matches!(change.event, Event::Answered(_)) || change.status.has_ended() || is_stopped {
            let lifted = self.sql("DELETE FROM pauses WHERE asked_by = $1");
            lifted.bind(change.feature.id.clone()).execute(&mut **tx).await?;
        }
        if change.status.has_ended() || is_stopped {
            let dropped = self.sql("UPDATE steps SET open = 0, ended_at = {now} WHERE feature = $1 AND open = 1");
            dropped.bind(change.feature.id.clone()).execute(&mut **tx).await?;
        }
        Ok(())
    }

    /// Stores the effects. Workers act on them only after the commit.
    async fn follow(&self, tx: &mut Tx, change: &Change<'_>) -> Result<()> {
        let feature = change.feature;
        let effects = change.effects.iter().map(|effect| match effect {
            Effect::Start(task) => self
                .sql(&format!(
                    "INSERT INTO steps (run, feature, project, queue, turn, task, due_at, pause, window_pause, share, simulated)
                     VALUES ($1, $2, $3, $4, (SELECT $5 - priority * {PRIORITY} FROM features WHERE id = $2), $6,
                         CASE WHEN $7 > 0 THEN {{now}} + $7 ELSE 0 END,
                         NULLIF($8, ''), NULLIF($9, ''), $10, $11)",
                ))
                .bind(feature.run.clone())
                .bind(feature.id.clone())
                .bind(feature.project.clone())
                .bind(feature.queue.clone())
                // Early steps go first, so that a question reaches the spec's author while they are still there.
                .bind(if change.held { i64::MIN / 2 } else { feature.queued_at })
                .bind(to_json(task))
                .bind(if task.faults > 0 { change.pause.as_millis() as i64 } else { 0 })
.bind(task.pause.as_deref().map(text).unwrap_or_default())
                .bind(if change.held || feature.place.due_from == 0 { String::new() } else { format!("window:{}", feature.project) })
                .bind(feature.share()),
            Effect::Ask(question) => self
                .sql("INSERT INTO escalations (run, number, question, asked_at, simulated) VALUES ($1, $2, $3, {now}, $4)")
                .bind(feature.run.clone())
                .bind(change.number as i64)
                .bind(to_json(question)),
            Effect::Remember(source, body) => self
                .sql("INSERT INTO memory (feature, source, body, at) SELECT $1, $2, $3, {now} WHERE $4 = 0")
                .bind(feature.id.clone())
                .bind(source.as_str())
                .bind(text(body)),
        });
        let notices = change.notices.iter().map(|notice| self.insert_notice(notice));
        for query in effects.chain(notices).collect::<Vec<_>>() {
            query.bind(i64::from(feature.simulated)).execute(&mut **tx).await?;
        }
        Ok(())
    }

    /// Late in the transaction, since other features' steps add to the same rows.
    async fn count_in(&self, tx: &mut Tx, change: &Change<'_>) -> Result<()> {
        let feature = &change.feature.id;
        if let (Some((lease, _)), Event::StepEnded { node, .. }) = (change.step, change.event) {
            let taken = lease.claimed.elapsed().as_millis() as i64;
            self.tally(tx, (feature, change.feature.simulated), Measure::Milliseconds, [node, change.model], taken)
                .await?;
        }
        let asks =
            change.status == Status::Escalated && change.effects.iter().any(|effect| matches!(effect, Effect::Ask(_)));
        let rounds = change.delivered_in.map_or(0, i64::from);
        let counts = [
            (Measure::Delivered, rounds.min(1)),
            (Measure::FirstPass, (rounds == 1).into()),
            (Measure::Rounds, rounds),
            (Measure::Escalations, asks.into()),
        ];
        for (measure, amount) in counts.into_iter().filter(|(_, amount)| *amount > 0) {
            self.tally(tx, (feature, change.feature.simulated), measure, ["", ""], amount).await?;
        }
        Ok(())
    }

    /// The events from the time `from` until `stride` past the first one after `known`. One that cannot be read is left out.
    pub async fn recorded(&self, from: i64, stride: i64, known: i64) -> Result<Vec<Recorded>> {
        let query = self.sql(
            "SELECT events.run, number, at, feature, client, body, status FROM events JOIN runs ON runs.id = events.run JOIN features ON features.id = feature
             WHERE at >= $1 AND at <= COALESCE((SELECT MIN(at) FROM events WHERE at > $3), $3) + $2 ORDER BY at, number",
        );
        let read = |row: &sqlx::any::AnyRow| {
            let status = row.try_get(6)?;
            let (run, number, at, feature, client) =
                (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?, row.try_get(4)?);
            Ok(from_json(&row.try_get::<String, _>(5)?).ok().map(|event| Recorded {
                run,
                number,
                at,
                feature,
                client,
                status,
                event,
            }))
        };
        Ok(self.rows(query.bind(from).bind(stride).bind(known), read).await?.into_iter().flatten().collect())
    }

    /// The digest of the graph that a run has pinned.
    pub async fn graph_of(&self, run: &str) -> Result<Digest> {
        let row = self.sql("SELECT graph FROM runs WHERE id = $1").bind(run.to_owned()).fetch_one(&self.read).await?;
        Ok(Digest(row.try_get(0)?))
    }

    /// A run's events after the first `known`.
    pub async fn events(&self, run: &str, known: u64) -> Result<Vec<Event>> {
        let query = self.sql("SELECT body FROM events WHERE run = $1 AND number > $2 ORDER BY number");
        self.rows(query.bind(run.to_owned()).bind(known as i64), |row| from_json(&row.try_get::<String, _>(0)?)).await
    }
}
