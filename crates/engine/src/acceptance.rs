//! The acceptance report: each criterion with its evidence, tied to the spec and the commit.
//!
//! It is the pull request's text, so it holds no holdout and no cost, and what was not checked says so. Every word
//! that is not ours stands in code marks, where it cannot mention people, close issues or draw.

use nachtwerk_connectors::github::MAX_BODY;
use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{
    Change, CheckResult, Consent, CriterionKind, CriterionResult, Evidence, How, OwnTest, Red, Review, Ruling, Spec,
    TestReport, Verdict, Word,
};
use nachtwerk_core::text::{clip, fenced, line};
use nachtwerk_core::words;
use nachtwerk_store::Feature;
use schemars::JsonSchema;
use serde::Serialize;

/// Of a list in the Markdown; the JSON has all.
const MAX_ITEMS: usize = 30;

words! {
    #[derive(Default, JsonSchema)]
    Language {
        #[default]
        English = "en",
        German = "de",
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Acceptance {
    pub feature: String,
    pub title: String,
    pub simulated: bool,
    pub spec: Option<Digest>,
    pub commit: String,
    pub base: String,
    pub base_is_broken: bool,
    pub passed: bool,
    pub criteria: Vec<Row>,
    pub checks: Vec<CheckResult>,
    pub other_tests: Vec<OwnTest>,
    pub changes: Vec<Change>,
    pub manifests: Vec<String>,
    pub changed_files: usize,
    pub reviews: Vec<Review>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Row {
    pub text: String,
    #[serde(flatten)]
    pub evidence: CriterionResult,
    pub review: Option<String>,
}

fn code(text: &str) -> String {
    // Even inside code marks, a bar would end a table's cell.
    let text = line(text, 300).replace('|', "¦");
    let marks = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    let pad = if marks.len() > 1 || text.is_empty() { " " } else { "" };
    format!("{marks}{pad}{text}{pad}{marks}")
}

/// A row for each criterion, with what `report` and `reviews` say of it.
pub(crate) fn rows(spec: Option<&Spec>, report: Option<&TestReport>, reviews: &[Review]) -> Vec<Row> {
    let row = |criterion: &nachtwerk_core::artifact::Criterion| {
        let found = report.iter().flat_map(|report| &report.criteria).find(|result| result.id == criterion.id);
        let said = reviews.iter().flat_map(|review| &review.criteria).find(|said| said.id == criterion.id);
        let evidence = found.cloned().unwrap_or_else(|| CriterionResult::unchecked(&criterion.id));
        Row { text: criterion.text.clone(), evidence, review: said.map(|said| said.finding.clone()) }
    };
    spec.iter().flat_map(|spec| &spec.criteria).map(row).collect()
}

impl Language {
    fn pick<T>(self, english: T, german: T) -> T {
        if self == Self::German { german } else { english }
    }

    fn unchecked(self) -> &'static str {
        self.pick("not checked", "nicht geprüft")
    }

    /// Kind, tasks, own tests, holdout and review, in plain text. `quote` marks words that are not ours.
    pub fn cells(self, row: &Row, quote: impl Fn(&str) -> String) -> [String; 5] {
        let it = &row.evidence;
        let kind = match it.kind {
            CriterionKind::New => self.pick("new", "neu"),
            CriterionKind::Preserve => self.pick("preserve", "bleibt"),
            CriterionKind::ReviewOnly => self.pick("review only", "nur Review"),
        };
        let holdout = match (it.result, it.kind) {
            (Word::Passed, CriterionKind::New) => self.pick("passed, red before", "bestanden, vorher rot"),
            (Word::Passed, _) => self.pick("passed, before and after", "bestanden, vorher und nachher"),
            (Word::NotChecked | Word::NotRun, _) => self.unchecked(),
            (failure, _) => failure.as_str(),
        };
        let ruling = match it.ruling {
            Some(Ruling::HoldoutWrong) => self.pick(" (disputed, rewritten)", " (angefochten, neu geschrieben)"),
            Some(_) => self.pick(" (disputed, upheld)", " (angefochten, bestätigt)"),
            None => "",
        };
        let tasks = if it.tasks.is_empty() { "–".to_owned() } else { quote(&it.tasks.join(", ")) };
        let review = row.review.as_deref().map_or(self.unchecked().to_owned(), quote);
        [kind.to_owned(), tasks, self.tests(&it.tests), format!("{holdout}{ruling}"), review]
    }

    fn tests(self, tests: &[OwnTest]) -> String {
        let levels = [
            (Red::OnBase, self.pick("red on base", "rot auf Basis")),
            (Red::OnRevert, self.pick("red on revert", "rot bei Rücknahme")),
            (Red::GreenOnBase, self.pick("green on base too", "auch auf Basis grün")),
            (Red::Unproven, self.pick("unproven", "unbelegt")),
        ];
        let counts = levels.map(|(red, name)| (tests.iter().filter(|test| test.red == red).count(), name));
        let counts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, name)| format!("{count} {name}")).collect();
        if counts.is_empty() { self.unchecked().to_owned() } else { counts.join(", ") }
    }

    fn check(self, check: &CheckResult) -> String {
        let (some, all) = check.share.unwrap_or_default();
        let result = match check.evidence {
            _ if !check.passed => self.pick("**failed**", "**fehlgeschlagen**").to_owned(),
            Evidence::ExitCode => self
                .pick(
                    "exit code 0; no report, so its tests were not counted",
                    "Exit-Code 0; kein Bericht, die Tests wurden nicht gezählt",
                )
                .to_owned(),
            Evidence::Tests => {
                self.pick(format!("{some} of {all} tests passed"), format!("{some} von {all} Tests bestanden"))
            }
            Evidence::Lint | Evidence::Sarif => self.pick("no new finding", "kein neuer Befund").to_owned(),
            Evidence::Coverage => self.pick(
                format!("tests ran {some} of {all} changed lines"),
                format!("Tests durchliefen {some} von {all} geänderten Zeilen"),
            ),
            Evidence::Mutation => {
                self.pick("the mutation tester exited with 0", "der Mutationstest endete mit 0").to_owned()
            }
        };
        let asides = [
            (&check.already_failing, self.pick("failing on base too", "schon auf Basis rot")),
            (&check.flaky, self.pick("flaky on base, set aside", "auf Basis unzuverlässig, nicht gewertet")),
        ];
        let asides = asides.iter().filter(|(ids, _)| !ids.is_empty()).map(|(ids, name)| {
            format!("\n  - {name} ({}): {}", ids.len(), some_of(ids.iter().map(|id| code(id)), ", "))
        });
        let result = result
            + if check.lacks_baseline {
                self.pick(
                    "; no baseline, so lost tests would go unnoticed",
                    "; keine Vergleichsbasis, verlorene Tests fielen nicht auf",
                )
            } else {
                ""
            };
        format!("- {}: {result}{}", code(&check.command), asides.collect::<String>())
    }

    fn change(self, change: &Change) -> String {
        let how = match change.how {
            How::Protected => self.pick("changed", "geändert"),
            How::Removed => self.pick("removed or renamed", "entfernt oder umbenannt"),
            How::Contradicted => {
                self.pick("its old version fails on the new code", "die alte Fassung schlägt am neuen Code fehl")
            }
        };
        let consent = match change.consent {
            Consent::Unneeded => self.pick("its old version still passes", "die alte Fassung besteht weiterhin"),
            Consent::Declared => self.pick("declared in the plan", "im Plan angekündigt"),
            Consent::Approved => self.pick("approved by a person", "von einer Person freigegeben"),
            Consent::Rejected | Consent::Missing => self.pick("**not approved**", "**nicht freigegeben**"),
        };
        let becomes = change.becomes.as_ref().map(|name| format!(" → {}", code(name))).unwrap_or_default();
        format!("- {}{becomes}: {how}; {consent}", code(&change.what))
    }
}

fn some_of(items: impl ExactSizeIterator<Item = String>, joint: &str) -> String {
    let more = (items.len() > MAX_ITEMS).then(|| format!("… (+{})", items.len() - MAX_ITEMS));
    items.take(MAX_ITEMS).chain(more).collect::<Vec<_>>().join(joint)
}

impl Acceptance {
    pub(crate) fn new(
        feature: &Feature,
        spec: Option<&Spec>,
        report: TestReport,
        reviews: Vec<Review>,
        notes: Vec<String>,
    ) -> Self {
        Self {
            criteria: rows(spec, Some(&report), &reviews),
            feature: feature.id.clone(),
            title: feature.title.clone(),
            simulated: feature.simulated,
            spec: feature.spec.clone(),
            commit: report.commit,
            base: report.base,
            base_is_broken: report.base_is_broken,
            passed: report.passed,
            checks: report.checks,
            other_tests: report.other_tests,
            changes: report.changes,
            manifests: report.manifests,
            changed_files: report.changed_files,
            reviews,
            notes,
        }
    }

    pub fn markdown(&self, language: Language) -> String {
        let say = |english: &str, german: &str| language.pick(english, german).to_owned();
        let mut blocks = Vec::new();
        if self.simulated {
            blocks.push(say(
                "> **Simulated.** This is a rehearsal, not work for a client.\n",
                "> **Simuliert.** Dies ist eine Probe, keine Kundenarbeit.\n",
            ));
        }
        blocks.push(match self.passed {
            true => say(
                "**Verification passed.** What it did not check is marked below.\n",
                "**Die Prüfung ist bestanden.** Was sie nicht geprüft hat, ist unten vermerkt.\n",
            ),
            false => say("**Verification failed.**\n", "**Die Prüfung ist nicht bestanden.**\n"),
        });
        if self.base_is_broken {
            blocks.push(say(
                "> The base branch does not build. So nothing was run on it, and \"before\" below proves nothing.\n",
                "> Die Basis lässt sich nicht bauen. Auf ihr wurde nichts ausgeführt, \"vorher\" belegt unten also nichts.\n",
            ));
        }
        let Self { commit, base, changed_files, .. } = self;
        blocks.push(language.pick(
            format!("Nachtwerk made the commit {commit} on {base}, and ran everything below on it itself. Changed files: {changed_files}."),
            format!("Nachtwerk hat den Commit {commit} auf {base} erstellt und alles Folgende selbst darauf ausgeführt. Geänderte Dateien: {changed_files}."),
        ));
        blocks.extend(self.spec.iter().map(|digest| {
            format!("\n{} {} (`{}`)", say("Spec:", "Spezifikation:"), code(&self.title), digest.short())
        }));
        // What needs a second look comes before the table, which may be cut.
        let mut section = |heading: String, lines: Vec<String>| {
            blocks.extend((!lines.is_empty()).then(|| format!("\n## {heading}\n")).into_iter().chain(lines));
        };
        let review = |review: &Review| {
            let verdict = if review.verdict == Verdict::Approved {
                say("Approved", "Freigegeben")
            } else {
                say("Changes requested", "Änderungen verlangt")
            };
            let said = [vec![review.summary.clone()], review.findings.clone()].concat().join("\n");
            format!(
                "{verdict}. {}\n\n{}",
                say("This is an opinion, not evidence.", "Das ist eine Einschätzung, kein Nachweis."),
                fenced(&clip(&said, 4000))
            )
        };
        section("Review".into(), self.reviews.iter().map(review).collect());
        let none = (self.passed && self.checks.is_empty()).then(|| {
            say(
                "**The project's own tests were not run:** no check is set up.",
                "**Die Tests des Projekts wurden nicht ausgeführt:** Es ist keine Prüfung eingerichtet.",
            )
        });
        section(
            say("Checks", "Prüfungen"),
            self.checks.iter().map(|check| language.check(check)).chain(none).collect(),
        );
        let manifests = self.manifests.iter().map(|path| {
            format!(
                "- {}: {}",
                code(path),
                say("dependencies may have changed", "Abhängigkeiten können sich geändert haben")
            )
        });
        let changes: Vec<_> = self.changes.iter().map(|change| language.change(change)).chain(manifests).collect();
        let changes = (!changes.is_empty()).then(|| some_of(changes.into_iter(), "\n"));
        section(say("Worth a second look", "Bitte genauer ansehen"), changes.into_iter().collect());
        let head = say(
            "A holdout is a test that was written before the build and hidden from the builder. The builder's own tests are *red* if they were seen to fail without the new code, and *unproven* if they could not run without it.\n\n| Id | Criterion | Kind | Tasks | Own tests | Holdout | Review |",
            "Ein Holdout ist ein Test, der vor der Umsetzung geschrieben und vor ihr verborgen wurde. Eigene Tests sind *rot*, wenn sie ohne den neuen Code fehlschlugen, und *unbelegt*, wenn sie ohne ihn nicht laufen konnten.\n\n| Id | Kriterium | Art | Aufgaben | Eigene Tests | Holdout | Review |",
        );
        let row = |row: &Row| {
            format!("| {} | {} | {} |", code(&row.evidence.id), code(&row.text), language.cells(row, code).join(" | "))
        };
        let head = self.criteria.first().map(|_| head + "\n|---|---|---|---|---|---|---|");
        section(say("Criteria", "Kriterien"), head.into_iter().chain(self.criteria.iter().map(row)).collect());
        let named = self
            .criteria
            .iter()
            .map(|row| (code(&row.evidence.id), &row.evidence.tests))
            .chain([(say("Other", "Weitere"), &self.other_tests)]);
        let listed = |(name, tests): (String, &Vec<OwnTest>)| {
            format!("- {name} ({}): {}", language.tests(tests), some_of(tests.iter().map(|test| code(&test.id)), ", "))
        };
        section(say("New tests", "Neue Tests"), named.filter(|(_, tests)| !tests.is_empty()).map(listed).collect());
        section(say("Notes", "Anmerkungen"), self.notes.iter().map(|note| fenced(&clip(note, 4000))).collect());

        // Cut between blocks, so that no code mark is left open.
        let mut body = String::new();
        for block in blocks {
            if body.len() + block.len() > MAX_BODY {
                return format!(
                    "{body}\n{} `nachtwerk show {} --json`\n",
                    say("The rest does not fit here:", "Der Rest passt nicht hierher:"),
                    self.feature
                );
            }
            body += &(block + "\n");
        }
        body
    }
}
