//! What a project's tests need running beside them. Each sandbox starts its own, on its own loopback, so no two steps
//! share a port or a row.

use std::time::Duration;

use nachtwerk_core::text::clip;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Command, Exit, Process, Sandbox};
use crate::Result;

const START_TIME: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// For messages.
    pub name: String,
    /// Starts it.
    pub run: String,
    /// It is up once this takes connections.
    pub port: Option<u16>,
    /// It is up once this exits with 0.
    pub ready: Option<String>,
}

impl Sandbox {
    /// Whether `server` comes to be ready. It may go into the background, but not fail.
    pub async fn starts(
        &self,
        server: &mut Process,
        port: Option<u16>,
        ready: Option<&str>,
        deadline: Instant,
    ) -> Result<bool> {
        let is_up = async {
            while let Some(port) = port
                && self.connect(port).await.is_err()
            {
                sleep(POLL).await;
            }
            while let Some(ready) = ready
                && self.spawn(Command::shell(ready)).await?.wait().await?.code != 0
            {
                sleep(POLL).await;
            }
            Ok(true)
        };
        let fails = async {
            match server.wait().await? {
                Exit { code: 0, .. } => std::future::pending().await,
                _ => Ok(false),
            }
        };
        tokio::select! {
            started = timeout_at(deadline, is_up) => started.unwrap_or(Ok(false)),
            failed = fails => failed,
        }
    }

    /// In their order, so that one can need another. A failure is noted and not returned, since a builder may have caused it.
    pub(super) async fn start_services(&mut self, services: &[Service]) -> Result<()> {
        for Service { name, run, port, ready } in services {
            let mut process = self.spawn(Command::shell(run)).await?;
            if !self.starts(&mut process, *port, ready.as_deref(), Instant::now() + START_TIME).await? {
                let output = clip(process.output.text().trim(), 1200);
                self.failed_service =
                    Some(format!("The service `{name}` failed, or was not ready within a minute:\n{output}"));
                break;
            }
            self.services.spawn(async move { process.drain().await });
        }
        Ok(())
    }
}
