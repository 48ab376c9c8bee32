//! Builds the snapshot from the parts.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_health::{ChipHealth, Health};
use npu_agent_model::{
    AlarmViews, BackendKind, Cause, ChipView, DriverState, DriverView, EndCondition, Impact,
    KubeletId, Moment, Reason, ReopenReason, Snapshot, sort_worst_first,
};
use npu_agent_remediation::{ChipFacts, NodeFacts, ResetProgress};

use crate::inventory::{DriverStatus, display_order};
use crate::parts::Parts;
use crate::records;

pub fn snapshot(parts: &Parts, facts: &NodeFacts, now: Moment) -> Snapshot {
    let Parts { inventory, health, allocations, .. } = parts;
    let alarms = health.alarm_views();
    let (mut chips, mut awaited) = (Vec::new(), BTreeSet::new());
    for chip in facts.chips.values() {
        let view = chip_view(parts, chip, facts, &alarms, now);
        if inventory.is_announced(chip.device.backend) {
            chips.push(view);
        } else {
            awaited.insert(chip.device.resource.clone());
            awaited.extend(view.partitions.iter().map(|vnpu| vnpu.partition.resource.clone()));
        }
    }
    chips.sort_by(|one, other| display_order(&one.device).cmp(&display_order(&other.device)));
    allocations.assign_kubelet_ids(&mut chips);

    let mut drivers = BTreeMap::new();
    for (&driver, status) in inventory.drivers() {
        drivers.insert(driver, driver_view(parts, driver, status, now));
    }
    let primary = inventory.primary();
    let is_complete = |driver| {
        let status = inventory.drivers().get(&driver);
        status.is_some_and(|status| status.state == DriverState::Open)
            && inventory.unaccounted(driver) == 0
    };
    Snapshot {
        complete: primary.is_some_and(is_complete),
        driver_version: primary.and_then(|driver| drivers.get(&driver)?.version.clone()),
        id_mappings: allocations.id_mappings().clone(),
        mode: allocations.mode(),
        leases: allocations.leases().clone(),
        partition_problems: allocations.vnpu_problems(),
        no_attribution: allocations.no_attribution().cloned(),
        origins: health.origins().clone(),
        host_links: Default::default(),
        pause: parts.pause,
        containers: parts.containers.view(crate::containers::kubelet(parts)),
        test: parts.acceptance.order(),
        permit_need: parts.remediation.permit_need(),
        evictions: Default::default(),
        conditions: Default::default(),
        first_start: parts.first_start,
        awaited,
        drivers,
        primary,
        alarms,
        chips,
    }
}

pub fn chip_view(
    parts: &Parts,
    chip: &ChipFacts,
    facts: &NodeFacts,
    alarms: &AlarmViews,
    now: Moment,
) -> ChipView {
    let Parts { policy, health, allocations, remediation, .. } = parts;
    let id = &chip.device.id;
    let mut reasons = remediation.reasons(chip, facts, policy, now);
    reasons.extend(allocations.reasons(id, chip.answers(), policy, now));
    reasons.extend(Health::alarm_reasons(alarms, &chip.device));
    reasons.extend(records::unidentified(parts, &chip.device));
    if let Some(pause) = &parts.pause {
        // No chip is checked during a pause, which says nothing about this one.
        reasons.retain(|reason| reason.cause != Cause::Unchecked);
        reasons.push(Reason {
            cause: Cause::Paused,
            impact: Impact::Withhold,
            since: pause.since,
            end_condition: EndCondition::Described(pause.way_out()),
        });
    }
    reasons.extend(parts.acceptance.reasons(id, &reasons));
    let stays_withheld = remediation.needs_operator(id, policy) || parts.acceptance.withholds(id);
    sort_worst_first(&mut reasons);
    let mut view = ChipView {
        device: chip.device.clone(),
        kubelet_id: KubeletId::named_after(id),
        release: release_time(&reasons).filter(|_| !stays_withheld),
        reasons,
        reported: chip.condition.reported,
        resets: remediation.reset_counts(id),
        tests: parts.acceptance.history(id),
        controller_silent: None,
        faults: Default::default(),
        counts: Vec::new(),
        annotated: false,
        holder: None,
        holders: Default::default(),
        partitions: Vec::new(),
        leases: Vec::new(),
    };
    if let Some(health) = health.chip(id) {
        view.controller_silent = health.controller_silent().cloned();
        view.faults = health.fault_counts();
        view.counts = health.rule_counts(policy, now, &view.reasons);
        view.annotated = health.is_cordoned_by_annotation();
    }
    if let Some(users) = allocations.users(id) {
        view.holder = users.containers().last().cloned();
        view.holders = users.containers().clone();
        view.partitions = users.vnpus();
        view.leases = users.leases().cloned().collect();
    }
    view
}

/// When the last reason that withholds the chip ends, if each of them ends at a known time.
fn release_time(reasons: &[Reason]) -> Option<Moment> {
    let withholding = reasons.iter().filter(|reason| reason.impact > Impact::Report);
    let ends: Option<Vec<_>> = withholding.map(|reason| reason.end_condition.deadline()).collect();
    ends?.into_iter().max()
}

fn driver_view(
    parts: &Parts,
    driver: BackendKind,
    status: &DriverStatus,
    now: Moment,
) -> DriverView {
    let devices = || parts.inventory.devices().values().filter(|device| device.backend == driver);
    let ids: Vec<_> = devices().map(|device| &device.id).collect();
    let reset = parts.remediation.progress(&ids);
    let off_bus = devices().filter(|device| parts.remediation.may_be_off_bus(&device.id));
    DriverView {
        state: status.shown_state(),
        slow: parts.health.is_slow(driver, now),
        version: status.discovery.listing.driver_version.clone(),
        no_events: status.discovery.no_events.clone(),
        reopen_reason: reopen_reason(parts, driver, status, &reset, now),
        must_close: parts.must_close_drivers(),
        mid_reset: reset.needs_same_probe,
        reset_in_flight: reset.in_flight,
        off_bus: off_bus.cloned().collect(),
        checking_boot: reset.any_unbooted || reset.checking,
    }
}

fn reopen_reason(
    parts: &Parts,
    driver: BackendKind,
    status: &DriverStatus,
    reset: &ResetProgress,
    now: Moment,
) -> Option<ReopenReason> {
    if status.shown_state() != DriverState::Open
        || reset.needs_same_probe
        || parts.must_close_drivers()
    {
        return None;
    }
    let chips: Vec<_> = parts.health.chips_under(driver).collect();
    let unaccounted = parts.inventory.unaccounted(driver);
    // A slow driver's readings are delayed on purpose, and a new probe would only add to its load.
    let slow = parts.health.is_slow(driver, now);
    let lacks_readings = |chip: &&ChipHealth| !slow && chip.readings_stopped(&parts.timing, now);
    if reset.needs_new_probe {
        Some(ReopenReason::AfterReset)
    } else if let Some(change) = &status.outdated {
        Some(ReopenReason::Outdated(change.clone()))
    } else if chips.is_empty() && unaccounted > 0 {
        Some(ReopenReason::Incomplete(unaccounted))
    } else if chips.is_empty() {
        Some(ReopenReason::NoChips)
    } else if chips.iter().all(|chip| chip.is_silent()) {
        Some(ReopenReason::DriverSilent)
    } else if chips.iter().all(lacks_readings) {
        Some(ReopenReason::NoReadings)
    } else if unaccounted > 0 {
        Some(ReopenReason::Incomplete(unaccounted))
    } else {
        let unreachable = chips.iter().any(|chip| chip.is_unreachable() || lacks_readings(chip));
        (unreachable || reset.any_unbooted).then_some(ReopenReason::ChipUnreachable)
    }
}
