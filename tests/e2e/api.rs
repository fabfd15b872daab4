//! The API and MCP: submitting, paging, the stream of events, acting on a run, looking into it, and figures.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::client::serve;
use crate::script::*;
use crate::world::{BINARY, Ran, SPEC, World, eventually, has, lacks};

on_both!(
    submitting_twice_queues_once_and_pages_leave_nothing_out,
    the_stream_resumes_where_it_was_left,
    a_message_reaches_the_running_agent_which_keeps_its_files,
    a_retry_from_a_node_forgets_only_what_followed_it,
    figures_keep_simulated_work_apart,
    a_higher_priority_goes_first,
);

pub const GATE: &str =
    "gate = { kind = 'approval', question = 'Go?' }\nwork = { kind = 'command', run = 'true', after = ['gate'] }";
const SECRET: &str = "only-in-the-holdout";

fn ids(page: &Value) -> Vec<String> {
    page["items"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect()
}

async fn submitting_twice_queues_once_and_pages_leave_nothing_out(world: World) {
    world.project(GATE, "");
    let (_daemon, api) = serve(&world);
    for name in ["a", "b", "c", "a.md", "d", "e"] {
        assert_eq!(
            api.post("/features", json!({ "name": name, "spec": SPEC })).await["id"],
            format!("p-{}", &name[..1])
        );
    }
    let (status, refusal) = api.send("/features", json!({ "name": "f", "spec": "# No criteria" })).await;
    assert_eq!(status, 400);
    has(refusal, "criteria");
    assert_eq!(api.send("/pauses", json!({ "projet": "p", "paused": true })).await.0, 400);
    api.post("/features/p-c/actions", json!({ "action": "cancel" })).await;
    assert_eq!(api.send("/features/p-c/actions", json!({ "action": "cancel" })).await.0, 409);

    let (mut seen, mut page) = (Vec::new(), api.get("/features?limit=2").await);
    while let Some(next) = page["next"].as_str() {
        seen.push(ids(&page));
        api.post("/features", json!({ "name": format!("new{}", seen.len()), "spec": SPEC })).await;
        page = api.get(&format!("/features?limit=2&after={next}")).await;
    }
    assert_eq!(
        (seen.concat(), ids(&page)),
        (["p-e", "p-d", "p-c", "p-b"].map(String::from).to_vec(), vec!["p-a".into()])
    );
    assert_eq!(ids(&api.get("/features?status=cancelled").await), ["p-c"]);
    has(&api.get("/overview").await["queued"][0]["takt"], "-02-2");
}

async fn the_stream_resumes_where_it_was_left(world: World) {
    world.project(GATE, "");
    let (_daemon, api) = serve(&world);
    let mut events = api.events(None).await;
    world.ok("submit hello.md --now");
    let (id, queued) = events.next().await.unwrap();
    assert_eq!([&queued["feature"], &queued["event"], &queued["status"]], ["p-hello", "queued", "waiting"]);
    drop(events);

    world.ok("answer p-hello approve");
    eventually("the end", || world.show("p-hello")["status"] == "done");
    // As if the client had been away for days.
    world.sql("UPDATE events SET at = at - 300000000 + number * 50000000").await;
    let mut events = api.events(Some(&(id.parse::<i64>().unwrap() - 240_000_000).to_string())).await;
    let missed = [events.next().await.unwrap().1, events.next().await.unwrap().1];
    assert_eq!(missed.map(|it| it["outcome"].clone()), ["approve", "passed"]);
}

async fn a_message_reaches_the_running_agent_which_keeps_its_files(mut world: World) {
    let slow = rule("", [shell("echo early-$((6 * 7)) | tee kept"), shell("sleep 600")]);
    let _provider = world.model(vec![rule("use the name", [implement(), done()]), slow]).await;
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    let (mut daemon, api) = serve(&world);
    eventually("the growing transcript", || world.ok("logs p-hello").out.contains("early-42"));
    assert_eq!(api.get("/features/p-hello/graph").await[0]["state"], "running");

    api.post("/features/p-hello/actions", json!({ "action": "tell", "text": "use the name" })).await;
    daemon.until("p-hello: delivered");
    assert_eq!(world.git("git diff --name-only main nachtwerk/p-hello"), "greet\nkept");
    has(api.get("/features/p-hello/diff").await, "+echo hello $1");
    has(world.call(&["tell", "p-hello", "late"]).exits(2).err, "is not running");
}

async fn a_retry_from_a_node_forgets_only_what_followed_it(world: World) {
    world.project(
        "a = { kind = 'command', run = 'true' }
         b = { kind = 'command', run = 'true', after = ['a'] }
         c = { kind = 'command', run = 'false', after = ['b'] }
         d = { kind = 'command', run = 'true', after = ['c'] }",
        "",
    );
    assert_eq!(world.night()["status"], "escalated");
    has(world.call(&["retry", "p-hello", "--from", "d"]).exits(2).err, "`d`");
    world.ok("retry p-hello --from b");
    world.ok("daemon --once");
    assert_eq!(world.steps("p-hello"), ["a passed", "b passed", "c failed", "b passed", "c failed"]);
    assert_eq!(world.show("p-hello")["escalations"].as_array().unwrap().len(), 1);
}

#[test]
fn going_back_spares_earlier_work_drops_its_verdict_and_delivers_nothing_twice() {
    let world = World::new();
    let nodes = "never = { kind = 'command', run = 'true', when = 'build.failed', gives = ['note'] }
        big = { kind = 'command', run = 'true', takes = ['never.note?'] }
        post = { kind = 'command', run = 'false', after = ['out', 'big'] }";
    world.project(&[COMMAND_BUILDER, DELIVERY, nodes].concat(), "checks = ['true']");
    let before = world.night()["steps"].as_array().unwrap().len();
    has(world.call(&["retry", "p-hello", "--from", "build"]).exits(2).err, "deliver it again");
    world.ok("retry p-hello --from post");
    world.ok("daemon --once");
    assert_eq!(world.steps("p-hello")[before..], ["post failed"]);

    let world = World::new();
    let gate = "accept = { kind = 'verify', takes = ['build.build_result'] }\nok = { kind = 'approval', question = 'Go?', after = ['accept'] }";
    world.project(&[COMMAND_BUILDER, gate].concat(), "checks = ['true']");
    assert_eq!(world.night()["acceptance"]["passed"], true);
    has(world.call(&["retry", "p-hello", "--from", "accept", "hint"]).exits(2).err, "cannot read");
    world.ok("retry p-hello --from build");
    assert_eq!(world.show("p-hello")["acceptance"], Value::Null);
    world.ok("daemon --once");
    world.write("hello.md", format!("{SPEC}- AC-2: It is polite.\n"));
    world.ok("submit hello.md");
    has(world.call(&["retry", "p-hello", "--from", "accept"]).exits(2).err, "answer that first");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_comes_as_the_agent_ends_is_still_heard() {
    let mut world = World::new();
    let provider = world.model(vec![rule("A message: politely", [done()]), rule("", [implement(), done()])]).await;
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.ok("submit hello.md --now");
    world.ok("tell p-hello politely");
    world.ok("daemon --once");
    assert_eq!(
        (requests(&provider, "A message").is_empty(), &world.show("p-hello")["status"]),
        (false, &json!("delivered"))
    );
}

async fn figures_keep_simulated_work_apart(mut world: World) {
    let rules = vec![rule("last.accept", [implement(), done()]), rule("", [shell("touch x"), done()])];
    let _provider = world.model(rules).await;
    world.configure("model = 'claude-x'\n[prices.claude-x]\ninput = 10.0\noutput = 10.0");
    let making = "making = { kind = 'loop', body = ['build', 'accept'], until = ['accept.passed'], max_rounds = 2 }\n";
    let builder = BUILDER.replace("'spec'", "'spec', 'last.accept.test_report'");
    world.project(&[making, &builder, DELIVERY].concat(), "checks = ['sh greet you | grep you || test -d rehearsal']");
    world.git("(echo 'simulated = true'; cat ../home/projects/p.toml) > ../home/projects/q.toml");
    world.ok("submit hello.md -p p --now");
    world.ok("submit hello.md -p q --now");
    world.ok("daemon --once");

    let (_daemon, api) = serve(&world);
    let costs = api.get("/costs").await;
    for (kind, project, first_pass, rounds) in [("real", "p", 0, 2), ("simulated", "sim_q", 1, 1)] {
        let figures = api.get(&format!("/figures?days=2&simulated={}", kind == "simulated")).await;
        let total = &figures["total"];
        assert_eq!([&total["delivered"], &total["first_pass"], &total["rounds"]], [1, first_pass, rounds], "{figures}");
        assert_eq!([&figures["projects"][0]["name"], &figures["models"][0]["name"]], [project, "claude-x"]);
        assert!((total["dollars"].as_f64().unwrap() / costs[kind]["dollars"].as_f64().unwrap() - 1.0).abs() < 1e-9);
    }
    let metrics = api.page("/metrics").await.1;
    has(&metrics, "nachtwerk_features{status=\"delivered\",simulated=\"true\"} 1\n");
    has(&metrics, "nachtwerk_first_pass_total{simulated=\"false\"} 0\n");
}

async fn a_higher_priority_goes_first(world: World) {
    world.configure("concurrency = 1");
    world.project("work = { kind = 'command', run = 'true' }", "");
    world.write("later.md", SPEC);
    world.ok("submit hello.md later.md --now");
    world.ok("prioritise p-later 5");
    let log = world.ok("daemon --once").err;
    assert!(log.find("p-later: done").unwrap() < log.find("p-hello: done").unwrap(), "{log}");
}

/// Delivers `p-hello`, whose examiner's holdout and words hold [`SECRET`].
async fn examined() -> World {
    let mut world = World::new();
    let exam = rule(
        "node exam",
        [shell(&format!("echo {SECRET}")), holdout(&format!("product sh greet {SECRET} | grep {SECRET}"))],
    );
    let _provider = world.model(vec![exam, rule("", [implement(), done()])]).await;
    let exam = "exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', takes = ['spec'], gives = ['holdout'] }\n";
    let delivery = DELIVERY.replace("['build.build_result']", "['spec', 'build.build_result', 'exam.holdout']");
    world.project(
        &[exam, &BUILDER.replace("takes", "after = ['exam'], takes"), &delivery].concat(),
        "checks = ['true']",
    );
    assert_eq!(world.night()["status"], "delivered");
    world
}

#[tokio::test(flavor = "multi_thread")]
async fn holdouts_are_shown_only_to_an_operator_who_asks() {
    let world = examined().await;
    let (_daemon, api) = serve(&world);
    let reader = api.with_token(&world, "reader --read-only");
    let parts = ["", "/graph", "/artifacts", "/diff", "/steps/1", "/steps/2", "/steps/3", "/steps/4"];
    for path in ["", "/api/v1"].iter().flat_map(|root| parts.map(|part| format!("{root}/features/p-hello{part}"))) {
        let (status, text) = api.page(&path).await;
        assert_eq!(status, 200, "{path}");
        lacks(text + &reader.page(&format!("{path}?holdouts=true")).await.1, SECRET);
    }
    for path in ["/features/p-hello/artifacts", "/features/p-hello/steps/1", "/api/v1/features/p-hello/steps/3"] {
        has(api.page(&format!("{path}?holdouts=true")).await.1, SECRET);
    }
    assert_eq!(api.get("/features/p-hello/steps/1").await["prompt"], Value::Null);
    let builder = api.get("/features/p-hello/steps/2?holdouts=true").await;
    assert_eq!(
        [&builder["prompt"], &builder["given"][0]["name"], &builder["given"][1]],
        [&json!("Do as the test says."), &json!("spec"), &Value::Null]
    );
}

/// The replies of `nachtwerk mcp` to these methods with their parameters.
fn mcp(world: &World, options: &[&str], requests: &[(&str, Value)]) -> Vec<Value> {
    let mut server =
        world.sealed(BINARY).arg("mcp").args(options).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = server.stdin.take().unwrap();
    writeln!(input, "{}", json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).unwrap();
    for (id, (method, params)) in requests.iter().enumerate() {
        writeln!(input, "{}", json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })).unwrap();
    }
    drop(input);
    let output = String::from_utf8(server.wait_with_output().unwrap().stdout).unwrap();
    output.lines().map(|line| line.parse::<Value>().unwrap()["result"].take()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_assistant_operates_the_factory_and_gets_no_holdout() {
    let world = examined().await;
    let tool = |name: &str, arguments| ("tools/call", json!({ "name": name, "arguments": arguments }));
    let requests = [
        ("initialize", json!({ "protocolVersion": "2025-06-18" })),
        ("tools/list", json!({})),
        tool("artifacts", json!({ "feature": "p-hello" })),
        tool("artifacts", json!({ "feature": "p-hello", "holdouts": true })),
        tool("submit", json!({ "name": "more", "spec": SPEC })),
        tool("act", json!({ "feature": "p-more", "action": "cancel" })),
    ];
    let replies = mcp(&world, &["--read-only"], &requests);
    lacks(&replies[1], "\"submit\"");
    assert_eq!((&replies[4]["isError"], world.features().len()), (&json!(true), 1));

    let replies = mcp(&world, &[], &requests);
    assert_eq!(replies[0]["protocolVersion"], "2025-06-18");
    assert_eq!(Vec::from_iter(replies[2..].iter().map(|it| &it["isError"])), [false, true, false, false]);
    has(&replies[2], "exam.holdout");
    lacks(json!(replies), SECRET);
    assert_eq!(world.features(), ["p-hello delivered", "p-more cancelled"]);
    has(world.ok("actions").out, "(MCP)");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs schemathesis; tests/run installs it"]
async fn generated_requests_meet_no_server_error_and_replies_fit_the_description() {
    let world = examined().await;
    world.project(GATE, "");
    let (_daemon, api) = serve(&world);
    world.write(
        "schemathesis.toml",
        "[[operations]]\ninclude-method = 'GET'\nparameters = { 'path.feature' = 'p-hello' }",
    );
    let checks =
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth";
    let mut run = world.sealed(std::env::var("NACHTWERK_TEST_PYTHON").unwrap() + "/schemathesis");
    run.args([
        "run",
        &format!("{}/openapi.json", api.url),
        "-H",
        &format!("Authorization: Bearer {}", api.token),
        "--checks",
        checks,
    ]);
    has(
        Ran::of(
            run.args("--exclude-operation-id events --phases coverage,fuzzing --max-examples 25 --seed 7".split(' ')),
        )
        .exits(0)
        .out,
        "Tested: 15",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_never_goes_to_a_later_question() {
    let world = World::new();
    let draft = "draft = { kind = 'command', run = 'echo Blue > $NACHTWERK_OUT/note.md', gives = ['note'] }";
    world.project(&format!("{draft}\ngate = {{ kind = 'approval', question = 'Go?', takes = ['draft.note'] }}"), "");
    let first = world.night();
    assert_eq!(first["question"]["detail"], "Blue");
    for line in ["cancel p-hello", "retry p-hello --now", "daemon --once"] {
        world.ok(line);
    }
    let (_daemon, api) = serve(&world);
    let answer = |to: &Value| json!({ "action": "answer", "choice": "1", "question_id": to["question_id"] });
    assert_eq!(api.send("/features/p-hello/actions", answer(&first)).await.0, 409);
    api.post("/features/p-hello/actions", answer(&world.show("p-hello"))).await;
    has(world.ok("actions").out, "answer Approve");
}
