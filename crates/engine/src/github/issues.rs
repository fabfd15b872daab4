//! Issues: a label makes one a feature, a reply answers its question, and closing it cancels the work.

use std::path::PathBuf;

use jiff::SignedDuration;
use nachtwerk_connectors::github::Issue;
use nachtwerk_core::run::{Choice, Event, Problem, Question, Status};
use nachtwerk_core::text::{fenced, normalised};
use nachtwerk_store::{Deed, Feature, Filter, Origin};
use nachtwerk_workspace::Mirror;

use super::{Errors, Look};
use crate::notices::id_of;
use crate::{Error, Order, Reply, Result, Submitted, specs};

/// Ends the id of a comment that asks.
pub const QUESTION: &str = "-question";
/// Starts a comment on a pull request that is meant for the builder.
pub const COMMAND: &str = "/nachtwerk";

/// Money, the machine and holdouts are the operator's business, and the client reads GitHub.
pub fn is_open_to_reply(question: &Question) -> bool {
    !question.private && !question.is_operators
}

/// The path in a line `Spec: features/export.md`, which may be a link.
fn pointer(body: &str) -> Option<PathBuf> {
    let (label, rest) = body.lines().find(|line| !line.trim().is_empty())?.split_once(':')?;
    let rest = rest.trim_matches([' ', '*', '`', '[']).split(['`', ']']).next()?;
    let path = rest.split_once("/blob/").and_then(|(_, rest)| rest.split_once('/')).map_or(rest, |(_, path)| path);
    let is_pointer = label.trim_matches([' ', '*', '#']).eq_ignore_ascii_case("spec") && path.contains(['/', '.']);
    is_pointer.then(|| path.trim_start_matches("./").trim_matches('/').into())
}

/// What a comment answers. A word or number is a choice only if it stands alone or before a colon: "Cancel buttons are
/// red" and "2 weeks" are words for the agent. Words alone answer only an agent, so that "thanks" buys no round.
fn reply(own: String, question: &Question) -> Option<Reply> {
    let marks: &[_] = if question.problem == Problem::Spec { &[':', '\n'] } else { &[':', '\n', ','] };
    let (first, rest) = own.split_once(marks).unwrap_or((&own, ""));
    let word = first.trim_matches([' ', '`', '*', '.', '!', ')']).to_lowercase().replace("approved", "approve");
    let is_offered = |choice| choice == Choice::Cancel || question.options.iter().any(|offer| offer.choice == choice);
    let is_choice = word.parse().is_ok_and(|n| (1..=question.options.len()).contains(&n))
        || Choice::parse(&word).is_some_and(is_offered);
    let (choice, text) = match is_choice {
        true => (word, rest.trim().to_owned()),
        false if question.problem != Problem::Spec => return None,
        false => (Choice::Retry.to_string(), own),
    };
    Some(Reply { choice, text, ..Reply::default() })
}

impl Look<'_> {
    pub(super) async fn follow_issues(&self, errors: &mut Errors) -> Result<()> {
        let (project, store) = (self.project, &self.factory.store);
        let own = |it: &Feature| it.queue.is_empty() && project.is_that_of(it);
        for feature in store.features(Filter::UnderWay(&project.name)).await?.iter().filter(|it| own(it)) {
            errors.keep(self.listen(feature).await)?;
        }
        let triggers =
            project.triggers.iter().filter_map(|(name, it)| Some((it.label.as_deref()?, Some(project.graph_of(name)))));
        // A trigger's label is the more special one, so it goes first.
        for (label, graph) in triggers.chain([(project.github.label(), None)]).collect::<Vec<_>>() {
            let issues = self.github.labelled(label).await?;
            let features =
                if issues.is_empty() { Vec::new() } else { store.features(Filter::Project(&project.name)).await? };
            for issue in &issues {
                let is_of_it =
                    |it: &&Feature| own(it) && it.parent.is_none() && it.origin.issue() == Some(issue.number);
                let earlier: Vec<_> = features.iter().filter(is_of_it).collect();
                if earlier.iter().all(|it| matches!(it.status, Status::Cancelled | Status::Rejected | Status::Done)) {
                    errors.keep(self.take_in(issue, label, graph).await)?;
                }
            }
        }
        Ok(())
    }

    /// A labelling is used once. That is noted apart from its feature, which another issue can come to point to.
    async fn take_in(&self, issue: &Issue, label: &str, graph: Option<&str>) -> Result<()> {
        let mark = format!("issue:{}:{}", self.project.name, issue.number);
        let last = self.factory.store.mark::<u64>(&mark).await?;
        let Some(labelling) = self.github.labelling(issue.number, label).await?.filter(|it| Some(it.id) > last) else {
            return Ok(());
        };
        let actor = labelling.actor.unwrap_or_default().login;
        if !self.github.may_write(&actor).await? {
            return Ok(());
        }
        let origin = Origin { thread: Some(issue.number), labelled: Some(labelling.id), ..Origin::default() };
        // Its author can edit it at any time, and whoever labelled it has read only what was there then.
        let has_changed = issue.updated_at.duration_since(labelling.created_at) > SignedDuration::from_secs(1);
        let result = if has_changed && !self.github.may_write(&issue.user.clone().unwrap_or_default().login).await? {
            Err(Error::Input(
                "it has changed since it was labelled; read it, then take the label away and add it again".into(),
            ))
        } else {
            self.queue(issue, graph, origin).await
        };
        let Err(Error::Input(why)) = result else {
            result?;
            self.log(&actor, "label".into(), &format!("{}#{}", self.project.name, issue.number)).await?;
            return Ok(self.factory.store.set_mark(&mark, &labelling.newest).await?);
        };
        let (id, text) = (format!("refused-{}", labelling.id), format!("This is not queued.\n\n{}", fenced(&why)));
        let notice = self.factory.audience(Some(self.project.clone())).comment(Some(issue.number), &id, text);
        self.factory.post(notice, self.project.simulated).await
    }

    /// [`Error::Input`] is for the issue's readers, so the operator's own mistakes are not that.
    async fn queue(&self, issue: &Issue, graph: Option<&str>, origin: Origin) -> Result<()> {
        let (factory, remote) = (self.factory, self.project.remote());
        let (head, body) = (remote.head().await?.0, normalised(issue.body.as_deref().unwrap_or_default()));
        let order = Order::on(&factory.config(), self.project.clone(), graph, head.clone()).map_err(Error::lasting)?;
        let mut order = match pointer(&body) {
            Some(path) => {
                let own = path.clone();
                let wanted = move |file: &std::path::Path| {
                    specs::is_index(file) || (file.starts_with(&own) && specs::is_of_interest(file))
                };
                let (found, _) = specs::read_all(&Mirror::new(self.site, remote).files(&head, wanted).await?);
                let refuse = |why: &str| Err(Error::Input(format!("{}: {why}", path.display())));
                match &found[..] {
                    [one] if let Some(why) = &one.trouble => return refuse(why),
                    [one] => order.with(one.spec.clone()),
                    _ => return refuse("this is not one spec on the base branch; correct the path"),
                }
            }
            None => order.with_text(&format!("issue-{}", issue.number), &format!("# {}\n\n{body}", issue.title))?,
        };
        order.origin = Origin { graph: order.origin.graph.take(), ..origin };
        let (now, (id, submitted)) = (factory.store.now().await?, factory.place(&order).await?);
        if submitted == Submitted::New {
            tracing::info!("{id}: queued from issue {}", issue.number);
            return factory.enqueue(&order, now).await.map(drop);
        }
        match factory.feature(&id).await? {
            earlier if earlier.origin.labelled == order.origin.labelled => Ok(()),
            earlier if earlier.can_start_anew() => factory.start_anew(earlier, &order, now).await,
            earlier => Err(Error::Input(format!("it is the feature `{id}` already, which is {}", earlier.status))),
        }
    }

    async fn log(&self, login: &str, action: String, subject: &str) -> Result<()> {
        let (author, client) = (format!("{login} (GitHub)"), self.project.client.clone().unwrap_or_default());
        Ok(self
            .factory
            .store
            .add_deeds([Deed { author, action, subject: subject.to_owned(), client, ..Deed::default() }])
            .await?)
    }

    async fn listen(&self, feature: &Feature) -> Result<()> {
        let issue = feature.origin.issue();
        if let Some(number) = issue.filter(|_| feature.pull().is_none())
            && self.github.is_closed(number).await?
        {
            tracing::info!("{}: cancelled, since its issue is closed", feature.id);
            return self.factory.record(feature, &Event::Cancelled, &Default::default()).await.map(drop);
        }
        let question = feature.question.as_ref().filter(|question| is_open_to_reply(question));
        let (Some(question), Some(thread)) = (question, feature.pull().or(issue)) else { return Ok(()) };
        let (comments, id) = (self.github.comments(thread).await?, id_of(feature, feature.asked.0) + QUESTION);
        let after = comments.iter().skip_while(|it| it.notice() != Some(&id)).skip(1);
        // The parts of a split share their issue, and a reply is to the question above it.
        let replies = after.take_while(|it| !it.notice().is_some_and(|id| id.ends_with(QUESTION)));
        let mut is_unclear = false;
        for comment in replies.filter(|it| it.notice().is_none() && !it.author().ends_with("[bot]")).collect::<Vec<_>>()
        {
            let body = normalised(&comment.body);
            let own =
                body.lines().filter(|line| !line.starts_with('>')).collect::<Vec<_>>().join("\n").trim().to_owned();
            if own.is_empty() || own.starts_with(['@', '/']) || !self.github.may_write(comment.author()).await? {
                continue;
            } else if let Some(reply) = reply(own, question) {
                tracing::info!("{}: answered by {} on GitHub", feature.id, comment.author());
                let reply = Reply { by: Some(comment.author().to_owned()), ..reply };
                let action = format!("answer {}", reply.choice);
                self.factory.answer(&feature.id, Reply { to: Some(feature.asked.0), ..reply }).await?;
                return self.log(comment.author(), action, &feature.id).await;
            }
            is_unclear = true;
        }
        if is_unclear {
            let text =
                "That is not taken as an answer. Start with an option's number and a colon, such as `1: go ahead`.";
            let hint = self.factory.audience_of(feature).comment(Some(thread), &format!("{id}-hint"), text.into());
            self.factory.post(hint, feature.simulated).await?;
        }
        Ok(())
    }
}
