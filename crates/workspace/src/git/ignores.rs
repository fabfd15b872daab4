//! `.gitignore` rules while walking an overlay's top layer, and the pruning of set-up layers by them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use git2::{FileMode, Repository, Tree};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::tree::{is, subtree};
use crate::{At, Entry, Folder, Result};

const FILE: &str = ".gitignore";
const MAX_SIZE: usize = 4 << 20;

/// The rules of one folder, and of those around it.
pub struct Ignores<'a> {
    rules: Gitignore,
    outer: Option<&'a Ignores<'a>>,
}

/// A file that git reads to learn about a folder, as the sandbox saw it: from the top layer, or else the commit.
pub fn control_file(
    repository: &Repository,
    name: &str,
    top: &Folder,
    below: Option<&Tree>,
) -> Result<Option<Vec<u8>>> {
    Ok(match top.entry(name).at(name)? {
        Some(Entry::File { .. }) => Some(top.read(name, MAX_SIZE).at(name)?),
        Some(_) => None,
        None => match below.and_then(|tree| tree.get_name(name)) {
            Some(file) if is(&file, FileMode::Blob) || is(&file, FileMode::BlobExecutable) => {
                Some(repository.find_blob(file.id())?.content().to_vec())
            }
            _ => None,
        },
    })
}

impl<'a> Ignores<'a> {
    /// `setup` holds the same folder in set-up layers, where tools leave rules that ignore their own files.
    pub fn of(
        repository: &Repository,
        path: &Path,
        top: &Folder,
        below: Option<&Tree>,
        setup: &[Folder],
        outer: Option<&'a Self>,
    ) -> Result<Self> {
        let own = control_file(repository, FILE, top, below)?;
        let text = own.or_else(|| setup.iter().find_map(|folder| folder.read(FILE, MAX_SIZE).ok())).unwrap_or_default();
        let mut builder = GitignoreBuilder::new(Path::new("/").join(path));
        for line in String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').lines() {
            // Git passes over a pattern that it cannot read, too.
            // Braces are plain characters to git, and alternatives to the matcher.
            let _ = builder
                .add_line(None, &line.replace("\\{", "{").replace("\\}", "}").replace('{', "\\{").replace('}', "\\}"));
        }
        Ok(Self { rules: builder.build().unwrap_or_else(|_| Gitignore::empty()), outer })
    }

    pub fn ignores(&self, path: &Path, entry: Entry) -> bool {
        let path = Path::new("/").join(path);
        let mut verdicts = std::iter::successors(Some(self), |ignores| ignores.outer)
            .map(|ignores| ignores.rules.matched(&path, entry == Entry::Folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

/// Removes from a set-up layer whatever could shadow a commit: all but what is ignored and not in `tree`.
pub fn keep_only_ignored(repository: &Repository, layer: &Path, tree: &Tree) -> Result<()> {
    crate::site::remove(&layer.join(".git"));
    prune(repository, &Folder::open(layer).at(layer)?, Path::new(""), Some(tree), None, false)
}

fn prune(
    repository: &Repository,
    folder: &Folder,
    at: &Path,
    tracked: Option<&Tree>,
    outer: Option<&Ignores>,
    all_ignored: bool,
) -> Result<()> {
    let ignores = Ignores::of(repository, at, folder, tracked, &[], outer)?;
    folder.make_transparent().at(at)?;
    for (name, entry) in folder.entries().at(at)? {
        let path = at.join(&name);
        let ignored = all_ignored || ignores.ignores(&path, entry);
        if ignored && !is_tracked(tracked, &name) {
            continue;
        }
        if entry == Entry::Folder {
            let tracked = subtree(repository, tracked, name.as_bytes())?;
            prune(repository, &folder.folder(&name).at(&path)?, &path, tracked.as_ref(), Some(&ignores), ignored)?;
        }
        folder.remove(&name, entry).at(&path)?;
    }
    Ok(())
}

pub fn is_tracked(tree: Option<&Tree>, name: &OsStr) -> bool {
    tree.is_some_and(|tree| tree.get_name_bytes(name.as_bytes()).is_some())
}
