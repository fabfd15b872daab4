//! One suite for both databases.

use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::Blob;
use nachtwerk_core::budget::{Amount, Usage};
use nachtwerk_core::run::{Effect, Event, Finish, Status, StepEnd, Task};
use nachtwerk_store::{Call, Change, Delivery, Error, Feature, Filter, Lease, NewRun, Notice, Scope, Store};

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let folder = tempfile::Builder::new().prefix("odd ?#% name").tempdir().unwrap();
                super::$test(super::Store::sqlite(&folder.path().join("test.db")).await.unwrap()).await;
            })+
        }
        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs Postgres; tests/run starts one"]
            async fn $test() {
                super::$test(super::fresh_postgres(stringify!($test)).await).await;
            })+
        }
    };
}

on_both!(
    a_change_is_recorded_whole_or_not_at_all,
    of_two_decisions_on_the_same_state_one_wins,
    each_step_is_claimed_once,
    a_worker_that_lost_its_lease_changes_nothing,
    pauses_and_queues_keep_steps_back,
    the_ledger_tells_unknown_from_zero,
    a_notice_stays_until_it_is_settled,
    odd_bytes_are_stored,
);

async fn fresh_postgres(name: &str) -> Store {
    use sqlx::Connection;
    let server = std::env::var("NACHTWERK_TEST_POSTGRES").expect("tests/run sets NACHTWERK_TEST_POSTGRES");
    let mut admin = sqlx::PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    for statement in [format!("DROP DATABASE IF EXISTS {name}"), format!("CREATE DATABASE {name}")] {
        sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&mut admin).await.unwrap();
    }
    Store::postgres(&format!("{server}/{name}")).await.unwrap()
}

static NOTHING: Delivery = Delivery { commit: None, branch: None, pull_request: None };
static ANY_EVENT: Event = Event::Cancelled;

fn feature(id: &str) -> Feature {
    Feature { id: id.into(), project: "shop".into(), run: format!("{id}#1"), ..Feature::default() }
}

fn start(node: &str) -> Effect {
    Effect::Start(Task { node: node.into(), ..Task::default() })
}

fn change<'a>(feature: &'a Feature, number: u64, effects: Vec<Effect>) -> Change<'a> {
    Change {
        feature,
        number,
        event: &ANY_EVENT,
        status: Status::Running,
        held: false,
        effects,
        pause: Duration::ZERO,
        reason: String::new(),
        blobs: &[],
        step: None,
        delivery: &NOTHING,
        notices: Vec::new(),
        new_run: (number == 1).then(|| NewRun { graph: Digest::of("graph"), after: None }),
    }
}

async fn end(store: &Store, feature: &Feature, lease: &Lease, log: &str) -> Result<(), Error> {
    let event = Event::StepEnded {
        node: "a".into(),
        end: StepEnd::Finished(Finish { summary: log.into(), ..Finish::default() }),
    };
    store.record(&[Change { event: &event, step: Some((lease, log)), ..change(feature, 2, vec![start("b")]) }]).await
}

async fn with_one_step(store: &Store) -> (Feature, Lease) {
    let feature = feature("f");
    store.record(&[change(&feature, 1, vec![start("a")])]).await.unwrap();
    (feature, store.claim("", "first", &[]).await.unwrap().unwrap())
}

async fn a_change_is_recorded_whole_or_not_at_all(store: Store) {
    let (taken, new, blobs) = (feature("taken"), feature("new"), [Blob::new(b"artifact".into())]);
    store.record(&[change(&taken, 1, vec![])]).await.unwrap();
    let both = [Change { blobs: &blobs, ..change(&new, 1, vec![start("a")]) }, change(&taken, 1, vec![])];
    assert!(matches!(store.record(&both).await, Err(Error::Conflict)));
    assert_eq!(store.features(Filter::All).await.unwrap().len(), 1);
    assert!(store.blob(&blobs[0].digest).await.is_err() && !store.has_work("").await.unwrap());

    store.record(&both[..1]).await.unwrap();
    assert_eq!(store.blob(&blobs[0].digest).await.unwrap(), b"artifact");
    assert!(store.has_work("").await.unwrap());
}

async fn of_two_decisions_on_the_same_state_one_wins(store: Store) {
    let feature = feature("f");
    store.record(&[change(&feature, 1, vec![])]).await.unwrap();
    let (left, right) = ([change(&feature, 2, vec![start("left")])], [change(&feature, 2, vec![start("right")])]);
    let results = tokio::join!(store.record(&left), store.record(&right));
    assert!(matches!(results, (Ok(()), Err(Error::Conflict)) | (Err(Error::Conflict), Ok(()))));
    assert_eq!((store.steps("f").await.unwrap().len(), store.events("f#1", 1).await.unwrap().len()), (1, 1));
}

async fn each_step_is_claimed_once(store: Store) {
    store.record(&[change(&feature("f"), 1, (0..40).map(|n| start(&n.to_string())).collect())]).await.unwrap();
    let work = async |worker| {
        let mut claimed = Vec::new();
        while let Some(lease) = store.claim("", worker, &[]).await.unwrap() {
            claimed.push(lease.task().unwrap().node.parse::<u32>().unwrap());
        }
        claimed
    };
    let (a, b, c) = tokio::join!(work("a"), work("b"), work("c"));
    let mut all = [a, b, c].concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..40));
}

async fn a_worker_that_lost_its_lease_changes_nothing(store: Store) {
    let (feature, stale) = with_one_step(&store).await;
    store.renew(&stale).await.unwrap();
    store.expire("first").await.unwrap();
    assert!(store.claim("", "first", &[stale.step()]).await.unwrap().is_none(), "it is still at it");
    let fresh = store.claim("", "second", &[]).await.unwrap().unwrap();
    assert_eq!(fresh.crashes, 1);
    for refused in [store.check(&stale).await, store.renew(&stale).await, end(&store, &feature, &stale, "stale").await]
    {
        assert!(matches!(refused, Err(Error::LeaseLost)));
    }
    store.release(&stale).await.unwrap();
    assert!(store.claim("", "third", &[]).await.unwrap().is_none());

    store.release(&fresh).await.unwrap();
    let last = store.claim("", "third", &[]).await.unwrap().unwrap();
    assert_eq!(last.crashes, 1, "giving a step back is no crash");
    end(&store, &feature, &last, "fresh").await.unwrap();
    assert_eq!(store.log(last.step()).await.unwrap(), "fresh");
}

async fn pauses_and_queues_keep_steps_back(store: Store) {
    let own = Feature { queue: "own".into(), ..feature("f") };
    store.record(&[change(&own, 1, vec![start("a")])]).await.unwrap();
    assert!(store.claim("", "w", &[]).await.unwrap().is_none());
    for scope in [Scope::All, Scope::Project("shop".into()), Scope::Feature("f".into())] {
        store.set_paused(&scope, true).await.unwrap();
        assert!(
            store.claim("own", "w", &[]).await.unwrap().is_none() && store.feature("f").await.unwrap().unwrap().paused
        );
        store.set_paused(&scope, false).await.unwrap();
    }
    store.set_paused(&Scope::Project("other".into()), true).await.unwrap();
    assert!(store.claim("own", "w", &[]).await.unwrap().is_some());
}

async fn the_ledger_tells_unknown_from_zero(store: Store) {
    let (_, lease) = with_one_step(&store).await;
    let usage = Usage { input: 3_000_000_000, output: 5, cache_read: 100, cache_write: 0 };
    for cost in [None, Some(7), None] {
        store.charge(&lease, &Call { node: "a", model: "m", usage, cost }).await.unwrap();
    }
    assert_eq!(store.spent("f#1").await.unwrap(), Amount { tokens: 9_000_000_045, cost: 7 });
    assert_eq!(store.spent("other#1").await.unwrap(), Amount::default());
    let rows = store.costs(None).await.unwrap();
    assert_eq!((rows.len(), rows[0].calls, rows[0].unpriced), (1, 3, 2));
}

async fn a_notice_stays_until_it_is_settled(store: Store) {
    let notices = vec![Notice { id: "n".into(), body: "{}".into(), attempts: 0 }];
    store.record(&[Change { notices, ..change(&feature("f"), 1, vec![]) }]).await.unwrap();
    assert_eq!(store.claim_notice().await.unwrap().unwrap().attempts, 1);
    assert!(store.claim_notice().await.unwrap().is_none());
    store.settle_notice("n", Some(Duration::ZERO)).await.unwrap();
    assert_eq!(store.claim_notice().await.unwrap().unwrap().attempts, 2);
    store.settle_notice("n", None).await.unwrap();
    store.settle_notice("n", Some(Duration::ZERO)).await.unwrap();
    assert!(store.claim_notice().await.unwrap().is_none());
}

async fn odd_bytes_are_stored(store: Store) {
    let (feature, lease) = with_one_step(&store).await;
    end(&store, &feature, &lease, "a\0b'; DROP TABLE steps; {now} $1").await.unwrap();
    assert_eq!(store.log(lease.step()).await.unwrap(), "ab'; DROP TABLE steps; {now} $1");
    let steps = store.steps("f").await.unwrap();
    assert!(steps[0].result.as_ref().unwrap().describe().1.starts_with("a\0b"));
}
