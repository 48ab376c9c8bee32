//! What the probe's threads share: the backend, the socket to the agent, and each chip's state.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use npu_agent_engine::clock;
use npu_agent_model::{BackendKind, Discovery, Intervals, Observation, Timing, Uptime};
use npu_hal::{
    Backend, Device, DeviceId, Error, ErrorKind, FaultCode, Group, Listing, Partition, Sample, Slot,
};

use super::last_seen::LastSeen;
use super::latest_answer::LatestAnswer;
use super::live_timing::LiveTiming;
use super::pace::Pace;
use super::reporter::Reporter;
use super::reset_barrier::ResetBarrier;
use super::stopwatch::Stopwatch;
use crate::protocol::ProbeConfig;
use crate::requested_modes::RequestedModes;

/// What C threads get by default. The driver's needs are unknown, and unused stack costs nothing.
const STACK_BYTES: usize = 8 << 20;

/// What the workers of one chip share.
#[derive(Default)]
pub struct ChipState {
    /// The first health poll has ended, with an answer or an error.
    pub polled: AtomicBool,
    /// The latest health poll said that the chip is gone.
    pub gone: AtomicBool,
    /// The chip's first description. It is set only after the agent has been sent it.
    pub device: OnceLock<Device>,
    /// A fault event has come, so the link should be read again soon.
    pub had_event: AtomicBool,
    /// When the chip last had an event, or a poll that was not clean.
    pub last_trouble: LastSeen,
    /// When the chip last had a process or load, or a reading could not rule that out.
    pub last_work: LastSeen,
    /// The fault codes of the latest poll. The readings worker asks the driver for their texts.
    pub codes: Mutex<Vec<FaultCode>>,
    /// The latest list of partitions that was reported.
    pub partitions: Mutex<Option<Result<Vec<Partition>, Error>>>,
    pub description_outdated: AtomicBool,
    pub controller_answer: LatestAnswer,
    pub barrier: ResetBarrier,
}

pub struct WorkerContext {
    pub driver: BackendKind,
    pub backend: Box<dyn Backend>,
    pub reporter: Reporter,
    pub stopwatch: Stopwatch,
    pace: Pace,
    pub listing: Listing,
    pub chips: BTreeMap<Slot, ChipState>,
    /// The outcome of subscribing to fault events. `None` until the first attempt has ended.
    pub subscription: Mutex<Option<Result<(), Error>>>,
    /// Set by the `TakeOver` command, which the agent sends after the first discovery.
    pub taken_over: OnceLock<()>,
    /// A newer probe serves most chips, and only that probe may set the driver's modes.
    pub retained: AtomicBool,
    /// Some address reaches another chip than it did, so no answer can be trusted any more.
    renumbered: AtomicBool,
    /// Its `rates` are those at the start. Schedules come from `live_timing`.
    pub timing: Timing,
    pub live_timing: LiveTiming,
    pub intervals: Intervals,
    pub check_boot: bool,
    pub sees_new_device_nodes: bool,
    pub modes: RequestedModes,
    started: Instant,
    discovery_changes: mpsc::Sender<()>,
}

impl WorkerContext {
    /// Lists the driver's chips. `discovery_changes` gets a message whenever [`Self::discovery`]
    /// may have changed.
    pub fn new(
        backend: Box<dyn Backend>,
        reporter: Reporter,
        config: &ProbeConfig,
        discovery_changes: mpsc::Sender<()>,
    ) -> Self {
        let listing = backend.list();
        Self {
            driver: config.driver,
            backend,
            reporter,
            stopwatch: Stopwatch::default(),
            pace: Pace::new(config.timing, listing.slots.len()),
            chips: listing.slots.iter().map(|slot| (*slot, ChipState::default())).collect(),
            listing,
            subscription: Mutex::default(),
            taken_over: OnceLock::new(),
            retained: AtomicBool::new(false),
            renumbered: AtomicBool::new(false),
            timing: config.timing,
            live_timing: LiveTiming::new(config.timing),
            intervals: config.timing.intervals(),
            check_boot: config.check_boot,
            sees_new_device_nodes: config.sees_new_device_nodes,
            modes: config.modes,
            started: Instant::now(),
            discovery_changes,
        }
    }

    /// Starts a thread that may call the driver.
    pub fn spawn(
        self: &Arc<Self>,
        name: String,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> io::Result<()> {
        let context = self.clone();
        thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(move || work(&context))?;
        Ok(())
    }

    fn subscription(&self) -> Option<Result<(), Error>> {
        self.subscription.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn has_events(&self) -> bool {
        matches!(self.subscription(), Some(Ok(())))
    }

    pub fn is_troubled(&self, slot: Slot) -> bool {
        self.chips[&slot].last_trouble.is_within(self.intervals.until_resting)
    }

    /// Whether the chip has had neither work nor trouble for a while.
    pub fn is_resting(&self, slot: Slot) -> bool {
        !self.is_troubled(slot)
            && !self.chips[&slot].last_work.is_within(self.intervals.until_resting)
    }

    /// Whether the probe has tried to subscribe to events, and has polled every chip once.
    pub fn first_round_done(&self) -> bool {
        self.subscription().is_some()
            && self.chips.values().all(|chip| chip.polled.load(Ordering::Acquire))
    }

    pub fn discovery(&self) -> Discovery {
        let mut discovery = Discovery {
            driver: self.driver,
            listing: self.listing.clone(),
            unlisted: self.backend.unlisted(),
            renumbered: self.is_renumbered(),
            no_events: self.subscription().and_then(Result::err),
            ..Discovery::default()
        };
        for (slot, chip) in &self.chips {
            if let Some(device) = chip.device.get() {
                discovery.described.push(device.id.clone());
            } else if let Some(sketch) = self.backend.sketch(*slot) {
                discovery.sketches.push(sketch);
            } else if chip.gone.load(Ordering::Relaxed) {
                discovery.listing.pending += 1;
            } else {
                discovery.unidentified += 1;
            }
        }
        discovery
    }

    /// Wakes the main thread, which reports the discovery if it has changed.
    pub fn discovery_changed(&self) {
        let _ = self.discovery_changes.send(());
    }

    pub fn id(&self, slot: Slot) -> Option<DeviceId> {
        match self.chips.get(&slot)?.device.get() {
            Some(device) => Some(device.id.clone()),
            None => self.backend.sketch(slot).map(|sketch| sketch.id),
        }
    }

    pub fn slot(&self, id: &DeviceId) -> Option<Slot> {
        self.chips.keys().copied().find(|slot| self.id(*slot).as_ref() == Some(id))
    }

    /// The next multiple of `period` since the probe started. It makes all workers wake together,
    /// which costs less than waking apart.
    pub fn next_tick(&self, period: Duration) -> Instant {
        let now = Instant::now();
        let into_period = now.duration_since(self.started).as_nanos() % period.as_nanos();
        now + period - Duration::from_nanos(into_period as u64)
    }

    pub fn wait_for_tick(&self, period: Duration) {
        thread::sleep(self.next_tick(period).saturating_duration_since(Instant::now()));
    }

    pub fn wait_for_next_poll(&self) {
        self.wait_for_tick(self.timing.poll_interval);
    }

    /// The workers for readings and partitions start with this. So a reading that crashes the
    /// driver cannot keep health from reaching the agent, and a new probe adds little load while
    /// the old one still serves.
    pub fn wait_for_takeover(&self) {
        self.taken_over.wait();
        // Let the agent register with kubelet before the burst of readings and tools.
        thread::sleep(self.intervals.takeover_pause);
    }

    /// Makes a call that no verdict waits for. While the driver is slow, health calls go first.
    pub fn low_priority_call<T>(&self, slot: Slot, call: impl FnOnce() -> T) -> T {
        self.chips[&slot].barrier.pass(|| self.pace.throttle(call))
    }

    /// Reads one group, and returns it with the time at which it was measured.
    pub fn sample(&self, slot: Slot, group: Group) -> (Sample, Uptime) {
        self.low_priority_call(slot, || {
            let started = Instant::now();
            let sample = self.stopwatch.time(group.name(), || self.backend.sample(slot, group));
            // This is the shortest call, and so the first to show that the driver has slowed down.
            if group == Group::Utilization && !sample.values.is_empty() {
                self.record_answer_time(slot, started);
            }
            (sample, Uptime(clock::uptime()))
        })
    }

    /// Call this after a call has succeeded. It tells the agent if the driver now counts as slow.
    pub fn record_answer_time(&self, slot: Slot, call_started: Instant) {
        if self.pace.record_answer(slot, call_started.elapsed()) {
            self.reporter.queue(&Observation::Slow(self.driver));
        }
    }

    pub fn is_renumbered(&self) -> bool {
        self.renumbered.load(Ordering::Relaxed)
    }

    /// The chip that a slot's address reaches now. If that is another chip, the probe stops
    /// polling and asks to be replaced.
    pub fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        let reached = self.backend.resolve(slot);
        let misdirected = match &reached {
            Ok(reached) => *reached != slot,
            Err(error) => error.kind == ErrorKind::Denied && self.id(slot).is_some(),
        };
        if misdirected && !self.renumbered.swap(true, Ordering::Relaxed) {
            for chip in self.chips.values() {
                chip.barrier.set_paused(true);
            }
            self.discovery_changed();
        }
        reached
    }
}
