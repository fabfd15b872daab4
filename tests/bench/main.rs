//! The benchmark behind docs/performance.md. `tests/bench/run` starts it, with Postgres and the peers.

mod agents;
mod control;
mod engine;
mod projects;
mod steps;
mod verification;
mod wide;

use std::fs;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Instant;

use nachtwerk_workspace::tether;
use sqlx::Connection;

const BINARY: &str = env!("CARGO_BIN_EXE_nachtwerk");
const REPEATS: usize = 5;

/// A line of the main table. Less is better.
struct Row {
    name: String,
    ours: f64,
    unit: &'static str,
    target: &'static str,
    beside: Option<(&'static str, f64)>,
    floor: Option<f64>,
}

impl Row {
    fn new(name: String, ours: f64, unit: &'static str, target: &'static str) -> Self {
        Self { name, ours, unit, target, beside: None, floor: None }
    }

    fn print(&self) {
        let show =
            |figure: f64| format!("{figure:.*} {}", (2.0 - figure.log10().floor()).clamp(0.0, 2.0) as usize, self.unit);
        let beside = self.beside.map(|(name, figure)| format!("{name} {} | {:.1}x", show(figure), figure / self.ours));
        let (floor, beside) = (self.floor.map(show).unwrap_or_default(), beside.unwrap_or(" |".into()));
        println!("| {} | {} | {floor} | {beside} | {} |", self.name, show(self.ours), self.target);
    }
}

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

/// Such as `VmRSS`.
fn mebibytes(process: &Child, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// A repository, and the project `bench` with the graph `1.toml`.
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
    steps::chain(folder, 1);
    fs::create_dir_all(folder.join("home/projects")).unwrap();
    fs::write(folder.join("home/projects/bench.toml"), "repository = '../../repo'\ngraph = '../../1.toml'").unwrap();
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().collect();
    match arguments.get(1).map_or("", String::as_str) {
        // The engine runs git through its own program.
        tether::GIT => return tether::run(&Vec::from_iter(std::env::args_os().skip(2))).unwrap(),
        engine::CHILD => {
            engine::child(arguments[2].parse().unwrap(), arguments[3].parse().unwrap(), arguments[4] == "true")
        }
        _ => {
            let parts: [(_, fn()); 7] = [
                ("engine", engine::measure),
                ("steps", steps::measure),
                ("wide", wide::measure),
                ("control", control::measure),
                ("verification", verification::measure),
                ("agents", agents::measure),
                ("projects", projects::measure),
            ];
            let is_named = |name: &str| arguments.iter().any(|argument| argument == name);
            let wants_all = !parts.iter().any(|(name, _)| is_named(name));
            println!("| Workload | Nachtwerk | Floor | Beside it | Ratio | Target |\n|---|--:|--:|--:|--:|--:|");
            parts.iter().filter(|(name, _)| wants_all || is_named(name)).for_each(|(_, measure)| measure());
        }
    }
    ExitCode::SUCCESS
}

/// Each one's name, and for Postgres the address of a fresh database.
#[tokio::main]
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
