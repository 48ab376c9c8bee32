//! The part of one chip's history that is in memory: the entries that can still change, and those
//! that are not on disk yet. Occurrences that come too fast are folded into counts here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_agent_model::{HOUR, Moment, Timestamp};

use crate::archive::{Addition, Resumed};
use crate::bucket::Bucket;
use crate::class::Class;
use crate::contents::Lost;
use crate::entry::Entry;
use crate::identity::Identity;
use crate::line;
use crate::live::{Context, Live, key_of, summary_of};
use crate::recorder::Ring;
use crate::thinning::{Item, victims};

/// An entry that has ended can be continued for this long.
pub const REMEMBERED: Duration = Duration::from_secs(15 * 60);
/// This many equal occurrences in a row get an entry each. The last of them counts any more.
const SEPARATE_REPEATS: usize = 3;
/// New entries of one class. Past this rate they are only counted, in a summary.
const ENTRY_BURST: u32 = 32;
const ENTRY_INTERVAL: Duration = Duration::from_secs(60);
const RECORDING_BURST: u32 = 8;
const RECORDING_INTERVAL: Duration = Duration::from_secs(600);
/// While the disk fails, this many entries that have ended, and this many recordings, wait for it.
const MAX_WAITING: usize = 256;
const MAX_WAITING_RECORDINGS: usize = 8;

/// A reason or a pod that the chip has now.
pub struct Present {
    pub entry: Entry,
    /// It may have begun before this agent started.
    pub may_be_old: bool,
    /// Its cause has gone, and it only waits for `recovery-delay`.
    pub clearing: bool,
    /// How often it has occurred since the last snapshot, where that is known.
    pub occurrences: Option<u64>,
    pub wants_recording: bool,
}

#[derive(Default)]
pub struct Record {
    pub identity: Identity,
    /// The one that an earlier agent stored with the die id. It stays, since a die cannot change
    /// its card, and a new card is taken for this one for as long as its die id cannot be read.
    pub stored_serial_number: Option<String>,
    pub identity_changed: Moment,
    identity_revision: u64,
    /// Oldest first.
    live: Vec<Live>,
    /// The id of the entry of each thing that the chip has now, and whether that is clearing.
    present: BTreeMap<String, (u64, bool)>,
    buckets: BTreeMap<Class, Bucket>,
    absorbs: Vec<String>,
    /// Entries that could not wait for the disk any longer, and are not counted there yet.
    dropped: u64,
    /// What has changed up to this revision is on disk.
    written: u64,
}

impl Record {
    pub fn resume(resumed: Resumed, now: Moment) -> Self {
        let Resumed { identity, at, entries, .. } = resumed;
        let stored_serial_number = identity.die_id.as_ref().and(identity.serial_number.clone());
        let mut record =
            Self { identity, stored_serial_number, identity_changed: at, ..Self::default() };
        for entry in entries {
            let live = Live { resumed: true, unconfirmed: true, ..Live::new(entry, now) };
            if live.entry.ongoing && !live.entry.summary {
                record.present.insert(live.key.clone(), (live.entry.id, false));
            }
            record.live.push(live);
        }
        record
    }

    pub fn set_identity(&mut self, identity: Identity, context: &mut Context) {
        if identity != self.identity {
            self.identity = identity;
            self.identity_changed = context.now.at;
            self.identity_revision = context.change();
        }
    }

    /// Adds something that has no duration.
    pub fn note(&mut self, entry: Entry, context: &mut Context) {
        self.add(Entry { unix_ms: context.now.unix_ms, ..entry }, context);
    }

    /// The agent may have missed the end of what is ongoing.
    pub fn doubt(&mut self, is_affected: impl Fn(&Entry) -> bool) {
        for live in &mut self.live {
            live.unconfirmed |= is_affected(&live.entry);
        }
    }

    /// Begins an entry for each of these that is new, and ends those of all others.
    pub fn follow(&mut self, all: Vec<Present>, ring: Option<&Ring>, context: &mut Context) {
        let before = std::mem::take(&mut self.present);
        for present in all {
            let (key, clearing) = (key_of(&present.entry), present.clearing);
            if self.present.contains_key(&key) {
                continue;
            }
            let known = before.get(&key).and_then(|(id, was_clearing)| {
                Some((self.live.iter_mut().find(|live| live.entry.id == *id)?, *was_clearing))
            });
            let id = match known {
                Some((live, was_clearing)) => {
                    live.unconfirmed = false;
                    let has_returned = u64::from(was_clearing && !clearing);
                    if let count @ 1.. = present.occurrences.unwrap_or(has_returned) {
                        live.count(&Entry { count, ..present.entry.clone() }, context);
                    }
                    if !live.entry.summary {
                        live.refresh(&present.entry, context);
                    }
                    live.entry.id
                }
                None => self.begin(present, &key, ring, context),
            };
            self.present.insert(key, (id, clearing));
        }
        let ongoing: BTreeSet<_> = self.present.values().map(|(id, _)| *id).collect();
        for live in &mut self.live {
            if live.entry.ongoing && !ongoing.contains(&live.entry.id) {
                live.entry.ongoing = false;
                live.entry.end_unseen = live.unconfirmed;
                // The wall clock may have been set back.
                live.entry.ended_unix_ms =
                    Some(context.now.unix_ms.max(live.entry.latest_unix_ms()));
                live.touch(context);
            }
        }
    }

    /// Returns the id of the entry that stands for it.
    fn begin(
        &mut self,
        new: Present,
        key: &str,
        ring: Option<&Ring>,
        context: &mut Context,
    ) -> u64 {
        // After a restart the agent takes a while to find some reasons and the pods again. It
        // stores faults, so one that begins later is a new one.
        let is_found_again = new.may_be_old || !new.entry.is_named(&["fault", "network"]);
        let summary_key = key_of(&summary_of(&new.entry));
        let is_same = |live: &&mut Live| live.entry.end_unseen && live.key == key && is_found_again;
        if let Some(live) = self.live.iter_mut().rfind(is_same) {
            live.reopen(context);
            return live.entry.id;
        }
        let has_counted_it = |live: &&mut Live| {
            let was_ongoing = live.entry.ongoing || live.entry.end_unseen;
            new.may_be_old && live.resumed && was_ongoing && live.key == summary_key
        };
        if let Some(live) = self.live.iter_mut().rfind(has_counted_it) {
            live.reopen(context);
            return live.entry.id;
        }

        let count = new.occurrences.unwrap_or(1).max(1);
        let index = self.add(Entry { count, ..new.entry }, context);
        let wants_recording = new.wants_recording && !self.live[index].folded;
        if let Some(ring) = ring.filter(|_| wants_recording) {
            self.record_readings(index, ring, context.now);
        }
        self.live[index].entry.id
    }

    fn record_readings(&mut self, index: usize, ring: &Ring, now: Timestamp) {
        let waiting = self.live.iter().filter(|live| live.recording.is_some()).count();
        let Some(recording) = ring.recording(self.live[index].entry.id, now) else { return };
        if waiting < MAX_WAITING_RECORDINGS && self.take_token(Class::Readings, now.at) {
            let live = &mut self.live[index];
            live.recording =
                Some((live.revision, line::encode(now.at, line::READINGS, &recording)));
        }
    }

    fn take_token(&mut self, class: Class, now: Moment) -> bool {
        let new = || match class {
            Class::Readings => Bucket::new(RECORDING_BURST, RECORDING_INTERVAL),
            _ => Bucket::new(ENTRY_BURST, ENTRY_INTERVAL),
        };
        self.buckets.entry(class).or_insert_with(new).take(now)
    }

    /// The indices of the recent entries with this key. After an hour a storm gets a new entry, so
    /// that its course can be seen.
    fn recent(&self, key: &str, now: Moment) -> Vec<usize> {
        let is_recent = |live: &Live| {
            live.key == key
                && now.since(live.changed) < REMEMBERED
                && now.since(live.created) < HOUR
        };
        (0..self.live.len()).filter(|index| is_recent(&self.live[*index])).collect()
    }

    /// Makes an entry for an occurrence, or counts it in an earlier one. Returns that one's index.
    fn add(&mut self, mut entry: Entry, context: &mut Context) -> usize {
        let (class, now) = (Class::of(&entry), context.now.at);
        if entry.is_fault() && !self.identity.had_faults {
            self.set_identity(Identity { had_faults: true, ..self.identity.clone() }, context);
        }
        let mut earlier = self.recent(&key_of(&entry), now);
        let repeats = earlier.len() >= SEPARATE_REPEATS
            || earlier.last().is_some_and(|index| self.live[*index].folded);
        if !repeats && self.take_token(class, now) {
            earlier.clear();
        } else if earlier.is_empty() {
            entry = summary_of(&entry);
            earlier = self.recent(&key_of(&entry), now);
        }
        if let Some(&index) = earlier.last() {
            self.live[index].folded = true;
            self.live[index].count(&entry, context);
            return index;
        }
        context.next_id += 1;
        let entry = Entry { id: context.next_id, slot: self.identity.slot.clone(), ..entry };
        let mut live = Live::new(entry, now);
        live.touch(context);
        if !class.is_routine() {
            context.urgent_revision = context.revision;
        }
        self.live.push(live);
        self.live.len() - 1
    }

    /// Takes over the record that the chip had under the file `name`, before its die id was known.
    pub fn absorb(&mut self, name: String, other: Self, context: &mut Context) {
        self.absorbs.push(name);
        self.absorbs.extend(other.absorbs);
        for (key, present) in other.present {
            self.present.entry(key).or_insert(present);
        }
        for mut live in other.live {
            live.revision = context.change();
            self.live.push(live);
        }
        let had_faults = self.identity.had_faults || other.identity.had_faults;
        if self.identity.slot.is_empty() {
            self.identity = other.identity;
        }
        self.identity.had_faults = had_faults;
        self.identity_revision = context.change();
    }

    /// Forgets the entries that are on disk and can no longer change, and limits the others.
    pub fn prune(&mut self, now: Moment) {
        let written = self.written;
        self.live.retain(|live| {
            live.entry.ongoing || live.revision > written || now.since(live.changed) < REMEMBERED
        });
        if self.live.iter().filter(|live| !live.entry.ongoing).count() <= MAX_WAITING {
            return;
        }
        let item = |live: &Live| {
            let (class, ongoing) = (Class::of(&live.entry), live.entry.ongoing);
            Item { class, at: live.created, size: usize::from(!ongoing), ongoing }
        };
        let items: Vec<_> = self.live.iter().map(item).collect();
        for index in victims(&items, MAX_WAITING).into_iter().rev() {
            self.dropped += u64::from(self.live.remove(index).revision > written);
        }
    }

    pub fn has_unwritten(&self) -> bool {
        self.identity_revision > self.written
            || self.live.iter().any(|live| live.revision > self.written)
    }

    /// The lines that the file lacks. With `all`, those of every entry that is in memory.
    pub fn addition(&self, name: &str, all: bool, now: Moment) -> Addition {
        let mut lines = String::new();
        for live in self.live.iter().filter(|live| all || live.revision > self.written) {
            lines += &line::encode(live.changed, line::ENTRY, &live.entry);
            lines.extend(live.recording.as_ref().map(|(_, line)| line.as_str()));
        }
        if self.dropped > 0 {
            lines += &line::encode(now, line::LOST, &Lost { dropped: self.dropped, damaged: 0 });
        }
        Addition {
            name: name.to_owned(),
            absorbs: self.absorbs.clone(),
            chip_line: line::encode(self.identity_changed, line::CHIP, &self.identity),
            chip_changed: self.identity_revision > self.written,
            lines,
        }
    }

    /// The addition that was made at `revision` is on disk.
    pub fn note_written(&mut self, revision: u64) {
        self.written = revision;
        self.dropped = 0;
        if self.identity_revision <= revision {
            self.absorbs.clear();
        }
        for live in &mut self.live {
            live.recording.take_if(|(added, _)| *added <= revision);
        }
    }
}
