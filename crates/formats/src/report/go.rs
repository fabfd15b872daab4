//! The event stream of `go test -json`.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use super::{Error, Status, Test};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Event {
    action: String,
    package: String,
    import_path: String,
    test: Option<String>,
    output: String,
    failed_build: Option<String>,
}

pub fn read(text: &str) -> Result<Vec<Test>, Error> {
    let mut tests = Vec::new();
    // Tests, packages and builds that have begun, with their output so far.
    let mut running = BTreeMap::<String, Test>::new();
    let mut explained = HashSet::new();
    // Older versions print compile errors between the events.
    for line in text.lines().filter(|line| line.starts_with('{')) {
        let event: Event = serde_json::from_str(line).map_err(|error| Error::Damaged(error.to_string()))?;
        let unit = format!("{}{}", event.package, event.import_path);
        let id = event.test.as_ref().map_or(unit.clone(), |test| format!("{unit} > {test}"));
        let status = match event.action.as_str() {
            "pass" => Status::Passed,
            "skip" => Status::Skipped,
            "fail" if event.test.is_some() => Status::Failed,
            "fail" | "build-fail" => Status::Error,
            "start" | "run" | "build-output" => {
                running.entry(id.clone()).or_insert_with(|| Test::new(id, Status::Failed)).note(&event.output);
                continue;
            }
            _ => {
                running.get_mut(&id).into_iter().for_each(|test| test.note(&event.output));
                continue;
            }
        };
        let message =
            running.remove(&id).filter(|_| status > Status::Skipped).map(|test| test.message).unwrap_or_default();
        // A package counts only if it failed and nothing in it says why.
        let counts = event.test.is_some()
            || (status == Status::Error && event.failed_build.is_none() && !explained.contains(&unit));
        explained.extend((status == Status::Failed).then_some(unit));
        tests.extend(counts.then_some(Test { id, status, message }));
    }
    // A panic or a timeout leaves tests without an end. A build that only warned has none either, and is no test.
    for unfinished in running.into_values().filter(|test| test.id.contains(" > ") || !test.message.starts_with('#')) {
        let status = if unfinished.id.contains(" > ") { Status::Failed } else { Status::Error };
        tests.push(Test { status, ..unfinished });
    }
    Ok(tests)
}
