//! The factory in numbers: since yesterday, over time, and for Prometheus. Real and simulated work are never in one sum.

use std::collections::BTreeMap;
use std::fmt::Write;

use nachtwerk_core::budget::{By, dollars};
use nachtwerk_core::run::Status;
use nachtwerk_store::{DAY, Dimension, Measure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Operator;
use crate::costs::{Total, night_and_month, total};
use crate::views::{Summary, timestamp};
use crate::{Error, Result};

#[derive(Serialize, JsonSchema)]
pub struct Overview {
    pub needs_you: Vec<Summary>,
    /// With an open pull request, or merged since yesterday.
    pub delivered: Vec<Summary>,
    pub running: Vec<Summary>,
    pub queued: Vec<Summary>,
    /// Ended since yesterday with nothing to deliver.
    pub ended: Vec<Summary>,
    /// Billed in the night that ended at the last noon.
    pub last_night: Total,
    /// Billed since the last noon.
    pub tonight: Total,
    /// The same for simulated work.
    pub simulated: Total,
    /// In dollars, from noon to noon.
    pub cap: Option<f64>,
    pub pauses: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Period {
    /// Up to 366, counted in UTC; 30 without it.
    pub days: Option<u16>,
    pub project: Option<String>,
    /// Simulated work in place of real work.
    #[serde(default)]
    pub simulated: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Figures {
    pub simulated: bool,
    pub total: Figure,
    pub days: Vec<Figure>,
    pub projects: Vec<Figure>,
    pub nodes: Vec<Figure>,
    pub models: Vec<Figure>,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct Figure {
    pub name: String,
    pub delivered: i64,
    /// Of those, how many in the first round of building.
    pub first_pass: i64,
    /// Of building, for all that were delivered.
    pub rounds: i64,
    pub escalations: i64,
    /// That steps took.
    pub seconds: f64,
    /// Billed, without the calls that have no price.
    pub dollars: f64,
    pub unpriced_calls: i64,
}

impl Figure {
    fn add(&mut self, measure: Measure, amount: i64) {
        match measure {
            Measure::Delivered => self.delivered += amount,
            Measure::FirstPass => self.first_pass += amount,
            Measure::Rounds => self.rounds += amount,
            Measure::Escalations => self.escalations += amount,
            Measure::Milliseconds => self.seconds += amount as f64 / 1000.0,
            Measure::Cost => self.dollars += dollars(amount as u64),
            Measure::UnpricedCalls => self.unpriced_calls += amount,
        }
    }
}

impl Operator {
    pub async fn overview(&self) -> Result<Overview> {
        let (store, now) = (&self.factory.store, self.factory.store.now().await?);
        let noon =
            night_and_month(timestamp(now)).map_err(|error| Error::Input(error.to_string()))?[0][0].as_millisecond();
        let (mut earlier, mut spent) = (
            store.costs(None, By::Project, noon - DAY..noon).await?,
            store.costs(None, By::Project, noon..i64::MAX).await?,
        );
        [&mut earlier, &mut spent]
            .into_iter()
            .for_each(|rows| rows.retain(|row| self.covers(&row.client) && !row.subscription));
        let mut overview = Overview {
            last_night: total(earlier.iter().filter(|row| !row.simulated)),
            tonight: total(spent.iter().filter(|row| !row.simulated)),
            simulated: total(spent.iter().filter(|row| row.simulated)),
            cap: self.factory.config().night.filter(|_| self.client.is_none()).map(|cap| dollars(cap.max_cost.0)),
            pauses: self.pauses().await?,
            needs_you: Vec::new(),
            delivered: Vec::new(),
            running: Vec::new(),
            queued: Vec::new(),
            ended: Vec::new(),
        };
        for feature in self.status(None, false).await? {
            let is_news = feature.updated_at >= timestamp(now - DAY);
            match feature.status {
                Status::Escalated | Status::Waiting => overview.needs_you.push(feature),
                Status::Running => overview.running.push(feature),
                Status::Queued => overview.queued.push(feature),
                Status::Delivered if is_news || !feature.closed => overview.delivered.push(feature),
                Status::Merged if is_news => overview.delivered.push(feature),
                _ => overview.ended.extend(is_news.then_some(feature)),
            }
        }
        Ok(overview)
    }

    pub async fn figures(&self, Period { days, project, simulated }: Period) -> Result<Figures> {
        let store = &self.factory.store;
        let today = store.now().await? / DAY;
        let first = today + 1 - i64::from(days.unwrap_or(30).clamp(1, 366));
        let mut sum = Figure::default();
        let mut by = async |dimension| {
            let mut figures = BTreeMap::<_, Figure>::new();
            for (name, measure, amount) in store
                .tallies(dimension, first, simulated, [self.own_client(), project.as_deref().unwrap_or_default()])
                .await?
            {
                figures.entry(name.clone()).or_insert(Figure { name, ..Figure::default() }).add(measure, amount);
                if dimension == Dimension::Day {
                    sum.add(measure, amount);
                }
            }
            figures.remove("");
            Ok::<_, Error>(figures)
        };
        let mut daily = by(Dimension::Day).await?;
        let day = |day: i64| Figure {
            name: timestamp(day * DAY).strftime("%F").to_string(),
            ..daily.remove(&day.to_string()).unwrap_or_default()
        };
        Ok(Figures {
            days: (first..=today).map(day).collect(),
            projects: by(Dimension::Project).await?.into_values().collect(),
            nodes: by(Dimension::Node).await?.into_values().collect(),
            models: by(Dimension::Model).await?.into_values().collect(),
            total: sum,
            simulated,
        })
    }

    /// In Prometheus's text format. Every label is one of our own words.
    pub async fn metrics(&self) -> Result<String> {
        if self.client.is_some() {
            return Err(Error::Forbidden("metrics are of all clients; use a token that is not limited to one".into()));
        }
        let (store, mut text) = (&self.factory.store, "# TYPE nachtwerk_features gauge\n".to_owned());
        for (status, simulated, count) in store.census().await? {
            let _ = writeln!(text, "nachtwerk_features{{status=\"{status}\",simulated=\"{simulated}\"}} {count}");
        }
        for (name, count) in ["steps_running", "steps_waiting", "notices_waiting"].iter().zip(store.load().await?) {
            let _ = writeln!(text, "# TYPE nachtwerk_{name} gauge\nnachtwerk_{name} {count}");
        }
        let mut sums = [Figure::default(), Figure::default()];
        for (sum, simulated) in sums.iter_mut().zip([false, true]) {
            store
                .tallies(Dimension::Project, 0, simulated, ["", ""])
                .await?
                .into_iter()
                .for_each(|(_, measure, amount)| sum.add(measure, amount));
        }
        type Counter = (&'static str, fn(&Figure) -> f64);
        let counters: [Counter; 6] = [
            ("delivered", |it| it.delivered as f64),
            ("first_pass", |it| it.first_pass as f64),
            ("escalations", |it| it.escalations as f64),
            ("step_seconds", |it| it.seconds),
            ("cost_dollars", |it| it.dollars),
            ("unpriced_calls", |it| it.unpriced_calls as f64),
        ];
        for (name, value) in counters {
            let _ = writeln!(text, "# TYPE nachtwerk_{name}_total counter");
            text.extend(
                sums.iter()
                    .zip([false, true])
                    .map(|(sum, is)| format!("nachtwerk_{name}_total{{simulated=\"{is}\"}} {}\n", value(sum))),
            );
        }
        Ok(text)
    }
}
