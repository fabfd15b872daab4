//! Whether a step may call a model, and which: the caps that it books against, and the pauses of accounts and caps.
//!
//! What concerns all features is settled once, in the store. The others then wait, and ask nobody.

use std::time::Duration;

use jiff::Timestamp;
use nachtwerk_agents::{Driver, Model, Outage, Room};
use nachtwerk_core::Digest;
use nachtwerk_core::budget::{Amount, Micros, Usage, dollars};
use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_core::text::is_same_name;
use nachtwerk_store::{Balance, Booking, Call, Cap, Covers, Pause};
use secrecy::ExposeSecret;

use super::Step;
use crate::costs::night_and_month;
use crate::crash::Point;
use crate::views::{local, timestamp};

/// A database that is away for a moment should not cost a conversation.
const ATTEMPTS: u32 = 20;
const ADVICE: &str = "Check the provider's key, address and credit, and the model's name. A daemon sees a changed variable only after a restart.";

pub(super) async fn patiently<T, F: Future<Output = nachtwerk_store::Result<T>>>(
    query: impl Fn() -> F,
) -> Result<T, Halt> {
    for _ in 1..ATTEMPTS {
        match query().await {
            Ok(value) => return Ok(value),
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
    query().await.map_err(Halt::fault)
}

/// The scopes of a pause of the whole account, and of one model there. A new key is a new account.
fn scopes(model: &Model) -> [String; 2] {
    let key = model.key.as_ref().map(ExposeSecret::expose_secret);
    let account = format!("account:{}-{}", model.provider, &Digest::of(format!("{} {key:?}", model.url)).short()[..6]);
    [account.clone(), format!("{account}/{}", model.name)]
}

/// For a cap that features share: its name, and when it starts anew.
type Shared = Option<(String, Timestamp)>;

/// A step's use of one model.
pub(super) struct Account {
    pub model: Model,
    has_fallback: bool,
}

impl Account {
    /// The first of a role's choices that is not paused. After each fault, the next one comes first.
    pub async fn choose(step: &Step, role: &str) -> Result<(Driver, Self), Halt> {
        let mut choices = step.config.staff(&step.project, role, &step.node().staff)?;
        let (count, pauses) = (choices.len(), patiently(|| step.factory.store.pauses()).await?);
        choices.rotate_left(step.task.faults as usize % count);
        // Whoever watches a foreground run would wait in vain for another feature's question.
        let binds = |pause: &&Pause| {
            pause.asked_by.as_ref().is_none_or(|asker| *asker != step.feature.id && step.feature.queue.is_empty())
        };
        let mut waits = Vec::new();
        for (driver, model) in choices {
            let scopes = scopes(&model);
            match pauses.iter().filter(binds).find(|pause| scopes.contains(&pause.scope)) {
                Some(pause) => waits.push(pause),
                None => return Ok((driver, Self { model, has_fallback: count > 1 })),
            }
        }
        let soonest =
            waits.into_iter().min_by_key(|pause| pause.ends_at.unwrap_or(i64::MAX)).cloned().unwrap_or_default();
        Err(Halt::Paused { cause: soonest.cause, pause: Some(soonest.scope) })
    }

    pub async fn suspend(&self, step: &Step, outage: Outage, cause: String) -> Result<Halt, Halt> {
        let (store, [account, model]) = (&step.factory.store, scopes(&self.model));
        let scope = if matches!(outage, Outage::Credential) { account } else { model };
        let pause = if let Outage::Limit(time) = outage {
            let end = patiently(|| store.now()).await? + time.as_millis() as i64;
            let cause = format!("{} is at its limit until {}. {cause}", self.model.name, local(timestamp(end)));
            Pause { scope, cause, ends_at: Some(end), asked_by: None }
        } else {
            let cause = format!("It waits for the answer to {}. {cause}", step.feature.id);
            Pause { scope, cause, ends_at: None, asked_by: Some(step.feature.id.clone()) }
        };
        let asks = pause.asked_by.is_some();
        // Nobody would hear of a question for which real work waits.
        if asks && (!step.feature.queue.is_empty() || step.feature.simulated != self.model.simulated) {
            return Ok(Halt::environment(format!("{cause}\n{ADVICE}")));
        }
        Ok(match patiently(|| store.pause(&pause)).await? && asks {
            true => Halt::environment(format!("{cause}\n{ADVICE} Other features that need it wait for this answer.")),
            false => Halt::Paused {
                cause: if asks { cause } else { pause.cause },
                pause: (!self.has_fallback).then_some(pause.scope),
            },
        })
    }

    fn caps(step: &Step) -> Result<Vec<(Cap, Shared)>, Halt> {
        let (config, client) = (&step.config, &step.feature.client);
        let mut caps = vec![
            (Cap { covers: Covers::Run, allowed: step.task.grants.on(step.project.budget()) }, None),
            (Cap { covers: Covers::Step, allowed: step.limits.amount }, None),
        ];
        let [night, month] = night_and_month(Timestamp::now()).map_err(Halt::environment)?;
        let shared = |covers, cost: Micros, name, end| {
            (Cap { covers, allowed: Amount { tokens: u64::MAX, cost } }, Some((name, end)))
        };
        let own = config.clients.iter().find(|(name, _)| is_same_name(name, client));
        let since = |period: [Timestamp; 2]| period[0].as_millisecond();
        caps.extend(own.map(|(_, cap)| {
            shared(Covers::Client { since: since(month) }, cap.max_cost.0, format!("client {client}"), month[1])
        }));
        caps.extend(
            config
                .night
                .map(|cap| shared(Covers::All { since: since(night) }, cap.max_cost.0, "night".into(), night[1])),
        );
        Ok(caps)
    }

    pub async fn book(&self, step: &Step, usage: Option<Usage>, wanted: Amount) -> Result<Room, Halt> {
        let Model { name, subscription, simulated, price, .. } = &self.model;
        let caps: Vec<_> = Self::caps(step)?.into_iter().map(|(cap, _)| cap).collect();
        let call = usage.map(|usage| Call {
            usage,
            cost: price.map(|price| price.of(&usage)),
            counted: self.model.counted(usage),
        });
        let booking = Booking {
            id: fastrand::i64(1..),
            node: &step.task.node,
            model: name,
            subscription: *subscription,
            simulated: *simulated,
            call,
            wanted,
            caps: &caps,
        };
        let Balance { reserved, used } = patiently(|| step.factory.store.book(&step.lease, &booking)).await?;
        Point::Booked.pass();
        Ok(Room { reserved, left: caps.iter().zip(used).map(|(cap, used)| cap.allowed - used).collect() })
    }

    /// The feature's and the step's caps ask a human. A shared one pauses, or it would ask once for each feature.
    pub async fn exhausted(&self, step: &Step, cap: usize, left: Amount, needed: Amount) -> Result<Halt, Halt> {
        let (Cap { covers, allowed }, shared) = Self::caps(step)?.swap_remove(cap);
        let (used, is_assumed) = (allowed - left, self.model.price.is_none());
        let what = if left.cost < needed.cost {
            let [used, allowed, needed] = [used, allowed, needed].map(|amount| dollars(amount.cost));
            let note =
                if is_assumed { " The model has no entry under `[prices]`, so a high price is assumed." } else { "" };
            format!("${used:.2} of ${allowed:.2}, and the next call could cost ${needed:.2}.{note}")
        } else {
            format!(
                "{} of {} tokens, with cached ones counted as a tenth, and the next call could need {}.",
                used.tokens, allowed.tokens, needed.tokens
            )
        };
        let Some((name, end)) = shared else {
            let is_run = matches!(covers, Covers::Run);
            return Ok(Halt::Stop(if is_run {
                Stop::Budget(format!("The feature has used {what}"))
            } else {
                Stop::Limit(format!("The step has used {what}"))
            }));
        };
        let cause = format!("The {name} is at its cap until {}: it has used {what}", local(end));
        let scope = format!("cap:{name}{}", if self.model.simulated { " (simulated)" } else { "" });
        let pause = Pause { scope, cause, ends_at: Some(end.as_millisecond()), asked_by: None };
        patiently(|| step.factory.store.pause(&pause)).await?;
        Ok(Halt::Paused { cause: pause.cause, pause: Some(pause.scope) })
    }
}
