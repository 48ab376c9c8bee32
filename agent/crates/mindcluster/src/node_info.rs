//! The `mindx-dl-nodeinfo-<node>` ConfigMap, which ClusterD and Volcano read.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::host_faults::LeaseItem;
use super::pod_annotations::REAL;
use npu_agent_model::{AlarmView, Impact, Snapshot};
use npu_agent_model::Pods;

pub const NAMESPACE: &str = "mindx-dl";
pub const NAME_PREFIX: &str = "mindx-dl-nodeinfo-";
pub const REPORT: &str = "NodeInfo";
pub const UPDATE_TIME: &str = "updateTime";
pub const SERIAL_ANNOTATION: &str = "product-serial-number";

// ClusterD hashes what it has parsed, so the fields are in the order of its structures.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Report<'a> {
    node_info: NodeInfo<'a>,
    check_code: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NodeInfo<'a> {
    fault_dev_list: Vec<FaultyPart<'a>>,
    node_status: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct FaultyPart<'a> {
    device_type: String,
    device_id: u8,
    fault_code: BTreeSet<&'a str>,
    fault_level: &'static str,
}

/// The level's name and the node's status.
fn published(impact: Impact) -> (&'static str, &'static str) {
    match impact {
        Impact::Report => ("NotHandleFault", "Healthy"),
        Impact::Withhold => ("PreSeparateFault", "PreSeparate"),
        Impact::Evict => ("SeparateFault", "UnHealthy"),
    }
}

/// Whether chips are in use though ClusterD would take the node for idle, as under DRA. It would
/// turn PreSeparate into UnHealthy, on which Volcano ends jobs.
pub fn has_unseen_work(snapshot: &Snapshot, pods: &Pods) -> bool {
    snapshot.chips.iter().any(|chip| !chip.holders.is_empty() || !chip.leases.is_empty())
        && !pods.values().any(|pod| !pod.finished && pod.annotations.contains_key(REAL))
}

/// Absent if there is nothing to report. As with NodeD, a code in no list is left out. With
/// `spare`, so is a level that only withholds.
pub fn render(alarms: &[AlarmView], spare: bool) -> Option<String> {
    let mut parts = BTreeMap::new();
    for view in alarms.iter().filter(|it| it.listed.is_some()) {
        let Ok(part) = LeaseItem::deserialize(&view.alarm.record) else { continue };
        let (codes, impact) = parts.entry(part).or_insert((BTreeSet::new(), Impact::Report));
        codes.insert(view.alarm.code.as_str());
        let own = Some(view.level.impact()).filter(|it| !spare || *it != Impact::Withhold);
        *impact = own.unwrap_or(Impact::Report).max(*impact);
    }
    let node_status = published(parts.values().map(|(_, impact)| *impact).max()?).1;
    let faulty = parts.into_iter().map(|(part, (fault_code, impact))| FaultyPart {
        device_type: part.kind,
        device_id: part.number,
        fault_code,
        fault_level: published(impact).0,
    });
    let node_info = NodeInfo { fault_dev_list: faulty.collect(), node_status };
    // No part's name has a character that Go would escape.
    let check_code = format!("{:x}", Sha256::digest(serde_json::to_string(&node_info).ok()?));
    serde_json::to_string(&Report { node_info, check_code }).ok()
}
