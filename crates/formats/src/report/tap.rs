//! The Test Anything Protocol, with indented subtests as Node writes them.

use super::{Error, MAX_TESTS, Status, Test, shortened};

// A `#` starts a directive only after a space, and a comment such as `# time=3ms` is no part of the name.
pattern!(POINT = r"^(not ok|ok)(?:\s+[0-9]+)?(?:\s+-)?(\s.*?)??(?:\s+#\s*((?i:skip|todo|time=).*)?)?$");
pattern!(PLAN = r"^1\.\.([0-9]+)");

const MAX_INDENT: usize = 800;

pub fn read(text: &str) -> Result<Vec<Test>, Error> {
    // Each with its indentation. A parent follows its subtests.
    let mut tests: Vec<(usize, Test)> = Vec::new();
    let (mut planned, mut outermost) = (None, 0);
    // The indentation of the last test point's open YAML block, and whether that point is still among the tests.
    let (mut block, mut counts) = (None, false);
    for line in text.lines() {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if let Some(opened) = block {
            if line == "..." && indent == opened {
                block = None;
            } else if let Some((_, test)) = tests.last_mut().filter(|_| counts) {
                // A suite is no test, though one that fails by itself must not be lost.
                if line == "type: 'suite'" && indent == opened && test.status <= Status::Skipped {
                    counts = tests.pop().is_none();
                } else if test.status == Status::Failed && !line.starts_with("duration_ms") {
                    test.note(&format!("{line}\n"));
                }
            }
        } else if line == "---" && indent > 0 {
            block = Some(indent);
        } else if line.starts_with("Bail out!") {
            return Err(Error::Damaged(nachtwerk_core::text::line(line, 200)));
        } else if let Some(plan) = PLAN.captures(line).filter(|_| indent == 0) {
            planned = Some(planned.unwrap_or(0_usize).saturating_add(plan[1].parse().unwrap_or(usize::MAX)));
        } else if let Some(point) = POINT.captures(line).filter(|_| indent <= MAX_INDENT) {
            let name = point.get(2).map_or("", |name| name.as_str()).trim().replace("\\#", "#").replace("\\\\", "\\");
            let remark = point.get(3).map(|remark| remark.as_str().to_lowercase()).unwrap_or_default();
            let status = match &point[1] {
                _ if remark.starts_with("skip") || remark.starts_with("todo") => Status::Skipped,
                "ok" => Status::Passed,
                _ => Status::Failed,
            };
            for (depth, subtest) in tests.iter_mut().rev().take_while(|(depth, _)| *depth > indent) {
                subtest.id = shortened(&format!("{} > {}", shortened(&name), subtest.id)).to_owned();
                *depth = indent;
            }
            if tests.len() > MAX_TESTS {
                return Err(Error::TooMany);
            }
            outermost += usize::from(indent == 0);
            tests.push((indent, Test::new(name, status)));
            counts = true;
        }
    }
    match planned {
        None if outermost == 0 && !text.starts_with("TAP version") => {
            Err(Error::Unknown("JUnit XML, TAP or `go test -json` output"))
        }
        None => Err(Error::Damaged("it has no plan line such as `1..5`".into())),
        Some(planned) if planned != outermost => {
            Err(Error::Damaged(format!("it plans {planned} tests and has {outermost}")))
        }
        Some(_) => Ok(tests.into_iter().map(|(_, test)| test).collect()),
    }
}
