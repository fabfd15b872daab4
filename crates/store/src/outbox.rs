//! Notices that wait to be sent. One is written with the state that it reports and leaves only once it was
//! received, so each arrives at least once.

use std::time::Duration;

use sqlx::Row;
use sqlx::any::AnyRow;

use crate::{LEASE, Result, Store};

#[derive(Clone, Debug)]
pub struct Notice {
    /// The same on every attempt, so that a receiver can drop repeats.
    pub id: String,
    pub body: String,
    pub attempts: i64,
}

impl Store {
    /// Takes a notice that is due. Unless it is settled, it is due again after a lease.
    pub async fn claim_notice(&self) -> Result<Option<Notice>> {
        let query = self.sql(
            "UPDATE outbox SET attempts = attempts + 1, due_at = {now} + $1
             WHERE id = (SELECT id FROM outbox WHERE due_at <= {now} ORDER BY due_at LIMIT 1 {skip_locked})
             RETURNING id, body, attempts",
        );
        let notice =
            |row: &AnyRow| Ok(Notice { id: row.try_get(0)?, body: row.try_get(1)?, attempts: row.try_get(2)? });
        query.bind(LEASE.as_millis() as i64).fetch_all(&self.write).await?.first().map(notice).transpose()
    }

    /// Removes a notice, or with `again` schedules another attempt.
    pub async fn settle_notice(&self, id: &str, again: Option<Duration>) -> Result<()> {
        let query = match again {
            None => self.sql("DELETE FROM outbox WHERE id = $1").bind(id.to_owned()),
            Some(pause) => self
                .sql("UPDATE outbox SET due_at = {now} + $2 WHERE id = $1")
                .bind(id.to_owned())
                .bind(pause.as_millis() as i64),
        };
        query.execute(&self.write).await?;
        Ok(())
    }
}
