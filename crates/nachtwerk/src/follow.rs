//! The commands that go on printing: `status --watch` and `logs --follow`.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use nachtwerk_core::run::Status;
use nachtwerk_core::text::printable;
use nachtwerk_engine::Result;
use nachtwerk_engine::operator::Operator;

use crate::print::{self, Printer};

const EVERY: Duration = Duration::from_secs(1);
const CLEAR: &str = "\x1b[H\x1b[2J";

/// With `watches`, again whenever it changes.
pub async fn status(me: &Operator, project: Option<&str>, all: bool, watches: bool, out: Printer) -> Result<()> {
    let mut shown = None;
    me.factory.broken_projects().for_each(|error| eprintln!("error: {}", printable(&error.to_string())));
    loop {
        let (features, pauses, unqueued) =
            (me.status(project, all).await?, me.pauses().await?, me.factory.unqueued(project).await?);
        let workers = me.factory.workers().await?;
        let text = print::features(&features)
            + &print::unqueued(&unqueued)
            + &print::pauses(&pauses)
            + &print::workers(&workers);
        if shown.as_ref() != Some(&text) {
            if watches && !out.json && std::io::stdout().is_terminal() {
                print!("{CLEAR}");
            }
            let is_read = out.print(
                &print::Overview { features: &features, pauses: &pauses, unqueued: &unqueued, workers: &workers },
                || text.clone(),
            );
            if !watches || !is_read {
                return Ok(());
            }
        }
        shown = Some(text);
        tokio::time::sleep(EVERY).await;
    }
}

/// Until the feature has ended or needs a human.
pub async fn logs(me: &Operator, id: &str, node: Option<&str>, holdouts: bool) -> Result<()> {
    let (mut printed, mut last) = (HashMap::<_, String>::new(), None);
    loop {
        let goes_on = matches!(me.factory.summary(id).await?.status, Status::Queued | Status::Running);
        for step in me.factory.logs(id, node, holdouts).await? {
            let (log, known) = (step.log.as_deref().unwrap_or_default(), printed.entry(step.id).or_default());
            // The final transcript can differ from the one that grew: it has its subagents' in it, and may be cut.
            let same = known.chars().zip(log.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
            if same < log.len() {
                let head = (last.replace(step.id) != Some(step.id))
                    .then(|| format!("\n=== {} ===\n", print::step_name(&step)));
                let mut out = std::io::stdout().lock();
                if write!(out, "{}{}", head.unwrap_or_default(), printable(&log[same..]))
                    .and_then(|()| out.flush())
                    .is_err()
                {
                    return Ok(());
                }
                *known = log.to_owned();
            }
        }
        if !goes_on {
            return Ok(());
        }
        tokio::time::sleep(EVERY).await;
    }
}
