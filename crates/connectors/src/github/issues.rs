//! Issues, the comments on issues and pull requests, and who may give orders in them.

use jiff::Timestamp;
use nachtwerk_core::text::is_same_name;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{GitHub, User, escaped};
use crate::Error;

/// Opens each of our comments, so that a lost reply leads to no second one, and none is taken for a person's.
const MARK: &str = "<!-- nachtwerk: ";

#[derive(Serialize, Deserialize)]
pub struct Issue {
    pub number: u64,
    pub title: String,
    pub body: Option<String>,
    pub user: Option<User>,
    pub updated_at: Timestamp,
    state: String,
    pull_request: Option<Present>,
}

#[derive(Serialize, Deserialize)]
struct Present {}

#[derive(Serialize, Deserialize)]
pub struct Labelling {
    pub id: u64,
    pub actor: Option<User>,
    pub created_at: Timestamp,
    /// The id of the issue's newest event of any kind.
    #[serde(skip)]
    pub newest: u64,
    event: String,
    label: Option<Label>,
}

#[derive(Serialize, Deserialize)]
struct Label {
    name: String,
}

#[derive(Serialize, Deserialize)]
pub struct Comment {
    pub id: u64,
    user: Option<User>,
    #[serde(default)]
    pub body: String,
}

#[derive(Serialize, Deserialize)]
struct Permission {
    permission: String,
}

impl Comment {
    pub fn author(&self) -> &str {
        self.user.as_ref().map_or("", |user| &user.login)
    }

    /// The id of the notice that it claims to be.
    pub fn notice(&self) -> Option<&str> {
        Some(self.body.strip_prefix(MARK)?.split_once(" -->")?.0)
    }
}

impl GitHub {
    /// The open issues with `label`, oldest first.
    pub async fn labelled(&self, label: &str) -> Result<Vec<Issue>, Error> {
        let listed =
            self.list(&format!("issues?direction=asc&labels={}", escaped(label)), |it: &Issue| it.number).await?;
        Ok(listed.into_iter().filter(|issue| issue.pull_request.is_none()).collect())
    }

    pub async fn is_closed(&self, number: u64) -> Result<bool, Error> {
        Ok(self.fetch::<Issue>(&format!("issues/{number}")).await?.is_some_and(|(issue, _)| issue.state == "closed"))
    }

    /// The last time that an issue was given `label`.
    pub async fn labelling(&self, number: u64, label: &str) -> Result<Option<Labelling>, Error> {
        let events = self.list(&format!("issues/{number}/events"), |it: &Labelling| it.id).await?;
        let has_label = |it: &Labelling| it.label.as_ref().is_some_and(|it| is_same_name(&it.name, label));
        let newest = events.iter().map(|it| it.id).max().unwrap_or_default();
        Ok(events.into_iter().rfind(|it| it.event == "labeled" && has_label(it)).map(|it| Labelling { newest, ..it }))
    }

    /// `author_association` cannot tell: it hides private members, and says nothing of a member's rights.
    pub async fn may_write(&self, login: &str) -> Result<bool, Error> {
        let path = format!("collaborators/{}/permission", escaped(login));
        let strangers = || self.strangers.lock().expect("no holder panics");
        let found = if login.is_empty() || strangers().contains(login) {
            None
        } else {
            self.fetch::<Permission>(&path).await?
        };
        // A repository that is out of reach answers 404 for everyone.
        if found.is_none()
            && !strangers().contains(login)
            && self.fetch::<Vec<Present>>("pulls?per_page=1").await?.is_some()
        {
            strangers().insert(login.to_owned());
        }
        Ok(found.is_some_and(|(it, _)| ["admin", "write"].contains(&it.permission.as_str())))
    }

    /// Oldest first. A stranger's comment that poses as one of ours is left out.
    pub async fn comments(&self, number: u64) -> Result<Vec<Comment>, Error> {
        let mut comments = Vec::new();
        for comment in self.list(&format!("issues/{number}/comments"), |it: &Comment| it.id).await? {
            if comment.notice().is_none()
                || comment.author().ends_with("[bot]")
                || self.may_write(comment.author()).await?
            {
                comments.push(comment);
            }
        }
        Ok(comments)
    }

    /// Posts the notice `id`, unless it is there already.
    pub async fn comment(&self, number: u64, id: &str, text: &str) -> Result<(), Error> {
        if self.comments(number).await?.iter().any(|comment| comment.notice() == Some(id)) {
            return Ok(());
        }
        let body = json!({ "body": format!("{MARK}{id} -->\n{text}") });
        let written = self.write::<IgnoredAny>("POST", &format!("issues/{number}/comments"), &body).await?;
        written.map(drop).map_err(|error| self.explain(error))
    }
}
