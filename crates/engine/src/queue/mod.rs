//! The queue: what enters it from a project's base branch, and when a feature leaves it to be built.
//!
//! `scan` follows the remote, `triggers` the clock and events, `gates` decides from stored state alone, and `beat` calls them.

mod beat;
mod gates;
mod scan;
mod triggers;

pub(crate) use beat::Beat;
pub(crate) use gates::{Verdict, WINDOW, due, judge, stands_alone};
pub(crate) use scan::Scan;
pub use scan::{Sighting, Standing};
pub(crate) use triggers::Firing;
pub use triggers::Reception;
