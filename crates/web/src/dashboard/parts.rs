//! What several pages show: states, times, a question with its buttons, and agents' Markdown made harmless.

use jiff::Timestamp;
use maud::{Markup, PreEscaped, html};
use nachtwerk_core::run::Problem;
use nachtwerk_engine::operator::Operator;
use nachtwerk_engine::views::{Summary, local};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

pub fn tone(word: &str) -> &'static str {
    match word {
        "delivered" | "merged" | "done" | "passed" | "approved" | "accepted" => "good",
        "escalated" | "waiting" | "asking" | "blocked" | "stopped" | "paused" | "changes_requested" => "warn",
        "failed" | "rejected" | "fault" => "bad",
        "running" => "busy",
        _ => "idle",
    }
}

pub fn badge(word: &str) -> Markup {
    html! { span.badge.(tone(word)) { (word.replace('_', " ")) } }
}

pub fn badges(feature: &Summary) -> Markup {
    html! {
        (badge(feature.status.as_str()))
        @if feature.priority != 0 && !feature.status.has_ended() { span.badge.idle { "priority " (feature.priority) } }
        @if feature.paused { (badge("paused")) }
        @if feature.simulated { span.badge.simulated { "simulated" } }
    }
}

/// The script turns it into the reader's own time.
pub fn time(at: Timestamp) -> Markup {
    html! { time datetime=(at) { (local(at)) } }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

/// With what stands between backticks as code.
pub fn sentence(text: &str) -> Markup {
    html! { @for (number, part) in text.split('`').enumerate() { @if number % 2 == 1 { code { (part) } } @else { (part) } } }
}

pub fn link(feature: &Summary) -> Markup {
    html! { a href={ "/features/" (feature.id) } { (feature.title) } }
}

fn is_web(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

/// What came of a feature, or what it waits for.
pub fn remark(feature: &Summary) -> Markup {
    html! {
        @if let Some(url) = feature.pull_request.as_ref().filter(|url| feature.status.has_ended() && is_web(url)) {
            a href=(url) { "Pull request " (url.rsplit('/').next().unwrap_or_default()) }
        } @else if let Some(takt) = feature.takt.filter(|_| feature.waits_for.is_none() && feature.question.is_none()) {
            "Waits for the takt, " (time(takt))
        } @else {
            (sentence(&feature.remark()))
        }
    }
}

/// A form whose fields go to the API as one of a feature's actions.
pub fn action(feature: &str, name: &str, content: Markup) -> Markup {
    html! {
        form id={ (feature) "-" (name) } data-api={ "/features/" (feature) "/actions" } {
            input type="hidden" name="action" value=(name);
            (content)
            p.error role="alert" {}
        }
    }
}

/// Its id holds the question's, so that words typed for one never appear under the next.
pub fn question(me: &Operator, feature: &Summary) -> Markup {
    let Some(question) = &feature.question else { return html! {} };
    let id = feature.question_id.unwrap_or_default();
    let cause = match question.problem {
        Problem::Spec => "A question about the spec",
        Problem::Code => "A problem with the code",
        Problem::Budget => "A limit is reached",
        Problem::Environment => "A problem with the surroundings",
        Problem::Approval => "It waits for your approval",
    };
    let buttons = html! {
        input type="hidden" name="question_id" value=(id) data-number;
        textarea id={ (feature.id) "-words-" (id) } name="text" rows="1" aria-label="Your words to the agent" placeholder="Your words to the agent (optional)" {}
        .buttons {
            @for (offer, number) in question.options.iter().zip(1..) {
                @let ends = offer.choice.as_str() == "cancel";
                button.primary[number == 1].quiet[ends] name="choice" value=(number) data-confirm=[ends.then_some("Cancel this feature?")] {
                    (offer.label)
                    @if number == 1 && question.problem != Problem::Approval { small { "recommended" } }
                }
            }
        }
    };
    html! {
        p.asked { (sentence(&question.text)) }
        p.dim { (cause) @if !question.node.is_empty() { ", at " code { (question.node) } } }
        @if !question.detail.is_empty() {
            details id={ (feature.id) "-detail" } open[question.problem == Problem::Approval] { summary { "Details" } pre { (question.detail) } }
        }
        @if question.options.is_empty() && question.private && me.sees_holdouts {
            p { a.button href={ "/features/" (feature.id) "?holdouts=true" } { "Show the question; it may quote holdouts" } }
        } @else if me.may_act && !question.options.is_empty() {
            (action(&feature.id, "answer", buttons))
        }
    }
}

pub fn reveal(me: &Operator) -> Markup {
    html! {
        p.hidden {
            "This may quote holdouts, which no builder has seen. "
            @if me.sees_holdouts { a.button href="?holdouts=true" { "Show holdouts" } }
        }
    }
}

/// HTML in it is shown as text, images are not loaded, and only links to the web are links.
pub fn markdown(text: &str) -> Markup {
    let mut is_link = false;
    let events =
        Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS)
            .filter_map(|event| match event {
                Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
                Event::Start(Tag::HtmlBlock) => Some(Event::Start(Tag::Paragraph)),
                Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::Paragraph)),
                Event::Start(Tag::Image { .. }) | Event::End(TagEnd::Image) => None,
                Event::TaskListMarker(_) => None,
                // They would become inline styles.
                Event::Start(Tag::Table(columns)) => {
                    Some(Event::Start(Tag::Table(vec![pulldown_cmark::Alignment::None; columns.len()])))
                }
                Event::Start(Tag::Link { ref dest_url, .. }) => {
                    is_link = is_web(dest_url);
                    is_link.then_some(event)
                }
                Event::End(TagEnd::Link) => is_link.then_some(event),
                other => Some(other),
            });
    let mut rendered = String::new();
    pulldown_cmark::html::push_html(&mut rendered, events);
    html! { .prose { (PreEscaped(rendered)) } }
}
