//! Each command: call one operation of the engine, and print its result as text or as JSON.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use clap::CommandFactory;
use jiff::Timestamp;
use nachtwerk_engine::adopt::{self, Adoption, Health, Probe};
use nachtwerk_engine::config::{Config, Home, Project, Switches, schema};
use nachtwerk_engine::costs::Selection;
use nachtwerk_engine::operator::{Action, Grant, Operator};
use nachtwerk_engine::views::local;
use nachtwerk_engine::{Error, Factory, Order, Result, Submitted, draw, graphs, read_spec};
use nachtwerk_formats::report::{self, Status};
use nachtwerk_formats::takt::Takt;
use nachtwerk_workspace::At;
use serde_json::{Value, json};

use crate::cli::{self, Cli, Command, Format, Help, Target};
use crate::print::{self, Printer};
use crate::{demo, follow, simulate, work};

static SWITCHES: OnceLock<Switches> = OnceLock::new();

pub fn switches() -> Switches {
    SWITCHES.get().cloned().unwrap_or_default()
}

pub fn config() -> Result<Config> {
    Config::load(Home::from_environment()?, switches())
}

async fn factory() -> Result<Arc<Factory>> {
    Factory::open(config()?).await
}

async fn me() -> Result<Operator> {
    Ok(Operator::local(factory().await?, "command line"))
}

/// With the feature whose id starts with `prefix`.
async fn me_at(prefix: &str) -> Result<(Operator, String)> {
    let me = me().await?;
    me.factory.resolve(prefix).await.map(|id| (me, id))
}

pub async fn execute(Cli { command, json, simulate, real_model, scenario }: Cli) -> Result<ExitCode> {
    let works = match command {
        Command::Eval(_) | Command::Sim(_) => true,
        // Whoever forgot the switch would get the real thing.
        Command::Run(_) | Command::Daemon { .. } | Command::Doctor { .. } => simulate,
        _ => false,
    };
    if (real_model || scenario.is_some()) && !works {
        return Err(Error::Input(
            "--real-model and --scenario are for what runs steps: `run --simulate`, `daemon --simulate`, `eval`".into(),
        ));
    }
    SWITCHES.get_or_init(|| Switches {
        all: simulate,
        real_model,
        scenario,
        host: simulate::host,
        ..Switches::default()
    });
    let out = Printer { json };
    match command {
        Command::Demo { dir, agent, serve } => return demo::play(dir, agent, serve, out).await,
        Command::Run(arguments) => return work::run(*arguments, out).await,
        Command::Daemon { once } => work::daemon(once, json).await?,
        Command::Init { repository, name, base, folder, client, force } => {
            let adoption =
                Adoption { repository, name, base, folder: folder.unwrap_or_default(), client, replaces: force };
            let adopted = adopt::init(&config()?, adoption).await?;
            let next = format!("Next: nachtwerk doctor -p {}", adopted.name);
            out.print(&adopted, || format!("{}\nThis is now {}. {next}", adopted.text, adopted.file.display()));
        }
        Command::Doctor { project } => return doctor(project.as_deref(), out).await,
        Command::Scan { project, queue } => {
            let me = me().await?;
            let specs = me.factory.scan(project.as_deref(), queue).await?;
            if queue {
                me.log("queue what was offered", project.as_deref().unwrap_or_default(), "").await?;
            }
            out.print(&json!({ "specs": specs }), || print::sightings(&specs));
        }
        Command::Submit(arguments) => submit(arguments, out).await?,
        Command::Start { graph, text, spec, project } => {
            let feature = me().await?.start(project.as_deref(), &graph, text.join(" "), spec.as_deref()).await?;
            out.print(&feature, || print::features(std::slice::from_ref(&feature)));
        }
        Command::Status { project, all, watch } => {
            follow::status(&me().await?, project.as_deref(), all, watch, out).await?
        }
        Command::Show { feature, artifact, report } => show(&feature, artifact, report, out).await?,
        Command::Report(cli::Report::Read { file, exit_code }) => read_report(&file, exit_code, out)?,
        Command::Logs { feature, node, follow, holdouts } => {
            let (me, id) = me_at(&feature).await?;
            if follow {
                follow::logs(&me, &id, node.as_deref(), holdouts).await?;
            } else {
                let steps = me.factory.logs(&id, node.as_deref(), holdouts).await?;
                out.print(&json!({ "steps": steps }), || print::logs(&steps));
            }
        }
        Command::Answer { feature, choice, help: Help { text, rounds, budget } } => {
            act(&feature, Action::Answer { choice, text: text.join(" "), rounds, budget, question_id: None }, out)
                .await?
        }
        Command::Retry { feature, help, from: Some(node), .. } => {
            act(&feature, Action::Rewind { node, text: help.text.join(" ") }, out).await?
        }
        Command::Retry { feature, help: Help { text, rounds, budget }, now, .. } => {
            act(&feature, Action::Retry { text: text.join(" "), rounds, budget, now }, out).await?
        }
        Command::Tell { feature, text, node } => {
            act(&feature, Action::Tell { text: text.join(" "), node }, out).await?
        }
        Command::Prioritise { feature, priority } => act(&feature, Action::Prioritise { priority }, out).await?,
        Command::Cancel { feature } => act(&feature, Action::Cancel, out).await?,
        Command::Pause(target) => pause(target, true, out).await?,
        Command::Resume(target) => pause(target, false, out).await?,
        Command::Cost { target: Target { mut feature, project }, client, by, since, until, csv } => {
            let me = me().await?;
            if let Some(id) = &mut feature {
                *id = me.factory.resolve(id).await?;
            }
            let costs = me.costs(Selection { feature, project, client, by, since, until, scope: None }).await?;
            if csv {
                // A reader such as `head` may leave early.
                let _ = crate::csv::costs(&costs);
            } else {
                out.print(&costs, || print::costs(&costs));
            }
        }
        Command::Actions => {
            let deeds = me().await?.deeds(None).await?.items;
            let rows =
                deeds.iter().rev().map(|it| [local(it.at), it.author.clone(), it.action.clone(), it.subject.clone()]);
            out.print(&json!({ "actions": deeds }), || print::table(rows));
        }
        Command::Token(command) => token(command, out).await?,
        Command::Mcp { read_only } => {
            let me = Operator { may_act: !read_only, ..Operator::local(factory().await?, "MCP") };
            nachtwerk_web::mcp::serve(me).await.at("standard input or output")?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "nachtwerk", &mut script);
            Printer { json: false }.print(&(), || String::from_utf8_lossy(&script).into_owned());
        }
        Command::Schema { of } => {
            Printer { json: false }.print(&(), || match of {
                cli::File::Nachtwerk => format!("{:#}", schema::of::<Config>().as_value()),
                cli::File::Project => format!("{:#}", schema::of::<Project>().as_value()),
                cli::File::Graph => schema::GRAPH.into(),
            });
        }
        Command::Audit { feature, holdouts } => {
            let (me, id) = me_at(&feature).await?;
            let decisions = me.factory.audit(&id, holdouts).await?;
            out.print(&json!({ "decisions": decisions }), || print::audit(&decisions));
        }
        Command::Memory(cli::Memory::List { project }) => {
            let entries = factory().await?.memory(project.as_deref()).await?;
            out.print(&json!({ "entries": entries }), || print::memory(&entries));
        }
        Command::Memory(cli::Memory::Delete { entries }) => {
            let me = me().await?;
            for entry in &entries {
                me.factory.forget(*entry).await?;
                me.log("forget", &format!("memory {entry}"), "").await?;
            }
            out.print(&json!({ "deleted": entries }), || "Deleted.".into());
        }
        Command::Eval(arguments) => return simulate::eval(arguments, config()?, out).await,
        Command::Sim(command) => simulate::command(command, config()?, out).await?,
        Command::Db(command) => {
            let factory = factory().await?;
            let (rows, next) = match command {
                cli::Db::Backup { file } => {
                    (factory.back_up(&file).await?, "The file holds holdouts and clients' code.")
                }
                cli::Db::Restore { file } => (factory.restore_from(&file).await?, "Start the daemon."),
                cli::Db::Copy { to } => (factory.copy_to(&to).await?, "Now set `database` in nachtwerk.toml."),
            };
            out.print(&json!({ "rows": rows }), || format!("Copied {rows} rows. {next}"));
        }
        Command::Graph(command) => graph(command, out)?,
        Command::Spec(cli::Spec::Show { file }) => {
            let spec = read_spec(&file)?;
            let mut shown = json!(spec);
            shown.as_object_mut().into_iter().for_each(|it| it.retain(|key, _| key != "text" && key != "part_of"));
            out.print(&shown, || print::spec(&spec));
        }
        Command::Takt(cli::Takt::Next { expression, tz, after, n }) => {
            let takt = Takt::parse(&expression, tz.as_deref()).map_err(|error| Error::Input(error.to_string()))?;
            let ticks = std::iter::successors(takt.next(after.unwrap_or_else(Timestamp::now)), |&tick| takt.next(tick));
            let times: Vec<_> = ticks
                .take(n as usize)
                .map(|tick| tick.display_with_offset(takt.zone().to_offset(tick)).to_string())
                .collect();
            out.print(&json!({ "times": times }), || times.join("\n"));
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn show(prefix: &str, artifact: Option<String>, report: bool, out: Printer) -> Result<()> {
    let (me, id) = me_at(prefix).await?;
    if report {
        let (report, markdown) = me.factory.report(&id).await?;
        out.print(&report, || markdown);
    } else if let Some(name) = artifact {
        let artifact = me.factory.artifact(&id, &name).await?;
        let text = artifact.as_str().or(artifact["text"].as_str().filter(|_| name.ends_with("spec")));
        out.print(&artifact, || text.map_or_else(|| format!("{artifact:#}"), str::to_owned));
    } else {
        let detail = me.show(&id, true).await?;
        out.print(&detail, || print::detail(&detail));
    }
    Ok(())
}

/// Does something to a feature, and prints where it stands afterwards.
async fn act(prefix: &str, action: Action, out: Printer) -> Result<()> {
    let (me, id) = me_at(prefix).await?;
    let feature = me.act(&id, action).await?;
    out.print(&feature, || print::features(std::slice::from_ref(&feature)));
    Ok(())
}

async fn token(command: cli::Token, out: Printer) -> Result<()> {
    let me = me().await?;
    match command {
        cli::Token::Create { name, rights: cli::Rights { read_only, client } } => {
            let token = me.factory.grant(Grant { name: name.clone(), read_only, client }).await?;
            me.log("create token", &name, "").await?;
            out.print(&json!({ "token": token }), || token.clone());
        }
        cli::Token::Link { name, rights: cli::Rights { read_only, client } } => {
            let name = name.unwrap_or("browser".into());
            let link = me.factory.link(Grant { name: name.clone(), read_only, client }).await?;
            me.log("create link", &name, "").await?;
            out.print(&json!({ "link": link }), || link.clone());
        }
        cli::Token::List => {
            let tokens = me.factory.tokens().await?;
            let rows = tokens.iter().map(|it| {
                let kind = if it.read_only { "read-only" } else { "operator" }.to_owned()
                    + if it.unused_link { ", unused link" } else { "" };
                let until = it.expires_at.map(|at| format!("until {}", local(at))).unwrap_or_default();
                [it.name.clone(), kind, it.client.clone().unwrap_or("all clients".into()), until]
            });
            out.print(&json!({ "tokens": tokens }), || {
                if tokens.is_empty() { "There is no token.".into() } else { print::table(rows) }
            });
        }
        cli::Token::Revoke { name } => {
            me.factory.revoke(&name).await?;
            me.log("revoke token", &name, "").await?;
            out.print(&json!({ "revoked": name }), || "Revoked.".into());
        }
    }
    Ok(())
}

/// Queues nothing unless all the specs can be read.
async fn submit(cli::Submit { specs, project, now, priority, after }: cli::Submit, out: Printer) -> Result<()> {
    let config = config()?;
    let mut orders = Order::for_specs(&config, config.project(project.as_deref())?, &specs).await?;
    for order in &mut orders {
        let ids = after.as_ref().map(|ids| ids.iter().map(|id| id.trim().to_owned()).filter(|id| !id.is_empty()));
        (order.priority, order.dependencies) = (priority, ids.map(Iterator::collect));
    }
    let factory = Factory::open(config).await?;
    let submitted = Operator::local(factory.clone(), "command line").submit_orders(&orders, now).await?;
    for (id, _) in submitted.iter().filter(|(_, how)| *how == Submitted::Known) {
        eprintln!("{id} was submitted before with the same criteria, and is not queued again.");
    }
    let features = factory.summaries_of(submitted.iter().map(|(id, _)| id.as_str())).await?;
    out.print(&json!({ "features": features }), || print::features(&features));
    if factory.workers().await?.is_empty() {
        eprintln!("{}", print::NO_DAEMON);
    }
    Ok(())
}

async fn doctor(project: Option<&str>, out: Printer) -> Result<ExitCode> {
    let mut probes = Vec::new();
    let report = |probe: Probe| {
        if !out.json {
            out.print(&probe, || print::probe(&probe));
        }
        probes.push(probe);
    };
    adopt::doctor(config()?, project, report).await?;
    let ok = probes.iter().all(|probe| probe.health != Health::Failed);
    out.print(&json!({ "ok": ok, "probes": probes }), || {
        if ok { "\nA night can run." } else { "\nMend what has failed, then run this again." }.into()
    });
    Ok(if ok { ExitCode::SUCCESS } else { crate::FAILED.into() })
}

async fn pause(Target { feature, project }: Target, paused: bool, out: Printer) -> Result<()> {
    let me = me().await?;
    let pauses = match feature {
        Some(prefix) => {
            me.act(&me.factory.resolve(&prefix).await?, if paused { Action::Pause } else { Action::Resume }).await?;
            me.pauses().await?
        }
        None => me.set_paused(project.as_deref(), paused).await?,
    };
    out.print(&json!({ "pauses": pauses }), || {
        if pauses.is_empty() { "No pause is left.".into() } else { print::pauses(&pauses).trim().into() }
    });
    Ok(())
}

/// A report that cannot be read is bad input, and its JSON still says that it is not green.
fn read_report(file: &Path, exit_code: i32, out: Printer) -> Result<()> {
    let mut bytes = Vec::new();
    let opened = File::open(file).and_then(|file| file.take(report::MAX_SIZE as u64 + 1).read_to_end(&mut bytes));
    let read = opened
        .map_err(|error| format!("{error}; without a report nothing is green"))
        .and_then(|_| report::tests(&bytes).map_err(|error| error.to_string()));
    let count = |status| read.as_ref().map_or(0, |tests| tests.count(status));
    let [passed, failed, skipped, errors] = [Status::Passed, Status::Failed, Status::Skipped, Status::Error].map(count);
    let green = read.as_ref().is_ok_and(|tests| tests.is_green(exit_code));
    if read.is_ok() || out.json {
        let data = json!({ "passed": passed, "failed": failed, "skipped": skipped, "errors": errors, "green": green });
        out.print(&data, || {
            format!(
                "{passed} passed, {failed} failed, {skipped} skipped, {errors} errors: {}",
                if green { "green" } else { "not green" }
            )
        });
    }
    read.map(drop).map_err(|why| Error::Input(format!("cannot read {}: {why}", file.display())))
}

fn graph(command: cli::Graph, out: Printer) -> Result<()> {
    let load = |name: &str| graphs::load(name, Path::new(""));
    match command {
        cli::Graph::Check { graph } => {
            let checked = load(&graph);
            if let (Err(Error::Graph { file, text, faults }), true) = (&checked, out.json) {
                let describe = |fault: &nachtwerk_core::graph::Fault| {
                    let line = text[..fault.at.start].matches('\n').count() + 1;
                    json!({ "file": file, "line": line, "proof": fault.proof, "message": fault.message, "fix": fault.fix })
                };
                out.print(
                    &json!({ "ok": false, "faults": faults.iter().map(describe).collect::<Value>() }),
                    String::new,
                );
            }
            let graph = checked?;
            let report = json!({ "ok": true, "name": graph.name, "nodes": graph.nodes.len(), "faults": [] });
            out.print(&report, || format!("{}: all five proofs hold ({} nodes)", graph.name, graph.nodes.len()));
        }
        cli::Graph::List => {
            let all = graphs::shipped().into_iter().map(load).collect::<Result<Vec<_>>>()?;
            let listed: Value =
                all.iter().map(|graph| json!({ "name": graph.name, "description": graph.description })).collect();
            out.print(&json!({ "graphs": listed }), || {
                print::table(all.iter().map(|g| [g.name.clone(), g.description.clone()]))
            });
        }
        cli::Graph::Show { graph, format } => {
            let graph = load(&graph)?;
            let drawing = match format {
                Format::Svg => draw::svg(&graph)?,
                Format::Dot => draw::dot(&graph),
                Format::Mermaid => draw::mermaid(&graph),
            };
            out.print(&json!({ "name": graph.name, "drawing": drawing }), || drawing.clone());
        }
    }
    Ok(())
}
