//! Lets events that wait for SQLite's one writer share a transaction, and so one flush to disk.
//!
//! Each writes in its turn and then queues again, behind all who were waiting. The first to come round commits for all.
//! Nobody waits for company, and nobody returns before the commit.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard, SetOnce};
use tokio::time::timeout;

use crate::{Change, Claimant, Lease, Result, Store, Tx};

/// While another process holds the file's lock, each one in the queue would wait for it anew.
const PATIENCE: Duration = Duration::from_secs(30);

/// The turn to write, and the group that can be joined. One whose members have all left is rolled back.
pub type Turn = Arc<Mutex<Weak<Group>>>;

#[derive(Default)]
pub struct Group {
    /// Taken out by whoever uses it, so that a failure or a cancelled call ends it.
    tx: Mutex<Option<Tx>>,
    committed: SetOnce<()>,
}

impl Store {
    /// None if it is not recorded, through its own fault or another member's. Only a try on its own can tell which.
    pub(crate) async fn record_in_group(
        &self,
        changes: &[Change<'_>],
        next: Option<Claimant<'_>>,
    ) -> Result<Option<Option<Lease>>> {
        let mut turn = timeout(PATIENCE, self.turn.lock()).await.map_err(|_| sqlx::Error::PoolTimedOut)?;
        let group = turn.upgrade().unwrap_or_default();
        let open = group.tx.lock().await.take();
        let (group, mut tx) = match open {
            Some(tx) => (group, tx),
            None => (Arc::default(), self.begin().await?),
        };
        let Ok(lease) = self.enter_changes(&mut tx, changes, next).await else { return Ok(None) };
        *group.tx.lock().await = Some(tx);
        *turn = Arc::downgrade(&group);
        drop(turn);

        tokio::select! {
            _ = group.committed.wait() => {}
            // In a task of its own, so that the others learn the outcome even if this call is cancelled.
            turn = self.turn.clone().lock_owned() => drop(tokio::spawn(group.clone().commit(turn)).await),
        }
        Ok(group.committed.initialized().then_some(lease))
    }
}

impl Group {
    async fn commit(self: Arc<Self>, _turn: OwnedMutexGuard<Weak<Self>>) {
        let open = self.tx.lock().await.take();
        if let Some(tx) = open
            && tx.commit().await.is_ok()
        {
            let _ = self.committed.set(());
        }
    }
}
