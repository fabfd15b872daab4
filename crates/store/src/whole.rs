//! What concerns the database as a whole: copying it, and purging all that was simulated. Each happens entirely or not at all.

use std::path::Path;

use futures_util::TryStreamExt;
use nachtwerk_core::text::SIMULATED;
use sqlx::any::{AnyRow, AnyTypeInfoKind as Kind};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Column, ConnectOptions, Row, ValueRef};

use crate::steps::HELD;
use crate::{Error, Result, Store, Tx};

/// Each after those that it refers to, with the column that numbers its rows if it has one.
const TABLES: [(&str, bool); 17] = [
    ("features", false),
    ("runs", false),
    ("events", false),
    ("blobs", false),
    ("results", false),
    ("steps", true),
    ("escalations", false),
    ("outbox", true),
    ("ledger", true),
    ("audit", true),
    ("tallies", false),
    ("memory", true),
    ("pauses", false),
    ("shares", false),
    ("marks", false),
    ("tokens", false),
    ("deeds", true),
];
/// So many of them, from the first, have the column `simulated`.
const MARKED: usize = 11;
const BATCH: usize = 100;

impl Store {
    /// Whether `path` is an undamaged SQLite file of ours.
    pub async fn is_whole(path: &Path) -> bool {
        let check = async {
            let mut connection = SqliteConnectOptions::new().filename(path).immutable(true).connect().await?;
            sqlx::query_scalar::<_, String>("SELECT quick_check FROM pragma_quick_check, _sqlx_migrations")
                .fetch_one(&mut connection)
                .await
        };
        check.await.is_ok_and(|verdict| verdict == "ok")
    }

    /// Copies one moment of this database, while it may be in use, into an empty one. Returns the number of rows.
    pub async fn copy_to(&self, target: &Store) -> Result<u64> {
        let snapshot = if self.postgres { "BEGIN ISOLATION LEVEL REPEATABLE READ" } else { "BEGIN" };
        let (mut from, mut to, mut count) = (self.read.begin_with(snapshot).await?, target.begin().await?, 0);
        for (store, tx) in [(self, &mut from), (target, &mut to)].into_iter().filter(|(store, _)| store.postgres) {
            // Each side waits for the other, which is no frozen worker.
            store.sql("SET LOCAL idle_in_transaction_session_timeout = 0").execute(&mut **tx).await?;
        }
        for (table, is_numbered) in TABLES {
            if target.sql(&format!("SELECT 1 FROM {table} LIMIT 1")).fetch_optional(&mut *to).await?.is_some() {
                return Err(Error::NotEmpty);
            }
            let order = if table == "features" { "ORDER BY LENGTH(id)" } else { "" };
            let size = if matches!(table, "blobs" | "results") { 1 } else { BATCH };
            let mut batches = self.sql(&format!("SELECT * FROM {table} {order}")).fetch(&mut *from).try_chunks(size);
            while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
                target.insert(&mut to, table, &rows).await?;
                count += rows.len() as u64;
            }
            if is_numbered && target.postgres {
                let advance = format!("SELECT setval(pg_get_serial_sequence('{table}', 'id'), MAX(id)) FROM {table}");
                target.sql(&advance).execute(&mut *to).await?;
            }
        }
        to.commit().await?;
        Ok(count)
    }

    async fn insert(&self, tx: &mut Tx, table: &str, rows: &[AnyRow]) -> Result<()> {
        let columns: Vec<_> = rows[0].columns().iter().map(|column| format!("\"{}\"", column.name())).collect();
        let (mut cells, mut tuples) = (Vec::new(), Vec::new());
        for row in rows {
            let mut tuple = Vec::new();
            for column in 0..row.len() {
                // A bound NULL would need its column's type.
                let value = row.try_get_raw(column)?;
                cells.extend((!value.is_null()).then(|| (row, column, value.type_info().kind())));
                tuple.push(if value.is_null() { "NULL".to_owned() } else { format!("${}", cells.len()) });
            }
            tuples.push(format!("({})", tuple.join(", ")));
        }
        let mut query = self.sql(&format!("INSERT INTO {table} ({}) VALUES {}", columns.join(", "), tuples.join(", ")));
        for (row, column, kind) in cells {
            query = match kind {
                Kind::Text => query.bind(row.try_get::<String, _>(column)?),
                Kind::Blob => query.bind(row.try_get::<Vec<u8>, _>(column)?),
                _ => query.bind(row.try_get::<i64, _>(column)?),
            };
        }
        query.execute(&mut **tx).await?;
        Ok(())
    }

    /// Returns the number of features. What a real model cost stays in the ledger, apart from any later feature of that id.
    pub async fn purge(&self) -> Result<u64> {
        // `LIKE` would ignore case on SQLite.
        let starts = |column| format!("SUBSTR({column}, 1, {}) = '{SIMULATED}'", SIMULATED.len());
        let others = [
            format!(
                "UPDATE ledger SET feature = feature || ' (purged)', run = '', step = 0 WHERE simulated = 0 AND {}",
                starts("run")
            ),
            format!("DELETE FROM pauses WHERE {}", starts("asked_by")),
            format!("DELETE FROM deeds WHERE {}", starts("subject")),
        ];
        let marked = TABLES[..MARKED].iter().rev().map(|(table, _)| format!("DELETE FROM {table} WHERE simulated = 1"));
        let (mut tx, mut features) = (self.begin().await?, 0);
        // Recording an event starts with its run's row, so none is added from here on.
        self.sql("UPDATE runs SET events = -1 WHERE simulated = 1").execute(&mut *tx).await?;
        let spending = format!(
            "SELECT 1 FROM ledger WHERE simulated = 0 AND step IN (SELECT id FROM steps WHERE {HELD} AND simulated = 1)"
        );
        if self.sql(&spending).fetch_optional(&mut *tx).await?.is_some() {
            return Err(Error::Spending);
        }
        // Their keys are a kind, a colon, and whom they concern.
        let is_simulated = |key: &String| {
            key.split(':').nth(1).is_some_and(|it| it.starts_with(SIMULATED)) || key.ends_with("(simulated)")
        };
        for (table, key) in [("pauses", "scope"), ("shares", "name"), ("marks", "name")] {
            let rows = self.sql(&format!("SELECT {key} FROM {table}")).fetch_all(&mut *tx).await?;
            for name in rows.iter().filter_map(|row| row.try_get(0).ok()).filter(is_simulated).collect::<Vec<_>>() {
                self.sql(&format!("DELETE FROM {table} WHERE {key} = $1")).bind(name).execute(&mut *tx).await?;
            }
        }
        for query in others.into_iter().chain(marked) {
            features = self.sql(&query).execute(&mut *tx).await?.rows_affected();
        }
        tx.commit().await?;
        Ok(features)
    }
}
