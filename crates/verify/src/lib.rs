//! Evidence: the daemon itself builds a commit, runs the project's checks on it, and runs the holdouts against it.
//!
//! Each of them gets a fresh sandbox, laid out from git objects. Nothing that a builder left outside its commit is
//! there, and nothing that one check writes reaches the next. Missing evidence is never a pass.

mod changes;
mod gates;
mod holdout;
mod paths;
pub mod product;
mod red;
mod rehearsal;
mod runs;
mod suite;
mod trial;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use globset::GlobSet;
use nachtwerk_core::artifact::{
    Consent, CriterionKind, CriterionResult, Evidence, Finding, Holdout, Kinds, Red, Spec, TaskPlan, TestReport, Word,
};
use nachtwerk_workspace::{Environment, Result, Workspace};
use tokio::time::Instant;

use changes::Changes;
pub use holdout::Proof;
pub use paths::{Paths, globs, is_instruction};
pub use runs::{Builds, Results};

/// In a verification's log, everything from this line on may quote holdouts.
pub const HOLDOUT_PART: &str = "\n=== holdouts ===\n";
/// Where a check writes its report, unless its gate names another place.
pub const REPORT_VARIABLE: &str = "NACHTWERK_REPORT";

/// How a project is built, checked and started.
#[derive(Clone, Debug)]
pub struct Commands {
    pub build: Option<String>,
    pub checks: Vec<Check>,
    /// Starts the product's server on `$PORT`.
    pub serve: Option<String>,
    pub paths: Paths,
    pub max_changed_files: usize,
    /// For each holdout script.
    pub holdout_time: Duration,
    /// How often each holdout must pass.
    pub holdout_runs: usize,
    /// For undoing hunks, to see the builder's tests fail.
    pub red_time: Duration,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub run: String,
    pub evidence: Evidence,
    /// A path in the project.
    pub report: Option<String>,
    /// For coverage, in percent.
    pub min: u8,
    /// For coverage: files that no test can run.
    pub exclude: GlobSet,
}

/// What a commit is held to.
pub struct Claim<'a> {
    pub commit: &'a str,
    pub spec: Option<&'a Spec>,
    /// None if no plan or holdout says which criteria are new.
    pub kinds: Option<&'a Kinds>,
    pub plan: Option<&'a TaskPlan>,
    pub example: Option<&'a str>,
    pub holdouts: &'a [Holdout],
    /// Humans' answers about changes, by each change's key.
    pub consents: &'a BTreeMap<String, bool>,
}

pub struct Verifier<'a> {
    pub workspace: &'a Arc<Workspace>,
    pub environment: &'a Environment,
    pub commands: &'a Commands,
    pub results: &'a dyn Results,
    pub builds: &'a Builds,
    pub deadline: Instant,
    /// A human has asked for another try, perhaps after mending the machine, so a failure is not taken from memory.
    pub retries_failures: bool,
    /// For the operator: what is open, and what may quote holdouts.
    pub log: Mutex<[String; 2]>,
}

impl Verifier<'_> {
    /// The report has `passed` set even if some of its changes still lack consent; the caller must ask for that.
    pub async fn verify(&self, claim: &Claim<'_>) -> Result<TestReport> {
        let mut report =
            TestReport { commit: claim.commit.to_owned(), base: self.workspace.base(), ..TestReport::default() };
        let criterion = |id: &String| CriterionResult {
            kind: claim.kinds.and_then(|kinds| kinds.get(id).copied()).unwrap_or_default(),
            result: if claim.holdouts.iter().flat_map(Holdout::scripts).any(|(of, _)| of == id) {
                Word::NotRun
            } else {
                Word::NotChecked
            },
            tasks: claim
                .plan
                .iter()
                .flat_map(|plan| &plan.tasks)
                .filter(|task| task.criteria.contains(id))
                .map(|task| task.id.clone())
                .collect(),
            ..CriterionResult::unchecked(id)
        };
        report.criteria = claim.spec.iter().flat_map(|spec| &spec.criteria).map(|it| criterion(&it.id)).collect();

        report.base_is_broken = self.broken_base().await?.is_some();
        let mut changes = Changes::examine(self, claim, &mut report).await?;
        if report.findings.is_empty() {
            self.check(claim, &mut changes, &mut report).await?;
        }
        report.changes = changes.into_listed();
        let refused = report.changes.iter().filter(|change| change.consent == Consent::Rejected);
        report
            .findings
            .extend(refused.map(|change| Finding::new(format!("{change}, and a human has rejected that; undo it"))));
        // Each run of a holdout tells the builder a little, so none is spent on a commit that fails in the open.
        if is_clean(&report) {
            self.judge(claim, &mut report).await?;
        }
        if self.commands.checks.is_empty()
            && report.criteria.iter().all(|criterion| criterion.result == Word::NotChecked)
        {
            report.findings.push(Finding::new("nothing was checked: there is neither a check nor a holdout"));
        }
        report.passed =
            is_clean(&report) && report.criteria.iter().all(|it| matches!(it.result, Word::Passed | Word::NotChecked));
        Ok(report)
    }

    async fn check(&self, claim: &Claim<'_>, changes: &mut Changes<'_>, report: &mut TestReport) -> Result<()> {
        let tree = self.tree(claim.commit, claim.commit).await?;
        if let Some(failure) = self.build_failure(&tree).await? {
            report.checks.push(failure);
            return Ok(());
        }
        let mut added = Vec::new();
        for check in &self.commands.checks {
            report.checks.push(match check.evidence {
                Evidence::Tests => {
                    let (result, new) = self.suite(check, &tree, changes).await?;
                    added.push((check, new));
                    result
                }
                _ => self.gate(check, &tree, changes).await?,
            });
        }
        if is_clean(report) {
            let tests = self.see_red(&tree, changes, added).await?;
            changes.count_successors(
                tests.iter().filter(|test| matches!(test.red, Red::GreenOnBase | Red::Unproven)).count(),
            );
            let has_new = claim.kinds.is_some() && report.criteria.iter().any(|it| it.kind == CriterionKind::New);
            red::enter(tests, has_new, report);
        }
        Ok(())
    }

    fn note(&self, private: bool, text: &str) {
        const MAX_LOG: usize = 1 << 20;
        let log = &mut self.log.lock().expect("no holder panics")[usize::from(private)];
        if log.len() < MAX_LOG {
            *log += text;
        }
    }

    pub fn note_privately(&self, text: &str) {
        self.note(true, text);
    }

    pub fn into_log(self) -> String {
        let [open, private] = self.log.into_inner().expect("no holder panics");
        if private.is_empty() { open } else { open + HOLDOUT_PART + &private }
    }
}

fn is_clean(report: &TestReport) -> bool {
    report.findings.is_empty() && report.checks.iter().all(|check| check.passed)
}
