//! An `agent` step: what the agent is given and may do, and what stands behind its gateway.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_agents::{Accepted, Access, Assignment, Decision, Driver, Outage, Refusal, Report, Room};
use nachtwerk_core::artifact::{self, Holdout, TestReport, Type};
use nachtwerk_core::budget::{Amount, Usage};
use nachtwerk_core::graph::Kind;
use nachtwerk_core::run::{Event, Halt, Stop};
use nachtwerk_core::text::{clip, fenced};
use nachtwerk_verify::{REPORT_VARIABLE, is_instruction, product};
use nachtwerk_workspace::Stack;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::account::{Account, patiently};
use super::inputs::InputFiles;
use super::library::Library;
use super::{Made, Step, arbiter};

const INSTRUCTIONS: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const MAX_INSTRUCTIONS: usize = 40_000;
const MAX_EARLIER_ATTEMPT: usize = 30_000;
const TOUCH: Duration = Duration::from_secs(2);

/// What a builder may submit besides its artifacts.
const DISPUTE: &str = "dispute";

/// What an agent is there for, which decides what it may submit.
pub(super) enum Duty {
    Node(Library),
    Arbiter { holdout: Holdout, criterion: String },
}

struct Desk {
    step: Arc<Step>,
    account: Account,
    duty: Duty,
}

pub(super) async fn run(step: &Arc<Step>, role: &str, prompt: &str) -> Result<Made, Halt> {
    let (node, workspace, config) = (step.node(), &step.workspace, &step.config);
    step.project.check_hooks(config, node, role)?;
    let (driver, account) = Account::choose(step, role).await?;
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
    let folders = BTreeSet::from([Path::new(""), &step.environment.folder]);
    for path in folders.into_iter().flat_map(|folder| INSTRUCTIONS.map(|name| folder.join(name))) {
        let (name, text) = (path.display(), workspace.file(&workspace.base(), &path).await?);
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
    let plain = step.assignment(prompt, message, access, inputs, driver, &account);
    let library = Library::open(step, plain.inputs.clone()).await?;
    let ((progress, grown), interrupt) = (mpsc::unbounded_channel(), plain.interrupt.clone());
    let assignment = Assignment {
        stack,
        progress,
        earlier_attempt: step.earlier_attempt().await?,
        gives: node
            .gives
            .iter()
            .filter_map(|ty| Some((ty.to_string(), artifact::schema(ty, &step.graph.schemas)?)))
            .collect(),
        may_give: (has_arbiter && node.is_builder()).then_some(dispute).into_iter().collect(),
        subagents: step.graph.subagents(step.id).map(|(name, prompt)| (name.to_owned(), prompt.to_owned())).collect(),
        tools: library.tools.clone(),
        servers: step.project.servers(role),
        hooks: config.hooks(&step.project, role, node.is_builder()),
        has_checks: access != Access::Explore && !step.commands.checks.is_empty(),
        ..plain
    };
    let _ = step.model.set(account.model.name.clone());
    let Report { result, commit, transcript } = tokio::select! {
        report = step.employ(assignment, account, Duty::Node(library)) => report,
        never = step.keep_in_touch(grown, interrupt) => match never {},
    };
    Ok(match result {
        Ok(Accepted { artifacts, disputes }) => Made {
            build: node.is_builder().then_some(commit),
            disputes,
            ..Made::new(None, String::new(), artifacts, transcript)
        },
        Err(halt) => Made { build: commit.map(Some), ..Made::halted(halt, transcript) },
    })
}

impl Step {
    /// An assignment in an empty folder that asks for no artifact yet.
    pub(super) fn assignment(
        &self,
        prompt: &str,
        message: String,
        access: Access,
        inputs: InputFiles,
        driver: Driver,
        account: &Account,
    ) -> Assignment {
        // So that an agent can run the project's checks, the example and its own holdouts as they are written.
        let variables = [(product::LOCAL, &*self.environment.working_folder()), (REPORT_VARIABLE, "/tmp/report")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let (hosts, hosts_setting) = self.project.builder_hosts();
        Assignment {
            node: self.task.node.clone(),
            prompt: prompt.to_owned(),
            message,
            earlier_attempt: String::new(),
            access,
            gives: Map::new(),
            may_give: Map::new(),
            subagents: Vec::new(),
            commit_message: self.commit_message(),
            driver,
            model: account.model.clone(),
            limits: self.limits,
            silence: self.project.max_silence(),
            tools: Vec::new(),
            servers: Vec::new(),
            hooks: Vec::new(),
            consents: self.task.grants.consents.clone(),
            has_checks: false,
            must_pass_checks: self.node().must_pass_checks,
            guard: self.guard.clone(),
            is_instruction,
            tasks: self.tasks.clone(),
            progress: mpsc::unbounded_channel().0,
            interrupt: CancellationToken::new(),
            patience: self.patience,
            workspace: self.workspace.clone(),
            environment: self.environment.clone(),
            stack: Stack::default(),
            inputs: Arc::new(inputs.folder),
            alias: product::NAME,
            variables: variables.into(),
            hosts: if access == Access::Build { hosts } else { Vec::new() },
            hosts_setting,
        }
    }

    pub(super) async fn employ(self: &Arc<Self>, assignment: Assignment, account: Account, duty: Duty) -> Report {
        nachtwerk_agents::run(assignment, Arc::new(Desk { step: self.clone(), account, duty })).await
    }

    /// Lets humans read along, and interrupts the agent when one has told it something that it has not heard.
    async fn keep_in_touch(
        &self,
        mut grown: mpsc::UnboundedReceiver<String>,
        interrupt: CancellationToken,
    ) -> Infallible {
        let (store, mut seen) = (&self.factory.store, self.task.event);
        loop {
            tokio::time::sleep(TOUCH).await;
            let more: String = std::iter::from_fn(|| grown.try_recv().ok()).collect();
            if !more.is_empty() {
                let _ = store.extend_log(&self.lease, &more).await;
            }
            let events = store.events(&self.feature.run, seen).await.unwrap_or_default();
            seen += events.len() as u64;
            let is_new = |it: &Event| matches!(it, Event::Told { node, .. } if *node == self.task.node);
            if events.iter().any(is_new) {
                interrupt.cancel();
            }
        }
    }

    /// What the attempts that were cut short did, so that this one goes on where they stopped.
    async fn earlier_attempt(&self) -> crate::Result<String> {
        if !self.task.resumes {
            return Ok(String::new());
        }
        let (store, mut logs) = (&self.factory.store, Vec::new());
        let steps = store.steps(&self.feature.id).await?;
        for step in steps.iter().rev().filter(|step| step.run == self.feature.run && step.task.node == self.task.node) {
            logs.push(store.log(step.id).await?);
            if !step.task.resumes {
                break;
            }
        }
        let done = logs
            .iter()
            .rev()
            .filter(|log| !log.trim_start().starts_with("[usage]"))
            .map(String::as_str)
            .collect::<String>();
        let files = if self.node().is_builder() {
            "Your files are as you left them, except any that could not be committed, such as one with a secret."
        } else {
            "Files that you wrote are gone."
        };
        Ok(match done.trim() {
            "" => String::new(),
            done => format!(
                "\n# Your work so far\n\nYou were interrupted; go on from there. {files}\n\n{}\n",
                fenced(&clip(done, MAX_EARLIER_ATTEMPT))
            ),
        })
    }

    /// The builder's part of its `build_result`: criterion ids, and no words of its own.
    fn disputes(&self, submitted: &Value) -> Result<Vec<String>, String> {
        let ids: Vec<String> =
            serde_json::from_value(submitted.clone()).map_err(|error| format!("`{DISPUTE}`: {error}"))?;
        match ids
            .iter()
            .find(|id| !self.spec.iter().flat_map(|spec| &spec.criteria).any(|criterion| criterion.id == **id))
        {
            Some(id) => Err(format!("`{DISPUTE}`: the spec has no criterion `{id}`")),
            None => Ok(ids),
        }
    }

    async fn accept(&self, submitted: Map<String, Value>) -> Result<Accepted, Refusal> {
        let (mut accepted, mut wrong) = (Accepted::default(), Vec::new());
        for ty in self.node().gives.iter().filter(|ty| **ty != Type::BuildResult) {
            let Some(value) = submitted.get(ty.name()) else {
                wrong.push(format!("`{ty}` is missing"));
                continue;
            };
            match self.validate(ty, value).await {
                Ok(valid) => accepted.artifacts.push((ty.clone(), valid)),
                Err(Refusal::Invalid(why)) => wrong.push(why),
                Err(halt) => return Err(halt),
            }
        }
        if let Some(ids) = submitted.get(DISPUTE).filter(|ids| self.node().is_builder() && !ids.is_null()) {
            accepted.disputes = self.disputes(ids).map_err(|why| wrong.push(why)).unwrap_or_default();
        }
        if wrong.is_empty() { Ok(accepted) } else { Err(Refusal::Invalid(wrong.join("\n"))) }
    }
}

impl nachtwerk_agents::Step for Desk {
    fn book(&self, call: Option<Usage>, wanted: Amount) -> BoxFuture<'_, Result<Room, Halt>> {
        Box::pin(self.account.book(&self.step, call, wanted))
    }

    fn exhausted(&self, cap: usize, left: Amount, needed: Amount) -> BoxFuture<'_, Halt> {
        Box::pin(
            async move { self.account.exhausted(&self.step, cap, left, needed).await.unwrap_or_else(|fault| fault) },
        )
    }

    fn suspend(&self, outage: Outage, cause: String) -> BoxFuture<'_, Halt> {
        Box::pin(async move { self.account.suspend(&self.step, outage, cause).await.unwrap_or_else(|fault| fault) })
    }

    fn audit(&self, decision: Decision) -> BoxFuture<'_, Result<(), Halt>> {
        let decision = self.step.guard.redact_all(decision);
        Box::pin(async move { patiently(|| self.step.factory.store.audit(&self.step.lease, &decision)).await })
    }

    fn check<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<TestReport, Halt>> {
        Box::pin(async move { Ok(self.step.verify(&self.step.verifier(), commit, &[]).await?) })
    }

    fn call<'a>(&'a self, tool: &'a str, arguments: Value) -> BoxFuture<'a, Result<String, Refusal>> {
        Box::pin(async move {
            let Duty::Node(library) = &self.duty else { return Err(Refusal::Invalid("there is no such tool".into())) };
            library.call(&self.step, tool, arguments).await
        })
    }

    fn accept(&self, submitted: Map<String, Value>) -> BoxFuture<'_, Result<Accepted, Refusal>> {
        Box::pin(async move {
            let Duty::Arbiter { holdout, criterion } = &self.duty else { return self.step.accept(submitted).await };
            Ok(Accepted {
                artifacts: arbiter::accept(&self.step, holdout, criterion, submitted).await?,
                disputes: Vec::new(),
            })
        })
    }
}
