//! One chip's health: its sources of reasons, and what they add up to.

use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{
    BOOT_FINISHED, CHIP_LOST, Cause, ChipCondition, EndCondition, FABRIC_PORT_DOWN, FaultCount,
    Impact, Level, LiftedBy, Moment, Observation, Policy, Reason, ReportedHealth, Timestamp,
    Timing, counts_as_repeat,
};
use npu_agent_state::{PersistedChip, health as stored};
use npu_hal::{Device, Error, FaultCode, Group, Health, Quantity, Sample};

use crate::cluster_overrides::ClusterOverrides;
use crate::detector::{Context, Detector, Neighbours};
use crate::detectors;
use crate::escalation::Escalations;
use crate::faults::{Faults, GradedOccurrence};
use crate::kept_rule::Lifted;
use crate::liveness::Liveness;
use crate::port_faults::{FAILED_READINGS_TO_FORGET, FabricOverview, PortFaults};
use crate::repeat_faults::RepeatFaults;
use crate::workload::Workload;

pub struct ChipHealth {
    pub(crate) device: Arc<Device>,
    pub(crate) liveness: Liveness,
    pub(crate) repeat_faults: RepeatFaults,
    pub(crate) overrides: ClusterOverrides,
    pub(crate) faults: Faults,
    pub(crate) workload: Workload,
    pub(crate) neighbours: Neighbours,
    ports: PortFaults,
    escalations: Escalations,
    detectors: Vec<Box<dyn Detector>>,
    cordon: Option<Cordon>,
    /// The separations that have ended, until they are reported.
    pub(crate) lifted: Vec<Lifted>,
    /// The faults since the agent started, by level.
    fault_counts: [u64; Level::COUNT],
    /// Why polls lack the faults of the card's controller.
    controller_silent: Option<String>,
    last_readings: Moment,
    /// When a reading last showed every fabric port up.
    ports_last_up: Option<Moment>,
    failed_link_readings: u32,
}

/// Set by `npu-agent cordon`.
struct Cordon {
    since: Timestamp,
    note: Option<String>,
}

impl ChipHealth {
    pub(crate) fn restore(stored: &PersistedChip, now: Timestamp) -> Self {
        let record = &stored.record;
        let mut detectors = detectors::all();
        for detector in &mut detectors {
            detector.restore(stored);
        }
        Self {
            device: stored.device.clone(),
            liveness: Liveness::restore(&stored.liveness, now),
            repeat_faults: RepeatFaults::restore(&record.repeat_faults),
            overrides: ClusterOverrides::restore(&record.overrides, now.at),
            faults: Faults::restore(&record.faults),
            workload: Workload::default(),
            neighbours: Neighbours::default(),
            ports: PortFaults::restore(&record.ports),
            escalations: Escalations::restore(&record.escalations),
            detectors,
            cordon: record
                .cordon
                .clone()
                .map(|stored::Cordon { since, note }| Cordon { since: since.into(), note }),
            lifted: Vec::new(),
            fault_counts: [0; Level::COUNT],
            controller_silent: None,
            last_readings: now.at,
            ports_last_up: None,
            failed_link_readings: 0,
        }
    }

    pub(crate) fn save(&self, stored: &mut PersistedChip) {
        self.liveness.save(&mut stored.liveness);
        for detector in &self.detectors {
            detector.save(stored);
        }
        let record = &mut stored.record;
        self.overrides.save(&mut record.overrides);
        record.repeat_faults = self.repeat_faults.save();
        record.faults = self.faults.save();
        record.ports = self.ports.save();
        record.escalations = self.escalations.save();
        record.cordon = self
            .cordon
            .as_ref()
            .map(|cordon| stored::Cordon { since: cordon.since.into(), note: cordon.note.clone() });
    }

    /// A replacement chip starts without faults or separations. Only an operator lifts a cordon.
    pub(crate) fn replaced(&mut self) {
        self.faults = Faults::default();
        self.ports = PortFaults::default();
        self.escalations = Escalations::default();
        self.repeat_faults = RepeatFaults::default();
        self.overrides.release();
        for detector in &mut self.detectors {
            detector.chip_replaced();
        }
    }

    /// Replaces the separations and counts with those of `stored`.
    pub(crate) fn set_record(&mut self, stored: &PersistedChip, now: Timestamp) {
        let record = &stored.record;
        self.escalations = Escalations::restore(&record.escalations);
        self.repeat_faults = RepeatFaults::restore(&record.repeat_faults);
        self.overrides = ClusterOverrides::restore(&record.overrides, now.at);
    }

    /// Lifts separations and clears counts. Cordons stay.
    pub fn release(&mut self) {
        let codes =
            [self.escalations.release(), self.overrides.release(), self.repeat_faults.release()];
        self.lifted.extend(codes.concat().into_iter().map(|code| (code, LiftedBy::Operator)));
        for detector in &mut self.detectors {
            detector.release();
        }
    }

    /// Without a new note, a cordon keeps the one that it has.
    pub fn cordon(&mut self, note: Option<String>, now: Timestamp) {
        let cordon = self.cordon.get_or_insert(Cordon { since: now, note: None });
        if let Some(note) = note.filter(|note| !note.trim().is_empty()) {
            cordon.note = Some(note);
        }
    }

    /// Returns whether the chip was cordoned.
    pub fn uncordon(&mut self) -> bool {
        self.cordon.take().is_some()
    }

    pub(crate) fn suspend(&mut self, now: Timestamp) {
        self.liveness.suspend(now);
        self.last_readings = now.at;
    }

    pub(crate) fn discount_stall(&mut self, stall: Duration) {
        self.liveness.discount_stall(stall);
        self.faults.discount_stall(stall);
    }

    pub(crate) fn observe(
        &mut self,
        observation: &Observation,
        shared: bool,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        match observation {
            Observation::Health(_, health) => self.polled(health, policy, timing, now),
            Observation::Answered(_) => self.liveness.answered(timing, now),
            Observation::ControllerSilent(_, why) => self.controller_silent.clone_from(why),
            Observation::Event(_, event) => {
                if event.code == BOOT_FINISHED {
                    self.liveness.booted(timing, now.at);
                }
                self.faults.event(event, policy, now);
            }
            Observation::Sample(_, group, sample, _) => {
                self.workload.sampled(*group, sample, policy, timing, now.at);
                self.sampled(*group, sample, now);
            }
            Observation::FaultText(_, code, text) => self.faults.describe(*code, text),
            _ => {}
        }
        let device = self.device.clone();
        let context = self.context(&device, policy, timing, now);
        for detector in &mut self.detectors {
            detector.observe(observation, shared, &context);
        }
    }

    /// The result does not borrow the chip, so that its detectors can be changed meanwhile.
    fn context<'a>(
        &self,
        device: &'a Device,
        policy: &'a Policy,
        timing: &'a Timing,
        now: Timestamp,
    ) -> Context<'a> {
        let (workload, neighbours) = (self.workload, self.neighbours);
        let booting = self.liveness.is_booting(now.at);
        Context { device, policy, timing, now, booting, workload, neighbours }
    }

    fn polled(
        &mut self,
        health: &Result<Health, Error>,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        match health {
            Ok(Health::Present { alarm, codes }) => {
                let codes = match codes {
                    Ok(codes) => Some(codes.clone()),
                    // No alarm means that every fault has gone, even if the list cannot be read.
                    Err(_) if alarm.is_none() => Some(Vec::new()),
                    Err(_) => None,
                };
                if let Some(codes) = codes {
                    let complete = self.controller_silent.is_none();
                    self.faults.polled(codes, *alarm, complete, policy, now);
                }
                self.liveness.present(*alarm, self.faults.explain(*alarm), timing, now);
            }
            Ok(Health::Gone) => self.liveness.gone(timing, now),
            Err(error) => self.liveness.failed(error.to_string()),
        }
    }

    fn sampled(&mut self, group: Group, sample: &Sample, now: Timestamp) {
        // A device that has no sensors sends empty samples, and has not stopped giving readings.
        let sensors_read =
            group == Group::Sensors && sample.errors.is_empty() && sample.refused.is_empty();
        if sensors_read || !sample.values.is_empty() {
            self.last_readings = now.at;
        }
        if sample.get(Quantity::FabricPortsDown) == Some(0.0) {
            self.ports_last_up = Some(now.at);
        }
        if group == Group::Network {
            self.ports.sampled(sample, now);
            self.link_sampled(sample);
        }
    }

    fn link_sampled(&mut self, sample: &Sample) {
        let up = sample.get(Quantity::LinkUp).map(|up| up > 0.0);
        self.failed_link_readings =
            if up.is_some() { 0 } else { self.failed_link_readings.saturating_add(1) };
        let failed = up.is_none() && !sample.errors.is_empty();
        if !failed || self.failed_link_readings >= FAILED_READINGS_TO_FORGET {
            self.faults.set_link(up);
        }
    }

    /// Counts each new occurrence of a fault, and returns the codes of the harmful ones.
    /// `confirmed` says that the driver has just listed the active faults.
    pub(crate) fn apply_rules(
        &mut self,
        confirmed: bool,
        policy: &Policy,
        now: Timestamp,
    ) -> Vec<FaultCode> {
        let booting = self.liveness.is_booting(now.at);
        let mut harmful = Vec::new();
        for graded in self.faults.occurrences(policy, now.at) {
            let GradedOccurrence { code, level, active, occurrence } = graded;
            if !occurrence.counted {
                occurrence.counted = true;
                occurrence.during_boot = booting;
                self.fault_counts[level as usize] += 1;
                if !booting {
                    self.escalations.occurred(code, policy, now);
                }
            }
            let is_harmful = level.impact() > Impact::Report && counts_as_repeat(code);
            if is_harmful && !occurrence.during_boot && !occurrence.recorded_as_harmful {
                occurrence.recorded_as_harmful = true;
                harmful.push(code);
            }
            if confirmed && active && !booting {
                // Time in the grace period of a boot does not count towards a duration rule.
                let grace_end = self.liveness.boot_grace_end();
                let began = grace_end.map_or(occurrence.began, |end| end.max(occurrence.began));
                let counts = !occurrence.during_boot && began == occurrence.began;
                self.escalations.lasted(code, began, counts, policy, now);
            }
        }
        harmful
    }

    pub(crate) fn has_fabric_port_down(&self) -> bool {
        self.faults.is_active(FABRIC_PORT_DOWN) || self.ports.fabric_down
    }

    /// When its fabric ports were last read as up, if it answers and none is down now.
    pub(crate) fn fabric_last_up(&self) -> Option<Moment> {
        let answers = self.reported() != ReportedHealth::Unknown;
        self.ports_last_up.filter(|_| answers && !self.has_fabric_port_down())
    }

    pub(crate) fn advance_ports(
        &mut self,
        fabric: &FabricOverview,
        timing: &Timing,
        now: Timestamp,
    ) {
        self.ports.advance(self.faults.is_active(FABRIC_PORT_DOWN), fabric, timing, now);
    }

    pub(crate) fn advance(
        &mut self,
        slow_until: Option<Moment>,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) {
        self.liveness.advance(timing, slow_until, now);
        self.lifted.extend(self.escalations.advance(&self.faults, policy, now.at));
        self.lifted.extend(self.repeat_faults.advance(policy, now.at));
        self.faults.expire(timing.recovery_delay, now.at);
        self.lifted.extend(self.overrides.advance(policy, now.at));
        let device = self.device.clone();
        let context = self.context(&device, policy, timing, now);
        for detector in &mut self.detectors {
            detector.advance(&context);
        }
    }

    pub(crate) fn condition(
        &self,
        policy: &Policy,
        timing: &Timing,
        now: Timestamp,
    ) -> ChipCondition {
        let context = self.context(&self.device, policy, timing, now);
        let mut reasons: Vec<_> = self.liveness.reasons().collect();
        reasons.extend(self.faults.reasons(policy, timing.recovery_delay, now.at));
        reasons.extend(self.escalations.reasons(policy));
        reasons.extend(self.repeat_faults.reasons(policy));
        reasons.extend(self.ports.reasons(policy, timing));
        reasons.extend(self.detectors.iter().filter_map(|detector| detector.reason(&context)));
        reasons.extend(self.overrides.separations(policy));
        reasons.extend(self.overrides.cordon_reason());
        reasons.extend(self.cordon.as_ref().map(|cordon| Reason {
            cause: Cause::Cordon { note: cordon.note.clone() },
            impact: Impact::Withhold,
            since: cordon.since,
            end_condition: EndCondition::Described("ends with `npu-agent uncordon`"),
        }));
        ChipCondition {
            reported: self.reported(),
            missing: self.is_missing(),
            unreachable: self.is_unreachable(),
            booting: self.liveness.is_booting(now.at),
            needs_reset_since: self.needs_reset_since(&reasons, policy, timing, now.at),
            reasons,
        }
    }

    /// `None` also for a chip that is cordoned, or that would still be faulty after a reset.
    fn needs_reset_since(
        &self,
        reasons: &[Reason],
        policy: &Policy,
        timing: &Timing,
        now: Moment,
    ) -> Option<Timestamp> {
        if self.cordon.is_some() || self.overrides.is_cordoned() {
            return None;
        }
        // A chip that has been gone for less than the boot time-out may only be booting.
        let lost =
            self.liveness.lost_since().filter(|lost| now.since(lost.at) >= timing.boot_timeout);
        let mut since = lost.filter(|_| policy.level(CHIP_LOST).is_none_or(Level::wants_reset));
        let alarmed = matches!(self.reported(), ReportedHealth::Alarm(_));
        for reason in reasons.iter().filter(|reason| reason.impact == Impact::Evict) {
            let Some((code, level)) = reason.cause.graded() else { continue };
            if !level.wants_reset() {
                return None;
            }
            if alarmed && self.faults.is_active(code) {
                since.get_or_insert(reason.since);
            }
        }
        since
    }

    pub fn reported(&self) -> ReportedHealth {
        self.liveness.reported()
    }

    /// Whether the driver does not list the chip.
    pub fn is_missing(&self) -> bool {
        self.liveness.is_missing()
    }

    pub fn is_silent(&self) -> bool {
        self.liveness.is_silent()
    }

    /// Whether the chip is lost, missing or silent.
    pub fn is_unreachable(&self) -> bool {
        self.liveness.is_unreachable()
    }

    /// Whether the agent is still waiting for the chip's first answer.
    pub fn is_unchecked(&self) -> bool {
        self.liveness.is_unchecked()
    }

    pub fn is_cordoned_by_annotation(&self) -> bool {
        self.overrides.is_cordoned()
    }

    pub fn readings_stopped(&self, timing: &Timing, now: Moment) -> bool {
        now.since(self.last_readings) >= timing.max_age(Group::Sensors)
    }

    pub fn fault_counts(&self) -> [u64; Level::COUNT] {
        self.fault_counts
    }

    /// The counts of the codes that have not separated the chip, the nearest to doing so first.
    pub fn rule_counts(&self, policy: &Policy, now: Moment, reasons: &[Reason]) -> Vec<FaultCount> {
        let mut counts = self.escalations.counts(policy, now);
        counts.extend(self.repeat_faults.counts(policy, now));
        counts.retain(|count| {
            let separation = Some((count.code, Level::ManuallySeparate));
            reasons.iter().all(|reason| reason.cause.graded() != separation)
        });
        counts.sort_by_key(|count| (count.remaining(), count.terms.release.is_some()));
        counts
    }

    pub fn controller_silent(&self) -> Option<&String> {
        self.controller_silent.as_ref()
    }
}
