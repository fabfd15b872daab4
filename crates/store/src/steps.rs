//! Steps and their leases. At most one worker's result is ever recorded for a step: each claim raises its epoch,
//! and every write names the epoch that it holds.

use std::time::Duration;

use nachtwerk_core::run::{StepEnd, Task};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Row};

use crate::{Error, Result, Store, Turnstile, flag, from_json, json_column};

/// No lease is this long, so the clock has been set back since it was given.
pub(crate) const OVERLONG: &str = "due_at > {now} + 3600000";
pub(crate) const HELD: &str = "open = 1 AND worker IS NOT NULL AND due_at > {now} AND due_at <= {now} + 3600000";

/// The pauses that keep a step back.
const PAUSES: &str = "SELECT 1 FROM pauses WHERE (ends_at IS NULL OR ends_at > {now})
    AND scope IN ('all', 'project:' || steps.project, 'feature:' || steps.feature, steps.pause, steps.window_pause)";

/// A worker that looks for a step.
#[derive(Clone, Copy, Default)]
pub struct Claimant<'a> {
    pub queue: &'a str,
    pub worker: &'a str,
    /// The steps that it is still at. Their leases can run out while the database is away, and they must not be started a
    /// second time for that.
    pub busy: &'a [i64],
    /// How many steps of the queue may run at once, on all workers together.
    pub limit: Option<usize>,
    pub only_simulated: bool,
}

/// The right to run one step. Only the store can make one.
#[derive(Debug)]
pub struct Lease {
    pub(crate) step: i64,
    pub(crate) epoch: i64,
    pub feature: String,
    pub run: String,
    /// How often a worker vanished while it held this step.
    pub crashes: i64,
    task: String,
    pub(crate) claimed: std::time::Instant,
}

impl Lease {
    pub fn step(&self) -> i64 {
        self.step
    }

    pub fn task(&self) -> Result<Task> {
        from_json(&self.task)
    }
}

#[derive(Debug)]
pub struct Step {
    pub id: i64,
    pub run: String,
    pub task: Task,
    pub open: bool,
    /// A worker holds it now.
    pub running: bool,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
    pub result: Option<StepEnd>,
}

impl Store {
    /// Takes the next step that is due and not paused, of the client who has gone longest without one.
    pub async fn claim(&self, claimant: Claimant<'_>) -> Result<Option<Lease>> {
        if claimant.limit.is_none() || !self.postgres {
            return self.claim_on(&mut *self.write.acquire().await?, claimant).await;
        }
        let mut tx = self.begin().await?;
        self.take_turn(&mut tx, Turnstile::Claims).await?;
        let lease = self.claim_on(&mut tx, claimant).await?;
        tx.commit().await?;
        Ok(lease)
    }

    /// It need not take turns if it also ends a step, since no more then run than before.
    pub(crate) async fn claim_on(
        &self,
        connection: &mut AnyConnection,
        claimant: Claimant<'_>,
    ) -> Result<Option<Lease>> {
        let Claimant { queue, worker, busy, limit, only_simulated } = claimant;
        let ready = format!(
            "open = 1 AND queue = $1 AND (due_at <= {{now}} OR (worker IS NOT NULL AND {OVERLONG})) AND simulated >= $5
             AND NOT EXISTS ({PAUSES}) AND $4 NOT LIKE '%,' || id || ',%'"
        );
        // Without `|| ''`, SQLite would count the running steps by going through all that wait. For `EXISTS`, it would
        // index the whole table on every claim.
        let query = self.sql(&format!(
            "UPDATE steps SET crashes = crashes + CASE WHEN worker IS NULL THEN 0 ELSE 1 END,
                 worker = $2, epoch = epoch + 1, due_at = {{now}} + $3, started_at = {{now}}
             WHERE id = (SELECT id FROM steps WHERE {ready} AND share = (
                             SELECT name FROM shares WHERE (SELECT 1 FROM steps WHERE share = name AND {ready} LIMIT 1) = 1
                             ORDER BY COALESCE((SELECT MAX(started_at) FROM steps WHERE share = name), 0), name LIMIT 1)
                         ORDER BY turn, id LIMIT 1 {{skip_locked}})
                 AND ($6 = 0 OR (SELECT COUNT(*) FROM steps WHERE {HELD} AND queue || '' = $1) < $6)
             RETURNING id, epoch, feature, run, crashes, task"
        ));
        let busy = busy.iter().fold(",".to_owned(), |list, id| format!("{list}{id},"));
        let query = query.bind(queue.to_owned()).bind(worker.to_owned()).bind(self.lease_millis()).bind(busy);
        let query = query.bind(i64::from(only_simulated)).bind(limit.map_or(0, |limit| limit as i64));
        // SQLite commits, and may fail to, only when the statement has run to its end.
        let rows = query.fetch_all(connection).await?;
        let lease = |row: &AnyRow| {
            Ok(Lease {
                step: row.try_get("id")?,
                epoch: row.try_get("epoch")?,
                feature: row.try_get("feature")?,
                run: row.try_get("run")?,
                crashes: row.try_get("crashes")?,
                task: row.try_get("task")?,
                claimed: std::time::Instant::now(),
            })
        };
        rows.first().map(lease).transpose()
    }

    /// Fails with [`Error::LeaseLost`] if the step was cancelled or taken over. Writes nothing.
    pub async fn check(&self, lease: &Lease) -> Result<()> {
        let query = self.sql("SELECT 1 FROM steps WHERE id = $1 AND epoch = $2 AND open = 1");
        query.bind(lease.step).bind(lease.epoch).fetch_optional(&self.read).await?.map(drop).ok_or(Error::LeaseLost)
    }

    pub async fn renew(&self, lease: &Lease) -> Result<()> {
        let query = self.sql("UPDATE steps SET due_at = {now} + $3 WHERE id = $1 AND epoch = $2 AND open = 1");
        let renewed = query.bind(lease.step).bind(lease.epoch).bind(self.lease_millis()).execute(&self.write).await?;
        if renewed.rows_affected() == 0 { Err(Error::LeaseLost) } else { Ok(()) }
    }

    /// Adds to what can be read of a running step. Its end replaces all of it.
    pub async fn extend_log(&self, lease: &Lease, more: &str) -> Result<()> {
        let query = self.sql(
            "UPDATE steps SET log = COALESCE(log, '') || $3 WHERE id = $1 AND epoch = $2 AND open = 1 AND LENGTH(COALESCE(log, '')) < 500000",
        );
        query.bind(lease.step).bind(lease.epoch).bind(crate::text(more)).execute(&self.write).await?;
        Ok(())
    }

    /// Gives a step back unharmed, for the next worker to start afresh.
    pub async fn release(&self, lease: &Lease) -> Result<()> {
        let query = self.sql("UPDATE steps SET worker = NULL, due_at = 0 WHERE id = $1 AND epoch = $2 AND open = 1");
        query.bind(lease.step).bind(lease.epoch).execute(&self.write).await?;
        Ok(())
    }

    /// Whether `queue` has a step that is running or will run without a human's doing. Only a foreground run waits
    /// for a pause to end, since no other worker would take it up.
    pub async fn has_work(&self, queue: &str, only_simulated: bool) -> Result<bool> {
        let query = self.sql(&format!(
            "SELECT 1 FROM steps WHERE open = 1 AND queue = $1 AND simulated >= $2
             AND NOT EXISTS ({PAUSES} AND (ends_at IS NULL OR $1 = '')) LIMIT 1"
        ));
        Ok(query.bind(queue.to_owned()).bind(i64::from(only_simulated)).fetch_optional(&self.read).await?.is_some())
    }

    pub async fn steps(&self, feature: &str) -> Result<Vec<Step>> {
        let query = self.sql(
            "SELECT id, run, task, open, started_at, ended_at, result,
                 CAST(CASE WHEN open = 1 AND worker IS NOT NULL AND due_at > {now} THEN 1 ELSE 0 END AS BIGINT) AS running
             FROM steps WHERE feature = $1 ORDER BY id",
        );
        let step = |row: &AnyRow| {
            Ok(Step {
                id: row.try_get("id")?,
                run: row.try_get("run")?,
                task: from_json(&row.try_get::<String, _>("task")?)?,
                open: flag(row, "open")?,
                running: flag(row, "running")?,
                started_at: row.try_get("started_at")?,
                ended_at: row.try_get("ended_at")?,
                result: json_column(row, "result")?,
            })
        };
        self.rows(query.bind(feature.to_owned()), step).await
    }

    /// Deletes logs of ended features, and what checks did, once they are older than `age`.
    pub async fn collect(&self, age: Duration) -> Result<()> {
        let logs = "UPDATE steps SET log = NULL WHERE log IS NOT NULL AND ended_at < {now} - $1
            AND NOT EXISTS (SELECT 1 FROM steps AS others WHERE others.feature = steps.feature AND others.ended_at >= {now} - $1)
            AND (SELECT status FROM features WHERE features.id = feature) NOT IN ('queued', 'running', 'waiting', 'escalated')";
        for query in [
            logs,
            "DELETE FROM results WHERE at < {now} - $1",
            "UPDATE outbox SET body = '' WHERE open = 0 AND body <> '' AND due_at < {now} - $1",
        ] {
            self.sql(query).bind(age.as_millis() as i64).execute(&self.write).await?;
        }
        Ok(())
    }

    pub async fn log(&self, step: i64) -> Result<String> {
        Ok(self
            .sql("SELECT COALESCE(log, '') FROM steps WHERE id = $1")
            .bind(step)
            .fetch_one(&self.read)
            .await?
            .try_get(0)?)
    }
}
