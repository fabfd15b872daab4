//! The one form of a transcript, and what it shows of an agent that goes in circles.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use nachtwerk_core::budget::Usage;
use nachtwerk_core::guard::Guard;
use nachtwerk_core::text::clip;
use nachtwerk_workspace::sandbox::Capture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::gateway::OVER;

/// How often the same calls must bring the same results.
pub const REPEATS: usize = 6;
/// The longest round of calls and results that is noticed.
const MAX_CIRCLE: usize = 8;

#[derive(Serialize, Deserialize)]
pub(crate) enum Entry {
    Text(String),
    Call(String, Value),
    Result(String),
    Error(String),
    /// A line that is no event, such as a crash's.
    Plain(String),
}

#[derive(Default)]
pub(crate) struct Transcript {
    kept: Capture,
    /// The last entry, with what followed it.
    pub last: String,
    recent: VecDeque<u64>,
    calls: u64,
    usage: Usage,
}

impl Transcript {
    /// Secrets go before anything is cut, since half a key would no longer be recognised.
    pub fn push(&mut self, entry: &Entry, guard: &Guard, progress: impl FnOnce(String)) {
        let cut = |text: &str, limit| clip(&guard.redact(text), limit);
        let text = match entry {
            Entry::Text(text) => format!("\n[model] {}\n", cut(text.trim(), 30_000)),
            Entry::Call(name, arguments) => format!("\n[{}] {}\n", cut(name, 200), cut(&arguments.to_string(), 8000)),
            Entry::Result(text) => cut(text, 4000) + "\n",
            // That is how the gateway ends a program whose work is done.
            Entry::Error(text) if text.contains(OVER) => return,
            Entry::Error(text) => format!("\n[error] {}\n", cut(text, 4000)),
            Entry::Plain(text) => cut(text.trim_end(), 2000) + "\n",
        };
        self.kept.push(text.as_bytes());
        progress(text.clone());
        let follows = matches!(entry, Entry::Result(_) | Entry::Plain(_));
        self.last = clip(&if follows { format!("{}{text}", self.last) } else { text }, 1000);

        let mut hasher = DefaultHasher::new();
        match entry {
            Entry::Call(name, arguments) => (name, arguments).hash(&mut hasher),
            Entry::Result(text) => text.hash(&mut hasher),
            _ => return,
        }
        self.recent.push_front(hasher.finish());
        self.recent.truncate(REPEATS * MAX_CIRCLE);
    }

    pub fn goes_in_circles(&self) -> bool {
        let recent = &self.recent;
        let repeats = |length| (length..length * REPEATS).all(|back| recent.get(back) == recent.get(back - length));
        (2..=MAX_CIRCLE).any(|length| recent.len() >= length * REPEATS && repeats(length))
    }

    /// The gateway's count, since no two programs report usage alike.
    pub fn count(&mut self, usage: Usage) {
        (self.calls, self.usage) = (self.calls + 1, self.usage + usage);
    }

    /// Adds a subagent's transcript.
    pub fn include(&mut self, text: &str) {
        self.kept.push(text.as_bytes());
    }
}

impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (calls, Usage { input, output, cache_read, cache_write }) = (self.calls, self.usage);
        let text = self.kept.text();
        writeln!(
            f,
            "{text}\n[usage] {calls} calls; tokens: {input} in, {cache_read} from the cache, {cache_write} into it, {output} out"
        )
    }
}
