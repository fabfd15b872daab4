//! An `agent` step: what the agent may do, and the ledger and validation behind its gateway.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_agents::{Access, Assignment, Refusal, Report};
use nachtwerk_core::artifact::{self, Type, Valid};
use nachtwerk_core::budget::{Amount, Micros, Usage};
use nachtwerk_core::run::Halt;
use nachtwerk_core::text::{clip, fenced};
use nachtwerk_store::Call;
use serde_json::{Map, Value};

use super::{Made, Step};

/// A database that is away for a moment should not cost a conversation.
const LEDGER_ATTEMPTS: u32 = 20;

struct Desk {
    step: Arc<Step>,
    model: String,
}

pub(super) async fn run(step: &Arc<Step>, role: &str, prompt: &str, patience: Duration) -> Result<Made, Halt> {
    let (node, project) = (step.node(), &step.project);
    let access = match node.inputs(&Type::BuildResult).next() {
        _ if node.is_builder() => Access::Build,
        Some(_) => Access::Judge,
        None => Access::Explore,
    };
    let model = step.factory.config.model(project, role)?;
    let stack = step.workspace.stack(&step.commit, &step.environment).await?;
    let inputs = step.lay_out_inputs(access == Access::Judge).await?;
    let mut message = step.message(&inputs);
    if let Some(output) = &stack.failed_setup {
        message += &format!(
            "Set-up fails with these lock files, so base's dependencies are installed:\n{}\n",
            fenced(&clip(&output.text, 4000))
        );
    }
    let desk = Arc::new(Desk { step: step.clone(), model: model.name.clone() });
    let assignment = Assignment {
        prompt: prompt.to_owned(),
        message,
        access,
        gives: node
            .gives
            .iter()
            .filter_map(|ty| Some((ty.to_string(), artifact::schema(ty, &step.graph.schemas)?)))
            .collect(),
        subagents: step.graph.subagents(step.id).map(|(name, prompt)| (name.to_owned(), prompt.to_owned())).collect(),
        commit_message: step.commit_message(),
        model,
        limits: step.limits,
        budget: step.task.grants.on(project.budget()),
        patience,
        workspace: step.workspace.clone(),
        environment: step.environment.clone(),
        stack,
        inputs: inputs.folder,
        hosts: if access == Access::Build { project.builder_hosts.clone() } else { Vec::new() },
    };
    let Report { result, commit, transcript } = nachtwerk_agents::run(assignment, desk).await;
    Ok(match result {
        Ok(artifacts) => {
            Made { build: node.is_builder().then_some(commit), ..Made::new(None, String::new(), artifacts, transcript) }
        }
        Err(halt) => Made {
            result: Err(halt),
            build: commit.map(Some),
            ..Made::new(None, String::new(), Vec::new(), transcript)
        },
    })
}

async fn patiently<T, F: Future<Output = nachtwerk_store::Result<T>>>(query: impl Fn() -> F) -> Result<T, Halt> {
    for _ in 1..LEDGER_ATTEMPTS {
        match query().await {
            Ok(value) => return Ok(value),
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
    query().await.map_err(Halt::fault)
}

impl nachtwerk_agents::Step for Desk {
    fn spent(&self) -> BoxFuture<'_, Result<Amount, Halt>> {
        Box::pin(patiently(|| self.step.factory.store.spent(&self.step.feature.run)))
    }

    fn charge(&self, usage: Usage, cost: Option<Micros>) -> BoxFuture<'_, Result<(), Halt>> {
        Box::pin(async move {
            let call = Call { node: &self.step.task.node, model: &self.model, usage, cost };
            patiently(|| self.step.factory.store.charge(&self.step.lease, &call)).await
        })
    }

    fn accept(&self, submitted: Map<String, Value>) -> BoxFuture<'_, Result<Vec<(Type, Valid)>, Refusal>> {
        Box::pin(async move {
            let (mut accepted, mut wrong) = (Vec::new(), Vec::new());
            for ty in self.step.node().gives.iter().filter(|ty| **ty != Type::BuildResult) {
                let Some(value) = submitted.get(ty.name()) else {
                    wrong.push(format!("`{ty}` is missing"));
                    continue;
                };
                match self.step.validate(ty, value).await {
                    Ok(valid) => accepted.push((ty.clone(), valid)),
                    Err(Refusal::Invalid(why)) => wrong.push(why),
                    Err(halt) => return Err(halt),
                }
            }
            if wrong.is_empty() { Ok(accepted) } else { Err(Refusal::Invalid(wrong.join("\n"))) }
        })
    }
}
