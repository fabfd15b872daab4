//! The audit log. A decision is written before it takes effect, and no row is ever changed.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Lease, Result, Store, from_json, to_json};

pub struct Audited<T> {
    pub step: i64,
    pub at: i64,
    pub decision: T,
}

impl Store {
    pub async fn audit(&self, lease: &Lease, decision: &impl Serialize) -> Result<()> {
        let query = self.sql(
            "INSERT INTO audit (feature, step, simulated, decision, at)
             SELECT feature, id, simulated, $2, {now} FROM steps WHERE id = $1",
        );
        query.bind(lease.step).bind(to_json(decision)).execute(&self.write).await?;
        Ok(())
    }

    pub async fn audited<T: DeserializeOwned>(&self, feature: &str) -> Result<Vec<Audited<T>>> {
        let query = self.sql("SELECT step, at, decision FROM audit WHERE feature = $1 ORDER BY id");
        let entry = |(step, at, decision): (_, _, String)| Ok(Audited { step, at, decision: from_json(&decision)? });
        self.all(query.bind(feature.to_owned())).await?.into_iter().map(entry).collect()
    }
}
