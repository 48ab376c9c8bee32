//! Chips that are not ready when the driver is opened, so that it does not list them.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use super::admin::has_reason;
use super::expected::Restriction;
use super::failures::kill;
use super::plan::Restarts;
use super::run::Run;

/// The driver is opened afresh while the chip is not ready: by a new agent, or else by a new probe.
pub fn start_without(run: &Run, chip: u32, restarts: Restarts, length: Duration) {
    // The old probe can still find the chip lost, which makes it faulty.
    run.expected().note_fault(chip);
    make_unready(run, chip);
    match restarts {
        Restarts::Allowed => kill(run, "run"),
        // An old probe that lived on would go on addressing the chip.
        Restarts::Never => run.bed.kill_all("probe"),
    }
    make_ready_once_missed(run, chip, length);
}

/// Unlike a change of the chip's presence, this is not undone by a reset.
pub fn make_unready(run: &Run, chip: u32) {
    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    run.bed.machine.update_chip(chip, |chip| chip.not_ready_until = Some(tomorrow)).unwrap();
}

/// The agent must report the chip as missing, and later find it with no help.
pub fn make_ready_once_missed(run: &Run, chip: u32, length: Duration) {
    let is_missing = || run.bed.status().map(|status| has_reason(&status, chip, "missing"));
    run.wait_for(&format!("chip {chip} to be missing"), || is_missing().filter(|missing| *missing));
    run.expected().restrict(chip, Restriction::Missing);
    sleep(length);
    run.expected().lift(chip, Restriction::Missing);
    run.bed.machine.update_chip(chip, |chip| chip.not_ready_until = None).unwrap();
    run.wait_for(&format!("chip {chip} to be found"), || is_missing().filter(|missing| !missing));
}
