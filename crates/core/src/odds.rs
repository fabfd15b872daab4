//! pass^k: the chance that k trials of a case all pass.

use serde::Serialize;

/// Leaves 2.5% on each side.
const Z: f64 = 1.96;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Odds {
    pub k: u32,
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

/// The mean over cases, of which each has had `trials` and passed as often as `passes` says.
///
/// The estimate is the share of all choices of `k` trials that hold no failure. The bounds are each case's Wilson
/// interval to the power of `k`, which is wide with few trials and says so.
pub fn pass_all(passes: &[u32], trials: u32, k: u32) -> Odds {
    let (n, cases, mut mean) = (f64::from(trials), passes.len() as f64, Odds { k, ..Odds::default() });
    for &passed in passes {
        let estimate: f64 =
            (0..k).map(|drawn| f64::from(passed.saturating_sub(drawn)) / f64::from(trials - drawn)).product();
        let passed = f64::from(passed);
        let (centre, spread) = (passed + Z * Z / 2.0, Z * (passed * (n - passed) / n + Z * Z / 4.0).sqrt());
        let bound = |sign: f64| ((centre + sign * spread) / (n + Z * Z)).clamp(0.0, 1.0).powi(k as i32);
        mean.estimate += estimate;
        mean.low += bound(-1.0).min(estimate);
        mean.high += bound(1.0).max(estimate);
    }
    Odds { k, estimate: mean.estimate / cases, low: mean.low / cases, high: mean.high / cases }
}
