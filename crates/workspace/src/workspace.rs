//! A run's commits on one base: making them, laying them out for a sandbox, and pushing them.
//!
//! They live in a bare repository of the run's own that borrows the mirror's objects, so no other run can meet
//! them. It is scratch: every commit is also handed out as a pack, which the store keeps.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use git2::{ObjectFormat, Oid, Repository, RepositoryInitOptions};

use nachtwerk_core::guard::Guard;

use crate::cache::Slot;
use crate::setup::Setup;
use crate::{At, Error, Mirror, Result, Scratch, Site, Stack, blocking, foreign, git};

/// A mount can name only so many layers. So this many commits share one, as do this many such layers, and so on.
const MERGE: usize = 8;

pub(crate) fn is_media(path: &Path) -> bool {
    const MEDIA: &str = "png jpg jpeg gif webp avif ico pdf woff woff2 ttf otf mp3 mp4 webm zip gz jar";
    MEDIA.split(' ').any(|media| path.extension() == Some(media.as_ref()))
}

pub struct Workspace {
    pub(crate) mirror: Mirror,
    pub(crate) base: Oid,
    pub(crate) checkout: Slot,
    pub(crate) scratch: Scratch,
    repository: Mutex<Repository>,
    /// By the commit that was set up, and how.
    pub(crate) setups: tokio::sync::Mutex<HashMap<(Oid, String), Arc<Setup>>>,
    /// How many set-ups have come in. Layers are written anew after each, so that a changed file is always newer
    /// than what was built before it; otherwise make and cargo would test the old code.
    pub(crate) generation: AtomicU32,
}

pub struct Commit {
    pub id: String,
    /// The objects that its parent lacks.
    pub pack: Vec<u8>,
}

impl Workspace {
    pub async fn open(mirror: Mirror, base: &str) -> Result<Arc<Self>> {
        mirror.ensure(base).await?;
        let checkout = mirror.checkout(base).await?;
        let format = if base.len() == 64 { ObjectFormat::Sha256 } else { ObjectFormat::Sha1 };
        let base = Oid::from_str_ext(base, format)?;
        let scratch = mirror.site.scratch()?;
        blocking(move || {
            scratch.write(
                "git/objects/info/alternates",
                mirror.bare().join("objects").as_os_str().as_encoded_bytes(),
                0o644,
            )?;
            // The operator's own git settings must not shape a commit.
            scratch.write(
                "git/config",
                "[core]\nautocrlf = false\neol = lf\nsafecrlf = false\nattributesFile = /dev/null\n",
                0o644,
            )?;
            let mut options = RepositoryInitOptions::new();
            options.bare(true).external_template(false).object_format(format);
            let repository = Mutex::new(Repository::init_opts(scratch.path().join("git"), &options)?);
            Ok(Arc::new(Self {
                mirror,
                base,
                checkout,
                scratch,
                repository,
                setups: Default::default(),
                generation: AtomicU32::new(0),
            }))
        })
        .await
    }

    pub fn site(&self) -> &Arc<Site> {
        &self.mirror.site
    }

    pub fn base(&self) -> String {
        self.base.to_string()
    }

    pub(crate) fn id(&self, commit: &str) -> Result<Oid> {
        Ok(Oid::from_str_ext(commit, self.base.object_format())?)
    }

    pub(crate) async fn git<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Repository) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || work(&this, &this.repository.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))).await
    }

    pub async fn has(self: &Arc<Self>, commit: &str) -> Result<bool> {
        let id = self.id(commit)?;
        self.git(move |_, repository| Ok(repository.find_commit(id).is_ok())).await
    }

    pub async fn import(self: &Arc<Self>, pack: Vec<u8>) -> Result<()> {
        self.git(move |this, repository| {
            let objects = repository.odb()?;
            let mut writer = objects.packwriter()?;
            writer.write_all(&pack).at(this.scratch.path())?;
            Ok(writer.commit().map(drop)?)
        })
        .await
    }

    /// Commits the top `layer` of a sandbox that was started on `stack`. None if it changes nothing.
    ///
    /// A secret is refused here and not at delivery, because a later commit could not take it out of the history.
    /// From work that `is_unfinished`, where nobody is left to mend it, the file is left out instead.
    pub async fn commit(
        self: &Arc<Self>,
        stack: &Stack,
        layer: PathBuf,
        message: String,
        guard: &Arc<Guard>,
        is_unfinished: bool,
    ) -> Result<Option<Commit>> {
        let (parent, setup, guard) = (self.id(&stack.commit)?, stack.setup.clone(), guard.clone());
        self.git(move |_, repository| {
            let parent = repository.find_commit(parent)?;
            let old = parent.tree()?;
            let new = repository.find_tree(git::snapshot(repository, &layer, &old, &setup)?)?;
            let tree = match &git::vet(repository, &old, &new, &guard)?[..] {
                [] => new.id(),
                suspects if is_unfinished => git::leave_out(repository, &old, &new, suspects)?,
                [suspect, ..] => return Err(suspect.into()),
            };
            if tree == old.id() {
                return Ok(None);
            }
            let tree = repository.find_tree(tree)?;
            let (author, (message, parents)) =
                (foreign::author()?, foreign::succeed(repository, parent, &tree, message));
            let id = repository.commit(None, &author, &author, &message, &tree, &Vec::from_iter(&parents))?;
            let mut pack = git2::Buf::new();
            git::pack(repository, &[repository.find_commit(id)?])?.write_buf(&mut pack)?;
            Ok(Some(Commit { id: id.to_string(), pack: pack.to_vec() }))
        })
        .await
    }

    /// A unified diff. With `binary`, `git apply` can apply all of it. Without, it is for reading: a NUL byte does not
    /// hide a file's text, and only files that are named as media or archives are left out.
    pub async fn diff(self: &Arc<Self>, old: &str, new: &str, binary: bool) -> Result<Vec<u8>> {
        let (old, new) = (self.id(old)?, self.id(new)?);
        self.git(move |_, repository| {
            let (old, new) = (repository.find_commit(old)?.tree()?, repository.find_commit(new)?.tree()?);
            let mut options = git2::DiffOptions::new();
            options.show_binary(binary).force_text(!binary).old_prefix("a/")?.new_prefix("b/")?;
            let mut text = Vec::new();
            repository.diff_tree_to_tree(Some(&old), Some(&new), Some(&mut options))?.print(
                git2::DiffFormat::Patch,
                |delta, hunk, line| {
                    if !binary && hunk.is_some() && delta.new_file().path().is_some_and(is_media) {
                        return true;
                    }
                    text.extend(matches!(line.origin(), '+' | '-' | ' ').then_some(line.origin() as u8));
                    text.extend(line.content());
                    true
                },
            )?;
            Ok(text)
        })
        .await
    }

    /// Creates `branch`, or moves it on from `head`. It is safe to repeat, and touches no branch that stands elsewhere.
    pub async fn push(&self, commit: &str, branch: &str, head: Option<&str>) -> Result<()> {
        self.mirror.push(&self.scratch.path().join("git"), commit, branch, head).await
    }

    /// The commits after base up to `tip`, oldest first.
    pub(crate) fn line<'a>(&self, repository: &'a Repository, mut tip: Oid) -> Result<Vec<git2::Commit<'a>>> {
        let mut line = Vec::new();
        while tip != self.base {
            let commit = repository.find_commit(tip)?;
            tip = commit.parent_id(0)?;
            line.push(commit);
        }
        line.reverse();
        Ok(line)
    }

    /// The layers that turn the base checkout into `tip`, lowest first. Each is written once.
    pub(crate) fn layers(&self, repository: &Repository, tip: Oid) -> Result<Vec<PathBuf>> {
        let line = self.line(repository, tip)?;
        let (generation, mut rest) = (self.generation.load(Ordering::SeqCst), &line[..]);
        let mut layers: Vec<PathBuf> = Vec::new();
        while let Some(commits) = rest.len().checked_ilog(MERGE).and_then(|power| rest.split_off(..MERGE.pow(power))) {
            let last = &commits[commits.len() - 1];
            let below = layers.last().unwrap_or(&self.checkout.path);
            let layer = self.layer(&format!("{}-{generation}", &last.id().to_string()[..16]), |folder| {
                git::write_layer(repository, commits, below, folder)
            })?;
            layers.push(layer);
        }
        Ok(layers)
    }

    pub(crate) fn layer(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let layer = self.scratch.path().join(name);
        if !layer.exists() {
            let unfinished = self.site().scratch()?;
            write(unfinished.path())?;
            fs::rename(unfinished.path(), &layer).map_err(|source| Error::Disk { path: layer.clone(), source })?;
        }
        Ok(layer)
    }
}
