//! What verification adds to each of many holdouts that do next to nothing, and how long a large report takes to read.

use std::fs;
use std::process::Stdio;

use crate::{BINARY, median, prepare, sealed, time};

pub fn measure() {
    const HOLDOUTS: usize = 50;
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    prepare(folder, 20_000);
    // Each build differs, or its holdouts would be known from the run before.
    let graph = r#"format = 1
        name = "bench"
        takes = ["spec"]
        [nodes]
        exam = { kind = "command", takes = ["spec"], gives = ["holdout"], run = '''
            for id in $(grep -o 'AC-[0-9]*' $NACHTWERK_IN/spec.md); do
                mkdir -p $NACHTWERK_OUT/holdout/$id; printf '#!/bin/sh\nproduct cat new | grep -q yes' > $NACHTWERK_OUT/holdout/$id/test
            done''' }
        build = { kind = "command", after = ["exam"], gives = ["build_result"], run = "date +yes%s%N > new" }
        accept = { kind = "verify", takes = ["build.build_result", "exam.holdout"] }"#;
    fs::write(folder.join("verify.toml"), graph).unwrap();
    let verify = |holdouts: usize| {
        let criteria: String = (0..holdouts).map(|n| format!("- AC-{n}: It holds.\n")).collect();
        fs::write(folder.join("many.md"), format!("## Acceptance criteria\n{criteria}")).unwrap();
        let key = nachtwerk_workspace::random_hex(4);
        time(sealed(BINARY, folder).args(["run", "verify.toml", "--repo", "repo", "--spec", "many.md", "--key", &key]));
        let shown =
            sealed(BINARY, folder).args(["show", &key, "--json"]).stdout(Stdio::piped()).output().unwrap().stdout;
        serde_json::from_slice::<serde_json::Value>(&shown).unwrap()["steps"][2]["milliseconds"].as_f64().unwrap()
    };
    let each = (median(|_| verify(1 + HOLDOUTS)) - median(|_| verify(1))) / HOLDOUTS as f64;
    println!("\nEach further holdout, run twice, on 20,000 files: {each:.1} ms");

    let junit = |n| {
        format!(
            "<testcase classname=\"suite\" name=\"test_{n}\"><system-out>a line of output</system-out></testcase>\n"
        )
    };
    let go = |n| {
        format!(
            "{{\"Action\":\"pass\",\"Package\":\"example.invalid/suite\",\"Test\":\"Test{n}\",\"Elapsed\":0.01,\"Time\":\"2027-01-01\"}}\n"
        )
    };
    let tap =
        |n| format!("# Subtest: test {n}\nok {n} - test {n}\n  ---\n  duration_ms: 0.139812\n  type: 'test'\n  ...\n");
    let many = |test: fn(usize) -> String| (1..=550_000).map(test).collect::<String>();
    for (name, report) in [
        ("JUnit", format!("<testsuite>{}</testsuite>", many(junit))),
        ("TAP", many(tap) + "1..550000\n"),
        ("Go", many(go)),
    ] {
        fs::write(folder.join("report"), &report).unwrap();
        let read = median(|_| time(sealed(BINARY, folder).args(["report", "read", "report", "--exit-code", "0"])));
        println!("A {name} report of {} MB: {read:.0} ms", report.len() / 1_000_000);
    }
}
