//! Holdouts as a whole: the proof that each can tell right from wrong, and their verdict on a commit.

use futures_util::{StreamExt, TryStreamExt, stream};
use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{CriterionKind, Holdout, HoldoutFile, TestReport, Word};
use nachtwerk_core::text::clip;
use nachtwerk_workspace::{Result, Stack};

use crate::runs::Tree;
use crate::trial::{Subject, Trial};
use crate::{Claim, Commands, Verifier};

/// What is wrong with a holdout before the build; nothing if it is sound.
#[derive(Default)]
pub struct Proof {
    pub wrong: Vec<String>,
    /// Every script for new behaviour observes the product, and passes on base.
    pub is_built_already: bool,
}

/// One a core: more would only make each slower, and some of them time out.
fn at_once() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Verifier<'_> {
    /// Every script must fail on a null product. On base, one for new behaviour must fail and any other must pass.
    pub async fn prove(&self, holdout: &Holdout, only: Option<&str>) -> Result<Proof> {
        let base = self.base().await?;
        let (base, bench) = (self.built(&base).await?.as_ref().ok(), self.bench(holdout).await?);
        let prove = async |(id, path): (String, String)| {
            let is_new = holdout.kinds.get(&id).copied().unwrap_or_default() == CriterionKind::New;
            // A base that cannot be built has no behaviour to compare with.
            for subject in [Some(Subject::Null), base.map(Subject::Built)].into_iter().flatten() {
                let trial = self.trial(&bench, &path, subject).await?;
                let why = match (trial.word, subject) {
                    (Word::Broken, _) => "never calls the product; use `product CMD…` or $PRODUCT_URL",
                    (Word::Timeout, _) => "runs out of time",
                    (Word::Passed, Subject::Null) => {
                        "passes on a product that prints nothing and always succeeds, so it observes nothing"
                    }
                    (Word::Passed, _) if is_new => {
                        "passes on base, before the feature exists, so it does not test what is new"
                    }
                    (Word::WrongResult | Word::Crash, Subject::Built(_)) if !is_new => {
                        "fails on base, though its criterion is to preserve what base does"
                    }
                    _ => continue,
                };
                let is_built = is_new && trial.word == Word::Passed && matches!(subject, Subject::Built(_));
                return Ok((
                    is_new,
                    is_built,
                    Some(format!("`{path}` {why}. Its output:\n{}", clip(trial.output.trim_end(), 2000))),
                ));
            }
            Ok::<_, nachtwerk_workspace::Error>((is_new, false, None))
        };
        let scripts: Vec<_> = holdout
            .scripts()
            .filter(|(id, _)| only.is_none_or(|only| only == *id))
            .map(|(id, path)| (id.to_owned(), path.to_owned()))
            .collect();
        let proofs: Vec<_> = stream::iter(scripts).map(&prove).buffered(at_once()).try_collect().await?;
        let is_built_already =
            proofs.iter().any(|(is_new, ..)| *is_new) && proofs.iter().all(|(is_new, is_built, _)| is_new == is_built);
        Ok(Proof { wrong: proofs.into_iter().filter_map(|(.., wrong)| wrong).collect(), is_built_already })
    }

    /// Enters each criterion's word in `report`.
    pub(crate) async fn judge(&self, claim: &Claim<'_>, report: &mut TestReport) -> Result<()> {
        if claim.holdouts.iter().all(|holdout| holdout.scripts().next().is_none()) {
            return Ok(());
        }
        let tree = self.tree(claim.commit, claim.commit).await?;
        let product = match self.built(&tree).await? {
            Ok(product) => product,
            Err(failure) => {
                report.checks.push(failure.clone());
                return Ok(());
            }
        };
        for holdout in claim.holdouts {
            let bench = self.bench(holdout).await?;
            let scripts: Vec<_> =
                holdout.scripts().map(|(_, path)| self.once_for_all(holdout, path, &bench, &tree, product)).collect();
            let trials: Vec<_> = stream::iter(scripts).buffered(at_once()).try_collect().await?;
            for ((id, path), trial) in holdout.scripts().zip(trials) {
                self.note(true, &format!("{path}: {}\n{}\n", trial.word, trial.output));
                let criterion =
                    report.criteria.iter_mut().find(|criterion| criterion.id == id && !criterion.result.is_failure());
                criterion.into_iter().for_each(|criterion| criterion.result = trial.word);
            }
        }
        if let Some(example) =
            claim.example.filter(|_| report.criteria.iter().any(|criterion| criterion.result.is_failure()))
        {
            // On a bench of its own, since its output goes to the builder.
            let file = HoldoutFile { path: "example".into(), content: example.to_owned() };
            let bench = self.bench(&Holdout { files: vec![file], ..Holdout::default() }).await?;
            let trial = self.trial(&bench, "example", Subject::Built(product)).await?;
            report.failed_example =
                (trial.word != Word::Passed).then(|| format!("{}\n{}", trial.word, clip(&trial.output, 16_000)));
        }
        Ok(())
    }

    /// A script's word on a tree stands, or a product that is right by chance could be handed in until it passes.
    async fn once_for_all(
        &self,
        holdout: &Holdout,
        script: &str,
        bench: &Stack,
        tree: &Tree,
        product: &Stack,
    ) -> Result<Trial> {
        let files: Vec<_> =
            holdout.files.iter().filter(|file| file.path == script || file.path.starts_with("lib/")).collect();
        let Commands { serve, holdout_runs, holdout_time, .. } = self.commands;
        let key = Digest::of(format!("{:?}", (&tree.key, files, serve, holdout_runs, holdout_time)));
        let known = self.results.known::<Trial>(&key).await;
        if let Some(trial) = known.filter(|trial| trial.word == Word::Passed || !self.retries_failures) {
            return Ok(trial);
        }
        let mut trial = self.every_time(bench, script, product).await?;
        trial.output = clip(trial.output.trim_end(), 4000);
        if trial.word != Word::Timeout {
            self.results.remember(key, &trial).await;
        }
        Ok(trial)
    }

    /// The first failure, or the last of a fixed number of passes.
    async fn every_time(&self, bench: &Stack, script: &str, product: &Stack) -> Result<Trial> {
        for _ in 1..self.commands.holdout_runs {
            let trial = self.trial(bench, script, Subject::Built(product)).await?;
            if trial.word != Word::Passed {
                return Ok(trial);
            }
        }
        self.trial(bench, script, Subject::Built(product)).await
    }
}
