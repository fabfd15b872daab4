//! Large inputs, each beside a tenth of it, so that whatever grows faster than its input shows.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use crate::steps::{chain, specs};
use crate::{BINARY, prepare, sealed, time};

type Times = Vec<(&'static str, f64)>;

fn call(folder: &Path, line: &str) -> f64 {
    time(sealed(BINARY, folder).args(line.split(' ')))
}

fn graph(folder: &Path, nodes: &str) {
    fs::write(folder.join("g.toml"), format!("format = 1\nname = 'bench'\ntakes = ['spec']\n[nodes]\n{nodes}"))
        .unwrap();
    fs::write(folder.join("s.md"), "## Acceptance criteria\n- It holds.").unwrap();
}

/// With one commit of history for every ten files.
fn files(folder: &Path, count: usize) -> Times {
    prepare(folder, count);
    let mut import =
        sealed("git", folder).args(["-C", "repo", "fast-import", "--quiet"]).stdin(Stdio::piped()).spawn().unwrap();
    let commit = |n: usize| {
        let parent = if n == 0 { "from refs/heads/main^0\n" } else { "" };
        format!(
            "commit refs/heads/main\ncommitter B <b@example.invalid> {n} +0000\ndata 0\n{parent}M 644 inline d0/history\ndata 8\n{n:08}\n"
        )
    };
    import.stdin.take().unwrap().write_all((0..count / 10).map(commit).collect::<String>().as_bytes()).unwrap();
    assert!(import.wait().unwrap().success());
    chain(folder, 7);
    let factory = format!("run factory --simulate --repo repo --check true --spec {}", specs(folder, 1)[0]);
    let (first, later) = (call(folder, "run 7.toml --repo repo"), call(folder, "run 7.toml --repo repo"));
    call(folder, &factory);
    vec![
        ("first `run` of 7 nodes", first),
        ("a later one", later),
        ("the factory graph", call(folder, &factory)),
        ("`init`", call(folder, "init repo")),
    ]
}

fn diff(folder: &Path, count: usize) -> Times {
    prepare(folder, count);
    graph(folder, "build = { kind = 'command', run = 'for f in d*/*; do echo more >> $f; done', gives = ['build_result'] }
        accept = { kind = 'verify', takes = ['spec', 'build.build_result'] }
        review = { kind = 'agent', role = 'reviewer', prompt = 's.md', takes = ['build.build_result'], gives = ['review'] }
        out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report', 'review.review'] }");
    vec![(
        "building, verifying, reviewing and delivering",
        call(folder, "run g.toml --simulate --repo repo --check true --spec s.md"),
    )]
}

fn criteria(folder: &Path, count: usize) -> Times {
    prepare(folder, 20);
    let list: String = (0..count).map(|n| format!("- AC-{n}: Order {n} can be exported.\n")).collect();
    fs::write(folder.join("s.md"), format!("## Acceptance criteria\n{list}")).unwrap();
    let run = call(folder, "run factory --simulate --repo repo --check true --spec s.md --key k");
    vec![
        ("`spec show`", call(folder, "spec show s.md")),
        ("the factory graph, with a holdout each", run),
        ("`show --report`", call(folder, "show k --report")),
    ]
}

fn queued(folder: &Path, count: usize) -> Times {
    prepare(folder, 20);
    fs::write(
        folder.join("home/projects/bench.toml"),
        "repository = '../../repo'\ngraph = '../../1.toml'\ntakt = '0 0 29 2 *'",
    )
    .unwrap();
    let names = specs(folder, count + 1);
    let all = names[1..].chunks(5000).map(|names| time(sealed(BINARY, folder).arg("submit").args(names))).sum();
    let one = call(folder, &format!("submit --now {}", names[0]));
    let (show, status) = (call(folder, &format!("show bench-{}", &names[1][..12])), call(folder, "status"));
    vec![
        ("`submit` of all", all),
        ("of one more", one),
        ("`show`", show),
        ("`status`", status),
        ("`daemon --once`", call(folder, "daemon --once")),
        ("`db backup`", call(folder, "db backup b.db")),
    ]
}

fn nodes(folder: &Path, count: usize) -> Times {
    prepare(folder, 20);
    chain(folder, count);
    let (check, run) = (
        call(folder, &format!("graph check {count}.toml")),
        call(folder, &format!("run {count}.toml --repo repo --key k")),
    );
    vec![
        ("`graph check`", check),
        ("`run`", run),
        ("`show`", call(folder, "show k")),
        ("`logs`", call(folder, "logs k")),
    ]
}

fn megabytes(folder: &Path, count: usize) -> Times {
    prepare(folder, 20);
    graph(folder, "build = { kind = 'agent', role = 'builder', prompt = 's.md', gives = ['build_result'] }");
    let turns = format!(
        "{{ tool = 'Bash', arguments.command = 'touch new; yes | head -c {count}000000' }}, {{ tool = 'submit' }}"
    );
    fs::write(folder.join("loud.toml"), format!("rules = [{{ when = [], turns = [{turns}] }}]")).unwrap();
    vec![("`run`", call(folder, "run g.toml --simulate --scenario loud.toml --repo repo --spec s.md"))]
}

pub fn measure() {
    type Measure = fn(&Path, usize) -> Times;
    let inputs: [(_, _, Measure); 6] = [
        (200_000, "files", files),
        (5000, "changed files", diff),
        (500, "criteria", criteria),
        (100_000, "queued features", queued),
        (2000, "nodes", nodes),
        (1000, "MB from an agent", megabytes),
    ];
    println!("\n| Input | What is timed | A tenth of it | All of it | Growth |\n|---|---|--:|--:|--:|");
    for (size, unit, measure) in inputs {
        let [small, large] = [size / 10, size].map(|size| measure(tempfile::tempdir().unwrap().path(), size));
        for ((what, small), (_, large)) in small.into_iter().zip(large) {
            println!("| {size} {unit} | {what} | {small:.0} ms | {large:.0} ms | {:.1}x |", large / small);
        }
    }
}
