//! D14: many simulated features under kills, freezes, database restarts and faults. `tests/soak` runs the long form.
//!
//! It plays the human, who answers only what a notice has told them, and counts only what the simulators have seen.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::script::*;
use crate::simulation::ON_GITHUB;
use crate::world::{BINARY, Background, Ran, SPEC, World, eventually, is_running};

const LEASE: Duration = Duration::from_secs(4);
const STANDSTILL: Duration = Duration::from_secs(90);
const FEATURE_CAP: u64 = 120_000;
/// In tokens, at a dollar a million.
const CLIENT_CAP: u64 = 150_000;
const SCENARIO: &str = r#"seed = 7
merges = true
rules = [
    { when = ["-greedy"], turns = [SPENDING] },
    { when = ["-asks, node first", "Answers from a human"], turns = [{ tool = "Bash", arguments.command = "true" }, { tool = "submit", arguments.note = "So." }] },
    { when = ["-asks, node first"], turns = [{ tool = "escalate", arguments = { question = "Which?", options = ["This"] } }] },
    { when = ["node first"], turns = [{ tool = "Bash", arguments.command = "true" }, { tool = "submit", arguments.note = "So." }] },
]
faults = [
    { at = "model", does = "refuse", chance = 0.02, burst = 3 },
    { at = "model", does = "refuse", chance = 0.003, status = 429, seconds = 1, text = "Slow down." },
    { at = "model", does = "timeout", chance = 0.01, seconds = 1 },
    { at = "model", does = "trickle", chance = 0.01, seconds = 1 },
    { at = "model", does = "lose", chance = 0.02 },
    { at = "github", does = "refuse", chance = 0.02 },
    { at = "github", does = "lose", chance = 0.1, on = "POST" },
    { at = "git", does = "lose", chance = 0.05, on = "POST /repo.git/git-receive-pack" },
    { at = "notices", does = "refuse", chance = 0.05 },
    { at = "notices", does = "lose", chance = 0.05 },
]"#;

struct Size {
    features: usize,
    workers: usize,
    blows: usize,
}

fn is_long() -> bool {
    std::env::var_os("NACHTWERK_SOAK").is_some()
}

#[tokio::test(flavor = "multi_thread")]
async fn d14_one_worker_on_sqlite() {
    let (features, blows) = if is_long() { (300, 80) } else { (12, 6) };
    soak(World::new(), Size { features, workers: 1, blows }).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres; tests/run starts one"]
async fn d14_three_workers_on_postgres() {
    let (features, blows) = if is_long() { (1000, 260) } else { (24, 12) };
    soak(World::on_postgres().await, Size { features, workers: 3, blows }).await;
}

/// Queues the features, a hundred to a project, and a few that spend without end. Returns the simulators.
fn prepare(world: &World, features: usize) -> Background {
    let first = "first = { kind = 'agent', role = 'planner', prompt = 'p.md', gives = ['note'] }\n";
    let settings = format!("simulated = true\nbudget.max_tokens = {FEATURE_CAP}\n{ON_GITHUB}github.poll = '2s'");
    world.project(&[first, &BUILDER.replace("'spec'", "'first.note'"), DELIVERY].concat(), &settings);
    world.git(&format!("cd ../home/projects; for n in $(seq 0 {}); do cp p.toml p$n.toml; done", (features - 1) / 100));
    world.git("cd ../home/projects; mv p.toml capped.toml; echo \"\nclient = 'Capped'\" >> capped.toml");
    let spending: String = (5000..5050)
        .map(|size| format!("{{ tool = 'Bash', arguments.command = 'seq {size} | head -c {size}' }},"))
        .collect();
    world.write("s.toml", SCENARIO.replace("SPENDING", &spending));
    let mut simulators = Background::of(world.sealed("sh").args([
        "-c",
        "exec \"$0\" sim start --listen 127.0.0.1:0 --scenario s.toml >&2",
        BINARY,
    ]));
    world.configure(&format!(
        "{}\nlease = '{}s'\nslots = 4\nmodel = 'claude-x'\nprices.claude-x = {{ input = 1.0, output = 1.0 }}
         clients.Capped.max_cost = {}\nchannels.human = {{ kind = 'webhook', url = 'http://made-up.invalid' }}",
        simulators.until("simulation.url"),
        LEASE.as_secs(),
        CLIENT_CAP as f64 / 1e6
    ));
    let name = |n: usize| format!("f{n}{}.md", if n % 10 == 3 { "-asks" } else { "" });
    let projects = (0..features)
        .step_by(100)
        .map(|from| (format!("p{}", from / 100), Vec::from_iter((from..features.min(from + 100)).map(name))));
    let greedy = |count| Vec::from_iter((0..count).map(|n| format!("g{n}-greedy.md")));
    for (project, specs) in [("p0".into(), greedy(2)), ("capped".into(), greedy(4))].into_iter().chain(projects) {
        specs.iter().for_each(|name| world.write(name, SPEC));
        world.ok(&format!("submit --now -p {project} {}", specs.join(" ")));
    }
    simulators
}

async fn restart_database(world: &World) {
    match std::env::var("NACHTWERK_TEST_RESTART").ok().filter(|_| is_long()) {
        Some(command) => drop(Ran::of(world.sealed("bash").args(["-c", &command])).exits(0)),
        // Other tests use the server too.
        None => world.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()").await,
    }
}

async fn soak(world: World, Size { features, workers, blows }: Size) {
    let (simulators, started) = (prepare(&world, features), Instant::now());
    let start = |number: usize| world.start_elsewhere(&format!("worker{number}"), "daemon").unheard();
    let (mut daemons, mut dice) = (Vec::from_iter((0..workers).map(start)), fastrand::Rng::with_seed(7));
    let (mut dealt, mut thaws, mut answered) = (BTreeMap::<_, usize>::new(), HashMap::new(), HashSet::new());
    let (mut progress, mut early_memory, mut has_spent) = ((0, Instant::now()), None, false);
    // Worker 0 is watched for its memory, so it is not killed, or if it is alone, not in the last third.
    let rough = if workers == 1 { features * 2 / 3 } else { features * 9 / 10 };
    loop {
        tokio::time::sleep(Duration::from_millis(dice.u64(50..400))).await;
        let notices: Vec<_> = world.journal("notices").into_iter().map(|mut it| it["body"].take()).collect();
        let delivered = world.simulated_pulls().len();
        for notice in notices.iter().filter(|it| it["question"].is_string()) {
            let (id, feature) = (notice["id"].to_string(), notice["feature"].as_str().unwrap());
            let choice = if feature.contains("greedy") { "cancel" } else { "retry" };
            if !answered.contains(&id) && world.call(&["answer", feature, choice]).code != 1 {
                answered.insert(id);
            }
        }
        progress = if delivered > progress.0 { (delivered, Instant::now()) } else { progress };
        assert!(progress.1.elapsed() < STANDSTILL, "stuck:\n{}", world.ok("status").out);
        thaws.retain(|number: &usize, at: &mut Instant| {
            *at > Instant::now() || (daemons[*number].signal(Signal::CONT), false).1
        });
        for (number, daemon) in daemons.iter_mut().enumerate().filter(|(_, it)| it.has_ended()) {
            // One that starts while the database does refuses to, and a service manager would try again.
            *daemon = start(number);
        }
        let (count, victim) = (dealt.values().sum::<usize>(), dice.usize(usize::from(workers > 1)..workers));
        // What an earlier kill left reserved could use up that cap, which no call would then have tried.
        has_spent = has_spent
            || world
                .journal("")
                .iter()
                .any(|it| it["body"]["step"].as_str().is_some_and(|it| it.starts_with("capped")));
        if has_spent && count < blows && count * rough <= delivered * blows && !thaws.contains_key(&victim) {
            let blow = match count % 10 {
                2 if workers > 1 => (restart_database(&world).await, "database restarts").1,
                4 => {
                    daemons[victim].signal(Signal::STOP);
                    thaws.insert(victim, Instant::now() + LEASE.mul_f64(0.5 + dice.f64()));
                    "freezes"
                }
                _ => {
                    daemons[victim].signal(Signal::KILL);
                    daemons[victim] = start(victim);
                    "kills"
                }
            };
            *dealt.entry(blow).or_default() += 1;
        }
        if delivered >= if workers == 1 { features * 3 / 4 } else { features / 4 } {
            early_memory.get_or_insert_with(|| daemons[0].mebibytes("VmRSS"));
        }
        let waits = |it: &Value| it["waits_for"].to_string().contains("Capped is at its cap");
        let is_settled = |it: &Value| matches!(it["status"].as_str(), Some("merged" | "cancelled")) || waits(it);
        let all = || world.ok("status --all --json").json()["features"].as_array().unwrap().iter().all(is_settled);
        if delivered >= features && count == blows && thaws.is_empty() && all() {
            break;
        }
    }
    let memory = (early_memory.unwrap(), daemons[0].mebibytes("VmRSS"));
    eventually("that all are up", || world.ok("status --json").json()["workers"].as_array().unwrap().len() == workers);
    for daemon in daemons {
        daemon.signal(Signal::TERM);
        assert_eq!(daemon.exit_code(), Some(0));
    }
    drop(simulators);
    eventually("the end of every process", || !is_running(&world.path("").display().to_string()));
    assert_eq!(world.git("find .. -path '*/cache/work/*' -prune"), "", "folders are left");
    assert!(!is_long() || memory.1 <= memory.0 + 8, "memory grows: {memory:?}");
    let faults = ["model", "github", "git", "notices"]
        .map(|to| world.journal(to).iter().filter(|it| it["fault"].is_string()).count());
    let (spent, shared) = count(&world, features, dealt["freezes"]);
    println!(
        "{features} features, {workers} workers, {:.0?}: {dealt:?}, faults of model, GitHub, git and notices {faults:?}, {} questions answered; \
         at most {spent} of {FEATURE_CAP} and {shared} of {CLIENT_CAP} tokens; {} MiB, then {} MiB",
        started.elapsed(),
        answered.len(),
        memory.0,
        memory.1
    );
}

/// Checks what the simulators saw. Returns the tokens of the dearest feature, and of the capped client.
fn count(world: &World, features: usize, freezes: usize) -> (u64, u64) {
    let heads: Vec<_> = world.simulated_pulls().iter().map(|pull| pull["head"].to_string()).collect();
    assert_eq!((heads.len(), HashSet::<_>::from_iter(&heads).len()), (features, features), "one pull request each");
    let merged =
        world.git("for it in ../home/state/simulation/p*/repo.git; do git -C \"$it\" ls-tree -r main rehearsal; done");
    assert_eq!(merged.lines().count(), features, "each feature's work is on base");

    // A stage begins only once the one before is recorded.
    let (mut tokens, mut stages, mut again) = (HashMap::<_, u64>::new(), HashMap::new(), Vec::new());
    for call in world.journal("").iter().map(|it| &it["body"]) {
        let opened = call["head"].as_str().map(|branch| (branch.trim_start_matches("nachtwerk/sim_"), "pull request"));
        let Some((feature, step)) = call["step"].as_str().and_then(|it| it.split_once(", node ")).or(opened) else {
            continue;
        };
        *tokens.entry(feature.to_owned()).or_default() +=
            ["input", "output"].iter().filter_map(|it| call[it].as_u64()).sum::<u64>();
        let stage = ["first", "build", "pull request"].iter().position(|name| step.starts_with(name));
        let reached = stages.entry(feature.to_owned()).or_default();
        again.extend((stage < *reached).then(|| feature.to_owned()));
        *reached = stage.max(*reached);
    }
    // A worker that wakes may have had one call on its way, where a step takes two.
    assert!(
        again.len() <= freezes * 4 && HashSet::<_>::from_iter(&again).len() == again.len(),
        "a recorded step ran again: {again:?}"
    );
    let (spent, shared) =
        (*tokens.values().max().unwrap(), tokens.iter().filter(|it| it.0.starts_with("capped")).map(|it| it.1).sum());
    assert!((1..=FEATURE_CAP).contains(&spent) && (1..=CLIENT_CAP).contains(&shared), "{spent} and {shared} tokens");
    (spent, shared)
}
