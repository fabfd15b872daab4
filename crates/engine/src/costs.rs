//! The ledger, added up. Billed money, use of a subscription and simulated calls are never in one sum.

use std::collections::HashMap;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use nachtwerk_core::budget::{By, dollars};
use nachtwerk_core::text::{is_same_name, suggest};
use nachtwerk_store::CostRow;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Factory, Result};

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Total {
    pub calls: u64,
    /// Calls to a model without a price. `dollars` leaves them out.
    pub unpriced_calls: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    /// None if no call had a price. For a subscription, what the calls would have cost.
    pub dollars: Option<f64>,
    /// The most that calls under way can cost, and those whose end a crash has hidden.
    pub reserved_dollars: f64,
}

/// A part is None if the lines are not told apart by it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct Whose {
    pub client: String,
    pub project: Option<String>,
    pub feature: Option<String>,
    pub node: Option<String>,
    pub model: Option<String>,
    pub step: Option<i64>,
    pub subscription: bool,
    pub simulated: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct CostLine {
    #[serde(flatten)]
    pub whose: Whose,
    #[serde(flatten)]
    pub total: Total,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Costs {
    pub lines: Vec<CostLine>,
    /// Billed.
    pub real: Total,
    pub subscription: Total,
    pub simulated: Total,
}

/// The start and end of the night, from noon to noon, and of the month that `now` is in.
pub(crate) fn night_and_month(now: Timestamp) -> std::result::Result<[[Timestamp; 2]; 2], jiff::Error> {
    let now = now.to_zoned_datetime(TimeZone::system());
    let evening = if now.hour() < 12 { now.date().yesterday()? } else { now.date() };
    let month = now.date().first_of_month();
    let at = |date: jiff::civil::Date, hour| TimeZone::system().to_timestamp(date.at(hour, 0, 0, 0));
    Ok([[at(evening, 12)?, at(evening.tomorrow()?, 12)?], [at(month, 0)?, at(month.checked_add(1.month())?, 0)?]])
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub feature: Option<String>,
    pub project: Option<String>,
    pub client: Option<String>,
    /// Without it `feature`, or `node` for one feature.
    pub by: Option<By>,
    /// The first day, such as 2027-01-01, in the machine's time zone.
    pub since: Option<String>,
    /// The last day.
    pub until: Option<String>,
    /// The one client that whoever asks may know of.
    #[serde(skip)]
    pub scope: Option<String>,
}

/// When the day that lies `later` days after `day` starts.
fn start_of(day: &str, later: i32) -> Result<i64> {
    let start = day
        .parse::<jiff::civil::Date>()
        .and_then(|date| TimeZone::system().to_timestamp(date.checked_add(later.days())?.at(0, 0, 0, 0)));
    start.map(Timestamp::as_millisecond).map_err(|_| Error::Input(format!("`{day}` is no day; write it as 2027-01-31")))
}

pub(crate) fn total<'a>(rows: impl IntoIterator<Item = &'a CostRow>) -> Total {
    let (mut total, mut cost, mut reserved) = (Total::default(), 0, 0);
    for row in rows {
        total.calls += row.calls;
        total.unpriced_calls += row.unpriced;
        total.input_tokens += row.usage.input;
        total.output_tokens += row.usage.output;
        total.cache_read_tokens += row.usage.cache_read;
        total.cache_write_tokens += row.usage.cache_write;
        (cost, reserved) = (cost + row.cost, reserved + row.reserved);
    }
    let is_known = total.calls == 0 || total.unpriced_calls < total.calls;
    Total { dollars: is_known.then(|| dollars(cost)), reserved_dollars: dollars(reserved), ..total }
}

impl std::fmt::Display for Total {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.dollars {
            Some(dollars) if self.unpriced_calls == 0 => write!(f, "${dollars:.2}"),
            Some(dollars) => write!(f, "${dollars:.2}, and {} calls without a price", self.unpriced_calls),
            None => write!(f, "unknown, for {} calls without a price", self.calls),
        }
    }
}

impl Factory {
    pub(crate) async fn costs(
        &self,
        Selection { feature, project, client, by, since, until, scope }: &Selection,
    ) -> Result<Costs> {
        let (project, client) = (project.as_deref(), client.as_deref());
        let by = by.unwrap_or(if feature.is_some() { By::Node } else { By::Feature });
        let period = since.as_ref().map_or(Ok(0), |day| start_of(day, 0))?
            ..until.as_ref().map_or(Ok(i64::MAX), |day| start_of(day, 1))?;
        let mut rows = self.store.costs(feature.as_deref(), by, period).await?;
        rows.retain(|row| scope.as_ref().is_none_or(|only| is_same_name(&row.client, only)));
        let is_wanted = |row: &CostRow| client.is_none_or(|client| is_same_name(&row.client, client));
        if let Some(client) = client.filter(|_| !rows.is_empty() && !rows.iter().any(is_wanted)) {
            let known: std::collections::BTreeSet<_> =
                rows.iter().map(|row| &*row.client).filter(|it| !it.is_empty()).collect();
            return Err(Error::Input(format!("the ledger has no client `{client}`; {}", suggest(client, known))));
        }
        rows.retain(|row| {
            is_wanted(row)
                && project.is_none_or(|project| {
                    row.project == project || nachtwerk_core::text::unmarked(&row.project) == project
                })
        });
        if rows.is_empty() && project.is_some() && scope.is_none() {
            self.config().project(project)?;
        }
        let (mut lines, mut places) = (Vec::<(Whose, Vec<&CostRow>)>::new(), HashMap::new());
        for row in &rows {
            let part = |from, name: &String| (by >= from).then(|| name.clone());
            let whose = Whose {
                client: row.client.clone(),
                project: part(By::Project, &row.project),
                feature: part(By::Feature, &row.feature),
                node: part(By::Node, &row.node),
                model: part(By::Node, &row.model),
                step: (by == By::Step).then_some(row.step),
                subscription: row.subscription,
                simulated: row.simulated,
            };
            let place =
                *places.entry(Whose { client: row.client.to_lowercase(), ..whose.clone() }).or_insert_with(|| {
                    lines.push((whose, Vec::new()));
                    lines.len() - 1
                });
            lines[place].1.push(row);
        }
        let real = |subscription| total(rows.iter().filter(|row| !row.simulated && row.subscription == subscription));
        Ok(Costs {
            lines: lines.into_iter().map(|(whose, rows)| CostLine { whose, total: total(rows) }).collect(),
            real: real(false),
            subscription: real(true),
            simulated: total(rows.iter().filter(|row| row.simulated)),
        })
    }
}
