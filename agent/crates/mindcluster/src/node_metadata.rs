//! The node labels and annotations that the vendor's plugin writes, and those that admins set by hand.

use std::collections::BTreeMap;
use std::net::IpAddr;

use npu_agent_model::{Cause, ChipView, Level, Reason, ReportedHealth, Snapshot};
use npu_hal::Device;
use serde_json::{Value, json};

use crate::product::{A3, A950, family_resource, is_950, is_duo};
use crate::super_pod::Position;

type Strings = BTreeMap<String, String>;

pub const CHIP_NAME: &str = "node.kubernetes.io/npu.chip.name";
pub(crate) const BASE_INFO: &str = "baseDeviceInfos";
const RESET_INFO: &str = "ResetInfo";

/// A vNPU has no port, and is published with this address.
pub(crate) const VNPU_ADDRESS: &str = "127.0.0.1";
/// ClusterD ignores a node with more entries than this in [`BASE_INFO`].
const MAX_BASE_ENTRIES: usize = 128;
/// The driver's error code, which the vendor writes as the core count of a chip that cannot be split.
const CANNOT_BE_SPLIT: u32 = 8255;

/// The labels to write, given the node's `present` ones. A label that an admin may have set is not
/// overwritten.
pub fn labels(snapshot: &Snapshot, present: &Strings) -> Strings {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else {
        return Strings::new();
    };
    let identity = &first.identity;
    let position = Position::of(snapshot.chips.iter().map(|chip| &*chip.device));
    let kind = family_resource(first).trim_start_matches("huawei.com/");
    let if_known = |number: i32| (number >= 0).then(|| number.to_string());
    let server_type = identity.splittable_cores.map(|cores| {
        let product = if is_950(first) { kind } else { &identity.family };
        let cores = if cores == 0 { CANNOT_BE_SPLIT } else { cores };
        format!("{product}-{cores}")
    });
    let driver_version = snapshot.driver_version.clone().filter(|version| !version.is_empty());

    let mut wanted = vec![
        ("accelerator", Some(format!("huawei-{kind}"))),
        (CHIP_NAME, Some(identity.name.clone())),
        ("mind-cluster/npu-chip-memory", identity.hbm_mib.map(|size| format!("{}G", size / 1024))),
        ("huawei.com/driver.version", driver_version),
        ("huawei.com/topotree.rackid", position.rack.and_then(if_known)),
    ];
    if snapshot.chips.iter().all(|chip| is_duo(&chip.device)) {
        wanted.push(("infer-card-type", Some("card-300i-duo".to_owned())));
    }
    if is_950(first) || identity.family == A3 {
        wanted.push(("huawei.com/topotree.superpodid", if_known(position.super_pod)));
    }
    if is_950(first) {
        wanted.push(("huawei.com/topotree.serverid", if_known(position.server)));
    }
    if is_950(first) || !present.contains_key("servertype") {
        wanted.push(("servertype", server_type));
    }
    // This label is written only once and depends on the number of chips, so wait for all of them.
    if snapshot.complete && !present.contains_key("accelerator-type") {
        wanted.push(("accelerator-type", accelerator_type(first, snapshot.chips.len(), &position)));
    }
    if !present.contains_key("host-arch") {
        wanted.push(("host-arch", host_architecture()));
    }
    wanted.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn host_architecture() -> Option<String> {
    match std::env::consts::ARCH {
        "aarch64" => Some("huawei-arm".to_owned()),
        "x86_64" => Some("huawei-x86".to_owned()),
        _ => None,
    }
}

fn accelerator_type(chip: &Device, count: usize, position: &Position) -> Option<String> {
    let in_super_pod = position.super_pod >= 0;
    let eight_or_sixteen = if count > 8 { 16 } else { 8 };
    let name = match chip.identity.board.as_deref()? {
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
    Some(name.to_owned())
}

/// A resource to remove from the node. Old versions of the vendor's plugin offered a 950 under this
/// name, and kubelet would never remove it.
pub fn leftover_resource(snapshot: &Snapshot) -> Option<&'static str> {
    let all_950 = snapshot.chips.iter().all(|chip| is_950(&chip.device));
    (all_950 && !snapshot.chips.is_empty()).then_some("huawei.com/Ascend910")
}

/// The annotations to write, given the node's `present` ones. `None` deletes an annotation.
pub fn annotations(
    snapshot: &Snapshot,
    present: &Strings,
    hot_reset: bool,
) -> BTreeMap<String, Option<String>> {
    let Some(first) = snapshot.chips.first().map(|chip| &*chip.device) else {
        return BTreeMap::new();
    };
    let identity = &first.identity;
    let position = Position::of(snapshot.chips.iter().map(|chip| &*chip.device));
    let server_type = match identity.family.as_str() {
        A3 => "A3",
        A950 => "npu",
        _ => "",
    };
    let card_type = match (identity.board_id, identity.mainboard_id) {
        (Some(0x1A..=0x1C), Some(0x68)) if is_950(first) => Some("300I-Atlas350"),
        (Some(0x1A..=0x1C), Some(0x6C)) if is_950(first) => Some("300I-Atlas350-4p"),
        _ => None,
    };
    let wanted = [
        (BASE_INFO, base_info(snapshot, present.get(BASE_INFO))),
        (RESET_INFO, reset_info(snapshot, present.get(RESET_INFO), hot_reset)),
        ("superPodID", Some(position.super_pod.to_string())),
        ("serverIndex", Some(position.server.to_string())),
        ("serverType", Some(server_type.to_owned())),
        ("rackID", position.rack.map(|rack| rack.to_string())),
        ("cardType", card_type.map(str::to_owned)),
    ];
    let mut annotations = BTreeMap::new();
    for (key, value) in wanted {
        if value.is_some() {
            annotations.insert(key.to_owned(), value);
        }
    }
    // Old versions of the vendor's plugin kept their lists of chips under these keys, and Volcano
    // would still use them.
    for key in present.keys().filter(|key| key.starts_with(&first.resource)) {
        annotations.insert(key.clone(), None);
    }
    annotations
}

/// A chip's entry in [`BASE_INFO`], given the one that the node has now.
fn base_entry(chip: &ChipView, previous: Option<&Value>) -> Value {
    let device = &chip.device;
    let undescribed = chip.reported == ReportedHealth::Unknown && device.identity.uuid.is_none();
    let mut entry = match previous {
        Some(previous) if undescribed => return previous.clone(),
        // Fields that are not set below are kept, since a 950's `levelList` may be replaced only by
        // a more complete one.
        Some(previous) if previous.is_object() => previous.clone(),
        _ => json!({}),
    };
    entry["IP"] = match device.port.address {
        Some(IpAddr::V6(address)) if address.is_unicast_link_local() => json!(""),
        Some(address) => json!(address.to_string()),
        None => json!(""),
    };
    entry["SuperDeviceID"] = json!(device.super_pod.map_or(0, |super_pod| super_pod.chip));
    if is_950(device)
        && let Some(logical) = device.logical
    {
        entry["DeviceID"] = json!(logical);
    }
    entry
}

/// The value of [`BASE_INFO`]. `None` while it might leave a chip out, since Volcano crashes on a
/// chip that is not in it.
fn base_info(snapshot: &Snapshot, present: Option<&String>) -> Option<String> {
    let previous: BTreeMap<String, Value> =
        present.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut entries = BTreeMap::new();
    for chip in &snapshot.chips {
        let id = &chip.device.id.0;
        entries.insert(id.clone(), base_entry(chip, previous.get(id)));
    }
    // An entry for a static vNPU makes Volcano go by the agent's list of free chips, which leaves
    // out the chips that are split.
    let vnpus = snapshot.chips.iter().flat_map(|chip| &chip.partitions);
    let room = MAX_BASE_ENTRIES.saturating_sub(entries.len());
    for vnpu in vnpus.filter(|vnpu| !vnpu.made).take(room) {
        let entry = json!({"IP": VNPU_ADDRESS, "SuperDeviceID": 0});
        entries.insert(vnpu.partition.id.to_string(), entry);
    }
    let covers_previous =
        !previous.is_empty() && previous.keys().all(|id| entries.contains_key(id));
    (snapshot.complete || covers_previous).then(|| json!(entries).to_string())
}

/// Whether the chip has a fault that the agent's own resets cannot repair.
fn needs_manual_reset(chip: &ChipView) -> bool {
    let is_beyond_repair = |reason: &Reason| match &reason.cause {
        Cause::Unrepaired { needs_help, .. } => *needs_help,
        cause => {
            let separates = cause.graded().is_some_and(|(_, level)| level >= Level::Separate);
            separates && !cause.is_network() && chip.must_leave()
        }
    };
    chip.reasons.iter().any(is_beyond_repair)
}

fn reset_entry(device: &Device) -> Value {
    json!({
        "CardId": device.card.map_or(-1, |address| i64::from(address.card.0)),
        "DeviceId": device.card.map_or(-1, |address| i64::from(address.chip)),
        "AssociatedCardId": 0,
        "PhyID": device.physical,
        "LogicID": device.logical.map_or(-1, |id| i64::from(id.0)),
    })
}

/// The value of [`RESET_INFO`]: the chips that somebody else must reset. A chip stays listed until
/// it is offered again.
fn reset_info(snapshot: &Snapshot, present: Option<&String>, hot_reset: bool) -> Option<String> {
    const MANUAL: &str = "ManualResetDevs";
    const THIRD_PARTY: &str = "ThirdPartyResetDevs";
    let previous: Value =
        present.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut manual = Vec::new();
    let mut third_party = Vec::new();
    for chip in snapshot.chips.iter().filter(|chip| !chip.offered()) {
        let previous_entry = |list: &str| {
            let entries = previous[list].as_array()?;
            entries.iter().find(|entry| entry["PhyID"] == chip.device.physical.0).cloned()
        };
        third_party.extend(previous_entry(THIRD_PARTY));
        if let Some(entry) = previous_entry(MANUAL) {
            manual.push(entry);
        } else if hot_reset && needs_manual_reset(chip) {
            manual.push(reset_entry(&chip.device));
        }
    }
    if present.is_none() && manual.is_empty() {
        return None;
    }
    Some(json!({THIRD_PARTY: third_party, MANUAL: manual}).to_string())
}
