//! The driver's fault events, for all chips.

use std::collections::BTreeMap;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, SyncSender};
use std::thread::sleep;

use npu_agent_engine::Backoff;
use npu_agent_model::Observation;
use npu_hal::{ErrorKind, FaultEvent, Slot};

use crate::child::context::WorkerContext;

/// Events beyond this are dropped, and polling finds their faults.
const MAX_QUEUED_EVENTS: usize = 1024;

pub fn run(context: &WorkerContext) {
    let (queue, events) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
    subscribe(context, queue);
    while let Ok(first) = events.recv() {
        let mut batch = vec![first];
        batch.extend(events.try_iter().take(MAX_QUEUED_EVENTS));
        // A chip can come and go between two polls, so an address is confirmed after its event has
        // arrived. One call serves all of a chip's events in the batch. A call for each event would
        // let a storm on one chip fill the queue, and delay the other chips' faults.
        let mut confirmed = BTreeMap::new();
        for (slot, event) in batch {
            let reached = *confirmed.entry(slot).or_insert_with(|| context.resolve(slot).ok());
            report(context, reached, event);
        }
    }
}

/// An event whose chip is not known is dropped, because it might end a job on a healthy chip. Every
/// chip's codes are then read at the next poll.
fn report(context: &WorkerContext, slot: Option<Slot>, event: FaultEvent) {
    if let Some(slot) = slot
        && let Some(id) = context.id(slot)
    {
        context.chips[&slot].had_event.store(true, Ordering::Relaxed);
        context.chips[&slot].last_trouble.mark();
        context.reporter.send(&Observation::Event(id, event));
    } else {
        for chip in context.chips.values() {
            chip.last_trouble.mark();
        }
    }
}

/// Tries until it works, unless the driver has no events.
fn subscribe(context: &WorkerContext, queue: SyncSender<(Slot, FaultEvent)>) {
    let intervals = &context.intervals;
    let mut backoff = Backoff::new(intervals.driver_retry_first, intervals.driver_retry_longest);
    loop {
        let queue = queue.clone();
        let outcome = context.backend.subscribe(Box::new(move |slot, event| {
            let _ = queue.try_send((slot, event));
        }));
        let retry = outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Unsupported);
        let mut recorded = context.subscription.lock().unwrap_or_else(PoisonError::into_inner);
        // The first error is kept. A later one may only say that the driver allows one attempt.
        if recorded.is_none() || outcome.is_ok() {
            *recorded = Some(outcome);
            context.discovery_changed();
        }
        drop(recorded);
        if !retry {
            return;
        }
        sleep(backoff.next_delay());
    }
}
