//! The ledger: one row for each model call, and one for what each running step has reserved.
//!
//! No call is made that a reservation does not cover, and reservations are granted one at a time, so caps hold across
//! steps and daemons. One that a crash leaves behind goes on counting, since its call may have been billed.

use std::ops::Range;

use nachtwerk_core::budget::{Amount, By, Micros, Usage};
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::tallies::tally;
use crate::{Lease, Measure, Result, Store, Turnstile, Tx, flag, text};

#[derive(Clone, Copy, Default)]
pub struct Call {
    pub usage: Usage,
    /// At list price, if there is one.
    pub cost: Option<Micros>,
    /// Against caps.
    pub counted: Amount,
}

#[derive(Clone, Copy)]
pub struct Cap {
    pub covers: Covers,
    pub allowed: Amount,
}

/// Whose calls count against a cap. Simulated and real ones never meet.
#[derive(Clone, Copy)]
pub enum Covers {
    /// Without what crashes left reserved, or a few of them would stop a step that has spent next to nothing.
    Step,
    Run,
    Client {
        since: i64,
    },
    All {
        since: i64,
    },
}

/// Enters a step's call, if there is one, and replaces its reservation.
pub struct Booking<'a> {
    /// The same on every attempt, and not 0.
    pub id: i64,
    pub node: &'a str,
    pub model: &'a str,
    pub subscription: bool,
    /// The model is. A real one costs real money, whatever it works on.
    pub simulated: bool,
    pub call: Option<Call>,
    pub wanted: Amount,
    pub caps: &'a [Cap],
}

pub struct Balance {
    /// As much of what was wanted as all caps have free.
    pub reserved: Amount,
    /// For each cap, what is gone for good: without what running steps have reserved.
    pub used: Vec<Amount>,
}

/// Calls of one project. `feature`, `node` and `model` are empty unless rows are told apart by them.
#[derive(Debug)]
pub struct CostRow {
    pub client: String,
    pub project: String,
    pub feature: String,
    pub node: String,
    /// The first, if the row has several.
    pub step: i64,
    pub model: String,
    pub simulated: bool,
    pub subscription: bool,
    pub calls: u64,
    /// Calls to a model without a price; `cost` leaves them out.
    pub unpriced: u64,
    pub usage: Usage,
    pub cost: Micros,
    /// Reserved for calls that are under way, or whose end a crash has hidden.
    pub reserved: Micros,
}

/// Postgres would sum to a type of its own.
fn sums(columns: &[(&str, &str)]) -> String {
    let sum = |(name, value): &(_, _)| format!("CAST(SUM({value}) AS BIGINT) AS {name}");
    columns.iter().map(sum).collect::<Vec<_>>().join(", ")
}

fn count(row: &AnyRow, column: &str) -> Result<u64> {
    Ok(row.try_get::<Option<i64>, _>(column)?.unwrap_or(0) as u64)
}

impl Store {
    pub async fn book(&self, lease: &Lease, booking: &Booking<'_>) -> Result<Balance> {
        let mut tx = self.begin().await?;
        self.take_turn(&mut tx, Turnstile::Ledger).await?;
        let released = self.sql("DELETE FROM ledger WHERE step = $1 AND reserved_in = $2");
        released.bind(lease.step).bind(lease.epoch).execute(&mut *tx).await?;
        let mut entered = None;
        if let Some(call) = booking.call {
            entered = self.enter(&mut tx, lease, booking, call, false).await?.then_some(call);
        }
        let mut balance = Balance { reserved: booking.wanted, used: Vec::new() };
        for cap in booking.caps {
            let (all, pending) = self.count(&mut tx, lease, cap.covers, booking.simulated).await?;
            balance.reserved = balance.reserved.zip(cap.allowed - all, u64::min);
            balance.used.push(all - pending);
        }
        let reservation = Call { counted: balance.reserved, ..Call::default() };
        if balance.reserved != Amount::default() && !self.enter(&mut tx, lease, booking, reservation, true).await? {
            balance.reserved = Amount::default();
        }
        if let Some(call) = entered.filter(|_| !booking.subscription) {
            let (measure, amount) = call.cost.map_or((Measure::UnpricedCalls, 1), |cost| (Measure::Cost, cost as i64));
            self.run(
                &mut tx,
                vec![tally(&lease.feature, booking.simulated, measure, [booking.node, booking.model], amount)],
            )
            .await?;
        }
        tx.commit().await?;
        Ok(balance)
    }

    /// False for a call that is entered already, and for a reservation of a worker that has lost its lease.
    async fn enter(
        &self,
        tx: &mut Tx,
        lease: &Lease,
        booking: &Booking<'_>,
        call: Call,
        reserves: bool,
    ) -> Result<bool> {
        let Call { usage, cost, counted } = call;
        let query = self
            .sql(
                "INSERT INTO ledger (feature, run, step, project, client, at, node, model, subscription, reserved_in, cost,
                     simulated, booking, input, output, cache_read, cache_write, counted_tokens, counted_cost)
                 SELECT feature, steps.run, steps.id, steps.project, client, {now}, $2, $3, $4, NULLIF($5, 0), NULLIF($6, -1),
                     $7, $8, $9, $10, $11, $12, $13, $14
                 FROM steps JOIN features ON features.id = feature WHERE steps.id = $1 AND CASE WHEN $5 > 0 THEN epoch = $5 AND open = 1
                     ELSE NOT EXISTS (SELECT 1 FROM ledger WHERE step = $1 AND booking = $8) END",
            )
            .bind(lease.step)
            .bind(text(booking.node))
            .bind(text(booking.model))
            .bind(i64::from(booking.subscription))
            .bind(if reserves { lease.epoch } else { 0 })
            .bind(cost.map_or(-1, |cost| cost as i64))
            .bind(i64::from(booking.simulated))
            .bind(booking.id);
        let counts = [usage.input, usage.output, usage.cache_read, usage.cache_write, counted.tokens, counted.cost];
        Ok(counts
            .into_iter()
            .fold(query, |query, count| query.bind(count as i64))
            .execute(&mut **tx)
            .await?
            .rows_affected()
            == 1)
    }

    /// All that counts against a cap, and the part of it that running steps have only reserved.
    async fn count(&self, tx: &mut Tx, lease: &Lease, covers: Covers, simulated: bool) -> Result<(Amount, Amount)> {
        let (condition, number) = match covers {
            Covers::Step => ("step = $2 AND reserved_in IS NULL", lease.step),
            Covers::Run => ("run = (SELECT run FROM steps WHERE id = $2)", lease.step),
            Covers::Client { since } => {
                ("at >= $2 AND LOWER(client) = (SELECT LOWER(client) FROM features WHERE id = $1)", since)
            }
            Covers::All { since } => ("at >= $2", since),
        };
        let pending = |column| {
            format!(
                "CASE WHEN reserved_in IS NULL THEN 0 WHEN EXISTS (SELECT 1 FROM steps WHERE steps.id = step
                     AND epoch = reserved_in AND open = 1 AND worker IS NOT NULL AND due_at > {{now}}) THEN {column} END"
            )
        };
        let columns = sums(&[
            ("tokens", "counted_tokens"),
            ("cost", "counted_cost"),
            ("pending_tokens", &pending("counted_tokens")),
            ("pending_cost", &pending("counted_cost")),
        ]);
        let query = self.sql(&format!("SELECT {columns} FROM ledger WHERE simulated = $3 AND {condition}"));
        let row =
            query.bind(lease.feature.clone()).bind(number).bind(i64::from(simulated)).fetch_one(&mut **tx).await?;
        let amount =
            |tokens, cost| Ok::<_, crate::Error>(Amount { tokens: count(&row, tokens)?, cost: count(&row, cost)? });
        Ok((amount("tokens", "cost")?, amount("pending_tokens", "pending_cost")?))
    }

    /// For one feature, or for all.
    pub async fn costs(&self, feature: Option<&str>, by: By, period: Range<i64>) -> Result<Vec<CostRow>> {
        let condition = if feature.is_some() { "feature = $1" } else { "$1 = ''" };
        let same = ["input", "output", "cache_read", "cache_write", "cost"].map(|column| (column, column));
        let reserved = [("reserved", "CASE WHEN reserved_in IS NOT NULL THEN counted_cost END")];
        let sums = sums(&[&same[..], &reserved].concat());
        let keys = "client, project, subscription, simulated";
        let (columns, groups) = match by {
            By::Client | By::Project => ("'' AS feature, '' AS node, '' AS model", ""),
            By::Feature => ("feature, '' AS node, '' AS model", ", feature"),
            By::Node => ("feature, node, model", ", feature, node, model"),
            By::Step => ("feature, node, model", ", feature, node, model, step"),
        };
        let Range { start, end } = period;
        let query = self.sql(&format!(
            "SELECT {keys}, {columns}, MIN(step) AS step, COUNT(*) - COUNT(reserved_in) AS calls, COUNT(cost) AS priced, {sums}
             FROM ledger WHERE {condition} AND at >= {start} AND at < {end}
             GROUP BY {keys}{groups} ORDER BY client, project, feature, MIN(id)"
        ));
        let read = |row: &AnyRow| {
            Ok(CostRow {
                client: row.try_get("client")?,
                project: row.try_get("project")?,
                feature: row.try_get("feature")?,
                node: row.try_get("node")?,
                step: row.try_get("step")?,
                model: row.try_get("model")?,
                simulated: flag(row, "simulated")?,
                subscription: flag(row, "subscription")?,
                calls: count(row, "calls")?,
                unpriced: count(row, "calls")? - count(row, "priced")?,
                usage: Usage {
                    input: count(row, "input")?,
                    output: count(row, "output")?,
                    cache_read: count(row, "cache_read")?,
                    cache_write: count(row, "cache_write")?,
                },
                cost: count(row, "cost")?,
                reserved: count(row, "reserved")?,
            })
        };
        self.rows(query.bind(feature.unwrap_or_default().to_owned()), read).await
    }
}
