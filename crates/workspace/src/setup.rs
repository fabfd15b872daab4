//! Stacks the layers of a workspace, running the project's set-up command where its layer is missing.
//!
//! From the bottom: the base checkout, what set-up installed, then the run's commits. A set-up layer keeps only
//! ignored paths and the home folder, so it never shadows a commit. One made on base is shared by all runs with the
//! same lock files. One made on a builder's commit stays with its run.

use std::any::Any;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use git2::{Oid, Repository};
use nachtwerk_core::Digest;
use nachtwerk_core::text::clip;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;

use crate::cache::Slot;
use crate::git::{self, Became};
use crate::sandbox::{Command, Mounts, Output, PROJECT, Quota, Remains, Sandbox, Service};
use crate::{At, Entry, Error, Folder, Proxy, Result, Scratch, Workspace};

const SETUP_TIME: Duration = Duration::from_hours(1);
const LOGINS: &str = ".npmrc .yarnrc.yml .netrc .pypirc pip.conf uv.toml credentials.toml .git-credentials auth.ini rc";

/// What a project needs in its sandboxes.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub toolchains: Vec<PathBuf>,
    pub variables: BTreeMap<String, String>,
    pub setup: Option<String>,
    pub holdout_setup: Option<String>,
    /// Only for set-up on base. On a builder's commit it runs the builder's scripts.
    pub setup_secrets: BTreeMap<String, SecretString>,
    /// Where in the repository the project lies.
    pub folder: PathBuf,
    pub services: Vec<Service>,
    pub quota: Option<Quota>,
    /// What both set-up commands may reach.
    pub setup_hosts: Vec<String>,
    /// The names of the files that decide what set-up installs. One `*` may stand for any text.
    pub lock_files: Vec<String>,
}

/// The read-only layers under a sandbox, lowest first. They last as long as the stack.
#[derive(Clone, Default)]
pub struct Stack {
    pub commit: String,
    /// Set-up failed on a builder's commit. The stack then has base's dependencies.
    pub failed_setup: Option<Arc<Output>>,
    pub(crate) project: Vec<PathBuf>,
    pub(crate) home: Vec<PathBuf>,
    pub(crate) setup: Vec<PathBuf>,
    owners: Vec<Arc<dyn Any + Send + Sync>>,
}

pub(crate) enum Setup {
    /// `refresh` holds the files that changed since, with newer timestamps than anything built from them.
    Shared {
        slot: Slot,
        refresh: Option<PathBuf>,
    },
    Private(Remains),
    Failed(Arc<Output>),
}

impl Stack {
    pub fn has_project(&self) -> bool {
        !self.commit.is_empty()
    }

    /// This stack with `folder` laid over the project.
    pub fn with_files(mut self, folder: Scratch) -> Self {
        self.project.push(folder.path().to_owned());
        self.owners.push(Arc::new(folder));
        self
    }

    /// This stack with all that a sandbox wrote on top.
    pub fn with(mut self, remains: Remains) -> Self {
        self.lay(&remains.layer());
        self.owners.push(Arc::new(remains));
        self
    }

    fn lay(&mut self, layer: &Path) {
        self.project.push(layer.join("project"));
        self.setup.push(layer.join("project"));
        self.home.push(layer.join("home"));
    }

    fn install(&mut self, setup: &Setup) {
        match setup {
            Setup::Shared { slot, refresh } => {
                self.lay(&slot.path);
                self.project.extend(refresh.clone());
            }
            Setup::Private(remains) => self.lay(&remains.layer()),
            Setup::Failed(output) => self.failed_setup = Some(output.clone()),
        }
    }
}

impl Environment {
    /// Where the project's commands start.
    pub fn working_folder(&self) -> String {
        Path::new(PROJECT).join(&self.folder).components().as_path().display().to_string()
    }

    pub fn without_services(&self) -> Self {
        Self { services: Vec::new(), ..self.clone() }
    }

    /// Whether `path` is a manifest or lock file.
    pub fn locks(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.lock_files.iter().any(|pattern| match pattern.split_once('*') {
            Some((start, end)) if start.ends_with('/') => {
                path.with_file_name("").ends_with(start) && name.ends_with(end)
            }
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => *pattern == name || Path::new(pattern) == path,
        })
    }

    fn key(&self, command: &str, locks: &str) -> String {
        Digest::of(format!("{:?}", (command, &self.toolchains, &self.variables, &self.lock_files, &self.folder, locks)))
            .short()
            .to_owned()
    }
}

impl Workspace {
    /// The project at `commit`, with the dependencies of the last commit that changed a lock file.
    pub async fn stack(self: &Arc<Self>, commit: &str, environment: &Environment) -> Result<Stack> {
        let (tip, wanted) = (self.id(commit)?, environment.clone());
        let relocked = match environment.setup {
            Some(_) => self.git(move |this, repository| this.last_lock_change(repository, tip, &wanted)).await?,
            None => None,
        };
        self.stack_on(commit, relocked, environment).await
    }

    /// For judging the commit `installed` or a variant of it. Its dependencies are base's or its very own, since
    /// an earlier commit's set-up could have left something that this one no longer makes.
    pub async fn stack_as(self: &Arc<Self>, commit: &str, installed: &str, environment: &Environment) -> Result<Stack> {
        let is_relocked = environment.setup.is_some()
            && self.changed(installed).await?.iter().any(|file| environment.locks(&file.path));
        self.stack_on(commit, Some(self.id(installed)?).filter(|_| is_relocked), environment).await
    }

    async fn stack_on(
        self: &Arc<Self>,
        commit: &str,
        relocked: Option<Oid>,
        environment: &Environment,
    ) -> Result<Stack> {
        let tip = self.id(commit)?;
        if !self.checkout.path.join(&environment.folder).is_dir() {
            return Err(Error::NoFolder(environment.folder.clone()));
        }
        let project = vec![self.checkout.path.clone()];
        let mut stack = Stack { commit: commit.to_owned(), project, owners: vec![self.clone()], ..Stack::default() };
        if let Some(command) = &environment.setup {
            let mut setups = self.setups.lock().await;
            for at in std::iter::once(self.base).chain(relocked) {
                let key = (at, environment.key(command, ""));
                if !setups.contains_key(&key) {
                    let setup = match at == self.base {
                        true => self.shared_setup(&stack, command, environment).await?,
                        false => self.private_setup(at, stack.clone(), command, environment).await?,
                    };
                    setups.insert(key.clone(), Arc::new(setup));
                    self.generation.fetch_add(1, Ordering::SeqCst);
                }
                stack.install(&setups[&key]);
                // The registry may have been down, so a failure is not remembered.
                if stack.failed_setup.is_some() {
                    setups.remove(&key);
                }
            }
        }
        stack.project.extend(self.git(move |this, repository| this.layers(repository, tip)).await?);
        Ok(stack)
    }

    /// What holdouts run on: an empty folder, and a home with what `holdout_setup` installed.
    pub async fn holdout_stack(&self, environment: &Environment) -> Result<Stack> {
        let Some(command) = &environment.holdout_setup else { return Ok(Stack::default()) };
        let mut slot = Slot::take(&self.mirror.folder.join("tools"), &environment.key(command, "")).await?;
        if slot.is_empty() {
            let remains = self
                .set_up(&Stack::default(), command, environment, &environment.setup_secrets)
                .await?
                .map_err(|out| failed(command, &out))?;
            slot.fill(&remains.layer()).await?;
        }
        let mut stack = Stack::default();
        stack.lay(&slot.path);
        stack.owners.push(Arc::new(slot));
        Ok(stack)
    }

    fn last_lock_change(&self, repository: &Repository, tip: Oid, environment: &Environment) -> Result<Option<Oid>> {
        for commit in self.line(repository, tip)?.iter().rev() {
            let changes = git::changes(repository, Some(&commit.parent(0)?.tree()?), &commit.tree()?)?;
            if changes.iter().any(|(path, _)| environment.locks(path)) {
                return Ok(Some(commit.id()));
            }
        }
        Ok(None)
    }

    async fn shared_setup(self: &Arc<Self>, base: &Stack, command: &str, environment: &Environment) -> Result<Setup> {
        let wanted = environment.clone();
        let locks = self.git(move |this, repository| {
            let files = git::changes(repository, None, &repository.find_commit(this.base)?.tree()?)?;
            let lock = |(path, became): (PathBuf, _)| match became {
                // A submodule has lock files of its own.
                Became::Leaf(id, mode) if wanted.locks(&path) || git::mode(mode) == git2::FileMode::Commit => {
                    Some(format!("{id} {}\n", path.display()))
                }
                _ => None,
            };
            Ok(files.into_iter().filter_map(lock).collect::<String>())
        });
        let locks = Some(locks.await?).filter(|locks| !locks.is_empty());
        // Without lock files, nothing says when the result is out of date, so it holds for one commit.
        let key = environment.key(command, &locks.unwrap_or_else(|| self.base()));
        let mut slot = Slot::take(&self.mirror.folder.join("setups"), &key).await?;
        if slot.is_empty() {
            let remains = self
                .set_up(base, command, environment, &environment.setup_secrets)
                .await?
                .map_err(|output| failed(command, &output))?;
            self.prune(&remains, self.base).await?;
            fs::write(remains.layer().join("commit"), self.base()).at(remains.layer())?;
            slot.fill(&remains.layer()).await?;
        }
        let origin = self.id(&fs::read_to_string(slot.path.join("commit")).at(&slot.path)?)?;
        let refresh = self.git(move |this, repository| {
            if origin == this.base {
                return Ok(None);
            }
            // If that commit has left the base branch's history, every file counts as changed.
            let origin = repository.find_commit(origin).and_then(|origin| origin.tree());
            let origin = origin.or_else(|_| repository.find_tree(repository.treebuilder(None)?.write()?))?;
            let base = repository.find_commit(this.base)?.tree()?;
            this.layer(&key, |folder| git::write_changes(repository, &origin, &base, folder).map(drop)).map(Some)
        });
        Ok(Setup::Shared { refresh: refresh.await?, slot })
    }

    async fn private_setup(
        self: &Arc<Self>,
        at: Oid,
        mut stack: Stack,
        command: &str,
        environment: &Environment,
    ) -> Result<Setup> {
        stack.project.extend(self.git(move |this, repository| this.layers(repository, at)).await?);
        Ok(match self.set_up(&stack, command, environment, &BTreeMap::new()).await? {
            Ok(remains) => {
                self.prune(&remains, at).await?;
                Setup::Private(remains)
            }
            Err(output) => Setup::Failed(Arc::new(output)),
        })
    }

    async fn prune(self: &Arc<Self>, remains: &Remains, at: Oid) -> Result<()> {
        let layer = remains.project();
        self.git(move |_, repository| git::keep_only_ignored(repository, &layer, &repository.find_commit(at)?.tree()?))
            .await
    }

    async fn set_up(
        &self,
        stack: &Stack,
        command: &str,
        environment: &Environment,
        secrets: &BTreeMap<String, SecretString>,
    ) -> Result<std::result::Result<Remains, Output>> {
        tracing::info!("running set-up: {}", nachtwerk_core::text::line(command, 80));
        let sandbox = Sandbox::start(self.site(), &environment.without_services(), Mounts::of(stack)).await?;
        let proxy = Proxy::start(&sandbox, &environment.setup_hosts, "setup_hosts").await?;
        let secrets: Vec<_> = secrets.iter().map(|(name, it)| (name.clone(), it.expose_secret().to_owned())).collect();
        let command = Command { env: [proxy.variables(), secrets.clone()].concat(), ..Command::shell(command) };
        let mut output = sandbox.run(command, Instant::now() + SETUP_TIME).await?;
        let remains = sandbox.close().await;
        if let Some(host) = proxy.unreachable().filter(|_| !output.passed()) {
            return Err(Error::Registry(host));
        }
        output.text =
            secrets.iter().fold(output.text, |text, (_, secret)| text.replace(secret, "[secret]")) + &proxy.refusals();
        if !secrets.is_empty() {
            let layer = remains.layer();
            crate::blocking(move || Folder::open(&layer).and_then(|top| purge(&top, "".as_ref(), &secrets)).at(&layer))
                .await?;
        }
        Ok(if output.passed() { Ok(remains) } else { Err(output) })
    }
}

fn failed(command: &str, output: &Output) -> Error {
    Error::Setup { command: command.to_owned(), ending: output.ending(), output: clip(output.text.trim(), 1200) }
}

/// Removes the files in which set-up left one of its secrets, and those where tools keep them encoded. Agents read the layer.
fn purge(folder: &Folder, at: &Path, secrets: &[(String, String)]) -> std::io::Result<()> {
    const MAX_SETTINGS: usize = 16 << 20;
    /// A shorter one is a user's name, and would be found all over.
    const MIN_SECRET: usize = 8;
    for (name, entry) in folder.entries()? {
        let path = at.join(&name);
        let is_login = at.starts_with("home") && at.iter().count() <= 3 && LOGINS.split(' ').any(|it| name == it);
        if entry == Entry::Folder {
            purge(&folder.folder(&name)?, &path, secrets)?;
        } else if let Ok(content) = folder.read(&name, MAX_SETTINGS)
            && let text = String::from_utf8_lossy(&content)
            && (is_login || secrets.iter().any(|(_, secret)| secret.len() >= MIN_SECRET && text.contains(secret)))
        {
            tracing::info!(
                "{} is dropped from the set-up layer, for it may hold one of `setup_secrets`",
                path.display()
            );
            folder.remove(&name, entry)?;
        }
    }
    Ok(())
}
