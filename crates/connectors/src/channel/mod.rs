//! The ways in which a message reaches a person. Each keeps the message's words as text, within its service's limits.
//! Addresses are secrets, so no error repeats one.

mod mail;
pub mod webhook;

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nachtwerk_core::text::{Texts, clip, line, printable};
use reqwest::{RequestBuilder, Url};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::io::AsyncWriteExt;

use crate::{Error, TIMEOUT, client, number, root_cause};

/// In the configuration, `S` says where each secret is kept.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Channel<S = SecretString> {
    Slack {
        /// Of an incoming webhook.
        url: S,
    },
    Ntfy {
        /// It ends with the topic.
        url: S,
        /// For a topic that needs one.
        token: Option<S>,
    },
    Mail {
        /// An smtp:// or smtps:// address.
        url: S,
        /// The sender.
        from: String,
        /// The recipients.
        to: Texts,
    },
    Webhook {
        /// It gets each notice as JSON.
        url: S,
        /// Signs it, as Standard Webhooks says.
        secret: Option<S>,
    },
    Command {
        /// It runs outside any sandbox, with the notice on standard input.
        run: String,
    },
}

/// As it is stored, and as a webhook or a command gets it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Message {
    #[serde(rename = "type")]
    pub kind: String,
    /// The same when it is sent again.
    pub id: String,
    pub subject: String,
    /// Plain text.
    pub text: String,
    #[serde(flatten)]
    pub data: Map<String, Value>,
}

impl<S> Channel<S> {
    /// The same channel with what `read` makes of each of its secrets.
    pub fn map<'a, T, E>(&'a self, mut read: impl FnMut(&'a S) -> Result<T, E>) -> Result<Channel<T>, E> {
        Ok(match self {
            Self::Slack { url } => Channel::Slack { url: read(url)? },
            Self::Ntfy { url, token } => {
                Channel::Ntfy { url: read(url)?, token: token.as_ref().map(read).transpose()? }
            }
            Self::Mail { url, from, to } => Channel::Mail { url: read(url)?, from: from.clone(), to: to.clone() },
            Self::Webhook { url, secret } => {
                Channel::Webhook { url: read(url)?, secret: secret.as_ref().map(read).transpose()? }
            }
            Self::Command { run } => Channel::Command { run: run.clone() },
        })
    }

    /// The simulators speak no mail and run no command, so those arrive as webhooks.
    pub fn simulated(&self, simulators: &str) -> Channel {
        let url = |path| format!("{simulators}/notices/{path}").into();
        match self {
            Self::Slack { .. } => Channel::Slack { url: url("slack") },
            Self::Ntfy { .. } => Channel::Ntfy { url: url("topic"), token: None },
            _ => Channel::Webhook { url: url("hook"), secret: None },
        }
    }
}

impl Channel {
    /// Refuses what no attempt could send.
    pub fn check(&self) -> Result<(), Error> {
        match self {
            Self::Slack { url } => address(url).map(drop),
            Self::Ntfy { url, .. } => topic(url).map(drop),
            Self::Mail { url, from, to } => {
                mail::transport(url).and(mail::letter(from, to, &Message::default())).map(drop)
            }
            Self::Webhook { url, secret } => address(url).and(secret.as_ref().map(webhook::key).transpose()).map(drop),
            Self::Command { .. } => Ok(()),
        }
    }

    /// `folder` is where a command starts.
    pub async fn send(&self, message: &Message, folder: &Path) -> Result<(), Error> {
        let Message { subject, text, id, kind, .. } = message;
        let post = |url| Ok::<_, Error>(client(reqwest::redirect::Policy::none())?.post::<Url>(url));
        match self {
            Self::Slack { url } => {
                // Without this, `<!channel>` in an agent's words would ring everyone.
                let text = clip(&format!("{subject}\n{text}\n{id}"), 3500)
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace('>', "&gt;");
                let body = json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false });
                deliver(post(address(url)?)?.json(&body), &[400, 403, 404, 410]).await
            }
            Self::Ntfy { url, token } => {
                // As JSON to the root, since a header could not hold every title. Over 4,096 bytes it would become a file.
                let (root, topic) = topic(url)?;
                let priority = if kind == "alarm" { 4 } else { 3 };
                let text = clip(&format!("{text}\n{id}"), 3900);
                let request = post(root)?.json(
                    &json!({ "topic": topic, "title": line(subject, 200), "message": text, "priority": priority }),
                );
                deliver(token.iter().fold(request, |it, token| it.bearer_auth(token.expose_secret())), &[400, 413])
                    .await
            }
            Self::Mail { url, from, to } => mail::send(url, from, to, message).await,
            Self::Webhook { url, secret } => {
                deliver(webhook::fill(post(address(url)?)?, secret.as_ref(), message)?, &[410]).await
            }
            Self::Command { run } => {
                let ran = tokio::time::timeout(TIMEOUT, command(run, folder, message)).await;
                ran.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()))
                    .map_err(|error| Error::passing(format!("it failed: {error}")))
            }
        }
    }
}

fn address(url: &SecretString) -> Result<Url, Error> {
    let url = Url::parse(url.expose_secret()).ok().filter(|url| url.scheme().starts_with("http"));
    url.ok_or_else(|| Error::Lasting("its `url` must be an https:// or http:// address".into()))
}

fn topic(url: &SecretString) -> Result<(Url, String), Error> {
    let mut root = address(url)?;
    let path = root.path().trim_end_matches('/').to_owned();
    let (above, topic) =
        path.rsplit_once('/').ok_or_else(|| Error::Lasting("its `url` must end with the topic".into()))?;
    root.set_path(&format!("{above}/"));
    Ok((root, topic.to_owned()))
}

/// `lasting` are the statuses that another attempt would get too.
async fn deliver(request: RequestBuilder, lasting: &[u16]) -> Result<(), Error> {
    let response = request
        .send()
        .await
        .map_err(|error| Error::passing(format!("it cannot be reached: {}", root_cause(&error))))?;
    let cause = format!("it answered {}", response.status());
    match response.status().as_u16() {
        200..300 => Ok(()),
        status if lasting.contains(&status) => Err(Error::Lasting(cause)),
        _ => Err(Error::Passing { cause, pause: number(response.headers(), "retry-after").map(Duration::from_secs) }),
    }
}

/// The message never becomes part of the command line.
async fn command(run: &str, folder: &Path, message: &Message) -> std::io::Result<()> {
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", run]).current_dir(folder).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    shell
        .env("NACHTWERK_SUBJECT", line(&message.subject, 200))
        .env("NACHTWERK_TEXT", printable(&clip(&message.text, 60_000)));
    let mut child = shell.kill_on_drop(true).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // It need not read it.
        let _ = input.write_all(format!("{}\n", json!(message)).as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    let failure = format!("{} {}", output.status, line(&String::from_utf8_lossy(&output.stderr), 300));
    if output.status.success() { Ok(()) } else { Err(std::io::Error::other(failure)) }
}
