//! Judges a test suite's report against base's.
//!
//! Every test that passed on base must still run and pass, in its new version and in base's. A test that failed
//! there may go on failing, and one that base itself cannot decide is set aside. The result is never run twice.

use std::collections::{BTreeMap, BTreeSet};

use nachtwerk_core::artifact::{CheckResult, Finding, How};
use nachtwerk_core::text::line;
use nachtwerk_formats::report::{self, Status, Test};
use nachtwerk_workspace::Result;
use nachtwerk_workspace::sandbox::PROJECT;

use crate::changes::{Changes, names_test};
use crate::gates::conclude;
use crate::runs::{Run, Tree};
use crate::{Check, Verifier};

/// How often base runs once a test is in doubt. Three runs notice a test that fails one time in ten only 27% of the time.
const BASE_RUNS: usize = 3;

/// Each id with its worst status, and how many tests have that id.
pub fn by_id(run: &Run) -> BTreeMap<&str, (Status, usize)> {
    let mut tests = BTreeMap::new();
    for test in &run.tests.0 {
        let (status, count) = tests.entry(test.id.as_str()).or_insert((test.status, 0));
        (*status, *count) = (test.status.max(*status), *count + 1);
    }
    tests
}

fn finding(test: &Test) -> Finding {
    let (file, number) = report::locate(&test.message, PROJECT).unzip();
    Finding { file, line: number, message: format!("`{}` failed: {}", test.id, line(&test.message, 400)) }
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
        let judged = match changes.judged().await? {
            Some(judged) => Some(self.run(check, judged).await?),
            None => None,
        };
        let (before, now, under_base) = (by_id(&base), by_id(&run), judged.as_ref().map(by_id));
        let holds = |tests: &BTreeMap<&str, (Status, usize)>, id: &str| {
            tests.get(id).is_some_and(|(status, count)| {
                *status == Status::Passed && before.get(id).is_none_or(|(_, wanted)| count >= wanted)
            })
        };
        let files: BTreeSet<_> =
            base.tests.0.iter().filter(|test| test.is_file()).map(|test| test.id.as_str()).collect();
        let expected = before.keys().copied().filter(|id| holds(&before, id) && !files.contains(id));
        let in_doubt: Vec<_> = expected
            .filter(|id| !holds(&now, id) || under_base.as_ref().is_some_and(|tests| !holds(tests, id)))
            .collect();

        let mut flaky = BTreeSet::new();
        let fails = |tests: &BTreeMap<&str, (Status, usize)>, id: &str| {
            tests.get(id).is_some_and(|(status, _)| *status >= Status::Error)
        };
        if in_doubt.iter().any(|id| fails(&now, id) || under_base.as_ref().is_some_and(|tests| fails(tests, id))) {
            for repeat in 1..BASE_RUNS {
                let again = self.run_again(check, &base_tree, repeat, self.deadline).await?;
                let again = by_id(&again);
                flaky.extend(in_doubt.iter().copied().filter(|id| fails(&again, id)));
            }
        }

        let failing = || run.tests.0.iter().filter(|test| test.status >= Status::Error);
        let is_excused = |id: &str| flaky.contains(id) || fails(&before, id);
        let mut findings: Vec<_> = failing().filter(|test| !is_excused(&test.id)).map(finding).collect();
        let hollow =
            run.tests.0.iter().filter(|test| {
                test.is_file() && test.status == Status::Passed && !before.contains_key(test.id.as_str())
            });
        // A new helper in a test folder looks the same, so this counts only where tests went missing.
        let is_missing = |id: &&str| !now.contains_key(id);
        let hollow: Vec<_> = hollow.filter(|_| in_doubt.iter().any(is_missing)).collect();
        findings.extend(
            hollow
                .iter()
                .map(|test| Finding::new(format!("`{}` ran no test, or exited before its tests did", test.id))),
        );
        if !run.tests.any_passed() {
            findings.push(Finding::new("no test passed"));
        }

        let is_file = |id: &str| hollow.iter().any(|test| test.id == id);
        let added: Vec<_> = now
            .keys()
            .filter(|id| !before.contains_key(*id) && holds(&now, id) && !is_file(id))
            .map(|id| id.to_string())
            .collect();
        let could_be_renamed = in_doubt.iter().filter(|id| is_missing(id)).count() <= added.len();
        if judged.as_ref().is_some_and(|judged| judged.unreadable.is_some()) && base.unreadable.is_none() {
            changes.list_contradicted_files();
        }
        let under_base = under_base.filter(|_| judged.as_ref().is_some_and(|judged| judged.unreadable.is_none()));
        for &id in in_doubt.iter().filter(|id| !flaky.contains(*id) && !fails(&now, id)) {
            let still_true = under_base.as_ref().map(|tests| holds(tests, id));
            let how = match (now.get(id).map(|(status, _)| *status), still_true) {
                (Some(Status::Skipped), _) if !changes.declares_test(id) => {
                    findings.push(Finding::new(format!("`{id}` passed on base and is now skipped")));
                    continue;
                }
                (None, Some(true)) if could_be_renamed && !changes.declares_test(id) => continue,
                (_, None) if holds(&now, id) => continue,
                _ if holds(&now, id) => How::Contradicted,
                _ => How::Removed,
            };
            if let Some(successor) =
                changes.list_test(id, how).filter(|name| !now.keys().any(|id| names_test(name, id) && holds(&now, id)))
            {
                findings.push(Finding::new(format!(
                    "the plan says that `{id}` becomes `{successor}`, but no such test passed"
                )));
            }
        }

        // A runner that fails for a reason which its report does not show has failed.
        let is_explained = run.exited_cleanly() || failing().next().is_some();
        let mut result = conclude(check, &run, is_explained && findings.is_empty(), findings);
        result.share = Some((run.tests.count(Status::Passed), run.tests.0.len()));
        result.already_failing =
            now.keys().filter(|id| fails(&now, id) && fails(&before, id)).map(|id| id.to_string()).collect();
        result.flaky = flaky.into_iter().map(str::to_owned).collect();
        Ok((result, added))
    }
}
