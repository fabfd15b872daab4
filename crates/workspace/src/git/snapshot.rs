//! Turns an overlay's top layer into a git tree, as `git add -A` would, without running git on it.
//!
//! The layer holds exactly what changed, so the cost follows the change. Unlike git, a nested repository is taken
//! as plain files: nothing a sandbox writes can become a submodule.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use git2::{FileMode, Oid, Repository, Tree};

use super::attributes::{self, Attributes};
use super::ignores::{Ignores, control_file, is_tracked};
use super::tree::{is, subtree};
use crate::{At, Entry, Error, Folder, Result};

/// GitHub refuses a larger file.
const MAX_FILE: usize = 100 << 20;
const MAX_BYTES: usize = 256 << 20;
const MAX_PATHS: usize = 200_000;

struct Snapshot<'a> {
    repository: &'a Repository,
    attributes: Attributes<'a>,
    bytes: usize,
    paths: usize,
}

/// One folder on the way down.
struct Level<'a> {
    path: &'a Path,
    top: Folder,
    /// What the layer lies on; None below a folder that was removed and made anew.
    below: Option<&'a Tree<'a>>,
    /// What git tracks here. Ignore rules do not apply to it.
    tracked: Option<&'a Tree<'a>>,
    setup: Vec<Folder>,
    ignored: bool,
}

/// The tree that results from laying `layer` over `parent`.
pub fn snapshot(repository: &Repository, layer: &Path, parent: &Tree, setup: &[PathBuf]) -> Result<Oid> {
    let level = Level {
        path: Path::new(""),
        top: Folder::open(layer).at(layer)?,
        below: Some(parent),
        tracked: Some(parent),
        setup: setup.iter().filter_map(|layer| Folder::open(layer).ok()).collect(),
        ignored: false,
    };
    let mut snapshot = Snapshot { repository, attributes: Attributes::new(repository), bytes: 0, paths: 0 };
    let tree = snapshot.folder(&level, None).map_err(|error| match error {
        Error::Disk { path, source } if source.kind() == io::ErrorKind::InvalidData => uncommittable(&path, &source),
        other => other,
    })?;
    Ok(tree.map_or_else(|| repository.treebuilder(None)?.write(), Ok)?)
}

fn uncommittable(path: &Path, why: &dyn std::fmt::Display) -> Error {
    Error::Uncommittable(format!("`{}` cannot be committed: {why}; remove it or add it to .gitignore", path.display()))
}

impl Snapshot<'_> {
    /// None for a folder with nothing to track.
    fn folder(&mut self, level: &Level, outer: Option<&Ignores>) -> Result<Option<Oid>> {
        let Level { path: at, top, below, tracked, .. } = level;
        let ignores = Ignores::of(self.repository, at, top, *below, &level.setup, outer)?;
        if let Some(rules) = control_file(self.repository, attributes::FILE, top, *below)? {
            self.attributes.add(at, self.repository.blob(&rules)?)?;
        }
        let mut tree = self.repository.treebuilder(*below)?;
        for (name, entry) in top.entries().at(at)? {
            let path = at.join(&name);
            let before = tracked.and_then(|tree| tree.get_name_bytes(name.as_bytes()));
            let was = |mode| before.as_ref().is_some_and(|before| is(before, mode));
            let ignored = level.ignored || ignores.ignores(&path, entry);
            let still_tracked = is_tracked(*tracked, &name) && was(FileMode::Tree) == (entry == Entry::Folder);
            let now = match entry {
                Entry::Folder if was(FileMode::Commit) => before.as_ref().map(|before| (before.id(), FileMode::Commit)),
                _ if name.eq_ignore_ascii_case(".git") || (ignored && !still_tracked) => None,
                Entry::Other => None,
                Entry::Link => Some((self.repository.blob(top.link(&name).at(&path)?.as_bytes())?, FileMode::Link)),
                Entry::File { executable } => {
                    let content = top.read(&name, MAX_FILE).at(&path)?;
                    self.bytes += content.len();
                    let before = before.as_ref().filter(|_| was(FileMode::Blob) || was(FileMode::BlobExecutable));
                    let blob = self.attributes.store(&path, &content, before.map(|before| before.id()))?;
                    Some((blob, if executable { FileMode::BlobExecutable } else { FileMode::Blob }))
                }
                Entry::Folder => {
                    let inner = top.folder(&name).at(&path)?;
                    let tracked = subtree(self.repository, *tracked, name.as_bytes())?;
                    let level = Level {
                        path: &path,
                        below: tracked.as_ref().filter(|_| below.is_some() && !inner.is_opaque()),
                        tracked: tracked.as_ref(),
                        setup: level.setup.iter().filter_map(|folder| folder.folder(&name).ok()).collect(),
                        top: inner,
                        ignored,
                    };
                    self.folder(&level, Some(&ignores))?.map(|tree| (tree, FileMode::Tree))
                }
            };
            self.paths += usize::from(now.is_some());
            if self.bytes > MAX_BYTES || self.paths > MAX_PATHS {
                let why = format!("with it, one step changes more than {} MiB or {MAX_PATHS} paths", MAX_BYTES >> 20);
                return Err(uncommittable(&path, &why));
            }
            match now {
                Some((id, mode)) => {
                    drop(tree.insert(&name, id, mode.into()).map_err(|error| uncommittable(&path, &error.message()))?)
                }
                None if tree.get(&name)?.is_some() => tree.remove(&name)?,
                None => {}
            }
        }
        Ok(if tree.is_empty() { None } else { Some(tree.write()?) })
    }
}
