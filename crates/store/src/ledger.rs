//! The ledger: one row for each model call, written when the call returns. Money that was spent is recorded even
//! if its step is lost, so a budget survives a crash.

use nachtwerk_core::budget::{Amount, Micros, Usage};
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::{Lease, Result, Store, flag, text};

const SUMS: &str = "CAST(COALESCE(SUM(input), 0) AS BIGINT) AS input, CAST(COALESCE(SUM(output), 0) AS BIGINT) AS output,
    CAST(COALESCE(SUM(cache_read), 0) AS BIGINT) AS cache_read, CAST(COALESCE(SUM(cache_write), 0) AS BIGINT) AS cache_write,
    CAST(SUM(cost) AS BIGINT) AS cost";

pub struct Call<'a> {
    pub node: &'a str,
    pub model: &'a str,
    pub usage: Usage,
    pub cost: Option<Micros>,
}

/// The calls of one node of one feature to one model.
#[derive(Debug)]
pub struct CostRow {
    pub project: String,
    pub feature: String,
    pub node: String,
    pub model: String,
    pub simulated: bool,
    pub calls: u64,
    /// Calls to a model without a price; `cost` leaves them out.
    pub unpriced: u64,
    pub usage: Usage,
    pub cost: Micros,
}

fn count(row: &AnyRow, column: &str) -> Result<u64> {
    Ok(row.try_get::<Option<i64>, _>(column)?.unwrap_or(0) as u64)
}

fn usage(row: &AnyRow) -> Result<Usage> {
    Ok(Usage {
        input: count(row, "input")?,
        output: count(row, "output")?,
        cache_read: count(row, "cache_read")?,
        cache_write: count(row, "cache_write")?,
    })
}

impl Store {
    pub async fn charge(&self, lease: &Lease, call: &Call<'_>) -> Result<()> {
        self.sql(
            "INSERT INTO ledger (feature, run, step, simulated, node, model, input, output, cache_read, cache_write, cost, at)
             SELECT feature, run, id, simulated, $2, $3, $4, $5, $6, $7, $8, {now} FROM steps WHERE id = $1",
        )
        .bind(lease.step)
        .bind(text(call.node))
        .bind(text(call.model))
        .bind(call.usage.input as i64)
        .bind(call.usage.output as i64)
        .bind(call.usage.cache_read as i64)
        .bind(call.usage.cache_write as i64)
        .bind(call.cost.map(|cost| cost as i64))
        .execute(&self.write)
        .await?;
        Ok(())
    }

    /// What a run has used so far.
    pub async fn spent(&self, run: &str) -> Result<Amount> {
        let query = self.sql(&format!("SELECT {SUMS} FROM ledger WHERE run = $1"));
        let row = query.bind(run.to_owned()).fetch_one(&self.read).await?;
        Ok(Amount { tokens: usage(&row)?.counted(), cost: count(&row, "cost")? })
    }

    /// For one feature, or for all.
    pub async fn costs(&self, feature: Option<&str>) -> Result<Vec<CostRow>> {
        let condition = if feature.is_some() { "feature = $1" } else { "$1 = ''" };
        let query = self.sql(&format!(
            "SELECT project, feature, node, model, ledger.simulated, COUNT(*) AS calls, COUNT(*) - COUNT(cost) AS unpriced, {SUMS}
             FROM ledger JOIN features ON features.id = feature WHERE {condition}
             GROUP BY project, feature, node, model, ledger.simulated ORDER BY project, feature, MIN(ledger.id)"
        ));
        let read = |row: &AnyRow| {
            Ok(CostRow {
                project: row.try_get("project")?,
                feature: row.try_get("feature")?,
                node: row.try_get("node")?,
                model: row.try_get("model")?,
                simulated: flag(row, "simulated")?,
                calls: count(row, "calls")?,
                unpriced: count(row, "unpriced")?,
                usage: usage(row)?,
                cost: count(row, "cost")?,
            })
        };
        self.rows(query.bind(feature.unwrap_or_default().to_owned()), read).await
    }
}
