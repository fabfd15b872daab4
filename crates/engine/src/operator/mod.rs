//! The one set of operations behind the command line, the API, the dashboard and MCP. Each is done by an [`Operator`],
//! who sees only what they may, and whose every action is logged.

mod access;
mod actions;
mod feed;
mod figures;
mod inspect;

use std::collections::BTreeSet;
use std::sync::Arc;

use nachtwerk_core::run::Status;
use nachtwerk_core::text::{is_same_name, line, unmarked};
use nachtwerk_store::{Feature, Filter, Page};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use access::{DeedView, Grant, TokenView};
pub use actions::{Action, Submission};
pub use feed::{Feed, News};
pub use figures::{Figure, Figures, Overview, Period};
pub use inspect::{NodeView, Shown, StepDetail};

use crate::costs::{Costs, Selection};
use crate::views::{Detail, StepView, Summary};
use crate::{Error, Factory, Result};

const MAX_PAGE: u16 = 200;

#[derive(Clone)]
pub struct Operator {
    pub factory: Arc<Factory>,
    /// As the log has it.
    pub name: String,
    pub may_act: bool,
    /// They see only this client's projects.
    pub client: Option<String>,
    pub sees_holdouts: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub project: Option<String>,
    pub status: Option<Status>,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// Up to 200; 50 without it.
    pub limit: Option<u16>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Paged<T> {
    pub items: Vec<T>,
    /// Pass it as `after` to get the next page. Null on the last.
    pub next: Option<String>,
}

impl Operator {
    /// Whoever can read the configuration and the database may do everything.
    pub fn local(factory: Arc<Factory>, through: &str) -> Self {
        let user = ["SUDO_USER", "USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
        Self {
            factory,
            name: format!("{} ({through})", user.as_deref().unwrap_or("operator")),
            may_act: true,
            client: None,
            sees_holdouts: true,
        }
    }

    fn covers(&self, client: &str) -> bool {
        self.client.as_ref().is_none_or(|own| is_same_name(own, client))
    }

    fn own_client(&self) -> &str {
        self.client.as_deref().unwrap_or_default()
    }

    fn allow_holdouts(&self, asked: bool) -> Result<bool> {
        let refusal = || Error::Forbidden("holdouts are shown only to an operator, and never over MCP".into());
        if asked && !self.sees_holdouts { Err(refusal()) } else { Ok(asked) }
    }

    /// Another client's feature is as missing as one that never was.
    async fn feature(&self, id: &str) -> Result<Feature> {
        let found =
            self.factory.store.feature(id).await?.filter(|feature| feature.id == id && self.covers(&feature.client));
        found
            .ok_or_else(|| Error::Missing(format!("there is no feature `{}`; see the list of features", line(id, 100))))
    }

    /// Accounts, caps and the machine are shared, so a client hears only that something waits for them.
    fn veil(&self, mut it: Summary) -> Summary {
        if self.client.is_some() {
            it.question = it.question.map(|asked| if asked.is_operators { asked.for_client() } else { asked });
            it.waits_for =
                it.waits_for.map(|why| if it.status == Status::Running { "It is held back.".into() } else { why });
        }
        it
    }

    fn veil_step(&self, mut it: StepView) -> StepView {
        it.summary.retain(|_| self.client.is_none() || !matches!(it.outcome, "paused" | "fault" | "stopped"));
        it
    }

    async fn summaries(&self, features: Vec<Feature>) -> Result<Vec<Summary>> {
        Ok(self.factory.summaries(features).await?.into_iter().map(|it| self.veil(it)).collect())
    }

    async fn summary(&self, id: &str) -> Result<Summary> {
        self.factory.summary(id).await.map(|it| self.veil(it))
    }

    /// The projects that they may see.
    pub fn projects(&self) -> Vec<String> {
        let is_theirs = |name: &String| {
            self.client.is_none()
                || self.factory.project(name).is_ok_and(|it| self.covers(it.client.as_deref().unwrap_or_default()))
        };
        self.factory.project_names().into_iter().filter(is_theirs).collect()
    }

    fn project(&self, name: Option<&str>) -> Result<Arc<crate::config::Project>> {
        match (name, &self.projects()[..]) {
            (None, [only]) => self.factory.project(only),
            (Some(name), all) if all.iter().any(|known| unmarked(known) == unmarked(name)) => {
                self.factory.project(name)
            }
            _ if self.client.is_none() => self.factory.config().project(name).map(Arc::new),
            (_, all) => Err(Error::Input(format!("name one of these projects: {}", all.join(", ")))),
        }
    }

    /// A project that has become simulated may still have real features.
    fn names(&self, project: &str) -> BTreeSet<String> {
        (!self.factory.only_simulates())
            .then(|| project.to_owned())
            .into_iter()
            .chain([self.factory.name_of(project)])
            .collect()
    }

    pub async fn pauses(&self) -> Result<Vec<String>> {
        let (mut all, own) =
            (self.factory.pauses().await?, self.client.as_ref().map(|_| self.projects()).unwrap_or_default());
        all.retain(|scope| {
            self.client.is_none() || scope == "all" || own.iter().any(|name| *scope == format!("project:{name}"))
        });
        Ok(all)
    }

    /// The newest first.
    pub async fn features(&self, Listing { project, status, after, limit }: Listing) -> Result<Paged<Summary>> {
        let wrong = || Error::Input("`after` must be the `next` of an earlier page".into());
        let parse = |after: &str| {
            after.split_once('-').and_then(|(time, id)| Some((time.parse().ok()?, id.to_owned()))).ok_or_else(wrong)
        };
        let (before, limit) =
            (after.as_deref().map(parse).transpose()?, usize::from(limit.unwrap_or(50).clamp(1, MAX_PAGE)));
        let project = project.filter(|name| !name.is_empty()).map(|name| self.factory.name_of(&name));
        let page = Page {
            project: project.clone().unwrap_or_default(),
            client: self.own_client().into(),
            status,
            before,
            limit: limit + 1,
        };
        let mut features = self.factory.store.page(&page).await?;
        if features.is_empty() && project.is_some() {
            self.project(project.as_deref())?;
        }
        let next =
            (features.len() > limit).then(|| format!("{}-{}", features[limit - 1].queued_at, features[limit - 1].id));
        features.truncate(limit);
        Ok(Paged { items: self.summaries(features).await?, next })
    }

    /// All that is under way or has an open pull request, and the latest of the rest; with `all`, every feature.
    pub async fn status(&self, project: Option<&str>, all: bool) -> Result<Vec<Summary>> {
        let mut features = Vec::new();
        for name in project.map_or([String::new()].into(), |name| self.names(name)) {
            let filter = match all {
                true if name.is_empty() => Filter::All,
                true => Filter::Project(&name),
                false => Filter::Recent(&name),
            };
            features.extend(self.factory.store.features(filter).await?);
        }
        features.retain(|feature| self.covers(&feature.client));
        if features.is_empty() && project.is_some() {
            self.project(project)?;
        }
        self.summaries(features).await
    }

    /// Without `holdouts`, the words of nodes that saw one are left out.
    pub async fn show(&self, id: &str, holdouts: bool) -> Result<Detail> {
        let (feature, holdouts) = (self.feature(id).await?, self.allow_holdouts(holdouts)?);
        let mut detail = self.factory.show(&feature.id).await?;
        if !holdouts {
            detail.summary.question = detail.summary.question.map(|question| question.public());
            detail.steps.iter_mut().filter(|step| step.private).for_each(|step| step.summary.clear());
            for asked in detail.escalations.iter_mut().filter(|asked| asked.question.private) {
                asked.question = asked.question.public();
                asked.answer.iter_mut().for_each(|answer| answer.text.clear());
            }
        }
        for asked in detail.escalations.iter_mut().filter(|it| self.client.is_some() && it.question.is_operators) {
            (asked.question, asked.answer) = (asked.question.for_client(), None);
        }
        Ok(Detail {
            summary: self.veil(detail.summary),
            parts: detail.parts.into_iter().map(|part| self.veil(part)).collect(),
            steps: detail.steps.into_iter().map(|step| self.veil_step(step)).collect(),
            ..detail
        })
    }

    pub async fn costs(&self, mut selection: Selection) -> Result<Costs> {
        if let Some(id) = &selection.feature {
            self.feature(id).await?;
        }
        selection.scope.clone_from(&self.client);
        self.factory.costs(&selection).await
    }
}
