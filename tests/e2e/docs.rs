//! The shipped examples and the commands that only read.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::world::{BINARY, Ran, World, checkout, has, lacks};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(checkout().join("docs")).unwrap().map(|file| file.unwrap().path());
    let pages = docs.filter(|file| file.extension().is_some_and(|it| it == "md")).chain([checkout().join("README.md")]);
    pages.map(|file| (file.clone(), fs::read_to_string(file).unwrap())).collect()
}

#[test]
fn every_example_in_the_docs_is_parsed() {
    let world = World::new();
    let exam = "exam = { kind = 'command', run = 'true', gives = ['holdout'] }";
    let reads = |file: &str, text: &str, line: &str| {
        world.write(file, text);
        let ran = world.call(&line.split(' ').collect::<Vec<_>>());
        fs::remove_file(world.path(file)).unwrap();
        ran
    };
    for (page, text) in pages() {
        for (language, example) in text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()) {
            let ran = match language {
                "text" => continue,
                // These two have tests of their own, which run them.
                "toml" if example.starts_with("format") || page.ends_with("simulation.md") => continue,
                "toml" if example.starts_with("[nodes") => {
                    reads("g.toml", &(crate::world::graph(exam) + example), "graph check g.toml")
                }
                "toml" if example.starts_with("# nachtwerk.toml") => {
                    reads("home/nachtwerk.toml", example, "daemon --once")
                }
                "toml" => reads(
                    "home/projects/p.toml",
                    &format!("repository = 'git@github.com:acme/shop'\n{example}"),
                    "cost -p p",
                ),
                "markdown" => reads("spec.md", example, "spec show spec.md"),
                "json" => {
                    example.parse::<serde_json::Value>().unwrap();
                    continue;
                }
                "sh" => {
                    // A command reads its arguments first, and then stops at this file.
                    world.write("home/nachtwerk.toml", "broken");
                    let ours =
                        example.lines().filter(|line| line.starts_with("nachtwerk ")).collect::<Vec<_>>().join("\n");
                    let script = format!("nachtwerk() {{ \"$0\" \"$@\"; }}\n{ours}\nbash -nc \"$1\"");
                    let ran = Ran::of(world.sealed("bash").args(["-c", &script, BINARY, example]));
                    world.configure("");
                    lacks(&ran.err, "--help");
                    ran
                }
                other => panic!("{} has an example in `{other}`, which nothing reads", page.display()),
            };
            assert_eq!(ran.code, 0, "{}:\n{example}\n{}", page.display(), ran.err);
        }
    }
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    let anchor = |heading: &str| {
        heading.to_lowercase().replace(' ', "-").replace(|c: char| c != '-' && !c.is_alphanumeric(), "")
    };
    for (page, text) in pages() {
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|it| !it.starts_with("https:"))
        {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_part =
                |text: String| text.lines().filter_map(|line| line.split_once("# ")).any(|it| anchor(it.1) == part);
            let is_there = target.exists() && (part.is_empty() || fs::read_to_string(target).is_ok_and(has_part));
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}

#[test]
fn the_configuration_for_kubernetes_loads() {
    let (world, manifest) = (World::new(), fs::read_to_string(checkout().join("config/kubernetes.yaml")).unwrap());
    for (key, file) in [("nachtwerk.toml", "nachtwerk.toml"), ("shop.toml", "projects/shop.toml")] {
        let lines =
            manifest.split_once(&format!("{key}: |\n")).unwrap().1.lines().map_while(|line| line.strip_prefix("    "));
        world.write(&format!("home/{file}"), lines.collect::<Vec<_>>().join("\n"));
    }
    has(world.call(&["status"]).exits(2).err, "the variable DATABASE_URL is not set");
    world.edit("home/nachtwerk.toml", "database =", "#");
    world.ok("cost -p shop");
    // Its address is a real one, so no daemon may look at it.
    fs::remove_file(world.path("home/projects/shop.toml")).unwrap();
    world.ok("daemon --once");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_configuration_loads_with_every_key_in_use() {
    let (mut world, hub) = (World::new(), nachtwerk_sim::github::start(Default::default()).await.unwrap());
    for (name, kind) in [("nachtwerk.toml", "nachtwerk"), ("projects/shop.toml", "project")] {
        let text = fs::read_to_string(checkout().join("config").join(name)).unwrap();
        // A setting that is left out stands behind a `#` with no space after it.
        let lines =
            text.lines().map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
        let whole = toml::from_str(&lines.clone().collect::<Vec<_>>().join("\n")).unwrap();
        jsonschema::validate(&world.ok(&format!("schema {kind}")).json(), &whole).unwrap();
        let needs_more = |line: &&str| line.starts_with("database") || line.starts_with("toolchains");
        world.write(&format!("home/{name}"), lines.filter(|line| !needs_more(line)).collect::<Vec<_>>().join("\n"));
    }
    let variables = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "LOCAL_MODEL_KEY", "GITHUB_TOKEN", "SLACK_WEBHOOK"]
        .into_iter()
        .chain(["SHOP_STRIPE_TEST_KEY", "SHOP_NPM_TOKEN", "SHOP_GITHUB_SECRET"]);
    world.env = variables.map(|name| (name.to_owned(), "http://made-up.invalid".to_owned())).collect();
    // Its addresses are real ones, so nothing may be asked of them.
    world.edit("home/projects/shop.toml", "https://github.com/acme/shop.git", "../../repo");
    world.edit("home/projects/shop.toml", "https://api.github.com", &hub.url);
    has(world.ok("daemon --once").err, "projects: shop");
}

#[test]
fn the_settings_in_the_docs_load() {
    let world = World::new();
    for page in ["agents", "hooks", "queue", "notifications", "triggers"] {
        let text = fs::read_to_string(checkout().join(format!("docs/{page}.md"))).unwrap();
        let examples: String = text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
        world.project(crate::script::COMMAND_BUILDER, &format!("github.repository = 'acme/shop'\n{examples}"));
        assert!(examples.contains('['));
        world.ok("submit hello.md");
    }
}

#[test]
fn the_scenario_and_the_suite_in_the_docs_run() {
    let (world, page) = (World::new(), fs::read_to_string(checkout().join("docs/simulation.md")).unwrap());
    let examples: Vec<_> = page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    world.write("projects/shop.toml", format!("repository = '../repo'\nchecks = ['true']\n{}", examples[0]));
    world.write("thorough.toml", crate::world::graph(crate::script::COMMAND_BUILDER));
    for (name, text) in [("storm.toml", examples[1]), ("suite.toml", examples[2]), ("export.md", crate::world::SPEC)] {
        world.write(name, text);
    }
    has(
        world.call(&["eval", "suite.toml", "-k", "1", "--simulate", "--scenario", "storm.toml"]).exits(1).out,
        "Which format?",
    );
}

#[test]
fn the_graph_in_the_docs_runs() {
    let world = World::new();
    let page = fs::read_to_string(checkout().join("docs/graphs.md")).unwrap();
    world.write("g.toml", page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    assert_eq!(world.ok("run g.toml --repo repo --check true --json").json()["status"], "delivered");
}

#[test]
fn the_shipped_graph_is_listed_proven_and_drawn() {
    let world = World::new();
    has(world.ok("graph list").out, "audit-fix");
    has(world.ok("graph check factory").out, "all five proofs hold");
    for (format, start) in [("svg", "<?xml"), ("dot", "digraph"), ("mermaid", "flowchart")] {
        let drawing = world.ok(&format!("graph show factory --format {format}")).out;
        assert!(
            drawing.starts_with(start) && drawing.contains("plan_review") && drawing.contains("until passed"),
            "{drawing}"
        );
    }
}

#[test]
fn specs_and_takts_are_shown_as_understood() {
    let world = World::new();
    let criteria = json!([{ "id": "AC-1", "text": "`sh greet NAME` prints `hello NAME`." }]);
    let shown = world.ok("spec show hello.md --json").json();
    assert_eq!(
        [&shown["title"], &shown["status"], &shown["criteria"]],
        [&json!("Greet by name"), &json!(null), &criteria]
    );
    let ticks = world.call(&[
        "takt",
        "next",
        "30 2 * * *",
        "--tz",
        "Europe/Berlin",
        "--after",
        "2027-03-27T12:00:00Z",
        "-n",
        "2",
    ]);
    assert_eq!(ticks.exits(0).out, "2027-03-28T03:00:00+02:00\n2027-03-29T02:30:00+02:00\n");
}
