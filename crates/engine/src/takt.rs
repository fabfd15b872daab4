//! Releases queued features on their project's takt.
//!
//! A feature is due from the first tick after it was queued. No tick is stored, so none can be lost or fire twice,
//! ticks that were missed collapse into one, and workers need not agree on who keeps the beat.

use jiff::Timestamp;
use nachtwerk_core::run::Event;
use nachtwerk_formats::takt::Takt;
use nachtwerk_store::Filter;

use crate::factory::With;
use crate::views::timestamp;
use crate::{Error, Factory, Result};

pub fn due(takt: &Takt, queued_at: i64) -> Option<Timestamp> {
    takt.next(timestamp(queued_at))
}

impl Factory {
    /// Releases the features of `project` that are due. `oldest` is when the first of them was queued.
    ///
    /// With `regardless`, a remote that does not answer holds them back no longer. They start on the base that they
    /// were queued with, and the first step that needs the remote asks a human.
    pub(crate) async fn release_due(&self, project: &str, oldest: i64, regardless: bool) -> Result<()> {
        let project = self.config.project(Some(project))?;
        let takt = project.takt().map_err(|error| Error::Input(error.to_string()))?;
        let now = timestamp(self.store.now().await?);
        let is_due = |queued_at| due(&takt, queued_at).is_some_and(|due| due <= now);
        if !is_due(oldest) {
            return Ok(());
        }
        let base = match project.remote().head().await {
            Err(_) if regardless => None,
            head => Some(head?.0),
        };
        let event = Event::Released { base };
        let mut trouble = Ok(());
        for feature in
            self.store.features(Filter::Held(&project.name)).await?.iter().take_while(|f| is_due(f.queued_at))
        {
            match self.record(feature, &event, &With::default()).await {
                Ok(_) => tracing::info!("{}: released by the takt", feature.id),
                // Another worker was quicker, or the feature has just ended.
                Err(Error::Illegal { .. }) => {}
                Err(error) => trouble = Err(error),
            }
        }
        trouble
    }
}
