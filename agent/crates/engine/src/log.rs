//! Logs the core's transitions and commands.
//!
//! Untrusted text goes into string fields, which both log formats escape.

use npu_agent_model::{
    Cause, Eviction, Impact, Lease, PartitionCommand, PodName, Reason, ResetCommand, TestOutcome,
    TestResult, Timing, Transition,
};
use npu_hal::DeviceId;
use tracing::{info, warn};

use crate::command_text::describe_outcome;
use crate::reader::IDLE;

pub fn transition(transition: &Transition, timing: &Timing) {
    match transition {
        Transition::DriverOpened { driver, version, chips } => {
            info!(version, chips, backend = driver.name(), "driver open");
        }
        Transition::DriverUnavailable { driver, why } => {
            warn!(why, backend = driver.name(), "driver unavailable; retrying");
        }
        Transition::ReopenNeeded { driver, reason } => {
            let why = reason.to_string();
            warn!(why, backend = driver.name(), "the driver will be opened afresh");
        }
        Transition::FaultEventsOff { driver, why } => {
            let why = why.to_string();
            info!(why, backend = driver.name(), "no fault events; faults are found by polling");
        }
        Transition::NodeIdle => info!("{IDLE}"),
        Transition::AttributionLost(why) => warn!(why, "cannot tell which pod holds which chip"),
        Transition::AttributionRestored => info!("pods are attributed to chips"),
        Transition::UnknownBoard(name) => {
            warn!(name, "unknown chip or board; offering it with no assumptions about its wiring");
        }
        Transition::LeaseTaken(taken) => lease(taken, "lease taken"),
        Transition::LeaseEnded(ended) => lease(ended, "lease ended"),
        Transition::VnpuListed { chip, vnpu } => {
            info!(chip = chip.0, vnpu = vnpu.partition.id.0, dynamic = vnpu.made, "vNPU listed");
        }
        Transition::VnpuGone { chip, vnpu } => {
            info!(chip = chip.0, vnpu = vnpu.partition.id.0, dynamic = vnpu.made, "vNPU gone");
        }
        Transition::VnpuProblem(why) => warn!(why, "problem"),
        // A pause and its end are each one line for the whole node.
        Transition::ReasonBegan { reason: Reason { cause: Cause::Paused, .. }, .. } => {}
        Transition::ReasonBegan { chip, reason, pods } => reason_began(chip, reason, pods),
        // The log has one line for a recovery, when the chip is offered again.
        Transition::ReasonEnded { .. } => {}
        Transition::VerdictChanged { chip, before } => {
            if chip.offered() && before.is_some_and(|before| !before.is_offered()) {
                info!(chip = chip.device.id.0, "chip offered");
            }
        }
        Transition::ResetEnded { chip, outcome } => {
            info!(chip = chip.0, outcome = <&str>::from(outcome), "reset over");
        }
        Transition::HoldEnded { chip, why } => {
            warn!(chip = chip.0, why, "no longer holding the chip's group for a reset");
        }
        Transition::TestEnded { chip, result } => test_ended(chip, result),
        Transition::TestDropped(chip) => {
            warn!(chip = chip.0, "acceptance-test is off, so the chip no longer waits for it");
        }
        Transition::Container(event) => crate::container_log::event(event),
        Transition::Paused(true) => info!("paused"),
        Transition::Paused(false) => info!("resumed"),
        Transition::DriverClosed(driver) => info!(backend = driver.name(), "driver closed"),
        Transition::CardChanged(change) => {
            let from = change.from.as_ref().map(|slot| &slot.0);
            let (chip, die_id, separated) = (&change.slot.0, &change.die_id, change.separated);
            let message = if from.is_some() { "chip moved" } else { "new chip" };
            info!(chip, die_id, from, separated, "{message}");
        }
        Transition::SeparationLifted { chip, code, by } => {
            warn!(
                chip = chip.0,
                code = code.to_string(),
                by = <&str>::from(by),
                "separation lifted"
            );
        }
        Transition::SeparatedChipAbsent { slot, die_id } => warn!(
            chip = slot.0,
            die_id, "a separated chip has left its slot, and stays separated if it returns"
        ),
        Transition::Evicted(Eviction { pod, uid, chip, code, for_reset, .. }) => {
            warn!(pod = pod.to_string(), uid, chip = chip.0, code, for_reset, "pod evicted");
        }
        Transition::WouldEvict(Eviction { pod, uid, chip, code, for_reset, .. }) => {
            let pod = pod.to_string();
            warn!(pod, uid, chip = chip.0, code, for_reset, "pod would be evicted");
        }
        Transition::EvictionHeld(Eviction { pod, uid, chip, code, .. }, hold) => {
            let (pod, why) = (pod.to_string(), hold.to_string());
            warn!(pod, uid, chip = chip.0, code, hold = hold.name(), why, "eviction held back");
        }
        Transition::EvictionCalledOff(Eviction { pod, uid, chip, code, .. }) => {
            info!(pod = pod.to_string(), uid, chip = chip.0, code, "eviction called off");
        }
        Transition::OperatorActed(outcome) => {
            info!(outcome = describe_outcome(outcome, timing), "operator's command");
        }
    }
}

pub fn reset_command(command: &ResetCommand) {
    let ResetCommand { target, group, channel } = command;
    warn!(chip = target.0, chips = group.len(), ?channel, "resetting");
}

pub fn partition_command(command: &PartitionCommand) {
    match command {
        PartitionCommand::Create { chip, number, template } => {
            info!(chip = chip.0, number, template, "making a vNPU");
        }
        PartitionCommand::Destroy { chip, number } => {
            info!(chip = chip.0, number, "destroying a vNPU");
        }
    }
}

fn test_ended(chip: &DeviceId, result: &TestResult) {
    let (chip, outcome, why) = (&chip.0, result.outcome.name(), &result.summary);
    let seconds = result.duration.as_secs();
    if result.outcome == TestOutcome::Passed {
        info!(chip, outcome, seconds, "acceptance test over");
    } else {
        warn!(chip, outcome, seconds, why, output = &*result.output, "acceptance test over");
    }
}

fn lease(lease: &Lease, message: &str) {
    let parts = lease.items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    info!(owner = lease.owner.to_string(), parts, "{message}");
}

fn reason_began(chip: &DeviceId, reason: &Reason, pods: &[PodName]) {
    let (chip, kind, meaning) = (&chip.0, reason.cause.kind(), reason.cause.detailed());
    let (code, level) = reason.cause.coded().unzip();
    let fault_level = level.map(|level| level.name());
    let pods: Vec<_> = pods.iter().map(ToString::to_string).collect();
    let pod = (!pods.is_empty()).then(|| pods.join(","));
    if reason.impact == Impact::Report {
        info!(chip, kind, code, fault_level, meaning, pod, "chip reports a problem");
    } else {
        warn!(chip, kind, code, fault_level, meaning, pod, "chip withheld");
    }
}
