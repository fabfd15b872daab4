//! Toolchains, set-up layers, and the hosts that set-up may reach.

use axum::Router;
use axum::routing::get;

use crate::script::*;
use crate::world::{World, has, lacks};

#[test]
fn set_up_runs_once_for_each_lock_file_and_never_shadows_a_commit() {
    let world = World::new();
    world.git("echo deps/ > .gitignore; echo one > deps.lock; echo old > source; git add -A; git commit -qm lock");
    world.write("tools/bin/install-deps", "#!/bin/sh\nmkdir -p deps; cat deps.lock | tee deps/installed ~/cached; cp source deps/built; echo spoilt | tee greet stray");
    world.git("chmod +x ../tools/bin/install-deps");
    let set_ups = |key: &str, build: &str, check: &str| {
        let nodes = format!(
            "build = {{ kind = 'command', run = '{build}; echo x > new', gives = ['build_result'] }}{DELIVERY}"
        );
        world.write("g.toml", crate::world::graph(&nodes));
        let check = format!("set -ex; test ! -e stray; grep hello greet; {check}");
        let arguments = [
            "run",
            "g.toml",
            "--repo",
            "repo",
            "--key",
            key,
            "--toolchain",
            "tools",
            "--setup",
            "install-deps",
            "--check",
            &check,
        ];
        world.call(&arguments).exits(0).err.matches("running set-up").count()
    };
    assert_eq!(
        set_ups("first", "echo tampered | tee deps/installed ~/cached", "grep one deps/installed; grep one ~/cached"),
        1
    );
    assert_eq!(set_ups("relocked", "echo two > deps.lock", "grep two deps/installed"), 1);
    world.git("echo new > source; git commit -qam source");
    assert_eq!(set_ups("later", "true", "grep one deps/installed; grep new source; test source -nt deps/built"), 0);
    assert_eq!(world.git("git ls-tree --name-only nachtwerk/first"), ".gitignore\ndeps.lock\ngreet\nnew\nsource");
}

#[test]
fn a_set_up_that_fails_is_the_operators_problem_on_base_and_the_builders_after() {
    let nodes =
        format!("build = {{ kind = 'command', run = 'echo broken > deps.lock', gives = ['build_result'] }}{DELIVERY}");
    let question =
        |setup| World::new().run(&nodes, &["--setup", setup, "--check", "true"]).exits(3).json()["question"].take();
    let on_base = question("echo no-such-package; false");
    assert_eq!(on_base["problem"], "environment");
    has(&on_base["detail"], "no-such-package");
    let on_commit = question("test ! -e deps.lock");
    assert_eq!((on_commit["problem"].as_str(), on_commit["node"].as_str()), (Some("code"), Some("accept")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs curl; tests/run installs it"]
async fn only_set_up_reaches_the_registry_and_only_that() {
    let serve = async |text: &'static str| {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, Router::new().route("/", get(text))).into_future());
        address
    };
    let (registry, other) = (serve("from-registry ").await, serve("from-elsewhere ").await);
    let world = World::new();
    // Loopback is the sandbox's own unless curl is told otherwise. `-p` tunnels, as HTTPS does.
    let fetch = format!("for way in -p ''; do curl -sf --noproxy '' $way http://{registry}/ http://{other}/; done");
    let look = format!("a = {{ kind = 'command', run = '''cat ~/got; echo later:; {fetch}; true''' }}");
    world.project(&look, &format!("setup = '''{fetch} > ~/got; true'''\nsetup_hosts = ['{registry}']"));
    world.night();
    let log = world.ok("logs p-hello --json").json()["steps"][0]["log"].take();
    assert_eq!(log, "from-registry from-registry later:\n");
    lacks(log, "elsewhere");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_set_up_in_mid_run_does_not_make_the_builders_files_look_old() {
    let mut world = World::new();
    let provider = world.model(vec![rule("", [shell("touch other"), done()])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    let nodes =
        [&COMMAND_BUILDER.replace("build =", "first ="), &BUILDER.replace("'spec'", "'first.build_result'"), DELIVERY]
            .concat();
    let settings = "setup = 'touch ~/built'\nchecks = ['test ! ~/built -nt greet']";
    world.project(&nodes, settings);
    world.ok("submit hello.md --now");
    let mut daemon = world.start("daemon");
    provider.until(|model| !model.requests.is_empty()).await;
    world.project(&nodes, &format!("{settings}\nenv.CHANGED = 'yes'"));
    provider.change(|model| model.hold = None);
    daemon.until("p-hello: accept passed");
}

#[test]
#[ignore = "needs curl; tests/run installs it"]
fn h8_a_registry_that_is_down_uses_no_round() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (world, registry) = (World::new(), socket.local_addr().unwrap());
    let nodes = format!("build = {{ kind = 'command', run = 'touch deps.lock', gives = ['build_result'] }}{DELIVERY}");
    world.project(&nodes, &format!("setup = '''test ! -e deps.lock || curl -f --noproxy '' {registry}/'''\nsetup_hosts = ['{registry}']\nchecks = ['true']"));
    assert_eq!(world.night()["question"]["problem"], "environment");
    assert_eq!(world.steps("p-hello")[1..], ["accept fault"; 5]);
}
