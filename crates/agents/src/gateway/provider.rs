//! The model proxy. It makes no call that is not reserved for, adds the credential, passes the reply on as it comes,
//! and retries what fails before the agent has seen any of it.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use nachtwerk_core::run::Halt;
use nachtwerk_core::text::root_cause;
use secrecy::ExposeSecret;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tracing::Instrument;

use super::reply::{Failure, Reply};
use super::request::Request;
use super::{MAX_BODY, OVER};
use crate::session::Session;
use crate::{Api, Model, Outage};

/// The headers that are passed on, since they say how the body is to be read.
const PASSED_ON: [&str; 2] = ["anthropic-beta", "x-openai-internal-codex-responses-lite"];
/// A subscription serves only its vendor's program, which names itself with these.
const PROGRAM_NAMES: [&str; 3] = ["user-agent", "x-app", "originator"];
const ATTEMPTS: u32 = 5;
const MAX_OVERFLOWS: usize = 12;
/// A provider that asks for a longer pause ends the attempt, which frees the slot.
const MAX_PAUSE: Duration = Duration::from_mins(5);

/// It follows no redirect, which would take the key along.
static CLIENT: LazyLock<reqwest::Result<reqwest::Client>> = LazyLock::new(|| {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(30))
        .build()
});

struct Call {
    session: Arc<Session>,
    headers: HeaderMap,
    /// Gone once the agent has its response.
    respond: Option<oneshot::Sender<Response>>,
    /// The body of that response, and the piece that ends it badly. It is kept back for as long as the provider wants
    /// to be left alone, since the agent will ask again at once.
    failed: Option<(mpsc::UnboundedSender<io::Result<Bytes>>, io::Result<Bytes>)>,
}

pub async fn forward(
    State(session): State<Arc<Session>>,
    headers: HeaderMap,
    Json(request): Json<BTreeMap<String, Box<RawValue>>>,
) -> Response {
    let request = Request::new(request, &session.assignment.model, &session.assignment.guard);
    session.was_refused.store(request.is_err(), Ordering::Relaxed);
    let request = match request {
        Ok(request) => request,
        Err(why) => return refuse(why),
    };
    let ((respond, response), span) = (oneshot::channel(), session.span.clone());
    let mut call = Call { session, headers, respond: Some(respond), failed: None };
    // A task of its own, so that the call is charged even if the agent hangs up.
    let work = async move {
        let _busy = call.session.busy();
        if let Err(halt) = call.make(request).await {
            let _ = call.session.meter.halt.set(halt);
        }
        drop(call.failed.map(|(body, end)| body.send(end)));
    };
    tokio::spawn(work.instrument(span));
    response.await.unwrap_or_else(|_| refuse(OVER))
}

fn refuse(why: &str) -> Response {
    let error = json!({ "type": "error", "error": { "type": "invalid_request_error", "message": why } });
    (StatusCode::BAD_REQUEST, Json(error)).into_response()
}

impl Call {
    async fn make(&mut self, mut request: Request) -> Result<(), Halt> {
        let session = self.session.clone();
        let (assignment, meter, model) = (&session.assignment, &session.meter, &session.assignment.model);
        let _place = meter.in_flight.acquire().await;
        if session.has_ended() {
            return Ok(());
        }
        meter.take_turn()?;
        for attempt in (1..=ATTEMPTS).take_while(|_| !session.has_ended()) {
            let mut body = request.body();
            let Some(claim) = meter.claim(body.len(), request.output_limit(), &session.closed).await? else { break };
            if claim.output < request.output_limit() {
                request.limit_output(claim.output, model);
                body = request.body();
            }
            let (size, mut reply) = (body.len(), Reply::default());
            session.closed.run_until_cancelled(self.exchange(body, &mut reply)).await;
            let usage = reply.usage(size);
            usage.into_iter().for_each(|usage| session.count(usage));
            meter.settle(claim, usage).await?;
            if (self.respond.is_none() && reply.error.is_none()) || session.has_ended() {
                let _ =
                    session.overflows.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| count.checked_sub(1));
                break;
            }

            let (failure, said) = reply.failure();
            // Some providers quote the key in an error.
            let cause = assignment.guard.redact(&format!("The provider of {} {said}", model.name));
            let usual = assignment.patience * (1 << (attempt - 1));
            let pause = match failure {
                Failure::Refused { overflows: true }
                    if session.overflows.fetch_add(2, Ordering::Relaxed) > MAX_OVERFLOWS =>
                {
                    return Err(Halt::fault(format!("The agent cannot make its conversation short enough. {cause}")));
                }
                Failure::Refused { overflows } => {
                    session.was_refused.store(!overflows, Ordering::Relaxed);
                    let own = reply.status.filter(|status| status.is_client_error() && *status != 429);
                    let body = assignment.guard.redact(&String::from_utf8_lossy(&reply.rest));
                    let passed_on = own.map(|status| (status, [(header::CONTENT_TYPE, "application/json")], body));
                    self.respond(passed_on.map_or_else(|| refuse(&cause), IntoResponse::into_response));
                    break;
                }
                Failure::Lasting(outage) => return Err(meter.step.suspend(outage, cause).await),
                Failure::RateLimit(reset) => {
                    let pause = reset.unwrap_or(usual);
                    let halt = meter.step.suspend(Outage::Limit(pause), cause.clone()).await;
                    if reset.is_some_and(|reset| reset > MAX_PAUSE) { Err(halt) } else { Ok(pause) }?
                }
                Failure::Passing(asked) => asked.unwrap_or(usual),
            };
            // Short limits without end are a fault too, so that a human hears of them.
            if attempt == ATTEMPTS || pause > MAX_PAUSE {
                return Err(Halt::Fault { cause, wait: pause.as_secs() });
            }
            tracing::warn!("{cause}; trying again in {pause:.0?}");
            session.closed.run_until_cancelled(tokio::time::sleep(pause)).await;
            if self.respond.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn respond(&mut self, response: Response) {
        drop(self.respond.take().map(|respond| respond.send(response)));
    }

    /// Fills in `reply` as it comes, so that a call that is cut short can still be charged.
    async fn exchange(&mut self, body: Vec<u8>, reply: &mut Reply) {
        let (to_agent, mut chunks) = mpsc::unbounded_channel::<io::Result<Bytes>>();
        let mut stream =
            Some(Body::from_stream(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))));
        let silence = self.session.assignment.silence;
        let silent = |_| format!("it was silent for {} seconds", silence.as_secs());
        let read = async {
            let sent = timeout(silence, send(&self.session.assignment.model, body, &self.headers)?.send()).await;
            let mut response = sent.map_err(silent)?.map_err(|error| {
                reply.never_connected = error.is_connect() || error.is_builder();
                root_cause(&error)
            })?;
            (reply.status, reply.headers) = (Some(response.status()), std::mem::take(response.headers_mut()));
            while let Some(chunk) =
                timeout(silence, response.chunk()).await.map_err(silent)?.map_err(|error| root_cause(&error))?
            {
                reply.push(self.session.assignment.model.api, &chunk);
                if reply.size > MAX_BODY {
                    return Err(format!("its reply is larger than {} MiB", MAX_BODY >> 20));
                } else if !response.status().is_success() {
                    continue;
                } else if reply.error.is_some() {
                    // One in the very first piece can still be retried without the agent knowing.
                    self.failed = stream.is_none().then(|| (to_agent.clone(), Ok(chunk)));
                    break;
                }
                let _ = to_agent.send(Ok(chunk));
                if let Some(stream) = stream.take() {
                    let kind = reply.headers.remove(header::CONTENT_TYPE).map(|kind| [(header::CONTENT_TYPE, kind)]);
                    self.respond((kind, stream).into_response());
                }
            }
            Ok(())
        };
        if let Err(why) = read.await {
            let _ = to_agent.send(Err(io::Error::other(why.clone())));
            reply.broken = Some(why);
        }
    }
}

fn send(model: &Model, body: Vec<u8>, headers: &HeaderMap) -> Result<reqwest::RequestBuilder, String> {
    let mut request = CLIENT.as_ref().map_err(|error| root_cause(error))?.post(model.endpoint());
    let is_passed_on = |name: &str| PASSED_ON.contains(&name) || (model.subscription && PROGRAM_NAMES.contains(&name));
    for (name, value) in headers.iter().filter(|(name, _)| is_passed_on(name.as_str())) {
        request = request.header(name, value);
    }
    if model.api == Api::Anthropic {
        request = request.header("anthropic-version", "2023-06-01");
    }
    if let Some(id) = &model.account_id {
        request = request.header("chatgpt-account-id", id);
    }
    request = match model.key.as_ref().map(ExposeSecret::expose_secret) {
        key if model.api == Api::Anthropic && !model.subscription => {
            request.header("x-api-key", key.unwrap_or_default())
        }
        Some(key) => request.bearer_auth(key),
        None => request,
    };
    Ok(request.header(header::CONTENT_TYPE, "application/json").body(body))
}

/// Makes the smallest call, to see whether the provider takes the key and knows the model.
pub async fn try_model(model: &Model) -> Result<(), String> {
    let hello = json!([{ "role": "user", "content": "Say OK." }]);
    let body = match model.api {
        Api::OpenAi => json!({ "model": model.name, "input": hello, "max_output_tokens": 16 }),
        _ => json!({ "model": model.name, "messages": hello, "max_tokens": 16 }),
    };
    let request = send(model, body.to_string().into(), &HeaderMap::new())?.timeout(Duration::from_mins(1));
    let response = request.send().await.map_err(|error| format!("cannot be reached: {}", root_cause(&error)))?;
    let mut reply = Reply::default();
    reply.status = Some(response.status());
    reply.push(model.api, &response.bytes().await.map_err(|error| root_cause(&error))?);
    match reply.failure() {
        // It has got past the key to find fault with the request.
        (Failure::Refused { .. }, _) => Ok(()),
        _ if reply.error.is_none() && reply.status.is_some_and(|status| status.is_success()) => Ok(()),
        (_, said) => Err(said),
    }
}
