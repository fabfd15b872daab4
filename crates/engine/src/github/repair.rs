//! A repair: a new run that takes a delivered feature's branch as it now stands, on today's base, with the plan and the
//! holdouts that judged it. What it deals with is recorded as it starts, so no comment goes to a builder twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{Spec, Type};
use nachtwerk_core::run::{Event, Status};
use nachtwerk_core::text::{clip, fenced};
use nachtwerk_store::{Delivery, Feature};
use nachtwerk_workspace::{Remote, Site};

use crate::config::Project;
use crate::factory::With;
use crate::start::Start;
use crate::views::artifacts;
use crate::{Error, Factory, Order, Result, order};

#[derive(Default)]
pub struct Repair {
    /// The branch that the pull request goes to, unless that is base.
    pub onto: Option<String>,
    /// For the builder. Without one, the branch is only brought up to date and verified.
    pub note: String,
    /// The comments and the red commit that the note is about.
    pub handles: Vec<String>,
    /// The same commit has been through a repair already.
    pub is_futile: bool,
}

impl Factory {
    /// A repair that is under way is replaced, and its note carried over.
    pub(crate) async fn repair(
        &self,
        project: &Arc<Project>,
        site: &Arc<Site>,
        feature: &Feature,
        repair: Repair,
    ) -> Result<()> {
        let Repair { onto, mut note, handles, is_futile } = repair;
        let remote = Remote { branch: onto.clone().or(project.base.clone()), ..project.remote() };
        let mut order =
            Order::on(&self.config(), project.clone(), Some(project.github.repair()), remote.head().await?.0)?;
        let taken = order.take_over(site, remote, &format!("refs/heads/{}", order::branch(&feature.id))).await?;
        let (earlier, mut next) = (self.replay(feature).await?, feature.next_run());
        order.inputs.terms = nachtwerk_core::run::Terms { is_supervised: project.supervised, ..earlier.terms() };
        // What a repair that never delivered was to deal with is still open.
        if feature.status != Status::Delivered && feature.origin.repairs.is_some() {
            note.insert_str(0, &self.load::<String>(earlier.inputs().get(&Type::Note)).await?.unwrap_or_default());
        }
        order.inputs.terms.doubt.take_if(|_| feature.status.has_ended());
        if !handles.is_empty() {
            next.origin.rounds += 1;
            let is_spent = is_futile || next.origin.rounds > project.github.max_repairs();
            order.inputs.terms.doubt = is_spent.then(|| self.config().guard(Some(project)).redact(&note));
        }
        if !taken.conflicts.is_empty() {
            let paths: Vec<_> = taken.conflicts.iter().map(|path| path.display().to_string()).collect();
            note += &format!(
                "## Base was merged in, and these files conflict\n\n{}\n\nKeep what both sides meant. One without markers is as base has it, so bring the branch's change over from `git show {}:FILE`.\n",
                fenced(&paths.join("\n")),
                taken.head
            );
        }
        let mut carried = self.evidence(feature).await?;
        carried.retain(|ty, _| *ty != Type::Review || feature.delivery.commit.as_ref() == Some(&taken.head));
        order.inputs.digests.extend(carried);
        if !note.is_empty() {
            order.add_note(&clip(&note, 90_000));
        }
        next.delivery = Delivery { onto, commit: Some(taken.commit.id), ..next.delivery };
        next.origin.repairs = Some(taken.head);
        next.origin.handled.extend(handles);
        let spec = self.load::<Spec>(feature.spec.as_ref()).await?;
        let start =
            Start::new(next, &order.graph, spec.as_ref(), &order.inputs, &order.base, true, Some(feature.run.clone()))?;
        if feature.status.has_ended() {
            self.start(&start).await?;
        } else {
            self.record(feature, &Event::Cancelled, &With { next: Some(&start), ..With::default() }).await?;
        }
        tracing::info!(
            "{}: {}",
            feature.id,
            if note.is_empty() { "brought up to date" } else { "sent back for repair" }
        );
        Ok(())
    }

    /// What the feature's last delivery was judged by, and its review.
    async fn evidence(&self, feature: &Feature) -> Result<BTreeMap<Type, Digest>> {
        let steps = self.store.steps(&feature.id).await?;
        let is_delivery = |step: &&nachtwerk_store::Step| {
            artifacts(step).is_some_and(BTreeMap::is_empty)
                && step.task.inputs.iter().take(1).any(|it| it.ty == Type::TestReport && it.name.contains('.'))
        };
        let lost = || Error::Input(format!("`{}` has no delivery on record, so it cannot be repaired", feature.id));
        let delivery = steps.iter().rfind(is_delivery).ok_or_else(lost)?;
        let gave_report = |step| {
            artifacts(step).filter(|given| given.get(&Type::TestReport) == Some(&delivery.task.inputs[0].digest))
        };
        let (verify, given) = steps.iter().rev().find_map(|step| Some((step, gave_report(step)?))).ok_or_else(lost)?;
        if verify.task.inputs.iter().filter(|it| it.ty == Type::Holdout).count() > 1 {
            return Err(Error::Input(format!(
                "`{}` was judged by several holdouts, and a repair takes only one; mend it by hand",
                feature.id
            )));
        }
        let judged =
            verify.task.inputs.iter().filter(|it| matches!(it.ty, Type::Architecture | Type::TaskPlan | Type::Holdout));
        let taken = judged
            .chain(delivery.task.inputs.iter().filter(|it| it.ty == Type::Review))
            .map(|it| (it.ty.clone(), it.digest.clone()));
        let revised = given.get(&Type::Holdout).or(verify.task.previous.get(&Type::Holdout));
        Ok(taken.chain(revised.map(|digest| (Type::Holdout, digest.clone()))).collect())
    }
}
