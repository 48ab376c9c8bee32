//! Polls one chip's health. This is the only worker whose silence affects the chip's verdict.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Instant;

use npu_agent_engine::clock::uptime;
use npu_agent_model::{Observation, Uptime};
use npu_hal::{Device, DeviceId, Error, ErrorKind, Health, Slot};

use super::controller::Controller;
use super::partitions;
use crate::child::context::WorkerContext;

struct HealthWorker<'a> {
    context: &'a WorkerContext,
    slot: Slot,
    controller: Option<Controller>,
    /// The value of [`Controller::silent`] that the agent was last sent.
    reported_silence: Option<Option<String>>,
    previous: Option<Result<Health, Error>>,
    boot_reported: bool,
    /// When the fault codes must next be read, even if the chip has no alarm.
    codes_due: Instant,
}

pub fn run(context: &WorkerContext, slot: Slot) {
    let mut worker = HealthWorker {
        context,
        slot,
        controller: context.backend.health_needs_controller().then(Controller::default),
        reported_silence: None,
        previous: None,
        boot_reported: false,
        codes_due: Instant::now(),
    };
    // This gives the chip an id, even if it never answers a health call.
    let _ = context.resolve(slot);
    loop {
        worker.poll();
        let polled_before = context.chips[&slot].polled.swap(true, Ordering::Release);
        if !polled_before {
            context.discovery_changed();
        }
        context.wait_for_next_poll();
    }
}

impl HealthWorker<'_> {
    fn poll(&mut self) {
        let Self { context, slot, .. } = *self;
        let chip = &context.chips[&slot];
        let began = Uptime(uptime());
        // Health comes before the many calls of a description, so that a slow driver is noticed
        // in time. It is read again if the description took long.
        let mut own = self.own_health();
        let answered = Instant::now();
        let description = chip.device.get().is_none().then(|| describe(context, slot));
        if matches!(description, Some(Ok(_))) && answered.elapsed() > context.timing.poll_interval {
            own = self.own_health();
        }
        let mut health = match &mut self.controller {
            Some(controller) => controller.add_faults(context, slot, own),
            None => Some(own),
        };
        let gone = health == Some(Ok(Health::Gone));
        chip.gone.store(gone, Ordering::Relaxed);
        // A chip that cannot be described must not be offered under a provisional description.
        if let Some(Err(error)) = &description
            && !matches!(health, Some(Ok(Health::Gone) | Err(_)))
        {
            health = Some(Err(error.clone()));
        }
        let newly_described = description.and_then(Result::ok);
        let id = match &newly_described {
            Some(device) => Some(device.id.clone()),
            None => context.id(slot),
        };
        if let Some(id) = id {
            self.report(id, health, began);
        }
        if let Some(device) = newly_described {
            let _ = chip.device.set(device);
            context.discovery_changed();
        }
        // A probe reports a boot only once, so each reset is checked by a probe started after it.
        if context.check_boot && !self.boot_reported && !gone {
            self.boot_reported = report_boot(context, slot);
        }
    }

    /// The chip's health, without the faults of its card's controller.
    fn own_health(&mut self) -> Result<Health, Error> {
        let Self { context, slot, .. } = *self;
        context.chips[&slot].barrier.pass(|| {
            let started = Instant::now();
            let needs_codes = self.needs_codes();
            if needs_codes {
                self.codes_due = context.next_tick(context.intervals.code_listing);
            }
            let call = || {
                if needs_codes {
                    context.backend.health_without_controller(slot)
                } else {
                    context.backend.quick_health(slot)
                }
            };
            let health = context.stopwatch.time("health", call);
            if matches!(health, Ok(Health::Present { .. })) {
                context.record_answer_time(slot, started);
            }
            health
        })
    }

    /// Whether to read the fault codes even if the chip has no alarm. Most faults raise one. The
    /// slightest do not, so their events, and a listing now and then, are all that shows them.
    fn needs_codes(&self) -> bool {
        !self.context.has_events()
            || self.context.is_troubled(self.slot)
            // A poll ends each fault that it does not list, so it must not guess after a fault.
            || !self.previous.as_ref().is_some_and(is_clean)
            || self.codes_due <= Instant::now()
    }

    /// `health` is `None` if the chip has answered and said nothing about its faults.
    fn report(&mut self, id: DeviceId, health: Option<Result<Health, Error>>, began: Uptime) {
        let context = self.context;
        let changed = health.is_some() && health != self.previous;
        if changed && self.previous.is_some() {
            self.confirm_address();
        }
        if context.is_renumbered() {
            return;
        }
        if let Some(Controller { silent, .. }) = &self.controller
            && self.reported_silence.as_ref() != Some(silent)
        {
            context.reporter.send(&Observation::ControllerSilent(id.clone(), silent.clone()));
            self.reported_silence = Some(silent.clone());
        }
        let Some(health) = health else {
            context.reporter.queue(&Observation::Answered(id));
            return;
        };
        let healthy = is_clean(&health);
        // Before the takeover, the previous probe may report faults that this one has not seen.
        if !healthy || context.taken_over.get().is_none() {
            context.chips[&self.slot].last_trouble.mark();
        }
        let observation = Observation::Health(id, health.clone());
        context.reporter.report_poll(&observation, began, changed || !healthy);
        // This comes after the report, or a code's text could reach the agent before the code.
        if let Ok(Health::Present { codes: Ok(codes), .. }) = &health {
            let shared_codes = &context.chips[&self.slot].codes;
            shared_codes.lock().unwrap_or_else(PoisonError::into_inner).clone_from(codes);
        }
        self.previous = Some(health);
    }

    /// A changed answer may come from another chip, if the driver has renumbered them.
    fn confirm_address(&self) {
        if self.context.resolve(self.slot).is_err() {
            // The chip at this address is absent, and so has no id to compare. Only the other
            // chips' addresses can show whether the driver has renumbered them.
            for other in self.context.chips.keys() {
                let _ = self.context.resolve(*other);
            }
        }
    }
}

fn is_clean(health: &Result<Health, Error>) -> bool {
    matches!(health, Ok(Health::Present { alarm: None, codes: Ok(codes) }) if codes.is_empty())
}

/// Reports the chip's description and partitions. Both go before its first health, so that a split
/// chip is never offered whole.
fn describe(context: &WorkerContext, slot: Slot) -> Result<Device, Error> {
    let device = context.chips[&slot].barrier.pass(|| context.backend.describe(slot))?;
    if let Some(conflict) = context.modes.conflict(&device) {
        context.reporter.send(&Observation::Conflict(conflict.clone()));
        return Err(Error::new(ErrorKind::Failed, "settings", conflict));
    }
    context.reporter.send(&Observation::Described(Box::new(device.clone())));
    partitions::list(context, slot, &device.id, true);
    Ok(device)
}

/// Tells the agent if the chip has finished booting, and returns whether it has.
fn report_boot(context: &WorkerContext, slot: Slot) -> bool {
    let chip = &context.chips[&slot];
    let Some(device) = chip.device.get() else { return false };
    let booted = match chip.barrier.pass(|| context.backend.booted(slot)) {
        Ok(booted) => booted,
        // If the driver cannot tell, the chip's answer to the health call is taken as proof.
        Err(error) => matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Denied),
    };
    if booted {
        context.reporter.send(&Observation::Booted(device.id.clone()));
    }
    booted
}
