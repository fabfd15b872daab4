//! Finds specs among files, on disk or in a commit, and reads each with what its neighbours say of it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use nachtwerk_core::artifact::Spec;
use nachtwerk_formats::spec::{self, INDEX_FILES, Index};
use nachtwerk_verify::globs;

use crate::{Error, Result, text_file};

/// What templates put beside a spec. Some of these repeat its criteria.
const COMPANIONS: &str =
    "readme design tasks plan research quickstart data-model qa-report proposal checklists contracts";
const MAIN_FILES: [&str; 2] = ["spec.md", "requirements.md"];
/// How many folders above a spec its index may lie.
const INDEX_REACH: usize = 2;

/// Where the usual templates keep their specs.
const SPEC_FOLDERS: &str = "features specs .kiro/specs openspec/changes docs/specs docs/features docs/stories _bmad-output/implementation-artifacts backlog/tasks";

/// As patterns, for a project in `folder`.
pub(crate) fn usual_places(folder: &Path) -> Vec<String> {
    SPEC_FOLDERS.split(' ').map(|place| format!("/{}/", folder.join(place).display())).collect()
}

/// An OpenSpec change is a folder of several files, and one piece of work.
fn change_of(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|folder| {
        let around = folder.parent().unwrap_or(folder);
        (around.ends_with("openspec/changes") && !folder.ends_with("archive"))
            || around.ends_with("openspec/changes/archive")
    })
}

fn lower(part: Option<&std::ffi::OsStr>) -> String {
    part.unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The spec that a file may be, or be a part of.
fn unit_of(path: &Path) -> Option<&Path> {
    let (stem, folder) = (lower(path.file_stem()), lower(path.parent().and_then(Path::file_name)));
    if !["md", "feature"].contains(&lower(path.extension()).as_str()) {
        None
    } else if let Some(change) = change_of(path) {
        ["proposal", "spec"].contains(&stem.as_str()).then_some(change)
    } else {
        (!["index", "template"].contains(&stem.as_str()) && folder != "templates").then_some(path)
    }
}

/// Only beside a spec: elsewhere `tasks` or `plan` is what the feature is about.
fn is_companion(path: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) -> bool {
    path.ancestors().take(2).any(|it| {
        COMPANIONS.split(' ').any(|name| name == lower(it.file_stem()))
            && MAIN_FILES.iter().any(|main| files.contains_key(&it.with_file_name(main)))
    })
}

pub(crate) fn is_index(path: &Path) -> bool {
    path.file_name().is_some_and(|name| INDEX_FILES.iter().any(|index| name.eq_ignore_ascii_case(index)))
}

/// Whether a file under a project's `specs` is worth reading.
pub(crate) fn is_of_interest(path: &Path) -> bool {
    is_index(path) || unit_of(path).is_some()
}

/// Whether a file is a spec under one of `places`, or an index.
pub(crate) fn is_among(places: &[String]) -> Result<impl Fn(&Path) -> bool + use<>> {
    let places = globs(places.iter().map(String::as_str)).map_err(Error::Input)?;
    Ok(move |path: &Path| is_index(path) || (is_of_interest(path) && places.is_match(path)))
}

pub(crate) struct Found {
    pub path: PathBuf,
    pub spec: Spec,
    /// Why it cannot be built.
    pub trouble: Option<String>,
}

/// All specs among `files`, and the indexes by their folders.
pub(crate) fn read_all(files: &BTreeMap<PathBuf, Vec<u8>>) -> (Vec<Found>, HashMap<&Path, Index>) {
    let (mut units, mut indexes) = (BTreeMap::<_, Vec<&[u8]>>::new(), HashMap::new());
    for (path, bytes) in files {
        if let Some(folder) = path.parent().filter(|_| is_index(path)) {
            indexes.insert(folder, Index::read(&String::from_utf8_lossy(bytes)));
        } else if let Some(unit) = unit_of(path).filter(|unit| unit != path || !is_companion(path, files)) {
            units.entry(unit).or_default().push(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
        }
    }
    let read = |(path, parts): (&Path, Vec<&[u8]>)| {
        let bytes = parts.join(&b"\n\n"[..]);
        let (mut spec, trouble) = spec::read_leniently(&String::from_utf8_lossy(&bytes), path);
        path.ancestors()
            .skip(1)
            .take(INDEX_REACH)
            .filter_map(|folder| indexes.get(folder))
            .take(1)
            .for_each(|it| it.complete(&mut spec));
        let garbled = str::from_utf8(&bytes).is_err().then(|| "it is not UTF-8 text; save it as UTF-8".to_owned());
        Found { path: path.to_owned(), spec, trouble: garbled.or(trouble.map(|error| error.to_string())) }
    };
    let is_spec = |it: &Found| it.trouble.is_none() || lower(it.path.file_stem()) != "readme";
    (units.into_iter().map(read).filter(is_spec).collect(), indexes)
}

/// Reads a spec's file, or the folder that holds one, or an OpenSpec change.
pub fn read_spec(given: &Path) -> Result<Spec> {
    let path = given
        .canonicalize()
        .ok()
        .filter(|path| path.is_dir())
        .or(std::path::absolute(given).ok())
        .unwrap_or(given.to_owned());
    let text = if path.is_dir() {
        let walk = ignore::WalkBuilder::new(&path)
            .standard_filters(false)
            .max_depth(Some(4))
            .sort_by_file_name(Ord::cmp)
            .build();
        let is_part = |file: &PathBuf| match unit_of(file) {
            Some(unit) if unit == file => {
                file.parent() == Some(&path) && MAIN_FILES.contains(&lower(file.file_name()).as_str())
            }
            unit => unit == Some(&path),
        };
        let parts = walk.flatten().map(|entry| entry.into_path()).filter(is_part).map(|file| text_file::read(&file));
        let parts = Some(parts.collect::<Result<Vec<_>>>()?).filter(|parts| !parts.is_empty());
        let fix = "name a spec's file, a folder with a spec.md, or an OpenSpec change";
        parts.ok_or_else(|| Error::Input(format!("{} holds no single spec; {fix}", given.display())))?.join("\n\n")
    } else {
        text_file::read(given)?
    };
    let mut spec = spec::read(&text, &path).map_err(|error| Error::Input(format!("{}: {error}", given.display())))?;
    let beside =
        path.ancestors().skip(1).take(INDEX_REACH).flat_map(|folder| INDEX_FILES.map(|name| folder.join(name)));
    beside
        .filter_map(|file| text_file::contents(&file).ok())
        .take(1)
        .for_each(|text| Index::read(&text).complete(&mut spec));
    Ok(spec)
}
