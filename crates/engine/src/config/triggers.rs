//! What starts a graph other than a queued spec: a cron line, an event or a label.

use nachtwerk_connectors::channel::webhook;
use nachtwerk_core::text::slug;
use nachtwerk_core::words;
use nachtwerk_formats::takt::Takt;
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Deserialize;

use super::{Project, Secret};
use crate::{Error, Result};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Trigger {
    /// Default: the graph that is called like the trigger.
    graph: Option<String>,
    /// A crontab line that starts it.
    cron: Option<String>,
    /// An event that starts it.
    pub on: Option<On>,
    /// An issue's label that starts it.
    pub label: Option<String>,
    /// For `on = "webhook"`: what the sender signs with.
    pub secret: Option<Secret>,
    /// Goes before what the event says.
    pub note: Option<String>,
}

words! {
    #[derive(JsonSchema)]
    On {
        Opened = "pull_request.opened",
        Merged = "pull_request.merged",
        Webhook = "webhook",
    }
}

impl Trigger {
    pub(crate) fn signing_secret(&self, name: &str) -> Result<Option<SecretString>> {
        let Some(secret) = &self.secret else { return Ok(None) };
        let secret = secret.read(&format!("the secret of the trigger `{name}`"))?;
        webhook::key(&secret).map_err(|why| Error::Input(format!("the trigger `{name}` cannot work: {why}")))?;
        Ok(Some(secret))
    }
}

impl Project {
    /// The graph that `name` starts: a trigger's, or else the graph of that name.
    pub(crate) fn graph_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.triggers.get(name).and_then(|trigger| trigger.graph.as_deref()).unwrap_or(name)
    }

    /// All that it can start by itself.
    pub fn graph_names(&self) -> Vec<&str> {
        let triggered = self.triggers.keys().map(|name| self.graph_of(name));
        [self.graph.as_deref().unwrap_or("factory")].into_iter().chain(triggered).collect()
    }

    pub(crate) fn crons(&self) -> impl Iterator<Item = (&str, std::result::Result<Takt, String>)> {
        let zone = self.timezone.as_ref().map(|zone| zone.get_ref().as_str());
        self.triggers.iter().filter_map(move |(name, trigger)| {
            let takt = Takt::parse(trigger.cron.as_ref()?, zone);
            Some((name.as_str(), takt.map_err(|error| format!("the `cron` of the trigger `{name}`: {error}"))))
        })
    }

    pub(super) fn check_triggers(&self) -> std::result::Result<(), String> {
        for (name, Trigger { on, label, secret, .. }) in &self.triggers {
            let fix = match () {
                () if slug(name) != *name => "name it with lower-case letters, digits and `-`",
                () if secret.is_some() != (*on == Some(On::Webhook)) => "`on = \"webhook\"` and `secret` go together",
                () if (label.is_some() || matches!(on, Some(On::Opened | On::Merged))) && !self.is_on_github() => {
                    "it needs a repository on GitHub"
                }
                () if label
                    .as_ref()
                    .is_some_and(|it| it.eq_ignore_ascii_case(self.github.label()) || it.contains(',')) =>
                {
                    "give it a label of its own, without a comma"
                }
                () => continue,
            };
            return Err(format!("the trigger `{name}` cannot work; {fix}"));
        }
        self.crons().try_for_each(|(_, takt)| takt.map(drop))
    }
}
