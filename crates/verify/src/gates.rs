//! Judges the checks that are not test suites: by exit code, by new findings, or by coverage of the changed lines.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use nachtwerk_core::artifact::{CheckResult, Evidence, Finding};
use nachtwerk_formats::report::Coverage;
use nachtwerk_workspace::Result;

use crate::changes::Changes;
use crate::runs::{Run, Tree};
use crate::{Check, Verifier};

pub const MAX_FINDINGS: usize = 30;

/// For each changed file of the product, its new lines, counted from 1.
type Lines = BTreeMap<String, Vec<Range<u32>>>;

/// The output goes along only where no finding says what is wrong, or findings were merely picked out of it.
pub fn conclude(check: &Check, run: &Run, passed: bool, mut findings: Vec<Finding>) -> CheckResult {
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

/// Lines move, so findings are matched by file and message.
fn new_findings(now: &[Finding], before: &[Finding]) -> Vec<Finding> {
    let mut known = HashMap::<_, usize>::new();
    before.iter().for_each(|finding| *known.entry((&finding.file, &finding.message)).or_default() += 1);
    let mut new = Vec::new();
    for finding in now {
        match known.get_mut(&(&finding.file, &finding.message)) {
            Some(count @ 1..) => *count -= 1,
            _ => new.push(finding.clone()),
        }
    }
    new
}

impl Verifier<'_> {
    pub(crate) async fn gate(&self, check: &Check, tree: &Tree, changes: &mut Changes<'_>) -> Result<CheckResult> {
        let run = self.run(check, tree).await?;
        let on_base = async || self.run(check, &self.base().await?).await;
        let clean = run.exited_cleanly();
        Ok(match check.evidence {
            _ if run.unreadable.is_some() => conclude(check, &run, false, Vec::new()),
            Evidence::ExitCode | Evidence::Tests if !clean => conclude(check, &run, false, run.findings.clone()),
            Evidence::ExitCode | Evidence::Tests => {
                if let Some(judged) = changes.judged().await?
                    && !self.run(check, judged).await?.exited_cleanly()
                    && on_base().await?.exited_cleanly()
                {
                    changes.list_contradicted_files();
                }
                conclude(check, &run, true, Vec::new())
            }
            Evidence::Lint | Evidence::Mutation if clean => conclude(check, &run, true, Vec::new()),
            Evidence::Sarif if run.findings.is_empty() => conclude(check, &run, clean, Vec::new()),
            Evidence::Lint | Evidence::Sarif => {
                let base = on_base().await?;
                let new = new_findings(&run.findings, &base.findings);
                let is_as_on_base = !run.findings.is_empty() && (clean || base.exit_code == run.exit_code);
                conclude(check, &run, new.is_empty() && is_as_on_base, new)
            }
            Evidence::Mutation => {
                let lines = self.changed_lines(tree, changes).await?;
                let is_changed = |finding: &&Finding| {
                    let ranges = finding.file.as_ref().and_then(|file| lines.get(file));
                    ranges
                        .zip(finding.line)
                        .is_some_and(|(ranges, line)| ranges.iter().any(|range| range.contains(&line)))
                };
                conclude(check, &run, false, run.findings.iter().filter(is_changed).cloned().collect())
            }
            Evidence::Coverage => {
                let (ran, missed) = cover(&run.coverage, &self.changed_lines(tree, changes).await?);
                let (all, is_enough) = (ran + missed.len(), ran * 100 >= (ran + missed.len()) * usize::from(check.min));
                let mut findings =
                    vec![Finding::new(format!("tests ran {ran} of {all} changed lines, and {}% must", check.min))];
                findings.extend(missed);
                findings.retain(|_| !is_enough);
                CheckResult { share: Some((ran, all)), ..conclude(check, &run, clean && is_enough, findings) }
            }
        })
    }

    async fn changed_lines(&self, tree: &Tree, changes: &Changes<'_>) -> Result<Lines> {
        let mut lines = Lines::new();
        for file in changes.code().filter(|file| file.after.is_some()).collect::<Vec<_>>() {
            let hunks = self.workspace.hunks(&tree.commit, &file.path).await?;
            lines.insert(
                file.path.display().to_string(),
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
            // Tools leave out a file that no test loads. Its lines that could run are unknown, so all count.
            if coverage.keys().any(|name| Path::new(name).extension() == path.extension()) {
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
