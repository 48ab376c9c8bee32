//! Executes resets and rescans, one at a time.

use std::cmp::Reverse;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use npu_agent_model::{Observation, ResetCommand, ResetReport};
use npu_hal::{Device, DeviceId, Group};

use crate::child::context::WorkerContext;

/// How long a chip's calls in flight may delay its reset.
const CALLS_IN_FLIGHT_WAIT: Duration = Duration::from_secs(1);

pub enum Job {
    Reset(ResetCommand),
    Rescan(Vec<Device>),
}

/// Why the driver was not asked to reset anything.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the driver does not list {0}")]
    NotListed(DeviceId),
    #[error("the address of {0} cannot be confirmed")]
    AddressUnconfirmed(DeviceId),
    #[error("{0} is not surely free of processes")]
    MayHaveProcesses(DeviceId),
}

pub fn run(context: &WorkerContext, jobs: Receiver<Job>) {
    for job in jobs {
        match job {
            Job::Reset(command) => {
                let report = reset(context, &command)
                    .unwrap_or_else(|refusal| ResetReport::Refused(refusal.to_string()));
                context.reporter.send(&Observation::Reset(report));
            }
            Job::Rescan(chips) => rescan(context, chips),
        }
    }
}

fn rescan(context: &WorkerContext, mut chips: Vec<Device>) {
    // The library rescans a card's second die before its first.
    chips.sort_by_key(|chip| Reverse(chip.physical));
    for chip in chips {
        let outcome = context.backend.rescan(&chip);
        context.reporter.send(&Observation::Rescanned(chip.id, outcome));
    }
}

fn reset(context: &WorkerContext, command: &ResetCommand) -> Result<ResetReport, Refusal> {
    let slot_of = |id: &DeviceId| context.slot(id).ok_or_else(|| Refusal::NotListed(id.clone()));
    let slots = command.group.iter().map(slot_of).collect::<Result<Vec<_>, _>>()?;
    let _closed_barriers: Vec<_> =
        slots.iter().map(|slot| context.chips[slot].barrier.close(CALLS_IN_FLIGHT_WAIT)).collect();
    // The core decided on facts that are seconds old, and a process on the host can start using a
    // chip without an allocation. So each chip is checked again.
    for (id, &slot) in command.group.iter().zip(&slots) {
        if context.resolve(slot) != Ok(slot) {
            return Err(Refusal::AddressUnconfirmed(id.clone()));
        }
        let processes = context.backend.sample(slot, Group::Processes).processes;
        if processes.is_none_or(|processes| !processes.is_empty()) {
            return Err(Refusal::MayHaveProcesses(id.clone()));
        }
    }
    match context.backend.reset(slot_of(&command.target)?, command.channel) {
        Ok(()) => Ok(ResetReport::Issued),
        Err(error) => Ok(ResetReport::Failed(error.to_string())),
    }
}
