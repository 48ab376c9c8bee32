//! The two keys of the device-info ConfigMap that the agent both writes and reads.
//!
//! Each write also records, in an annotation, which separations it lists. With that record the
//! ConfigMap alone shows whether an operator has edited it or it is merely out of date, even if the
//! edit was made while the agent was down. A second annotation says which chips earned them, for an
//! agent that starts without its state.

use std::collections::BTreeMap;

use npu_agent_model::{Cause, Level, NO_CODE, OperatorEdit, Reason, Rule, Snapshot, Value, die_id};
use npu_hal::{DeviceId, FaultCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config_map::{Data, format_code};
use crate::id_list::{join, split};

/// The key that lists the separated chips.
pub const LIST: &str = "ManuallySeparateNPU";
/// The key that lists each chip's escalations.
const UPGRADES: &str = "UpgradeFaultReason";
/// The annotation that records which separations the agent last wrote.
pub const RECEIPT: &str = "npu-agent.io/separated";
/// The annotation that holds [`Owners`].
pub const OWNERS: &str = "npu-agent.io/die-ids";
/// A die id has 44 characters. The annotation is untrusted, and its ids are stored.
const MAX_DIE_ID_BYTES: usize = 128;

/// Which chips the ConfigMap's separations and escalations belong to.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Owners {
    /// The chips are the mock backend's.
    pub simulated: bool,
    /// The die id of each chip that has an entry, where it is known.
    chips: BTreeMap<DeviceId, String>,
}

impl Owners {
    pub fn of(snapshot: &Snapshot, simulated: bool) -> Self {
        let mut chips = BTreeMap::new();
        for chip in &snapshot.chips {
            let has_entry = chip.reasons.iter().any(|reason| Upgrade::of(reason).is_some());
            if let Some(id) = die_id(&chip.device).filter(|_| has_entry) {
                chips.insert(chip.device.id.clone(), id.to_owned());
            }
        }
        Self { simulated, chips }
    }

    /// `None` if the vendor's plugin, or an agent that did not record them, wrote the ConfigMap.
    pub fn read(annotation: Option<&String>) -> Option<Self> {
        let mut owners: Self = parse_json(annotation)?;
        owners.chips.retain(|slot, id| id_prefix(slot).is_some() && id.len() <= MAX_DIE_ID_BYTES);
        Some(owners)
    }

    pub fn annotation(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Removes from `data` the entries whose owners are known, and returns the edits that give
    /// each to its chip, wherever that is now.
    pub fn take_edits(&self, data: &mut Data) -> Vec<OperatorEdit> {
        let mut upgrades = upgrades_in(data);
        let mut edits = Vec::new();
        for (slot, id) in &self.chips {
            let listed = names_in(data).any(|name| name.eq_ignore_ascii_case(&slot.0));
            edits.extend(adopt(slot, Some(id), listed, &upgrades.remove(slot).unwrap_or_default()));
        }
        let is_owned =
            |name: &str| self.chips.keys().any(|slot| name.eq_ignore_ascii_case(&slot.0));
        let others = join(names_in(data).filter(|name| !is_owned(name)));
        data.insert(LIST.to_owned(), others);
        data.insert(UPGRADES.to_owned(), serde_json::to_string(&upgrades).unwrap_or_default());
        edits
    }
}

/// Whether this key of the ConfigMap holds separations.
pub fn is_key(key: &str) -> bool {
    [LIST, UPGRADES].contains(&key)
}

/// An escalation, which the vendor calls an upgrade.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Upgrade {
    upgrade_time: u64,
    fault_code: String,
    fault_level: String,
    upgrade_type: String,
}

impl Upgrade {
    fn of(reason: &Reason) -> Option<Self> {
        let Cause::Escalation { code, level, rule, .. } = reason.cause else { return None };
        let (fault_code, upgrade_type) = match (code, rule) {
            (NO_CODE, _) => ("AutofillFaultCode".to_owned(), "FaultAutofill"),
            (_, Rule::Duration) => (format_code(code).to_lowercase(), "FaultDuration"),
            _ => (format_code(code).to_lowercase(), "FaultFrequency"),
        };
        Some(Self {
            upgrade_time: reason.since.unix_ms,
            fault_code,
            fault_level: level.to_string(),
            upgrade_type: upgrade_type.to_owned(),
        })
    }

    fn code_and_level(&self) -> Option<(FaultCode, Level)> {
        Some((self.fault_code.parse().ok()?, Level::parse(&self.fault_level).ok()?))
    }
}

type Upgrades = BTreeMap<DeviceId, Vec<Upgrade>>;
/// When each separated chip's latest separation began, in Unix milliseconds.
type Separations = BTreeMap<DeviceId, u64>;

fn parse_json<T: DeserializeOwned>(text: Option<&String>) -> Option<T> {
    serde_json::from_str(text?).ok()
}

fn upgrades_in(data: &Data) -> Upgrades {
    parse_json(data.get(UPGRADES)).unwrap_or_default()
}

fn names_in(data: &Data) -> impl Iterator<Item = &str> {
    split(data.get(LIST).map_or("", String::as_str))
}

fn separations(snapshot: &Snapshot) -> Separations {
    let is_separation = |reason: &&Reason| {
        matches!(reason.cause, Cause::Escalation { level: Level::ManuallySeparate, .. })
    };
    let mut separations = Separations::new();
    for chip in &snapshot.chips {
        let starts = chip.reasons.iter().filter(is_separation).map(|reason| reason.since.unix_ms);
        if let Some(latest) = starts.max() {
            separations.insert(chip.device.id.clone(), latest);
        }
    }
    separations
}

/// The value of the [`RECEIPT`] annotation.
pub fn receipt(snapshot: &Snapshot) -> String {
    serde_json::to_string(&separations(snapshot)).unwrap_or_default()
}

pub fn render(snapshot: &Snapshot) -> Data {
    let mut upgrades = Upgrades::new();
    for chip in &snapshot.chips {
        for upgrade in chip.reasons.iter().filter_map(Upgrade::of) {
            upgrades.entry(chip.device.id.clone()).or_default().push(upgrade);
        }
    }
    Data::from([
        (LIST.to_owned(), join(separations(snapshot).keys())),
        (UPGRADES.to_owned(), serde_json::to_string(&upgrades).unwrap_or_default()),
    ])
}

/// `Ascend910` for `Ascend910-7`.
fn id_prefix(id: &DeviceId) -> Option<&str> {
    let (prefix, number) = id.0.rsplit_once('-')?;
    number.parse::<u8>().is_ok().then_some(prefix)
}

/// Copies from `present` to `data` the separations of chips that the agent has never seen, such as
/// one that was off the bus when the agent took over. They are adopted when the chip comes back.
pub fn carry_forward(
    present: &Data,
    receipt: Option<&String>,
    snapshot: &Snapshot,
    data: &mut Data,
) {
    let written: Separations = parse_json(receipt).unwrap_or_default();
    let node_prefix = snapshot.chips.first().and_then(|chip| id_prefix(&chip.device.id));
    let is_unseen = |id: &DeviceId| {
        id_prefix(id) == node_prefix && snapshot.chip(id).is_none() && !written.contains_key(id)
    };
    let listed = names_in(present).map(|name| DeviceId(name.to_owned()));
    let unseen: Vec<_> = listed.filter(is_unseen).collect();

    let mut upgrades = upgrades_in(present);
    upgrades.retain(|id, _| unseen.contains(id));
    upgrades.extend(upgrades_in(data));
    let list = join(names_in(data).chain(unseen.iter().map(|id| id.0.as_str())));
    data.insert(LIST.to_owned(), list);
    data.insert(UPGRADES.to_owned(), serde_json::to_string(&upgrades).unwrap_or_default());
}

/// What somebody else has changed in `data`. Without a receipt, the agent wrote none of it.
pub fn edits(data: &Data, receipt: Option<&String>, snapshot: &Snapshot) -> Vec<OperatorEdit> {
    let written: Option<Separations> = parse_json(receipt);
    let current = separations(snapshot);
    let mut upgrades = upgrades_in(data);
    let mut edits = Vec::new();
    for chip in &snapshot.chips {
        let id = &chip.device.id;
        let physical = chip.device.physical.to_string();
        let listed =
            names_in(data).any(|name| name.eq_ignore_ascii_case(&id.0) || name == physical);
        let written_since = written.as_ref().and_then(|written| written.get(id));
        match (written_since, current.get(id)) {
            // A deletion releases only the separation that was written, and not a later one.
            (Some(written_since), Some(since)) if !listed && written_since == since => {
                edits.push(OperatorEdit::Release(id.clone()));
            }
            (None, None) if listed || written.is_none() => {
                edits.extend(adopt(id, None, listed, &upgrades.remove(id).unwrap_or_default()));
            }
            _ => {}
        }
    }
    edits
}

/// Takes over a chip's frequency escalations, and its separation if it is `listed`. A duration
/// escalation is left out, since it comes back by itself if its fault goes on.
fn adopt(
    chip: &DeviceId,
    die_id: Option<&String>,
    listed: bool,
    upgrades: &[Upgrade],
) -> Vec<OperatorEdit> {
    let edit = |code, level, unix_ms| OperatorEdit::Adopt {
        chip: chip.clone(),
        die_id: die_id.cloned(),
        code,
        level,
        unix_ms,
    };
    let mut edits = Vec::new();
    let mut has_separation = false;
    for upgrade in upgrades.iter().filter(|upgrade| upgrade.upgrade_type == "FaultFrequency") {
        let Some((code, level)) = upgrade.code_and_level() else { continue };
        let separates = level == Level::ManuallySeparate;
        if listed || !separates {
            has_separation |= separates;
            edits.push(edit(code, level, Some(upgrade.upgrade_time)));
        }
    }
    if listed && !has_separation {
        edits.push(edit(NO_CODE, Level::ManuallySeparate, None));
    }
    edits
}
