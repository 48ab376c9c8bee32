//! Acceptance tests. Chips 0 and 1 are one reset group, and so are chips 2 and 3.

use npu_hal::LogicalId;

use super::holding::{emptying, grant};
use super::repair::why_unrepaired;
use super::*;

const NO_REASONS: [&str; 0] = [];

fn with_test(change: impl FnOnce(&mut Policy)) -> Bench {
    let mut bench = Bench::with(4, change);
    for (number, chip) in (0..).zip(&mut bench.chips) {
        chip.device.logical = Some(LogicalId(number));
        chip.device.identity.uuid = Some(format!("die-{number}"));
    }
    bench.core.parts.recovery.has_acceptance_test = true;
    bench.restart();
    bench
}

/// Chip 0 has had a fault, and its test is running.
fn under_test() -> Bench {
    let mut bench = with_test(|_| {});
    assert_eq!(bench.blip(0, RESTART).tested_chip(), Some(0));
    bench
}

impl Bench {
    fn test_order(&mut self) -> Option<TestOrder> {
        self.decide().snapshot.test.clone()
    }

    fn tested_chip(&mut self) -> Option<u32> {
        self.test_order().map(|order| order.physical.0)
    }

    fn is_stopping_test(&mut self) -> bool {
        self.test_order().is_some_and(|order| order.stop)
    }

    pub(super) fn test_exits(&mut self, status: i32) -> &mut Self {
        let (end, output) = (ProgramEnd::Exited(status), "output".to_owned());
        self.input(Input::Test(TestReport::Ended { end, output }))
    }

    fn seconds_to_test(&mut self, limit: u32) -> Option<u32> {
        (1..=limit).find(|_| self.run(1).test_order().is_some())
    }

    fn last_test(&mut self, chip: usize) -> Arc<TestResult> {
        self.view(chip).tests.unwrap().last.unwrap()
    }

    fn first_reason(&mut self, chip: usize) -> String {
        self.view(chip).reasons[0].cause.to_string()
    }

    fn release_effect(&mut self, chip: usize) -> ReleaseEffect {
        match self.act(chip, Action::Release) {
            Ok(CommandOutcome::Released { effect, .. }) => effect,
            other => panic!("{other:?}"),
        }
    }

    fn restart_with_test(&mut self, on: bool) -> &mut Self {
        self.core.parts.recovery.has_acceptance_test = on;
        self.restart()
    }
}

#[test]
fn a_pass_counts_once_the_chip_has_been_polled_again() {
    let mut bench = under_test();
    assert_eq!(bench.run(100).kinds(0), ["testing"]);
    assert_eq!(bench.impact(), Some(Impact::Withhold));
    assert_eq!(bench.test_exits(0).tick().wait(2000).kinds(0), ["testing"]);
    assert_eq!(bench.tick().kinds(0), NO_REASONS);
    assert_eq!(bench.reboot().seconds_to_test(200), None);
    assert_eq!(bench.last_test(0).outcome, TestOutcome::Passed);
}

#[test]
fn what_never_made_work_leave_needs_no_test() {
    let histories: [fn(&mut Bench); 7] = [
        |bench| _ = bench.reboot(),
        |bench| _ = bench.blip(0, HARMLESS).blip(0, PRE_SEPARATE),
        |bench| assert_eq!(bench.wait(20_000).kinds(0), ["no-answer"]),
        |bench| _ = bench.health(Ok(Health::Gone)).decide(),
        |bench| {
            bench.act(0, Action::Cordon { note: None }).unwrap();
            bench.run(5).act(0, Action::Uncordon).unwrap();
        },
        |bench| {
            for paused in [true, false] {
                let edit = OperatorEdit::Paused(PauseSource::Command, paused);
                bench.input(Input::Operator(edit)).wait(60_000);
            }
        },
        |bench| _ = bench.restart_with_test(false).blip(0, RESTART).restart_with_test(true),
    ];
    for (index, history) in histories.into_iter().enumerate() {
        let mut bench = with_test(|_| {});
        history(&mut bench);
        assert_eq!(bench.seconds_to_test(100), None, "{index}");
        assert!(bench.chip().offered(), "{index}");
    }
}

#[test]
fn a_failure_is_lifted_only_by_an_operator_even_with_the_setting_off() {
    let mut bench = under_test();
    assert_eq!(bench.test_exits(1).kinds(0), ["test-failed"]);
    assert_eq!(bench.blip(0, RESTART).reboot().seconds_to_test(200), None);
    bench.act(0, Action::Test).unwrap();
    assert!(bench.seconds_to_test(5).is_some());
    assert_eq!(bench.test_exits(2).run(5).kinds(0), ["test-failed"]);

    bench.blip(1, RESTART).restart_with_test(false);
    assert_eq!((bench.kinds(0), bench.kinds(1)), (vec!["test-failed"], vec![]));
    assert_eq!(bench.release_effect(0), ReleaseEffect::TestWaived);
    assert!(bench.chip().offered());
}

#[test]
fn inconclusive_tests_are_repeated_ever_more_rarely_and_a_restart_counts_as_one() {
    let mut bench = under_test();
    assert_eq!(bench.test_exits(2).seconds_to_test(100), Some(60));
    assert_eq!(bench.reboot().kinds(0), ["untested"]);
    assert_eq!(bench.seconds_to_test(300), Some(240));
    assert!(!bench.run(1799).is_stopping_test());
    assert!(bench.run(1).is_stopping_test());
    assert_eq!(bench.test_exits(0).seconds_to_test(1000), Some(960));
    assert!(bench.last_test(0).summary.contains("acceptance-timeout (30m)"));
}

#[test]
fn a_fault_voids_a_pass_and_does_not_make_the_chip_a_repeat_offender() {
    for after_exit in [false, true] {
        let mut bench = under_test();
        for attempt in 0..3 {
            if after_exit {
                bench.test_exits(0).wait(1000);
            }
            bench.chips[0].codes = vec![RESTART];
            assert_eq!(bench.tick().is_stopping_test(), !after_exit);
            bench.chips[0].codes.clear();
            assert_eq!(bench.test_exits(0).run(10).kinds(0), ["untested"]);
            assert_eq!(bench.last_test(0).outcome, TestOutcome::Inconclusive);
            if attempt == 0 {
                assert!(bench.seconds_to_test(1000) > Some(45));
            } else {
                bench.act(0, Action::Test).unwrap();
                assert!(bench.seconds_to_test(5).is_some());
            }
        }
        assert_eq!(
            bench.on_disk.chips[0].record.repeat_faults.counts[&FaultCode(RESTART)].len(),
            1
        );
    }
}

#[test]
fn after_faults_in_two_tests_a_chip_gets_no_third_and_its_group_is_not_emptied_for_it() {
    let mut bench = under_test();
    bench.chips[0].codes = vec![RESTART];
    bench.run(5).chips[0].codes.clear();
    assert!(bench.test_exits(2).seconds_to_test(100).is_some());

    bench.core.parts.recovery.reset_when_busy = ResetWhenBusy::Hold;
    grant(&mut bench).change_policy(|policy| policy.hot_reset = true);
    (bench.chips[0].codes, bench.chips[1].pod) = (vec![RESTART], Some("job".into()));
    assert_eq!(emptying(&bench.tick().test_exits(2).run(60).view(1)), None);
    assert!(why_unrepaired(&mut bench).ends_with("faults during its acceptance test"));

    bench.chips[0].codes.clear();
    assert_eq!(bench.run(10).restart().seconds_to_test(400), None);
    assert!(bench.first_reason(0).contains("only `npu-agent test` starts another"));
    bench.act(0, Action::Test).unwrap();
    assert!(bench.seconds_to_test(5).is_some());
    assert!(bench.test_exits(0).run(5).chip().offered());
    assert_eq!(bench.on_disk.chips[0].record.tests.tests_with_faults, 0);
}

#[test]
fn a_test_waits_for_an_idle_chip_and_says_for_what() {
    type Change = fn(&mut Bench);
    let cases: [(Change, &str); 5] = [
        (|bench| bench.chips[0].pod = Some("job".into()), "it is held by pod default/job"),
        (|bench| bench.chips[0].pids = Some(vec![7]), "it runs process 7"),
        (|bench| bench.chips[0].pids = None, "it has no current list of processes"),
        (|bench| _ = bench.input(Input::Pods(PodFacts::Admitted(None))), "has not named"),
        (
            |bench| {
                let vnpus = Ok(vec![npu_hal::Partition::default()]);
                bench.observe(Observation::Partitions(device(0).id, vnpus));
            },
            "it has the vNPU",
        ),
    ];
    for (change, why) in cases {
        let mut bench = with_test(|_| {});
        change(&mut bench);
        assert_eq!(bench.blip(0, RESTART).seconds_to_test(30), None, "{why}");
        assert!(bench.first_reason(0).contains(why), "{}", bench.first_reason(0));
        assert_eq!((bench.chip().must_leave(), bench.chip().release), (false, None));
        let refusal = bench.act(0, Action::Test).unwrap_err();
        assert!(
            matches!(refusal, CommandError::CannotTest { why: said, .. } if said.contains(why))
        );
    }
}

#[test]
fn a_pod_that_appears_on_the_chip_stops_its_test() {
    let mut bench = under_test();
    assert!(!bench.input(Input::Holders(Err("kubelet is down".into()))).is_stopping_test());
    bench.chips[0].pod = Some("job".into());
    assert!(bench.tick().is_stopping_test());
}

#[test]
fn a_cordoned_chip_is_tested_only_on_request() {
    let mut bench = with_test(|_| {});
    bench.act(0, Action::Cordon { note: None }).unwrap();
    assert_eq!(bench.blip(0, RESTART).seconds_to_test(100), None);
    bench.act(0, Action::Test).unwrap();
    assert!(bench.seconds_to_test(5).is_some());
    assert_eq!(bench.test_exits(0).run(2).kinds(0), ["cordon"]);
}

#[test]
fn the_tests_processes_are_not_stray_unless_they_outlast_it() {
    let mut bench = under_test();
    bench.chips[0].pids = Some(vec![7]);
    assert_eq!(bench.run(300).kinds(0), ["testing"]);
    assert!(!bench.is_stopping_test());
    assert_eq!(bench.test_exits(0).run(30).kinds(0), NO_REASONS);
    assert_eq!(bench.run(40).kinds(0), ["stray-process"]);
}

#[test]
fn a_reset_stops_a_test_in_its_group_and_waits_for_its_end() {
    let mut bench = under_test();
    bench.change_policy(|policy| policy.hot_reset = true).chips[1].codes = vec![RESTART];
    assert!(bench.tick().is_stopping_test());
    assert_eq!(bench.run(200).resets, []);

    // That reset was called off. The test starts again, and gives way to the next one.
    assert_eq!(bench.test_exits(1).run(5).tested_chip(), Some(0));
    assert!((0..300).any(|_| bench.run(1).is_stopping_test()));
    assert_eq!(bench.test_exits(1).run(65).resets.len(), 1);
    bench.chips[1].codes.clear();
    bench.observe(Observation::Reset(ResetReport::Issued));
    assert!(bench.seconds_to_test(100) >= Some(60), "the chips are booting");
    assert!(bench.first_reason(1).contains("another chip is being tested"));
    assert_eq!(bench.test_exits(0).run(3).tested_chip(), Some(1));
    assert!(bench.test_exits(0).run(3).decide().snapshot.chips.iter().all(ChipView::offered));
}

#[test]
fn a_reset_needs_tests_of_its_whole_group_unless_the_probe_refuses_it() {
    for (report, withheld) in [(ResetReport::Issued, 2), (ResetReport::Refused(String::new()), 0)] {
        let mut bench = with_test(|_| {});
        bench.act(2, Action::Reset).unwrap();
        assert_eq!(bench.run(65).resets.len(), 1);
        bench.observe(Observation::Reset(report));
        for _ in 0..100 {
            let chips = &bench.run(1).decide().snapshot.chips;
            assert_eq!(chips.iter().filter(|chip| !chip.offered()).count(), withheld);
        }
    }
}

#[test]
fn a_released_separation_is_tested_unless_it_is_released_again() {
    let mut bench = with_test(|_| {});
    bench.chips[0].pod = Some("job".into());
    assert!(bench.blip(0, TWO_STRIKES).blip(0, TWO_STRIKES).separated());
    assert_eq!(bench.release_effect(0), ReleaseEffect::ReleasedToTest);
    assert!(bench.first_reason(0).contains("after its separation"));
    assert_eq!(bench.release_effect(0), ReleaseEffect::TestWaived);
    assert!(bench.chip().offered());
}

#[test]
fn a_failure_follows_its_chip_and_the_other_moved_chip_needs_a_test() {
    let mut bench = under_test();
    bench.test_exits(1).run(2);
    bench.chips[0].device.identity.uuid = Some("die-3".into());
    bench.chips[3].device.identity.uuid = Some("die-0".into());
    bench.reboot();
    let kinds: Vec<_> = (0..4).map(|chip| bench.kinds(chip)).collect();
    assert_eq!(kinds, [vec!["untested"], vec![], vec![], vec!["test-failed"]]);
    assert_eq!(&*bench.last_test(3).output, "output");
}

#[test]
fn a_pass_does_not_count_for_another_chip_than_the_one_that_was_tested() {
    let changes: [fn(&mut Device); 2] = [
        |device| device.identity.uuid = Some("other".into()),
        |device| device.logical = Some(LogicalId(3)),
    ];
    for change in changes {
        let mut bench = under_test();
        change(&mut bench.chips[0].device);
        assert!(!bench.open_driver().test_exits(0).run(10).chip().offered());
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_faulty_chip_returns_only_after_a_pass_and_no_test_meets_a_reset(
        steps in prop::collection::vec((0..9, 0..4usize, 1..40u32), 1..40),
    ) {
        let mut bench = with_test(|policy| policy.hot_reset = true);
        let mut must_pass = [false; 4];
        for (step, chip, seconds) in steps {
            match step {
                0 => bench.chips[chip].codes = vec![RESTART],
                1 | 2 => bench.chips.iter_mut().for_each(|chip| chip.codes.clear()),
                3 => _ = bench.restart(),
                4 => _ = bench.act(chip, Action::Test),
                5 => _ = bench.act(chip, Action::Reset),
                6 => _ = bench.test_exits(chip as i32 + 1),
                _ => {
                    if let Some(order) = bench.test_order().filter(|order| !order.stop) {
                        must_pass[order.physical.0 as usize] = false;
                    }
                    bench.test_exits(0);
                }
            }
            for _ in 0..seconds {
                let snapshot = bench.run(1).decide().snapshot;
                for reset in std::mem::take(&mut bench.resets) {
                    let tested = snapshot.test.as_ref().map(|order| &order.chip);
                    prop_assert!(tested.is_none_or(|chip| !reset.group.contains(chip)));
                    bench.observe(Observation::Reset(ResetReport::Issued));
                    for (chip, must_pass) in snapshot.chips.iter().zip(&mut must_pass) {
                        *must_pass |= reset.group.contains(&chip.device.id);
                    }
                }
                for (chip, must_pass) in snapshot.chips.iter().zip(&mut must_pass) {
                    *must_pass |= chip.must_leave();
                    let is_tested = snapshot.test.as_ref().is_some_and(|order| order.chip == chip.device.id);
                    prop_assert!(!(chip.offered() && (*must_pass || is_tested)));
                }
            }
        }
    }
}
