//! `nachtwerk demo`: an ordinary factory in a folder of its own, whose project is simulated.
//!
//! The model's replies are scripted. Sandboxes, git, checks, holdouts and the store are the real ones, so the night
//! ends as scripted only if they all work.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;

use include_dir::{Dir, include_dir};
use nachtwerk_core::graph::Program;
use nachtwerk_core::run::Status;
use nachtwerk_engine::config::{Config, Home, Switches};
use nachtwerk_engine::operator::Operator;
use nachtwerk_engine::{Error, Factory, Order, Result, Shift, Worker};
use nachtwerk_sim::hub::History;
use nachtwerk_workspace::At;
use serde_json::json;

use crate::print::{self, Printer};
use crate::{FAILED, simulate, work};

static DEMO: Dir = include_dir!("$CARGO_MANIFEST_DIR/demo");

/// How long the simulated model thinks when somebody watches.
const PACE: &str = "latency_ms = 800\n";
const NOTICE: &str =
    "The model and GitHub are simulated. Everything else is real: sandboxes, git, checks, holdouts and the store.";
/// Each feature, how it must end, and how often its builder must have run.
const SCRIPTED: [(&str, Status, usize); 7] = [
    ("sim_tally-count", Status::Delivered, 1),
    ("sim_tally-hours", Status::Delivered, 2),
    ("sim_tally-extremes", Status::Split, 0),
    ("sim_tally-extremes.1", Status::Delivered, 1),
    ("sim_tally-extremes.2", Status::Delivered, 1),
    ("sim_tally-sync", Status::Rejected, 0),
    ("sim_tally-billable", Status::Escalated, 0),
];

pub async fn play(
    folder: Option<PathBuf>,
    agent: Program,
    serve: Option<std::net::SocketAddr>,
    out: Printer,
) -> Result<ExitCode> {
    let folder = unpack(folder)?;
    for (file, first) in
        [("nachtwerk.toml", &*format!("agent = \"{agent}\"\n")), ("model.toml", serve.map_or("", |_| PACE))]
    {
        let file = folder.join(file);
        fs::read_to_string(&file).and_then(|text| fs::write(&file, first.to_owned() + &text)).at(file)?;
    }
    let config = Config::load(Home::at(&folder), Switches { host: simulate::host, ..Switches::default() })?;
    let specs = ["count", "hours", "extremes", "sync", "billable"].map(|name| folder.join(format!("specs/{name}.md")));
    let orders = Order::for_specs(&config, config.project(None)?, &specs).await?;
    orders.iter().try_for_each(|order| order.project.check_credentials(&config, &order.graph))?;
    let factory = Factory::open(config).await?;
    let worker = Arc::new(Worker::new(
        factory.clone(),
        Worker::prepare(&factory).await?,
        if serve.is_some() { Shift::Daemon } else { Shift::Once },
    ));
    let me = Operator::local(factory.clone(), "demo");
    me.submit_orders(&orders, true).await?;
    if serve.is_some() {
        let place = work::serve(&factory, serve).await?;
        work::attend(&worker, false, false, &format!("{NOTICE} Ctrl-C ends it. To watch, {place}")).await?;
        return Ok(ExitCode::SUCCESS);
    }
    work::attend(&worker, false, false, &format!("Five specs are queued for the sample project `tally`. {NOTICE}"))
        .await?;

    let features = me.status(None, true).await?;
    let remote = Path::new(&orders[0].project.repository);
    let github = fs::read(remote.with_file_name("github.json")).unwrap_or_default();
    let pulls = serde_json::from_slice::<History>(&github).unwrap_or_default().pulls;
    let mut as_scripted = features.len() == SCRIPTED.len() && pulls.len() == 4;
    for (id, status, builds) in SCRIPTED {
        let is_right = |detail: nachtwerk_engine::views::Detail| {
            detail.summary.status == status
                && detail.steps.iter().filter(|step| step.node == "make/build").count() == builds
        };
        as_scripted &= factory.show(id).await.is_ok_and(is_right);
    }
    for (pull, number) in pulls.iter().zip(1..) {
        let file = folder.join(format!("pull-request-{number}.md"));
        fs::write(&file, format!("# {}\n\n{}", pull.title, pull.body)).at(file)?;
    }
    let report = json!({ "features": features, "simulated": true, "as_scripted": as_scripted, "dir": folder });
    out.print(&report, || format!("\n{}\n{NOTICE}\n\n{}", print::features(&features), next_steps(&folder, remote)));
    if !as_scripted {
        eprintln!("error: the night did not go as scripted; `nachtwerk show` and `nachtwerk logs` say why");
    }
    Ok(if as_scripted { ExitCode::SUCCESS } else { FAILED.into() })
}

/// Unpacks the configuration and specs, and makes the sample project a repository.
pub fn unpack(folder: Option<PathBuf>) -> Result<PathBuf> {
    let folder = match folder {
        Some(folder) => std::path::absolute(&folder).at(folder)?,
        None => tempfile::Builder::new().prefix("nachtwerk-demo-").tempdir().at(std::env::temp_dir())?.keep(),
    };
    if folder.is_file() || fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::Input(format!("{} is not an empty folder; give --dir a new one", folder.display())));
    }
    fs::create_dir_all(&folder).and_then(|()| DEMO.extract(&folder)).at(&folder)?;
    let commit = "git init -qb main && git add -A && git -c user.name=Acme -c user.email=dev@acme.invalid commit -qm 'Add up a time sheet'";
    let mut git = Command::new("sh");
    git.args(["-c", commit])
        .current_dir(folder.join("tally"))
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    match git.env("GIT_CONFIG_NOSYSTEM", "1").status() {
        Ok(status) if status.success() => Ok(folder),
        _ => Err(Error::Input("cannot create the sample repository; install git 2.31 or later".into())),
    }
}

fn next_steps(folder: &Path, remote: &Path) -> String {
    let quote = |path: &Path| {
        let text = path.display().to_string();
        let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/-_.".contains(c));
        if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
    };
    let (home, program) = (quote(folder), quote(Path::new(&std::env::args_os().next().unwrap_or_default())));
    let remote = quote(remote);
    format!(
        "Inspect the results:
  export NACHTWERK_HOME={home}
  {program} show tally-hours       # caught by a holdout, repaired in round two
  {program} show tally-billable    # the question for you
  {program} logs tally-count build # a builder and its subagent
  git -C {remote} log --all --graph --oneline
  cat {home}/pull-request-1.md

Start on your own repository:
  unset NACHTWERK_HOME; export ANTHROPIC_API_KEY=…   # or OPENAI_API_KEY
  {program} run factory --repo PATH --spec SPEC.md --setup 'npm ci' --check 'npm test'"
    )
}
