//! What the daemon costs: time for each sandboxed step that commits, and memory and CPU while idle.
//!
//! `cargo bench` runs it on a release build. Every figure comes from the real binary with default settings, beside
//! plain git doing the same commits in the same run. With `NACHTWERK_TEST_POSTGRES` set, Postgres is measured too.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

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

fn main() {
    let sizes: Vec<_> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    let postgres = std::env::var("NACHTWERK_TEST_POSTGRES")
        .ok()
        .map(|server| ("Postgres", format!("database = '{server}/postgres'")));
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
        for (database, settings) in [("SQLite", String::new())].into_iter().chain(postgres.clone()) {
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
