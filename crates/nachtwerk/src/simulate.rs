//! The commands `sim` and `eval`, and the simulators that a process starts for itself.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use nachtwerk_engine::config::{self, Config};
use nachtwerk_engine::eval::Suite;
use nachtwerk_engine::operator::Operator;
use nachtwerk_engine::{Error, Factory, Result};
use nachtwerk_sim::hub::{Hub, Scenario};
use nachtwerk_workspace::random_hex;
use serde_json::json;

use crate::print::{self, Printer};
use crate::{FAILED, cli, demo, progress};

const TRIALS: u32 = 3;

static OWN: Mutex<Option<(String, Arc<Hub>)>> = Mutex::new(None);

pub fn host(config: &Config) -> Result<String> {
    let mut own = OWN.lock().expect("no holder panics");
    let running = own.take().map_or_else(|| serve(config, ([127, 0, 0, 1], 0).into(), random_hex(16)), Ok)?;
    Ok(own.insert(running).0.clone())
}

fn serve(config: &Config, address: SocketAddr, secret: String) -> Result<(String, Arc<Hub>)> {
    let read = |file: std::path::PathBuf| {
        let scenario: Scenario = config::read(&file)?;
        scenario.check().map(|()| scenario).map_err(|why| Error::Input(format!("{}: {why}", file.display())))
    };
    let scenario = config.scenario().map(read).transpose()?.unwrap_or_default();
    let started =
        TcpListener::bind(address).and_then(|it| Hub::start(it, config.simulation_folder(), secret, scenario));
    started.map_err(|error| Error::Input(format!("cannot listen on {address}: {error}; choose another address")))
}

pub async fn command(command: cli::Sim, mut config: Config, out: Printer) -> Result<()> {
    match command {
        cli::Sim::Start { listen } => {
            // Workers know the address with its secret, which so outlasts a restart.
            let known = config.simulation.url.take().and_then(|url| url.last_part());
            let (url, hub) = serve(&config, listen, known.unwrap_or(random_hex(16)))?;
            *OWN.lock().expect("no holder panics") = Some((url.clone(), hub));
            for name in config.project_names() {
                config.project(Some(&format!("{}{name}", nachtwerk_core::text::SIMULATED)))?.prepare().await?;
            }
            out.print(&json!({ "url": url }), || {
                format!("Put this into each worker's nachtwerk.toml:\nsimulation.url = \"{url}\"")
            });
            std::future::pending().await
        }
        cli::Sim::Purge => {
            let features = Operator::local(Factory::open(config).await?, "command line").purge().await?;
            out.print(&json!({ "purged": features }), || format!("Purged {features} simulated features."));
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
    let variants = Factory::open(config).await?.evaluate(&suite, k, reset).await?;
    let passed = variants.iter().all(|it| it.odds.last().is_some_and(|odds| odds.estimate >= threshold - 1e-9));
    let report = json!({ "k": k, "threshold": threshold, "passed": passed, "simulated": true, "variants": variants });
    out.print(&report, || print::evaluations(&variants));
    if !passed {
        eprintln!("error: pass^{k} is below the threshold of {threshold}");
    }
    Ok(if passed { ExitCode::SUCCESS } else { FAILED.into() })
}
