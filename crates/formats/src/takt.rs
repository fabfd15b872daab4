//! Crontab lines with a time zone, meaning what they mean to crontab.
//!
//! The `cron` crate finds matching wall-clock times. It numbers weekdays differently, wants both day fields to
//! match and mishandles clock changes, so those three things are decided here.

use std::collections::BTreeSet;
use std::str::FromStr;

use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, civil};

const WEEKDAYS: [&str; 8] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const FIELDS: [(&str, &str); 5] = [
    ("minute", "0-59"),
    ("hour", "0-23"),
    ("day of the month", "1-31"),
    ("month", "1-12 or jan-dec"),
    ("weekday", "0-7 or sun-sat"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is not a crontab line; write five fields (minute hour day month weekday), such as `0 22 * * 1-5`")]
    Shape(String),
    #[error("`{text}` is not a valid {name}; use {range}, `*`, or a list, range or step of those")]
    Field { text: String, name: &'static str, range: &'static str },
    #[error("`{0}` never fires; choose a day that its month has")]
    Never(String),
    #[error("there is no time zone `{0}`; use an IANA name such as `Europe/Berlin` or `UTC`")]
    Zone(String),
}

#[derive(Clone, Debug)]
pub struct Takt {
    /// Two when both day fields are set, since either may match.
    schedules: Vec<cron::Schedule>,
    /// A fixed time fires once on the day of a clock change. Other lines follow real time.
    fixed: bool,
    zone: TimeZone,
}

impl Takt {
    /// Without a zone, the machine's applies.
    pub fn parse(line: &str, zone: Option<&str>) -> Result<Self, Error> {
        let zone =
            zone.map_or(Ok(TimeZone::system()), |name| TimeZone::get(name).map_err(|_| Error::Zone(name.into())))?;
        let lower = line.trim().to_lowercase();
        let expanded = match lower.as_str() {
            "@hourly" => "0 * * * *",
            "@daily" | "@midnight" => "0 0 * * *",
            "@weekly" => "0 0 * * 0",
            "@monthly" => "0 0 1 * *",
            "@yearly" | "@annually" => "0 0 1 1 *",
            other => other,
        };
        let fields: Vec<_> = expanded.split_whitespace().collect();
        let [minute, hour, day, month, weekday] = fields[..] else { return Err(Error::Shape(line.into())) };
        let wrong = |i: usize| Error::Field { text: fields[i].into(), name: FIELDS[i].0, range: FIELDS[i].1 };
        let names = weekdays(weekday).ok_or_else(|| wrong(4))?;
        for i in 0..4 {
            let mut alone = ["*"; 4];
            alone[i] = fields[i];
            cron::Schedule::from_str(&format!("0 {} *", alone.join(" "))).map_err(|_| wrong(i))?;
        }
        let either = !day.starts_with('*') && !weekday.starts_with('*');
        let days = if either { vec![(day, "*"), ("*", &names)] } else { vec![(day, names.as_str())] };
        let schedules = days.iter().map(|(day, names)| format!("0 {minute} {hour} {day} {month} {names}").parse());
        let takt = Self {
            schedules: schedules.collect::<Result<_, _>>().map_err(|_| Error::Shape(line.into()))?,
            fixed: !minute.starts_with('*') && !hour.starts_with('*'),
            zone,
        };
        takt.next(Timestamp::UNIX_EPOCH).map(|_| takt).ok_or_else(|| Error::Never(line.into()))
    }

    pub fn zone(&self) -> &TimeZone {
        &self.zone
    }

    /// The first tick that is later than `after`.
    pub fn next(&self, after: Timestamp) -> Option<Timestamp> {
        if self.fixed { self.next_fixed(after) } else { self.next_in_real_time(after) }
    }

    fn next_fixed(&self, after: Timestamp) -> Option<Timestamp> {
        let mut wall = self.zone.to_datetime(after);
        loop {
            wall = self.next_wall_time(wall)?;
            let tick = match self.zone.to_ambiguous_timestamp(wall).offset() {
                AmbiguousOffset::Unambiguous { offset } | AmbiguousOffset::Fold { before: offset, .. } => {
                    offset.to_timestamp(wall).ok()?
                }
                AmbiguousOffset::Gap { after, .. } => {
                    self.zone.following(after.to_timestamp(wall).ok()?).next()?.timestamp()
                }
            };
            if tick > after {
                return Some(tick);
            }
        }
    }

    fn next_in_real_time(&self, mut after: Timestamp) -> Option<Timestamp> {
        let mut offset = self.zone.to_offset(after);
        let mut changes = self.zone.following(after);
        loop {
            let tick = offset.to_timestamp(self.next_wall_time(offset.to_datetime(after))?).ok()?;
            match changes.next() {
                Some(change) if change.timestamp() <= tick => {
                    (after, offset) = (change.timestamp() - SignedDuration::from_secs(1), change.offset());
                }
                _ => return Some(tick),
            }
        }
    }

    /// `cron` is given wall-clock time as if it were UTC, where clocks never change.
    fn next_wall_time(&self, after: civil::DateTime) -> Option<civil::DateTime> {
        let after = chrono::DateTime::from_timestamp(Offset::UTC.to_timestamp(after).ok()?.as_second(), 0)?;
        let next = self.schedules.iter().filter_map(|schedule| schedule.after(&after).next()).min()?;
        Some(Offset::UTC.to_datetime(Timestamp::from_second(next.timestamp()).ok()?))
    }
}

/// A weekday field as a list of names.
fn weekdays(field: &str) -> Option<String> {
    let number = |text: &str| text.parse().ok().filter(|n| *n <= 7).or(WEEKDAYS.iter().position(|name| *name == text));
    let mut days = BTreeSet::new();
    for item in field.split(',') {
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (0, 7),
            Some((first, last)) => (number(first)?, number(last)?),
            None => (number(range)?, if step.is_some() { 7 } else { number(range)? }),
        };
        let last = if last == 0 && first > 0 { 7 } else { last };
        let step = step.map_or(Some(1), |step| step.parse().ok()).filter(|step| *step > 0 && first <= last)?;
        days.extend((first..=last).step_by(step).map(|day| WEEKDAYS[day]));
    }
    Some(days.into_iter().collect::<Vec<_>>().join(","))
}
