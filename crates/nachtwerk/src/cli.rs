//! The command line's grammar and help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use jiff::Timestamp;
use nachtwerk_core::budget::By;
use nachtwerk_core::graph::Program;
use nachtwerk_engine::Key;
use nachtwerk_engine::config::{Dollars, Secret};

/// A dark software factory: approved specs in, verified pull requests or clear questions out.
#[derive(Parser)]
#[command(name = "nachtwerk", version)]
#[command(after_help = "Exit codes: 0 done, 1 failed or rejected, 2 bad input or usage, 3 escalated.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON, and a daemon's log too; progress stays on standard error
    #[arg(long, global = true)]
    pub json: bool,
    /// Swap the remote, GitHub, channels, counterparts and the model for simulators
    #[arg(long, global = true, help_heading = "Simulation")]
    pub simulate: bool,
    /// Keep the real model, which costs real money
    #[arg(long, global = true, help_heading = "Simulation")]
    pub real_model: bool,
    /// The simulators' faults, and the model's script
    #[arg(long, global = true, value_name = "FILE", help_heading = "Simulation")]
    pub scenario: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Play a whole night on a sample project, with a simulated model and GitHub
    Demo {
        /// An empty folder for all that it makes [default: a new temporary one]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// `builtin`, or `claude-code` or `codex` from the PATH; it gets no key of yours
        #[arg(long, default_value = "builtin")]
        agent: Program,
        /// Play it slowly, and show it in the dashboard at this address, such as 127.0.0.1:7878
        #[arg(long, value_name = "ADDR")]
        serve: Option<std::net::SocketAddr>,
    },
    /// Look at a repository, and write a project's file for it
    Init {
        /// The path or address of a git repository
        #[arg(default_value = ".")]
        repository: String,
        /// The project's name [default: the repository's or the folder's]
        #[arg(long)]
        name: Option<String>,
        /// The branch to start from [default: the repository's main one]
        #[arg(long)]
        base: Option<String>,
        /// Where the project lies in a monorepo
        #[arg(long)]
        folder: Option<PathBuf>,
        /// Whom its cost is counted for
        #[arg(long)]
        client: Option<String>,
        /// Replace the project's file if there is one
        #[arg(long)]
        force: bool,
    },
    /// Prove that a night can run, and say how to mend what cannot
    Doctor {
        /// Only this project
        #[arg(long, short)]
        project: Option<String>,
    },
    /// List the specs on a project's base branch, and queue those that have become ready
    Scan {
        /// Needed if there are several
        #[arg(long, short)]
        project: Option<String>,
        /// Also queue those that were ready before the first scan
        #[arg(long)]
        queue: bool,
    },
    /// Run one graph on one repository, in the foreground
    Run(Box<Run>),
    /// Run the factory and its dashboard for all projects, until SIGTERM or Ctrl-C
    Daemon {
        /// Exit as soon as nothing is left to do
        #[arg(long)]
        once: bool,
    },
    /// Queue specs for a project
    Submit(Submit),
    /// Start a graph or a trigger for a project, without waiting for the takt
    Start {
        /// A trigger's name, a shipped graph's such as `audit`, or a graph's file
        graph: String,
        /// For a graph that takes a note or a spec: a brief, a bug report
        text: Vec<String>,
        /// The same from a file
        #[arg(long, conflicts_with = "text", value_name = "FILE")]
        spec: Option<PathBuf>,
        /// Needed if there are several
        #[arg(long, short)]
        project: Option<String>,
    },
    /// List what is under way, open or recent, and what each waits for
    Status {
        /// Only this project
        #[arg(long, short)]
        project: Option<String>,
        /// Every feature that there has been
        #[arg(long)]
        all: bool,
        /// Print it again whenever it changes
        #[arg(long, short)]
        watch: bool,
    },
    /// Show a feature's criteria, steps and open question
    Show {
        /// Its id, or the start of it
        feature: String,
        /// Print one artifact instead: `spec`, or `node.type` such as `plan.architecture`
        #[arg(long)]
        artifact: Option<String>,
        /// Print the acceptance report instead, as the pull request has it
        #[arg(long, conflicts_with = "artifact")]
        report: bool,
    },
    /// Print the transcripts and output of a feature's steps
    Logs {
        /// Its id, or the start of it
        feature: String,
        /// Only this node's
        node: Option<String>,
        /// Go on until the feature has ended or needs you
        #[arg(long, short, conflicts_with = "json")]
        follow: bool,
        /// Include what may quote holdouts
        #[arg(long)]
        holdouts: bool,
    },
    /// Answer a feature's question
    Answer {
        /// Its id, or the start of it
        feature: String,
        /// An option's number, or `retry`, `cancel`, `approve` or `reject`
        choice: String,
        #[command(flatten)]
        help: Help,
    },
    /// Let an escalated feature go on, send a pull request back for repair, or start a cancelled or rejected feature anew
    Retry {
        /// Its id, or the start of it
        feature: String,
        #[command(flatten)]
        help: Help,
        /// Go back to this node, and keep what came before it
        #[arg(long, value_name = "NODE", conflicts_with_all = ["now", "rounds", "budget"])]
        from: Option<String>,
        /// A new run does not wait for the takt
        #[arg(long)]
        now: bool,
    },
    /// Send a feature's running agent a message
    Tell {
        /// Its id, or the start of it
        feature: String,
        #[arg(required = true)]
        text: Vec<String>,
        /// Needed if several are running
        #[arg(long)]
        node: Option<String>,
    },
    /// Change a feature's priority; a higher one goes first
    Prioritise {
        /// Its id, or the start of it
        feature: String,
        #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i8).range(-100..=100))]
        priority: i8,
    },
    /// End a feature, stopping its running steps
    Cancel {
        /// Its id, or the start of it
        feature: String,
    },
    /// Start no further steps: of one feature, of one project, or at all
    Pause(Target),
    /// Lift a pause
    Resume(Target),
    /// Show model calls, tokens and money
    Cost {
        #[command(flatten)]
        target: Target,
        /// Only this client's
        #[arg(long, conflicts_with = "feature")]
        client: Option<String>,
        /// client, project, feature, node or step [default: feature, or node for one feature]
        #[arg(long, value_parser = by)]
        by: Option<By>,
        /// The first day, such as 2027-01-01
        #[arg(long, value_name = "DAY")]
        since: Option<String>,
        /// The last day
        #[arg(long, value_name = "DAY")]
        until: Option<String>,
        /// For a spreadsheet
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// List what humans have done lately, and who
    Actions,
    /// Make, list and revoke tokens for the API and the dashboard
    #[command(subcommand)]
    Token(Token),
    /// Offer these operations to your own assistant, over MCP on standard input and output
    Mcp {
        /// Only those that change nothing
        #[arg(long)]
        read_only: bool,
    },
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of a kind of file, for completion in an editor
    Schema { of: File },
    /// List what a feature's hooks decided
    Audit {
        /// Its id, or the start of it
        feature: String,
        /// Include what may quote holdouts
        #[arg(long)]
        holdouts: bool,
    },
    /// List and delete what agents can recall
    #[command(subcommand)]
    Memory(Memory),
    /// Run a suite of specs k times against simulated counterparts, and report pass^k
    Eval(Eval),
    /// Start simulators for several machines, or remove all that was simulated
    #[command(subcommand)]
    Sim(Sim),
    /// Back up, restore or move the database
    #[command(subcommand)]
    Db(Db),
    /// Check, list and draw graphs
    #[command(subcommand)]
    Graph(Graph),
    /// See how a spec is understood
    #[command(subcommand)]
    Spec(Spec),
    /// See how a test report is read
    #[command(subcommand)]
    Report(Report),
    /// See when a crontab line fires
    #[command(subcommand)]
    Takt(Takt),
}

#[derive(Args)]
pub struct Submit {
    /// Files, or folders that hold one spec each
    #[arg(required = true)]
    pub specs: Vec<PathBuf>,
    /// Needed if there are several
    #[arg(long, short)]
    pub project: Option<String>,
    /// Do not wait for the takt, the window or room for a pull request
    #[arg(long)]
    pub now: bool,
    /// A higher one goes first [default: the spec's, or 0]
    #[arg(long, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-100..=100))]
    pub priority: Option<i64>,
    /// The specs or features to wait for, in place of those that the spec names; `--after ''` for none
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    pub after: Option<Vec<String>>,
}

#[derive(Args)]
pub struct Run {
    /// A graph's file, or the name of a shipped one such as `factory`
    pub graph: String,
    /// The path or address of a git repository; only what is committed is used
    #[arg(long)]
    pub repo: String,
    /// The branch to start from [default: the repository's HEAD]
    #[arg(long)]
    pub base: Option<String>,
    /// Where the project lies in a monorepo
    #[arg(long)]
    pub folder: Option<PathBuf>,
    /// The spec, in Markdown or Gherkin, or the text that the graph takes
    #[arg(long)]
    pub spec: Option<PathBuf>,
    /// Installs dependencies; it can reach the public package registries
    #[arg(long, value_name = "CMD")]
    pub setup: Option<String>,
    /// Must pass on the result; have it write JUnit, TAP or Go JSON to $NACHTWERK_REPORT. Can be repeated
    #[arg(long = "check", value_name = "CMD", value_parser = command)]
    pub checks: Vec<String>,
    /// A folder of tools outside /usr, to be shown read-only and put on the PATH; can be repeated
    #[arg(long = "toolchain", value_name = "DIR")]
    pub toolchains: Vec<PathBuf>,
    /// A variable for every sandbox; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Such as `anthropic/claude-sonnet-4-6`; the key comes from ANTHROPIC_API_KEY or OPENAI_API_KEY
    #[arg(long)]
    pub model: Option<String>,
    /// `builtin`, `claude-code`, `codex` or `acp:<name>`
    #[arg(long)]
    pub agent: Option<Program>,
    /// Names the run and its branch; the same key resumes it
    #[arg(long)]
    pub key: Option<Key>,
}

#[derive(Args)]
pub struct Help {
    /// Your words to the agent
    pub text: Vec<String>,
    /// Further rounds for the loop [default: 1, if it is exhausted]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub rounds: Option<u32>,
    /// Further budget [default: the same again, if it is spent]
    #[arg(long, value_name = "DOLLARS", value_parser = dollars)]
    pub budget: Option<Dollars>,
}

#[derive(Args)]
pub struct Target {
    /// Only this feature
    pub feature: Option<String>,
    /// Only this project
    #[arg(long, short, conflicts_with = "feature")]
    pub project: Option<String>,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token; it is not shown again
    Create {
        /// Who holds it, as the log will name them
        name: String,
        #[command(flatten)]
        rights: Rights,
    },
    /// Print a link that signs one browser in, within 15 minutes
    Link {
        /// Who will open it
        name: Option<String>,
        #[command(flatten)]
        rights: Rights,
    },
    /// List the tokens and signed-in browsers
    List,
    /// End a token, or the sign-ins of all links of that name
    Revoke { name: String },
}

#[derive(Args, Default)]
pub struct Rights {
    /// It can change nothing, and sees no holdouts
    #[arg(long)]
    pub read_only: bool,
    /// It sees only this client's projects
    #[arg(long)]
    pub client: Option<String>,
}

#[derive(Args)]
pub struct Eval {
    /// A suite's file [default: the shipped one]
    pub suite: Option<PathBuf>,
    /// Trials for each case [default: the suite's, or 3]
    #[arg(short)]
    pub k: Option<std::num::NonZeroU16>,
    /// Exit with 1 if pass^k is below this, such as 0.8 [default: the suite's]
    #[arg(long)]
    pub threshold: Option<f64>,
}

#[derive(Subcommand)]
pub enum Sim {
    /// Serve all projects' simulators until Ctrl-C; on one machine this is not needed
    Start {
        #[arg(long, default_value = "127.0.0.1:7879", value_name = "ADDR")]
        listen: std::net::SocketAddr,
    },
    /// Remove all simulated features and the simulators' state; what a real model cost stays
    Purge,
}

#[derive(Subcommand)]
pub enum Db {
    /// Write all state into a new SQLite file; daemons can go on working
    Backup { file: PathBuf },
    /// Fill the configured database, which must be empty, from a backup
    Restore { file: PathBuf },
    /// Copy all state into an empty Postgres database
    Copy {
        /// A postgres:// address, or where one is kept: env:VARIABLE or file:/path
        #[arg(value_parser = |text: &str| Secret::try_from(text.to_owned()))]
        to: Secret,
    },
}

#[derive(Subcommand)]
pub enum Memory {
    /// List humans' answers and the lessons of finished runs
    List {
        /// Only this project
        #[arg(long, short)]
        project: Option<String>,
    },
    /// Delete entries by their numbers
    Delete {
        #[arg(required = true)]
        entries: Vec<i64>,
    },
}

#[derive(Subcommand)]
pub enum Graph {
    /// Prove a graph, and show every fault at its line
    Check { graph: String },
    /// List the shipped graphs
    List,
    /// Draw a graph
    Show {
        #[arg(default_value = "factory")]
        graph: String,
        #[arg(long, value_enum, default_value = "mermaid")]
        format: Format,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum File {
    Nachtwerk,
    Project,
    Graph,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Svg,
    Dot,
    Mermaid,
}

#[derive(Subcommand)]
pub enum Spec {
    /// Print a spec's title, status, criteria, exclusions, dependencies and open questions
    Show { file: PathBuf },
}

#[derive(Subcommand)]
pub enum Report {
    /// Count the tests in JUnit XML, TAP or `go test -json` output, and say whether that is green
    Read {
        file: PathBuf,
        /// What the test runner exited with
        #[arg(long, allow_negative_numbers = true)]
        exit_code: i32,
    },
}

#[derive(Subcommand)]
pub enum Takt {
    /// Print the next times at which a five-field crontab line fires
    Next {
        expression: String,
        /// An IANA time zone [default: this machine's]
        #[arg(long)]
        tz: Option<String>,
        /// An RFC 3339 time, such as 2027-03-27T12:00:00Z [default: now]
        #[arg(long)]
        after: Option<Timestamp>,
        /// How many
        #[arg(short, default_value_t = 3, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
        n: u32,
    },
}

fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("an empty check would always pass") } else { Ok(text.to_owned()) }
}

fn by(text: &str) -> Result<By, &'static str> {
    By::parse(text).ok_or("use `client`, `project`, `feature`, `node` or `step`")
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

fn dollars(text: &str) -> Result<Dollars, &'static str> {
    text.trim_start_matches('$').parse().unwrap_or(f64::NAN).try_into()
}
