//! The two keys of the device-info ConfigMap that are inputs too.
//!
//! Each write also records, in an annotation, which separations it lists. So an operator's edit is
//! told from an old or missing copy by the object alone, even if it was made while we were down.

use std::collections::BTreeMap;

use npu_hal::DeviceId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::device_info::{Data, spell};
use super::{join, split};
use npu_agent_model::Value;
use npu_agent_model::{Cause, ChipView, Level, NO_CODE, Rule, Snapshot, OperatorEdit};

pub const LIST: &str = "ManuallySeparateNPU";
const REASONS: &str = "UpgradeFaultReason";
pub const RECEIPT: &str = "npu-agent.io/separated";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Upgrade {
    upgrade_time: u64,
    fault_code: String,
    fault_level: String,
    upgrade_type: String,
}

type Reasons = BTreeMap<DeviceId, Vec<Upgrade>>;

fn parsed<T: DeserializeOwned>(text: Option<&String>) -> Option<T> {
    serde_json::from_str(text?).ok()
}

/// When each separated chip's latest separation began.
fn separated(snapshot: &Snapshot) -> BTreeMap<DeviceId, u64> {
    let latest = |chip: &ChipView| {
        let separations = chip.reasons.iter().filter(|it| {
            matches!(it.cause, Cause::Escalation { level: Level::ManuallySeparate, .. })
        });
        Some((chip.device.id.clone(), separations.map(|it| it.since.unix_ms).max()?))
    };
    snapshot.chips.iter().filter_map(latest).collect()
}

pub fn receipt(snapshot: &Snapshot) -> String {
    serde_json::to_string(&separated(snapshot)).unwrap_or_default()
}

pub fn render(snapshot: &Snapshot) -> Data {
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for (chip, reason) in
        snapshot.chips.iter().flat_map(|chip| chip.reasons.iter().map(move |it| (chip, it)))
    {
        let (fault_code, level, kind) = match reason.cause {
            Cause::Escalation { code: NO_CODE, level, .. } => {
                ("AutofillFaultCode".to_owned(), level, "FaultAutofill")
            }
            Cause::Escalation { code, level, rule: Rule::Duration, .. } => {
                (spell(code).to_lowercase(), level, "FaultDuration")
            }
            Cause::Escalation { code, level, .. } => {
                (spell(code).to_lowercase(), level, "FaultFrequency")
            }
            _ => continue,
        };
        let upgrade = Upgrade {
            upgrade_time: reason.since.unix_ms,
            fault_code,
            fault_level: level.to_string(),
            upgrade_type: kind.to_owned(),
        };
        reasons.entry(&chip.device.id).or_default().push(upgrade);
    }
    Data::from([
        (LIST.to_owned(), join(separated(snapshot).keys())),
        (REASONS.to_owned(), serde_json::to_string(&reasons).unwrap_or_default()),
    ])
}

/// Keeps in `data` the separations that `present` has of chips that we have never seen, such as one
/// that was off the bus when we took over. They are adopted when it comes back.
pub fn carry_forward(
    present: &Data,
    receipt: Option<&String>,
    snapshot: &Snapshot,
    data: &mut Data,
) {
    let written: BTreeMap<DeviceId, u64> = parsed(receipt).unwrap_or_default();
    let stem = |id: &DeviceId| {
        id.0.rsplit_once('-')
            .filter(|(_, n)| n.parse::<u8>().is_ok())
            .map(|(stem, _)| stem.to_owned())
    };
    let ours = snapshot.chips.first().and_then(|chip| stem(&chip.device.id));
    let listed = |data: &Data| {
        Vec::from_iter(
            split(data.get(LIST).map_or("", String::as_str)).map(|it| DeviceId(it.to_owned())),
        )
    };
    let mut unseen = listed(present);
    unseen
        .retain(|id| stem(id) == ours && snapshot.chip(id).is_none() && !written.contains_key(id));
    let mut reasons: Reasons = parsed(present.get(REASONS)).unwrap_or_default();
    reasons.retain(|id, _| unseen.contains(id));
    reasons.extend(parsed::<Reasons>(data.get(REASONS)).unwrap_or_default());
    data.insert(LIST.to_owned(), join(listed(data).iter().chain(&unseen)));
    data.insert(REASONS.to_owned(), serde_json::to_string(&reasons).unwrap_or_default());
}

/// What someone else has changed. Without a receipt, all of it is someone else's.
pub fn edits(data: &Data, receipt: Option<&String>, snapshot: &Snapshot) -> Vec<OperatorEdit> {
    let written: Option<BTreeMap<DeviceId, u64>> = parsed(receipt);
    let mut reasons: Reasons = parsed(data.get(REASONS)).unwrap_or_default();
    let ours = separated(snapshot);
    let mut words = Vec::new();
    for chip in &snapshot.chips {
        let (id, physical) = (&chip.device.id, chip.device.physical.to_string());
        let names = |name: &str| name.eq_ignore_ascii_case(&id.0) || name == physical;
        let listed = data.get(LIST).is_some_and(|list| split(list).any(names));
        match written.as_ref().and_then(|written| written.get(id)) {
            Some(since) if !listed && ours.get(id) == Some(since) => {
                words.push(OperatorEdit::Release(id.clone()))
            }
            Some(_) => {}
            None if ours.contains_key(id) => {}
            None => {
                let upgrades =
                    reasons.remove(id).filter(|_| written.is_none() || listed).unwrap_or_default();
                words.extend(adopt(id, listed, &upgrades));
            }
        }
    }
    words
}

/// A duration escalation is left out, since it comes back by itself if its fault goes on.
fn adopt(chip: &DeviceId, listed: bool, upgrades: &[Upgrade]) -> Vec<OperatorEdit> {
    let counted = upgrades.iter().filter(|it| it.upgrade_type == "FaultFrequency");
    let parsed = counted.filter_map(|it| {
        Some((
            it.fault_code.parse().ok()?,
            Level::parse(&it.fault_level).ok()?,
            Some(it.upgrade_time),
        ))
    });
    let mut found: Vec<_> =
        parsed.filter(|(_, level, _)| listed || *level != Level::ManuallySeparate).collect();
    if listed && !found.iter().any(|(_, level, _)| *level == Level::ManuallySeparate) {
        found.push((NO_CODE, Level::ManuallySeparate, None));
    }
    found
        .into_iter()
        .map(|(code, level, unix_ms)| OperatorEdit::Adopt { chip: chip.clone(), code, level, unix_ms })
        .collect()
}
