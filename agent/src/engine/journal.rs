//! Logs each change between two snapshots, and so logs nothing twice.
//!
//! Outside text goes into string fields, which both log formats escape.

use tracing::{info, warn};

use crate::core::{ChipView, DriverState, Impact, PartitionOrder, Reason, Snapshot};

pub fn log_changes(old: &Snapshot, new: &Snapshot) {
    match &new.driver {
        same if *same == old.driver => {}
        DriverState::Opening => {}
        DriverState::Open => {
            info!(version = new.driver_version, chips = new.chips.len(), "driver open")
        }
        DriverState::Unavailable(why) => warn!(why, "driver unavailable; retrying"),
    }
    if let Some(trouble) = new.trouble.as_ref().filter(|_| new.trouble != old.trouble) {
        warn!(why = trouble.to_string(), "the driver will be opened afresh");
    }
    if let Some(why) = new.no_events.as_ref().filter(|_| new.no_events != old.no_events) {
        info!(why, "no fault events; faults are found by polling");
    }
    if new.no_attribution != old.no_attribution && !new.chips.is_empty() {
        match &new.no_attribution {
            Some(why) => warn!(why, "cannot tell which pod holds which chip"),
            None => info!("pods are attributed to chips"),
        }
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

fn log_chip(old: Option<&ChipView>, new: &ChipView) {
    let chip = new.device.id.0.as_str();
    let before = old.map_or(&[][..], |old| &old.reasons);
    let key = |reason: &Reason| (reason.cause.kind(), reason.cause.graded(), reason.impact);
    for reason in new.reasons.iter().filter(|it| !before.iter().any(|old| key(old) == key(it))) {
        let (kind, graded, impact) = key(reason);
        let code = graded.map(|(code, _)| code.to_string());
        let fault_level = graded.map(|(_, level)| level.name());
        let meaning = reason.cause.to_string();
        let pod = new.holder.as_ref().map(ToString::to_string);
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
