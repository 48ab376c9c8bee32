//! Works out the patches that bring the Node object to its wanted state, without I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use npu_agent_allocation::placement;
use npu_agent_mindcluster::{device_info, level_list, node_metadata, recover_labels};
use npu_agent_model::{ChipView, Labels, Pods, Snapshot, Taint};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::condition::{self, Condition, chip_summary};
use crate::config::ClusterConfig;
use crate::machine::{Machine, without_removed_models};
use crate::ownership::OwnedKeys;
use crate::permit::census;
use crate::summary::{self, Summary};
use crate::taints;
use crate::withdraw::has_no_chips;

pub const CONDITION: &str = "NPUHealthy";
pub(crate) const HEALTHY_LABEL: &str = "npu-agent.io/healthy";
const LARGEST_FREE_LABEL: &str = "npu-agent.io/largest-free-group";
const UNFIT_TAINT: &str = "npu-agent.io/unfit";
const LAST_APPLIED_ANNOTATION: &str = "npu-agent.io/managed";

/// Labels or annotations to set. `None` deletes one.
type Edits = BTreeMap<String, Option<String>>;

/// What the agent has put on the node, stored in an annotation. When the settings change, the agent
/// removes these and leaves everyone else's alone.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastApplied {
    labels: BTreeSet<String>,
    /// Key and effect.
    pub taints: BTreeSet<(String, String)>,
    pub recovering: recover_labels::LastApplied,
    #[serde(skip_serializing_if = "Option::is_none")]
    machine: Option<Machine>,
    /// The summary annotation is kept up to date. An agent from before the summary drops this key.
    pub summary: bool,
}

impl LastApplied {
    pub fn of(node: &Node) -> Self {
        Self::among(node.annotations())
    }

    pub(crate) fn among(annotations: &BTreeMap<String, String>) -> Self {
        annotations
            .get(LAST_APPLIED_ANNOTATION)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }
}

/// Whether the agent may have labelled the node for another machine than the one that it has now.
pub(crate) fn may_be_outdated(node: &Node, snapshot: &Snapshot, config: &ClusterConfig) -> bool {
    let installed = without_removed_models(npu_agent_mindcluster::view(snapshot));
    let Some(machine) = Machine::of(&installed, config.simulated) else { return false };
    match LastApplied::of(node).machine {
        Some(before) => !before.is_like(&machine),
        None => node.labels().contains_key(HEALTHY_LABEL),
    }
}

/// A merge patch for labels, annotations and taints, if any differ. It names the node's version, so
/// the API server refuses it if the node has changed since.
///
/// `owned` must be given if [`may_be_outdated`] says so. Those keys are then worked out afresh.
pub(crate) fn patch(
    node: &Node,
    owned: Option<OwnedKeys>,
    snapshot: &Snapshot,
    pods: &Pods,
    config: &ClusterConfig,
) -> Option<Value> {
    let before = LastApplied::of(node);
    let vendor_view = npu_agent_mindcluster::view(snapshot);
    let installed = without_removed_models(vendor_view.clone());
    let machine = match (&owned, before.machine.clone()) {
        (None, Some(same)) => Some(same),
        _ => Machine::of(&installed, config.simulated),
    };
    let mut outdated = owned.unwrap_or_default();
    if before.machine.is_none() {
        // It is probably the same machine, and the annotations hold what cannot always be read again.
        outdated.annotations.clear();
    }

    let mut configured = configured_labels(snapshot, config);
    // Listed with these, so that after a rollback an older agent removes it.
    configured.insert(census::LABEL.to_owned(), census::work_must_leave(snapshot).to_string());
    let mut wanted_labels =
        node_metadata::labels(&installed, &without(node.labels(), &outdated.labels));
    wanted_labels.extend(count_labels(snapshot, pods));
    wanted_labels.extend(configured.clone());
    // Each label that was applied before is deleted, unless it is set again below.
    let mut labels: Edits =
        before.labels.iter().chain(&outdated.labels).map(|key| (key.clone(), None)).collect();
    for (key, value) in wanted_labels {
        labels.insert(key, Some(Labels::valid_value(&value)));
    }
    let mut recovering = recover_labels::waiting(&vendor_view);
    for (key, chips) in &recovering {
        labels.insert(key.clone(), recover_labels::value(chips));
    }
    recovering.retain(|_, chips| !chips.is_empty());

    let present_taints =
        node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    let (taints, our_taints) =
        taints::merge(&present_taints, &wanted_taints(snapshot, config), &before.taints);

    let applied = LastApplied {
        labels: configured.into_keys().collect(),
        taints: our_taints,
        recovering,
        machine,
        summary: true,
    };
    let mut annotations: Edits =
        outdated.annotations.iter().map(|key| (key.clone(), None)).collect();
    let kept = without(node.annotations(), &outdated.annotations);
    annotations.extend(node_metadata::annotations(&vendor_view, &kept, config.hot_reset));
    level_list::add_to(&mut annotations, &vendor_view, internal_ip(node));
    annotations.insert(LAST_APPLIED_ANNOTATION.to_owned(), Some(json!(applied).to_string()));
    let summary = Summary::of(snapshot, pods, config.mindcluster);
    annotations.insert(summary::ANNOTATION.to_owned(), Some(summary.annotation()));

    let labels = differences(labels, node.labels());
    let annotations = differences(annotations, node.annotations());
    let taints_differ = taints != present_taints;
    if labels.is_empty() && annotations.is_empty() && !taints_differ {
        return None;
    }
    let mut patch = json!({"metadata": {
        "resourceVersion": node.resource_version(),
        "labels": labels,
        "annotations": annotations,
    }});
    if taints_differ {
        patch["spec"] = json!({"taints": taints});
    }
    Some(patch)
}

/// A merge patch for a node that has no chips, if one is needed. Such a node has a summary only to
/// say why its driver does not load. Labels from earlier chips are withdrawn first.
pub(crate) fn patch_without_chips(node: &Node, snapshot: &Snapshot) -> Option<Value> {
    if !has_no_chips(snapshot) || node.labels().contains_key(HEALTHY_LABEL) {
        return None;
    }
    let summary = Summary::of(snapshot, &Pods::default(), false);
    let wanted = summary.driver_error.is_some().then(|| summary.annotation());
    (node.annotations().get(summary::ANNOTATION) != wanted.as_ref())
        .then(|| json!({"metadata": {"annotations": {summary::ANNOTATION: wanted}}}))
}

fn without(
    entries: &BTreeMap<String, String>,
    keys: &BTreeSet<String>,
) -> BTreeMap<String, String> {
    let mut entries = entries.clone();
    entries.retain(|key, _| !keys.contains(key));
    entries
}

/// The labels from the devices' own descriptions and from the `node-labels` setting.
fn configured_labels(snapshot: &Snapshot, config: &ClusterConfig) -> BTreeMap<String, String> {
    let of_devices = snapshot.chips.iter().flat_map(|chip| chip.device.node_labels.clone());
    of_devices.chain(config.node_labels.0.clone()).collect()
}

/// Only the primary driver's chips count, since a selector has no use for a sum of unlike devices.
fn count_labels(snapshot: &Snapshot, pods: &Pods) -> [(String, String); 2] {
    let is_counted = |chip: &&ChipView| chip.offered() && snapshot.is_primary(chip.device.backend);
    let healthy = || snapshot.chips.iter().filter(is_counted).map(|chip| &*chip.device);
    let in_use = device_info::in_use(snapshot, pods);
    let free = healthy().filter(|device| !in_use.contains(&device.id));
    [
        (HEALTHY_LABEL.to_owned(), healthy().count().to_string()),
        (LARGEST_FREE_LABEL.to_owned(), placement::largest_connected(free).to_string()),
    ]
}

fn wanted_taints(snapshot: &Snapshot, config: &ClusterConfig) -> Vec<Taint> {
    let mut wanted = Vec::from_iter(config.taint.clone());
    if config.taint_when_unfit && !snapshot.chips.iter().any(ChipView::offered) {
        let key = UNFIT_TAINT.to_owned();
        wanted.push(Taint { key, value: String::new(), effect: "NoSchedule" });
    }
    wanted
}

/// Empty if the node has none.
fn internal_ip(node: &Node) -> &str {
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    addresses.find(|entry| entry.type_ == "InternalIP").map_or("", |entry| &entry.address)
}

fn differences(mut wanted: Edits, present: &BTreeMap<String, String>) -> Edits {
    wanted.retain(|key, value| present.get(key) != value.as_ref());
    wanted
}

/// The fields of the node's status that differ, as a strategic patch.
pub(crate) fn status_patch(node: &Node, snapshot: &Snapshot, now: &str) -> Option<Value> {
    let mut status = Map::new();
    if let Some(condition) = chips_condition(snapshot).and_then(|wanted| wanted.patch(node, now)) {
        status.insert("conditions".to_owned(), json!([condition]));
    }
    let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref());
    if let Some(leftover) = node_metadata::leftover_resource(&npu_agent_mindcluster::view(snapshot))
        && capacity.is_some_and(|resources| resources.contains_key(leftover))
    {
        status.insert("capacity".to_owned(), json!({leftover: null}));
        status.insert("allocatable".to_owned(), json!({leftover: null}));
    }
    (!status.is_empty()).then_some(Value::Object(status))
}

/// Operators wait for the condition before they start the driver's installer. So during a pause it
/// stays as it is until the driver is closed.
fn chips_condition(snapshot: &Snapshot) -> Option<Condition> {
    if snapshot.pause.is_some() {
        return snapshot.closed_for_pause().then(|| Condition {
            kind: CONDITION,
            status: "Unknown",
            reason: "Paused",
            message: "the node is paused, and the driver is closed".to_owned(),
        });
    }
    let unfit: Vec<_> =
        snapshot.chips.iter().filter(|chip| !chip.offered()).filter_map(chip_summary).collect();
    let (status, reason, message) = if unfit.is_empty() {
        ("True", "AllChipsFit", format!("all {} chips are fit", snapshot.chips.len()))
    } else {
        ("False", "ChipsUnfit", condition::message(&unfit))
    };
    Some(Condition { kind: CONDITION, status, reason, message })
}
