//! The health of all chips, and the rules that look at several chips at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{
    ActiveReset, Alarm, AlarmViews, BackendKind, Cause, ChipCondition, Confirmation, Discovery,
    InventoryChange, Level, Moment, Observation, Origins, Policy, Reason, Source, Timestamp,
    Timing, Transition,
};
use npu_agent_state::{PersistedChip, PersistedState, Record};
use npu_hal::{Device, DeviceId, FaultCode, Health as Polled};

use crate::chip::ChipHealth;
use crate::cluster_overrides::ClusterOverrides;
use crate::confirmation;
use crate::detector::Neighbours;
use crate::node_alarms::{self, NodeAlarms};
use crate::port_faults::FabricOverview;

pub struct Health {
    timing: Timing,
    policy: Arc<Policy>,
    chips: BTreeMap<DeviceId, ChipHealth>,
    alarms: NodeAlarms,
    /// Until when each driver counts as slow.
    slow_until: BTreeMap<BackendKind, Moment>,
}

/// What the other parts of the core know that bears on an observation.
pub struct Surroundings<'a> {
    pub reset: Option<&'a ActiveReset>,
    /// The observed chip has vNPUs or several pods.
    pub shared: bool,
}

impl Health {
    pub fn restore(
        timing: Timing,
        policy: Arc<Policy>,
        stored: &PersistedState,
        now: Timestamp,
    ) -> Self {
        let chips = stored.chips.iter();
        Self {
            timing,
            policy,
            chips: chips
                .map(|chip| (chip.device.id.clone(), ChipHealth::restore(chip, now)))
                .collect(),
            alarms: NodeAlarms::restore(&stored.alarms),
            slow_until: BTreeMap::new(),
        }
    }

    /// Fills in this part of the node, and of each chip that `stored` lists.
    pub fn save(&self, stored: &mut PersistedState) {
        stored.alarms = self.alarms.save();
        for stored_chip in &mut stored.chips {
            if let Some(chip) = self.chips.get(&stored_chip.device.id) {
                chip.save(stored_chip);
            }
        }
    }

    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.policy = policy;
    }

    pub fn apply(&mut self, change: &InventoryChange, now: Timestamp) {
        match change {
            InventoryChange::Added(device) => {
                let chip = ChipHealth::restore(&PersistedChip::new(device.clone()), now);
                self.chips.insert(device.id.clone(), chip);
            }
            InventoryChange::Updated(device) | InventoryChange::Replaced(device) => {
                if let Some(chip) = self.chips.get_mut(&device.id) {
                    chip.device = device.clone();
                    if matches!(change, InventoryChange::Replaced(_)) {
                        chip.replaced();
                    }
                }
            }
            InventoryChange::Renamed { from, to } => {
                if let Some(chip) = self.chips.remove(from) {
                    self.chips.insert(to.clone(), chip);
                }
            }
            InventoryChange::Removed(id) => {
                self.chips.remove(id);
            }
        }
    }

    /// Gives a chip the separations and counts of `stored`.
    pub fn set_record(&mut self, stored: &PersistedChip, now: Timestamp) {
        if let Some(chip) = self.chips.get_mut(&stored.device.id) {
            chip.set_record(stored, now);
        }
    }

    /// The separations that have ended since the last call.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        let mut transitions = Vec::new();
        for (id, chip) in &mut self.chips {
            for (code, by) in chip.lifted.drain(..) {
                transitions.push(Transition::SeparationLifted { chip: id.clone(), code, by });
            }
        }
        transitions
    }

    pub fn chip(&self, id: &DeviceId) -> Option<&ChipHealth> {
        self.chips.get(id)
    }

    pub fn chip_mut(&mut self, id: &DeviceId) -> Option<&mut ChipHealth> {
        self.chips.get_mut(id)
    }

    pub fn chips_under(&self, driver: BackendKind) -> impl Iterator<Item = &ChipHealth> {
        self.chips.values().filter(move |chip| chip.device.backend == driver)
    }

    /// Returns the codes of the observed chip's new harmful faults, for [`Self::record_harmful`].
    pub fn observe(
        &mut self,
        observation: &Observation,
        surroundings: &Surroundings,
        now: Timestamp,
    ) -> Vec<FaultCode> {
        match observation {
            Observation::Slow(driver) => {
                self.slow_until.insert(*driver, now.at + self.timing.slow_timeout());
            }
            Observation::Discovery(discovery) => self.mark_unlisted(discovery, now),
            Observation::Alarms(source, Some(active)) => {
                self.update_alarms(*source, active, surroundings.reset, now);
            }
            Observation::Alarms(source, None) => self.alarms.forget(*source),
            Observation::Origin(source, origin) => self.alarms.set_origin(*source, origin.clone()),
            _ => return self.observe_chip(observation, surroundings, now),
        }
        Vec::new()
    }

    fn observe_chip(
        &mut self,
        observation: &Observation,
        surroundings: &Surroundings,
        now: Timestamp,
    ) -> Vec<FaultCode> {
        let Some(chip) = observation.chip().and_then(|id| self.chips.get_mut(id)) else {
            return Vec::new();
        };
        chip.observe(observation, surroundings.shared, &self.policy, &self.timing, now);
        let confirmed = match observation {
            Observation::Health(_, Ok(Polled::Present { codes: Ok(_), .. })) => true,
            Observation::Health(..) | Observation::Event(..) => false,
            _ => return Vec::new(),
        };
        if surroundings.reset.is_some_and(|reset| reset.group.contains(&chip.device.id)) {
            chip.liveness.resetting();
        }
        chip.apply_rules(confirmed, &self.policy, now)
    }

    /// Applies the rule for repeat offenders. `pod_peers` are the other chips of the chip's pods: a
    /// fault that they show too is caused by the job, and does not count.
    pub fn record_harmful(
        &mut self,
        id: &DeviceId,
        codes: &[FaultCode],
        pod_peers: &[DeviceId],
        now: Timestamp,
    ) {
        let Some(rule) = self.policy.repeat else { return };
        for &code in codes {
            let mut caused_by_job = false;
            for other in self.chips.values_mut() {
                caused_by_job |= other.repeat_faults.blame_job(code, id, now.at);
            }
            if let Some(chip) = self.chips.get_mut(id) {
                chip.repeat_faults.record(code, pod_peers.to_vec(), caused_by_job, &rule, now);
            }
        }
    }

    fn mark_unlisted(&mut self, discovery: &Discovery, now: Timestamp) {
        for (id, chip) in &mut self.chips {
            let listed = discovery.described.contains(id) || discovery.awaits(id);
            if chip.device.backend == discovery.driver && !listed {
                chip.liveness.unlisted(now);
            }
        }
    }

    fn update_alarms(
        &mut self,
        source: Source,
        active: &[Alarm],
        reset: Option<&ActiveReset>,
        now: Timestamp,
    ) {
        let during_reset = self.is_resetting(reset);
        let mut affected =
            self.chips.values().filter(|chip| node_alarms::affects(source, &chip.device));
        let during_boot = affected.any(|chip| chip.liveness.is_booting(now.at));
        self.alarms.update(source, active, during_reset, during_boot, now);
    }

    fn is_resetting(&self, reset: Option<&ActiveReset>) -> bool {
        reset.is_some_and(|reset| reset.group.iter().any(|id| self.chips.contains_key(id)))
    }

    /// The agent itself has not run for this long, which is not the chips' fault.
    pub fn discount_stall(&mut self, stall: Duration) {
        for chip in self.chips.values_mut() {
            chip.discount_stall(stall);
        }
    }

    /// The driver is closed on purpose. Call this for as long as it is, and once when that ends.
    pub fn suspend(&mut self, now: Timestamp) {
        for chip in self.chips.values_mut() {
            chip.suspend(now);
        }
    }

    /// Gives a driver's chips that have not answered yet the full time-out again.
    pub fn restart_first_wait(&mut self, driver: BackendKind, now: Timestamp) {
        for chip in self.chips.values_mut().filter(|chip| chip.device.backend == driver) {
            chip.liveness.restart_first_wait(now);
        }
    }

    /// Exactly these chips are cordoned by the node's annotation.
    pub fn set_annotation_cordons(&mut self, cordoned: &BTreeSet<DeviceId>, now: Timestamp) {
        for (id, chip) in &mut self.chips {
            chip.overrides.set_cordoned(cordoned.contains(id), now);
        }
    }

    /// Takes over a separation from the node's ConfigMap, which began at `unix_ms` if that is known.
    pub fn adopt(
        &mut self,
        id: &DeviceId,
        code: FaultCode,
        level: Level,
        unix_ms: Option<u64>,
        now: Timestamp,
    ) {
        if let Some(chip) = self.chips.get_mut(id) {
            chip.overrides.adopt(code, level, unix_ms, now);
        }
    }

    /// The record that [`Self::adopt`] would give a clean chip.
    pub fn adopted_record(
        code: FaultCode,
        level: Level,
        unix_ms: Option<u64>,
        now: Timestamp,
    ) -> Record {
        let mut overrides = ClusterOverrides::default();
        overrides.adopt(code, level, unix_ms, now);
        let mut record = Record::default();
        overrides.save(&mut record.overrides);
        record
    }

    /// Applies all that is due by `now`.
    pub fn advance(&mut self, reset: Option<&ActiveReset>, now: Timestamp) {
        self.alarms.expire(&self.policy.alarms, self.timing.recovery_delay, now.at);
        // One driver's devices say nothing about the fabric of another's.
        let drivers: BTreeSet<_> = self.chips.values().map(|chip| chip.device.backend).collect();
        for driver in drivers {
            let fabric = self.fabric_overview(driver, reset, now.at);
            let slow_until = self.slow_until(driver);
            self.update_neighbours(driver, fabric.any_booting, now.at);
            for chip in self.chips.values_mut().filter(|chip| chip.device.backend == driver) {
                chip.advance_ports(&fabric, &self.timing, now);
                chip.advance(slow_until, &self.policy, &self.timing, now);
            }
        }
    }

    fn update_neighbours(&mut self, driver: BackendKind, any_booting: bool, now: Moment) {
        let clock = |chip: &ChipHealth| chip.workload.working_megahertz(&self.timing, now);
        let clocks: Vec<_> = self.chips_under(driver).map(clock).collect();
        let chips = self.chips.values_mut().filter(|chip| chip.device.backend == driver);
        for (index, chip) in chips.enumerate() {
            let others = clocks[..index].iter().chain(&clocks[index + 1..]);
            let working_megahertz = others.flatten().copied().max_by(f64::total_cmp);
            chip.neighbours = Neighbours { any_booting, working_megahertz };
        }
    }

    fn fabric_overview(
        &self,
        driver: BackendKind,
        reset: Option<&ActiveReset>,
        now: Moment,
    ) -> FabricOverview {
        let chips = || self.chips_under(driver);
        FabricOverview {
            all_down: chips().all(ChipHealth::has_fabric_port_down),
            last_seen_up: chips().filter_map(ChipHealth::fabric_last_up).max(),
            any_booting: self.is_resetting(reset)
                || chips().any(|chip| chip.liveness.is_booting(now)),
        }
    }

    pub fn conditions(&self, now: Timestamp) -> BTreeMap<DeviceId, ChipCondition> {
        let condition = |chip: &ChipHealth| chip.condition(&self.policy, &self.timing, now);
        self.chips.iter().map(|(id, chip)| (id.clone(), condition(chip))).collect()
    }

    /// Whether a cause of a chip's is still being reported. Nothing that was only stored is.
    pub fn confirmation(&self, id: &DeviceId, cause: &Cause, now: Moment) -> Confirmation {
        let Some(chip) = self.chips.get(id) else { return Confirmation::Stale };
        let slow = self.is_slow(chip.device.backend, now);
        confirmation::of(cause, chip, &self.alarms, &self.timing, slow, now)
    }

    pub fn slow_until(&self, driver: BackendKind) -> Option<Moment> {
        self.slow_until.get(&driver).copied()
    }

    pub fn is_slow(&self, driver: BackendKind, now: Moment) -> bool {
        self.slow_until(driver).is_some_and(|until| now < until)
    }

    /// For each chip, the time at which it counts as silent unless it answers.
    pub fn answer_deadlines(&self) -> impl Iterator<Item = Moment> {
        self.chips.values().filter_map(|chip| {
            chip.liveness.silent_at(&self.timing, self.slow_until(chip.device.backend))
        })
    }

    pub fn alarm_views(&self) -> AlarmViews {
        self.alarms.views(&self.policy.alarms, self.timing.recovery_delay)
    }

    /// The reasons that a chip has because of [`Self::alarm_views`].
    pub fn alarm_reasons(alarms: &AlarmViews, device: &Device) -> Vec<Reason> {
        node_alarms::reasons(alarms, device)
    }

    pub fn origins(&self) -> &Origins {
        self.alarms.origins()
    }
}
