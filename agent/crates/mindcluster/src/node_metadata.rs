//! The node labels and annotations that the vendor's plugin writes, and those that admins set by hand.

use std::collections::BTreeMap;
use std::net::IpAddr;

use npu_hal::Device;
use serde_json::{Value, json};

use super::pod_annotations::VNPU_ADDRESS;
use super::{A3, A950, Place, is_duo};
use npu_agent_model::{ReportedHealth, Cause, ChipView, Level, Snapshot};

type Strings = BTreeMap<String, String>;

pub(super) const BASE_INFO: &str = "baseDeviceInfos";
pub const CHIP_NAME: &str = "node.kubernetes.io/npu.chip.name";
/// ClusterD drops a node that has more.
const MAX_BASE_ENTRIES: usize = 128;
const RESET_INFO: &str = "ResetInfo";

/// `present` are the node's labels now. Those that admins may set are never overwritten.
pub fn labels(snapshot: &Snapshot, present: &Strings) -> Strings {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else {
        return Strings::new();
    };
    let (identity, place) =
        (&first.identity, Place::of(snapshot.chips.iter().map(|chip| &*chip.device)));
    let kind = super::family_resource(first).trim_start_matches("huawei.com/");
    let flat = identity.family == A950;
    let index = |number: i32| (number >= 0).then(|| number.to_string());
    // The vendor writes the driver's error code where the chip cannot be split.
    let cores = identity.splittable_cores.map(|cores| if cores == 0 { 8255 } else { cores });
    let server_type =
        cores.map(|cores| format!("{}-{cores}", if flat { kind } else { &identity.family }));
    let always = [
        ("accelerator", Some(format!("huawei-{kind}"))),
        (CHIP_NAME, Some(identity.name.clone())),
        ("servertype", server_type.clone().filter(|_| flat)),
        (
            "infer-card-type",
            snapshot
                .chips
                .iter()
                .all(|chip| is_duo(&chip.device))
                .then(|| "card-300i-duo".to_owned()),
        ),
        ("mind-cluster/npu-chip-memory", identity.hbm_mib.map(|size| format!("{}G", size / 1024))),
        ("huawei.com/driver.version", snapshot.driver_version.clone().filter(|it| !it.is_empty())),
        (
            "huawei.com/topotree.superpodid",
            index(place.super_pod).filter(|_| flat || identity.family == A3),
        ),
        ("huawei.com/topotree.serverid", index(place.server).filter(|_| flat)),
        ("huawei.com/topotree.rackid", place.rack.and_then(index)),
    ];
    let architecture = match std::env::consts::ARCH {
        "aarch64" => Some("huawei-arm".to_owned()),
        "x86_64" => Some("huawei-x86".to_owned()),
        _ => None,
    };
    // It is written only once, so not from a part of the chips.
    let layout =
        accelerator_type(first, snapshot.chips.len(), &place).filter(|_| snapshot.complete);
    let if_absent =
        [("servertype", server_type), ("accelerator-type", layout), ("host-arch", architecture)];
    let wanted = always
        .into_iter()
        .chain(if_absent.into_iter().filter(|(key, _)| !present.contains_key(*key)));
    wanted.filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn accelerator_type(chip: &Device, count: usize, place: &Place) -> Option<String> {
    let in_super_pod = place.super_pod >= 0;
    let eight_or_sixteen = if count > 8 { 16 } else { 8 };
    let fixed = match chip.identity.board.as_deref()? {
        "Atlas 800" if count > 4 => "module",
        "Atlas 800" => "half",
        "Atlas 300T" => "card",
        "Atlas 300I A2" => "card-910b-infer",
        "Atlas 800 or 900 A2" | "Atlas 800I A2 without HCCS" => "module-910b-8",
        "Atlas 200T A2 Box16" => "module-910b-16",
        "Atlas A3" => match chip.identity.mainboard_id {
            Some(0x1C | 0x1D) => "module-a3-8-super-pod",
            Some(0x18 | 0x19) if in_super_pod => "module-a3-16-super-pod",
            _ => "module-a3-16",
        },
        "Atlas 350" => return Some(format!("350-Atlas-{eight_or_sixteen}")),
        "Atlas 350, in fours" => return Some(format!("350-Atlas-4p-{eight_or_sixteen}")),
        "Atlas 850" if chip.super_pod.is_some_and(|pod| pod.kind != 0) => "850-SuperPod-Atlas-8",
        "Atlas 850" => "850-Atlas-8p-8",
        "Atlas 950 SuperPoD" => "950-SuperPod-Atlas-8",
        _ => return None,
    };
    Some(fixed.to_owned())
}

/// Old plugins offered a 950 under this name, and kubelet would keep it on the node for good.
pub fn leftover_resource(snapshot: &Snapshot) -> Option<&'static str> {
    let all_950 = snapshot.chips.iter().all(|chip| chip.device.identity.family == A950);
    (all_950 && !snapshot.chips.is_empty()).then_some("huawei.com/Ascend910")
}

/// `None` deletes an annotation.
pub fn annotations(
    snapshot: &Snapshot,
    present: &Strings,
    hot_reset: bool,
) -> BTreeMap<String, Option<String>> {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else {
        return BTreeMap::new();
    };
    let (identity, place) =
        (&first.identity, Place::of(snapshot.chips.iter().map(|chip| &*chip.device)));
    let server_type = match identity.family.as_str() {
        A3 => "A3",
        A950 => "npu",
        _ => "",
    };
    let card_type = match (identity.family == A950, identity.board_id, identity.mainboard_id) {
        (true, Some(0x1A..=0x1C), Some(0x68)) => Some("300I-Atlas350"),
        (true, Some(0x1A..=0x1C), Some(0x6C)) => Some("300I-Atlas350-4p"),
        _ => None,
    };
    let wanted = [
        (BASE_INFO, base_info(snapshot, present.get(BASE_INFO))),
        (RESET_INFO, reset_info(snapshot, present.get(RESET_INFO), hot_reset)),
        ("superPodID", Some(place.super_pod.to_string())),
        ("serverIndex", Some(place.server.to_string())),
        ("serverType", Some(server_type.to_owned())),
        ("rackID", place.rack.map(|rack| rack.to_string())),
        ("cardType", card_type.map(str::to_owned)),
    ];
    // Old plugins kept their lists here, and Volcano would still believe them.
    let outdated = present
        .keys()
        .filter(|key| key.starts_with(&first.resource))
        .map(|key| (key.clone(), None));
    wanted
        .into_iter()
        .filter(|(_, value)| value.is_some())
        .map(|(key, value)| (key.to_owned(), value))
        .chain(outdated)
        .collect()
}

/// Absent while it might leave a chip out: Volcano crashes on a chip that is not in it.
fn base_info(snapshot: &Snapshot, present: Option<&String>) -> Option<String> {
    let before: BTreeMap<String, Value> =
        present.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let entry = |chip: &ChipView| {
        let (device, id) = (&chip.device, chip.device.id.to_string());
        let address = device
            .port
            .address
            .filter(|it| !matches!(it, IpAddr::V6(v6) if v6.is_unicast_link_local()));
        // Other fields stay: a 950's `levelList` is replaced only by a better one.
        let mut entry = before.get(&id).filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
        entry["IP"] = json!(address.map(|it| it.to_string()).unwrap_or_default());
        entry["SuperDeviceID"] = json!(device.super_pod.map_or(0, |it| it.chip));
        if let Some(logical) = device.logical.filter(|_| device.identity.family == A950) {
            entry["DeviceID"] = json!(logical);
        }
        let undescribed = chip.reported == ReportedHealth::Unknown && device.identity.uuid.is_none();
        let kept = before.get(&id).filter(|_| undescribed).cloned();
        (id, kept.unwrap_or(entry))
    };
    let mut entries: BTreeMap<_, _> = snapshot.chips.iter().map(entry).collect();
    // Such a key makes Volcano go by our free list, which leaves split chips out.
    let partitions = snapshot.chips.iter().flat_map(|chip| &chip.partitions).filter(|it| !it.made);
    let partitions = partitions.take(MAX_BASE_ENTRIES.saturating_sub(entries.len()));
    let unconnected = json!({"IP": VNPU_ADDRESS, "SuperDeviceID": 0});
    entries.extend(partitions.map(|it| (it.partition.id.to_string(), unconnected.clone())));
    let covers_before = !before.is_empty() && before.keys().all(|id| entries.contains_key(id));
    (snapshot.complete || covers_before).then(|| json!(entries).to_string())
}

/// The chips that need a reset from outside. Each stays listed until it is fit again.
fn reset_info(snapshot: &Snapshot, present: Option<&String>, hot_reset: bool) -> Option<String> {
    let before: Value =
        present.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let beyond_us = |chip: &ChipView| {
        hot_reset
            && chip.reasons.iter().any(|it| match it.cause {
                Cause::Unrepaired { needs_help, .. } => needs_help,
                _ => {
                    !it.cause.is_network()
                        && it.cause.graded().is_some_and(|(_, level)| level >= Level::Separate)
                        && chip.must_leave()
                }
            })
    };
    let list = |name: &str, add: &dyn Fn(&ChipView) -> bool| -> Vec<Value> {
        let entry = |chip: &ChipView| {
            let (device, card) = (&chip.device, chip.device.card);
            let listed = before[name]
                .as_array()
                .and_then(|all| all.iter().find(|it| it["PhyID"] == device.physical.0));
            listed.cloned().or_else(|| {
                add(chip).then(|| {
                    json!({
                        "CardId": card.map_or(-1, |at| i64::from(at.card.0)),
                        "DeviceId": card.map_or(-1, |at| i64::from(at.chip)),
                        "AssociatedCardId": 0,
                        "PhyID": device.physical,
                        "LogicID": device.logical.map_or(-1, |id| i64::from(id.0)),
                    })
                })
            })
        };
        snapshot.chips.iter().filter(|chip| !chip.offered()).filter_map(entry).collect()
    };
    let manual = list("ManualResetDevs", &beyond_us);
    let worth_writing = present.is_some() || !manual.is_empty();
    worth_writing.then(|| json!({"ThirdPartyResetDevs": list("ThirdPartyResetDevs", &|_| false), "ManualResetDevs": manual}).to_string())
}
