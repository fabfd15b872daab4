//! What each version has stored opens whole in this one, and its waiting run goes on. The model that filled it was simulated.
//!
//! A version without a folder under `tests/stored` gets one here. Once that version is released, the folder never changes.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::script::*;
use crate::world::{Ran, SPEC, World, checkout};

on_both!(every_versions_database_opens_whole_and_its_waiting_run_ends);

const GRAPH: &str = "
exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', takes = ['spec'], gives = ['holdout'] }
build = { kind = 'agent', role = 'builder', prompt = 'p.md', takes = ['spec'], after = ['exam'], gives = ['build_result'] }
gate = { kind = 'approval', takes = ['build.build_result'] }
accept = { kind = 'verify', when = 'gate.approved', takes = ['spec', 'build.build_result', 'exam.holdout'] }
out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report'] }";
const ADDRESS: &str = "https://git.example.invalid/shop.git";

/// The project, under an address that is the same wherever the test runs.
fn settle(world: &World) {
    world.project(GRAPH, "client = 'Acme'\nchecks = ['sh greet']\nhooks.Stop = [{ command = 'true' }]");
    world.edit("home/projects/p.toml", "../../repo", ADDRESS);
    world.git(&format!("git config --global \"url.$PWD.insteadOf\" {ADDRESS}"));
    world.configure("model = 'claude-x'\nprices.claude-x = { input = 1.0, output = 5.0 }\nchannels.log = { kind = 'command', run = 'true' }");
}

async fn fill(world: &mut World, folder: &Path) {
    let asks = call("escalate", json!({ "question": "Größe?", "options": ["Small"] }));
    let exam = rule("node exam", [holdout("[ \"$(product sh greet Ada)\" = 'hello Ada' ]")]);
    let builds = |when| rule(when, [implement(), done()]);
    let _provider =
        world.model(vec![exam, builds("Answers from a human"), rule("p-merged", [asks]), builds("node build")]).await;
    ["merged", "waiting", "cancelled"].iter().for_each(|name| world.write(&format!("{name}.md"), SPEC));
    let night = "submit --now merged.md waiting.md cancelled.md, daemon --once, cancel p-cancelled, answer p-merged 1, daemon --once, \
        answer p-merged approve, daemon --once, pause p-waiting, token create ci";
    night.split(", ").for_each(|line| drop(world.ok(line)));
    world.git("git merge -q nachtwerk/p-merged");
    world.ok("daemon --once");
    assert_eq!(world.features(), ["p-cancelled cancelled", "p-merged merged", "p-waiting waiting"]);

    let of_feature = |id| ["show", "logs --holdouts", "audit"].map(|command| format!("{command} p-{id}"));
    let lines = ["merged", "waiting", "cancelled"].into_iter().flat_map(of_feature);
    let lines = lines.chain(["cost --by step", "memory list", "actions", "token list"].map(str::to_owned));
    let seen = Value::from_iter(lines.map(|line| (line.clone(), world.ok(&format!("{line} --json")).json())));
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("seen.json"), seen.to_string()).unwrap();
    world.git(&format!("git bundle create -q '{}/shop.bundle' --all", folder.display()));
    let database = folder.join("database");
    let Some(url) = &world.database else {
        return drop(world.call(&["db", "backup", database.to_str().unwrap()]).exits(0));
    };
    let dump = Ran::of(world.sealed("pg_dump").args(["--inserts", "--no-owner", url])).exits(0).out;
    let statements = dump.lines().filter(|line| !line.starts_with('\\') && !line.starts_with("--"));
    fs::write(database, statements.collect::<Vec<_>>().join("\n")).unwrap();
}

/// Keys may have been added since.
#[track_caller]
fn still_says(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(keys) => {
            keys.iter().for_each(|(key, then)| still_says(&now[key], then, &format!("{place}.{key}")))
        }
        Value::Array(items) if now.as_array().is_some_and(|now| now.len() == items.len()) => {
            items.iter().enumerate().for_each(|(index, then)| still_says(&now[index], then, place))
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

async fn every_versions_database_opens_whole_and_its_waiting_run_ends(mut world: World) {
    let (all, kind) = (checkout().join("tests/stored"), if world.database.is_some() { "postgres" } else { "sqlite" });
    let own = all.join(env!("CARGO_PKG_VERSION")).join(kind);
    if !own.exists() {
        settle(&world);
        fill(&mut world, &own).await;
        panic!("{} is new; commit it", own.display());
    }
    for folder in fs::read_dir(all).unwrap().map(|version| version.unwrap().path().join(kind)) {
        let database = fs::read(folder.join("database")).unwrap();
        let world = if kind == "postgres" { World::on_postgres().await } else { World::new() };
        match world.database {
            Some(_) => world.sql(str::from_utf8(&database).unwrap()).await,
            None => world.write("home/state/nachtwerk.db", database),
        }
        world.git(&format!("git fetch -qu '{}/shop.bundle' '+refs/heads/*:refs/heads/*'", folder.display()));
        settle(&world);
        let seen: Value = fs::read_to_string(folder.join("seen.json")).unwrap().parse().unwrap();
        for (line, then) in seen.as_object().unwrap() {
            still_says(&world.ok(&format!("{line} --json")).json(), then, line);
        }

        // It has pinned its graph, and no step that is left needs a model.
        world.write("g.toml", crate::world::graph(COMMAND_BUILDER));
        ["resume p-waiting", "answer p-waiting approve", "daemon --once"].iter().for_each(|line| drop(world.ok(line)));
        assert_eq!(world.steps("p-waiting"), ["exam done", "build done", "accept passed", "out done"]);
        assert_eq!(world.git("git rev-parse nachtwerk/p-waiting"), seen["show p-waiting"]["commit"]);
    }
}
