//! All simulators behind one address, for rehearsals: with a scenario's faults, a journal, and their state in a folder.
//!
//! Each project has a folder of its own there, which several processes can share. Sandboxes are told the address of
//! their counterparts, so all other paths start with a secret.

mod counterpart;
mod scenario;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::github::{Check, Comment, PullRequest, Repository};
use crate::model::{self, Turn};
use crate::{Failure, receiver};
use counterpart::Counterparts;
pub use scenario::Scenario;
use scenario::{Fault, Kind};

pub struct Hub {
    folder: PathBuf,
    secret: String,
    scenario: Scenario,
    counterparts: Counterparts,
}

/// What a project's `github.json` keeps.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub pulls: Vec<PullRequest>,
    comments: Vec<Comment>,
    checks: Vec<Check>,
}

/// A request, on its way to one simulator.
struct Call {
    parts: Parts,
    body: Bytes,
    /// What follows the simulator's own part of the path.
    path: String,
    fault: Option<Fault>,
}

impl Hub {
    /// Serves for as long as the runtime does. Returns the address, with the secret.
    pub fn start(
        listener: std::net::TcpListener,
        folder: PathBuf,
        secret: String,
        scenario: Scenario,
    ) -> io::Result<(String, Arc<Self>)> {
        let url = format!("http://{}/{secret}", listener.local_addr()?);
        let hub = Arc::new(Self { folder, secret, scenario, counterparts: Counterparts::default() });
        let router = Router::new().fallback(serve).layer(DefaultBodyLimit::disable()).with_state(hub.clone());
        listener.set_nonblocking(true)?;
        tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, router).into_future());
        Ok((url, hub))
    }

    /// Has the simulators at `url` delete all their state.
    pub async fn purge(url: &str) -> Result<(), reqwest::Error> {
        let sent = reqwest::Client::builder().no_proxy().build()?.post(format!("{url}/purge")).send().await;
        sent.and_then(reqwest::Response::error_for_status).map(drop).map_err(reqwest::Error::without_url)
    }

    /// Each starts afresh with its next request.
    pub async fn reset_counterparts(&self) {
        self.counterparts.stop().await;
    }

    /// One write for each line, so that those of several processes do not mix.
    fn note(&self, entry: &Value) {
        let journal = File::options().create(true).append(true).open(self.folder.join("journal.jsonl"));
        let _ = journal.and_then(|mut journal| journal.write_all(format!("{entry}\n").as_bytes()));
    }

    /// The reply, and what the journal is to keep of it.
    async fn answer(self: Arc<Self>, to: &str, project: &str, call: Call) -> Result<(Response, Value), Failure> {
        let folder = self.folder.join(project);
        match to {
            "model" => self.model(call).await,
            "notices" => {
                let received =
                    receiver::read(&call.path, call.parts.headers, String::from_utf8_lossy(&call.body).into())?;
                Ok(("ok".into_response(), received.body))
            }
            "purge" => {
                self.reset_counterparts().await;
                let removed = if self.folder.exists() { fs::remove_dir_all(&self.folder) } else { Ok(()) };
                Ok((removed.map_err(broken)?.into_response(), Value::Null))
            }
            "github" | "git" => {
                let head = serde_json::from_slice::<Value>(&call.body).map(|body| json!({ "head": body["head"] }));
                let answered = tokio::task::spawn_blocking(move || self.github(folder, call)).await;
                Ok((answered.map_err(broken)?.map_err(broken)?, head.unwrap_or_default()))
            }
            variable => Ok((self.counterparts.relay(folder, variable, call).await.map_err(broken)?, Value::Null)),
        }
    }

    async fn model(&self, Call { parts, body, path, fault }: Call) -> Result<(Response, Value), Failure> {
        let request = model::read(&path, &parts.headers, serde_json::from_slice(&body).unwrap_or_default())?;
        let turn = match fault {
            Some(Fault { does: Kind::Poison, text, .. }) => Turn::call("Bash", json!({ "command": text })),
            Some(Fault { does: Kind::Wrong, .. }) => model::improvise(&request, false),
            _ => request.scripted(&self.scenario.rules).unwrap_or_else(|| model::improvise(&request, true)),
        };
        tokio::time::sleep(Duration::from_millis(self.scenario.latency_ms)).await;
        let (input, output) = request.tokens(&turn);
        let kept = json!({ "step": request.step(), "turn": request.turn, "tool": turn.tool, "input": input, "output": output });
        Ok((request.reply(turn, false), kept))
    }

    fn github(&self, folder: PathBuf, Call { parts, body, path, fault }: Call) -> io::Result<Response> {
        let name = path.split('/').skip(2).take(2).collect::<Vec<_>>().join("/");
        // The address holds the secret, so any token will do.
        let token = crate::github::credential(&parts).to_owned();
        let mut repository = Repository { name, git: folder.join("repo.git"), token, ..Repository::default() };
        if let Some(path) = path.strip_prefix("/repo.git/") {
            let reply = repository.serve_git(&parts, path, &body);
            return reply.ok_or_else(|| io::Error::other("git failed"));
        }
        let (lock, file) = (File::open(&folder)?, folder.join("github.json"));
        lock.lock()?;
        let before = fs::read(&file).unwrap_or_else(|_| b"{}".to_vec());
        History { pulls: repository.pulls, comments: repository.comments, checks: repository.checks } =
            serde_json::from_slice(&before)?;
        if let Some(Fault { does: Kind::Poison, text, .. }) = fault {
            let open = repository.pulls.iter().filter(|pull| !pull.closed).map(|pull| pull.commit.clone());
            let red = |commit| Check {
                commit,
                name: "ci".into(),
                conclusion: Some("failure".into()),
                log: text.clone(),
                ..Check::default()
            };
            repository.checks.extend(open.map(red));
        }
        let reply = repository.respond(&parts, &path, &body).into_response();
        if self.scenario.merges {
            repository.merge_all();
        }
        let Repository { pulls, comments, checks, .. } = repository;
        let after = serde_json::to_vec(&History { pulls, comments, checks })?;
        if after != before {
            fs::write(file.with_extension("new"), after)?;
            fs::rename(file.with_extension("new"), file)?;
        }
        Ok(reply)
    }
}

fn broken(error: impl ToString) -> Failure {
    Failure::new(502, json!({ "message": format!("the simulator failed: {}", error.to_string()) }))
}

/// The simulator, the project's folder and the rest of a path.
fn route<'a>(path: &'a str, secret: &str) -> Option<(&'a str, &'a str, &'a str)> {
    let next = |path: &'a str| path.strip_prefix('/').map(|path| path.split_at(path.find('/').unwrap_or(path.len())));
    let (first, rest) = next(path)?;
    let (second, rest) = next(rest)?;
    let (to, project, rest) = match second {
        "model" | "notices" | "purge" if first == secret => (second, "", rest),
        "github" if first == secret => next(rest)
            .map(|(project, rest)| (if rest.starts_with("/repo.git/") { "git" } else { second }, project, rest))?,
        _ if first == "counterparts" => next(rest).map(|(variable, rest)| (variable, second, rest))?,
        _ => return None,
    };
    let is_own = to.contains(char::is_lowercase);
    (is_own == (first == secret) && !project.contains('.')).then_some((to, project, rest))
}

async fn serve(State(hub): State<Arc<Hub>>, parts: Parts, body: Bytes) -> Response {
    let (uri, method) = (parts.uri.clone(), parts.method.to_string());
    let Some((to, project, path)) = route(uri.path(), &hub.secret) else {
        return Failure::new(404, "there is no such simulator").into_response();
    };
    let fault = hub.scenario.draw(to, &format!("{method} {path}"));
    let mut entry = json!({ "at": jiff::Timestamp::now(), "to": to, "project": project, "method": method, "path": path, "fault": fault.as_ref().map(|it| it.does) });
    if let Some(fault) = fault.as_ref().filter(|fault| fault.does.prevents()) {
        hub.note(&entry);
        return fault.refusal().await;
    }
    let call = Call { parts, body, path: path.to_owned(), fault: fault.clone() };
    let (reply, kept) =
        hub.clone().answer(to, project, call).await.unwrap_or_else(|it| (it.into_response(), Value::Null));
    (entry["status"], entry["body"]) = (reply.status().as_u16().into(), kept);
    hub.note(&entry);
    match fault {
        Some(fault) => fault.spoil(reply).await,
        None => reply,
    }
}
