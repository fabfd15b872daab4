//! What the operator gives agents besides a model: hooks, MCP servers and skills, and the guard around all of them.

use std::collections::BTreeMap;
use std::time::Duration;

use nachtwerk_agents::{Event, Hook, Server};
use nachtwerk_core::guard::Guard;
use nachtwerk_core::text::suggest;
use regex::Regex;
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::{Config, Pattern, Project, Secret, Time, channels};
use crate::{Error, Result};

const HOOK_TIME: Duration = Duration::from_mins(10);
/// A variable that a project hands to its sandboxes is a secret if its name says so.
const SECRET_NAMES: [&str; 4] = ["KEY", "TOKEN", "SECRET", "PASSWORD"];
const USUAL_SECRETS: [&str; 4] = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "GITHUB_TOKEN"];

pub type Hooks = BTreeMap<Event, Vec<HookEntry>>;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HookEntry {
    /// It runs in the sandbox, and blocks by exiting with 2.
    command: String,
    /// Tools' names, as `Edit|Write` or a regular expression. Default: all.
    #[schemars(with = "String")]
    #[serde(default)]
    matcher: Matcher,
    /// Default: 10m.
    timeout: Option<Time>,
    /// Default: all for `PreToolUse`, and otherwise builders.
    roles: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "String")]
struct Matcher(Option<Regex>);

/// As in Claude Code: plain names must match whole, and anything else is a regular expression that may match anywhere.
impl TryFrom<String> for Matcher {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-|, ".contains(c));
        let pattern = match text.trim() {
            "" | "*" => return Ok(Self(None)),
            rule if rule.ends_with(')')
                && ["Bash(", "Edit(", "Write(", "Read("].iter().any(|tool| rule.starts_with(tool)) =>
            {
                return Err("a matcher sees only the tool's name; look at `tool_input` in the command".into());
            }
            names if is_plain => format!("^(?i:{})$", names.replace(',', "|").replace(' ', "")),
            pattern => pattern.to_owned(),
        };
        Ok(Self(Some(Pattern::try_from(pattern)?.0)))
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerEntry {
    /// It speaks MCP on standard input and output, in the sandbox.
    command: String,
    /// Its variables.
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    /// Default: all.
    roles: Option<Vec<String>>,
}

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    let says_so = name.to_uppercase().split('_').any(|word| SECRET_NAMES.iter().any(|it| word.ends_with(it)));
    says_so && !value.starts_with(['/', '$', '.'])
}

fn names(roles: &Option<Vec<String>>, role: &str) -> Option<bool> {
    roles.as_ref().map(|roles| roles.iter().any(|named| named == role))
}

impl Config {
    /// The factory's, then the project's. Unless they name roles, guards are for all and the rest for builders.
    pub(crate) fn hooks(&self, project: &Project, role: &str, builds: bool) -> Vec<Hook> {
        let all =
            self.hooks.iter().chain(&project.hooks).flat_map(|(event, entries)| entries.iter().map(|it| (*event, it)));
        all.filter(|(event, entry)| names(&entry.roles, role).unwrap_or(builds || *event == Event::PreToolUse))
            .map(|(event, entry)| Hook {
                event,
                matcher: entry.matcher.0.clone().filter(|_| event != Event::Stop),
                command: entry.command.clone(),
                time: entry.timeout.map_or(HOOK_TIME, |time| time.0),
            })
            .collect()
    }

    /// Refuses a role that is nearly one of `known`: its hook or model would silently not apply. One that is far from
    /// all may belong to another graph.
    pub(crate) fn check_roles(&self, project: &Project, known: &[&str]) -> Result<()> {
        let hooked = self.hooks.values().chain(project.hooks.values()).flatten().map(|entry| &entry.roles);
        let listed = hooked.chain(project.mcp.values().map(|entry| &entry.roles)).flatten().flatten();
        for role in
            self.roles.keys().chain(project.roles.keys()).chain(listed).filter(|role| !known.contains(&role.as_str()))
        {
            let fix = suggest(&role.to_lowercase(), known.iter().copied());
            if fix.ends_with('?') {
                return Err(Error::Input(format!(
                    "the configuration names the role `{role}`, which no node has; {fix}"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn secrets<'a>(&'a self, project: Option<&'a Project>) -> impl Iterator<Item = &'a Secret> {
        let of_project = project.into_iter().flat_map(|it| {
            let named = [&it.secrets, &it.setup_secrets, &it.deployment.secrets].into_iter().flat_map(BTreeMap::values);
            let triggers = it.triggers.values().flat_map(|trigger| &trigger.secret);
            named.chain(it.github.secrets()).chain(triggers).chain(channels::secrets(&it.channels))
        });
        let providers = self.providers.values().flat_map(|provider| provider.secrets());
        providers.chain(&self.database).chain(channels::secrets(&self.channels)).chain(of_project)
    }

    /// Knows each secret that this process can read.
    pub(crate) fn guard(&self, project: Option<&Project>) -> Guard {
        let usual = USUAL_SECRETS.map(|name| Secret::Variable(name.into()));
        let read = self.secrets(project).chain(&usual).filter_map(|secret| secret.read("").ok());
        let mut known: Vec<_> = read.map(|secret| secret.expose_secret().to_owned()).collect();
        let of_servers = project.iter().flat_map(|project| project.mcp.values()).map(|server| &server.env);
        for (name, value) in of_servers.chain(project.map(|project| &project.env)).flatten() {
            known.extend(is_secret(name, value).then(|| value.clone()));
        }
        let addresses = known.iter().chain(project.map(|project| &project.repository));
        let passwords = addresses
            .filter_map(|url| Some(url.split_once("://")?.1.rsplit_once('@')?.0.split_once(':')?.1.to_owned()));
        let tokens = known.iter().filter_map(|login| Some(super::models::codex_login(login)?.0));
        known.extend(passwords.chain(tokens).collect::<Vec<_>>());
        Guard::new(known, project.iter().flat_map(|project| &project.personal_data).map(|it| it.0.clone()).collect())
    }
}

impl Project {
    pub(crate) fn servers(&self, role: &str) -> Vec<Server> {
        let wanted = self.mcp.iter().filter(|(_, entry)| names(&entry.roles, role).unwrap_or(true));
        wanted
            .map(|(name, entry)| Server { name: name.clone(), command: entry.command.clone(), env: entry.env.clone() })
            .collect()
    }
}
