//! Judges the checks that are not test suites: by exit code, by new findings, or by coverage of the changed lines.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use nachtwerk_core::artifact::{CheckResult, Evidence, Finding, How};
use nachtwerk_formats::report::Coverage;
use nachtwerk_workspace::{Changed, Result};

use crate::changes::Changes;
use crate::runs::{CheckRun, Tree};
use crate::{Check, Verifier};

pub const MAX_FINDINGS: usize = 30;

/// For each changed file, its new lines, counted from 1.
type Lines = BTreeMap<String, Vec<Range<u32>>>;

/// The output goes along only where no finding says what is wrong, or findings were merely picked out of it.
pub fn conclude(check: &Check, run: &CheckRun, passed: bool, mut findings: Vec<Finding>) -> CheckResult {
    let needs_output = !passed && (findings.is_empty() || check.evidence == Evidence::ExitCode);
    if findings.len() > MAX_FINDINGS {
        let more = findings.split_off(MAX_FINDINGS).len();
        findings.push(Finding::new(format!("and {more} more")));
    }
    findings.extend(
        run.unreadable.clone().or(run.exit_code.is_none().then(|| "it ran out of time".into())).map(Finding::new),
    );
    CheckResult {
        command: check.run.clone(),
        evidence: check.evidence,
        passed: passed && run.unreadable.is_none() && run.exit_code.is_some(),
        exit_code: run.exit_code,
        findings,
        output: if needs_output { run.output.clone() } else { String::new() },
        ..CheckResult::default()
    }
}

fn is_on(lines: &Lines, finding: &Finding) -> bool {
    let ranges = finding.file.as_ref().and_then(|file| lines.get(file));
    ranges.zip(finding.line).is_some_and(|(ranges, line)| ranges.iter().any(|range| range.contains(&line)))
}

/// Lines move and files are renamed, so findings are matched by their words without line numbers: first in the same
/// file, then anywhere. Of two that are alike, the one on a changed line is the new one.
fn new_findings(now: &[Finding], before: &[Finding], changed: &Lines) -> Vec<Finding> {
    let words = |finding: &Finding| {
        let parts = finding.message.split("line ").map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit()));
        parts.collect::<String>()
    };
    let (mut new, mut old): (Vec<_>, Vec<_>) = (now.iter().collect(), before.iter().collect());
    new.sort_by_key(|finding| is_on(changed, finding));
    for same_file in [true, false] {
        let key = |finding: &Finding| (finding.file.clone().filter(|_| same_file), words(finding));
        let mut unmatched = HashMap::<_, Vec<_>>::new();
        old.into_iter().for_each(|finding| unmatched.entry(key(finding)).or_default().push(finding));
        new.retain(|finding| unmatched.get_mut(&key(finding)).and_then(Vec::pop).is_none());
        old = unmatched.into_values().flatten().collect();
    }
    new.into_iter().cloned().collect()
}

impl Verifier<'_> {
    pub(crate) async fn gate(&self, check: &Check, tree: &Tree, changes: &mut Changes<'_>) -> Result<CheckResult> {
        let result = self.weigh(check, tree, tree, changes).await?;
        // Old tests matter only to a check that may run them. A linter's settings matter to all.
        let with_tests = check.evidence == Evidence::ExitCode;
        if result.passed
            && (with_tests
                || (changes.alters_configuration() && matches!(check.evidence, Evidence::Lint | Evidence::Sarif)))
            && let Some(judged) = changes.judged().await?
            && !self.weigh(check, tree, judged, changes).await?.passed
            && (!with_tests || self.run(check, &self.base().await?).await?.exited_cleanly())
        {
            changes.list_judges(How::Contradicted, with_tests);
        }
        Ok(result)
    }

    /// The check's result on `on`, which is `tree` or a variant of it.
    async fn weigh(&self, check: &Check, tree: &Tree, on: &Tree, changes: &Changes<'_>) -> Result<CheckResult> {
        let run = self.run(check, on).await?;
        let on_base = async || self.run(check, &self.base().await?).await;
        let clean = run.exited_cleanly();
        Ok(match check.evidence {
            _ if run.unreadable.is_some() => conclude(check, &run, false, Vec::new()),
            Evidence::ExitCode | Evidence::Tests | Evidence::Lint | Evidence::Mutation if clean => {
                conclude(check, &run, true, Vec::new())
            }
            Evidence::ExitCode | Evidence::Tests => conclude(check, &run, false, run.findings.clone()),
            Evidence::Lint | Evidence::Sarif if run.findings.is_empty() => conclude(check, &run, clean, Vec::new()),
            Evidence::Lint | Evidence::Sarif => {
                let base = on_base().await?;
                let new = new_findings(
                    &run.findings,
                    &base.findings,
                    &self.changed_lines(tree, changes.files().iter().collect()).await?,
                );
                conclude(check, &run, new.is_empty() && (clean || base.exit_code == run.exit_code), new)
            }
            Evidence::Mutation => {
                let lines = self.changed_lines(tree, changes.code().collect()).await?;
                conclude(
                    check,
                    &run,
                    false,
                    run.findings.iter().filter(|finding| is_on(&lines, finding)).cloned().collect(),
                )
            }
            Evidence::Coverage => {
                let files = changes.code().filter(|file| !check.exclude.is_match(&file.path)).collect();
                let (ran, missed) = cover(&run.coverage, &self.changed_lines(tree, files).await?);
                let (all, is_enough) = (ran + missed.len(), ran * 100 >= (ran + missed.len()) * usize::from(check.min));
                let mut findings =
                    vec![Finding::new(format!("tests ran {ran} of {all} changed lines, and {}% must", check.min))];
                findings.extend(missed);
                findings.retain(|_| !is_enough);
                // Old failures are for a check of the tests to judge.
                let tests_are_judged = self.commands.checks.iter().any(|check| check.evidence == Evidence::Tests);
                let has_run = clean || (tests_are_judged && on_base().await?.exit_code == run.exit_code);
                CheckResult { share: Some((ran, all)), ..conclude(check, &run, has_run && is_enough, findings) }
            }
        })
    }

    async fn changed_lines(&self, tree: &Tree, files: Vec<&Changed>) -> Result<Lines> {
        let mut lines = Lines::new();
        // Tools name files from where they run.
        for (file, path) in
            files.into_iter().filter_map(|it| Some((it, it.path.strip_prefix(&self.environment.folder).ok()?)))
        {
            let hunks = self.workspace.hunks(&tree.commit, &file.path).await?;
            lines.insert(
                path.display().to_string(),
                hunks.iter().map(|hunk| hunk.new.start as u32 + 1..hunk.new.end as u32 + 1).collect(),
            );
        }
        Ok(lines)
    }
}

/// How many changed lines ran, and a finding for each that did not.
fn cover(coverage: &Coverage, changed: &Lines) -> (usize, Vec<Finding>) {
    let (mut ran, mut missed) = (0, Vec::new());
    for (file, ranges) in changed {
        let path = Path::new(file);
        let at = |line, message| Finding { file: Some(file.clone()), line, ..Finding::new(message) };
        let Some((_, lines)) =
            coverage.iter().filter(|(name, _)| path.ends_with(name)).max_by_key(|(name, _)| name.len())
        else {
            // Tools leave out a file that no test loads. If they measure others of its kind in its top folder, all its
            // changed lines count, since it is not known which could run.
            let top = |path: &Path| path.parent().and_then(|folder| folder.iter().next()).map(ToOwned::to_owned);
            if coverage.keys().map(Path::new).any(|name| name.extension() == path.extension() && top(name) == top(path))
            {
                missed.extend(ranges.iter().cloned().flatten().map(|line| at(Some(line), "no test loads this file")));
            }
            continue;
        };
        for (&line, &has_run) in ranges.iter().flat_map(|range| lines.range(range.clone())) {
            ran += usize::from(has_run);
            missed.extend((!has_run).then(|| at(Some(line), "no test runs this line")));
        }
    }
    (ran, missed)
}
