//! All of Nachtwerk's SQL, each query written once for SQLite and Postgres.
//!
//! A write that returns has been flushed to disk. Every time comes from the database's clock, so workers whose
//! clocks differ agree on leases.

mod access;
mod audit;
mod features;
mod ledger;
mod marks;
mod memory;
mod outbox;
mod pauses;
mod record;
mod results;
mod steps;
mod tallies;

use std::path::Path;
use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::text::printable;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyPoolOptions, AnyRow};
use sqlx::{Any, AnyPool, AssertSqlSafe, Connection, Row, Transaction};

pub use access::{Deed, Token};
pub use audit::Audited;
pub use features::{Escalation, Feature, Filter, Origin, Page, Place};
pub use ledger::{Booking, Call, Cap, CostRow, Covers, Standing};
pub use memory::Memo;
pub use outbox::Notice;
pub use pauses::{Pause, Scope};
pub use record::{Change, Delivery, NewRun, Recorded};
pub use steps::{LEASE, Lease, Step};
pub use tallies::{DAY, Dimension, Measure};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open the database {place}: {}; check `database` in nachtwerk.toml and that the server runs",
        cause(source)
    )]
    Open { place: String, source: sqlx::Error },
    #[error("cannot bring the database {place} up to date: {source}; if a newer Nachtwerk wrote it, upgrade this one")]
    Migrate { place: String, source: sqlx::migrate::MigrateError },
    #[error("the database failed: {0}; check that it is reachable and that its disk has room")]
    Query(#[from] sqlx::Error),
    #[error("a stored record cannot be read ({0}); restore the database from a backup")]
    Corrupt(String),
    /// Read again, decide again.
    #[error("someone else changed the feature at the same moment; try again")]
    Conflict,
    #[error("the step was cancelled or has passed to another worker")]
    LeaseLost,
}

/// Without the line of Postgres's own source, which reads like one of the user's.
fn cause(error: &sqlx::Error) -> String {
    error.as_database_error().map_or(error.to_string(), |error| error.message().to_owned())
}

pub type Result<T> = std::result::Result<T, Error>;
type Query = sqlx::query::Query<'static, Any, AnyArguments>;
type Tx = Transaction<'static, Any>;

#[derive(Clone, Debug)]
pub struct Store {
    /// For SQLite one connection, so that writers queue here and not on the file's lock.
    write: AnyPool,
    read: AnyPool,
    postgres: bool,
}

impl Store {
    /// Opens or creates a SQLite file. The caller keeps other processes from creating it at the same time.
    pub async fn sqlite(path: &Path) -> Result<Self> {
        let place = path.display().to_string();
        let escaped: String = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
        let url = format!("sqlite:{escaped}?mode=rwc");
        let settings = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        Self { write: pool(&url, 1, settings, &place)?, read: pool(&url, 4, settings, &place)?, postgres: false }
            .migrated(place)
            .await
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        // The address may hold a password, so only some of its parts are shown.
        let parsed = url.parse::<sqlx::postgres::PgConnectOptions>();
        let show = |at: sqlx::postgres::PgConnectOptions| {
            format!("at {}:{}/{}", at.get_host(), at.get_port(), at.get_database().unwrap_or_default())
        };
        let place = parsed.map_or("(its address cannot be read; percent-encode the password)".to_owned(), show);
        // A worker that freezes inside a transaction must not keep its row locks.
        let pool = pool(url, 8, "SET idle_in_transaction_session_timeout = '20s'", &place)?;
        // The pool would retry a refused connection until its timeout, and then hide the cause.
        let first = tokio::time::timeout(Duration::from_secs(10), sqlx::AnyConnection::connect(url)).await;
        let first = first.unwrap_or_else(|_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())));
        first.map_err(|source| Error::Open { place: place.clone(), source })?.close().await?;
        Self { write: pool.clone(), read: pool, postgres: true }.migrated(place).await
    }

    async fn migrated(self, place: String) -> Result<Self> {
        let mut connection =
            self.write.acquire().await.map_err(|source| Error::Open { place: place.clone(), source })?;
        let migrator =
            if self.postgres { sqlx::migrate!("./migrations/postgres") } else { sqlx::migrate!("./migrations/sqlite") };
        migrator.run_direct(None, &mut *connection, false).await.map_err(|source| Error::Migrate { place, source })?;
        Ok(self)
    }

    /// A query in which `{now}` and `{skip_locked}` stand for what the two databases spell differently.
    fn sql(&self, text: &str) -> Query {
        let (now, skip_locked) = match self.postgres {
            true => ("CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)", "FOR UPDATE SKIP LOCKED"),
            false => ("CAST(unixepoch('subsec') * 1000 AS BIGINT)", ""),
        };
        sqlx::query(AssertSqlSafe(text.replace("{now}", now).replace("{skip_locked}", skip_locked)))
    }

    async fn begin(&self) -> Result<Tx> {
        // A deferred SQLite transaction that turns into a write can fail without waiting.
        Ok(self.write.begin_with(if self.postgres { "BEGIN" } else { "BEGIN IMMEDIATE" }).await?)
    }

    async fn rows<T>(&self, query: Query, read: impl Fn(&AnyRow) -> Result<T>) -> Result<Vec<T>> {
        query.fetch_all(&self.read).await?.iter().map(read).collect()
    }

    pub async fn blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        let row =
            self.sql("SELECT body FROM blobs WHERE digest = $1").bind(digest.0.clone()).fetch_optional(&self.read);
        Ok(row.await?.ok_or_else(|| Error::Corrupt(format!("{digest} is missing")))?.try_get(0)?)
    }

    pub async fn artifact<T: DeserializeOwned>(&self, digest: &Digest) -> Result<T> {
        serde_json::from_slice(&self.blob(digest).await?).map_err(|error| Error::Corrupt(format!("{digest}: {error}")))
    }

    /// The database's time, in milliseconds.
    pub async fn now(&self) -> Result<i64> {
        Ok(self.sql("SELECT {now}").fetch_one(&self.read).await?.try_get(0)?)
    }
}

fn pool(url: &str, connections: u32, settings: &'static str, place: &str) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new()
        .max_connections(connections)
        .test_before_acquire(false)
        .after_connect(move |connection, _| {
            Box::pin(async move { sqlx::raw_sql(settings).execute(connection).await.map(drop) })
        })
        .connect_lazy(url)
        .map_err(|source| Error::Open { place: place.to_owned(), source })
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have only string keys")
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::Corrupt(error.to_string()))
}

fn json_column<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<Option<T>> {
    row.try_get::<Option<String>, _>(column)?.as_deref().map(from_json).transpose()
}

fn flag(row: &AnyRow, column: &str) -> Result<bool> {
    Ok(row.try_get::<i64, _>(column)? != 0)
}

/// Postgres refuses NUL in text, and SQLite does not; both get the same.
fn text(text: &str) -> String {
    printable(text)
}
