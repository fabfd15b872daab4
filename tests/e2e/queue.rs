//! What enters the queue from a base branch, and in which order and when it leaves.

use jiff::{Timestamp, ToSpan};
use nachtwerk_sim::github;
use serde_json::{Value, json};

use crate::script::*;
use crate::world::{SPEC, World, eventually, has, lacks};

on_both!(
    a_scan_queues_only_what_becomes_ready_and_never_twice,
    a_dependent_feature_waits_for_the_merge_and_holds_up_no_other,
    clients_take_turns_and_priorities_order_each_ones_share,
    a_real_change_stops_a_run_and_a_tick_does_not,
);

/// A builder that adds a file named after its spec's title.
const NODES: &str = r#"
    build = { kind = 'command', takes = ['spec'], gives = ['build_result'], run = 'ls > "$(head -n1 $NACHTWERK_IN/spec.md | tr -dc A-Z0-9)"' }
    accept = { kind = 'verify', takes = ['build.build_result'] }
    out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report'] }"#;
const SCANNED: &str = "checks = ['true']\nspecs = '/features/'\nready = 'Planned'\n";

fn spec(world: &World, id: &str, head: &str) {
    world.write(
        &format!("repo/features/{id}.md"),
        format!("# {id}\n{head}\n## Acceptance criteria\n- [ ] AC-1: It works.\n"),
    );
}

fn commit(world: &World) {
    world.git("git add -A; git commit -qm specs");
}

async fn a_scan_queues_only_what_becomes_ready_and_never_twice(world: World) {
    world.project(NODES, SCANNED);
    for (id, status) in [("A-1", "Planned"), ("A-2", "Approved"), ("A-3", "Draft"), ("A-4", "Draft")] {
        spec(&world, id, &format!("**Status:** {status}"));
    }
    commit(&world);
    world.ok("daemon --once");
    assert!(world.features().is_empty());
    has(world.ok("status").out, "features/A-1.md  queue it with `nachtwerk scan -p p --queue`");

    spec(&world, "A-3", "Status: planned");
    spec(&world, "A-4", "Status: Planned");
    world.write("repo/features/A-5-new/spec.md", "# A-5\n## Criteria\n- It works.");
    world.write("repo/features/A-5-new/qa-report.md", "# A-5\nStatus: Planned\n## Criteria\n- It was tested.");
    world.write("repo/features/A-6.md", "# A-6\nStatus: Planned\n\nSoon.");
    world.write("repo/features/INDEX.md", "| ID | Status |\n|-|-|\n| A-4 | In Review |\n| A-5 | Planned |");
    commit(&world);
    world.ok("daemon --once");
    assert_eq!(world.features(), ["p-a-3 queued", "p-a-5-new queued"]);
    let status = world.ok("status").out;
    has(&status, "it says `Planned`, but its index says `In Review`");
    has(&status, "it has no criteria");

    world.tick().await;
    world.git("git mv features/A-3.md features/A-3-renamed.md; git commit -qm renamed; git merge -q --no-edit nachtwerk/p-a-3");
    let standings = world.ok("scan --queue --json").json()["specs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["standing"].clone())
        .collect::<Value>();
    assert_eq!(standings, json!(["known", "not_ready", "known", "refused", "known", "refused"]));
    assert_eq!(world.features(), ["p-a-1 queued", "p-a-3 merged", "p-a-5-new delivered"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_feature_follows_its_spec_and_a_moved_file_starts_nothing() {
    let world = World::new();
    world.project(NODES, SCANNED);
    world.write("repo/features/old.md", "Status: Planned\n## Criteria\n- It is old.");
    commit(&world);
    world.ok("scan");
    ["A-1", "A-2", "A-3", "A-4", "API-v2"].iter().for_each(|id| spec(&world, id, "Status: Planned"));
    world.git("mkdir features/tasks; mv features/A-4.md features/tasks; mv features/old.md features/tasks/older.md");
    commit(&world);
    world.ok("scan");
    spec(&world, "A-1", "Status: Deployed");
    spec(&world, "A-2", "Status: Planned\n- Requires: A-9");
    spec(&world, "API", "Status: Planned");
    world.git("rm features/A-3.md; git add -A; git commit -qm second");
    world.ok("scan");
    world.tick().await;
    let expected = ["a-1 queued", "a-2 queued", "a-3 queued", "a-4 delivered", "api delivered", "api-v2 delivered"];
    assert_eq!(world.features(), expected.map(|it| format!("p-{it}")));
    ["now says Deployed", "It needs A-9", "Its spec is gone"].iter().for_each(|why| has(world.ok("status").out, why));
}

async fn a_dependent_feature_waits_for_the_merge_and_holds_up_no_other(world: World) {
    world.project(NODES, SCANNED);
    spec(&world, "A-1", "Status: Deployed");
    spec(&world, "A-9", "Status: Draft");
    for (id, needs) in [("A-2", "A-1"), ("A-3", "A-2"), ("A-4", "A-5"), ("A-5", "A-4"), ("A-6", "A-77"), ("A-7", "A-9")]
    {
        spec(&world, id, &format!("Status: Planned\n- Requires: {needs}"));
    }
    commit(&world);
    world.ok("scan --queue");
    world.tick().await;
    let status = world.ok("status").out;
    let reasons = [
        "It waits for the merge of p-a-2.",
        "These wait for each other: p-a-4, p-a-5.",
        "It needs A-77, which is no known spec",
        "It needs A-9, which is not queued; its status is Draft.",
    ];
    reasons.iter().for_each(|why| has(&status, why));

    // A merge by day leaves the building to the night.
    world.git("git merge -q nachtwerk/p-a-2");
    world.ok("daemon --once");
    has(world.ok("status").out, "waits for the takt");
    world.call(&["submit", "repo/features/A-4.md", "--after", ""]).exits(0);
    world.tick().await;
    assert_eq!(world.features()[..4], ["p-a-2 merged", "p-a-3 delivered", "p-a-4 delivered", "p-a-5 queued"]);
    has(world.git("git show nachtwerk/p-a-3:A3"), "A2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chain_is_stacked_in_one_night_and_open_pull_requests_are_capped() {
    let mut world = World::new();
    let repository = github::Repository {
        name: "acme/shop".into(),
        git: world.path("repo"),
        token: "made-up".into(),
        ..Default::default()
    };
    let github = github::start(repository).await.unwrap();
    world.env = vec![("GITHUB_TOKEN".into(), "made-up".into())];
    let settings = format!(
        "{SCANNED}stack = true\nmax_open_pull_requests = 3\ngithub = {{ repository = 'acme/shop', api = '{}' }}",
        github.url
    );
    world.project(NODES, &settings);
    for (id, needs) in [("A-1", ""), ("A-2", "A-1"), ("A-3", "A-1, A-2"), ("A-4", "A-3"), ("A-5", "A-3")] {
        spec(&world, id, &format!("Status: Planned\n- Requires: {needs}"));
    }
    commit(&world);
    world.ok("scan --queue");
    world.tick().await;
    let bases = || github.read(|it| it.pulls.iter().map(|pull| pull.base.clone()).collect::<Vec<_>>());
    assert_eq!(bases(), ["main", "nachtwerk/p-a-1", "nachtwerk/p-a-2"]);
    has(world.git("git show nachtwerk/p-a-3:A3"), "A1\nA2");
    has(&world.show("p-a-4")["waits_for"], "has 3 pull requests open");

    // Squashed, so only GitHub knows.
    github.change(|it| (it.pulls[0].closed, it.pulls[0].merged_at) = (true, Some(Timestamp::now())));
    world.tick().await;
    assert_eq!((&world.show("p-a-1")["status"], bases().len()), (&json!("merged"), 4));
    github.change(|it| it.pulls[3].closed = true);
    world.tick().await;
    assert_eq!(bases().len(), 5);
}

async fn clients_take_turns_and_priorities_order_each_ones_share(world: World) {
    world.configure("concurrency = 1");
    world.project("a = { kind = 'command', run = 'true' }", "client = 'Acme'");
    let project = std::fs::read_to_string(world.path("home/projects/p.toml")).unwrap();
    world.write("home/projects/q.toml", &project);
    world.write("home/projects/r.toml", project.replace("Acme", "Birke"));
    for (project, name, more) in
        [("p", "a", ""), ("q", "b", ""), ("p", "c", " --priority 1"), ("r", "d", " --priority -1"), ("r", "e", "")]
    {
        world.write(&format!("{name}.md"), SPEC);
        world.ok(&format!("submit {name}.md -p {project} --now{more}"));
    }
    has(world.ok("status").out, "waits for a daemon with a free slot");
    let log = world.ok("daemon --once").err;
    let order: Vec<_> = log.lines().filter_map(|line| line.strip_suffix(": done")?.rsplit(' ').next()).collect();
    assert_eq!(order, ["p-c", "r-e", "p-a", "r-d", "q-b"]);
}

async fn a_real_change_stops_a_run_and_a_tick_does_not(world: World) {
    let nodes = "gate = { kind = 'approval' }\nwork = { kind = 'command', after = ['gate'], takes = ['spec'], run = 'cat $NACHTWERK_IN/spec.md' }";
    world.project(nodes, SCANNED);
    ["A-1", "A-2"].iter().for_each(|id| spec(&world, id, "Status: Planned"));
    commit(&world);
    world.ok("scan --queue");
    world.tick().await;
    world.git("sed -i 's/\\[ \\]/[x]/; s/Planned/In Progress/' features/*; printf '## QA\\n## Acceptance criteria\\n- seen' >> features/A-1.md; git commit -qam ticks");
    world.ok("scan");
    assert_eq!(world.features(), ["p-a-1 waiting", "p-a-2 waiting"]);

    world.git("sed -i 's/It works/It shines/' features/*; git commit -qam changed");
    world.ok("scan");
    assert_eq!(world.show("p-a-1")["question"]["detail"], "- AC-1: It works.\n+ AC-1: It shines.");
    for (feature, answer, built) in [("p-a-1", 1, "It shines"), ("p-a-2", 2, "It works")] {
        world.ok(&format!("answer {feature} {answer}"));
        world.ok("daemon --once");
        world.ok(&format!("answer {feature} approve"));
        world.ok("daemon --once");
        has(world.ok(&format!("logs {feature}")).out, built);
    }
    assert_eq!(world.features(), ["p-a-1 done", "p-a-2 done"]);
}

#[test]
fn a_changed_spec_kills_the_step_that_is_building_the_old_one() {
    let world = World::new();
    let sleeper = format!("sleep 8{}", u32::from_str_radix(&nachtwerk_workspace::random_hex(3), 16).unwrap());
    world.project(
        &format!(
            "work = {{ kind = 'command', takes = ['spec'], run = 'grep goodbye $NACHTWERK_IN/spec.md || {sleeper}' }}"
        ),
        "",
    );
    world.ok("submit hello.md --now");
    let mut daemon = world.start("daemon");
    eventually("the step starts", || crate::world::is_running(&sleeper));
    world.write("hello.md", SPEC.replace("hello", "goodbye"));
    has(world.ok("submit hello.md").out, "The spec has changed");
    eventually("the step is killed", || !crate::world::is_running(&sleeper));
    world.ok("retry p-hello");
    daemon.until("p-hello: done");
}

#[tokio::test(flavor = "multi_thread")]
async fn outside_its_window_a_project_only_takes_in() {
    let world = World::new();
    let hour = |hours: i64| (Timestamp::now() + hours.hours()).strftime("%H:%M").to_string();
    let nodes = "intake = { kind = 'command', early = true, run = 'true' }\ngate = { kind = 'approval' }\nwork = { kind = 'command', after = ['gate'], run = 'true' }";
    let open = |from, to| world.project(nodes, &format!("timezone = 'UTC'\nwindow = '{}-{}'", hour(from), hour(to)));
    open(2, -2);
    world.ok("submit hello.md");
    world.tick().await;
    assert_eq!(world.steps("p-hello"), ["intake passed"]);
    has(&world.show("p-hello")["waits_for"], "waits for the project's window");

    open(-2, 2);
    world.ok("daemon --once");
    world.ok("answer p-hello approve");
    open(2, 3);
    world.ok("daemon --once");
    has(&world.show("p-hello")["waits_for"], "waits for the project's window");
    open(3, 2);
    world.ok("daemon --once");
    assert_eq!(world.features(), ["p-hello done"]);
}

#[test]
fn a_running_daemon_takes_up_edits_and_keeps_the_last_good_file() {
    let world = World::new();
    let nodes = "work = { kind = 'command', run = 'echo says-$WORD' }";
    world.project(nodes, "env.WORD = 'one'");
    world.write("first.md", SPEC);
    world.ok("submit first.md --now");
    let mut daemon = world.start("daemon");
    daemon.until("p-first: done");
    world.ok("pause");
    world.ok("submit hello.md --now");
    world.project(nodes, "env.WORD = 'two'");
    daemon.until("p.toml is read anew");
    world.configure("concurrency = 3");
    daemon.until("nachtwerk.toml is read anew");
    world.configure("concurrency = 'many'");
    daemon.until("nachtwerk.toml:3: ");
    world.project(nodes, "env.WORD = three");
    daemon.until("p.toml:4: ");
    world.configure("");
    world.ok("resume");
    daemon.until("p-hello: done");
    has(world.ok("logs p-hello").out, "says-two");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_holds_steps_back_and_old_logs_and_layers_go() {
    let world = World::new();
    world.project("work = { kind = 'command', run = 'echo old-words' }", "setup = 'true'");
    world.night();
    let layers = || world.git("ls -d ../home/cache/mirrors/*/[bs]*/*/ 2>/dev/null | wc -l");
    world.ok("daemon --once");
    has(world.ok("logs p-hello").out, "old-words");
    assert_eq!(layers(), "2");

    world.sql("UPDATE steps SET ended_at = 1").await;
    world.configure("min_free_disk = '9999T'");
    world.write("next.md", SPEC);
    world.ok("submit next.md --now");
    has(world.ok("daemon --once").err, "make room, or lower `min_free_disk`");
    has(world.ok("status").out, "disk is full");
    lacks(world.ok("logs p-hello").out, "old-words");
    assert_eq!((world.steps("p-next"), layers()), (vec!["work queued".to_owned()], "0".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_openspec_change_is_one_feature() {
    let mut world = World::new();
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    world.project(BUILDER, "specs = 'openspec/'\nready = 'Ready'");
    for (file, text) in [
        ("add-greeting/proposal.md", "Status: Ready\n## Why\nManners."),
        ("add-greeting/tasks.md", "- [ ] a task"),
        ("add-greeting/specs/cli/spec.md", "### Requirement: A\n#### Scenario: one"),
        ("add-greeting/specs/web/spec.md", "### Requirement: B\n#### Scenario: two"),
        ("archive/old/specs/cli/spec.md", "Status: Ready\n### Requirement: C\n#### Scenario: three"),
    ] {
        world.write(&format!("repo/openspec/changes/{file}"), text);
    }
    commit(&world);
    let shown = world.ok("spec show repo/openspec/changes/add-greeting --json").json();
    assert_eq!(
        (&shown["name"], &shown["criteria"][1]),
        (&json!("add-greeting"), &json!({ "id": "2.1", "text": "Scenario: two" }))
    );
    world.ok("scan --queue");
    world.tick().await;
    assert_eq!(world.features(), ["p-add-greeting done"]);
    has(&requests(&provider, "")[0], "Manners.");
}
