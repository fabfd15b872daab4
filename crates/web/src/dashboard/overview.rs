//! The pages about the whole factory: since yesterday, all features, the log of actions, and submitting.

use axum::extract::Query;
use maud::{Markup, html};
use nachtwerk_core::run::Status;
use nachtwerk_engine::operator::{Listing, Overview};
use nachtwerk_engine::views::Summary;
use serde::Deserialize;

use super::parts::{badges, link, question, remark, time};
use super::{Page, frame};
use crate::access::SignedIn;

/// Of each kind on the overview.
const MAX_SHOWN: usize = 30;
const STATUSES: &str = "queued running waiting escalated delivered merged rejected split cancelled done";

fn rows(features: &[Summary]) -> Markup {
    html! {
        ul.rows {
            @for feature in features {
                li {
                    .what { (link(feature)) small { (feature.id) } }
                    .why { (remark(feature)) }
                    .state { (badges(feature)) }
                }
            }
        }
    }
}

fn section(id: &str, heading: &str, features: &[Summary]) -> Markup {
    html! {
        @if let Some(first) = features.first() {
            h2 id=(id) { (heading) }
            (rows(&features[..features.len().min(MAX_SHOWN)]))
            @if features.len() > MAX_SHOWN { p { a href={ "/features?status=" (first.status) } { "All " (features.len()) } } }
        }
    }
}

pub async fn since_yesterday(SignedIn(me): SignedIn) -> Page {
    let Overview { needs_you, delivered, running, queued, ended, last_night, tonight, simulated, cap, pauses } =
        me.overview().await?;
    let counts = [
        ("needs", "Needs you", &needs_you),
        ("delivered", "Delivered", &delivered),
        ("running", "Running", &running),
        ("queued", "Queued", &queued),
    ];
    let is_paused = pauses.iter().any(|scope| scope == "all");
    let content = html! {
        .heading {
            h1 { "Since yesterday" }
            @if me.may_act && me.client.is_none() {
                form #pause data-api="/pauses" {
                    button.quiet[!is_paused] name="paused" value=(!is_paused) data-flag { @if is_paused { "Resume the factory" } @else { "Pause the factory" } }
                    p.error role="alert" {}
                }
            }
        }
        @for scope in &pauses {
            @match scope.split_once(':') {
                Some(("project", name)) => form.notice.heading id={ "resume-" (name) } data-api="/pauses" {
                    span { "The project " (name) " is paused." }
                    @if me.may_act { input type="hidden" name="project" value=(name); button name="paused" value="false" data-flag { "Resume" } }
                    p.error role="alert" {}
                },
                Some(("feature" | "window", _)) => {},
                _ => p.notice { @if scope == "all" { "The factory is paused." } @else { "Paused: " (scope) } },
            }
        }
        .tiles {
            @for (id, name, features) in counts {
                @let real = features.iter().filter(|it| !it.simulated).count();
                a.tile.urgent[id == "needs" && !features.is_empty()] href={ "#" (id) } {
                    span { (name) }
                    @if real == 0 && !features.is_empty() { strong { (features.len()) } small { "simulated" } } @else {
                        strong { (real) }
                        @if real < features.len() { small { "and " (features.len() - real) " simulated" } }
                    }
                }
            }
            a.tile.wide href="/figures" {
                span { "Spent since noon" }
                strong { (tonight.dollars.map_or("unknown".into(), |it| format!("${it:.2}"))) @if let Some(cap) = cap { small { " of $" (cap) } } }
                @if let Some(cap) = cap { meter value=(tonight.dollars.unwrap_or(0.0)) max=(cap) high=(cap * 0.8) optimum="0" aria-label="Spend against the cap" {} }
                @if tonight.unpriced_calls > 0 { small { (tonight.unpriced_calls) " calls have no price" } }
                @if last_night.calls > 0 { small { "The night before: " (last_night) } }
                @if simulated.calls > 0 { small { "Simulated: " (simulated) } }
            }
        }
        @if !needs_you.is_empty() { h2 #needs { "Needs you" } }
        @for feature in needs_you.iter().take(MAX_SHOWN) {
            article.card.asks { .heading { h3 { (link(feature)) small { (feature.id) } } .state { (badges(feature)) } } (question(&me, feature)) }
        }
        (section("delivered", "Delivered", &delivered))
        (section("running", "Running", &running))
        (section("queued", "Queued", &queued))
        (section("ended", "Ended otherwise", &ended))
        @if counts.iter().all(|it| it.2.is_empty()) && ended.is_empty() {
            .empty {
                @if me.projects().is_empty() { p { "There is no project yet. Adopt a repository with " code { "nachtwerk init" } "." } } @else {
                    p { "Nothing is under way, and nothing has ended since yesterday." }
                    @if me.may_act { a.button.primary href="/submit" { "Submit a spec" } }
                }
            }
        }
    };
    let title =
        if needs_you.is_empty() { "Since yesterday".into() } else { format!("({}) Needs you", needs_you.len()) };
    Ok(frame(Some(&me), "/", &title, content))
}

/// As a form sends it: what is not chosen is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choice {
    project: String,
    status: String,
    after: Option<String>,
}

pub fn select(name: &str, all: &str, options: impl IntoIterator<Item = String>, chosen: &str) -> Markup {
    html! { select name=(name) aria-label=(name) { option value="" { (all) } @for it in options { option selected[it == chosen] { (it) } } } }
}

pub async fn list(SignedIn(me): SignedIn, Query(Choice { project, status, after }): Query<Choice>) -> Page {
    let page = me
        .features(Listing { project: Some(project.clone()), status: Status::parse(&status), after, limit: None })
        .await?;
    let older = page.next.map(|next| {
        serde_urlencoded::to_string([("project", &project), ("status", &status), ("after", &next)]).unwrap_or_default()
    });
    let content = html! {
        .heading {
            h1 { "Features" }
            form.filter {
                (select("project", "All projects", me.projects(), &project))
                (select("status", "Any status", STATUSES.split(' ').map(str::to_owned), &status))
                button { "Show" }
            }
        }
        @if me.may_act && !project.is_empty() {
            form.controls #pause data-api="/pauses" data-home {
                input type="hidden" name="project" value=(project);
                p { button.quiet name="paused" value="true" data-flag { "Pause " (project) } }
                p.error role="alert" {}
            }
        }
        @if page.items.is_empty() { .empty { p { "There is no feature to show." } } } @else { (rows(&page.items)) }
        @if let Some(older) = older { p { a.button href={ "?" (older) } { "Older" } } }
    };
    Ok(frame(Some(&me), "/features", "Features", content))
}

pub async fn actions(SignedIn(me): SignedIn, Query(Choice { after, .. }): Query<Choice>) -> Page {
    let page = me.deeds(after.as_deref()).await?;
    let content = html! {
        h1 { "What people did" }
        @if page.items.is_empty() { .empty { p { "Nobody has done anything yet." } } } @else {
            ul.rows {
                @for deed in &page.items { li { .what { (deed.action) small { (deed.subject) } } .why { (deed.author) } .state.dim { (time(deed.at)) } } }
            }
        }
        @if let Some(next) = page.next { p { a.button href={ "?after=" (next) } { "Older" } } }
    };
    Ok(frame(Some(&me), "/actions", "Log", content))
}

pub async fn submit(SignedIn(me): SignedIn) -> Page {
    let projects = me.projects();
    let content = html! {
        h1 { "Submit a spec" }
        form.card #submit data-api="/features" data-opens {
            .pair {
                label { "Project" select #project name="project" required {
                    @if projects.len() != 1 { option value="" { @if projects.is_empty() { "None yet: run nachtwerk init" } @else { "Choose one" } } }
                    @for name in &projects { option { (name) } }
                } }
                label { "Name" input #name name="name" required placeholder="export-orders"; }
            }
            label {
                "Spec, in Markdown or Gherkin"
                textarea.code #spec name="spec" rows="14" required placeholder="# Export orders as CSV\n\n## Acceptance criteria\n\n- AC-1: …" {}
            }
            label.check { input #now type="checkbox" name="now"; "Start now, without waiting for the takt" }
            p.error role="alert" {}
            button.primary { "Queue it" }
        }
    };
    Ok(frame(Some(&me), "/submit", "Submit", content))
}
