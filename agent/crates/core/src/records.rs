//! Keeps each record with its chip when chips change slots.
//!
//! The parts of the core know a chip by its slot. When a slot shows another die id, the record that
//! it had is put aside, and the record of the chip that is there now is moved in.

use npu_agent_health::Health;
use npu_agent_model::{
    CardChange, Cause, EndCondition, Impact, Level, Reason, Timestamp, Transition, die_id,
};
use npu_agent_state::{AbsentChip, PersistedChip, PersistedState, Record};
use npu_hal::{Device, DeviceId, FaultCode};

use crate::parts::Parts;

/// Applies a chip's description.
pub fn describe(parts: &mut Parts, device: Device, now: Timestamp) {
    let renames = parts.inventory.rename_to(&device);
    parts.change_inventory(&renames, now);

    let slot = device.id.clone();
    let before = parts.inventory.die_id(&slot).map(str::to_owned);
    let arrived = die_id(&device).filter(|id| before.as_deref() != Some(id)).map(str::to_owned);
    if let (Some(before), Some(_)) = (&before, &arrived) {
        put_aside(parts, &slot, before, now);
    }
    let changed = before.is_some() || parts.inventory.is_vacated(&slot);
    let change = parts.inventory.describe(device, now);
    parts.change_inventory(&[change], now);
    let Some(die_id) = arrived else { return };

    let known = match former_slot(parts, &slot, &die_id, changed) {
        Some(former) => Some(vacate(parts, former, &die_id, now)),
        None => parts.absent.take(&die_id),
    };
    // On a node that had no chips when the agent started, the first ones are no news.
    if known.is_none() && !changed && !parts.inventory.had_chips() {
        return;
    }
    let from = known.as_ref().map(|chip| chip.slot.clone());
    let separated = known.as_ref().is_some_and(|chip| chip.record.is_separated());
    if let Some(chip) = known {
        inherit(parts, &slot, chip.record, now);
    }
    parts.acceptance.note_arrival(&slot, now);
    parts.transitions.push(Transition::CardChanged(CardChange { slot, die_id, from, separated }));
}

/// Keeps the record of the chip that is leaving `slot`.
fn put_aside(parts: &mut Parts, slot: &DeviceId, die_id: &str, now: Timestamp) {
    let Some(chip) = stored(parts, slot) else { return };
    let seen_in = parts.inventory.slots_with(die_id).find(|other| *other != slot).cloned();
    match seen_in {
        Some(other) => inherit(parts, &other, chip.record, now),
        None => {
            if chip.record.is_separated() {
                let (slot, die_id) = (slot.clone(), die_id.to_owned());
                parts.transitions.push(Transition::SeparatedChipAbsent { slot, die_id });
            }
            parts.absent.add(die_id, slot.clone(), chip.record);
        }
    }
}

/// The other slot that is still thought to have this chip.
///
/// A driver may give several chips the same die id, and a record must not wander among them. So
/// unless the die id in `slot` has `changed`, a slot whose chip is known to be there does not count.
fn former_slot(parts: &Parts, slot: &DeviceId, die_id: &str, changed: bool) -> Option<DeviceId> {
    let is_occupied = |other: &DeviceId| {
        parts.inventory.is_described(other)
            && parts.health.chip(other).is_some_and(|chip| !chip.is_unreachable())
    };
    let mut others = parts.inventory.slots_with(die_id).filter(|other| *other != slot);
    let only = others.next().filter(|_| others.next().is_none())?;
    (changed || !is_occupied(only)).then(|| only.clone())
}

/// Takes the record out of a slot, whose chip is then unknown until it is described.
fn vacate(parts: &mut Parts, slot: DeviceId, die_id: &str, now: Timestamp) -> AbsentChip {
    let record = stored(parts, &slot).map(|chip| chip.record).unwrap_or_default();
    let change = parts.inventory.vacate(&slot);
    parts.change_inventory(change.as_slice(), now);
    AbsentChip { die_id: die_id.to_owned(), slot, record }
}

/// Adds to the slot's record, which may have grown while the chip's die id could not be read.
fn inherit(parts: &mut Parts, slot: &DeviceId, record: Record, now: Timestamp) {
    let Some(mut chip) = stored(parts, slot) else { return };
    chip.record.inherit(record);
    parts.health.set_record(&chip, now);
    parts.remediation.set_record(&chip);
    parts.acceptance.set_record(&chip);
}

fn stored(parts: &Parts, slot: &DeviceId) -> Option<PersistedChip> {
    let chips = vec![PersistedChip::new(parts.inventory.devices().get(slot)?.clone())];
    let mut state = PersistedState { chips, ..PersistedState::default() };
    parts.health.save(&mut state);
    parts.remediation.save(&mut state);
    parts.acceptance.save(&mut state);
    state.chips.pop()
}

/// Withholds a chip that cannot be told from a separated one that is unaccounted for.
pub fn unidentified(parts: &Parts, device: &Device) -> Option<Reason> {
    let since = parts.inventory.unidentified_since(&device.id)?;
    let has_same_driver = |slot| {
        parts.inventory.devices().get(slot).is_some_and(|other| other.backend == device.backend)
    };
    let mut absent = parts.absent.0.iter();
    let separated =
        absent.find(|chip| chip.record.is_separated() && has_same_driver(&chip.slot))?;
    Some(Reason {
        cause: Cause::Unidentified(separated.slot.clone()),
        impact: Impact::Withhold,
        since,
        end_condition: EndCondition::Described("ends when it can be, or with `npu-agent release`"),
    })
}

/// A separation from the node's ConfigMap. The fields are those of `OperatorEdit::Adopt`.
pub struct Adoption {
    pub chip: DeviceId,
    pub die_id: Option<String>,
    pub code: FaultCode,
    pub level: Level,
    pub unix_ms: Option<u64>,
}

/// Gives the separation to the chip that earned it, or to the named slot if that is not known.
pub fn adopt(parts: &mut Parts, adoption: Adoption, now: Timestamp) {
    let Adoption { chip: named, die_id, code, level, unix_ms } = adoption;
    let mut slot = named.clone();
    if let Some(die_id) = die_id.filter(|id| parts.inventory.die_id(&named) != Some(id)) {
        let moved_to = parts.inventory.slots_with(&die_id).next().cloned();
        if let Some(moved_to) = moved_to {
            slot = moved_to;
        } else if let Some(change) = parts.inventory.assume_die_id(&named, &die_id) {
            // If the slot turns out to have another chip, the record is put aside then.
            parts.change_inventory(&[change], now);
        } else {
            let record = Health::adopted_record(code, level, unix_ms, now);
            parts.absent.add(&die_id, named.clone(), record);
            parts.transitions.push(Transition::SeparatedChipAbsent { slot: named, die_id });
            return;
        }
    }
    parts.health.adopt(&slot, code, level, unix_ms, now);
}
