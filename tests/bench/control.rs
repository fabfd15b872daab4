//! The control room after a month and after a year of work: pages, list calls, `status`, and how soon an event arrives.
//!
//! One real feature of 100 events is copied in SQL, 27 times for each day, over ten projects. Its model is simulated.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use nachtwerk_sim::model::{self, Rule, Turn};
use serde_json::json;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};

use crate::{BINARY, databases, prepare, sealed, time};

const CALLS: usize = 100;
const GRAPH: &str = "format = 1
    name = 'bench'
    takes = ['spec']
    [nodes]
    plan = { kind = 'agent', role = 'planner', prompt = 'p.md', takes = ['spec'], gives = ['note'] }
    rounds = { kind = 'loop', after = ['plan'], body = ['build', 'test'], until = ['test.passed'], max_rounds = 48 }
    build = { kind = 'command', takes = ['last.build.build_result'], gives = ['build_result'], run = 'echo a >> n; yes a line of output | head -c 100' }
    test = { kind = 'command', takes = ['build.build_result'], run = 'wc -l n | grep -w 48 || ! wc -l n' }
    accept = { kind = 'verify', takes = ['spec', 'build.build_result'] }
    out = { kind = 'deliver', takes = ['build.build_result', 'accept.test_report'] }";
const LOUD: &str =
    "format = 1\nname = 'loud'\n[nodes]\nloud = { kind = 'command', run = 'yes a line of output | head -c 100000000' }";
const PATHS: [&str; 17] = [
    "/",
    "/features",
    "/features?project=p3&status=merged",
    "/features/f500",
    "/features/f500/graph",
    "/features/f500/timeline",
    "/features/f500/artifacts",
    "/features/f500/diff",
    "/features/f500/steps/500002",
    "/figures",
    "/actions",
    "/api/v1/overview",
    "/api/v1/features",
    "/api/v1/features/f500",
    "/api/v1/costs?feature=f500",
    "/api/v1/costs?by=project",
    "/metrics",
];

/// The newest 20 wait for their takt, the 20 before them are delivered, and the rest are merged.
fn copies(from: usize, to: usize) -> String {
    let ago = "i * 3200000";
    let each =
        format!("WITH RECURSIVE n (i) AS (SELECT CAST({from} AS BIGINT) UNION ALL SELECT i + 1 FROM n WHERE i < {to})");
    format!(
        "{each} INSERT INTO features (id, project, client, repository, title, spec, queue, run, status, held, due_from, priority, spec_id,
             dependencies, origin, onto, branch, commit_id, queued_at, updated_at, simulated)
         SELECT 'f' || i, 'p' || i % 10, client, repository, title, spec, '', 'f' || i || '#1',
             CASE WHEN i <= 20 THEN 'queued' WHEN i <= 40 THEN 'delivered' ELSE 'merged' END, CASE WHEN i <= 20 THEN 1 ELSE 0 END, queued_at, 0, '',
             dependencies, origin, onto, branch, commit_id, queued_at - {ago}, updated_at - {ago}, 0 FROM n, features WHERE id = 'p0-one';
         {each} INSERT INTO runs SELECT 'f' || i || '#1', 'f' || i, graph, events, 0 FROM n, runs WHERE id = 'p0-one#1';
         {each} INSERT INTO events SELECT 'f' || i || '#1', number, body, at - {ago}, 0 FROM n CROSS JOIN events WHERE run = 'p0-one#1';
         {each} INSERT INTO steps (id, run, feature, project, queue, share, turn, task, open, due_at, started_at, ended_at, result, log, simulated)
         SELECT i * 1000 + id, 'f' || i || '#1', 'f' || i, 'p' || i % 10, '', share, turn, task, 0, due_at, started_at - {ago}, ended_at - {ago}, result,
             CASE WHEN i < 2000 THEN log END, 0 FROM n CROSS JOIN steps WHERE feature = 'p0-one';
         {each} INSERT INTO ledger (feature, run, step, project, client, node, model, subscription, input, output, cache_read, cache_write, cost,
             counted_tokens, counted_cost, at, simulated)
         SELECT 'f' || i, 'f' || i || '#1', i * 1000 + step, 'p' || i % 10, client, node, model, 0, input, output, 0, 0, cost, counted_tokens, counted_cost, at - {ago}, 0
         FROM n CROSS JOIN ledger WHERE feature = 'p0-one';
         {each} INSERT INTO deeds (at, author, action, subject, client) SELECT at - {ago}, author, action, 'f' || i, client FROM n, deeds WHERE id = 1;
         {each} INSERT INTO tallies SELECT 0, day - 1 - i / 27, 'p' || i % 10, client, measure, node, model, amount FROM n, tallies
         WHERE day = (SELECT MAX(day) FROM tallies) ON CONFLICT DO NOTHING;
         ANALYZE"
    )
}

fn output(folder: &Path, line: &str) -> String {
    String::from_utf8(sealed(BINARY, folder).args(line.split(' ')).stdout(Stdio::piped()).output().unwrap().stdout)
        .unwrap()
}

async fn p95(mut measure: impl AsyncFnMut()) -> f64 {
    let mut times = Vec::new();
    for _ in 0..CALLS {
        let start = Instant::now();
        measure().await;
        times.push(start.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    times[CALLS * 95 / 100]
}

async fn column(folder: &Path) -> Vec<(String, f64)> {
    let mut daemon = sealed(BINARY, folder).arg("daemon").spawn().unwrap();
    let greeting = BufReader::new(daemon.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap)
        .find(|it| it.contains("/signin"))
        .unwrap();
    let url = greeting.rsplit(' ').next().unwrap().split("/signin").next().unwrap();
    let token = output(folder, &format!("token create t{}", nachtwerk_workspace::random_hex(4)));
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |path: &str| {
        http.get(format!("{url}{path}")).bearer_auth(token.trim()).send().await.unwrap().error_for_status().unwrap()
    };
    let mut rows = Vec::new();
    for path in PATHS {
        rows.push((format!("`{path}`"), p95(async || drop(get(path).await.bytes().await)).await));
    }
    rows.push((
        "The page of a step that printed 100 MB".into(),
        p95(async || drop(get("/features/loud/steps/1").await.bytes().await)).await,
    ));
    rows.push(("`nachtwerk status`".into(), p95(async || drop(output(folder, "status"))).await));

    let (mut events, spec) = (get("/api/v1/events").await, fs::read_to_string(folder.join("one.md")).unwrap());
    let arrival = p95(async || {
        let name = nachtwerk_workspace::random_hex(6);
        let submit =
            http.post(format!("{url}/api/v1/features")).json(&json!({ "project": "p1", "name": name, "spec": spec }));
        submit.bearer_auth(token.trim()).send().await.unwrap().error_for_status().unwrap();
        while !String::from_utf8_lossy(&events.chunk().await.unwrap().unwrap()).contains(&name) {}
    });
    rows.push(("From sending a spec until its event has arrived".into(), arrival.await));
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    rows
}

#[tokio::main]
pub async fn measure() {
    let turn = |tool: &str, arguments| Turn { tool: Some(tool.into()), arguments, ..Turn::default() };
    let looks = (0..19).map(|n| turn("Bash", json!({ "command": format!("echo {n}") })));
    let turns = looks.chain([turn("submit", json!({ "note": "A plan." }))]).collect();
    let provider = model::start("simulated-key", vec![Rule { when: Vec::new(), turns }]).await.unwrap();
    let (mut table, mut heads) = (BTreeMap::<_, String>::new(), String::new());
    for (database, address) in std::thread::spawn(databases).join().unwrap() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path();
        prepare(folder, 20);
        fs::remove_file(folder.join("home/projects/bench.toml")).unwrap();
        let settings =
            address.iter().map(|it| format!("database = '{it}'\n")).collect::<String>() + "listen = '127.0.0.1:0'";
        let spec = "## Acceptance criteria\n- It is quick.";
        for (name, text) in [
            ("g.toml", GRAPH),
            ("loud.toml", LOUD),
            ("p.md", "Plan."),
            ("one.md", spec),
            ("home/nachtwerk.toml", &settings),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
        for project in 0..10 {
            let text = "repository = '../../repo'\ngraph = '../../g.toml'\ntakt = '0 0 29 2 *'\nchecks = ['true']";
            fs::write(folder.join(format!("home/projects/p{project}.toml")), text).unwrap();
        }
        for line in ["run loud.toml --repo repo --key loud", "submit one.md -p p0 --now", "daemon --once"] {
            time(
                sealed(BINARY, folder)
                    .args(line.split(' '))
                    .envs([("ANTHROPIC_API_KEY", "simulated-key"), ("ANTHROPIC_BASE_URL", &provider.url)]),
            );
        }
        assert!(output(folder, "show p0-one").contains("delivered"));
        fs::write(folder.join("home/projects/idle.toml"), "repository = '../../repo'\ngraph = '../../1.toml'").unwrap();
        let url = address.unwrap_or(format!("sqlite:{}/home/state/nachtwerk.db", folder.display()));
        for (from, to) in [(1, 1000), (1001, 10_000)] {
            let mut connection = AnyConnection::connect(&url).await.unwrap();
            let tidy = "UPDATE features SET status = 'cancelled', held = 0, updated_at = 0 WHERE id LIKE 'p1-%';";
            sqlx::raw_sql(AssertSqlSafe(tidy.to_owned() + &copies(from, to))).execute(&mut connection).await.unwrap();
            connection.close().await.unwrap();
            heads += &format!(" {database}, {to} |");
            for (place, (name, time)) in column(folder).await.into_iter().enumerate() {
                *table.entry((place, name)).or_default() += &format!(" {time:.1} |");
            }
        }
    }
    println!("\n| Milliseconds, 95th percentile |{heads}\n|---|{}", "--:|".repeat(heads.matches('|').count()));
    table.iter().for_each(|((_, name), cells)| println!("| {name} |{cells}"));
}
