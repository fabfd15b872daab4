//! A sealed place for one test: its own home, repository and environment, and nothing of the machine's.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use nachtwerk_sim::model::{self, Provider, Rule};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};

pub const BINARY: &str = env!("CARGO_BIN_EXE_nachtwerk");
/// Made up. Split, so that no search finds it in a script that names its halves.
pub const KEY: &str = concat!("made-up-", "provider-key");
pub const SPEC: &str = "# Greet by name\n\n## Acceptance criteria\n\n- AC-1: `sh greet NAME` prints `hello NAME`.\n";

/// Only keeps a failing test from hanging.
const PATIENCE: Duration = Duration::from_secs(40);

pub struct World {
    folder: tempfile::TempDir,
    pub env: Vec<(String, String)>,
    pub database: Option<String>,
}

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A graph that takes a spec, from one inline table a line.
pub fn graph(nodes: &str) -> String {
    format!("format = 1\nname = 'test'\ntakes = ['spec']\n[nodes]\n{nodes}\n")
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap(), out: text(&output.stdout), err: text(&output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}\n{}\n{}", self.out, self.err))
    }
}

#[track_caller]
pub fn has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "`{part}` is missing from:\n{text}");
}

#[track_caller]
pub fn lacks(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(!text.contains(part), "`{part}` is in:\n{text}");
}

/// For what announces itself by no event.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub async fn bounded(test: impl Future<Output = ()>) {
    tokio::time::timeout(PATIENCE, test).await.expect("the test waits for something that does not happen");
}

/// A command that waits for ever, and that no other test runs.
pub fn sleeper() -> String {
    format!("sleep {}", fastrand::u32(1_000_000..))
}

/// Whether any process has `marker` in its command line.
pub fn is_running(marker: &str) -> bool {
    let lines =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines.into_iter().any(|line| String::from_utf8_lossy(&line).replace('\0', " ").contains(marker))
}

impl World {
    pub fn new() -> Self {
        let world = Self {
            folder: tempfile::Builder::new().prefix("nachtwerk test,").tempdir().unwrap(),
            env: Vec::new(),
            database: None,
        };
        world.configure("");
        world.write("hello.md", SPEC);
        world.write("p.md", "Do as the test says.");
        world.write("repo/greet", "echo hello\n");
        world.git("git init -qb main && git add -A && git commit -qm first");
        world
    }

    pub async fn on_postgres() -> Self {
        let mut world = Self::new();
        world.use_postgres().await;
        world
    }

    /// A new, empty database.
    pub async fn use_postgres(&mut self) {
        let server = std::env::var("NACHTWERK_TEST_POSTGRES").expect("tests/run sets NACHTWERK_TEST_POSTGRES");
        let name = format!("test_{}", nachtwerk_workspace::random_hex(8));
        self.database = Some(format!("{server}/postgres"));
        self.sql(&format!("CREATE DATABASE {name}")).await;
        self.database = Some(format!("{server}/{name}"));
        self.configure("");
    }

    pub async fn connect(&self) -> AnyConnection {
        sqlx::any::install_default_drivers();
        let url = self.database.clone().unwrap_or(format!("sqlite:{}", self.path("home/state/nachtwerk.db").display()));
        AnyConnection::connect(&url).await.unwrap()
    }

    pub async fn sql(&self, statement: &str) {
        let mut connection = self.connect().await;
        sqlx::raw_sql(AssertSqlSafe(statement.to_owned())).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn edit(&self, name: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        has(&text, old);
        self.write(name, text.replace(old, new));
    }

    pub fn configure(&self, settings: &str) {
        let database = self.database.as_ref().map(|url| format!("database = '{url}'\n")).unwrap_or_default();
        self.write("home/nachtwerk.toml", format!("{database}backoff = '20ms'\nlisten = '127.0.0.1:0'\n{settings}"));
    }

    /// The project `p`, with a graph of `nodes`, and a takt that does not come during a test.
    pub fn project(&self, nodes: &str, settings: &str) {
        self.write("g.toml", graph(nodes));
        self.write(
            "home/projects/p.toml",
            format!("repository = '../../repo'\ngraph = '../../g.toml'\ntakt = '0 0 29 2 *'\n{settings}"),
        );
    }

    /// Starts a simulated Anthropic, and hands its key to the binary.
    pub async fn model(&mut self, rules: Vec<Rule>) -> Provider {
        let provider = model::start(KEY, rules).await.unwrap();
        self.env = vec![("ANTHROPIC_API_KEY".into(), KEY.into()), ("ANTHROPIC_BASE_URL".into(), provider.url.clone())];
        provider
    }

    pub fn sealed(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.path(""))
            .env("GIT_CONFIG_NOSYSTEM", "1");
        command
            .env("NACHTWERK_HOME", self.path("home"))
            .envs(self.env.iter().cloned())
            .current_dir(self.path(""))
            .stdin(Stdio::null());
        command
    }

    /// Runs a shell script in the repository, and returns its output.
    #[track_caller]
    pub fn git(&self, script: &str) -> String {
        let mut shell = self.sealed("sh");
        for role in ["AUTHOR", "COMMITTER"] {
            shell.env(format!("GIT_{role}_NAME"), "Test").env(format!("GIT_{role}_EMAIL"), "test@example.invalid");
        }
        Ran::of(shell.args(["-ec", script]).current_dir(self.path("repo"))).exits(0).out.trim().to_owned()
    }

    pub fn call(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.sealed(BINARY).args(arguments))
    }

    /// Calls the binary with words that hold no spaces, and expects success.
    #[track_caller]
    pub fn ok(&self, line: &str) -> Ran {
        self.call(&line.split(' ').collect::<Vec<_>>()).exits(0)
    }

    /// Runs a graph of `nodes` in the foreground, as the feature `f`.
    pub fn run(&self, nodes: &str, more: &[&str]) -> Ran {
        self.write("g.toml", graph(nodes));
        self.call(&[&["run", "g.toml", "--repo", "repo", "--spec", "hello.md", "--key", "f", "--json"], more].concat())
    }

    /// Takes the spec through the project `p` as far as it gets, as the feature `p-hello`.
    #[track_caller]
    pub fn night(&self) -> Value {
        self.ok("submit hello.md --now");
        self.ok("daemon --once");
        self.show("p-hello")
    }

    /// Lets the takt come for all that is queued.
    pub async fn tick(&self) {
        self.sql("UPDATE features SET due_from = 1 WHERE due_from > 0").await;
        self.ok("daemon --once");
    }

    /// Each as `id status`, sorted.
    pub fn features(&self) -> Vec<String> {
        let status = self.ok("status --json").json();
        let each = status["features"].as_array().unwrap().iter();
        let mut all: Vec<_> =
            each.map(|it| format!("{} {}", it["id"].as_str().unwrap(), it["status"].as_str().unwrap())).collect();
        all.sort();
        all
    }

    #[track_caller]
    pub fn show(&self, feature: &str) -> Value {
        self.ok(&format!("show {feature} --json")).json()
    }

    /// Each step as `node outcome`.
    pub fn steps(&self, feature: &str) -> Vec<String> {
        let step = |step: &Value| format!("{} {}", step["node"].as_str().unwrap(), step["outcome"].as_str().unwrap());
        self.show(feature)["steps"].as_array().unwrap().iter().map(step).collect()
    }

    pub fn start(&self, line: &str) -> Background {
        Background::of(self.sealed(BINARY).args(line.split(' ')))
    }

    /// As on another machine: with the same configuration and database, and a disk of its own.
    pub fn start_elsewhere(&self, machine: &str, line: &str) -> Background {
        fs::create_dir_all(self.path(machine)).unwrap();
        for shared in ["nachtwerk.toml", "projects"].into_iter().chain(self.database.is_none().then_some("state")) {
            let _ = std::os::unix::fs::symlink(self.path("home").join(shared), self.path(machine).join(shared));
        }
        Background::of(self.sealed(BINARY).env("NACHTWERK_HOME", self.path(machine)).args(line.split(' ')))
    }

    /// At a moment when it does not hold SQLite's one lock, which nobody could take from it.
    pub async fn freeze(&self, daemon: &Background) {
        let mut connection = self.connect().await;
        sqlx::raw_sql(if self.database.is_none() { "BEGIN IMMEDIATE" } else { "" })
            .execute(&mut connection)
            .await
            .unwrap();
        daemon.signal(Signal::STOP);
        connection.close().await.unwrap();
    }
}

/// A program, running beside the test until it is dropped.
pub struct Background {
    child: Child,
    lines: Option<Lines<BufReader<ChildStderr>>>,
}

impl Background {
    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: Some(BufReader::new(child.stderr.take().unwrap()).lines()), child }
    }

    /// For one that logs more than a pipe holds.
    pub fn unheard(mut self) -> Self {
        self.lines = None;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&self) -> bool {
        fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap().contains(") Z ")
    }

    /// Such as `VmRSS`.
    pub fn mebibytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        status.split(field).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Returns the next line that holds `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        let (done, finished) = std::sync::mpsc::channel::<()>();
        let pid = Pid::from_child(&self.child);
        // Ends the output if the line never comes, so that the test fails and does not hang.
        let watchdog = std::thread::spawn(move || {
            if finished.recv_timeout(PATIENCE) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                let _ = kill_process(pid, Signal::KILL);
            }
        });
        let mut seen = String::new();
        let found = self
            .lines
            .iter_mut()
            .flatten()
            .map_while(Result::ok)
            .inspect(|line| seen += &format!("{line}\n"))
            .find(|line| line.contains(text));
        drop(done);
        watchdog.join().unwrap();
        found.unwrap_or_else(|| panic!("`{text}` was never logged:\n{seen}"))
    }

    /// The one that it prints for signing in.
    pub fn link(&mut self) -> String {
        self.until("/signin?token=").rsplit(' ').next().unwrap().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit_code(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
