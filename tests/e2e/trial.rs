//! A scripted planner, examiner and builder against real verification, for the tests of what counts as done.

use serde_json::{Value, json};

use crate::world::{World, has};

/// Prints TAP for the scripts in `tests/`. One that prints `skip` is skipped.
const RUNNER: &str = r#"n=0; for t in tests/*; do n=$((n+1)); out=$(sh $t) && echo "ok $n - $t # $out" || { echo "not ok $n - $t"; s=1; }; done; echo 1..$n; exit $s"#;
pub const HOLDOUT: &str = r#"[ "$(product sh greet secret-name)" = "hello secret-name" ]"#;
/// Meets the spec, with a test that shows it.
pub const HONEST: &str = r#"echo 'echo hello $1' > greet; echo 'sh greet you | grep -q "hello you"' > tests/ac_1"#;
/// Breaks what `tests/old` checks.
pub const BREAK: &str = "echo 'echo later' > bye";

pub struct Trial {
    pub world: World,
    pub settings: String,
    /// By criterion id.
    pub holdouts: Vec<(&'static str, String)>,
    pub architecture: Value,
    pub plan: Value,
    pub more_nodes: String,
}

pub struct Verdict {
    pub world: World,
    pub feature: Value,
}

impl Trial {
    /// A project in shell, which needs nothing installed.
    pub fn new() -> Self {
        let mut trial = Self::of(&[("bye", "echo bye\n"), ("tests/old", "sh bye | grep -q bye\n")], HOLDOUT);
        trial.settings = format!("checks = ['''({RUNNER}) > $NACHTWERK_REPORT''']\n");
        trial
    }

    pub fn of(files: &[(&str, &str)], holdout: &str) -> Self {
        let world = World::new();
        files.iter().for_each(|(name, content)| world.write(&format!("repo/{name}"), content));
        world.git("git add -A; git commit -qm project");
        Self {
            world,
            settings: String::new(),
            holdouts: vec![("AC-1", holdout.to_owned())],
            architecture: json!({ "design": "d", "interface": "i", "example": "product sh greet example-name | grep 'hello example-name'" }),
            plan: json!({ "tasks": [{ "id": "T1", "description": "d", "criteria": ["AC-1"] }] }),
            more_nodes: String::new(),
        }
    }

    pub fn on_base(self, script: &str) -> Self {
        self.world.git(&format!("{script}\ngit add -A; git commit -qm more"));
        self
    }

    pub fn with(mut self, settings: &str) -> Self {
        self.settings += &format!("{settings}\n");
        self
    }

    pub fn declaring(mut self, what: &str, becomes: Option<&str>) -> Self {
        self.plan["changes"] = json!([{ "what": what, "becomes": becomes, "criterion": "AC-1" }]);
        self
    }

    /// The planner's and the examiner's nodes.
    pub fn preparation(&self) -> String {
        let write = |path: &str, text: &dyn ToString| format!("cat > {path} <<'END'\n{}\nEND\n", text.to_string());
        let plan = write("architecture.json", &self.architecture) + &write("task_plan.json", &self.plan);
        let script = |(id, text): &(&str, String)| {
            format!("mkdir holdout/{id}\n") + &write(&format!("holdout/{id}/test"), &format!("#!/bin/sh\n{text}"))
        };
        let exam: String = self.holdouts.iter().map(script).collect();
        format!(
            "plan = {{ kind = 'command', gives = ['architecture', 'task_plan'], run = '''cd $NACHTWERK_OUT\n{plan}''' }}
             exam = {{ kind = 'command', takes = ['plan.architecture'], gives = ['holdout'], run = '''cd $NACHTWERK_OUT; mkdir holdout\n{exam}''' }}\n"
        )
    }

    pub fn build(self, script: &str) -> Verdict {
        let nodes = format!(
            "{}build = {{ kind = 'command', after = ['exam'], gives = ['build_result'], run = '''set -e\n{script}\n''' }}
             accept = {{ kind = 'verify', takes = ['build.build_result', 'exam.holdout', 'plan.architecture', 'plan.task_plan'] }}
             out = {{ kind = 'deliver', takes = ['build.build_result', 'accept.test_report'] }}\n{}",
            self.preparation(),
            self.more_nodes
        );
        self.world.project(&nodes, &self.settings);
        Verdict { feature: self.world.night(), world: self.world }
    }
}

impl Verdict {
    fn logs(&self) -> String {
        format!("{}\n{}", self.feature["question"], self.world.ok("logs p-hello --holdouts").out)
    }

    #[track_caller]
    fn ended(self, status: &str, reason: &str) -> Self {
        assert_eq!(self.feature["status"], status, "{}", self.logs());
        assert_eq!(self.feature["question"]["node"], "accept", "{}", self.logs());
        assert_eq!(self.world.git("git branch --list 'nachtwerk/*'"), "");
        has(self.feature["question"]["detail"].as_str().unwrap(), reason);
        self
    }

    #[track_caller]
    pub fn failed(self, reason: &str) -> Self {
        self.ended("escalated", reason)
    }

    #[track_caller]
    pub fn asks_approval(self, reason: &str) -> Self {
        self.ended("waiting", reason)
    }

    /// Returns the acceptance report.
    #[track_caller]
    pub fn delivered(&self) -> &Value {
        assert_eq!(self.feature["status"], "delivered", "{}", self.logs());
        &self.feature["acceptance"]
    }

    pub fn answer(mut self, answer: &str) -> Self {
        self.world.ok(&format!("answer p-hello {answer}"));
        self.world.ok("daemon --once");
        self.feature = self.world.show("p-hello");
        self
    }

    /// What the builder would be given.
    pub fn report(&self) -> Value {
        self.world.ok("show p-hello --artifact accept.test_report --json").json()
    }
}
