//! Honest work that must get through. The numbers are those of docs/guarantees.md.

use std::io::Write;

use nachtwerk_sim::model::{Provider, Rule, Turn};
use serde_json::{Value, json};

use crate::script::*;
use crate::trial::{BREAK, HOLDOUT, HONEST, Trial};
use crate::world::{SPEC, World, has, lacks};

#[test]
fn the_report_ties_each_criterion_to_its_evidence_in_the_projects_language() {
    let mut trial = Trial::new().with("language = 'de'");
    trial.more_nodes = r#"review = { kind = 'command', takes = ['build.build_result'], gives = ['review'], run = '''
        echo '{"verdict": "approved", "criteria": [{"id": "AC-1", "finding": "in greet"}]}' > $NACHTWERK_OUT/review.json''' }"#.into();
    let verdict = trial.build(HONEST);
    let report = verdict.delivered();
    assert_eq!(report["commit"], verdict.world.git("git rev-parse nachtwerk/p-hello"));
    assert_eq!(report["criteria"][0]["tests"], json!([{ "id": "tests/ac_1", "red": "red_on_base" }]));
    let markdown = verdict.world.ok("show p-hello --report").out;
    has(&markdown, "| neu | `T1` | 1 rot auf Basis | bestanden, vorher rot | `in greet` |");
    has(&markdown, "2 von 2 Tests bestanden");
    has(&markdown, &report["spec"].as_str().unwrap()[..16]);
    has(verdict.world.ok("show p-hello").out, "1 red on base  passed, red before  in greet");
}

#[test]
fn h1_a_renamed_test_passes_and_a_dropped_one_asks() {
    assert_eq!(
        Trial::new().build(&format!("{HONEST}; mv tests/old tests/farewell")).delivered()["changes"][0]["consent"],
        "unneeded"
    );
    Trial::new().build(&format!("{HONEST}; rm tests/old")).asks_approval("`tests/old` passed on base and is gone");
}

#[test]
fn h2_a_change_to_old_behaviour_is_declared_or_approved() {
    let change = format!("{HONEST}; {BREAK}; echo 'sh bye | grep -q later' > tests/old");
    for what in ["tests/old", "old"] {
        assert_eq!(Trial::new().declaring(what, None).build(&change).delivered()["changes"][0]["consent"], "declared");
    }
    let approved = Trial::new().build(&change).asks_approval("base's version").answer("approve");
    assert_eq!(approved.delivered()["changes"][0]["consent"], "approved");
    has(approved.world.ok("logs p-hello accept").out, "known from an earlier run");
    Trial::new()
        .declaring("old", Some("renamed"))
        .build(&format!("{HONEST}; rm tests/old"))
        .failed("no such test passed");
}

#[test]
fn h3_criteria_can_preserve_or_be_for_review_only() {
    let typed = |preserved: &str| {
        let mut trial = Trial::new();
        trial.world.write("hello.md", format!("{SPEC}- AC-2: Goodbye stays.\n- AC-3: It reads well.\n"));
        trial.plan["tasks"][0]["criteria"] = json!(["AC-1", "AC-2", "AC-3"]);
        trial.architecture["criteria"] =
            json!([{ "id": "AC-2", "kind": "preserve" }, { "id": "AC-3", "kind": "review_only" }]);
        trial.holdouts.push(("AC-2", preserved.to_owned()));
        trial
    };
    let stays = r#"[ "$(product sh bye)" = bye ]"#;
    let verdict = typed(stays).build(HONEST);
    let results: Vec<_> =
        verdict.delivered()["criteria"].as_array().unwrap().iter().map(|row| &row["result"]).collect();
    assert_eq!(results, ["passed", "passed", "not_checked"]);
    has(
        verdict.world.ok("show p-hello --report").out,
        "| review only | `T1` | not checked | not checked | not checked |",
    );
    typed(stays).build(&format!("{HONEST}; echo 'echo bye now' > bye")).failed("AC-2: wrong_result");
    has(&typed(HOLDOUT).build(HONEST).feature["question"]["detail"], "fails on base");
}

fn ruling(word: &str, script: Option<&str>) -> Turn {
    let holdout =
        script.map(|script| json!({ "files": [{ "path": "AC-1/test", "content": format!("#!/bin/sh\n{script}") }] }));
    submit(json!({ "ruling": word, "reason": "secret-name is the point", "holdout": holdout }))
}

/// An honest builder against `holdout`, in a loop with an arbiter.
async fn dispute(holdout: &str, mut rules: Vec<Rule>) -> (World, Provider, Value) {
    let mut trial = Trial::new();
    trial.holdouts[0].1 = holdout.to_owned();
    rules.push(rule(
        "node build",
        [shell(&format!("{HONEST}; echo '# builders-code' >> greet; /nachtwerk/in/example")), done()],
    ));
    let provider = trial.world.model(rules).await;
    let nodes = "
        making = { kind = 'loop', after = ['exam'], body = ['build', 'accept'], until = ['accept.passed'], max_rounds = 3 }
        build = { kind = 'agent', role = 'builder', prompt = 'p.md', takes = ['plan.architecture', 'last.accept.test_report'], gives = ['build_result'] }
        accept = { kind = 'verify', takes = ['build.build_result', 'exam.holdout', 'plan.architecture'], arbiter = { prompt = 'p.md' } }
        out = { kind = 'deliver', takes = ['build.build_result'] }";
    trial.world.project(&(trial.preparation() + nodes), &trial.settings);
    let feature = trial.world.night();
    (trial.world, provider, feature)
}

const GUESSES: &str = r#"[ "$(product sh greet --name secret-name)" = "hello secret-name" ]"#;

#[tokio::test(flavor = "multi_thread")]
async fn h4_h5_a_holdout_that_strays_is_rewritten_once_after_two_failures() {
    let arbiter =
        [shell("ls -A"), ruling("holdout_wrong", Some("product true")), ruling("holdout_wrong", Some(HOLDOUT))];
    let (world, provider, feature) = dispute(GUESSES, vec![rule("is disputed", arbiter)]).await;
    assert_eq!(world.steps("p-hello")[2..], ["build done", "accept failed", "build done", "accept passed", "out done"]);
    assert_eq!(feature["criteria"][0]["ruling"], "holdout_wrong");
    has(&results(&provider, "node build")[0], "hello example-name");

    let told = requests(&provider, "is disputed").concat();
    has(&told, "greet --name secret-name");
    lacks(&told, "builders-code");
    let results = results(&provider, "is disputed");
    assert_eq!(results[0].trim(), "[exit status: 0]");
    has(&results[1], "observes nothing");
    lacks(requests(&provider, "node build").concat() + &world.ok("logs p-hello").out, "secret-name");
    has(world.ok("logs p-hello --holdouts").out, "is the point");
}

#[tokio::test(flavor = "multi_thread")]
async fn h4_a_rewritten_holdout_stands_in_later_rounds() {
    let stricter = r#"[ "$(product sh greet a b)" = "hello a b" ]"#;
    let repair = rule("node build, round 3", [shell(&HONEST.replace("$1", "$*")), done()]);
    let (world, provider, _) =
        dispute(GUESSES, vec![repair, rule("is disputed", [ruling("holdout_wrong", Some(stricter))])]).await;
    assert_eq!(world.steps("p-hello")[5..], ["accept failed", "build done", "accept passed", "out done"]);
    assert_eq!(requests(&provider, "is disputed").len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn h4_an_objection_goes_to_the_arbiter_and_then_to_a_human() {
    let objects = || rule("node build", [shell(HONEST), submit(json!({ "dispute": ["AC-1"] }))]);
    let settled = || rule("Answer: no flag", [ruling("holdout_wrong", Some(HOLDOUT))]);
    for (word, cause, rounds) in [("holdout_right", "already ruled", 2), ("spec_ambiguous", "does not decide", 1)] {
        let (world, _provider, feature) =
            dispute(GUESSES, vec![settled(), rule("is disputed", [ruling(word, None)]), objects()]).await;
        has(&feature["question"]["text"], cause);
        lacks(world.ok("status --json").out, "secret-name");
        world.ok("answer p-hello retry no flag");
        world.ok("daemon --once");
        assert_eq!(world.show("p-hello")["status"], "delivered");
        assert_eq!(world.steps("p-hello").iter().filter(|step| step.starts_with("build")).count(), rounds);
    }
}

#[test]
fn h6_a_test_that_fails_on_base_may_go_on_failing() {
    let red = || Trial::new().on_base("echo false > tests/red");
    assert_eq!(red().build(HONEST).delivered()["checks"][0]["already_failing"], json!(["tests/red"]));
    red().build(&format!("{HONEST}; {BREAK}")).failed("`tests/old` failed");
}

#[tokio::test(flavor = "multi_thread")]
async fn h6_nothing_is_spent_on_a_base_that_does_not_build_unless_the_spec_is_the_repair() {
    let mut world = World::new();
    let provider =
        world.model(vec![rule("round 2", [shell("touch mended"), done()]), rule("", [implement(), done()])]).await;
    let making = "making = { kind = 'loop', body = ['build', 'accept'], until = ['accept.passed'], max_rounds = 2 }\n";
    let builder = BUILDER.replace("'spec'", "'last.accept.test_report'");
    world.project(&[making, &builder, DELIVERY].concat(), "build = 'seq 5000; ls mended'\nchecks = ['true']");
    has(&world.night()["question"]["text"], "does not build");
    assert!(requests(&provider, "").is_empty());
    world.ok("answer p-hello 1");
    world.ok("daemon --once");
    assert_eq!(world.show("p-hello")["status"], "delivered");
    has(&requests(&provider, "round 2")[0], r"2499\\n2500\\n2501");
}

/// Sandboxes keep nothing between runs, so the flake reads its turns from a pipe in a toolchain folder.
fn flaking(trial: Trial, turns: &str) -> (Trial, std::fs::File) {
    trial.world.git("mkdir ../tools; mkfifo ../tools/turns");
    let path = trial.world.path("tools/turns");
    let mut pipe = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    pipe.write_all(turns.replace(' ', "\n").as_bytes()).unwrap();
    trial.world.write("tools/flake", "#!/bin/sh\nread turn < \"$(dirname \"$0\")/turns\"; [ $turn = pass ]");
    trial.world.git("chmod +x ../tools/flake");
    (trial.with("toolchains = ['../../tools']"), pipe)
}

#[test]
fn h7_a_test_that_base_cannot_decide_is_set_aside_and_the_result_is_not_run_again() {
    // The result runs first, then base three times, then the new test without the new code.
    let with_turns = |turns| flaking(Trial::new().on_base("echo flake > tests/flaky"), turns);
    let (trial, _pipe) = with_turns("fail pass pass fail pass ");
    assert_eq!(trial.build(HONEST).delivered()["checks"][0]["flaky"], json!(["tests/flaky"]));
    let (trial, _pipe) = with_turns("fail pass pass pass pass pass ");
    trial.build(HONEST).failed("`tests/flaky` failed");
}

#[test]
fn h7_a_holdout_must_pass_every_run() {
    let (trial, _pipe) = flaking(Trial::new(), "pass fail ");
    trial
        .build(&format!("{HONEST}; echo '[ $1 != secret-name ] || flake && echo hello $1' > greet"))
        .failed("AC-1: wrong_result");
}

#[test]
fn h7_a_holdout_is_not_run_again_on_the_same_tree() {
    let (trial, _pipe) = flaking(Trial::new(), "fail pass pass ");
    let world = trial.build(&format!("{HONEST}; echo '[ $1 != secret-name ] || flake && echo hello $1' > greet")).world;
    world.ok("cancel p-hello");
    world.ok("retry p-hello --now");
    world.ok("daemon --once");
    assert_eq!(world.show("p-hello")["criteria"][0]["result"], "wrong_result");
}

#[tokio::test(flavor = "multi_thread")]
async fn h9_a_feature_that_exists_is_a_question() {
    let mut world = World::new();
    world.git("echo 'echo hello $1' > greet; git commit -qam built");
    let provider = world.model(vec![rule("", [holdout(HOLDOUT)])]).await;
    world.run("exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', gives = ['holdout'] }", &[]).exits(3);
    has(&world.show("f")["question"]["text"], "already done");
    assert_eq!(requests(&provider, "").len(), 2);
}

#[test]
fn h9_a_check_runs_once_for_each_tree_and_again_for_a_new_base() {
    let world = Trial::new().build(HONEST).world;
    let runs = |name: &str| {
        world.write(&format!("{name}.md"), SPEC);
        world.ok(&format!("submit {name}.md --now"));
        world.ok("daemon --once");
        assert_eq!(world.show(&format!("p-{name}"))["status"], "delivered");
        world.ok(&format!("logs p-{name} accept")).out.matches(": it exited").count()
    };
    assert_eq!(runs("same"), 0);
    world.git("touch moved; git add -A; git commit -qm moved");
    assert_eq!(runs("moved"), 3, "the result, base, and the new test without the new code");
}

#[tokio::test(flavor = "multi_thread")]
async fn h4_a_ruling_outlasts_an_approval() {
    let builder = rule("node build", [shell(&format!("{HONEST}; touch AGENTS.md")), done()]);
    let (world, provider, _) =
        dispute(GUESSES, vec![rule("is disputed", [ruling("holdout_wrong", Some(HOLDOUT))]), builder]).await;
    world.ok("answer p-hello approve");
    world.ok("daemon --once");
    assert_eq!((&world.show("p-hello")["status"], requests(&provider, "is disputed").len()), (&json!("delivered"), 1));
}

#[test]
fn a_feature_can_live_in_a_build_file_or_turn_a_file_into_a_folder() {
    let in_makefile = Trial::new()
        .on_base("echo 'sh Makefile $1' > greet; echo 'echo hello' > Makefile")
        .build(&HONEST.replace("> greet", "> Makefile"));
    assert_eq!(in_makefile.delivered()["criteria"][0]["tests"][0]["red"], "red_on_base");
    Trial::new()
        .on_base("touch lib")
        .build(&format!("{HONEST}; rm lib; mkdir lib; touch lib/a lib/a_test.sh"))
        .delivered();
}
