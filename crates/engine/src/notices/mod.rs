//! Telling humans. A notice is composed with the event that it reports, and sent from the outbox at least once.
//!
//! No notice holds a holdout or the words of a node that saw one. Only the factory's own channels hear of money.

mod compose;
mod digest;
mod watch;

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nachtwerk_connectors::Error as Failure;
use nachtwerk_connectors::channel::{Channel, Message};
use nachtwerk_store::Notice;
use tokio_util::sync::CancellationToken;

pub(crate) use compose::{about, id_of};
pub(crate) use watch::Watch;

use crate::config::{Secret, open_channel};
use crate::crash::Point;
use crate::troubles::Troubles;
use crate::worker::POLL;
use crate::{Error, Factory, Result};

const MAX_PAUSE: Duration = Duration::from_hours(1);
/// About two days. After that, one notice must not hold up its channel any longer.
const MAX_ATTEMPTS: i64 = 55;

impl Factory {
    /// Sends notices as they come, each channel apart from the others. Once `stop` is cancelled, it sends what is due and
    /// returns.
    pub(crate) async fn send_notices(&self, backoff: impl Fn() -> Duration, stop: &CancellationToken) {
        let (mut sending, mut troubles) = (FuturesUnordered::new(), Troubles::default());
        loop {
            let is_last = stop.is_cancelled();
            // Sends share this task and may hold the database's one connection, so they must go on meanwhile.
            let claim = async {
                troubles
                    .note("notices", self.store.claim_notice(self.only_simulates()).await.map_err(Error::from))
                    .flatten()
            };
            let mut settled = false;
            let claimed = tokio::select! {
                claimed = claim => claimed,
                () = async { while sending.next().await.is_some() { settled = true } std::future::pending().await } => None,
            };
            match claimed {
                Some(notice) => sending.push(self.attempt(notice, backoff())),
                None if settled => {}
                None if is_last && sending.is_empty() => return,
                None => tokio::select! {
                    Some(()) = sending.next() => {}
                    () = self.posted.notified() => {}
                    () = stop.cancelled(), if !is_last => {}
                    () = tokio::time::sleep(POLL) => {}
                },
            }
        }
    }

    async fn attempt(&self, notice: Notice, backoff: Duration) {
        let Notice { id, channel, attempts, .. } = &notice;
        Point::Sending.pass();
        let again = match self.send(&notice).await {
            Ok(()) => None,
            Err(error) if matches!(error, Error::Service(Failure::Lasting(_))) || *attempts >= MAX_ATTEMPTS => {
                tracing::error!("the notice {id} to {channel} is dropped: {error}");
                None
            }
            Err(error) => {
                let pause =
                    (backoff * (1 << (attempts - 1).min(16))).max(error.pause().unwrap_or_default()).min(MAX_PAUSE);
                tracing::warn!("the notice {id} to {channel} is sent again in {pause:.0?}: {error}");
                Some(pause)
            }
        };
        Point::Sent.pass();
        if let Err(error) = self.store.settle_notice(&notice, again).await {
            tracing::error!("the notice {id} may be sent twice: {error}");
        }
    }

    async fn send(&self, notice: &Notice) -> Result<()> {
        let lasting = |cause: &str| Error::Service(Failure::Lasting(cause.into()));
        let message: Message = serde_json::from_str(&notice.body).map_err(|_| lasting("it cannot be read"))?;
        match notice.channel.split_once('#').and_then(|(project, number)| Some((project, number.parse().ok()?))) {
            Some((project, number)) => {
                let project = self.project(project)?;
                if project.simulated != notice.simulated {
                    return Err(Failure::Passing { cause: "its project is simulated now".into(), pause: None }.into());
                }
                let github = project.github()?.ok_or_else(|| lasting("its project is no longer on GitHub"))?;
                let post = async { Ok(github.comment(number, &notice.id, &message.text).await?) };
                // A token can be replaced, and replies count only below the question's comment.
                self.within_rate_limit(&project, post).await.map_err(|error| match error {
                    Error::Service(Failure::Lasting(cause)) => Failure::Passing { cause, pause: None }.into(),
                    other => other,
                })
            }
            None => {
                let channel = self.channel(notice)?.ok_or_else(|| lasting("that channel is no longer configured"))?;
                Ok(channel.send(&message, &self.config().home.config).await?)
            }
        }
    }

    fn channel(&self, Notice { channel: route, simulated, .. }: &Notice) -> Result<Option<Channel>> {
        let config = self.config();
        let open = |entry: &Channel<Secret>| match simulated {
            true => Ok(entry.simulated(&config.simulators()?)),
            false => open_channel(route, entry),
        };
        match route.split_once('/') {
            Some((project, name)) => self.project(project)?.channels.get(name).map(open),
            None => config.channels.get(route).map(open),
        }
        .transpose()
    }
}
