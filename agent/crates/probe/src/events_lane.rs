//! The driver's fault events, for all chips.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, SyncSender};
use std::thread::sleep;

use npu_hal::{ErrorKind, FaultEvent, Slot};

use super::lanes::Lanes;
use npu_agent_engine::Backoff;
use npu_agent_model::Observation;

/// Events beyond this are dropped, and polling finds their faults.
const QUEUE: usize = 1024;

pub fn run(lanes: &Lanes) {
    let (queue, events) = mpsc::sync_channel(QUEUE);
    subscribe(lanes, queue);
    for (slot, event) in events {
        // A chip can come and go between two polls, so each event's id is confirmed. One that
        // cannot be is dropped: it might end a job on a healthy chip.
        if let Ok(slot) = lanes.resolve(slot)
            && let Some(id) = lanes.id(slot)
        {
            lanes.chips[&slot].stirred.store(true, Ordering::Relaxed);
            lanes.reporter.send(&Observation::Event(id, event));
        }
    }
}

/// Tries until it works, unless the driver has no events.
fn subscribe(lanes: &Lanes, queue: SyncSender<(Slot, FaultEvent)>) {
    let poll = lanes.timing.poll_interval;
    let mut backoff = Backoff::new(poll * 2, poll * 60);
    loop {
        let queue = queue.clone();
        let outcome = lanes.backend.subscribe(Box::new(move |slot, event| {
            let _ = queue.try_send((slot, event));
        }));
        let retry = outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Unsupported);
        let mut known = lanes.subscription.lock().unwrap_or_else(PoisonError::into_inner);
        // A later error may only say that the one attempt has been used.
        if known.is_none() || outcome.is_ok() {
            *known = Some(outcome);
            let _ = lanes.progress.send(());
        }
        drop(known);
        if !retry {
            return;
        }
        sleep(backoff.next_delay());
    }
}
