//! Who may use the API, and what humans have done. A token is known only by its hash.

use sqlx::Row;
use sqlx::any::AnyRow;

use crate::script::statement;
use crate::{Result, Store, flag, text};

#[derive(Clone, Debug, Default)]
pub struct Token {
    pub name: String,
    pub may_act: bool,
    /// Empty for all.
    pub client: String,
    /// It is good only for signing in, once.
    pub is_link: bool,
    pub created_at: i64,
    pub expires_at: Option<i64>,
}

#[derive(Clone, Debug, Default, sqlx::FromRow)]
pub struct Deed {
    pub id: i64,
    pub at: i64,
    pub author: String,
    pub action: String,
    /// A feature, a project or a token.
    pub subject: String,
    pub client: String,
}

const VALID: &str = "(expires_at IS NULL OR expires_at > {now})";

fn token(row: &AnyRow) -> Result<Token> {
    Ok(Token {
        name: row.try_get("name")?,
        may_act: flag(row, "may_act")?,
        client: row.try_get("client")?,
        is_link: flag(row, "is_link")?,
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
    })
}

impl Store {
    /// False if the name is taken.
    pub async fn add_token(&self, new: &Token, hash: &str) -> Result<bool> {
        self.sql("DELETE FROM tokens WHERE expires_at <= {now}").execute(&self.write).await?;
        let query = self
            .sql(
                "INSERT INTO tokens (name, hash, may_act, client, is_link, created_at, expires_at)
                 VALUES ($1, $2, $3, $4, $5, {now}, NULLIF($6, 0)) ON CONFLICT DO NOTHING",
            )
            .bind(text(&new.name))
            .bind(hash.to_owned())
            .bind(i64::from(new.may_act))
            .bind(text(&new.client))
            .bind(i64::from(new.is_link))
            .bind(new.expires_at.unwrap_or(0));
        Ok(query.execute(&self.write).await?.rows_affected() == 1)
    }

    pub async fn token(&self, hash: &str) -> Result<Option<Token>> {
        let query = self.sql(&format!("SELECT * FROM tokens WHERE hash = $1 AND is_link = 0 AND {VALID}"));
        Ok(self.rows(query.bind(hash.to_owned()), token).await?.pop())
    }

    /// Turns a link into the token `new`, under the same name. Of several callers at once, one gets true.
    pub async fn redeem(&self, link: &str, new: &str, lifetime: i64) -> Result<bool> {
        let query = self.sql(&format!(
            "UPDATE tokens SET hash = $2, is_link = 0, expires_at = {{now}} + $3 WHERE hash = $1 AND is_link = 1 AND {VALID}"
        ));
        Ok(query.bind(link.to_owned()).bind(new.to_owned()).bind(lifetime).execute(&self.write).await?.rows_affected()
            == 1)
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        self.rows(self.sql(&format!("SELECT * FROM tokens WHERE {VALID} ORDER BY created_at, name")), token).await
    }

    /// With those of the links of that name.
    pub async fn revoke(&self, name: &str) -> Result<bool> {
        Ok(self
            .sql("DELETE FROM tokens WHERE SUBSTR(name || '#', 1, LENGTH($1) + 1) = $1 || '#'")
            .bind(text(name))
            .execute(&self.write)
            .await?
            .rows_affected()
            > 0)
    }

    pub async fn add_deeds(&self, deeds: impl IntoIterator<Item = Deed>) -> Result<()> {
        let sql = "INSERT INTO deeds (at, author, action, subject, client) VALUES ({now}, $1, $2, $3, $4)";
        self.run_alone(
            deeds.into_iter().map(|it| statement!(sql, &it.author, &it.action, &it.subject, &it.client)).collect(),
        )
        .await
    }

    /// The newest first, of one client or with `""` of all.
    pub async fn deeds(&self, client: &str, before: i64, limit: i64) -> Result<Vec<Deed>> {
        let query = self.sql(
            "SELECT * FROM deeds WHERE id < $2 AND ($1 = '' OR LOWER(client) = LOWER($1)) ORDER BY id DESC LIMIT $3",
        );
        self.all(query.bind(text(client)).bind(before).bind(limit)).await
    }
}
