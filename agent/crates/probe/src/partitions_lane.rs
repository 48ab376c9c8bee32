//! All that changes one chip short of a reset: its modes, and its partitions, which are also watched.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use npu_hal::{DeviceId, Error, ErrorKind, Group, Slot};

use super::lanes::Lanes;
use npu_agent_model::{MetricGroup, NUMBER_TAKEN, Observation, PartitionCommand, Rate};

const POLLS_PER_LISTING: u32 = 5;

pub fn run(lanes: &Lanes, slot: Slot, orders: &Receiver<PartitionCommand>) {
    lanes.wait_for_service();
    let lane = &lanes.chips[&slot];
    let device = lane.device.wait();
    let mut prepared = !lanes.wanted.changes_driver();
    loop {
        prepared = prepared || prepare(lanes, slot, &device.id);
        if prepared && device.partition_numbers.is_empty() {
            return;
        }
        let due = lanes.next_tick(lanes.timing.poll_interval * POLLS_PER_LISTING);
        let order = match orders.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(order) => Some(order),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let done = order.map(|order| (carry_out(lanes, slot, &order), order));
        let changed = list(lanes, slot, &device.id, done.is_some());
        if let Some((outcome, order)) = done {
            lanes.reporter.send(&Observation::PartitionDone(order, outcome));
        }
        // Or a new partition would have no readings for a minute.
        if changed && lanes.timing.rates.of(MetricGroup::Vnpu) != Rate::Off {
            let sample = lanes.sample(slot, Group::Partitions);
            lanes.reporter.send(&Observation::Sample(device.id.clone(), Group::Partitions, sample));
        }
    }
}

/// Reports the chip's partitions if they have changed, and in any case if the agent `awaits` them.
/// Returns whether they have changed.
pub fn list(lanes: &Lanes, slot: Slot, id: &DeviceId, awaits: bool) -> bool {
    let lane = &lanes.chips[&slot];
    let ask = || lanes.backend.partitions(slot);
    let now = if awaits { lane.gate.pass(ask) } else { lanes.read(slot, ask) };
    let before = lane.listed.lock().unwrap_or_else(PoisonError::into_inner).replace(now.clone());
    let changed = before.as_ref() != Some(&now);
    if changed || awaits {
        lanes.reporter.send(&Observation::Partitions(id.clone(), now));
    }
    changed
}

fn carry_out(lanes: &Lanes, slot: Slot, order: &PartitionCommand) -> Result<(), Error> {
    let (backend, stopwatch) = (&lanes.backend, &lanes.stopwatch);
    lanes.chips[&slot].gate.pass(|| match order {
        PartitionCommand::Create { number, template, .. } => {
            // The agent's listing is seconds old, and it would take this one for its own.
            if backend.partitions(slot).is_ok_and(|all| all.iter().any(|it| it.number == *number)) {
                return Err(Error::new(ErrorKind::Failed, NUMBER_TAKEN, "it is in use"));
            }
            stopwatch.time("make_partition", || backend.make_partition(slot, *number, template))
        }
        PartitionCommand::Destroy { number, .. } => {
            stopwatch.time("destroy_partition", || backend.destroy_partition(slot, *number))
        }
    })
}

fn prepare(lanes: &Lanes, slot: Slot, id: &DeviceId) -> bool {
    let lane = &lanes.chips[&slot];
    let is_ours = || !lanes.retained.load(Ordering::Relaxed);
    let Some(outcome) = lane.gate.pass(|| is_ours().then(|| lanes.backend.prepare(slot))) else {
        return false;
    };
    let why = outcome.as_ref().err().map(ToString::to_string);
    lanes.reporter.send(&Observation::Unprepared(id.clone(), why));
    // Its description holds its modes.
    lane.outdated.store(outcome.is_ok(), Ordering::Relaxed);
    outcome.is_ok()
}
