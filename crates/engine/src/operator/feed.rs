//! The events of all runs as they are recorded, in closed words only.
//!
//! Transactions do not commit in the order of their times. So each look reaches a little back, and skips what it has sent.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use nachtwerk_core::run::Event;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Operator;
use crate::Result;
use crate::views::timestamp;

const SLACK: i64 = 500;
/// Every [`SWEEP`], a look reaches further back than the database lets a transaction stand still.
const FULL_SLACK: i64 = 30_000;
const SWEEP: Duration = Duration::from_secs(2);
/// For what other processes record.
const POLL: Duration = Duration::from_millis(250);
/// One look covers at most this much time, so a client that was away for long catches up in pieces.
const STRIDE: i64 = 3_600_000;

#[derive(Serialize, JsonSchema)]
pub struct News {
    /// Unique, so that repeats after a reconnection can be dropped.
    pub key: String,
    #[schemars(with = "String")]
    pub at: Timestamp,
    pub feature: String,
    /// `queued`, `released`, `step_ended`, `answered`, `told`, `rewound`, `spec_changed`, `cancelled` or `merged`.
    pub event: &'static str,
    /// The feature's as this is sent. With `escalated` or `waiting` it needs a human.
    pub status: String,
    pub node: Option<String>,
    pub outcome: Option<&'static str>,
}

pub struct Feed {
    operator: Operator,
    /// The time of the newest event so far, with which a later feed can take over.
    pub since: i64,
    /// Nothing older is wanted.
    floor: i64,
    sweeps_at: Instant,
    sent: HashMap<String, i64>,
    ready: VecDeque<News>,
    changed: watch::Receiver<()>,
}

impl Operator {
    /// From the time `since` in milliseconds, or else from now.
    pub async fn feed(&self, since: Option<i64>) -> Result<Feed> {
        let (changed, now) = (self.factory.changed.subscribe(), self.factory.store.now().await?);
        let (floor, since) = since.map_or((now, now), |since| (0, since.clamp(0, now)));
        Ok(Feed {
            operator: self.clone(),
            since,
            floor,
            sweeps_at: Instant::now(),
            sent: HashMap::new(),
            ready: VecDeque::new(),
            changed,
        })
    }
}

impl Feed {
    pub async fn next(&mut self) -> Result<News> {
        loop {
            if let Some(news) = self.ready.pop_front() {
                return Ok(news);
            }
            self.changed.mark_unchanged();
            let sweeps = self.sweeps_at <= Instant::now();
            if sweeps {
                self.sweeps_at = Instant::now() + SWEEP;
            }
            let (store, from) =
                (&self.operator.factory.store, self.floor.max(self.since - if sweeps { FULL_SLACK } else { SLACK }));
            let mut is_behind = false;
            for it in store.recorded(from, STRIDE, self.since).await? {
                let key = format!("{}/{}", it.run, it.number);
                is_behind |= it.at > self.since;
                self.since = self.since.max(it.at);
                if self.sent.insert(key.clone(), it.at).is_none() && self.operator.covers(&it.client) {
                    let (event, node, outcome) = describe(it.event);
                    self.ready.push_back(News {
                        key,
                        at: timestamp(it.at),
                        feature: it.feature,
                        status: it.status,
                        event,
                        node,
                        outcome,
                    });
                }
            }
            self.sent.retain(|_, at| *at >= self.since - FULL_SLACK);
            if self.ready.is_empty() && !is_behind {
                let _ = tokio::time::timeout(POLL, self.changed.changed()).await;
            }
        }
    }
}

fn describe(event: Event) -> (&'static str, Option<String>, Option<&'static str>) {
    match event {
        Event::Queued { .. } => ("queued", None, None),
        Event::Released { .. } => ("released", None, None),
        Event::StepEnded { node, end } => ("step_ended", Some(node), Some(end.describe().0)),
        Event::Answered(answer) => ("answered", None, Some(answer.choice.as_str())),
        Event::Told { node, .. } => ("told", Some(node), None),
        Event::Rewound { node, .. } => ("rewound", Some(node), None),
        Event::SpecChanged { .. } => ("spec_changed", None, None),
        Event::Cancelled => ("cancelled", None, None),
        Event::Merged => ("merged", None, None),
    }
}
