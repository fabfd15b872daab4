//! The operator's configuration: `nachtwerk.toml` and `projects/<name>.toml`.
//!
//! Unknown keys are refused. Secrets are named here and read only at the moment of use.

mod channels;
mod equipment;
mod fitness;
mod github;
mod models;
mod project;
pub mod schema;
mod settings;
mod simulation;
mod surroundings;
mod triggers;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nachtwerk_agents::Acp;
use nachtwerk_core::budget::Price;
use nachtwerk_core::graph::{Program, Staff};
use nachtwerk_core::text::{SIMULATED, suggest, unmarked};
use nachtwerk_formats::takt::Takt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(crate) use channels::open_channel;
pub use channels::{Channels, Fallback, Questions};
pub use equipment::{Hooks, ServerEntry};
pub(crate) use fitness::role_of;
pub use models::Provider;
pub use project::Project;
pub(crate) use settings::Settings;
pub(crate) use simulation::counterparts_in;
pub use simulation::{Simulation, Switches};
pub use triggers::On;
pub use values::{Dollars, Pattern, Secret, Size, Time};

use crate::{Error, Result, text_file};

/// Where Nachtwerk keeps its files.
#[derive(Clone, Debug, Default)]
pub struct Home {
    pub config: PathBuf,
    pub state: PathBuf,
    /// Everything in it can be rebuilt.
    pub cache: PathBuf,
}

impl Home {
    pub fn at(folder: &Path) -> Self {
        let folder = std::path::absolute(folder).unwrap_or(folder.to_owned());
        Self { state: folder.join("state"), cache: folder.join("cache"), config: folder }
    }

    pub fn file(&self) -> PathBuf {
        self.config.join("nachtwerk.toml")
    }

    pub fn project_file(&self, name: &str) -> PathBuf {
        self.config.join("projects").join(format!("{name}.toml"))
    }

    /// `$NACHTWERK_HOME`, or else the XDG folders.
    pub fn from_environment() -> Result<Self> {
        let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(home) = path("NACHTWERK_HOME") {
            return Ok(Self::at(&home));
        }
        let xdg = |name, default| {
            let base =
                path(name).filter(|base| base.is_absolute()).or(std::env::home_dir().map(|home| home.join(default)));
            base.map(|base| base.join("nachtwerk"))
                .ok_or(Error::Input("there is no home folder; set NACHTWERK_HOME".into()))
        };
        Ok(Self {
            config: xdg("XDG_CONFIG_HOME", ".config")?,
            state: xdg("XDG_STATE_HOME", ".local/state")?,
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
        })
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    pub home: Home,
    /// A Postgres address, for several machines. Default: SQLite in the state folder.
    pub database: Option<Secret>,
    #[serde(skip)]
    pub switches: Switches,
    /// For rehearsals.
    pub simulation: Simulation,
    /// How many steps run at once, on all daemons together. Default: only `slots` limits them.
    pub concurrency: Option<NonZeroUsize>,
    /// How many on one daemon. Default: `concurrency`, or 2.
    slots: Option<NonZeroUsize>,
    /// How long the steps of a daemon that has gone silent wait for it. Default: 60s.
    lease: Option<Time>,
    /// The pause after a fault of the surroundings; it doubles with each further one. Default: 30s, for `run` 2s.
    pub backoff: Option<Time>,
    /// For the dashboard, the API and webhooks. Default: 127.0.0.1:7878, or any free port if that is taken.
    pub listen: Option<SocketAddr>,
    /// Where people reach it, if that is through a proxy or by a name. No other name is answered.
    pub url: Option<String>,
    /// They hear of every project.
    pub channels: Channels,
    /// When the digest goes out, as a crontab line, or `off`. Default: `0 7 * * *`.
    digest: Option<String>,
    /// How long there may be work without progress. Default: 2h.
    alarm_after: Option<Time>,
    /// No step starts with less room in the cache folder. Default: 1G.
    pub min_free_disk: Option<Size>,
    /// How long steps' logs are kept. Default: 90.
    pub keep_days: Option<NonZeroU16>,
    /// `provider/model`. Default: the usual one of the provider whose key is set.
    pub model: Option<String>,
    /// `builtin`, `claude-code`, `codex` or `acp:<name>`. Default: `builtin`.
    pub agent: Option<Program>,
    /// Works while that model is at its limit or down.
    pub fallback: Option<Box<Staff>>,
    /// Another program or model for one role, such as `reviewer`.
    pub roles: BTreeMap<String, Staff>,
    /// The absolute path of `claude-code` or `codex`, if it is not on the `PATH`.
    pub programs: BTreeMap<Program, PathBuf>,
    /// `anthropic` and `openai` exist without being listed.
    pub providers: BTreeMap<String, Provider>,
    /// In US dollars, by `provider/model`. None is built in.
    pub prices: BTreeMap<String, Price>,
    /// Agents that speak the Agent Client Protocol.
    pub acp: BTreeMap<String, Acp>,
    /// For all projects, before each project's own.
    pub hooks: Hooks,
    /// Folders of skills for all projects, or of one skill each.
    pub skills: Vec<PathBuf>,
    /// For all features together, from noon to noon.
    pub night: Option<SharedCap>,
    /// For one client's features together, in a calendar month.
    pub clients: BTreeMap<String, SharedCap>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SharedCap {
    /// A hard cap on what is billed.
    pub max_cost: Dollars,
}

/// A path in a configuration file that lies in `folder`.
pub(crate) fn resolve(folder: &Path, path: impl AsRef<Path>) -> PathBuf {
    let in_home = path.as_ref().strip_prefix("~").ok().zip(std::env::home_dir());
    in_home.map_or_else(|| folder.join(&path), |(rest, home)| home.join(rest))
}

/// A TOML file. A mistake is reported at its line.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(path, &text_file::read(path)?)
}

fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| Error::at(path, text, error.span().unwrap_or(0..0), plain(error.message())))
}

/// The parser's message without Rust's names for types, and with a guess in place of a list of all keys.
fn plain(message: &str) -> String {
    match message.split_once(", expected ") {
        Some((found, known)) if let Some(key) = found.strip_prefix("unknown field ") => {
            format!("{found}; {}", suggest(key.trim_matches('`'), known.split('`').skip(1).step_by(2)))
        }
        Some((found, wanted)) if wanted.starts_with("struct ") => format!("{found}, expected a table"),
        Some((found, wanted)) if wanted.starts_with("a nonzero ") => {
            format!("{found}, expected a whole number above 0")
        }
        Some((found, "u16")) => format!("{found}, expected a whole number up to 65535"),
        Some((found, "u32" | "u64" | "usize")) => format!("{found}, expected a whole number"),
        Some((found, "f64")) => format!("{found}, expected a number"),
        _ => message
            .replace("invalid socket address syntax", "write an address with its port, such as \"127.0.0.1:7878\""),
    }
}

impl Config {
    /// The file is optional, since every key has a default.
    pub fn load(home: Home, switches: Switches) -> Result<Self> {
        let path = home.file();
        let config: Self = if path.exists() { read(&path)? } else { Self::default() };
        let is_valid = |price: &Price| {
            [Some(price.input), Some(price.output), price.cache_read, price.cache_write]
                .iter()
                .flatten()
                .all(|n| (0.0..1e6).contains(n))
        };
        if let Some((model, _)) = config.prices.iter().find(|(_, price)| !is_valid(price)) {
            return Err(Error::Input(format!(
                "{}: write the prices of `{model}` as dollars for a million tokens",
                path.display()
            )));
        }
        let known = || config.providers.keys().map(String::as_str).chain(["anthropic", "openai"]);
        for (provider, _) in config.prices.keys().filter_map(|model| model.split_once('/')) {
            let fix = suggest(provider, known());
            if fix.ends_with('?') && known().all(|known| known != provider) {
                return Err(Error::Input(format!(
                    "{}: `[prices]` names no provider `{provider}`; {fix}",
                    path.display()
                )));
            }
        }
        if !(2..=600).contains(&config.lease().as_secs()) {
            return Err(Error::Input(format!("{}: `lease` must be from 2 seconds to 10 minutes", path.display())));
        }
        Ok(Self { home, switches, ..config })
    }

    pub(crate) fn slots(&self) -> usize {
        self.slots.or(self.concurrency).map_or(2, usize::from)
    }

    pub(crate) fn lease(&self) -> Duration {
        self.lease.map_or(Duration::from_mins(1), |time| time.0)
    }

    pub fn address(&self) -> SocketAddr {
        self.listen.unwrap_or(([127, 0, 0, 1], 7878).into())
    }

    pub(crate) fn min_free_disk(&self) -> u64 {
        self.min_free_disk.map_or(1 << 30, |size| size.0)
    }

    pub(crate) fn keep_logs(&self) -> Duration {
        Duration::from_hours(24 * self.keep_days.map_or(90, |days| days.get().into()))
    }

    pub fn check(&self) -> Result<()> {
        if self
            .url
            .as_ref()
            .is_some_and(|url| !url.starts_with("http") || url.trim_end_matches('/').split('/').count() != 3)
        {
            return Err(Error::Input("`url` must be such as \"https://factory.example\", without a path".into()));
        }
        self.digest().and_then(|_| if self.switches.all { Ok(()) } else { self.check_channels(None) })
    }

    pub(crate) fn digest(&self) -> Result<Option<Takt>> {
        let line = Some(self.digest.as_deref().unwrap_or("0 7 * * *")).filter(|line| *line != "off");
        let takt = line.map(|line| Takt::parse(line, None)).transpose();
        takt.map_err(|error| Error::Input(format!("{}: `digest`: {error}", self.home.file().display())))
    }

    /// Longer than a step may take.
    pub(crate) fn alarm_after(&self) -> Duration {
        self.alarm_after.map_or(Duration::from_hours(2), |time| time.0)
    }

    pub fn project_names(&self) -> Vec<String> {
        let files = std::fs::read_dir(self.home.config.join("projects")).into_iter().flatten().flatten();
        let names = files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
        let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        names.sort();
        names
    }

    /// The project of this name, or without a name the only one. A name with the prefix of simulation gives its twin.
    pub fn project(&self, name: Option<&str>) -> Result<Project> {
        if let Some(name) = name.filter(|name| name.starts_with(SIMULATED) && self.home.project_file(name).exists()) {
            return Err(Error::Input(format!("`{SIMULATED}` is reserved for simulation; rename the project `{name}`")));
        }
        let (is_twin, name) = (name.is_some_and(|name| name.starts_with(SIMULATED)), name.map(unmarked));
        let (folder, names) = (self.home.config.join("projects"), self.project_names());
        let name = match (name, &names[..]) {
            (None, [only]) => only,
            (Some(name), _) if names.iter().any(|known| known == name) => name,
            (_, []) => {
                let file = folder.join(format!("{}.toml", name.unwrap_or("<name>")));
                return Err(Error::Input(format!(
                    "there is no project yet; run `nachtwerk init REPOSITORY`, or create {} with `repository = \"…\"`",
                    file.display()
                )));
            }
            (None, _) => return Err(Error::Input(format!("name a project with --project: {}", names.join(", ")))),
            (Some(name), _) => {
                let fix = suggest(name, names.iter().map(String::as_str));
                return Err(Error::Input(format!("there is no project `{name}` in {}; {fix}", folder.display())));
            }
        };
        self.swap(Project::load(&self.home.project_file(name), name)?, is_twin)
    }
}
