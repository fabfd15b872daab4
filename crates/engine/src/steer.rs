//! What a human can do to a feature that exists. It needs only the database, so it works while the daemon is down.

use nachtwerk_core::budget::Micros;
use nachtwerk_core::run::{Answer, Choice, Event, Illegal, Status};
use nachtwerk_core::text::suggest;
use nachtwerk_store::Feature;

use crate::factory::With;
use crate::github::Repair;
use crate::views::is_called;
use crate::{Error, Factory, Order, Result};

/// A human's reply to a question.
#[derive(Default)]
pub struct Reply {
    /// `retry`, `cancel`, `approve`, `reject`, or an option's number.
    pub choice: String,
    pub text: String,
    pub rounds: Option<u32>,
    pub budget: Option<Micros>,
    /// Who gives it.
    pub by: Option<String>,
    /// The event that raised the question, if it must not go to a later one.
    pub to: Option<u64>,
}

impl Factory {
    pub(crate) async fn answer(&self, id: &str, reply: Reply) -> Result<()> {
        let feature = self.feature(id).await?;
        let question =
            feature.question.as_ref().ok_or(Error::Illegal { feature: id.to_owned(), source: Illegal::NoQuestion })?;
        // A bare `retry` would send an agent back to the same doubt, so it stands for the recommended option.
        let recommended =
            question.options.first().filter(|offer| offer.choice.as_str() == reply.choice && reply.text.is_empty());
        let offer = reply
            .choice
            .parse::<usize>()
            .ok()
            .and_then(|number| question.options.get(number.checked_sub(1)?))
            .or(recommended);
        let choice =
            offer.map(|offer| offer.choice).or(Choice::parse(&reply.choice.to_lowercase())).ok_or_else(|| {
                let (count, last) = (question.options.len(), question.options.last().map(|offer| offer.choice));
                let words = if last == Some(Choice::Reject) { "`approve`, `reject`" } else { "`retry`, `cancel`" };
                Error::Input(format!(
                    "`{}` is no answer; give {words} or a number from 1 to {count}, then your text",
                    reply.choice
                ))
            })?;
        let text = self.redact(&feature, &format!("{}\n{}", offer.map_or("", |offer| &offer.text), reply.text));
        let answer = Answer { choice, text, rounds: reply.rounds, budget: reply.budget, by: reply.by, to: reply.to };
        let with = With { blobs: &[answer.note()], ..With::default() };
        self.record(&feature, &Event::Answered(answer), &with).await.map(drop)
    }

    /// Lets an escalated feature go on, sends one with a pull request back for repair, or gives a cancelled or rejected
    /// one a new run on today's base.
    pub(crate) async fn retry(&self, id: &str, reply: Reply, now: bool) -> Result<()> {
        let earlier = self.feature(id).await?;
        let refuse = |why: &str| Err(Error::Input(format!("`{id}` is {}; {why}", earlier.status)));
        let is_repair = earlier.pull().is_some() && !earlier.closed;
        match earlier.status {
            Status::Escalated => return self.answer(id, Reply { choice: Choice::Retry.to_string(), ..reply }).await,
            Status::Cancelled | Status::Rejected if !earlier.queue.is_empty() => {
                return refuse("start it again with a new --key");
            }
            Status::Delivered | Status::Cancelled | Status::Rejected if is_repair && earlier.queue.is_empty() => {}
            Status::Cancelled | Status::Rejected
                if !reply.text.is_empty() || reply.rounds.is_some() || reply.budget.is_some() =>
            {
                return refuse("a new run starts from the spec alone, so leave out the text, --rounds and --budget");
            }
            Status::Cancelled | Status::Rejected if earlier.can_start_anew() => {}
            _ => {
                return refuse(
                    "only a feature that is escalated, cancelled or rejected, or has an open pull request, can be retried",
                );
            }
        }
        let (config, project) = (self.config(), self.project(&earlier.project)?);
        if !project.is_that_of(&earlier) {
            return refuse("its project's `repository` or `simulated` has changed since, so submit the spec again");
        } else if is_repair {
            let note = Some(reply.text)
                .filter(|text| !text.is_empty())
                .map(|text| format!("## The operator asks\n\n{text}\n\n"));
            let repair =
                Repair { onto: earlier.delivery.onto.clone(), note: note.unwrap_or_default(), ..Repair::default() };
            return self.repair(&project, &self.site()?, &earlier, repair).await;
        }
        let base = project.head().await?;
        let mut order = Order::on(&config, project, earlier.origin.graph.as_deref(), base)?;
        (order.spec, order.origin) = (self.load(earlier.spec.as_ref()).await?, earlier.origin.clone());
        order.inputs.digests = self.replay(&earlier).await?.inputs().clone();
        let due_from = if now || earlier.origin.lane.is_some() { 0 } else { self.store.now().await? };
        self.start_anew(earlier, &order, due_from).await
    }

    pub(crate) async fn rewind(&self, feature: &Feature, node: &str, text: &str) -> Result<()> {
        let graph = self.graph(&feature.run).await?;
        let names = || graph.nodes.iter().map(|it| it.name.as_str());
        let missing = || Error::Input(format!("`{}` has no node `{node}`; {}", feature.id, suggest(node, names())));
        let node =
            names().find(|name| *name == node).or(names().find(|name| is_called(name, node))).ok_or_else(missing)?;
        if feature.closed {
            return Err(Error::Input(format!("the pull request of `{}` is closed; submit its spec anew", feature.id)));
        }
        let event = Event::Rewound { node: node.to_owned(), text: self.redact(feature, text) };
        self.record(feature, &event, &With::default()).await.map(drop)
    }

    /// Without `node`, the message must have only one possible reader: it may hold what the others must not know.
    pub(crate) async fn tell(&self, feature: &Feature, node: Option<&str>, text: &str) -> Result<()> {
        let run = self.replay(feature).await?;
        let agents = run
            .graph()
            .nodes
            .iter()
            .enumerate()
            .filter(|(id, it)| it.kind_name() == "agent" && run.state(*id).0 == "running");
        let readers: Vec<_> = agents
            .map(|(_, it)| it.name.as_str())
            .filter(|name| node.is_none_or(|node| is_called(name, node)))
            .collect();
        let why = match readers[..] {
            _ if text.trim().is_empty() => "the message is empty; write something".into(),
            [node] => {
                let event =
                    Event::Told { node: node.to_owned(), text: format!("A message: {}", self.redact(feature, text)) };
                return self.record(feature, &event, &With::default()).await.map(drop);
            }
            [] => {
                let source = Illegal::NotRunning(node.unwrap_or("an agent").into());
                return Err(Error::Illegal { feature: feature.id.clone(), source });
            }
            _ => format!("several agents are running; name one of {}", readers.join(", ")),
        };
        Err(Error::Input(why))
    }

    fn redact(&self, feature: &Feature, text: &str) -> String {
        self.config().guard(self.project(&feature.project).ok().as_deref()).redact(text.trim())
    }

    pub async fn forget(&self, entry: i64) -> Result<()> {
        let missing =
            || Error::Input(format!("there is no entry {entry}; `nachtwerk memory list` shows their numbers"));
        self.store.forget(entry).await?.then_some(()).ok_or_else(missing)
    }
}
