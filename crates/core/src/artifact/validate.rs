//! The one validation that every submitted artifact meets, whether an agent or a command gives it.
//!
//! A refusal lists everything that is wrong, in words that its author can act on.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use petgraph::graphmap::DiGraphMap;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Architecture, Blob, CriterionKind, Decision, Holdout, Intake, Kinds, MAX_SIZE, Review, Spec, TaskPlan, Type,
    Verdict,
};
use crate::graph::Outcome;

const MAX_HOLDOUT_FILES: usize = 5000;

/// An artifact that may be stored, with the outcome that it gives its node.
#[derive(Clone, Debug)]
pub struct Valid {
    pub blob: Blob,
    pub outcome: Option<Outcome>,
    pub summary: String,
}

/// What an artifact is validated against.
pub struct Rules<'a> {
    pub spec: Option<&'a Spec>,
    pub kinds: &'a Kinds,
    /// The JSON Schemas of the graph's own types.
    pub own: &'a BTreeMap<String, Value>,
}

/// The JSON Schema of what is submitted for `ty`; None for what only the daemon makes.
pub fn schema(ty: &Type, own: &BTreeMap<String, Value>) -> Option<Value> {
    fn of<T: JsonSchema>() -> Value {
        let mut settings = SchemaSettings::draft2020_12();
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
        settings.into_generator().into_root_schema_for::<T>().to_value()
    }
    match ty {
        Type::Intake => Some(of::<Intake>()),
        Type::Architecture => Some(of::<Architecture>()),
        Type::TaskPlan => Some(of::<TaskPlan>()),
        Type::Holdout => Some(of::<Holdout>()),
        Type::Review => Some(of::<Review>()),
        Type::Note => Some(json!({ "type": "string" })),
        Type::Spec => Some(json!({ "type": "string", "description": "The whole spec, in Markdown" })),
        Type::Own(name) => own.get(name).cloned(),
        Type::Inventory | Type::BuildResult | Type::TestReport => None,
    }
}

/// Checks `value` as an artifact of type `ty`. A holdout must pass its red proof too, which needs a sandbox,
/// and a spec comes here as its reader has understood it.
pub fn validate(ty: &Type, value: &Value, &Rules { spec, kinds, own }: &Rules) -> Result<Valid, String> {
    let known = spec;
    let spec = || spec.ok_or_else(|| format!("`{ty}` needs a spec, and this run has none"));
    let mut wrong = Vec::new();
    let (mut outcome, mut summary) = (None, String::new());
    let blob = match ty {
        Type::Intake => {
            let spec = spec()?;
            typed(ty, value, |intake: &mut Intake| {
                check_intake(intake, spec, &mut wrong);
                summary.clone_from(&intake.reason);
                outcome = Outcome::parse(intake.decision.as_str());
            })?
        }
        Type::Review => typed(ty, value, |review: &mut Review| {
            summary = format!("{} {}", review.summary, review.findings.join(" ")).trim().to_owned();
            if review.verdict == Verdict::ChangesRequested && summary.is_empty() {
                wrong.push("changes are requested, but no finding says which".into());
            }
            check_known(review.criteria.iter().map(|criterion| criterion.id.as_str()), known, &mut wrong);
            outcome = Outcome::parse(review.verdict.as_str());
        })?,
        Type::Architecture => typed(ty, value, |it: &mut Architecture| {
            check_known(it.criteria.iter().map(|criterion| criterion.id.as_str()), known, &mut wrong);
            summary = format!("{}\n\n{}", it.design, it.interface);
            let fields = [("design", &it.design), ("interface", &it.interface), ("example", &it.example)];
            wrong.extend(
                fields.iter().filter(|(_, text)| text.trim().is_empty()).map(|f| format!("`{}` is empty", f.0)),
            );
        })?,
        Type::TaskPlan => {
            let spec = spec()?;
            typed(ty, value, |plan| check_plan(plan, spec, &mut wrong))?
        }
        Type::Holdout => {
            let spec = spec()?;
            typed(ty, value, |holdout: &mut Holdout| {
                (holdout.kinds, holdout.revises) = (kinds.clone(), None);
                check_holdout(holdout, spec, &mut wrong);
            })?
        }
        Type::Note => typed(ty, value, |_: &mut String| ())?,
        Type::Own(name) => {
            let schema = own.get(name).ok_or_else(|| format!("the graph declares no type `{name}`"))?;
            let validator = jsonschema::validator_for(schema).map_err(|error| format!("`{name}`: {error}"))?;
            wrong.extend(validator.iter_errors(value).take(20).map(|e| format!("at `{}`: {e}", e.instance_path())));
            Blob::json(value)
        }
        Type::Spec => typed(ty, value, |spec: &mut Spec| summary.clone_from(&spec.text))?,
        Type::Inventory | Type::BuildResult | Type::TestReport => {
            return Err(format!("only the daemon makes a `{ty}`"));
        }
    };
    if blob.bytes.len() > MAX_SIZE {
        wrong.push(format!("it is larger than {} MiB; shorten it", MAX_SIZE >> 20));
    }
    if !wrong.is_empty() {
        return Err(format!("`{ty}` is not valid:\n- {}", wrong.join("\n- ")));
    }
    Ok(Valid { blob, outcome, summary })
}

fn typed<T: DeserializeOwned + Serialize>(
    ty: &Type,
    value: &Value,
    check: impl FnOnce(&mut T),
) -> Result<Blob, String> {
    let mut artifact = T::deserialize(value).map_err(|error| format!("`{ty}` does not fit its schema: {error}"))?;
    check(&mut artifact);
    Ok(Blob::json(&artifact))
}

fn check_known<'a>(named: impl Iterator<Item = &'a str>, spec: Option<&Spec>, wrong: &mut Vec<String>) {
    let mut seen: HashSet<_> =
        spec.iter().flat_map(|spec| &spec.criteria).map(|criterion| criterion.id.clone()).collect();
    wrong.extend(
        named
            .filter(|id| seen.insert(id.to_string()))
            .map(|id| format!("the spec has no criterion `{id}`; leave it out")),
    );
}

/// Requires that `named` holds every criterion of the spec and nothing else.
fn check_coverage<'a>(named: impl Iterator<Item = &'a str>, spec: &Spec, by: &str, wrong: &mut Vec<String>) {
    let named: BTreeSet<_> = named.collect();
    check_known(named.iter().copied(), Some(spec), wrong);
    let missing = spec.criteria.iter().filter(|criterion| !named.contains(criterion.id.as_str()));
    wrong.extend(missing.map(|criterion| format!("criterion `{}` has no {by}", criterion.id)));
}

fn repeated<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    names.filter(|name| !seen.insert(*name)).collect()
}

fn check_intake(intake: &Intake, spec: &Spec, wrong: &mut Vec<String>) {
    if intake.decision != Decision::Accepted && intake.reason.trim().is_empty() {
        wrong.push("`reason` is empty".into());
    }
    if intake.decision != Decision::Split {
        return wrong.extend((!intake.parts.is_empty()).then(|| "only a split has `parts`".into()));
    }
    if spec.part_of.is_some() {
        return wrong.push("this spec is already a part of a split and cannot be split again".into());
    }
    if intake.parts.len() < 2 || intake.parts.iter().any(|p| p.criteria.is_empty() || p.title.trim().is_empty()) {
        wrong.push("a split needs two or more parts, each with a title and a criterion".into());
    }
    let named = || intake.parts.iter().flat_map(|part| &part.criteria).map(String::as_str);
    check_coverage(named(), spec, "part", wrong);
    wrong.extend(repeated(named()).iter().map(|id| format!("criterion `{id}` is given out twice")));
}

fn check_plan(plan: &TaskPlan, spec: &Spec, wrong: &mut Vec<String>) {
    check_coverage(plan.tasks.iter().flat_map(|task| &task.criteria).map(String::as_str), spec, "task", wrong);
    check_known(plan.changes.iter().map(|change| change.criterion.as_str()), Some(spec), wrong);
    let ids = || plan.tasks.iter().map(|task| task.id.as_str());
    wrong.extend(repeated(ids()).iter().map(|id| format!("two tasks have the id `{id}`")));
    let known: HashSet<_> = ids().collect();
    let mut order = DiGraphMap::<&str, ()>::new();
    for task in &plan.tasks {
        for earlier in &task.after {
            order.add_edge(earlier, &task.id, ());
            if !known.contains(earlier.as_str()) {
                wrong.push(format!("task `{}` comes after `{earlier}`, which is no task", task.id));
            }
        }
    }
    if let Err(cycle) = petgraph::algo::toposort(&order, None) {
        wrong.push(format!("the tasks form a cycle through `{}`", cycle.node_id()));
    }
}

fn check_holdout(holdout: &Holdout, spec: &Spec, wrong: &mut Vec<String>) {
    if holdout.files.len() > MAX_HOLDOUT_FILES {
        return wrong.push(format!("there are more than {MAX_HOLDOUT_FILES} files"));
    }
    let paths = || holdout.files.iter().map(|file| file.path.as_str());
    let folders: HashSet<_> = paths().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end])).collect();
    for file in &holdout.files {
        let (path, parts) = (&file.path, file.path.split('/').collect::<Vec<_>>());
        let plain = path.len() <= 200 && parts.iter().all(|p| !matches!(*p, "" | "." | "..") && !p.contains('\0'));
        if !plain || parts.len() < 2 || (parts[0] != "lib" && parts.len() > 2) || folders.contains(path.as_str()) {
            wrong.push(format!("`{path}` must be `<criterion id>/<name>` or lie under `lib/`"));
        } else if parts[0] != "lib" && !file.content.starts_with("#!") {
            wrong.push(format!("`{path}` needs a `#!` line; data and shared code go under `lib/`"));
        }
    }
    wrong.extend(repeated(paths()).iter().map(|path| format!("`{path}` is given twice")));
    let untested =
        holdout.kinds.iter().filter(|(_, kind)| **kind == CriterionKind::ReviewOnly).map(|(id, _)| id.as_str());
    let scripted = || holdout.scripts().map(|(id, _)| id);
    let needless = untested.clone().filter(|id| scripted().any(|scripted| scripted == *id));
    wrong.extend(needless.map(|id| format!("criterion `{id}` is `review_only`, and takes no script")));
    check_coverage(scripted().chain(untested), spec, "script", wrong);
}
