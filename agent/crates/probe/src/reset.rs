//! Carrying out a reset, in the probe.

use std::cmp::Reverse;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use npu_hal::{Device, Group};

use super::lanes::Lanes;
use npu_agent_model::{Observation, ResetCommand, ResetReport};

/// How long a chip's calls in flight may delay its reset.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Job {
    Reset(ResetCommand),
    Rescan(Vec<Device>),
}

pub fn execute(lanes: &Lanes, jobs: Receiver<Job>) {
    for job in jobs {
        match job {
            Job::Reset(order) => {
                let report = reset(lanes, &order).unwrap_or_else(ResetReport::Refused);
                lanes.reporter.send(&Observation::Reset(report));
            }
            Job::Rescan(chips) => rescan(lanes, chips),
        }
    }
}

fn rescan(lanes: &Lanes, mut chips: Vec<Device>) {
    // The library rescans a card's second die before its first.
    chips.sort_by_key(|chip| Reverse(chip.physical));
    for chip in chips {
        let outcome = lanes.backend.rescan(&chip);
        lanes.reporter.send(&Observation::Rescanned(chip.id, outcome));
    }
}

fn reset(lanes: &Lanes, order: &ResetCommand) -> Result<ResetReport, String> {
    let slot = |id| lanes.slot(id).ok_or_else(|| format!("the driver does not list {id}"));
    let group = order.group.iter().map(slot).collect::<Result<Vec<_>, _>>()?;
    let _exclusive: Vec<_> =
        group.iter().map(|slot| lanes.chips[slot].gate.close(PATIENCE)).collect();
    // The core's word is seconds old, and a process started on the host needs no allocation.
    for (id, slot) in order.group.iter().zip(&group) {
        if lanes.resolve(*slot) != Ok(*slot) {
            return Err(format!("the address of {id} cannot be confirmed"));
        }
        if lanes.backend.sample(*slot, Group::Processes).processes.is_none_or(|all| !all.is_empty())
        {
            return Err(format!("{id} is not surely free of processes"));
        }
    }
    let issued = lanes.backend.reset(slot(&order.target)?, order.channel);
    Ok(issued.map_or_else(|error| ResetReport::Failed(error.to_string()), |()| ResetReport::Issued))
}
