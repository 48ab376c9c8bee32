//! The annotations that record a pod's chips. Ascend Operator builds hccl.json from them.

use std::collections::BTreeMap;

use npu_agent_model::{KubeletId, Mode, PREDICATE_TIME, Pod, REAL_CHIPS, Snapshot};
use npu_hal::{Device, DeviceId};
use serde::Serialize;

use crate::id_list::{join, split};
use crate::level_list;
use crate::node_metadata::VNPU_ADDRESS;
use crate::product::{is_950, is_duo, is_training_chip};
use crate::super_pod::Position;

/// Lists the chips that the pod really has.
pub const REAL: &str = REAL_CHIPS;
/// Lists the ids that kubelet gave the pod.
const KUBELET_IDS: &str = "huawei.com/kltDev";

/// Ascend Operator refuses a rank table that contains this, so such a configuration is written again
/// once the address is known.
const NO_ADDRESS: &str = r#""device_ip":"-1""#;

/// A pod's part of the rank table.
#[derive(Serialize)]
struct Configuration<'a> {
    pod_name: &'a str,
    server_id: &'a str,
    host_ip: &'a str,
    super_pod_id: i32,
    devices: Vec<Rank>,
    rack_id: i32,
    server_index: String,
    server_ip: &'a str,
}

#[derive(Serialize)]
struct Rank {
    device_id: String,
    device_ip: String,
    super_device_id: String,
    #[serde(rename = "levelList", skip_serializing_if = "Option::is_none")]
    level_list: Option<serde_json::Value>,
}

fn configuration_key(chip: &Device) -> &'static str {
    if is_950(chip) {
        "ascend.kubectl.kubernetes.io/ascend-npu-configuration"
    } else {
        "ascend.kubectl.kubernetes.io/ascend-910-configuration"
    }
}

fn configuration(pod: &Pod, chips: &[&Device], snapshot: &Snapshot) -> String {
    let position = Position::of(chips.iter().copied());
    let rank = |chip: &&Device| Rank {
        device_id: chip.physical.to_string(),
        device_ip: match chip.port.address {
            Some(address) => address.to_string(),
            None if is_950(chip) => String::new(),
            None => "-1".to_owned(),
        },
        super_device_id: chip.super_pod.map_or(0, |super_pod| super_pod.chip).to_string(),
        level_list: level_list::of(chip, snapshot, &pod.host_ip),
    };
    let configuration = Configuration {
        pod_name: &pod.name.name,
        server_id: &pod.uid,
        host_ip: &pod.host_ip,
        super_pod_id: position.super_pod,
        devices: chips.iter().map(rank).collect(),
        rack_id: position.rack.unwrap_or(0),
        server_index: position.server.to_string(),
        server_ip: &pod.host_ip,
    };
    serde_json::to_string(&configuration).unwrap_or_default()
}

/// Adapts a whole chip's configuration to a static vNPU, which has no port and no id in a super pod.
fn vnpu_configuration(whole: &str, chip: &Device) -> String {
    let mut configuration: serde_json::Value = serde_json::from_str(whole).unwrap_or_default();
    configuration["devices"] =
        serde_json::json!([{"device_id": chip.physical.to_string(), "device_ip": VNPU_ADDRESS}]);
    configuration.to_string()
}

/// The value of [`REAL`]. `None` while the pod's vNPU does not exist.
fn real_devices(
    pod: &Pod,
    held: &BTreeMap<&KubeletId, &DeviceId>,
    snapshot: &Snapshot,
) -> Option<String> {
    if let Some(lease) = snapshot.leases.get(&pod.uid)
        && let [item] = &lease.items[..]
        && let Some((number, _)) = item.partition()
    {
        let vnpus = &snapshot.chip(&item.chip)?.partitions;
        let vnpu = vnpus.iter().find(|vnpu| vnpu.partition.number == number)?;
        return Some(format!("{}_{}", vnpu.partition.id, vnpu.partition.group));
    }
    match snapshot.mode {
        Mode::Shares(_) => Some(join(held.keys())),
        _ => Some(join(held.values())),
    }
}

/// The annotations that must change. `held` has each of the pod's ids with the chip behind it.
pub fn changes(
    pod: &Pod,
    held: &BTreeMap<&KubeletId, &DeviceId>,
    snapshot: &Snapshot,
) -> BTreeMap<String, String> {
    let devices = snapshot.chips.iter().map(|chip| &*chip.device);
    let chips: Vec<_> = devices.filter(|chip| held.values().any(|id| **id == chip.id)).collect();
    let Some(first) = chips.first() else { return BTreeMap::new() };
    let Some(real) = real_devices(pod, held, snapshot) else { return BTreeMap::new() };
    let present = &pod.annotations;

    // For some pods Volcano writes the chips and the configuration beforehand. If it named the right
    // chips, both are kept.
    let real_is_right = join(split(present.get(REAL).map_or("", String::as_str))) == real;
    let key = configuration_key(first);
    let is_complete = |text: &String| {
        !text.contains(NO_ADDRESS) && !level_list::lacks_levels(text, &chips, snapshot)
    };
    let has_rank_table =
        is_training_chip(first) || snapshot.chips.iter().all(|chip| is_duo(&chip.device));
    let needs_configuration =
        has_rank_table && !(real_is_right && present.get(key).is_some_and(is_complete));
    let mut vnpus = snapshot.chips.iter().flat_map(|chip| &chip.partitions);
    let has_static_vnpu =
        vnpus.any(|vnpu| held.contains_key(&KubeletId::named_after(&vnpu.partition.id)));

    let mut wanted = BTreeMap::new();
    if has_static_vnpu {
        if needs_configuration && is_training_chip(first) {
            wanted.insert(key, vnpu_configuration(&configuration(pod, &chips, snapshot), first));
        }
    } else {
        wanted.insert(KUBELET_IDS, join(held.keys()));
        if !real_is_right {
            wanted.insert(REAL, real);
        }
        if present.contains_key(PREDICATE_TIME) {
            wanted.insert(PREDICATE_TIME, u64::MAX.to_string());
        }
        if needs_configuration {
            wanted.insert(key, configuration(pod, &chips, snapshot));
        }
    }
    wanted.retain(|key, value| present.get(*key) != Some(value));
    wanted.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}
