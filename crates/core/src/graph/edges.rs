//! The edges between a graph's nodes, once all are declared: what each takes, waits for, holds and ends on.

use std::collections::BTreeMap;

use super::fields::{Fields, Text};
use super::include::{self};
use super::parse::Parser;
use super::{Condition, Graph, Input, Kind, NodeId, Outcome, fault};
use crate::artifact::Type;
use crate::text::suggest;

const MAX_SUGGESTIONS: usize = 200;
const MAX_DEPTH: usize = 16;

impl Parser<'_> {
    fn node(&self, (name, at): &Text, fields: &mut Fields) -> Option<NodeId> {
        let outer = name.split_once('/').and_then(|(outer, _)| self.graph.id(outer));
        let id = self.graph.id(name).or(outer.filter(|outer| self.unknown.contains(outer)));
        if id.is_none() {
            // Comparing each of thousands of wrong names with each right one would take minutes.
            let known = self.graph.nodes.iter().take(MAX_SUGGESTIONS).map(|node| node.name.as_str());
            fields.wrong(at, format!("there is no node `{name}`"), suggest(name, known));
        }
        id
    }

    /// A node that edges can name. A subagent has no place in the order of a run.
    fn scheduled(&self, name: &Text, fields: &mut Fields) -> Option<NodeId> {
        let id = self.node(name, fields)?;
        if matches!(self.graph.nodes[id].kind, Kind::Subagent { .. }) {
            let fix = "a subagent answers only to its parent; name that agent instead";
            fields.wrong(&name.1, format!("`{}` is a subagent", name.0), fix);
            return None;
        }
        Some(id)
    }

    /// Puts a loop's members inside it, refusing whatever would not leave a tree.
    pub(super) fn nest(&mut self, id: NodeId, fields: &mut Fields) {
        if self.graph.nodes[id].kind_name() != "loop" {
            return;
        }
        for name in fields.list("body") {
            let Some(member) = self.scheduled(&name, fields) else { continue };
            let depth = self.graph.outwards(id).count() + height(&self.graph, member);
            let objection = if let Some(other) = self.graph.nodes[member].parent {
                format!("it is already in `{}`; a node belongs to one loop", self.graph.nodes[other].name)
            } else if self.graph.outwards(id).any(|around| around == member) {
                "a loop cannot hold itself".to_owned()
            } else if depth > MAX_DEPTH {
                format!("nest loops at most {MAX_DEPTH} deep")
            } else if matches!(self.graph.nodes[member].kind, Kind::Deliver { .. }) {
                "a run delivers once; put it after the loop".to_owned()
            } else {
                self.graph.nodes[member].parent = Some(id);
                if let Kind::Loop { body, .. } = &mut self.graph.nodes[id].kind {
                    body.push(member);
                }
                continue;
            };
            fields.wrong(&name.1, format!("`{}` cannot be in this body", name.0), objection);
        }
    }

    /// Reads a node's edges.
    pub(super) fn connect(&mut self, id: NodeId, fields: &mut Fields) {
        if matches!(self.graph.nodes[id].kind, Kind::Subagent { .. }) {
            return self.adopt(id, fields);
        }
        let when = fields.list("when").iter().filter_map(|text| self.condition(text, fields)).collect();
        let after = fields.list("after").into_iter().filter_map(|n| Some((self.scheduled(&n, fields)?, n.1))).collect();
        (self.graph.nodes[id].when, self.graph.nodes[id].after) = (when, after);
        if self.graph.nodes[id].included.is_some() {
            return self.bind(id, fields);
        } else if matches!(self.graph.nodes[id].kind, Kind::Loop { .. }) {
            return self.goal(id, fields);
        }
        let takes = fields.list("takes").iter().filter_map(|text| self.input(Some(id), text, fields)).collect();
        let node = &mut self.graph.nodes[id];
        node.takes = takes;
        if let Kind::Publish { text } = &node.kind {
            let is_text = |input: &Input| matches!(input.ty, Type::Note | Type::Review | Type::Spec | Type::Holdout);
            if !node.takes.iter().all(is_text) || (node.takes.is_empty() && text.is_empty() && fields.faults.is_empty())
            {
                let fix = "give it a `text`, or let it take only a `note`, a `review` or a `spec`";
                fields.wrong(&node.at, format!("`{}` has nothing that it can publish", node.name), fix);
            }
        }
        if matches!(node.kind, Kind::Verify { .. } | Kind::Deliver { .. }) && fields.faults.is_empty() {
            let builds: Vec<_> = node.inputs(&Type::BuildResult).collect();
            if !matches!(builds[..], [Input { optional: false, .. }]) {
                let message = format!("`{}` must take exactly one `build_result`", node.name);
                fields.wrong(&node.at, message, "take one, without `last.` or `?`");
            }
            if matches!(node.kind, Kind::Verify { arbiter: Some(_) }) && node.inputs(&Type::Holdout).count() != 1 {
                fields.wrong(
                    &node.at,
                    format!("the arbiter of `{}` needs exactly one holdout", node.name),
                    "take one, or drop `arbiter`",
                );
            }
        }
    }

    fn bind(&mut self, id: NodeId, fields: &mut Fields) {
        let (mut with, takes) = (BTreeMap::new(), self.graph.nodes[id].included.clone().unwrap_or_default().takes);
        for (ty, text) in fields.pairs("with") {
            let Some(input) = self.input(Some(id), &text, fields) else { continue };
            if !takes.iter().any(|taken| taken.name() == ty) {
                fields.wrong(
                    &text.1,
                    format!("that graph takes no `{ty}`"),
                    suggest(&ty, takes.iter().map(Type::name)),
                );
            } else if input.ty.name() != ty {
                fields.wrong(&text.1, format!("`{}` is not a `{ty}`", input.name), "bind an artifact of that type");
            } else {
                with.insert(input.ty.clone(), input);
            }
        }
        let is_sound = fields.faults.is_empty();
        for ty in include::bind(&mut self.graph, id, &with).into_iter().filter(|_| is_sound) {
            let fix = format!("add `with = {{ {ty} = \"node.{ty}\" }}`");
            fields.wrong(&fields.at.clone(), format!("the included graph needs a `{ty}`"), fix);
        }
    }

    fn adopt(&mut self, id: NodeId, fields: &mut Fields) {
        let Some(name) = fields.text("of") else { return };
        let Some(parent) = self.node(&name, fields) else { return };
        if !matches!(self.graph.nodes[parent].kind, Kind::Agent { .. }) && !self.unknown.contains(&parent) {
            fields.wrong(&name.1, format!("`{}` is not an agent", name.0), "only an agent can have subagents");
        } else if let Kind::Subagent { of, .. } = &mut self.graph.nodes[id].kind {
            *of = parent;
        }
    }

    fn goal(&mut self, id: NodeId, fields: &mut Fields) {
        let mut goal = Vec::new();
        for text in fields.list("until") {
            let named = text.0.split_once('.').and_then(|(name, _)| self.graph.id(name));
            if named.is_some_and(|named| matches!(self.graph.nodes[named].kind, Kind::Subagent { .. })) {
                let fix = "end it on a verify node, a command or a reviewer";
                fields.faults.push(fault(4, &text.1, "a loop cannot end on a subagent's outcome", fix));
                continue;
            }
            let Some(condition) = self.condition(&text, fields) else { continue };
            if self.graph.holds(id, condition.node) {
                goal.push(condition);
            } else {
                fields.wrong(&text.1, format!("no round can change `{}`", text.0), "name a node of the loop's body");
            }
        }
        if goal.is_empty() && fields.faults.is_empty() && !fields.has("condition") {
            fields.wrong(&fields.at.clone(), "the loop has no goal", "name an outcome of its body in `until`");
        }
        if let Kind::Loop { until, .. } = &mut self.graph.nodes[id].kind {
            *until = goal;
        }
    }

    fn condition(&mut self, (text, at): &Text, fields: &mut Fields) -> Option<Condition> {
        let Some((name, word)) = text.split_once('.') else {
            fields.wrong(at, format!("`{text}` names no outcome"), "write `node.outcome`, such as `accept.passed`");
            return None;
        };
        let node = self.scheduled(&(name.to_owned(), at.clone()), fields)?;
        let outcomes = self.graph.nodes[node].outcomes();
        let outcome = Outcome::parse(word).filter(|outcome| outcomes.contains(outcome) || self.unknown.contains(&node));
        if outcome.is_none() {
            let fix = suggest(word, outcomes.iter().map(|outcome| outcome.as_str()));
            fields.wrong(at, format!("`{name}` has no outcome `{word}`"), fix);
        }
        self.graph.nodes[node].routed = true;
        self.graph.nodes[node].may_fail |= outcome.is_some_and(Outcome::is_failure);
        Some(Condition { node, outcome: outcome?, at: at.clone() })
    }

    /// `id` is the node that takes it.
    pub(super) fn input(&self, id: Option<NodeId>, (text, at): &Text, fields: &mut Fields) -> Option<Input> {
        let name = text.strip_suffix('?').unwrap_or(text);
        let (last, from, ty) = match name.split('.').collect::<Vec<_>>()[..] {
            [ty] => (false, None, ty),
            [from, ty] if from != "last" => (false, Some(from), ty),
            ["last", from, ty] => (true, Some(from), ty),
            _ => {
                fields.wrong(
                    at,
                    format!("`{text}` names no artifact"),
                    "write `spec`, `node.type` or `last.node.type`",
                );
                return None;
            }
        };
        let ty = self.ty(&(ty.to_owned(), at.clone()), fields)?;
        let from = match from {
            Some(from) => Some(self.scheduled(&(from.to_owned(), at.clone()), fields)?),
            None => None,
        };
        let from = from.map(|from| {
            self.graph.nodes[from].included.as_ref().and_then(|it| it.gives.get(&ty)).map_or(from, |&giver| giver)
        });
        let objection = match from.map(|from| (from, &self.graph.nodes[from])) {
            None if !self.graph.takes.contains(&ty) => Some((
                format!("the graph does not take `{ty}`"),
                format!("add it to the graph's own `takes`, or name the node that gives it: `node.{ty}`"),
            )),
            Some((from, giver)) if !giver.gives.contains(&ty) && !self.unknown.contains(&from) => {
                Some((format!("`{}` does not give `{ty}`", giver.name), "add it to that node's `gives`".to_owned()))
            }
            Some((from, giver)) if last && id.and_then(|id| self.graph.shared_loop(id, from)).is_none() => Some((
                format!("this node and `{}` share no loop, so there is no earlier round", giver.name),
                "drop `last.`, or put both in one loop".to_owned(),
            )),
            _ => None,
        };
        if let Some((message, fix)) = objection {
            fields.wrong(at, message, fix);
            return None;
        }
        Some(Input { name: name.to_owned(), from, ty, last, optional: last || name != text, at: at.clone() })
    }
}

/// How many loops deep `id` is, counting itself.
fn height(graph: &Graph, id: NodeId) -> usize {
    graph.nodes[id].body().iter().map(|&member| 1 + height(graph, member)).max().unwrap_or(0)
}
