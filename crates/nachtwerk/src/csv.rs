//! Costs for a spreadsheet.

use nachtwerk_engine::costs::{CostLine, Costs};

const HEAD: &str = "client project feature node model step subscription simulated calls unpriced_calls input_tokens output_tokens \
    cache_read_tokens cache_write_tokens dollars";

/// A cell that a spreadsheet would take for a formula starts with `'`.
fn inert(text: &str) -> String {
    let text = nachtwerk_core::text::line(text, usize::MAX);
    // Where the list separator is `;`, a spreadsheet starts a new cell after one.
    let guarded = |part: &str| {
        if part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) {
            format!("'{part}")
        } else {
            part.to_owned()
        }
    };
    text.split(';').map(guarded).collect::<Vec<_>>().join(";")
}

/// An unknown cost is an empty cell, never zero.
pub fn costs(costs: &Costs) -> ::csv::Result<()> {
    let mut out = ::csv::Writer::from_writer(std::io::stdout().lock());
    out.write_record(HEAD.split_whitespace())?;
    for CostLine { whose: it, total } in &costs.lines {
        let names = [Some(&it.client), it.project.as_ref(), it.feature.as_ref(), it.node.as_ref(), it.model.as_ref()];
        let tokens = [total.input_tokens, total.output_tokens, total.cache_read_tokens, total.cache_write_tokens];
        let dollars = total.dollars.map(|dollars| format!("{dollars:.6}"));
        out.serialize((
            names.map(|name| name.map(|name| inert(name))),
            it.step,
            it.subscription,
            it.simulated,
            total.calls,
            total.unpriced_calls,
            tokens,
            dollars,
        ))?;
    }
    Ok(out.flush()?)
}
