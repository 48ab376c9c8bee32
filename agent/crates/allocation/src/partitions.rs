//! Keeps the vNPUs that exist equal to those that the leases need.
//!
//! ```text
//! wanted ─▶ recorded as creating ─ on disk ─▶ Create ─ listed ─▶ recorded as created
//! lease ended ─ on disk ─▶ Destroy ─ no longer listed ─▶ record dropped
//! ```
//!
//! Each step follows from the stored records and the latest listing, so a crash needs no recovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_agent_model::{Lease, Mode, Moment, NUMBER_TAKEN, PartitionCommand, Timing, VnpuId};
use npu_hal::{DeviceId, Error, Partition};

use crate::chip::{Chip, Chips};
use crate::holders::UseKind;
use crate::lease_table::LeaseTable;

/// A call to the driver can take a minute, which is this many `answer-timeout`s by default. It can
/// also outlive the process that made it.
const TIMEOUTS_PER_CALL: u32 = 6;

/// The agent's record of a vNPU that it has created or is creating. It destroys no other vNPU.
#[derive(Clone, Debug, PartialEq)]
pub struct ManagedVnpu {
    pub id: VnpuId,
    pub template: String,
    /// The driver has not listed it since the agent decided to create it.
    pub creating: bool,
}

/// How far the vNPU of a lease has got.
pub enum Progress<'a> {
    Ready(&'a Arc<Partition>),
    Waiting,
    Failed(String),
}

/// The commands about one vNPU that this run of the agent has sent, or that the last may have.
#[derive(Default)]
struct Attempt {
    late_create: Option<LateCreate>,
    not_before: Option<Moment>,
    error: Option<String>,
}

/// A create call that failed or timed out can still succeed.
#[derive(Clone, Copy)]
struct LateCreate {
    deadline: Moment,
    /// No earlier call can still succeed, so the outcome of the latest one settles the matter.
    only_call: bool,
}

pub struct ManagedVnpus {
    timing: Timing,
    records: Vec<ManagedVnpu>,
    /// Each chip's unanswered command, and when to stop waiting for it.
    in_flight: BTreeMap<DeviceId, (PartitionCommand, Moment)>,
    attempts: BTreeMap<VnpuId, Attempt>,
}

/// A number names a device node, so it is unique on the whole host.
fn is_listed(number: u32, chips: &Chips) -> bool {
    chips.values().any(|chip| chip.vnpu(number).is_some())
}

impl ManagedVnpus {
    pub fn restore(records: Vec<ManagedVnpu>, timing: Timing, now: Moment) -> Self {
        let mut vnpus =
            Self { timing, records, in_flight: BTreeMap::new(), attempts: BTreeMap::new() };
        // The last run may have sent any create call that it had stored.
        let late_create = Some(LateCreate { deadline: vnpus.call_deadline(now), only_call: false });
        for record in vnpus.records.iter().filter(|record| record.creating) {
            vnpus.attempts.insert(record.id.clone(), Attempt { late_create, ..Attempt::default() });
        }
        vnpus
    }

    pub fn records(&self) -> &[ManagedVnpu] {
        &self.records
    }

    fn call_deadline(&self, now: Moment) -> Moment {
        now + self.timing.answer_timeout * TIMEOUTS_PER_CALL
    }

    fn records_of(&self, chip: &Chip, number: u32) -> impl Iterator<Item = &ManagedVnpu> {
        let id = VnpuId::new(&chip.device.id, number);
        self.records.iter().filter(move |record| record.id == id)
    }

    /// Whether the agent created the vNPU that is listed under this number.
    pub fn is_ours(&self, chip: &Chip, number: u32) -> bool {
        chip.vnpu(number).is_some_and(|listed| {
            self.records_of(chip, number).any(|record| record.template == listed.template.name)
        })
    }

    /// Whether a vNPU that the agent did not create has a number that was chosen for this lease.
    pub fn lost_a_number(&self, lease: &Lease, chips: &Chips) -> bool {
        lease.items.iter().any(|item| {
            let Some((number, _)) = item.partition() else { return false };
            let ours = chips.get(&item.chip).is_some_and(|chip| self.is_ours(chip, number));
            is_listed(number, chips) && !ours
        })
    }

    pub fn is_changing(&self, chip: &DeviceId) -> bool {
        self.in_flight.contains_key(chip)
    }

    pub fn progress<'a>(&self, chip: &'a Chip, number: u32) -> Progress<'a> {
        if chip.vnpus_unknown.is_some() {
            return Progress::Waiting;
        }
        match chip.vnpu(number) {
            Some(other) if !self.is_ours(chip, number) => {
                Progress::Failed(format!("{}, which we did not make, has its number", other.id))
            }
            Some(_) if self.records_of(chip, number).any(|record| record.creating) => {
                Progress::Waiting
            }
            Some(vnpu) => Progress::Ready(vnpu),
            None => match self.last_error(&VnpuId::new(&chip.device.id, number)) {
                Some(error) => Progress::Failed(error.to_owned()),
                None => Progress::Waiting,
            },
        }
    }

    fn last_error(&self, id: &VnpuId) -> Option<&str> {
        self.attempts.get(id)?.error.as_deref()
    }

    /// Whether a new vNPU may have this number. One whose create call can still succeed may be
    /// used again for the same template, or a run of failures would use up all numbers.
    pub fn is_usable(&self, id: &VnpuId, template: &str, chips: &Chips) -> bool {
        let mut records = self.records.iter().filter(|record| record.id.number == id.number);
        !is_listed(id.number, chips)
            && records
                .all(|record| record.id == *id && record.template == template && record.creating)
    }

    /// A new lease must not inherit the failure of an earlier one that had the same number.
    pub fn forget_failures(&mut self, lease: &Lease) {
        for item in &lease.items {
            if let Some((number, _)) = item.partition()
                && let Some(attempt) = self.attempts.get_mut(&VnpuId::new(&item.chip, number))
            {
                attempt.error = None;
                attempt.not_before = None;
            }
        }
    }

    pub fn command_done(
        &mut self,
        command: &PartitionCommand,
        outcome: &Result<(), Error>,
        chips: &Chips,
        leases: &LeaseTable,
        now: Moment,
    ) {
        let id = command.vnpu();
        if self.in_flight.get(&id.chip).is_none_or(|(awaited, _)| awaited != command) {
            return;
        }
        self.in_flight.remove(&id.chip);
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        attempt.not_before = Some(now + self.timing.intervals().vnpu_retry);
        attempt.error = outcome.as_ref().err().map(ToString::to_string);
        if let Err(error) = outcome {
            // The listing came just before this answer, and is good only if the call has returned.
            let absent =
                |chip: &Chip| chip.vnpus_unknown.is_none() && chip.vnpu(id.number).is_none();
            if error.call == NUMBER_TAKEN || chips.get(&id.chip).is_some_and(absent) {
                attempt.late_create.take_if(|late| late.only_call);
            }
        }
        self.update_records(chips, leases, now);
    }

    /// The chip's probe has gone, so its command will not be answered.
    pub fn stop_waiting(&mut self, chip: &DeviceId) {
        self.in_flight.remove(chip);
    }

    pub fn expire_commands(&mut self, now: Moment) {
        self.in_flight.retain(|_, (_, deadline)| now < *deadline);
    }

    /// Brings the records into line with the leases and the driver's listings.
    pub fn update_records(&mut self, chips: &Chips, leases: &LeaseTable, now: Moment) {
        let mut records = std::mem::take(&mut self.records);
        records.retain_mut(|record| match chips.get(&record.id.chip) {
            Some(chip) if chip.vnpus_unknown.is_none() => {
                self.update_record(record, chip, leases.wants(&record.id), now)
            }
            _ => true,
        });
        self.attempts.retain(|id, _| records.iter().any(|record| record.id == *id));
        for (id, template) in leases.wanted_vnpus() {
            if !records.iter().any(|record| record.id == id) && !is_listed(id.number, chips) {
                records.push(ManagedVnpu { id, template: template.to_owned(), creating: true });
            }
        }
        self.records = records;
    }

    /// Returns whether to keep the record.
    fn update_record(
        &mut self,
        record: &mut ManagedVnpu,
        chip: &Chip,
        wanted: bool,
        now: Moment,
    ) -> bool {
        let listed = chip.vnpu(record.id.number);
        let in_flight = self.in_flight.get(&record.id.chip);
        let in_flight = in_flight.is_some_and(|(command, _)| command.vnpu() == record.id);
        let attempt = self.attempts.entry(record.id.clone()).or_default();
        // A vNPU that appears before any create call was sent belongs to somebody else.
        let ours = listed.is_some_and(|vnpu| vnpu.template.name == record.template)
            && (!record.creating || attempt.late_create.is_some());
        attempt.late_create.take_if(|late| !ours && now >= late.deadline);
        let may_appear = in_flight || attempt.late_create.is_some();
        let creating = match listed {
            Some(_) if ours => record.creating && in_flight,
            // Another vNPU has the number, and may be destroyed before the driver runs our call.
            Some(_) if may_appear && record.creating => true,
            None if may_appear || wanted => record.creating || wanted,
            _ => return false,
        };
        if creating != record.creating {
            record.creating = creating;
            *attempt = Attempt::default();
        }
        true
    }

    /// The next change to a chip, which is then awaited. Destroying comes first, since it makes room.
    pub fn next_command(
        &mut self,
        chip: &Chip,
        chips: &Chips,
        leases: &LeaseTable,
        now: Moment,
    ) -> Option<PartitionCommand> {
        if chip.vnpus_unknown.is_some() || self.is_changing(&chip.device.id) {
            return None;
        }
        let command = self.choose_command(chip, chips, leases, now)?;
        let deadline = self.call_deadline(now);
        self.in_flight.insert(chip.device.id.clone(), (command.clone(), deadline));
        if matches!(command, PartitionCommand::Create { .. }) {
            let attempt = self.attempts.entry(command.vnpu()).or_default();
            let only_call = attempt.late_create.is_none();
            attempt.late_create = Some(LateCreate { deadline, only_call });
            attempt.error = None;
        }
        Some(command)
    }

    fn choose_command(
        &self,
        chip: &Chip,
        chips: &Chips,
        leases: &LeaseTable,
        now: Moment,
    ) -> Option<PartitionCommand> {
        let is_due = |record: &&ManagedVnpu| {
            let not_before = self.attempts.get(&record.id).and_then(|attempt| attempt.not_before);
            record.id.chip == chip.device.id && not_before.is_none_or(|at| now >= at)
        };
        for ManagedVnpu { id, .. } in self.records.iter().filter(is_due) {
            // Another plugin may have given it to a pod as a static vNPU while the agent was away.
            let uses = chip.usage.holders().uses();
            let in_use = uses.iter().any(|(_, kind)| *kind == UseKind::Partition(id.number));
            if self.is_ours(chip, id.number) && !leases.wants(id) && !in_use {
                return Some(PartitionCommand::Destroy {
                    chip: id.chip.clone(),
                    number: id.number,
                });
            }
        }
        let free = chip.free_cores(chip.vnpus.iter().map(|vnpu| vnpu.template.cores));
        for ManagedVnpu { id, template, creating } in self.records.iter().filter(is_due) {
            let fits = chip.template_cores(template).is_some_and(|cores| cores <= free);
            if *creating && leases.wants(id) && !is_listed(id.number, chips) && fits {
                let (chip, template) = (id.chip.clone(), template.clone());
                return Some(PartitionCommand::Create { chip, number: id.number, template });
            }
        }
        None
    }

    /// The vNPUs that cannot be created or destroyed, and those that are in Volcano's way.
    pub fn problems(&self, mode: Mode, chips: &Chips, leases: &LeaseTable) -> Vec<String> {
        let missing = leases.wanted_vnpus().filter_map(|(VnpuId { chip, number }, template)| {
            let Progress::Failed(why) = self.progress(chips.get(&chip)?, number) else {
                return None;
            };
            Some(format!("vNPU {number} ({template}) of {chip} cannot be made: {why}"))
        });
        let unwanted =
            self.records.iter().filter(|record| !record.creating && !leases.wants(&record.id));
        let left_over = unwanted.filter_map(|ManagedVnpu { id, .. }| {
            let name = &chips.get(&id.chip)?.vnpu(id.number)?.id;
            let why =
                if mode.makes_partitions() { self.last_error(id)? } else { "dynamic-vnpu is off" };
            Some(format!("{name} is no longer needed, and cannot be destroyed: {why}"))
        });
        let foreign = chips.iter().filter(|_| mode == Mode::Cores).filter_map(|(id, chip)| {
            let unrecorded = |number| self.records_of(chip, number).next().is_none();
            let name = &chip.vnpus.iter().find(|vnpu| unrecorded(vnpu.number))?.id;
            Some(format!("{name} is not ours, and keeps Volcano off {id}; destroy it with npu-smi once it is unused"))
        });
        missing.chain(left_over).chain(foreign).collect()
    }
}
