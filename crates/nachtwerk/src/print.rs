//! Results as text. All of it passes through [`Printer::print`], which removes what could drive a terminal.

use std::io::{BufWriter, Write};

use nachtwerk_core::artifact::Spec;
use nachtwerk_core::run::{Question, Status};
use nachtwerk_core::text::{line, printable};
use nachtwerk_engine::acceptance::Language;
use nachtwerk_engine::adopt::Probe;
use nachtwerk_engine::costs::{CostLine, Costs, Total, Whose};
use nachtwerk_engine::eval::Evaluation;
use nachtwerk_engine::views::{AuditEntry, Detail, MemoryEntry, StepView, Summary};
use nachtwerk_engine::{Presence, Sighting, Standing};
use serde::Serialize;

pub const NO_DAEMON: &str = "No daemon is running.\nStart one with `nachtwerk daemon`.";

#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

#[derive(Serialize)]
pub struct Overview<'a> {
    pub features: &'a [Summary],
    pub pauses: &'a [String],
    pub unqueued: &'a [(String, Sighting)],
    pub workers: &'a [Presence],
}

/// How a `run` ended.
#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub feature: Summary,
    pub parts: Vec<Summary>,
}

impl Printer {
    /// False if nobody reads any more, as after `head`. That is no error.
    pub fn print(self, data: &impl Serialize, text: impl FnOnce() -> String) -> bool {
        let mut out = BufWriter::new(std::io::stdout().lock());
        let written = match self.json {
            true => serde_json::to_writer_pretty(&mut out, data).map_err(Into::into).and_then(|()| writeln!(out)),
            false => writeln!(out, "{}", printable(text().trim_end())),
        };
        written.and_then(|()| out.flush()).is_ok()
    }
}

/// In a terminal, the widest columns are cut until a row fits. The first stays whole, since it names the row.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let mut widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let room = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| usize::from(size.ws_col));
    while room > 0
        && widths.iter().filter(|width| **width > 0).map(|width| width + 2).sum::<usize>() > room
        && let Some(widest) = widths.iter_mut().skip(1).filter(|width| **width > 8).max()
    {
        *widest -= 1;
    }
    let render = |row: &[String; N]| {
        let fit =
            |cell: &String, width| if cell.chars().count() > width { line(cell, width - 1) } else { cell.clone() };
        let cells = row
            .iter()
            .zip(widths)
            .filter(|(_, width)| *width > 0)
            .map(|(cell, width)| format!("{:width$}  ", fit(cell, width)));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(render).collect()
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

fn status(feature: &Summary) -> String {
    let marks = [
        (feature.paused || (feature.status == Status::Running && feature.waits_for.is_some()), ", paused"),
        (feature.simulated, " (simulated)"),
    ];
    marks.iter().filter(|(holds, _)| *holds).fold(feature.status.to_string(), |text, (_, mark)| text + mark)
}

pub fn features(features: &[Summary]) -> String {
    if features.is_empty() {
        return "There are no features yet. Queue one with `nachtwerk submit SPEC`.\n".into();
    }
    table(features.iter().map(|feature| [feature.id.clone(), status(feature), line(&feature.remark(), 160)]))
}

pub fn pauses(pauses: &[String]) -> String {
    if pauses.is_empty() { String::new() } else { format!("\nPaused: {}\n", pauses.join(", ")) }
}

pub fn workers(workers: &[Presence]) -> String {
    let row = |it: &Presence| {
        let state = format!("{} of {} slots{}", it.running, it.slots, if it.draining { ", draining" } else { "" });
        [format!("Worker {}", it.name), it.host.clone(), it.version.clone(), state]
    };
    if workers.is_empty() { format!("\n{NO_DAEMON}") } else { format!("\n{}", table(workers.iter().map(row))) }
}

pub fn evaluations(all: &[Evaluation]) -> String {
    let one = |it: &Evaluation| {
        let odds = it.odds.iter().map(|odds| {
            let [estimate, low, high] =
                [odds.estimate, odds.low, odds.high].map(|share| format!("{:.0}%", share * 100.0));
            [format!("  pass^{}", odds.k), format!("{estimate:>4}"), format!("{low} to {high}")]
        });
        let failed =
            it.trials.iter().filter_map(|trial| Some(format!("  {}: {}\n", trial.feature, trial.failure.as_ref()?)));
        let model = if it.simulated_model { "simulated model and counterparts" } else { "simulated counterparts" };
        let (trials, cost, seconds) = (it.trials.len(), &it.cost, it.mean_seconds);
        format!(
            "\n{} ({model}): trials: {trials}; mean time: {seconds:.1} s; cost: {cost}\n{}{}",
            it.variant,
            table(odds),
            failed.collect::<String>()
        )
    };
    let best = all.iter().max_by(|a, b| a.odds[0].estimate.total_cmp(&b.odds[0].estimate)).filter(|_| all.len() > 1);
    let verdict = best.map(|best| match all.iter().filter(|it| it.odds[0].high >= best.odds[0].low).count() {
        1 => format!("\n`{}` is the best: no other interval for pass^1 reaches its own.", best.variant),
        _ => "\nThe intervals for pass^1 overlap, so these trials do not show which is best.".into(),
    });
    all.iter().map(one).chain(verdict).collect()
}

fn question(feature: &Summary, question: &Question) -> String {
    let mut text = format!("\nQuestion from `{}` ({}):\n{}", question.node, question.problem, indented(&question.text));
    text += &indented(&indented(&question.detail));
    for (offer, number) in question.options.iter().zip(1..) {
        text += &format!(
            "  {number}. {}{}\n",
            offer.label,
            if number == 1 && feature.status == Status::Escalated { " (recommended)" } else { "" }
        );
    }
    text += &format!("Answer with: nachtwerk answer {} NUMBER [TEXT]\n", feature.id);
    if feature.foreground {
        text += &format!("Then repeat your `nachtwerk run` command with `--key {}`.\n", feature.key());
    }
    text
}

pub fn outcome(outcome: &Outcome) -> String {
    let describe = |feature: &Summary| match &feature.question {
        Some(open) => format!("{}: {}\n{}", feature.id, status(feature), question(feature, open)),
        None => format!("{}: {}\n{}", feature.id, status(feature), indented(&feature.remark())),
    };
    std::iter::once(&outcome.feature).chain(&outcome.parts).map(describe).collect()
}

pub fn step_name(step: &StepView) -> String {
    let counts = [("round", step.round), ("attempt", step.attempt)];
    counts
        .iter()
        .filter(|(_, count)| *count > 1)
        .fold(step.node.clone(), |name, (what, count)| format!("{name}, {what} {count}"))
}

pub fn detail(detail: &Detail) -> String {
    let feature = &detail.summary;
    let facts = [
        ("Project", Some(feature.project.clone())),
        ("Status", Some(status(feature))),
        ("", Some(line(&feature.remark(), 2000)).filter(|remark| !remark.is_empty() && feature.question.is_none())),
        ("Part of", feature.parent.clone()),
        ("Needs", Some(feature.dependencies.join(", ")).filter(|ids| !ids.is_empty())),
        ("Built on", feature.onto.clone()),
        ("Branch", feature.branch.clone()),
        ("Commit", feature.commit.clone()),
        ("Cost", Some(total(&detail.cost).join(", ")).filter(|_| detail.cost.calls > 0 || !feature.simulated)),
        ("Simulated cost", Some(total(&detail.simulated_cost).join(", ")).filter(|_| detail.simulated_cost.calls > 0)),
        ("Subscription", (detail.subscription.calls > 0).then(|| total(&detail.subscription)[..2].join(", "))),
    ];
    let mut text = format!("{}: {}\n", feature.id, feature.title);
    text += &indented(&table(facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]))));
    let head =
        detail.criteria.first().map(|_| ["", "", "kind", "tasks", "own tests", "holdout", "review"].map(String::from));
    let criteria = head.into_iter().chain(detail.criteria.iter().map(|row| {
        let [mut kind, tasks, tests, holdout, review] = Language::English.cells(row, |text| line(text, 40));
        // It is known only from a finished verification.
        kind.retain(|_| detail.acceptance.is_some());
        [row.evidence.id.clone(), line(&row.text, 40), kind, tasks, tests, holdout, review]
    }));
    let steps = detail.steps.iter().map(|step| {
        let time = step.milliseconds.map(|time| format!("{:.1}s", time as f64 / 1000.0)).unwrap_or_default();
        [step_name(step), step.outcome.to_owned(), time, line(&step.summary, 100)]
    });
    let answers = detail.escalations.iter().filter_map(|asked| {
        let answer = asked.answer.as_ref()?;
        Some([line(&asked.question.text, 80), answer.choice.to_string(), line(&answer.text, 80)])
    });
    let parts = if detail.parts.is_empty() { String::new() } else { features(&detail.parts) };
    for (heading, body) in
        [("Criteria", table(criteria)), ("Steps", table(steps)), ("Answers", table(answers)), ("Parts", parts)]
    {
        if !body.is_empty() {
            text += &format!("\n{heading}\n{}", indented(&body));
        }
    }
    text + &feature.question.as_ref().map(|open| question(feature, open)).unwrap_or_default()
}

pub fn logs(steps: &[StepView]) -> String {
    let log = |step: &StepView| {
        format!("=== {}: {} ===\n{}\n\n", step_name(step), step.outcome, step.log.as_deref().unwrap_or_default().trim())
    };
    if steps.is_empty() { "No step has started yet.".into() } else { steps.iter().map(log).collect() }
}

fn total(total: &Total) -> [String; 3] {
    let money = match (total.dollars, total.unpriced_calls) {
        (None, _) => "no price set".to_owned(),
        (Some(dollars), 0) if dollars > 0.0 && dollars < 0.005 => "under $0.01".to_owned(),
        (Some(dollars), 0) => format!("${dollars:.2}"),
        (Some(dollars), unpriced) => format!("${dollars:.2} and {unpriced} calls without a price"),
    };
    let reserved = total.reserved_dollars;
    let money = if reserved > 0.0 {
        format!("{money}, and up to ${reserved:.2} for calls without a recorded end")
    } else {
        money
    };
    let (fresh, cached) =
        (total.input_tokens + total.output_tokens + total.cache_write_tokens, total.cache_read_tokens);
    let cached = if cached > 0 { format!(" and {cached} cached") } else { String::new() };
    [format!("{} calls", total.calls), format!("{fresh} tokens{cached}"), money]
}

pub fn costs(costs: &Costs) -> String {
    let row = |name: String, model: Option<String>, sum: &Total, subscription: bool, simulated: bool| {
        let [calls, tokens, money] = total(sum);
        let marks = [(subscription, "(subscription, not billed)"), (simulated, "(simulated)")];
        let marks: Vec<_> = marks.iter().filter(|(holds, _)| *holds).map(|(_, mark)| *mark).collect();
        [name, model.unwrap_or_default(), calls, tokens, money, marks.join(" ")]
    };
    let line = |CostLine { whose, total }: &CostLine| {
        let Whose { client, project, feature, node, model, step, subscription, simulated } = whose.clone();
        let parts: Vec<_> =
            [feature.or(project), node, step.map(|step| format!("step {step}"))].into_iter().flatten().collect();
        let client = if client.is_empty() { "(no client)".into() } else { line(&client, 60) };
        row(if parts.is_empty() { client } else { parts.join(" ") }, model, total, subscription, simulated)
    };
    let sums = [(&costs.real, false, false), (&costs.subscription, true, false), (&costs.simulated, false, true)];
    let sums =
        sums.into_iter().filter(|(sum, ..)| sum.calls > 0).map(|(sum, a, b)| row("Total".into(), None, sum, a, b));
    if costs.lines.is_empty() {
        "No model has been called.".into()
    } else {
        table(costs.lines.iter().map(line).chain(sums))
    }
}

pub fn audit(entries: &[AuditEntry]) -> String {
    let row = |AuditEntry { at, node, decision: it, .. }: &AuditEntry| {
        let time = at.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T").to_string();
        [
            time,
            node.clone(),
            it.event.to_string(),
            it.verdict.to_string(),
            line(&it.hook, 30),
            line(&it.call, 60),
            line(&it.reason, 100),
        ]
    };
    if entries.is_empty() { "No hook has run.".into() } else { table(entries.iter().map(row)) }
}

pub fn memory(entries: &[MemoryEntry]) -> String {
    let entry = |it: &MemoryEntry| {
        format!("{}. {} in {} ({})\n{}", it.id, it.source, it.feature, it.project, indented(&it.text))
    };
    if entries.is_empty() { "Nothing is remembered yet.".into() } else { entries.iter().map(entry).collect() }
}

pub fn spec(spec: &Spec) -> String {
    let facts = [
        ("Status", Some(spec.status.clone().unwrap_or("none".into()))),
        ("Status in its index", spec.listed_status.clone()),
        ("Id", spec.id.clone()),
        ("Priority", (spec.priority != 0).then(|| spec.priority.to_string())),
        ("Needs", Some(spec.dependencies.join(", ")).filter(|ids| !ids.is_empty())),
    ];
    let facts: String = facts.into_iter().filter_map(|(name, value)| Some(format!("{name}: {}\n", value?))).collect();
    let criteria = table(spec.criteria.iter().map(|criterion| [criterion.id.clone(), line(&criterion.text, 2000)]));
    let list = |(heading, items): (&str, &Vec<String>)| {
        let listed: String = items.iter().map(|item| format!("- {}\n", line(item, 500))).collect();
        if items.is_empty() { listed } else { format!("\n{heading}\n{listed}") }
    };
    format!(
        "{}\n{facts}\n{criteria}{}",
        spec.label(),
        [("Out of scope", &spec.exclusions), ("Open questions", &spec.open_questions)].map(list).concat()
    )
}

pub fn sightings(specs: &[Sighting]) -> String {
    let row = |it: &Sighting| {
        [
            line(&it.path, 200),
            line(it.status.as_deref().unwrap_or_default(), 30),
            it.standing.to_string().replace('_', " "),
            line(&it.note, 200),
        ]
    };
    let hint = specs
        .iter()
        .any(|it| it.standing == Standing::Offered)
        .then_some("\nWhat was ready before the first scan is only offered; add --queue, or submit single specs.");
    if specs.is_empty() {
        "No committed file fits `specs`.".into()
    } else {
        table(specs.iter().map(row)) + hint.unwrap_or_default()
    }
}

pub fn unqueued(specs: &[(String, Sighting)]) -> String {
    let row = |(project, it): &(String, Sighting)| {
        let why = if it.standing == Standing::Offered {
            format!("queue it with `nachtwerk scan -p {project} --queue`")
        } else {
            line(&it.note, 160)
        };
        [project.clone(), line(&it.path, 200), why]
    };
    if specs.is_empty() {
        String::new()
    } else {
        format!("\nReady, but not queued\n{}", indented(&table(specs.iter().map(row))))
    }
}

pub fn probe(Probe { project, about, health, detail }: &Probe) -> String {
    let about = project.as_ref().map_or(about.clone(), |project| format!("{project}: {about}"));
    format!("{health:6}  {about:22}  {}", detail.trim().replace('\n', "\n        "))
}
