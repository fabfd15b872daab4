//! What is said of a feature, and to whom: channels get plain text for a phone, and GitHub a comment for the client.
//!
//! In a comment, all words that are not ours stand in a code fence, where they cannot mention people or close issues.

use std::sync::Arc;

use nachtwerk_connectors::channel::Message;
use nachtwerk_connectors::github::MAX_BODY;
use nachtwerk_core::artifact::Spec;
use nachtwerk_core::budget::By;
use nachtwerk_core::guard::Guard;
use nachtwerk_core::run::{Effect, Event, Problem, Question, Run, Status};
use nachtwerk_core::text::{clip, fenced, line};
use nachtwerk_store::{Feature, Filter, Notice};
use serde_json::{Value, json};

use crate::config::Project;
use crate::costs::total;
use crate::factory::With;
use crate::{Factory, Result, github};

/// Who hears of one project.
pub struct Audience {
    project: Option<Arc<Project>>,
    routes: Vec<String>,
    guard: Guard,
}

impl Audience {
    /// A notice for each channel. `aside` is added for the factory's own.
    pub fn tell(&self, message: &Message, aside: &str) -> Vec<Notice> {
        let to = |route: &String| {
            let text = format!("{}\n{}", message.text.trim(), if is_projects(route) { "" } else { aside });
            self.notice(route.clone(), Message { text: text.trim().to_owned(), ..message.clone() })
        };
        self.routes.iter().map(to).collect()
    }

    /// A comment on an issue or pull request.
    pub fn comment(&self, thread: Option<u64>, id: &str, text: String) -> Option<Notice> {
        let project = self.project.as_ref().filter(|project| project.is_on_github())?;
        let text = if project.simulated { format!("> **Simulated.**\n\n{text}") } else { text };
        Some(
            self.notice(
                format!("{}#{}", project.name, thread?),
                Message { id: id.to_owned(), text, ..Message::default() },
            ),
        )
    }

    /// Where the run came from, or else to the channels.
    pub fn publish(&self, feature: &Feature, id: String, own: &str, texts: &[String]) -> Vec<Notice> {
        let quoted = texts.iter().map(|text| fenced(&clip(text, MAX_BODY / 2 / texts.len())));
        let markdown = [clip(own, 4000)].into_iter().chain(quoted).collect::<Vec<_>>().join("\n\n");
        match self.comment(feature.pull().or(feature.origin.thread), &id, markdown.trim().to_owned()) {
            Some(comment) => vec![comment],
            None => {
                let text = clip(&format!("{own}\n\n{}", texts.join("\n\n")), 15_000);
                self.tell(&about(feature, "note", id, "has a note", text), "")
            }
        }
    }

    fn notice(&self, channel: String, message: Message) -> Notice {
        Notice { body: self.guard.redact_all(json!(message)).to_string(), id: message.id, channel, ..Notice::default() }
    }
}

/// A project's own channel may be its client's.
pub fn is_projects(route: &str) -> bool {
    route.contains('/')
}

/// The id of the notice that reports one event of a feature's run.
pub fn id_of(feature: &Feature, event: u64) -> String {
    format!("{}-{event}", feature.run.replace('#', "-"))
}

pub fn about(feature: &Feature, kind: &str, id: String, news: &str, text: String) -> Message {
    let Feature { client, project, title, simulated, .. } = feature;
    let whose = if client.is_empty() { String::new() } else { format!("{client}: ") };
    let data =
        json!({ "simulated": simulated, "client": client, "project": project, "feature": feature.id, "title": title });
    Message {
        subject: format!("{}{whose}{} {news}", if *simulated { "[simulated] " } else { "" }, feature.id),
        text: format!("{}\n\n{}", line(title, 100), text.trim()),
        data: data.as_object().cloned().unwrap_or_default(),
        kind: kind.to_owned(),
        id,
    }
}

fn options(question: &Question, limit: usize) -> String {
    let advice = |number| if number == 1 && question.problem != Problem::Approval { " (recommended)" } else { "" };
    let each = question.options.iter().zip(1..);
    each.map(|(offer, number)| format!("\n{number}. {}{}", line(&offer.label, limit), advice(number))).collect()
}

impl Factory {
    pub(crate) fn audience(&self, project: Option<Arc<Project>>) -> Audience {
        let config = self.config();
        Audience { routes: config.routes(project.as_deref()), guard: config.guard(project.as_deref()), project }
    }

    /// A foreground run's project has no file, whatever it is called.
    pub(crate) fn audience_of(&self, feature: &Feature) -> Audience {
        self.audience(feature.queue.is_empty().then(|| self.project(&feature.project).ok()).flatten())
    }

    /// All that is to be said of `event`, which `run` has just taken.
    pub(crate) async fn notices(
        &self,
        feature: &Feature,
        run: &Run,
        event: &Event,
        effects: &[Effect],
        with: &With<'_>,
    ) -> Result<Vec<Notice>> {
        let question =
            effects.iter().find_map(|effect| if let Effect::Ask(question) = effect { Some(question) } else { None });
        let is_news = run.status().has_ended() || matches!(event, Event::Queued { .. } | Event::Released { .. });
        let (id, mut notices) = (id_of(feature, run.events()), with.notices.to_vec());
        if (!is_news && question.is_none()) || with.next.is_some() || run.successor().is_some() {
            return Ok(notices);
        }
        let (audience, issue) = (self.audience_of(feature), feature.origin.issue());
        let (reason, news) = (run.reason(), format!("{id}-status"));
        let status = match run.status() {
            Status::Merged => Some("is merged.".into()),
            _ if !is_news || feature.origin.repairs.is_some() => None,
            Status::Delivered => with
                .delivery
                .pull_request
                .as_ref()
                .or(feature.delivery.pull_request.as_ref())
                .map(|url| format!("is delivered: {url}")),
            Status::Running => Some("has started.".into()),
            status if reason.is_empty() => {
                (status.has_ended() || status == Status::Queued).then(|| format!("is {status}."))
            }
            status => Some(format!("is {status}.\n\n{}", fenced(&reason))),
        };
        notices.extend(status.and_then(|status| audience.comment(issue, &news, format!("`{}` {status}", feature.id))));
        if !reason.is_empty() && matches!(run.status(), Status::Rejected | Status::Done) {
            let kind = if run.status() == Status::Rejected { "rejected" } else { "failed" };
            notices.extend(audience.tell(&about(feature, kind, news, &format!("has ended: {kind}"), reason), ""));
        }
        if let Some(question) = question {
            notices.extend(self.escalation(&audience, feature, question, "escalation", id.clone()).await?);
            let text = match github::is_open_to_reply(question) {
                true => {
                    let detail =
                        Some(&question.detail).filter(|it| !it.is_empty()).map(|it| fenced(&clip(it, MAX_BODY / 2)));
                    let how = match question.problem {
                        Problem::Approval => "Reply with `approve`, or with `reject:` and your reasons.",
                        Problem::Spec => "Reply with an option's number, or in your own words.",
                        _ => "Reply with an option's number, and after a colon any hint.",
                    };
                    let asked = fenced(&(clip(&question.text, 4000) + "\n" + &options(question, 500)));
                    format!(
                        "`{}` has a question.\n\n{asked}\n\n{}\n\n{how} That takes write permission.",
                        feature.id,
                        detail.unwrap_or_default()
                    )
                }
                false => format!("`{}` waits for its operator.", feature.id),
            };
            notices.extend(audience.comment(feature.pull().or(issue), &format!("{id}{}", github::QUESTION), text));
        }
        Ok(notices)
    }

    pub(super) async fn escalation(
        &self,
        audience: &Audience,
        feature: &Feature,
        question: &Question,
        kind: &str,
        id: String,
    ) -> Result<Vec<Notice>> {
        let mut notices = Vec::new();
        for (is_clients, question) in [(false, question.public()), (true, question.for_client())] {
            if audience.routes.iter().any(|route| is_projects(route) == is_clients) {
                let told = self.ask(audience, feature, question, kind, id.clone()).await?;
                notices.extend(told.into_iter().filter(|notice| is_projects(&notice.channel) == is_clients));
            }
        }
        Ok(notices)
    }

    async fn ask(
        &self,
        audience: &Audience,
        feature: &Feature,
        question: Question,
        kind: &str,
        id: String,
    ) -> Result<Vec<Notice>> {
        let mut text = format!("{}\n{}\n", clip(&question.text, 600), options(&question, 120));
        if !question.detail.is_empty() {
            text += &format!("\n{}\n", clip(&question.detail, 400));
        }
        let mut tried = Vec::<(String, usize)>::new();
        for step in self.store.steps(&feature.id).await?.into_iter().filter(|step| step.run == feature.run) {
            match tried.iter_mut().find(|(node, _)| *node == step.task.node) {
                Some((_, times)) => *times += 1,
                None => tried.push((step.task.node, 1)),
            }
        }
        let tried = tried.into_iter().map(|(node, times)| if times > 1 { format!("{node} ×{times}") } else { node });
        let needs_it = |name: &String| {
            Spec::key(name) == feature.spec_id || Spec::key(&feature.id).ends_with(&format!("-{}", Spec::key(name)))
        };
        let others = self.store.features(Filter::UnderWay(&feature.project)).await?;
        let waiting = others.into_iter().filter(|it| it.place.dependencies.iter().any(needs_it)).map(|it| it.id);
        let rules = audience.project.as_ref().map(|project| &project.questions);
        let fallback = rules.and_then(|rules| Some((rules.deadline?, super::watch::fallback(rules, &question)?)));
        let answer_with = format!("nachtwerk answer {} NUMBER [TEXT]", feature.id);
        let facts = [
            ("Tried", tried.collect::<Vec<_>>().join(", ")),
            ("Waiting for it", waiting.collect::<Vec<_>>().join(", ")),
            (
                "Deadline",
                fallback
                    .map(|(time, choice)| {
                        format!(
                            "after {:#}, the answer is `{choice}`",
                            jiff::SignedDuration::try_from(time.0).unwrap_or_default()
                        )
                    })
                    .unwrap_or_default(),
            ),
            ("Answer", answer_with.clone()),
        ];
        text.extend(
            facts
                .iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| format!("\n{name}: {}", line(value, 200))),
        );

        let news = format!(
            "{} you ({}, at {})",
            if kind == "reminder" { "still needs" } else { "needs" },
            question.problem,
            question.node
        );
        let mut message = about(feature, kind, id, &news, text);
        let labels: Value = question.options.iter().map(|offer| offer.label.clone()).collect();
        let data = json!({
            "node": question.node, "problem": question.problem, "question": question.text,
            "detail": clip(&question.detail, 6000), "options": labels, "answer_with": answer_with,
        });
        message.data.extend(data.as_object().cloned().unwrap_or_default());
        let cost = total(
            self.store.costs(Some(&feature.id), By::Project, 0..i64::MAX).await?.iter().filter(|row| !row.subscription),
        );
        Ok(audience.tell(&message, &if cost.calls > 0 { format!("Cost so far: {cost}") } else { String::new() }))
    }
}
