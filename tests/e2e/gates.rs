//! Lint, scanners, coverage and mutation testing, and `report read`. The tools here are stand-ins that write the
//! real formats.

use serde_json::json;

use crate::trial::{HONEST, Trial, Verdict};
use crate::world::{World, checkout, has};

fn gated(kind: &str, run: &str, more: &str) -> Trial {
    Trial::new()
        .on_base("printf 'fine\\nsmell old\\n' > code.sh")
        .with(&format!("[[gates]]\nkind = '{kind}'\nrun = '''{run}'''\n{more}"))
}

fn findings(verdict: &Verdict) -> Vec<String> {
    let place =
        |finding: &serde_json::Value| format!("{}:{}", finding["file"].as_str().unwrap_or_default(), finding["line"]);
    verdict.report()["checks"][1]["findings"].as_array().unwrap().iter().map(place).collect()
}

#[test]
fn a_linter_and_a_scanner_fail_only_on_new_findings() {
    let result = r#"{"ruleId":"R1","message":{"text":"\2"},"locations":[{"physicalLocation":{"artifactLocation":{"uri":"file:///project/code.sh"},"region":{"startLine":\1}}}]}"#;
    let sarif = format!(
        r#"echo "{{\"runs\":[{{\"results\":[$(grep -n smell code.sh | sed -E 's|(.*):(.*)|{result}|' | paste -sd,)]}}]}}" > $NACHTWERK_REPORT"#
    );
    for (kind, run) in [("lint", "! grep -Hn smell code.sh"), ("sarif", &sarif)] {
        gated(kind, run, "").build(&format!("{HONEST}; sed -i '1i moves the rest' code.sh")).delivered();
        let verdict = gated(kind, run, "").build(&format!("{HONEST}; echo smell new >> code.sh")).failed("smell new");
        assert_eq!(
            (findings(&verdict), &verdict.report()["checks"][1]["output"]),
            (vec!["code.sh:3".to_owned()], &json!(""))
        );
    }
    let stylish = r#"echo /project/code.sh; ! grep -n smell code.sh | sed -E 's/(.*):(.*)/  \1:1  error  \2, see line \1/' | grep ."#;
    let twice =
        gated("lint", stylish, "").build(&format!("{HONEST}; sed -i '1i smell old' code.sh")).failed("smell old");
    assert_eq!(findings(&twice), ["code.sh:1"]);
    let switched_off = format!("{HONEST}; echo smell new >> code.sh; echo off > pyproject.toml");
    gated("lint", "grep -qs off pyproject.toml || ! grep -Hn smell code.sh", "")
        .build(&switched_off)
        .asks_approval("`pyproject.toml`");
    gated("lint", "echo crashed; false", "").build(HONEST).failed("crashed");
    gated("sarif", "echo {} > $NACHTWERK_REPORT", "").build(HONEST).failed("it is not SARIF");
}

#[test]
fn coverage_is_of_the_changed_lines() {
    let lcov = r"printf 'SF:/project/code.sh\nDA:2,0\nDA:3,1\nDA:4,0\nend_of_record\n' > $NACHTWERK_REPORT";
    let cobertura = r#"echo '<coverage><class filename="code.sh"><line number="2" hits="0"/><line number="3" hits="7"/><line number="4" hits="0"/></class></coverage>' > $NACHTWERK_REPORT"#;
    let change = format!("{HONEST}; printf 'ran\\nmissed\\n# comment\\0\\n' >> code.sh");
    for run in [lcov, cobertura] {
        assert_eq!(
            findings(&gated("coverage", run, "").build(&change).failed("1 of 2 changed lines"))[1..],
            ["code.sh:4"]
        );
        assert_eq!(gated("coverage", run, "min = 50").build(&change).delivered()["checks"][1]["share"], json!([1, 2]));
    }
    let unloaded = gated("coverage", lcov, "").build(&format!("{HONEST}; echo new > unloaded.sh")).failed("0 of 1");
    assert_eq!(findings(&unloaded)[1..], ["unloaded.sh:1"]);
    gated("coverage", &format!("{lcov}; false"), "exclude = ['types.sh']")
        .build(&format!("{HONEST}; mkdir docs; echo x | tee types.sh docs/conf.sh"))
        .delivered();
}

#[test]
fn a_mutation_tester_gets_the_diff_and_its_survivors_are_findings() {
    let tester = "! grep -q '^+untested' $NACHTWERK_DIFF || { echo MISSED code.sh:1:1: old; echo MISSED code.sh:3:1: replace untested; false; }";
    gated("mutation", tester, "").build(HONEST).delivered();
    assert_eq!(
        findings(
            &gated("mutation", tester, "")
                .build(&format!("{HONEST}; echo untested >> code.sh"))
                .failed("replace untested")
        ),
        ["code.sh:3"]
    );
}

#[test]
fn a_report_past_the_limit_is_never_a_pass() {
    let huge = r"(echo ok 1 - a; echo 1..1) > $NACHTWERK_REPORT; truncate -s 129M $NACHTWERK_REPORT";
    gated("tests", huge, "").build(HONEST).failed("larger than 128 MiB");
}

#[test]
fn every_sample_report_reads_as_expected() {
    let (world, samples) = (World::new(), checkout().join("tests/reports"));
    let table = std::fs::read_to_string(samples.join("expected.tsv")).unwrap();
    let mut green = Vec::new();
    for row in table.lines().skip(1).map(|row| row.split('\t').collect::<Vec<_>>()) {
        let ran =
            world.call(&["report", "read", samples.join(row[0]).to_str().unwrap(), "--exit-code", row[5], "--json"]);
        let read = ran.exits(if row[6] == "absent" { 2 } else { 0 }).json();
        let counts = ["passed", "failed", "skipped", "errors"].map(|key| read[key].as_u64().unwrap());
        assert_eq!(counts, [1, 2, 3, 4].map(|column| row[column].parse().unwrap_or(0)), "{}", row[0]);
        green.extend((read["green"] == true).then_some(row[0]));
    }
    // Only a baseline can tell that `.only` has switched a test off, or that one passed on a retry.
    let expected = "pytest-pass.xml nextest-pass.xml node-pass.xml node-pass.tap vitest-pass.xml vitest-flaky.xml jest-only.xml jest-flaky.xml go-pass.jsonl";
    assert_eq!(green.join(" "), expected);
}

#[test]
fn a_report_that_is_cut_off_anywhere_is_not_green() {
    let world = World::new();
    for name in ["pytest-pass.xml", "node-pass.tap", "go-pass.jsonl"] {
        let whole = std::fs::read_to_string(checkout().join("tests/reports").join(name)).unwrap();
        let end = whole.find("1..").unwrap_or(whole.trim_end().len());
        for cut in (0..end).filter(|&cut| cut % 97 == 0 || whole[..cut].ends_with(['>', '\n'])) {
            world.write("report", &whole[..cut]);
            has(world.call(&["report", "read", "report", "--exit-code", "0", "--json"]).out, r#""green": false"#);
        }
    }
}
