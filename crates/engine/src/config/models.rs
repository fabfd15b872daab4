//! From a role to a program and a model, its provider and its price.
//!
//! A client's code goes only to the provider that was named. If that one has no key, there is no other to try.

use std::path::PathBuf;

use nachtwerk_agents::{Api, Driver, Model};
use nachtwerk_core::graph::Staff;
use nachtwerk_core::text::suggest;
use serde::Deserialize;

use super::{Config, Project, Secret};
use crate::{Error, Result};

/// The providers that need no configuration: name, prefix of their variables, address and default model.
const USUAL: [(&str, &str, &str, &str); 2] = [
    ("anthropic", "ANTHROPIC", "https://api.anthropic.com", "claude-sonnet-4-6"),
    ("openai", "OPENAI", "https://api.openai.com/v1", "gpt-5"),
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    api: Option<Api>,
    url: Option<String>,
    key: Option<Secret>,
}

impl Provider {
    pub(crate) fn key(&self) -> Option<&Secret> {
        self.key.as_ref()
    }
}

fn variable(prefix: &str, name: &str) -> Option<String> {
    std::env::var(format!("{prefix}_{name}")).ok().filter(|value| !value.trim().is_empty())
}

impl Config {
    /// The program and model for a node with `role`. Each is the node's own choice, else the project's, else the
    /// factory's, with a role's before the general one.
    pub(crate) fn staff(&self, project: &Project, role: &str, own: &Staff) -> Result<(Driver, Model)> {
        let general = [(project.agent, &project.model), (self.agent, &self.model)]
            .map(|(agent, model)| Staff { agent, model: model.clone() });
        let choices = [Some(own), project.roles.get(role), Some(&general[0]), self.roles.get(role), Some(&general[1])];
        let program = choices.iter().flatten().find_map(|choice| choice.agent).unwrap_or_default();
        let spoken = Driver::api(program);
        let usual =
            USUAL.iter().find(|usual| Api::parse(usual.0) == spoken).map(|usual| format!("{}/{}", usual.0, usual.3));
        let model =
            self.model(choices.iter().flatten().find_map(|choice| choice.model.as_ref()).or(usual.as_ref()), spoken)?;
        if let Some(spoken) = spoken.filter(|spoken| *spoken != model.api) {
            let name = &model.name;
            return Err(Error::Input(format!(
                "`{program}` speaks only the `{spoken}` API, and `{name}` is not served by it; choose another model or agent for the role `{role}`"
            )));
        }
        Ok((Driver::find(program, self.programs.get(&program).map(PathBuf::as_path)).map_err(Error::Input)?, model))
    }

    /// A provider whose API is not known is taken to have the one that is `spoken`.
    fn model(&self, choice: Option<&String>, spoken: Option<Api>) -> Result<Model> {
        let (provider, name) = self.split(choice)?;
        let Provider { mut api, mut url, mut key } = self.providers.get(provider).cloned().unwrap_or_default();
        if let Some((_, prefix, address, _)) = USUAL.iter().find(|usual| usual.0 == provider) {
            url = url.or(variable(prefix, "BASE_URL"));
            let is_elsewhere = url.as_ref().is_some_and(|url| !url.starts_with(address.trim_end_matches("/v1")));
            let needs_key = !is_elsewhere || variable(prefix, "API_KEY").is_some();
            key = key.or(needs_key.then(|| Secret::Variable(format!("{prefix}_API_KEY"))));
            api = api.or(Api::parse(provider).filter(|api| *api == Api::Anthropic || !is_elsewhere));
            url.get_or_insert(address.to_string());
        }
        let url = url.filter(|url| url.starts_with("http://") || url.starts_with("https://"));
        Ok(Model {
            api: api.or(spoken).unwrap_or(Api::OpenAiCompatible),
            url: url.ok_or_else(|| {
                Error::Input(format!("the provider `{provider}` needs a `url` that starts with https:// or http://"))
            })?,
            key: key.map(|key| key.read(&format!("the key of the provider `{provider}`"))).transpose()?,
            price: self.prices.get(&format!("{provider}/{name}")).or(self.prices.get(name)).copied(),
            name: name.to_owned(),
        })
    }

    /// Splits `provider/model`. The provider may be left out where there can be no doubt.
    fn split<'a>(&'a self, choice: Option<&'a String>) -> Result<(&'a str, &'a str)> {
        let known = || self.providers.keys().map(String::as_str).chain(USUAL.map(|usual| usual.0));
        let is_set_up = |(name, prefix, ..): &&(&str, &str, &str, &str)| {
            self.providers.contains_key(*name) || variable(prefix, "API_KEY").or(variable(prefix, "BASE_URL")).is_some()
        };
        let Some(choice) = choice else {
            let fix = "set ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a `model` and its provider in nachtwerk.toml";
            let usual = USUAL
                .iter()
                .find(is_set_up)
                .ok_or_else(|| Error::Input(format!("there is no model to work with; {fix}")))?;
            return Ok((usual.0, usual.3));
        };
        let mut set_up: Vec<_> = USUAL
            .iter()
            .filter(is_set_up)
            .map(|usual| usual.0)
            .chain(self.providers.keys().map(String::as_str))
            .collect();
        set_up.sort_unstable();
        set_up.dedup();
        match (choice.split_once('/'), &set_up[..]) {
            (Some((provider, name)), _) if known().any(|known| known == provider) => Ok((provider, name)),
            (Some((provider, _)), _) => Err(Error::Input(format!(
                "the model `{choice}` names no known provider; {}",
                suggest(provider, known())
            ))),
            _ if choice.starts_with("claude-") => Ok(("anthropic", choice)),
            _ if choice.starts_with("gpt-") => Ok(("openai", choice)),
            (_, [only]) => Ok((only, choice)),
            _ => Err(Error::Input(format!(
                "it is not clear who provides `{choice}`; write `<provider>/{choice}`, and set that provider's key"
            ))),
        }
    }
}
