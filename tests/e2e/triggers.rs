//! What starts a graph: a hand, a cron line, a webhook. Once for each event, and never two at a time.

use jiff::Timestamp;

use crate::hub::Hub;
use crate::notices::{SECRET, signature};
use crate::world::{SPEC, World, eventually, has};

on_both!(a_cron_line_fires_once_for_missed_ticks_and_nothing_overlaps);

const GRAPH: &str = "format = 1\nname = 'job'\ntakes = ['note']\nnodes.gate = { kind = 'approval' }
    nodes.work = { kind = 'command', after = ['gate'], takes = ['note?'], run = 'cat $NACHTWERK_IN/* || true' }";

async fn a_cron_line_fires_once_for_missed_ticks_and_nothing_overlaps(world: World) {
    world.write("job.toml", GRAPH);
    world.project(
        "a = { kind = 'command', run = 'true' }",
        "timezone = 'UTC'\ntriggers.yearly = { graph = '../../job.toml', cron = '0 0 1 1 *', note = 'standing-order' }",
    );
    world.ok("daemon --once");
    assert!(world.features().is_empty());
    for since in [1, 1, 400 * 86_400_000_i64] {
        world.sql(&format!("UPDATE marks SET body = '{since}' WHERE name LIKE 'cron:%'")).await;
        world.ok("daemon --once");
    }
    assert_eq!(world.features(), ["p-yearly-197101010000 waiting"]);

    let by_hand = world.ok("start job.toml by hand --json").json()["id"].as_str().unwrap().to_owned();
    world.ok("daemon --once");
    has(&world.show(&by_hand)["waits_for"], "It waits for p-yearly-197101010000");
    for (id, note) in [("p-yearly-197101010000", "standing-order"), (&by_hand, "by hand")] {
        world.ok(&format!("answer {id} approve"));
        world.ok("daemon --once");
        has(world.ok(&format!("logs {id}")).out, note);
    }
    assert_eq!(world.features().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs curl and openssl; tests/run installs them"]
async fn only_a_signed_webhook_wakes_the_daemon_or_starts_a_graph() {
    let mut world = World::new();
    world.write("job.toml", GRAPH);
    let trigger = "triggers.alert = { graph = '../../job.toml', on = 'webhook', secret = 'env:SIGNING' }";
    let hub = Hub::start(
        &mut world,
        "a = { kind = 'command', run = 'true' }",
        trigger,
        "poll = '1d'\nwebhook_secret = 'env:HUB'",
    )
    .await;
    world.env.extend([("SIGNING".into(), SECRET.into()), ("HUB".into(), "made-up-hub".into())]);
    let mut daemon = world.start("daemon");
    let url = daemon.link().split("/signin").next().unwrap().to_owned();
    let post = |path: &str, headers: &str| {
        world.git(&format!(
            "curl -so /dev/null -w '%{{http_code}}' {headers} --data-binary 'disk full' {url}/api/v1/hooks/{path}"
        ))
    };

    hub.until(|it| !it.exchanges.is_empty()).await;
    hub.ask("ann", "nachtwerk", SPEC);
    let from_github = |key| {
        format!("-H x-hub-signature-256:sha256={}", signature(&world, key, "disk full", "od -An -tx1 | tr -d ' \\n'"))
    };
    assert_eq!([post("p", &from_github("wrong")), post("p", ""), post("q", &from_github("made-up-hub"))], ["401"; 3]);
    assert!(world.features().is_empty());
    assert_eq!([(); 2].map(|()| post("p", &from_github("made-up-hub"))), ["202"; 2]);
    daemon.until("p-issue-1001: queued");

    let event = |key, id: &str, age: i64| {
        let time = Timestamp::now().as_second() - age;
        let signed = signature(&world, key, &format!("{id}.{time}.disk full"), "base64");
        post(
            "p/alert",
            &format!("-H webhook-id:{id} -H webhook-timestamp:{time} -H 'webhook-signature: v1,b2xk v1,{signed}'"),
        )
    };
    let key = "made-up-made-up-made-up-made-up";
    assert_eq!(
        [event("wrong", "a", 0), event(key, "a", 600), event(key, "b", 0), event(key, "b", 5)],
        ["401", "401", "202", "202"]
    );
    eventually("the graph starts", || world.features()[0].ends_with("waiting"));
    assert_eq!(world.features().len(), 2);
}
