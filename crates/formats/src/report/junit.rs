//! JUnit XML, as pytest, nextest, Node, Vitest, Jest and Playwright each write it.

use super::xml::{self, Part};
use super::{Error, MAX_TESTS, Status, Test, shortened};

/// What runners write where they have no name to give.
const FILLERS: [&str; 4] = ["", "pytest", "test", "undefined"];

/// The innermost that go into an id.
const MAX_SUITES: usize = 8;

pub fn read(text: &str) -> Result<Vec<Test>, Error> {
    let (mut tests, mut suites) = (Vec::<Test>::new(), Vec::new());
    let (mut open, mut in_failure) = (None::<Test>, false);
    xml::walk(text, &["testsuites", "testsuite"], "JUnit XML", |part| match (part, &mut open) {
        (Part::Open("testsuite", attributes), _) => suites.push(shortened(&attributes.get("name")).to_owned()),
        (Part::Close("testsuite"), _) => drop(suites.pop()),
        (Part::Open("testcase", attributes), _) => {
            let (class, name) = (attributes.get("classname"), attributes.get("name"));
            let groups = suites[suites.len().saturating_sub(MAX_SUITES)..]
                .iter()
                .chain([&class])
                .map(|group| group.trim())
                .filter(|group| !FILLERS.contains(group));
            let mut path: Vec<_> = groups.chain([name.trim()]).collect();
            path.dedup();
            open = Some(Test::new(path.join(" > "), Status::Passed));
        }
        // Node writes a failing todo as both skipped and failed, and exits with 0.
        (Part::Open("skipped", _), Some(test)) => test.status = Status::Skipped,
        (Part::Open(tag @ ("failure" | "error"), attributes), Some(test)) if test.status != Status::Skipped => {
            test.status = test.status.max(if tag == "error" { Status::Error } else { Status::Failed });
            test.note(&(attributes.get("message") + "\n"));
            in_failure = true;
        }
        (Part::Open(tag @ ("failure" | "error"), _), None) if tests.len() <= MAX_TESTS => {
            tests.push(Test::new(format!("{} ({tag})", suites.join(" > ")), Status::Error));
        }
        (Part::Text(text), Some(test)) if in_failure => test.note(text),
        (Part::Close("failure" | "error"), _) => in_failure = false,
        (Part::Close("testcase"), _) => {
            // pytest-rerunfailures writes each failed attempt as a clean test of the same name.
            let is_pytest = suites.first().is_some_and(|suite| suite == "pytest");
            tests.pop_if(|last| {
                is_pytest && last.status == Status::Passed && open.as_ref().is_some_and(|test| test.id == last.id)
            });
            tests.extend(open.take().filter(|_| tests.len() <= MAX_TESTS));
        }
        _ => {}
    })?;
    Ok(tests)
}
