//! Behaviour through the real binary, with real sandboxes and git. The model, GitHub and receivers of notices are simulated.

/// Runs each `async fn(World)` once on each database.
macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                crate::world::bounded(super::$test(crate::world::World::new())).await;
            })+
        }
        mod postgres {
            $(#[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs Postgres; tests/run starts one"]
            async fn $test() {
                crate::world::bounded(super::$test(crate::world::World::on_postgres().await)).await;
            })+
        }
    };
}

mod access;
mod adopt;
mod agents;
mod api;
mod bad_input;
mod browser;
mod cheats;
mod client;
mod commits;
mod console;
mod daemon;
mod dashboard;
mod delivery;
mod docs;
mod equipment;
mod evals;
mod factory;
mod gates;
mod guardrails;
mod honest;
mod hooks;
mod hub;
mod isolation;
mod issues;
mod mistakes;
mod money;
mod notices;
mod programs;
mod queue;
mod reference;
mod repairs;
mod runners;
mod script;
mod setup;
mod shipped;
mod simulation;
mod soak;
mod stored;
mod surroundings;
mod survival;
mod trial;
mod triggers;
mod verify;
mod wire;
mod workers;
mod world;

#[test]
fn no_test_file_is_left_out() {
    for file in std::fs::read_dir(world::checkout().join("tests/e2e")).unwrap() {
        let name = file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        assert!(name == "main" || include_str!("main.rs").contains(&format!("mod {name};")), "{name}");
    }
}
