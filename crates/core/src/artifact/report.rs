//! What `verify` found. Of holdouts it has room only for criterion ids and fixed words, so builders may read it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CriterionKind;
use crate::words;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TestReport {
    pub commit: String,
    pub base: String,
    /// Base does not build, so nothing could be compared with it.
    pub base_is_broken: bool,
    pub passed: bool,
    /// What is wrong apart from the checks.
    pub findings: Vec<Finding>,
    pub checks: Vec<CheckResult>,
    pub criteria: Vec<CriterionResult>,
    /// The tests that the builder added and that name no criterion.
    pub other_tests: Vec<OwnTest>,
    /// Changes to old tests and protected paths.
    pub changes: Vec<Change>,
    /// Changed manifests and lock files.
    pub manifests: Vec<String>,
    pub changed_files: usize,
    /// The output of the architecture's example, if a holdout failed and the example does too.
    pub failed_example: Option<String>,
}

/// One thing that is wrong, short enough to act on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub message: String,
}

words! {
    /// What a check's result rests on.
    #[derive(Default, JsonSchema)]
    Evidence {
        #[default]
        ExitCode = "exit_code",
        Tests = "tests",
        Lint = "lint",
        Sarif = "sarif",
        Coverage = "coverage",
        Mutation = "mutation",
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CheckResult {
    pub command: String,
    pub evidence: Evidence,
    pub passed: bool,
    /// None if it ran out of time.
    pub exit_code: Option<i32>,
    /// Tests that passed of all tests, or changed lines that ran of all that can.
    pub share: Option<(usize, usize)>,
    pub findings: Vec<Finding>,
    /// Base wrote no report, so no old test could be expected.
    pub lacks_baseline: bool,
    /// Tests that fail on base too.
    pub already_failing: Vec<String>,
    /// Tests that both pass and fail on base, and were set aside.
    pub flaky: Vec<String>,
    /// Only for a failure that its findings do not explain.
    pub output: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CriterionResult {
    pub id: String,
    pub kind: CriterionKind,
    /// Of its holdouts.
    pub result: Word,
    pub ruling: Option<Ruling>,
    pub tasks: Vec<String>,
    /// The builder's tests that have its id in their name.
    pub tests: Vec<OwnTest>,
}

words! {
    /// All that a builder learns about a holdout.
    #[derive(JsonSchema)]
    Word {
        Passed = "passed",
        WrongResult = "wrong_result",
        Crash = "crash",
        Timeout = "timeout",
        /// The holdout never called the product.
        Broken = "broken",
        /// Something else failed first.
        NotRun = "not_run",
        /// There is no holdout.
        NotChecked = "not_checked",
    }
}

words! {
    /// The arbiter's word on a disputed holdout.
    #[derive(JsonSchema)]
    Ruling {
        HoldoutRight = "holdout_right",
        HoldoutWrong = "holdout_wrong",
        SpecAmbiguous = "spec_ambiguous",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OwnTest {
    pub id: String,
    pub red: Red,
}

words! {
    /// How a test was shown able to fail.
    #[derive(JsonSchema)]
    Red {
        OnBase = "red_on_base",
        OnRevert = "red_on_revert",
        /// It passes without the change, so it tests nothing new.
        GreenOnBase = "green_on_base",
        Unproven = "unproven",
    }
}

/// A change that needs the plan's or a human's consent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// A test's id or a path.
    pub what: String,
    pub how: How,
    /// A test's new name, from the plan.
    pub becomes: Option<String>,
    /// What a human's answer is kept under. For a path it names the content, so that a later change asks again.
    pub key: String,
    pub consent: Consent,
}

words! {
    #[derive(JsonSchema)]
    How {
        /// A protected path was changed.
        Protected = "protected",
        /// A test that passed on base is gone.
        Removed = "removed",
        /// Base's version of a test does not pass on the new code.
        Contradicted = "contradicted",
    }
}

words! {
    #[derive(JsonSchema)]
    Consent {
        /// A test was renamed or moved, and its base version passes.
        Unneeded = "unneeded",
        Declared = "declared",
        Approved = "approved",
        Rejected = "rejected",
        Missing = "missing",
    }
}

impl Finding {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: {}", self.message),
            (Some(file), None) => write!(f, "{file}: {}", self.message),
            _ => f.write_str(&self.message),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = crate::text::line(&self.what, 500);
        match self.how {
            How::Protected => write!(f, "the protected path `{what}` is changed"),
            How::Removed => write!(f, "the test `{what}` passed on base and is gone"),
            How::Contradicted => write!(f, "base's version of `{what}` does not pass on the new code"),
        }
    }
}

impl CriterionResult {
    pub fn unchecked(id: &str) -> Self {
        Self {
            id: id.to_owned(),
            kind: CriterionKind::New,
            result: Word::NotChecked,
            ruling: None,
            tasks: Vec::new(),
            tests: Vec::new(),
        }
    }
}

impl Word {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Passed | Self::NotRun | Self::NotChecked)
    }
}

impl TestReport {
    /// What failed, a line for each.
    pub fn summary(&self) -> String {
        let checks = self.checks.iter().filter(|check| !check.passed).map(|check| {
            let why = format!(
                "{} {}",
                check.findings.first().map(Finding::to_string).unwrap_or_default(),
                check.output.trim()
            );
            format!("`{}` failed: {}", check.command, crate::text::clip(why.trim(), 700))
        });
        let criteria =
            self.criteria.iter().filter(|c| c.result.is_failure()).map(|c| format!("{}: {}", c.id, c.result));
        let undeclared = self.changes.iter().filter(|change| change.consent == Consent::Missing).map(Change::to_string);
        checks
            .chain(self.findings.iter().map(Finding::to_string))
            .chain(criteria)
            .chain(undeclared)
            .collect::<Vec<_>>()
            .join("\n")
    }
}
