use nachtwerk_formats::report::{self, Status};
use proptest::prelude::*;

#[test]
fn a_hash_in_a_tap_name_is_no_directive() {
    let tap = "TAP version 14\n{\"Action\":\"x\"}\nnot ok 1 - opens /a#todo-list\n\x1b[32mok\x1b[0m 2 - Foo#bar \\# 2 # SKIP later\nok 3 - c # time=3ms\nok\n1..4";
    let read: Vec<_> =
        report::tests(tap.as_bytes()).unwrap().0.into_iter().map(|test| (test.id, test.status)).collect();
    let expected = [
        ("opens /a#todo-list", Status::Failed),
        ("Foo#bar # 2", Status::Skipped),
        ("c", Status::Passed),
        ("", Status::Passed),
    ];
    assert_eq!(read, expected.map(|(id, status)| (id.to_owned(), status)));
}

#[test]
fn a_long_suite_name_is_not_copied_into_every_test() {
    let xml = format!("<testsuite name='{}'><testcase name='last'/></testsuite>", "x".repeat(100_000));
    let id = report::tests(xml.as_bytes()).unwrap().0.remove(0).id;
    assert!(id.len() <= 500 && id.ends_with("x > last"));
}

#[test]
fn diagnostics_are_found_as_compilers_and_linters_print_them() {
    let output = "src/a.ts(3,7): error TS1\nerror[E1]: bad\n  --> src/b.rs:4:1\n.ci/run:5:1: c\n/usr/lib/d.py:6: not ours\nc.mul(2,3) at 10:30: done";
    let found: Vec<_> = report::diagnostics(output, "/project").iter().map(ToString::to_string).collect();
    assert_eq!(found, ["src/a.ts:3: error TS1", "src/b.rs:4: error[E1]: bad", ".ci/run:5: c"]);
}

#[test]
fn a_scanner_that_did_not_finish_has_found_nothing_out() {
    let log = br#"{"runs": [{"results": [{}], "invocations": [{"executionSuccessful": false}]}]}"#;
    assert!(report::sarif(log, "/project").unwrap_err().to_string().contains("did not finish"));
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn no_text_is_green_with_a_failing_exit_or_breaks_a_reader(
        text in "(<testsuite>|</testsuite>|<testcase name='ä'/?>|</testcase>|<failure/>|&x;|ok 1|not ok|1\\.\\.1|\n|  |---|\\.\\.\\.|#|\\{\"Action\":\"pass\"\\}|SF:a|DA:1,1|end_of_record){0,20}",
    ) {
        let _ = (report::coverage(text.as_bytes(), "/"), report::sarif(text.as_bytes(), "/"), report::diagnostics(&text, "/"));
        prop_assert!(!report::tests(text.as_bytes()).is_ok_and(|tests| tests.is_green(1)));
    }
}
