//! Several daemons on one database, upgrades, backups, and moving to Postgres.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::script::*;
use crate::world::{SPEC, World, eventually, has};

on_both!(
    the_limit_holds_across_workers_which_are_listed_and_drain_one_by_one,
    a_newer_schema_drains_a_running_daemon_and_is_refused,
    a_backup_of_a_running_factory_restores_to_one_that_goes_on,
);

fn workers(world: &World) -> Vec<Value> {
    world.ok("status --json").json()["workers"].as_array().unwrap().clone()
}

async fn the_limit_holds_across_workers_which_are_listed_and_drain_one_by_one(mut world: World) {
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.configure("concurrency = 3\nslots = 2");
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    (0..5).for_each(|n| world.write(&format!("s{n}.md"), SPEC));
    world.ok("submit s0.md s1.md s2.md s3.md s4.md --now");
    let mut first = world.start("daemon");
    provider.until(|model| model.requests.len() == 2).await;
    let _second = world.start_elsewhere("other", "daemon");
    provider.until(|model| model.requests.len() >= 3).await;
    first.signal(Signal::TERM);
    first.until("draining");
    eventually("the list", || world.ok("status").out.contains("2 of 2 slots, draining"));
    assert_eq!(workers(&world).iter().map(|it| it["running"].as_i64().unwrap()).sum::<i64>(), 3);

    provider.change(|model| model.hold = None);
    assert_eq!((first.exit_code(), workers(&world).len()), (Some(0), 1));
    eventually("all", || world.features().iter().all(|it| it.ends_with("delivered")));
    assert_eq!(requests(&provider, "").len(), 10);
}

async fn a_newer_schema_drains_a_running_daemon_and_is_refused(world: World) {
    world.configure("lease = '2s'");
    let mut daemon = world.start("daemon");
    daemon.link();
    world.sql("INSERT INTO _sqlx_migrations SELECT 9999, description, installed_on, success, checksum, 0 FROM _sqlx_migrations").await;
    daemon.until("a newer Nachtwerk");
    assert_eq!(daemon.exit_code(), Some(0));
    has(world.call(&["status"]).exits(1).err, "upgrade this one");
}

/// `p-hello` has built, and waits for an approval before it delivers.
async fn halfway(world: &mut World) -> Value {
    let _provider = world.model(vec![rule("", [implement(), done()])]).await;
    let gate = "gate = { kind = 'approval', question = 'Go?', after = ['build'] }";
    world.project(
        &[BUILDER, &DELIVERY.replace("'verify',", "'verify', after = ['gate'],"), gate].concat(),
        "checks = ['true']",
    );
    world.ok("token create ci");
    world.night();
    everything(world)
}

fn everything(world: &World) -> Value {
    ["show p-hello", "logs p-hello", "cost", "actions", "token list"]
        .map(|line| world.ok(&format!("{line} --json")).json())
        .into()
}

fn goes_on(world: &World, before: &Value) {
    world.git("rm -rf ../home/cache");
    assert_eq!(everything(world), *before);
    world.ok("answer p-hello approve");
    world.ok("daemon --once");
    assert_eq!(world.git("git show nachtwerk/p-hello:greet"), "echo hello $1");
}

async fn a_backup_of_a_running_factory_restores_to_one_that_goes_on(mut world: World) {
    let before = halfway(&mut world).await;
    let mut daemon = world.start("daemon");
    daemon.link();
    world.ok("db backup night.db");
    assert_eq!(world.git("stat -c %a ../night.db*"), "600");
    has(world.call(&["db", "backup", "night.db"]).exits(2).err, "exists");
    has(world.call(&["db", "restore", "night.db"]).exits(1).err, "use an empty one");
    drop(daemon);

    world.git("rm -rf ../home/state");
    if world.database.is_some() {
        world.use_postgres().await;
    }
    has(world.call(&["db", "restore", "hello.md"]).exits(2).err, "no backup");
    world.ok("db restore night.db");
    world.sql("DELETE FROM tokens WHERE is_link = 1").await;
    goes_on(&world, &before);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres; tests/run starts one"]
async fn a_factory_moves_to_postgres_whole() {
    let (mut world, target) = (World::new(), World::on_postgres().await.database.unwrap());
    let before = halfway(&mut world).await;
    let daemon = world.start("daemon");
    eventually("the worker", || workers(&world).len() == 1);
    has(world.call(&["db", "copy", &target]).exits(2).err, "stop it first");
    daemon.signal(Signal::TERM);
    assert_eq!(daemon.exit_code(), Some(0));
    world.sql("DELETE FROM tokens WHERE is_link = 1").await;

    let mut connection = world.connect().await;
    let tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('workers', '_sqlx_migrations', 'sqlite_sequence')";
    let mut rows = 0_i64;
    for table in sqlx::query_scalar::<_, String>(tables).fetch_all(&mut connection).await.unwrap() {
        let count = sqlx::query_scalar::<_, i64>(sqlx::AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        rows += count.fetch_one(&mut connection).await.unwrap();
    }
    assert_eq!(world.ok(&format!("db copy {target} --json")).json(), json!({ "rows": rows }));
    world.database = Some(target);
    world.configure("");
    world.git("rm -rf ../home/state");
    goes_on(&world, &before);
}
