//! Bad input gets exit code 2 and a message with the place and the fix, and changes nothing.

use serde_json::json;

use crate::script::{BUILDER, COMMAND_BUILDER, DELIVERY};
use crate::world::{SPEC, World, graph, has, lacks};

#[track_caller]
fn refused(world: &World, line: &str, parts: &[&str]) -> String {
    let listing = || world.git("find .. -newer ../hello.md -not -path '../repo/*' | sort");
    let before = listing();
    let ran = world.call(&line.split(' ').collect::<Vec<_>>()).exits(2);
    parts.iter().for_each(|part| has(&ran.err, part));
    assert_eq!((listing(), ran.out.as_str()), (before, ""));
    ran.err
}

#[test]
fn a_broken_graph_shows_every_fault_at_its_line() {
    let world = World::new();
    world.write("g.toml", graph("a = { kind = 'comand' }\nb = { kind = 'agent', role = 'reviewer', prompt = 'p.md', gives = ['build_result'] }"));
    for line in ["graph check g.toml", "run g.toml --repo repo"] {
        refused(&world, line, &["g.toml:5:", "did you mean `command`?", "g.toml:6:", "whoever judges cannot build"]);
    }
    let faults = world.call(&["graph", "check", "g.toml", "--json"]).exits(2).json()["faults"].take();
    assert_eq!((&faults[0]["line"], &faults[1]["proof"]), (&json!(5), &json!(2)));
    world.write("g.toml", "format = 1\nname = ");
    refused(&world, "graph check g.toml", &["g.toml:2:"]);
    refused(&world, "graph check factroy", &["did you mean `factory`?"]);
}

#[test]
fn a_run_that_cannot_succeed_does_not_start() {
    let world = World::new();
    world.write("g.toml", graph(&[COMMAND_BUILDER, DELIVERY].concat()));
    world.write("agent.toml", graph(BUILDER));
    world.write("wish.md", "# Make it nice");
    world.write("latin.md", b"## Akzeptanzkriterien\n- gr\xfcn");
    world.write("tools/.ssh/key", "token");
    for (line, part) in [
        ("run g.toml --check true --repo nowhere", "Check the repository's address"),
        ("run g.toml --check true --repo repo --base gone", "no branch `gone`"),
        ("run g.toml --repo repo", "nothing to verify"),
        ("run g.toml --check true --repo repo --key a..b", "part of a branch name"),
        ("run g.toml --check true --repo repo --toolchain tools", "holds `.ssh`"),
        ("run g.toml --check true --repo repo --toolchain .", "would show sandboxes"),
        ("run agent.toml --repo repo", "give one with --spec"),
        ("run agent.toml --repo repo --spec wish.md", "wish.md: it has no criteria"),
        ("run agent.toml --repo repo --spec hello.md", "set ANTHROPIC_API_KEY"),
        ("run agent.toml --repo repo --spec hello.md --model gpt-5", "OPENAI_API_KEY is not set"),
        ("spec show latin.md", "save it as UTF-8"),
        ("spec show none.md", "no such file"),
        ("takt next 0", "five fields"),
    ] {
        refused(&world, line, &[part]);
    }
}

#[test]
fn a_key_resumes_only_its_own_run() {
    let world = World::new();
    world.run(COMMAND_BUILDER, &[]).exits(0);
    world.write("hello.md", SPEC.replace("hello", "hi"));
    has(world.run(COMMAND_BUILDER, &[]).exits(2).err, "another spec");
}

#[test]
fn a_broken_configuration_names_its_line_and_quotes_no_secret() {
    let world = World::new();
    refused(&world, "submit hello.md", &["no project yet"]);
    for (settings, part) in
        [("chekcs = []", "p.toml:4: unknown field `chekcs`"), ("timezone = 'Mars'", "p.toml:4: there is no time zone")]
    {
        world.project(COMMAND_BUILDER, settings);
        refused(&world, "submit hello.md", &[part]);
        refused(&world, "daemon", &[part]);
    }
    world.project(COMMAND_BUILDER, "");
    refused(&world, "submit hello.md none.md", &["none.md"]);
    world.configure("[providers.anthropic]\nkey = 'sk-pasted'");
    lacks(refused(&world, "status", &["nachtwerk.toml:4:", "env:VARIABLE"]), "sk-pasted");

    // Bound but not listening, so the port is ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    world.configure(&format!("database = 'postgres://me:hunter2@{address}/db'"));
    lacks(
        refused(&world, "submit hello.md", &[&format!("{address}/db"), "refused", "`database` in nachtwerk.toml"]),
        "hunter2",
    );
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let world = World::new();
    world.project("a = { kind = 'command', run = '''\ntrue\ntest -e greet\n''' }", "");
    for file in ["hello.md", "g.toml", "home/nachtwerk.toml", "home/projects/p.toml"] {
        world.write(
            file,
            format!("\u{feff}{}", std::fs::read_to_string(world.path(file)).unwrap().replace('\n', "\r\n")),
        );
    }
    let feature = world.night();
    assert_eq!((&feature["status"], &feature["title"]), (&json!("done"), &json!("Greet by name")));
}
