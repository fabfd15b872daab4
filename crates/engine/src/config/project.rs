//! A project: one repository, how it is built and checked, its takt and its budget.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nachtwerk_core::artifact::{Evidence, Spec};
use nachtwerk_core::budget::{Amount, Limits, Overrides};
use nachtwerk_core::graph::{Program, Staff};
use nachtwerk_core::text::{Texts, slug};
use nachtwerk_formats::takt::{self, Takt, Window};
use nachtwerk_verify::{Check, Commands, Paths, REPORT_VARIABLE, globs};
use nachtwerk_workspace::sandbox::Service;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::github::GitHubEntry;
use super::simulation::Original;
use super::surroundings::Deployment;
use super::triggers::Trigger;
use super::{Channels, Dollars, Hooks, Pattern, Questions, Secret, ServerEntry, Size, Time};
use crate::acceptance::Language;
use crate::{Error, Result, text_file};

const TAKT: &str = "*/5 * * * *";
const BUDGET: Amount = Amount { tokens: 10_000_000, cost: 40_000_000 };
const STEP: Limits =
    Limits { turns: 200, amount: Amount { tokens: 3_000_000, cost: 10_000_000 }, time: Duration::from_hours(1) };
/// Longer than the agents' shells wait for a command.
const SILENCE: Duration = Duration::from_mins(15);
const HOLDOUT_TIME: Duration = Duration::from_mins(2);
const HOLDOUT_RUNS: usize = 2;
const RED_TIME: Duration = Duration::from_mins(5);
const MAX_CHANGED_FILES: usize = 10_000;
const MIN_COVERAGE: u8 = 80;
const MAX_OPEN_PULL_REQUESTS: usize = 10;
/// Statuses that mean "built" wherever they are used. "Approved" is not one.
const FINISHED: &str =
    "done deployed merged released shipped completed implemented archived erledigt umgesetzt abgeschlossen";
const WITHDRAWN: &str = "draft cancelled canceled rejected superseded obsolete deferred on-hold paused blocked \
    entwurf verworfen abgelehnt zurückgestellt pausiert";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Project {
    #[serde(skip)]
    pub name: String,
    /// What relative paths start from.
    #[serde(skip)]
    pub location: PathBuf,
    /// A path, or any address that git understands. Only this key is required.
    pub repository: String,
    /// The branch to start from. Default: the repository's default one; of a working copy its origin's, `main`, `master` or its only one.
    pub base: Option<String>,
    /// Where the project lies in a monorepo.
    pub folder: PathBuf,
    /// Whom its cost and its share of the night are counted for.
    pub client: Option<String>,
    /// Where specs lie, as in .gitignore.
    pub specs: Texts,
    /// The status that means "build this". Without it, a scan queues nothing.
    pub ready: Texts,
    /// More statuses that mean "built".
    pub finished: Texts,
    /// Such as `22:00-06:00`. Outside these hours, only intake runs.
    #[schemars(with = "Option<String>")]
    pub window: Option<Window>,
    /// Builds a dependent feature on the delivered branch, without waiting for its merge.
    pub stack: bool,
    /// Default: 10.
    pub max_open_pull_requests: Option<NonZeroUsize>,
    /// Every agent is told these. Intake rejects a spec that goes against them.
    pub goals: Vec<String>,
    /// The same for what must not be built.
    pub exclusions: Vec<String>,
    /// A shipped graph's name, or a path. Default: `factory`.
    pub graph: Option<String>,
    /// When queued features start, as a crontab line. Default: every five minutes.
    #[schemars(with = "Option<String>")]
    pub takt: Option<Spanned<String>>,
    /// An IANA name. Default: the machine's.
    #[schemars(with = "Option<String>")]
    pub timezone: Option<Spanned<String>>,
    /// Folders outside /usr that sandboxes see, read-only and on the `PATH`.
    pub toolchains: Vec<PathBuf>,
    /// Variables for every sandbox. `$PATH` and `$HOME` stand for the sandbox's own.
    pub env: BTreeMap<String, String>,
    /// Installs dependencies, once for each state of the lock files.
    pub setup: Option<String>,
    /// Installs tools for holdouts into their home folder.
    pub holdout_setup: Option<String>,
    /// Test secrets, as variables for every sandbox. Agents can read them.
    pub secrets: BTreeMap<String, Secret>,
    /// Variables for set-up on base alone.
    pub setup_secrets: BTreeMap<String, Secret>,
    /// What tests need running. Each sandbox starts its own.
    pub services: Vec<Service>,
    /// What set-up and builders may reach besides the public registries: `name`, `name:port` or `*.domain`.
    pub hosts: Vec<String>,
    /// The same, for set-up alone.
    pub setup_hosts: Vec<String>,
    /// All that a builder's shell may reach, in place of the registries and `hosts`.
    pub builder_hosts: Option<Vec<String>>,
    /// File names that decide what set-up installs. Default: those of npm, Python, Cargo and Go.
    pub lock_files: Option<Vec<String>>,
    /// Runs once for each verified commit. Checks and holdouts start from its result.
    pub build: Option<String>,
    /// One that writes a report to `$NACHTWERK_REPORT` is compared with base test by test. Others must exit with 0.
    pub checks: Vec<String>,
    /// Further checks, such as linters and coverage.
    pub gates: Vec<Gate>,
    /// More patterns for test files, as in .gitignore.
    pub test_paths: Vec<String>,
    /// More paths that a builder may change only with consent.
    pub protected_paths: Vec<String>,
    /// Default: 10,000.
    pub max_changed_files: Option<NonZeroUsize>,
    /// How often each holdout must pass. Default: 2.
    pub holdout_runs: Option<NonZeroUsize>,
    /// For undoing hunks, to see the builder's tests fail. Default: 5m.
    pub red_timeout: Option<Time>,
    /// Of the acceptance report. Default: `en`.
    pub language: Language,
    /// Starts the server that holdouts reach as `$PRODUCT_URL`. It must listen on `127.0.0.1:$PORT`.
    pub serve: Option<String>,
    /// For each holdout script, with the server's start. Default: 2m.
    pub holdout_timeout: Option<Time>,
    /// It goes before the factory's.
    pub model: Option<String>,
    /// It goes before the factory's.
    pub agent: Option<Program>,
    /// It goes before the factory's.
    pub fallback: Option<Box<Staff>>,
    /// They go before all of these.
    pub roles: BTreeMap<String, Staff>,
    /// Commands around tool calls, after the factory's.
    pub hooks: Hooks,
    /// MCP servers whose tools agents get.
    pub mcp: BTreeMap<String, ServerEntry>,
    /// Folders of skills, or of one skill each.
    pub skills: Vec<PathBuf>,
    /// What must not reach a model provider.
    pub personal_data: Vec<Pattern>,
    /// For one run of a feature. Each repair after its delivery is another.
    pub budget: Budget,
    /// For one step, unless its node says otherwise.
    pub step: StepLimits,
    /// All of it is optional for a repository on github.com.
    pub github: GitHubEntry,
    /// A human approves each plan and each delivery.
    pub supervised: bool,
    /// Other graphs, on a cron line, an event or a label.
    pub triggers: BTreeMap<String, Trigger>,
    /// What the graph `release` runs.
    pub deployment: Deployment,
    /// They hear of this project alone, and never of money.
    pub channels: Channels,
    /// Which of the factory's channels hear of it. Default: all.
    pub notify: Option<Texts>,
    /// What becomes of one that nobody answers.
    pub questions: Questions,
    /// Swaps its remote, GitHub, channels, counterparts and model for simulators.
    pub simulated: bool,
    /// For each variable that holds the address of a service, the command that simulates it.
    pub counterparts: BTreeMap<String, String>,
    #[serde(skip)]
    pub original: Option<Original>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    /// What its result rests on.
    kind: Evidence,
    /// The command.
    run: String,
    /// Its report's path in the project. Default: `$NACHTWERK_REPORT`.
    report: Option<String>,
    /// For coverage: the percentage of changed lines that must run. Default: 80.
    min: Option<u8>,
    /// For coverage: files that no test can run.
    #[serde(default)]
    exclude: Vec<String>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    /// Default: 40.
    max_cost: Option<Dollars>,
    /// Default: 10,000,000.
    max_tokens: Option<NonZeroU64>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepLimits {
    /// Default: 200.
    max_turns: Option<NonZeroU64>,
    /// Default: 3,000,000.
    max_tokens: Option<NonZeroU64>,
    /// Default: 10.
    max_cost: Option<Dollars>,
    /// Default: 1h.
    timeout: Option<Time>,
    /// How long an agent or its provider may do nothing. Default: 15m.
    max_silence: Option<Time>,
    /// In a delegated cgroup. Default: 8G.
    pub(super) max_memory: Option<Size>,
    /// In a delegated cgroup. Default: 4,096.
    pub(super) max_processes: Option<NonZeroU64>,
}

impl Project {
    pub(crate) fn load(path: &Path, name: &str) -> Result<Self> {
        Self::parse(path, &text_file::read(path)?, name)
    }

    pub(crate) fn parse(path: &Path, text: &str, name: &str) -> Result<Self> {
        let mut project =
            Self { name: name.to_owned(), location: path.with_file_name(""), ..super::parse(path, text)? };
        let wrong = |message: &str| Err(Error::Input(format!("{}: {message}", path.display())));
        if slug(name) != name.replace('_', "-").to_lowercase() {
            return wrong(
                "a project's name becomes part of branch names; rename the file using letters, digits and `-`",
            );
        }
        if project.repository.trim().is_empty() {
            return wrong("there is no repository; add `repository = \"<path or address>\"`");
        }
        if let Err(why) = project.settle_base() {
            return wrong(&why.to_string());
        }
        let patterns = globs(project.specs.iter().map(String::as_str));
        if let Err(why) = project.commands().and(patterns).and(project.check_surroundings()) {
            return wrong(&why);
        }
        let is_variable =
            |name: &&String| name.bytes().all(|it| it.is_ascii_uppercase() || it.is_ascii_digit() || it == b'_');
        if let Some(name) = project.counterparts.keys().find(|name| !is_variable(name)) {
            return wrong(&format!("`{name}` under `[counterparts]` must name a variable, such as PAYMENTS_URL"));
        }
        if project.specs.is_empty() && !project.ready.is_empty() {
            return wrong("`ready` needs `specs`, which says where to look");
        }
        if let Some(name) = project.mcp.keys().find(|name| slug(name) != name.replace('_', "-") || *name == "nachtwerk")
        {
            return wrong(&format!("`{name}` cannot name an MCP server; use lower-case letters, digits and `-`"));
        }
        if let Some(Pattern(pattern)) = project.personal_data.iter().find(|pattern| pattern.0.is_match("")) {
            return wrong(&format!(
                "`{pattern}` under `personal_data` matches everywhere; make it need at least one character"
            ));
        }
        if project.questions.deadline.is_some() != project.questions.default.is_some() {
            return wrong("under `[questions]`, `deadline` and `default` go together");
        }
        project.takt().map_err(|error| {
            let key = if matches!(error, takt::Error::Zone(_)) { &project.timezone } else { &project.takt };
            Error::at(path, text, key.as_ref().map_or(0..0, Spanned::span), error)
        })?;
        project.check_github().and(project.check_triggers()).map_or_else(|why| wrong(&why), |()| Ok(project))
    }

    pub fn takt(&self) -> std::result::Result<Takt, takt::Error> {
        let line = self.takt.as_ref().map_or(TAKT, |line| line.get_ref());
        Takt::parse(line, self.timezone.as_ref().map(|zone| zone.get_ref().as_str()))
    }

    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        super::resolve(&self.location, path)
    }

    /// A Gherkin file's status is its tags, of which any one will do.
    pub(crate) fn is_ready(&self, status: &str) -> bool {
        let tags = status.split(' ').filter(|tag| tag.starts_with('@'));
        tags.chain([status]).any(|status| self.ready.iter().any(|ready| Spec::key(ready) == Spec::key(status)))
    }

    pub(crate) fn is_finished(&self, status: &str) -> bool {
        let key = Spec::key(status);
        let is_usual = FINISHED.split(' ').any(|word| key.split('-').next() == Some(word));
        !self.is_ready(status) && (is_usual || self.finished.iter().any(|word| Spec::key(word) == key))
    }

    pub(crate) fn is_withdrawn(&self, status: &str) -> bool {
        !self.is_ready(status) && WITHDRAWN.split_whitespace().any(|word| Spec::key(status).starts_with(word))
    }

    pub(crate) fn max_open_pull_requests(&self) -> usize {
        self.max_open_pull_requests.map_or(MAX_OPEN_PULL_REQUESTS, usize::from)
    }

    pub(crate) fn commands(&self) -> std::result::Result<Commands, String> {
        let plain = self.checks.iter().map(|run| {
            let evidence = if run.contains(REPORT_VARIABLE) { Evidence::Tests } else { Evidence::ExitCode };
            Ok(Check { run: run.clone(), evidence, report: None, min: MIN_COVERAGE, exclude: Default::default() })
        });
        let gate = |Gate { kind, run, report, min, exclude }: &Gate| {
            let exclude = globs(exclude.iter().map(String::as_str).chain(["*.d.ts"]))?;
            Ok(Check {
                run: run.clone(),
                evidence: *kind,
                report: report.clone(),
                min: min.unwrap_or(MIN_COVERAGE),
                exclude,
            })
        };
        let checks = plain.chain(self.gates.iter().map(gate)).collect::<std::result::Result<Vec<_>, String>>()?;
        for Check { run, evidence, report, min, .. } in &checks {
            let has_report = matches!(evidence, Evidence::Tests | Evidence::Sarif | Evidence::Coverage);
            if run.trim().is_empty() {
                return Err("one of the checks is empty and would always pass; remove it".into());
            } else if has_report && report.is_none() && !run.contains(REPORT_VARIABLE) {
                return Err(format!(
                    "`{run}` must write its report to ${REPORT_VARIABLE}, or its gate must name the `report` file"
                ));
            } else if (!has_report && report.is_some()) || *min > 100 {
                return Err(format!(
                    "the gate `{run}` has a `report` that its kind does not read, or a `min` over 100; correct it"
                ));
            }
        }
        Ok(Commands {
            build: self.build.clone(),
            checks,
            serve: self.serve.clone(),
            paths: Paths::new(&self.test_paths, &self.protected_paths)?,
            max_changed_files: self.max_changed_files.map_or(MAX_CHANGED_FILES, usize::from),
            holdout_time: self.holdout_timeout.map_or(HOLDOUT_TIME, |time| time.0),
            holdout_runs: self.holdout_runs.map_or(HOLDOUT_RUNS, usize::from),
            red_time: self.red_timeout.map_or(RED_TIME, |time| time.0),
        })
    }

    /// For one run of one feature.
    pub(crate) fn budget(&self) -> Amount {
        let Budget { max_cost, max_tokens } = self.budget;
        Amount {
            tokens: max_tokens.map_or(BUDGET.tokens, NonZeroU64::get),
            cost: max_cost.map_or(BUDGET.cost, |cost| cost.0),
        }
    }

    pub(crate) fn max_silence(&self) -> Duration {
        self.step.max_silence.map_or(SILENCE, |time| time.0)
    }

    pub(crate) fn step_limits(&self) -> Limits {
        let StepLimits { max_turns, max_tokens, max_cost, timeout, .. } = self.step;
        let (turns, tokens) = (max_turns.map(NonZeroU64::get), max_tokens.map(NonZeroU64::get));
        Overrides { turns, tokens, cost: max_cost.map(|cost| cost.0), time: timeout.map(|time| time.0) }.over(STEP)
    }
}
