//! Where steps work: git mirrors, overlay workspaces, commits made by the daemon, and the sandbox.
//!
//! Two rules hold throughout. Git never runs on a folder that a sandbox could write, and whatever a sandbox wrote
//! is read only through [`Folder`], which follows no link.

mod cache;
mod folder;
mod foreign;
mod git;
mod proxy;
mod registries;
pub mod sandbox;
mod setup;
mod site;
mod variants;
mod workspace;

use std::io;
use std::path::{Path, PathBuf};

use nachtwerk_core::run::{Halt, Stop};

pub use folder::{Entry, Folder};
pub use foreign::TakenOver;
pub use git::{Mirror, Remote, TokenSource, tether};
pub use proxy::{Proxy, REGISTRIES, allows};
pub use setup::{Environment, Stack};
pub use site::{Scratch, Site, random_hex};
pub use variants::{Changed, Hunk};
pub use workspace::{Commit, Workspace};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {source}; check its permissions and the free space on its disk", path.display())]
    Disk { path: PathBuf, source: io::Error },
    #[error("cannot run git: {0}; install git and put it on the PATH")]
    NoGit(io::Error),
    #[error(
        "git cannot {action}: {detail}\nCheck the repository's address (for a path, its top folder) and this user's access to it"
    )]
    Git { action: String, detail: String },
    #[error("the repository keeps files in LFS; install git-lfs")]
    NoLfs,
    #[error("{repository} has no {what}; name an existing base branch, with at least one commit")]
    NoBase { repository: String, what: String },
    #[error(
        "it is unclear which branch of the working copy {0} to start from; name it as `base`, or with `init --base`"
    )]
    NoTrunk(String),
    #[error("the base branch has no folder `{}`; correct `folder`", .0.display())]
    NoFolder(PathBuf),
    #[error(
        "the remote refused the branch {branch}: {detail}; let this user write there, change the rule that forbids the push, or delete the branch there if it is stale"
    )]
    PushRefused { branch: String, detail: String },
    #[error("someone has pushed to {0} in the meantime; the work starts again from there")]
    BranchMoved(String),
    #[error("git objects cannot be read or written: {0}; if this lasts, remove Nachtwerk's cache folder")]
    Objects(#[from] git2::Error),
    /// The fault lies with whoever wrote the files.
    #[error("{0}")]
    Uncommittable(String),
    #[error("the sandbox failed: {0}")]
    Sandbox(String),
    #[error("the set-up command `{command}` {ending}; mend it, or the toolchains and hosts that it needs:\n{output}")]
    Setup { command: String, ending: String, output: String },
    #[error("set-up failed, and {0} could not be reached; check this machine's network")]
    Registry(String),
    #[error("the toolchain folder {} {why}", path.display())]
    Toolchain { path: PathBuf, why: String },
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        let cause = error.to_string();
        match error {
            Error::Uncommittable(_) => Halt::Stop(Stop::Failed(cause)),
            Error::Disk { .. }
            | Error::Git { .. }
            | Error::Objects(_)
            | Error::Sandbox(_)
            | Error::Registry(_)
            | Error::BranchMoved(_) => Halt::fault(cause),
            _ => Halt::Stop(Stop::Environment(cause)),
        }
    }
}

/// Names the path that an I/O error is about.
pub trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Disk { path: path.as_ref().to_owned(), source: source.into() })
    }
}

/// Runs disk work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down and will drop this future too.
        Err(_) => std::future::pending().await,
    }
}
