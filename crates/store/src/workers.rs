//! The daemons that are at work. Nothing depends on this list but what people are shown, and that no copy is made under them.

use sqlx::Row;
use sqlx::any::AnyRow;

use crate::{Result, Store, flag, text};

#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Presence {
    pub name: String,
    pub host: String,
    pub version: String,
    pub slots: i64,
    pub draining: bool,
    /// How many steps it holds.
    pub running: i64,
}

impl Store {
    /// It counts as alive for a lease. False if a newer Nachtwerk has changed the tables meanwhile.
    pub async fn report(&self, it: &Presence) -> Result<bool> {
        let query = self.sql(
            "INSERT INTO workers (name, host, version, slots, draining, alive_until) VALUES ($1, $2, $3, $4, $5, {now} + $6)
             ON CONFLICT (name) DO UPDATE SET slots = $4, draining = $5, alive_until = {now} + $6",
        );
        let query = [&it.name, &it.host, &it.version].into_iter().fold(query, |query, it| query.bind(text(it)));
        query.bind(it.slots).bind(i64::from(it.draining)).bind(self.lease_millis()).execute(&self.write).await?;
        let newest: i64 =
            self.sql("SELECT MAX(version) FROM _sqlx_migrations").fetch_one(&self.read).await?.try_get(0)?;
        Ok(self.migrator().version_exists(newest))
    }

    /// For a worker that has left or is known to be dead, so that nobody has to wait out its leases.
    pub async fn expire(&self, worker: &str) -> Result<()> {
        for query in [
            "UPDATE steps SET due_at = 0 WHERE open = 1 AND worker = $1",
            "DELETE FROM workers WHERE name = $1 OR alive_until < {now}",
        ] {
            self.sql(query).bind(worker.to_owned()).execute(&self.write).await?;
        }
        Ok(())
    }

    pub async fn workers(&self) -> Result<Vec<Presence>> {
        let query = self.sql(
            "SELECT workers.*, (SELECT COUNT(*) FROM steps WHERE open = 1 AND worker = name AND due_at > {now}) AS running
             FROM workers WHERE alive_until > {now} ORDER BY host, name",
        );
        let read = |row: &AnyRow| {
            Ok(Presence {
                name: row.try_get("name")?,
                host: row.try_get("host")?,
                version: row.try_get("version")?,
                slots: row.try_get("slots")?,
                draining: flag(row, "draining")?,
                running: row.try_get("running")?,
            })
        };
        self.rows(query, read).await
    }
}
