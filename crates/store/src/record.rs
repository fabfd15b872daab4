//! The one transaction that records an event with its artifacts, the feature's status and all that follows.
//!
//! The decision is made outside, from the run's events. It is recorded only if no other event came in between.

use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::Blob;
use nachtwerk_core::run::{Effect, Event, Status};
use sqlx::Row;
use sqlx::error::ErrorKind;

use crate::script::{Statement, Value, json, statement};
use crate::tallies::tally;
use crate::{Claimant, Error, Feature, Lease, Measure, Notice, Result, Store, Tx, from_json};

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
    ///
    /// A worker that has ended a step can claim its `next` with it, which saves a flush to disk.
    pub async fn record(&self, changes: &[Change<'_>], next: Option<Claimant<'_>>) -> Result<Option<Lease>> {
        if !self.postgres
            && let Some(lease) = self.record_in_group(changes, next).await?
        {
            return Ok(lease);
        }
        let mut tx = self.begin().await?;
        let lease = self.enter_changes(&mut tx, changes, next).await?;
        tx.commit().await?;
        Ok(lease)
    }

    pub(crate) async fn enter_changes(
        &self,
        tx: &mut Tx,
        changes: &[Change<'_>],
        next: Option<Claimant<'_>>,
    ) -> Result<Option<Lease>> {
        for change in changes {
            if let Some(new) = &change.new_run
                && self.run(tx, start(change.feature, new)).await?[..2].contains(&0)
            {
                return Err(Error::Conflict);
            }
            let mut script = change.guards();
            let guards = script.len();
            // Other features' steps add to the same tallies, so those come late. After them nothing waits for a lock, and
            // the event's time is close to its commit.
            script.extend(
                [change.closings(), change.effects(), change.tallies()].into_iter().flatten().chain([change.event()]),
            );
            match self.run(tx, script).await {
                Err(Error::Query(sqlx::Error::Database(error))) if error.kind() == ErrorKind::NotNullViolation => {
                    return Err(Error::Conflict);
                }
                counts => match counts?[..guards] {
                    [0, ..] => return Err(Error::Conflict),
                    [_, 0] => return Err(Error::LeaseLost),
                    _ => {}
                },
            }
        }
        match next {
            Some(claimant) => self.claim_on(tx, claimant).await,
            None => Ok(None),
        }
    }

    /// The events from the time `from` until `stride` past the first one after `known`. One that cannot be read is left out.
    pub async fn recorded(&self, from: i64, stride: i64, known: i64) -> Result<Vec<Recorded>> {
        let query = self.sql(
            "SELECT events.run, number, at, feature, client, body, status FROM events JOIN runs ON runs.id = events.run JOIN features ON features.id = feature
             WHERE at >= $1 AND at <= COALESCE((SELECT MIN(at) FROM events WHERE at > $3), $3) + $2 ORDER BY at, number",
        );
        let read = |(run, number, at, feature, client, body, status): (_, _, _, _, _, String, _)| {
            Some(Recorded { run, number, at, feature, client, status, event: from_json(&body).ok()? })
        };
        Ok(self.all(query.bind(from).bind(stride).bind(known)).await?.into_iter().filter_map(read).collect())
    }

    /// The digest of the graph that a run has pinned.
    pub async fn graph_of(&self, run: &str) -> Result<Digest> {
        let row =
            self.sql("SELECT graph FROM runs WHERE id = $1").bind(run.to_owned()).fetch_optional(&self.read).await?;
        Ok(Digest(row.ok_or_else(|| Error::Corrupt(format!("the run {run} is gone")))?.try_get(0)?))
    }

    /// A run's events after the first `known`.
    pub async fn events(&self, run: &str, known: u64) -> Result<Vec<Event>> {
        let query = self.sql("SELECT body FROM events WHERE run = $1 AND number > $2 ORDER BY number");
        self.rows(query.bind(run.to_owned()).bind(known as i64), |row| from_json(&row.try_get::<String, _>(0)?)).await
    }
}

/// The first two change nothing if the feature is not as it was thought to be.
fn start(feature: &Feature, new: &NewRun) -> Vec<Statement> {
    let Feature { id, run, title, spec, spec_id, queued_at, place, origin, delivery, simulated, .. } = feature;
    let Statement(_, mut values) = statement!(
        "",
        id,
        run,
        title,
        &spec.clone().map(|it| it.0),
        spec_id,
        json(&place.dependencies),
        &delivery.onto,
        *queued_at,
        place.due_from,
        place.priority,
        json(origin)
    );
    let Statement(sql, more) = match &new.after {
        Some(earlier) => statement!(
            "UPDATE features SET run = $2, title = $3, spec = NULLIF($4, ''), spec_id = $5, dependencies = $6, onto = $7, queued_at = $8,
                 due_from = $9, priority = $10, origin = $11, commit_id = NULLIF($15, ''), closed = 0,
                 branch = NULLIF($13, ''), pull_request = NULLIF($14, '') WHERE id = $1 AND run = $12",
            earlier, &delivery.branch, &delivery.pull_request, &delivery.commit,
        ),
        None => statement!(
            "INSERT INTO features (id, run, title, spec, spec_id, dependencies, onto, queued_at, due_from, priority,
                 origin, project, client, repository, queue, parent, simulated, status, held, updated_at)
             VALUES ($1, $2, $3, NULLIF($4, ''), $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, NULLIF($16, ''), $17, 'queued', 1, {now})
             ON CONFLICT DO NOTHING",
            &feature.project, &feature.client, &feature.repository, &feature.queue, &feature.parent, *simulated,
        ),
    };
    values.extend(more);
    vec![
        Statement(sql, values),
        statement!(
            "INSERT INTO runs (id, feature, graph, events, simulated) VALUES ($1, $2, $3, 0, $4) ON CONFLICT DO NOTHING",
            run,
            id,
            &new.graph.0,
            *simulated
        ),
        statement!("INSERT INTO shares (name) VALUES ($1) ON CONFLICT DO NOTHING", &feature.share()),
    ]
}

impl Change<'_> {
    /// Each must change a row. The run's comes first, which makes concurrent writers take turns. If another event has
    /// come in between, it writes a NULL, which is refused before the rest of the script can lock anything.
    fn guards(&self) -> Vec<Statement> {
        let mut all = vec![statement!(
            "UPDATE runs SET events = CASE WHEN events = $2 - 1 THEN $2 END WHERE id = $1",
            &self.feature.run,
            self.number as i64
        )];
        if let (Some((lease, log)), Event::StepEnded { end, .. }) = (self.step, self.event) {
            all.push(statement!(
                "UPDATE steps SET open = 0, ended_at = {now}, result = $3, log = NULLIF($4, '') WHERE id = $1 AND epoch = $2 AND open = 1",
                lease.step, lease.epoch, json(end), log,
            ));
        }
        all
    }

    /// The feature's new state, the question that the event settles, and all steps of a run that has ended.
    fn closings(&self) -> Vec<Statement> {
        let (Feature { id, run, .. }, Delivery { commit, branch, pull_request, onto }) = (self.feature, self.delivery);
        // Each write to a feature is one to all its indexes, so a step that changes nothing in it leaves it alone for a second.
        let is_plain = self.step.is_some() && commit.is_none() && branch.is_none() && self.reason.is_empty();
        let mut all = vec![statement!(
            "UPDATE features SET status = $2, held = $3, reason = $4, commit_id = COALESCE(NULLIF($5, ''), commit_id),
                 branch = COALESCE(NULLIF($6, ''), branch), pull_request = COALESCE(NULLIF($7, ''), pull_request),
                 onto = CASE WHEN $8 = 1 THEN $9 ELSE onto END, updated_at = {now}
             WHERE id = $1 AND NOT ($10 = 1 AND status = $2 AND updated_at > {now} - 1000)",
            id,
            self.status.as_str(),
            self.held,
            &self.reason,
            commit,
            branch,
            pull_request,
            onto.is_some(),
            onto,
            is_plain,
        )];
        let is_stopped = matches!(self.event, Event::SpecChanged { .. } | Event::Rewound { .. });
        if let Event::Answered(answer) = self.event {
            all.push(statement!(
                "UPDATE escalations SET answer = $2 WHERE run = $1 AND answer IS NULL",
                run,
                json(answer)
            ));
        } else if is_stopped {
            // If the run goes on, it asks again.
            all.push(statement!("DELETE FROM escalations WHERE run = $1 AND answer IS NULL", run));
        }
        if matches!(self.event, Event::Answered(_)) || self.status.has_ended() || is_stopped {
            all.push(statement!("DELETE FROM pauses WHERE asked_by = $1", id));
        }
        if self.status.has_ended() || is_stopped {
            let own = self.step.map_or(0, |(lease, _)| lease.step);
            all.push(statement!(
                "UPDATE steps SET open = 0, ended_at = {now} WHERE feature = $1 AND open = 1 AND id <> $2",
                id,
                own
            ));
        }
        all
    }

    /// With the artifacts. Workers act on them only after the commit.
    fn effects(&self) -> Vec<Statement> {
        let Feature { id, run, project, queue, queued_at, place, simulated, .. } = self.feature;
        let effects = self.effects.iter().map(|effect| match effect {
            Effect::Start(task) => statement!(
                "INSERT INTO steps (run, feature, project, queue, turn, task, due_at, pause, window_pause, share, simulated)
                 VALUES ($1, $2, $3, $4, (SELECT $5 - priority * $6 FROM features WHERE id = $2), $7,
                     CASE WHEN $8 > 0 THEN {now} + $8 ELSE 0 END, NULLIF($9, ''), NULLIF($10, ''), $11, $12)",
                run, id, project, queue,
                // Early steps go first, so that a question reaches the spec's author while they are still there.
                if self.held { i64::MIN / 2 } else { *queued_at },
                PRIORITY,
                json(task),
                if task.faults > 0 { self.pause.as_millis() as i64 } else { 0 },
                &task.pause,
                &(!self.held && place.due_from != 0).then(|| format!("window:{project}")),
                &self.feature.share(),
                *simulated,
            ),
            Effect::Ask(question) => statement!(
                "INSERT INTO escalations (run, number, question, asked_at, simulated) VALUES ($1, $2, $3, {now}, $4)",
                run, self.number as i64, json(question), *simulated,
            ),
            Effect::Remember(source, body) => statement!(
                "INSERT INTO memory (feature, source, body, at) SELECT $1, $2, $3, {now} WHERE $4 = 0",
                id, source.as_str(), body, *simulated,
            ),
        });
        let blobs = self.blobs.iter().map(|Blob { digest, bytes }| {
            let sql = "INSERT INTO blobs (digest, simulated, body) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
            statement!(sql, &digest.0, *simulated, Value::Bytes(bytes.clone()))
        });
        blobs.chain(effects).chain(self.notices.iter().map(|notice| notice.insert(*simulated))).collect()
    }

    fn tallies(&self) -> Vec<Statement> {
        let add = |measure, whose, amount| tally(&self.feature.id, self.feature.simulated, measure, whose, amount);
        let asks = self.status == Status::Escalated && self.effects.iter().any(|it| matches!(it, Effect::Ask(_)));
        let rounds = self.delivered_in.map_or(0, i64::from);
        let (node, taken) = match (self.step, self.event) {
            (Some((lease, _)), Event::StepEnded { node, .. }) => {
                (node.as_str(), lease.claimed.elapsed().as_millis() as i64)
            }
            _ => ("", 0),
        };
        let counts = [
            (Measure::Milliseconds, [node, self.model], taken),
            (Measure::Delivered, ["", ""], rounds.min(1)),
            (Measure::FirstPass, ["", ""], (rounds == 1).into()),
            (Measure::Rounds, ["", ""], rounds),
            (Measure::Escalations, ["", ""], asks.into()),
        ];
        counts
            .into_iter()
            .filter(|(.., amount)| *amount > 0)
            .map(|(measure, whose, amount)| add(measure, whose, amount))
            .collect()
    }

    fn event(&self) -> Statement {
        let sql = "INSERT INTO events (run, number, body, at, simulated) VALUES ($1, $2, $3, {now}, $4)";
        statement!(sql, &self.feature.run, self.number as i64, json(self.event), self.feature.simulated)
    }
}
