//! What new users do on their first day.

use crate::script::*;
use crate::world::{SPEC, World, eventually, has};

#[test]
fn checking_a_result_out_neither_merges_it_nor_makes_it_the_base() {
    let world = World::new();
    world.project(&[COMMAND_BUILDER, DELIVERY].concat(), "checks = ['true']");
    world.night();
    world.git("git checkout -q nachtwerk/p-hello");
    world.write("next.md", SPEC);
    world.ok("submit next.md --now");
    world.ok("daemon --once");
    assert_eq!(world.features(), ["p-hello delivered", "p-next delivered"]);
    assert_eq!(world.git("git rev-parse nachtwerk/p-next^"), world.git("git rev-parse main"));

    has(world.ok("init repo").out, "base = \"main\"");
    world.git("git branch -m main trunk");
    has(world.ok("init repo --force").out, "base = \"trunk\"");
}

#[test]
fn a_working_copys_base_is_never_guessed() {
    let world = World::new();
    world.project(COMMAND_BUILDER, "");
    world.git("git branch -m main trunk; git branch other; git clone -q -b other . ../clone");
    has(world.call(&["init", "repo"]).exits(2).err, "unclear which branch");
    has(world.call(&["submit", "hello.md"]).exits(2).err, "name it as `base`");
    has(world.call(&["init", "clone"]).err, "has no branch `trunk`");
}

#[test]
fn each_slip_is_named_with_its_fix() {
    let world = World::new();
    has(world.call(&["init", "nowhere"]).exits(2).err, "there is no folder");
    has(world.call(&["init", "home"]).exits(2).err, "is not the top folder of a git repository");
    for (slip, advice) in [
        ("chekcs = []", "did you mean `checks`?"),
        ("budget = 5", "expected a table"),
        ("services = [{ name = 'a', run = 'a', port = 70000 }]", "a whole number up to 65535"),
        ("budget.max_cost = '$5'", "expected a number"),
    ] {
        world.project(COMMAND_BUILDER, slip);
        has(world.ok("status").err, advice);
    }
    world.project(COMMAND_BUILDER, "folder = 'nope'\nclient = 'Acme'");
    let examined = world.call(&["doctor"]).exits(1).out;
    has(&examined, "the base branch has no folder `nope`");
    has(&examined, "add `checks`");
    has(world.ok("submit hello.md").err, "No daemon is running");

    world.configure("clients.Acne.max_cost = 1.0");
    has(world.call(&["submit", "hello.md"]).exits(2).err, "did you mean `Acme`?");
    world.write("home/projects/other.toml", "repository = '../../repo'\nclient = 'acne'");
    world.ok("submit hello.md -p p");
}

#[test]
fn a_report_says_so_if_no_check_was_run() {
    let world = World::new();
    world.ok("run factory --simulate --repo repo --spec hello.md --key f");
    has(world.ok("show f --report").out, "own tests were not run");
}

#[test]
fn after_a_second_daemon_has_gone_links_lead_to_the_first() {
    let world = World::new();
    world.configure("lease = '2s'");
    let mut first = world.start("daemon");
    let own = first.link().split("/signin").next().unwrap().to_owned();
    assert!(!world.start("daemon").link().starts_with(&own));
    eventually("a link to the first", || world.ok("token link").out.starts_with(&own));
}
