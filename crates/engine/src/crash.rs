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

impl Point {
    pub fn pass(self) {
        if CHOSEN.is_some_and(|(point, time)| point == self && PASSED.fetch_add(1, Ordering::Relaxed) + 1 == time) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }
}
