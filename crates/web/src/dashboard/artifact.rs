//! Artifacts and diffs, each in the form in which it is best read.

use maud::{Markup, html};
use nachtwerk_core::artifact::{
    Architecture, BuildResult, CheckResult, Holdout, Intake, Review, Spec, TaskPlan, TestReport, Type,
};
use nachtwerk_engine::operator::{Operator, Shown};
use serde::Deserialize;
use serde_json::Value;

use super::parts::{badge, markdown, reveal};

/// Files after these are folded.
const OPEN_FILES: usize = 20;

pub fn card(me: &Operator, prefix: &str, Shown { name, ty, digest, value }: &Shown, is_open: bool) -> Markup {
    html! {
        details.card id={ (prefix) (name) } open[is_open] {
            summary { strong { (name) } " " code.dim { (digest.short()) } @if value.is_none() { " " (badge("hidden")) } }
            @match value {
                Some(value) => (render(&ty.clone().into(), value).unwrap_or_else(|| html! { pre { (format!("{value:#}")) } })),
                None => (reveal(me)),
            }
        }
    }
}

fn render(ty: &Type, value: &Value) -> Option<Markup> {
    Some(match ty {
        Type::Note | Type::Inventory => markdown(value.as_str()?),
        Type::Spec => markdown(&Spec::deserialize(value).ok()?.text),
        Type::Review => review(&Review::deserialize(value).ok()?),
        Type::Intake => {
            let it = Intake::deserialize(value).ok()?;
            html! { p { (badge(it.decision.as_str())) " " (it.reason) } ul { @for part in it.parts { li { (part.title) ": " (part.criteria.join(", ")) } } } }
        }
        Type::Architecture => {
            let it = Architecture::deserialize(value).ok()?;
            html! { (markdown(&it.design)) h4 { "Interface" } (markdown(&it.interface)) h4 { "Example" } pre { (it.example) } }
        }
        Type::TaskPlan => {
            let it = TaskPlan::deserialize(value).ok()?;
            html! {
                ul {
                    @for task in it.tasks { li { code { (task.id) } " " (task.description) " " span.dim { (task.criteria.join(", ")) } } }
                    @for change in it.changes { li { "May change " code { (change.what) } " for " (change.criterion) } }
                }
            }
        }
        Type::Holdout => {
            html! { @for file in Holdout::deserialize(value).ok()?.files { h4 { (file.path) } pre { (file.content) } } }
        }
        Type::BuildResult => {
            let it = BuildResult::deserialize(value).ok()?;
            html! { p { "The commit " code { (it.commit) } " on " code { (it.base) } ". It holds none of the builder's words." } }
        }
        Type::TestReport => {
            let it = TestReport::deserialize(value).ok()?;
            html! {
                p { (badge(if it.passed { "passed" } else { "failed" })) " on " code { (it.commit) } }
                ul {
                    @for finding in &it.findings { li { (finding) } }
                    @for criterion in &it.criteria { li { code { (criterion.id) } " " (criterion.result.as_str().replace('_', " ")) } }
                }
                (checks(&it.checks))
            }
        }
        Type::Own(_) => return None,
    })
}

pub fn review(review: &Review) -> Markup {
    html! { p { (badge(review.verdict.as_str())) } (markdown(&review.summary)) ul { @for finding in &review.findings { li { (markdown(finding)) } } } }
}

pub fn checks(checks: &[CheckResult]) -> Markup {
    html! {
        ul.rows {
            @for check in checks {
                li {
                    .what { code { (check.command) } }
                    .why {
                        @match check.share { Some((good, all)) => { (good) " of " (all) }, None => "by its exit code" }
                        @for finding in check.findings.iter().take(10) { br; (finding) }
                        @if !check.output.is_empty() { pre { (check.output) } }
                    }
                    .state { (badge(if check.passed { "passed" } else { "failed" })) }
                }
            }
        }
    }
}

pub fn diff(text: &str) -> Markup {
    let kind = |line: &str| {
        [("+", "added"), ("-", "removed"), ("@@", "hunk")].into_iter().find(|it| line.starts_with(it.0)).map(|it| it.1)
    };
    html! {
        @if text.is_empty() { .empty { p { "Nothing has been built yet." } } }
        @for (number, file) in text.trim_start_matches("diff --git ").split("\ndiff --git ").filter(|it| !it.is_empty()).enumerate() {
            @let lines = || file.lines().skip_while(|line| !line.starts_with("@@"));
            @let count = |sign| lines().filter(|line| line.starts_with(sign)).count();
            details.card.file id={ "file-" (number) } open[number < OPEN_FILES] {
                summary {
                    strong { (file.lines().next().and_then(|names| names.rsplit(" b/").next()).unwrap_or_default()) }
                    " " span.plus { "+" (count('+')) } " " span.minus { "−" (count('-')) }
                }
                pre.diff { @for line in lines() { span class=[kind(line)] { (line) "\n" } } }
            }
        }
    }
}
