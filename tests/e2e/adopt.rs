//! `init` and `doctor`.

use nachtwerk_sim::receiver;
use serde_json::{Value, json};

use crate::script::*;
use crate::world::{KEY, World, has, lacks};

fn proposal(files: &[(&str, &str)], options: &str) -> toml::Table {
    let world = World::new();
    files.iter().for_each(|(name, text)| world.write(&format!("repo/{name}"), text));
    world.git("git add -A; git commit -qm project");
    world.ok(&format!("init repo --json{options}")).json()["text"].as_str().unwrap().parse().unwrap()
}

#[test]
fn init_proposes_commands_for_each_ecosystem() {
    let vite = r#"{ "scripts": { "dev": "vite", "test": "tsc && vitest --dir src", "lint": "eslint ." } }"#;
    let uv = "[project]\nname = 'a'";
    for (files, options, expected) in [
        (
            &[("package.json", vite), ("package-lock.json", "")][..],
            "",
            &["npm ci", "npx vitest --dir src --run --reporter=junit", "dev -- --port $PORT", "npm run lint"][..],
        ),
        (
            &[("apps/web/package.json", vite), ("pnpm-lock.yaml", "")],
            " --folder apps/web",
            &["pnpm install --frozen-lockfile", "pnpm run dev --port", "apps/web"],
        ),
        (
            &[("requirements.txt", ""), ("requirements-dev.txt", "")],
            "",
            &["pip install -r requirements.txt -r requirements-dev.txt pytest", "--junitxml"],
        ),
        (&[("pyproject.toml", uv), ("uv.lock", "")], "", &["uv sync --frozen", "/project/.venv/bin:$PATH"]),
        (&[("Cargo.toml", "")], "", &["cargo fetch", "--offline"]),
        (&[("go.mod", "")], "", &["go test -json -count=1"]),
    ] {
        let proposed = proposal(files, options).to_string();
        expected.iter().for_each(|part| has(&proposed, part));
    }
}

#[test]
fn init_imports_a_factorys_set_up_and_finds_specs_but_guesses_no_status() {
    let setup = json!({ "install": "make deps", "dev": "serve $PORT", "checks": { "lint": "lint", "test": "make test", "build": "" }, "language": "de" });
    let spec = "# A-1\nStatus: Planned\n## Criteria\n- It works.";
    let proposed = proposal(
        &[(".factory/setup.json", &format!("\u{feff}{setup}")), ("features/A-1/spec.md", spec), ("specs/notes.md", "")],
        "",
    );
    let mut proposed = json!(proposed);
    proposed["repository"].take();
    let gates = json!([{ "kind": "lint", "run": "lint" }]);
    let expected = json!({ "repository": null, "base": "main", "setup": "make deps", "checks": ["make test"], "serve": "serve $PORT", "language": "de", "specs": ["/features/"], "gates": gates });
    assert_eq!(proposed, expected);
}

/// What failed, and the details of all probes.
fn doctor(world: &World, code: i32) -> (Vec<String>, String) {
    let report = world.call(&["doctor", "--json"]).exits(code).json();
    let probes = report["probes"].as_array().unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let failed = probes.iter().filter(|it| it["health"] == "failed").map(|it| text(&it["about"]));
    (failed.collect(), probes.iter().map(|it| text(&it["detail"]) + "\n").collect())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs node and npm; tests/run installs them"]
async fn from_init_over_doctor_to_a_delivery() {
    let mut world = World::new();
    let test = "require('node:test')('greets', () => require('assert').ok(require('fs').existsSync('greet')))";
    world.write("repo/test/a.js", test);
    world.write("repo/server.js", "require('http').createServer((_, reply) => reply.end()).listen(process.env.PORT)");
    world.write("repo/package.json", r#"{ "scripts": { "test": "node --test", "start": "node server.js" } }"#);
    world.git("git add -A; git commit -qm node");
    assert_eq!(doctor(&world, 1).0, ["projects"]);
    world.ok("init repo --name p");
    has(world.call(&["init", "repo", "--name", "p"]).exits(2).err, "--force");
    let (failed, details) = doctor(&world, 1);
    assert_eq!(failed, ["model"]);
    has(&details, "1 of 1 tests pass");
    has(details, "`npm run start`");

    let (provider, receiver) =
        (world.model(vec![rule("", [implement(), done()])]).await, receiver::start().await.unwrap());
    world.configure(&format!("channels.hook = {{ kind = 'webhook', url = '{}/hook' }}", receiver.url));
    doctor(&world, 0);
    assert_eq!(receiver.read(|received| received[0].body["type"].clone()), "test");
    assert_eq!(world.git("git branch"), "* main");

    let file = std::fs::read_to_string(world.path("home/projects/p.toml")).unwrap();
    world.write("g.toml", crate::world::graph(&[BUILDER, DELIVERY].concat()));
    world.write("home/projects/p.toml", format!("graph = '../../g.toml'\n{file}"));
    assert_eq!(world.night()["status"], "delivered");

    provider.change(|model| model.key = "another".into());
    drop(receiver);
    world.project(BUILDER, "checks = ['pytst', 'true > $NACHTWERK_REPORT']\nserve = 'echo no port; false'");
    let (failed, details) = doctor(&world, 1);
    assert_eq!(failed, ["notifications", "model", "on base", "on base", "on base"]);
    ["401", "A program is missing", "no port", "127.0.0.1:$PORT"].iter().for_each(|fix| has(&details, fix));
    lacks(details, KEY);
}
