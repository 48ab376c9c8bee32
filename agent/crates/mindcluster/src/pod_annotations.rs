//! What a pod is told of its chips. Ascend Operator builds hccl.json from it.

use std::collections::BTreeMap;

use npu_hal::{Device, DeviceId};
use serde::Serialize;

use super::{A950, Place, is_duo, join, level_list, split, trains};
use npu_agent_model::{Mode, LeaseItem, Snapshot};
use npu_agent_model::{PREDICATE_TIME, Pod};

pub const REAL: &str = "huawei.com/AscendReal";
const KUBELET_IDS: &str = "huawei.com/kltDev";

pub const VNPU_ADDRESS: &str = "127.0.0.1";

/// Ascend Operator refuses a rank table with this in it, so it is mended once the address is known.
const NO_ADDRESS: &str = r#""device_ip":"-1""#;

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

fn configuration(pod: &Pod, chips: &[&Device], snapshot: &Snapshot) -> String {
    let place = Place::of(chips.iter().copied());
    let rank = |chip: &&Device| Rank {
        device_id: chip.physical.to_string(),
        device_ip: match chip.port.address {
            Some(address) => address.to_string(),
            None if chip.identity.family == A950 => String::new(),
            None => "-1".to_owned(),
        },
        super_device_id: chip.super_pod.map_or(0, |it| it.chip).to_string(),
        level_list: level_list::of(chip, snapshot, &pod.host_ip),
    };
    let configuration = Configuration {
        pod_name: &pod.name.name,
        server_id: &pod.uid,
        host_ip: &pod.host_ip,
        super_pod_id: place.super_pod,
        devices: chips.iter().map(rank).collect(),
        rack_id: place.rack.unwrap_or(0),
        server_index: place.server.to_string(),
        server_ip: &pod.host_ip,
    };
    serde_json::to_string(&configuration).unwrap_or_default()
}

/// A static vNPU has no port and no place in a super pod.
fn vnpu_configuration(whole: &str, chip: &Device) -> String {
    let mut configuration: serde_json::Value = serde_json::from_str(whole).unwrap_or_default();
    configuration["devices"] =
        serde_json::json!([{"device_id": chip.physical.to_string(), "device_ip": VNPU_ADDRESS}]);
    configuration.to_string()
}

/// What `AscendReal` must say. Absent while the pod's vNPU is.
fn real(pod: &Pod, held: &BTreeMap<&DeviceId, &DeviceId>, snapshot: &Snapshot) -> Option<String> {
    let parts = snapshot.leases.get(&pod.uid).map_or(&[][..], |lease| &lease.items);
    match (parts, snapshot.mode) {
        ([part @ LeaseItem { chip, .. }], _) if part.partition().is_some() => {
            let mut partitions = snapshot.chip(chip)?.partitions.iter().map(|it| &it.partition);
            let partition = partitions.find(|it| Some(it.number) == part.number)?;
            Some(format!("{}_{}", partition.id, partition.group))
        }
        (_, Mode::Shares(_)) => Some(join(held.keys().copied())),
        _ => Some(join(held.values().copied())),
    }
}

/// The annotations that must change, given the chip behind each of kubelet's ids.
pub fn changes(
    pod: &Pod,
    held: &BTreeMap<&DeviceId, &DeviceId>,
    snapshot: &Snapshot,
) -> BTreeMap<String, String> {
    let chips = snapshot.chips.iter().map(|chip| &*chip.device);
    let chips: Vec<_> = chips.filter(|chip| held.values().any(|id| **id == chip.id)).collect();
    let Some(first) = chips.first() else { return BTreeMap::new() };
    let has = |key: &str| pod.annotations.get(key);
    let recorded: Vec<_> = has(REAL)
        .into_iter()
        .flat_map(|list| split(list))
        .map(|id| DeviceId(id.to_owned()))
        .collect();
    let Some(real) = real(pod, held, snapshot) else { return BTreeMap::new() };
    // Volcano writes both beforehand for some pods, and what it wrote stands if it is true.
    let true_already = join(&recorded) == real;
    let mut wanted = BTreeMap::from([(KUBELET_IDS, join(held.keys().copied()))]);
    wanted.extend((!true_already).then_some((REAL, real)));
    wanted.extend(has(PREDICATE_TIME).map(|_| (PREDICATE_TIME, u64::MAX.to_string())));
    let key = match first.identity.family.as_str() {
        A950 => "ascend.kubectl.kubernetes.io/ascend-npu-configuration",
        _ => "ascend.kubectl.kubernetes.io/ascend-910-configuration",
    };
    if (trains(first) || snapshot.chips.iter().all(|chip| is_duo(&chip.device)))
        && (!true_already
            || has(key).is_none_or(|text| {
                text.contains(NO_ADDRESS) || level_list::lacking(text, &chips, snapshot)
            }))
    {
        wanted.insert(key, configuration(pod, &chips, snapshot));
    }
    let mut partitions = snapshot.chips.iter().flat_map(|chip| &chip.partitions);
    if partitions.any(|it| held.contains_key(&it.partition.id)) {
        let whole = wanted.remove(key).filter(|_| trains(first));
        wanted = whole.map(|it| (key, vnpu_configuration(&it, first))).into_iter().collect();
    }
    wanted
        .into_iter()
        .filter(|(key, value)| has(key) != Some(value))
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}
