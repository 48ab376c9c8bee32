//! The `mindx-dl-deviceinfo-<node>` ConfigMap, which ClusterD and Volcano read.

use std::collections::{BTreeMap, BTreeSet};

use npu_hal::{DeviceId, FaultCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::pod_annotations::REAL;
use super::portions::unleased_user;
use super::{A3, A950, Place, join, separations, split, trains};
use super::{family_resource, soft_share};
use npu_agent_model::CHIP_LOST;
use npu_agent_model::{Cause, ChipView, Impact, Level, Mode, NO_CODE, Reason, Snapshot};
use npu_agent_model::Pods;

pub const NAMESPACE: &str = "kube-system";
pub const NAME_PREFIX: &str = "mindx-dl-deviceinfo-";
pub const LABEL: (&str, &str) = ("mx-consumer-cim", "true");
const REPORT: &str = "DeviceInfoCfg";

pub type Data = BTreeMap<String, String>;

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
    fault_time_and_level_map: BTreeMap<String, TimeAndLevel>,
}

#[derive(Serialize, Deserialize)]
struct TimeAndLevel {
    fault_time: u64,
    fault_level: String,
}

impl Report {
    pub fn read(data: &Data) -> Option<Self> {
        serde_json::from_str(data.get(REPORT)?).ok()
    }
}

impl DeviceInfo {
    /// The hash of this as Go would print it, which escapes five characters more than we do.
    pub fn check_code(&self) -> String {
        let mut text = serde_json::to_string(self).unwrap_or_default();
        for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
            text = text.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
        }
        format!("{:x}", Sha256::digest(text))
    }
}

/// Two codes that the vendor's plugin makes are written with nine digits.
pub fn spell(code: FaultCode) -> String {
    if matches!(code.0, 0x2000_1002 | 0x2000_0002) { format!("0{code}") } else { code.to_string() }
}

/// Consumers act on the level, so it may say no more than the reason's impact does.
fn published(reason: &Reason) -> Option<(FaultCode, Level)> {
    match (reason.cause.graded(), reason.impact) {
        (None, Impact::Evict) if reason.cause == Cause::Lost => Some((CHIP_LOST, Level::Restart)),
        (None | Some((NO_CODE, _)), _) => None,
        (Some((code, level)), impact) if level.impact() > impact && !reason.cause.is_network() => {
            Some((code, Level::PreSeparate))
        }
        (graded, _) => graded,
    }
}

fn fault_entry(chip: &ChipView, network: bool) -> Option<FaultEntry> {
    let mut codes = BTreeMap::<_, (u64, Level)>::new();
    for reason in chip.reasons.iter().filter(|reason| reason.cause.is_network() == network) {
        let Some((code, level)) = published(reason) else { continue };
        let known = codes.entry(spell(code)).or_insert((reason.since.unix_ms, level));
        known.1 = known.1.worse(level);
    }
    let level = codes.values().map(|(_, level)| *level).reduce(Level::worse)?.to_string();
    let timed = |(code, (fault_time, level)): (&String, &(u64, Level))| {
        (code.clone(), TimeAndLevel { fault_time: *fault_time, fault_level: level.to_string() })
    };
    Some(FaultEntry {
        fault_type: if network { "CardNetworkUnhealthy" } else { "CardUnhealthy" }.to_owned(),
        npu_name: chip.device.id.to_string(),
        large_model_fault_level: level.clone(),
        fault_handling: level.clone(),
        fault_level: level,
        fault_code: Vec::from_iter(codes.keys().map(String::as_str)).join(","),
        fault_time_and_level_map: codes.iter().map(timed).collect(),
    })
}

/// By kubelet's account or a pod's annotation, whichever knows first.
pub fn in_use<'a>(snapshot: &'a Snapshot, pods: &Pods) -> BTreeSet<&'a DeviceId> {
    let active = pods.values().filter(|pod| !pod.finished && !pod.requests.is_empty());
    let named: BTreeSet<_> =
        active.filter_map(|pod| pod.annotations.get(REAL)).flat_map(|list| split(list)).collect();
    let held = |chip: &&ChipView| {
        let holder = chip.holder.as_ref().map(|holder| pods.get(&holder.pod_name()));
        named.contains(&*chip.device.id.0)
            || !chip.leases.is_empty()
            || chip.is_split() && snapshot.mode != Mode::Cores
            || holder.is_some_and(|pod| pod.is_none_or(|pod| !pod.finished))
    };
    snapshot.chips.iter().filter(held).map(|chip| &chip.device.id).collect()
}

/// Readers guess the family from any one key, so only the first resource is reported.
pub fn render(snapshot: &Snapshot, pods: &Pods, update_time: i64) -> Data {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else { return Data::new() };
    let resource = family_resource(first);
    let chips = || snapshot.chips.iter().filter(|chip| family_resource(&chip.device) == resource);
    let ids = |chosen: &dyn Fn(&ChipView) -> bool| {
        join(chips().filter(|chip| chosen(chip)).map(|chip| &chip.device.id))
    };
    let busy = in_use(snapshot, pods);
    let faults: Vec<_> = chips()
        .flat_map(|chip| [true, false].map(|network| fault_entry(chip, network)))
        .flatten()
        .collect();
    // Volcano evicts the job on an unhealthy chip, and only keeps new ones off a recovering one.
    let held = ids(&|chip| !chip.offered() && !chip.must_leave());
    let has_room = |chip: &ChipView| match snapshot.mode {
        _ if chip.is_split() || chip.device.resource != resource => false,
        Mode::Shares(count) => chip.holders.len() < count as usize,
        Mode::SoftShares => {
            soft_share::has_room(chip) && unleased_user(snapshot, pods, chip).is_none()
        }
        _ => !busy.contains(&chip.device.id),
    };
    // Where it places cores, Volcano reads no other list.
    let unhealthy = |chip: &ChipView| {
        let idle = || !busy.contains(&chip.device.id) && !chip.is_split();
        chip.must_leave() || snapshot.mode == Mode::Cores && !chip.offered() && idle()
    };
    let lists = [
        Some(("", ids(&|chip| chip.offered() && has_room(chip)))),
        Some(("-Unhealthy", ids(&unhealthy))),
        Some(("-Fault", serde_json::to_string(&faults).unwrap_or_default())),
        trains(first).then(|| ("-NetworkUnhealthy", ids(&|chip| !chip.network_healthy()))),
        (trains(first) || !held.is_empty()).then_some(("-Recovering", held)),
    ];
    let device_list = lists
        .into_iter()
        .flatten()
        .map(|(suffix, list)| (format!("{resource}{suffix}"), list))
        .collect();
    let device_info = DeviceInfo { device_list, update_time };
    let place = Place::of(chips().map(|chip| &*chip.device));
    let report = Report {
        check_code: device_info.check_code(),
        device_info,
        super_pod_id: place.super_pod,
        server_index: place.server,
        rack_id: place.rack,
    };
    let mut data = separations::render(snapshot);
    data.insert(REPORT.to_owned(), serde_json::to_string(&report).unwrap_or_default());
    data.insert(
        "Description".to_owned(),
        "Written by npu-agent. To release a chip, delete it from ManuallySeparateNPU.".to_owned(),
    );
    if [A3, A950].contains(&first.identity.family.as_str()) {
        data.insert(
            "SwitchInfoCfg".to_owned(),
            super::switch_faults::render(snapshot, update_time),
        );
    }
    data
}
