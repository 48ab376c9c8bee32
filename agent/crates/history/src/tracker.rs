//! Keeps a record for each chip in step with the engine's decisions. Nothing here does I/O.
//!
//! Reasons and pods are taken from the snapshot, and not from the transitions. So a restart, a
//! moved chip and a missed decision all end in the same comparison with what is ongoing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_agent_engine::Decision;
use npu_agent_model::{Cause, ChipView, DriverState, Moment, Snapshot, Timestamp, die_id};
use npu_hal::DeviceId;

use crate::archive::{Addition, Outcome, Owners, Resumed};
use crate::directory::file_name;
use crate::entry::{Entry, kind};
use crate::events;
use crate::identity::{Identity, short};
use crate::live::Context;
use crate::record::Record;
use crate::recorder::Recorder;

/// Devices past this number have no history.
pub const MAX_CHIPS: usize = 256;
/// The archive deletes the files of chips that have left. This limits them while it cannot.
const MAX_RECORDS: usize = 2 * MAX_CHIPS;

pub struct Tracker {
    /// By the name of their file.
    pub records: BTreeMap<String, Record>,
    /// The file of each chip in the last snapshot.
    pub files: BTreeMap<DeviceId, String>,
    /// The slots whose chip has turned up in another, and whose new chip has not answered yet.
    /// They have no file, since that chip may well have one already.
    vacated: BTreeSet<DeviceId>,
    pub context: Context,
    /// The snapshot that the records agree with.
    followed: Arc<Snapshot>,
    started: Moment,
}

/// Whether a chip that this snapshot lacks is really not in the node.
fn lists_all_chips(snapshot: &Snapshot) -> bool {
    let is_settled = |state| matches!(state, &DriverState::Open | &DriverState::Absent);
    snapshot.awaited.is_empty()
        && !snapshot.drivers.is_empty()
        && snapshot.drivers.values().all(|driver| is_settled(&driver.state))
}

fn is_unchecked(chip: &ChipView) -> bool {
    chip.reasons.iter().any(|reason| reason.cause == Cause::Unchecked)
}

/// Whether nothing has been heard of whatever chip is in this slot.
fn is_unknown(chip: &ChipView) -> bool {
    let is_missing = chip.reasons.iter().any(|reason| reason.cause == Cause::Missing);
    die_id(&chip.device).is_none() && (is_missing || is_unchecked(chip))
}

impl Tracker {
    /// Ids count up from `first_id`. With a random one, the entries of any two files can be merged.
    pub fn new(first_id: u64, now: Timestamp) -> Self {
        Self {
            records: BTreeMap::new(),
            files: BTreeMap::new(),
            vacated: BTreeSet::new(),
            context: Context { now, revision: 0, urgent_revision: 0, next_id: first_id },
            followed: Arc::default(),
            started: now.at,
        }
    }

    pub fn resume(&mut self, files: Vec<Resumed>) {
        for file in files {
            self.records.insert(file.name.clone(), Record::resume(file, self.started));
        }
    }

    pub fn follow(&mut self, decision: &Decision, recorder: &Recorder) {
        let Decision { snapshot, now, .. } = decision;
        self.context.now = *now;
        let chips = &snapshot.chips[..snapshot.chips.len().min(MAX_CHIPS)];
        let before = std::mem::replace(&mut self.followed, snapshot.clone());
        let is_unchanged = |(old, new): (&ChipView, &ChipView)| old.device == new.device;
        let has_same_chips = before.chips.len() == snapshot.chips.len()
            && before.chips.iter().zip(chips).all(is_unchanged)
            && before.drivers == snapshot.drivers
            && !chips.iter().any(|chip| self.vacated.contains(&chip.device.id));
        if !has_same_chips {
            self.identify(chips, snapshot);
        }
        for (slot, entry) in events::happened(decision) {
            let name = self.files.get(&slot).or_else(|| self.last_in(&slot).next()).cloned();
            if let Some(record) = name.and_then(|name| self.records.get_mut(&name)) {
                record.note(entry, &mut self.context);
            }
        }
        for chip in chips {
            let old = before.chip(&chip.device.id);
            let is_as_before = |old: &ChipView| {
                old.reasons == chip.reasons
                    && old.holders == chip.holders
                    && old.faults == chip.faults
            };
            if !has_same_chips || !old.is_some_and(is_as_before) {
                self.follow_chip(chip, old, recorder);
            }
        }
        // Chips are described one by one, so a moved chip may be in a slot that has not answered.
        if !chips.iter().any(is_unchecked) {
            self.note_departures(snapshot);
        }
        for record in self.records.values_mut() {
            record.prune(now.at);
        }
    }

    fn follow_chip(&mut self, chip: &ChipView, before: Option<&ChipView>, recorder: &Recorder) {
        let id = &chip.device.id;
        let Some(record) = self.files.get(id).and_then(|name| self.records.get_mut(name)) else {
            return;
        };
        if self.followed.no_attribution.is_some() {
            record.doubt(|entry| entry.kind == kind::POD);
        }
        let present = events::present(chip, before, self.started, self.context.now);
        record.follow(present, recorder.ring(id), &mut self.context);
    }

    /// Some decisions were missed. The next snapshot puts right what is ongoing.
    pub fn note_gap(&mut self, now: Timestamp) {
        self.context.now = now;
        self.followed = Arc::default();
        let text = "the agent was too busy to record everything, so short events may be missing";
        for record in self.records.values_mut().filter(|record| !record.identity.left) {
            record.doubt(|_| true);
            record.note(Entry::new(kind::GAP, None, text), &mut self.context);
        }
    }

    /// The files of the chips that were last seen in this slot, and are not known to have left.
    fn last_in<'a>(&'a self, slot: &'a DeviceId) -> impl Iterator<Item = &'a String> {
        let is_there = |record: &Record| record.identity.slot == slot.0 && !record.identity.left;
        self.records.iter().filter(move |(_, record)| is_there(record)).map(|(name, _)| name)
    }

    /// A chip's file goes by its die id. A chip without one, or with the same one as another, is
    /// taken for the slot's last chip, and if there was none its file goes by the slot.
    fn choose_files(&self, chips: &[ChipView]) -> BTreeMap<DeviceId, String> {
        let mut files = BTreeMap::new();
        for device in chips.iter().map(|chip| &chip.device) {
            let is_unique = |id: &&str| {
                chips.iter().filter(|other| die_id(&other.device) == Some(id)).count() == 1
            };
            if let Some(id) = die_id(device).filter(is_unique) {
                files.insert(device.id.clone(), file_name("die", id));
            }
        }
        for slot in chips.iter().map(|chip| &chip.device.id) {
            if !files.contains_key(slot) {
                let last = self.last_in(slot).find(|name| files.values().all(|used| used != *name));
                files.insert(slot.clone(), last.cloned().unwrap_or(file_name("slot", &slot.0)));
            }
        }
        files
    }

    fn identify(&mut self, chips: &[ChipView], snapshot: &Snapshot) {
        let mut files = self.choose_files(chips);
        for (slot, name) in &files {
            let former = self.records.get(name).map(|record| &record.identity);
            let former = former.filter(|former| !former.left && former.slot != slot.0);
            self.vacated.extend(former.map(|former| DeviceId(former.slot.clone())));
        }
        self.vacated.retain(|slot| snapshot.chip(slot).is_none_or(is_unknown));
        files.retain(|slot, _| !self.vacated.contains(slot));
        self.files = files;
        for device in chips.iter().map(|chip| &chip.device) {
            let Some(name) = self.files.get(&device.id) else { continue };
            let slot_file = file_name("slot", &device.id.0);
            let is_identified = *name != slot_file;
            let is_same_chip = self.records.get(&slot_file).is_some_and(|old| !old.identity.left);
            let unidentified =
                if is_identified && is_same_chip { self.records.remove(&slot_file) } else { None };
            let record = self.records.entry(name.clone()).or_default();
            if let Some(unidentified) = unidentified {
                record.absorb(slot_file, unidentified, &mut self.context);
            }
            let mut identity = record.identity.clone();
            if let Some(id) = die_id(device).filter(|id| *name == file_name("die", id)) {
                identity.die_id = Some(short(id));
            }
            let driver = snapshot.drivers.get(&device.backend);
            let entries = identity.update(device, driver.and_then(|view| view.version.as_deref()));
            identity.serial_number = record.stored_serial_number.clone().or(identity.serial_number);
            record.set_identity(identity, &mut self.context);
            for entry in entries {
                record.note(entry, &mut self.context);
            }
        }
    }

    fn note_departures(&mut self, snapshot: &Snapshot) {
        let in_use: BTreeSet<_> = self.files.values().collect();
        for (name, record) in &mut self.records {
            if record.identity.left || in_use.contains(name) {
                continue;
            }
            let slot = DeviceId(record.identity.slot.clone());
            if lists_all_chips(snapshot) || self.files.contains_key(&slot) {
                record.follow(Vec::new(), None, &mut self.context);
                let text = format!("no longer in the node; it was {slot}");
                record.note(Entry::new(kind::SLOT, Some("left"), &text), &mut self.context);
                let identity = Identity { left: true, ..record.identity.clone() };
                record.set_identity(identity, &mut self.context);
            }
        }
        let excess = self.records.len().saturating_sub(MAX_RECORDS);
        if excess > 0 {
            for name in self.owners().departed.iter().take(excess) {
                self.records.remove(name);
            }
        }
    }

    pub fn owners(&self) -> Owners {
        let (mut departed, present): (Vec<_>, Vec<_>) =
            self.records.iter().partition(|(_, record)| record.identity.left);
        departed.sort_by_key(|(_, record)| (record.identity.had_faults, record.identity_changed));
        let names = |records: Vec<(&String, _)>| {
            records.into_iter().map(|(name, _)| name.clone()).collect()
        };
        Owners { present: names(present), departed: names(departed) }
    }

    /// What the files lack.
    pub fn additions(&self) -> Vec<Addition> {
        let unwritten = self.records.iter().filter(|(_, record)| record.has_unwritten());
        unwritten.map(|(name, record)| record.addition(name, false, self.context.now.at)).collect()
    }

    /// `revision` is the one at which the additions were made.
    pub fn note_outcome(&mut self, outcome: &Outcome, revision: u64, now: Moment) {
        for (name, record) in &mut self.records {
            if outcome.written.contains(name) {
                record.note_written(revision);
            }
            record.prune(now);
        }
        self.records.retain(|name, record| {
            !(record.identity.left && !record.has_unwritten() && outcome.deleted.contains(name))
        });
    }
}
