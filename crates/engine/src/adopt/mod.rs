//! Adopting a repository: `init` writes its project's file, and `doctor` proves that a night can run with it.

mod doctor;
mod stacks;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use nachtwerk_core::text::{line, slug};
use nachtwerk_verify::globs;
use nachtwerk_workspace::{At, Mirror, Site};
use serde::Serialize;

pub use doctor::{Health, Probe, doctor};
use stacks::Proposal;

use crate::config::{Config, Project};
use crate::{Error, Result, specs};

/// What `init` is told.
pub struct Adoption {
    pub repository: String,
    pub name: Option<String>,
    pub base: Option<String>,
    pub folder: PathBuf,
    pub client: Option<String>,
    pub replaces: bool,
}

#[derive(Serialize)]
pub struct Adopted {
    pub name: String,
    pub file: PathBuf,
    pub text: String,
}

/// Reads only what is committed, and runs nothing of the repository's.
pub async fn init(config: &Config, adoption: Adoption) -> Result<Adopted> {
    let Adoption { repository, name, base, folder, client, replaces } = adoption;
    let folder: PathBuf = folder.components().filter(|part| part.as_os_str() != ".").collect();
    let mut project = Project { repository, base, location: std::env::current_dir().at(".")?, ..Project::default() };
    if project.remote().is_missing() {
        let path = project.remote().url;
        return Err(Error::Input(match Path::new(&path).exists() {
            true => format!(
                "{path} is not the top folder of a git repository; name that, and a project inside it with --folder"
            ),
            false => format!("there is no folder {path}; check the path"),
        }));
    }
    project.settle_base().map_err(|why| Error::Input(why.to_string()))?;
    let remote = project.remote();
    let last = folder.file_name().or(Path::new(&remote.url).file_name()).unwrap_or_default().to_string_lossy();
    let name = slug(name.as_deref().unwrap_or(last.rsplit(':').next().unwrap_or_default().trim_end_matches(".git")));
    let file = config.home.project_file(&name);
    if name.is_empty() || (file.exists() && !replaces) {
        return Err(Error::Input(format!(
            "{} exists or cannot be a project's file; choose another --name, or add --force",
            file.display()
        )));
    }

    let places = specs::usual_places(&folder);
    let (in_places, own) = (globs(places.iter().map(String::as_str)).map_err(Error::Input)?, folder.clone());
    let wanted =
        move |path: &Path| stacks::is_telling(path, &own) || (specs::is_of_interest(path) && in_places.is_match(path));
    let (head, branch) = remote.head().await?;
    let files = Mirror::new(&Site::open(&config.home.cache)?, remote.clone()).files(&head, wanted).await?;
    if !files.keys().any(|path| path.starts_with(&folder)) && !folder.as_os_str().is_empty() {
        return Err(Error::Input(format!(
            "the repository has no committed project in `{}`; correct --folder",
            folder.display()
        )));
    }
    let proposal = stacks::propose(&files, &folder)?;

    let mut text = format!(
        "# Proposed by `nachtwerk init`. `nachtwerk doctor -p {name}` proves it.\nrepository = {}\n",
        quoted(&remote.url)
    );
    let mut set = |about: &str, key: &str, value: Option<toml::Value>, example: &str| {
        let _ = write!(
            text,
            "\n# {about}\n{}\n",
            value.map_or(format!("#{key} = {example}"), |value| format!("{key} = {value}"))
        );
    };
    let list = |items: Vec<String>| Some(items).filter(|items| !items.is_empty()).map(Into::into);
    let Proposal { toolchains, setup, build, checks, lints, serve, language, env } = proposal;
    set("The branch to start from. Only what is committed there is used.", "base", branch.map(Into::into), "\"main\"");
    set(
        "Where the project lies in a monorepo.",
        "folder",
        folder.to_str().filter(|it| !it.is_empty()).map(Into::into),
        "\"apps/web\"",
    );
    set("Whom its cost and its share of the night are counted for.", "client", client.map(Into::into), "\"Acme\"");
    set("When queued features start. Without it, every five minutes.", "takt", None, "\"0 22 * * *\"");
    set(
        "Tools outside /usr that sandboxes see, read-only and without credentials.",
        "toolchains",
        list(toolchains),
        "[]",
    );
    set(
        "Installs dependencies, once for each state of the lock files.",
        "setup",
        (!setup.is_empty()).then(|| setup.join(" && ").into()),
        "\"make deps\"",
    );
    set(
        "Runs once for each verified commit, before the checks.",
        "build",
        (!build.is_empty()).then(|| build.join(" && ").into()),
        "\"make\"",
    );
    set(
        "One that writes a report to $NACHTWERK_REPORT is compared with base test by test.",
        "checks",
        list(checks),
        "[\"make test\"]",
    );
    set(
        "The server that hidden tests reach. It must listen on 127.0.0.1:$PORT.",
        "serve",
        serve.map(Into::into),
        "\"npm start\"",
    );
    set("Of pull requests: \"en\" or \"de\".", "language", language.map(Into::into), "\"en\"");

    let (found, _) = specs::read_all(&files);
    let readable = || found.iter().filter(|it| it.trouble.is_none());
    let used = places.into_iter().filter(|place| readable().any(|it| it.path.starts_with(&place[1..]))).collect();
    let mut statuses = BTreeMap::<_, usize>::new();
    readable()
        .for_each(|it| *statuses.entry(it.spec.listed_status.as_ref().or(it.spec.status.as_ref())).or_default() += 1);
    let seen = statuses
        .iter()
        .take(20)
        .map(|(status, count)| format!("{count} {}", status.map_or("without one".into(), |it| line(it, 30))));
    let seen = Some(seen.collect::<Vec<_>>().join(", ")).filter(|seen| !seen.is_empty()).unwrap_or("no specs".into());
    set("Where its specs lie, as in .gitignore. `nachtwerk scan` lists them.", "specs", list(used), "[\"/features/\"]");
    set(
        &format!("The status that means \"build this\". It is never guessed. Today there are: {seen}."),
        "ready",
        None,
        "\"Planned\"",
    );
    set(
        "More statuses that mean \"already built\", as Approved does in the Starter Kit.",
        "finished",
        None,
        "[\"Approved\"]",
    );
    for (kind, run) in lints {
        let _ = write!(
            text,
            "\n# Only findings that base does not have count.\n[[gates]]\nkind = \"{kind}\"\nrun = {}\n",
            quoted(&run)
        );
    }
    if !env.is_empty() {
        text += "\n[env]\n";
        text.extend(env.iter().map(|(name, value)| format!("{name} = {}\n", quoted(value))));
    }
    std::fs::create_dir_all(file.with_file_name("")).and_then(|()| std::fs::write(&file, &text)).at(&file)?;
    config.project(Some(&name))?;
    Ok(Adopted { name, file, text })
}

fn quoted(text: &str) -> toml::Value {
    text.into()
}
