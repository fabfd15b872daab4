//! Findings with a file and a line: from SARIF, and from the lines that compilers and linters print.

use nachtwerk_core::artifact::Finding;
use nachtwerk_core::text::line;
use serde::Deserialize;
use serde_json::Value;

use super::{Error, decode};

const MAX_MESSAGE: usize = 300;

// `file.ext:12`, tsc's `file.ext(12,3):`, Python's `"file.ext", line 12`, or any `file:12:` that opens a line.
pattern!(
    PLACE = r#"(?:([\w./@~+-]*[\w-]\.[A-Za-z][A-Za-z0-9]{0,5})(?::([0-9]{1,8})(?::[0-9]+)*:?|\(([0-9]{1,8}),[0-9]+\):|", line ([0-9]{1,8}))|^([\w./-]*[A-Za-z][\w./-]*):([0-9]{1,8})(?::[0-9]+)*:)"#
);
// ESLint names a file once, and then gives only line and column.
pattern!(ROW = r"^\s+([0-9]{1,8}):[0-9]+\s+(\S.*)$");

/// A path as git has it. `root` is where the project lay when the tool ran.
pub(super) fn relative(path: &str, root: &str) -> String {
    let path = path.trim_start_matches("file:").trim_start_matches("//");
    path.strip_prefix(root).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path).trim_start_matches("./").to_owned()
}

/// The first place inside the project that a line names.
fn locate(line: &str, root: &str) -> Option<(String, u32)> {
    let places = PLACE.captures_iter(line).filter_map(|place| {
        let mut parts = place.iter().skip(1).flatten().map(|part| part.as_str());
        Some((relative(parts.next()?, root), parts.next()?.parse().ok()?))
    });
    places
        .into_iter()
        .find(|(file, _)| !file.starts_with('/') && !file.starts_with("../") && !file.contains("node_modules/"))
}

/// Where a test failed: the top frame of a JavaScript or Rust trace, and otherwise the last place that is named.
pub fn origin(lines: &[&str], root: &str) -> Option<(String, u32)> {
    let frames = lines.iter().filter(|line| {
        ["at ", "❯ "].iter().any(|mark| line.trim_start().starts_with(mark)) || line.contains("panicked at")
    });
    frames.chain(lines.iter().rev()).find_map(|line| locate(line, root))
}

/// Each line of a tool's output that names a place. Where the place stands alone after an arrow, as rustc and ruff
/// have it, the message is the line above.
pub fn diagnostics(output: &str, root: &str) -> Vec<Finding> {
    let output = super::without_colour(output);
    let (mut findings, mut above, mut file) = (Vec::new(), "", None);
    for text in output.lines() {
        let found = match (ROW.captures(text), &file) {
            (Some(row), Some(file)) => {
                row[1].parse().ok().map(|number| ((String::clone(file), number), row[2].to_owned()))
            }
            _ if text.trim_start().starts_with("-->") => locate(text, root).map(|place| (place, above.to_owned())),
            _ => locate(text, root).map(|place| (place, PLACE.replace(text, "").into_owned())),
        };
        match found {
            Some(((file, number), message)) => {
                findings.push(Finding { file: Some(file), line: Some(number), message: line(&message, MAX_MESSAGE) })
            }
            None if text.starts_with(root) => file = Some(relative(text.trim_end(), root)),
            None => {}
        }
        above = text;
    }
    findings
}

/// The results of a SARIF 2.1 log that report a problem. One that is suppressed in the source counts too, since a
/// builder can write suppressions.
pub fn sarif(report: &[u8], root: &str) -> Result<Vec<Finding>, Error> {
    #[derive(Deserialize)]
    struct Log {
        runs: Vec<Run>,
    }
    #[derive(Deserialize)]
    struct Run {
        results: Option<Vec<Value>>,
        #[serde(default)]
        invocations: Vec<Value>,
    }
    let log: Log = serde_json::from_str(&decode(report)?)
        .map_err(|error| if error.is_eof() { Error::Damaged(error.to_string()) } else { Error::Unknown("SARIF") })?;
    let mut findings = Vec::new();
    for run in log.runs {
        let ran = run.invocations.iter().all(|invocation| invocation["executionSuccessful"] != false);
        let results = run.results.filter(|_| ran).ok_or(Error::Damaged("the scanner did not finish".into()))?;
        let is_problem =
            |result: &&Value| result["kind"].as_str().is_none_or(|kind| kind == "fail") && result["level"] != "none";
        findings.extend(results.iter().filter(is_problem).map(|result| {
            let place = &result["locations"][0]["physicalLocation"];
            let said = [&result["ruleId"], &result["message"]["text"]].map(|part| part.as_str().unwrap_or_default());
            Finding {
                file: place["artifactLocation"]["uri"].as_str().map(|uri| relative(&uri.replace("%20", " "), root)),
                line: place["region"]["startLine"].as_u64().map(|number| number as u32),
                message: line(&said.join(": "), MAX_MESSAGE),
            }
        }));
    }
    Ok(findings)
}
