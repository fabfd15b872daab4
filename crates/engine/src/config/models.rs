//! From a role to a program and a model, its provider and its price.
//!
//! A client's code goes only to the provider that was named. There is no other to try, unless a fallback names it.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use nachtwerk_agents::{Api, Driver, Model};
use nachtwerk_core::graph::{Program, Staff};
use nachtwerk_core::text::suggest;
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::{Config, Project, Secret};
use crate::{Error, Result};

/// The providers that need no configuration: name, prefix of their variables, address and default model.
const USUAL: [(&str, &str, &str, &str); 2] = [
    ("anthropic", "ANTHROPIC", "https://api.anthropic.com", "claude-sonnet-4-6"),
    ("openai", "OPENAI", "https://api.openai.com/v1", "gpt-6.1-sol"),
];
/// What judges a loop's condition, by how the name of the general model starts.
const SMALL: [(&str, &str); 2] = [("claude-", "claude-haiku-4-5"), ("gpt-", "gpt-6.1-terra")];
const CHATGPT: &str = "https://chatgpt.com/backend-api/codex";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    /// Default: by its name, or else `openai-compatible`.
    api: Option<Api>,
    /// Its base address.
    url: Option<String>,
    /// Its API key. A local server may need none.
    key: Option<Secret>,
    /// A subscription's token, for the vendor's own program.
    subscription: Option<Secret>,
    /// How many tokens its models can hold. Default: 200,000, for `openai-compatible` 128,000.
    context: Option<NonZeroUsize>,
}

impl Provider {
    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.key.iter().chain(&self.subscription)
    }
}

/// The token and the account in Codex's `auth.json`.
pub(super) fn codex_login(text: &str) -> Option<(String, Option<String>)> {
    let login: serde_json::Value = serde_json::from_str(text).ok()?;
    let field = |name: &str| login["tokens"][name].as_str().map(str::to_owned);
    Some((field("access_token")?, field("account_id")))
}

fn variable(prefix: &str, name: &str) -> Option<String> {
    std::env::var(format!("{prefix}_{name}")).ok().filter(|value| !value.trim().is_empty())
}

impl Config {
    /// Who works at a node with `role`, then who stands in. Program, model and fallback are each the node's own choice,
    /// else the project's, else the factory's, with a role's before the general one.
    pub(crate) fn choices(&self, project: &Project, role: &str, own: &Staff) -> Vec<(Program, Option<String>)> {
        let general = [(&project.agent, &project.model, &project.fallback), (&self.agent, &self.model, &self.fallback)]
            .map(|(agent, model, fallback)| Staff {
                agent: agent.clone(),
                model: model.clone(),
                fallback: fallback.clone(),
            });
        let places = [Some(own), project.roles.get(role), Some(&general[0]), self.roles.get(role), Some(&general[1])];
        let places = || places.iter().flatten();
        let first =
            (places().find_map(|it| it.agent.clone()).unwrap_or_default(), places().find_map(|it| it.model.clone()));
        let mut choices = vec![first];
        for fallback in std::iter::successors(places().find_map(|it| it.fallback.as_ref()), |it| it.fallback.as_ref()) {
            let (agent, model) = choices[choices.len() - 1].clone();
            choices.push((fallback.agent.clone().unwrap_or(agent), fallback.model.clone().or(model)));
        }
        choices
    }

    pub(crate) fn staff(&self, project: &Project, role: &str, own: &Staff) -> Result<Vec<(Driver, Model)>> {
        let is_named =
            |roles: &std::collections::BTreeMap<String, Staff>| roles.get(role).is_some_and(|it| it.model.is_some());
        let is_small =
            role == Staff::JUDGE && own.model.is_none() && !is_named(&project.roles) && !is_named(&self.roles);
        let simulator = self.simulated_provider(project)?;
        let find = |(program, choice): (Program, Option<String>)| {
            let spoken = Driver::api(&program);
            let usual = USUAL
                .iter()
                .find(|usual| Api::parse(usual.0) == spoken)
                .map(|usual| format!("{}/{}", usual.0, usual.3));
            let choice = choice.or(usual);
            let (provider, mut name) = match self.split(choice.as_ref()) {
                // A rehearsal needs no key from which to tell the provider.
                Err(_) if simulator.is_some() && choice.is_none() => (USUAL[0].0, USUAL[0].3),
                split => split?,
            };
            if is_small && USUAL.iter().any(|usual| usual.0 == provider) && program != Program::Codex {
                name = SMALL.iter().find(|small| name.starts_with(small.0)).map_or(name, |small| small.1);
            }
            let mut model = self.model(provider, name, spoken, simulator.as_deref())?;
            if model.simulated && program == Program::Codex {
                // For a model that it knows, Codex takes tool calls only as JavaScript, which the simulated one does not write.
                model.name.insert_str(0, "simulated-");
            }
            if let Some(spoken) = spoken.filter(|spoken| *spoken != model.api) {
                return Err(Error::Input(format!(
                    "`{program}` speaks only the `{spoken}` API, and `{name}` is not served by it; choose another model or agent for the role `{role}` or its fallback"
                )));
            }
            let driver = Driver::find(&program, self.programs.get(&program).map(PathBuf::as_path), &self.acp);
            Ok((driver.map_err(Error::Input)?, model))
        };
        self.choices(project, role, own).into_iter().map(find).collect()
    }

    /// `spoken` is the API of a vendor's own program. A provider whose API is not known is taken to have it, and only
    /// such a program uses a subscription.
    fn model(&self, provider: &str, name: &str, spoken: Option<Api>, simulator: Option<&str>) -> Result<Model> {
        let Provider { mut api, mut url, mut key, mut subscription, context } =
            self.providers.get(provider).cloned().unwrap_or_default();
        if let Some(simulator) = simulator {
            (url, key, subscription) = (Some(simulator.into()), Some(Secret::made_up("simulated-key")), None);
            api = api.or(Api::parse(provider));
        } else if let Some((_, prefix, address, _)) = USUAL.iter().find(|usual| usual.0 == provider) {
            url = url.or(variable(prefix, "BASE_URL"));
            let (has_key, is_elsewhere) = (
                variable(prefix, "API_KEY").is_some(),
                url.as_ref().is_some_and(|url| !url.starts_with(address.trim_end_matches("/v1"))),
            );
            if provider == "anthropic" && key.is_none() && !has_key && variable("CLAUDE_CODE", "OAUTH_TOKEN").is_some()
            {
                subscription.get_or_insert(Secret::Variable("CLAUDE_CODE_OAUTH_TOKEN".into()));
            }
            key = key.or((has_key || !is_elsewhere).then(|| Secret::Variable(format!("{prefix}_API_KEY"))));
            api = api.or(Api::parse(provider).filter(|api| *api == Api::Anthropic || !is_elsewhere));
            let is_chatgpt = provider == "openai" && subscription.is_some() && spoken.is_some();
            url.get_or_insert(if is_chatgpt { CHATGPT } else { address }.to_string());
        }
        let purpose = match (&subscription, spoken) {
            (Some(_), Some(_)) => format!("the subscription's token for the provider `{provider}`"),
            (Some(_), None) => format!(
                "the key of the provider `{provider}`, since only `claude-code` and `codex` can use a subscription"
            ),
            _ => format!("the key of the provider `{provider}`"),
        };
        let subscription = subscription.filter(|_| spoken.is_some());
        let secret = subscription.as_ref().or(key.as_ref()).map(|secret| secret.read(&purpose)).transpose()?;
        let (token, account_id) =
            secret.as_ref().filter(|_| subscription.is_some()).and_then(|it| codex_login(it.expose_secret())).unzip();
        let api = api.or(spoken).unwrap_or(Api::OpenAiCompatible);
        Ok(Model {
            url: url.filter(|url| url.starts_with("http://") || url.starts_with("https://")).ok_or_else(|| {
                Error::Input(format!("the provider `{provider}` needs a `url` that starts with https:// or http://"))
            })?,
            key: token.map(Into::into).or(secret),
            subscription: subscription.is_some(),
            simulated: simulator.is_some(),
            account_id: account_id.flatten(),
            price: self.prices.get(&format!("{provider}/{name}")).or(self.prices.get(name)).copied(),
            context: context.map_or(if api == Api::OpenAiCompatible { 128_000 } else { 200_000 }, usize::from),
            provider: provider.to_owned(),
            name: name.to_owned(),
            api,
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
