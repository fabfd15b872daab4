//! The one set of operations behind the command line, the API, the dashboard and MCP. Each is done by an [`Operator`],
//! who sees only what they may, and whose every action is logged.

mod access;
mod feed;
mod figures;
mod inspect;

use std::collections::BTreeSet;
use std::sync::Arc;

use nachtwerk_core::run::{Event, Illegal, Status};
use nachtwerk_core::text::{line, unmarked};
use nachtwerk_store::{Deed, Feature, Filter, Page};
use nachtwerk_workspace::At;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use access::{DeedView, Grant, TokenView};
pub use feed::{Feed, News};
pub use figures::{Figure, Figures, Overview, Period};
pub use inspect::{NodeView, Shown, StepDetail};

use crate::config::Dollars;
use crate::costs::{Costs, Selection};
use crate::views::{Detail, StepView, Summary};
use crate::{Error, Factory, Order, Reply, Result, Scope, Submitted};

const MAX_PAGE: u16 = 200;
const MAX_TEXT: usize = 100_000;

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

/// What a human can do to a feature.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    /// Answers its question.
    Answer {
        /// An option's number, or `retry`, `cancel`, `approve` or `reject`.
        choice: String,
        #[serde(default)]
        text: String,
        /// Further rounds for its loop.
        rounds: Option<u32>,
        /// Further dollars.
        #[schemars(with = "Option<f64>")]
        budget: Option<Dollars>,
        /// The feature's `question_id`, so that the answer cannot go to a later question.
        question_id: Option<u64>,
    },
    /// Lets an escalated feature go on, sends a pull request back for repair, or starts an ended feature anew.
    Retry {
        #[serde(default)]
        text: String,
        rounds: Option<u32>,
        #[schemars(with = "Option<f64>")]
        budget: Option<Dollars>,
        /// Without waiting for the takt.
        #[serde(default)]
        now: bool,
    },
    /// Runs it again from a node, or from the outermost loop around that.
    Rewind {
        node: String,
        #[serde(default)]
        text: String,
    },
    /// Interrupts its running agents with a message. They keep their files and go on.
    Tell {
        text: String,
        node: Option<String>,
    },
    /// A higher priority goes first.
    Prioritise {
        #[schemars(range(min = -100, max = 100))]
        priority: i8,
    },
    Cancel,
    Pause,
    Resume,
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

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    /// Needed if there are several.
    pub project: Option<String>,
    /// Stands in for the file's name. The same name and criteria give the same feature, however often they are sent.
    pub name: String,
    /// The spec, in Markdown or Gherkin.
    pub spec: String,
    /// Without waiting for the takt.
    #[serde(default)]
    pub now: bool,
    pub priority: Option<i8>,
    /// The specs or features to wait for, in place of those that the spec names.
    pub after: Option<Vec<String>>,
}

fn in_range(priority: i8) -> Result<i64> {
    let wrong = || Error::Input("a priority is from -100 to 100".into());
    (-100..=100).contains(&priority).then_some(priority.into()).ok_or_else(wrong)
}

impl Action {
    fn name(&self, feature: &Feature) -> String {
        match self {
            Self::Answer { choice, .. } => {
                let options = feature.question.iter().flat_map(|question| question.public().options);
                let label = options.zip(1..).find(|(_, number)| choice.parse() == Ok(*number)).map(|(it, _)| it.label);
                format!("answer {}", line(label.as_ref().unwrap_or(choice), 100))
            }
            Self::Retry { .. } => "retry".into(),
            Self::Rewind { node, .. } => format!("retry from {node}"),
            Self::Tell { .. } => "tell".into(),
            Self::Prioritise { priority } => format!("prioritise {priority}"),
            Self::Cancel => "cancel".into(),
            Self::Pause => "pause".into(),
            Self::Resume => "resume".into(),
        }
    }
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
        self.client.as_ref().is_none_or(|own| own.to_lowercase() == client.to_lowercase())
    }

    fn own_client(&self) -> &str {
        self.client.as_deref().unwrap_or_default()
    }

    fn allow_action(&self) -> Result<()> {
        self.may_act.then_some(()).ok_or_else(|| Error::Forbidden("this token can only read; use an operator's".into()))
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

    fn deed(&self, action: &str, subject: &str, client: &str) -> Deed {
        let [author, action, subject, client] = [&*self.name, action, subject, client].map(str::to_owned);
        Deed { author, action, subject, client, ..Deed::default() }
    }

    pub async fn log(&self, action: &str, subject: &str, client: &str) -> Result<()> {
        Ok(self.factory.store.add_deeds([self.deed(action, subject, client)]).await?)
    }

    /// Returns where the feature stands afterwards.
    pub async fn act(&self, id: &str, action: Action) -> Result<Summary> {
        self.allow_action()?;
        let (factory, feature) = (&self.factory, self.feature(id).await?);
        let name = action.name(&feature);
        let reply = |text: String, rounds: Option<u32>, budget: Option<Dollars>| match text.len() {
            MAX_TEXT.. => Err(Error::Input(format!("the text is longer than {MAX_TEXT} bytes; shorten it"))),
            _ => Ok(Reply {
                text,
                rounds,
                budget: budget.map(|sum| sum.0),
                by: Some(self.name.clone()),
                ..Reply::default()
            }),
        };
        let is_operators = feature.question.as_ref().is_some_and(|question| question.is_operators);
        if let (Some(_), Action::Answer { budget, .. } | Action::Retry { budget, .. }) = (&self.client, &action)
            && (is_operators || budget.is_some())
        {
            return Err(Error::Forbidden(
                "money and the machine are not for a client's token; ask the operator".into(),
            ));
        }
        match action {
            Action::Answer { choice, text, rounds, budget, question_id } => {
                if question_id.is_some_and(|asked| asked != feature.question_id()) {
                    return Err(Error::Illegal { feature: feature.id, source: Illegal::NoQuestion });
                }
                factory.answer(id, Reply { choice, to: Some(feature.asked.0), ..reply(text, rounds, budget)? }).await?
            }
            Action::Retry { text, rounds, budget, now } => factory.retry(id, reply(text, rounds, budget)?, now).await?,
            Action::Rewind { node, text } => factory.rewind(&feature, &node, &reply(text, None, None)?.text).await?,
            Action::Tell { text, node } => {
                factory.tell(&feature, node.as_deref(), &reply(text, None, None)?.text).await?
            }
            Action::Prioritise { priority } => factory.store.set_priority(&feature, in_range(priority)?).await?,
            Action::Cancel => drop(factory.record(&feature, &Event::Cancelled, &Default::default()).await?),
            Action::Pause | Action::Resume => {
                factory.store.set_paused(&Scope::Feature(feature.id.clone()), matches!(action, Action::Pause)).await?;
                if matches!(action, Action::Resume) && feature.paused && self.feature(id).await?.paused {
                    self.log(&name, id, &feature.client).await?;
                    return Err(Error::Input(format!(
                        "`{id}` stays paused with its project or the factory; resume that"
                    )));
                }
            }
        }
        self.log(&name, id, &feature.client).await?;
        factory.changed.send_replace(());
        self.summary(id).await
    }

    /// Pauses or resumes a project, or without one the factory. Returns the pauses that are in force afterwards.
    pub async fn set_paused(&self, project: Option<&str>, paused: bool) -> Result<Vec<String>> {
        self.allow_action()?;
        let client = match project {
            // The pause of a project that is gone can still be lifted.
            Some(_) if paused || self.client.is_some() => self.project(project)?.client.clone(),
            None if self.client.is_some() => {
                return Err(Error::Forbidden("this token is for one client; name its project".into()));
            }
            None if self.factory.only_simulates() => {
                return Err(Error::Input("that would reach real work too; name a project or a feature".into()));
            }
            _ => None,
        };
        let scopes =
            project.map_or(vec![Scope::All], |name| self.names(name).into_iter().map(Scope::Project).collect());
        for scope in scopes {
            self.factory.store.set_paused(&scope, paused).await?;
        }
        self.log(if paused { "pause" } else { "resume" }, project.unwrap_or("all"), &client.unwrap_or_default())
            .await?;
        self.pauses().await
    }

    pub async fn pauses(&self) -> Result<Vec<String>> {
        let (mut all, own) =
            (self.factory.pauses().await?, self.client.as_ref().map(|_| self.projects()).unwrap_or_default());
        all.retain(|scope| {
            self.client.is_none() || scope == "all" || own.iter().any(|name| *scope == format!("project:{name}"))
        });
        Ok(all)
    }

    pub async fn submit_orders(&self, orders: &[Order], now: bool) -> Result<Vec<(String, Submitted)>> {
        self.allow_action()?;
        let submitted = self.factory.submit(orders, now).await?;
        let deeds = orders
            .iter()
            .zip(&submitted)
            .map(|(order, (id, _))| self.deed("submit", id, order.project.client.as_deref().unwrap_or_default()));
        self.factory.store.add_deeds(Vec::from_iter(deeds)).await?;
        Ok(submitted)
    }

    pub async fn submit(
        &self,
        Submission { project, name, spec, now, priority, after }: Submission,
    ) -> Result<Summary> {
        self.allow_action()?;
        let project = self.project(project.as_deref())?;
        let mut order = Order::on(&self.factory.config(), project.clone(), None, String::new())?
            .with_text(&nachtwerk_formats::spec::name(name.as_ref()), &spec)?;
        (order.base, order.priority, order.dependencies) =
            (project.head().await?, priority.map(in_range).transpose()?, after);
        self.summary(&self.submit_orders(&[order], now).await?[0].0).await
    }

    /// Starts a trigger or a graph by hand, with a text or a file.
    pub async fn start(
        &self,
        project: Option<&str>,
        graph: &str,
        text: String,
        file: Option<&std::path::Path>,
    ) -> Result<Summary> {
        self.allow_action()?;
        let project = self.project(project)?;
        let id = self.factory.start_graph(&project, graph, text, file).await?;
        self.log("start", &id, project.client.as_deref().unwrap_or_default()).await?;
        self.summary(&id).await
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

    /// Removes all that was simulated, and returns the number of features.
    pub async fn purge(&self) -> Result<u64> {
        self.allow_action()?;
        let (features, folder) = (self.factory.store.purge().await?, self.factory.config().simulation_folder());
        if folder.exists() {
            std::fs::remove_dir_all(&folder).at(folder)?;
        }
        self.log("purge simulation", "", "").await.map(|()| features)
    }

    pub async fn costs(&self, mut selection: Selection) -> Result<Costs> {
        if let Some(id) = &selection.feature {
            self.feature(id).await?;
        }
        selection.scope.clone_from(&self.client);
        self.factory.costs(&selection).await
    }
}
