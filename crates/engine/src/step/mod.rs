//! Runs one step: lays out its workspace, hands it to its node's kind, and turns the result into artifacts.
//!
//! Nothing is recorded here. A step can be dropped at any moment and run again by any worker.

mod account;
mod agent;
mod arbiter;
mod command;
mod deliver;
mod inputs;
mod library;
mod publish;
mod verify;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use nachtwerk_agents::Refusal;
use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{
    self, Architecture, Blob, BuildResult, Holdout, Kinds, Rules, Spec, TaskPlan, TestReport, Type, Valid,
};
use nachtwerk_core::budget::Limits;
use nachtwerk_core::graph::{Graph, Kind, Node, NodeId, Outcome};
use nachtwerk_core::guard::Guard;
use nachtwerk_core::run::{Finish, Halt, StepEnd, Stop, Task};
use nachtwerk_core::text::{clip, line, unmarked};
use nachtwerk_store::{Delivery, Feature, Lease, Notice};
use nachtwerk_verify::{Claim, Commands, Results, Verifier};
use nachtwerk_workspace::{Commit, Environment, Mirror, Remote, Workspace};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::config::{Config, Project};
use crate::factory::Live;
use crate::{Error, Factory, Result, Worker};

/// How a step ended, with all that must be recorded.
pub(crate) struct Done {
    pub end: StepEnd,
    pub blobs: Vec<Blob>,
    pub log: String,
    pub delivery: Delivery,
    pub notices: Vec<Notice>,
    pub model: String,
    pub is_private: bool,
}

impl From<Halt> for Done {
    fn from(halt: Halt) -> Self {
        let end = StepEnd::Halted { halt, snapshot: None };
        Self {
            end,
            blobs: Vec::new(),
            log: String::new(),
            delivery: Delivery::default(),
            notices: Vec::new(),
            model: String::new(),
            is_private: false,
        }
    }
}

impl Done {
    pub fn note(text: &str) -> Self {
        let blob = Blob::json(&text);
        let artifacts = [(Type::Note, blob.digest.clone())].into();
        let end = StepEnd::Finished(Finish { outcomes: vec![Outcome::Passed], artifacts, ..Finish::default() });
        Self { end, blobs: vec![blob], ..Halt::fault("").into() }
    }
}

/// What a node's kind made.
struct Made {
    result: std::result::Result<Finish, Halt>,
    blobs: Vec<Blob>,
    /// For a builder, with its changes if there are any.
    build: Option<Option<Commit>>,
    disputes: Vec<String>,
    log: String,
    delivery: Delivery,
    notices: Vec<Notice>,
}

impl Made {
    fn halted(halt: Halt, log: String) -> Self {
        Self { result: Err(halt), ..Self::new(None, String::new(), Vec::new(), log) }
    }

    /// `outcome` is the kind's own, if it has one; an artifact's verdict comes after it.
    fn new(outcome: Option<Outcome>, mut summary: String, artifacts: Vec<(Type, Valid)>, log: String) -> Self {
        let mut finish = Finish { outcomes: outcome.into_iter().collect(), ..Finish::default() };
        let (mut blobs, mut note) = (Vec::new(), None::<String>);
        for (ty, valid) in artifacts {
            finish.outcomes.extend(valid.outcome.filter(|_| outcome != Some(Outcome::Failed)));
            finish.artifacts.insert(ty.clone(), valid.blob.digest.clone());
            summary += &valid.summary;
            note = note.or((ty == Type::Note).then(|| serde_json::from_slice(&valid.blob.bytes).ok()).flatten());
            blobs.push(valid.blob);
        }
        if finish.outcomes.is_empty() {
            finish.outcomes.push(Outcome::Done);
        }
        // An approval shows what it takes by this.
        finish.summary = clip(&note.filter(|_| summary.is_empty()).unwrap_or(summary), 2000);
        Self {
            result: Ok(finish),
            blobs,
            build: None,
            disputes: Vec::new(),
            log,
            delivery: Delivery::default(),
            notices: Vec::new(),
        }
    }
}

struct Step {
    factory: Arc<Factory>,
    /// As it stood when the step began.
    config: Arc<Config>,
    /// While this is held, the run's workspace is not swept away.
    live: Arc<Live>,
    lease: Arc<Lease>,
    feature: Feature,
    task: Task,
    graph: Arc<Graph>,
    id: NodeId,
    project: Arc<Project>,
    environment: Environment,
    commands: Commands,
    limits: Limits,
    guard: Arc<Guard>,
    /// The pause after a provider's first failure.
    patience: Duration,
    tasks: TaskTracker,
    spec: Option<Spec>,
    workspace: Arc<Workspace>,
    /// Where the step starts.
    commit: String,
    /// The last holdout that this step submitted passed on base.
    was_built_already: AtomicBool,
    /// For an agent: the one that it was given.
    model: std::sync::OnceLock<String>,
}

pub(crate) async fn execute(worker: &Worker, feature: &Feature, task: &Task, lease: &Arc<Lease>) -> Done {
    let step = match Step::prepare(worker, feature, task, lease).await {
        Ok(step) => Arc::new(step),
        Err(error) => return Halt::from(error).into(),
    };
    let made = match &step.node().kind {
        Kind::Agent { role, prompt } => agent::run(&step, role, prompt).await,
        Kind::Command { run } => command::run(&step, run).await,
        Kind::Deploy { command } => command::deploy(&step, command).await,
        Kind::Publish { text } => publish::run(&step, text).await,
        Kind::Verify { arbiter } => verify::run(&step, arbiter.as_deref()).await,
        Kind::Deliver { .. } => deliver::run(&step).await,
        Kind::Loop { .. } | Kind::Subagent { .. } | Kind::Approval { .. } => {
            unreachable!("the state machine starts no step for these")
        }
    };
    let done = async { step.conclude(made?).await }.await.unwrap_or_else(Done::from);
    // Artifacts were redacted before they were validated.
    Done {
        is_private: step.node().private,
        model: step.model.get().cloned().unwrap_or_default(),
        end: step.guard.redact_all(done.end),
        log: step.guard.redact(&done.log),
        ..done
    }
}

impl Step {
    async fn prepare(worker: &Worker, feature: &Feature, task: &Task, lease: &Arc<Lease>) -> Result<Self> {
        let factory = &worker.factory;
        let (graph, project) = (factory.graph(&feature.run).await?, worker.project(feature)?);
        let id =
            graph.id(&task.node).ok_or_else(|| nachtwerk_store::Error::Corrupt(format!("no node `{}`", task.node)))?;
        let start: Option<BuildResult> = factory.load(task.start.as_ref()).await?;
        let base = start.as_ref().map_or(&task.base, |build| &build.base);
        let remote = Remote { branch: feature.delivery.onto.clone().or(project.base.clone()), ..project.remote() };
        let live = factory.live(&feature.run);
        let workspace = {
            let mut kept = live.workspace.lock().await;
            match kept.as_ref().filter(|workspace| workspace.base() == *base) {
                Some(workspace) => workspace.clone(),
                None => kept.insert(Workspace::open(Mirror::new(&worker.site, remote), base).await?).clone(),
            }
        };
        let step = Self {
            commit: start.as_ref().map_or(base, |build| &build.commit).clone(),
            limits: graph.nodes[id].limits.over(project.step_limits()),
            environment: project.environment()?,
            guard: Arc::new(factory.config().guard(Some(&project))),
            patience: worker.backoff() / 2,
            tasks: worker.tasks.clone(),
            commands: project.commands().map_err(Error::Input)?,
            spec: factory.load(task.spec.as_ref()).await?,
            factory: factory.clone(),
            config: factory.config(),
            live,
            was_built_already: AtomicBool::new(false),
            model: Default::default(),
            lease: lease.clone(),
            feature: feature.clone(),
            task: task.clone(),
            graph,
            id,
            project,
            workspace,
        };
        factory.restore(&step.workspace, start).await?;
        Ok(step)
    }

    fn node(&self) -> &Node {
        &self.graph.nodes[self.id]
    }

    /// The step's inputs of one type.
    async fn inputs<T: DeserializeOwned>(&self, ty: Type) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for input in self.task.inputs.iter().filter(|input| input.ty == ty) {
            found.push(self.factory.store.artifact(&input.digest).await?);
        }
        Ok(found)
    }

    /// The daemon's words alone, so that a builder cannot speak to a reviewer through them.
    fn commit_message(&self) -> String {
        let Task { node, round, .. } = &self.task;
        format!(
            "{}\n\nFeature {}, node {node}, round {round}.\n",
            line(&self.guard.redact(&self.feature.title), 100),
            unmarked(&self.feature.id)
        )
    }

    fn verifier(&self) -> Verifier<'_> {
        Verifier {
            workspace: &self.workspace,
            environment: &self.environment,
            commands: &self.commands,
            results: self,
            builds: &self.live.builds,
            deadline: Instant::now() + self.limits.time,
            retries_failures: self.task.answered,
            log: Default::default(),
        }
    }

    /// Verifies `commit` against the spec and whatever plan the step takes. The report is safe to store and to show.
    async fn verify(&self, verifier: &Verifier<'_>, commit: &str, holdouts: &[Holdout]) -> Result<TestReport> {
        let architecture = self.inputs::<Architecture>(Type::Architecture).await?.pop();
        let plan = self.inputs::<TaskPlan>(Type::TaskPlan).await?.pop();
        let kinds =
            holdouts.first().map(|holdout| holdout.kinds.clone()).or(architecture.as_ref().map(Architecture::kinds));
        let example = architecture.as_ref().map(Architecture::example_script);
        let (spec, consents) = (self.spec.as_ref(), &self.task.grants.consents);
        let claim = Claim {
            commit,
            spec,
            kinds: kinds.as_ref(),
            plan: plan.as_ref(),
            example: example.as_deref(),
            holdouts,
            consents,
        };
        Ok(self.guard.redact_all(verifier.verify(&claim).await?))
    }

    /// The validation that an agent's and a command's artifacts both meet.
    async fn validate(&self, ty: &Type, value: &Value) -> std::result::Result<Valid, Refusal> {
        if *ty != Type::Holdout {
            let rules = Rules { spec: self.spec.as_ref(), kinds: &Kinds::new(), own: &self.graph.schemas };
            let mut value = self.guard.redact_all(value.clone());
            if *ty == Type::Spec {
                let spec = nachtwerk_formats::spec::read(value.as_str().unwrap_or_default(), "spec".as_ref());
                value = serde_json::json!(spec.map_err(|why| Refusal::Invalid(format!("`spec` is not valid: {why}")))?);
            }
            return artifact::validate(ty, &value, &rules).map_err(Refusal::Invalid);
        }
        let architecture =
            self.inputs::<Architecture>(Type::Architecture).await.map_err(|error| Refusal::Halt(error.into()))?.pop();
        self.validate_holdout(value, &architecture.as_ref().map(Architecture::kinds).unwrap_or_default(), None).await
    }

    /// With `only`, the other criteria's scripts are proven already.
    async fn validate_holdout(
        &self,
        value: &Value,
        kinds: &Kinds,
        only: Option<&str>,
    ) -> std::result::Result<Valid, Refusal> {
        // Redacting would silently change what a script tests.
        if self.guard.redact_all(value.clone()) != *value {
            return Err(Refusal::Invalid(
                "`holdout` holds a secret or a string shaped like a key; build such a value from parts".into(),
            ));
        }
        let rules = Rules { spec: self.spec.as_ref(), kinds, own: &self.graph.schemas };
        let valid = artifact::validate(&Type::Holdout, value, &rules).map_err(Refusal::Invalid)?;
        let holdout: Holdout = serde_json::from_slice(&valid.blob.bytes).expect("it was just written");
        let proof = self.verifier().prove(&holdout, only).await?;
        // Its author gets one chance to do better.
        if self.was_built_already.swap(proof.is_built_already, Ordering::Relaxed) && proof.is_built_already {
            let question = "Every holdout for new behaviour passes on base. Is the feature already done, or are the holdouts too weak?";
            let options = vec!["It is not done; test what the spec adds more closely".to_owned()];
            return Err(Refusal::Halt(Halt::Stop(Stop::Blocked { question: question.into(), options })));
        }
        match &proof.wrong[..] {
            [] => Ok(valid),
            wrong => Err(Refusal::Invalid(format!("`holdout` is not valid:\n- {}", wrong.join("\n- ")))),
        }
    }

    /// Adds a builder's commit: as its `build_result`, or as the snapshot that its next attempt starts from.
    async fn conclude(&self, made: Made) -> std::result::Result<Done, Halt> {
        let Made { mut result, mut blobs, build, disputes, log, mut delivery, notices } = made;
        if let (Ok(finish), Some(commit)) = (&mut result, &build) {
            let tree = self.workspace.tree(commit.as_ref().map_or(&self.commit, |commit| &commit.id)).await?;
            finish.work = Some(Digest::of(format!("{tree} {disputes:?}")));
        }
        let build = build.map(|commit| {
            let (commit, pack) =
                commit.map_or((self.commit.clone(), None), |commit| (commit.id, Some(Blob::new(commit.pack))));
            delivery.commit = Some(commit.clone());
            let (base, parent) = (self.workspace.base(), self.task.start.clone());
            let build = Blob::json(&BuildResult {
                commit,
                base,
                pack: pack.as_ref().map(|pack| pack.digest.clone()),
                parent,
                disputes,
            });
            let digest = build.digest.clone();
            blobs.extend(pack.into_iter().chain([build]));
            digest
        });
        let end = match result {
            Ok(mut finish) => {
                finish.artifacts.extend(build.map(|digest| (Type::BuildResult, digest)));
                StepEnd::Finished(finish)
            }
            Err(halt) => StepEnd::Halted { halt, snapshot: build },
        };
        Ok(Done { end, blobs, log, delivery, notices, model: String::new(), is_private: false })
    }
}

impl Factory {
    /// Brings a build's commits from the store into the workspace, unless they were made there.
    pub(crate) async fn restore(&self, workspace: &Arc<Workspace>, mut build: Option<BuildResult>) -> Result<()> {
        let mut packs = Vec::new();
        while let Some(missing) = build {
            if workspace.has(&missing.commit).await? {
                break;
            }
            packs.extend(missing.pack);
            build = self.load(missing.parent.as_ref()).await?;
        }
        for pack in packs.iter().rev() {
            workspace.import(self.store.blob(pack).await?).await?;
        }
        Ok(())
    }
}

impl Results for Step {
    fn recall(&self, key: Digest) -> BoxFuture<'_, Option<Vec<u8>>> {
        Box::pin(async move { self.factory.store.result(key, self.feature.simulated).await.ok()? })
    }

    fn keep(&self, key: Digest, result: Vec<u8>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // Redacting could change a test's name, so a result that holds a secret is worked out anew each time.
            if self.guard.secrets(&String::from_utf8_lossy(&result)).is_empty() {
                let _ = self.factory.store.keep_result(key, self.feature.simulated, result).await;
            }
        })
    }
}
