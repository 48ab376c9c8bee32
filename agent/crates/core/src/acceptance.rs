//! Passes values between the acceptance tests and the other parts.

use npu_agent_model::{CommandError, CommandOutcome, Observation, Timestamp};
use npu_agent_remediation::{ChipFacts, NodeFacts, TestSubject};
use npu_hal::{DeviceId, Group};

use crate::parts::Parts;
use crate::publish::chip_view;

/// Call this after remediation has advanced, so that a reset which begins now stops a test now.
pub fn advance(parts: &mut Parts, facts: &NodeFacts, now: Timestamp) {
    let mut reset = parts.remediation.active_reset().map(|reset| reset.group).unwrap_or_default();
    // Until the probe has answered, it may still refuse the reset.
    reset.retain(|id| !parts.remediation.progress(&[id]).in_flight);
    parts.acceptance.note_needs(facts, &reset, now);

    let withheld = facts.chips.iter().filter(|(id, _)| parts.acceptance.withholds(id));
    let subjects = withheld.map(|(id, chip)| (id.clone(), subject(parts, chip, facts, now)));
    let subjects = subjects.collect();
    parts.acceptance.advance(facts, &subjects, now);
}

fn subject(parts: &Parts, chip: &ChipFacts, facts: &NodeFacts, now: Timestamp) -> TestSubject {
    let driver = parts.inventory.drivers().get(&chip.device.backend);
    let ids_are_current = driver.is_some_and(|driver| !driver.discovery.renumbered);
    TestSubject {
        reasons: chip_view(parts, chip, facts, &parts.health.alarm_views(), now.at).reasons,
        logical: chip.device.logical.filter(|_| ids_are_current),
    }
}

/// Takes a test's processes out of the driver's list, so that they count neither as stray nor as a
/// hung job. The runner reports any process on the chip that is not the test's.
pub fn hide_test_processes(parts: &Parts, observation: &mut Observation, now: Timestamp) {
    if let Observation::Sample(id, Group::Processes, sample, _) = observation
        && parts.acceptance.owns_processes(id, now.at)
        && let Some(processes) = &mut sample.processes
    {
        processes.clear();
    }
}

/// Executes the `test` command.
pub fn request(
    parts: &mut Parts,
    chip: DeviceId,
    now: Timestamp,
) -> Result<CommandOutcome, CommandError> {
    let facts = parts.facts(now);
    let Some(target) = facts.chips.get(&chip) else { return Err(CommandError::NoChips) };
    let subject = subject(parts, target, &facts, now);
    match parts.acceptance.request(target, &subject, &facts, now) {
        Ok(()) => Ok(CommandOutcome::TestScheduled { chip }),
        Err(why) => Err(CommandError::CannotTest { chip, why }),
    }
}
