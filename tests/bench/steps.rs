//! Sandboxed steps through the real binary: commits beside plain git, the factory graph on an instant simulated model,
//! and what waiting costs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nachtwerk_sim::model::{self, Rule, Turn};

use crate::{BINARY, Row, mebibytes, median, prepare, sealed, time};

const IDLE: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 20;
const AGENTS: usize = 200;

fn edit(node: usize) -> String {
    format!("echo {node} >> d0/f{}", node % 20)
}

/// Writes `<nodes>.toml`, a line of commands that each commit a change.
pub fn chain(folder: &Path, nodes: usize) {
    let node = |n: usize| {
        let takes = if n == 0 { String::new() } else { format!("'n{}.build_result'", n - 1) };
        format!("n{n} = {{ kind = 'command', run = '{}', takes = [{takes}], gives = ['build_result'] }}\n", edit(n))
    };
    let graph = format!("format = 1\nname = 'bench'\n[nodes]\n{}", (0..nodes).map(node).collect::<String>());
    fs::write(folder.join(format!("{nodes}.toml")), graph).unwrap();
}

pub fn specs(folder: &Path, count: usize) -> Vec<String> {
    let names = Vec::from_iter((0..count).map(|_| format!("{}.md", nachtwerk_workspace::random_hex(6))));
    names.iter().for_each(|name| fs::write(folder.join(name), "## Acceptance criteria\n- It is quick.").unwrap());
    names
}

/// With no sandbox, and no flush to disk. `at_once` runs side by side.
fn plain_git(folder: &Path, nodes: usize, at_once: usize) -> f64 {
    let commits: String =
        (0..nodes).map(|n| format!("sh -c '{}'; git add -A; git commit -qm step;", edit(n))).collect();
    let name = nachtwerk_workspace::random_hex(4);
    let one = |n| format!("(git -C repo worktree add -q --detach ../w{name}-{n}; cd w{name}-{n}; {commits}) &");
    let taken = time(sealed("sh", folder).args(["-ec", &((0..at_once).map(one).collect::<String>() + "wait")]));
    time(sealed("sh", folder).args(["-ec", "rm -rf w*; git -C repo worktree prune; sync"]));
    taken
}

/// The floor: the nodes' commands alone, each in fresh namespaces, with no files of their own and no commit.
fn namespaces(folder: &Path, nodes: usize, at_once: usize) -> f64 {
    let one = format!("(for n in $(seq {nodes}); do unshare -Urnmipuf sh -c 'echo >> floor'; done) &");
    median(|_| time(sealed("sh", folder).args(["-ec", &(one.repeat(at_once) + "wait")])))
}

/// Until it has logged `count` lines that end with `end`. Returns the milliseconds, and its peak memory.
fn daemon_until(command: &mut Command, end: &str, count: usize) -> (f64, f64) {
    let (started, mut daemon) = (Instant::now(), command.arg("daemon").spawn().unwrap());
    let lines = BufReader::new(daemon.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.filter(|line| line.ends_with(end)).take(count).count(), count);
    let figures = (started.elapsed().as_secs_f64() * 1000.0, mebibytes(&daemon, "VmHWM"));
    daemon.kill().and_then(|()| daemon.wait()).map(|_| figures).unwrap()
}

/// Resident MiB, the anonymous ones among them, and the share of one core in percent, after the daemon has run one feature.
pub fn idle(database: &Option<String>) -> [f64; 3] {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    prepare(folder, 20);
    fs::write(
        folder.join("home/nachtwerk.toml"),
        database.iter().map(|it| format!("database = '{it}'")).collect::<String>(),
    )
    .unwrap();
    time(sealed(BINARY, folder).args(["submit", "--now"]).args(specs(folder, 1)));
    let mut daemon = sealed(BINARY, folder).arg("daemon").spawn().unwrap();
    assert!(BufReader::new(daemon.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with(": done")));
    // Each thread's time on a core, in nanoseconds.
    let used = || {
        let threads = fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap().flatten();
        threads
            .filter_map(|it| {
                fs::read_to_string(it.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
            })
            .sum::<f64>()
    };
    std::thread::sleep(IDLE + Duration::from_secs(2));
    let before = used();
    std::thread::sleep(IDLE);
    let figures = [
        mebibytes(&daemon, "VmRSS"),
        mebibytes(&daemon, "RssAnon"),
        (used() - before) / IDLE.as_nanos() as f64 * 100.0,
    ];
    daemon.kill().and_then(|()| daemon.wait()).map(|_| figures).unwrap()
}

pub fn measure() {
    for files in [20_000, 20] {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path();
        prepare(folder, files);
        [7, 100].into_iter().for_each(|nodes| chain(folder, nodes));
        let run = |nodes: usize| time(sealed(BINARY, folder).args(["run", &format!("{nodes}.toml"), "--repo", "repo"]));
        let beside_git = |name: String, [ours, git, floor]: [f64; 3], target| {
            Row { beside: Some(("plain git", git)), floor: Some(floor), ..Row::new(name, ours, "ms", target) }.print()
        };
        if files == 20 {
            run(1);
            for nodes in [7, 100] {
                let all =
                    [median(|_| run(nodes)), median(|_| plain_git(folder, nodes, 1)), namespaces(folder, nodes, 1)];
                beside_git(
                    format!("`run` of {nodes} nodes that commit, 20 files: each node"),
                    all.map(|all| all / nodes as f64),
                    "15 ms",
                );
            }
            continue;
        }
        let (first, git, floor) = (run(7), median(|_| plain_git(folder, 7, 1)), namespaces(folder, 7, 1));
        beside_git("`run` of 7 nodes that commit, 20,000 files".into(), [median(|_| run(7)), git, floor], "10x");
        beside_git("The same as the first run".into(), [first, git, floor], "");
        fs::copy(folder.join("7.toml"), folder.join("1.toml")).unwrap();
        fs::write(folder.join("home/nachtwerk.toml"), format!("concurrency = {AT_ONCE}")).unwrap();
        time(sealed(BINARY, folder).args(["submit", "--now"]).args(specs(folder, AT_ONCE)));
        let (ours, memory) = daemon_until(&mut sealed(BINARY, folder), ": done", AT_ONCE);
        beside_git(
            format!("20 such runs at once, with a daemon of {memory:.0} MiB"),
            [ours, plain_git(folder, 7, AT_ONCE), namespaces(folder, 7, AT_ONCE)],
            "10x, 100 MiB",
        );
    }
    factory();
    waiting();
}

fn factory() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    prepare(folder, 20);
    let spec = specs(folder, 1).remove(0);
    let taken = median(|_| {
        time(sealed(BINARY, folder).args([
            "run",
            "factory",
            "--simulate",
            "--repo",
            "repo",
            "--check",
            "true",
            "--spec",
            &spec,
        ]))
    });
    let journal = fs::read_to_string(folder.join("home/state/simulation/journal.jsonl")).unwrap();
    let calls: Vec<serde_json::Value> = journal.lines().map(|line| line.parse().unwrap()).collect();
    let tokens = calls.iter().map(|call| call["body"]["input"].as_f64().unwrap()).sum::<f64>();
    // A request begins with the one before it in its conversation, which a provider can serve from its cache.
    let repeated = calls
        .windows(2)
        .filter(|pair| pair[1]["body"]["turn"] != 0)
        .map(|pair| pair[0]["body"]["input"].as_f64().unwrap());
    let cached = repeated.sum::<f64>() / tokens * 100.0;
    let (calls, size) = (calls.len() / crate::REPEATS, tokens * 4.0 / 1000.0 / crate::REPEATS as f64);
    Row::new(
        format!("The factory graph on an instant simulated model: {calls} calls, {size:.0} kB of requests, {cached:.0}% of it repeated"),
        taken,
        "ms",
        "1,000 ms",
    )
    .print();
}

#[tokio::main]
async fn waiting() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    prepare(folder, 20);
    let provider =
        model::start("simulated-key", vec![Rule { when: Vec::new(), turns: vec![Turn::default()] }]).await.unwrap();
    provider.change(|model| model.hold = Some(String::new()));
    let graph = "format = 1\nname = 'bench'\nnodes.a = { kind = 'agent', role = 'builder', prompt = 'p.md', gives = ['build_result'] }";
    for (name, text) in [
        ("1.toml", graph),
        ("p.md", include_str!("../../graphs/prompts/build.md")),
        ("home/nachtwerk.toml", &format!("concurrency = {AGENTS}")),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    let mut daemon = sealed(BINARY, folder);
    let mut daemon = daemon
        .arg("daemon")
        .envs([("ANTHROPIC_API_KEY", "simulated-key"), ("ANTHROPIC_BASE_URL", &provider.url)])
        .spawn()
        .unwrap();
    let mut memory = Vec::new();
    for (more, all) in [(1, 1), (AGENTS - 1, AGENTS)] {
        time(sealed(BINARY, folder).args(["submit", "--now"]).args(specs(folder, more)));
        provider.until(|model| model.requests.len() == all).await;
        memory.push(mebibytes(&daemon, "VmRSS"));
    }
    daemon.kill().and_then(|()| daemon.wait()).unwrap();
    let each = (memory[1] - memory[0]) / (AGENTS - 1) as f64;
    Row::new("200 agents that wait for a simulated model: each in the daemon".into(), each, "MiB", "1 MiB").print();
}
