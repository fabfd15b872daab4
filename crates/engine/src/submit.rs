//! How an order becomes a feature. The same spec gives the same feature, however often and from wherever it comes.

use std::collections::HashMap;
use std::str::FromStr;

use nachtwerk_core::artifact::{Blob, Spec, Type};
use nachtwerk_core::run::{Event, Status};
use nachtwerk_core::text::{SIMULATED, unmarked};
use nachtwerk_store::{Delivery, Feature, Place};
use nachtwerk_workspace::random_hex;

use crate::factory::With;
use crate::start::Start;
use crate::{Error, Factory, Order, Result, order};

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
}
