//! From TOML to nodes, and with `edges` the part of proof 1 that says keys, names, types and outcomes exist.
//!
//! Whatever is wrong is reported and left out, so that the later proofs can still examine the rest.

use std::collections::{BTreeMap, HashMap, HashSet};

use toml::de::{DeTable, DeValue};

use super::fields::{Fields, Text};
use super::include::{self, Files};
use super::{Fault, Graph, Kind, Node, NodeId, Source, Staff, condition, fault};
use crate::artifact::Type;
use crate::budget::{self, Overrides};
use crate::text::suggest;

const KINDS: [&str; 9] = ["agent", "loop", "subagent", "command", "verify", "approval", "deliver", "publish", "graph"];
const MAX_NODES: usize = 20_000;
const MAX_ROUNDS: u64 = 10_000;
/// Linux refuses a longer argument.
const MAX_COMMAND: usize = 100_000;

pub(super) struct Parser<'a> {
    pub graph: Graph,
    files: Files<'a>,
    /// Nodes of an unknown kind. Nothing is known of them, so nothing that names them is doubted.
    pub unknown: HashSet<NodeId>,
}

pub fn parse(text: &str, files: Files, faults: &mut Vec<Fault>) -> Option<Graph> {
    let document = DeTable::parse(text)
        .map_err(|error| faults.push(fault(1, &error.span().unwrap_or(0..0), error.message(), "mend the TOML here")))
        .ok()?;
    let mut top = Fields::new(document.get_ref(), 0..0);
    top.require("format", "the graph", "1");
    top.get("format", "`format = 1`, the only one that this version reads", |v| {
        v.as_integer().filter(|n| n.as_str() == "1")
    });
    top.require("name", "the graph", "\"…\"");
    let graph = Graph {
        name: top.text("name").unwrap_or_default().0,
        description: top.text("description").unwrap_or_default().0,
        takes: Vec::new(),
        gives: BTreeMap::new(),
        criterion: top.text("criterion").map(|(text, _)| text),
        nodes: Vec::new(),
        top: Vec::new(),
        before_delivery: 0,
        schemas: BTreeMap::new(),
        source: Source { text: text.to_owned(), files: BTreeMap::new() },
        ids: HashMap::new(),
    };
    let mut parser = Parser { graph, files, unknown: HashSet::new() };
    for (name, mut fields) in top.tables("types") {
        parser.own_type(&name, &mut fields);
        faults.extend(fields.finish("a type"));
    }
    parser.graph.takes = top.list("takes").iter().filter_map(|name| parser.ty(name, &mut top)).collect();

    let mut tables = top.tables("nodes");
    if tables.is_empty() || tables.len() > MAX_NODES {
        top.wrong(&(0..0), format!("the graph has {} nodes", tables.len()), format!("give it 1 to {MAX_NODES}"));
        tables.clear();
    }
    parser.graph.ids = tables.iter().enumerate().map(|(id, (name, _))| (name.clone(), id)).collect();
    // Edges may point forwards, so every node is declared before any is connected.
    for (id, (name, fields)) in tables.iter_mut().enumerate() {
        let node = parser.declare(id, name, fields);
        parser.graph.nodes.push(node);
    }
    for (id, (_, fields)) in tables.iter_mut().enumerate() {
        parser.include(id, fields);
    }
    for (id, (_, fields)) in tables.iter_mut().enumerate() {
        parser.nest(id, fields);
    }
    let judges: Vec<_> =
        tables.iter_mut().enumerate().filter_map(|(id, (_, fields))| parser.judge(id, fields)).collect();
    for (id, (_, mut fields)) in tables.into_iter().enumerate() {
        if parser.unknown.contains(&id) {
            faults.extend(fields.faults);
            continue;
        }
        parser.connect(id, &mut fields);
        let node = &mut parser.graph.nodes[id];
        let found = fields.finish(&format!("the {} `{}`", node.kind_name(), node.name));
        node.broken = !found.is_empty();
        faults.extend(found);
    }
    judges.into_iter().for_each(|id| condition::connect(&mut parser.graph, id));
    let offered: Vec<_> = top.list("gives").iter().filter_map(|text| parser.input(None, text, &mut top)).collect();
    parser.graph.gives = offered.into_iter().filter_map(|input| Some((input.ty, input.from?))).collect();
    faults.extend(top.finish("a graph"));
    Some(parser.graph)
}

fn check_name(name: &str, fields: &mut Fields) {
    let plain = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
    if name == "last" || name.is_empty() || name.len() > 64 || !name.chars().all(plain) {
        let fix = "use up to 64 letters, digits, `_` and `-`; `last` is reserved";
        fields.wrong(&fields.at.clone(), format!("`{name}` cannot be a name"), fix);
    }
}

impl Parser<'_> {
    fn file(&mut self, key: &'static str, example: &str, owner: &str, fields: &mut Fields) -> Option<Text> {
        fields.require(key, owner, example);
        let (path, at) = fields.text(key).map(|(name, at)| (self.files.path(&name), at))?;
        let fix = "create it; the path is relative to the graph's file";
        let text = (self.files.read)(&path)
            .map_err(|why| fields.wrong(&at, format!("cannot read `{path}`: {why}"), fix))
            .ok()?;
        self.graph.source.files.insert(path, text.clone());
        Some((text, at))
    }

    fn own_type(&mut self, name: &str, fields: &mut Fields) {
        check_name(name, fields);
        if !matches!(Type::from(name.to_owned()), Type::Own(_)) {
            fields.wrong(&fields.at.clone(), format!("`{name}` is a built-in type"), "choose another name");
        }
        let schema =
            self.file("schema", "\"schemas/….json\"", &format!("the type `{name}`"), fields).and_then(|(text, at)| {
                let compiled = serde_json::from_str(&text).map_err(|error| error.to_string()).and_then(|schema| {
                    jsonschema::validator_for(&schema).map(|_| schema.clone()).map_err(|error| error.to_string())
                });
                let fix = "make it a JSON Schema that refers to no other file";
                compiled.map_err(|why| fields.wrong(&at, format!("the schema is not valid: {why}"), fix)).ok()
            });
        self.graph.schemas.insert(name.to_owned(), schema.unwrap_or_default());
    }

    pub(super) fn ty(&self, (name, at): &Text, fields: &mut Fields) -> Option<Type> {
        let ty = Type::from(name.clone());
        if matches!(ty, Type::Own(_)) && !self.graph.schemas.contains_key(name) {
            let built_in = Type::BUILT_IN;
            let known = built_in.iter().map(Type::name).chain(self.graph.schemas.keys().map(String::as_str));
            fields.wrong(at, format!("there is no artifact type `{name}`"), suggest(name, known));
            return None;
        }
        Some(ty)
    }

    /// Reads what a node is and gives.
    fn declare(&mut self, id: NodeId, name: &str, fields: &mut Fields) -> Node {
        check_name(name, fields);
        let mut node = Node { name: name.to_owned(), at: fields.at.clone(), ..Node::default() };
        fields.require("kind", &format!("the node `{name}`"), "\"agent\"");
        let (kind, kind_at) = fields.text("kind").unwrap_or_default();
        let owner = format!("the {kind} `{name}`");
        node.kind = match kind.as_str() {
            "agent" => {
                fields.require("role", &owner, "\"builder\"");
                node.staff = Staff::read(fields);
                let role = fields.text("role").unwrap_or_default().0;
                Kind::Agent {
                    role,
                    prompt: self.file("prompt", "\"prompts/….md\"", &owner, fields).unwrap_or_default().0,
                }
            }
            "subagent" => {
                fields.require("of", &owner, "\"its parent agent\"");
                Kind::Subagent {
                    of: id,
                    prompt: self.file("prompt", "\"prompts/….md\"", &owner, fields).unwrap_or_default().0,
                }
            }
            "loop" => {
                fields.require("body", &owner, "[\"node\", …]");
                if !fields.has("condition") {
                    fields.require("until", &owner, "[\"node.outcome\"]");
                }
                fields.require("max_rounds", &owner, "3");
                let max_rounds = fields.count("max_rounds", MAX_ROUNDS).unwrap_or(1) as u32;
                Kind::Loop { body: Vec::new(), until: Vec::new(), max_rounds }
            }
            "command" if fields.has("deploy") => Kind::Deploy { command: fields.text("deploy").unwrap_or_default().0 },
            "command" => {
                fields.require("run", &owner, "\"a shell command\"");
                let (run, at) = fields.text("run").unwrap_or_default();
                if run.len() > MAX_COMMAND || run.contains('\0') {
                    fields.wrong(&at, "this cannot be passed to a shell", "move it into a script in the repository");
                }
                Kind::Command { run }
            }
            "verify" => Kind::Verify { arbiter: self.arbiter(fields) },
            "approval" => Kind::Approval {
                question: fields.text("question").map_or("May the run go on?".into(), |q| q.0),
                is_supervision: fields.flag("supervised"),
            },
            "publish" => Kind::Publish { text: fields.text("text").unwrap_or_default().0 },
            "graph" => {
                fields.require("use", &owner, "\"a shipped graph, or a path\"");
                node.included = Some(Default::default());
                Kind::Loop { body: Vec::new(), until: Vec::new(), max_rounds: 1 }
            }
            "deliver" => Kind::Deliver { verified_by: id },
            other => {
                if !other.is_empty() {
                    fields.wrong(&kind_at, format!("there is no node kind `{other}`"), suggest(other, KINDS));
                }
                self.unknown.insert(id);
                return Node { broken: true, ..node };
            }
        };
        node.limits = limits(&node.kind, fields);
        if !matches!(node.kind, Kind::Subagent { .. }) {
            node.early = fields.flag("early");
        }
        self.gives(&mut node, fields);
        if matches!(node.kind, Kind::Agent { .. }) && node.is_builder() {
            node.must_pass_checks = fields.flag("must_pass_checks");
        }
        node
    }

    fn include(&mut self, id: NodeId, fields: &mut Fields) {
        if self.graph.nodes[id].included.is_none() {
            return;
        }
        let Some((path, inner)) = fields.text("use").and_then(|name| include::load(&name, self.files, fields)) else {
            self.unknown.insert(id);
            return self.graph.nodes[id].broken = true;
        };
        if self.graph.nodes.len() + inner.nodes.len() > MAX_NODES {
            fields.wrong(&fields.at.clone(), "this makes too many nodes", format!("keep to {MAX_NODES} in all"));
        } else if let Err(ty) = include::splice(&mut self.graph, id, path, inner) {
            fields.wrong(&fields.at.clone(), format!("both graphs have a type `{ty}`, and they differ"), "rename one");
        }
    }

    fn arbiter(&mut self, fields: &mut Fields) -> Option<String> {
        let read = |own: &mut Fields| self.file("prompt", "\"prompts/….md\"", "the arbiter", own);
        Some(fields.within("arbiter", "`arbiter = { prompt = \"prompts/….md\" }`", read)??.0)
    }

    fn gives(&self, node: &mut Node, fields: &mut Fields) {
        // What a deployment gave could carry its secrets to an agent.
        if !matches!(node.kind, Kind::Agent { .. } | Kind::Command { .. } | Kind::Verify { .. } | Kind::Approval { .. })
        {
            return;
        }
        for name in fields.list("gives") {
            let Some(ty) = self.ty(&name, fields) else { continue };
            let objection = match (&node.kind, &ty) {
                (Kind::Verify { .. }, Type::TestReport) | (Kind::Approval { .. }, Type::Note) => None,
                (Kind::Verify { .. }, _) => Some("a verify node gives only a `test_report`"),
                (Kind::Approval { .. }, _) => Some("an approval gives only the human's `note`"),
                (_, Type::TestReport) => Some("only a verify node gives evidence; give a `note` or a `review`"),
                (_, Type::Inventory) => Some("only the daemon makes one; give a `note`"),
                (_, Type::Intake | Type::Review)
                    if node.gives.iter().any(|t| matches!(t, Type::Intake | Type::Review)) =>
                {
                    Some("a node has one verdict; move this one to another node")
                }
                _ if ty.needs_spec() && !self.graph.takes.contains(&Type::Spec) => {
                    Some("it is validated against a spec; add `takes = [\"spec\"]` at the top of the graph")
                }
                _ => None,
            };
            match objection {
                Some(fix) => fields.wrong(&name.1, format!("`{}` cannot give `{ty}`", node.name), fix),
                None if node.gives.contains(&ty) => {}
                None => {
                    if node.gives.is_empty() || ty == Type::BuildResult {
                        node.gives_at = name.1;
                    }
                    node.gives.push(ty);
                }
            }
        }
        if matches!(node.kind, Kind::Verify { .. }) {
            node.gives = vec![Type::TestReport];
        }
    }

    fn judge(&mut self, id: NodeId, fields: &mut Fields) -> Option<NodeId> {
        let question = (self.graph.nodes[id].kind_name() == "loop").then(|| fields.text("condition"))??;
        let at = question.1.clone();
        let taken =
            |name| fields.wrong(&at, format!("the judge of this condition is called `{name}`"), "rename that node");
        condition::declare(&mut self.graph, id, question).map_err(taken).ok()
    }
}

fn limits(kind: &Kind, fields: &mut Fields) -> Overrides {
    let mut limits = Overrides::default();
    if matches!(kind, Kind::Agent { .. } | Kind::Command { .. } | Kind::Deploy { .. } | Kind::Verify { .. }) {
        let example = "a duration in quotes, such as \"90s\" or \"1h 30m\"";
        limits.time = fields.get("timeout", example, |value| budget::duration(value.as_str()?)).map(|(time, _)| time);
    }
    if matches!(kind, Kind::Agent { .. }) {
        limits.turns = fields.count("max_turns", 100_000);
        limits.tokens = fields.count("max_tokens", 1_000_000_000_000);
        let read = |value: &DeValue| {
            let number = value.as_float().map(|n| n.as_str()).or(value.as_integer().map(|n| n.as_str()))?;
            number.parse::<f64>().ok().filter(|dollars| dollars.is_finite() && *dollars > 0.0)
        };
        limits.cost = fields.get("max_cost", "US dollars, such as `2.50`", read).map(|(cost, _)| budget::micros(cost));
    }
    limits
}
