//! Sets one chip's modes, and creates, destroys and lists its partitions. Apart from a reset,
//! nothing else changes a chip.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Instant, SystemTime};

use npu_agent_model::{MetricGroup, NUMBER_TAKEN, Observation, PartitionCommand, Rate};
use npu_hal::{DeviceId, Error, ErrorKind, Group, Slot};

use crate::child::context::WorkerContext;

/// Decides when a chip's partitions are listed, to find those that another program has changed.
struct ListingSchedule {
    /// The backend's `device_nodes_changed` just before the latest listing.
    nodes_changed: Option<SystemTime>,
    due: Instant,
}

impl ListingSchedule {
    /// A whole chip is listed seldom, unless a device node shows that it may have been split.
    /// Returns whether to list the chip now.
    fn start_if_due(&mut self, context: &WorkerContext, slot: Slot) -> bool {
        let nodes_changed =
            context.backend.device_nodes_changed().filter(|_| context.sees_new_device_nodes);
        let listed = context.chips[&slot].partitions.lock().unwrap_or_else(PoisonError::into_inner);
        let is_whole = matches!(&*listed, Some(Ok(partitions)) if partitions.is_empty());
        let same_nodes = nodes_changed.is_some() && nodes_changed == self.nodes_changed;
        if is_whole && same_nodes && Instant::now() < self.due {
            return false;
        }
        self.nodes_changed = nodes_changed;
        // The node may appear before the driver lists its partition, so the next listing is due too.
        self.due = if same_nodes {
            context.next_tick(context.intervals.whole_chip_listing)
        } else {
            Instant::now()
        };
        true
    }
}

pub fn run(context: &WorkerContext, slot: Slot, commands: &Receiver<PartitionCommand>) {
    context.wait_for_takeover();
    let device = context.chips[&slot].device.wait();
    let mut modes_set = !context.modes.changes_driver();
    let mut listings = ListingSchedule { nodes_changed: None, due: Instant::now() };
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
            Err(RecvTimeoutError::Timeout) => {
                listings.start_if_due(context, slot) && list(context, slot, &device.id, false)
            }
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
