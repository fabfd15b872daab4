//! What a command in the sandbox can and cannot do, as root and as an ordinary user.

use std::os::unix::process::CommandExt;

use crate::script::DELIVERY;
use crate::world::{BINARY, Ran, World, graph, has, is_running};

const NOBODY: u32 = 65534;

fn confined(world: &World, run: impl Fn(&[&str]) -> Ran) {
    let marker = format!("sleep 9{}", u32::from_str_radix(&nachtwerk_workspace::random_hex(3), 16).unwrap());
    let script = format!(
        r#"
        must() {{ "$@" >/dev/null 2>&1 || {{ echo "failed: $*"; exit 1; }}; }}
        never() {{ "$@" >/dev/null 2>&1 && {{ echo "worked: $*"; exit 1; }}; }}
        must test "$(id -u) $PWD" = "1000 /project"
        must grep -E "CapEff:.0+$" /proc/self/status
        must test "$(grep -c : /proc/net/dev)" = 1
        must cat $NACHTWERK_IN/spec.md
        never test -e "{outside}"
        never test -e /etc/shadow
        never printenv DAEMONS_OWN
        never cat /proc/1/environ
        never touch $NACHTWERK_IN/spec.md
        never test -w /usr/bin
        never test -w /proc/sys/kernel/core_pattern
        never test -w /nachtwerk/bin/nachtwerk
        never chmod "$(stat -c %a /dev/null)" /dev/null
        setsid {marker} >/dev/null &
        mkdir -p locked/deep; echo kept > locked/deep/file; chmod 0 locked/deep/file locked/deep locked
        ln -s "{outside}" link"#,
        outside = world.path("hello.md").display()
    );
    world.write(
        "g.toml",
        graph(&format!(
            "build = {{ kind = 'command', takes = ['spec'], gives = ['build_result'], run = '''{script}''' }}{DELIVERY}"
        )),
    );
    run(&[
        "run",
        "g.toml",
        "--repo",
        "repo",
        "--spec",
        "hello.md",
        "--key",
        "f",
        "--check",
        "grep kept locked/deep/file",
    ])
    .exits(0);
    assert!(!is_running(&marker));
    has(world.git("git -c safe.directory='*' show nachtwerk/f:link"), "hello.md");
    assert_eq!(std::fs::read_dir(world.path("home/cache/work")).unwrap().count(), 0);
}

#[test]
fn a_command_is_confined_and_leaves_nothing_behind() {
    let mut world = World::new();
    world.env.push(("DAEMONS_OWN".into(), "secret".into()));
    confined(&world, |arguments| world.call(arguments));
}

/// Under root, this changes to `nobody`. Anyone else is an ordinary user already.
#[test]
fn the_same_holds_for_an_ordinary_user_and_the_demo_runs() {
    let world = World::new();
    let is_root = rustix::process::geteuid().is_root();
    // That user may not be able to reach the build folder.
    world.git(&format!(
        "cp '{BINARY}' ../nachtwerk; {}",
        if is_root { format!("chown -R {NOBODY} ..") } else { String::new() }
    ));
    let run = |arguments: &[&str]| {
        let mut command = world.sealed(world.path("nachtwerk"));
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        Ran::of(command.args(arguments))
    };
    confined(&world, run);
    run(&["demo", "--dir", "night"]).exits(0);
}

#[test]
fn where_sandboxes_cannot_be_made_nothing_runs() {
    // Inside a sandbox is such a place.
    let inner = r#"printf 'format = 1\nname = "g"\n[nodes.a]\nkind = "command"\nrun = "true"' > /tmp/g.toml; nachtwerk run /tmp/g.toml --repo .; echo "exit $?"; nachtwerk status"#;
    let world = World::new();
    world.run(&format!("a = {{ kind = 'command', run = '''{inner}''' }}"), &[]).exits(0);
    for part in ["the sandbox failed", "unprivileged user namespaces", "exit 1", "no features yet"] {
        has(world.ok("logs f").out, part);
    }
}

#[test]
fn a_link_among_the_outputs_is_not_followed() {
    let world = World::new();
    let link = format!("ln -s \"{}\" $NACHTWERK_OUT/note.md", world.path("hello.md").display());
    let ran = world.run(&format!("a = {{ kind = 'command', run = '{link}', gives = ['note'] }}"), &[]).exits(3);
    has(&ran.json()["question"]["detail"], "it is a link");
}

#[test]
fn endless_output_is_cut_and_a_timeout_is_a_failure() {
    let world = World::new();
    let ran = world
        .run(r#"a = { kind = 'command', timeout = '1s', run = 'printf "\033[2Jfirst\0\377"; yes' }"#, &[])
        .exits(3);
    has(&ran.json()["question"]["detail"], "ran out of time");
    let log = world.ok("logs f").out;
    assert!(log.len() < 600_000 && log.contains("first") && log.contains("left out") && !log.contains('\x1b'));
}
