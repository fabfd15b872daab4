//! The dashboard in a real browser.

use serde_json::json;

use crate::browser::Browser;
use crate::script::*;
use crate::world::{SPEC, World, has, lacks};

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

fn node(name: &str, state: &str) -> String {
    format!("//div[contains(@class, 'node')][div/strong[starts-with(., '{name}')]][div/div/span[. = '{state}']]")
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs chromium and its driver; tests/run installs them"]
async fn an_operator_submits_watches_and_answers_without_reloading() {
    let mut world = World::new();
    let ask = call("escalate", json!({ "question": "Which tone?", "options": ["Formal", "Casual"] }));
    let provider = world.model(vec![rule("Answer: Formal\nand short", [implement(), done()]), rule("", [ask])]).await;
    provider.change(|model| model.hold = Some(String::new()));
    world.project(&[BUILDER, DELIVERY].concat(), "checks = ['true']");
    let mut daemon = world.start("daemon");
    let browser = Browser::open(&world, &daemon.link()).await;

    browser.click("//a[. = 'Submit a spec']").await;
    browser.write("//input[@name = 'name']", "hello").await;
    browser.write("//textarea", SPEC).await;
    browser.click("//input[@name = 'now']").await;
    browser.click("//button[. = 'Queue it']").await;
    browser.click("//a[. = 'Graph']").await;
    browser.find(&node("build", "running")).await;
    browser.evaluate("window.stays = true").await;

    provider.change(|model| model.hold = None);
    browser.find(&node("build", "asking")).await;
    browser.write("//article[contains(., 'Which tone?')]//textarea", "and ").await;
    // What is typed outlasts a change of the page.
    world.ok("prioritise p-hello 7");
    browser.evaluate("refresh()").await;
    browser.find("//input[@name = 'priority'][@value = '7']").await;
    browser.press(&format!("short{TAB}{ENTER}")).await;
    browser.find(&node("out", "done")).await;
    assert_eq!(browser.evaluate("window.stays").await, true);
    has(&world.show("p-hello")["escalations"][0]["answer"]["by"], "browser#");

    browser.click("//button[. = 'Sign out']").await;
    browser.find("//h1[. = 'Sign in']").await;
    lacks(world.ok("token list").out, "browser#");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs chromium and its driver; tests/run installs them"]
async fn hostile_text_stays_text_on_every_page() {
    const HOSTILE: &str = "<img id=hostile src=x onerror=alert(1)> [a](javascript:alert(1)) ![b](/assets/moon.svg)";
    let mut world = World::new();
    let build = [shell(&format!("echo '{HOSTILE}' | tee '<b id=hostile>'")), submit(json!({ "note": HOSTILE }))];
    let ask = call("escalate", json!({ "question": HOSTILE, "options": [HOSTILE, "Other"] }));
    let _provider = world.model(vec![rule("node build", build), rule("", [ask])]).await;
    let asker =
        "ask = { kind = 'agent', role = 'reviewer', prompt = 'p.md', takes = ['build.note'], gives = ['review'] }";
    world.project(&(BUILDER.replace("'build_result'", "'build_result', 'note'") + asker), "");
    world.write(
        "hello.md",
        format!("# {HOSTILE}\n\n<script id=hostile></script>\n\n## Acceptance criteria\n\n- AC-1: {HOSTILE}\n"),
    );
    assert_eq!(world.night()["status"], "escalated");
    let mut daemon = world.start("daemon");
    let link = daemon.link();
    let (browser, url) = (Browser::open(&world, &link).await, link.split("/signin").next().unwrap());

    let own = ["", "/graph", "/timeline", "/artifacts", "/diff", "/steps/1", "/steps/2"]
        .map(|it| format!("/features/p-hello{it}"));
    for path in own.iter().map(String::as_str).chain(["/", "/features"]) {
        browser.visit(&format!("{url}{path}")).await;
        has(browser.evaluate("document.querySelector('main').textContent").await, "<img id=hostile src=x");
        assert_eq!(
            browser.evaluate("document.querySelectorAll('#hostile, main img, [href^=javascript]').length").await,
            0,
            "{path}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs chromium and its driver; tests/run installs them"]
async fn the_demo_shows_its_night_live_and_takes_the_answer() {
    let world = World::new();
    let mut demo = world.start("demo --dir demo --serve 127.0.0.1:0");
    let browser = Browser::open(&world, &demo.link()).await;
    browser.click("//article[contains(., 'Billable time')]//button[contains(., 'recommended')]").await;
    browser.find("//li[contains(., 'Billable time')][contains(., 'running')][contains(., 'simulated')]").await;
    browser.find("//li[contains(., 'Count the entries')][contains(., 'Pull request')]").await;
}
