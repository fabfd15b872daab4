//! Proves by doing it that each thing which a night needs works. A failure names its fix, and hides no other.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use nachtwerk_agents::try_model;
use nachtwerk_connectors::channel::Message;
use nachtwerk_core::artifact::CheckResult;
use nachtwerk_core::graph::Graph;
use nachtwerk_core::text::{clip, line};
use nachtwerk_core::{Digest, words};
use nachtwerk_verify::{Results, Verifier};
use nachtwerk_workspace::{Mirror, Site, Workspace, random_hex, sandbox};
use serde::Serialize;
use tokio::time::Instant;

use crate::config::{Channels, Config, Project, open_channel, role_of};
use crate::{Error, Factory, Result, housekeeping, order};

words! {
    Health {
        Ok = "ok",
        /// A night runs without it.
        Note = "note",
        Failed = "failed",
    }
}

#[derive(Debug, Serialize)]
pub struct Probe {
    pub project: Option<String>,
    pub about: String,
    pub health: Health,
    /// What was found, and for a failure its fix.
    pub detail: String,
}

struct Doctor<F> {
    project: Option<String>,
    report: F,
}

impl<F: FnMut(Probe)> Doctor<F> {
    fn say(&mut self, about: &str, health: Health, detail: impl Display) {
        (self.report)(Probe {
            project: self.project.clone(),
            about: about.to_owned(),
            health,
            detail: detail.to_string(),
        });
    }

    fn check<T>(
        &mut self,
        about: &str,
        result: std::result::Result<T, impl Display>,
        found: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &result {
            Ok(value) => self.say(about, Health::Ok, found(value)),
            Err(error) => self.say(about, Health::Failed, error),
        }
        result.ok()
    }
}

/// Examines the machine, then one project or all. `report` gets each result as it comes.
pub async fn doctor(config: Config, only: Option<&str>, report: impl FnMut(Probe)) -> Result<()> {
    let names = only.map_or_else(|| config.project_names(), |name| vec![name.to_owned()]);
    let (mut doctor, site) = (Doctor { project: None, report }, Site::open(&config.home.cache)?);
    let has_sandbox = doctor
        .check("sandbox", sandbox::probe(&site).await, |()| "it isolates files, network and processes".into())
        .is_some();
    match site.cgroup.get() {
        Some(Err(why)) => doctor.say(
            "limits",
            Health::Note,
            format!("a daemon started like this would not limit memory or processes: {why}"),
        ),
        _ => doctor.say("limits", Health::Ok, "memory and processes are limited for each sandbox"),
    }
    doctor.check("disk", housekeeping::check_space(&config, &site), |free| format!("{} GiB are free", free >> 30));
    let config = Arc::new(config);
    let database = async {
        let factory = Factory::open(Config::load(config.home.clone(), config.switches.clone())?).await?;
        Ok::<_, Error>(factory.store.lift("doctor").await?)
    };
    doctor.check("database", database.await, |()| "it is up to date and takes writes".into());
    if !config.switches.all {
        doctor.channels(&config, &config.channels).await;
    }
    if let Err(error) = config.digest() {
        doctor.say("notifications", Health::Failed, error);
    }
    if names.is_empty() {
        doctor.say("projects", Health::Failed, "there is none; run `nachtwerk init REPOSITORY`");
    }
    let mut tried = HashSet::new();
    for name in names {
        doctor.project = Some(name.clone());
        let Some(project) = doctor
            .check("file", config.project(Some(&name)), |_| config.home.project_file(&name).display().to_string())
        else {
            continue;
        };
        for name in project.graph_names() {
            let graph = project.load_graph(Some(name)).and_then(|graph| project.check(&config, &graph).map(|()| graph));
            if let Some(graph) = doctor.check("graph", graph, |graph| format!("`{}` fits the project", graph.name)) {
                doctor.models(&config, &project, &graph, &mut tried).await;
            }
        }
        if project.checks.is_empty() && project.gates.is_empty() {
            doctor.say(
                "checks",
                Health::Note,
                "there are none, so a feature could break old tests unnoticed; add `checks`",
            );
        }
        if project.simulated {
            doctor.check("simulation", project.prepare().await, |()| {
                "all that follows is about its simulated twin".into()
            });
        } else {
            doctor.channels(&config, &project.channels).await;
        }
        match config.check_channels(Some(&project)) {
            Err(error) if project.channels.is_empty() => doctor.say("notifications", Health::Failed, error),
            _ if config.routes(Some(&project)).is_empty() => doctor.say(
                "notifications",
                Health::Note,
                "nobody is told of a question; add a channel to nachtwerk.toml",
            ),
            _ => {}
        }
        if let Some(github) = project.github().transpose() {
            let listed = async { Ok::<_, Error>(github?.try_access().await?) };
            doctor
                .check("GitHub", listed.await, |()| "pull requests, issues, checks and permissions can be read".into());
        }
        let Some((base, mirror)) = doctor.remote(&project, &site).await else { continue };
        if has_sandbox && project.check_toolchains(&config).is_ok() {
            let guard = config.guard(Some(&project));
            match rehearse(&project, mirror, &base).await {
                Ok(results) => results.into_iter().for_each(|result| doctor.command(guard.redact_all(result))),
                Err(error) => doctor.say("set-up", Health::Failed, guard.redact(&error.to_string())),
            }
        }
    }
    Ok(())
}

impl<F: FnMut(Probe)> Doctor<F> {
    async fn models(&mut self, config: &Config, project: &Project, graph: &Graph, tried: &mut HashSet<String>) {
        for (node, role) in graph.nodes.iter().filter_map(|node| Some((node, role_of(node)?))) {
            let choices = config.staff(project, role, &node.staff);
            if let Some(error) = choices.as_ref().err().filter(|error| tried.insert(error.to_string())) {
                self.say("model", Health::Failed, error);
            }
            for (_, model) in choices.into_iter().flatten() {
                let name = format!("{}/{}", model.provider, model.name);
                if !tried.insert(format!("{name} {}", model.subscription)) {
                    continue;
                } else if model.subscription {
                    self.say(
                        "model",
                        Health::Note,
                        format!("{name} uses a subscription, which only its vendor's program can try"),
                    );
                    continue;
                }
                let fix = "check the provider's key, address and credit, and the model's name";
                let answer = try_model(&model)
                    .await
                    .map_err(|said| config.guard(None).redact(&format!("the provider of {name} {said}; {fix}")));
                self.check("model", answer, |()| {
                    format!(
                        "{name} answers{}",
                        if model.price.is_none() { "; it has no entry under `[prices]`" } else { "" }
                    )
                });
            }
        }
    }

    async fn channels(&mut self, config: &Config, channels: &Channels) {
        for (name, entry) in channels {
            let (id, subject) = (format!("doctor-{}", random_hex(4)), "A test from `nachtwerk doctor`".to_owned());
            let message =
                Message { kind: "test".into(), text: "This channel works.".into(), id, subject, ..Message::default() };
            let send = async {
                let sent = open_channel(name, entry)?.send(&message, &config.home.config).await;
                sent.map_err(|why| Error::Input(format!("the channel `{name}` took no message: {why}; correct it")))
            };
            self.check("notifications", send.await, |()| format!("`{name}` took a test message"));
        }
    }

    async fn remote(&mut self, project: &Project, site: &Arc<Site>) -> Option<(String, Mirror)> {
        let remote = project.remote();
        let (base, _) = self.check("repository", remote.head().await, |(commit, branch)| {
            format!("{} is at {}", branch.as_deref().unwrap_or("HEAD"), &commit[..12])
        })?;
        let mirror = Mirror::new(site, remote);
        let pushed = mirror.try_push(&base, &order::branch(&format!("doctor-{}", random_hex(4)))).await;
        self.check("push", pushed, |()| "it is allowed; nothing was pushed".into());
        Some((base, mirror))
    }

    fn command(&mut self, result: CheckResult) {
        let command = line(&result.command, 100);
        let count = result.share.map(|(good, all)| format!(": {good} of {all} tests pass")).unwrap_or_default();
        if result.passed {
            let is_red = result.exit_code.is_some_and(|code| code != 0);
            let note = if is_red { "; what fails on base may go on failing" } else { "" };
            return self.say(
                "on base",
                if is_red { Health::Note } else { Health::Ok },
                format!("`{command}`{count}{note}"),
            );
        }
        let fix = match result.exit_code {
            Some(127) => "A program is missing: install it in `setup`, or list its folder under `toolchains`.",
            _ => {
                "Mend base or the command; no feature can pass until then. `setup` keeps only what git ignores and the home folder."
            }
        };
        let findings: String = result.findings.iter().take(3).map(|finding| format!("\n{finding}")).collect();
        self.say(
            "on base",
            Health::Failed,
            format!("`{command}`{count}{findings}\n{}\n{fix}", clip(result.output.trim(), 1500)),
        );
    }
}

/// A doctor believes no earlier result.
struct Forgetful;

impl Results for Forgetful {
    fn recall(&self, _: Digest) -> BoxFuture<'_, Option<Vec<u8>>> {
        Box::pin(async { None })
    }

    fn keep(&self, _: Digest, _: Vec<u8>) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

async fn rehearse(project: &Project, mirror: Mirror, base: &str) -> Result<Vec<CheckResult>> {
    let (workspace, environment) = (Workspace::open(mirror, base).await?, project.environment()?);
    workspace.holdout_stack(&environment).await?;
    let verifier = Verifier {
        workspace: &workspace,
        environment: &environment,
        commands: &project.commands().map_err(Error::Input)?,
        results: &Forgetful,
        builds: &Default::default(),
        deadline: Instant::now() + project.step_limits().time,
        retries_failures: true,
        log: Default::default(),
    };
    Ok(verifier.rehearse().await?)
}
