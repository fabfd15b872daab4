//! The pure core: graphs and their proofs, artifacts, and the run state machine.

mod artifacts;
mod generated;
mod guards;
mod includes;
mod odds;
mod proofs;
mod routing;

use nachtwerk_core::graph::{Fault, Graph};

/// A graph that takes a spec, from one inline table a line: `a = { kind = "verify", … }`.
fn text(nodes: &str) -> String {
    format!("format = 1\nname = \"test\"\ntakes = [\"spec\"]\n[nodes]\n{}", nodes.trim_start())
}

fn check(text: &str) -> Result<Graph, Vec<Fault>> {
    Graph::check(text, &|path| match path {
        "p.md" | "parts/own.md" => Ok("a prompt".into()),
        "parts/part.toml" => Ok(includes::PART.into()),
        "itself.toml" => Ok(self::text("again = { kind = 'graph', use = 'itself.toml' }")),
        "score.json" => Ok(r#"{"type": "integer", "maximum": 10}"#.into()),
        _ => Err("there is no such file".into()),
    })
}
