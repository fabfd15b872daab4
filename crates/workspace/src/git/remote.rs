//! A repository elsewhere: how git signs in to it, and what can be asked of it without a mirror.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use git2::{BranchType, ErrorCode, Repository};
use secrecy::{ExposeSecret, SecretString};

use super::program::Git;
use crate::cache;
use crate::{Error, Result};

/// Gives a token just before it is used, since an App's lasts only an hour.
pub type TokenSource = Arc<dyn Fn() -> BoxFuture<'static, std::result::Result<SecretString, String>> + Send + Sync>;

#[derive(Clone)]
pub struct Remote {
    /// An absolute path, or any address that git understands.
    pub url: String,
    /// Otherwise the remote's default branch.
    pub branch: Option<String>,
    /// A GitHub token, for an HTTP remote.
    pub token: Option<TokenSource>,
}

impl Remote {
    /// The address without a user or password.
    pub fn shown(&self) -> String {
        let Some((scheme, rest)) = self.url.split_once("://") else { return self.url.clone() };
        let authority = rest.find('/').unwrap_or(rest.len());
        format!("{scheme}://{}", &rest[rest[..authority].rfind('@').map_or(0, |at| at + 1)..])
    }

    pub(super) fn is_local(&self) -> bool {
        Path::new(&self.url).is_absolute()
    }

    /// For a working copy, whose HEAD is only what its owner has checked out: the branch that its origin has as the
    /// default, or else `main`, `master` or the only one that does not start with `ours`.
    pub fn trunk(&self, ours: &str) -> Result<Option<String>> {
        let (path, unclear) = (Path::new(self.url.trim_start_matches("file://")), || Error::NoTrunk(self.url.clone()));
        let copy = match path.is_absolute().then(|| Repository::open(path)) {
            Some(Ok(copy)) if !copy.is_bare() => copy,
            // Such as another user's, which git may still be allowed to read.
            Some(Err(_)) if path.join(".git").exists() => return Err(unclear()),
            _ => return Ok(None),
        };
        let default = copy.find_reference("refs/remotes/origin/HEAD").and_then(|it| it.resolve()).ok();
        if let Some(name) = default.as_ref().and_then(|it| it.name().ok()?.strip_prefix("refs/remotes/origin/")) {
            return Ok(Some(name.to_owned()));
        }
        let branches = copy.branches(Some(BranchType::Local))?.flatten();
        let names = branches.filter_map(|(branch, _)| Some(branch.name().ok()?.to_owned()));
        let mut names: Vec<_> = names.filter(|name| !name.starts_with(ours)).collect();
        match ["main", "master"].into_iter().find(|usual| names.iter().any(|name| name == usual)) {
            None if names.len() > 1 => Err(unclear()),
            usual => Ok(usual.map(str::to_owned).or(names.pop())),
        }
    }

    /// A path with no repository at it.
    pub fn is_missing(&self) -> bool {
        self.is_local() && Repository::open(&self.url).is_err_and(|error| error.code() == ErrorCode::NotFound)
    }

    pub(super) async fn transport(&self, folder: &Path) -> Result<Git> {
        let mut git = Git::new(folder);
        if let Some(token) = &self.token {
            let token = token()
                .await
                .map_err(|detail| Error::Git { action: format!("sign in to {}", self.shown()), detail })?;
            let basic = BASE64_STANDARD.encode(format!("x-access-token:{}", token.expose_secret()));
            // Not an argument, which every user of the machine could read.
            git.0.env("NACHTWERK_HEADER", format!("Authorization: Basic {basic}"));
            // For this host alone, since submodules and large files may lie on others.
            let origin = self.shown().split('/').take(3).collect::<Vec<_>>().join("/");
            git.0.arg(format!("--config-env=http.{origin}/.extraHeader=NACHTWERK_HEADER"));
        }
        Ok(git)
    }

    pub(super) fn reference(&self) -> String {
        self.branch.as_ref().map_or("HEAD".to_owned(), |branch| format!("refs/heads/{branch}"))
    }

    /// Asks the remote for the base branch's commit and, unless its HEAD is detached, the branch's name.
    pub async fn head(&self) -> Result<(String, Option<String>)> {
        let (action, reference) = (format!("read {}", self.shown()), self.reference());
        let arguments = ["ls-remote", "--symref", "--", &self.url, &reference];
        let listing =
            self.transport(Path::new("/")).await?.run_within(Duration::from_mins(1), &action, &arguments).await?;
        let values: Vec<_> =
            listing.lines().filter_map(|line| line.strip_suffix(&reference)?.strip_suffix('\t')).collect();
        let commit = values.iter().find(|value| value.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let what = self.branch.as_ref().map_or("default branch".to_owned(), |branch| format!("branch `{branch}`"));
        let commit = commit.ok_or_else(|| Error::NoBase { repository: self.shown(), what })?;
        let default = values.iter().find_map(|value| value.strip_prefix("ref: refs/heads/")).map(str::to_owned);
        Ok((commit.to_string(), self.branch.clone().or(default)))
    }

    /// Makes `copy` a bare repository with the base branch. What was merged there goes when the branch moves here.
    pub async fn copy_to(&self, copy: &Path) -> Result<()> {
        let (commit, name) = self.head().await?;
        let (name, _lock) = (name.unwrap_or("main".into()), cache::lock(copy.with_extension("lock")).await?);
        let (branch, seen) = (format!("refs/heads/{name}"), format!("refs/copied/{name}"));
        if Repository::open_bare(copy).and_then(|it| it.refname_to_id(&seen)).is_ok_and(|id| id.to_string() == commit) {
            return Ok(());
        }
        let action = format!("copy {}", self.shown());
        Git::sealed(Path::new("/"))
            .run(&action, &["init", "-q", "--bare", "--template=", object_format(&commit), &copy.to_string_lossy()])
            .await?;
        Git::sealed(copy).run(&action, &["--git-dir=.", "symbolic-ref", "HEAD", &branch]).await?;
        let [branch, seen] = [branch, seen].map(|name| format!("+{}:{name}", self.reference()));
        let fetch = [
            "--git-dir=.",
            "fetch",
            "-q",
            "--atomic",
            "--no-tags",
            "--update-shallow",
            "--",
            &self.url,
            &branch,
            &seen,
        ];
        self.transport(copy).await?.run(&action, &fetch).await.map(drop)
    }

    /// The branches that start with `prefix`, each with its commit.
    pub async fn branches(&self, prefix: &str) -> Result<HashMap<String, String>> {
        let arguments = ["ls-remote", "--heads", "--", &self.url, &format!("refs/heads/{prefix}*")];
        let listing = self
            .transport(Path::new("/"))
            .await?
            .run_within(Duration::from_mins(1), &format!("read {}", self.shown()), &arguments)
            .await?;
        Ok(listing
            .lines()
            .filter_map(|line| line.split_once("\trefs/heads/"))
            .map(|(id, name)| (name.to_owned(), id.to_owned()))
            .collect())
    }
}

pub(super) fn object_format(commit: &str) -> &'static str {
    if commit.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" }
}
