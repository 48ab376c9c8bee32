//! Sets one chip's modes, and creates, destroys and lists its partitions. Apart from a reset,
//! nothing else changes a chip.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use npu_agent_model::{MetricGroup, NUMBER_TAKEN, Observation, PartitionCommand, Rate};
use npu_hal::{DeviceId, Error, ErrorKind, Group, Slot};

use crate::child::context::WorkerContext;

pub fn run(context: &WorkerContext, slot: Slot, commands: &Receiver<PartitionCommand>) {
    context.wait_for_takeover();
    let device = context.chips[&slot].device.wait();
    let mut modes_set = !context.modes.changes_driver();
    loop {
        if !modes_set {
            modes_set = set_modes(context, slot, &device.id);
        }
        if modes_set && device.partition_numbers.is_empty() {
            return;
        }
        let due = context.next_tick(context.intervals.vnpu_listing);
        let changed = match commands.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(command) => {
                let outcome = execute(context, slot, &command);
                let changed = list(context, slot, &device.id, true);
                context.reporter.send(&Observation::PartitionDone(command, outcome));
                changed
            }
            Err(RecvTimeoutError::Timeout) => list(context, slot, &device.id, false),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        // Without this, a new partition would have no readings for a minute.
        if changed && context.live_timing.get().rates.of(MetricGroup::Vnpu) != Rate::Off {
            let (sample, measured) = context.sample(slot, Group::Partitions);
            let id = device.id.clone();
            context.reporter.send(&Observation::Sample(id, Group::Partitions, sample, measured));
        }
    }
}

/// Lists the chip's partitions, and returns whether they have changed. They are reported if they
/// have, or if the agent is waiting for them (`awaited`).
pub fn list(context: &WorkerContext, slot: Slot, id: &DeviceId, awaited: bool) -> bool {
    let chip = &context.chips[&slot];
    let call = || context.backend.partitions(slot);
    let current =
        if awaited { chip.barrier.pass(call) } else { context.low_priority_call(slot, call) };
    let previous =
        chip.partitions.lock().unwrap_or_else(PoisonError::into_inner).replace(current.clone());
    let changed = previous.as_ref() != Some(&current);
    if changed || awaited {
        context.reporter.send(&Observation::Partitions(id.clone(), current));
    }
    changed
}

fn execute(context: &WorkerContext, slot: Slot, command: &PartitionCommand) -> Result<(), Error> {
    let WorkerContext { backend, stopwatch, .. } = context;
    context.chips[&slot].barrier.pass(|| match command {
        PartitionCommand::Create { number, template, .. } => {
            // The agent's list is seconds old. If someone else has created a partition with this
            // number since then, the agent would mistake it for its own.
            if let Ok(existing) = backend.partitions(slot)
                && existing.iter().any(|partition| partition.number == *number)
            {
                return Err(Error::new(ErrorKind::Failed, NUMBER_TAKEN, "it is in use"));
            }
            stopwatch.time("make_partition", || backend.make_partition(slot, *number, template))
        }
        PartitionCommand::Destroy { number, .. } => {
            stopwatch.time("destroy_partition", || backend.destroy_partition(slot, *number))
        }
    })
}

/// Puts the chip in the requested modes, and returns whether that worked.
fn set_modes(context: &WorkerContext, slot: Slot, id: &DeviceId) -> bool {
    let chip = &context.chips[&slot];
    let outcome = chip.barrier.pass(|| {
        let retained = context.retained.load(Ordering::Relaxed);
        if retained { None } else { Some(context.backend.prepare(slot)) }
    });
    let Some(outcome) = outcome else { return false };
    let why = outcome.as_ref().err().map(ToString::to_string);
    context.reporter.send(&Observation::Unprepared(id.clone(), why));
    // A chip's description includes its modes.
    chip.description_outdated.store(outcome.is_ok(), Ordering::Relaxed);
    outcome.is_ok()
}
