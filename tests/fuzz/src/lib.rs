//! Hands any bytes to the readers that we wrote. None may panic, hang or run away with memory.

use std::sync::Arc;

use nachtwerk_core::graph::Graph;
use nachtwerk_core::run::{Event, Run};
use nachtwerk_formats::takt::{Takt, Window};
use nachtwerk_formats::{report, skill, spec};

pub fn read(reader: &str, bytes: &[u8]) {
    let text = &*String::from_utf8_lossy(bytes);
    match reader {
        "spec" => {
            for name in ["a.md", "a.feature"] {
                spec::Index::read(text).complete(&mut spec::read_leniently(text, name.as_ref()).0);
            }
            let _ = skill::read(text, "a");
        }
        "report" => {
            let _ = report::tests(bytes).map(|tests| tests.is_green(0));
            let _ = (report::coverage(bytes, "/p"), report::sarif(bytes, "/p"), report::diagnostics(text, "/p"));
        }
        // Every file that it names is the graph itself, or else a text that also passes for a schema.
        "graph" => match Graph::check(text, &|path| Ok(if path.ends_with("toml") { text } else { "{}" }.into())) {
            Ok(graph) => {
                let queued = Event::Queued {
                    inputs: Default::default(),
                    base: String::new(),
                    released: true,
                    terms: Default::default(),
                };
                Run::new(Arc::new(graph)).apply(&queued).unwrap();
            }
            Err(faults) => {
                assert!(faults.into_iter().all(|fault| text.get(fault.at).is_some()), "a fault lies outside the text")
            }
        },
        "takt" => {
            let after = "2027-03-28T00:59:30Z".parse().unwrap();
            let next = Takt::parse(text, Some("Europe/Berlin")).ok().and_then(|takt| takt.next(after));
            assert!(next.is_none_or(|next| next > after));
            let _ = Window::try_from(text.to_owned());
        }
        "stream" => nachtwerk_agents::read_streams(bytes),
        other => panic!("there is no reader `{other}`"),
    }
}

#[test]
fn no_reader_trips_over_the_seeds_or_over_what_fuzzing_has_found() {
    let files = Vec::from_iter(std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/inputs")).unwrap().flatten());
    assert!(!files.is_empty());
    for bytes in files.iter().map(|file| std::fs::read(file.path()).unwrap()) {
        ["spec", "report", "graph", "takt", "stream"].into_iter().for_each(|reader| read(reader, &bytes));
    }
}
