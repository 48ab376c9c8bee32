//! The threads that call the driver. Each chip has one each for health, readings, links and
//! partitions, with one call in flight in each, so a call that never returns costs only its lane.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use npu_hal::{Backend, Device, DeviceId, Error, FaultCode, Listing, Partition, Slot};

use super::gate::Gate;
use super::reporter::Reporter;
use super::stopwatch::Stopwatch;
use super::{Assignment, Wanted, health_lane, links_lane, readings_lane};
use crate::core::{Observation, Roster, Timing};

/// What C threads get by default. The driver's needs are unknown, and unused stack costs nothing.
const STACK_BYTES: usize = 8 << 20;
/// Events beyond this are dropped, and polling finds their faults.
const EVENT_QUEUE: usize = 1024;
/// Routine reports wait for this part of a poll.
const GATHERINGS_PER_POLL: u32 = 40;

#[derive(Default)]
pub struct Lane {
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
    pub gate: Gate,
}

pub struct Lanes {
    pub backend: Box<dyn Backend>,
    pub reporter: Reporter,
    pub stopwatch: Stopwatch,
    listing: Listing,
    pub chips: BTreeMap<Slot, Lane>,
    /// The subscription's error, once it has been tried.
    subscription: OnceLock<Option<String>>,
    /// Readings wait for this, so that one that crashes the driver cannot keep health from the agent.
    pub roster_sent: OnceLock<()>,
    pub timing: Timing,
    pub check_boot: bool,
    pub wanted: Wanted,
    started: Instant,
    /// Told when the roster may have changed.
    pub progress: mpsc::Sender<()>,
}

impl Lanes {
    pub fn start(
        backend: Box<dyn Backend>,
        reporter: Reporter,
        assignment: &Assignment,
        progress: mpsc::Sender<()>,
    ) -> io::Result<Arc<Self>> {
        let listing = backend.list();
        let lanes = Arc::new(Self {
            chips: listing.slots.iter().map(|slot| (*slot, Lane::default())).collect(),
            subscription: OnceLock::new(),
            roster_sent: OnceLock::new(),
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
        lanes.spawn("events".to_owned(), Self::forward_events)?;
        lanes.spawn("reports".to_owned(), |lanes| {
            lanes.reporter.collect(lanes.timing.poll_interval / GATHERINGS_PER_POLL)
        })?;
        for &slot in &lanes.listing.slots {
            lanes
                .spawn(format!("health-{}", slot.0), move |lanes| health_lane::run(lanes, slot))?;
            lanes.spawn(format!("readings-{}", slot.0), move |lanes| {
                readings_lane::run(lanes, slot)
            })?;
            lanes.spawn(format!("links-{}", slot.0), move |lanes| links_lane::run(lanes, slot))?;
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

    pub fn all_tried(&self) -> bool {
        self.subscription.get().is_some()
            && self.chips.values().all(|it| it.tried.load(Ordering::Acquire))
    }

    pub fn roster(&self) -> Roster {
        let no_events = self.subscription.get().cloned().flatten();
        let mut roster = Roster { listing: self.listing.clone(), no_events, ..Roster::default() };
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

    fn forward_events(&self) {
        let (queue, events) = mpsc::sync_channel(EVENT_QUEUE);
        let subscribed = self
            .backend
            .subscribe(Box::new(move |slot, event| drop(queue.try_send((slot, event)))));
        let _ = self.subscription.set(subscribed.err().map(|error| error.to_string()));
        let _ = self.progress.send(());
        for (slot, event) in events {
            if let Some(id) = self.id(slot) {
                self.chips[&slot].stirred.store(true, Ordering::Relaxed);
                self.reporter.send(&Observation::Event(id, event));
            }
        }
    }

    pub fn wait_for_next_poll(&self) {
        thread::sleep(
            self.next_tick(self.timing.poll_interval).saturating_duration_since(Instant::now()),
        );
    }
}
