//! Starts a graph by hand, on a cron line or on an event.
//!
//! The feature's id is made from the event, so each event starts one however often it arrives. Features of one graph
//! share a lane, and `gates` lets them go one at a time.

use std::path::Path;
use std::sync::Arc;

use nachtwerk_connectors::HeaderMap;
use nachtwerk_connectors::channel::webhook;
use nachtwerk_core::Digest;
use nachtwerk_core::text::slug;
use nachtwerk_store::Filter;
use nachtwerk_workspace::random_hex;

use crate::config::Project;
use crate::views::timestamp;
use crate::{Error, Factory, Order, Result, order};

/// How many events may wait in one lane.
const MAX_WAITING: usize = 100;

#[derive(Default)]
pub struct Firing<'a> {
    /// Its name, or a graph's.
    pub trigger: &'a str,
    /// Tells this event from the trigger's others.
    pub key: String,
    pub text: String,
    pub file: Option<&'a Path>,
    pub thread: Option<u64>,
    /// The git reference to give as a `build_result`.
    pub head: Option<String>,
}

/// What became of an inbound webhook.
pub enum Reception {
    Queued(String),
    /// Also if there is no such trigger, so that a stranger learns no names.
    Unsigned,
    TooMany,
}

impl Firing<'_> {
    pub fn id(project: &Project, trigger: &str, key: &str) -> String {
        let name = Path::new(trigger).file_stem().unwrap_or_default().to_string_lossy();
        order::feature_id(&project.name, &format!("{}-{key}", slug(&name)))
    }
}

impl Factory {
    pub(crate) async fn fire(&self, project: &Arc<Project>, firing: Firing<'_>) -> Result<String> {
        let Firing { trigger, key, text, file, thread, head } = firing;
        let (id, config, remote) = (Firing::id(project, trigger, &key), self.config(), project.remote());
        let mut order = Order::on(&config, project.clone(), Some(project.graph_of(trigger)), project.head().await?)?;
        let own = project.triggers.get(trigger).and_then(|it| it.note.as_deref()).unwrap_or_default();
        let text = format!("{own}\n\n{text}");
        if let Some(file) = file {
            order = order.with_file(file)?;
        } else if !text.trim().is_empty() {
            order = order.with_text(trigger, text.trim())?;
        }
        if let Some(head) = head {
            let site = self.site()?;
            let taken = order.take_over(&site, remote.clone(), &head).await?;
            // Our markers are no part of what its author wrote.
            if !taken.conflicts.is_empty() {
                order.base = taken.fork;
                order.take_over(&site, remote, &head).await?;
            }
        }
        (order.origin.thread, order.origin.lane, order.dependencies) =
            (thread, Some(order.graph.name.clone()), Some(Vec::new()));
        order.origin.delivers = order.graph.delivers();
        if self.queue(&order, &id, "", 0).await? {
            tracing::info!("{id}: queued by its trigger");
        }
        Ok(id)
    }

    /// Starts a trigger or a graph by hand, with a text or a file.
    pub(crate) async fn start_graph(
        &self,
        project: &Arc<Project>,
        name: &str,
        text: String,
        file: Option<&Path>,
    ) -> Result<String> {
        let here = std::path::absolute(name).ok().filter(|path| path.is_file() && name.contains(['/', '.']));
        let name = here.as_ref().map_or(name.into(), |path| path.to_string_lossy());
        self.fire(project, Firing { trigger: &name, key: random_hex(3), text, file, ..Firing::default() }).await
    }

    /// Ticks that were missed collapse into one, and a tick is dropped while the last one's feature is under way or open.
    pub(super) async fn fire_crons(&self, project: &Arc<Project>, now: i64) -> Result<()> {
        let mut result = Ok(());
        for (trigger, takt) in project.crons().collect::<Vec<_>>() {
            let (mark, takt) = (format!("cron:{}:{trigger}", project.name), takt.map_err(Error::Input)?);
            let Some(tick) =
                takt.next(timestamp(self.store.since(&mark).await?)).filter(|tick| *tick <= timestamp(now))
            else {
                continue;
            };
            let (prefix, mut open) =
                (Firing::id(project, trigger, ""), self.store.features(Filter::Pushed(&project.name)).await?);
            open.extend(self.store.features(Filter::UnderWay(&project.name)).await?);
            let is_own = |id: &str| id.strip_prefix(&prefix).is_some_and(|key| !key.contains('-'));
            if !open.iter().any(|it| !it.closed && it.origin.lane.is_some() && is_own(&it.id)) {
                let key = tick.strftime("%Y%m%d%H%M").to_string();
                if let Err(error) = self.fire(project, Firing { trigger, key, ..Firing::default() }).await {
                    result = Err(error);
                    continue;
                }
            }
            self.store.set_mark(&mark, &now).await?;
        }
        result
    }

    /// Takes a webhook that is signed as Standard Webhooks says. It is stored before this returns.
    pub async fn receive(&self, project: &str, trigger: &str, headers: &HeaderMap, body: &[u8]) -> Result<Reception> {
        let Ok(project) = self.project(project) else { return Ok(Reception::Unsigned) };
        let secret = project.triggers.get(trigger).and_then(|it| it.signing_secret(trigger).ok()?);
        let Some(id) = secret.and_then(|secret| webhook::verify(&secret, headers, body)) else {
            return Ok(Reception::Unsigned);
        };
        let under_way = self.store.features(Filter::UnderWay(&project.name)).await?;
        if under_way.iter().filter(|it| it.held && it.id.starts_with(&Firing::id(&project, trigger, ""))).count()
            >= MAX_WAITING
        {
            return Ok(Reception::TooMany);
        }
        let (key, text) = (Digest::of(id).short().to_owned(), String::from_utf8_lossy(body).into_owned());
        Ok(Reception::Queued(self.fire(&project, Firing { trigger, key, text, ..Firing::default() }).await?))
    }
}
