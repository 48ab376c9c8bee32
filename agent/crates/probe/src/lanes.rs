//! The threads that call the driver. Each chip has one each for health, readings, processes, links
//! and partitions, with one call in flight in each, so a call that never returns costs only its lane.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use npu_hal::{
    Backend, Device, DeviceId, Error, ErrorKind, FaultCode, Group, Listing, Partition, Sample, Slot,
};

use super::gate::ResetBarrier;
use super::pace::Pace;
use super::reporter::Reporter;
use super::stopwatch::Stopwatch;
use super::{
    ProbeConfig, RequestedModes, controller_lane, events_lane, health_lane, links_lane, processes_lane,
    readings_lane,
};
use npu_agent_model::{BackendKind, Observation, Discovery, Timing};

/// What C threads get by default. The driver's needs are unknown, and unused stack costs nothing.
const STACK_BYTES: usize = 8 << 20;
/// Routine reports wait for this part of a poll.
const GATHERINGS_PER_POLL: u32 = 40;

type LaneWork = fn(&Lanes, Slot);

#[derive(Default)]
pub struct Worker {
    pub tried: AtomicBool,
    pub gone: AtomicBool,
    /// As first described. It is set only once the agent has been told.
    pub device: OnceLock<Device>,
    /// An event has come, so the link is worth another look.
    pub stirred: AtomicBool,
    /// As last polled, for the readings lane to find words for.
    pub codes: Mutex<Vec<FaultCode>>,
    /// As last reported.
    pub listed: Mutex<Option<Result<Vec<Partition>, Error>>>,
    /// Its description may have changed.
    pub outdated: AtomicBool,
    pub controller: controller_lane::Latest,
    pub gate: ResetBarrier,
}

pub struct Lanes {
    pub backend: Box<dyn Backend>,
    pub reporter: Reporter,
    pub stopwatch: Stopwatch,
    pace: Pace,
    driver: BackendKind,
    listing: Listing,
    pub chips: BTreeMap<Slot, Worker>,
    /// Absent until it has been tried.
    pub subscription: Mutex<Option<Result<(), Error>>>,
    /// Set when the agent has had the first roster, and this probe has taken over.
    pub in_service: OnceLock<()>,
    /// A successor serves most chips, and the driver's modes are its business.
    pub retained: AtomicBool,
    /// Some address reaches another chip than it did, so no answer can be trusted any more.
    renumbered: AtomicBool,
    pub timing: Timing,
    pub check_boot: bool,
    pub wanted: RequestedModes,
    started: Instant,
    /// Told when the roster may have changed.
    pub progress: mpsc::Sender<()>,
}

impl Lanes {
    pub fn start(
        backend: Box<dyn Backend>,
        reporter: Reporter,
        assignment: &ProbeConfig,
        progress: mpsc::Sender<()>,
    ) -> io::Result<Arc<Self>> {
        let listing = backend.list();
        let lanes = Arc::new(Self {
            chips: listing.slots.iter().map(|slot| (*slot, Worker::default())).collect(),
            pace: Pace::new(assignment.timing, listing.slots.len()),
            driver: assignment.driver,
            subscription: Mutex::default(),
            in_service: OnceLock::new(),
            retained: AtomicBool::new(false),
            renumbered: AtomicBool::new(false),
            started: Instant::now(),
            backend,
            reporter,
            stopwatch: Stopwatch::default(),
            listing,
            timing: assignment.timing,
            check_boot: assignment.check_boot,
            wanted: assignment.wanted,
            progress,
        });
        lanes.spawn("events".to_owned(), events_lane::run)?;
        lanes.spawn("reports".to_owned(), |lanes| {
            lanes.reporter.collect(lanes.timing.poll_interval / GATHERINGS_PER_POLL)
        })?;
        let mut kinds: Vec<(&str, LaneWork)> = vec![
            ("health", health_lane::run),
            ("readings", readings_lane::run),
            ("processes", processes_lane::run),
            ("links", links_lane::run),
        ];
        if lanes.backend.health_needs_controller() {
            kinds.push(("controller", controller_lane::run));
        }
        for (name, work) in kinds {
            for &slot in &lanes.listing.slots {
                lanes.spawn(format!("{name}-{}", slot.0), move |lanes| work(lanes, slot))?;
            }
        }
        Ok(lanes)
    }

    pub fn spawn(
        self: &Arc<Self>,
        name: String,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> io::Result<()> {
        let lanes = self.clone();
        thread::Builder::new()
            .name(name)
            .stack_size(STACK_BYTES)
            .spawn(move || work(&lanes))
            .map(drop)
    }

    fn subscription(&self) -> Option<Result<(), Error>> {
        self.subscription.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn all_tried(&self) -> bool {
        self.subscription().is_some()
            && self.chips.values().all(|it| it.tried.load(Ordering::Acquire))
    }

    pub fn roster(&self) -> Discovery {
        let mut roster = Discovery {
            listing: self.listing.clone(),
            unlisted: self.backend.unlisted(),
            renumbered: self.is_renumbered(),
            no_events: self.subscription().and_then(Result::err),
            ..Discovery::default()
        };
        for (slot, lane) in &self.chips {
            match lane.device.get() {
                Some(device) => roster.described.push(device.id.clone()),
                None => match self.backend.sketch(*slot) {
                    Some(sketch) => roster.sketches.push(sketch),
                    None if lane.gone.load(Ordering::Relaxed) => roster.listing.pending += 1,
                    None => roster.unidentified += 1,
                },
            }
        }
        roster
    }

    pub fn id(&self, slot: Slot) -> Option<DeviceId> {
        let described = self.chips.get(&slot)?.device.get().map(|device| device.id.clone());
        described.or_else(|| self.backend.sketch(slot).map(|sketch| sketch.id))
    }

    pub fn slot(&self, id: &DeviceId) -> Option<Slot> {
        self.chips.keys().copied().find(|slot| self.id(*slot).as_ref() == Some(id))
    }

    /// The next multiple of `period`. All lanes wake together, which costs less than apart.
    pub fn next_tick(&self, period: Duration) -> Instant {
        let into_period = self.started.elapsed().as_nanos() % period.as_nanos();
        Instant::now() + period - Duration::from_nanos(into_period as u64)
    }

    /// All but health waits for this. So a reading that crashes the driver cannot keep health from
    /// the agent, and a successor adds little load until it takes over.
    pub fn wait_for_service(&self) {
        self.in_service.wait();
        // Registering with kubelet comes before a burst of readings and tools.
        thread::sleep(self.timing.poll_interval / 20);
    }

    /// Makes a call on which no verdict waits.
    pub fn read<T>(&self, slot: Slot, call: impl FnOnce() -> T) -> T {
        self.chips[&slot].gate.pass(|| self.pace.after_health(call))
    }

    pub fn sample(&self, slot: Slot, group: Group) -> Sample {
        self.read(slot, || {
            let started = Instant::now();
            let sample = self.stopwatch.time(group.name(), || self.backend.sample(slot, group));
            // It is the shortest call, and so the first to show that the driver has slowed down.
            if group == Group::Utilization && !sample.values.is_empty() {
                self.note_answer(slot, started);
            }
            sample
        })
    }

    /// Tells the agent if the time that a call took to succeed shows the driver to be slow.
    pub fn note_answer(&self, slot: Slot, asked: Instant) {
        if self.pace.answered(slot, asked.elapsed()) {
            self.reporter.post(&Observation::Slow(self.driver));
        }
    }

    pub fn is_renumbered(&self) -> bool {
        self.renumbered.load(Ordering::Relaxed)
    }

    /// The chip that a slot's address reaches now. If it is another, the probe stops polling and
    /// asks for a successor.
    pub fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        let reached = self.backend.resolve(slot);
        let misdirected = match &reached {
            Ok(reached) => *reached != slot,
            Err(error) => error.kind == ErrorKind::Denied && self.id(slot).is_some(),
        };
        if misdirected && !self.renumbered.swap(true, Ordering::Relaxed) {
            self.chips.values().for_each(|lane| lane.gate.set_paused(true));
            let _ = self.progress.send(());
        }
        reached
    }

    pub fn wait_for_next_poll(&self) {
        thread::sleep(
            self.next_tick(self.timing.poll_interval).saturating_duration_since(Instant::now()),
        );
    }
}
