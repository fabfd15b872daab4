//! The morning digest: what needs an answer, what was delivered and what it cost, or why nothing ran.

use std::collections::{BTreeMap, HashSet};

use nachtwerk_connectors::channel::Message;
use nachtwerk_core::budget::By;
use nachtwerk_core::run::Status;
use nachtwerk_core::text::{SIMULATED, line, unmarked};
use nachtwerk_store::{CostRow, Filter};

use super::compose::is_projects;
use crate::costs::total;
use crate::views::{Summary, local, timestamp};
use crate::{Factory, Result};

/// Of each list.
const MAX_LINES: usize = 15;

impl Factory {
    /// Posts the digest if its time has come. Times that were missed collapse into one.
    pub(super) async fn post_digest(&self, now: i64) -> Result<()> {
        let Some(takt) = self.config().digest()? else { return Ok(()) };
        let mark = if self.only_simulates() { "digest:sim_" } else { "digest" };
        let since = self.store.since(mark).await?;
        let Some(tick) = takt.next(timestamp(since)).filter(|tick| *tick <= timestamp(now)) else { return Ok(()) };
        let config = self.config();
        let mut routes = BTreeMap::<_, HashSet<_>>::new();
        for name in self.project_names() {
            for route in config.routes(self.project(&name).ok().as_deref()) {
                routes.entry((route, name.starts_with(SIMULATED))).or_default().insert(name.clone());
            }
        }
        let mut features = self.store.features(Filter::All).await?;
        features.retain(|it| it.queue.is_empty() && (it.updated_at >= since || !it.status.has_ended()));
        let moved: HashSet<_> =
            features.iter().filter(|it| it.updated_at >= since && !it.held).map(|it| it.project.clone()).collect();
        let (summaries, costs) =
            (self.summaries(features).await?, self.store.costs(None, By::Project, since..now).await?);
        // Real money is real news, also if only a rehearsal has spent it.
        for row in
            costs.iter().filter(|row| !row.simulated && row.project.starts_with(SIMULATED) && !self.only_simulates())
        {
            config
                .routes(None)
                .into_iter()
                .for_each(|route| _ = routes.entry((route, false)).or_default().insert(unmarked(&row.project).into()));
        }
        for ((route, is_simulated), projects) in routes {
            let own: Vec<_> = summaries.iter().filter(|it| projects.contains(&it.project)).collect();
            let mut message = digest(&own, moved.is_disjoint(&projects), is_projects(&route));
            (message.id, message.text) = (
                format!("{}digest-{}", if is_simulated { SIMULATED } else { "" }, tick.as_second()),
                format!("Since {}.\n{}", local(timestamp(since)), message.text),
            );
            if is_simulated {
                message.subject.insert_str(0, "[simulated] ");
            }
            let sum = |(name, simulated, subscription)| {
                let fits = |it: &&CostRow| it.simulated == simulated && (simulated || it.subscription == subscription);
                // What a real model cost a rehearsal is real.
                let is_theirs = |row: &&CostRow| {
                    projects.contains(&row.project) || (!row.simulated && projects.contains(unmarked(&row.project)))
                };
                let sum = total(costs.iter().filter(fits).filter(is_theirs));
                (sum.calls > 0 || name == "Cost").then(|| format!("\n{name}: {sum}"))
            };
            let kinds = [("Cost", false, false), ("On subscriptions", false, true), ("Simulated", true, false)];
            let project = route.split_once('/').and_then(|(project, _)| self.project(project).ok());
            let notices = self.audience(project).tell(&message, &kinds.into_iter().filter_map(sum).collect::<String>());
            self.post(notices.into_iter().filter(|notice| notice.channel == route), is_simulated).await?;
        }
        Ok(self.store.set_mark(mark, &now).await?)
    }
}

fn digest(features: &[&Summary], nothing_ran: bool, is_clients: bool) -> Message {
    use Status::*;
    let entry = |it: &&&Summary| {
        let said = it
            .question
            .as_ref()
            .map(|question| if is_clients { question.for_client().text } else { question.text.clone() });
        // What holds up a running feature is an account or a cap that clients share.
        let cause = it.waits_for.clone().filter(|_| !is_clients || it.status != Running);
        let waits = it
            .paused
            .then(|| "It is paused.".into())
            .or(cause)
            .or(it.takt.map(|at| format!("It waits for the takt, {}.", local(at))));
        let more = said
            .or(waits)
            .or(it.reason.clone())
            .or(it.pull_request.clone())
            .or(it.branch.clone())
            .unwrap_or(it.status.to_string());
        format!("- {}: {}\n", it.id, line(&more, 160))
    };
    let groups: [(&str, &[Status]); 5] = [
        ("Needs you", &[Escalated, Waiting]),
        ("Delivered", &[Delivered]),
        ("Merged", &[Merged]),
        ("Ended", &[Done, Rejected, Split, Cancelled]),
        ("Under way", &[Running, Queued]),
    ];
    let mut text = match (nothing_ran, features.is_empty()) {
        (true, true) => "\nNothing ran, because nothing was queued.\n".to_owned(),
        (true, false) => "\nNothing ran. Each feature says why.\n".to_owned(),
        _ => String::new(),
    };
    let mut counts = Vec::new();
    for (heading, statuses) in groups {
        let members: Vec<_> = features.iter().filter(|it| statuses.contains(&it.status)).collect();
        if !members.is_empty() {
            counts.push(format!("{} {}", heading.to_lowercase(), members.len()));
            text += &format!("\n{heading}:\n{}", members.iter().take(MAX_LINES).map(entry).collect::<String>());
            text.extend((members.len() > MAX_LINES).then(|| format!("- and {} more\n", members.len() - MAX_LINES)));
        }
    }
    counts.extend(nothing_ran.then(|| "nothing ran".into()));
    Message { kind: "digest".into(), subject: format!("Nachtwerk: {}", counts.join(", ")), text, ..Message::default() }
}
