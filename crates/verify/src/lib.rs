//! Evidence: the daemon itself builds a commit, runs the project's checks on it, and runs the holdouts against it.
//!
//! Each of them gets a fresh sandbox, laid out from the commit's git objects. Nothing that a builder left outside
//! its commit is there, and nothing that one check writes reaches the next.

mod holdout;
pub mod product;

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use nachtwerk_core::artifact::{CheckResult, CriterionResult, Holdout, TestReport, Word};
use nachtwerk_core::text::clip;
use nachtwerk_workspace::sandbox::{Command, Mounts, Output, Remains, Sandbox};
use nachtwerk_workspace::{Environment, Result, Stack, Workspace};
use tokio::time::Instant;

use holdout::Subject;

/// In a verification's log, everything from this line on may quote holdouts.
pub const HOLDOUT_PART: &str = "\n=== holdouts ===\n";
const MAX_FAILURE: usize = 16_000;

/// How a project is built, checked and started.
#[derive(Clone, Debug)]
pub struct Commands {
    pub build: Option<String>,
    pub checks: Vec<String>,
    /// Starts the product's server on `$PORT`.
    pub serve: Option<String>,
    /// For each holdout script.
    pub holdout_time: Duration,
}

pub struct Verifier<'a> {
    pub workspace: &'a Arc<Workspace>,
    pub environment: &'a Environment,
    pub commands: &'a Commands,
    pub deadline: Instant,
}

/// The checks that have run so far.
#[derive(Default)]
struct Record {
    checks: Vec<CheckResult>,
    log: String,
}

impl Record {
    fn add(&mut self, command: &str, output: &Output) -> bool {
        let _ = writeln!(self.log, "$ {command}\n{}\n[it {}]", clip(output.text.trim_end(), 100_000), output.ending());
        let kept = if output.passed() { String::new() } else { clip(&output.text, MAX_FAILURE) };
        self.checks.push(CheckResult { command: command.to_owned(), exit_code: output.code(), output: kept });
        output.passed()
    }
}

impl Verifier<'_> {
    /// Returns the report, and a log for the operator.
    pub async fn verify(&self, commit: &str, holdouts: &[Holdout]) -> Result<(TestReport, String)> {
        let mut record = Record::default();
        let mut built = self.build(commit, &mut record).await?;
        if let Some(stack) = built.clone() {
            for check in &self.commands.checks {
                if !record.add(check, &self.run(&stack, check).await?.0) {
                    built = None;
                }
            }
        }
        let Record { checks, mut log } = record;
        let mut criteria: Vec<CriterionResult> = Vec::new();
        for holdout in holdouts {
            let bench = self.bench(holdout).await?;
            log.push_str(HOLDOUT_PART);
            for (id, path) in holdout.scripts() {
                // Each run tells the builder a little, so none is spent on a commit that fails in the open.
                let mut result = Word::NotRun;
                if let Some(stack) = &built {
                    let trial = self.trial(&bench, path, Subject::Built(stack)).await?;
                    result = trial.word;
                    let _ = writeln!(log, "{path}: {result}\n{}", clip(trial.output.trim_end(), 4000));
                }
                match criteria.iter_mut().find(|criterion| criterion.id == id) {
                    Some(criterion) if criterion.result == Word::Passed => criterion.result = result,
                    Some(_) => {}
                    None => criteria.push(CriterionResult { id: id.to_owned(), result }),
                }
            }
        }
        let has_evidence = !self.commands.checks.is_empty() || !criteria.is_empty();
        let passed =
            has_evidence && built.is_some() && criteria.iter().all(|criterion| criterion.result == Word::Passed);
        Ok((TestReport { commit: commit.to_owned(), passed, checks, criteria }, log))
    }

    /// What is wrong with a holdout that does not fail both on base and on a null product; nothing if it does.
    pub async fn prove_red(&self, holdout: &Holdout) -> Result<Vec<String>> {
        let base = self.build(&self.workspace.base(), &mut Record::default()).await?;
        let bench = self.bench(holdout).await?;
        let mut wrong = Vec::new();
        for (_, path) in holdout.scripts() {
            // A base that cannot be built has none of the new behaviour.
            for subject in std::iter::once(Subject::Null).chain(base.as_ref().map(Subject::Built)) {
                let trial = self.trial(&bench, path, subject).await?;
                let why = match (trial.word, subject) {
                    (Word::Broken, _) => "never calls the product; use `product CMD…` or $PRODUCT_URL",
                    (Word::Timeout, _) => "runs out of time instead of failing",
                    (Word::Passed, Subject::Null) => {
                        "passes on a product that prints nothing and always succeeds, so it observes nothing"
                    }
                    (Word::Passed, _) => "passes on base, before the feature exists, so it does not test what is new",
                    _ => continue,
                };
                wrong.push(format!("`{path}` {why}. Its output:\n{}", clip(trial.output.trim_end(), 2000)));
                break;
            }
        }
        Ok(wrong)
    }

    /// The commit with its dependencies and its build; None if either failed.
    async fn build(&self, commit: &str, record: &mut Record) -> Result<Option<Stack>> {
        let stack = self.workspace.stack(commit, self.environment).await?;
        if let (Some(output), Some(setup)) = (&stack.failed_setup, &self.environment.setup) {
            record.add(setup, output);
            return Ok(None);
        }
        let Some(build) = &self.commands.build else { return Ok(Some(stack)) };
        let (output, remains) = self.run(&stack, build).await?;
        Ok(record.add(build, &output).then(|| stack.with(remains)))
    }

    async fn run(&self, stack: &Stack, command: &str) -> Result<(Output, Remains)> {
        Sandbox::once(
            self.workspace.site(),
            self.environment,
            Mounts::of(stack),
            Command::shell(command),
            self.deadline,
        )
        .await
    }
}
