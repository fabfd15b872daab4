//! The command line's comforts: prefixes, following, narrow terminals, logs as JSON, and costs for a spreadsheet.

use serde_json::Value;

use crate::api::GATE;
use crate::script::*;
use crate::world::{BINARY, Background, Ran, SPEC, World, has, lacks};

/// With its standard output where [`Background`] reads.
fn watch(world: &World, line: &str) -> Background {
    Background::of(world.sealed("sh").args(["-c", &format!("exec \"$0\" {line} >&2"), BINARY]))
}

#[test]
fn ids_can_be_cut_short_and_status_is_watched_and_fits() {
    let world = World::new();
    world.project(&GATE.replace("Go?", &"A long question. ".repeat(9)), "");
    world.write("help.md", SPEC);
    world.ok("submit hello.md help.md --now");
    has(world.call(&["show", "p-hel"]).exits(2).err, "p-help, p-hello");
    let mut watching = watch(&world, "status --watch");
    watching.until("p-help");
    world.ok("cancel p-hell");
    has(watching.until("cancelled"), "p-hello");

    let narrow = format!("stty cols 50; NO_COLOR=1 '{BINARY}' status");
    let table = Ran::of(world.sealed("script").args(["-qec", &narrow, "/dev/null"])).exits(0).out;
    assert!(table.contains("A long") && table.lines().all(|line| line.chars().count() <= 50), "{table}");
    lacks(table, "\x1b");
    has(world.ok("completions bash").out, "prioritise");
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_are_followed_to_the_end_and_the_daemon_logs_json() {
    let mut world = World::new();
    let provider = world.model(vec![rule("", [shell("echo seen-$((6 * 7))"), implement(), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.project(BUILDER, "");
    world.ok("submit hello.md --now");
    let (mut daemon, mut following) = (world.start("daemon --json"), watch(&world, "logs -f p-h"));
    provider.until(|model| model.requests.len() == 1).await;
    provider.change(|model| model.hold = None);
    following.until("seen-42");
    assert_eq!(following.exit_code(), Some(0));
    let span = &daemon.until("build done").parse::<Value>().unwrap()["span"];
    assert_eq!(
        [&span["feature"], &span["run"], &span["step"]],
        [&Value::from("p-hello"), &"p-hello#1".into(), &1.into()]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn costs_are_for_any_period_and_no_cell_is_a_formula() {
    let mut world = World::new();
    let _provider = world.model(vec![rule("", [implement(), done()])]).await;
    world.project(BUILDER, "client = '=SUM(1,2);@x'");
    world.night();
    world.sql("UPDATE ledger SET at = 1767268800000 WHERE id = (SELECT MIN(id) FROM ledger)").await;
    has(
        world.ok("cost --by node --csv --since 2026-01-01 --until 2026-01-02").out,
        "\n\"'=SUM(1,2);'@x\",p,p-hello,build,",
    );
    let calls = |period: &str| world.ok(&format!("cost --json {period}")).json()["real"]["calls"].clone();
    assert_eq!(
        ["--until 2025-12-30", "--until 2026-01-02", "--since 2026-01-03", "--since 2025-01-01"].map(calls),
        [0, 1, 1, 2]
    );
    world.sql("UPDATE ledger SET client = UPPER(client) WHERE at = 1767268800000").await;
    assert_eq!(world.ok("cost --by client --json").json()["lines"][0]["calls"], 2);
    has(world.call(&["cost", "--since", "1.1.2026"]).exits(2).err, "2027-01-31");
}
