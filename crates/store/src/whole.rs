//! What concerns the database as a whole: copying it, and purging all that was simulated. Each happens entirely or not at all.

use futures_util::TryStreamExt;
use nachtwerk_core::text::SIMULATED;
use sqlx::any::{AnyRow, AnyTypeInfoKind as Kind};
use sqlx::{Column, Row, ValueRef};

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
        let starts = |column| format!("{column} LIKE '{}%' ESCAPE '!'", SIMULATED.replace('_', "!_"));
        let names = |column| starts(column).replace("LIKE '", "LIKE '%:");
        let others = [
            format!(
                "UPDATE ledger SET feature = feature || ' (purged)', run = '', step = 0 WHERE simulated = 0 AND {}",
                starts("run")
            ),
            format!(
                "DELETE FROM pauses WHERE {} OR {} OR scope LIKE '%(simulated)%'",
                names("scope"),
                starts("asked_by")
            ),
            format!("DELETE FROM shares WHERE {}", names("name")),
            format!("DELETE FROM marks WHERE {}", names("name")),
            format!("DELETE FROM deeds WHERE {}", starts("subject")),
        ];
        let marked = TABLES[..MARKED].iter().rev().map(|(table, _)| format!("DELETE FROM {table} WHERE simulated = 1"));
        let (mut tx, mut features) = (self.begin().await?, 0);
        // Recording an event starts with its run's row, so none is added from here on.
        self.sql("UPDATE runs SET events = -1 WHERE simulated = 1").execute(&mut *tx).await?;
        for query in others.into_iter().chain(marked) {
            features = self.sql(&query).execute(&mut *tx).await?.rows_affected();
        }
        tx.commit().await?;
        Ok(features)
    }
}
