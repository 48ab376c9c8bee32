//! Which of a node's labels and annotations are the agent's.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

/// The agent's name in the node's `managedFields`.
pub const MANAGER: &str = "npu-agent";

/// The keys that the agent was the last to change. One that an admin has set or edited is not here.
#[derive(Default)]
pub struct OwnedKeys {
    pub labels: BTreeSet<String>,
    pub annotations: BTreeSet<String>,
}

impl OwnedKeys {
    /// The node must still have its managed fields.
    pub fn of(node: &Node) -> Self {
        Self { labels: keys(node, "f:labels"), annotations: keys(node, "f:annotations") }
    }
}

fn keys(node: &Node, section: &str) -> BTreeSet<String> {
    node.managed_fields()
        .iter()
        .filter(|entry| entry.manager.as_deref() == Some(MANAGER))
        .filter_map(|entry| entry.fields_v1.as_ref())
        .filter_map(|fields| fields.0["f:metadata"][section].as_object())
        .flat_map(|fields| fields.keys())
        .filter_map(|field| Some(field.strip_prefix("f:")?.to_owned()))
        .collect()
}
