//! Where notices go, and when an unanswered question is raised again or settled.
//!
//! The factory's channels hear of every project. A project's own hear of that project alone, and never of money.

use std::collections::BTreeMap;
use std::path::Path;

use nachtwerk_connectors::channel::Channel;
use nachtwerk_core::text::suggest;
use nachtwerk_core::words;
use serde::Deserialize;

use super::{Config, Project, Secret, Time, Words};
use crate::{Error, Result};

pub type Channels = BTreeMap<String, ChannelEntry>;

#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum ChannelEntry {
    Slack { url: Secret },
    Ntfy { url: Secret, token: Option<Secret> },
    Mail { url: Secret, from: String, to: Words },
    Webhook { url: Secret, secret: Option<Secret> },
    Command { run: String },
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Questions {
    pub remind: Option<Time>,
    pub deadline: Option<Time>,
    pub default: Option<Fallback>,
}

words! {
    /// What a question's deadline stands for.
    Fallback {
        Recommended = "recommended",
        Cancel = "cancel",
    }
}

impl ChannelEntry {
    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let (url, more) = match self {
            Self::Slack { url } | Self::Mail { url, .. } => (Some(url), None),
            Self::Ntfy { url, token: more } | Self::Webhook { url, secret: more } => (Some(url), more.as_ref()),
            Self::Command { .. } => (None, None),
        };
        url.into_iter().chain(more)
    }

    /// The simulators speak no mail and run no command, so those arrive as webhooks.
    pub(crate) fn simulated(&self, simulators: &str) -> Channel {
        let url = |path| format!("{simulators}/notices/{path}").into();
        match self {
            Self::Slack { .. } => Channel::Slack { url: url("slack") },
            Self::Ntfy { .. } => Channel::Ntfy { url: url("topic"), token: None },
            _ => Channel::Webhook { url: url("hook"), secret: None },
        }
    }

    /// `folder` is where a command starts.
    pub(crate) fn open(&self, name: &str, folder: &Path) -> Result<Channel> {
        let read = |secret: &Secret| secret.read(&format!("what the channel `{name}` needs"));
        let optional = |secret: &Option<Secret>| secret.as_ref().map(read).transpose();
        let channel = match self {
            Self::Slack { url } => Channel::Slack { url: read(url)? },
            Self::Ntfy { url, token } => Channel::Ntfy { url: read(url)?, token: optional(token)? },
            Self::Mail { url, from, to } => Channel::Mail { url: read(url)?, from: from.clone(), to: to.to_vec() },
            Self::Webhook { url, secret } => Channel::Webhook { url: read(url)?, secret: optional(secret)? },
            Self::Command { run } => Channel::Command { run: run.clone(), folder: folder.to_owned() },
        };
        channel.check().map_err(|why| Error::Input(format!("the channel `{name}` cannot work: {why}")))?;
        Ok(channel)
    }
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
                false => entry.open(name, &self.home.config).map(drop),
            }
        })
    }
}
