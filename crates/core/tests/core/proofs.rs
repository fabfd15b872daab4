//! Each proof refuses what it must, at the right line, and lets its near neighbour through.

use crate::{check, text};

const BUILD: &str = "build = { kind = 'command', run = 'x', gives = ['build_result'] }\n";
const EXAM: &str = "exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', gives = ['holdout', 'note'] }\n";
const ACCEPT: &str = "accept = { kind = 'verify', takes = ['build.build_result'] }\n";

/// Each fault as its proof and the text that it points at.
fn faults(text: &str) -> Vec<(u8, &str)> {
    check(text)
        .err()
        .unwrap_or_default()
        .iter()
        .map(|fault| (fault.proof, text[fault.at.clone()].trim_matches('\'')))
        .collect()
}

#[track_caller]
fn expect(nodes: &[&str], expected: &[(u8, &str)]) {
    assert_eq!(faults(&text(&nodes.concat())), expected);
}

#[test]
fn one_check_reports_every_mistake_of_form() {
    let nodes = "
        a = { kind = 'agnet' }
        b = { kind = 'command', run = 'x', givs = ['note'], timeout = 'soon', after = ['a', 'nobody'] }
        c = { kind = 'agent', role = 'r', prompt = 'gone.md', takes = ['b.note'], when = 'b.approved', gives = ['poem'] }
        d = { kind = 'loop', body = ['b'], until = ['b.passed'] }
        last = { kind = 'command', run = 'x', gives = ['test_report'], takes = ['last.c.note', 'note'] }";
    let found = [
        "agnet",
        "givs",
        "soon",
        "nobody",
        "gone.md",
        "b.note",
        "b.approved",
        "poem",
        "d",
        "last",
        "test_report",
        "last.c.note",
        "note",
    ];
    expect(&[nodes], &found.map(|at| (1, at)));
    assert_eq!(check(&text(nodes)).unwrap_err()[0].fix, "did you mean `agent`?");
}

#[test]
fn repetition_needs_a_loop_and_last() {
    let pair = |edge: &str| {
        format!(
            "a = {{ kind = 'command', run = 'x', takes = ['{edge}'], gives = ['note'] }}
         b = {{ kind = 'command', run = 'x', takes = ['a.note'], gives = ['note'] }}\n"
        )
    };
    let around = "l = { kind = 'loop', body = ['a', 'b'], until = ['b.passed'], max_rounds = 2 }";
    expect(&[&pair("b.note"), around], &[(1, "b.note")]);
    expect(&[&pair("last.b.note")], &[(1, "last.b.note")]);
    expect(&[&pair("last.b.note"), around], &[]);
    expect(&[&pair("last.b.note"), &around.replace("2", "0")], &[(1, "0")]);
}

#[test]
fn a_path_out_of_a_loop_and_back_in_is_a_cycle() {
    let nodes = "
        l = { kind = 'loop', body = ['a', 'c'], until = ['c.passed'], max_rounds = 2 }
        a = { kind = 'command', run = 'x' }
        b = { kind = 'command', run = 'x', after = ['a'] }
        c = { kind = 'command', run = 'x', after = ['b'] }";
    expect(&[nodes], &[(1, "a")]);
}

#[test]
fn nothing_from_a_holdout_reaches_a_builder_except_a_test_report() {
    let builder = |takes: &str| {
        format!("fix = {{ kind = 'command', run = 'x', takes = ['{takes}'], gives = ['build_result'] }}\n")
    };
    let relay = "relay = { kind = 'command', run = 'x', takes = ['exam.note'], gives = ['review'] }\n";
    let accept = "accept = { kind = 'verify', takes = ['build.build_result', 'exam.holdout'] }\n";
    for leak in ["exam.holdout", "exam.note", "exam.note?", "relay.review"] {
        expect(&[EXAM, relay, &builder(leak)], &[(2, leak)]);
    }
    expect(&[EXAM, BUILD, accept, &builder("accept.test_report")], &[]);
    let as_input = text(&builder("holdout")).replace("[\"spec\"]", "[\"holdout\"]");
    assert_eq!(faults(&as_input), [(2, "holdout")]);
}

#[test]
fn nothing_from_a_holdout_comes_round_again_or_is_published() {
    let nodes = "
        l = { kind = 'loop', body = ['build', 'judge'], until = ['judge.approved'], max_rounds = 2 }
        build = { kind = 'command', run = 'x', takes = ['last.judge.review'], gives = ['build_result'] }
        judge = { kind = 'command', run = 'x', takes = ['exam.holdout', 'build.build_result'], gives = ['review'] }
        out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report', 'judge.review'] }\n";
    expect(&[nodes, EXAM, ACCEPT], &[(2, "last.judge.review"), (2, "judge.review")]);
}

#[test]
fn a_judge_cannot_build() {
    for role in ["reviewer", "examiner"] {
        expect(
            &[&format!("a = {{ kind = 'agent', role = '{role}', prompt = 'p.md', gives = ['build_result'] }}")],
            &[(2, "build_result")],
        );
    }
}

#[test]
fn a_holdouts_first_author_knows_no_build() {
    let author =
        |takes: &str| format!("late = {{ kind = 'command', run = 'x', takes = [{takes}], gives = ['holdout'] }}\n");
    expect(&[BUILD, &author("'build.build_result'")], &[(3, "build.build_result")]);
    expect(&[BUILD, ACCEPT, &author("'accept.test_report'")], &[(3, "accept.test_report")]);
    expect(&[BUILD, EXAM, &author("'exam.holdout', 'build.build_result'")], &[]);
}

#[test]
fn a_loop_does_not_end_on_its_builders_or_a_subagents_word() {
    let around = |until: &str| {
        format!("l = {{ kind = 'loop', body = ['build', 'accept'], until = [{until}], max_rounds = 2 }}\n")
    };
    let helper =
        "a = { kind = 'agent', role = 'r', prompt = 'p.md' }\nsub = { kind = 'subagent', of = 'a', prompt = 'p.md' }";
    expect(&[BUILD, ACCEPT, &around("'build.passed'")], &[(4, "build.passed")]);
    expect(&[BUILD, ACCEPT, &around("'accept.passed', 'sub.done'"), helper], &[(4, "sub.done")]);
    expect(&[BUILD, ACCEPT, &around("'build.passed', 'accept.passed'")], &[]);
    expect(
        &[BUILD, helper, "\n", &around("'build.passed', 'a.done'").replace("'accept'", "'a'")],
        &[(4, "build.passed")],
    );
}

#[test]
fn only_a_verified_build_is_delivered() {
    let deliver = |rest: &str| format!("out = {{ kind = 'deliver', takes = ['build.build_result']{rest} }}\n");
    let routes = "alarm = { kind = 'command', run = 'x', when = 'accept.failed' }\n";
    let unverified = [(5, "build.build_result")];
    expect(&[BUILD, &deliver("")], &unverified);
    expect(&[BUILD, ACCEPT, &deliver("")], &unverified);
    expect(&[BUILD, ACCEPT, routes, &deliver(", after = ['accept']")], &unverified);
    expect(&[BUILD, ACCEPT, &deliver(", when = ['accept.passed', 'build.passed']")], &unverified);
    expect(&[BUILD, ACCEPT, &deliver(", after = ['accept']")], &[]);
    expect(&[BUILD, ACCEPT, routes, &deliver(", when = 'accept.passed'")], &[]);
    let afterwards = "
        tidy = { kind = 'command', run = 'x', when = 'accept.passed', takes = ['build.build_result'], gives = ['build_result'] }
        out = { kind = 'deliver', takes = ['tidy.build_result'] }";
    expect(&[BUILD, ACCEPT, afterwards], &[(5, "tidy.build_result")]);
}

#[test]
fn a_builder_cannot_start_from_two_unrelated_builds() {
    let other = |takes: &str| {
        format!("other = {{ kind = 'command', run = 'x', takes = [{takes}], gives = ['build_result'] }}\n")
    };
    let join = "join = { kind = 'command', run = 'x', takes = ['build.build_result', 'other.build_result'], gives = ['build_result'] }";
    expect(&[BUILD, &other(""), join], &[(1, "other.build_result")]);
    expect(&[BUILD, &other("").replace("takes", "after = ['build'], takes"), join], &[(1, "other.build_result")]);
    let branch = |name: &str| {
        format!("{name} = {{ kind = 'command', run = 'x', when = 'build.{name}', gives = ['build_result'] }}\n")
    };
    let either = "join = { kind = 'command', run = 'x', takes = ['passed.build_result?', 'failed.build_result?'], gives = ['build_result'] }";
    expect(&[BUILD, &branch("passed"), &branch("failed"), either], &[]);
    expect(
        &[BUILD, &branch("passed"), &branch("failed").replace("build.failed", "build.passed"), either],
        &[(1, "failed.build_result?")],
    );
    expect(&[BUILD, &other("'build.build_result'"), join], &[]);
}
