//! The `mindx-dl-nodeinfo-<node>` ConfigMap, which ClusterD and Volcano read.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{AlarmView, Impact, Pods, Snapshot};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::host_faults::Part;
use crate::pod_annotations::REAL;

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

fn fault_level(impact: Impact) -> &'static str {
    match impact {
        Impact::Report => "NotHandleFault",
        Impact::Withhold => "PreSeparateFault",
        Impact::Evict => "SeparateFault",
    }
}

fn node_status(impact: Impact) -> &'static str {
    match impact {
        Impact::Report => "Healthy",
        Impact::Withhold => "PreSeparate",
        Impact::Evict => "UnHealthy",
    }
}

/// Whether chips are in use although ClusterD would take the node for idle, as it does under DRA.
/// On an idle node ClusterD turns PreSeparate into UnHealthy, and Volcano then ends the node's jobs.
pub fn has_unseen_work(snapshot: &Snapshot, pods: &Pods) -> bool {
    snapshot.chips.iter().any(|chip| !chip.holders.is_empty() || !chip.leases.is_empty())
        && !pods.values().any(|pod| !pod.finished && pod.annotations.contains_key(REAL))
}

/// The report, or `None` if there is nothing to report. As with NodeD, a code that the policy does
/// not list is left out.
///
/// With `unseen_work` (see [`has_unseen_work`]), an alarm that only withholds is reported as harmless.
pub fn render(alarms: &[AlarmView], unseen_work: bool) -> Option<String> {
    let mut parts = BTreeMap::new();
    for view in alarms.iter().filter(|view| view.listed.is_some()) {
        let Ok(part) = Part::deserialize(&view.alarm.record) else { continue };
        let impact = match view.level.impact() {
            Impact::Withhold if unseen_work => Impact::Report,
            impact => impact,
        };
        let (codes, worst) = parts.entry(part).or_insert((BTreeSet::new(), Impact::Report));
        codes.insert(view.alarm.code.as_str());
        *worst = impact.max(*worst);
    }
    let node_status = node_status(parts.values().map(|(_, impact)| *impact).max()?);
    let faulty = parts.into_iter().map(|(part, (fault_code, impact))| FaultyPart {
        device_type: part.kind,
        device_id: part.number,
        fault_code,
        fault_level: fault_level(impact),
    });
    let node_info = NodeInfo { fault_dev_list: faulty.collect(), node_status };
    // No part's name has a character that Go would escape.
    let check_code = format!("{:x}", Sha256::digest(serde_json::to_string(&node_info).ok()?));
    serde_json::to_string(&Report { node_info, check_code }).ok()
}
