//! A `deliver` step: pushes the verified commit and opens its pull request. Both are safe to repeat.

use nachtwerk_connectors::Error as Failure;
use nachtwerk_connectors::github::{GitHub, NewPullRequest};
use nachtwerk_core::artifact::{TestReport, Type};
use nachtwerk_core::run::{Halt, Status, Stop};
use nachtwerk_core::text::line;
use nachtwerk_store::{Delivery, Feature};

use super::{Made, Step};
use crate::acceptance::Acceptance;
use crate::crash::Point;
use crate::{Error, order};

pub(super) async fn run(step: &Step) -> Result<Made, Halt> {
    // The graph's proofs promise this. It is looked at again because it is what the product is for.
    let reports = step.inputs::<TestReport>(Type::TestReport).await?;
    let report = reports.into_iter().find(|report| report.passed && report.commit == step.commit);
    let report = report.ok_or_else(|| Halt::Stop(Stop::Failed("No verification has passed on this commit.".into())))?;
    let (feature, branch) = (&step.feature, order::branch(&step.feature.id));
    let (github, head) = (step.project.github()?, feature.origin.repairs.as_deref());
    if let (Some(github), Some(number)) = (&github, feature.pull()) {
        let pull =
            step.factory.within_rate_limit(&step.project, async { Ok(github.pull_request(number).await?) }).await?;
        if !pull.is_open() {
            return Err(Halt::fault("the pull request has been closed, so nothing is pushed"));
        }
    }
    // The remote knows of no lease. A worker that was frozen until now must find out first.
    step.factory.store.check(&step.lease).await.map_err(Halt::fault)?;
    step.workspace.push(&step.commit, &branch, head).await?;
    Point::Pushed.pass();
    let mut delivery =
        Delivery { commit: Some(step.commit.clone()), branch: Some(branch.clone()), ..Delivery::default() };
    let mut log = format!("Pushed {} to {branch}.\n", step.commit);
    if let Some(github) = github {
        let url = step.factory.within_rate_limit(&step.project, describe(step, &github, &branch, report)).await;
        Point::Opened.pass();
        let url = url.map_err(|error| match error {
            Error::Service(Failure::Lasting(cause)) => {
                Halt::environment(format!("{branch} is pushed, but its pull request is not written. {cause}"))
            }
            other => other.into(),
        })?;
        log += &format!("The pull request is {url}.\n");
        delivery.pull_request = Some(url);
    }
    let summary = delivery.pull_request.clone().unwrap_or(branch);
    Ok(Made { delivery, ..Made::new(None, summary, Vec::new(), log) })
}

/// Opens the pull request, or after a repair rewrites its text. Returns its address.
async fn describe(step: &Step, github: &GitHub, branch: &str, report: TestReport) -> crate::Result<String> {
    let (reviews, notes) = (step.inputs(Type::Review).await?, step.inputs(Type::Note).await?);
    let feature = Feature { title: step.guard.redact(&step.feature.title), ..step.feature.clone() };
    let mut body = Acceptance::new(&feature, step.guard.redact_all(step.spec.clone()).as_ref(), report, reviews, notes)
        .markdown(step.project.language);
    // The first part of a split must not close the issue on the others.
    let link = if feature.parent.is_some() { "Part of" } else { "Closes" };
    body.extend(feature.origin.issue().map(|number| format!("\n{link} #{number}\n")));
    if let Some((number, url)) = feature.pull().zip(feature.delivery.pull_request.clone()) {
        github.amend(number, "body", &body).await?;
        return Ok(url);
    }
    // The branch that it was built on may have been merged or deleted since.
    let (remote, mut onto) = (step.project.remote(), feature.delivery.onto.clone());
    if let Some(name) = &onto {
        let below = step.factory.store.feature(name.trim_start_matches(&order::branch(""))).await?;
        if below.is_some_and(|below| below.status == Status::Merged) || !remote.branches(name).await?.contains_key(name)
        {
            onto = None;
        }
    }
    let base = if onto.is_some() { onto } else { remote.head().await?.1 };
    let base =
        base.ok_or_else(|| Error::Input("The repository has no default branch; set `base` in the project.".into()))?;
    let new = NewPullRequest {
        title: &line(&feature.title, 200),
        head: branch,
        base: &base,
        body: &body,
        commit: &step.commit,
    };
    Ok(github.open(&new, async { step.factory.store.check(&step.lease).await.is_ok() }).await?)
}
