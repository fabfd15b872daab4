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
/// A case's estimate is the share of all choices of `k` of its trials that hold no failure. The bounds are Wilson's, for as
/// many observations as there are separate groups of `k` trials, which errs on the wide side.
pub fn pass_all(passes: &[u32], trials: u32, k: u32) -> Odds {
    let share = |passed: &u32| {
        (0..k).map(|drawn| f64::from(passed.saturating_sub(drawn)) / f64::from(trials - drawn)).product::<f64>()
    };
    let (estimate, n) =
        (passes.iter().map(share).sum::<f64>() / passes.len() as f64, passes.len() as f64 * f64::from(trials / k));
    let (centre, spread) = (n * estimate + Z * Z / 2.0, Z * (n * estimate * (1.0 - estimate) + Z * Z / 4.0).sqrt());
    let bound = |sign: f64| (centre + sign * spread) / (n + Z * Z);
    Odds { k, estimate, low: bound(-1.0).clamp(0.0, estimate), high: bound(1.0).clamp(estimate, 1.0) }
}
