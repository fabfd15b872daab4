//! Sums for each day, kept up in the transactions that they count, so that a chart costs the same after years of work.

use nachtwerk_core::words;
use sqlx::Row;

use crate::script::{Statement, statement};
use crate::steps::HELD;
use crate::{Result, Store, flag, text};

pub const DAY: i64 = 86_400_000;

words! {
    Measure {
        Delivered = "delivered",
        /// Delivered in the first round of building.
        FirstPass = "first_pass",
        Rounds = "rounds",
        Escalations = "escalations",
        Milliseconds = "milliseconds",
        /// Billed, in millionths of a dollar.
        Cost = "cost",
        UnpricedCalls = "unpriced_calls",
    }
}

words! {
    /// What tallies are told apart by.
    Dimension {
        Day = "day",
        Project = "project",
        Node = "node",
        Model = "model",
    }
}

/// `whose` are the node and the model.
pub(crate) fn tally(feature: &str, simulated: bool, measure: Measure, whose: [&str; 2], amount: i64) -> Statement {
    statement!(
        "INSERT INTO tallies (day, project, client, simulated, measure, node, model, amount)
         SELECT {now} / $1, project, client, $3, $4, $5, $6, $7 FROM features WHERE id = $2
         ON CONFLICT (simulated, day, project, client, measure, node, model) DO UPDATE SET amount = tallies.amount + $7",
        DAY, feature, simulated, measure.as_str(), whose[0], whose[1], amount,
    )
}

impl Store {
    /// From the day `since` on, counted from 1970 in UTC. An empty `client` or `project` stands for all.
    pub async fn tallies(
        &self,
        by: Dimension,
        since: i64,
        simulated: bool,
        [client, project]: [&str; 2],
    ) -> Result<Vec<(String, Measure, i64)>> {
        let query = self.sql(&format!(
            "SELECT CAST({by} AS TEXT), measure, CAST(SUM(amount) AS BIGINT) FROM tallies
             WHERE simulated = $1 AND day >= $2 AND ($3 = '' OR LOWER(client) = LOWER($3)) AND $4 IN ('', project) GROUP BY {by}, measure"
        ));
        let read = |(key, measure, amount): (_, String, _)| Some((key, Measure::parse(&measure)?, amount));
        let query = query.bind(i64::from(simulated)).bind(since).bind(text(client)).bind(text(project));
        Ok(self.all(query).await?.into_iter().filter_map(read).collect())
    }

    /// How many features have each status, and whether they are simulated.
    pub async fn census(&self) -> Result<Vec<(String, bool, i64)>> {
        let query = self.sql("SELECT status, simulated, COUNT(*) FROM features GROUP BY status, simulated");
        self.rows(query, |row| Ok((row.try_get(0)?, flag(row, "simulated")?, row.try_get(2)?))).await
    }

    /// Steps that run, steps that wait, and notices that are not sent yet.
    pub async fn load(&self) -> Result<[i64; 3]> {
        let query = self.sql(&format!(
            "SELECT (SELECT COUNT(*) FROM steps WHERE {HELD}),
                 (SELECT COUNT(*) FROM steps WHERE open = 1), (SELECT COUNT(*) FROM outbox WHERE open = 1)",
        ));
        let row = query.fetch_one(&self.read).await?;
        Ok([row.try_get(0)?, row.try_get::<i64, _>(1)? - row.try_get::<i64, _>(0)?, row.try_get(2)?])
    }
}
