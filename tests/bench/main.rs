//! What the daemon costs: time for each sandboxed step that commits, memory and CPU while idle, verification,
//! agents, real projects, and the control room.
//!
//! `cargo bench` runs it on a release build. Every figure comes from the real binary with default settings, beside
//! plain git doing the same commits in the same run. With `NACHTWERK_TEST_POSTGRES` set, Postgres is measured too.

mod agents;
mod control;
mod projects;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sqlx::Connection;

const BINARY: &str = env!("CARGO_BIN_EXE_nachtwerk");
const NODES: usize = 40;
const REPEATS: usize = 5;
const IDLE: Duration = Duration::from_secs(10);

fn sealed(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("HOME", folder)
        .current_dir(folder);
    command.env("NACHTWERK_HOME", folder.join("home")).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// In milliseconds.
fn time(command: &mut Command) -> f64 {
    let start = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    start.elapsed().as_secs_f64() * 1000.0
}

fn median(measure: impl FnMut(usize) -> f64) -> f64 {
    let mut times: Vec<_> = (0..REPEATS).map(measure).collect();
    times.sort_by(f64::total_cmp);
    times[REPEATS / 2]
}

fn edit(node: usize) -> String {
    format!("echo {node} >> d0/f{}", node % 20)
}

fn prepare(folder: &Path, files: usize) {
    for file in 0..files {
        let inner = folder.join(format!("repo/d{}", file / 100));
        fs::create_dir_all(&inner).unwrap();
        fs::write(inner.join(format!("f{}", file % 100)), format!("file {file}\n").repeat(40)).unwrap();
    }
    fs::write(folder.join(".gitconfig"), "[user]\nname = Bench\nemail = bench@example.invalid\n[gc]\nauto = 0\n")
        .unwrap();
    time(
        sealed("sh", folder)
            .args(["-ec", "cd repo; git init -qb main; git add -A; git commit -qm base; git repack -adq; sync"]),
    );
    for nodes in [1, 1 + NODES] {
        let node = |n: usize| {
            let takes = if n == 0 { String::new() } else { format!("'n{}.build_result'", n - 1) };
            format!("n{n} = {{ kind = 'command', run = '{}', takes = [{takes}], gives = ['build_result'] }}\n", edit(n))
        };
        let graph = format!("format = 1\nname = 'bench'\n[nodes]\n{}", (0..nodes).map(node).collect::<String>());
        fs::write(folder.join(format!("{nodes}.toml")), graph).unwrap();
    }
    fs::create_dir_all(folder.join("home/projects")).unwrap();
    fs::write(folder.join("home/projects/bench.toml"), "repository = '../../repo'\ngraph = '../../1.toml'").unwrap();
}

/// Resident MiB and the share of one core in percent, after the daemon has run one feature.
fn idle(folder: &Path, name: &str) -> (f64, f64) {
    fs::write(folder.join(format!("{name}.md")), "## Acceptance criteria\n- It is quick.").unwrap();
    time(sealed(BINARY, folder).args(["submit", "--now", &format!("{name}.md")]));
    let mut daemon = sealed(BINARY, folder).arg("daemon").spawn().unwrap();
    assert!(BufReader::new(daemon.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with(": done")));
    let read = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", daemon.id())).unwrap();
    // User and system time, in hundredths of a second.
    let ticks = || read("stat").split(' ').skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum::<f64>();
    std::thread::sleep(Duration::from_secs(1));
    let before = ticks();
    std::thread::sleep(IDLE);
    let cpu = (ticks() - before) / IDLE.as_secs_f64();
    let resident: f64 =
        read("status").split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    (resident / 1024.0, cpu)
}

/// What verification adds to each of many holdouts that do next to nothing, and how long a large report takes to read.
fn verification() {
    const HOLDOUTS: usize = 50;
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    prepare(folder, 20_000);
    // Each build differs, or its holdouts would be known from the run before.
    let graph = r#"format = 1
        name = "bench"
        takes = ["spec"]
        [nodes]
        exam = { kind = "command", takes = ["spec"], gives = ["holdout"], run = '''
            for id in $(grep -o 'AC-[0-9]*' $NACHTWERK_IN/spec.md); do
                mkdir -p $NACHTWERK_OUT/holdout/$id; printf '#!/bin/sh\nproduct cat new | grep -q yes' > $NACHTWERK_OUT/holdout/$id/test
            done''' }
        build = { kind = "command", after = ["exam"], gives = ["build_result"], run = "date +yes%s%N > new" }
        accept = { kind = "verify", takes = ["build.build_result", "exam.holdout"] }"#;
    fs::write(folder.join("verify.toml"), graph).unwrap();
    let verify = |holdouts: usize| {
        let criteria: String = (0..holdouts).map(|n| format!("- AC-{n}: It holds.\n")).collect();
        fs::write(folder.join("many.md"), format!("## Acceptance criteria\n{criteria}")).unwrap();
        let key = nachtwerk_workspace::random_hex(4);
        time(sealed(BINARY, folder).args(["run", "verify.toml", "--repo", "repo", "--spec", "many.md", "--key", &key]));
        let shown =
            sealed(BINARY, folder).args(["show", &key, "--json"]).stdout(Stdio::piped()).output().unwrap().stdout;
        serde_json::from_slice::<serde_json::Value>(&shown).unwrap()["steps"][2]["milliseconds"].as_f64().unwrap()
    };
    let each = (median(|_| verify(1 + HOLDOUTS)) - median(|_| verify(1))) / HOLDOUTS as f64;
    println!("\nEach further holdout, run twice, on 20,000 files: {each:.1} ms");

    let junit = |n| {
        format!(
            "<testcase classname=\"suite\" name=\"test_{n}\"><system-out>a line of output</system-out></testcase>\n"
        )
    };
    let go = |n| {
        format!(
            "{{\"Action\":\"pass\",\"Package\":\"example.invalid/suite\",\"Test\":\"Test{n}\",\"Elapsed\":0.01,\"Time\":\"2027-01-01\"}}\n"
        )
    };
    let tap =
        |n| format!("# Subtest: test {n}\nok {n} - test {n}\n  ---\n  duration_ms: 0.139812\n  type: 'test'\n  ...\n");
    let many = |test: fn(usize) -> String| (1..=550_000).map(test).collect::<String>();
    for (name, report) in [
        ("JUnit", format!("<testsuite>{}</testsuite>", many(junit))),
        ("TAP", many(tap) + "1..550000\n"),
        ("Go", many(go)),
    ] {
        fs::write(folder.join("report"), &report).unwrap();
        let read = median(|_| time(sealed(BINARY, folder).args(["report", "read", "report", "--exit-code", "0"])));
        println!("A {name} report of {} MB: {read:.0} ms", report.len() / 1_000_000);
    }
}

fn main() {
    let parts: [(_, fn()); 5] = [
        ("steps", steps),
        ("verification", verification),
        ("agents", agents::measure),
        ("projects", projects::measure),
        ("control", control::measure),
    ];
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let wants_all = !parts.iter().any(|(name, _)| is_named(name));
    parts.iter().filter(|(name, _)| wants_all || is_named(name)).for_each(|(_, measure)| measure());
}

/// Each one's name, and for Postgres the address of a fresh database.
async fn databases() -> Vec<(&'static str, Option<String>)> {
    sqlx::any::install_default_drivers();
    let mut all = vec![("SQLite", None)];
    if let Ok(server) = std::env::var("NACHTWERK_TEST_POSTGRES") {
        let mut connection = sqlx::AnyConnection::connect(&format!("{server}/postgres")).await.unwrap();
        for statement in ["DROP DATABASE IF EXISTS nachtwerk_bench", "CREATE DATABASE nachtwerk_bench"] {
            sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
        }
        all.push(("Postgres", Some(format!("{server}/nachtwerk_bench"))));
    }
    all
}

#[tokio::main]
async fn steps() {
    let sizes: Vec<_> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    println!(
        "| Files | Database | First run | Later run | Each further node | Plain git | Ratio | Idle memory | Idle CPU |"
    );
    println!("|--:|---|--:|--:|--:|--:|--:|--:|--:|");
    for files in if sizes.is_empty() { vec![20, 20_000] } else { sizes } {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path();
        prepare(folder, files);
        time(sealed("sh", folder).args(["-ec", "git clone -q repo plain; sync"]));
        let commits: String =
            (0..NODES).map(|n| format!("sh -c '{}'; git add -A; git commit -qm step;", edit(n))).collect();
        let git = median(|_| time(sealed("sh", folder).args(["-ec", &format!("cd plain; {commits}")]))) / NODES as f64;
        for (database, address) in databases().await {
            let settings = address.map(|it| format!("database = '{it}'")).unwrap_or_default();
            fs::write(folder.join("home/nachtwerk.toml"), settings).unwrap();
            time(sealed("sh", folder).args(["-ec", "rm -rf home/cache; sync"]));
            let run =
                |nodes: usize| time(sealed(BINARY, folder).args(["run", &format!("{nodes}.toml"), "--repo", "repo"]));
            let (first, later) = (run(1), median(|_| run(1)));
            let node = (median(|_| run(1 + NODES)) - later) / NODES as f64;
            let (memory, cpu) = idle(folder, &nachtwerk_workspace::random_hex(4));
            let ratio = git / node;
            println!(
                "| {files} | {database} | {first:.0} ms | {later:.0} ms | {node:.1} ms | {git:.1} ms | {ratio:.1}x | {memory:.1} MiB | {cpu:.1}% |"
            );
        }
    }
}
