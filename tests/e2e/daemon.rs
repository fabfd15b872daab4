//! The daemon on both databases: the takt, crashes, signals, escalations and the operator's commands.

use nachtwerk_sim::{Failure, receiver};
use rustix::process::Signal;
use serde_json::json;

use crate::script::*;
use crate::world::{SPEC, World, eventually, has, is_running, lacks, sleeper};

on_both!(
    features_wait_for_their_takt_and_missed_ticks_collapse,
    after_kill_9_it_resumes_on_an_empty_disk_and_leaves_no_process,
    d7_kills_at_any_moment_leave_no_process_and_repeat_no_step,
    sigterm_drains_and_the_limit_holds_across_projects,
    a_blocked_agent_frees_its_slot_and_gets_its_answer,
    a_spent_budget_and_an_exhausted_loop_ask_for_more,
    approvals_pauses_cancelling_and_retrying,
    a_remote_that_is_gone_at_the_takt_becomes_a_question,
    one_bad_record_or_project_holds_up_no_other,
);

const QUICK: &str = "a = { kind = 'command', run = 'true' }\n";

fn submit_as(world: &World, name: &str) {
    world.write(&format!("{name}.md"), SPEC);
    world.ok(&format!("submit {name}.md --project p --now"));
}

async fn features_wait_for_their_takt_and_missed_ticks_collapse(world: World) {
    world.project(
        "intake = { kind = 'command', run = 'true', early = true }\nwork = { kind = 'command', run = 'test -e newer' }",
        "",
    );
    world.write("later.md", SPEC);
    world.ok("submit hello.md later.md");
    has(world.ok("submit hello.md").err, "submitted before");
    let mut daemons = [world.start("daemon"), world.start("daemon")];
    eventually("intake", || world.steps("p-hello") == ["intake passed"]);
    has(&world.show("p-hello")["takt"], "-02-2");

    world.git("touch newer; git add -A; git commit -qm newer");
    world.sql("UPDATE features SET due_from = 1 WHERE id = 'p-hello'").await;
    eventually("the release", || world.show("p-hello")["status"] == "done");
    assert_eq!(world.steps("p-hello"), ["intake passed", "work passed"]);
    assert_eq!(world.show("p-later")["status"], "queued");
    daemons.iter_mut().for_each(|daemon| drop(daemon.until("the factory is running")));
}

async fn after_kill_9_it_resumes_on_an_empty_disk_and_leaves_no_process(mut world: World) {
    let sleeper = sleeper();
    let first = rule("node first", [shell("touch from-first"), done()]);
    let provider = world.model(vec![first, rule("", [shell(&format!("setsid {sleeper} & {sleeper}"))])]).await;
    world.project(
        &[&BUILDER.replace("build =", "first ="), &BUILDER.replace("'spec'", "'first.build_result'"), DELIVERY]
            .concat(),
        "checks = ['true']",
    );
    world.ok("submit hello.md --now");
    let daemon = world.start("daemon");
    eventually("the second step", || is_running(&sleeper) && world.show("p-hello")["cost"]["calls"] == 3);
    daemon.signal(Signal::KILL);
    drop(daemon);
    eventually("the end of every process", || {
        !is_running(&sleeper) && !is_running(&world.path("").display().to_string())
    });

    world.git("rm -rf ../home/cache/mirrors");
    provider.change(|model| model.rules[1].turns = vec![implement(), done()]);
    world.start("daemon").until("p-hello: delivered");
    assert_eq!(world.steps("p-hello"), ["first done", "build done", "accept passed", "out done"]);
    assert_eq!(requests(&provider, "node first").len(), 2);
    assert_eq!(world.git("git diff --name-only main nachtwerk/p-hello"), "from-first\ngreet");
    assert_eq!(world.show("p-hello")["cost"]["calls"], 5, "the lost attempt's call stays in the ledger");
}

async fn d7_kills_at_any_moment_leave_no_process_and_repeat_no_step(world: World) {
    let node = |n: usize| {
        let takes = if n == 0 { String::new() } else { format!("'n{}.build_result'", n - 1) };
        format!(
            "n{n} = {{ kind = 'command', run = 'echo {n} >> trail', takes = [{takes}], gives = ['build_result'] }}\n"
        )
    };
    let nodes = (0..15).map(node).collect::<String>() + &DELIVERY.replace("build.", "n14.");
    world.write("g.toml", crate::world::graph(&nodes));
    let run = "run g.toml --repo repo --key f --check true";
    for kill in 0..7 {
        let mut running = world.start(run);
        running.until("passed");
        // Not a wait: it moves the kill through the phases of the next step.
        std::thread::sleep(std::time::Duration::from_millis(kill * 2));
        drop(running);
        if world.steps("f").len() > 12 {
            break;
        }
    }
    eventually("the end of every process", || !is_running(&world.path("").display().to_string()));
    world.ok(run);
    assert_eq!(world.git("git show nachtwerk/f:trail"), world.git("seq 0 14"));
    assert_eq!(world.steps("f").len(), 17);
    lacks(world.ok(run).err, "passed");
}

async fn sigterm_drains_and_the_limit_holds_across_projects(mut world: World) {
    let provider = world.model(vec![rule("", [implement(), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.git("cp ../home/projects/p.toml ../home/projects/q.toml");
    submit_as(&world, "one");
    world.ok("submit hello.md --project q --now");
    submit_as(&world, "three");
    let mut daemon = world.start("daemon");
    provider.until(|model| model.requests.len() == 2).await;
    daemon.signal(Signal::TERM);
    daemon.until("draining");
    provider.change(|model| model.hold = None);
    assert_eq!(daemon.exit_code(), Some(0));
    assert_eq!([world.steps("p-one"), world.steps("q-hello")], [["build done", "accept queued"]; 2]);
    assert_eq!(world.steps("p-three"), ["build queued"]);

    provider.change(|model| model.hold = Some(String::new()));
    let mut daemon = world.start("daemon");
    provider.until(|model| model.requests.len() == 5).await;
    daemon.signal(Signal::TERM);
    daemon.until("draining");
    daemon.signal(Signal::TERM);
    assert_eq!((daemon.exit_code(), world.steps("p-three")), (Some(0), vec!["build queued".to_owned()]));
}

async fn a_blocked_agent_frees_its_slot_and_gets_its_answer(mut world: World) {
    let ask = |question| [call("escalate", json!({ "question": question, "options": ["Formal", "Casual"] }))];
    let rules = vec![
        rule("Answer: Casual\nand short", [implement(), done()]),
        rule("node exam", ask("secret-name?")),
        rule("Feature p-hello", ask("Which tone?")),
        rule("", [implement(), done()]),
    ];
    let _provider = world.model(rules).await;
    let receiver = receiver::start().await.unwrap();
    receiver.fail_next(Failure::new(503, "later"));
    world.configure(&format!("concurrency = 1\nchannels.hook = {{ kind = 'webhook', url = '{}/hook' }}", receiver.url));
    world.project(BUILDER, "");
    submit_as(&world, "hello");
    submit_as(&world, "other");
    let mut daemon = world.start("daemon");
    daemon.until("p-other: done");
    receiver.until(|received| received.len() == 1).await;
    let notice = receiver.read(|received| received[0].body.clone());
    assert_eq!(
        (&notice["question"], &notice["options"]),
        (&json!("Which tone?"), &json!(["Formal", "Casual", "Cancel the feature"]))
    );
    has(world.call(&["answer", "p-hello", "approve"]).exits(2).err, "`retry` or `cancel`");
    world.ok("answer p-hello 2 and short");
    daemon.until("p-hello: done");

    world.project("exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', gives = ['holdout'] }", "");
    submit_as(&world, "hidden");
    receiver.until(|received| received.len() == 2).await;
    lacks(receiver.read(|received| received[1].body.to_string()) + &world.ok("status").out, "secret-name");
    has(world.ok("show p-hidden").out, "secret-name");
}

async fn a_spent_budget_and_an_exhausted_loop_ask_for_more(mut world: World) {
    let provider = world
        .model(vec![rule("add the name", [implement(), done()]), rule("", [shell("date +%N > noise"), done()])])
        .await;
    world.configure("model = 'claude-x'\n[prices.claude-x]\ninput = 100.0\noutput = 0.0");
    let making = "making = { kind = 'loop', body = ['build', 'accept'], until = ['accept.passed'], max_rounds = 1 }\n";
    world.project(
        &[making, BUILDER, DELIVERY].concat(),
        "checks = ['sh greet you | grep you']\n[budget]\nmax_cost = 0.01",
    );
    assert_eq!((&world.night()["question"]["problem"], requests(&provider, "").len()), (&json!("budget"), 0));

    world.ok("answer p-hello retry --budget 5");
    world.ok("daemon --once");
    has(&world.show("p-hello")["question"]["detail"], "`sh greet you | grep you` failed");
    world.ok("retry p-hello --rounds 2 add the name");
    world.ok("daemon --once");
    assert_eq!(
        world.steps("p-hello"),
        ["build stopped", "build done", "accept failed", "build done", "accept passed", "out done"]
    );
}

async fn approvals_pauses_cancelling_and_retrying(world: World) {
    let sleeper = sleeper();
    let nodes = format!(
        "gate = {{ kind = 'approval', question = 'Go?', gives = ['note'] }}
         work = {{ kind = 'command', takes = ['gate.note'], run = 'grep quick $NACHTWERK_IN/gate.note.md || {sleeper}' }}"
    );
    world.project(&nodes, "");
    assert_eq!(world.night()["status"], "waiting");
    assert_eq!(world.ok("answer p-hello reject too soon --json").json()["reason"], "too soon");
    world.ok("retry p-hello --now");
    world.ok("pause --project p");
    world.ok("answer p-hello approve");
    world.ok("daemon --once");
    assert_eq!(
        (world.steps("p-hello"), &world.show("p-hello")["paused"]),
        (vec!["work queued".to_owned()], &json!(true))
    );

    let mut daemon = world.start("daemon");
    world.ok("resume --project p");
    eventually("the step", || is_running(&sleeper));
    assert_eq!(world.ok("cancel p-hello --json").json()["status"], "cancelled");
    eventually("its end", || !is_running(&sleeper));
    has(world.call(&["cancel", "p-hello"]).exits(2).err, "already ended");
    world.ok("retry p-hello --now");
    world.ok("answer p-hello 1 quick");
    daemon.until("p-hello: done");
}

async fn one_bad_record_or_project_holds_up_no_other(world: World) {
    world.project(QUICK, "");
    world.git("cp ../home/projects/p.toml ../home/projects/gone.toml");
    world.ok("submit hello.md --project gone --now");
    world.git("rm ../home/projects/gone.toml");
    ["bad", "good"].into_iter().for_each(|name| submit_as(&world, name));
    world.sql("UPDATE events SET body = 'rubbish' WHERE run = 'p-bad#1'").await;
    let _daemon = world.start("daemon");
    eventually("the good feature", || world.show("p-good")["status"] == "done");
    eventually("the question", || {
        world.show("gone-hello")["question"]["detail"].to_string().contains("no project `gone`")
    });
}

async fn a_remote_that_is_gone_at_the_takt_becomes_a_question(world: World) {
    world.project(QUICK, "");
    world.ok("submit hello.md");
    world.git("mv .git ../moved");
    world.sql("UPDATE features SET due_from = 1").await;
    world.start("daemon").until("p-hello: escalated");
    has(&world.show("p-hello")["question"]["detail"], "git cannot fetch");
}
