//! The arbiter: an agent that compares one criterion's holdout with the spec, in an empty folder.
//!
//! It sees no code and no output of the product, so a rewritten holdout cannot be fitted to the build. Only its
//! ruling, a fixed word, gets out.

use std::sync::Arc;

use nachtwerk_agents::{Access, Assignment, Refusal};
use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{self, Architecture, Holdout, Ruling, Type, Valid};
use nachtwerk_core::graph::Staff;
use nachtwerk_core::run::{Halt, Stop, Task};
use nachtwerk_verify::Verifier;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Step;
use super::account::Account;
use super::agent::Duty;
use super::inputs::InputFiles;

/// Returns the ruling, with the whole holdout as revised if it was wrong. If the step then halts, for an approval
/// say, its next attempt gets the same ruling.
pub(super) async fn rule(
    step: &Arc<Step>,
    verifier: &Verifier<'_>,
    prompt: &str,
    holdout: &Holdout,
    criterion: &str,
) -> Result<(Ruling, Option<Holdout>), Halt> {
    let Task { node, round, answered, .. } = &step.task;
    let key = Digest::of(format!("{:?}", (&step.feature.run, node, round, answered, &step.commit, holdout, criterion)));
    if let Some(ruled) = verifier.results.known(&key).await {
        return Ok(ruled);
    }
    let ruled = hear(step, verifier, prompt, holdout, criterion).await?;
    if ruled.0 != Ruling::SpecAmbiguous {
        verifier.results.remember(key, &ruled).await;
    }
    Ok(ruled)
}

async fn hear(
    step: &Arc<Step>,
    verifier: &Verifier<'_>,
    prompt: &str,
    holdout: &Holdout,
    criterion: &str,
) -> Result<(Ruling, Option<Holdout>), Halt> {
    let mut inputs = InputFiles::new(step)?;
    step.spec.iter().try_for_each(|spec| inputs.add_spec("spec", spec))?;
    for architecture in step.inputs::<Architecture>(Type::Architecture).await? {
        inputs.add("interface.md".into(), architecture.interface)?;
    }
    for file in
        holdout.files.iter().filter(|file| [Some(criterion), Some("lib")].contains(&file.path.split('/').next()))
    {
        inputs.add(format!("holdout/{}", file.path), file.content.clone())?;
    }
    let message = step.message(&inputs) + &format!("The holdout of {criterion} is disputed.\n");
    let words = [Ruling::HoldoutRight, Ruling::HoldoutWrong, Ruling::SpecAmbiguous];
    let gives = json!({ "ruling": { "type": "string", "enum": words }, "reason": { "type": "string" } });
    let (driver, account) = Account::choose(step, Staff::ARBITER).await?;
    let assignment = Assignment {
        gives: gives.as_object().cloned().unwrap_or_default(),
        may_give: artifact::schema(&Type::Holdout, &Default::default())
            .map(|schema| ("holdout".to_owned(), schema))
            .into_iter()
            .collect(),
        ..step.assignment(prompt, message, Access::Explore, inputs, driver, &account)
    };
    let report = step
        .employ(assignment, account, Duty::Arbiter { holdout: holdout.clone(), criterion: criterion.to_owned() })
        .await;
    verifier.note_privately(&format!("=== the arbiter on {criterion} ===\n{}\n", report.transcript));
    match report.result.as_ref().map(|accepted| &accepted.artifacts[..]) {
        Ok([(_, revision)]) => Ok((Ruling::HoldoutWrong, serde_json::from_slice(&revision.blob.bytes).ok())),
        Ok(_) => Ok((Ruling::HoldoutRight, None)),
        // These carry the arbiter's own words.
        Err(Halt::Stop(Stop::Blocked { .. } | Stop::Failed(_))) => Ok((Ruling::SpecAmbiguous, None)),
        Err(Halt::Fault { wait, .. }) => {
            Err(Halt::Fault { cause: "The arbiter's model call or sandbox failed.".into(), wait: *wait })
        }
        // Its last entry follows the first line.
        Err(Halt::Stop(Stop::Limit(why))) => Err(Halt::Stop(Stop::Limit(why.lines().take(1).collect()))),
        Err(halt) => Err(halt.clone()),
    }
}

/// Accepts a ruling: with the revised holdout as its one artifact, or with none if the holdout stands.
pub(super) async fn accept(
    step: &Step,
    old: &Holdout,
    criterion: &str,
    submitted: Map<String, Value>,
) -> Result<Vec<(Type, Valid)>, Refusal> {
    #[derive(Deserialize)]
    struct Submitted {
        ruling: Ruling,
        reason: String,
        holdout: Option<Holdout>,
    }
    let Submitted { ruling, reason, holdout } =
        serde_json::from_value(submitted.into()).map_err(|error| Refusal::Invalid(error.to_string()))?;
    let is_own = |path: &str| path.split('/').next() == Some(criterion);
    match (ruling, holdout) {
        (Ruling::HoldoutRight, _) => Ok(Vec::new()),
        (Ruling::SpecAmbiguous, _) => {
            Err(Refusal::Halt(Halt::Stop(Stop::Blocked { question: reason, options: Vec::new() })))
        }
        (Ruling::HoldoutWrong, Some(new)) if new.files.iter().all(|file| is_own(&file.path)) => {
            let files: Vec<_> = old.files.iter().filter(|file| !is_own(&file.path)).chain(&new.files).collect();
            let valid = step.validate_holdout(&json!({ "files": files }), &old.kinds, Some(criterion)).await?;
            Ok(vec![(Type::Holdout, valid)])
        }
        _ => Err(Refusal::Invalid(format!(
            "`holdout_wrong` needs a `holdout` with the new scripts, all under `{criterion}/`"
        ))),
    }
}
