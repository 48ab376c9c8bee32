//! Decides which chips are fit for work. It does no I/O and reads no clock.

mod attribution;
mod budget;
mod chip;
mod command;
mod contact;
mod drivers;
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
pub use command::{Action, is_called};
use drivers::Session;
pub use drivers::BackendCapabilities;
use grants::DeviceIdMap;
pub use grants::{IdMapping, IdMappings};
pub use holds::{NO_CODE, OperatorEdit};
pub use host_link::{HostLink, HostLinks};
pub use latency::{Latencies, Latency};
pub use lease::{LeasedDevice, Lease, LeaseError, Leases, Owner, LeaseItem, PodEnd, Extent};
pub use leasing::LeaseRefusal;
use leasing::{AllocationState, PendingLeases};
pub use level::Level;
pub use memory::PersistedState;
use node_alarms::NodeAlarms;
pub use node_alarms::{Alarm, AlarmPolicy, AlarmView, AlarmViews, Origin, Origins, Source};
pub use npu_hal::BackendKind;
use npu_hal::{DeviceId, Health, Partition};
pub use observation::{ContainerRef, Input, Observation, PodName, Discovery, pods};
pub use partition_order::PartitionCommand;
pub use partitions::NUMBER_TAKEN;
use partitions::Orders;
pub use policy::Policy;
pub use reason::{Cause, Impact, Reason, Rule, EndCondition};
use repair::Repair;
pub use repair::{ResetCounts, ResetCommand, ResetReport};
pub use schedule::{MetricGroup, Rate, Rates};
pub use snapshot::{ReportedHealth, ChipView, DriverState, DriverView, PartitionView, Snapshot, ReopenReason};
pub use time::{Clocks, Moment, Timestamp, Timing, format_duration};
pub use units::{CORE_RESOURCE, DRA_DRIVER, Mode, SOFT_SHARES, Unit};

pub struct Core {
    timing: Timing,
    mode: Mode,
    policy: Arc<Policy>,
    /// When the wait for the first answers began, less any time in which the agent did not run.
    started: Moment,
    chips: BTreeMap<DeviceId, Chip>,
    drivers: BTreeMap<BackendKind, Session>,
    /// The chips of drivers that the settings leave out. Another plugin may be serving them.
    dormant: Vec<memory::Remembered>,
    alarms: NodeAlarms,
    origins: Origins,
    host_links: HostLinks,
    no_attribution: Option<String>,
    ledger: DeviceIdMap,
    books: AllocationState,
    leasing: PendingLeases,
    orders: Orders,
    claimants: Vec<(String, ContainerRef)>,
    arriving: Option<PodName>,
    admitted: Option<BTreeSet<PodName>>,
    unplaced: Option<PodName>,
    repair: Option<Repair>,
    /// The chips that a probe started after the reset has seen finish booting.
    booted: BTreeSet<DeviceId>,
    /// The latest memory handed out to be stored, and its number.
    remembered: PersistedState,
    revision: u64,
    stored: u64,
    store_error: Option<String>,
}

/// What follows from all that the core has been told.
pub struct Output {
    pub snapshot: Snapshot,
    /// When to ask again, if no input comes first.
    pub deadline: Moment,
    /// Set if there is something new to store.
    pub memory: Option<PersistedState>,
    /// The number of the latest memory.
    pub revision: u64,
    pub reset: Option<ResetCommand>,
    pub partitions: Vec<PartitionCommand>,
}

impl Core {
    pub fn new(
        timing: Timing,
        mode: Mode,
        drivers: &[BackendKind],
        policy: Arc<Policy>,
        memory: PersistedState,
        now: Timestamp,
    ) -> Self {
        let PersistedState { alarms, chips, mut repair, grants, books } = memory.clone();
        let cut_short = repair.as_mut().map(|repair| repair.resume(now.at)).unwrap_or_default();
        let (chips, dormant): (Vec<_>, _) =
            chips.into_iter().partition(|it| drivers.contains(&it.device.backend));
        let mut core = Self {
            timing,
            mode,
            policy,
            started: now.at,
            chips: chips
                .into_iter()
                .map(|it| (it.device.id.clone(), Chip::recall(it, now)))
                .collect(),
            drivers: drivers.iter().map(|driver| (*driver, Session::default())).collect(),
            dormant,
            alarms,
            origins: Origins::new(),
            host_links: HostLinks::new(),
            no_attribution: Some("kubelet has not been asked yet".to_owned()),
            ledger: DeviceIdMap { grants, listed: None },
            books,
            leasing: PendingLeases::default(),
            orders: Orders::default(),
            claimants: Vec::new(),
            arriving: None,
            admitted: Some(BTreeSet::new()),
            unplaced: None,
            repair,
            booted: BTreeSet::new(),
            remembered: memory,
            revision: 0,
            stored: 0,
            store_error: None,
        };
        core.mark_off_bus(&cut_short, now.at);
        core.resume_partitions(now.at);
        core
    }

    pub fn handle(&mut self, input: Input, now: Timestamp) {
        match input {
            Input::Stalled(time) => {
                self.started = self.started + time;
                for chip in self.chips.values_mut() {
                    chip.contact.excuse(time);
                    chip.record.faults.excuse(time);
                }
            }
            Input::Driver(observation) => self.observe(observation, now),
            Input::DriverNotOpen(driver, state) => {
                self.drivers.entry(driver).or_default().state = state;
                self.driver_closed(driver);
            }
            Input::Operator(word) => self.hear(word, now),
            Input::IdsMapped(grants) => {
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

    fn observe(&mut self, observation: Observation, now: Timestamp) {
        let (policy, timing) = (&*self.policy, &self.timing);
        match observation {
            Observation::Described(device) => self.know(*device, now),
            Observation::Discovery(roster) => self.take_roster(roster, now),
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
            Observation::Answered(id) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.contact.answered(timing, now);
                }
            }
            Observation::ControllerSilent(id, why) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.controller_silent = why;
                }
            }
            Observation::Slow(driver) => {
                self.drivers.entry(driver).or_default().slow_until =
                    Some(now.at + timing.slow_timeout());
            }
            Observation::Rescanned(id, outcome) => {
                if let Some(chip) = self.chips.get_mut(&id).filter(|_| outcome.is_ok()) {
                    // A rescan also succeeds if it finds nothing, as before the chip's link is up.
                    let off_bus = &mut chip.contact.doubts.off_bus;
                    off_bus.take_if(|since| now.at.since(*since) >= timing.boot_timeout);
                }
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
            Observation::Origin(source, origin) => drop(self.origins.insert(source, origin)),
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
            Observation::Timed(_) | Observation::Conflict(_) | Observation::Unavailable(_) => {}
            Observation::Outdated(driver, change) => {
                self.drivers.entry(driver).or_default().outdated = Some(change)
            }
        }
    }

    /// Applies the rules to a chip's new faults. Sparing a pod's chips takes a look at all of them.
    fn judge(&mut self, id: &DeviceId, confirmed: bool, now: Timestamp) {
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

    /// Applies all that is due by `now`.
    pub fn advance(&mut self, now: Timestamp) -> Output {
        self.expire_alarms(now.at);
        for driver in Vec::from_iter(self.drivers.keys().copied()) {
            self.judge_ports(driver, now);
        }
        let partitions = self.advance_partitions(now.at);
        let tenancies: Vec<_> = self.chips.values().map(|chip| self.tenancy(chip)).collect();
        for (chip, tenancy) in self.chips.values_mut().zip(tenancies) {
            let slow_until = self.drivers.get(&chip.driver()).and_then(|it| it.slow_until);
            chip.contact.advance(&self.timing, slow_until, now);
            chip.advance(tenancy, &self.policy, &self.timing, now);
        }
        self.announce_drivers(now.at);
        let reset = self.advance_repair(now);
        let snapshot = self.snapshot(now.at);
        let reasons = snapshot.chips.iter().flat_map(|chip| &chip.reasons);
        let silent_at = |chip: &Chip| {
            chip.contact.silent_at(&self.timing, self.drivers.get(&chip.driver())?.slow_until)
        };
        let deadline = (reasons.filter_map(|reason| reason.end_condition.deadline()))
            .chain(self.chips.values().filter_map(silent_at))
            .chain([self.started + self.timing.answer_timeout])
            .filter(|at| *at > now.at)
            // Just over a poll, so that the next poll's answers make it needless.
            .fold(now.at + self.timing.poll_interval * 11 / 10, Moment::min);
        let memory = PersistedState {
            alarms: self.alarms.clone(),
            chips: self.chips.values().map(Chip::remember).chain(self.dormant.clone()).collect(),
            repair: self.repair.clone(),
            grants: self.ledger.id_mappings.clone(),
            books: self.books.clone(),
        };
        let memory = (memory != self.remembered).then_some(memory);
        if let Some(memory) = &memory {
            if memory.books != self.remembered.books {
                self.leasing.revision = self.revision + 1;
            }
            (self.remembered, self.revision) = (memory.clone(), self.revision + 1);
        }
        Output { snapshot, deadline, memory, revision: self.revision, reset, partitions }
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
        let passes_by = |it: &Reason| {
            matches!(it.cause, Cause::NodeAlarm { source: Source::Switch, .. })
                && !chip.device.fabric.switched
        };
        reasons.extend(self.alarm_reasons().into_iter().filter(|it| !passes_by(it)));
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
            controller_silent: chip.controller_silent.clone(),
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
        let announced =
            |chip: &&Chip| self.drivers.get(&chip.driver()).is_none_or(|it| it.announced);
        let (shown, early): (Vec<_>, Vec<_>) = self.chips.values().partition(announced);
        let awaited = early.iter().flat_map(|chip| {
            chip.partitions.listed.iter().map(|it| &it.resource).chain([&chip.device.resource])
        });
        let mut chips: Vec<_> = shown.into_iter().map(|chip| self.view(chip, now)).collect();
        chips.sort_by(|a, b| order(&a.device).cmp(&order(&b.device)));
        self.ledger.assign_ids(&mut chips);
        let drivers: BTreeMap<_, _> =
            self.drivers.keys().map(|driver| (*driver, self.driver_view(*driver, now))).collect();
        let primary = self.leading_driver();
        Snapshot {
            complete: primary.is_some_and(|it| {
                self.drivers[&it].state == DriverState::Open && self.unaccounted(it) == 0
            }),
            awaited: awaited.cloned().collect(),
            grants: self.ledger.id_mappings.clone(),
            mode: self.mode,
            leases: self.books.leases.clone(),
            partition_problems: self.partition_problems(),
            driver_version: primary.and_then(|it| drivers[&it].version.clone()),
            drivers,
            primary,
            alarms: self.alarm_views(),
            origins: self.origins.clone(),
            host_links: self.host_links.clone(),
            no_attribution: self.no_attribution.clone(),
            chips,
        }
    }
}

fn order(device: &npu_hal::Device) -> impl Ord {
    (device.backend, &device.resource, device.physical)
}
