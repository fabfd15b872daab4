//! Where notices go, and when an unanswered question is raised again or settled.
//!
//! The factory's channels hear of every project. A project's own hear of that project alone, and never of money.

use std::collections::BTreeMap;
use std::convert::Infallible;

use nachtwerk_connectors::channel::Channel;
use nachtwerk_core::text::suggest;
use nachtwerk_core::words;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Project, Secret, Time};
use crate::{Error, Result};

pub type Channels = BTreeMap<String, Channel<Secret>>;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Questions {
    /// When an unanswered question is raised once more.
    pub remind: Option<Time>,
    /// When `default` answers it.
    pub deadline: Option<Time>,
    /// It never approves, and never grants money or rounds.
    pub default: Option<Fallback>,
}

words! {
    /// What a question's deadline stands for.
    #[derive(JsonSchema)]
    Fallback {
        Recommended = "recommended",
        Cancel = "cancel",
    }
}

pub(super) fn secrets(channels: &Channels) -> Vec<&Secret> {
    let mut all = Vec::new();
    for channel in channels.values() {
        let Ok(_) = channel.map(|secret| {
            all.push(secret);
            Ok::<_, Infallible>(())
        });
    }
    all
}

pub(crate) fn open_channel(name: &str, entry: &Channel<Secret>) -> Result<Channel> {
    let channel = entry.map(|secret| secret.read(&format!("what the channel `{name}` needs")))?;
    channel.check().map_err(|why| Error::Input(format!("the channel `{name}` cannot work: {why}")))?;
    Ok(channel)
}

impl Config {
    /// The channels that hear of `project`: the factory's by their names, and its own as `project/name`.
    pub(crate) fn routes(&self, project: Option<&Project>) -> Vec<String> {
        let is_chosen =
            |name: &&String| project.and_then(|it| it.notify.as_ref()).is_none_or(|only| only.contains(name));
        let own = project.iter().flat_map(|it| it.channels.keys().map(|name| format!("{}/{name}", it.name)));
        self.channels.keys().filter(is_chosen).cloned().chain(own).collect()
    }

    /// Refuses to work if notices could not be sent.
    pub(crate) fn check_channels(&self, project: Option<&Project>) -> Result<()> {
        let known = || self.channels.keys().map(String::as_str);
        for name in project.iter().flat_map(|it| it.notify.iter().flat_map(|names| names.iter())) {
            if !self.channels.contains_key(name) {
                return Err(Error::Input(format!(
                    "`notify` names no channel of the factory's, `{name}`; {}",
                    suggest(name, known())
                )));
            }
        }
        project.map_or(&self.channels, |it| &it.channels).iter().try_for_each(|(name, entry)| {
            match name.contains(['/', '#']) {
                true => Err(Error::Input(format!("`{name}` cannot name a channel; leave out `/` and `#`"))),
                false if project.is_some_and(|it| it.simulated) => Ok(()),
                false => open_channel(name, entry).map(drop),
            }
        })
    }
}
