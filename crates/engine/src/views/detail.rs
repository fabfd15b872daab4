//! One feature in full, with its steps, artifacts and logs, and what agents remember.
//!
//! Words of a node that saw a holdout appear only in [`Detail`], and in logs and artifacts that are asked for.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use nachtwerk_agents::Decision;
use nachtwerk_core::artifact::{Spec, Type};
use nachtwerk_core::budget::By;
use nachtwerk_core::run::{Answer, Question, StepEnd};
use nachtwerk_core::text::suggest;
use nachtwerk_store::{Audited, Feature, Memo, Step};
use nachtwerk_verify::HOLDOUT_PART;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{Summary, timestamp};
use crate::acceptance::{self, Acceptance, Row};
use crate::costs::{Total, total};
use crate::{Error, Factory, Result};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Detail {
    #[serde(flatten)]
    pub summary: Summary,
    pub criteria: Vec<Row>,
    /// Of the newest verification.
    pub acceptance: Option<Acceptance>,
    pub steps: Vec<StepView>,
    pub escalations: Vec<EscalationView>,
    pub parts: Vec<Summary>,
    /// What was billed.
    pub cost: Total,
    pub subscription: Total,
    /// What a simulated model would have cost.
    pub simulated_cost: Total,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct StepView {
    pub id: i64,
    pub run: String,
    pub node: String,
    pub round: u32,
    pub attempt: u32,
    pub outcome: &'static str,
    pub summary: String,
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    pub milliseconds: Option<i64>,
    pub takes: Vec<String>,
    #[schemars(with = "Vec<String>")]
    pub gives: Vec<Type>,
    /// Its node has seen a holdout.
    pub private: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct EscalationView {
    #[schemars(with = "String")]
    pub asked_at: Timestamp,
    pub question: Question,
    pub answer: Option<Answer>,
}

#[derive(Debug, Serialize)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub step: i64,
    pub node: String,
    #[serde(flatten)]
    pub decision: Decision,
}

#[derive(Debug, Serialize)]
pub struct MemoryEntry {
    pub id: i64,
    pub project: String,
    pub feature: String,
    /// `answer` or `lesson`.
    pub source: String,
    pub text: String,
    pub at: Timestamp,
}

pub(crate) fn artifacts(step: &Step) -> Option<&BTreeMap<Type, nachtwerk_core::Digest>> {
    if let Some(StepEnd::Finished(finish)) = &step.result { Some(&finish.artifacts) } else { None }
}

/// An included node also answers to its own name.
pub(crate) fn is_called(name: &str, asked: &str) -> bool {
    name.strip_suffix(asked).is_some_and(|outer| outer.is_empty() || outer.ends_with('/'))
}

fn step_view(step: &Step, private: bool) -> StepView {
    let unfinished = match (step.running, step.open) {
        (true, _) => "running",
        (_, true) => "queued",
        _ => "cancelled",
    };
    let (outcome, summary) = step.result.as_ref().map_or((unfinished, ""), StepEnd::describe);
    StepView {
        id: step.id,
        run: step.run.clone(),
        node: step.task.node.clone(),
        round: step.task.round,
        attempt: step.task.attempt,
        outcome,
        summary: summary.to_owned(),
        started_at: step.started_at.map(timestamp),
        milliseconds: step.started_at.zip(step.ended_at).map(|(start, end)| end - start),
        takes: step.task.inputs.iter().map(|input| input.name.clone()).collect(),
        gives: artifacts(step).into_iter().flat_map(BTreeMap::keys).cloned().collect(),
        log: None,
        private,
    }
}

impl Factory {
    pub async fn show(&self, id: &str) -> Result<Detail> {
        let feature = self.feature(id).await?;
        let steps = self.store.steps(id).await?;
        let spec = self.load::<Spec>(feature.spec.as_ref()).await?;
        let acceptance = self.acceptance(&feature, spec.as_ref(), &steps).await?;
        let escalations = self.store.escalations(&feature.run).await?.into_iter();
        let costs = self.store.costs(Some(id), By::Project, 0..i64::MAX).await?;
        let private = self.privacy(&steps).await?;
        let views = steps.iter().zip(private).map(|(step, private)| step_view(step, private)).collect();
        Ok(Detail {
            criteria: acceptance
                .as_ref()
                .map_or_else(|| acceptance::rows(spec.as_ref(), None, &[]), |it| it.criteria.clone()),
            acceptance,
            steps: views,
            escalations: escalations
                .map(|e| EscalationView { asked_at: timestamp(e.asked_at), question: e.question, answer: e.answer })
                .collect(),
            parts: self.parts_of(id).await?,
            cost: total(costs.iter().filter(|row| !row.subscription && !row.simulated)),
            simulated_cost: total(costs.iter().filter(|row| row.simulated)),
            subscription: total(costs.iter().filter(|row| row.subscription)),
            summary: Summary { question: feature.question.clone(), ..self.summaries(vec![feature]).await?.remove(0) },
        })
    }

    /// The newest verification, with the reviews of the same build.
    async fn acceptance(&self, feature: &Feature, spec: Option<&Spec>, steps: &[Step]) -> Result<Option<Acceptance>> {
        let run = self.replay(feature).await?;
        let current = || steps.iter().filter(|step| step.run == feature.run && !run.has_forgotten(&step.task));
        let given = |step, ty| artifacts(step)?.get(&ty);
        let Some((verify, report)) = current().rev().find_map(|step| Some((step, given(step, Type::TestReport)?)))
        else {
            return Ok(None);
        };
        let (graph, mut reviews) = (run.graph(), Vec::new());
        let is_open = |step: &Step| graph.id(&step.task.node).is_some_and(|node| !graph.nodes[node].private);
        for step in current().filter(|step| step.task.start == verify.task.start && is_open(step)).collect::<Vec<_>>() {
            reviews.extend(self.load(given(step, Type::Review)).await?);
        }
        Ok(Some(Acceptance::new(feature, spec, self.store.artifact(report).await?, reviews, Vec::new())))
    }

    /// The acceptance report, and its Markdown in the project's language.
    pub async fn report(&self, id: &str) -> Result<(Acceptance, String)> {
        let Detail { acceptance, summary, .. } = self.show(id).await?;
        let acceptance = acceptance
            .ok_or_else(|| Error::Input(format!("`{id}` has not been verified yet; see `nachtwerk show {id}`")))?;
        let project = self.config().project(Some(&summary.project)).ok().filter(|_| !summary.foreground);
        let markdown = acceptance.markdown(project.map(|project| project.language).unwrap_or_default());
        Ok((acceptance, markdown))
    }

    /// The newest artifact called `name`: `spec`, or `node.type`.
    pub async fn artifact(&self, id: &str, name: &str) -> Result<Value> {
        let mut named = BTreeMap::from_iter(self.feature(id).await?.spec.map(|digest| ("spec".to_owned(), digest)));
        let mut newest = None;
        for step in self.store.steps(id).await? {
            for (ty, digest) in artifacts(&step).into_iter().flatten() {
                let full = format!("{}.{ty}", step.task.node);
                newest = is_called(&full, name).then(|| digest.clone()).or(newest);
                named.insert(full, digest.clone());
            }
        }
        let missing = || {
            Error::Input(format!(
                "`{id}` has no artifact `{name}`; {}",
                suggest(name, named.keys().map(String::as_str))
            ))
        };
        Ok(self.store.artifact(newest.as_ref().or(named.get(name)).ok_or_else(missing)?).await?)
    }

    /// For each step, whether its node has seen a holdout.
    pub(crate) async fn privacy(&self, steps: &[Step]) -> Result<Vec<bool>> {
        let mut all = Vec::new();
        for steps in steps.chunk_by(|a, b| a.run == b.run) {
            let graph = self.graph(&steps[0].run).await?;
            all.extend(steps.iter().map(|step| graph.id(&step.task.node).is_none_or(|node| graph.nodes[node].private)));
        }
        Ok(all)
    }

    /// Also says whether any of it is left out.
    pub(crate) async fn with_log(&self, step: &Step, holdouts: bool) -> Result<(StepView, bool)> {
        let (mut view, mut log) =
            (step_view(step, self.privacy(std::slice::from_ref(step)).await?[0]), self.store.log(step.id).await?);
        let hidden = if view.private { Some(0) } else { log.find(HOLDOUT_PART) }.filter(|_| !holdouts);
        if let Some(start) = hidden {
            log.replace_range(start.., "[what follows may quote holdouts; add --holdouts to see it]\n");
            view.summary.retain(|_| !view.private);
        }
        Ok((StepView { log: Some(log), ..view }, hidden.is_some()))
    }

    /// The steps with their logs. What may quote holdouts is left out unless it is asked for.
    pub async fn logs(&self, id: &str, node: Option<&str>, holdouts: bool) -> Result<Vec<StepView>> {
        let (current, steps) = (self.graph(&self.feature(id).await?.run).await?, self.store.steps(id).await?);
        if let Some(node) = node.filter(|node| {
            !steps.iter().any(|step| is_called(&step.task.node, node))
                && !current.nodes.iter().any(|it| is_called(&it.name, node))
        }) {
            let fix = suggest(node, current.nodes.iter().map(|node| node.name.as_str()));
            return Err(Error::Input(format!("`{id}` has no node `{node}`; {fix}")));
        }
        let mut views = Vec::new();
        for step in steps.iter().filter(|step| node.is_none_or(|node| is_called(&step.task.node, node))) {
            views.push(self.with_log(step, holdouts).await?.0);
        }
        Ok(views)
    }

    /// What a feature's hooks decided. Calls and reasons that may quote holdouts are left out unless they are asked for.
    pub async fn audit(&self, id: &str, holdouts: bool) -> Result<Vec<AuditEntry>> {
        self.feature(id).await?;
        let steps = self.store.steps(id).await?;
        let private = self.privacy(&steps).await?;
        let nodes: HashMap<_, _> =
            steps.into_iter().zip(private).map(|(step, is)| (step.id, (step.task.node, is))).collect();
        let entry = |Audited { step, at, mut decision }: Audited<Decision>| {
            let (node, is_private) = nodes.get(&step)?.clone();
            if is_private && !holdouts {
                (decision.call, decision.reason) = (String::new(), "[add --holdouts to see this]".into());
            }
            Some(AuditEntry { at: timestamp(at), step, node, decision })
        };
        Ok(self.store.audited(id).await?.into_iter().filter_map(entry).collect())
    }

    pub async fn memory(&self, project: Option<&str>) -> Result<Vec<MemoryEntry>> {
        let memory = self.store.memory(project).await?;
        if memory.is_empty() && project.is_some() {
            self.config().project(project)?;
        }
        let entry = |Memo { id, project, feature, source, text, at }| MemoryEntry {
            id,
            project,
            feature,
            source,
            text,
            at: timestamp(at),
        };
        Ok(memory.into_iter().map(entry).collect())
    }
}
