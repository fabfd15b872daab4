//! One repository on GitHub, backed by a real git repository. This file holds its state, and what people do to it.
//!
//! It keeps GitHub's traps: a `head` filter without an owner is ignored, lists default to open requests, issue lists
//! hold pull requests, `mergeable` is null at first, and the combined status of no statuses is `pending`.

mod api;
mod shapes;
mod transport;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::process::Command;

use axum::Router;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Failure, Server};
pub(crate) use transport::credential;

pub type GitHub = Server<Repository>;

/// Who our client is taken for.
pub const BOT: &str = "nachtwerk[bot]";
/// Issues are counted from here, and pull requests from 1.
const FIRST_ISSUE: usize = 1001;

#[derive(Default)]
pub struct Repository {
    /// `owner/name`.
    pub name: String,
    pub git: PathBuf,
    /// The one that is valid now. An App gets a new one on asking.
    pub token: String,
    pub writers: Vec<String>,
    pub pulls: Vec<PullRequest>,
    pub issues: Vec<Issue>,
    pub comments: Vec<Comment>,
    pub reviews: Vec<Review>,
    pub checks: Vec<Check>,
    /// The answer to the next write, which is then not made.
    pub refusal: Option<Failure>,
    /// How many coming writes succeed but are answered with a gateway's error page.
    pub replies_to_lose: usize,
    /// Each request is closed by a person the moment that it is opened.
    pub closes_at_once: bool,
    /// Each later page of a list repeats the last item of the page before.
    pub shifts_pages: bool,
    /// A shell script that runs in the repository just before the next merge.
    pub before_merge: Option<String>,
    pub exchanges: Vec<Exchange>,
}

/// A request that reached the API, and its reply. Only a 304 uses no rate limit.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub method: String,
    pub path: String,
    pub status: u16,
    pub reply: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PullRequest {
    pub title: String,
    pub head: String,
    pub base: String,
    pub body: String,
    pub draft: bool,
    pub author: String,
    pub closed: bool,
    pub created_at: Timestamp,
    pub merged_at: Option<Timestamp>,
    /// The head's commit. It stands still once the request is closed.
    pub commit: String,
    /// The commit for which `mergeable` has been worked out.
    pub examined: String,
}

#[derive(Clone, Debug, Default)]
pub struct Issue {
    pub author: String,
    pub title: String,
    pub body: String,
    pub closed: bool,
    pub updated_at: Timestamp,
    /// Each label that was added, by whom and when.
    pub labels: Vec<(String, String, Timestamp)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comment {
    pub thread: usize,
    pub author: String,
    pub body: String,
}

#[derive(Clone, Debug, Default)]
pub struct Review {
    pub pull: usize,
    pub author: String,
    pub state: String,
    pub body: String,
    /// A file, and a comment on its first line.
    pub lines: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Check {
    pub commit: String,
    pub name: String,
    /// None while it runs.
    pub conclusion: Option<String>,
    pub log: String,
    /// The run of the one workflow that it belongs to.
    pub suite: usize,
    /// A commit status, not a job of GitHub Actions.
    pub is_status: bool,
}

pub async fn start(repository: Repository) -> io::Result<GitHub> {
    Server::serve(repository, Router::new().fallback(transport::serve)).await
}

impl Repository {
    /// Returns its number.
    pub fn open_issue(&mut self, author: &str, title: &str, body: &str) -> usize {
        let (author, title, body) = (author.into(), title.into(), body.into());
        self.issues.push(Issue { author, title, body, updated_at: Timestamp::now(), ..Issue::default() });
        FIRST_ISSUE + self.issues.len() - 1
    }

    pub fn issue(&mut self, number: usize) -> &mut Issue {
        &mut self.issues[number - FIRST_ISSUE]
    }

    pub fn label(&mut self, number: usize, actor: &str, label: &str) {
        let (issue, now) = (self.issue(number), Timestamp::now());
        issue.labels.push((label.into(), actor.into(), now));
        issue.updated_at = now;
    }

    pub fn say(&mut self, thread: usize, author: &str, body: &str) {
        self.comments.push(Comment { thread, author: author.into(), body: body.into() });
    }

    /// Returns its number.
    pub fn open_pull(&mut self, author: &str, new: PullRequest) -> usize {
        self.pulls.push(PullRequest { author: author.into(), created_at: Timestamp::now(), ..new });
        self.follow_branches();
        self.pulls.len()
    }

    /// As one commit on its base, which leaves no trace of the branch's. None if they conflict.
    pub fn squash(&mut self, number: usize) -> Option<String> {
        self.follow_branches();
        let (pull, tree) = (&self.pulls[number - 1], self.merged_tree(&self.pulls[number - 1])?);
        let commit = self.git(&["commit-tree", &tree, "-p", &self.commit(&pull.base)?, "-m", &pull.title])?;
        self.git(&["update-ref", &format!("refs/heads/{}", pull.base), &commit])?;
        (self.pulls[number - 1].closed, self.pulls[number - 1].merged_at) = (true, Some(Timestamp::now()));
        Some(commit)
    }

    fn merged_tree(&self, pull: &PullRequest) -> Option<String> {
        self.git(&["merge-tree", "--write-tree", &self.commit(&pull.base)?, &pull.commit])
    }

    pub(crate) fn merge_all(&mut self) {
        for number in
            Vec::from_iter(self.pulls.iter().zip(1..).filter(|(pull, _)| !pull.closed).map(|(_, number)| number))
        {
            self.squash(number);
        }
    }

    fn follow_branches(&mut self) {
        let list = ["for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads"];
        let listing = self.pulls.iter().any(|pull| !pull.closed).then(|| self.git(&list)).flatten().unwrap_or_default();
        let heads: HashMap<_, _> = listing.lines().filter_map(|line| line.split_once(' ')).collect();
        for index in 0..self.pulls.len() {
            let pull = &self.pulls[index];
            if let Some(&commit) = heads.get(&*pull.head).filter(|it| !pull.closed && **it != pull.commit) {
                self.git(&["update-ref", &format!("refs/pull/{}/head", index + 1), commit]);
                self.pulls[index].commit = commit.to_owned();
            }
        }
    }

    fn git(&self, arguments: &[&str]) -> Option<String> {
        let identity = ["-c", "user.name=GitHub", "-c", "user.email=noreply@github.simulated.invalid"];
        let output = Command::new("git").arg("-C").arg(&self.git).args(identity).args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn commit(&self, branch: &str) -> Option<String> {
        self.git(&["rev-parse", "--verify", &format!("refs/heads/{branch}")])
    }
}
