//! Reads the node annotation with which operators cordon chips.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_model::{Snapshot, excerpt, is_called};
use npu_hal::DeviceId;

const ANNOTATION: &str = "npu-agent.io/cordon";

/// The chips that the annotation names, and a problem to show if it names anything else.
pub fn cordoned(node: &Node, snapshot: &Snapshot) -> (BTreeSet<DeviceId>, Option<String>) {
    let list = node.annotations().get(ANNOTATION).map_or("", String::as_str);
    let mut chips = BTreeSet::new();
    let mut first_unknown = None;
    for name in list.split([',', ' ', '\n', '\r', '\t']).filter(|name| !name.is_empty()) {
        let mut devices = snapshot.chips.iter().map(|chip| &chip.device);
        if let Some(device) = devices.find(|device| is_called(device, name, snapshot.primary)) {
            chips.insert(device.id.clone());
        } else if first_unknown.is_none() {
            first_unknown = Some(name);
        }
    }
    let problem = first_unknown.map(|name| {
        format!(
            "{ANNOTATION} names {:?}, so it lifts no cordon; this node has chips {}",
            excerpt(name),
            valid_names(snapshot).join(", ")
        )
    });
    (chips, problem)
}

fn valid_names(snapshot: &Snapshot) -> Vec<String> {
    let mut names = Vec::new();
    for chip in &snapshot.chips {
        if snapshot.is_primary(chip.device.backend) {
            names.push(chip.device.physical.to_string());
        } else {
            names.push(chip.device.id.to_string());
        }
    }
    names
}
