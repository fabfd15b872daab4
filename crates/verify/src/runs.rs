//! Building a tree and running one check on it, each at most once.
//!
//! A result is remembered under all that it depends on. So base's baseline is taken once, and a builder cannot
//! hand in the same tree until a flaky test happens to pass.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{CheckResult, Evidence, Finding};
use nachtwerk_core::text::clip;
use nachtwerk_formats::report::{self, Coverage, Tests};
use nachtwerk_workspace::sandbox::{Command, IN, Mounts, OUT, Output, Remains, Sandbox};
use nachtwerk_workspace::{Folder, Result, Stack, blocking};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::{Check, REPORT_VARIABLE, Verifier};

const MAX_OUTPUT: usize = 100_000;

/// Where results outlast a step. Losing one costs only time.
pub trait Results: Sync {
    fn recall(&self, key: Digest) -> BoxFuture<'_, Option<Vec<u8>>>;
    fn keep(&self, key: Digest, result: Vec<u8>) -> BoxFuture<'_, ()>;
}

impl dyn Results + '_ {
    /// A result that cannot be read counts as not known.
    pub async fn known<T: DeserializeOwned>(&self, key: &Digest) -> Option<T> {
        serde_json::from_slice(&self.recall(key.clone()).await?).ok()
    }

    pub fn remember(&self, key: Digest, result: &impl Serialize) -> BoxFuture<'_, ()> {
        self.keep(key, serde_json::to_vec(result).expect("a result is plain data"))
    }
}

type Built = std::result::Result<Stack, CheckResult>;

/// The builds of a run's own commits, for as long as its workspace lives.
#[derive(Default)]
pub struct Builds(std::sync::Mutex<HashMap<Digest, Arc<OnceCell<Built>>>>);

/// A commit or a variant of one, built when that is first needed.
pub struct Tree {
    pub commit: String,
    /// The commit whose dependencies it has.
    installed: String,
    /// All that its build depends on.
    pub key: Digest,
    built: Arc<OnceCell<Built>>,
}

/// What one check did on one tree.
#[derive(Default, Serialize, Deserialize)]
pub struct CheckRun {
    pub exit_code: Option<i32>,
    pub output: String,
    /// Why there is no report, where one was due.
    pub unreadable: Option<String>,
    pub tests: Tests,
    pub findings: Vec<Finding>,
    pub coverage: Coverage,
}

impl CheckRun {
    pub fn exited_cleanly(&self) -> bool {
        self.exit_code == Some(0)
    }
}

fn failure(command: &str, output: &Output, root: &str) -> CheckResult {
    let mut findings = report::diagnostics(&output.text, root);
    findings.truncate(crate::gates::MAX_FINDINGS);
    CheckResult {
        command: command.to_owned(),
        exit_code: output.code(),
        findings,
        output: output.text.clone(),
        ..CheckResult::default()
    }
}

impl Verifier<'_> {
    pub(crate) async fn tree(&self, commit: &str, installed: &str) -> Result<Tree> {
        let trees = (self.workspace.tree(commit).await?, self.workspace.tree(installed).await?);
        let key = Digest::of(format!("{:?}", (trees, self.environment, &self.commands.build)));
        let built = match commit == installed {
            true => self.builds.0.lock().expect("no holder panics").entry(key.clone()).or_default().clone(),
            false => Arc::default(),
        };
        let has_failed = matches!(built.get(), Some(Err(_)));
        let built = if has_failed && self.retries_failures { Arc::default() } else { built };
        Ok(Tree { commit: commit.to_owned(), installed: installed.to_owned(), key, built })
    }

    pub(crate) async fn base(&self) -> Result<Tree> {
        self.tree(&self.workspace.base(), &self.workspace.base()).await
    }

    /// The tree with its dependencies and its build, or the one of the two that failed.
    pub(crate) async fn built<'t>(&self, tree: &'t Tree) -> Result<&'t Built> {
        let build = async || {
            let stack = self.workspace.stack_as(&tree.commit, &tree.installed, self.environment).await?;
            if let (Some(output), Some(setup)) = (&stack.failed_setup, &self.environment.setup) {
                self.log_run(setup, tree, output);
                return Ok(Err(failure(setup, output, &self.environment.working_folder())));
            }
            let Some(build) = &self.commands.build else { return Ok(Ok(stack)) };
            let (site, command) = (self.workspace.site(), Command::shell(build));
            let (output, remains) =
                Sandbox::once(site, &self.environment.without_services(), Mounts::of(&stack), command, self.deadline)
                    .await?;
            self.log_run(build, tree, &output);
            Ok(if output.passed() {
                Ok(stack.with(remains))
            } else {
                Err(failure(build, &output, &self.environment.working_folder()))
            })
        };
        tree.built.get_or_try_init(build).await
    }

    pub(crate) async fn build_failure(&self, tree: &Tree) -> Result<Option<CheckResult>> {
        if self.results.recall(tree.key.clone()).await.is_some() {
            return Ok(None);
        }
        let failure = self.built(tree).await?.as_ref().err().cloned();
        if failure.is_none() {
            self.results.keep(tree.key.clone(), Vec::new()).await;
        }
        Ok(failure)
    }

    /// The output of the project's build, if it fails on base.
    pub async fn broken_base(&self) -> Result<Option<String>> {
        if self.commands.build.is_none() {
            return Ok(None);
        }
        Ok(self
            .build_failure(&self.base().await?)
            .await?
            .map(|failure| format!("`{}`: {}", failure.command, clip(&failure.output, 1200))))
    }

    pub(crate) async fn run(&self, check: &Check, tree: &Tree) -> Result<CheckRun> {
        self.run_again(check, tree, 0, self.deadline).await
    }

    /// Each `repeat` is a run of its own.
    pub(crate) async fn run_again(
        &self,
        check: &Check,
        tree: &Tree,
        repeat: usize,
        deadline: Instant,
    ) -> Result<CheckRun> {
        let against = if check.evidence == Evidence::Mutation { self.workspace.base() } else { String::new() };
        let key = Digest::of(format!("{:?}", (&tree.key, &check.run, check.evidence, &check.report, repeat, against)));
        let known = self.results.known::<CheckRun>(&key).await;
        if let Some(run) = known.filter(|run| run.exited_cleanly() || !self.retries_failures) {
            self.note(false, &format!("$ {}\n[on {}: known from an earlier run]\n", check.run, self.name(tree)));
            return Ok(run);
        }
        let stack = match self.built(tree).await? {
            Ok(stack) => stack,
            Err(failed) => {
                return Ok(CheckRun {
                    unreadable: Some("the build failed".into()),
                    output: failed.output.clone(),
                    ..CheckRun::default()
                });
            }
        };
        let (output, remains) = self.execute(check, tree, stack, deadline).await?;
        self.log_run(&check.run, tree, &output);
        let (evidence, root) = (check.evidence, self.environment.working_folder());
        let run = blocking(move || read(evidence, &output, &remains, &root)).await;
        // A missing tool or report and a timeout may be the machine's doing, and must not outlive their cause.
        if run.unreadable.is_none() && !matches!(run.exit_code, None | Some(126..)) {
            self.results.remember(key, &run).await;
        }
        Ok(run)
    }

    async fn execute(&self, check: &Check, tree: &Tree, stack: &Stack, deadline: Instant) -> Result<(Output, Remains)> {
        let inputs = self.workspace.site().scratch()?;
        let mut command =
            Command { env: vec![(REPORT_VARIABLE.into(), format!("{OUT}/report"))], ..Command::shell(&check.run) };
        // Without this, Jest's report leaves out a file that cannot be loaded.
        command.env.push(("JEST_JUNIT_REPORT_TEST_SUITE_ERRORS".into(), "true".into()));
        if check.evidence == Evidence::Mutation {
            inputs.write(
                "changes.diff",
                self.workspace.diff(&self.workspace.base(), &tree.commit, false).await?,
                0o644,
            )?;
            command.env.push(("NACHTWERK_DIFF".into(), format!("{IN}/changes.diff")));
        }
        let sandbox = Sandbox::start(
            self.workspace.site(),
            self.environment,
            Mounts { inputs: Some(&inputs), ..Mounts::of(stack) },
        )
        .await?;
        let tool =
            |argv: &[&str]| Command { argv: argv.iter().map(|word| word.to_string()).collect(), ..Command::default() };
        // A report that was committed, or left by set-up, must not pass for a new one.
        if let Some(path) = &check.report {
            let removed = sandbox.run(tool(&["/bin/rm", "-f", "--", path]), deadline).await?;
            if !removed.passed() {
                return Ok((removed, sandbox.close().await));
            }
        }
        let output = sandbox.run(command, deadline).await?;
        if let Some(path) = &check.report {
            sandbox.run(tool(&["/bin/cp", "-P", "--", path, &format!("{OUT}/report")]), deadline).await?;
        }
        Ok((output, sandbox.close().await))
    }

    fn name(&self, tree: &Tree) -> String {
        match &tree.installed {
            installed if *installed != tree.commit => format!("a variant of {}", &installed[..12]),
            installed if *installed == self.workspace.base() => "base".to_owned(),
            installed => installed[..12].to_owned(),
        }
    }

    fn log_run(&self, command: &str, tree: &Tree, output: &Output) {
        let text = clip(output.text.trim_end(), if tree.commit == tree.installed { MAX_OUTPUT } else { 2000 });
        self.note(false, &format!("$ {command}\n{text}\n[on {}: it {}]\n", self.name(tree), output.ending()));
    }
}

fn read(evidence: Evidence, output: &Output, remains: &Remains, root: &str) -> CheckRun {
    let mut run = CheckRun { exit_code: output.code(), output: clip(&output.text, 4000), ..CheckRun::default() };
    if matches!(evidence, Evidence::ExitCode | Evidence::Lint | Evidence::Mutation) {
        run.findings = report::diagnostics(&output.text, root);
        let may_hide_one = evidence == Evidence::Lint && output.is_cut() && !output.passed();
        run.unreadable =
            may_hide_one.then(|| "its output is too long to compare with base's; have it write SARIF".into());
        return run;
    }
    let parse = |report: Vec<u8>| match evidence {
        Evidence::Sarif => report::sarif(&report, root).map(|findings| run.findings = findings),
        Evidence::Coverage => report::coverage(&report, root).map(|coverage| run.coverage = coverage),
        _ => report::tests(&report).map(|tests| run.tests = tests),
    };
    run.unreadable =
        match Folder::open(&remains.outputs()).and_then(|out| out.read("report", report::MAX_SIZE)).map(parse) {
            _ if output.exit.is_none() => Some("it ran out of time".into()),
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(format!("its report cannot be read: {error}")),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Some("it wrote no report".into()),
            Err(error) => Some(format!("its report cannot be read: {error}")),
        };
    run
}
