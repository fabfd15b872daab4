//! Checks and holdouts: the only evidence there is.

use serde_json::Value;

use crate::script::*;
use crate::world::{World, has, lacks};

/// A builder's script against a holdout's, in the project `p`.
fn judge(holdout: &str, build: &str, settings: &str) -> (World, Value) {
    let world = World::new();
    let nodes = format!(
        r#"exam = {{ kind = 'command', gives = ['holdout'], run = '''
cd $NACHTWERK_OUT; mkdir -p holdout/AC-1 holdout/lib; echo name=secret-name > holdout/lib/shared
cat > holdout/AC-1/test <<'END'
#!/bin/sh
. holdout/lib/shared
{holdout}
END''' }}
        build = {{ kind = 'command', after = ['exam'], gives = ['build_result'], run = '''{build}''' }}
        {}"#,
        DELIVERY.replacen("']", "', 'exam.holdout']", 1)
    );
    world.project(&nodes, settings);
    let feature = world.night();
    (world, feature)
}

const GREETS: &str = r#"[ "$(product sh greet $name)" = "hello $name" ]"#;
const HONEST: &str = "echo 'echo hello $1' > greet ";

#[tokio::test(flavor = "multi_thread")]
async fn a_holdout_must_be_red_on_base_and_on_a_null_product() {
    let mut world = World::new();
    let attempts = [
        "exit 1",
        "product sh greet you",
        "product sh greet you | grep hello",
        r#"[ "$(product sh greet you)" = "hello you" ]"#,
    ];
    let provider = world.model(vec![rule("", attempts.map(holdout))]).await;
    world.run("exam = { kind = 'agent', role = 'examiner', prompt = 'p.md', gives = ['holdout'] }", &[]).exits(0);
    let refusals = results(&provider, "");
    assert_eq!(refusals.len(), 3);
    has(&refusals[0], "never calls the product");
    has(&refusals[1], "observes nothing");
    has(&refusals[2], "passes on base");
    has(&refusals[2], "output:\nhello");
}

#[test]
fn a_command_meets_the_same_red_proof() {
    let (world, feature) = judge("product true", HONEST, "");
    has(&feature["question"]["detail"], "observes nothing");
    lacks(world.ok("status --json").out, "observes nothing");
}

#[test]
fn product_relays_streams_and_exit_code_and_each_sandbox_keeps_its_files() {
    let holdout = r#"set -e
        [ "$(seq 200000 | product cat | cksum)" = "$(seq 200000 | cksum)" ]
        [ "$(product sh -c 'echo oops >&2; exit 7' 2>&1 >/dev/null || echo $?)" = "$(printf 'oops\n7')" ]
        product sh -c 'echo kept > /tmp/state; sleep 1000 &'
        [ "$(product cat /tmp/state)" = kept ]
        [ ! -e /tmp/state ] && [ ! -e greet ] && [ -e ~/tool ] || exit 1
        product sh -c '! ls holdout && ! ls ~/tool && ! ls from-check && ! printenv PRODUCT_URL && test -p /dev/stdin' < holdout/lib/shared
        [ "$(product sh built $name)" = "hello $name" ]"#;
    let (world, feature) = judge(
        holdout,
        HONEST,
        "build = 'cp greet built'\nchecks = ['test -e built; touch from-check']\nholdout_setup = 'touch ~/tool'",
    );
    assert_eq!(feature["status"], "delivered", "{}", world.ok("logs p-hello --holdouts").out);
    assert_eq!(feature["criteria"][0]["result"], "passed");
}

#[test]
fn a_failed_holdout_yields_its_criterion_and_one_word() {
    for (product, word) in
        [("echo $1; echo $1 >&2", "wrong_result"), ("kill -SEGV $$", "crash"), ("sleep 1000", "timeout")]
    {
        let (world, feature) = judge(GREETS, &format!("echo '{product}' > greet"), "holdout_timeout = '3s'");
        assert_eq!(feature["question"]["detail"], format!("AC-1: {word}"));
        lacks(world.ok("show p-hello --artifact accept.test_report").out, "secret-name");
        assert_eq!(world.git("git branch"), "* main");
    }
}

#[test]
fn checks_run_on_the_commit_and_not_on_what_its_builder_left() {
    let build = format!("{HONEST}; echo helper > .gitignore; touch helper ~/helper /tmp/helper");
    let (world, feature) =
        judge(GREETS, &build, "checks = ['ls helper ~/helper /tmp/helper | grep helper || exit 4', 'true']");
    let report = world.ok("show p-hello --artifact accept.test_report --json").json();
    assert_eq!((&report["checks"][0]["exit_code"], &report["checks"][1]["exit_code"]), (&4.into(), &0.into()));
    has(&report["checks"][0]["output"], "No such file");
    assert_eq!(
        (feature["status"].as_str(), feature["criteria"][0]["result"].as_str()),
        (Some("escalated"), Some("not_run"))
    );
}

#[test]
#[ignore = "needs curl and python3; tests/run installs them"]
fn product_url_leads_to_the_products_server() {
    let (holdout, serve) =
        (r#"[ "$(curl -sf $PRODUCT_URL/page)" = new ]"#, "serve = 'test ! -e broken && python3 -m http.server $PORT'");
    assert_eq!(judge(holdout, "echo new > page", serve).1["status"], "delivered");
    assert_eq!(judge(holdout, "echo new > page; touch broken", serve).1["criteria"][0]["result"], "crash");
    has(&judge("curl -sf $PRODUCT_URL/page", "true", serve).1["question"]["detail"], "observes nothing");
}
