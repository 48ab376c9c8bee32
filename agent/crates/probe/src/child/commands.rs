//! Reads the agent's commands, and passes each slow one to the thread that executes it. So a
//! command for one chip never waits for another chip's partitions or reset.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use npu_agent_model::PartitionCommand;
use npu_hal::{DeviceId, Slot};

use super::context::WorkerContext;
use super::workers::{partitions, reset};
use crate::protocol::{DriverCommand, unknown_outcome};

/// The queues of the threads that execute commands.
struct Queues {
    resets: mpsc::Sender<reset::Job>,
    partitions: BTreeMap<Slot, mpsc::Sender<PartitionCommand>>,
}

/// Starts those threads, and one that reads commands from `socket`.
pub fn start(
    context: &Arc<WorkerContext>,
    socket: impl BufRead + Send + 'static,
) -> io::Result<()> {
    let (resets, jobs) = mpsc::channel();
    context.spawn("resets".to_owned(), |context| reset::run(context, jobs))?;
    let mut queues = Queues { resets, partitions: BTreeMap::new() };
    for &slot in context.chips.keys() {
        let (queue, commands) = mpsc::channel();
        let name = format!("partitions-{}", slot.0);
        context.spawn(name, move |context| partitions::run(context, slot, &commands))?;
        queues.partitions.insert(slot, queue);
    }
    context.spawn("orders".to_owned(), move |context| {
        for line in socket.lines().map_while(Result::ok) {
            let Ok(command) = serde_json::from_str(&line) else { break };
            execute(context, &queues, command);
        }
    })
}

fn execute(context: &WorkerContext, queues: &Queues, command: DriverCommand) {
    match command {
        DriverCommand::TakeOver => {
            let _ = context.taken_over.set(());
        }
        DriverCommand::SetRates(rates) => context.live_timing.set_rates(*rates),
        DriverCommand::ServeOnly(ids) => serve_only(context, &ids),
        DriverCommand::Reset(command) => {
            let _ = queues.resets.send(reset::Job::Reset(command));
        }
        DriverCommand::Rescan(chips) => {
            let _ = queues.resets.send(reset::Job::Rescan(chips));
        }
        DriverCommand::Partition(command) => queue_partition_command(context, queues, command),
    }
}

fn serve_only(context: &WorkerContext, ids: &BTreeSet<DeviceId>) {
    context.retained.store(true, Ordering::Relaxed);
    for (slot, chip) in &context.chips {
        let served = context.id(*slot).is_some_and(|id| ids.contains(&id));
        chip.barrier.set_paused(!served || context.is_renumbered());
    }
}

fn queue_partition_command(context: &WorkerContext, queues: &Queues, command: PartitionCommand) {
    if let Some(slot) = context.slot(command.chip())
        && context.chips[&slot].device.get().is_some()
        && queues.partitions[&slot].send(command.clone()).is_ok()
    {
        return;
    }
    for observation in unknown_outcome(command, "the driver cannot split that chip now") {
        context.reporter.send(&observation);
    }
}
