//! `eval`: pass^k over a suite, its judges, and comparing variants.

use serde_json::{Value, json};

use crate::script::*;
use crate::simulation::{ON_GITHUB, PARTNER};
use crate::world::{World, has};

fn estimates(variant: &Value) -> Vec<f64> {
    variant["odds"]
        .as_array()
        .unwrap()
        .iter()
        .map(|odds| (odds["estimate"].as_f64().unwrap() * 100.0).round())
        .collect()
}

#[test]
fn the_shipped_suite_passes_on_its_script() {
    let world = World::new();
    let report = world.ok("eval --simulate -k 1 --threshold 1 --json").json();
    assert_eq!(
        (report["variants"][0]["trials"].as_array().unwrap().len(), &report["variants"][0]["simulated_model"]),
        (3, &json!(true))
    );
    has(world.call(&["eval"]).exits(2).err, "ANTHROPIC_API_KEY");
}

#[test]
fn one_bad_trial_in_four_lowers_the_odds_and_fails_the_gate() {
    let world = World::new();
    world.configure("concurrency = 1");
    world.project(&[BUILDER, DELIVERY].concat(), ON_GITHUB);
    world.write("s.toml", "[[faults]]\nat = 'model'\ndoes = 'wrong'\ntimes = 1");
    let judge = "grep -r ^done rehearsal && grep -q Simulated $NACHTWERK_IN/note.md";
    let cases =
        format!("[[cases]]\nspec = 'hello.md'\njudge = '{judge}'\n[variants.a]\n[variants.b]\nmodel = 'claude-other'");
    world.write(
        "suite.toml",
        format!("project = 'home/projects/p.toml'\nscenario = 's.toml'\nk = 4\nthreshold = 0.5\n{cases}"),
    );
    let report = world.call(&["eval", "suite.toml", "--simulate", "--json"]).exits(1).json();
    assert_eq!([0, 1].map(|it| estimates(&report["variants"][it])), [[75.0, 50.0, 25.0, 0.0], [100.0; 4]]);
    has(&report["variants"][0]["trials"][0]["failure"], "judge: It exited");
    has(world.ok("eval suite.toml --simulate -k 1 --threshold 0").out, "do not show which is best");
    assert_eq!(world.git("git branch"), "* main");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs python3; tests/run installs it"]
async fn a_real_model_is_judged_by_a_fresh_counterpart_and_by_a_rubric() {
    let mut world = World::new();
    let review = |verdict| [submit(json!({ "review": { "verdict": verdict, "summary": "It never ran the tests." } }))];
    let builder = rule("", [shell("curl -s $PARTNER_URL/order"), implement(), done()]);
    let provider = world.model(vec![rule("thanks", review("changes_requested")), builder]).await;
    world.project(&[BUILDER, DELIVERY].concat(), &format!("checks = ['true']\n{PARTNER}"));
    let cases = "[[cases]]\nspec = 'hello.md'\njudge_counterparts = 'curl -s $PARTNER_URL/ | grep \" 1,\"'
        [[cases]]\nspec = 'hello.md'\nrubric = 'It runs the tests.'";
    world.git("mv ../home/projects/p.toml ../home/projects/p.suite");
    world.write("s.toml", "[[faults]]\nat = 'PARTNER_URL'\ndoes = 'trickle'\nseconds = 0");
    world.write("suite.toml", format!("project = 'home/projects/p.suite'\nscenario = 's.toml'\nk = 2\n{cases}"));
    let variant = world.ok("eval suite.toml --json").json()["variants"][0].take();
    let failures: Vec<_> = variant["trials"].as_array().unwrap().iter().map(|it| it["failure"].as_str()).collect();
    assert_eq!(
        failures,
        [None, None, Some("rubric: It never ran the tests."), Some("rubric: It never ran the tests.")]
    );
    assert_eq!((&variant["cost"]["calls"], requests(&provider, "It runs the tests.").len()), (&json!(12), 2));
}
