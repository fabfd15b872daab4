//! What a project's sandboxes have around them: tools, variables, services, limits, and the hosts that they may reach.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};

use nachtwerk_workspace::sandbox::{Quota, Service};
use nachtwerk_workspace::{Environment, REGISTRIES};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::{Project, Secret};
use crate::Result;

const QUOTA: Quota = Quota { memory: 8 << 30, processes: 4096 };
const LOCK_FILES: [&str; 13] = [
    "*.lock",
    "*-lock.json",
    "*-lock.yaml",
    "package.json",
    "requirements*.txt",
    "*requirements.txt",
    "requirements/*.txt",
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "Cargo.toml",
    "go.mod",
    "go.sum",
];

/// The commands that a graph's `deploy` nodes name, and what only they get.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Deployment {
    /// By the names that a graph's `deploy` nodes use.
    pub commands: BTreeMap<String, String>,
    /// Variables for these commands alone.
    pub secrets: BTreeMap<String, Secret>,
    /// What they may reach.
    pub hosts: Vec<String>,
}

impl Project {
    pub(crate) fn read_secrets(&self, secrets: &BTreeMap<String, Secret>) -> Result<BTreeMap<String, SecretString>> {
        let one = |(name, secret): (&String, &Secret)| {
            Ok((name.clone(), secret.read(&format!("{name} for the project `{}`", self.name))?))
        };
        secrets.iter().map(one).collect()
    }

    pub(crate) fn check_surroundings(&self) -> std::result::Result<(), String> {
        if let Some(host) = self
            .hosts
            .iter()
            .chain(&self.setup_hosts)
            .chain(&self.deployment.hosts)
            .chain(self.builder_hosts.iter().flatten())
            .find(|host| host.contains('/'))
        {
            return Err(format!("`{host}` is not a host; write only its name, or `name:port`"));
        }
        if let Some(Service { name, .. }) = self.services.iter().find(|it| it.port.is_none() && it.ready.is_none()) {
            return Err(format!(
                "nothing says when the service `{name}` has started; give it a `port` or a `ready` command"
            ));
        }
        let is_inside = self.folder.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if is_inside {
            Ok(())
        } else {
            Err("`folder` must be a path inside the repository, such as \"apps/web\"".into())
        }
    }

    pub(crate) fn toolchains(&self) -> Vec<PathBuf> {
        self.toolchains.iter().map(|folder| self.resolve(folder)).collect()
    }

    fn open_hosts(&self) -> impl Iterator<Item = String> {
        REGISTRIES.into_iter().map(str::to_owned).chain(self.hosts.clone())
    }

    /// What a builder's shell may reach, and the key that says so.
    pub(crate) fn builder_hosts(&self) -> (Vec<String>, &'static str) {
        self.builder_hosts
            .clone()
            .map_or_else(|| (self.open_hosts().collect(), "hosts"), |hosts| (hosts, "builder_hosts"))
    }

    pub(crate) fn environment(&self) -> Result<Environment> {
        let exposed = self
            .read_secrets(&self.secrets)?
            .into_iter()
            .map(|(name, secret)| (name, secret.expose_secret().to_owned()));
        Ok(Environment {
            toolchains: self.toolchains(),
            variables: self.env.clone().into_iter().chain(exposed).collect(),
            setup: self.setup.clone(),
            holdout_setup: self.holdout_setup.clone(),
            setup_secrets: self.read_secrets(&self.setup_secrets)?,
            folder: self.folder.components().filter(|part| *part != Component::CurDir).collect(),
            services: self.services.clone(),
            quota: Some(Quota {
                memory: self.step.max_memory.map_or(QUOTA.memory, |size| size.0),
                processes: self.step.max_processes.map_or(QUOTA.processes, u64::from),
            }),
            setup_hosts: self.open_hosts().chain(self.setup_hosts.clone()).collect(),
            lock_files: self.lock_files.clone().unwrap_or(LOCK_FILES.map(str::to_owned).into()),
        })
    }
}
