//! The agent's own node. Of the agent's patches, only those of `allocatable` are applied.

use serde_json::{Value, json};

use super::ApiServer;

pub fn first_version() -> Value {
    let info =
        json!({"containerRuntimeVersion": "containerd://2.1.0", "kubeletVersion": "v1.34.1"});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "node", "uid": "node-uid"},
        "status": {"nodeInfo": info},
    })
}

impl ApiServer {
    pub fn node(&self) -> Value {
        let events = self.node_events.borrow();
        events.log.last().map_or_else(first_version, |event| event["object"].clone())
    }

    pub fn change_node(&self, edit: impl FnOnce(&mut Value)) {
        let mut node = self.node();
        edit(&mut node);
        self.node_events.send_modify(|events| {
            node["metadata"]["resourceVersion"] = json!((events.log.len() + 1).to_string());
            events.log.push(json!({"type": "MODIFIED", "object": node}));
        });
    }

    /// From now on, watches of the node show no change. Listings do.
    pub fn hold_node_watches(&self) {
        self.node_events.send_modify(|events| events.held_at = Some(events.log.len()));
    }

    /// What kubelet does with each of its reports.
    pub fn set_allocatable(&self, resource: &str, count: &str) {
        self.change_node(|node| node["status"]["allocatable"][resource] = json!(count));
    }

    pub(super) fn patch_node(&self, patch: &Value) -> Value {
        for (resource, count) in patch["status"]["allocatable"].as_object().into_iter().flatten() {
            self.set_allocatable(resource, count.as_str().unwrap());
        }
        self.node()
    }
}
