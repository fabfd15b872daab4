//! A scenario: what the model is scripted to say, and what goes wrong. With the same seed, the same requests to a
//! simulator, counted in their order, meet the same faults.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Failure;
use crate::model::Rule;

const PIECES: usize = 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    seed: u64,
    /// How long the model thinks.
    pub latency_ms: u64,
    /// A person merges each pull request at once.
    pub merges: bool,
    pub rules: Vec<Rule>,
    faults: Vec<Fault>,
    #[serde(skip)]
    progress: Mutex<Vec<Progress>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// `model`, `github`, `git`, `notices`, or a counterpart's variable.
    at: String,
    pub does: Kind,
    /// Only requests whose method and path hold this.
    #[serde(default)]
    on: String,
    /// So many of them pass first.
    #[serde(default)]
    after: u64,
    chance: Option<f64>,
    /// How many requests in a row it hits.
    burst: Option<u64>,
    /// How often it may begin.
    times: Option<u64>,
    seconds: Option<u16>,
    status: Option<u16>,
    #[serde(default)]
    pub text: String,
    #[serde(default)]
    set: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Refuse,
    Timeout,
    Trickle,
    Lose,
    Wrong,
    Poison,
}

struct Progress {
    dice: fastrand::Rng,
    seen: u64,
    begun: u64,
    /// Of the burst.
    left: u64,
}

impl Kind {
    /// The request then has no effect.
    pub fn prevents(self) -> bool {
        matches!(self, Self::Refuse | Self::Timeout)
    }
}

impl Scenario {
    /// A fault that silently never happened would pass for one that was survived. `exists` says whether requests can
    /// come to `git`, or to a counterpart.
    pub fn check(&self, exists: impl Fn(&str) -> bool) -> Result<(), String> {
        for (Fault { at, does, chance, text, set, status, .. }, number) in self.faults.iter().zip(1..) {
            let why = match (at.as_str(), does) {
                _ if !["model", "github", "notices"].contains(&at.as_str()) && !exists(at) => {
                    "`at` must be `model`, `github`, `notices`, a variable under a project's `[counterparts]`, or with `sim start` also `git`"
                }
                _ if chance.is_some_and(|chance| !(0.0..=1.0).contains(&chance)) => "`chance` must be from 0 to 1",
                _ if status.is_some_and(|status| !(200..600).contains(&status)) => "`status` must be from 200 to 599",
                ("notices" | "git", Kind::Wrong | Kind::Poison) => "no agent reads these replies; choose another fault",
                (_, Kind::Poison) if text.is_empty() => "it needs a `text`",
                (at, Kind::Wrong) if at != "model" && set.is_empty() => "it needs the fields to `set`",
                _ => continue,
            };
            return Err(format!("fault {number}: {why}"));
        }
        Ok(())
    }

    /// The first fault that hits this request.
    pub(super) fn draw(&self, to: &str, request: &str) -> Option<Fault> {
        let mut progress = self.progress.lock().expect("no holder panics");
        let mut seeds = fastrand::Rng::with_seed(self.seed);
        progress.resize_with(self.faults.len(), || Progress { dice: seeds.fork(), seen: 0, begun: 0, left: 0 });
        let mut hit = None;
        for (fault, it) in
            self.faults.iter().zip(&mut *progress).filter(|(it, _)| it.at == to && request.contains(&it.on))
        {
            it.seen += 1;
            let is_due = it.dice.f64() < fault.chance.unwrap_or(1.0) && it.seen > fault.after;
            if hit.is_none() && it.left == 0 && is_due && fault.times.is_none_or(|most| it.begun < most) {
                (it.begun, it.left) = (it.begun + 1, fault.burst.unwrap_or(1));
            }
            if hit.is_none() && it.left > 0 {
                it.left -= 1;
                hit = Some(fault.clone());
            }
        }
        hit
    }
}

fn cut_off() -> Response {
    Body::from_stream(stream::iter([Err::<String, _>(io::Error::other("cut off"))])).into_response()
}

impl Fault {
    fn time(&self, usual: u16) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(usual).into())
    }

    pub(super) async fn refusal(&self) -> Response {
        if self.does == Kind::Timeout {
            tokio::time::sleep(self.time(60)).await;
            return cut_off();
        }
        let body = match self.text.as_str() {
            "" => "<html><h1>Refused</h1></html>".to_owned(),
            text => json!({ "message": text, "error": { "message": text } }).to_string(),
        };
        let failure = Failure::new(self.status.unwrap_or(503), body);
        self.seconds.into_iter().fold(failure, |it, seconds| it.with("retry-after", seconds)).into_response()
    }

    pub(super) async fn spoil(self, reply: Response) -> Response {
        let (mut parts, body) = reply.into_parts();
        let bytes = to_bytes(body, usize::MAX).await.unwrap_or_default();
        parts.headers.remove(header::CONTENT_LENGTH);
        let body = match (self.does, self.at.as_str()) {
            (Kind::Lose, _) => return cut_off(),
            (Kind::Trickle, _) => {
                let pieces: Vec<_> = bytes.chunks(bytes.len() / PIECES + 1).map(<[u8]>::to_vec).collect();
                let pause = self.time(10) / PIECES as u32;
                Body::from_stream(stream::iter(pieces).then(move |piece| async move {
                    tokio::time::sleep(pause).await;
                    Ok::<_, io::Error>(piece)
                }))
            }
            // These simulators have worked it into their replies.
            (_, "model") | (Kind::Poison, "github") => bytes.into(),
            _ => match serde_json::from_slice(&bytes) {
                Ok(mut value) => {
                    parts.headers.remove(header::ETAG);
                    self.rewrite(&mut value);
                    value.to_string().into()
                }
                Err(_) => [&bytes, self.text.as_bytes()].concat().into(),
            },
        };
        Response::from_parts(parts, body)
    }

    fn rewrite(&self, value: &mut Value) {
        match value {
            Value::String(text) if self.does == Kind::Poison => *text += &format!(" {}", self.text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.rewrite(item)),
            Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| match self.set.get(name) {
                Some(wrong) => field.clone_from(wrong),
                None => self.rewrite(field),
            }),
            _ => {}
        }
    }
}
