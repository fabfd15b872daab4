//! Clients for the services that a factory talks to. None retries by itself: the engine does, and each call here
//! is safe to repeat.

pub mod channel;
pub mod github;

use std::time::Duration;

use nachtwerk_core::text::root_cause;
pub use reqwest::header::HeaderMap;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another try may succeed, after `pause` if the service named one.
    #[error("{cause}")]
    Passing { cause: String, pause: Option<Duration> },
    #[error("{0}")]
    Lasting(String),
}

impl Error {
    fn passing(cause: impl Into<String>) -> Self {
        Self::Passing { cause: cause.into(), pause: None }
    }
}

fn client(redirects: reqwest::redirect::Policy) -> Result<reqwest::Client, Error> {
    let builder = reqwest::Client::builder().user_agent("nachtwerk").redirect(redirects).timeout(TIMEOUT);
    builder.build().map_err(|error| {
        Error::Lasting(format!("cannot set up HTTPS: {}; install CA certificates", root_cause(&error)))
    })
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok()
}
