//! What model calls use and cost, and the bounds on them. Every bound is finite.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

crate::words! {
    /// What one line of costs stands for.
    #[derive(PartialOrd, Ord, JsonSchema)]
    By {
        Client = "client",
        Project = "project",
        Feature = "feature",
        Node = "node",
        Step = "step",
    }
}

/// Millionths of a US dollar.
pub type Micros = u64;

pub fn micros(dollars: f64) -> Micros {
    (dollars * 1e6).round() as Micros
}

pub fn dollars(micros: Micros) -> f64 {
    micros as f64 / 1e6
}

/// Reads a positive duration such as `90s`, `1h 30m` or `2d`, of at most a week.
pub fn duration(text: &str) -> Option<Duration> {
    let signed = text.parse::<jiff::Span>().ok()?.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    let duration = Duration::try_from(signed).ok()?;
    (!duration.is_zero() && duration <= Duration::from_hours(7 * 24)).then_some(duration)
}

/// The tokens of one model call. `input` excludes what was read from or written to the provider's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

impl Usage {
    /// What counts against a token limit. A cache read counts a tenth, which is about what it costs.
    pub fn counted(&self) -> u64 {
        self.input + self.output + self.cache_write + self.cache_read / 10
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: self.input + other.input,
            output: self.output + other.output,
            cache_read: self.cache_read + other.cache_read,
            cache_write: self.cache_write + other.cache_write,
        }
    }
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// For a million fresh tokens in.
    pub input: f64,
    /// For a million tokens out.
    pub output: f64,
    /// For a million from the cache. Default: as `input`.
    pub cache_read: Option<f64>,
    /// For a million into the cache. Default: a quarter more than `input`.
    pub cache_write: Option<f64>,
}

impl Price {
    /// What a model without a price counts against caps: a large model's list price, since unknown is not zero.
    pub const ASSUMED: Self = Self { input: 5.0, output: 25.0, cache_read: Some(0.5), cache_write: None };

    /// A cache price that is not given errs on the high side, so that a budget holds.
    pub fn of(&self, usage: &Usage) -> Micros {
        let cost = usage.input as f64 * self.input
            + usage.output as f64 * self.output
            + usage.cache_read as f64 * self.cache_read.unwrap_or(self.input)
            + usage.cache_write as f64 * self.cache_write.unwrap_or(self.input * 1.25);
        cost.ceil() as Micros
    }
}

/// An amount of model use: spent, or allowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub tokens: u64,
    pub cost: Micros,
}

impl Amount {
    pub fn covers(self, other: Self) -> bool {
        self.tokens >= other.tokens && self.cost >= other.cost
    }

    /// Combines tokens with tokens and cost with cost.
    pub fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self { tokens: combine(self.tokens, other.tokens), cost: combine(self.cost, other.cost) }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

/// The bounds of one step.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub turns: u64,
    pub amount: Amount,
    pub time: Duration,
}

/// The bounds that a node sets for itself; the project supplies the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    pub turns: Option<u64>,
    pub tokens: Option<u64>,
    pub cost: Option<Micros>,
    pub time: Option<Duration>,
}

impl Overrides {
    pub fn over(&self, project: Limits) -> Limits {
        Limits {
            turns: self.turns.unwrap_or(project.turns),
            amount: Amount {
                tokens: self.tokens.unwrap_or(project.amount.tokens),
                cost: self.cost.unwrap_or(project.amount.cost),
            },
            time: self.time.unwrap_or(project.time),
        }
    }
}

/// What humans' answers have allowed a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    /// Times that the whole budget was given again.
    pub whole: u32,
    /// Times that a sum was named. Each renews the tokens too, or the sum could not be spent.
    pub sums: u32,
    pub cost: Micros,
    /// The run may go on although base does not build.
    pub broken_base: bool,
    /// Whether each undeclared change, and each tool call that a hook asked about, was approved, by its key.
    pub consents: BTreeMap<String, bool>,
}

impl Grants {
    pub fn on(&self, budget: Amount) -> Amount {
        Amount {
            tokens: budget.tokens.saturating_mul(u64::from(1 + self.whole + self.sums)),
            cost: budget.cost.saturating_mul(u64::from(1 + self.whole)).saturating_add(self.cost),
        }
    }
}
