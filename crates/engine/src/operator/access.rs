//! Tokens and sign-in links, and the log of what humans did. A secret is shown once, and only its hash is kept.

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use nachtwerk_core::Digest;
use nachtwerk_core::text::{is_same_name, line};
use nachtwerk_store::{DAY, Deed, Token};
use nachtwerk_workspace::random_hex;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Operator, Paged};
use crate::views::timestamp;
use crate::{Error, Factory, Result};

/// A link may end up in a log, so it does not last.
const LINK_TIME: i64 = 15 * 60_000;
const SESSION_TIME: i64 = 30 * DAY;
const ADDRESS: &str = "address";
const PAGE: i64 = 100;

/// What a new token or link allows.
#[derive(Default)]
pub struct Grant {
    pub name: String,
    pub read_only: bool,
    pub client: Option<String>,
}

#[derive(Serialize)]
pub struct TokenView {
    pub name: String,
    pub read_only: bool,
    pub client: Option<String>,
    pub unused_link: bool,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Serialize, JsonSchema)]
pub struct DeedView {
    #[schemars(with = "String")]
    pub at: Timestamp,
    pub author: String,
    pub action: String,
    /// A feature, a project or a token.
    pub subject: String,
}

fn secret() -> (String, String) {
    let secret = format!("nw_{}", random_hex(32));
    (Digest::of(&secret).0, secret)
}

impl Factory {
    /// Returns the secret.
    pub async fn grant(&self, grant: Grant) -> Result<String> {
        self.issue(grant, false).await
    }

    /// Notes where the daemon listens, so that no link leads to whatever else has the usual port.
    pub async fn announce(&self, mut address: SocketAddr) -> Result<()> {
        if address.ip().is_unspecified() {
            address.set_ip([127, 0, 0, 1].into());
        }
        self.address.get_or_init(|| address);
        self.announce_again().await
    }

    /// The daemon that did so last may have stopped since.
    pub(crate) async fn announce_again(&self) -> Result<()> {
        match self.address.get() {
            Some(own) if self.store.mark(ADDRESS).await? != Some(*own) => Ok(self.store.set_mark(ADDRESS, own).await?),
            _ => Ok(()),
        }
    }

    /// It signs one browser in.
    pub async fn link(&self, grant: Grant) -> Result<String> {
        let announced =
            self.address.get().copied().or(self.store.mark(ADDRESS).await?).map(|address| format!("http://{address}"));
        let none = || Error::Input("no daemon has run yet; start `nachtwerk daemon`, which prints a link".into());
        let url = self.config().url.clone().or(announced).ok_or_else(none)?;
        let token =
            self.issue(Grant { name: format!("{}#{}", line(&grant.name, 50), random_hex(3)), ..grant }, true).await?;
        Ok(format!("{}/signin?token={token}", url.trim_end_matches('/')))
    }

    async fn issue(&self, Grant { name, read_only, client }: Grant, is_link: bool) -> Result<String> {
        let config = self.config();
        // As the project spells it, since SQLite knows the cases only of ASCII.
        let spelt = |client: String| {
            let mut known =
                config.project_names().into_iter().filter_map(|name| config.project(Some(&name)).ok()?.client);
            let missing =
                || Error::Input(format!("no project has the client `{client}`; write it as a project's `client` does"));
            known.find(|it| is_same_name(it, &client)).ok_or_else(missing)
        };
        let client = client.map(spelt).transpose()?;
        let ((hash, secret), now) = (secret(), self.store.now().await?);
        let name = line(&name, 60);
        if name.is_empty() {
            return Err(Error::Input("a token needs a name, which the log shows as its author".into()));
        }
        let token = Token {
            name,
            may_act: !read_only,
            client: client.unwrap_or_default(),
            is_link,
            expires_at: is_link.then_some(now + LINK_TIME),
            created_at: now,
        };
        match self.store.add_token(&token, &hash).await? {
            true => Ok(secret),
            false => Err(Error::Input(format!(
                "there is a token `{}` already; choose another name, or revoke it",
                token.name
            ))),
        }
    }

    /// A token for the browser, if `link` is fresh and unused.
    pub async fn redeem(&self, link: &str) -> Result<Option<String>> {
        let (hash, secret) = secret();
        Ok(self.store.redeem(&Digest::of(link).0, &hash, SESSION_TIME).await?.then_some(secret))
    }

    /// Ends a token that a link gave. One that was made by name may be in use elsewhere, and stays.
    pub async fn sign_out(&self, secret: &str) -> Result<()> {
        let token = self.store.token(&Digest::of(secret).0).await?;
        match token.filter(|token| token.expires_at.is_some()) {
            Some(token) => self.revoke(&token.name).await,
            None => Ok(()),
        }
    }

    pub async fn authenticate(self: &Arc<Self>, secret: &str) -> Result<Option<Operator>> {
        Ok(self.store.token(&Digest::of(secret).0).await?.map(|Token { name, may_act, client, .. }| Operator {
            factory: self.clone(),
            client: Some(client).filter(|client| !client.is_empty()),
            sees_holdouts: may_act,
            name,
            may_act,
        }))
    }

    pub async fn tokens(&self) -> Result<Vec<TokenView>> {
        let view = |it: Token| TokenView {
            name: it.name,
            read_only: !it.may_act,
            client: Some(it.client).filter(|client| !client.is_empty()),
            unused_link: it.is_link,
            created_at: timestamp(it.created_at),
            expires_at: it.expires_at.map(timestamp),
        };
        Ok(self.store.tokens().await?.into_iter().map(view).collect())
    }

    pub async fn revoke(&self, name: &str) -> Result<()> {
        let missing = || Error::Input(format!("there is no token `{name}`; see `nachtwerk token list`"));
        self.store.revoke(name).await?.then_some(()).ok_or_else(missing)
    }
}

impl Operator {
    /// The newest first.
    pub async fn deeds(&self, after: Option<&str>) -> Result<Paged<DeedView>> {
        let before = after
            .map_or(Ok(i64::MAX), str::parse)
            .map_err(|_| Error::Input("`after` must be the `next` of an earlier page".into()))?;
        let deeds = self.factory.store.deeds(self.own_client(), before, PAGE).await?;
        let next = deeds.get(PAGE as usize - 1).map(|last| last.id.to_string());
        let view = |Deed { at, author, action, subject, .. }| DeedView { at: timestamp(at), author, action, subject };
        Ok(Paged { items: deeds.into_iter().map(view).collect(), next })
    }
}
