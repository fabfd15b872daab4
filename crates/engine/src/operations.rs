//! What an operator can do. Each operation needs only the database, so all work while the daemon is down.

use std::collections::HashMap;
use std::str::FromStr;

use nachtwerk_core::artifact::{Blob, Spec, Type};
use nachtwerk_core::budget::Micros;
use nachtwerk_core::run::{Answer, Choice, Event, Illegal, Status};
use nachtwerk_core::text::{SIMULATED, printable, suggest, unmarked};
use nachtwerk_store::{Delivery, Feature, Filter, Place};
use nachtwerk_workspace::{Site, random_hex};

use crate::factory::{Start, With};
use crate::github::Repair;
use crate::views::is_called;
use crate::{Error, Factory, Order, Result, order};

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

/// What `submit` made of a spec.
#[derive(Clone, Copy, PartialEq)]
pub enum Submitted {
    New,
    /// A feature requires the same already.
    Known,
    /// Its feature is under way with other criteria, and now asks which to build.
    Changed,
}

/// The name of a foreground run, which becomes part of its branch's.
#[derive(Clone)]
pub struct Key(String);

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(key: &str) -> std::result::Result<Self, Self::Err> {
        let is_plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let fits = is_plain && (1..=100).contains(&key.len()) && !key.starts_with('-');
        fits.then(|| Self(key.to_owned()))
            .ok_or("it becomes part of a branch name; use up to 100 letters, digits, `-` and `_`")
    }
}

impl Factory {
    pub(crate) async fn feature(&self, id: &str) -> Result<Feature> {
        if let Some(feature) = self.store.feature(&printable(id)).await? {
            return Ok(feature);
        }
        let all = self.store.features(Filter::All).await?;
        Err(Error::Input(format!(
            "there is no feature `{id}`; {}",
            suggest(id, all.iter().map(|feature| feature.id.as_str()))
        )))
    }

    /// Queues specs for the daemon, and returns each one's feature.
    pub async fn submit(&self, orders: &[Order], now: bool) -> Result<Vec<(String, Submitted)>> {
        let (mut ids, mut places) = (HashMap::new(), Vec::new());
        for order in orders {
            let (id, submitted) = self.place(order).await?;
            places.push((id.clone(), submitted));
            if submitted == Submitted::New {
                order.refuse_taken_branch(&id).await?;
            }
            if ids.insert(id.clone(), &order.spec).is_some_and(|other| *other != order.spec) {
                return Err(Error::Input(format!(
                    "two of these specs would both become `{id}`; rename one of the files"
                )));
            }
        }
        let (mut all, due_from) = (Vec::new(), if now { 0 } else { self.store.now().await? });
        for (order, (mut id, mut submitted)) in orders.iter().zip(places) {
            // Another process may take the place between the look and the write.
            while submitted == Submitted::New && !self.queue(order, &id, "", due_from).await? {
                (id, submitted) = self.place(order).await?;
            }
            if submitted != Submitted::New {
                self.submit_again(&self.feature(&id).await?, order, now).await?;
            }
            all.push((id, submitted));
        }
        Ok(all)
    }

    async fn submit_again(&self, feature: &Feature, order: &Order, now: bool) -> Result<()> {
        let (old, new) = (self.load::<Spec>(feature.spec.as_ref()).await?.unwrap_or_default(), order.place(0));
        let priority = (order.priority.is_some() || new.priority != old.priority).then_some(new.priority);
        let is_set = order.dependencies.is_some() || new.dependencies != old.dependencies;
        let place = self.move_in_queue(feature, priority, is_set.then_some(&new.dependencies), now).await?;
        if let Some(spec) = &order.spec {
            self.stop_if_changed(feature, spec).await?;
        }
        if now && place.dependencies.is_empty() && feature.origin.lane.is_none() {
            let feature = self.feature(&feature.id).await?;
            let with =
                With { delivery: Delivery { onto: Some(String::new()), ..Delivery::default() }, ..With::default() };
            self.record_if_legal(&feature, &Event::Released { base: Some(order.base.clone()) }, with).await?;
        }
        Ok(())
    }

    /// What is None stays as it is, whoever set it.
    pub(crate) async fn move_in_queue(
        &self,
        feature: &Feature,
        priority: Option<i64>,
        dependencies: Option<&[String]>,
        now: bool,
    ) -> Result<Place> {
        let old = &feature.place;
        let new = Place {
            due_from: if now { 0 } else { old.due_from },
            priority: priority.unwrap_or(old.priority),
            dependencies: dependencies.unwrap_or(&old.dependencies).to_vec(),
        };
        if new != *old {
            self.store.set_place(&feature.id, &new).await?;
        }
        Ok(new)
    }

    /// Stops a feature that is under way, if `new` requires something else than its spec.
    pub(crate) async fn stop_if_changed(&self, feature: &Feature, new: &Spec) -> Result<()> {
        let old = self
            .load::<Spec>(
                feature.spec.as_ref().filter(|_| !feature.status.has_ended() && feature.origin.repairs.is_none()),
            )
            .await?;
        let changes = self.config().guard(None).redact(&old.map(|old| old.changes(new)).unwrap_or_default().join("\n"));
        if changes.is_empty() || feature.question.as_ref().is_some_and(|question| question.detail == changes) {
            return Ok(());
        }
        let blobs = [Blob::json(new)];
        let event = Event::SpecChanged { spec: blobs[0].digest.clone(), changes };
        if self.record_if_legal(feature, &event, With { blobs: &blobs, ..With::default() }).await? {
            tracing::info!("{}: stopped, since its spec has changed", feature.id);
        }
        Ok(())
    }

    /// Queues a spec that a scan found and that has never been a feature.
    pub(crate) async fn enqueue(&self, order: &Order, due_from: i64) -> Result<String> {
        let (id, submitted) = self.place(order).await?;
        if submitted == Submitted::New {
            order.refuse_taken_branch(&id).await?;
            self.queue(order, &id, "", due_from).await?;
        }
        Ok(id)
    }

    /// The id that an order's feature has or would get.
    pub(crate) async fn place(&self, order: &Order) -> Result<(String, Submitted)> {
        let name = order::feature_id(&order.project.name, &order.name);
        let mut version = 0;
        loop {
            version += 1;
            let id = if version == 1 { name.clone() } else { format!("{name}-v{version}") };
            let Some(earlier) = self.store.feature(&id).await? else { return Ok((id, Submitted::New)) };
            if earlier.project != order.project.name || !earlier.queue.is_empty() {
                continue;
            }
            let (old, new) = (
                self.load::<Spec>(earlier.spec.as_ref()).await?.unwrap_or_default(),
                order.spec.clone().unwrap_or_default(),
            );
            // What was turned down may get another try with other words alone.
            let is_same = if matches!(earlier.status, Status::Cancelled | Status::Rejected) {
                old == new
            } else {
                old.essence() == new.essence()
            };
            let is_kin =
                old.title == new.title || old.criteria.iter().any(|criterion| new.criteria.contains(criterion));
            match order.project.is_that_of(&earlier) {
                true if is_same => return Ok((id, Submitted::Known)),
                _ if earlier.status.has_ended() => {}
                true if is_kin => return Ok((id, Submitted::Changed)),
                _ => {
                    let fix = format!("run `nachtwerk cancel {id}` first, or rename the file if it is another feature");
                    return Err(Error::Input(format!(
                        "`{id}` is still {} with another spec or repository; {fix}",
                        earlier.status
                    )));
                }
            }
        }
    }

    /// Starts a run that only a worker for its own queue takes, or finds the one with this key.
    pub async fn start_foreground(&self, order: &Order, key: Option<Key>) -> Result<String> {
        let id = key.map_or_else(|| format!("{}-{}", order.name, random_hex(3)), |key| key.0);
        let id = match order.project.simulated {
            true => format!("{SIMULATED}{}", unmarked(&id)),
            false if id.starts_with(SIMULATED) => {
                return Err(Error::Input(format!("`{SIMULATED}` is reserved; add --simulate, or choose another key")));
            }
            false => id,
        };
        if self.store.feature(&id).await?.is_none() {
            order.refuse_taken_branch(&id).await?;
        }
        let mut own = order.clone();
        own.dependencies = Some(Vec::new());
        if self.queue(&own, &id, &id, 0).await? {
            return Ok(id);
        }
        let earlier = self.feature(&id).await?;
        let differences = [
            ("origin (it was submitted to the daemon)", earlier.queue != id),
            ("repository", earlier.repository != order.project.remote().shown()),
            ("spec", earlier.spec != order.spec.as_ref().map(|spec| Blob::json(spec).digest)),
            ("graph", self.store.graph_of(&earlier.run).await? != Blob::json(&order.graph.source).digest),
        ];
        match differences.iter().find(|(_, differs)| *differs) {
            Some((what, _)) => {
                Err(Error::Input(format!("the key `{id}` belongs to a run with another {what}; choose a new key")))
            }
            None => Ok(id),
        }
    }

    /// False if the id is taken.
    pub(crate) async fn queue(&self, order: &Order, id: &str, queue: &str, due_from: i64) -> Result<bool> {
        let feature = Feature {
            id: id.to_owned(),
            project: order.project.name.clone(),
            client: order.project.client.clone().unwrap_or_default(),
            repository: order.project.remote().shown(),
            title: order.title.clone(),
            queue: queue.to_owned(),
            run: format!("{id}#1"),
            queued_at: self.store.now().await?,
            place: order.place(due_from),
            origin: order.origin.clone(),
            simulated: order.project.simulated,
            ..Feature::default()
        };
        match self.begin(feature, order, None).await {
            Err(Error::Store(nachtwerk_store::Error::Conflict)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Starts a run for `order`, `after` an ended one if the feature is not new.
    async fn begin(&self, feature: Feature, order: &Order, after: Option<String>) -> Result<()> {
        order.check_inputs()?;
        let mut inputs = order.inputs.clone();
        if order.graph.takes.contains(&Type::Inventory) {
            inputs.add(Type::Inventory, Blob::json(&self.inventory(&order.project, &order.base).await?));
        }
        let released =
            feature.place.due_from == 0 && feature.place.dependencies.is_empty() && feature.origin.lane.is_none();
        self.start(&Start::new(feature, &order.graph, order.spec.as_ref(), &inputs, &order.base, released, after)?)
            .await
    }

    pub(crate) async fn start_anew(&self, earlier: Feature, order: &Order, due_from: i64) -> Result<()> {
        let (origin, delivery) = (order.origin.clone(), Delivery::default());
        let mut feature = Feature { queued_at: self.store.now().await?, delivery, origin, ..earlier.next_run() };
        feature.place.due_from = due_from;
        self.begin(feature, order, Some(earlier.run)).await
    }

    pub(crate) async fn mark_merged(&self, feature: &Feature) -> Result<()> {
        if self.record_if_legal(feature, &Event::Merged, With::default()).await? {
            tracing::info!("{}: {}", feature.id, Status::Merged);
        }
        Ok(())
    }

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
            return self.repair(&project, &Site::open(&config.home.cache)?, &earlier, repair).await;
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

    /// The one feature whose id is or starts with `prefix`, or else the one simulated feature.
    pub async fn resolve(&self, prefix: &str) -> Result<String> {
        let marked = format!("{SIMULATED}{}", unmarked(prefix));
        let prefix = if self.only_simulates() { &marked } else { prefix };
        let mut ids = self.store.ids(prefix).await?;
        if ids.is_empty() {
            ids = self.store.ids(&marked).await?;
        }
        match &ids[..] {
            [first, ..] if first == prefix || unmarked(first) == prefix => Ok(first.clone()),
            [only] if !prefix.is_empty() => Ok(only.clone()),
            [] | [_] => Ok(self.feature(prefix).await?.id),
            several => Err(Error::Input(format!("`{prefix}` could be {}; write more of the id", several.join(", ")))),
        }
    }

    pub async fn forget(&self, entry: i64) -> Result<()> {
        let missing =
            || Error::Input(format!("there is no entry {entry}; `nachtwerk memory list` shows their numbers"));
        self.store.forget(entry).await?.then_some(()).ok_or_else(missing)
    }
}
