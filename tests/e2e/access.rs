//! Who gets in: tokens, links, other sites, other names, other clients, and sandboxes.

use reqwest::Method;
use serde_json::json;

use crate::api::GATE;
use crate::client::{http, serve};
use crate::script::*;
use crate::world::{SPEC, World, has, lacks};

on_both!(a_token_allows_what_it_was_made_for_until_it_is_revoked, a_clients_token_knows_of_no_other_client);

async fn a_token_allows_what_it_was_made_for_until_it_is_revoked(world: World) {
    world.project(GATE, "");
    world.ok("submit hello.md --now");
    let (_daemon, api) = serve(&world);
    for (path, status) in
        [("/api/v1/overview", 401), ("/api/v1/events", 401), ("/metrics", 401), ("/", 303), ("/healthz", 200)]
    {
        assert_eq!(api.anonymous(Method::GET, path).send().await.unwrap().status(), status, "{path}");
    }
    let reader = api.with_token(&world, "reader --read-only");
    let approve = json!({ "action": "answer", "choice": "approve" });
    let submission = json!({ "name": "more", "spec": SPEC });
    for (path, body) in [
        ("/features/p-hello/actions", &approve),
        ("/features", &submission),
        ("/pauses", &json!({ "paused": true })),
        ("/runs", &json!({ "graph": "audit" })),
    ] {
        assert_eq!(reader.send(path, body.clone()).await.0, 403, "{path}");
    }
    assert_eq!(reader.get("/features/p-hello").await["status"], "waiting");
    let mut events = reader.events(Some("0")).await;
    events.next().await.unwrap();

    world.ok("token revoke reader");
    api.post("/features/p-hello/actions", approve).await;
    assert_eq!((events.next().await, reader.page("/api/v1/overview").await.0), (None, 401));
    let last = &api.get("/actions").await["items"][0];
    assert_eq!([&last["author"], &last["action"], &last["subject"]], ["ops", "answer approve", "p-hello"]);
    lacks(
        world.git("cat ../home/state/* 2>/dev/null | tr -cd '[:print:]' || true") + &world.ok("token list").out,
        &api.token,
    );
}

async fn a_clients_token_knows_of_no_other_client(world: World) {
    world.project(GATE, "client = 'Acme'");
    world.git("sed s/Acme/Rival/ ../home/projects/p.toml > ../home/projects/rival.toml");
    let (_daemon, api) = serve(&world);
    let acme = api.with_token(&world, "theirs --client acme");
    has(world.call(&["token", "create", "typo", "--client", "acne"]).exits(2).err, "no project has the client");
    let mut events = acme.events(None).await;
    world.ok("submit hello.md -p rival --now");
    world.ok("pause -p rival");
    acme.post("/features", json!({ "name": "hello", "spec": SPEC })).await;
    assert_eq!(events.next().await.unwrap().1["feature"], "p-hello");

    for path in ["overview", "projects", "features", "costs", "figures", "actions"] {
        lacks(acme.get(&format!("/{path}")).await.to_string().to_lowercase(), "rival");
    }
    for part in ["", "/graph", "/artifacts", "/diff", "/steps/1"] {
        assert_eq!(acme.page(&format!("/api/v1/features/rival-hello{part}")).await.0, 404, "{part}");
    }
    assert_eq!(acme.send("/features/rival-hello/actions", json!({ "action": "cancel" })).await.0, 404);
    assert_eq!(acme.send("/features", json!({ "project": "rival", "name": "x", "spec": SPEC })).await.0, 400);
    assert_eq!([acme.send("/pauses", json!({ "paused": true })).await.0, acme.page("/metrics").await.0], [403, 403]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_works_once_and_its_cookie_only_for_our_own_pages() {
    let world = World::new();
    world.configure("url = 'https://factory.example.invalid'");
    world.edit("home/nachtwerk.toml", "\nurl", "\n#url");
    let (_daemon, api) = serve(&world);
    let link = world.ok("token link").out;
    assert_eq!(http().get(link.trim()).send().await.unwrap().status(), 200);
    let sign_in = || {
        let request =
            api.anonymous(Method::POST, "/signin").header("content-type", "application/x-www-form-urlencoded");
        request.body(link.trim().split_once('?').unwrap().1.to_owned()).send()
    };
    let signed_in = sign_in().await.unwrap();
    let cookie = signed_in.headers()["set-cookie"].to_str().unwrap();
    has(cookie, "HttpOnly; SameSite=Lax");
    has(signed_in.headers()["content-security-policy"].to_str().unwrap(), "default-src 'none'");
    assert_eq!(sign_in().await.unwrap().status(), 401);

    let pause = async |headers: &[(&str, &str)]| {
        let request = api.anonymous(Method::POST, "/api/v1/pauses").basic_auth("proxy", Some("login"));
        let request =
            request.header("cookie", format!("other=Jürgen; {}", cookie.split(';').next().unwrap()).into_bytes());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.json(&json!({ "paused": true })).send().await.unwrap().status().as_u16()
    };
    let named = [("host", "factory.example.invalid"), ("origin", "https://factory.example.invalid")];
    assert_eq!(
        [pause(&[]).await, pause(&[("origin", "http://127.0.0.1:1")]).await, pause(&named).await],
        [403, 403, 421]
    );
    assert_eq!(pause(&[("origin", &api.url)]).await, 200);

    world.edit("home/nachtwerk.toml", "\n#url", "\nurl");
    crate::world::bounded(async { while pause(&named).await != 200 {} }).await;
    assert!(world.ok("token link").out.starts_with("https://factory.example.invalid/signin?token="));
    world.ok("token revoke browser");
    assert_eq!(pause(&named).await, 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_sandbox_reaches_the_api_and_no_project_may_list_it() {
    let mut world = World::new();
    let provider = world.model(Vec::new()).await;
    let (mut daemon, api) = serve(&world);
    let ask = |how| shell(&format!("curl -sS -w '%{{http_code}}' {how} {}/healthz", api.url));
    provider.change(|model| model.rules = vec![rule("", [ask(""), ask("--noproxy ''"), implement(), done()])]);
    world.project(BUILDER, "");
    world.ok("submit hello.md --now");
    daemon.until("p-hello: done");
    let results = results(&provider, "");
    has(&results[0], "Failed to connect");
    has(&results[1], "403");

    let address = api.url.trim_start_matches("http://");
    world.edit("home/nachtwerk.toml", "127.0.0.1:0", address);
    world.project(BUILDER, &format!("hosts = ['{address}']"));
    has(world.call(&["submit", "hello.md"]).exits(2).err, address);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_neither_reads_nor_answers_what_concerns_money() {
    let mut world = World::new();
    let _provider = world.model(vec![rule("", [implement(), done()])]).await;
    world.project(BUILDER, "client = 'ÄRZTE'\n[budget]\nmax_cost = 0.01");
    has(&world.night()["question"], "$0.01");
    let (_daemon, api) = serve(&world);
    let theirs = api.with_token(&world, "theirs --client ärzte");
    for path in ["/overview", "/features", "/features/p-hello", "/features/p-hello/steps/1"] {
        let reply = theirs.get(path).await;
        has(&reply, "p-hello");
        lacks(reply, "$0.01");
    }
    assert_eq!(theirs.send("/features/p-hello/actions", json!({ "action": "retry" })).await.0, 403);
}
