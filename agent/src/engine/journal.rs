//! Logs each change between two snapshots, and so logs nothing twice.
//!
//! Outside text goes into string fields, which both log formats escape.

use tracing::{info, warn};

use crate::core::{
    BackendKind, ChipView, DriverState, Impact, Lease, PartitionOrder, PartitionView, Reason,
    Snapshot, pods,
};
use crate::views::IDLE;

pub fn log_changes(old: &Snapshot, new: &Snapshot) {
    new.drivers.keys().for_each(|driver| log_driver(*driver, old, new));
    if new.idle() && !old.idle() {
        info!("{IDLE}");
    }
    if new.no_attribution != old.no_attribution && !new.chips.is_empty() {
        match &new.no_attribution {
            Some(why) => warn!(why, "cannot tell which pod holds which chip"),
            None => info!("pods are attributed to chips"),
        }
    }
    for why in new.partition_problems.iter().filter(|it| !old.partition_problems.contains(it)) {
        warn!(why, "problem");
    }
    for (from, to, what) in [(new, old, "lease ended"), (old, new, "lease taken")] {
        let changed = to.leases.values().filter(|lease| !from.leases.contains_key(&lease.key));
        changed.for_each(|lease| log_lease(lease, what));
    }
    for (index, chip) in new.chips.iter().enumerate() {
        let name = &chip.device.identity.name;
        let mut earlier = old.chips.iter().chain(&new.chips[..index]);
        if chip.device.identity.board.is_none()
            && !earlier.any(|it| it.device.identity.name == *name)
        {
            warn!(name, "unknown chip or board; offering it with no assumptions about its wiring");
        }
        log_chip(old.chip(&chip.device.id), chip);
    }
}

fn log_driver(driver: BackendKind, before: &Snapshot, now: &Snapshot) {
    let (old, new, backend) = (before.driver(driver), now.driver(driver), driver.name());
    match &new.state {
        same if *same == old.state => {}
        DriverState::Opening | DriverState::Absent => {}
        DriverState::Open => {
            let chips = now.chips_under(driver).count();
            info!(version = new.version, chips, backend, "driver open")
        }
        DriverState::Unavailable(why) => warn!(why, backend, "driver unavailable; retrying"),
    }
    if let Some(trouble) = new.trouble.as_ref().filter(|_| new.trouble != old.trouble) {
        warn!(why = trouble.to_string(), backend, "the driver will be opened afresh");
    }
    if let Some(why) = new.no_events.as_ref().filter(|_| new.no_events != old.no_events) {
        info!(why = why.to_string(), backend, "no fault events; faults are found by polling");
    }
}

pub fn log_order(order: &PartitionOrder) {
    match order {
        PartitionOrder::Make { chip, number, template } => {
            info!(chip = chip.0, number, template, "making a vNPU")
        }
        PartitionOrder::Destroy { chip, number } => {
            info!(chip = chip.0, number, "destroying a vNPU")
        }
    }
}

fn log_lease(lease: &Lease, what: &str) {
    let parts = Vec::from_iter(lease.parts.iter().map(ToString::to_string)).join(", ");
    info!(owner = lease.owner.to_string(), parts, "{what}");
}

fn log_partitions(chip: &str, old: &[PartitionView], new: &[PartitionView]) {
    for (from, to, what) in [(new, old, "vNPU gone"), (old, new, "vNPU listed")] {
        let ids = || from.iter().map(|it| &it.partition.id);
        for it in to.iter().filter(|it| !ids().any(|id| *id == it.partition.id)) {
            info!(chip, vnpu = it.partition.id.0, dynamic = it.made, "{what}");
        }
    }
}

fn log_chip(old: Option<&ChipView>, new: &ChipView) {
    let chip = new.device.id.0.as_str();
    log_partitions(chip, old.map_or(&[], |old| &old.partitions), &new.partitions);
    let before = old.map_or(&[][..], |old| &old.reasons);
    let key = |reason: &Reason| (reason.cause.kind(), reason.cause.coded(), reason.impact);
    for reason in new.reasons.iter().filter(|it| !before.iter().any(|old| key(old) == key(it))) {
        let (kind, graded, impact) = key(reason);
        let (code, fault_level) = graded.map(|(code, level)| (code, level.name())).unzip();
        let meaning = reason.cause.to_string();
        let pods = Vec::from_iter(pods(&new.holders).iter().map(ToString::to_string));
        let pod = (!pods.is_empty()).then(|| pods.join(","));
        match impact {
            Impact::Report => {
                info!(chip, kind, code, fault_level, meaning, pod, "chip reports a problem")
            }
            _ => warn!(chip, kind, code, fault_level, meaning, pod, "chip withheld"),
        }
    }
    let resets = old.map_or(new.resets, |old| old.resets);
    for (outcome, before, now) in [
        ("succeeded", resets.succeeded, new.resets.succeeded),
        ("failed", resets.failed, new.resets.failed),
        ("called off", resets.called_off, new.resets.called_off),
    ] {
        if now > before {
            info!(chip, outcome, "reset over");
        }
    }
    if new.offered() && old.is_some_and(|old| !old.offered()) {
        info!(chip, "chip offered");
    }
}
