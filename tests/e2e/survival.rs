//! A night survives crashes, frozen workers, full disks and a database that is away. Tests are named after their rows in
//! docs/guarantees.md.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::json;
use sqlx::Connection;

use crate::script::*;
use crate::simulation::{LAST, ON_GITHUB};
use crate::wire::{Line, Wire};
use crate::world::{BINARY, Background, SPEC, World, eventually, has, is_running, sleeper};

on_both!(
    d1_a_spec_is_neither_lost_nor_doubled_by_a_crash_around_its_commit,
    d2_no_crash_point_repeats_a_recorded_step,
    d3_budgets_survive_crashes_and_a_step_that_always_crashes_asks,
    d4_a_pull_request_that_was_closed_during_the_crash_is_not_opened_again,
    d5_a_frozen_worker_is_taken_over_and_changes_nothing_when_it_wakes,
    d8_two_daemons_fire_three_days_of_ticks_once,
    d9_a_daily_takt_comes_once_across_both_changes_of_the_clocks,
    d11_a_full_database_holds_work_up_and_loses_none,
    d12_without_its_database_a_worker_stops_its_agent_and_goes_on_later,
    d13_huge_and_odd_output_is_harmless,
);

const WHOLE: [&str; 3] = ["build done", "accept passed", "out done"];

/// Whether it has killed itself.
fn crashes(world: &World, at: &str, line: &str) -> bool {
    let status = world.sealed(BINARY).args(line.split(' ')).env("NACHTWERK_CRASH_AT", at).output().unwrap().status;
    assert!(status.success() || status.signal() == Some(9), "{at}: {status}");
    !status.success()
}

fn rehearsal(world: &World, more: &str) {
    world.configure("lease = '2s'\nchannels.team = { kind = 'webhook', url = 'http://made-up.invalid' }");
    world.project(&[BUILDER, DELIVERY, LAST].concat(), &format!("simulated = true\n{ON_GITHUB}{more}"));
}

async fn d1_a_spec_is_neither_lost_nor_doubled_by_a_crash_around_its_commit(world: World) {
    world.project(COMMAND_BUILDER, "");
    for (at, queued) in [("deciding", 0), ("recorded", 1)] {
        assert_eq!((crashes(&world, at, "submit hello.md"), world.features().len()), (true, queued));
    }
    has(world.ok("submit hello.md").err, "submitted before");
    assert_eq!(world.features(), ["p-hello queued"]);
}

async fn d2_no_crash_point_repeats_a_recorded_step(world: World) {
    rehearsal(&world, "");
    for point in ["claimed", "booked", "deciding", "recorded", "pushed", "opened", "sending", "sent"] {
        for time in 1.. {
            let (name, at) = (format!("{point}{time}"), format!("{point}:{time}"));
            let id = format!("sim_p-{name}");
            world.write(&format!("{name}.md"), SPEC);
            world.ok(&format!("submit {name}.md --now"));
            let has_crashed = crashes(&world, &at, "daemon --once");
            let calls =
                || world.journal("model").iter().filter(|it| it["body"]["step"].to_string().contains(&name)).count();
            let (was_recorded, before) = (world.steps(&id)[0] == "build done", calls());
            let notices = || world.journal("notices").iter().filter(|it| it["body"]["feature"] == id).count();
            eventually("the notice", || world.ok("daemon --once").code == 0 && notices() > usize::from(at == "sent:1"));
            assert_eq!(world.steps(&id), WHOLE, "{at}");
            assert_eq!(calls(), before + if was_recorded { 0 } else { 2 }, "{at}");
            assert_eq!(
                world.simulated_pulls().iter().filter(|it| it["head"] == format!("nachtwerk/{id}")).count(),
                1,
                "{at}"
            );
            if !has_crashed {
                assert!(time > 1, "{point} is never passed");
                break;
            }
        }
    }
}

async fn d3_budgets_survive_crashes_and_a_step_that_always_crashes_asks(world: World) {
    rehearsal(&world, "budget.max_tokens = 30000");
    world.ok("submit hello.md --now");
    while crashes(&world, "booked", "daemon --once")
        && world.show("sim_p-hello")["simulated_cost"]["reserved_dollars"] == 0.0
    {}
    world.ok("daemon --once");
    assert_eq!(
        (&world.show("sim_p-hello")["question"]["problem"], world.journal("model").len()),
        (&json!("budget"), 0)
    );

    world.ok("answer sim_p-hello retry");
    assert!((0..5).all(|_| crashes(&world, "claimed", "daemon --once")));
    world.ok("daemon --once");
    has(&world.show("sim_p-hello")["question"]["detail"], "died 5 times");
}

async fn d4_a_pull_request_that_was_closed_during_the_crash_is_not_opened_again(world: World) {
    rehearsal(&world, "");
    world.ok("submit hello.md --now");
    assert!(crashes(&world, "opened", "daemon --once"));
    world.git("sed -i 's/\"closed\":false/\"closed\":true/' ../home/state/simulation/*/github.json");
    world.ok("daemon --once");
    assert_eq!(Vec::from_iter(world.simulated_pulls().iter().map(|it| it["closed"].clone())), [true]);
    assert_ne!(world.show("sim_p-hello")["status"], "running");
}

async fn d5_a_frozen_worker_is_taken_over_and_changes_nothing_when_it_wakes(mut world: World) {
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.configure("lease = '3s'");
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    let mut frozen = world.start("daemon");
    provider.until(|model| model.requests.len() == 1).await;
    world.freeze(&frozen).await;
    provider.change(|model| model.hold = None);
    world.start_elsewhere("other", "daemon").until("p-hello: delivered");

    let before = (world.show("p-hello")["steps"].clone(), world.git("git for-each-ref"));
    frozen.signal(Signal::CONT);
    frozen.until("has passed to another worker");
    assert_eq!((world.show("p-hello")["steps"].clone(), world.git("git for-each-ref")), before);
    assert_eq!(world.steps("p-hello"), WHOLE);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres; tests/run starts one"]
async fn d6_a_worker_that_stands_still_in_a_transaction_blocks_nobody() {
    let world = World::on_postgres().await;
    world.configure("lease = '3s'");
    world.project(&[COMMAND_BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    let (direct, wire) = (fs::read(world.path("home/nachtwerk.toml")).unwrap(), Wire::lay(&world).await);
    wire.line.send_replace(Line::HoldsCommits);
    let frozen = world.start("daemon");
    eventually("the commit", || wire.commits() > 0);
    frozen.signal(Signal::STOP);
    world.write("home/nachtwerk.toml", direct);
    world.start_elsewhere("other", "daemon").until("p-hello: delivered");
    assert_eq!(world.steps("p-hello").len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn d6_on_sqlite_writers_take_turns_and_none_fails() {
    let world = World::new();
    world.project(COMMAND_BUILDER, "");
    world.ok("submit hello.md --now");
    let _daemons = [world.start("daemon"), world.start("daemon")];
    (0..8).for_each(|n| world.write(&format!("s{n}.md"), SPEC));
    for writer in Vec::from_iter((0..8).map(|n| world.start(&format!("submit s{n}.md --now")))) {
        assert_eq!(writer.exit_code(), Some(0));
    }
    eventually("all", || world.features().iter().filter(|it| it.ends_with("done")).count() == 9);
}

async fn d8_two_daemons_fire_three_days_of_ticks_once(world: World) {
    // Twelve hours off, so that no tick comes during the test.
    let hour = (jiff::Timestamp::now().as_second() / 3600 + 12) % 24;
    world.project(
        "",
        &format!("timezone = 'UTC'\ntriggers.tidy = {{ cron = '0 {hour} * * *', graph = '../../g.toml' }}"),
    );
    world.write("g.toml", "format = 1\nname = 'tidy'\nnodes.a = { kind = 'command', run = 'true' }");
    world.ok("daemon --once");
    world
        .sql("UPDATE marks SET body = CAST(CAST(body AS BIGINT) - 3 * 86400000 AS TEXT) WHERE name LIKE 'cron:%'")
        .await;
    let daemons = [world.start("daemon --once"), world.start_elsewhere("other", "daemon --once")];
    assert_eq!(daemons.map(Background::exit_code), [Some(0); 2]);
    world.ok("daemon --once");
    assert!(matches!(&world.features()[..], [only] if only.ends_with("done")), "{:?}", world.features());
}

async fn d9_a_daily_takt_comes_once_across_both_changes_of_the_clocks(world: World) {
    world.project(COMMAND_BUILDER, "timezone = 'Europe/Berlin'");
    world.edit("home/projects/p.toml", "0 0 29 2 *", "30 2 * * *");
    world.ok("submit hello.md");
    for (queued, due) in [
        ("2049-03-27T12:00:00Z", "2049-03-28T01:00:00Z"),
        ("2049-10-30T12:00:00Z", "2049-10-31T00:30:00Z"),
        ("2049-10-31T00:30:01Z", "2049-11-01T01:30:00Z"),
    ] {
        world
            .sql(&format!(
                "UPDATE features SET due_from = {}",
                queued.parse::<jiff::Timestamp>().unwrap().as_millisecond()
            ))
            .await;
        assert_eq!(world.show("p-hello")["takt"], due);
    }
}

/// SQLite's disk is really full. Postgres only says so.
async fn d11_a_full_database_holds_work_up_and_loses_none(mut world: World) {
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    let script =
        "mkdir home/state; mount -t tmpfs -o size=4m none home/state; \"$0\" submit hello.md --now; exec \"$0\" daemon";
    let mut daemon = Background::of(world.sealed("unshare").args(["-Urm", "sh", "-ec", script, BINARY]));
    provider.until(|model| model.requests.len() == 1).await;
    let filler = format!("/proc/{}/cwd/home/state/filler", daemon.id());
    fs::write(&filler, vec![1; 5 << 20]).unwrap_err();
    if world.database.is_some() {
        let refuse = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER refuse BEFORE INSERT ON events EXECUTE FUNCTION refuse()";
        world.sql(refuse).await;
    }
    provider.change(|model| model.hold = None);
    daemon.until("check that it is reachable and that its disk has room");
    fs::remove_file(filler).unwrap();
    if world.database.is_some() {
        world.sql("DROP TRIGGER refuse ON events").await;
    }
    daemon.until("p-hello: delivered");
    assert_eq!(requests(&provider, "").len(), 2);
}

async fn d12_without_its_database_a_worker_stops_its_agent_and_goes_on_later(mut world: World) {
    let sleeper = sleeper();
    let provider = world.model(vec![rule("", [shell(&sleeper)])]).await;
    world.configure("lease = '3s'");
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    let wire = if world.database.is_some() { Some(Wire::lay(&world).await) } else { None };
    let mut daemon = world.start("daemon");
    eventually("the agent", || is_running(&sleeper));
    let mut holder = world.connect().await;
    match &wire {
        Some(wire) => _ = wire.line.send_replace(Line::Down),
        None => drop(sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut holder).await.unwrap()),
    }
    eventually("the agent's end", || !is_running(&sleeper));
    provider.change(|model| model.rules[0].turns = vec![implement(), done()]);
    assert_eq!(requests(&provider, "").len(), 1);
    holder.close().await.unwrap();
    wire.iter().for_each(|wire| _ = wire.line.send_replace(Line::Up));
    daemon.until("p-hello: delivered");
    assert_eq!(world.steps("p-hello"), WHOLE);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres; tests/run starts one"]
async fn d12_a_lost_reply_to_a_commit_doubles_no_step_and_no_call() {
    let mut world = World::on_postgres().await;
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    world.configure("lease = '8s'");
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    let wire = Wire::lay(&world).await;
    wire.line.send_replace(Line::LosesCommits);
    let _daemon = world.start("daemon");
    eventually("the delivery", || world.show("p-hello")["status"] == "delivered");
    assert_eq!(world.steps("p-hello"), WHOLE);
    assert_eq!(
        (&world.show("p-hello")["cost"]["calls"], requests(&provider, "").len(), wire.commits() > 6),
        (&json!(2), 2, true)
    );
}

async fn d13_huge_and_odd_output_is_harmless(mut world: World) {
    let noise = r"printf 'first \0 \377\376'; head -c 1000000000 /dev/zero; echo last";
    let _provider =
        world.model(vec![rule("", [shell(&noise.replace("1000000000", "100000000")), implement(), done()])]).await;
    let others = format!(
        "loud = {{ kind = 'command', run = '''{noise}''' }}\nmute = {{ kind = 'command', run = 'sleep 99', timeout = '1s', after = ['loud', 'build'] }}"
    );
    world.project(&[BUILDER, &others].concat(), "");
    world.write("hello.md", format!("{SPEC}\n## Background\n\n{}", "More than one argument can hold.\n".repeat(5000)));
    world.ok("submit hello.md --now");
    let mut daemon = world.start("daemon");
    daemon.until("p-hello: escalated");
    assert_eq!(world.steps("p-hello"), ["build done", "loud passed", "mute failed"]);
    let log = world.ok("logs p-hello loud").out;
    assert!(log.contains("first  \u{fffd}") && log.contains("last") && daemon.mebibytes("VmHWM") < 150, "{log}");
}
