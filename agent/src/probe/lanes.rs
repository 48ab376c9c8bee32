//! The threads that call the driver. Each chip has one for health and one for readings, with one
//! call in flight in each, so a call that never returns costs its lane and nothing else.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};
use npu_hal::{Backend, Device, DeviceId, Health, Listing, Slot};

use crate::core::{Observation, Roster, Timing};

/// What C threads get by default. The driver's needs are unknown, and unused stack costs nothing.
const STACK_BYTES: usize = 8 << 20;
/// Events beyond this are dropped, and polling finds their faults.
const EVENT_QUEUE: usize = 1024;
const POLLS_PER_DESCRIPTION: u32 = 60;

pub struct Reporter(Mutex<UnixStream>);

impl Reporter {
    pub fn new(socket: UnixStream) -> Self {
        Self(Mutex::new(socket))
    }

    pub fn send(&self, observation: &Observation) {
        let sent = serde_json::to_vec(observation).map_err(io::Error::from).and_then(|mut line| {
            line.push(b'\n');
            self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&line)
        });
        if sent.is_err() {
            // Not `exit`, which would run the driver's destructors while its calls are in flight.
            let _ = signal::raise(Signal::SIGKILL);
        }
    }
}

#[derive(Default)]
struct Lane {
    tried: AtomicBool,
    gone: AtomicBool,
    /// As first described. It is set only once the agent has been told.
    device: OnceLock<Device>,
}

pub struct Lanes {
    pub backend: Box<dyn Backend>,
    pub reporter: Reporter,
    listing: Listing,
    chips: BTreeMap<Slot, Lane>,
    /// The subscription's error, once it has been tried.
    subscription: OnceLock<Option<String>>,
    /// Readings wait for this, so that one that crashes the driver cannot keep health from the agent.
    pub roster_sent: OnceLock<()>,
    timing: Timing,
    started: Instant,
    /// Told when the roster may have changed.
    progress: mpsc::Sender<()>,
}

impl Lanes {
    pub fn start(
        backend: Box<dyn Backend>,
        reporter: Reporter,
        timing: Timing,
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
            listing,
            timing,
            progress,
        });
        lanes.spawn("events".to_owned(), Self::forward_events)?;
        for &slot in &lanes.listing.slots {
            lanes.spawn(format!("health-{}", slot.0), move |lanes| lanes.poll_health(slot))?;
            lanes.spawn(format!("readings-{}", slot.0), move |lanes| lanes.take_readings(slot))?;
        }
        Ok(lanes)
    }

    fn spawn(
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

    fn id(&self, slot: Slot) -> Option<DeviceId> {
        let described = self.chips.get(&slot)?.device.get().map(|device| device.id.clone());
        described.or_else(|| self.backend.sketch(slot).map(|sketch| sketch.id))
    }

    /// The next multiple of `period`. All lanes wake together, which costs less than apart.
    fn next_tick(&self, period: Duration) -> Instant {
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
                self.reporter.send(&Observation::Event(id, event));
            }
        }
    }

    fn poll_health(&self, slot: Slot) {
        let lane = &self.chips[&slot];
        loop {
            let description = lane.device.get().is_none().then(|| self.backend.describe(slot));
            let health = self.backend.health(slot);
            lane.gone.store(health == Ok(Health::Gone), Ordering::Relaxed);
            match description {
                None => self.report_health(slot, health),
                Some(Ok(device)) => {
                    self.reporter.send(&Observation::Described(Box::new(device.clone())));
                    self.reporter.send(&Observation::Health(device.id.clone(), health));
                    let _ = lane.device.set(device);
                    let _ = self.progress.send(());
                }
                // A chip that cannot say what it is must not be offered on a guess.
                Some(Err(error)) => {
                    self.report_health(
                        slot,
                        health.and_then(|it| if it == Health::Gone { Ok(it) } else { Err(error) }),
                    );
                }
            }
            if !lane.tried.swap(true, Ordering::Release) {
                let _ = self.progress.send(());
            }
            sleep_until(self.next_tick(self.timing.poll_interval));
        }
    }

    fn report_health(&self, slot: Slot, health: Result<Health, npu_hal::Error>) {
        if let Some(id) = self.id(slot) {
            self.reporter.send(&Observation::Health(id, health));
        }
    }

    fn take_readings(&self, slot: Slot) {
        self.roster_sent.wait();
        let mut device = self.chips[&slot].device.wait().clone();
        let mut groups =
            self.timing.schedule().map(|(group, period)| (group, period, self.started));
        let description_period = self.timing.poll_interval * POLLS_PER_DESCRIPTION;
        let mut description_due = self.started;
        loop {
            for (group, period, due) in groups.iter_mut().filter(|(.., due)| *due <= Instant::now())
            {
                let sample = self.backend.sample(slot, *group);
                self.reporter.send(&Observation::Sample(device.id.clone(), *group, sample));
                *due = self.next_tick(*period);
            }
            if description_due <= Instant::now() {
                description_due = self.next_tick(description_period);
                if let Some(changed) = self.backend.describe(slot).ok().filter(|now| *now != device)
                {
                    self.reporter.send(&Observation::Described(Box::new(changed.clone())));
                    device = changed;
                }
            }
            sleep_until(groups.iter().map(|(.., due)| *due).fold(description_due, Instant::min));
        }
    }
}

fn sleep_until(deadline: Instant) {
    thread::sleep(deadline.saturating_duration_since(Instant::now()));
}
