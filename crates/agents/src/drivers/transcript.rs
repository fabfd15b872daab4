//! The one form of a transcript. Events are read as they arrive, so that what is cut from a long one is never raw JSON.

use nachtwerk_core::text::clip;
use nachtwerk_workspace::sandbox::Capture;
use serde_json::Value;

use crate::gateway::OVER;

/// An event can hold a whole file. One that is longer is kept as a clipped line.
const MAX_EVENT: usize = 8 << 20;

pub(crate) enum Entry<'a> {
    Text(&'a str),
    Call(&'a str, &'a Value),
    Result(&'a str),
    Error(&'a str),
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => writeln!(f, "\n[model] {}", text.trim()),
            Self::Call(name, arguments) => writeln!(f, "\n[{name}] {}", clip(&arguments.to_string(), 8000)),
            Self::Result(text) => writeln!(f, "{}", clip(text, 4000)),
            // That is how the gateway ends a program whose work is done.
            Self::Error(text) if text.contains(OVER) => Ok(()),
            Self::Error(text) => writeln!(f, "\n[error] {text}"),
        }
    }
}

pub(crate) struct Transcript {
    /// Turns an event into entries. The built-in agent needs none, since it prints entries.
    read: Option<fn(&Value) -> String>,
    line: Vec<u8>,
    kept: Capture,
}

impl Transcript {
    pub(super) fn new(read: Option<fn(&Value) -> String>) -> Self {
        Self { read, line: Vec::new(), kept: Capture::default() }
    }

    /// Lines that are no events, such as a crash's, are kept as they are.
    pub fn push(&mut self, output: &[u8]) {
        let Some(read) = self.read else { return self.kept.push(output) };
        for part in output.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(&part[..part.len().min(MAX_EVENT - self.line.len())]);
            if part.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                let plain = |_| clip(String::from_utf8_lossy(&line).trim_end(), 2000) + "\n";
                self.kept.push(serde_json::from_slice(&line).map_or_else(plain, |event| read(&event)).as_bytes());
            }
        }
    }

    pub fn text(&self) -> String {
        self.kept.text() + &clip(&String::from_utf8_lossy(&self.line), 2000)
    }
}
