//! A writer's copy of the object that it reconciles.

use anyhow::Result;
use npu_agent_api::{Api, Changes, GATHER, watch};
use tokio::time::sleep;

pub struct Watched<K> {
    /// The object as the watch last showed it, or as the writer's last write returned it.
    pub current: Option<K>,
    watch: watch::One<K>,
    changes: Changes,
}

impl<K: Clone> Watched<K> {
    /// Waits for the watch's first listing.
    pub async fn listed(api: &Api, mut watch: watch::One<K>) -> Result<Self> {
        let changes = api.changes();
        let current = watch.next().await?;
        Ok(Self { current, watch, changes })
    }

    /// Takes the watch's latest version, if there is a new one.
    pub fn refresh(&mut self) {
        self.watch.refresh(&mut self.current);
    }

    /// Returns shortly after the object, the snapshot or the pods have changed.
    pub async fn wait_for_change(&mut self) -> Result<()> {
        tokio::select! {
            changed = self.changes.next() => changed?,
            changed = self.watch.update(&mut self.current) => changed?,
        }
        sleep(GATHER).await;
        Ok(())
    }
}
