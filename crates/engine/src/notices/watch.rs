//! What is said because time passes: reminders, deadlines, the digest, and the alarm of a factory that is stuck.
//!
//! Each notice's id follows from stored state, so it is sent once however often and by however many daemons it is posted.

use std::time::Duration;

use nachtwerk_connectors::channel::Message;
use nachtwerk_core::run::{Choice, Problem, Question, Status};
use nachtwerk_core::text::line;
use nachtwerk_store::{Feature, Filter};
use tokio::time::Instant;

use super::compose::{about, id_of};
use crate::config::{Fallback, Questions, Time};
use crate::views::{Summary, timestamp};
use crate::{Error, Factory, Reply, Result};

const EVERY: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Watch {
    looked: Option<Instant>,
    /// The last progress, and since when there has been work without any more.
    standstill: Option<(i64, Instant)>,
}

/// The answer that a deadline gives. It never approves, and never grants money or rounds.
pub fn fallback(rules: &Questions, question: &Question) -> Option<Choice> {
    let has_advice =
        question.problem == Problem::Spec && question.options.first().is_some_and(|it| !it.text.is_empty());
    match rules.default? {
        // A release that is stuck halfway must hold back the next.
        Fallback::Cancel => (question.problem != Problem::Environment).then_some(Choice::Cancel),
        Fallback::Recommended => (has_advice && !question.private).then_some(Choice::Retry),
    }
}

impl Watch {
    pub async fn keep(&mut self, factory: &Factory) -> Result<()> {
        let patience = factory.config().alarm_after();
        if self.looked.is_some_and(|last| last.elapsed() < EVERY.min(patience)) {
            return Ok(());
        }
        self.looked = Some(Instant::now());
        let (now, mut features) = (factory.store.now().await?, factory.store.features(Filter::UnderWay("")).await?);
        let simulates = factory.only_simulates();
        features.retain(|feature| feature.queue.is_empty() && feature.simulated >= simulates);
        for feature in &features {
            factory.press(feature, now).await?;
        }
        factory.post_digest(now).await?;

        let mut work = factory.summaries(features).await?;
        work.retain(|it| it.is_due && !it.paused && it.simulated == simulates);
        let progress = factory.store.last_change(simulates).await?;
        self.standstill = self
            .standstill
            .filter(|(known, _)| *known == progress)
            .or(Some((progress, Instant::now())))
            .filter(|_| !work.is_empty());
        if self.standstill.is_some_and(|(_, since)| since.elapsed() >= patience) {
            let pauses = factory.store.pauses().await?;
            let causes =
                pauses.iter().filter(|it| !it.scope.starts_with("window:")).map(|it| line(&it.cause, 300) + "\n");
            let mut alarm = alarm(&work, progress, causes.collect());
            alarm.id.insert_str(0, if simulates { nachtwerk_core::text::SIMULATED } else { "" });
            factory.post(factory.audience(None).tell(&alarm, ""), simulates).await?;
        }
        Ok(())
    }
}

fn alarm(work: &[Summary], progress: i64, causes: String) -> Message {
    let names: Vec<_> = work.iter().take(10).map(|it| format!("{} ({})", it.id, it.status)).collect();
    let last =
        if progress > 0 { format!(" since {}", crate::views::local(timestamp(progress))) } else { String::new() };
    Message {
        kind: "alarm".into(),
        id: format!("alarm-{progress}"),
        subject: "Nachtwerk has work and makes no progress".into(),
        text: format!(
            "No step has ended{last}. Waiting: {}.\n{causes}See `nachtwerk status` and the daemon's log.",
            names.join(", ")
        ),
        ..Message::default()
    }
}

impl Factory {
    /// Reminds of a feature's question, or answers it at its deadline.
    async fn press(&self, feature: &Feature, now: i64) -> Result<()> {
        let (Some(question), Ok(project)) = (&feature.question, self.project(&feature.project)) else { return Ok(()) };
        let ((event, asked_at), rules) = (feature.asked, &project.questions);
        let has_passed = |time: Option<Time>| time.is_some_and(|time| now - asked_at >= time.0.as_millis() as i64);
        let id = id_of(feature, event);
        if let Some(choice) = fallback(rules, question).filter(|_| has_passed(rules.deadline)) {
            let reply = Reply {
                choice: choice.to_string(),
                by: Some("the deadline".into()),
                to: Some(event),
                ..Reply::default()
            };
            match self.answer(&feature.id, reply).await {
                Err(Error::Illegal { .. }) => return Ok(()),
                other => other?,
            }
            let taken = if choice == Choice::Cancel { Status::Cancelled.as_str() } else { &question.options[0].label };
            let message = about(
                feature,
                "deadline",
                format!("{id}-deadline"),
                "met its deadline",
                format!("{}\n\nNobody answered, so: {taken}", question.for_client().text),
            );
            self.post(self.audience_of(feature).tell(&message, ""), feature.simulated).await
        } else if has_passed(rules.remind) {
            let (audience, id) = (self.audience_of(feature), format!("{id}-reminder"));
            self.post(self.escalation(&audience, feature, question, "reminder", id).await?, feature.simulated).await
        } else {
            Ok(())
        }
    }
}
