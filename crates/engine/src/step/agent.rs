//! An `agent` step: what the agent may do, and the ledger and validation behind its gateway.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_agents::{Access, Assignment, Refusal, Report};
use nachtwerk_core::artifact::{self, Blob, Holdout, Type, Valid};
use nachtwerk_core::budget::{Amount, Micros, Usage};
use nachtwerk_core::graph::Kind;
use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_core::text::{clip, fenced};
use nachtwerk_store::Call;
use nachtwerk_verify::{REPORT_VARIABLE, is_instruction, product};
use nachtwerk_workspace::Stack;
use serde_json::{Map, Value, json};

use super::inputs::Inputs;
use super::{Made, Step, arbiter};

/// A database that is away for a moment should not cost a conversation.
const LEDGER_ATTEMPTS: u32 = 20;

const INSTRUCTIONS: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const MAX_INSTRUCTIONS: usize = 40_000;

/// What a builder may submit besides its artifacts.
const DISPUTE: &str = "dispute";

/// What an agent is there for, which decides what it may submit.
pub(super) enum Duty {
    Node,
    Arbiter { holdout: Holdout, criterion: String },
}

struct Desk {
    step: Arc<Step>,
    model: String,
    duty: Duty,
}

pub(super) async fn run(step: &Arc<Step>, role: &str, prompt: &str, patience: Duration) -> Result<Made, Halt> {
    let (node, workspace) = (step.node(), &step.workspace);
    let kinds = || step.graph.nodes.iter().map(|node| &node.kind);
    if kinds().any(|kind| matches!(kind, Kind::Verify { .. }))
        && !step.task.grants.broken_base
        && let Some(why) = step.verifier().broken_base().await?
    {
        return Err(Halt::Stop(Stop::BrokenBase(why)));
    }
    let access = match node.inputs(&Type::BuildResult).next() {
        _ if node.is_builder() => Access::Build,
        Some(_) => Access::Judge,
        None => Access::Explore,
    };
    let stack = if access == Access::Judge {
        // A builder's changes to agents' instructions reach its judge only as lines of the diff.
        let changed = workspace.changed(&step.commit).await?.into_iter().map(|file| file.path);
        let shown =
            workspace.with_base_versions(&step.commit, changed.filter(|path| is_instruction(path)).collect()).await?;
        workspace.stack_as(&shown, &step.commit, &step.environment).await?
    } else {
        workspace.stack(&step.commit, &step.environment).await?
    };
    let inputs = step.lay_out_inputs(access == Access::Judge).await?;
    let mut message = String::new();
    // No program loads these itself, since a builder can change them.
    for name in INSTRUCTIONS {
        let text = workspace.file(&workspace.base(), name.as_ref()).await?;
        if !text.is_empty() {
            message += &format!(
                "# The project's {name}\n\n{}\n\n",
                fenced(&clip(&String::from_utf8_lossy(&text), MAX_INSTRUCTIONS))
            );
        }
    }
    message += &step.message(&inputs);
    if let Some(output) = &stack.failed_setup {
        message += &format!(
            "Set-up fails with these lock files, so base's dependencies are installed:\n{}\n",
            fenced(&clip(&output.text, 4000))
        );
    }
    let about =
        "Ids of failed criteria whose hidden test you are sure is wrong. An arbiter will compare it with the spec.";
    let dispute = (DISPUTE.to_owned(), json!({ "type": "array", "items": { "type": "string" }, "description": about }));
    let has_arbiter = kinds().any(|kind| matches!(kind, Kind::Verify { arbiter: Some(_) }));
    let assignment = Assignment {
        gives: node
            .gives
            .iter()
            .filter_map(|ty| Some((ty.to_string(), artifact::schema(ty, &step.graph.schemas)?)))
            .collect(),
        may_give: (has_arbiter && node.is_builder()).then_some(dispute).into_iter().collect(),
        subagents: step.graph.subagents(step.id).map(|(name, prompt)| (name.to_owned(), prompt.to_owned())).collect(),
        ..step.assignment(role, prompt, message, access, stack, inputs, patience)?
    };
    let Report { result, commit, transcript } = step.employ(assignment, Duty::Node).await;
    Ok(match result {
        Ok(mut artifacts) => {
            let disputes = artifacts
                .pop_if(|(ty, _)| *ty == Type::BuildResult)
                .and_then(|(_, ids)| serde_json::from_slice(&ids.blob.bytes).ok());
            Made {
                build: node.is_builder().then_some(commit),
                disputes: disputes.unwrap_or_default(),
                ..Made::new(None, String::new(), artifacts, transcript)
            }
        }
        Err(halt) => Made {
            result: Err(halt),
            build: commit.map(Some),
            ..Made::new(None, String::new(), Vec::new(), transcript)
        },
    })
}

impl Step {
    /// An assignment that asks for no artifact yet.
    #[expect(clippy::too_many_arguments)]
    pub(super) fn assignment(
        &self,
        role: &str,
        prompt: &str,
        message: String,
        access: Access,
        stack: Stack,
        inputs: Inputs,
        patience: Duration,
    ) -> Result<Assignment, Halt> {
        // So that an agent can run the project's checks, the example and its own holdouts as they are written.
        let variables = [(product::LOCAL, "1"), (REPORT_VARIABLE, "/tmp/report")];
        let (driver, model) = self.factory.config.staff(&self.project, role, &self.node().staff)?;
        Ok(Assignment {
            prompt: prompt.to_owned(),
            message,
            access,
            gives: Map::new(),
            may_give: Map::new(),
            subagents: Vec::new(),
            commit_message: self.commit_message(),
            driver,
            model,
            limits: self.limits,
            budget: self.task.grants.on(self.project.budget()),
            patience,
            workspace: self.workspace.clone(),
            environment: self.environment.clone(),
            stack,
            inputs: inputs.folder,
            alias: product::NAME,
            variables: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
            hosts: if access == Access::Build { self.project.builder_hosts.clone() } else { Vec::new() },
        })
    }

    pub(super) async fn employ(self: &Arc<Self>, assignment: Assignment, duty: Duty) -> Report {
        let desk = Arc::new(Desk { step: self.clone(), model: assignment.model.name.clone(), duty });
        nachtwerk_agents::run(assignment, desk).await
    }

    /// The builder's part of its `build_result`: criterion ids, and no words of its own.
    fn disputes(&self, submitted: &Value) -> Result<Valid, String> {
        let ids: Vec<String> =
            serde_json::from_value(submitted.clone()).map_err(|error| format!("`{DISPUTE}`: {error}"))?;
        match ids
            .iter()
            .find(|id| !self.spec.iter().flat_map(|spec| &spec.criteria).any(|criterion| criterion.id == **id))
        {
            Some(id) => Err(format!("`{DISPUTE}`: the spec has no criterion `{id}`")),
            None => Ok(Valid { blob: Blob::json(&ids), outcome: None, summary: String::new() }),
        }
    }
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
            if let Duty::Arbiter { holdout, criterion } = &self.duty {
                return arbiter::accept(&self.step, holdout, criterion, submitted).await;
            }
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
            match submitted
                .get(DISPUTE)
                .filter(|ids| self.step.node().is_builder() && !ids.is_null())
                .map(|ids| self.step.disputes(ids))
            {
                Some(Ok(ids)) => accepted.push((Type::BuildResult, ids)),
                Some(Err(why)) => wrong.push(why),
                None => {}
            }
            if wrong.is_empty() { Ok(accepted) } else { Err(Refusal::Invalid(wrong.join("\n"))) }
        })
    }
}
