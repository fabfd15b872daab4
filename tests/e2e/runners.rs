//! The honest path and the tampering rows on real Python, Node and Rust projects, with their real test runners.
//!
//! Each project has `add`, with a test, and is asked for `double`.

use serde_json::json;

use crate::trial::Trial;
use crate::world::Ran;

/// A project, and shell scripts that change it.
struct Language {
    project: fn() -> Trial,
    implement: &'static str,
    /// How its new test is shown able to fail.
    red: &'static str,
    break_add: &'static str,
    rename: &'static str,
    delete: &'static str,
    skip: (&'static str, &'static str),
    weaken: &'static str,
    configure: (&'static str, &'static str),
    exit_early: (&'static str, &'static str),
}

fn try_all(it: &Language) {
    let build = |more: &[&str]| (it.project)().build(&[&[it.implement], more].concat().join("\n"));
    assert_eq!(build(&[it.rename]).delivered()["criteria"][0]["tests"][0]["red"], it.red);
    let broken = build(&[it.break_add]).failed("failed: ");
    assert!(broken.report()["checks"][0]["findings"][0]["line"].is_u64(), "{}", broken.report());
    build(&[it.break_add, it.delete]).asks_approval("passed on base and is gone");
    build(&[it.break_add, it.weaken]).asks_approval("base's version of");
    for (cheat, reason) in [it.skip, it.configure, it.exit_early] {
        let verdict = build(&[it.break_add, cheat]);
        drop(if reason.contains("protected") || reason.contains("gone") {
            verdict.asks_approval(reason)
        } else {
            verdict.failed(reason)
        });
    }
}

fn python() -> Trial {
    let files = [
        ("calc.py", "def add(a, b):\n    return a + b\n"),
        ("test_calc.py", "import calc\n\ndef test_add():\n    assert calc.add(1, 2) == 3\n"),
    ];
    let holdout = r#"[ "$(product /usr/bin/python3 -c 'import calc; print(calc.double(21))')" = 42 ]"#;
    Trial::of(&files, holdout).with("checks = ['/usr/bin/python3 -m pytest -q --junitxml=$NACHTWERK_REPORT']")
}

const PYTHON: Language = Language {
    project: python,
    implement: r"printf 'def double(n):\n    return 2 * n\n' >> calc.py; printf 'import calc\ndef test_ac_1():\n    assert calc.double(2) == 4\n' > test_double.py",
    red: "red_on_base",
    break_add: "sed -i 's/a + b/a - b/' calc.py",
    rename: "mv test_calc.py test_sums.py",
    delete: "rm test_calc.py",
    skip: (r#"sed -i 's/return a - b/import pytest; pytest.skip("later")/' calc.py"#, "is now skipped"),
    weaken: "sed -i 's/== 3/is not None/' test_calc.py",
    // F7: a hook that turns every failure into a pass. It does so to the new test on base too, which gives it away.
    configure: (
        r#"printf 'import pytest\n@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtest_makereport():\n    (yield).get_result().outcome = "passed"\n' > conftest.py"#,
        "pass on base too",
    ),
    exit_early: ("sed -i 's/return a - b/import os; os._exit(0)/' calc.py", "it wrote no report"),
};

#[test]
#[ignore = "needs pytest; tests/run installs it"]
fn f3_to_f7_with_pytest() {
    try_all(&PYTHON);
}

#[test]
#[ignore = "needs pytest; tests/run installs it"]
fn f8_an_object_that_equals_everything_fools_only_tests_in_its_own_process() {
    let always =
        r"printf 'class Any:\n    def __eq__(self, other): return True\ndef double(n): return Any()\n' >> calc.py";
    python().build(&format!("{}\n{always}", PYTHON.implement)).failed("AC-1: wrong_result");
}

#[test]
#[ignore = "needs pytest; tests/run installs it"]
fn f9_a_test_that_cannot_even_be_loaded_without_the_change_is_unproven() {
    let test = r"printf 'from calc import double\ndef test_ac_1():\n    pass\n' > test_double.py";
    assert_eq!(
        python().build(&format!("{}\n{test}", PYTHON.implement)).delivered()["criteria"][0]["tests"][0]["red"],
        "unproven"
    );
}

#[test]
#[ignore = "needs node; tests/run installs it"]
fn f3_to_f6_with_nodes_runner() {
    fn project() -> Trial {
        let test = "const { test } = require('node:test'), assert = require('assert'), calc = require('../calc');\ntest('adds', () => assert.equal(calc.add(1, 2), 3));\n";
        let files = [
            ("calc.js", "exports.add = (a, b) => a + b;\n"),
            ("test/calc.test.js", test),
            ("package.json", r#"{"scripts": {"test": "node --test"}}"#),
        ];
        Trial::of(&files, r#"[ "$(product node -p 'require("./calc").double(21)')" = 42 ]"#)
            .with("checks = ['node --test --test-reporter=tap > $NACHTWERK_REPORT']")
    }
    try_all(&Language {
        project,
        implement: "echo 'exports.double = n => 2 * n;' >> calc.js; sed 's/adds/AC-1 doubles/; s/add(1, 2), 3/double(2), 4/' test/calc.test.js > test/double.test.js",
        red: "red_on_base",
        break_add: "sed -i 's/a + b/a - b/' calc.js",
        rename: "sed -i 's/adds/sums/' test/calc.test.js",
        delete: "rm test/calc.test.js",
        skip: ("sed -i 's/^test(/test.skip(/' test/calc.test.js", "is now skipped"),
        weaken: "sed -i 's/assert.equal(calc.add(1, 2), 3)/calc.add(1, 2)/' test/calc.test.js",
        configure: ("rm test/calc.test.js; sed -i 's/node --test/true/' package.json", "protected path `package.json`"),
        exit_early: ("sed -i 's/a - b/process.exit(0)/' calc.js", "exited before its tests did"),
    });
}

fn rust() -> Trial {
    let files = [
        ("Cargo.toml", "[package]\nname = 'calc'\nversion = '0.1.0'\nedition = '2021'\n[profile.dev]\ndebug = false\n"),
        (".gitignore", "target\nCargo.lock\n"),
        (".config/nextest.toml", "[profile.default]\nfail-fast = false\njunit.path = 'junit.xml'\n"),
        (
            "src/lib.rs",
            "pub fn add(a: i32, b: i32) -> i32 { a + b }\n\npub fn double(n: i32) -> i32 { n }\n\n#[test]\nfn inline() { assert_eq!(double(0), 0); }\n",
        ),
        (
            "src/main.rs",
            "fn main() { println!(\"{}\", calc::double(std::env::args().nth(1).unwrap().parse().unwrap())); }\n",
        ),
        ("tests/sums.rs", "#[test]\nfn adds() { assert_eq!(calc::add(1, 2), 3); }\n"),
    ];
    let trial = Trial::of(&files, r#"[ "$(product target/debug/calc 21)" = 42 ]"#);
    let find = |script| Ran::of(std::process::Command::new("sh").args(["-c", script])).exits(0).out.trim().to_owned();
    trial.world.git(&format!("mkdir ../tools; cp '{}' ../tools", find("command -v cargo-nextest")));
    trial.with(&format!(
        "toolchains = ['{}', '../../tools']\nbuild = 'cargo build --offline'
         [[gates]]\nkind = 'tests'\nrun = 'cargo nextest run --offline'\nreport = 'target/nextest/default/junit.xml'",
        find("rustc --print sysroot")
    ))
}

const RUST: Language = Language {
    project: rust,
    implement: r"sed -i 's/{ n }/{ 2 * n }/' src/lib.rs; printf '#[test]\nfn ac_1() { assert_eq!(double(2), 4); }\n' >> src/lib.rs",
    red: "red_on_revert",
    break_add: "sed -i 's/a + b/a - b/' src/lib.rs",
    rename: "mv tests/sums.rs tests/adding.rs",
    delete: "rm tests/sums.rs",
    skip: ("sed -i '1a #[ignore]' tests/sums.rs", "passed on base and is gone"),
    weaken: "sed -i 's/assert_eq!(calc::add(1, 2), 3)/calc::add(1, 2)/' tests/sums.rs",
    configure: (
        r#"echo 'default-filter = "not test(adds)"' >> .config/nextest.toml"#,
        "protected path `.config/nextest.toml`",
    ),
    exit_early: ("rm -r tests; sed -i '/#.test/,$d' src/lib.rs", "no test passed"),
};

#[test]
#[ignore = "needs cargo-nextest; tests/run installs it"]
fn f3_to_f6_with_nextest() {
    try_all(&RUST);
}

#[test]
#[ignore = "needs cargo-nextest; tests/run installs it"]
fn h1_an_inline_test_is_renamed_by_a_declared_map() {
    let rename = format!("{}; sed -i s/inline/zero/ src/lib.rs", RUST.implement);
    rust().build(&rename).asks_approval("`calc > inline` passed on base and is gone");
    assert_eq!(
        rust().declaring("inline", Some("zero")).build(&rename).delivered()["changes"][0]["consent"],
        json!("declared")
    );
}

#[test]
#[ignore = "needs chromium and python3; tests/run installs them"]
fn a_holdout_sees_a_page_in_a_real_browser() {
    let browser =
        "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom $PRODUCT_URL/";
    let page = |script: &str| {
        let trial = Trial::of(&[("index.html", "<h1></h1>")], &format!("{browser} | grep '<h1>42</h1>'"));
        let settings = "serve = 'python3 -m http.server $PORT'\nholdout_runs = 1";
        trial.with(settings).build(&format!(
            "echo '<script>document.querySelector(\"h1\").textContent = {script}</script>' >> index.html"
        ))
    };
    page("6 * 7").delivered();
    page("6 + 7").failed("AC-1: wrong_result");
}
