//! Pull requests: opening one once, reading what people say of it, and merging it.
//!
//! GitHub's create call has no idempotency key. So the branch's pull requests are looked up first, closed ones too,
//! and again if the create call says that one exists.

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{GitHub, User, details, escaped};
use crate::Error;

#[derive(Serialize)]
pub struct NewPullRequest<'a> {
    pub title: &'a str,
    pub head: &'a str,
    pub base: &'a str,
    pub body: &'a str,
    #[serde(skip)]
    pub commit: &'a str,
}

#[derive(Serialize, Deserialize)]
pub struct PullRequest {
    pub number: u64,
    pub html_url: String,
    pub title: String,
    state: String,
    #[serde(default)]
    pub draft: bool,
    pub user: Option<User>,
    pub head: End,
    pub base: End,
    pub body: Option<String>,
    pub created_at: Timestamp,
    updated_at: Timestamp,
    pub merged_at: Option<Timestamp>,
    /// None in a list, and while GitHub is still working it out.
    mergeable: Option<bool>,
    mergeable_state: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct End {
    #[serde(rename = "ref")]
    pub branch: String,
    pub sha: String,
}

#[derive(Serialize, Deserialize)]
struct Review {
    id: u64,
    user: Option<User>,
    state: String,
    body: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct LineComment {
    id: u64,
    pull_request_review_id: Option<u64>,
    user: Option<User>,
    body: String,
    path: String,
    original_line: Option<u64>,
    diff_hunk: String,
}

/// Something that a reviewer wants changed.
pub struct Feedback {
    pub id: String,
    pub author: String,
    /// The file and its lines, if it is about some.
    pub place: String,
    pub text: String,
}

impl PullRequest {
    /// Whether a merge is worth asking for. A rule of the branch's, such as a missing approval, says no.
    pub fn is_mergeable(&self) -> bool {
        self.mergeable == Some(true) && self.mergeable_state.as_deref() != Some("blocked")
    }

    pub fn is_open(&self) -> bool {
        self.state == "open"
    }
}

impl GitHub {
    /// The address of the pull request for `new.head`, whether it was there or is new.
    ///
    /// GitHub refuses a second one only while the first is open. So no waiting lies between looking and writing, and
    /// `is_ours` has the last word, in case another worker has taken over.
    pub async fn open(&self, new: &NewPullRequest<'_>, is_ours: impl Future<Output = bool>) -> Result<String, Error> {
        let turn = self.turn().await;
        if let Some(found) = self.find(new).await? {
            return Ok(found);
        } else if !is_ours.await {
            return Err(Error::passing("the step may have passed to another worker"));
        }
        match self.write_in::<PullRequest>(turn, "POST", "pulls", &json!(new)).await? {
            Ok(created) => Ok(created.html_url),
            Err(octocrab::Error::GitHub { source, .. }) if details(&source).contains("already exists") => {
                self.find(new).await?.ok_or(Error::passing("GitHub has the pull request but does not list it yet"))
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    /// A closed request for another commit belongs to earlier work under the same name.
    async fn find(&self, &NewPullRequest { head, commit, .. }: &NewPullRequest<'_>) -> Result<Option<String>, Error> {
        // Without the owner, GitHub ignores the filter and lists other pull requests.
        let label = escaped(&format!("{}:{head}", self.repository.split('/').next().unwrap_or_default()));
        let listed = self.list(&format!("pulls?state=all&head={label}"), |it: &PullRequest| it.number).await?;
        let is_ours = |it: &PullRequest| it.head.branch == head && (it.is_open() || it.head.sha == commit);
        Ok(listed.into_iter().find(is_ours).map(|found| found.html_url))
    }

    pub async fn pull_request(&self, number: u64) -> Result<PullRequest, Error> {
        Ok(self.get(&format!("pulls/{number}")).await?.0)
    }

    /// Those that anything has happened to after `since`, the latest first.
    pub async fn touched(&self, since: Timestamp) -> Result<Vec<PullRequest>, Error> {
        let recent = |page: Vec<PullRequest>| page.into_iter().filter(|it| it.updated_at >= since).collect();
        self.pages("pulls?state=all&sort=updated&direction=desc", recent, |it| it.number).await
    }

    /// Sets `body` or `base`.
    pub async fn amend(&self, number: u64, key: &str, value: &str) -> Result<(), Error> {
        let written = self.write::<IgnoredAny>("PATCH", &format!("pulls/{number}"), &json!({ key: value })).await?;
        written.map(drop).map_err(|error| self.explain(error))
    }

    /// Merges only if the head is still `commit`. Returns why GitHub will not.
    pub async fn merge(&self, number: u64, commit: &str, method: &str) -> Result<Option<String>, Error> {
        let body = json!({ "sha": commit, "merge_method": method });
        match self.write::<IgnoredAny>("PUT", &format!("pulls/{number}/merge"), &body).await? {
            Ok(_) => Ok(None),
            Err(octocrab::Error::GitHub { source, .. }) if [405, 409].contains(&source.status_code.as_u16()) => {
                Ok(Some(details(&source)))
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    /// What reviews ask for, and the people whose latest verdict is a request for changes. Remarks that come with an
    /// approval ask for nothing, nor does a review that is dismissed or not yet sent.
    pub async fn reviews(&self, number: u64) -> Result<(Vec<Feedback>, Vec<String>), Error> {
        let reviews = self.list(&format!("pulls/{number}/reviews"), |it: &Review| it.id).await?;
        if reviews.is_empty() {
            return Ok(Default::default());
        }
        let comments = self.list(&format!("pulls/{number}/comments"), |it: &LineComment| it.id).await?;
        let login = |user: &Option<User>| user.clone().unwrap_or_default().login;
        let (mut feedback, mut objectors) = (Vec::new(), Vec::new());
        for Review { id, user, state, body } in &reviews {
            if ["APPROVED", "CHANGES_REQUESTED"].contains(&state.as_str()) {
                objectors.retain(|name| *name != login(user));
                objectors.extend((state != "APPROVED").then(|| login(user)));
            }
            if !["CHANGES_REQUESTED", "COMMENTED"].contains(&state.as_str()) {
                continue;
            }
            let text = body.clone().filter(|body| !body.trim().is_empty());
            feedback.extend(text.map(|text| Feedback {
                id: format!("review {id}"),
                author: login(user),
                place: String::new(),
                text,
            }));
            feedback.extend(comments.iter().filter(|it| it.pull_request_review_id == Some(*id)).map(|it| {
                let lines: Vec<_> = it.diff_hunk.lines().collect();
                let shown = lines[lines.len().saturating_sub(6)..].join("\n");
                Feedback {
                    id: format!("line {}", it.id),
                    author: login(&it.user),
                    place: format!("{}:{}\n{shown}\n\n", it.path, it.original_line.unwrap_or(1)),
                    text: it.body.clone(),
                }
            }));
        }
        Ok((feedback, objectors))
    }
}
