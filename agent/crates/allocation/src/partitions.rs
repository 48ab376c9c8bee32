//! Keeps the partitions that exist equal to those that leases want.
//!
//! ```text
//! wanted ─▶ recorded as making ─ on disk ─▶ Make ─ listed ─▶ recorded as made
//! lease ended ─ on disk ─▶ Destroy ─ no longer listed ─▶ record dropped
//! ```
//!
//! Each step follows from the books and the latest listing alone, so a crash needs no recovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_hal::{DeviceId, Error, ErrorKind, Partition};
use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::units::cores;
use super::{
    ReportedHealth, BackendKind, Cause, Core, DriverState, Impact, Lease, Mode, Moment, PartitionCommand,
    Reason, Timestamp, EndCondition,
};

/// A call to the driver can take a minute, and can outlive the process that made it.
const TIMEOUTS_PER_CALL: u32 = 6;
const POLLS_TO_RETRY: u32 = 5;

/// The `call` of the error for a Make that was not tried, because its number was listed just before.
pub const NUMBER_TAKEN: &str = "choose a vNPU number";

/// Our record of a partition. No other is ever destroyed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManagedVnpu {
    pub chip: DeviceId,
    pub number: u32,
    pub template: String,
    /// It has not been listed since we meant to make it.
    pub making: bool,
}

/// What the driver says of one chip's partitions.
pub struct Partitions {
    pub listed: Vec<Arc<Partition>>,
    /// Why `listed` may be out of date.
    pub unknown: Option<String>,
    /// Since when the driver has refused to list them.
    failing: Option<Timestamp>,
}

/// The orders that this run has given, or that the last one may have.
#[derive(Default)]
pub struct Orders {
    in_flight: BTreeMap<DeviceId, (PartitionCommand, Moment)>,
    /// By chip and number.
    attempts: BTreeMap<(DeviceId, u32), Attempt>,
}

#[derive(Default)]
struct Attempt {
    /// Until when a Make of ours may yet take effect, and whether only the latest one may.
    doubt: Option<(Moment, bool)>,
    not_before: Option<Moment>,
    error: Option<String>,
}

impl ManagedVnpu {
    fn key(&self) -> (DeviceId, u32) {
        (self.chip.clone(), self.number)
    }

    fn is(&self, chip: &DeviceId, number: u32) -> bool {
        self.chip == *chip && self.number == number
    }
}

impl Partitions {
    pub fn recall(listed: Vec<Arc<Partition>>) -> Self {
        Self {
            listed,
            unknown: Some("the driver has not listed them yet".to_owned()),
            failing: None,
        }
    }

    fn heard(&mut self, listed: Result<Vec<Partition>, Error>, now: Timestamp) {
        match listed {
            Err(error) if error.kind != ErrorKind::Unsupported => {
                self.failing = self.failing.or(Some(now)).filter(|_| error.kind != ErrorKind::Gone);
                self.unknown = Some(error.to_string());
            }
            listed => {
                self.listed = listed.into_iter().flatten().map(Arc::new).collect();
                (self.unknown, self.failing) = (None, None);
            }
        }
    }

    /// A chip that may have been split must not be given whole. Known partitions serve on.
    pub fn reason(&self) -> Option<Reason> {
        Some(Reason {
            since: self.failing.filter(|_| self.listed.is_empty())?,
            cause: Cause::MaybeSplit(self.unknown.clone()?),
            impact: Impact::Withhold,
            end_condition: EndCondition::Described("ends when the driver lists them"),
        })
    }

    fn get(&self, number: u32) -> Option<&Arc<Partition>> {
        self.listed.iter().find(|it| it.number == number)
    }
}

impl Chip {
    pub(super) fn template_cores(&self, name: &str) -> Option<u32> {
        self.device.templates.iter().find(|it| it.name == name).map(|it| it.cores)
    }

    /// A template that we do not know may take the whole chip.
    pub(super) fn cores_of<'a>(&self, templates: impl Iterator<Item = &'a str>) -> u32 {
        let each = templates.map(|name| self.template_cores(name).unwrap_or(cores(&self.device)));
        each.fold(0, u32::saturating_add)
    }
}

pub fn cores_in<'a>(all: impl Iterator<Item = &'a Arc<Partition>>) -> u32 {
    all.fold(0, |sum, it| sum.saturating_add(it.template.cores))
}

impl Core {
    fn call_limit(&self, now: Moment) -> Moment {
        now + self.timing.answer_timeout * TIMEOUTS_PER_CALL
    }

    /// The last run may have given any Make that it had stored.
    pub(super) fn resume_partitions(&mut self, now: Moment) {
        let doubt = Some((self.call_limit(now), false));
        let making = self.books.made.iter().filter(|it| it.making);
        self.orders.attempts =
            making.map(|it| (it.key(), Attempt { doubt, ..Attempt::default() })).collect();
    }

    /// Whether the partition that is listed under this number is ours.
    pub(super) fn made(&self, chip: &DeviceId, number: u32) -> bool {
        let listed = self.chips.get(chip).and_then(|it| it.partitions.get(number));
        let mut records = self.books.made.iter().filter(|it| it.is(chip, number));
        records.any(|made| listed.is_some_and(|it| it.template.name == made.template))
    }

    /// Whether somebody else's partition has the number that this lease was to have.
    pub(super) fn lost_a_number(&self, lease: &Lease) -> bool {
        let mut numbers = lease.parts.iter().filter_map(|it| Some((&it.chip, it.partition()?.0)));
        numbers.any(|(chip, number)| self.is_listed(number) && !self.made(chip, number))
    }

    pub(super) fn is_changing(&self, chip: &DeviceId) -> bool {
        self.orders.in_flight.contains_key(chip)
    }

    fn wanted(&self) -> impl Iterator<Item = (&DeviceId, u32, &str)> {
        let parts = self.books.leases.values().flat_map(|lease| &lease.parts);
        parts.filter_map(|it| it.partition().map(|(number, name)| (&it.chip, number, name)))
    }

    fn is_wanted(&self, made: &ManagedVnpu) -> bool {
        self.wanted().any(|(chip, number, _)| made.is(chip, number))
    }

    fn is_listed(&self, number: u32) -> bool {
        self.chips.values().any(|chip| chip.partitions.get(number).is_some())
    }

    /// A lease's partition once it exists, or else why it will not for now.
    pub(super) fn own<'a>(
        &self,
        chip: &'a Chip,
        number: u32,
    ) -> Result<Option<&'a Arc<Partition>>, String> {
        let id = &chip.device.id;
        let attempt = self.orders.attempts.get(&(id.clone(), number));
        let making = self.books.made.iter().any(|it| it.is(id, number) && it.making);
        match chip.partitions.get(number) {
            _ if chip.partitions.unknown.is_some() => Ok(None),
            Some(partition) if self.made(id, number) => Ok((!making).then_some(partition)),
            Some(other) => Err(format!("{}, which we did not make, has its number", other.id)),
            None => attempt.and_then(|it| it.error.clone()).map_or(Ok(None), Err),
        }
    }

    /// A number names a device node, so it must be free on the whole host. One whose Make is in
    /// doubt will do for the same template, or a run of failures would use up all of them.
    pub(super) fn free_number(&self, chip: &Chip, lease: &Lease, template: &str) -> Option<u32> {
        let id = &chip.device.id;
        let earlier = || lease.parts.iter().filter_map(|it| it.partition()).map(|(it, _)| it);
        let spoken_for = |number| {
            earlier().chain(self.wanted().map(|(_, it, _)| it)).any(|it| it == number)
                || self.is_listed(number)
        };
        let fits = |it: &ManagedVnpu| it.chip == *id && it.template == template && it.making;
        chip.device.partition_numbers.clone().find(|&number| {
            !spoken_for(number) && self.books.made.iter().filter(|it| it.number == number).all(fits)
        })
    }

    /// An earlier lease's failure under the same number is not this one's.
    pub(super) fn intend(&mut self, lease: &Lease) {
        for part in &lease.parts {
            let key = part.partition().map(|(number, _)| (part.chip.clone(), number));
            if let Some(attempt) = key.and_then(|key| self.orders.attempts.get_mut(&key)) {
                (attempt.error, attempt.not_before) = (None, None);
            }
        }
    }

    pub(super) fn partitions_listed(
        &mut self,
        id: &DeviceId,
        listed: Result<Vec<Partition>, Error>,
        now: Timestamp,
    ) {
        if let Some(chip) = self.chips.get_mut(id) {
            chip.partitions.heard(listed, now);
        }
        self.update_records(now.at);
    }

    pub(super) fn partition_done(
        &mut self,
        order: &PartitionCommand,
        outcome: Result<(), Error>,
        now: Moment,
    ) {
        let (chip, number) = (order.chip(), number_of(order));
        if self.orders.in_flight.get(chip).is_none_or(|(known, _)| known != order) {
            return;
        }
        self.orders.in_flight.remove(chip);
        let Some(attempt) = self.orders.attempts.get_mut(&(chip.clone(), number)) else { return };
        attempt.not_before = Some(now + self.timing.poll_interval * POLLS_TO_RETRY);
        // The listing that came just before is a good one only if the call has returned.
        let absent = |it: &Partitions| it.unknown.is_none() && it.get(number).is_none();
        let made_nothing = outcome.as_ref().is_err_and(|error| {
            error.call == NUMBER_TAKEN
                || self.chips.get(chip).is_some_and(|it| absent(&it.partitions))
        });
        attempt.doubt.take_if(|(_, only)| *only && made_nothing);
        attempt.error = outcome.err().map(|error| error.to_string());
        self.update_records(now);
    }

    /// No answer will come to what was ordered, and a new probe will list everything again.
    pub(super) fn driver_closed(&mut self, driver: BackendKind) {
        for chip in self.chips.values_mut().filter(|chip| chip.driver() == driver) {
            self.orders.in_flight.remove(&chip.device.id);
            chip.partitions.unknown = Some("the driver is not open".to_owned());
        }
    }

    /// Returns the record as it should be now, if it should be at all.
    fn updated(&mut self, mut made: ManagedVnpu, now: Moment) -> Option<ManagedVnpu> {
        let known = self.chips.get(&made.chip).filter(|chip| chip.partitions.unknown.is_none());
        let Some(chip) = known else { return Some(made) };
        let (listed, wanted) = (chip.partitions.get(made.number), self.is_wanted(&made));
        let in_flight = self.orders.in_flight.get(&made.chip);
        let in_flight = in_flight.is_some_and(|(order, _)| number_of(order) == made.number);
        let attempt = self.orders.attempts.entry(made.key()).or_default();
        let ours = listed.is_some_and(|it| it.template.name == made.template)
            && (!made.making || attempt.doubt.is_some());
        attempt.doubt.take_if(|(until, _)| !ours && now >= *until);
        let may_come = in_flight || attempt.doubt.is_some();
        let making = match listed {
            Some(_) if ours => made.making && in_flight,
            // Somebody else's has the number, but may go again before our call is served.
            Some(_) if may_come && made.making => true,
            None if may_come || wanted => made.making || wanted,
            _ => return None,
        };
        if making != made.making {
            (made.making, *attempt) = (making, Attempt::default());
        }
        Some(made)
    }

    fn update_records(&mut self, now: Moment) {
        let records = std::mem::take(&mut self.books.made);
        let mut records: Vec<_> =
            records.into_iter().filter_map(|made| self.updated(made, now)).collect();
        self.orders.attempts.retain(|(id, number), _| records.iter().any(|it| it.is(id, *number)));
        for (chip, number, template) in self.wanted() {
            if !records.iter().any(|it| it.is(chip, number)) && !self.is_listed(number) {
                let (chip, template) = (chip.clone(), template.to_owned());
                records.push(ManagedVnpu { chip, number, template, making: true });
            }
        }
        self.books.made = records;
    }

    /// The next change to a chip. Destroying comes first, since it makes room.
    fn next_order(&self, chip: &Chip, now: Moment) -> Option<PartitionCommand> {
        let (id, partitions) = (&chip.device.id, &chip.partitions);
        let rested = |made: &&ManagedVnpu| {
            let attempt = self.orders.attempts.get(&made.key());
            attempt.and_then(|it| it.not_before).is_none_or(|at| now >= at)
        };
        let records = || self.books.made.iter().filter(|it| it.chip == *id).filter(rested);
        // Another plugin may have offered it as a static one while we were away.
        let held = |number| chip.occupancy.seats().iter().any(|(_, it)| it.is_static(number));
        let spare = records()
            .find(|it| self.made(id, it.number) && !self.is_wanted(it) && !held(it.number));
        if let Some(spare) = spare {
            return Some(PartitionCommand::Destroy { chip: id.clone(), number: spare.number });
        }
        let free = cores(&chip.device).saturating_sub(cores_in(partitions.listed.iter()));
        let fits = |it: &ManagedVnpu| {
            !self.is_listed(it.number)
                && chip.template_cores(&it.template).is_some_and(|it| it <= free)
        };
        let ManagedVnpu { number, template, .. } =
            records().find(|it| it.making && self.is_wanted(it) && fits(it))?.clone();
        Some(PartitionCommand::Create { chip: id.clone(), number, template })
    }

    /// Returns the orders to carry out now.
    pub(super) fn advance_partitions(&mut self, now: Moment) -> Vec<PartitionCommand> {
        self.orders.in_flight.retain(|_, (_, limit)| now < *limit);
        self.update_records(now);
        if !self.mode.makes_partitions() || !self.books_stored() {
            return Vec::new();
        }
        let ready = self.chips.iter().filter(|(id, chip)| {
            self.driver_is(chip, DriverState::Open)
                && chip.partitions.unknown.is_none()
                && chip.contact.answer() != ReportedHealth::Unknown
                && !self.is_changing(id)
                && self.repair.as_ref().is_none_or(|repair| repair.issued(id).is_none())
        });
        let orders: Vec<_> = ready.filter_map(|(_, chip)| self.next_order(chip, now)).collect();
        let limit = self.call_limit(now);
        for order in &orders {
            let (chip, number) = (order.chip(), number_of(order));
            self.orders.in_flight.insert(chip.clone(), (order.clone(), limit));
            if matches!(order, PartitionCommand::Create { .. }) {
                let attempt = self.orders.attempts.entry((chip.clone(), number)).or_default();
                (attempt.doubt, attempt.error) = (Some((limit, attempt.doubt.is_none())), None);
            }
        }
        orders
    }

    /// What is amiss with the partitions that we are answerable for.
    pub(super) fn partition_problems(&self) -> Vec<String> {
        let missing = self.wanted().filter_map(|(id, number, template)| {
            let why = self.own(self.chips.get(id)?, number).err()?;
            Some(format!("vNPU {number} ({template}) of {id} cannot be made: {why}"))
        });
        let spare = self.books.made.iter().filter(|it| !it.making && !self.is_wanted(it));
        let left = spare.filter_map(|made| {
            let id = &self.chips.get(&made.chip)?.partitions.get(made.number)?.id;
            let why = match self.mode.makes_partitions() {
                true => self.orders.attempts.get(&made.key())?.error.as_deref()?,
                false => "dynamic-vnpu is off",
            };
            Some(format!("{id} is no longer needed, and cannot be destroyed: {why}"))
        });
        let chips = self.chips.iter().filter(|_| self.mode == Mode::Cores);
        let foreign = chips.filter_map(|(id, chip)| {
            let recorded = |number| self.books.made.iter().any(|it| it.is(id, number));
            let theirs = &chip.partitions.listed.iter().find(|it| !recorded(it.number))?.id;
            Some(format!("{theirs} is not ours, and keeps Volcano off {id}; destroy it with npu-smi once it is unused"))
        });
        missing.chain(left).chain(foreign).collect()
    }
}

fn number_of(order: &PartitionCommand) -> u32 {
    let (PartitionCommand::Create { number, .. } | PartitionCommand::Destroy { number, .. }) = order;
    *number
}
