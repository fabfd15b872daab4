//! Line coverage, from LCOV or Cobertura.

use std::collections::BTreeMap;
use std::path::Path;

use super::findings::relative;
use super::xml::{self, Part};
use super::{Error, decode};

/// For each file, its executable lines and whether each ran. A name can be only the end of a file's path, since
/// Cobertura gives names relative to any of several source folders.
pub type Coverage = BTreeMap<String, BTreeMap<u32, bool>>;

pub fn coverage(report: &[u8], root: &str) -> Result<Coverage, Error> {
    const FORMATS: &str = "LCOV or Cobertura";
    let text = decode(report)?;
    let text = text.trim();
    let (mut coverage, mut file) = (Coverage::new(), String::new());
    let mut note = |file: &str, number: &str, hits: &str| {
        if let (Ok(number), Ok(hits)) = (number.parse(), hits.parse::<f64>()) {
            *coverage.entry(file.to_owned()).or_default().entry(number).or_default() |= hits > 0.0;
        }
    };
    if text.starts_with('<') {
        let (mut sources, mut in_source) = (Vec::<String>::new(), false);
        xml::walk(text, &["coverage"], FORMATS, |part| match part {
            Part::Open("source", _) => in_source = true,
            Part::Close("source") => in_source = false,
            Part::Text(source) if in_source => sources.push(source.trim().to_owned()),
            Part::Open("class", attributes) => {
                let folder = if let [only] = &sources[..] { Path::new(only) } else { Path::new("") };
                file = relative(&folder.join(attributes.get("filename")).to_string_lossy(), root);
            }
            Part::Open("line", attributes) => note(&file, &attributes.get("number"), &attributes.get("hits")),
            _ => {}
        })?;
    } else if text.ends_with("end_of_record") {
        for line in text.lines() {
            if let Some(path) = line.strip_prefix("SF:") {
                file = relative(path, root);
            } else if let Some((number, rest)) = line.strip_prefix("DA:").and_then(|fields| fields.split_once(',')) {
                note(&file, number, rest.split(',').next().unwrap_or_default());
            }
        }
    }
    if coverage.is_empty() {
        Err(Error::Unknown("a whole LCOV or Cobertura report with a line in it"))
    } else {
        Ok(coverage)
    }
}
