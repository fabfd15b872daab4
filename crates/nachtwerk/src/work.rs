//! The two commands that run steps, `run` and `daemon`, and how they stop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use nachtwerk_core::run::Status;
use nachtwerk_core::text::{printable, slug};
use nachtwerk_engine::config::Project;
use nachtwerk_engine::operator::Grant;
use nachtwerk_engine::{Error, Factory, Order, Result, Shift, Worker};
use nachtwerk_workspace::At;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::print::{self, Printer};
use crate::{ESCALATED, FAILED, cli, commands, progress};

pub async fn daemon(once: bool, json: bool) -> Result<()> {
    let config = commands::config()?;
    let names = config.project_names();
    let check = |name: &String| {
        let project = config.project(Some(name))?;
        project.graph_names().into_iter().try_for_each(|name| {
            let graph = project.load_graph(Some(name))?;
            project.check(&config, &graph)?;
            project.check_credentials(&config, &graph)
        })
    };
    let mut troubles: Vec<_> = names.iter().filter_map(|name| Some((name, check(name).err()?))).collect();
    // One project's mistake must not cost the others their night.
    let fatal = if troubles.len() == names.len() { troubles.pop() } else { None };
    troubles
        .iter()
        .for_each(|(name, error)| eprintln!("error in the project `{name}`: {}", printable(&error.to_string())));
    if let Some((name, error)) = fatal {
        return Err(if error.is_bad_input() {
            Error::Input(format!("the project `{name}` cannot run: {error}"))
        } else {
            error
        });
    }
    config.check()?;
    let folder = config.home.config.join("projects");
    let factory = Factory::open(config).await?;
    let worker = Arc::new(Worker::new(
        factory.clone(),
        Worker::prepare(&factory).await?,
        if once { Shift::Once } else { Shift::Daemon },
    ));
    let projects = if names.is_empty() { format!("none yet in {}", folder.display()) } else { names.join(", ") };
    let mut greeting = format!("the factory is running; projects: {projects}");
    if factory.config().switches.all {
        greeting += "; all is simulated, and real features are left alone";
    }
    if !once {
        greeting += &format!("; {}", serve(&factory, factory.config().listen).await?);
    }
    attend(&worker, true, json, &greeting).await
}

/// Serves until the process ends, and says where to sign in. Without `chosen`, any port will do if the usual one is taken.
pub async fn serve(factory: &Arc<Factory>, chosen: Option<SocketAddr>) -> Result<String> {
    let address = chosen.unwrap_or(factory.config().address());
    let addresses = [address, SocketAddr::new(address.ip(), if chosen.is_some() { address.port() } else { 0 })];
    let taken = |error| {
        Error::Input(format!(
            "cannot listen on {address}: {error}; stop what listens there, or choose another address (`listen` in nachtwerk.toml)"
        ))
    };
    let listener = tokio::net::TcpListener::bind(&addresses[..]).await.map_err(taken)?;
    let own = listener.local_addr().map_err(taken)?;
    factory.announce(own).await?;
    tokio::spawn(nachtwerk_web::serve(listener, factory.clone()));
    let aside =
        (address.port() != 0 && own != address).then(|| format!("{address} is taken, perhaps by another daemon; "));
    let link = factory.link(Grant { name: "browser".into(), ..Grant::default() }).await?;
    Ok(format!("{}sign in at {link}", aside.unwrap_or_default()))
}

pub async fn run(arguments: cli::Run, out: Printer) -> Result<ExitCode> {
    let cli::Run { graph, repo, base, folder, spec, setup, checks, toolchains, env, model, agent, key } = arguments;
    let mut config = commands::config()?;
    // Shared simulators know only the projects that have a file.
    config.simulation.url = None;
    let location: PathBuf = std::env::current_dir().at(".")?;
    let last = location
        .join(&repo)
        .components()
        .next_back()
        .map(|last| slug(last.as_os_str().to_string_lossy().trim_end_matches(".git")));
    let project = Project {
        name: last.filter(|name| !name.is_empty()).unwrap_or("project".into()),
        location,
        folder: folder.unwrap_or_default(),
        repository: repo,
        graph: Some(graph),
        env: env.into_iter().collect(),
        base,
        setup,
        checks,
        toolchains,
        model,
        agent,
        ..Project::default()
    };
    let order = Order::new(&config, config.swap(project, false)?, spec.as_deref()).await?;
    order.project.check_credentials(&config, &order.graph)?;
    config.check()?;
    let factory = Factory::open(config).await?;
    let site = Worker::prepare(&factory).await?;
    let id = factory.start_foreground(&order, key).await?;
    let remote = order.project.repository.clone();
    let worker =
        Arc::new(Worker::new(factory.clone(), site, Shift::Foreground { feature: id.clone(), project: order.project }));
    attend(
        &worker,
        false,
        false,
        &format!("{id}: if this is interrupted, the same command with `--key {id}` resumes it"),
    )
    .await?;

    let outcome = print::Outcome { feature: factory.summary(&id).await?, parts: factory.parts_of(&id).await? };
    let copy = Some(remote).filter(|_| outcome.feature.simulated && outcome.feature.branch.is_some());
    out.print(&outcome, || {
        print::outcome(&outcome)
            + &copy.map(|copy| format!("\nThe branch is in the simulated remote, {copy}")).unwrap_or_default()
    });
    let code = |status| match status {
        Status::Delivered | Status::Merged | Status::Done | Status::Split => 0,
        Status::Escalated | Status::Waiting => ESCALATED,
        Status::Queued | Status::Running | Status::Rejected | Status::Cancelled => FAILED,
    };
    Ok(outcome.parts.iter().map(|part| code(part.status)).fold(code(outcome.feature.status), u8::max).into())
}

/// SIGTERM and Ctrl-C.
pub struct Signals(Signal, Signal);

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self(signal(SignalKind::terminate()).at("signals")?, signal(SignalKind::interrupt()).at("signals")?))
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// Works until the worker is finished. With `drains`, a first signal lets running steps end, and only a second kills them.
pub async fn attend(worker: &Arc<Worker>, drains: bool, json: bool, greeting: &str) -> Result<()> {
    // Every sandbox costs a few descriptors, and the usual soft limit is only 1024.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.current.max(descriptors.maximum.map(|most| most.min(1 << 16)));
    let _ = setrlimit(Resource::Nofile, descriptors);

    let mut signals = Signals::new()?;
    let display = progress::start(worker.running.subscribe(), json);
    tracing::info!("{greeting}");
    let signals = async {
        loop {
            signals.next().await;
            if drains && !worker.drain.is_cancelled() {
                worker.drain.cancel();
                tracing::info!("draining: running steps will finish; a second signal stops them");
            } else {
                worker.abort.cancel();
                tracing::info!("stopping: running steps will start again next time");
            }
        }
    };
    tokio::select! {
        () = worker.work() => {}
        () = signals => {}
        () = display => {}
    }
    Ok(())
}
