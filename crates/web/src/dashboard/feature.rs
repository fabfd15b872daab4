//! A feature's pages: the criteria with their evidence, and beside them its graph, timeline, artifacts and diff.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use nachtwerk_core::artifact::{Type, Word};
use nachtwerk_core::run::Status;
use nachtwerk_engine::Error;
use nachtwerk_engine::acceptance::Language;
use nachtwerk_engine::operator::{NodeView, Operator};
use nachtwerk_engine::views::{Detail, StepView};
use serde::Deserialize;

use super::parts::{action, badge, badges, duration, markdown, question, remark, sentence, time, tone};
use super::{Page, artifact, frame};
use crate::access::SignedIn;

const TABS: [(&str, &str); 5] =
    [("", "Criteria"), ("/graph", "Graph"), ("/timeline", "Timeline"), ("/artifacts", "Artifacts"), ("/diff", "Diff")];

#[derive(Deserialize)]
pub struct Asked {
    #[serde(default)]
    pub holdouts: bool,
}

pub async fn criteria(me: SignedIn, Path(id): Path<String>, asked: Query<Asked>) -> Page {
    tab(me, Path((id, String::new())), asked).await
}

pub async fn tab(
    SignedIn(me): SignedIn,
    Path((id, tab)): Path<(String, String)>,
    Query(Asked { holdouts }): Query<Asked>,
) -> Page {
    let detail = me.show(&id, holdouts).await?;
    let content = match tab.as_str() {
        "" => matrix(&detail),
        "graph" => html! { .graph { (stages(&detail, &me.graph(&id).await?)) } },
        "timeline" => timeline(&detail),
        "artifacts" => {
            html! { @for shown in me.artifacts(&id, holdouts).await? { (artifact::card(&me, "", &shown, false)) } }
        }
        "diff" => artifact::diff(&me.diff(&id).await?),
        _ => return Err(Error::Missing("a feature has no such page".into()).into()),
    };
    Ok(around(&me, &detail, &tab, content))
}

pub fn around(me: &Operator, detail: &Detail, tab: &str, content: Markup) -> Markup {
    let feature = &detail.summary;
    let content = html! {
        .heading { h1 { (feature.title) small { (feature.id) } } .state { (badges(feature)) } }
        p.facts {
            @if feature.question.is_none() { span { (remark(feature)) } }
            @if let Some(commit) = &feature.commit { span { "Commit " code { (commit.get(..10).unwrap_or(commit)) } } }
            @if detail.cost.calls > 0 { span { "Cost " (detail.cost) } }
            @if detail.simulated_cost.calls > 0 { span { "Simulated cost " (detail.simulated_cost) } }
            @for other in feature.parent.iter().chain(detail.parts.iter().map(|part| &part.id)) { span { a href={ "/features/" (other) } { (other) } } }
        }
        @if feature.question.is_some() { article.card.asks { (question(me, feature)) } }
        @if me.may_act { (controls(detail)) }
        nav.tabs aria-label="Feature" {
            @for (path, name) in TABS {
                a href={ "/features/" (feature.id) (path) } aria-current=[(path.trim_start_matches('/') == tab).then_some("page")] { (name) }
            }
        }
        (content)
    };
    frame(Some(me), "/features", &feature.title, content)
}

fn controls(Detail { summary: it, steps, .. }: &Detail) -> Markup {
    let words = |id: &str, hint: &str| html! { input id=(id) name="text" aria-label=(hint) placeholder=(hint) required[id == "message"]; };
    let mut nodes: Vec<_> = steps
        .iter()
        .filter(|step| Some(&step.run) == steps.last().map(|last| &last.run))
        .map(|step| &step.node)
        .collect();
    let mut seen = std::collections::HashSet::new();
    nodes.retain(|node| seen.insert(*node));
    let (is_over, is_final) = (it.status.has_ended(), matches!(it.status, Status::Merged | Status::Split));
    html! {
        @if !is_final && (it.status != Status::Delivered || it.pull_request.is_some()) {
            details.controls #controls {
                summary { "Actions" }
                @if steps.iter().any(|step| step.outcome == "running") {
                    (action(&it.id, "tell", html! { (words("message", "A message for the running agent")) button { "Send" } }))
                }
                @if it.status == Status::Escalated {
                    (action(&it.id, "retry", html! {
                        (words("advice", "Your words to the agent (optional)"))
                        input #rounds name="rounds" type="number" min="1" max="10000" placeholder="Rounds" aria-label="Further rounds" data-number;
                        input #budget name="budget" type="number" min="0.01" max="100000" step="0.01" placeholder="Dollars" aria-label="Further dollars" data-number;
                        button { "Go on" }
                    }))
                }
                @if !nodes.is_empty() && it.status != Status::Delivered {
                    (action(&it.id, "rewind", html! {
                        select #node name="node" aria-label="Node" { @for node in nodes { option { (node) } } }
                        (words("hint", "A hint (optional)"))
                        button data-confirm="Discard this node's work and all that followed it?" { "Retry from here" }
                    }))
                }
                @if is_over && it.pull_request.is_some() {
                    (action(&it.id, "retry", html! { (words("wish", "What should change")) button { "Send back for repair" } }))
                } @else if matches!(it.status, Status::Cancelled | Status::Rejected) {
                    (action(&it.id, "retry", html! { button { "Start anew" } }))
                } @else if !is_over {
                    (action(&it.id, "prioritise", html! {
                        input #priority name="priority" type="number" min="-100" max="100" value=(it.priority) aria-label="Priority" required data-number;
                        button { "Set priority" }
                    }))
                    .buttons {
                        @if it.paused { (action(&it.id, "resume", html! { button { "Resume" } })) } @else { (action(&it.id, "pause", html! { button { "Pause" } })) }
                        (action(&it.id, "cancel", html! { button.danger data-confirm="Cancel this feature?" { "Cancel" } }))
                    }
                }
            }
        }
    }
}

fn matrix(detail: &Detail) -> Markup {
    const HEADS: [&str; 5] = ["Kind", "Tasks", "Own tests", "Holdout", "Review"];
    let source = |head| {
        let ty = match head {
            "Tasks" => Type::TaskPlan,
            "Review" => Type::Review,
            _ => Type::TestReport,
        };
        let step = detail.steps.iter().rfind(|step| step.gives.contains(&ty));
        step.map(|step| format!("/features/{}/steps/{}", detail.summary.id, step.id))
    };
    html! {
        @if detail.criteria.is_empty() { .empty { p { "This run has no spec, and so no criteria. See its timeline and artifacts." } } } @else {
            table.matrix {
                thead { tr { th { "Criterion" } @for head in HEADS { th { (head) } } } }
                tbody {
                    @for row in &detail.criteria {
                        @let result = row.evidence.result;
                        tr {
                            th scope="row" { code { (row.evidence.id) } (markdown(&row.text)) }
                            @for (head, cell) in HEADS.into_iter().zip(Language::English.cells(row, str::to_owned)) {
                                td.dim[cell == "not checked"] data-head=(head) {
                                    a href=[source(head).filter(|_| head != "Kind" && !["not checked", "–"].contains(&&*cell))] {
                                        @if head == "Holdout" && (result == Word::Passed || result.is_failure()) {
                                            span.badge.(if result == Word::Passed { "good" } else { "bad" }) { (cell.replace('_', " ")) }
                                        } @else if head == "Kind" && detail.acceptance.is_none() { "–" } @else { (cell) }
                                        @if head == "Own tests" { @for test in row.evidence.tests.iter().take(5) { br; small { (test.id) } } }
                                    }
                                }
                            }
                        }
                    }
                }
            }
        }
        @if let Some(report) = &detail.acceptance {
            h2 { "Checks" }
            (artifact::checks(&report.checks))
            @if !report.changes.is_empty() {
                h2 { "Worth a second look" }
                ul.card { @for change in &report.changes { li { (change) } } }
            }
            @for review in &report.reviews { h2 { "Review " small { "an opinion, not evidence" } } .card { (artifact::review(review)) } }
        }
    }
}

fn stages(detail: &Detail, nodes: &[NodeView]) -> Markup {
    html! {
        @for stage in nodes.chunk_by(|a, b| a.stage == b.stage) {
            .stage {
                @for node in stage {
                    @let name = node.name.rsplit('/').next().unwrap_or_default();
                    .node.(tone(node.state)).group[!node.body.is_empty()].skipped[node.state == "skipped"] {
                        .heading {
                            strong {
                                @match detail.steps.iter().rfind(|step| step.node == node.name) {
                                    Some(step) => a href={ "/features/" (detail.summary.id) "/steps/" (step.id) } { (name) },
                                    None => (name),
                                }
                                small { (node.role.as_deref().unwrap_or(node.kind)) }
                            }
                            .state {
                                @if let Some((round, most)) = node.rounds { span.round { "round " (round) " of " (most) } }
                                (badge(node.state))
                            }
                        }
                        @if !node.when.is_empty() { p.edges { "when " (node.when.join(" or ")) } }
                        @if !node.takes.is_empty() { p.edges { "takes " (node.takes.join(", ")) } }
                        @if !node.body.is_empty() { .graph { (stages(detail, &node.body)) } }
                    }
                }
            }
        }
    }
}

pub fn step_name(step: &StepView) -> Markup {
    html! { (step.node) @if step.round > 1 { ", round " (step.round) } @if step.attempt > 1 { ", attempt " (step.attempt) } }
}

fn timeline(detail: &Detail) -> Markup {
    let steps = detail.steps.iter().map(|step| {
        let row = html! {
            .what {
                a href={ "/features/" (detail.summary.id) "/steps/" (step.id) } { (step_name(step)) }
                small { @if let Some(at) = step.started_at { (time(at)) } @if let Some(taken) = step.milliseconds { " · " (duration(taken as f64 / 1000.0)) } }
            }
            .why { (sentence(&nachtwerk_core::text::line(&step.summary, 200))) }
            .state { (badge(step.outcome)) }
        };
        (step.started_at.unwrap_or(jiff::Timestamp::MAX), row)
    });
    let questions = detail.escalations.iter().map(|asked| {
        let row = html! {
            .what { "Question" small { (time(asked.asked_at)) } }
            .why {
                (sentence(&asked.question.text))
                @if let Some(answer) = &asked.answer { br; strong { (answer.by.as_deref().unwrap_or("operator")) ": " (answer.choice) } " " (answer.text) }
            }
            .state { (badge(if asked.answer.is_some() { "answered" } else { "asking" })) }
        };
        (asked.asked_at, row)
    });
    let mut rows: Vec<_> = steps.chain(questions).collect();
    rows.sort_by_key(|(at, _)| *at);
    html! { @if rows.is_empty() { .empty { p { "No step has started yet." } } } @else { ul.rows { @for (_, row) in rows { li { (row) } } } } }
}
