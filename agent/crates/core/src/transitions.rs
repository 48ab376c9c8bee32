//! The one place where two snapshots are compared.

use std::sync::Arc;

use npu_agent_model::{
    BackendKind, Cause, ChipView, Degradation, DriverState, PartitionView, Reason, Snapshot,
    Transition, pods,
};

pub fn between(old: &Snapshot, new: &Snapshot) -> Vec<Transition> {
    let mut found = Vec::new();
    for driver in new.drivers.keys() {
        of_driver(*driver, old, new, &mut found);
    }
    of_node(old, new, &mut found);
    for (index, chip) in new.chips.iter().enumerate() {
        let identity = &chip.device.identity;
        let mut earlier = old.chips.iter().chain(&new.chips[..index]);
        if identity.board.is_none()
            && !earlier.any(|other| other.device.identity.name == identity.name)
        {
            found.push(Transition::UnknownBoard(identity.name.clone()));
        }
        of_chip(old.chip(&chip.device.id), chip, &mut found);
    }
    found
}

fn of_driver(driver: BackendKind, before: &Snapshot, now: &Snapshot, found: &mut Vec<Transition>) {
    let (old, new) = (before.driver(driver), now.driver(driver));
    if new.state != old.state {
        match new.state {
            DriverState::Opening | DriverState::Absent => {}
            DriverState::Paused => found.push(Transition::DriverClosed(driver)),
            DriverState::Open => {
                let chips = now.chips_under(driver).count();
                found.push(Transition::DriverOpened { driver, version: new.version, chips });
            }
            DriverState::Unavailable(why) => {
                found.push(Transition::DriverUnavailable { driver, why });
            }
        }
    }
    if new.reopen_reason != old.reopen_reason {
        found.extend(new.reopen_reason.map(|reason| Transition::ReopenNeeded { driver, reason }));
    }
    if new.no_events != old.no_events {
        found.extend(new.no_events.map(|why| Transition::FaultEventsOff { driver, why }));
    }
}

fn of_node(old: &Snapshot, new: &Snapshot, found: &mut Vec<Transition>) {
    if new.idle() && !old.idle() {
        found.push(Transition::NodeIdle);
    }
    if new.no_attribution != old.no_attribution && !new.chips.is_empty() {
        found.push(match &new.no_attribution {
            Some(why) => Transition::AttributionLost(why.clone()),
            None => Transition::AttributionRestored,
        });
    }
    for problem in &new.partition_problems {
        if !old.partition_problems.contains(problem) {
            found.push(Transition::VnpuProblem(problem.clone()));
        }
    }
    for lease in old.leases.values().filter(|lease| !new.leases.contains_key(&lease.key)) {
        found.push(Transition::LeaseEnded(lease.clone()));
    }
    for lease in new.leases.values().filter(|lease| !old.leases.contains_key(&lease.key)) {
        found.push(Transition::LeaseTaken(lease.clone()));
    }
}

fn of_chip(old: Option<&ChipView>, new: &ChipView, found: &mut Vec<Transition>) {
    let id = || new.device.id.clone();
    let old_vnpus = old.map_or(&[][..], |old| &old.partitions);
    for vnpu in missing_from(old_vnpus, &new.partitions, is_same_vnpu) {
        found.push(Transition::VnpuGone { chip: id(), vnpu });
    }
    for vnpu in missing_from(&new.partitions, old_vnpus, is_same_vnpu) {
        found.push(Transition::VnpuListed { chip: id(), vnpu });
    }
    let old_reasons = old.map_or(&[][..], |old| &old.reasons);
    for reason in missing_from(old_reasons, &new.reasons, is_same_reason) {
        found.push(Transition::ReasonEnded { chip: id(), reason });
    }
    for reason in missing_from(&new.reasons, old_reasons, is_same_reason) {
        found.push(Transition::ReasonBegan { chip: id(), reason, pods: pods(&new.holders) });
    }
    let before = old.map(ChipView::verdict);
    if before != Some(new.verdict()) {
        found.push(Transition::VerdictChanged { chip: Arc::new(new.clone()), before });
    }
}

/// The items that `others` has no equal of.
fn missing_from<T: Clone>(items: &[T], others: &[T], is_same: fn(&T, &T) -> bool) -> Vec<T> {
    let missing = items.iter().filter(|item| !others.iter().any(|other| is_same(item, other)));
    missing.cloned().collect()
}

fn is_same_vnpu(one: &PartitionView, other: &PartitionView) -> bool {
    one.partition.id == other.partition.id
}

/// A reason whose text or end alone has changed is still the same reason.
fn is_same_reason(one: &Reason, other: &Reason) -> bool {
    one.impact == other.impact
        && one.cause.kind() == other.cause.kind()
        && one.cause.coded() == other.cause.coded()
        && is_worn_out(one) == is_worn_out(other)
}

/// It has the same kind as memory that is only worn, and is news, since the card must be replaced.
fn is_worn_out(reason: &Reason) -> bool {
    matches!(reason.cause, Cause::Degraded { sign: Degradation::MemoryWornOut, .. })
}
