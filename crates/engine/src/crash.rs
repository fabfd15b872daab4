//! Named places at which the process kills itself if `NACHTWERK_CRASH_AT` says so, to try a night against crashes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use nachtwerk_core::words;
use rustix::process::{Signal, getpid, kill_process};

words! {
    Point {
        Deciding = "deciding",
        Recorded = "recorded",
        Claimed = "claimed",
        Booked = "booked",
        Pushed = "pushed",
        Opened = "opened",
        Sending = "sending",
        Sent = "sent",
    }
}

/// From `name`, or `name:n` for the nth time.
static CHOSEN: LazyLock<Option<(Point, u32)>> = LazyLock::new(|| {
    let text = std::env::var("NACHTWERK_CRASH_AT").ok()?;
    let (name, time) = text.split_once(':').unwrap_or((&text, "1"));
    Point::parse(name).zip(time.parse().ok())
});
static PASSED: AtomicU32 = AtomicU32::new(0);

/// A crash that never came would pass for one that was survived.
pub fn check() -> crate::Result<()> {
    let wrong = || crate::Error::Input("NACHTWERK_CRASH_AT names no crash point; see docs/simulation.md".into());
    if std::env::var_os("NACHTWERK_CRASH_AT").is_some() && CHOSEN.is_none() { Err(wrong()) } else { Ok(()) }
}

impl Point {
    pub fn pass(self) {
        if CHOSEN.is_some_and(|(point, time)| point == self && PASSED.fetch_add(1, Ordering::Relaxed) + 1 == time) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }
}
