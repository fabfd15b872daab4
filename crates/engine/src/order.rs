//! An order: a project, a graph and a spec that are known to fit together, on a repository that answers.
//!
//! All bad input is refused while an order is made, before anything is written or spent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{Blob, BuildResult, Criterion, Spec, Type};
use nachtwerk_core::graph::Graph;
use nachtwerk_core::guard::Guard;
use nachtwerk_core::run::Terms;
use nachtwerk_core::text::{SIMULATED, line, slug, unmarked};
use nachtwerk_formats::spec;
use nachtwerk_store::{Origin, Place};
use nachtwerk_workspace::{Mirror, Remote, Site, TakenOver, Workspace};
use tokio::sync::OnceCell;

use crate::config::{Config, Project};
use crate::start::Inputs;
use crate::{Error, Result, read_spec, text_file};

#[derive(Clone)]
pub struct Order {
    pub project: Arc<Project>,
    pub graph: Arc<Graph>,
    pub spec: Option<Spec>,
    /// The spec's name, or else the graph's, as it can stand in a branch name.
    pub name: String,
    /// In place of what the spec says.
    pub priority: Option<i64>,
    pub dependencies: Option<Vec<String>>,
    pub(crate) base: String,
    /// For a run without a spec.
    pub(crate) title: String,
    pub(crate) origin: Origin,
    pub(crate) inputs: Inputs,
    guard: Arc<Guard>,
    /// Asked for once, however many specs share this order.
    branches: Arc<OnceCell<HashMap<String, String>>>,
}

impl Order {
    pub async fn new(config: &Config, project: Project, spec: Option<&Path>) -> Result<Self> {
        let order = Self::on(config, Arc::new(project), None, String::new())?;
        let order = spec.map_or(Ok(order.clone()), |path| order.with_file(path))?;
        order.check_inputs()?;
        Ok(Self { base: order.project.head().await?, ..order })
    }

    /// One order for each spec, or none if any is wrong.
    pub async fn for_specs(config: &Config, project: Project, paths: &[PathBuf]) -> Result<Vec<Self>> {
        let first = Self::new(config, project, paths.first().map(PathBuf::as_path)).await?;
        paths.iter().map(|path| first.with_file(path)).collect()
    }

    /// Without `graph`, for the project's own.
    pub(crate) fn on(config: &Config, project: Arc<Project>, graph: Option<&str>, base: String) -> Result<Self> {
        let loaded = project.load_graph(graph)?;
        project.check(config, &loaded)?;
        let terms = Terms { is_supervised: project.supervised, ..Terms::default() };
        Ok(Self {
            name: slug_or(&loaded.name, "run"),
            title: String::new(),
            graph: Arc::new(loaded),
            spec: None,
            priority: None,
            dependencies: None,
            origin: Origin { graph: graph.map(str::to_owned), ..Origin::default() },
            inputs: Inputs { terms, ..Inputs::default() },
            guard: Arc::new(config.guard(Some(&project))),
            branches: Arc::default(),
            project,
            base,
        })
    }

    /// The inventory is left out, since it is made when the order is queued.
    pub(crate) fn check_inputs(&self) -> Result<()> {
        let graph = &self.graph;
        let validates = graph.nodes.iter().flat_map(|node| &node.gives).any(Type::needs_spec);
        let is_missing = |ty: &&Type| match ty {
            Type::Spec => self.spec.is_none() && (graph.needs(ty) || validates),
            _ => **ty != Type::Inventory && graph.needs(ty) && !self.inputs.digests.contains_key(ty),
        };
        let Some(ty) = graph.takes.iter().find(is_missing) else { return Ok(()) };
        let fix = match ty {
            Type::Spec | Type::Note => "give one with --spec".to_owned(),
            Type::BuildResult => "only a pull request brings one".to_owned(),
            _ => format!("nothing can give it one; write `{ty}?` to make it optional"),
        };
        Err(Error::Input(format!("the graph `{}` takes a {ty}; {fix}", graph.name)))
    }

    fn reads_specs(&self) -> bool {
        let takes = |ty| self.graph.takes.contains(&ty);
        self.graph.criterion.is_none() && (takes(Type::Spec) || !takes(Type::Note))
    }

    pub(crate) fn with_file(&self, path: &Path) -> Result<Self> {
        match self.reads_specs() {
            true => Ok(self.with(read_spec(path)?)),
            false => self.with_text(&spec::name(path), &text_file::read(path)?),
        }
    }

    /// The text is the graph's spec if it takes one, and its note if it takes that.
    pub(crate) fn with_text(&self, name: &str, text: &str) -> Result<Self> {
        let title =
            line(text.lines().find(|it| !it.trim().is_empty()).unwrap_or_default().trim_start_matches('#'), 100);
        let mut order = Self { name: name_of(name), title: self.guard.redact(&title), ..self.clone() };
        let (mut spec, trouble) = spec::read_leniently(text, Path::new(name));
        if let Some(text) = self.graph.criterion.clone().filter(|_| trouble != Some(spec::Error::TooLarge)) {
            (spec.criteria, spec.title) = (vec![Criterion { id: "AC-1".into(), text }], title);
            order.spec = Some(spec);
        } else if self.graph.takes.contains(&Type::Spec) {
            match trouble {
                None => order.spec = Some(spec),
                Some(why) if self.graph.needs(&Type::Spec) || !self.graph.takes.contains(&Type::Note) => {
                    return Err(Error::Input(why.to_string()));
                }
                Some(_) => {}
            }
        }
        order.add_note(text);
        Ok(order)
    }

    pub(crate) fn add_note(&mut self, text: &str) {
        if self.graph.takes.contains(&Type::Note) {
            self.inputs.add(Type::Note, Blob::json(&self.guard.redact(text)));
        }
    }

    /// Gives the run `reference`, merged with its base, as a `build_result`.
    pub(crate) async fn take_over(&mut self, site: &Arc<Site>, remote: Remote, reference: &str) -> Result<TakenOver> {
        let workspace = Workspace::open(Mirror::new(site, remote), &self.base).await?;
        let mut taken = workspace.take_over(reference).await?;
        let pack = Blob::new(std::mem::take(&mut taken.commit.pack));
        let (commit, base) = (taken.commit.id.clone(), self.base.clone());
        let build = BuildResult { commit, base, pack: Some(pack.digest.clone()), ..BuildResult::default() };
        self.inputs.blobs.push(pack);
        self.inputs.add(Type::BuildResult, Blob::json(&build));
        Ok(taken)
    }

    /// The same order for another spec.
    pub(crate) fn with(&self, spec: Spec) -> Self {
        Self { name: name_of(&spec.name), spec: Some(spec), ..self.clone() }
    }

    pub(crate) fn place(&self, due_from: i64) -> Place {
        let (priority, dependencies) =
            self.spec.as_ref().map(|it| (it.priority, it.dependencies.clone())).unwrap_or_default();
        Place {
            due_from,
            priority: self.priority.unwrap_or(priority),
            dependencies: self.dependencies.clone().unwrap_or(dependencies),
        }
    }

    /// Finding that out only at delivery would waste the whole run.
    pub(crate) async fn refuse_taken_branch(&self, id: &str) -> Result<()> {
        let remote = self.project.remote();
        let list = async || remote.branches(&branch("")).await.unwrap_or_default();
        if self.graph.delivers() && self.branches.get_or_init(list).await.contains_key(&branch(id)) {
            return Err(Error::Input(format!(
                "{} already has a branch {}; delete it, or choose another key or file name",
                remote.shown(),
                branch(id)
            )));
        }
        Ok(())
    }
}

/// A name in another script leaves no slug, and must still differ from the next one's.
pub(crate) fn name_of(spec: &str) -> String {
    slug_or(spec, &Digest::of(spec).short()[..8])
}

pub(crate) fn feature_id(project: &str, name: &str) -> String {
    format!("{}{}-{name}", if project.starts_with(SIMULATED) { SIMULATED } else { "" }, slug(unmarked(project)))
}

/// A feature's id without the `-v2` of a spec that was submitted again.
pub(crate) fn unversioned(id: &str) -> &str {
    id.rsplit_once("-v").filter(|(_, version)| version.parse::<u32>().is_ok()).map_or(id, |(first, _)| first)
}

pub(crate) fn branch(feature: &str) -> String {
    format!("nachtwerk/{feature}")
}

fn slug_or(name: &str, otherwise: &str) -> String {
    Some(slug(name)).filter(|slug| !slug.is_empty()).unwrap_or(otherwise.to_owned())
}
