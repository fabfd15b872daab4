//! How a project reaches its remote and its repository on GitHub.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use nachtwerk_connectors::github::{GitHub, Login};
use nachtwerk_core::{Digest, words};
use nachtwerk_workspace::{Remote, TokenSource};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::{Project, Secret, Time};
use crate::Result;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GitHubEntry {
    /// `owner/name`. Default: as in an address on github.com.
    repository: Option<String>,
    /// For Enterprise Server. Default: `https://api.github.com`.
    api: Option<String>,
    /// Default: `env:GITHUB_TOKEN`.
    token: Option<Secret>,
    /// In place of a token.
    app: Option<App>,
    /// It makes an issue a feature. Default: `nachtwerk`.
    label: Option<String>,
    /// How often GitHub and the remote are asked between takts. Default: 1m.
    poll: Option<Time>,
    /// Lets GitHub's webhook ask for a look at once.
    pub webhook_secret: Option<Secret>,
    /// The graph that runs after delivery. Default: `repair`.
    repair: Option<String>,
    /// How often feedback goes to it unasked. Default: 3.
    max_repairs: Option<u32>,
    /// Merges a pull request once it is verified and green. Default: people merge.
    pub merge: Option<Merge>,
    /// How long after a delivery CI has to list its checks. Default: 2m.
    checks_wait: Option<Time>,
    /// It holds an App's token and earlier replies, so it is kept for as long as its secret stays the same.
    #[serde(skip)]
    client: Mutex<Option<(Digest, Arc<GitHub>)>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct App {
    /// The App's number.
    id: u64,
    /// Its private key, as PEM.
    key: Secret,
}

words! {
    #[derive(JsonSchema)]
    Merge {
        Commit = "merge",
        Squash = "squash",
        Rebase = "rebase",
    }
}

impl GitHubEntry {
    pub(super) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.token.iter().chain(self.app.as_ref().map(|app| &app.key)).chain(&self.webhook_secret)
    }

    fn api(&self) -> &str {
        self.api.as_deref().unwrap_or("https://api.github.com")
    }

    pub fn label(&self) -> &str {
        self.label.as_deref().unwrap_or("nachtwerk")
    }

    pub fn poll(&self) -> Duration {
        self.poll.map_or(Duration::from_mins(1), |time| time.0)
    }

    pub fn repair(&self) -> &str {
        self.repair.as_deref().unwrap_or("repair")
    }

    pub fn max_repairs(&self) -> u32 {
        self.max_repairs.unwrap_or(3)
    }

    pub fn checks_wait(&self) -> Duration {
        self.checks_wait.map_or(Duration::from_mins(2), |time| time.0)
    }

    /// The same for all projects that draw on one rate limit.
    pub fn account(&self) -> String {
        let login =
            self.app.as_ref().map_or(format!("{:?}", self.token), |app| format!("{} {:?}", app.id, self.repository));
        format!("github:{}", &Digest::of(format!("{} {login}", self.api())).short()[..8])
    }
}

impl Project {
    pub(crate) fn remote(&self) -> Remote {
        // As git has it: a colon before the first slash makes an address.
        let is_address = self.repository.split('/').next().is_some_and(|first| first.contains(':'));
        let path = self.resolve(&self.repository);
        let url = if is_address {
            self.repository.clone()
        } else {
            path.canonicalize().unwrap_or(path).display().to_string()
        };
        // The token goes only to the host whose API it is for. Without one, git's own credentials apply.
        let api = self.github.api().replace("://api.", "://");
        let same_host = url.starts_with("http") && url.split('/').take(3).eq(api.split('/').take(3));
        let token = same_host.then(|| self.github().ok()?).flatten().map(|github| -> TokenSource {
            Arc::new(move || {
                let github = github.clone();
                Box::pin(async move { github.token().await.map_err(|error| error.to_string()) })
            })
        });
        Remote { token, url, branch: self.base.clone() }
    }

    /// `owner/name`, as configured or as it stands in the address of a repository on github.com.
    fn github_repository(&self) -> Option<String> {
        let address = self.repository.trim_end_matches('/').trim_end_matches(".git").replace(':', "/");
        let derived =
            ["/github.com/", "@github.com/"].iter().find_map(|host| Some(address.split_once(host)?.1.to_owned()));
        let is_name =
            |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        let named = self.github.repository.clone().or(derived);
        named.filter(|named| named.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)))
    }

    pub(super) fn swap_github(&mut self, api: String) {
        if let Some(repository) = self.github_repository() {
            let token = Some(Secret::made_up("simulated-token"));
            let real = std::mem::take(&mut self.github);
            let (repository, api, client) = (Some(repository), Some(api), Mutex::default());
            self.github = GitHubEntry { repository, api, token, app: None, webhook_secret: None, client, ..real };
        }
    }

    pub(crate) fn is_on_github(&self) -> bool {
        self.github_repository().is_some()
    }

    pub(super) fn check_github(&self) -> std::result::Result<(), String> {
        let it = &self.github;
        let is_set = it.repository.is_some() || it.api.is_some() || it.merge.is_some() || it.secrets().next().is_some();
        match () {
            () if is_set && !self.is_on_github() => Err("`[github]` needs `repository = \"owner/name\"`".into()),
            () if it.token.is_some() && it.app.is_some() => {
                Err("`[github]` has both `token` and `app`; keep one".into())
            }
            () => Ok(()),
        }
    }

    /// None unless this is a GitHub project.
    pub(crate) fn github(&self) -> Result<Option<Arc<GitHub>>> {
        let (Some(repository), entry) = (self.github_repository(), &self.github) else { return Ok(None) };
        let secret = match &entry.app {
            Some(app) => app.key.read("the App's private key")?,
            None => {
                let token = entry.token.clone().unwrap_or(Secret::Variable("GITHUB_TOKEN".into()));
                token.read("a GitHub token that may push and open pull requests")?
            }
        };
        let (digest, mut kept) = (Digest::of(secret.expose_secret()), entry.client.lock().expect("no holder panics"));
        if kept.as_ref().is_none_or(|(known, _)| *known != digest) {
            let login = match entry.app {
                Some(App { id, .. }) => Login::App { id, key: secret },
                None => Login::Token(secret),
            };
            *kept = Some((digest, Arc::new(GitHub::new(entry.api(), login, &repository)?)));
        }
        Ok(kept.as_ref().map(|(_, client)| client.clone()))
    }
}
