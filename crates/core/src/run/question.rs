//! Turns a stopped node into one question with options. The first option is the recommended one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Choice, Stop};
use crate::graph::{Kind, Node};
use crate::text::clip;
use crate::words;

words! {
    /// Whose problem it is.
    #[derive(JsonSchema)]
    Problem {
        Spec = "spec",
        Code = "code",
        Budget = "budget",
        Environment = "environment",
        Approval = "approval",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Question {
    pub node: String,
    pub problem: Problem,
    pub text: String,
    /// What was tried, or the last real error.
    pub detail: String,
    pub options: Vec<Offer>,
    /// The node has seen a holdout, so only [`Question::public`] may leave the machine.
    pub private: bool,
    /// It is about money, the machine or one of the operator's hooks, so a client neither reads nor answers it.
    pub is_operators: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Offer {
    pub label: String,
    pub choice: Choice,
    /// What the agent is told if this is chosen.
    pub text: String,
}

fn offer(choice: Choice, label: &str) -> Offer {
    Offer { label: label.to_owned(), choice, text: String::new() }
}

impl Question {
    /// `subject` is what an approval is about.
    pub(super) fn new(node: &Node, stop: &Stop, subject: &str) -> Self {
        let name = &node.name;
        let listed;
        let retry = |label| vec![offer(Choice::Retry, label)];
        let (problem, text, detail, mut options) = match stop {
            Stop::Blocked { question, options } => {
                let offers =
                    options.iter().map(|option| Offer { text: option.clone(), ..offer(Choice::Retry, option) });
                let offers = if options.is_empty() { retry("Go on with your answer") } else { offers.collect() };
                (Problem::Spec, question.clone(), "", offers)
            }
            Stop::Exhausted { rounds, last } => {
                let text = format!("`{name}` has not met its goal after round {rounds}. Should it go on?");
                (Problem::Code, text, last.as_str(), retry("One more round; a hint from you helps"))
            }
            Stop::Stalled { rounds, last } => {
                let text =
                    format!("Round {rounds} of `{name}` changed nothing, and its goal is not met. Should it go on?");
                (Problem::Code, text, last.as_str(), retry("One more round; a hint from you helps"))
            }
            Stop::Permission { call, reason, .. } => {
                let text = format!("May `{name}` make this tool call? {reason}");
                (Problem::Approval, text, call.as_str(), vec![offer(Choice::Approve, "Approve")])
            }
            Stop::Failed(why) if matches!(node.kind, Kind::Deploy { .. }) => {
                let text =
                    format!("The deployment command `{name}` failed. Look at what is live now. Should it run again?");
                (Problem::Environment, text, why.as_str(), retry("Run it again"))
            }
            Stop::Failed(why) => {
                (Problem::Code, format!("`{name}` failed. Should it run again?"), why.as_str(), retry("Run it again"))
            }
            Stop::Limit(why) => {
                let text = format!("`{name}` stopped before it had a result. Should it go on?");
                (Problem::Budget, text, why.as_str(), retry("Another attempt, with fresh limits"))
            }
            Stop::Budget(why) => {
                let text = "The feature's budget is spent. Should it get more?".to_owned();
                (Problem::Budget, text, why.as_str(), retry("Grant the same budget again"))
            }
            Stop::Environment(why) => {
                let text = format!("`{name}` cannot work in its surroundings. Can you mend this?");
                (Problem::Environment, text, why.as_str(), retry("It is mended; try again"))
            }
            Stop::BrokenBase(why) => {
                let text =
                    "The base branch does not build. Is this spec the repair? If not, cancel, mend base, and retry.";
                (Problem::Environment, text.to_owned(), why.as_str(), retry("It is, or the cause is mended; go on"))
            }
            Stop::Undeclared(changes) => {
                listed = changes.iter().map(|change| format!("{change}\n")).collect::<String>();
                let text = "The build passes, but changes old tests or protected paths that the plan does not name. Is that right?";
                (Problem::Approval, text.to_owned(), listed.as_str(), vec![offer(Choice::Approve, "Approve")])
            }
            Stop::Approval => {
                let Kind::Approval { question, .. } = &node.kind else {
                    unreachable!("only an approval node asks for one")
                };
                (Problem::Approval, question.clone(), subject, vec![offer(Choice::Approve, "Approve")])
            }
        };
        options.push(match problem {
            Problem::Approval => offer(Choice::Reject, "Reject"),
            _ => offer(Choice::Cancel, "Cancel the feature"),
        });
        Self {
            node: name.clone(),
            problem,
            text,
            // Nobody can approve what they were not shown.
            detail: if problem == Problem::Approval { detail.to_owned() } else { clip(detail, 1500) },
            options,
            private: node.private,
            is_operators: matches!(stop, Stop::Permission { .. })
                || matches!(problem, Problem::Budget | Problem::Environment),
        }
    }

    pub(super) fn about_spec(changes: &str) -> Self {
        let options = vec![
            offer(Choice::Retry, "Start again with the new spec"),
            offer(Choice::Approve, "Finish it as it was queued"),
            offer(Choice::Cancel, "Cancel the feature"),
        ];
        let text = "The spec has changed since it was queued. Which one should be built?".to_owned();
        Self::about_run("spec", Problem::Spec, text, clip(changes, 6000), options)
    }

    pub(super) fn about_repair(why: &str) -> Self {
        let options = vec![
            offer(Choice::Retry, "One more round; a hint from you helps"),
            offer(Choice::Cancel, "Leave the pull request to people"),
        ];
        let text = "The pull request still needs work after its repairs. Should it get another?".to_owned();
        Self::about_run("repair", Problem::Code, text, clip(why, 1500), options)
    }

    fn about_run(node: &str, problem: Problem, text: String, detail: String, options: Vec<Offer>) -> Self {
        Self { node: node.into(), problem, text, detail, options, private: false, is_operators: false }
    }

    pub fn for_client(&self) -> Question {
        let waits =
            Self { text: "It waits for its operator.".into(), detail: String::new(), options: vec![], ..self.clone() };
        if self.is_operators || self.private { waits } else { self.clone() }
    }

    /// The question as a notification or a status line may show it.
    pub fn public(&self) -> Question {
        if !self.private {
            return self.clone();
        }
        let text = format!("`{}` has a question. It has seen holdouts, so only `nachtwerk show` prints it.", self.node);
        Self { text, detail: String::new(), options: vec![], ..self.clone() }
    }
}
