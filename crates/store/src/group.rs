//! Lets events that wait for SQLite's one writer share a transaction, and so one flush to disk.
//!
//! Each writes in its turn and then queues again, behind all who were waiting. The first to come round commits for all.
//! Nobody waits for company, and nobody returns before the commit.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use crate::{Change, Claimant, Lease, Result, Store, Tx};

/// The turn to write, and the group that can be joined. One whose members have all left is rolled back.
pub type Turn = Arc<Mutex<Weak<Mutex<Group>>>>;

#[derive(Default)]
pub struct Group {
    /// Taken out by whoever uses it, so that a failure or a cancelled call ends it.
    tx: Option<Tx>,
    is_committed: bool,
}

impl Store {
    /// None if it is not recorded, through its own fault or another member's. Only a try on its own can tell which.
    pub(crate) async fn record_in_group(
        &self,
        changes: &[Change<'_>],
        next: Option<Claimant<'_>>,
    ) -> Result<Option<Option<Lease>>> {
        let mut turn = self.turn.lock().await;
        let mut group = turn.upgrade().unwrap_or_default();
        let open = group.lock().await.tx.take();
        let mut tx = match open {
            Some(tx) => tx,
            None => {
                group = Arc::default();
                self.begin().await?
            }
        };
        let Ok(lease) = self.enter_changes(&mut tx, changes, next).await else { return Ok(None) };
        group.lock().await.tx = Some(tx);
        *turn = Arc::downgrade(&group);
        drop(turn);

        let turn = self.turn.clone().lock_owned().await;
        // A task of its own, so that the others learn the outcome even if this call is cancelled.
        let commit = tokio::spawn(async move {
            let (_turn, mut group) = (turn, group.lock().await);
            if let Some(tx) = group.tx.take() {
                group.is_committed = tx.commit().await.is_ok();
            }
            group.is_committed
        });
        Ok(matches!(commit.await, Ok(true)).then_some(lease))
    }
}
