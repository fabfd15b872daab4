//! The daemon's copy of a repository's base branch, and all traffic with its remote.
//!
//! A mirror holds that one branch and nothing else, so a checkout made from it can reveal no other work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use git2::{Oid, Repository};
use nachtwerk_core::Digest;

use super::Became;
use super::program::Git;
use super::remote::{Remote, object_format};
use crate::cache::{self, Slot};
use crate::{At, Error, Result, Site, blocking};

const MAX_READ: usize = 4 << 20;

#[derive(Clone)]
pub struct Mirror {
    pub(crate) site: Arc<Site>,
    remote: Remote,
    /// Holds the bare repository, and the shelves of base checkouts and set-up layers.
    pub(crate) folder: PathBuf,
}

impl Mirror {
    pub fn new(site: &Arc<Site>, remote: Remote) -> Self {
        let key = Digest::of(format!("{}\n{}", remote.shown(), remote.branch.as_deref().unwrap_or_default()));
        Self { site: site.clone(), folder: site.root().join("mirrors").join(key.short()), remote }
    }

    pub(crate) fn bare(&self) -> PathBuf {
        self.folder.join("git")
    }

    fn has(&self, commit: &str) -> bool {
        Repository::open_bare(self.bare()).is_ok_and(|repository| {
            Oid::from_str_ext(commit, repository.object_format()).and_then(|id| repository.find_commit(id)).is_ok()
        })
    }

    /// Fetches the base branch, unless the mirror has `commit` already.
    pub(crate) async fn ensure(&self, commit: &str) -> Result<()> {
        if self.has(commit) {
            return Ok(());
        }
        let _lock = cache::lock(self.folder.join("lock")).await?;
        let init = ["init", "--quiet", "--bare", "--template=", "--initial-branch=base", object_format(commit), "git"];
        // Under our lock, a lock of git's can only be a dead fetch's.
        for stale in ["refs/heads/base.lock", "config.lock", "HEAD.lock", "shallow.lock", "packed-refs.lock"] {
            let _ = std::fs::remove_file(self.bare().join(stale));
        }
        Git::sealed(&self.folder).run("create a mirror", &init).await?;
        let (action, refspec) =
            (format!("fetch {}", self.remote.shown()), format!("+{}:refs/heads/base", self.remote.reference()));
        let mut git = self.remote.transport(&self.bare()).await?;
        // Objects arrive as one synced pack, so having a commit means having all of it.
        git.0.args(["-c", "fetch.unpackLimit=1", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"]);
        git.0.args(["--git-dir=.", "fetch", "--quiet", "--no-tags", "--update-shallow", "--no-write-fetch-head"]);
        git.run(&action, &["--", &self.remote.url, &refspec]).await?;
        let what = format!("commit {commit} on its base branch any more (cancel the feature and retry it)");
        if self.has(commit) { Ok(()) } else { Err(Error::NoBase { repository: self.remote.shown(), what }) }
    }

    async fn look<T: Send + 'static>(
        &self,
        commit: &str,
        at: impl FnOnce(&Repository, Oid) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ensure(commit).await?;
        let (bare, commit) = (self.bare(), commit.to_owned());
        blocking(move || {
            let repository = Repository::open_bare(bare)?;
            at(&repository, Oid::from_str_ext(&commit, repository.object_format())?)
        })
        .await
    }

    /// The files of `commit` that are `wanted`, without a checkout. Each is cut after `MAX_READ` bytes.
    pub async fn files(
        &self,
        commit: &str,
        wanted: impl Fn(&Path) -> bool + Send + 'static,
    ) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
        self.look(commit, move |repository, commit| {
            let all = super::changes(repository, None, &repository.find_commit(commit)?.tree()?)?;
            let read = |(path, became): (PathBuf, _)| match became {
                Became::Leaf(id, _) if wanted(&path) => {
                    let blob = repository.find_blob(id).ok()?;
                    Some((path, blob.content()[..blob.size().min(MAX_READ)].to_vec()))
                }
                _ => None,
            };
            Ok(all.into_iter().filter_map(read).collect())
        })
        .await
    }

    /// For each of `commits`, whether it is in the history of `head`.
    pub async fn has_merged(&self, head: &str, commits: Vec<String>) -> Result<Vec<bool>> {
        self.look(head, move |repository, head| {
            let is_merged = |commit: &String| {
                let commit = Oid::from_str_ext(commit, repository.object_format());
                commit.is_ok_and(|commit| commit == head || repository.graph_descendant_of(head, commit) == Ok(true))
            };
            Ok(commits.iter().map(is_merged).collect())
        })
        .await
    }

    /// Goes as far as the remote's check of who may push, and changes nothing there.
    pub async fn try_push(&self, commit: &str, branch: &str) -> Result<()> {
        self.ensure(commit).await?;
        let arguments = [
            "--git-dir=.",
            "push",
            "--dry-run",
            "--quiet",
            "--",
            &self.remote.url,
            &format!("{commit}:refs/heads/{branch}"),
        ];
        if self.remote.is_local() {
            // On a path, git would find out only when it writes.
            let objects = Repository::open(&self.remote.url)?.commondir().join("objects");
            rustix::fs::access(&objects, rustix::fs::Access::WRITE_OK).at(&objects)?;
        }
        self.remote
            .transport(&self.bare())
            .await?
            .run(&format!("push to {}", self.remote.shown()), &arguments)
            .await
            .map(drop)
    }

    /// A checkout of `commit`, which is also the branch `base`, with its history and no remote.
    pub(crate) async fn checkout(&self, commit: &str) -> Result<Slot> {
        let mut slot = Slot::take(&self.folder.join("bases"), &commit[..16]).await?;
        if slot.is_empty() {
            let scratch = self.site.scratch()?;
            let folder = scratch.path().join("checkout");
            let mut clone = Git::sealed(scratch.path());
            clone.0.args(["clone", "--quiet", "--no-checkout", "--template="]);
            // An overlay shows other inode numbers, which must not make git read every file again.
            for setting in
                ["core.checkStat=minimal", "core.trustctime=false", "core.logAllRefUpdates=false", "index.version=2"]
            {
                clone.0.args(["--config", setting]);
            }
            clone
                .0
                .args(["--config", "user.name=Nachtwerk", "--config", "user.email=nachtwerk@localhost"])
                .arg(self.bare());
            let lock = cache::lock(self.folder.join("lock")).await?;
            clone.run("check out the base", &["checkout"]).await?;
            drop(lock);
            let check_out = ["-c", "checkout.workers=0", "checkout", "--quiet", "--force", "--detach", commit];
            for arguments in [&check_out[..], &["branch", "--force", "base", commit], &["remote", "remove", "origin"]] {
                Git::sealed(&folder).run("check out the base", arguments).await?;
            }
            super::extras::fetch(&self.remote, &folder, &self.folder.join("lfs")).await?;
            slot.fill(&folder).await?;
        }
        Ok(slot)
    }

    /// Git for a repository that borrows the mirror's objects.
    async fn borrower(&self, folder: &Path) -> Result<Git> {
        if self.bare().join("shallow").exists() {
            std::fs::copy(self.bare().join("shallow"), folder.join("shallow")).at(folder)?;
        }
        self.remote.transport(folder).await
    }

    pub(crate) async fn fetch_into(&self, folder: &Path, theirs: &str, ours: &str) -> Result<()> {
        let (action, refspec) = (format!("fetch {theirs} of {}", self.remote.shown()), format!("+{theirs}:{ours}"));
        let arguments =
            ["--git-dir=.", "fetch", "--quiet", "--no-tags", "--no-auto-gc", "--", &self.remote.url, &refspec];
        self.borrower(folder).await?.run(&action, &arguments).await.map(drop)
    }

    pub(crate) async fn push(&self, from: &Path, commit: &str, branch: &str, head: Option<&str>) -> Result<()> {
        let (lease, refspec) = (
            format!("--force-with-lease=refs/heads/{branch}:{}", head.unwrap_or_default()),
            format!("{commit}:refs/heads/{branch}"),
        );
        let arguments =
            ["--git-dir=.", "push", "--quiet", "--no-follow-tags", &lease, "--", &self.remote.url, &refspec];
        match self.borrower(from).await?.run(&format!("push to {}", self.remote.shown()), &arguments).await {
            Err(Error::Git { detail, .. }) if detail.contains("(stale info)") && head.is_some() => {
                Err(Error::BranchMoved(branch.to_owned()))
            }
            Err(Error::Git { detail, .. }) if detail.contains("rejected]") => {
                let detail =
                    if detail.contains("(stale info)") { "it exists with other commits".into() } else { detail };
                Err(Error::PushRefused { branch: branch.to_owned(), detail })
            }
            other => other.map(drop),
        }
    }
}
