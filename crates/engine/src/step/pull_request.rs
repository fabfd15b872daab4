//! The text of a pull request. The client reads it, so it holds evidence but no holdout and no cost.
//!
//! Every word that is not ours stands in code marks, where it cannot mention people, close issues or draw.

use std::path::PathBuf;

use nachtwerk_connectors::github::MAX_BODY;
use nachtwerk_core::artifact::{Review, Spec, TestReport};
use nachtwerk_core::text::{clip, fenced, line};
use nachtwerk_store::Feature;

const MAX_PATHS: usize = 50;

fn code(text: &str) -> String {
    format!("`{}`", line(text, 300).replace('`', "'").replace('|', "¦"))
}

pub fn body(
    feature: &Feature,
    spec: Option<&Spec>,
    report: &TestReport,
    changed: &[PathBuf],
    reviews: &[Review],
    notes: &[String],
) -> String {
    let mut blocks = Vec::new();
    if feature.simulated {
        blocks.push("> **Simulated.** This is a rehearsal, not work for a client.\n".to_owned());
    }
    blocks.push(format!(
        "Nachtwerk made the commit {} and ran everything below on it, each in a fresh sandbox.\n",
        report.commit
    ));
    if !report.checks.is_empty() {
        blocks.push("## Checks\n\nEach exited with 0. Their reports were not read.\n".to_owned());
        blocks.extend(report.checks.iter().map(|check| format!("- {}", code(&check.command))));
    }
    if let (Some(spec), Some(digest)) = (spec, &feature.spec) {
        blocks.push(format!(
            "\n## Criteria\n\nFrom the spec {} (`{}`). A holdout is a test that was written before the build, failed on the \
             base branch, and was hidden from the builder.\n\n| Id | Criterion | Evidence |\n|---|---|---|",
            code(&spec.title),
            digest.short()
        ));
        blocks.extend(spec.criteria.iter().map(|criterion| {
            let tested = report.criteria.iter().any(|result| result.id == criterion.id);
            let evidence = if tested { "holdout passed" } else { "**not checked**" };
            format!("| {} | {} | {evidence} |", code(&criterion.id), code(&criterion.text))
        }));
    }
    for review in reviews {
        let said = [vec![review.summary.clone()], review.findings.clone()].concat().join("\n");
        blocks.push(format!(
            "\n## Review: {}\n\nAn opinion, not evidence.\n\n{}",
            review.verdict,
            fenced(&clip(&said, 4000))
        ));
    }
    blocks.extend(notes.iter().map(|note| format!("\n## Note\n\n{}", fenced(&clip(note, 4000)))));
    blocks.push(format!("\n## Changed paths: {}\n", changed.len()));
    blocks.extend(changed.iter().take(MAX_PATHS).map(|path| format!("- {}", code(&path.to_string_lossy()))));

    // Cut between blocks, so that no code mark is left open.
    let mut body = String::new();
    for block in blocks {
        if body.len() + block.len() > MAX_BODY {
            return body + &format!("\nThe rest does not fit here; `nachtwerk show {}` has it.\n", feature.id);
        }
        body += &(block + "\n");
    }
    body
}
