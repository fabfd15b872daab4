//! Findings with a file and a line: from SARIF, and from the lines that compilers and linters print.

use nachtwerk_core::artifact::Finding;
use nachtwerk_core::text::line;
use serde::Deserialize;
use serde_json::Value;

use super::{Error, decode};

const MAX_MESSAGE: usize = 300;

pattern!(COLOUR = r"\x1b\[[0-9;]*m");
// `file:12`, `file(12,3)` or Python's `"file", line 12`.
pattern!(PLACE = r#"([\w./@~+-]*[\w-]\.[A-Za-z][A-Za-z0-9]{0,5})(?::|\(|", line )([0-9]{1,8})(?:[:,][0-9]+)*\)?:?"#);

/// A path as git has it. `root` is where the project lay when the tool ran.
pub(super) fn relative(path: &str, root: &str) -> String {
    let path = path.trim_start_matches("file:").trim_start_matches("//");
    path.strip_prefix(root).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path).trim_start_matches("./").to_owned()
}

/// The first place inside the project that `text` names.
pub fn locate(text: &str, root: &str) -> Option<(String, u32)> {
    let places =
        PLACE.captures_iter(text).filter_map(|place| Some((relative(&place[1], root), place[2].parse().ok()?)));
    places.into_iter().find(|(file, _)| !file.starts_with(['/', '.']) && !file.contains("node_modules/"))
}

/// Each line of a tool's output that names a place. Where the place stands alone after an arrow, as rustc and ruff
/// have it, the message is the line above.
pub fn diagnostics(output: &str, root: &str) -> Vec<Finding> {
    let output = COLOUR.replace_all(output, "");
    let lines = || output.lines();
    let finding = |(above, text): (&str, &str)| {
        let (file, number) = locate(text, root)?;
        let message = if text.trim_start().starts_with("-->") { above.into() } else { PLACE.replace(text, "") };
        Some(Finding { file: Some(file), line: Some(number), message: line(&message, MAX_MESSAGE) })
    };
    std::iter::once("").chain(lines()).zip(lines()).filter_map(finding).collect()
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
    let log: Log = serde_json::from_str(decode(report)?.trim_start_matches('\u{feff}'))
        .map_err(|error| if error.is_eof() { Error::Damaged(error.to_string()) } else { Error::Unknown("SARIF") })?;
    let mut findings = Vec::new();
    for run in log.runs {
        let ran = run.invocations.iter().all(|invocation| invocation["executionSuccessful"] != false);
        let results = run
            .results
            .filter(|results| ran || !results.is_empty())
            .ok_or(Error::Damaged("the scanner did not finish".into()))?;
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
