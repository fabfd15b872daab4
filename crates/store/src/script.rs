//! Several writes in one exchange with the database, since an exchange costs more than most of our statements do.
//!
//! Postgres gets them as parts of one statement, where none sees what another has done. So those of one script must not
//! depend on each other, nor change the same row.

use std::fmt::Write;

use futures_util::TryStreamExt;
use sqlx::{Executor, Row};

use crate::{Result, Store, Tx, text};

/// Keeps the number of different texts, which the database prepares and remembers, small.
const MAX_STATEMENTS: usize = 12;

#[derive(Clone)]
pub enum Value {
    Text(String),
    Number(i64),
    Bytes(Vec<u8>),
}

impl From<&str> for Value {
    fn from(value: &str) -> Self {
        Self::Text(text(value))
    }
}

impl From<&String> for Value {
    fn from(value: &String) -> Self {
        value.as_str().into()
    }
}

/// NULL has no type in Postgres, so it travels as an empty text.
impl From<&Option<String>> for Value {
    fn from(value: &Option<String>) -> Self {
        value.as_deref().unwrap_or_default().into()
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Number(value)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Number(value.into())
    }
}

/// SQL with the values of its `$1`, `$2` and so on. It has no other `$`.
pub struct Statement(pub &'static str, pub Vec<Value>);

macro_rules! statement {
    ($sql:expr, $($value:expr),+ $(,)?) => {
        $crate::script::Statement($sql, vec![$($crate::script::Value::from($value)),+])
    };
}
pub(crate) use statement;

/// JSON escapes what the databases refuse, and must stay as it is.
pub fn json(value: &impl serde::Serialize) -> Value {
    Value::Text(crate::to_json(value))
}

impl Store {
    /// In a transaction of its own.
    pub(crate) async fn run_alone(&self, script: Vec<Statement>) -> Result<()> {
        let mut tx = self.begin().await?;
        self.run(&mut tx, script).await?;
        Ok(tx.commit().await?)
    }

    /// Returns how many rows each statement has changed.
    pub(crate) async fn run(&self, tx: &mut Tx, script: Vec<Statement>) -> Result<Vec<u64>> {
        let (mut counts, mut rest) = (Vec::new(), script.into_iter().peekable());
        while rest.peek().is_some() {
            let (mut texts, mut values) = (Vec::new(), Vec::new());
            for Statement(sql, own) in rest.by_ref().take(MAX_STATEMENTS) {
                texts.push(renumbered(sql, values.len()));
                values.extend(own);
            }
            let query = self.sql(&if self.postgres { as_one(&texts) } else { texts.join(";") });
            let query = values.into_iter().fold(query, |query, value| match value {
                Value::Text(it) => query.bind(it),
                Value::Number(it) => query.bind(it),
                Value::Bytes(it) => query.bind(it),
            });
            if self.postgres {
                let row = query.fetch_one(&mut **tx).await?;
                counts.extend((0..row.len()).map(|column| row.get::<i64, _>(column) as u64));
            } else {
                let each = tx.execute_many(query).map_ok(|done| done.rows_affected());
                counts.extend(each.try_collect::<Vec<_>>().await?);
            }
        }
        Ok(counts)
    }
}

fn renumbered(sql: &str, by: usize) -> String {
    let mut pieces = sql.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (number, rest) = piece.split_at(piece.find(|c: char| !c.is_ascii_digit()).unwrap_or(piece.len()));
        let _ = write!(text, "${}{rest}", by + number.parse::<usize>().expect("a number follows each `$`"));
    }
    text
}

/// Counting each part's rows also makes the parts run in their order.
fn as_one(statements: &[String]) -> String {
    let parts = statements.iter().enumerate().map(|(n, sql)| format!("s{n} AS ({sql} RETURNING 1)"));
    let counts = (0..statements.len()).map(|n| format!("(SELECT COUNT(*) FROM s{n})"));
    format!("WITH {} SELECT {}", parts.collect::<Vec<_>>().join(", "), counts.collect::<Vec<_>>().join(", "))
}
