//! The difference between the Node object and what it should say.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{self as k8s, Node};
use kube::ResourceExt;
use npu_hal::DeviceId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Labels, Settings};
use npu_agent_model::{ChipView, Impact, Snapshot, is_called, placement};
use npu_agent_model::excerpt;
use npu_agent_mindcluster::{self, device_info, level_list, node_metadata, recover_labels};
use npu_agent_model::Pods;

pub const CONDITION: &str = "NPUHealthy";
/// Our name in the node's `managedFields`, by which `cleanup` knows what we wrote.
pub const MANAGER: &str = "npu-agent";
pub const HEALTHY: &str = "npu-agent.io/healthy";
const LARGEST_FREE: &str = "npu-agent.io/largest-free-group";
const UNFIT: &str = "npu-agent.io/unfit";
const CORDON: &str = "npu-agent.io/cordon";
const RECEIPT: &str = "npu-agent.io/managed";
pub const MAX_MESSAGE_CHARACTERS: usize = 2048;

/// What we put on the node, so that we remove it when the settings change, and nothing else.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastApplied {
    labels: BTreeSet<String>,
    /// Key and effect.
    pub taints: BTreeSet<(String, String)>,
    pub recovering: recover_labels::LastApplied,
}

impl LastApplied {
    pub fn of(node: &Node) -> Self {
        node.annotations()
            .get(RECEIPT)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }
}

/// The chips that the annotation names, and a complaint if it names anything else.
pub fn cordoned(node: &Node, snapshot: &Snapshot) -> (BTreeSet<DeviceId>, Option<String>) {
    let list = node.annotations().get(CORDON).map_or("", String::as_str);
    let (mut chips, mut complaint) = (BTreeSet::new(), None);
    for name in list.split([',', ' ', '\n', '\r', '\t']).filter(|name| !name.is_empty()) {
        let mut named = snapshot.chips.iter().map(|chip| &chip.device);
        match named.find(|it| is_called(it, name, snapshot.primary)) {
            Some(device) => drop(chips.insert(device.id.clone())),
            None => complaint = complaint.or(Some(name)),
        }
    }
    let name = |chip: &ChipView| match snapshot.is_primary(chip.device.backend) {
        true => chip.device.physical.to_string(),
        false => chip.device.id.to_string(),
    };
    let valid = || Vec::from_iter(snapshot.chips.iter().map(name)).join(", ");
    (
        chips,
        complaint.map(|name| {
            format!(
                "{CORDON} names {:?}, so it lifts no cordon; this node has chips {}",
                excerpt(name),
                valid()
            )
        }),
    )
}

fn differences(
    wanted: BTreeMap<String, Option<String>>,
    present: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    wanted.into_iter().filter(|(key, value)| present.get(key) != value.as_ref()).collect()
}

/// A merge patch for labels, annotations and taints. It holds only if the node is still as seen.
pub fn patch(node: &Node, snapshot: &Snapshot, pods: &Pods, settings: &Settings) -> Option<Value> {
    let before = LastApplied::of(node);
    let vendors = &mindcluster::view(snapshot);
    let offered = || snapshot.chips.iter().filter(|chip| chip.offered());
    // A count of unlike devices would be of no use to a selector.
    let fit = || offered().filter(|chip| snapshot.is_primary(chip.device.backend));
    let mut chosen: BTreeMap<_, _> =
        snapshot.chips.iter().flat_map(|chip| chip.device.node_labels.clone()).collect();
    chosen.extend(settings.node_labels.0.clone());
    let busy = device_info::in_use(snapshot, pods);
    let largest = placement::largest_connected(
        fit().map(|chip| &*chip.device).filter(|it| !busy.contains(&it.id)),
    );
    let own = [(HEALTHY, fit().count()), (LARGEST_FREE, largest)]
        .map(|(key, count)| (key.to_owned(), count.to_string()));
    let set =
        node_metadata::labels(vendors, node.labels()).into_iter().chain(own).chain(chosen.clone());
    let mut labels: BTreeMap<_, _> = before.labels.iter().map(|key| (key.clone(), None)).collect();
    labels.extend(set.map(|(key, value)| (key, Some(Labels::valid_value(&value)))));
    let mut recovering = recover_labels::waiting(vendors);
    labels.extend(recovering.iter().map(|(key, ids)| (key.clone(), recover_labels::value(ids))));
    recovering.retain(|_, ids| !ids.is_empty());

    let present = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    let unfit = (settings.taint_when_unfit && offered().next().is_none()).then_some((
        UNFIT,
        "",
        "NoSchedule",
    ));
    let wanted: Vec<_> =
        settings.taint.iter().map(|it| (&*it.key, &*it.value, it.effect)).chain(unfit).collect();
    let (taints, ours) = taints(&present, &wanted, &before.taints);

    let receipt = LastApplied { labels: chosen.into_keys().collect(), taints: ours, recovering };
    let needed =
        !(receipt.labels.is_empty() && receipt.taints.is_empty() && receipt.recovering.is_empty());
    let mut annotations =
        node_metadata::annotations(vendors, node.annotations(), settings.hot_reset);
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let node_ip = addresses.find(|it| it.type_ == "InternalIP").map_or("", |it| &it.address);
    level_list::add_to(&mut annotations, vendors, node_ip);
    annotations.insert(RECEIPT.to_owned(), needed.then(|| json!(receipt).to_string()));

    let (labels, annotations) =
        (differences(labels, node.labels()), differences(annotations, node.annotations()));
    let mut patch = json!({"metadata": {"resourceVersion": node.resource_version(), "labels": labels, "annotations": annotations}});
    if taints != present {
        patch["spec"] = json!({"taints": taints});
    }
    (taints != present || !labels.is_empty() || !annotations.is_empty()).then_some(patch)
}

type TaintKeys = BTreeSet<(String, String)>;

/// The node's taints as they should be, and which of them are ours.
fn taints(
    present: &[k8s::Taint],
    wanted: &[(&str, &str, &str)],
    ours_before: &TaintKeys,
) -> (Vec<k8s::Taint>, TaintKeys) {
    let key = |taint: &k8s::Taint| (taint.key.clone(), taint.effect.clone());
    let still_wanted = |taint: &k8s::Taint| {
        wanted.contains(&(&taint.key, taint.value.as_deref().unwrap_or(""), &taint.effect))
    };
    let mut taints: Vec<_> = present
        .iter()
        .filter(|it| !ours_before.contains(&key(it)) || still_wanted(it))
        .cloned()
        .collect();
    let mut ours: TaintKeys =
        taints.iter().map(key).filter(|it| ours_before.contains(it)).collect();
    for (name, value, effect) in wanted {
        let value = (!value.is_empty()).then(|| (*value).to_owned());
        let taint = k8s::Taint {
            key: (*name).to_owned(),
            value,
            effect: (*effect).to_owned(),
            time_added: None,
        };
        // One that an admin has set stays theirs.
        if !taints.iter().any(|it| key(it) == key(&taint)) {
            ours.insert(key(&taint));
            taints.push(taint);
        }
    }
    (taints, ours)
}

/// A chip's worst reason, in words that stay the same while it lasts.
pub fn summary(chip: &ChipView) -> Option<String> {
    let reason =
        chip.reasons.iter().find(|it| it.impact > Impact::Report || it.cause.breaks_network())?;
    let code =
        reason.cause.coded().map(|(code, level)| format!(" {code} ({level})")).unwrap_or_default();
    Some(format!("{}: {}{code}: {}", chip.device.id, reason.cause.kind(), reason.cause))
}

/// A strategic patch for the status. There is no heartbeat, since an idle agent writes nothing.
pub fn status_patch(node: &Node, snapshot: &Snapshot, now: &str) -> Option<Value> {
    let unfit: Vec<_> =
        snapshot.chips.iter().filter(|chip| !chip.offered()).filter_map(summary).collect();
    let verdict = match unfit.len() {
        0 => ("True", "AllChipsFit", format!("all {} chips are fit", snapshot.chips.len())),
        _ => {
            ("False", "ChipsUnfit", unfit.join("; ").chars().take(MAX_MESSAGE_CHARACTERS).collect())
        }
    };
    let state = node.status.clone().unwrap_or_default();
    let mut patch = json!({});
    if let Some(condition) = condition_patch(node, CONDITION, verdict, now) {
        patch["conditions"] = json!([condition]);
    }
    if let Some(leftover) = node_metadata::leftover_resource(&mindcluster::view(snapshot))
        .filter(|it| state.capacity.as_ref().is_some_and(|all| all.contains_key(*it)))
    {
        (patch["capacity"], patch["allocatable"]) =
            (json!({leftover: null}), json!({leftover: null}));
    }
    (patch != json!({})).then(|| json!({"status": patch}))
}

/// A condition with this status, reason and message, unless the node has it so already.
pub fn condition_patch(
    node: &Node,
    name: &str,
    (status, reason, message): (&str, &str, String),
    now: &str,
) -> Option<Value> {
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let alike = conditions.find(|it| it.type_ == name && it.status == status);
    let unchanged_since = alike.and_then(|it| it.last_transition_time.as_ref());
    alike.is_none_or(|it| it.message.as_ref() != Some(&message)).then(|| {
        json!({
            "type": name,
            "status": status,
            "reason": reason,
            "message": message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": unchanged_since.map_or(json!(now), |time| json!(time)),
        })
    })
}
