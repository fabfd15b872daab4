use croner::parser::{CronParser, FixedTimeRule};
use jiff::{SignedDuration, Timestamp};
use nachtwerk_formats::takt::Takt;
use proptest::prelude::*;

fn ticks(line: &str, zone: &str, after: &str, count: usize) -> Vec<String> {
    let takt = Takt::parse(line, Some(zone)).unwrap();
    let ticks = std::iter::successors(takt.next(after.parse().unwrap()), |&tick| takt.next(tick)).take(count);
    ticks.map(|tick| tick.in_tz(zone).unwrap().strftime("%a %d %R%z").to_string()).collect()
}

#[test]
fn weekdays_and_days_mean_what_they_mean_to_crontab() {
    let from_friday = |line| ticks(line, "UTC", "2027-01-01T12:00:00Z", 3);
    assert_eq!(from_friday("0 22 * * 1-5"), ["Fri 01 22:00+0000", "Mon 04 22:00+0000", "Tue 05 22:00+0000"]);
    for weekend in ["0 0 * * 6,0", "0 0 * * 6-7", "0 0 * * SAT-SUN"] {
        assert_eq!(from_friday(weekend), ["Sat 02 00:00+0000", "Sun 03 00:00+0000", "Sat 09 00:00+0000"]);
    }
    assert_eq!(from_friday("*/60 */24 * jan-3 *"), from_friday("@daily"));
    assert_eq!(from_friday("0 0 5 * mon"), ["Mon 04 00:00+0000", "Tue 05 00:00+0000", "Mon 11 00:00+0000"]);
    assert_eq!(from_friday("0 0 */2 * mon"), ["Mon 11 00:00+0000", "Mon 25 00:00+0000", "Mon 01 00:00+0000"]);
}

#[test]
fn a_fixed_time_fires_once_on_the_days_that_clocks_change() {
    assert_eq!(
        ticks("30 2 * * *", "Europe/Berlin", "2027-03-27T12:00:00Z", 2),
        ["Sun 28 03:00+0200", "Mon 29 02:30+0200"]
    );
    assert_eq!(
        ticks("30 2 * * *", "Europe/Berlin", "2027-10-30T12:00:00Z", 2),
        ["Sun 31 02:30+0200", "Mon 01 02:30+0100"]
    );
    assert_eq!(ticks("30 2 * * *", "Europe/Berlin", "2027-10-31T01:10:00Z", 1), ["Mon 01 02:30+0100"]);
}

#[test]
fn a_wildcard_follows_real_time() {
    assert_eq!(
        ticks("30 * * * *", "Europe/Berlin", "2027-10-31T00:00:00Z", 2),
        ["Sun 31 02:30+0200", "Sun 31 02:30+0100"]
    );
    assert_eq!(
        ticks("30 * * * *", "Europe/Berlin", "2027-03-28T00:00:00Z", 2),
        ["Sun 28 01:30+0100", "Sun 28 03:30+0200"]
    );
}

#[test]
fn a_wrong_line_is_refused_with_its_field() {
    let cases = [
        ("0 0 22 * * *", "five fields"),
        ("0 24 * * *", "hour"),
        ("0 0 * * 8", "weekday"),
        ("0 0 ? * 1", "day of the month"),
        ("*/0 * * * *", "minute"),
        ("0 0 30 2 *", "never"),
    ];
    for (line, cause) in cases {
        assert!(Takt::parse(line, Some("UTC")).unwrap_err().to_string().contains(cause), "{line}");
    }
    assert!(Takt::parse("* * * * *", Some("Berlin")).unwrap_err().to_string().contains("Europe/Berlin"));
}

proptest! {
    #![proptest_config(crate::seeded(1500))]

    #[test]
    fn an_independent_implementation_agrees(
        line in "(\\*/[1-3][05]|[0-5]?[05]|0,30|10-12) (\\*|\\*/[2-5]|[0-3]|1-3|2,14) (\\*|\\*|[1-9]|2[0-8]|25-31) (\\*|\\*|3,10|1-11/2) (\\*|\\*|[0-7]|1-5|5-7|0,3)",
        (zone, change) in prop::sample::select(vec![
            ("Europe/Berlin", "2027-03-28T01:00:00Z"),
            ("Europe/Berlin", "2027-10-31T01:00:00Z"),
            ("America/New_York", "2027-11-07T06:00:00Z"),
            ("America/Santiago", "2027-09-05T04:00:00Z"),
            ("Asia/Kolkata", "2027-02-28T00:00:00Z"),
        ]),
        seconds in -20_000..8_000_i64,
    ) {
        let after = change.parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds);
        let reference = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(&line).unwrap();
        let expected = reference.find_next_occurrence(&after.in_tz(zone).unwrap(), false).unwrap().timestamp();
        prop_assert_eq!(Takt::parse(&line, Some(zone)).unwrap().next(after), Some(expected));
    }
}
