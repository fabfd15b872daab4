//! Pauses: the operator's, and those of an account or a cap. Running steps finish, and no new ones start.

use crate::{Result, Store, text};

/// What an operator's pause covers.
#[derive(Clone, Debug)]
pub enum Scope {
    All,
    Project(String),
    Feature(String),
}

#[derive(Clone, Debug, Default, sqlx::FromRow)]
pub struct Pause {
    pub scope: String,
    /// Empty for an operator's.
    pub cause: String,
    pub ends_at: Option<i64>,
    /// It ends when this feature's question is answered.
    pub asked_by: Option<String>,
}

impl Store {
    /// Resuming everything lifts the pauses of accounts and caps too.
    pub async fn set_paused(&self, scope: &Scope, paused: bool) -> Result<()> {
        let scope = match scope {
            Scope::All => "all".to_owned(),
            Scope::Project(name) => format!("project:{name}"),
            Scope::Feature(id) => format!("feature:{id}"),
        };
        let query = match paused {
            true => "INSERT INTO pauses (scope) VALUES ($1) ON CONFLICT DO NOTHING",
            false => "DELETE FROM pauses WHERE scope = $1 OR ($1 = 'all' AND cause <> '')",
        };
        self.sql(query).bind(scope).execute(&self.write).await?;
        Ok(())
    }

    /// False if a pause of that scope already lasts as long. Of several callers at once, one gets true.
    pub async fn pause(&self, pause: &Pause) -> Result<bool> {
        let query = self
            .sql(
                "INSERT INTO pauses (scope, cause, ends_at, asked_by) VALUES ($1, $2, $3, NULLIF($4, ''))
                 ON CONFLICT (scope) DO UPDATE SET cause = $2, ends_at = $3, asked_by = NULLIF($4, '')
                 WHERE pauses.asked_by = $4 OR pauses.ends_at < COALESCE($3, pauses.ends_at + 1)",
            )
            .bind(text(&pause.scope))
            .bind(text(&pause.cause))
            .bind(pause.ends_at)
            .bind(pause.asked_by.clone().unwrap_or_default());
        Ok(query.execute(&self.write).await?.rows_affected() == 1)
    }

    pub async fn lift(&self, scope: &str) -> Result<()> {
        self.sql("DELETE FROM pauses WHERE scope = $1").bind(scope.to_owned()).execute(&self.write).await?;
        Ok(())
    }

    /// Those in force.
    pub async fn pauses(&self) -> Result<Vec<Pause>> {
        self.all(self.sql("SELECT * FROM pauses WHERE ends_at IS NULL OR ends_at > {now} ORDER BY scope")).await
    }
}
