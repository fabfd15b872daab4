//! Runs the `git` program so that it never asks, never hangs for ever, and never outlives the daemon.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use nachtwerk_core::text::clip;
use rustix::process::{Signal, kill_current_process_group, setsid};
use tokio::process::Command;

use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_mins(30);
const NOT_FOUND: u8 = 127;
/// Set when Nachtwerk is called from a git hook. They would point git at the caller's repository.
const INHERITED: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE"];

pub mod tether {
    /// The argument with which our own binary becomes the tether.
    pub const GIT: &str = "__git";

    pub use super::run_tethered as run;
}

/// Runs git in a new session, and kills it with all its helpers as soon as standard input closes.
pub fn run_tethered(arguments: &[OsString]) -> io::Result<ExitCode> {
    setsid()?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = kill_current_process_group(Signal::KILL);
    });
    Ok(match std::process::Command::new("git").args(arguments).stdin(Stdio::null()).status() {
        Ok(status) => ExitCode::from(status.code().unwrap_or(1) as u8),
        Err(_) => ExitCode::from(NOT_FOUND),
    })
}

pub(super) struct Git(pub Command);

impl Git {
    /// With the operator's git configuration, which holds their credentials and proxies.
    pub fn new(folder: &Path) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command.arg(tether::GIT).current_dir(folder).env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
        for name in INHERITED {
            command.env_remove(name);
        }
        command.args(["-c", "core.hooksPath=/dev/null", "-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=120"]);
        Self(command)
    }

    /// Without it, so that a checkout is the same on every machine and runs no filter.
    pub fn sealed(folder: &Path) -> Self {
        let mut git = Self::new(folder);
        git.0.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_ATTR_NOSYSTEM", "1");
        git.0.args(["-c", "core.attributesFile=/dev/null"]);
        git
    }

    /// Returns standard output. `action` completes "git cannot …".
    pub async fn run(self, action: &str, arguments: &[&str]) -> Result<String> {
        self.run_within(TIMEOUT, action, arguments).await
    }

    pub async fn run_within(mut self, limit: Duration, action: &str, arguments: &[&str]) -> Result<String> {
        let piped = self.0.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().map_err(Error::NoGit)?;
        let _tether = child.stdin.take();
        let failed = |detail| Error::Git { action: action.to_owned(), detail };
        let output = tokio::time::timeout(limit, child.wait_with_output()).await;
        let output = output
            .map_err(|_| failed(format!("it did not finish in {} seconds", limit.as_secs())))?
            .map_err(Error::NoGit)?;
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Some(code) if code == i32::from(NOT_FOUND) => Err(Error::NoGit(io::ErrorKind::NotFound.into())),
            _ => Err(failed(clip(String::from_utf8_lossy(&output.stderr).trim(), 1000))),
        }
    }
}
