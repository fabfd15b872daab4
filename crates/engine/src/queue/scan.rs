//! Follows a project's base branch: queues the specs that have become ready, stops features whose spec has changed,
//! and notices merges. All of it is safe to repeat, and for several daemons to do at once.

use std::collections::HashMap;
use std::sync::Arc;

use nachtwerk_core::artifact::Spec;
use nachtwerk_core::run::Status;
use nachtwerk_core::{Digest, words};
use nachtwerk_store::{Feature, Filter};
use nachtwerk_workspace::{Mirror, Site};
use serde::{Deserialize, Serialize};

use crate::config::Project;
use crate::specs::{self, Found};
use crate::{Error, Factory, Order, Result, order};

words! {
    /// What a scan makes of a spec.
    Standing {
        NotReady = "not_ready",
        Finished = "finished",
        /// It was ready before Nachtwerk first looked, so it is queued only when asked.
        Offered = "offered",
        /// It is called ready, but cannot be queued.
        Refused = "refused",
        /// It is a feature, or has been.
        Known = "known",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub path: String,
    pub name: String,
    pub id: Option<String>,
    pub status: Option<String>,
    pub standing: Standing,
    /// Why it is refused, or which feature it is.
    pub note: String,
    is_built: bool,
    essence: Option<Digest>,
    dependencies: Vec<String>,
    priority: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Scan {
    /// With other settings, the next scan is a first one again.
    settings: Digest,
    commit: String,
    pub specs: Vec<Sighting>,
    /// The ids and statuses in indexes, which list specs that have no file too.
    listed: Vec<(String, String)>,
}

impl Scan {
    /// For each id and name, whether that spec is built, and its status.
    pub fn statuses<'a>(&'a self, project: &'a Project) -> impl Iterator<Item = (String, (bool, &'a str))> {
        let listed =
            self.listed.iter().map(|(id, status)| (Spec::key(id), (project.is_finished(status), status.as_str())));
        listed.chain(self.specs.iter().flat_map(|it| {
            it.id
                .iter()
                .cloned()
                .chain([it.name.clone(), order::name_of(&it.name)])
                .map(|name| (Spec::key(&name), (it.is_built, it.status.as_deref().unwrap_or("not set"))))
        }))
    }
}

impl Sighting {
    /// What it is known by from one scan to the next, the surest first.
    fn keys(&self) -> impl Iterator<Item = &String> {
        [&self.path].into_iter().chain(&self.id).chain([&self.name]).chain(self.essence.iter().map(|digest| &digest.0))
    }
}

fn sighting(project: &Project, Found { path, spec, trouble }: &Found) -> Sighting {
    // An index is kept up better than the spec's own line.
    let status = spec.listed_status.clone().or(spec.status.clone());
    let is_archived =
        ["archive", "completed"].iter().any(|name| spec.name != *name && path.iter().any(|part| part == *name));
    let is_built = is_archived || status.as_ref().is_some_and(|status| project.is_finished(status));
    let ready = [&spec.status, &status].map(|status| status.as_ref().is_some_and(|status| project.is_ready(status)));
    let (standing, note) = match (ready, trouble) {
        _ if is_built => (Standing::Finished, String::new()),
        ([false, false], _) => (Standing::NotReady, trouble.clone().unwrap_or_default()),
        (_, Some(trouble)) => (Standing::Refused, trouble.clone()),
        ([true, true], _) => (Standing::Offered, String::new()),
        _ => {
            let [own, listed] = [&spec.status, &status].map(|status| status.as_deref().unwrap_or_default());
            (Standing::Refused, format!("it says `{own}`, but its index says `{listed}`; make them agree"))
        }
    };
    let essence = trouble.is_none().then(|| spec.essence());
    Sighting {
        path: path.display().to_string(),
        name: spec.name.clone(),
        id: spec.id.clone(),
        status,
        standing,
        note,
        is_built,
        essence,
        dependencies: spec.dependencies.clone(),
        priority: spec.priority,
    }
}

impl Factory {
    pub(crate) async fn last_scan(&self, project: &str) -> Result<Option<Scan>> {
        Ok(self.store.mark(&format!("scan:{project}")).await?)
    }

    /// Scans at once. With `queues_offered`, it also queues what an earlier scan left alone.
    pub async fn scan(&self, project: Option<&str>, queues_offered: bool) -> Result<Vec<Sighting>> {
        let project = Arc::new(self.config().project(project)?);
        if project.specs.is_empty() || (queues_offered && project.ready.is_empty()) {
            let fix = "set `specs` to where they lie, and `ready` to the status that means \"build this\"";
            return Err(Error::Input(format!(
                "the project `{}` does not say which specs to queue; {fix}",
                project.name
            )));
        }
        project.prepare().await?;
        let site = self.site()?;
        self.look(&project, &site, self.store.now().await?, Some(queues_offered)).await?;
        Ok(self.last_scan(&project.name).await?.map(|scan| scan.specs).unwrap_or_default())
    }

    /// New features are due from `since`. A human who has `asked` gets a scan even of an unchanged branch.
    pub(super) async fn look(
        &self,
        project: &Arc<Project>,
        site: &Arc<Site>,
        since: i64,
        asked: Option<bool>,
    ) -> Result<()> {
        let (remote, store) = (project.remote(), &self.store);
        let mut delivered = store.features(Filter::Pushed(&project.name)).await?;
        delivered.retain(|feature| feature.queue.is_empty() && project.is_that_of(feature));
        if project.specs.is_empty() && delivered.is_empty() {
            return Ok(());
        }
        // Before the head, so that a branch which is gone because of its merge is seen to be merged.
        let branches = if delivered.is_empty() { HashMap::new() } else { remote.branches(&order::branch("")).await? };
        let (head, mirror) = (remote.head().await?.0, Mirror::new(site, remote.clone()));
        let settings = Digest::of(format!(
            "{:?}",
            (remote.shown(), &project.base, &project.specs, &project.ready, &project.finished)
        ));
        let last = self.last_scan(&project.name).await?.filter(|last| last.settings == settings);
        if !project.specs.is_empty() && (asked.is_some() || last.as_ref().is_none_or(|last| last.commit != head)) {
            let files = mirror.files(&head, specs::is_among(&project.specs)?).await?;
            let (found, indexes) = specs::read_all(&files);
            let rows = indexes.into_values().flat_map(|index| index.0);
            let listed = rows.filter_map(|row| row.id.zip(row.status)).collect();
            let specs = self.take_in(project, &head, found, last.as_ref(), since, asked == Some(true)).await?;
            store
                .set_mark(&format!("scan:{}", project.name), &Scan { settings, commit: head.clone(), specs, listed })
                .await?;
        }
        self.follow_branches(&mirror, &head, delivered, &branches).await
    }

    async fn take_in(
        &self,
        project: &Arc<Project>,
        head: &str,
        found: Vec<Found>,
        last: Option<&Scan>,
        since: i64,
        queues_offered: bool,
    ) -> Result<Vec<Sighting>> {
        let features = self.store.features(Filter::Project(&project.name)).await?;
        let own = features.iter().filter(|it| it.queue.is_empty() && it.parent.is_none() && project.is_that_of(it));
        // By id too, since Backlog.md renames a file with its title.
        let first_of = |it: &'_ Feature| features.iter().find(|first| first.id == order::unversioned(&it.id));
        let keys = |it| [it, first_of(it).unwrap_or(it)].map(|it: &Feature| &*it.id).into_iter().chain([&*it.spec_id]);
        let known: HashMap<_, _> = own.flat_map(|it| keys(it).map(move |key| (key, it))).collect();
        // A file that was moved or renamed is still the one that was only offered.
        let earlier =
            last.iter().flat_map(|last| &last.specs).flat_map(|it| it.keys().map(move |key| (key.clone(), it)));
        let (earlier, mut taken, mut template) = (earlier.collect::<HashMap<_, _>>(), HashMap::new(), None::<Order>);
        let mut sightings = Vec::new();
        for one in found {
            let (mut now, name) =
                (sighting(project, &one), order::feature_id(&project.name, &order::name_of(&one.spec.name)));
            let before = now.keys().find_map(|key| earlier.get(key));
            let keys: Vec<_> = [Some(name.clone()), now.id.as_deref().map(Spec::key)].into_iter().flatten().collect();
            let twin = keys
                .iter()
                .filter(|_| now.essence.is_some())
                .filter_map(|key| taken.insert(key.clone(), now.path.clone()))
                .last();
            let feature = known
                .get(name.as_str())
                .or(keys.iter().find_map(|key| known.get(key.as_str())).filter(|_| twin.is_none()));
            let is_asked_for =
                queues_offered || (last.is_some() && before.is_none_or(|before| before.standing != Standing::Offered));
            match (feature, twin) {
                (_, Some(twin))
                    if now.standing == Standing::Offered && feature.is_none_or(|it| it.title != one.spec.label()) =>
                {
                    (now.standing, now.note) =
                        (Standing::Refused, format!("it has the name or id of {twin}; rename one, or submit it"));
                }
                (Some(feature), twin) => {
                    // Only a change on base counts. What was submitted may be newer than what is committed.
                    if twin.is_none()
                        && now.essence.is_some()
                        && before.is_some_and(|before| before.essence != now.essence)
                    {
                        self.stop_if_changed(feature, &one.spec).await?;
                    }
                    if let Some(before) = before.filter(|_| twin.is_none() && feature.held) {
                        let dependencies = (before.dependencies != now.dependencies).then_some(&now.dependencies[..]);
                        let priority = (before.priority != now.priority).then_some(now.priority);
                        self.move_in_queue(feature, priority, dependencies, false).await?;
                    }
                    (now.standing, now.note) = (Standing::Known, feature.id.clone());
                }
                _ if now.standing == Standing::Offered && is_asked_for => {
                    let template = match &template {
                        Some(order) => order,
                        None => {
                            let mut order = Order::on(&self.config(), project.clone(), None, head.to_owned())?;
                            order.origin.is_scanned = true;
                            template.insert(order)
                        }
                    };
                    (now.standing, now.note) = match self.enqueue(&template.with(one.spec), since).await {
                        Ok(id) => (Standing::Known, id),
                        Err(Error::Input(why)) => (Standing::Refused, why),
                        Err(error) => return Err(error),
                    };
                }
                _ => {}
            }
            if before.is_none_or(|before| (before.standing, &before.note) != (now.standing, &now.note)) {
                match now.standing {
                    Standing::Refused => tracing::warn!("{}: {} is not queued: {}", project.name, now.path, now.note),
                    Standing::Known if feature.is_none() => tracing::info!("{}: queued from {}", now.note, now.path),
                    _ => {}
                }
            }
            sightings.push(now);
        }
        Ok(sightings)
    }

    /// What git alone can tell. A squashed merge leaves no trace of our commit, so pull requests are followed on GitHub too.
    async fn follow_branches(
        &self,
        mirror: &Mirror,
        head: &str,
        pushed: Vec<Feature>,
        branches: &HashMap<String, String>,
    ) -> Result<()> {
        if pushed.is_empty() {
            return Ok(());
        }
        // Under repair, its commit is not the one on its branch.
        let delivered = |it: &Feature| it.delivery.commit.clone().filter(|_| it.status == Status::Delivered);
        let commits = pushed.iter().map(|feature| delivered(feature).unwrap_or_default()).collect();
        for (feature, is_on_base) in pushed.iter().zip(mirror.has_merged(head, commits).await?) {
            if is_on_base {
                self.mark_merged(feature).await?;
            } else if !feature.closed && feature.pull().is_none() && !branches.contains_key(&order::branch(&feature.id))
            {
                self.store.set_closed(&feature.id, true).await?;
            }
        }
        Ok(())
    }
}
