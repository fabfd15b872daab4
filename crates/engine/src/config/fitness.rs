//! Whether a project can run a graph, and safely. It is asked before anything is queued or spent.

use nachtwerk_agents::Driver;
use nachtwerk_core::artifact::Type;
use nachtwerk_core::graph::{Graph, Kind, Node, Staff};
use nachtwerk_core::text::{is_same_name, suggest};
use nachtwerk_store::Feature;
use nachtwerk_workspace::allows;
use nachtwerk_workspace::sandbox::check_toolchains;

use super::{Config, Project, Secret};
use crate::{Error, Result, graphs, skills};

/// The role of the agent that works at a node, if one does.
pub(crate) fn role_of(node: &Node) -> Option<&str> {
    match &node.kind {
        Kind::Agent { role, .. } => Some(role),
        Kind::Verify { arbiter: Some(_) } => Some(Staff::ARBITER),
        _ => None,
    }
}

impl Project {
    /// Without `name`, its own.
    pub fn load_graph(&self, name: Option<&str>) -> Result<Graph> {
        let graph = graphs::load(name.unwrap_or(self.graph_names()[0]), &self.location)?;
        let is_mute = |trigger: &&str| Some(self.graph_of(trigger)) == name && self.triggers[*trigger].note.is_none();
        match self
            .crons()
            .map(|(trigger, _)| trigger)
            .find(is_mute)
            .filter(|_| graph.needs(&Type::Note) || graph.needs(&Type::Spec))
        {
            Some(trigger) => Err(Error::Input(format!(
                "`{}` needs a text, and a cron line brings none; give the trigger `{trigger}` a `note`",
                graph.name
            ))),
            None => Ok(graph),
        }
    }

    /// Without it, looking at a result in a working copy would make that the base, and so count as its merge.
    pub(crate) fn settle_base(&mut self) -> nachtwerk_workspace::Result<()> {
        if self.base.is_none() {
            self.base = self.remote().trunk(&crate::order::branch(""))?;
        }
        Ok(())
    }

    /// Work for one repository must not end up in another, nor a rehearsal in a real one.
    pub(crate) fn is_that_of(&self, feature: &Feature) -> bool {
        self.owns()(feature)
    }

    /// The same, for many features.
    pub(crate) fn owns(&self) -> impl Fn(&Feature) -> bool {
        let repository = self.remote().shown();
        move |feature| self.simulated == feature.simulated && repository == feature.repository
    }

    /// Refuses a project that cannot run `graph`, or not safely.
    pub fn check(&self, config: &Config, graph: &Graph) -> Result<()> {
        self.check_surroundings().map_err(Error::Input)?;
        self.check_toolchains(config)?;
        self.check_equipment(config, graph)?;
        self.check_cap(config)?;
        let kinds = || graph.nodes.iter().map(|node| &node.kind);
        let refuse =
            |why: String| Err(Error::Input(format!("`{}` cannot run the graph `{}`: {why}", self.name, graph.name)));
        if self.supervised
            && graph.delivers()
            && !kinds().any(|it| matches!(it, Kind::Approval { is_supervision: true, .. }))
        {
            return refuse("it is supervised; add an approval with `supervised = true` before the delivery".into());
        }
        let own =
            [&self.hosts, &self.setup_hosts, &self.deployment.hosts].into_iter().chain(&self.builder_hosts).flatten();
        let (address, public) = (config.address(), config.url.as_ref().and_then(|url| url.split('/').nth(2)));
        let public = public.map(|it| {
            it.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?))).unwrap_or((it, 443))
        });
        let ip = address.ip().to_string();
        let api: Vec<_> =
            ["localhost", "127.0.0.1", &ip].into_iter().map(|host| (host, address.port())).chain(public).collect();
        let leads_there = |host: &&String| {
            api.iter().any(|(name, port)| allows(std::slice::from_ref(host), &name.to_lowercase(), *port))
        };
        if let Some(host) = own.into_iter().find(leads_there) {
            return refuse(format!(
                "`{host}` covers the factory's own API, which no sandbox may reach; take it out of the hosts"
            ));
        }
        for kind in kinds() {
            if let Kind::Deploy { command } = kind
                && !self.deployment.commands.contains_key(command)
            {
                return refuse(format!("add `{command} = \"…\"` under `[deployment.commands]` in its file"));
            }
        }
        let has_no_holdout =
            |node: &&Node| matches!(node.kind, Kind::Verify { .. }) && node.inputs(&Type::Holdout).next().is_none();
        match graph.nodes.iter().find(has_no_holdout).filter(|_| self.checks.is_empty() && self.gates.is_empty()) {
            None => Ok(()),
            Some(node) => Err(Error::Input(format!(
                "`{}` would have nothing to verify in `{}`; name the project's tests with `checks` or --check",
                node.name, self.name
            ))),
        }
    }

    /// A cap under a name that is nearly the client's, and is nobody's, would silently not apply.
    fn check_cap(&self, config: &Config) -> Result<()> {
        let Some(client) = &self.client else { return Ok(()) };
        let is_near = |name: &&String| {
            !is_same_name(name, client) && suggest(&name.to_lowercase(), [&*client.to_lowercase()]).ends_with('?')
        };
        let is_nobodys = |name: &&String| {
            let mut projects = config
                .project_names()
                .into_iter()
                .filter_map(|it| Self::load(&config.home.project_file(&it), &it).ok());
            !projects.any(|it| it.client.is_some_and(|client| is_same_name(name, &client)))
        };
        match config.clients.keys().filter(is_near).find(is_nobodys) {
            Some(name) if !config.clients.keys().any(|name| is_same_name(name, client)) => Err(Error::Input(format!(
                "`[clients]` caps `{name}`, which is no project's client; did you mean `{client}`? If not, remove that cap"
            ))),
            _ => Ok(()),
        }
    }

    fn check_equipment(&self, config: &Config, graph: &Graph) -> Result<()> {
        let mut roles = vec![Staff::ARBITER, Staff::JUDGE];
        for node in &graph.nodes {
            let Kind::Agent { role, .. } = &node.kind else { continue };
            self.check_hooks(config, node, role)?;
            roles.push(role);
        }
        config.check_roles(self, &roles)?;
        skills::load(config, self).map(drop)
    }

    /// A hook that silently did not run would be worse than none.
    pub(crate) fn check_hooks(&self, config: &Config, node: &Node, role: &str) -> Result<()> {
        let hooks = config.hooks(self, role, node.is_builder());
        for (program, _) in config.choices(self, role, &node.staff) {
            if let Some(event) = hooks.iter().map(|hook| hook.event).find(|event| !Driver::honours(&program, *event)) {
                return Err(Error::Input(format!(
                    "`{}` needs a {event} hook, which `{program}` cannot honour; choose another agent for the role `{role}`, or leave that out of the hook's `roles`",
                    node.name
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn check_toolchains(&self, config: &Config) -> Result<()> {
        let home = &config.home;
        let files = config.secrets(Some(self)).filter_map(|secret| match secret {
            Secret::File(path) => Some(path.as_path()),
            _ => None,
        });
        let hidden: Vec<_> =
            [&home.config, &home.state, &home.cache].map(|folder| folder.as_path()).into_iter().chain(files).collect();
        let shown: Vec<_> = config.acp.values().flat_map(|acp| acp.folders.clone()).chain(self.toolchains()).collect();
        Ok(check_toolchains(&shown, &hidden)?)
    }

    /// Refuses to work without the keys and programs that `graph` will need. Whoever only queues a spec needs none.
    pub fn check_credentials(&self, config: &Config, graph: &Graph) -> Result<()> {
        self.environment()?;
        config.check_channels(Some(self))?;
        self.triggers.iter().try_for_each(|(name, trigger)| trigger.signing_secret(name).map(drop))?;
        self.github.webhook_secret.iter().try_for_each(|it| it.read("the secret of GitHub's webhook").map(drop))?;
        graph.nodes.iter().try_for_each(|node| match role_of(node) {
            Some(role) => config.staff(self, role, &node.staff).map(drop),
            None if matches!(node.kind, Kind::Deliver { .. }) => self.github().map(drop),
            None if matches!(node.kind, Kind::Deploy { .. }) => self.read_secrets(&self.deployment.secrets).map(drop),
            None => Ok(()),
        })
    }
}
