//! The `inventory` that a graph can take: each spec on base, and the criteria for which the factory has no task or no
//! test result on record. Code can tell that much, so no model is asked for it.

use std::collections::HashMap;
use std::fmt::Write;

use nachtwerk_core::artifact::{Criterion, Spec, TestReport, Type, Word};
use nachtwerk_core::run::Status;
use nachtwerk_core::text::line;
use nachtwerk_store::{Feature, Filter};
use nachtwerk_workspace::Mirror;

use crate::config::Project;
use crate::specs::{self, Found};
use crate::views::artifacts;
use crate::{Factory, Result};

impl Factory {
    pub(crate) async fn inventory(&self, project: &Project, base: &str) -> Result<String> {
        let places =
            if project.specs.is_empty() { specs::usual_places(&project.folder) } else { project.specs.to_vec() };
        let is_wanted = specs::is_among(&places)?;
        let files = Mirror::new(&self.site()?, project.remote()).files(base, is_wanted).await?;
        let mut proven = HashMap::new();
        let features = self.store.features(Filter::Project(&project.name)).await?;
        for feature in
            features.iter().filter(|it| it.status == Status::Merged && project.is_that_of(it)).collect::<Vec<_>>()
        {
            proven.extend(self.record_of(feature).await?);
        }
        let (found, _) = specs::read_all(&files);
        let mut text = format!("Specs under {}: {}\n", places.join(" "), found.len());
        for Found { path, spec, trouble } in found {
            let status = spec.listed_status.or(spec.status).unwrap_or("none".into());
            let _ = writeln!(text, "\n## {}\n\nStatus: {status}. Criteria: {}.", path.display(), spec.criteria.len());
            text.extend(trouble.map(|why| format!("It cannot be read: {why}\n")));
            for criterion in &spec.criteria {
                let lack = match proven.get(&(spec.name.clone(), essence(criterion))) {
                    Some((true, true)) => continue,
                    Some((true, false)) => "no test result",
                    Some((false, true)) => "no task",
                    _ => "no task and no test result",
                };
                let _ = writeln!(text, "- {} ({lack} on record): {}", criterion.id, line(&criterion.text, 200));
            }
        }
        Ok(text)
    }

    /// For each criterion, by its spec and its words, whether it had a task and a passed test.
    async fn record_of(&self, feature: &Feature) -> Result<Vec<((String, String), (bool, bool))>> {
        let steps = self.store.steps(&feature.id).await?;
        let report = self
            .load::<TestReport>(steps.iter().rev().find_map(|step| artifacts(step)?.get(&Type::TestReport)))
            .await?;
        let (Some(report), Some(spec)) = (report, self.load::<Spec>(feature.spec.as_ref()).await?) else {
            return Ok(Vec::new());
        };
        let pairs = spec.criteria.iter().zip(&report.criteria);
        Ok(pairs
            .map(|(it, found)| {
                (
                    (spec.name.clone(), essence(it)),
                    (!found.tasks.is_empty(), found.result == Word::Passed || !found.tests.is_empty()),
                )
            })
            .collect())
    }
}

/// A criterion that was reworded since has no record.
fn essence(criterion: &Criterion) -> String {
    Spec::key(&criterion.text)
}
