//! The ids of the pods that run and have not begun to end.
//!
//! A scheduler takes a node's free room to be its healthy ids minus its pods' requests. A busy id
//! that turned Unhealthy would be subtracted twice, and so cost a free one. Such an id therefore
//! stays Healthy while its chip is only withheld, and must turn Unhealthy before kubelet frees it.

use std::collections::BTreeSet;
use std::convert::Infallible;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::ListedResources;
use npu_agent_engine::NodeReader;
use npu_agent_model::{KubeletId, PodName, Pods, Snapshot};
use tokio::sync::watch;

use crate::channel::send_if_changed;

/// `None` until kubelet has been asked once.
pub type BusyIds = Option<BTreeSet<KubeletId>>;

/// `listings` gets its first change when kubelet has been asked, and holds `None` while kubelet
/// does not answer.
pub async fn watch_busy_ids(
    api: Api,
    reader: NodeReader,
    mut listings: watch::Receiver<Option<ListedResources>>,
    busy: watch::Sender<BusyIds>,
) -> Infallible {
    let mut changes = api.changes();
    let mut pods = PodHistory::default();
    let mut running = listings.changed().await.is_ok();
    while running {
        let listing = listings.borrow_and_update().clone();
        pods.update(api.pods().unwrap_or_default(), listing.as_ref());
        send_if_changed(&busy, Some(pods.busy_ids(listing.as_ref(), &reader.current())));
        running = tokio::select! {
            changed = listings.changed() => changed.is_ok(),
            changed = changes.next() => changed.is_ok(),
        };
    }
    // The agent is stopping.
    std::future::pending().await
}

/// The pods in the watch, and those that have left it while kubelet's listing lags.
#[derive(Default)]
struct PodHistory {
    watched: Pods,
    /// The names whose listed ids belong to a deleted pod, even if a new pod has the name.
    deleted: BTreeSet<PodName>,
}

impl PodHistory {
    fn update(&mut self, watched: Pods, listing: Option<&ListedResources>) {
        for (name, before) in &self.watched {
            if watched.get(name).is_none_or(|pod| pod.uid != before.uid) {
                self.deleted.insert(name.clone());
            }
        }
        self.deleted.retain(|name| {
            listing.is_some_and(|listing| listing.device_plugin_pods.contains(name))
                && watched.get(name).is_none_or(|successor| !successor.started)
        });
        self.watched = watched;
    }

    /// A pod that the watch has never shown counts as running, since there may be no API server.
    fn is_ending(&self, name: &PodName) -> bool {
        self.deleted.contains(name) || self.watched.get(name).is_some_and(|pod| pod.is_ending())
    }

    fn busy_ids(
        &self,
        listing: Option<&ListedResources>,
        snapshot: &Snapshot,
    ) -> BTreeSet<KubeletId> {
        let mut busy = BTreeSet::new();
        for (id, container) in listing.iter().flat_map(|listing| &listing.holders) {
            if !self.is_ending(&container.pod_name()) {
                busy.insert(id.clone());
            }
        }
        // Kubelet does not list the ids that only an init container has.
        for recorded in snapshot.recorded_ids() {
            let pod = self.watched.get(recorded.pod);
            if pod.is_some_and(|pod| pod.uid == recorded.uid && !pod.is_ending())
                && listing.is_none_or(|listing| listing.pods.contains(recorded.pod))
            {
                busy.insert(recorded.id.clone());
            }
        }
        busy
    }
}
