//! A `verify` step: gathers what the commit is held to, settles disputed holdouts, and asks about undeclared changes.

use std::sync::Arc;

use nachtwerk_core::artifact::{Blob, BuildResult, Consent, Holdout, Ruling, TestReport, Type, Valid};
use nachtwerk_core::graph::Outcome;
use nachtwerk_core::run::{Halt, Stop};
use nachtwerk_verify::Verifier;

use super::{Made, Step, arbiter};

/// Changes in one question. The rest come in the next.
const MAX_ASKED: usize = 50;

/// What a verification may change on its way.
struct Case {
    holdouts: Vec<Holdout>,
    is_revised: bool,
}

pub(super) async fn run(step: &Arc<Step>, arbiter: Option<&str>) -> Result<Made, Halt> {
    let verifier = step.verifier();
    let mut case = Case { holdouts: step.inputs(Type::Holdout).await?, is_revised: false };
    // An earlier round's revision stands in for the holdout that it was made from.
    let original = step.task.inputs.iter().find(|input| input.ty == Type::Holdout).map(|input| &input.digest);
    let revised = step.factory.load::<Holdout>(step.task.previous.get(&Type::Holdout)).await?;
    if let Some(revised) = revised.filter(|revised| revised.revises.as_ref() == original) {
        case.holdouts = vec![revised];
    }
    let result = conduct(step, &verifier, &mut case, arbiter).await;
    let log = verifier.into_log();
    let report = match result {
        Ok(report) => report,
        Err(halt) => return Ok(Made::halted(halt, log)),
    };
    let stored = |blob, summary| Valid { blob, outcome: None, summary };
    let mut artifacts = vec![(Type::TestReport, stored(Blob::json(&report), report.summary()))];
    // The node does not give it, so no other can take it.
    if let Some(holdout) = case.holdouts.pop().filter(|_| case.is_revised) {
        artifacts.push((
            Type::Holdout,
            stored(Blob::json(&Holdout { revises: original.cloned(), ..holdout }), String::new()),
        ));
    }
    Ok(Made::new(Some(if report.passed { Outcome::Passed } else { Outcome::Failed }), String::new(), artifacts, log))
}

async fn conduct(
    step: &Arc<Step>,
    verifier: &Verifier<'_>,
    case: &mut Case,
    arbiter: Option<&str>,
) -> Result<TestReport, Halt> {
    let mut report = step.verify(verifier, &step.commit, &case.holdouts).await?;

    let previous =
        step.factory.load::<TestReport>(step.task.previous.get(&Type::TestReport)).await?.unwrap_or_default();
    let disputes = step
        .factory
        .load::<BuildResult>(step.task.start.as_ref())
        .await?
        .map(|build| build.disputes)
        .unwrap_or_default();
    let mut rulings = Vec::new();
    for criterion in &report.criteria {
        let (id, earlier) = (&criterion.id, previous.criteria.iter().find(|earlier| earlier.id == criterion.id));
        let mut ruling = earlier.and_then(|earlier| earlier.ruling);
        let fails_again = earlier.is_some_and(|earlier| earlier.result.is_failure());
        let is_disputed = criterion.result.is_failure() && (disputes.contains(id) || (fails_again && ruling.is_none()));
        if let (Some(prompt), [holdout], true) = (arbiter, &mut case.holdouts[..], is_disputed) {
            // The arbiter rules once. After that only a human's answer can bring it back.
            if ruling.is_some() && !step.task.answered {
                return Err(ask(id, "The builder disputes its holdout, on which the arbiter has already ruled"));
            }
            let (decided, revision) = arbiter::rule(step, verifier, prompt, holdout, id).await?;
            if decided == Ruling::SpecAmbiguous {
                return Err(ask(id, "The arbiter finds that the spec does not decide whether its holdout is right"));
            }
            case.is_revised |= revision.map(|revision| *holdout = revision).is_some();
            ruling = Some(decided).filter(|_| ruling != Some(Ruling::HoldoutWrong)).or(ruling);
        }
        rulings.push(ruling);
    }
    if case.is_revised {
        report = step.verify(verifier, &step.commit, &case.holdouts).await?;
    }
    report.criteria.iter_mut().zip(rulings).for_each(|(criterion, ruling)| criterion.ruling = ruling);

    // A human is asked only about a commit that would otherwise pass.
    let undeclared: Vec<_> =
        report.changes.iter().filter(|change| change.consent == Consent::Missing).take(MAX_ASKED).cloned().collect();
    if report.passed && !undeclared.is_empty() {
        return Err(Halt::Stop(Stop::Undeclared(undeclared)));
    }
    Ok(report)
}

/// In fixed words, since the question leaves the machine and its answer reaches the builder.
fn ask(criterion: &str, why: &str) -> Halt {
    let question = format!(
        "{criterion} fails. {why}. What does the criterion mean? `nachtwerk logs FEATURE --holdouts` has the arbiter's \
         reasons. The builder reads your answer too, so do not quote the holdout."
    );
    Halt::Stop(Stop::Blocked { question, options: Vec::new() })
}
