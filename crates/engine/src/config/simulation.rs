//! Simulation swaps addresses here, so that no agent, client or step has to know of it.
//!
//! A simulated project is a twin of the real one, under a name with a reserved prefix. Its remote is a copy, its GitHub,
//! channels and counterparts are simulators, and only its set-up keeps real secrets and hosts, to install from.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nachtwerk_core::Digest;
use nachtwerk_core::text::{SIMULATED, Texts, unmarked};
use nachtwerk_workspace::{At, Remote};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use super::equipment::is_secret;
use super::{Config, Project, Secret};
use crate::{Error, Result};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Simulation {
    /// What `nachtwerk sim start` prints. Default: each process has simulators of its own.
    pub url: Option<Secret>,
    /// A file with faults, and the model's script.
    pub scenario: Option<PathBuf>,
    /// Keeps the real model, which costs real money.
    pub real_model: bool,
}

/// What the command line says about simulation.
#[derive(Clone, Debug)]
pub struct Switches {
    /// Every project is simulated, and real work is left alone.
    pub all: bool,
    pub real_model: bool,
    pub scenario: Option<PathBuf>,
    /// Those of a suite's project, which need not be one of the factory's.
    pub counterparts: Vec<String>,
    /// Starts this process's simulators unless they run, and returns their address.
    pub host: fn(&Config) -> Result<String>,
}

impl Default for Switches {
    fn default() -> Self {
        let host = |_: &Config| Err(Error::Input("this program has no simulators; set `simulation.url`".into()));
        Self { all: false, real_model: false, scenario: None, counterparts: Vec::new(), host }
    }
}

/// What a twin keeps of the real project.
pub struct Original {
    remote: Remote,
    /// Holds the copy, and the state of its simulators.
    pub folder: PathBuf,
}

fn private_folder(folder: &Path) -> Result<()> {
    Ok(fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).at(folder)?)
}

/// The variables under `[counterparts]`, even if the rest of the project has a mistake.
pub(crate) fn counterparts_in(project: &toml::Table) -> Vec<String> {
    project.get("counterparts").and_then(toml::Value::as_table).into_iter().flat_map(|it| it.keys().cloned()).collect()
}

impl Config {
    pub fn simulation_folder(&self) -> PathBuf {
        self.home.state.join("simulation")
    }

    /// It holds clients' code.
    pub fn make_simulation_folder(&self) -> Result<()> {
        private_folder(&self.simulation_folder())
    }

    pub fn scenario(&self) -> Option<PathBuf> {
        let own = self.simulation.scenario.as_ref().map(|file| super::resolve(&self.home.config, file));
        self.switches.scenario.clone().or(own)
    }

    /// A project's file that cannot be read may have it, and must not stop the others.
    pub fn may_have_counterpart(&self, variable: &str) -> bool {
        let has = |all: &[String]| all.iter().any(|it| it == variable);
        let mut projects = self.project_names().into_iter().map(|name| super::read(&self.home.project_file(&name)));
        has(&self.switches.counterparts) || projects.any(|it| it.ok().is_none_or(|it| has(&counterparts_in(&it))))
    }

    pub fn simulators(&self) -> Result<String> {
        match &self.simulation.url {
            Some(_) if self.switches.scenario.is_some() => {
                Err(Error::Input("with `simulation.url`, give the scenario to `nachtwerk sim start`".into()))
            }
            Some(url) => Ok(url.read("the address that `nachtwerk sim start` prints")?.expose_secret().to_owned()),
            None => (self.switches.host)(self),
        }
    }

    /// Where the project's model calls go, unless they are real.
    pub(super) fn simulated_provider(&self, project: &Project) -> Result<Option<String>> {
        let is_real = !project.simulated || self.simulation.real_model || self.switches.real_model;
        (!is_real).then(|| Ok(format!("{}/model/v1", self.simulators()?))).transpose()
    }

    /// The twin, if the project or the command line asks for simulation, or else `is_wanted`.
    pub fn swap(&self, mut it: Project, is_wanted: bool) -> Result<Project> {
        if !(it.simulated || self.switches.all) {
            if !is_wanted {
                return Ok(it);
            }
            // Beside the real project, it takes only what is handed to it.
            (it.specs, it.ready, it.triggers) = (Texts::default(), Texts::default(), Default::default());
        }
        let (hub, remote) = (self.simulators()?, it.remote());
        let key = format!("{}-{}", it.name, &Digest::of(remote.shown()).short()[..8]);
        let (folder, api) = (self.simulation_folder().join(&key), format!("{hub}/github/{key}"));
        it.swap_github(api.clone());
        let place = if self.simulation.url.is_some() { api } else { folder.display().to_string() };
        (it.repository, it.name, it.simulated) = (format!("{place}/repo.git"), format!("{SIMULATED}{}", it.name), true);
        it.original = Some(Original { remote, folder });

        // Set-up still installs from the project's own registries.
        it.setup_hosts.append(&mut it.hosts);
        let (registries, host) = (nachtwerk_workspace::REGISTRIES, hub.split('/').nth(2).unwrap_or_default());
        it.builder_hosts.iter_mut().for_each(|hosts| hosts.retain(|host| registries.contains(&host.as_str())));
        it.deployment.hosts.clear();
        let made_up = |name: &str| Digest::of(name).0[..32].to_owned();
        for secrets in [&mut it.secrets, &mut it.deployment.secrets] {
            secrets.retain(|name, _| !it.counterparts.contains_key(name));
            secrets.iter_mut().for_each(|(name, secret)| *secret = Secret::made_up(&made_up(name)));
        }
        let variables = it.mcp.values_mut().flat_map(|server| &mut server.env).chain(&mut it.env);
        variables.filter(|(name, value)| is_secret(name, value)).for_each(|(name, value)| *value = made_up(name));
        for variable in it.counterparts.keys() {
            it.env.insert(variable.clone(), format!("http://{host}/counterparts/{key}/{variable}"));
            [&mut it.hosts, &mut it.deployment.hosts]
                .into_iter()
                .chain(&mut it.builder_hosts)
                .for_each(|hosts| hosts.push(host.into()));
        }
        Ok(it)
    }
}

impl Project {
    /// Makes a twin's copy, or brings it up to date with the real base.
    pub async fn prepare(&self) -> Result<()> {
        let is_here = |it: &&Original| self.repository.starts_with(&*it.folder.to_string_lossy());
        let Some(Original { remote, folder }) = self.original.as_ref().filter(is_here) else { return Ok(()) };
        private_folder(folder)?;
        remote.copy_to(&folder.join("repo.git")).await?;
        let entries =
            self.counterparts.iter().map(|(name, run)| (name, json!({ "run": run, "folder": self.location })));
        let (file, new) = (folder.join("counterparts.json"), folder.join(nachtwerk_workspace::random_hex(4)));
        fs::write(&new, Value::from_iter(entries).to_string()).and_then(|()| fs::rename(&new, &file)).at(file)?;
        Ok(())
    }

    /// The commit on its base.
    pub(crate) async fn head(&self) -> Result<String> {
        self.prepare().await?;
        Ok(self.remote().head().await?.0)
    }

    /// As its agents are told it.
    pub(crate) fn plain_name(&self) -> &str {
        unmarked(&self.name)
    }
}
