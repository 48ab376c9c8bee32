//! One chip: its sources of reasons.

use std::sync::Arc;

use npu_hal::{Device, Error, FaultCode, FaultEvent, Group, Health, Quantity, Sample};

use super::contact::Liveness;
use super::hang::HangWatch;
use super::memory::{Record, Remembered};
use super::occupancy::{Occupancy, Tenancy};
use super::partitions::Partitions;
use super::policy::{BOOT_FINISHED, CHIP_LOST, Check, can_offend};
use super::{
    ReportedHealth, Cause, Impact, Level, Moment, Policy, Reason, ResetCounts, Timestamp, Timing, EndCondition,
};

const LINK_FAILURES_TO_FORGET: u32 = 5;

pub struct Chip {
    pub device: Arc<Device>,
    pub record: Record,
    pub contact: Liveness,
    pub occupancy: Occupancy,
    pub partitions: Partitions,
    pub resets: ResetCounts,
    pub faults: [u64; Level::NAMES.len()],
    /// When a reading last showed every fabric port up.
    pub ports_up: Option<Moment>,
    hang: HangWatch,
    misaddressed: Option<Timestamp>,
    /// Who has it under another mode.
    pub stranded: Option<(String, Timestamp)>,
    /// Why it is not in the modes that the settings ask for.
    pub unprepared: Option<(String, Timestamp)>,
    /// Why the faults of its card's controller are not among those polled.
    pub controller_silent: Option<String>,
    sampled: Moment,
    link_failures: u32,
}

impl Chip {
    pub fn new(device: Device, now: Timestamp) -> Self {
        Self::recall(Remembered { device: Arc::new(device), ..Remembered::default() }, now)
    }

    pub fn recall(
        Remembered { device, doubts, leftovers, hung_since, record, partitions }: Remembered,
        now: Timestamp,
    ) -> Self {
        Self {
            device,
            record,
            contact: Liveness::new(doubts, now),
            occupancy: Occupancy::recall(leftovers),
            partitions: Partitions::recall(partitions),
            resets: ResetCounts::default(),
            faults: Default::default(),
            hang: HangWatch::recall(hung_since),
            ports_up: None,
            misaddressed: None,
            stranded: None,
            unprepared: None,
            controller_silent: None,
            sampled: now.at,
            link_failures: 0,
        }
    }

    pub fn remember(&self) -> Remembered {
        Remembered {
            device: self.device.clone(),
            doubts: self.contact.doubts.clone(),
            leftovers: self.occupancy.remember(),
            hung_since: self.hang.since,
            record: self.record.clone(),
            partitions: self.partitions.listed.clone(),
        }
    }

    pub fn redescribe(&mut self, mut device: Device) {
        let (old, new) = (&self.device.identity, &mut device.identity);
        if old.uuid.is_some() && new.uuid.is_some() && old.uuid != new.uuid {
            // A replacement does not inherit a record, and a cordon is for the operator to lift.
            let old = std::mem::take(&mut self.record);
            (self.record.cordon, self.record.holds.cordon) = (old.cordon, old.holds.cordon);
        } else {
            // A new probe asks for some facts only later.
            new.uuid = new.uuid.take().or_else(|| old.uuid.clone());
            new.serial_number = new.serial_number.take().or_else(|| old.serial_number.clone());
            new.product = new.product.take().or_else(|| old.product.clone());
        }
        self.device = Arc::new(device);
    }

    pub fn checked(
        &mut self,
        health: Result<Health, Error>,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        match health {
            Ok(Health::Present { alarm, codes }) => {
                // Without the list, no alarm at all still means that every fault has gone.
                if let Some(codes) = codes.ok().or_else(|| alarm.is_none().then(Vec::new)) {
                    let complete = self.controller_silent.is_none();
                    self.record.faults.polled(codes, alarm, complete, policy, now);
                }
                self.contact.present(alarm, self.record.faults.explain(alarm), timing, now);
            }
            Ok(Health::Gone) => self.contact.gone(timing, now),
            Err(error) => self.contact.failed(error.to_string()),
        }
    }

    pub fn event(&mut self, event: FaultEvent, policy: &Policy, timing: &Timing, now: Timestamp) {
        if event.code == BOOT_FINISHED {
            self.contact.booted(timing, now.at);
        }
        self.record.faults.event(event, policy, now);
    }

    /// Counts each new occurrence, and returns the codes of the harmful ones. `confirmed` says
    /// that the driver has just listed the active faults.
    pub fn judge(&mut self, confirmed: bool, policy: &Policy, now: Timestamp) -> Vec<FaultCode> {
        let booting = self.contact.booting(now.at);
        let mut harmful = Vec::new();
        for (code, level, active, it) in self.record.faults.occurrences(policy, now.at) {
            if !std::mem::replace(&mut it.counted, true) {
                self.faults[level as usize] += 1;
                it.excused = booting;
                if !it.excused {
                    self.record.escalations.occurred(code, policy, now);
                }
            }
            if level.impact() > Impact::Report
                && !it.excused
                && can_offend(code)
                && !std::mem::replace(&mut it.charged, true)
            {
                harmful.push(code);
            }
            if confirmed && active && !booting {
                let began = self.contact.boot_ended().map_or(it.began, |end| end.max(it.began));
                self.record.escalations.lasted(
                    code,
                    began,
                    !it.excused && began == it.began,
                    policy,
                    now,
                );
            }
        }
        harmful
    }

    pub fn sampled(
        &mut self,
        group: Group,
        sample: &Sample,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        // A device that has no sensors has not stopped giving readings.
        let has_none =
            group == Group::Sensors && sample.errors.is_empty() && sample.refused.is_empty();
        if has_none || !sample.values.is_empty() {
            self.sampled = now.at;
        }
        if sample.get(Quantity::FabricPortsDown) == Some(0.0) {
            self.ports_up = Some(now.at);
        }
        match group {
            Group::Processes => self.occupancy.running(sample.processes.as_deref(), now.at),
            Group::Network => {
                self.record.ports.sampled(sample, now);
                // A failed reading says neither up nor down, so the last one stands for a while.
                let up = sample.get(Quantity::LinkUp).map(|up| up > 0.0);
                self.link_failures =
                    if up.is_some() { 0 } else { self.link_failures.saturating_add(1) };
                if up.is_some()
                    || sample.errors.is_empty()
                    || self.link_failures >= LINK_FAILURES_TO_FORGET
                {
                    self.record.faults.link(up);
                }
            }
            _ => {}
        }
        // The chip's readings say nothing of any one job among several, or of a partition.
        if self.partitions.listed.is_empty() && !self.occupancy.has_several_pods() {
            self.hang.sampled(group, sample, policy, timing, now);
        } else {
            self.hang = HangWatch::default();
        }
    }

    pub fn readings_stopped(&self, timing: &Timing, now: Moment) -> bool {
        now.since(self.sampled) >= timing.max_age(Group::Sensors)
    }

    pub fn advance(&mut self, tenancy: Tenancy, policy: &Policy, timing: &Timing, now: Timestamp) {
        let Record { faults, escalations, offences, budget, .. } = &mut self.record;
        self.occupancy.advance(&tenancy, timing, now);
        let since = self.stranded.take().map_or(now, |(_, since)| since);
        self.stranded = tenancy.stranded.map(|owner| (owner, since));
        escalations.advance(faults, policy, now.at);
        offences.advance(policy, now.at);
        faults.expire(timing.recovery_delay, now.at);
        if self.contact.answer() == ReportedHealth::Well && self.contact.doubts.unbooted.is_none() {
            budget.mended();
        }
        // What a boot shows is no fault to wait on.
        let watched = !policy.auto_stowing && !self.contact.booting(now.at);
        let reasons = watched
            .then(|| self.contact.reasons().chain(self.graded(policy, timing, now.at)).collect());
        self.record.holds.advance(reasons, policy, now);
        let port = self.device.port;
        self.misaddressed = self
            .misaddressed
            .or(Some(now))
            .filter(|_| port.configured.is_some_and(|it| Some(it) != port.address));
    }

    fn graded(
        &self,
        policy: &Policy,
        timing: &Timing,
        now: Moment,
    ) -> impl Iterator<Item = Reason> {
        let Record { faults, escalations, offences, .. } = &self.record;
        faults
            .reasons(policy, timing.recovery_delay, now)
            .chain(escalations.reasons(policy))
            .chain(offences.reasons(policy))
            .chain(self.record.ports.reasons(policy, timing))
    }

    /// Since when a reset has been the cure. It is none for a chip that is out for another reason.
    pub fn needs_reset(&self, policy: &Policy, timing: &Timing, now: Moment) -> Option<Timestamp> {
        // Until then it may only be booting.
        let lost =
            self.contact.lost_since().filter(|since| now.since(since.at) >= timing.boot_timeout);
        let mut since = lost.filter(|_| policy.level(CHIP_LOST).is_none_or(Level::wants_reset));
        let alarmed = matches!(self.contact.answer(), ReportedHealth::Alarm(_));
        for reason in self
            .graded(policy, timing, now)
            .chain(self.record.holds.adopted(policy))
            .filter(|it| it.impact == Impact::Evict)
        {
            match reason.cause.graded() {
                Some((code, level)) if level.wants_reset() => {
                    since =
                        since
                            .or((alarmed && self.record.faults.is_active(code))
                                .then_some(reason.since));
                }
                _ => return None,
            }
        }
        since.filter(|_| !self.record.cordoned())
    }

    /// When the last of the `reasons` that withhold the chip ends, if each of them has a time.
    pub fn release(&self, reasons: &[Reason], policy: &Policy) -> Option<Moment> {
        let withholding = reasons.iter().filter(|it| it.impact > Impact::Report);
        let ends: Option<Vec<_>> = withholding.map(|it| it.end_condition.deadline()).collect();
        ends?.into_iter().max().filter(|_| !self.record.holds.needs_operator(policy))
    }

    pub fn reasons(&self, policy: &Policy, timing: &Timing, now: Moment) -> Vec<Reason> {
        let cordon = self.record.cordon.as_ref().map(|cordon| Reason {
            cause: Cause::Cordon { note: cordon.note.clone() },
            impact: Impact::Withhold,
            since: cordon.since,
            end_condition: EndCondition::Described("ends with `npu-agent uncordon`"),
        });
        let port = self.device.port;
        let address = port.address.zip(port.configured).zip(self.misaddressed).map(
            |((actual, configured), since)| Reason {
                cause: Cause::Address { actual, configured },
                impact: policy.impact_of(Check::Address),
                since,
                end_condition: EndCondition::Described("ends when the two agree"),
            },
        );
        let stranded = self.stranded.clone().map(|(owner, since)| Reason {
            cause: Cause::OtherMode(owner),
            impact: Impact::Withhold,
            since,
            end_condition: EndCondition::Described("ends with the pod, or after it with `npu-agent release`"),
        });
        let unprepared = self.unprepared.clone().map(|(why, since)| Reason {
            cause: Cause::Unprepared(why),
            impact: Impact::Withhold,
            since,
            end_condition: EndCondition::Described("ends when the driver takes the setting"),
        });
        let split = self.partitions.reason().filter(|_| self.contact.answer() != ReportedHealth::Unknown);
        let mut reasons = (self.contact.reasons().chain(self.graded(policy, timing, now)))
            .chain(self.occupancy.reasons(policy, timing, now))
            .chain(
                [cordon, address, stranded, unprepared, split, self.hang.reason(policy)]
                    .into_iter()
                    .flatten(),
            )
            .collect();
        self.record.holds.add_reasons(&mut reasons, policy);
        reasons
    }
}
