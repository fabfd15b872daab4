//! Remembered results of checks, so that none runs twice on the same tree.

use nachtwerk_core::Digest;
use sqlx::Row;

use crate::{Result, Store};

impl Store {
    pub async fn result(&self, key: Digest, simulated: bool) -> Result<Option<Vec<u8>>> {
        let query = self.sql("SELECT body FROM results WHERE digest = $1 AND simulated = $2");
        Ok(self.rows(query.bind(key.0).bind(i64::from(simulated)), |row| Ok(row.try_get(0)?)).await?.pop())
    }

    pub async fn keep_result(&self, key: Digest, simulated: bool, body: Vec<u8>) -> Result<()> {
        let query = self.sql(
            "INSERT INTO results (digest, simulated, body, at) VALUES ($1, $2, $3, {now})
             ON CONFLICT (digest, simulated) DO UPDATE SET body = excluded.body, at = excluded.at",
        );
        query.bind(key.0).bind(i64::from(simulated)).bind(body).execute(&self.write).await?;
        Ok(())
    }
}
