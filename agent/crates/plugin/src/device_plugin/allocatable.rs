//! Tells the scheduler at once that the ids of a pod which is ending, or is to be evicted, will not
//! become free.
//!
//! Kubelet reports its healthy ids to the API server only every 10 s. A pod can end sooner, and the
//! scheduler would then bind another to room that is not there, which kubelet fails for good.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use npu_agent_api::Api;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

const PURPOSE: &str = "lower the node's allocatable";
/// A failed write no longer matters once kubelet has reported by itself.
const KUBELET_REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct AllocatableWriter {
    pub api: Api,
    pub node_name: Option<String>,
}

impl AllocatableWriter {
    /// Writes each new count once. Kubelet's next report makes up for a write that fails, and
    /// corrects one that is out of date.
    pub async fn write_counts(
        &self,
        resource: &str,
        mut counts: watch::Receiver<usize>,
    ) -> Result<Infallible> {
        let Some(node_name) = &self.node_name else { return std::future::pending().await };
        let nodes = kube::Api::<Node>::all(self.api.connected().await?);
        let options = PatchParams::default();
        let api = self.api.scoped();
        counts.changed().await?;
        loop {
            let count = counts.borrow_and_update().to_string();
            let patch = Patch::Merge(json!({"status": {"allocatable": {resource: count}}}));
            let _ = api.write(PURPOSE, nodes.patch_status(node_name, &options, &patch)).await;
            if let Ok(changed) = timeout(KUBELET_REPORT_INTERVAL, counts.changed()).await {
                changed?;
            } else {
                api.not_needed(PURPOSE);
                counts.changed().await?;
            }
        }
    }
}
