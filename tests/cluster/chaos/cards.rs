//! Changes cards as `docs/maintenance.md` says: drain, pause, power off, change, boot and resume.
//!
//! A separation and a failed test must follow the card, and a cordon must stay with the slot. A card
//! that is new in its slot must pass the acceptance test before it is offered.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::admin::has_reason;
use super::checker::Checker;
use super::expected::Restriction;
use super::pauses::{self, PausedBy};
use super::run::Run;
use super::testbed::CHIPS;
use super::{failures, late_chips, plan, settle};

/// A separated card changes slots with any other card, and a third is replaced by a new one.
pub fn swap_and_replace(run: &Run, checker: &mut Checker, random: &mut Rng) {
    let separated = random.choice(run.expected().chips_with(Restriction::Separation)).unwrap();
    let mut others = Vec::from_iter((0..CHIPS).filter(|chip| *chip != separated));
    random.shuffle(&mut others);
    let (partner, replaced) = (others[0], others[1]);
    let paused_by = if random.bool() { PausedBy::Command } else { PausedBy::Label };
    let detail = format!("swap {separated} and {partner}, replace {replaced}, {paused_by:?}");
    run.step("ChangeCards", &detail);

    for job in checker.jobs.all.values_mut() {
        job.may_end = true;
    }
    settle::until_views_agree(run, checker);
    pauses::pause(run, paused_by);
    // With kubelet stopped first, nothing starts the agent again.
    run.bed.node.control("stop-kubelet", &[]);
    failures::kill(run, "run");

    let (one, other) = (take_out(run, separated), take_out(run, partner));
    take_out(run, replaced);
    run.bed.machine.swap(separated, partner).unwrap();
    run.bed.machine.replace(replaced, false).unwrap();
    put_in(run, partner, one);
    put_in(run, separated, other);
    put_in(run, replaced, Card::default());

    let plan = plan::boot(random, paused_by);
    failures::inject_all(run, checker, plan, random);
    // The agent can show a card's separation only once it has read the card's id.
    for (slot, card) in [(partner, one), (separated, other)] {
        if card.is_separated {
            run.wait_for(&format!("the separation to follow its card to slot {slot}"), || {
                checker.look();
                run.bed.status().filter(|status| has_reason(status, slot, "separation"))
            });
            run.expected().restrict(slot, Restriction::Separation);
        }
    }
    settle::until_views_agree(run, checker);
}

/// What a card takes with it.
#[derive(Clone, Copy, Default)]
struct Card {
    is_separated: bool,
    fails_test: bool,
}

fn take_out(run: &Run, slot: u32) -> Card {
    let mut expected = run.expected();
    Card {
        is_separated: expected.lift(slot, Restriction::Separation),
        fails_test: expected.lift(slot, Restriction::FailsTest),
    }
}

fn put_in(run: &Run, slot: u32, card: Card) {
    run.bed.set_failing(slot, card.fails_test);
    let mut expected = run.expected();
    expected.restrict(slot, Restriction::NeedsTest);
    if card.fails_test {
        expected.restrict(slot, Restriction::FailsTest);
    }
    if card.is_separated {
        expected.may_be_faulty.insert(slot);
    }
}

/// The pause must outlast the boot. One chip is not ready yet when the node resumes.
pub fn boot(run: &Run, paused_by: PausedBy, late: u32, length: Duration) {
    run.bed.reboot_machine();
    late_chips::make_unready(run, late);
    run.bed.node.control("start-kubelet", &[]);
    run.wait_for("the agent after the boot", || run.bed.status());
    sleep(length / 2);
    pauses::resume(run, paused_by);
    late_chips::make_ready_once_missed(run, late, length / 2);
}
