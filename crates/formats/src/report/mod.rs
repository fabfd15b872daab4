//! Reads what test runners, linters, scanners and coverage tools write.
//!
//! A report that is cut off, too large or of no known form is an error, never an empty success. Totals that a
//! report states about itself are ignored, since runners get them wrong; only its tests are counted.

mod coverage;
mod findings;
mod go;
mod junit;
mod tap;
mod xml;

use nachtwerk_core::words;
use serde::{Deserialize, Serialize};

pub use coverage::{Coverage, coverage};
pub use findings::{diagnostics, origin, sarif};

pub const MAX_SIZE: usize = 128 << 20;
const MAX_TESTS: usize = 1_000_000;
/// Of a failure's message, in bytes.
const MAX_MESSAGE: usize = 8000;
/// Of each part of a test's id, and of the whole. Every test repeats its suites' names.
const MAX_ID: usize = 500;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is larger than {} MiB; keep the tests' output out of it", MAX_SIZE >> 20)]
    TooLarge,
    #[error("it has more than {MAX_TESTS} tests; split the suite into several checks")]
    TooMany,
    #[error("it is not {0}; check the tool's reporter option")]
    Unknown(&'static str),
    #[error("it is damaged or cut off ({0}); the tool may have crashed")]
    Damaged(String),
}

words! {
    /// From best to worst.
    #[derive(PartialOrd, Ord)]
    Status {
        Passed = "passed",
        Skipped = "skipped",
        /// It could not be built, loaded or set up, so it asserted nothing.
        Error = "error",
        Failed = "failed",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    /// Its suites and its name, joined by ` > `. Not always unique.
    pub id: String,
    pub status: Status,
    pub message: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tests(pub Vec<Test>);

/// Reads JUnit XML, TAP or the output of `go test -json`.
pub fn tests(report: &[u8]) -> Result<Tests, Error> {
    let text = decode(report)?;
    let text = text.trim_start();
    let tests = match text.bytes().next() {
        Some(b'<') => junit::read(text)?,
        _ if !text.starts_with("TAP version")
            && text.lines().any(|line| line.starts_with('{') && line.contains("\"Action\"")) =>
        {
            go::read(text)?
        }
        _ => tap::read(&without_colour(text))?,
    };
    if tests.len() > MAX_TESTS { Err(Error::TooMany) } else { Ok(Tests(tests)) }
}

fn decode(mut report: &[u8]) -> Result<std::borrow::Cow<'_, str>, Error> {
    if report.len() > MAX_SIZE {
        return Err(Error::TooLarge);
    }
    while let Some(rest) = report.strip_prefix("\u{feff}".as_bytes()) {
        report = rest;
    }
    Ok(String::from_utf8_lossy(report))
}

fn without_colour(text: &str) -> std::borrow::Cow<'_, str> {
    pattern!(COLOUR = r"\x1b\[[0-9;]*m");
    COLOUR.replace_all(text, "")
}

/// The end of an id, which tells tests apart.
fn shortened(id: &str) -> &str {
    &id[id.ceil_char_boundary(id.len().saturating_sub(MAX_ID))..]
}

impl Test {
    fn new(id: String, status: Status) -> Self {
        Self { id: shortened(&id).to_owned(), status, message: String::new() }
    }

    fn note(&mut self, text: &str) {
        self.message += &text[..text.floor_char_boundary(MAX_MESSAGE.saturating_sub(self.message.len()))];
    }

    /// Node reports a file that ran no test, or exited early, as one test with the file's name.
    pub fn is_file(&self) -> bool {
        pattern!(FILE = r"^(/.*|[^ ]+)\.[cm]?[jt]sx?$");
        FILE.is_match(&self.id) && !self.id.contains(" > ")
    }
}

impl Tests {
    pub fn count(&self, status: Status) -> usize {
        self.0.iter().filter(|test| test.status == status).count()
    }

    pub fn any_passed(&self) -> bool {
        self.0.iter().any(|test| test.status == Status::Passed && !test.is_file())
    }

    /// All that can be said without knowing which tests to expect.
    pub fn is_green(&self, exit_code: i32) -> bool {
        exit_code == 0 && self.any_passed() && self.0.iter().all(|test| test.status <= Status::Skipped)
    }
}
