//! The engine alone, beside its peers: the product's scheduler and store, with steps that only rotate a note of 1 KiB.
//!
//! This program starts itself for each measurement, so that each has a process of its own, as the peers' do.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nachtwerk_core::Digest;
use nachtwerk_engine::config::{Config, Home};
use nachtwerk_engine::{Factory, Order, Shift, Worker};
use nachtwerk_workspace::Site;
use serde_json::{Value, json};

use crate::{Row, databases, median, prepare, sealed, time};

pub const CHILD: &str = "__engine";
const SIZE: usize = 1024;

static STARTS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());

fn first(feature: &str) -> String {
    (0..SIZE / 64).map(|part| Digest::of(format!("{feature} {part}")).0).collect()
}

fn rotate(feature: &str, note: Option<String>) -> String {
    STARTS.lock().unwrap().push(Instant::now());
    let note = note.unwrap_or_else(|| first(feature));
    format!("{}{}", &note[1..], &note[..1])
}

/// Queues `runs` features and works until none is left. Prints the seconds from the first submission on, and the
/// milliseconds of an early and of a late step.
#[tokio::main]
pub async fn child(runs: usize, steps: usize, works: bool) {
    let config = Config::load(Home::from_environment().unwrap(), Default::default()).unwrap();
    let specs = Vec::from_iter((0..runs).map(|run| format!("specs/s{run}.md").into()));
    let orders = if runs == 0 {
        Vec::new()
    } else {
        Order::for_specs(&config, config.project(None).unwrap(), &specs).await.unwrap()
    };
    let site = Site::open(&config.home.cache).unwrap();
    let factory = Factory::open(config).await.unwrap();
    let started = Instant::now();
    let features = factory.submit(&orders, true).await.unwrap();
    if !works {
        return;
    }
    Arc::new(Worker::new(factory.clone(), site, Shift::Once).with_stand_in(rotate)).work().await;
    let seconds = started.elapsed().as_secs_f64();
    for (id, _) in features {
        let (note, shift) = (first(&id), steps % SIZE);
        let last = factory.artifact(&id, &format!("n{}.note", steps - 1)).await.unwrap();
        assert_eq!(last, format!("{}{}", &note[shift..], &note[..shift]), "a step was skipped or repeated");
    }
    let starts = STARTS.lock().unwrap();
    let around = |step: usize| Some(starts.get(step + 100)?.duration_since(starts[step]).as_secs_f64() * 10.0);
    println!("{}", json!({ "seconds": seconds, "early": around(10), "late": around(899) }));
}

fn lay_out(folder: &Path, database: &Option<String>, runs: usize, steps: usize, settings: &str) {
    prepare(folder, 1);
    let node = |n: usize| {
        let takes = if n == 0 { String::new() } else { format!("'n{}.note'", n - 1) };
        format!("n{n} = {{ kind = 'command', run = 'unused', takes = [{takes}], gives = ['note'] }}\n")
    };
    fs::write(
        folder.join("1.toml"),
        format!("format = 1\nname = 'bench'\n[nodes]\n{}", (0..steps).map(node).collect::<String>()),
    )
    .unwrap();
    fs::create_dir(folder.join("specs")).unwrap();
    (0..runs).for_each(|run| {
        fs::write(folder.join(format!("specs/s{run}.md")), "## Acceptance criteria\n- It holds.").unwrap()
    });
    let database = database.iter().map(|it| format!("database = '{it}'\n")).collect::<String>();
    fs::write(folder.join("home/nachtwerk.toml"), database + settings).unwrap();
}

fn command(folder: &Path, runs: usize, steps: usize, works: bool) -> std::process::Command {
    let mut command = sealed(std::env::current_exe().unwrap().to_str().unwrap(), folder);
    command.args([CHILD.to_owned(), runs.to_string(), steps.to_string(), works.to_string()]);
    command
}

fn printed(command: &mut std::process::Command) -> Value {
    let output = command.stdout(Stdio::piped()).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// On a fresh database of the kind that is `number` in the list.
fn ours<T>(number: usize, runs: usize, steps: usize, settings: &str, measure: impl FnOnce(&Path) -> T) -> T {
    let scratch = tempfile::tempdir().unwrap();
    lay_out(scratch.path(), &databases()[number].1, runs, steps, settings);
    measure(scratch.path())
}

/// One figure of each peer in each of its settings, and last the floor's.
fn peers(database: &str, workload: &str) -> Vec<(&'static str, Value)> {
    let Ok(python) = std::env::var("NACHTWERK_TEST_PEERS") else { return Vec::new() };
    let (scratch, store) = (tempfile::tempdir().unwrap(), database.to_lowercase());
    let server = std::env::var("NACHTWERK_TEST_POSTGRES").unwrap_or_default().replace("postgres://", "postgresql://")
        + "/postgres";
    let run = |(name, options): (&'static str, &str)| {
        let mut peer = sealed(&python, scratch.path());
        peer.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/bench/peers.py")).args(options.split_whitespace());
        (
            name,
            printed(peer.args([
                "--peer",
                &name.to_lowercase(),
                "--store",
                &store,
                "--workload",
                workload,
                "--postgres-url",
                &server,
            ])),
        )
    };
    [("LangGraph", ""), ("LangGraph", "--langgraph-loop"), ("DBOS", "--sqlite-wal"), ("floor", "")].map(run).into()
}

/// Less is better in all of them.
fn compare(row: Row, peers: &[(&'static str, Value)], figure: impl Fn(&Value) -> f64) -> Row {
    let Some(((_, floor), peers)) = peers.split_last() else { return row };
    let best = peers.iter().map(|(name, it)| (*name, figure(it))).min_by(|a, b| a.1.total_cmp(&b.1));
    Row { beside: best, floor: Some(figure(floor)), ..row }
}

pub fn measure() {
    for (number, (database, _)) in databases().into_iter().enumerate() {
        let each = |it: &Value| it["ms_per_step"].as_f64().unwrap();
        let mut chains: Vec<_> =
            (0..3).map(|_| ours(number, 1, 1000, "", |folder| printed(&mut command(folder, 1, 1000, true)))).collect();
        chains.sort_by(|a, b| a["seconds"].as_f64().partial_cmp(&b["seconds"].as_f64()).unwrap());
        let figure = |key: &str| chains[1][key].as_f64().unwrap();
        let name = format!(
            "One run of 1,000 no-op steps, {database}: each step ({:.2} early, {:.2} late)",
            figure("early"),
            figure("late")
        );
        compare(Row::new(name, figure("seconds"), "ms", ["3x", "2x"][number]), &peers(database, "w1"), each).print();

        let many = ours(number, 1000, 7, "concurrency = 16", |folder| printed(&mut command(folder, 1000, 7, true)));
        let row = Row::new(
            format!("1,000 runs of 7 no-op steps, 16 at once, {database}: each step"),
            many["seconds"].as_f64().unwrap() / 7.0,
            "ms",
            "5x",
        );
        compare(row, &peers(database, "w2"), each).print();

        let (start, theirs) = (
            median(|_| ours(number, 1, 1, "", |folder| time(&mut command(folder, 1, 1, true)))),
            peers(database, "w4"),
        );
        let row = Row::new(format!("From start to the first no-op step, on an empty {database}"), start, "ms", "10x");
        let floor = Some(median(|_| time(sealed(crate::BINARY, Path::new("/")).arg("--version"))));
        Row { floor, ..compare(row, &theirs, |it| it["cold_start_ms"].as_f64().unwrap()) }.print();

        let [memory, own, cpu] = crate::steps::idle(&databases()[number].1);
        let row = Row::new(
            format!("Idle daemon, {database}, at {cpu:.1}% of a core; {own:.1} MiB are no file's pages"),
            memory,
            "MiB",
            "20 MiB",
        );
        Row { floor: None, ..compare(row, &theirs, |it| it["idle_rss_mib"].as_f64().unwrap()) }.print();
    }
    if databases().len() > 1 {
        let drain = |workers: usize| {
            ours(1, 2000, 7, "slots = 8", |folder| {
                time(&mut command(folder, 2000, 7, false));
                let started = Instant::now();
                let all: Vec<_> = (0..workers).map(|_| command(folder, 0, 7, true).spawn().unwrap()).collect();
                assert!(all.into_iter().all(|worker| worker.wait_with_output().unwrap().status.success()));
                started.elapsed().as_secs_f64() * 1000.0 / 14_000.0
            })
        };
        Row {
            beside: Some(("one worker", drain(1))),
            ..Row::new("Three workers on Postgres: each no-op step".into(), drain(3), "ms", "")
        }
        .print();
    }
}
