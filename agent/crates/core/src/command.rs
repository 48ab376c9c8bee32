//! Executes an operator's command.

use npu_agent_health::ChipHealth;
use npu_agent_model::{
    Action, Cause, CommandError, CommandOutcome, Impact, MAX_NOTE_CHARACTERS, Reason,
    ReleaseEffect, ResetBlocker, ResetBlockers, Timestamp, is_called,
};
use npu_hal::DeviceId;

use crate::acceptance;
use crate::inventory::{Inventory, display_order};
use crate::parts::Parts;
use crate::publish::chip_view;

pub fn execute(
    parts: &mut Parts,
    name: &str,
    action: Action,
    now: Timestamp,
) -> Result<CommandOutcome, CommandError> {
    let chip = find_chip(&parts.inventory, name.trim())?;
    match action {
        Action::Cordon { note } => cordon(parts, chip, note, now),
        Action::Uncordon => {
            let lifted = parts.health.chip_mut(&chip).is_some_and(ChipHealth::uncordon);
            let effect =
                if lifted { ReleaseEffect::Uncordoned } else { ReleaseEffect::WasNotCordoned };
            Ok(released(parts, chip, effect, now))
        }
        Action::Release => Ok(release(parts, chip, now)),
        Action::Test => acceptance::request(parts, chip, now),
        Action::Reset => {
            let mut facts = parts.facts(now);
            parts.list_obstacles(&mut facts, now.at);
            let started = match facts.chips.get(&chip) {
                Some(target) => parts.remediation.request_reset(target, &facts, now),
                None => Err(ResetBlockers(vec![ResetBlocker::UnknownGroup])),
            };
            match started {
                Ok(group_size) => Ok(CommandOutcome::ResetScheduled { chip, group_size }),
                Err(blockers) => Err(CommandError::CannotReset { chip, blockers }),
            }
        }
    }
}

fn find_chip(inventory: &Inventory, name: &str) -> Result<DeviceId, CommandError> {
    let mut devices: Vec<_> = inventory.devices().values().collect();
    devices.sort_by_key(|device| display_order(device));
    let named: Vec<_> =
        devices.iter().filter(|device| is_called(device, name, inventory.primary())).collect();
    let known = devices.iter().map(|device| device.id.clone()).collect();
    match named[..] {
        [device] => Ok(device.id.clone()),
        [] if devices.is_empty() => Err(CommandError::NoChips),
        [] => Err(CommandError::UnknownChip { name: name.to_owned(), known }),
        _ => Err(CommandError::AmbiguousChip { name: name.to_owned(), known }),
    }
}

fn cordon(
    parts: &mut Parts,
    chip: DeviceId,
    note: Option<String>,
    now: Timestamp,
) -> Result<CommandOutcome, CommandError> {
    if note.as_ref().is_some_and(|note| note.chars().count() > MAX_NOTE_CHARACTERS) {
        return Err(CommandError::NoteTooLong);
    }
    if let Some(health) = parts.health.chip_mut(&chip) {
        health.cordon(note, now);
    }
    let running = parts.allocations.users(&chip).map(|users| users.pods()).unwrap_or_default();
    Ok(CommandOutcome::Cordoned { chip, running })
}

fn release(parts: &mut Parts, chip: DeviceId, now: Timestamp) -> CommandOutcome {
    parts.allocations.release_from_other_mode(&chip);
    let missing = parts.health.chip(&chip).is_some_and(ChipHealth::is_missing);
    if missing && !parts.remediation.is_in_reset(&chip) {
        // This reports any separation that goes with the record.
        parts.release(&chip);
        parts.transitions.extend(parts.health.take_transitions());
        let change = parts.inventory.forget(&chip);
        parts.change_inventory(&[change], now);
        return CommandOutcome::Forgotten { chip };
    }
    let mut lifted: Vec<_> =
        reasons(parts, &chip, now).into_iter().map(|reason| reason.cause).collect();
    lifted.retain(|cause| cause.properties().releasable);
    let was_separated = lifted.iter().any(|cause| matches!(cause, Cause::Escalation { .. }));
    parts.release(&chip);
    parts.remediation.stop_awaiting_boot(&chip);
    // A chip that was separated is the one that most needs its test, so that takes a second release.
    let effect = if was_separated && parts.acceptance.withholds(&chip) {
        ReleaseEffect::ReleasedToTest
    } else if lifted.iter().any(Cause::is_about_test) {
        parts.acceptance.waive(&chip);
        ReleaseEffect::TestWaived
    } else if lifted.is_empty() {
        ReleaseEffect::WasNotSeparated
    } else {
        ReleaseEffect::Released
    };
    released(parts, chip, effect, now)
}

fn released(
    parts: &Parts,
    chip: DeviceId,
    effect: ReleaseEffect,
    now: Timestamp,
) -> CommandOutcome {
    let withholding =
        reasons(parts, &chip, now).into_iter().find(|reason| reason.impact > Impact::Report);
    CommandOutcome::Released {
        chip,
        effect,
        still_withheld: withholding.map(|reason| reason.cause),
    }
}

fn reasons(parts: &Parts, id: &DeviceId, now: Timestamp) -> Vec<Reason> {
    let facts = parts.facts(now);
    let Some(chip) = facts.chips.get(id) else { return Vec::new() };
    chip_view(parts, chip, &facts, &parts.health.alarm_views(), now.at).reasons
}
