//! A step's inputs, as files and as an agent's first message. Both hold what its node takes and nothing more.

use nachtwerk_core::artifact::{Architecture, BuildResult, Criterion, Holdout, Spec, Type};
use nachtwerk_core::text::{clip, fenced, line, unmarked};
use nachtwerk_workspace::Scratch;
use nachtwerk_workspace::sandbox::IN;
use serde_json::{Value, json};

use super::Step;
use crate::Result;

/// A longer input is cut in the message, and read from its file.
const MAX_QUOTE: usize = 100_000;

pub(super) struct InputFiles {
    pub folder: Scratch,
    /// The name and text of each file that a model should be shown.
    quotes: Vec<(String, String)>,
}

impl InputFiles {
    pub fn new(step: &Step) -> Result<Self> {
        Ok(Self { folder: step.workspace.site().scratch()?, quotes: Vec::new() })
    }

    pub fn add_spec(&mut self, name: &str, spec: &Spec) -> Result<()> {
        self.folder.write(
            format!("{name}.json"),
            json!({ "title": spec.label(), "criteria": spec.criteria }).to_string(),
            0o644,
        )?;
        // An id that the spec does not write itself needs its criterion beside it.
        let is_written = |id: &str| id.starts_with(|c: char| !c.is_ascii_digit()) && spec.text.contains(id);
        let entry = |it: &Criterion| {
            if is_written(&it.id) { it.id.clone() } else { format!("{}: {}", it.id, line(&it.text, 80)) }
        };
        self.add(format!("{name}.md"), spec.text.clone())?;
        self.quotes.push((
            format!("{name}.json (only the criteria's ids)"),
            spec.criteria.iter().map(entry).collect::<Vec<_>>().join("\n"),
        ));
        Ok(())
    }

    pub fn add(&mut self, file: String, text: String) -> Result<()> {
        self.folder.write(&file, &text, 0o755)?;
        self.quotes.push((file, text));
        Ok(())
    }
}

impl Step {
    /// With `diffs`, each build comes as its changes against its base.
    pub(super) async fn lay_out_inputs(&self, diffs: bool) -> Result<InputFiles> {
        let store = &self.factory.store;
        let mut inputs = InputFiles::new(self)?;
        for input in &self.task.inputs {
            let (name, digest) = (&input.name, &input.digest);
            match input.ty {
                Type::Spec => inputs.add_spec(name, &store.artifact(digest).await?)?,
                Type::Architecture => {
                    let architecture: Architecture = store.artifact(digest).await?;
                    inputs.add(format!("{name}.json"), format!("{:#}", json!(architecture)))?;
                    inputs.folder.write("example", architecture.example_script(), 0o755)?;
                }
                Type::Note | Type::Inventory => inputs.add(format!("{name}.md"), store.artifact(digest).await?)?,
                Type::Holdout => {
                    for file in store.artifact::<Holdout>(digest).await?.files {
                        inputs.add(format!("{name}/{}", file.path), file.content)?;
                    }
                }
                Type::BuildResult => {
                    let build: BuildResult = store.artifact(digest).await?;
                    inputs.add(
                        format!("{name}.json"),
                        json!({ "commit": build.commit, "base": build.base }).to_string(),
                    )?;
                    if diffs && build.base == self.workspace.base() {
                        self.factory.restore(&self.workspace, Some(build.clone())).await?;
                        let diff = self.workspace.diff(&build.base, &build.commit, false).await?;
                        inputs.add(format!("{name}.diff"), String::from_utf8_lossy(&diff).into_owned())?;
                    }
                }
                _ => inputs.add(format!("{name}.json"), format!("{:#}", store.artifact::<Value>(digest).await?))?,
            }
        }
        if !self.task.answers.is_empty() {
            inputs.folder.write("answers.md", self.task.answers.join("\n\n"), 0o644)?;
        }
        Ok(inputs)
    }

    /// What stays the same between a feature's steps comes first, so that a provider can cache it.
    pub(super) fn message(&self, inputs: &InputFiles) -> String {
        let project = &self.project;
        let mut message = format!("# Project {}\n", project.plain_name());
        let checks: Vec<_> = self.commands.checks.iter().map(|check| check.run.clone()).collect();
        let services: Vec<_> = self.environment.services.iter().map(|it| format!("{}: {}", it.name, it.run)).collect();
        let facts = [
            ("Client", project.client.as_slice()),
            ("Goals", &project.goals),
            ("Exclusions", &project.exclusions),
            ("Set-up (already done)", project.setup.as_slice()),
            ("Build", project.build.as_slice()),
            ("Checks", &checks),
            ("Services (started afresh beside every shell, check and product)", &services),
            (
                "Server (checks of the product get it as $PRODUCT_URL; in your own shell, start it with a PORT and set that yourself)",
                project.serve.as_slice(),
            ),
            (
                "Set-up of the holdouts' sandbox",
                if self.node().private { project.holdout_setup.as_slice() } else { &[] },
            ),
        ];
        for (heading, items) in facts.iter().filter(|(_, items)| !items.is_empty()) {
            message += &format!("\n{heading}:\n- {}\n", items.join("\n- "));
        }
        for (file, text) in &inputs.quotes {
            message += &format!("\n# Input {IN}/{file}\n\n{}\n", fenced(&clip(text, MAX_QUOTE)));
        }
        if !self.task.answers.is_empty() {
            message +=
                &format!("\n# Answers from a human\n\nThese are binding.\n\n{}\n", self.task.answers.join("\n\n"));
        }
        message += &format!(
            "\n# This step\n\nFeature {}, node {}, round {}.\n",
            unmarked(&self.feature.id),
            self.task.node,
            self.task.round
        );
        if self.node().is_builder() && self.commit != self.workspace.base() {
            message += "The project's folder holds earlier work on this feature; `git diff base` shows it.\n";
        }
        message
    }
}
