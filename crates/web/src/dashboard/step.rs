//! One step: exactly what it was given, its transcript with tool calls folded, and what it gave.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use nachtwerk_core::text::line;
use serde_json::Value;

use super::feature::{Asked, around, step_name};
use super::parts::{badge, duration, markdown, reveal};
use super::{Page, artifact};
use crate::access::SignedIn;

pub async fn page(
    SignedIn(me): SignedIn,
    Path((id, number)): Path<(String, i64)>,
    Query(Asked { holdouts }): Query<Asked>,
) -> Page {
    let (detail, it) = (me.show(&id, holdouts).await?, me.step(&id, number, holdouts).await?);
    let (step, log) = (&it.step, it.step.log.as_deref().unwrap_or_default());
    let content = html! {
        .heading {
            h2 { (step_name(step)) @if let Some(taken) = step.milliseconds { small { (duration(taken as f64 / 1000.0)) } } }
            .state { (badge(step.outcome)) }
        }
        @if it.hides_holdouts { (reveal(&me)) }
        .columns data-running[step.outcome == "running"] {
            section {
                h3 { "Transcript" }
                @if step.private && !holdouts { p.dim { "Hidden." } }
                @else if log.trim().is_empty() { p.dim { @if step.outcome == "running" { "A command's output appears when it ends." } @else { "There is no output." } } }
                @else if log.starts_with("\n[") { (transcript(log)) }
                @else { pre { (log) } }
            }
            section {
                h3 { "It was given" }
                p.dim { "Of other nodes' work it saw this and nothing else." }
                @if let Some(prompt) = &it.prompt { details.card #prompt { summary { strong { "instructions" } } pre { (prompt) } } }
                @for shown in &it.given { (artifact::card(&me, "given-", shown, false)) }
                @for answer in &it.answers { .card { strong { "From a human" } pre { (answer) } } }
                @if !it.gave.is_empty() { h3 { "It gave" } }
                @for shown in &it.gave { (artifact::card(&me, "gave-", shown, shown.value.is_some())) }
            }
        }
    };
    Ok(around(&me, &detail, "timeline", content))
}

/// An entry starts with `[name] ` after a blank line. Output that looks the same only gets a fold of its own.
fn transcript(log: &str) -> Markup {
    let mut entries = Vec::<(&str, String)>::new();
    for piece in log[2..].split("\n\n[") {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        match (piece.split_once("] ").filter(|(name, _)| is_name(name)), entries.last_mut()) {
            (Some((name, text)), _) => entries.push((name, text.to_owned())),
            (None, Some((_, last))) => last.extend(["\n\n[", piece]),
            (None, None) => entries.push(("output", format!("[{piece}"))),
        }
    }
    html! {
        @for (number, (name, text)) in entries.iter().enumerate() {
            @match *name {
                "model" => .said { (markdown(text)) },
                "usage" => p.dim { (text) },
                "error" => pre.error { (text) },
                _ => {
                    @let (call, result) = text.split_once('\n').unwrap_or((text, ""));
                    @let arguments = serde_json::from_str::<Value>(call).unwrap_or(call.into());
                    @let main = arguments.as_object().and_then(|it| it.values().next()?.as_str()).or(arguments.as_str());
                    details.call id={ "call-" (number) } {
                        summary { strong { (name) } " " code { (line(main.unwrap_or_default(), 90)) } }
                        pre { @match main.filter(|_| arguments.as_object().is_none_or(|it| it.len() == 1)) { Some(only) => (only), None => (format!("{arguments:#}")) } }
                        @if !result.trim().is_empty() { pre.result { (result.trim_end()) } }
                    }
                }
            }
        }
    }
}
