//! The `mindx-dl-deviceinfo-<node>` ConfigMap, which ClusterD and Volcano read.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{
    CHIP_LOST, Cause, ChipView, Impact, Level, Mode, NO_CODE, Pods, Reason, Snapshot, Verdict,
};
use npu_hal::{Device, DeviceId, FaultCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use crate::config_map::Data;
use crate::config_map::format_code;
use crate::id_list::{join, split};
use crate::pod_annotations::REAL;
use crate::portions::unleased_user;
use crate::product::{A3, A950, family_resource, is_training_chip};
use crate::super_pod::Position;
use crate::{separations, soft_share, switch_faults};

pub const NAMESPACE: &str = "kube-system";
pub const NAME_PREFIX: &str = "mindx-dl-deviceinfo-";
pub const LABEL: (&str, &str) = ("mx-consumer-cim", "true");
const REPORT: &str = "DeviceInfoCfg";

/// The value of the key `DeviceInfoCfg`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Report {
    pub device_info: DeviceInfo,
    #[serde(rename = "SuperPodID")]
    super_pod_id: i32,
    server_index: i32,
    #[serde(rename = "RackID", skip_serializing_if = "Option::is_none")]
    rack_id: Option<i32>,
    check_code: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DeviceInfo {
    pub device_list: BTreeMap<String, String>,
    pub update_time: i64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FaultEntry {
    fault_type: String,
    pub npu_name: String,
    large_model_fault_level: String,
    pub fault_level: String,
    fault_handling: String,
    pub fault_code: String,
    pub fault_time_and_level_map: BTreeMap<String, TimeAndLevel>,
}

#[derive(Serialize, Deserialize)]
pub struct TimeAndLevel {
    /// Unix milliseconds.
    pub fault_time: u64,
    pub fault_level: String,
}

impl Report {
    pub fn read(data: &Data) -> Option<Self> {
        serde_json::from_str(data.get(REPORT)?).ok()
    }
}

impl DeviceInfo {
    /// The SHA-256 of this as Go would serialize it. Go escapes five characters that serde does not.
    pub fn check_code(&self) -> String {
        let mut text = serde_json::to_string(self).unwrap_or_default();
        for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
            text = text.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
        }
        format!("{:x}", Sha256::digest(text))
    }
}

/// The code and level under which a reason is published, if it is. MindCluster acts on the level, so
/// a level with a greater impact than the reason has is lowered.
fn published_fault(reason: &Reason) -> Option<(FaultCode, Level)> {
    if reason.cause == Cause::Lost && reason.impact == Impact::Evict {
        return Some((CHIP_LOST, Level::Restart));
    }
    let (code, level) = reason.cause.graded()?;
    if code == NO_CODE {
        return None;
    }
    let overstated = level.impact() > reason.impact && !reason.cause.is_network();
    Some((code, if overstated { Level::PreSeparate } else { level }))
}

/// The entry for a chip's network faults, or for its other faults. `None` if it has none.
fn fault_entry(chip: &ChipView, network: bool) -> Option<FaultEntry> {
    let mut faults = BTreeMap::<String, (u64, Level)>::new();
    for reason in chip.reasons.iter().filter(|reason| reason.cause.is_network() == network) {
        let Some((code, level)) = published_fault(reason) else { continue };
        let (_, worst) = faults.entry(format_code(code)).or_insert((reason.since.unix_ms, level));
        *worst = worst.worse(level);
    }
    let worst = faults.values().map(|(_, level)| *level).reduce(Level::worse)?.to_string();
    let fault_code = Vec::from_iter(faults.keys().map(String::as_str)).join(",");
    let by_code = faults.into_iter().map(|(code, (fault_time, level))| {
        (code, TimeAndLevel { fault_time, fault_level: level.to_string() })
    });
    Some(FaultEntry {
        fault_type: if network { "CardNetworkUnhealthy" } else { "CardUnhealthy" }.to_owned(),
        npu_name: chip.device.id.to_string(),
        large_model_fault_level: worst.clone(),
        fault_handling: worst.clone(),
        fault_level: worst,
        fault_code,
        fault_time_and_level_map: by_code.collect(),
    })
}

/// The chips that are in use. Both kubelet's listing and the pods' annotations count, since either
/// can be the first to show it.
pub fn in_use<'a>(snapshot: &'a Snapshot, pods: &Pods) -> BTreeSet<&'a DeviceId> {
    let active = pods.values().filter(|pod| !pod.finished && !pod.requests.is_empty());
    let annotated: BTreeSet<_> =
        active.filter_map(|pod| pod.annotations.get(REAL)).flat_map(|list| split(list)).collect();
    let is_in_use = |chip: &&ChipView| {
        let has_unfinished_holder = chip
            .holder
            .as_ref()
            .is_some_and(|holder| pods.get(&holder.pod_name()).is_none_or(|pod| !pod.finished));
        has_unfinished_holder
            || annotated.contains(chip.device.id.0.as_str())
            || !chip.leases.is_empty()
            || (chip.is_split() && snapshot.mode != Mode::Cores)
    };
    snapshot.chips.iter().filter(is_in_use).map(|chip| &chip.device.id).collect()
}

/// The lists of chips and faults of `first`'s family, by their keys in `DeviceList`.
fn device_list(
    snapshot: &Snapshot,
    pods: &Pods,
    first: &Device,
    chips: &[&ChipView],
) -> BTreeMap<String, String> {
    let resource = family_resource(first);
    let busy = in_use(snapshot, pods);
    let ids_where = |condition: &dyn Fn(&ChipView) -> bool| {
        join(chips.iter().filter(|chip| condition(chip)).map(|chip| &chip.device.id))
    };
    let is_free = |chip: &ChipView| {
        if !chip.offered() || chip.is_split() || chip.device.resource != resource {
            return false;
        }
        match snapshot.mode {
            Mode::Shares(count) => chip.holders.len() < count as usize,
            Mode::SoftShares => {
                soft_share::has_room(chip) && unleased_user(snapshot, pods, chip).is_none()
            }
            _ => !busy.contains(&chip.device.id),
        }
    };
    // Volcano evicts the job on an unhealthy chip, and only keeps new jobs off a recovering one.
    let is_unhealthy = |chip: &ChipView| match chip.verdict() {
        Verdict::Faulty => true,
        // When Volcano places cores it reads only the unhealthy list, so a withheld chip goes there
        // once it has no job to lose.
        Verdict::Withheld => {
            snapshot.mode == Mode::Cores && !busy.contains(&chip.device.id) && !chip.is_split()
        }
        Verdict::NetworkUnhealthy | Verdict::Fit => false,
    };
    let recovering = ids_where(&|chip| chip.verdict() == Verdict::Withheld);
    let mut faults = Vec::new();
    for chip in chips {
        for network in [true, false] {
            faults.extend(fault_entry(chip, network));
        }
    }

    let mut lists = vec![
        ("", ids_where(&is_free)),
        ("-Unhealthy", ids_where(&is_unhealthy)),
        ("-Fault", serde_json::to_string(&faults).unwrap_or_default()),
    ];
    if is_training_chip(first) {
        lists.push(("-NetworkUnhealthy", ids_where(&|chip| !chip.network_healthy())));
    }
    if is_training_chip(first) || !recovering.is_empty() {
        lists.push(("-Recovering", recovering));
    }
    lists.into_iter().map(|(suffix, list)| (format!("{resource}{suffix}"), list)).collect()
}

/// The ConfigMap's data. Its readers infer the chip family from an arbitrary key of `DeviceList`, so
/// only the first chip's family is reported.
pub fn render(snapshot: &Snapshot, pods: &Pods, update_time: i64) -> Data {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else { return Data::new() };
    let is_reported = |chip: &&ChipView| family_resource(&chip.device) == family_resource(first);
    let chips: Vec<_> = snapshot.chips.iter().filter(is_reported).collect();
    let device_list = device_list(snapshot, pods, first, &chips);
    let device_info = DeviceInfo { device_list, update_time };
    let position = Position::of(chips.iter().map(|chip| &*chip.device));
    let report = Report {
        check_code: device_info.check_code(),
        device_info,
        super_pod_id: position.super_pod,
        server_index: position.server,
        rack_id: position.rack,
    };
    let mut data = separations::render(snapshot);
    data.insert(REPORT.to_owned(), serde_json::to_string(&report).unwrap_or_default());
    data.insert(
        "Description".to_owned(),
        "Written by npu-agent. To release a chip, delete it from ManuallySeparateNPU.".to_owned(),
    );
    if [A3, A950].contains(&first.identity.family.as_str()) {
        data.insert("SwitchInfoCfg".to_owned(), switch_faults::render(snapshot, update_time));
    }
    data
}
