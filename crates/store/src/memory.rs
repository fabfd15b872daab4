//! Reading and deleting projects' memory. Entries are written by `record`, with the event that they come from.

use crate::{Feature, Result, Store};

const SELECT: &str =
    "SELECT memory.id, project, feature, source, body AS text, at FROM memory JOIN features ON features.id = feature";

#[derive(Debug, sqlx::FromRow)]
pub struct Memo {
    pub id: i64,
    pub project: String,
    pub feature: String,
    pub source: String,
    pub text: String,
    pub at: i64,
}

impl Store {
    /// Of one project, or of all.
    pub async fn memory(&self, project: Option<&str>) -> Result<Vec<Memo>> {
        let query = self.sql(&format!("{SELECT} WHERE $1 IN ('', project) ORDER BY project, memory.id"));
        self.all(query.bind(project.unwrap_or_default().to_owned())).await
    }

    /// The newest entries that `feature` may read. A project's name alone could have passed to another client, and the
    /// feature's own entries would carry a builder's words to its reviewer.
    pub async fn memory_for(&self, feature: &Feature, most: i64) -> Result<Vec<Memo>> {
        let query = self.sql(&format!(
            "{SELECT} WHERE project = $1 AND client = $2 AND repository = $3 AND feature <> $4 ORDER BY memory.id DESC LIMIT $5"
        ));
        let keys = [&feature.project, &feature.client, &feature.repository, &feature.id];
        self.all(keys.into_iter().fold(query, |query, key| query.bind(key.clone())).bind(most)).await
    }

    /// False if there is no such entry.
    pub async fn forget(&self, id: i64) -> Result<bool> {
        Ok(self.sql("DELETE FROM memory WHERE id = $1").bind(id).execute(&self.write).await?.rows_affected() == 1)
    }
}
