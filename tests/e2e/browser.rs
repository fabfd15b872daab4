//! Headless Chromium, driven through WebDriver. Looking for an element waits until it is there.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, getuid, kill_process_group};
use serde_json::{Value, json};

use crate::client::http;
use crate::world::World;

pub struct Browser {
    driver: Child,
    url: String,
    _home: tempfile::TempDir,
}

impl Browser {
    /// Signs in with the link.
    pub async fn open(world: &World, url: &str) -> Self {
        let (home, mut command) = (tempfile::tempdir().unwrap(), world.sealed("chromedriver"));
        command
            .arg("--port=0")
            .env("TMPDIR", home.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0);
        let mut browser = Self { driver: command.spawn().unwrap(), url: String::new(), _home: home };
        let mut lines = BufReader::new(browser.driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines.find_map(|line| Some(line.split_once("successfully on port ")?.1.replace('.', ""))).unwrap();
        let mut flags =
            vec!["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"];
        // It then asks nothing of any other host.
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        flags.extend(getuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "timeouts": { "implicit": 60_000 }, "goog:chromeOptions": { "args": flags } });
        browser.url = format!("http://127.0.0.1:{port}/session");
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.visit(url).await;
        browser.click("//button[. = 'Sign in']").await;
        browser.find("//nav").await;
        browser
    }

    async fn try_call(&self, path: &str, body: &Value) -> Value {
        let response = http().post(format!("{}{path}", self.url)).json(body).send().await.unwrap();
        response.json::<Value>().await.unwrap()["value"].take()
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let value = self.try_call(path, &body).await;
        assert!(value["error"].is_null(), "{body}: {}", value["message"]);
        value
    }

    pub async fn visit(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await;
    }

    pub async fn find(&self, xpath: &str) -> String {
        let element = self.call("/element", json!({ "using": "xpath", "value": xpath })).await;
        element.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    /// The page may be replaced between finding the element and using it, and what has just moved takes no click.
    async fn use_element(&self, xpath: &str, action: &str, body: Value) {
        loop {
            let reply = self.try_call(&format!("/element/{}/{action}", self.find(xpath).await), &body).await;
            if !matches!(reply["error"].as_str(), Some("stale element reference" | "element click intercepted")) {
                return assert!(reply.is_null(), "{xpath}: {}", reply["message"]);
            }
        }
    }

    pub async fn click(&self, xpath: &str) {
        self.use_element(xpath, "click", json!({})).await;
    }

    pub async fn write(&self, xpath: &str, text: &str) {
        self.use_element(xpath, "value", json!({ "text": text })).await;
    }

    /// Into whatever has the focus.
    pub async fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": Value::from_iter(strokes) }] }),
        )
        .await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
