//! Progress on standard error: a line for each event and, in a terminal, a live line with what is running.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nachtwerk_core::text::printable;
use tokio::sync::watch;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Prints log lines from now on. The future keeps the live line up to date, and never ends.
pub fn start(mut running: watch::Receiver<BTreeMap<i64, String>>, json: bool) -> impl Future<Output = ()> {
    let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("the template is valid");
    let bar = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    let above = bar.downgrade();
    let lines = tracing_subscriber::fmt::layer().event_format(Line).with_writer(move || Above(above.upgrade()));
    let lines = if json {
        tracing_subscriber::fmt::layer().json().with_span_list(false).with_writer(io::stderr).boxed()
    } else {
        lines.boxed()
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("nachtwerk", Level::INFO)).init();
    async move {
        while !bar.is_hidden() && !json {
            let steps = running.borrow_and_update().values().cloned().collect::<Vec<_>>().join(" · ");
            let is_idle = steps.is_empty();
            bar.set_message(if is_idle { "waiting".into() } else { steps });
            tokio::select! {
                _ = running.changed() => {}
                () = tokio::time::sleep(Duration::from_millis(120)), if !is_idle => bar.tick(),
            }
        }
        std::future::pending().await
    }
}

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        write!(line, "{} {level}", jiff::ZonedDateTime::now().strftime("%T"))?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// Standard error, above the live line.
struct Above(Option<ProgressBar>);

impl Write for Above {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A log that nobody reads any more must not stop the work.
        let print = || drop(io::stderr().write_all(printable(&String::from_utf8_lossy(line)).as_bytes()));
        self.0.as_ref().map_or_else(print, |bar| bar.suspend(print));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
