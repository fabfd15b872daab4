//! Figures over time as bar charts, and by project, node and model. A page is of real work or of simulated, never both.

use axum::extract::Query;
use maud::{Markup, html};
use nachtwerk_engine::operator::{Figure, Period};

use super::overview::select;
use super::parts::duration;
use super::{Page, frame};
use crate::access::SignedIn;

struct Chart {
    title: &'static str,
    /// None where there is nothing to divide by.
    value: fn(&Figure) -> Option<f64>,
    text: fn(f64) -> String,
}

fn share(part: i64, whole: i64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

const COST: Chart = Chart { title: "Cost", value: |it| Some(it.dollars), text: |it| format!("${it:.2}") };
const TIME: Chart = Chart { title: "Time in steps", value: |it| Some(it.seconds), text: duration };
const CHARTS: [Chart; 6] = [
    Chart { title: "Features delivered", value: |it| Some(it.delivered as f64), text: |it| it.to_string() },
    Chart {
        title: "Delivered in the first round",
        value: |it| share(it.first_pass, it.delivered),
        text: |it| format!("{:.0}%", it * 100.0),
    },
    Chart {
        title: "Rounds for each feature",
        value: |it| share(it.rounds, it.delivered),
        text: |it| format!("{it:.1}"),
    },
    Chart { title: "Escalations", value: |it| Some(it.escalations as f64), text: |it| it.to_string() },
    TIME,
    COST,
];

impl Chart {
    fn label(&self, figure: &Figure) -> String {
        (self.value)(figure).map_or("–".into(), self.text)
    }

    fn most(&self, figures: &[Figure]) -> f64 {
        figures.iter().filter_map(self.value).fold(0.0, f64::max)
    }

    fn over_time(&self, total: &Figure, days: &[Figure]) -> Markup {
        let most = self.most(days);
        html! {
            figure.card {
                figcaption { span { (self.title) } strong { (self.label(total)) } }
                svg viewBox={ "0 0 " (days.len() * 10) " 100" } preserveAspectRatio="none" role="img" aria-label={ (self.title) " for each day" } {
                    @for (day, x) in days.iter().zip((1..).step_by(10)) {
                        @if let Some(height) = (self.value)(day).filter(|value| *value > 0.0).map(|value| (value / most * 100.0).max(2.0)) {
                            rect x=(x) y=(format!("{:.1}", 100.0 - height)) width="8" height=(format!("{height:.1}")) { title { (day.name) ": " (self.label(day)) } }
                        }
                    }
                }
                .axis { span { (days[0].name) } @if most > 0.0 { span { "highest " ((self.text)(most)) } } span { "today" } }
            }
        }
    }

    fn ranking(&self, by: &str, figures: &[Figure]) -> Markup {
        let mut ranked: Vec<_> =
            figures.iter().filter_map(|it| Some((it, (self.value)(it).filter(|value| *value > 0.0)?))).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        html! {
            @if !ranked.is_empty() {
                figure.card {
                    figcaption { span { (self.title) " by " (by) } }
                    @for (figure, value) in ranked.iter().take(12) {
                        label.bar { span { (figure.name) } progress value=(value) max=(ranked[0].1) {} span { (self.label(figure)) } }
                    }
                }
            }
        }
    }
}

pub async fn page(SignedIn(me): SignedIn, Query(period): Query<Period>) -> Page {
    let (days, project) = (period.days.unwrap_or(30), period.project.clone().unwrap_or_default());
    let it = me.figures(period).await?;
    let content = html! {
        .heading {
            h1 { "Figures " @if it.simulated { span.badge.simulated { "simulated" } } }
            form.filter {
                (select("project", "All projects", me.projects(), &project))
                select name="days" aria-label="Period" { @for it in [7, 30, 90, 365] { option value=(it) selected[it == days] { (it) " days" } } }
                select name="simulated" aria-label="Kind of work" { option value="false" { "Real" } option value="true" selected[it.simulated] { "Simulated" } }
                button { "Show" }
            }
        }
        @if it.projects.is_empty() {
            .empty {
                p { "There was no " @if it.simulated { "simulated" } @else { "real" } " work in these days." }
                @if !it.simulated { a.button href="?simulated=true" { "Show simulated work" } }
            }
        } @else {
            @if it.total.unpriced_calls > 0 { p.notice { "The cost leaves out " (it.total.unpriced_calls) " calls to models without a price." } }
            .charts { @for chart in &CHARTS { (chart.over_time(&it.total, &it.days)) } }
            .charts {
                (COST.ranking("project", &it.projects)) (COST.ranking("node", &it.nodes)) (COST.ranking("model", &it.models))
                (TIME.ranking("project", &it.projects)) (TIME.ranking("node", &it.nodes)) (TIME.ranking("model", &it.models))
            }
        }
    };
    Ok(frame(Some(&me), "/figures", "Figures", content))
}
