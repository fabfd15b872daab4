//! Looking into a feature: its graph, its artifacts, its diff, and what each step was given and did.
//!
//! What is or may quote a holdout is named, and shown only if that is asked for.

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{BuildResult, Type};
use nachtwerk_core::graph::{Graph, Kind, NodeId};
use nachtwerk_core::run::Run;
use nachtwerk_core::text::clip;
use nachtwerk_workspace::{Mirror, Remote, Workspace};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Operator;
use crate::views::{StepView, artifacts};
use crate::{Error, Result};

const MAX_DIFF: usize = 2 << 20;

#[derive(Serialize, JsonSchema)]
pub struct Shown {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
    pub digest: Digest,
    /// Null if it may quote a holdout, unless those are asked for.
    pub value: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct StepDetail {
    #[serde(flatten)]
    pub step: StepView,
    pub prompt: Option<String>,
    /// All that it saw of other nodes' work.
    pub given: Vec<Shown>,
    /// What humans had told it.
    pub answers: Vec<String>,
    pub gave: Vec<Shown>,
    /// Something is left out, because it may quote a holdout.
    pub hides_holdouts: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct NodeView {
    pub name: String,
    pub kind: &'static str,
    pub role: Option<String>,
    /// `pending`, `running`, `asking`, `skipped`, or its outcome.
    pub state: &'static str,
    /// Siblings of one stage have no edge between them.
    pub stage: usize,
    pub takes: Vec<String>,
    pub when: Vec<String>,
    /// For a loop: its round and its bound.
    pub rounds: Option<(u32, u32)>,
    pub body: Vec<NodeView>,
}

fn nodes(graph: &Graph, run: &Run, members: &[NodeId]) -> Vec<NodeView> {
    let mut stages = std::collections::HashMap::new();
    let mut views = Vec::new();
    for &id in members {
        let (node, (state, rounds)) = (&graph.nodes[id], run.state(id));
        let stage = node.waits_for.iter().filter_map(|earlier| Some(stages.get(earlier)? + 1)).max().unwrap_or(0);
        stages.insert(id, stage);
        views.push(NodeView {
            name: node.name.clone(),
            kind: node.kind_name(),
            role: if let Kind::Agent { role, .. } = &node.kind { Some(role.clone()) } else { None },
            takes: node.takes.iter().map(|input| input.name.clone()).collect(),
            when: node.when.iter().map(|it| format!("{}.{}", graph.nodes[it.node].name, it.outcome)).collect(),
            body: nodes(graph, run, node.body()),
            state,
            stage,
            rounds,
        });
    }
    views.sort_by_key(|view| view.stage);
    views
}

impl Operator {
    pub async fn graph(&self, id: &str) -> Result<Vec<NodeView>> {
        let run = self.factory.replay(&self.feature(id).await?).await?;
        Ok(nodes(run.graph(), &run, &run.graph().top))
    }

    async fn shown(&self, name: String, ty: &Type, digest: &Digest, is_hidden: bool) -> Result<Shown> {
        let value = self.factory.load(Some(digest).filter(|_| !is_hidden)).await?;
        Ok(Shown { name, ty: ty.to_string(), digest: digest.clone(), value })
    }

    /// The spec, and the newest of what each node gave.
    pub async fn artifacts(&self, id: &str, holdouts: bool) -> Result<Vec<Shown>> {
        let (feature, holdouts) = (self.feature(id).await?, self.allow_holdouts(holdouts)?);
        let mut newest = Vec::from_iter(feature.spec.map(|digest| ("spec".to_owned(), Type::Spec, digest, false)));
        let steps = self.factory.store.steps(id).await?;
        for (step, is_private) in steps.iter().zip(self.factory.privacy(&steps).await?) {
            for (ty, digest) in artifacts(step).into_iter().flatten() {
                let name = format!("{}.{ty}", step.task.node);
                newest.retain(|it| it.0 != name);
                newest.push((name, ty.clone(), digest.clone(), is_private || *ty == Type::Holdout));
            }
        }
        let mut all = Vec::new();
        for (name, ty, digest, is_secret) in newest {
            all.push(self.shown(name, &ty, &digest, is_secret && !holdouts).await?);
        }
        Ok(all)
    }

    pub async fn step(&self, id: &str, number: i64, holdouts: bool) -> Result<StepDetail> {
        let (factory, holdouts) = (&self.factory, self.allow_holdouts(holdouts)?);
        let step = factory.store.steps(&self.feature(id).await?.id).await?.into_iter().find(|step| step.id == number);
        let step = step.ok_or_else(|| Error::Missing(format!("`{id}` has no step {number}; see its list of steps")))?;
        let (graph, (view, is_cut)) = (factory.graph(&step.run).await?, factory.with_log(&step, holdouts).await?);
        let (node, hides) = (graph.id(&step.task.node).map(|id| &graph.nodes[id]), view.private && !holdouts);
        let (mut given, mut gave) = (Vec::new(), Vec::new());
        for input in &step.task.inputs {
            let giver = node
                .and_then(|node| node.takes.iter().find(|it| it.name == input.name)?.from)
                .map(|id| &graph.nodes[id]);
            let is_secret = input.ty == Type::Holdout || giver.is_some_and(|giver| giver.private);
            given.push(self.shown(input.name.clone(), &input.ty, &input.digest, is_secret && !holdouts).await?);
        }
        for (ty, digest) in artifacts(&step).into_iter().flatten() {
            gave.push(self.shown(ty.to_string(), ty, digest, hides || (*ty == Type::Holdout && !holdouts)).await?);
        }
        Ok(StepDetail {
            prompt: node.filter(|_| !hides).and_then(|node| match &node.kind {
                Kind::Agent { prompt: text, .. } | Kind::Command { run: text } => Some(text.clone()),
                _ => None,
            }),
            hides_holdouts: is_cut || given.iter().chain(&gave).any(|it| it.value.is_none()),
            answers: if hides { Vec::new() } else { step.task.answers },
            step: self.veil_step(view),
            given,
            gave,
        })
    }

    /// Of its newest build against that build's base. Empty if there is none.
    pub async fn diff(&self, id: &str) -> Result<String> {
        let (factory, feature) = (&self.factory, self.feature(id).await?);
        let steps = factory.store.steps(id).await?;
        let newest = steps
            .iter()
            .rev()
            .find_map(|step| artifacts(step).and_then(|it| it.get(&Type::BuildResult)).or(step.task.start.as_ref()));
        let Some(build) = factory.load::<BuildResult>(newest).await? else { return Ok(String::new()) };
        let remote = match factory.project(&feature.project).ok().filter(|project| project.is_that_of(&feature)) {
            Some(project) => project.remote(),
            None => Remote { url: feature.repository, branch: None, token: None },
        };
        let remote = Remote { branch: feature.delivery.onto.or(remote.branch), ..remote };
        let workspace = Workspace::open(Mirror::new(&factory.site()?, remote), &build.base).await?;
        factory.restore(&workspace, Some(build.clone())).await?;
        Ok(clip(&String::from_utf8_lossy(&workspace.diff(&build.base, &build.commit, false).await?), MAX_DIFF))
    }
}
