//! The configuration of a process that outlasts edits to it. A file that has become broken is reported once, and its
//! last good state stays in force.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::{Config, Project};
use crate::Result;

/// Differs after any write or replacement.
type Stamp = Option<(u64, u64, i64, i64)>;

struct Loaded<T>(Stamp, Arc<T>);

pub(crate) struct Settings {
    config: Mutex<Loaded<Config>>,
    projects: Mutex<HashMap<String, Loaded<Project>>>,
}

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl<T> Loaded<T> {
    fn refresh(&mut self, path: &Path, load: impl FnOnce() -> Result<T>) -> Arc<T> {
        let now = stamp(path);
        if std::mem::replace(&mut self.0, now) != now {
            match load() {
                Ok(loaded) => {
                    self.1 = Arc::new(loaded);
                    tracing::info!("{} is read anew", path.display());
                }
                Err(error) => tracing::error!("{error}\nThe last good state of that file stays in force."),
            }
        }
        self.1.clone()
    }
}

impl Settings {
    pub fn new(config: Config) -> Self {
        Self { config: Mutex::new(Loaded(stamp(&config.home.file()), Arc::new(config))), projects: Mutex::default() }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().expect("no holder panics").1.clone()
    }

    pub fn reload(&self) {
        let (home, switches) = (self.config().home.clone(), self.config().switches.clone());
        let load = || Config::load(home.clone(), switches).and_then(|config| config.check().map(|()| config));
        self.config.lock().expect("no holder panics").refresh(&home.file(), load);
    }

    /// A project whose file is gone is gone.
    pub fn project(&self, name: &str) -> Result<Arc<Project>> {
        let (config, mut projects) = (self.config(), self.projects.lock().expect("no holder panics"));
        let path = config.home.project_file(nachtwerk_core::text::unmarked(name));
        if let Some(loaded) = projects.get_mut(name).filter(|_| path.exists()) {
            return Ok(loaded.refresh(&path, || config.project(Some(name))));
        }
        let loaded = Loaded(stamp(&path), Arc::new(config.project(Some(name))?));
        Ok(projects.entry(name.to_owned()).insert_entry(loaded).get().1.clone())
    }
}
