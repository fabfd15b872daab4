//! Whether each queued feature of a project may start, and if not, why. The takt and `status` both ask here.
//!
//! A feature is due from the first tick after it was queued. No tick is stored, so none can be lost or fire twice,
//! ticks that were missed collapse into one, and workers need not agree on who keeps the beat.

use std::collections::HashMap;

use jiff::Timestamp;
use nachtwerk_core::artifact::Spec;
use nachtwerk_core::run::Status;
use nachtwerk_formats::takt::Takt;
use nachtwerk_store::Feature;
use petgraph::graphmap::DiGraphMap;

use super::Scan;
use crate::config::Project;
use crate::order;
use crate::views::{local, timestamp};

pub const WINDOW: &str = "It waits for the project's window";

pub enum Verdict<'a> {
    /// On another feature's branch, or else on base.
    Start(Option<&'a Feature>),
    Takt,
    /// For what the factory itself will bring about, so it starts as soon as that is there.
    Soon(String),
    /// For a human, who acts by day. So it starts on the takt after that.
    Later(String),
}

pub fn due(takt: &Takt, due_from: i64) -> Option<Timestamp> {
    if due_from == 0 { Some(Timestamp::UNIX_EPOCH) } else { takt.next(timestamp(due_from)) }
}

/// Whether a held feature's verdict is the same whatever else is held.
pub fn stands_alone(feature: &Feature, takt: &Takt, now: Timestamp) -> bool {
    feature.place.dependencies.is_empty()
        && feature.origin.lane.is_none()
        && due(takt, feature.place.due_from).is_none_or(|due| due > now)
}

struct Queue<'a> {
    project: &'a Project,
    features: &'a [Feature],
    /// The newest feature for each id and name.
    named: HashMap<String, usize>,
    /// Whether each spec on base is built, and its status.
    on_base: HashMap<String, (bool, &'a str)>,
}

/// A verdict for each held one of a project's `features`, in the order in which they should start.
pub fn judge<'a>(
    project: &'a Project,
    takt: &Takt,
    features: &'a [Feature],
    scan: Option<&'a Scan>,
    now: Timestamp,
) -> Vec<(&'a Feature, Verdict<'a>)> {
    let owns = project.owns();
    let own = || features.iter().enumerate().filter(|(_, it)| it.queue.is_empty() && owns(it));
    let names = |(index, it): (usize, &Feature)| [&it.id, &it.spec_id].map(|name| (Spec::key(name), index));
    let queue = Queue {
        project,
        features,
        named: own().filter(|(_, it)| it.parent.is_none()).flat_map(names).collect(),
        on_base: scan.iter().flat_map(|scan| scan.statuses(project)).collect(),
    };
    let cycles = queue.cycles();
    let is_open = |it: &Feature| it.delivery.branch.is_some() && it.status != Status::Merged && !it.closed;
    let running =
        own().filter(|(_, it)| it.status == Status::Running && it.origin.lane.is_none() && !is_open(it)).count();
    let open = own().filter(|(_, it)| is_open(it)).count();
    let started = own().filter(|(_, it)| !it.held && !it.status.has_ended() && !is_open(it));
    let mut lanes: HashMap<_, _> = started.filter_map(|(_, it)| Some((it.origin.lane.as_ref()?, &it.id))).collect();
    let (most, mut taken) = (project.max_open_pull_requests(), running + open);
    let full = |busy| {
        format!("The project has {open} pull requests open and {busy} under way; `max_open_pull_requests` is {most}.")
    };

    let mut held: Vec<_> = features.iter().enumerate().filter(|(_, it)| it.held && it.queue.is_empty()).collect();
    held.sort_by_key(|(_, it)| (-it.place.priority, it.queued_at));
    let decide = |(index, feature): (usize, &'a Feature)| {
        let is_urgent = feature.place.due_from == 0;
        let opens = project.window.and_then(|window| window.opens(now, takt.zone())).filter(|_| !is_urgent);
        let verdict = match cycles
            .get(&index)
            .map_or_else(|| queue.foundation(feature), |cycle| Err(Verdict::Later(cycle.clone())))
        {
            _ if !is_urgent && let Some(why) = queue.withdrawal(feature) => Verdict::Later(why),
            Err(verdict) => verdict,
            Ok(_) if feature.origin.delivers && open >= most => Verdict::Soon(full(running)),
            Ok(_) if let Some(lane) = &feature.origin.lane => match *lanes.entry(lane).or_insert(&feature.id) {
                first if *first == feature.id => Verdict::Start(None),
                first => Verdict::Soon(format!("It waits for {first}, which runs the same graph.")),
            },
            Ok(_) if open >= most && !is_urgent => Verdict::Later(full(running)),
            Ok(_) if due(takt, feature.place.due_from).is_none_or(|due| due > now) => Verdict::Takt,
            Ok(_) if feature.question.is_some() => Verdict::Soon("It waits for its answer.".into()),
            Ok(_) if let Some(opens) = opens => Verdict::Soon(format!("{WINDOW}, from {}.", local(opens))),
            Ok(_) if taken >= most && !is_urgent => Verdict::Soon(full(taken - open)),
            Ok(onto) => {
                taken += 1;
                Verdict::Start(onto)
            }
        };
        (feature, verdict)
    };
    held.into_iter().map(decide).collect()
}

impl<'a> Queue<'a> {
    fn feature(&self, name: &str) -> Option<usize> {
        let own = order::feature_id(&self.project.name, &order::name_of(name));
        self.named.get(&Spec::key(name)).or(self.named.get(&Spec::key(&own))).copied()
    }

    fn is_built(&self, name: &str) -> bool {
        self.on_base.get(&Spec::key(name)).is_some_and(|(is_built, _)| *is_built)
    }

    /// Why a feature that a scan queued is no longer wanted.
    fn withdrawal(&self, feature: &Feature) -> Option<String> {
        let name = feature.id.strip_prefix(&order::feature_id(&self.project.name, ""))?;
        let is_followed = feature.origin.is_scanned && feature.parent.is_none() && !self.project.specs.is_empty();
        let says = match [name, &feature.spec_id].iter().find_map(|name| self.on_base.get(&Spec::key(name))) {
            _ if !is_followed => return None,
            None => "is gone".to_owned(),
            Some((is_built, status)) if *is_built || self.project.is_withdrawn(status) => format!("now says {status}"),
            Some(_) => return None,
        };
        Some(format!("Its spec {says}. Cancel it, or submit it with `--now`."))
    }

    /// What to say of each feature that waits for itself.
    fn cycles(&self) -> HashMap<usize, String> {
        let waiting = self.features.iter().enumerate().filter(|(_, it)| it.held);
        let edges = waiting.flat_map(|(index, it)| {
            let open = it.place.dependencies.iter().filter(|name| !self.is_built(name));
            open.filter_map(move |name| Some((index, self.feature(name)?)))
        });
        let graph = DiGraphMap::<usize, ()>::from_edges(edges);
        let mut cycles = HashMap::new();
        for mut members in petgraph::algo::kosaraju_scc(&graph)
            .into_iter()
            .filter(|it| it.len() > 1 || graph.contains_edge(it[0], it[0]))
        {
            members.sort_unstable();
            let names: Vec<_> = members.iter().take(10).map(|&member| self.features[member].id.as_str()).collect();
            let why = format!("These wait for each other: {}. Submit one again with `--after`.", names.join(", "));
            cycles.extend(members.into_iter().map(|member| (member, why.clone())));
        }
        cycles
    }

    /// The delivered feature to build on, if its dependencies are not all on base.
    fn foundation(&self, feature: &Feature) -> Result<Option<&'a Feature>, Verdict<'a>> {
        let mut delivered = Vec::new();
        for name in feature.place.dependencies.iter().filter(|name| !self.is_built(name)) {
            let Some(found) = self.feature(name).map(|index| &self.features[index]) else {
                return Err(Verdict::Later(match self.on_base.get(&Spec::key(name)) {
                    Some((_, status)) => format!("It needs {name}, which is not queued; its status is {status}."),
                    None => format!(
                        "It needs {name}, which is no known spec or feature. Submit that, or this one again with `--after`."
                    ),
                }));
            };
            let parts = self
                .features
                .iter()
                .filter(|part| found.status == Status::Split && part.parent.as_ref() == Some(&found.id));
            for needed @ Feature { id, status, .. } in parts.chain([found]) {
                match status {
                    Status::Merged | Status::Done | Status::Split => {}
                    Status::Delivered if needed.closed => {
                        return Err(Verdict::Later(format!(
                            "It needs {id}, which was closed and not seen to be merged. Submit this one again with `--after` to go on without it."
                        )));
                    }
                    Status::Delivered if self.project.stack => delivered.push(needed),
                    Status::Delivered => return Err(Verdict::Later(format!("It waits for the merge of {id}."))),
                    _ if self.project.stack && !status.has_ended() => {
                        return Err(Verdict::Soon(format!("It needs {id}, which is {status}.")));
                    }
                    _ => return Err(Verdict::Later(format!("It needs {id}, which is {status}."))),
                }
            }
        }
        // One branch must hold them all.
        let below = |top: &'a Feature| {
            let next = |it: &&Feature| {
                self.features
                    .iter()
                    .find(|other| it.delivery.onto.is_some() && other.delivery.branch == it.delivery.onto)
            };
            std::iter::successors(Some(top), next).take(self.features.len())
        };
        match delivered.iter().find(|top| delivered.iter().all(|needed| below(top).any(|it| it.id == needed.id))) {
            None if !delivered.is_empty() => {
                let ids: Vec<_> = delivered.iter().map(|it| it.id.as_str()).collect();
                Err(Verdict::Later(format!(
                    "It needs {}, which are on different branches; merge all but one.",
                    ids.join(", ")
                )))
            }
            top => Ok(top.copied()),
        }
    }
}
