//! Restarts, missed decisions, and chips that move or cannot be told apart.

use npu_agent_model::{Degradation, Impact};

use super::*;

#[test]
fn a_restart_continues_what_goes_on_and_ends_what_has_gone() {
    let mut bench = Bench::new(2);
    bench.run_pods(0, &["job"]).raise(0, HARMFUL, Level::Separate).raise(1, 7, Level::Restart);
    bench.decide().write().wait(59 * SECOND).restart();
    // Kubelet is asked only after the chips are published.
    bench.run_pods(0, &[]).clear(1).decide().write().restart().decide();
    bench.run_pods(0, &["job"]).decide().write();
    assert_eq!(bench.descriptions("D0", kind::POD), ["team/job; ongoing"]);
    let fault = "a meaning; SeparateNPU; pod team/job; ongoing";
    assert_eq!(bench.descriptions("D0", kind::REASON), [fault]);
    assert_eq!(bench.descriptions("D1", kind::REASON), ["a meaning; RestartNPU; for at most 1m"]);
    assert_eq!(bench.entries("D0", kind::SLOT).len(), 1);

    bench.raise(1, 7, Level::Restart).decide().write();
    assert_eq!(bench.entries("D1", kind::REASON).len(), 2, "that is a new fault");
}

#[test]
fn missed_decisions_are_admitted_and_leave_nothing_open() {
    let mut bench = Bench::new(1);
    bench.raise(0, HARMFUL, Level::Separate).decide().wait(SECOND).clear(0);
    bench.tracker.note_gap(bench.now);
    bench.decide().write();
    assert_eq!(bench.entries("D0", kind::GAP).len(), 1);
    assert!(bench.entries("D0", kind::REASON)[0].end_unseen);
}

#[test]
fn a_history_follows_its_chip_and_outlasts_its_removal() {
    let mut bench = Bench::new(2);
    bench.raise(0, HARMFUL, Level::Separate).decide().write().restart();
    bench.clear(0).set_die(0, Some("D1")).set_die(1, Some("D0")).raise(1, HARMFUL, Level::Separate);
    bench.decide().write().restart().clear(1).set_die(1, Some("new")).decide().write();
    let left = bench.stored("D0");
    assert!(!left.present && left.entries.iter().all(|entry| !entry.ongoing));
    assert_eq!(bench.entries("D0", kind::REASON).len(), 1);
    assert_eq!(bench.entries("new", kind::REASON), []);

    bench.restart().set_die(0, Some("D0")).decide().set_die(0, Some("D1")).decide();
    bench.set_die(0, Some("D0")).decide().write();
    let names: Vec<_> =
        bench.entries("D0", kind::SLOT).into_iter().flat_map(|it| it.name).collect();
    assert_eq!(names, ["first-seen", "moved", "left", "moved", "left", "returned"]);
}

fn reason(bench: &Bench, cause: Cause) -> Reason {
    let (since, end_condition) = (bench.now, EndCondition::Clears);
    Reason { cause, impact: Impact::Withhold, since, end_condition }
}

#[test]
fn swapped_chips_that_are_described_one_by_one_have_only_moved() {
    let mut bench = Bench::new(2);
    bench.raise(0, HARMFUL, Level::Separate).decide().write().restart().decide();
    let unchecked = vec![reason(&bench, Cause::Unchecked)];
    let fault = std::mem::take(&mut bench.snapshot.chips[0].reasons);
    bench.snapshot.chips[1].reasons = unchecked;
    bench.set_die(0, Some("D1")).set_die(1, None).decide().write().decide().write();
    bench.snapshot.chips[1].reasons = fault;
    bench.set_die(1, Some("D0")).decide().write();
    let expected = ["first seen, as Ascend910-0", "moved from Ascend910-0 to Ascend910-1"];
    assert_eq!(bench.descriptions("D0", kind::SLOT), expected);
    assert_eq!(bench.descriptions("D0", kind::REASON), ["a meaning; SeparateNPU; ongoing"]);
}

#[test]
fn a_moved_chip_that_is_listed_late_is_not_seen_first_again() {
    let mut bench = Bench::new(2);
    bench.decide().write().restart();
    bench.snapshot.chips[1].reasons = vec![reason(&bench, Cause::Missing)];
    bench.set_die(0, Some("D1")).set_die(1, None).decide().write();
    bench.clear(1).set_die(1, Some("D0")).decide().write();
    let names: Vec<_> = bench.stored("D0").entries.into_iter().flat_map(|it| it.name).collect();
    assert_eq!(names, ["first-seen", "left", "moved"]);
}

#[test]
fn a_vacated_slot_gets_a_history_if_its_chip_answers_without_a_die_id() {
    let mut bench = Bench::new(2);
    bench.decide();
    bench.snapshot.chips[1].reasons = vec![reason(&bench, Cause::Unchecked)];
    bench.set_die(0, Some("D1")).set_die(1, None).decide();
    bench.clear(1).raise(1, HARMFUL, Level::Separate).decide().write();
    assert!(!bench.stored("D0").present);
    bench.set_die(1, Some("new")).decide().write();
    assert_eq!(bench.entries("new", kind::REASON).len(), 1);
}

#[test]
fn a_replaced_card_keeps_its_own_serial_number_and_model() {
    let mut bench = Bench::new(1);
    let identity = &mut bench.device(0).identity;
    (identity.serial_number, identity.name) = (Some("old".to_owned()), "910B3".to_owned());
    bench.decide().write().restart();
    // The new card's serial number is read before its die id.
    let identity = &mut bench.device(0).identity;
    (identity.serial_number, identity.name) = (Some("new".to_owned()), String::new());
    bench.decide().write().set_die(0, Some("D9")).decide().write();
    let (old, new) = (bench.stored("D0").chip, bench.stored("D9").chip);
    assert_eq!((old.serial_number.unwrap(), old.model), ("old".to_owned(), "910B3".to_owned()));
    assert_eq!(new.serial_number.unwrap(), "new");
}

#[test]
fn the_latest_note_and_count_of_retired_pages_are_on_disk() {
    let mut bench = Bench::new(1);
    for text in ["first", "second"] {
        let causes = [
            Cause::Cordon { note: Some(text.to_owned()) },
            Cause::Degraded { sign: Degradation::MemoryWorn, evidence: text.to_owned() },
        ];
        bench.snapshot.chips[0].reasons = causes.map(|cause| reason(&bench, cause)).into();
        bench.decide().write();
    }
    assert_eq!(bench.descriptions("D0", kind::REASON), ["second; ongoing"; 2]);
}

#[test]
fn no_chip_has_left_while_its_driver_is_being_opened() {
    let mut bench = Bench::new(1);
    bench.raise(0, HARMFUL, Level::Separate).decide().write().restart().snapshot.chips.clear();
    let open = bench.snapshot.drivers.insert(BackendKind::Ascend, DriverView::default()).unwrap();
    assert!(bench.decide().write().stored("D0").present);
    bench.snapshot.drivers.insert(BackendKind::Ascend, open);
    assert!(!bench.decide().write().stored("D0").present);
}

#[test]
fn what_happened_before_the_die_id_was_known_goes_to_the_chip() {
    let mut bench = Bench::new(1);
    bench.set_die(0, None).raise(0, HARMFUL, Level::Separate).decide().write();
    bench.set_die(0, Some("D0")).decide().write();
    bench.restart().set_die(0, None).decide().write();
    assert_eq!(bench.descriptions("D0", kind::REASON), ["a meaning; SeparateNPU; ongoing"]);
    assert_eq!(bench.entries("D0", kind::SLOT).len(), 1);
    assert_eq!(bench.directory().sizes().unwrap().len(), 1);
}

#[test]
fn equal_and_hostile_die_ids_get_files_of_their_own_within_the_directory() {
    let long = "é".repeat(5000);
    let ids = ["same", "same", "../../state.json", "__/__/state.json", "/\0\n\x1b[2J", &long];
    let mut bench = Bench::new(ids.len());
    for (chip, id) in ids.iter().enumerate() {
        bench.set_die(chip, Some(id));
    }
    bench.decide().write().restart().decide().write();
    assert_eq!(bench.directory().sizes().unwrap().len(), ids.len());
    assert_eq!(fs::read_dir(bench.dir.path()).unwrap().count(), 1);
    assert_eq!(bench.stored(ids[4]).chip.die_id.unwrap(), "/   [2J");
    assert_eq!(bench.stored(&long).entries.len(), 1);
}

#[test]
fn a_version_is_noted_when_it_changes_and_not_when_it_cannot_be_read() {
    let mut bench = Bench::new(1);
    for version in [Some("7.1"), None, Some("7.1"), Some("7.5")] {
        bench.device(0).identity.firmware_version = version.map(str::to_owned);
        bench.decide().write().restart();
    }
    let expected = ["firmware 7.1", "firmware changed from 7.1 to 7.5"];
    assert_eq!(bench.descriptions("D0", kind::VERSIONS), expected);
}

#[test]
fn after_any_course_of_events_the_ongoing_entries_are_what_the_chips_have() {
    for seed in 0..12 {
        let (mut random, mut bench) = (fastrand::Rng::with_seed(seed), Bench::new(3));
        for _ in 0..120 {
            let chip = random.usize(..3);
            let die_id = format!("D{}", random.u8(..5));
            match random.u8(..10) {
                0 => bench.restart(),
                1 => bench.write(),
                2 => bench.set_die(chip, random.bool().then_some(&die_id)),
                3 => bench.clear(chip),
                4 => bench.run_pods(chip, &["a", "b"][..random.usize(..3)]),
                5 => bench.wait(SECOND * random.u32(..2000)),
                _ => bench.raise(chip, random.u64(..4), Level::Restart),
            };
            bench.decide();
        }
        bench.write();
        for name in bench.directory().sizes().unwrap().keys() {
            let mut expected = std::collections::BTreeSet::new();
            let is_its = |chip: &&ChipView| bench.tracker.files[&chip.device.id] == *name;
            if let Some(chip) = bench.snapshot.chips.iter().find(is_its) {
                expected.extend(chip.reasons.iter().map(|reason| reason.cause.coded().unwrap().0));
                expected.extend(chip.holders.iter().map(ToString::to_string));
            }
            let entries = bench.parse(&bench.directory().read([name]).unwrap()).entries;
            let ongoing = entries.into_iter().filter(|entry| entry.ongoing);
            let mut found: Vec<_> = ongoing.map(|it| it.code.unwrap_or(it.pods.concat())).collect();
            found.sort();
            assert_eq!(found, Vec::from_iter(expected), "seed {seed}, {name}");
        }
    }
}
