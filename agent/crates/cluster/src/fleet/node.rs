//! What is kept of a Node object.

use std::collections::BTreeMap;

use npu_agent_mindcluster::node_metadata::CHIP_NAME;
use npu_agent_model::PAUSED_LABEL;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::ids::{chips_of, is_ascend_resource};
use super::list::{Condition, Metadata, Strings};
use crate::node_plan::{CONDITION, HEALTHY_LABEL, LastApplied};
use crate::summary::{self, Summary};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: Strings,
    allocatable: Strings,
    conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
pub enum NodeState {
    Ready,
    /// Ready, and closed to new pods.
    Cordoned,
    NotReady,
}

/// Numbers of kubelet's ids, by resource.
pub type Counts = BTreeMap<String, usize>;

pub struct NodeFacts {
    pub name: String,
    pub state: NodeState,
    /// When the node stopped being ready, in Unix seconds.
    pub not_ready_since: Option<u64>,
    /// Of the resources that the agent or the vendor's plugin may serve.
    pub capacity: Counts,
    pub allocatable: Counts,
    /// The whole-chip resource that the label `accelerator` names.
    pub family: Option<String>,
    pub model: String,
    pub driver: Option<String>,
    pub cores_per_chip: Option<usize>,
    /// The number of chips in the annotation `baseDeviceInfos`.
    pub described_chips: usize,
    pub asked_to_pause: bool,
    /// This and the next two are what an agent wrote. They outlast it.
    pub healthy_label: Option<usize>,
    pub condition: Option<Condition>,
    pub summary: Option<Summary>,
}

impl NodeFacts {
    pub fn of(node: NodeObject) -> Self {
        let Metadata { name, labels, annotations, .. } = node.metadata;
        let condition = |kind| node.status.conditions.iter().find(|found| found.kind == kind);
        let state = match condition("Ready") {
            Some(ready) if ready.status == "True" && node.spec.unschedulable => NodeState::Cordoned,
            Some(ready) if ready.status == "True" => NodeState::Ready,
            _ => NodeState::NotReady,
        };
        let not_ready_since = condition("Ready")
            .filter(|_| state == NodeState::NotReady)
            .and_then(|ready| ready.last_transition.as_ref()?.0.as_second().try_into().ok());

        let healthy_label = labels.get(HEALTHY_LABEL).and_then(|text| count(text));
        // An older agent leaves a newer one's summary on the node, but drops the record of it.
        let is_kept_up = healthy_label.is_none() || LastApplied::among(&annotations).summary;
        let summary = annotations.get(summary::ANNOTATION).filter(|_| is_kept_up);
        let summary = summary.and_then(|text| Summary::read(text));

        let is_served = |resource: &str| {
            let mut summarised = summary.iter().flat_map(|summary| &summary.resources);
            is_ascend_resource(resource) || summarised.any(|known| known.name == resource)
        };
        let counts = |quantities: &Strings| -> Counts {
            let served = quantities.iter().filter(|(resource, _)| is_served(resource));
            served.filter_map(|(resource, text)| Some((resource.clone(), count(text)?))).collect()
        };
        let family = labels.get("accelerator").and_then(|label| label.strip_prefix("huawei-"));
        Self {
            name,
            state,
            not_ready_since,
            capacity: counts(&node.status.capacity),
            allocatable: counts(&node.status.allocatable),
            family: family.map(|family| format!("huawei.com/{family}")),
            model: labels.get(CHIP_NAME).cloned().unwrap_or_default(),
            driver: labels.get("huawei.com/driver.version").cloned(),
            cores_per_chip: labels
                .get("servertype")
                .and_then(|text| count(text.rsplit('-').next()?)),
            described_chips: described_chips(&annotations),
            asked_to_pause: labels
                .get(PAUSED_LABEL)
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
            healthy_label,
            condition: condition(CONDITION).cloned(),
            summary,
        }
    }

    /// Whether anything says that the node has, or should have, chips.
    pub fn has_chips(&self) -> bool {
        self.summary.is_some()
            || self.family.is_some()
            || self.healthy_label.is_some()
            || self.has_capacity()
    }

    /// Kubelet counts no ids under DRA, or once a plugin has been gone for 5 minutes.
    pub fn has_capacity(&self) -> bool {
        self.capacity.values().any(|ids| *ids > 0)
    }

    /// Kubelet stops offering a plugin's ids as soon as the plugin has gone.
    pub fn offers_ids(&self) -> bool {
        self.allocatable.values().any(|ids| *ids > 0)
    }

    pub fn is_paused(&self) -> bool {
        let reason = self.condition.as_ref().and_then(|condition| condition.reason.as_deref());
        reason == Some("Paused")
    }

    /// Forgets what an agent wrote before the vendor's plugin took over.
    pub fn forget_agent(&mut self) {
        self.summary = None;
        if self.healthy_label.take().is_some() {
            self.condition = None;
        }
    }
}

/// The API server writes a whole number of thousands with a suffix, as in `2k`.
fn count(quantity: &str) -> Option<usize> {
    let (digits, factor) =
        quantity.strip_suffix('k').map_or((quantity, 1), |digits| (digits, 1000));
    Some(usize::from(digits.parse::<u16>().ok()?) * factor)
}

fn described_chips(annotations: &Strings) -> usize {
    let entries: Option<BTreeMap<String, IgnoredAny>> =
        annotations.get("baseDeviceInfos").and_then(|text| serde_json::from_str(text).ok());
    chips_of(entries.unwrap_or_default().keys()).len()
}
