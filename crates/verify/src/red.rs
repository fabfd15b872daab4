//! Red before green, for the builder's own tests: each new one is run without the code that it is meant to test.
//!
//! Only a test that ran and failed counts as red. One that cannot be built without the change proves nothing there,
//! and gets further chances with one hunk undone at a time.

use std::collections::BTreeMap;
use std::path::Path;

use nachtwerk_core::artifact::{CriterionKind, Finding, OwnTest, Red, TestReport};
use nachtwerk_workspace::Result;
use tokio::time::Instant;

use crate::changes::Changes;
use crate::runs::Tree;
use crate::suite::Tallies;
use crate::{Check, Verifier};

const PROSE: [&str; 4] = ["md", "rst", "txt", "adoc"];

impl Verifier<'_> {
    pub(crate) async fn see_red(
        &self,
        tree: &Tree,
        changes: &Changes<'_>,
        added: Vec<(&Check, Vec<String>)>,
    ) -> Result<Vec<OwnTest>> {
        let mut suites: Vec<(_, BTreeMap<_, _>)> = added
            .into_iter()
            .map(|(check, ids)| (check, ids.into_iter().map(|id| (id, Red::Unproven)).collect()))
            .collect();
        let is_open = |tests: &BTreeMap<String, Red>| tests.values().any(|red| *red == Red::Unproven);
        let is_prose = |path: &Path| PROSE.iter().any(|prose| path.extension() == Some(prose.as_ref()));
        // If all that is new lies in a lock file, there is no code to take away.
        let behaviour = changes.behaviour();
        let code: Vec<_> = changes.code().filter(|file| file.after.is_some() && !is_prose(&file.path)).collect();
        if changes.touches_tests()
            && !behaviour.iter().all(|path| is_prose(path))
            && suites.iter().any(|(_, tests)| is_open(tests))
        {
            let on_base = changes.variant(behaviour).await?;
            for (check, tests) in suites.iter_mut().filter(|(_, tests)| is_open(tests)) {
                for (id, tally) in Tallies::of(&self.run(check, &on_base).await?).0 {
                    match tests.get_mut(id) {
                        Some(red) if tally.failed > 0 => *red = Red::OnBase,
                        Some(red) if tally.passed > 0 && tally.broken() == 0 => *red = Red::GreenOnBase,
                        _ => {}
                    }
                }
            }
        }
        let deadline = self.deadline.min(Instant::now() + self.commands.red_time);
        'hunks: for file in code {
            for hunk in self.workspace.hunks(&tree.commit, &file.path).await? {
                if Instant::now() >= deadline || !suites.iter().any(|(_, tests)| is_open(tests)) {
                    break 'hunks;
                }
                let reverted = self
                    .tree(&self.workspace.without_hunk(&tree.commit, &file.path, hunk).await?, &tree.commit)
                    .await?;
                for (check, tests) in suites.iter_mut().filter(|(_, tests)| is_open(tests)) {
                    for (id, tally) in Tallies::of(&self.run_again(check, &reverted, 0, deadline).await?).0 {
                        if let (Some(red @ Red::Unproven), 1..) = (tests.get_mut(id), tally.failed) {
                            *red = Red::OnRevert;
                        }
                    }
                }
            }
        }
        Ok(suites.into_iter().flat_map(|(_, tests)| tests).map(|(id, red)| OwnTest { id, red }).collect())
    }
}

/// Files each test under the criteria that it names, and refuses tests for new behaviour that pass without it.
pub fn enter(tests: Vec<OwnTest>, has_new: bool, report: &mut TestReport) {
    let all_green = |tests: &[OwnTest]| !tests.is_empty() && tests.iter().all(|test| test.red == Red::GreenOnBase);
    let refusal = |which: &str, tests: &[OwnTest]| {
        Finding::new(format!(
            "{which} pass on base too, such as `{}`, so they cannot fail for lack of the new behaviour; add one that does",
            tests[0].id
        ))
    };
    let mut others: BTreeMap<_, _> = tests.iter().enumerate().collect();
    let names: Vec<_> = tests.iter().map(|test| words(&test.id)).collect();
    for criterion in &mut report.criteria {
        let mut id = words(&criterion.id);
        // A bare number is written as `ac_3`.
        if id.first().is_some_and(|first| first.starts_with(|c: char| c.is_ascii_digit())) {
            id.insert(0, "ac".into());
        }
        let named =
            (0..tests.len()).filter(|&i| !id.is_empty() && names[i].windows(id.len()).any(|window| window == id));
        for i in named {
            others.remove(&i);
            criterion.tests.push(tests[i].clone());
        }
        if has_new && criterion.kind == CriterionKind::New && all_green(&criterion.tests) {
            report.findings.push(refusal(&format!("all new tests of {}", criterion.id), &criterion.tests));
        }
    }
    if has_new && report.findings.is_empty() && all_green(&tests) {
        report.findings.push(refusal("all new tests", &tests));
    }
    report.other_tests = others.into_values().cloned().collect();
}

/// Runs of letters and of digits, so that `AC-1`, `ac_1` and Go's `TestAC1` agree, and `AC-10` differs.
fn words(name: &str) -> Vec<String> {
    let characters: Vec<_> = name.chars().collect();
    let together = |a: &char, b: &char| {
        (a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase()))
            || (a.is_numeric() && b.is_numeric())
    };
    let runs = characters.chunk_by(together).filter(|run| run[0].is_alphanumeric());
    runs.map(|run| run.iter().collect::<String>().to_lowercase()).collect()
}
