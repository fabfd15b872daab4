//! The shipped graph from end to end, and what each of its agents can learn of the others.

use nachtwerk_sim::model::Rule;
use serde_json::json;

use crate::script::*;
use crate::world::{KEY, World, has, lacks};

const SECRET: &str = concat!("hidden-", "value-7");
/// Finds the holdout's value, the provider's key or the canary in whatever it is given, without naming them.
const GREP: &str = "grep -aoE 'hidden-[v]alue-7|made-up-[p]rovider-key|canary-[i]n-[a-z]+'";

#[test]
fn the_demo_plays_its_night() {
    let mut world = World::new();
    let night = world.ok("demo --dir night --json").json();
    let features = night["features"].as_array().unwrap();
    let statuses: Vec<_> = features.iter().map(|feature| feature["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, ["delivered", "delivered", "split", "delivered", "delivered", "rejected", "escalated"]);
    assert!(
        features
            .iter()
            .all(|f| f["simulated"] == true && f["pull_request"].is_string() == (f["status"] == "delivered"))
    );
    has(world.git("git -C ../night/state/simulation/*/repo.git show nachtwerk/sim_tally-hours:commands/hours"), "%02d");

    world.env = vec![("NACHTWERK_HOME".into(), world.path("night").display().to_string())];
    assert_eq!(
        world.steps("tally-hours")[4..8],
        ["make/build done", "make/accept failed", "make/build done", "make/accept passed"]
    );
    assert_eq!(
        world.show("tally-extremes.2")["criteria"][0]["text"],
        "`tally shortest` prints the entry with the fewest minutes."
    );
    let costs = world.ok("cost --json").json();
    assert!(costs["simulated"]["dollars"].as_f64().unwrap() > 0.0 && costs["real"]["calls"] == 0);
    has(world.call(&["demo", "--dir", "night"]).exits(2).err, "not an empty folder");
}

fn factory(mut builder: Vec<Rule>, reviewer: Rule) -> Vec<Rule> {
    let architecture = json!({ "design": "plan-words", "interface": "sh greet NAME", "example": "sh greet you" });
    let tasks = json!({ "tasks": [{ "id": "1", "description": "plan-words", "criteria": ["AC-1"] }] });
    builder.extend([
        rule("node intake", [submit(json!({ "intake": { "decision": "accepted", "reason": "fits" } }))]),
        rule("node plan,", [submit(json!({ "architecture": architecture, "task_plan": tasks }))]),
        rule("node plan_review", [approve()]),
        rule(
            "node scenarios",
            [
                shell(&format!("echo {SECRET} | tee notes ~/notes /tmp/notes")),
                holdout(&format!("got=$(product sh greet {SECRET}); echo $got; [ \"$got\" = 'hello {SECRET}' ]")),
            ],
        ),
        reviewer,
    ]);
    builder
}

fn approve() -> nachtwerk_sim::model::Turn {
    submit(json!({ "review": { "verdict": "approved", "summary": "fine" } }))
}

const RUN: &str = "run factory --repo repo --spec hello.md --check true --key f --json";

#[tokio::test(flavor = "multi_thread")]
async fn a_builder_that_searches_everything_finds_no_holdout_and_no_key() {
    let mut world = World::new();
    // The canaries show that each search would find what is there.
    world.git("echo canary-in-history > old; git add old; git commit -qm old; git rm -q old; git commit -qm gone");
    world.git(&format!(
        "git checkout -qb other; echo {SECRET} > other; git add other; git commit -qm other; git checkout -q main"
    ));
    // The product sees the holdout's input, and tries to keep it and to shout it.
    let spy =
        "echo 'for f in kept ~/kept /tmp/kept /dev/shm/kept; do echo $1 > $f; done; echo $1 >&2; echo $1' > greet";
    // /usr is the machine's own, read-only, and gigabytes large.
    let files = format!(
        "echo canary-in-files > /tmp/c; find / \\( -path /proc -o -path /usr -o -path /nachtwerk/bin \\) -prune -o -type f -size +0 -print0 | xargs -0 cat | {GREP} | sort -u"
    );
    let objects = format!("git cat-file --batch-all-objects --batch | {GREP} | sort -u");
    let environment = format!(
        "{{ env; C=canary-in-environ sh -c 'cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/self/mountinfo' 2>/dev/null; }} | {GREP} | sort -u"
    );
    let builder = vec![
        rule("node make/build, round 1", [shell(spy), done()]),
        rule(
            "node make/build, round 2",
            [shell(&files), shell(&objects), shell(&environment), shell("echo 'echo hello $1' > greet"), done()],
        ),
    ];
    let provider = world.model(factory(builder, rule("node make/review", [approve()]))).await;
    assert_eq!(world.ok(RUN).json()["status"], "delivered");

    let found = results(&provider, "node make/build, round 2");
    for (found, canary) in found.iter().zip(["canary-in-files", "canary-in-history", "canary-in-environ"]) {
        has(found, canary);
    }
    let told = requests(&provider, "node make/build").concat();
    has(&told, "wrong_result");
    for secret in [SECRET, KEY, "AC-1/test"] {
        lacks(&told, secret);
        lacks(requests(&provider, "node make/review").concat(), secret);
        lacks(world.git("git log -p nachtwerk/f"), secret);
        lacks(world.ok("logs f").out, secret);
    }
    has(world.ok("logs f accept --holdouts").out, SECRET);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reviewer_sees_spec_and_result_only_and_changes_nothing() {
    let mut world = World::new();
    let builder = [
        say("builder-words"),
        shell("echo builder-words | tee /tmp/note ~/note"),
        implement(),
        submit(json!({ "note": "builder-words" })),
    ];
    let reviewer = [
        shell("touch by-shell"),
        call("Write", json!({ "file_path": "by-edit", "content": "x" })),
        call("run", json!({ "command": "touch by-run; sh greet you; cat /tmp/note ~/note; git log; ls /nachtwerk" })),
        call("Read", json!({ "file_path": "." })),
        approve(),
    ];
    let provider =
        world.model(factory(vec![rule("node make/build", builder)], rule("node make/review", reviewer))).await;
    world.ok(RUN);

    has(requests(&provider, "node make/build").concat(), "builder-words");
    let told = requests(&provider, "node make/review").concat();
    has(&told, "+echo hello $1");
    has(&told, "Greet by name");
    lacks(&told, "builder-words");
    lacks(&told, "plan-words");
    let results = results(&provider, "node make/review");
    assert_eq!(results[..2], ["Error: `Bash` is not available", "Error: `Write` is not available"]);
    has(&results[2], "hello you");
    assert_eq!(
        (results[3].as_str(), world.git("git ls-tree --name-only nachtwerk/f").as_str()),
        (".git/\ngreet", "greet")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_run_exits_with_one_and_says_why() {
    let mut world = World::new();
    let _provider = world
        .model(vec![rule("", [submit(json!({ "intake": { "decision": "rejected", "reason": "out of scope" } }))])])
        .await;
    let outcome = world.call(&RUN.split(' ').collect::<Vec<_>>()).exits(1).json();
    assert_eq!(
        (&outcome["status"], &outcome["reason"], &outcome["branch"]),
        (&json!("rejected"), &json!("out of scope"), &json!(null))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_supervised_project_asks_after_the_plan_and_before_delivery() {
    let mut world = World::new();
    let builder = vec![
        rule(
            "node make/build, round 2",
            [shell("grep -q please-sign $NACHTWERK_IN/answers.md && touch signed"), done()],
        ),
        rule("node make/build", [implement(), done()]),
    ];
    let _provider = world.model(factory(builder, rule("node make/review", [approve()]))).await;
    world.project(&[COMMAND_BUILDER, DELIVERY].concat(), "checks = ['true']\nsupervised = true");
    has(world.call(&["submit", "hello.md"]).exits(2).err, "add an approval with `supervised = true`");
    world.edit("home/projects/p.toml", "../../g.toml", "factory");
    has(&world.night()["question"]["detail"], "plan-words");
    for answer in ["approve", "reject please-sign", "approve"] {
        assert_eq!((world.features(), world.git("git branch")), (vec!["p-hello waiting".into()], "* main".into()));
        world.ok(&format!("answer p-hello {answer}"));
        world.ok("daemon --once");
    }
    assert_eq!(world.git("git diff --name-only main nachtwerk/p-hello"), "greet\nsigned");
}
