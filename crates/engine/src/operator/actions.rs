//! All that changes anything. Each checks the operator's right to it first, and logs it afterwards.

use nachtwerk_core::run::{Event, Illegal};
use nachtwerk_core::text::line;
use nachtwerk_store::{Deed, Feature};
use nachtwerk_workspace::At;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Operator;
use crate::config::Dollars;
use crate::views::Summary;
use crate::{Error, Order, Reply, Result, Scope, Submitted};

const MAX_TEXT: usize = 100_000;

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
    fn allow_action(&self) -> Result<()> {
        self.may_act.then_some(()).ok_or_else(|| Error::Forbidden("this token can only read; use an operator's".into()))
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

    /// Removes all that was simulated, and returns the number of features.
    pub async fn purge(&self) -> Result<u64> {
        self.allow_action()?;
        let (features, folder) = (self.factory.store.purge().await?, self.factory.config().simulation_folder());
        if folder.exists() {
            std::fs::remove_dir_all(&folder).at(folder)?;
        }
        self.log("purge simulation", "", "").await.map(|()| features)
    }
}
