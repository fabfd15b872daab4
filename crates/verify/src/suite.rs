//! Judges a test suite's report against base's.
//!
//! Every test that passed on base must still run and pass, in its new version and in base's. A test that failed
//! there may go on failing, and one that base itself cannot decide is set aside. The result is never run twice.

use std::collections::{BTreeMap, BTreeSet};

use nachtwerk_core::artifact::{CheckResult, Finding, How};
use nachtwerk_core::text::{clip, line};
use nachtwerk_formats::report::{self, Status, Test};
use nachtwerk_workspace::Result;
use nachtwerk_workspace::sandbox::PROJECT;

use crate::changes::{Changes, names_test};
use crate::gates::conclude;
use crate::runs::{CheckRun, Tree};
use crate::{Check, Verifier};

/// How often base runs once a test is in doubt. Three runs notice a test that fails one time in ten only 27% of the time.
const BASE_RUNS: usize = 3;
/// Lines of a stack trace that are not about the project.
const NOISE: [&str; 5] = ["node_modules/", "node:internal", "-packages/", "importlib", "/rustc/"];

/// Tests can share an id, so each id is counted.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub passed: usize,
    pub failed: usize,
    errors: usize,
    skipped: usize,
}

pub struct Tallies<'a>(pub BTreeMap<&'a str, Tally>);

impl Tally {
    pub fn broken(self) -> usize {
        self.failed + self.errors
    }
}

impl<'a> Tallies<'a> {
    pub fn of(run: &'a CheckRun) -> Self {
        let mut tallies = BTreeMap::<_, Tally>::new();
        for test in &run.tests.0 {
            let tally = tallies.entry(test.id.as_str()).or_default();
            *match test.status {
                Status::Passed if test.is_file() => continue,
                Status::Passed => &mut tally.passed,
                Status::Failed => &mut tally.failed,
                Status::Error => &mut tally.errors,
                Status::Skipped => &mut tally.skipped,
            } += 1;
        }
        Self(tallies)
    }

    fn get(&self, id: &str) -> Tally {
        self.0.get(id).copied().unwrap_or_default()
    }
}

fn finding(test: &Test) -> Finding {
    let own: Vec<_> = test.message.lines().filter(|line| !NOISE.iter().any(|noise| line.contains(noise))).collect();
    let (file, number) = report::origin(&own, PROJECT).unzip();
    Finding { file, line: number, message: format!("`{}` failed: {}", test.id, line(&clip(&own.join("\n"), 600), 700)) }
}

impl Verifier<'_> {
    /// Also returns the ids of the tests that are new and pass.
    pub(crate) async fn suite(
        &self,
        check: &Check,
        tree: &Tree,
        changes: &mut Changes<'_>,
    ) -> Result<(CheckResult, Vec<String>)> {
        let run = self.run(check, tree).await?;
        if run.unreadable.is_some() {
            return Ok((conclude(check, &run, false, Vec::new()), Vec::new()));
        }
        let base_tree = self.base().await?;
        let base = self.run(check, &base_tree).await?;
        let mut judged = match changes.judged().await?.filter(|_| base.unreadable.is_none()) {
            Some(judged) => Some(self.run(check, judged).await?),
            None => None,
        };
        // Where no report can say which old tests still hold, each changed file of them needs consent.
        if base.unreadable.is_some() {
            changes.list_judges(How::Protected, true);
        } else if judged.take_if(|judged| judged.unreadable.is_some()).is_some() {
            changes.list_judges(How::Contradicted, true);
        }
        let (before, now, under_base) = (Tallies::of(&base), Tallies::of(&run), judged.as_ref().map(Tallies::of));
        let holds = |tests: &Tallies, id: &str| tests.get(id).passed >= before.get(id).passed;
        let breaks = |tests: &Tallies, id: &str| tests.get(id).broken() > before.get(id).broken();
        let either = || [Some(&now), under_base.as_ref()].into_iter().flatten();
        let in_doubt: Vec<_> = before.0.keys().copied().filter(|id| either().any(|tests| !holds(tests, id))).collect();

        let mut flaky = BTreeSet::new();
        if in_doubt.iter().any(|id| either().any(|tests| breaks(tests, id))) {
            for repeat in 1..BASE_RUNS {
                let again = self.run_again(check, &base_tree, repeat, self.deadline).await?;
                let again = Tallies::of(&again);
                flaky.extend(in_doubt.iter().copied().filter(|id| breaks(&again, id)));
            }
        }

        let failing = || run.tests.0.iter().filter(|test| test.status >= Status::Error);
        let newly_failing = || failing().filter(|test| breaks(&now, &test.id) && !flaky.contains(test.id.as_str()));
        let mut findings: Vec<_> = newly_failing().map(finding).collect();
        let lost: Vec<_> = in_doubt.into_iter().filter(|id| !flaky.contains(id) && !breaks(&now, id)).collect();
        // A new helper in a test folder looks the same, so this counts only where tests went missing.
        if lost.iter().any(|id| !holds(&now, id)) {
            let hollow =
                run.tests.0.iter().filter(|test| {
                    test.is_file() && test.status == Status::Passed && !before.0.contains_key(&*test.id)
                });
            findings.extend(
                hollow.map(|test| Finding::new(format!("`{}` ran no test, or exited before its tests did", test.id))),
            );
        }
        if !run.tests.any_passed() {
            findings.push(Finding::new("no test passed"));
        }
        for id in lost {
            let is_declared = changes.declares_test(id);
            if now.get(id).skipped > before.get(id).skipped && !is_declared {
                findings.push(Finding::new(format!("`{id}` passed on base and is now skipped")));
            } else if !is_declared && under_base.as_ref().is_some_and(|tests| holds(tests, id)) {
                changes.list_renamed(id);
            } else if let Some(successor) =
                changes.list_test(id, if holds(&now, id) { How::Contradicted } else { How::Removed })
                && !now.0.iter().any(|(id, tally)| tally.passed > 0 && names_test(successor, id))
            {
                findings.push(Finding::new(format!(
                    "the plan says that `{id}` becomes `{successor}`, but no such test passed"
                )));
            }
        }

        let added = now.0.iter().filter(|(id, tally)| tally.passed > 0 && !before.0.contains_key(*id));
        let added: Vec<_> = added.map(|(id, _)| id.to_string()).collect();
        // Some runners leave a file that cannot be loaded out of their report, and an old failure must not cover for that.
        let has_grown = run.tests.0.len() > base.tests.0.len() || !added.is_empty();
        let is_explained =
            run.exited_cleanly() || (failing().next().is_some() && (has_grown || !changes.adds_test_file()));
        let mut result = conclude(check, &run, is_explained && findings.is_empty(), findings);
        if !result.passed
            && (newly_failing().next().is_none() || newly_failing().any(|test| test.status == Status::Error))
        {
            result.output.clone_from(&run.output);
        }
        result.share = Some((run.tests.count(Status::Passed), run.tests.0.len()));
        result.lacks_baseline = base.unreadable.is_some();
        result.already_failing = now
            .0
            .iter()
            .filter(|(id, tally)| tally.broken() > 0 && !breaks(&now, id))
            .map(|(id, _)| id.to_string())
            .collect();
        result.flaky = flaky.into_iter().map(str::to_owned).collect();
        Ok((result, added))
    }
}
