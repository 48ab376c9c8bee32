//! One chip's health, every poll. Only silence here affects its verdict.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use npu_hal::{Device, Error, ErrorKind, Health, Slot};

use super::lanes::Lanes;
use super::partitions_lane;
use crate::core::Observation;

pub fn run(lanes: &Lanes, slot: Slot) {
    let lane = &lanes.chips[&slot];
    let (mut booted, mut was_well) = (false, false);
    loop {
        let description = lane.device.get().is_none().then(|| describe(lanes, slot));
        let health =
            lane.gate.pass(|| lanes.stopwatch.time("health", || lanes.backend.health(slot)));
        let gone = health == Ok(Health::Gone);
        lane.gone.store(gone, Ordering::Relaxed);
        let well = health == Ok(Health::Present { alarm: None, codes: Ok(Vec::new()) });
        let routine = std::mem::replace(&mut was_well, well) && well;
        let report = |health| match lanes.id(slot) {
            Some(id) if routine => lanes.reporter.post(&Observation::Health(id, health)),
            Some(id) => lanes.reporter.send(&Observation::Health(id, health)),
            None => {}
        };
        match description {
            Some(Ok(device)) => {
                lanes.reporter.send(&Observation::Health(device.id.clone(), health.clone()));
                let _ = lane.device.set(device);
                let _ = lanes.progress.send(());
            }
            // A chip that cannot say what it is must not be offered on a guess.
            Some(Err(error)) if health.is_ok() && !gone => report(Err(error)),
            _ => report(health.clone()),
        }
        if let Ok(Health::Present { codes: Ok(codes), .. }) = health {
            *lane.codes.lock().unwrap_or_else(PoisonError::into_inner) = codes;
        }
        // Once only, so that each reset is checked by a probe that started after it.
        booted = booted || !gone && lanes.check_boot && confirm_boot(lanes, slot);
        if !lane.tried.swap(true, Ordering::Release) {
            let _ = lanes.progress.send(());
        }
        lanes.wait_for_next_poll();
    }
}

/// Its partitions go before its first health, so that a split chip is never offered whole.
fn describe(lanes: &Lanes, slot: Slot) -> Result<Device, Error> {
    let device = lanes.chips[&slot].gate.pass(|| lanes.backend.describe(slot))?;
    if let Some(conflict) = lanes.wanted.conflict(&device) {
        lanes.reporter.send(&Observation::Conflict(conflict.clone()));
        return Err(Error::new(ErrorKind::Failed, "settings", conflict));
    }
    lanes.reporter.send(&Observation::Described(Box::new(device.clone())));
    partitions_lane::list(lanes, slot, &device.id, true);
    Ok(device)
}

fn confirm_boot(lanes: &Lanes, slot: Slot) -> bool {
    let lane = &lanes.chips[&slot];
    let Some(device) = lane.device.get() else { return false };
    // Where the driver cannot say, an answer to the health call has to do.
    let cannot_say =
        |error: Error| matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Denied);
    let booted = lane.gate.pass(|| lanes.backend.booted(slot)).unwrap_or_else(cannot_say);
    if booted {
        lanes.reporter.send(&Observation::Booted(device.id.clone()));
    }
    booted
}
