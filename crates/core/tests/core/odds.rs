//! pass^k, against counting.

use nachtwerk_core::odds::pass_all;

#[test]
fn the_estimate_is_the_share_of_choices_without_a_failure() {
    for (passed, k) in (0..=8).flat_map(|passed| (1..=8).map(move |k| (passed, k))) {
        let choices = |of: u32| (0..1_u32 << of).filter(|choice| choice.count_ones() == k).count() as f64;
        let odds = pass_all(&[passed, 8], 8, k);
        assert!((odds.estimate - (choices(passed) / choices(8) + 1.0) / 2.0).abs() < 1e-12, "{passed} {k}");
        assert!(0.0 <= odds.low && odds.low <= odds.estimate && odds.estimate <= odds.high && odds.high <= 1.0);
    }
}

#[test]
fn the_bounds_are_wilsons() {
    let odds = pass_all(&[1, 4], 5, 1);
    assert_eq!([odds.low, odds.high].map(|bound| (bound * 1000.0).round()), [237.0, 763.0]);
}
