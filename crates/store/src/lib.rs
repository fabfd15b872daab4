//! All of Nachtwerk's SQL, each query written once for SQLite and Postgres.
//!
//! A write that returns has been flushed to disk. Every time comes from the database's clock, so workers whose
//! clocks differ agree on leases.

mod access;
mod audit;
mod features;
mod group;
mod ledger;
mod marks;
mod memory;
mod outbox;
mod pauses;
mod record;
mod results;
mod script;
mod steps;
mod tallies;
mod whole;
mod workers;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::text::printable;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyPoolOptions, AnyRow};
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::{Any, AnyPool, AssertSqlSafe, Connection, FromRow, Row, Transaction};

pub use access::{Deed, Token};
pub use audit::Audited;
pub use features::{Escalation, Feature, Filter, Origin, Page, Place};
pub use ledger::{Balance, Booking, Call, Cap, CostRow, Covers};
pub use memory::Memo;
pub use outbox::Notice;
pub use pauses::{Pause, Scope};
pub use record::{Change, Delivery, NewRun, Recorded};
pub use steps::{Claimant, Lease, Step};
pub use tallies::{DAY, Dimension, Measure};
pub use workers::Presence;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open the database {place}: {}; check its address (`database` in nachtwerk.toml) and that the server runs",
        cause(source)
    )]
    Open { place: String, source: sqlx::Error },
    #[error("cannot bring the database {place} up to date: {source}; restore it from a backup")]
    Migrate { place: String, source: MigrateError },
    #[error("a newer Nachtwerk has changed the database {0}; upgrade this one")]
    Newer(String),
    #[error("the database failed: {0}; check that it is reachable and that its disk has room")]
    Query(#[from] sqlx::Error),
    #[error("a stored record cannot be read ({0}); restore the database from a backup")]
    Corrupt(String),
    /// Read again, decide again.
    #[error("someone else changed the feature at the same moment; try again")]
    Conflict,
    #[error("the step was cancelled or has passed to another worker")]
    LeaseLost,
    #[error("the database to be filled holds something already; use an empty one")]
    NotEmpty,
    #[error("a rehearsal is using a real model, and its cost would be lost; cancel it first")]
    Spending,
}

/// Without the line of Postgres's own source, which reads like one of the user's.
fn cause(error: &sqlx::Error) -> String {
    error.as_database_error().map_or(error.to_string(), |error| error.message().to_owned())
}

enum Turnstile {
    Ledger = 1,
    Claims = 2,
}

pub type Result<T> = std::result::Result<T, Error>;
type Query = sqlx::query::Query<'static, Any, AnyArguments>;
type Tx = Transaction<'static, Any>;

#[derive(Clone, Debug)]
pub struct Store {
    /// For SQLite one connection, so that writers queue here and not on the file's lock.
    write: AnyPool,
    read: AnyPool,
    turn: group::Turn,
    postgres: bool,
    /// How long a claim holds without renewal.
    pub lease: Duration,
    /// Milliseconds that take the place of the database's clock, in a simulation.
    pub clock: Option<Arc<AtomicI64>>,
}

impl Store {
    /// Opens or creates a SQLite file. The caller keeps other processes from creating it at the same time.
    pub async fn sqlite(path: &Path, lease: Duration) -> Result<Self> {
        let place = path.display().to_string();
        let escaped: String = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
        let url = format!("sqlite:{escaped}?mode=rwc");
        let settings = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        Self {
            write: pool(&url, 1, settings, &place)?,
            read: pool(&url, 4, settings, &place)?,
            turn: Default::default(),
            postgres: false,
            lease,
            clock: None,
        }
        .migrated(place)
        .await
    }

    pub async fn postgres(url: &str, lease: Duration) -> Result<Self> {
        // The address may hold a password, so only some of its parts are shown.
        let parsed = url.parse::<sqlx::postgres::PgConnectOptions>();
        let show = |at: sqlx::postgres::PgConnectOptions| {
            format!("at {}:{}/{}", at.get_host(), at.get_port(), at.get_database().unwrap_or_default())
        };
        let place = parsed.map_or("(its address cannot be read; percent-encode the password)".to_owned(), show);
        // A worker that freezes inside a transaction must not keep its row locks.
        // Compiling or planning a query would take longer than running it. A plan that is made while a table is small is kept
        // when it has grown, so it must go by the indexes. Only a plain scan of one marks the entries of dead rows, which
        // every later claim can then skip.
        let patience = (lease / 3).min(Duration::from_secs(20)).as_millis();
        let pool = pool(
            url,
            8,
            &format!(
                "SET jit = off; SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off; SET idle_in_transaction_session_timeout = {patience}"
            ),
            &place,
        )?;
        // The pool would retry a refused connection until its timeout, and then hide the cause.
        let first = tokio::time::timeout(Duration::from_secs(10), sqlx::AnyConnection::connect(url)).await;
        let first = first.unwrap_or_else(|_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())));
        first.map_err(|source| Error::Open { place: place.clone(), source })?.close().await?;
        Self { write: pool.clone(), read: pool, turn: Default::default(), postgres: true, lease, clock: None }
            .migrated(place)
            .await
    }

    async fn migrated(self, place: String) -> Result<Self> {
        let mut connection =
            self.write.acquire().await.map_err(|source| Error::Open { place: place.clone(), source })?;
        self.migrator().run_direct(None, &mut *connection, false).await.map_err(|source| match source {
            MigrateError::VersionMissing(_) => Error::Newer(place),
            source => Error::Migrate { place, source },
        })?;
        Ok(self)
    }

    fn migrator(&self) -> Migrator {
        if self.postgres { sqlx::migrate!("./migrations/postgres") } else { sqlx::migrate!("./migrations/sqlite") }
    }

    /// Leaves a SQLite database as one file.
    pub async fn seal(self) -> Result<()> {
        self.read.close().await;
        sqlx::raw_sql("PRAGMA journal_mode = DELETE").execute(&self.write).await?;
        self.write.close().await;
        Ok(())
    }

    fn lease_millis(&self) -> i64 {
        self.lease.as_millis() as i64
    }

    /// On Postgres, until the transaction ends. SQLite's one writer takes turns by itself.
    async fn take_turn(&self, tx: &mut Tx, at: Turnstile) -> Result<()> {
        if self.postgres {
            self.sql("SELECT 1 FROM pg_advisory_xact_lock($1)").bind(at as i64).execute(&mut **tx).await?;
        }
        Ok(())
    }

    /// A query in which `{now}` and `{skip_locked}` stand for what the two databases spell differently.
    fn sql(&self, text: &str) -> Query {
        let (now, skip_locked) = match self.postgres {
            true => ("CAST(date_part('epoch', clock_timestamp()) * 1000 AS BIGINT)", "FOR UPDATE SKIP LOCKED"),
            false => ("CAST(unixepoch('subsec') * 1000 AS BIGINT)", ""),
        };
        let fake = self.clock.as_ref().map(|clock| format!("CAST({} AS BIGINT)", clock.load(Ordering::Relaxed)));
        sqlx::query(AssertSqlSafe(
            text.replace("{now}", fake.as_deref().unwrap_or(now)).replace("{skip_locked}", skip_locked),
        ))
    }

    async fn begin(&self) -> Result<Tx> {
        // A deferred SQLite transaction that turns into a write can fail without waiting.
        Ok(self.write.begin_with(if self.postgres { "BEGIN" } else { "BEGIN IMMEDIATE" }).await?)
    }

    async fn rows<T>(&self, query: Query, read: impl Fn(&AnyRow) -> Result<T>) -> Result<Vec<T>> {
        query.fetch_all(&self.read).await?.iter().map(read).collect()
    }

    async fn all<T: for<'a> FromRow<'a, AnyRow>>(&self, query: Query) -> Result<Vec<T>> {
        self.rows(query, |row| Ok(T::from_row(row)?)).await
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

fn pool(url: &str, connections: u32, settings: &str, place: &str) -> Result<AnyPool> {
    let settings = Arc::<str>::from(settings);
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new()
        .max_connections(connections)
        .test_before_acquire(false)
        .after_connect(move |connection, _| {
            let settings = AssertSqlSafe(settings.clone());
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
