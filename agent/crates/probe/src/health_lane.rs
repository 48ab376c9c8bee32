//! One chip's health, every poll. Only silence here affects its verdict.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Instant;

use npu_hal::{Device, DeviceId, Error, ErrorKind, Health, Slot};

use super::controller_lane::Controller;
use super::lanes::Lanes;
use super::partitions_lane;
use npu_agent_model::Observation;

struct HealthLane<'a> {
    lanes: &'a Lanes,
    slot: Slot,
    controller: Option<Controller>,
    /// Whether the agent was last told that the controller is silent, and why.
    told_of_controller: Option<Option<String>>,
    previous: Option<Result<Health, Error>>,
    booted: bool,
}

pub fn run(lanes: &Lanes, slot: Slot) {
    let mut this = HealthLane {
        lanes,
        slot,
        controller: lanes.backend.health_needs_controller().then(Controller::default),
        told_of_controller: None,
        previous: None,
        booted: false,
    };
    // So that a chip that never answers still has an id.
    let _ = lanes.resolve(slot);
    loop {
        this.poll();
        if !lanes.chips[&slot].tried.swap(true, Ordering::Release) {
            let _ = lanes.progress.send(());
        }
        lanes.wait_for_next_poll();
    }
}

impl HealthLane<'_> {
    fn poll(&mut self) {
        let (lanes, slot) = (self.lanes, self.slot);
        let lane = &lanes.chips[&slot];
        // Before the many calls of a description, so that a slow driver is noticed in time.
        let mut own = self.ask();
        let answered = Instant::now();
        let description = lane.device.get().is_none().then(|| describe(lanes, slot));
        if matches!(description, Some(Ok(_))) && answered.elapsed() > lanes.timing.poll_interval {
            own = self.ask();
        }
        let mut health = match &mut self.controller {
            Some(controller) => controller.complete(lanes, slot, own),
            None => Some(own),
        };
        let gone = health == Some(Ok(Health::Gone));
        lane.gone.store(gone, Ordering::Relaxed);
        // A chip that cannot say what it is must not be offered on a guess.
        if let Some(Err(error)) = &description
            && !matches!(health, Some(Ok(Health::Gone) | Err(_)))
        {
            health = Some(Err(error.clone()));
        }
        let device = description.and_then(Result::ok);
        if let Some(id) = device.as_ref().map(|it| it.id.clone()).or_else(|| lanes.id(slot)) {
            self.report(id, health);
        }
        if let Some(device) = device {
            let _ = lane.device.set(device);
            let _ = lanes.progress.send(());
        }
        // Once only, so that each reset is checked by a probe that started after it.
        self.booted = self.booted || !gone && lanes.check_boot && confirm_boot(lanes, slot);
    }

    fn ask(&self) -> Result<Health, Error> {
        let (lanes, slot) = (self.lanes, self.slot);
        lanes.chips[&slot].gate.pass(|| {
            let asked = Instant::now();
            let health =
                lanes.stopwatch.time("health", || lanes.backend.health_without_controller(slot));
            if matches!(health, Ok(Health::Present { .. })) {
                lanes.note_answer(slot, asked);
            }
            health
        })
    }

    /// Without `health`, the chip has answered and said nothing of its faults.
    fn report(&mut self, id: DeviceId, health: Option<Result<Health, Error>>) {
        let (lanes, reporter) = (self.lanes, &self.lanes.reporter);
        let changed = health.is_some() && health != self.previous;
        if changed && self.previous.is_some() {
            self.confirm_address();
        }
        if lanes.is_renumbered() {
            return;
        }
        if let Some(Controller { silent, .. }) = &self.controller
            && self.told_of_controller.as_ref() != Some(silent)
        {
            reporter.send(&Observation::ControllerSilent(id.clone(), silent.clone()));
            self.told_of_controller = Some(silent.clone());
        }
        let Some(health) = health else { return reporter.post(&Observation::Answered(id)) };
        let well = health == Ok(Health::Present { alarm: None, codes: Ok(Vec::new()) });
        reporter.report(&Observation::Health(id, health.clone()), changed || !well);
        // Only now, or a code's text could reach the agent before the code.
        if let Ok(Health::Present { codes: Ok(codes), .. }) = &health {
            let listed = &lanes.chips[&self.slot].codes;
            listed.lock().unwrap_or_else(PoisonError::into_inner).clone_from(codes);
        }
        self.previous = Some(health);
    }

    /// A new answer may come from another chip, if the driver has renumbered them.
    fn confirm_address(&self) {
        if self.lanes.resolve(self.slot).is_err() {
            // An absent chip has no id. Whether it is this one shows in the others' addresses.
            for other in self.lanes.chips.keys() {
                let _ = self.lanes.resolve(*other);
            }
        }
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
