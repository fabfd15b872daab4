//! One repository on GitHub, with a token or as an App. This file owns the traffic: signing in, ETags, paging, the pace
//! of writes, and what an error means. Its types hold only the fields that are used, since GitHub's replies do not
//! always fit its own schema.

mod checks;
mod issues;
mod pulls;

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nachtwerk_core::text::line;
use octocrab::{GitHubError, Octocrab};
use reqwest::header::{ETAG, HeaderMap, HeaderValue, IF_NONE_MATCH, LINK};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::MutexGuard;
use tokio::sync::OnceCell;
use tokio::time::Instant;

pub use checks::Checks;
pub use issues::{Comment, Issue, Labelling};
pub use pulls::{Feedback, NewPullRequest, PullRequest};

use crate::{Error, client, number, root_cause};

/// GitHub refuses more than 65,536 characters.
pub const MAX_BODY: usize = 60_000;
const MAX_PAGES: usize = 30;
/// What GitHub asks for between writes.
const PACE: Duration = Duration::from_secs(1);
const KEPT_LOOKS: u32 = 10;

pub enum Login {
    Token(SecretString),
    App { id: u64, key: SecretString },
}

pub struct GitHub {
    /// As an App, it can only find its installation.
    api: Octocrab,
    token: Option<SecretString>,
    installed: OnceCell<Octocrab>,
    /// `owner/name`.
    repository: String,
    known: Mutex<HashMap<String, Known>>,

    /// Names that are no user's, such as Copilot's. Each such 404 would use the rate limit again.
    strangers: Mutex<HashSet<String>>,
    next_write: tokio::sync::Mutex<Instant>,
}

/// An earlier reply. Asking whether it still holds uses no rate limit.
struct Known {
    tag: HeaderValue,
    body: String,
    has_more: bool,
    /// How many looks have ended since it was last asked for.
    age: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct User {
    pub login: String,
}

/// Whether GitHub's webhook has signed `body`.
pub fn is_signed(signature: &str, secret: &SecretString, body: &[u8]) -> bool {
    octocrab::models::webhook_events::verify_signature(signature, secret.expose_secret(), body).is_ok()
}

impl GitHub {
    pub fn new(api: &str, login: Login, repository: &str) -> Result<Self, Error> {
        let wrong =
            |error| Error::Lasting(format!("`{api}` is not an address for GitHub's API: {}", root_cause(&error)));
        let builder = Octocrab::builder().base_uri(api).map_err(wrong)?;
        let (builder, token) = match login {
            Login::Token(token) => (builder.personal_token(token.clone()), Some(token)),
            Login::App { id, key } => {
                let unreadable =
                    |_| Error::Lasting("the App's `key` is not the PEM file that GitHub gave; get a new one".into());
                (builder.app_from_rsa_pem(id.into(), key.expose_secret()).map_err(unreadable)?, None)
            }
        };
        Ok(Self {
            api: builder.build_with_reqwest(client(reqwest::redirect::Policy::default())?).map_err(wrong)?,
            token,
            installed: OnceCell::new(),
            repository: repository.to_owned(),
            known: Mutex::default(),
            strangers: Mutex::default(),
            next_write: Instant::now().into(),
        })
    }

    /// For git. An App's is good for as long as git may take.
    pub async fn token(&self) -> Result<SecretString, Error> {
        match &self.token {
            Some(token) => Ok(token.clone()),
            None => {
                let token = self.api().await?.installation_token_with_buffer(SignedDuration::from_mins(30)).await;
                token.map_err(|error| self.explain(error))
            }
        }
    }

    /// Drops the replies that the last looks have not asked for, such as those about merged pull requests.
    pub fn end_look(&self) {
        let mut known = self.known.lock().expect("no holder panics");
        known.values_mut().for_each(|it| it.age += 1);
        known.retain(|_, it| it.age <= KEPT_LOOKS);
    }

    /// Reads one of each thing that is followed, which needs the same permissions.
    pub async fn try_access(&self) -> Result<(), Error> {
        for path in ["pulls", "issues", "commits/HEAD/check-runs", "commits/HEAD/status"] {
            self.get::<Value>(&format!("{path}?per_page=1")).await?;
        }
        self.may_write("ghost").await.map(drop)
    }

    async fn api(&self) -> Result<&Octocrab, Error> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        if self.token.is_some() {
            return Ok(&self.api);
        }
        let install = async || {
            let Installation { id } = self.api.get(self.route("installation"), None::<&()>).await?;
            self.api.installation(id.into())
        };
        self.installed.get_or_try_init(install).await.map_err(|error| self.explain(error))
    }

    fn route(&self, path: &str) -> String {
        format!("/repos/{}/{path}", self.repository)
    }

    /// A reply, and whether another page follows. None if there is no such thing.
    async fn fetch<T: Serialize + DeserializeOwned>(&self, path: &str) -> Result<Option<(T, bool)>, Error> {
        let (api, known) = (self.api().await?, || self.known.lock().expect("no holder panics"));
        let tag = known().get_mut(path).map(|it| {
            it.age = 0;
            (IF_NONE_MATCH, it.tag.clone())
        });
        let reply = api._get_with_headers(self.route(path), Some(HeaderMap::from_iter(tag))).await;
        let reply = reply.map_err(|error| self.explain(error))?;
        let odd = |error| Error::passing(format!("GitHub's answer for {path} cannot be read: {error}"));
        if reply.status() == 304
            && let Some(it) = known().get(path)
        {
            return Ok(Some((serde_json::from_str(&it.body).map_err(odd)?, it.has_more)));
        } else if [404, 410].contains(&reply.status().as_u16()) {
            return Ok(None);
        }
        let reply = octocrab::map_github_error(reply).await.map_err(|error| self.explain(error))?;
        let has_more =
            reply.headers().get(LINK).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains("rel=\"next\""));
        let tag = reply.headers().get(ETAG).cloned();
        let text = api.body_to_string(reply).await.map_err(|error| self.explain(error))?;
        let value: T = serde_json::from_str(&text).map_err(odd)?;
        let (body, mut known) = (serde_json::to_string(&value).map_err(odd)?, known());

        known.extend(tag.map(|tag| (path.to_owned(), Known { tag, body, has_more, age: 0 })));
        Ok(Some((value, has_more)))
    }

    async fn get<T: Serialize + DeserializeOwned>(&self, path: &str) -> Result<(T, bool), Error> {
        let missing = || Error::Lasting(format!("GitHub answered 404 for {}.\n{ACCESS}", self.route(path)));
        self.fetch(path).await?.ok_or_else(missing)
    }

    /// All pages, each read by `items`, which can also end the list by giving none. Pages are counted here, so the token
    /// follows no link. An item that has slid onto the next page in between is taken once.
    async fn pages<P, T>(&self, path: &str, items: impl Fn(P) -> Vec<T>, id: fn(&T) -> u64) -> Result<Vec<T>, Error>
    where
        P: Serialize + DeserializeOwned,
    {
        let (mut all, mut seen, joint) = (Vec::new(), HashSet::new(), if path.contains('?') { '&' } else { '?' });
        for page in 1..=MAX_PAGES {
            let (body, has_more) = self.get(&format!("{path}{joint}per_page=100&page={page}")).await?;
            let found = items(body);
            // A page can be unchanged though one has come to follow it.
            let goes_on = (has_more || found.len() == 100) && !found.is_empty();
            all.extend(found.into_iter().filter(|item| seen.insert(id(item))));
            if !goes_on {
                return Ok(all);
            }
        }
        Err(Error::Lasting(format!(
            "{} lists more than {MAX_PAGES}00 items, which is too many to follow",
            self.route(path)
        )))
    }

    async fn list<T: Serialize + DeserializeOwned>(&self, path: &str, id: fn(&T) -> u64) -> Result<Vec<T>, Error> {
        self.pages(path, |items| items, id).await
    }

    /// Sends one write, with its failure as octocrab has it.
    async fn write<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<octocrab::Result<T>, Error> {
        self.write_in(self.turn().await, method, path, body).await
    }

    async fn turn(&self) -> MutexGuard<'_, Instant> {
        let next = self.next_write.lock().await;
        tokio::time::sleep_until(*next).await;
        next
    }

    async fn write_in<T: DeserializeOwned>(
        &self,
        mut turn: MutexGuard<'_, Instant>,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<octocrab::Result<T>, Error> {
        let (api, route) = (self.api().await?, self.route(path));
        *turn = Instant::now() + PACE;
        Ok(match method {
            "PUT" => api.put(route, Some(body)).await,
            "PATCH" => api.patch(route, Some(body)).await,
            _ => api.post(route, Some(body)).await,
        })
    }

    fn explain(&self, error: octocrab::Error) -> Error {
        let octocrab::Error::GitHub { source, .. } = error else {
            return Error::passing(format!("GitHub gave no usable answer: {}", root_cause(&error)));
        };
        let cause =
            format!("GitHub answered {} for {}: {}", source.status_code, self.repository, line(&details(&source), 400));
        let header = |name| number(source.headers.as_ref()?, name);
        let is_spent = header("x-ratelimit-remaining") == Some(0);
        let is_limited =
            is_spent || header("retry-after").is_some() || source.message.to_lowercase().contains("rate limit");
        match source.status_code.as_u16() {
            status @ (403 | 429) if is_limited || status == 429 => {
                let now = Timestamp::now().as_second() as u64;
                let reset = header("x-ratelimit-reset").filter(|_| is_spent).map(|reset| reset.saturating_sub(now) + 1);
                Error::Passing {
                    cause,
                    pause: Some(Duration::from_secs(header("retry-after").or(reset).unwrap_or(60))),
                }
            }
            401 | 403 | 404 => Error::Lasting(format!("{cause}\n{ACCESS}")),
            408 | 500.. => Error::passing(cause),
            _ => Error::Lasting(cause),
        }
    }
}

const ACCESS: &str = "Check the repository's name, and that the token or App has the permissions in docs/github.md.";

fn details(error: &GitHubError) -> String {
    let each = error
        .errors
        .iter()
        .flatten()
        .map(|detail| detail["message"].as_str().map_or(detail.to_string(), str::to_owned));
    std::iter::once(error.message.clone()).chain(each).collect::<Vec<_>>().join("; ")
}

/// `text` as one value of a query or one part of a path.
fn escaped(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}
