//! Decides which chips are fit for work. It does no I/O and reads no clock.

mod attribution;
mod budget;
mod chip;
mod command;
mod contact;
mod escalation;
mod faults;
mod grants;
mod hang;
mod holds;
mod host_link;
mod latency;
mod lease;
mod leasing;
mod level;
mod memory;
mod node_alarms;
mod observation;
mod occupancy;
mod offences;
mod partition_order;
mod partitions;
pub mod placement;
pub mod policy;
mod port_faults;
mod reason;
mod repair;
mod schedule;
mod snapshot;
#[cfg(test)]
mod tests;
mod time;
mod units;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chip::Chip;
pub use command::Action;
use grants::Ledger;
pub use grants::{Grant, Grants};
pub use holds::{NO_CODE, Word};
pub use host_link::{HostLink, HostLinks};
pub use latency::{Latencies, Latency};
pub use lease::{Given, Lease, LeaseError, Leases, Owner, Part, PodEnd, Portion};
pub use leasing::Obstacle;
use leasing::{Books, Leasing};
pub use level::Level;
pub use memory::Memory;
use node_alarms::NodeAlarms;
pub use node_alarms::{Alarm, AlarmPolicy, AlarmView, AlarmViews, Source};
use npu_hal::{Device, DeviceId, Health, Partition};
pub use observation::{Holder, Input, Observation, PodName, Roster, pods};
pub use partition_order::PartitionOrder;
pub use partitions::NUMBER_TAKEN;
use partitions::Orders;
pub use policy::Policy;
pub use reason::{Cause, Impact, Reason, Rule, WayOut};
use repair::Repair;
pub use repair::{ResetCounts, ResetOrder, ResetReport};
pub use schedule::{MetricGroup, Rate, Rates};
pub use snapshot::{Answer, ChipView, DriverState, PartitionView, Snapshot, Trouble};
pub use time::{Moment, Stamp, Timing, span};
pub use units::{CORE_RESOURCE, Mode, SOFT_SHARES, Unit};

pub struct Core {
    timing: Timing,
    mode: Mode,
    policy: Arc<Policy>,
    started: Moment,
    chips: BTreeMap<DeviceId, Chip>,
    driver: DriverState,
    roster: Roster,
    alarms: NodeAlarms,
    host_links: HostLinks,
    outdated: Option<String>,
    no_attribution: Option<String>,
    ledger: Ledger,
    books: Books,
    leasing: Leasing,
    orders: Orders,
    claimants: Vec<(String, Holder)>,
    arriving: Option<PodName>,
    unplaced: Option<PodName>,
    repair: Option<Repair>,
    /// The chips that a probe started after the reset has seen finish booting.
    booted: BTreeSet<DeviceId>,
    /// The latest memory handed out to be stored, and its number.
    remembered: Memory,
    revision: u64,
    stored: u64,
    store_error: Option<String>,
}

/// What follows from all that the core has been told.
pub struct Decision {
    pub snapshot: Snapshot,
    /// When to ask again, if no input comes first.
    pub deadline: Moment,
    /// Set if there is something new to store.
    pub memory: Option<Memory>,
    /// The number of the latest memory.
    pub revision: u64,
    pub reset: Option<ResetOrder>,
    pub partitions: Vec<PartitionOrder>,
}

impl Core {
    pub fn new(
        timing: Timing,
        mode: Mode,
        policy: Arc<Policy>,
        memory: Memory,
        now: Stamp,
    ) -> Self {
        let Memory { alarms, chips, mut repair, grants, books } = memory.clone();
        repair.iter_mut().for_each(|repair| repair.resume(now.at));
        let mut core = Self {
            timing,
            mode,
            policy,
            started: now.at,
            chips: chips
                .into_iter()
                .map(|it| (it.device.id.clone(), Chip::recall(it, now)))
                .collect(),
            driver: DriverState::Opening,
            roster: Roster::default(),
            alarms,
            host_links: HostLinks::new(),
            outdated: None,
            no_attribution: Some("kubelet has not been asked yet".to_owned()),
            ledger: Ledger { grants, listed: None },
            books,
            leasing: Leasing::default(),
            orders: Orders::default(),
            claimants: Vec::new(),
            arriving: None,
            unplaced: None,
            repair,
            booted: BTreeSet::new(),
            remembered: memory,
            revision: 0,
            stored: 0,
            store_error: None,
        };
        core.resume_partitions(now.at);
        core
    }

    pub fn handle(&mut self, input: Input, now: Stamp) {
        match input {
            Input::Driver(observation) => self.observe(observation, now),
            Input::Cluster(word) => self.hear(word, now),
            Input::Granted(grants) => {
                grants.into_iter().for_each(|(id, grant)| self.ledger.record(id, grant))
            }
            Input::Listed(pods) => self.ledger.listed = Some(pods),
            Input::Policy(policy) => self.policy = policy,
            Input::HostLinks(links) => self.host_links = links,
            Input::Stored(Ok(revision)) => (self.stored, self.store_error) = (revision, None),
            Input::Stored(Err(error)) => self.store_error = Some(error),
            Input::Allocated(ids) => {
                let ids = Vec::from_iter(ids.iter().filter_map(|id| Some(self.named_by(id)?.0)));
                let given = self.chips.iter_mut().filter(|(id, _)| ids.contains(id));
                given.for_each(|(_, chip)| chip.occupancy.allocated = Some(now.at));
            }
            Input::Claimants(claimants) => self.claimants = claimants,
            Input::Holders(listed) => self.attribute(listed, now.at),
            Input::PodEnded(uid, how) => self.pod_ended(uid, how),
            Input::LeaseEnded(key) => self.end_lease(&key),
            Input::Abandoned(key) => self.abandon(&key),
        }
    }

    fn observe(&mut self, observation: Observation, now: Stamp) {
        let (policy, timing) = (&*self.policy, &self.timing);
        match observation {
            Observation::Described(device) => self.know(*device, now),
            Observation::Roster(roster) => self.take_roster(roster, now),
            Observation::Health(id, health) => {
                let confirmed = matches!(health, Ok(Health::Present { codes: Ok(_), .. }));
                if health == Ok(Health::Gone) {
                    self.booted.remove(&id);
                }
                self.chips
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|chip| chip.checked(health.clone(), policy, timing, now));
                self.judge(&id, confirmed, now);
            }
            Observation::Event(id, event) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.event(event, policy, timing, now);
                }
                self.judge(&id, false, now);
            }
            Observation::Sample(id, group, sample) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.sampled(group, &sample, policy, timing, now);
                }
            }
            Observation::FaultText(id, code, text) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.record.faults.describe(code, text);
                }
            }
            Observation::Booted(id) => {
                self.chips
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|chip| chip.contact.doubts.unbooted = None);
                self.booted.insert(id);
            }
            Observation::Reset(report) => self.reset_reported(report, now.at),
            Observation::Alarms(source, active) => self.alarmed(source, active, now),
            Observation::Partitions(id, listed) => self.partitions_listed(&id, listed, now),
            Observation::PartitionDone(order, outcome) => {
                self.partition_done(&order, outcome, now.at)
            }
            Observation::Unprepared(id, why) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    let since = chip.unprepared.take().map_or(now, |(_, since)| since);
                    chip.unprepared = why.map(|why| (why, since));
                }
            }
            Observation::Timed(_) | Observation::Conflict(_) => {}
            Observation::Outdated(change) => self.outdated = Some(change),
            Observation::Unavailable(why) => {
                self.driver = DriverState::Unavailable(why);
                self.driver_closed();
            }
        }
    }

    /// Applies the rules to a chip's new faults. Sparing a pod's chips takes a look at all of them.
    fn judge(&mut self, id: &DeviceId, confirmed: bool, now: Stamp) {
        let Some(chip) = self.chips.get_mut(id) else { return };
        if self.repair.as_ref().is_some_and(|repair| repair.issued(id).is_some()) {
            chip.contact.resetting();
        }
        let harmful = chip.judge(confirmed, &self.policy, now);
        let Some(rule) = self.policy.repeat.filter(|_| !harmful.is_empty()) else { return };
        let pods = pods(chip.occupancy.holders());
        let same_pod =
            |other: &Chip| other.occupancy.holders().iter().any(|it| pods.contains(&it.pod_name()));
        let fellows = self.chips.iter().filter(|(other, chip)| *other != id && same_pod(chip));
        let fellows: Vec<_> = fellows.map(|(other, _)| other.clone()).collect();
        for code in harmful {
            let shared =
                self.chips.values_mut().map(|other| other.record.offences.share(code, id, now.at));
            let excused = shared.filter(|shared| *shared).count() > 0;
            if let Some(chip) = self.chips.get_mut(id) {
                chip.record.offences.charge(code, fellows.clone(), excused, &rule, now);
            }
        }
    }

    fn know(&mut self, device: Device, now: Stamp) {
        // Switching mixed insert on or off renames a chip, and its record must follow.
        let renamed = |id: &DeviceId, it: &mut Chip| {
            *id != device.id && it.device.physical == device.physical
        };
        if let Some((_, chip)) = self.chips.extract_if(.., renamed).last() {
            self.chips.insert(device.id.clone(), chip);
        }
        match self.chips.get_mut(&device.id) {
            Some(chip) => chip.redescribe(device),
            None => drop(self.chips.insert(device.id.clone(), Chip::new(device, now))),
        }
    }

    fn take_roster(&mut self, roster: Roster, now: Stamp) {
        for sketch in &roster.sketches {
            self.chips.entry(sketch.id.clone()).or_insert_with(|| Chip::new(sketch.clone(), now));
        }
        for (id, chip) in &mut self.chips {
            if !roster.described.contains(id) && !roster.awaits(id) {
                chip.contact.unlisted(now);
            }
        }
        (self.driver, self.roster, self.outdated) = (DriverState::Open, roster, None);
    }

    /// Applies all that is due by `now`.
    pub fn advance(&mut self, now: Stamp) -> Decision {
        self.expire_alarms(now.at);
        self.judge_ports(now);
        let partitions = self.advance_partitions(now.at);
        let tenancies: Vec<_> = self.chips.values().map(|chip| self.tenancy(chip)).collect();
        for (chip, tenancy) in self.chips.values_mut().zip(tenancies) {
            chip.advance(tenancy, &self.policy, &self.timing, now);
        }
        let reset = self.advance_repair(now);
        let snapshot = self.snapshot(now.at);
        let reasons = snapshot.chips.iter().flat_map(|chip| &chip.reasons);
        let deadline = (reasons.filter_map(|reason| reason.way_out.deadline()))
            .chain(self.chips.values().filter_map(|chip| chip.contact.silent_at(&self.timing)))
            .filter(|at| *at > now.at)
            .fold(now.at + self.timing.poll_interval, Moment::min);
        let memory = Memory {
            alarms: self.alarms.clone(),
            chips: self.chips.values().map(Chip::remember).collect(),
            repair: self.repair.clone(),
            grants: self.ledger.grants.clone(),
            books: self.books.clone(),
        };
        let memory = (memory != self.remembered).then_some(memory);
        if let Some(memory) = &memory {
            if memory.books != self.remembered.books {
                self.leasing.revision = self.revision + 1;
            }
            (self.remembered, self.revision) = (memory.clone(), self.revision + 1);
        }
        Decision { snapshot, deadline, memory, revision: self.revision, reset, partitions }
    }

    fn view(&self, chip: &Chip, now: Moment) -> ChipView {
        let mut reasons = chip.reasons(&self.policy, &self.timing, now);
        if let Some(repair) = self.repair.as_ref().filter(|repair| repair.involves(&chip.device.id))
        {
            let ours = |reason: &&mut Reason| {
                repair.issued(&chip.device.id).is_some_and(|at| reason.since.at >= at)
            };
            reasons
                .iter_mut()
                .filter(ours)
                .for_each(|reason| reason.impact = reason.impact.min(Impact::Withhold));
            reasons.insert(0, repair.reason());
        }
        reasons.extend(self.unrepaired(chip, now));
        reasons.extend(self.alarm_reasons());
        reasons.sort_by_key(|it| Reverse((it.impact, it.cause.coded().map(|(_, level)| level))));
        let partition = |partition: &Arc<Partition>| PartitionView {
            partition: partition.clone(),
            holders: chip.occupancy.holders_of(partition.number),
            made: self.made(&chip.device.id, partition.number),
        };
        ChipView {
            device: chip.device.clone(),
            kubelet_id: chip.device.id.clone(),
            release: chip.release(&reasons, &self.policy),
            reasons,
            answer: chip.contact.answer(),
            holder: chip.occupancy.holders().last().cloned(),
            holders: chip.occupancy.holders().clone(),
            partitions: chip.partitions.listed.iter().map(partition).collect(),
            leases: self.leases_on(&chip.device.id).cloned().collect(),
            resets: chip.resets,
            faults: chip.faults,
            annotated: chip.record.holds.cordon.is_some(),
        }
    }

    fn snapshot(&self, now: Moment) -> Snapshot {
        // Remembered chips are all unchecked at first, and a list of those would fail waiting pods.
        let too_early =
            self.driver == DriverState::Opening && now < self.started + self.timing.answer_timeout;
        let mut chips: Vec<_> =
            self.chips.values().filter(|_| !too_early).map(|chip| self.view(chip, now)).collect();
        chips.sort_by(|a, b| {
            (&a.device.resource, a.device.physical).cmp(&(&b.device.resource, b.device.physical))
        });
        self.ledger.assign_ids(&mut chips);
        Snapshot {
            complete: self.driver == DriverState::Open
                && self.roster.listing.pending + self.roster.unidentified == 0,
            grants: self.ledger.grants.clone(),
            mode: self.mode,
            leases: self.books.leases.clone(),
            partition_problems: self.partition_problems(),
            driver: self.driver.clone(),
            driver_version: self.roster.listing.driver_version.clone(),
            alarms: self.alarm_views(),
            host_links: self.host_links.clone(),
            no_events: self.roster.no_events.clone(),
            trouble: self.trouble(now),
            mid_reset: self.repair.as_ref().is_some_and(Repair::in_mid_reset),
            checking_boot: self.repair.as_ref().is_some_and(Repair::is_checking)
                || self.any_unbooted(),
            no_attribution: self.no_attribution.clone(),
            chips,
        }
    }

    fn any_unbooted(&self) -> bool {
        self.chips.values().any(|chip| chip.contact.doubts.unbooted.is_some())
    }

    fn trouble(&self, now: Moment) -> Option<Trouble> {
        let chips = || self.chips.values();
        let unread = |chip: &Chip| chip.readings_stopped(&self.timing, now);
        let incomplete = self.roster.listing.pending + self.roster.unidentified;
        let repair = self.repair.as_ref();
        Some(match &self.outdated {
            _ if self.driver != DriverState::Open || repair.is_some_and(Repair::in_mid_reset) => {
                return None;
            }
            _ if repair.is_some_and(Repair::awaits_boot) => Trouble::AfterReset,
            Some(change) => Trouble::Outdated(change.clone()),
            None if self.chips.is_empty() && incomplete > 0 => Trouble::Incomplete(incomplete),
            None if self.chips.is_empty() => Trouble::NoChips,
            None if chips().all(|chip| chip.contact.is_silent()) => Trouble::DriverSilent,
            None if chips().all(unread) => Trouble::NoReadings,
            None if incomplete > 0 => Trouble::Incomplete(incomplete),
            None if self.any_unbooted()
                || chips().any(|it| it.contact.unreachable() || unread(it)) =>
            {
                Trouble::ChipUnreachable
            }
            None => return None,
        })
    }
}
