//! Notices that wait to be sent. One is written with the state that it reports and is settled only once it was
//! received, so each arrives at least once. Its row stays, so that whoever writes the same one again writes nothing.

use std::time::Duration;

use sqlx::FromRow;

use crate::script::{Statement, Value, statement};
use crate::steps::OVERLONG;
use crate::{Result, Store, flag};

#[derive(Clone, Debug, Default)]
pub struct Notice {
    /// The same on every attempt, so that a receiver can drop repeats.
    pub id: String,
    /// Each gets its notices one at a time, in their order.
    pub channel: String,
    pub body: String,
    /// These two are known once it is claimed.
    pub attempts: i64,
    pub simulated: bool,
}

impl Notice {
    pub(crate) fn insert(&self, simulated: bool) -> Statement {
        let sql = "INSERT INTO outbox (name, channel, body, due_at, simulated) VALUES ($1, $2, $3, 0, $4) ON CONFLICT DO NOTHING";
        statement!(sql, &self.id, &self.channel, Value::Text(self.body.clone()), simulated)
    }
}

impl Store {
    /// For a notice that reports no change of state.
    pub async fn post(&self, notices: &[Notice], simulated: bool) -> Result<()> {
        self.run_alone(notices.iter().map(|notice| notice.insert(simulated)).collect()).await
    }

    /// Takes the first notice of some channel, if it is due. Unless it is settled, it is due again after a lease.
    pub async fn claim_notice(&self, only_simulated: bool) -> Result<Option<Notice>> {
        let query = self.sql(&format!(
            "UPDATE outbox SET attempts = attempts + 1, due_at = {{now}} + $1
             WHERE id = (SELECT id FROM outbox WHERE open = 1 AND (due_at <= {{now}} OR {OVERLONG}) AND simulated >= $2
                         AND id IN (SELECT MIN(id) FROM outbox WHERE open = 1 GROUP BY channel, simulated) LIMIT 1 {{skip_locked}})
             RETURNING name, channel, body, attempts, simulated",
        ));
        let rows = query.bind(self.lease_millis()).bind(i64::from(only_simulated)).fetch_all(&self.write).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let (id, channel, body, attempts) = FromRow::from_row(row)?;
        Ok(Some(Notice { id, channel, body, attempts, simulated: flag(row, "simulated")? }))
    }

    /// Closes a notice, or with `again` schedules another attempt.
    pub async fn settle_notice(&self, notice: &Notice, again: Option<Duration>) -> Result<()> {
        self.sql("UPDATE outbox SET open = $3, due_at = {now} + $4 WHERE name = $1 AND channel = $2 AND open = 1")
            .bind(notice.id.clone())
            .bind(notice.channel.clone())
            .bind(i64::from(again.is_some()))
            .bind(again.unwrap_or_default().as_millis() as i64)
            .execute(&self.write)
            .await?;
        Ok(())
    }
}
