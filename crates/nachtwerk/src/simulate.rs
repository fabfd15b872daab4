//! The commands `sim` and `eval`, and the simulators that a process starts for itself.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nachtwerk_engine::config::{self, Config};
use nachtwerk_engine::eval::Suite;
use nachtwerk_engine::operator::Operator;
use nachtwerk_engine::{Error, Factory, Result};
use nachtwerk_sim::hub::{Hub, Scenario};
use nachtwerk_workspace::{At, random_hex};
use serde_json::json;

use crate::print::{self, Printer};
use crate::{FAILED, cli, demo, progress, work};

const TRIALS: u32 = 3;
const FOLLOW: Duration = Duration::from_mins(1);

static OWN: Mutex<Option<(String, Arc<Hub>)>> = Mutex::new(None);

pub fn host(config: &Config) -> Result<String> {
    let mut own = OWN.lock().expect("no holder panics");
    let running = own.take().map_or_else(|| serve(config, ([127, 0, 0, 1], 0).into(), random_hex(16), false), Ok)?;
    Ok(own.insert(running).0.clone())
}

/// Only shared simulators are reached for git; a process reads its own copies from the disk.
fn serve(config: &Config, address: SocketAddr, secret: String, is_shared: bool) -> Result<(String, Arc<Hub>)> {
    let read = |file: std::path::PathBuf| {
        let scenario: Scenario = config::read(&file)?;
        let exists = |at: &str| if at == "git" { is_shared } else { config.may_have_counterpart(at) };
        scenario.check(exists).map(|()| scenario).map_err(|why| Error::Input(format!("{}: {why}", file.display())))
    };
    let scenario = config.scenario().map(read).transpose()?.unwrap_or_default();
    let started =
        TcpListener::bind(address).and_then(|it| Hub::start(it, config.simulation_folder(), secret, scenario));
    started.map_err(|error| Error::Input(format!("cannot listen on {address}: {error}; choose another address")))
}

/// Workers and their features know the address with it.
fn lasting_secret(config: &Config) -> Result<String> {
    config.make_simulation_folder()?;
    let file = config.home.state.join("simulators.secret");
    if let Ok(mut new) = fs::File::options().write(true).create_new(true).mode(0o600).open(&file) {
        new.write_all(random_hex(16).as_bytes()).at(&file)?;
    }
    Ok(fs::read_to_string(&file).at(file)?)
}

async fn copy_all() -> Result<()> {
    let mut config = crate::commands::config()?;
    config.simulation.url = None;
    config.make_simulation_folder()?;
    for name in config.project_names() {
        config.project(Some(&format!("{}{name}", nachtwerk_core::text::SIMULATED)))?.prepare().await?;
    }
    Ok(())
}

pub async fn command(command: cli::Sim, config: Config, out: Printer) -> Result<()> {
    match command {
        cli::Sim::Start { listen } => {
            let (url, hub) = serve(&config, listen, lasting_secret(&config)?, true)?;
            *OWN.lock().expect("no holder panics") = Some((url.clone(), hub));
            copy_all().await?;
            out.print(&json!({ "url": url }), || {
                format!("Put this at the top of each worker's nachtwerk.toml:\nsimulation.url = \"{url}\"")
            });
            loop {
                // A purge takes the folder.
                let since = Instant::now();
                while since.elapsed() < FOLLOW && config.simulation_folder().exists() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                if let Err(error) = copy_all().await {
                    eprintln!("error: {error}");
                    tokio::time::sleep(FOLLOW).await;
                }
            }
        }
        cli::Sim::Purge => {
            let shared = config.simulation.url.as_ref().map(|_| config.simulators()).transpose()?;
            let features = Operator::local(Factory::open(config).await?, "command line").purge().await?;
            if let Some(url) = shared {
                let unreached = |why| {
                    Error::Input(format!("the shared simulators are not purged ({why}); start them, and purge again"))
                };
                Hub::purge(&url).await.map_err(unreached)?;
            }
            out.print(&json!({ "purged": features }), || format!("Simulated features purged: {features}."));
            Ok(())
        }
    }
}

pub async fn eval(cli::Eval { suite, k, threshold }: cli::Eval, mut config: Config, out: Printer) -> Result<ExitCode> {
    let suite = Suite::load(&match suite {
        Some(file) => file,
        None => {
            // In one place, so that its copy and mirror are one too.
            let folder = config.simulation_folder().join("shipped.suite");
            let _ = fs::remove_dir_all(&folder);
            config.make_simulation_folder()?;
            demo::unpack(Some(folder))?.join("suite.toml")
        }
    })?;
    let switches = &mut config.switches;
    switches.real_model |= !switches.all;
    (switches.all, switches.scenario) = (true, switches.scenario.take().or(suite.scenario.clone()));
    switches.counterparts = suite.counterparts()?;
    config.simulation.url = None;
    let (k, threshold) =
        (k.or(suite.k).map_or(TRIALS, |k| k.get().into()), threshold.or(suite.threshold).unwrap_or(0.0));
    if !(0.0..=1.0).contains(&threshold) {
        return Err(Error::Input("a threshold is from 0 to 1, such as 0.8".into()));
    }
    let reset = async || {
        let hub = OWN.lock().expect("no holder panics").clone();
        if let Some((_, hub)) = hub {
            hub.reset_counterparts().await;
        }
    };
    drop(progress::start(tokio::sync::watch::Sender::default().subscribe(), false));
    let mut signals = work::Signals::new()?;
    let variants = Factory::open(config).await?.evaluate(&suite, k, reset, signals.next()).await?;
    let passed = variants.iter().all(|it| it.odds.last().is_some_and(|odds| odds.estimate >= threshold - 1e-9));
    let report = json!({ "k": k, "threshold": threshold, "passed": passed, "simulated": true, "variants": variants });
    out.print(&report, || print::evaluations(&variants));
    if !passed {
        eprintln!("error: pass^{k} is below the threshold of {threshold}");
    }
    Ok(if passed { ExitCode::SUCCESS } else { FAILED.into() })
}
