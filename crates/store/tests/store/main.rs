//! One suite for both databases.

mod scheduler;

use std::time::Duration;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::Blob;
use nachtwerk_core::budget::{Amount, By, Usage};
use nachtwerk_core::run::{Answer, Choice, Effect, Event, Finish, Source, Status, StepEnd, Task};
use nachtwerk_store::{
    Booking, Call, Cap, Change, Claimant, Covers, Delivery, Error, Feature, Filter, Lease, NewRun, Notice, Pause,
    Scope, Store,
};

use scheduler::d10_every_seeded_night_ends_with_each_step_recorded_once;

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let folder = tempfile::Builder::new().prefix("odd ?#% name").tempdir().unwrap();
                super::$test(super::Store::sqlite(&folder.path().join("test.db"), super::LEASE).await.unwrap()).await;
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
    a_refused_event_spares_those_recorded_beside_it,
    each_step_is_claimed_once,
    a_worker_that_lost_its_lease_changes_nothing,
    pauses_and_queues_keep_steps_back,
    the_ledger_tells_unknown_from_zero,
    costs_are_told_apart_as_finely_as_asked,
    reservations_never_add_up_to_more_than_a_cap,
    a_reservation_outlives_its_worker,
    one_feature_asks_for_all_that_wait,
    memory_stays_with_its_client,
    a_notice_stays_until_it_is_settled,
    odd_bytes_are_stored,
    d10_every_seeded_night_ends_with_each_step_recorded_once,
);

async fn fresh_postgres(name: &str) -> Store {
    use sqlx::Connection;
    let server = std::env::var("NACHTWERK_TEST_POSTGRES").expect("tests/run sets NACHTWERK_TEST_POSTGRES");
    let mut admin = sqlx::PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    for statement in [format!("DROP DATABASE IF EXISTS {name}"), format!("CREATE DATABASE {name}")] {
        sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&mut admin).await.unwrap();
    }
    Store::postgres(&format!("{server}/{name}"), LEASE).await.unwrap()
}

static NOTHING: Delivery = Delivery { commit: None, branch: None, pull_request: None, onto: None };
static ANY_EVENT: Event = Event::Cancelled;

const LEASE: Duration = Duration::from_mins(1);

fn by<'a>(queue: &'a str, worker: &'a str) -> Claimant<'a> {
    Claimant { queue, worker, ..Claimant::default() }
}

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
        model: "",
        delivered_in: None,
        new_run: (number == 1).then(|| NewRun { graph: Digest::of("graph"), after: None }),
    }
}

async fn end(store: &Store, feature: &Feature, lease: &Lease, log: &str) -> Result<(), Error> {
    let event = Event::StepEnded {
        node: "a".into(),
        end: StepEnd::Finished(Finish { summary: log.into(), ..Finish::default() }),
    };
    store
        .record(&[Change { event: &event, step: Some((lease, log)), ..change(feature, 2, vec![start("b")]) }], None)
        .await
        .map(drop)
}

async fn with_one_step(store: &Store) -> (Feature, Lease) {
    let feature = feature("f");
    store.record(&[change(&feature, 1, vec![start("a")])], None).await.unwrap();
    (feature, store.claim(by("", "first")).await.unwrap().unwrap())
}

async fn a_change_is_recorded_whole_or_not_at_all(store: Store) {
    let (taken, new, blobs) = (feature("taken"), feature("new"), [Blob::new(b"artifact".into())]);
    store.record(&[change(&taken, 1, vec![])], None).await.unwrap();
    let both = [Change { blobs: &blobs, ..change(&new, 1, vec![start("a")]) }, change(&taken, 1, vec![])];
    assert!(matches!(store.record(&both, None).await, Err(Error::Conflict)));
    assert_eq!(store.features(Filter::All).await.unwrap().len(), 1);
    assert!(store.blob(&blobs[0].digest).await.is_err() && !store.has_work("", false).await.unwrap());

    store.record(&both[..1], None).await.unwrap();
    assert_eq!(store.blob(&blobs[0].digest).await.unwrap(), b"artifact");
    assert!(store.has_work("", false).await.unwrap());
}

async fn of_two_decisions_on_the_same_state_one_wins(store: Store) {
    let feature = feature("f");
    store.record(&[change(&feature, 1, vec![])], None).await.unwrap();
    let (left, right) = ([change(&feature, 2, vec![start("left")])], [change(&feature, 2, vec![start("right")])]);
    let results = tokio::join!(store.record(&left, None), store.record(&right, None));
    assert!(matches!(results, (Ok(_), Err(Error::Conflict)) | (Err(Error::Conflict), Ok(_))));
    assert_eq!((store.steps("f").await.unwrap().len(), store.events("f#1", 1).await.unwrap().len()), (1, 1));
}

async fn a_refused_event_spares_those_recorded_beside_it(store: Store) {
    // Every fifth is the one before it again.
    let features = Vec::from_iter((1..=40).map(|n| feature(&(n - usize::from(n % 5 == 0)).to_string())));
    let record = async |feature: &Feature| {
        let result = store.record(&[change(feature, 1, vec![start("a")])], Some(by("", "first"))).await;
        assert_eq!(store.events(&feature.run, 0).await.unwrap().len(), 1, "it returned before the commit");
        result
    };
    let results = futures_util::future::join_all(features.iter().map(record)).await;
    assert_eq!(results.iter().filter(|it| matches!(it, Err(Error::Conflict))).count(), 8);
    let claimed = std::collections::HashSet::<_>::from_iter(results.iter().flatten().flatten().map(Lease::step));
    assert_eq!((claimed.len(), store.load().await.unwrap()), (32, [32, 0, 0]));
}

async fn each_step_is_claimed_once(store: Store) {
    store.record(&[change(&feature("f"), 1, (0..40).map(|n| start(&n.to_string())).collect())], None).await.unwrap();
    let work = async |worker| {
        let mut claimed = Vec::new();
        while let Some(lease) = store.claim(by("", worker)).await.unwrap() {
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
    assert!(
        store.claim(Claimant { busy: &[stale.step()], ..by("", "first") }).await.unwrap().is_none(),
        "it is still at it"
    );
    let fresh = store.claim(by("", "second")).await.unwrap().unwrap();
    assert_eq!(fresh.crashes, 1);
    for refused in [store.check(&stale).await, store.renew(&stale).await, end(&store, &feature, &stale, "stale").await]
    {
        assert!(matches!(refused, Err(Error::LeaseLost)));
    }
    store.release(&stale).await.unwrap();
    assert!(store.claim(by("", "third")).await.unwrap().is_none());

    store.release(&fresh).await.unwrap();
    let last = store.claim(by("", "third")).await.unwrap().unwrap();
    assert_eq!(last.crashes, 1, "giving a step back is no crash");
    end(&store, &feature, &last, "fresh").await.unwrap();
    assert_eq!(store.log(last.step()).await.unwrap(), "fresh");
}

async fn pauses_and_queues_keep_steps_back(store: Store) {
    let own = Feature { queue: "own".into(), ..feature("f") };
    store.record(&[change(&own, 1, vec![start("a")])], None).await.unwrap();
    assert!(store.claim(by("", "w")).await.unwrap().is_none());
    for scope in [Scope::All, Scope::Project("shop".into()), Scope::Feature("f".into())] {
        store.set_paused(&scope, true).await.unwrap();
        assert!(
            store.claim(by("own", "w")).await.unwrap().is_none() && store.feature("f").await.unwrap().unwrap().paused
        );
        store.set_paused(&scope, false).await.unwrap();
    }
    store.set_paused(&Scope::Project("other".into()), true).await.unwrap();
    assert!(store.claim(by("own", "w")).await.unwrap().is_some());
}

fn money(cost: u64) -> Amount {
    Amount { tokens: 0, cost }
}

fn booking(wanted: u64, caps: &[Cap]) -> Booking<'_> {
    Booking {
        id: fastrand::i64(1..),
        simulated: false,
        node: "a",
        model: "m",
        subscription: false,
        call: None,
        wanted: money(wanted),
        caps,
    }
}

async fn the_ledger_tells_unknown_from_zero(store: Store) {
    let (_, lease) = with_one_step(&store).await;
    let usage = Usage { input: 3_000_000_000, output: 5, cache_read: 100, cache_write: 0 };
    let caps = [Cap { covers: Covers::Run, allowed: money(100) }];
    for (cost, used) in [(None, 30), (Some(7), 60), (None, 90)] {
        let call = Some(Call { usage, cost, counted: money(30) });
        let standing = store.book(&lease, &Booking { call, ..booking(20, &caps) }).await.unwrap();
        assert_eq!((standing.used, standing.reserved), (vec![money(used)], money(20.min(100 - used))));
    }
    let [row] = &store.costs(None, By::Node, 0..i64::MAX).await.unwrap()[..] else { panic!("one node, one model") };
    assert_eq!((row.calls, row.unpriced, row.cost, row.reserved, row.usage.input), (3, 2, 7, 10, 9_000_000_000));
}

async fn costs_are_told_apart_as_finely_as_asked(store: Store) {
    for id in ["a", "b"] {
        store.record(&[change(&feature(id), 1, vec![start("a")])], None).await.unwrap();
        let lease = store.claim(by("", "w")).await.unwrap().unwrap();
        for node in ["plan", "build"] {
            let call = Some(Call { cost: Some(7), ..Call::default() });
            store.book(&lease, &Booking { node, call, ..booking(0, &[]) }).await.unwrap();
        }
    }
    for (by, lines) in [
        (By::Project, &["  28"][..]),
        (By::Feature, &["a  14", "b  14"]),
        (By::Node, &["a plan 7", "a build 7", "b plan 7", "b build 7"]),
    ] {
        let rows = store.costs(None, by, 0..i64::MAX).await.unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|it| format!("{} {} {}", it.feature, it.node, it.cost))), lines);
    }
}

async fn reservations_never_add_up_to_more_than_a_cap(store: Store) {
    let mut leases = Vec::new();
    for (id, client, simulated) in
        [("a", "Acme", false), ("b", "ACME", false), ("c", "Acme", false), ("d", "Other", false), ("e", "Acme", true)]
    {
        let feature = Feature { client: client.into(), simulated, ..feature(id) };
        store.record(&[change(&feature, 1, vec![start("a")])], None).await.unwrap();
        leases.push(store.claim(by("", "w")).await.unwrap().unwrap());
    }
    let caps = [Cap { covers: Covers::Client { since: 0 }, allowed: money(100) }];
    let reserve = async |n: usize, sum| {
        store.book(&leases[n], &Booking { simulated: n == 4, ..booking(sum, &caps) }).await.unwrap().reserved.cost
    };
    for _ in 0..20 {
        let (a, b, c, other, simulated) =
            tokio::join!(reserve(0, 60), reserve(1, 60), reserve(2, 60), reserve(3, 60), reserve(4, 60));
        assert_eq!((a + b + c, other, simulated), (100, 60, 60));
        tokio::join!(reserve(0, 0), reserve(1, 0), reserve(2, 0));
    }
}

async fn a_reservation_outlives_its_worker(store: Store) {
    let (_, dead) = with_one_step(&store).await;
    let cap = |covers| Cap { covers, allowed: money(100) };
    let caps = [cap(Covers::All { since: 0 }), cap(Covers::All { since: i64::MAX }), cap(Covers::Step)];
    store.book(&dead, &booking(70, &caps)).await.unwrap();
    store.expire("first").await.unwrap();
    let next = store.claim(by("", "second")).await.unwrap().unwrap();
    let standing = store.book(&next, &booking(70, &caps)).await.unwrap();
    assert_eq!((standing.reserved, standing.used), (money(30), vec![money(70), money(0), money(0)]));
}

async fn one_feature_asks_for_all_that_wait(store: Store) {
    let (asker, waiter) = (feature("asker"), feature("waiter"));
    let waits = Effect::Start(Task { pause: Some("account".into()), ..Task::default() });
    store.record(&[change(&asker, 1, vec![]), change(&waiter, 1, vec![waits])], None).await.unwrap();
    let pause = |ends_at, by: Option<&str>| Pause {
        scope: "account".into(),
        cause: "why".into(),
        ends_at,
        asked_by: by.map(Into::into),
    };
    assert!(store.pause(&pause(Some(1), None)).await.unwrap() && store.pauses().await.unwrap().is_empty());
    assert!(store.pause(&pause(None, Some("asker"))).await.unwrap());
    assert!(
        !store.pause(&pause(None, Some("waiter"))).await.unwrap() && !store.pause(&pause(Some(5), None)).await.unwrap()
    );
    assert!(store.claim(by("", "w")).await.unwrap().is_none() && !store.has_work("", false).await.unwrap());
    assert_eq!(store.feature("waiter").await.unwrap().unwrap().waits_for.unwrap(), "why");

    let answer = Event::Answered(Answer { choice: Choice::Retry, ..Answer::default() });
    store.record(&[Change { event: &answer, ..change(&asker, 2, vec![]) }], None).await.unwrap();
    assert!(store.claim(by("", "w")).await.unwrap().is_some());
}

async fn memory_stays_with_its_client(store: Store) {
    let features = [
        feature("kept"),
        feature("own"),
        Feature { simulated: true, ..feature("simulated") },
        Feature { client: "Other".into(), ..feature("client") },
        Feature { repository: "other".into(), ..feature("repository") },
        Feature { project: "other".into(), ..feature("project") },
    ];
    for feature in &features {
        store
            .record(&[change(feature, 1, vec![Effect::Remember(Source::Answer, feature.id.clone())])], None)
            .await
            .unwrap();
    }
    let [memo] = &store.memory_for(&features[1], 10).await.unwrap()[..] else { panic!("one entry is for it") };
    assert_eq!((memo.text.as_str(), store.memory(Some("shop")).await.unwrap().len()), ("kept", 4));
    assert!(store.forget(memo.id).await.unwrap() && !store.forget(memo.id).await.unwrap());
}

async fn a_notice_stays_until_it_is_settled(store: Store) {
    let notice = |id: &str, channel: &str| Notice { id: id.into(), channel: channel.into(), ..Notice::default() };
    let (first, second) = (notice("1", "a"), notice("2", "a"));
    let notices = vec![first.clone(), second.clone()];
    store.record(&[Change { notices, ..change(&feature("f"), 1, vec![]) }], None).await.unwrap();
    let claim =
        async || store.claim_notice(false).await.unwrap().map(|it| format!("{}{} {}", it.channel, it.id, it.attempts));
    assert_eq!([claim().await, claim().await], [Some("a1 1".into()), None]);
    store.post(&[notice("1", "b")], false).await.unwrap();
    assert_eq!(claim().await.unwrap(), "b1 1");
    store.settle_notice(&first, Some(Duration::ZERO)).await.unwrap();
    assert_eq!(claim().await.unwrap(), "a1 2");
    store.settle_notice(&first, None).await.unwrap();
    store.settle_notice(&first, Some(Duration::ZERO)).await.unwrap();
    store.post(&[first], false).await.unwrap();
    assert_eq!([claim().await, claim().await], [Some("a2 1".into()), None]);
}

async fn odd_bytes_are_stored(store: Store) {
    let (feature, lease) = with_one_step(&store).await;
    end(&store, &feature, &lease, "a\0b'; DROP TABLE steps; {now} $1").await.unwrap();
    assert_eq!(store.log(lease.step()).await.unwrap(), "ab'; DROP TABLE steps; {now} $1");
    let steps = store.steps("f").await.unwrap();
    assert!(steps[0].result.as_ref().unwrap().describe().1.starts_with("a\0b"));
}
