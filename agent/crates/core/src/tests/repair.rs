//! Hot reset. Chips 0 and 1 are one group, and chip 0 is the faulty one.

use std::collections::BTreeSet;

use super::*;

fn faulty() -> Bench {
    let mut bench = Bench::with(4, |policy| policy.hot_reset = true);
    bench.tick().chips[0].codes = vec![RESTART];
    bench
}

/// Carries out the reset that has just been ordered.
pub fn boot(bench: &mut Bench, cures: bool) -> &mut Bench {
    bench.observe(Observation::Reset(ResetReport::Issued)).event_on(
        1,
        TWO_STRIKES,
        Assertion::OneOff,
        Severity::Major,
    );
    (bench.chips[0].gone, bench.chips[1].gone) = (true, true);
    assert!(!bench.run(30).view(1).must_leave(), "our own reset is no fault");
    (bench.chips[0].gone, bench.chips[1].gone) = (false, false);
    bench.chips[0].codes.retain(|_| !cures);
    bench.run(10)
}

pub fn seconds_to_reset(bench: &mut Bench, limit: u32) -> Option<u32> {
    let before = bench.resets.len();
    (1..=limit).find(|_| bench.run(1).resets.len() > before)
}

pub fn why_unrepaired(bench: &mut Bench) -> String {
    let reasons = bench.chip().reasons;
    reasons.iter().find(|reason| reason.cause.kind() == "unrepaired").unwrap().cause.to_string()
}

#[test]
fn an_idle_group_is_withheld_for_a_minute_stored_reset_and_offered_again() {
    let mut bench = faulty();
    assert_eq!(bench.tick().kinds(1), ["resetting"]);
    assert!(bench.view(2).offered());
    assert_eq!(seconds_to_reset(&mut bench, 100), Some(61));
    assert_eq!(bench.resets[0].group, [device(0).id, device(1).id]);
    assert!(bench.decide().snapshot.driver(BackendKind::Ascend).mid_reset);
    assert_eq!(boot(&mut bench, true).chip().resets.succeeded, 1);
    assert!(bench.decide().snapshot.chips.iter().all(|chip| chip.reasons.is_empty()));
}

#[test]
fn only_a_restart_level_on_a_chip_that_is_not_out_anyway_is_reset() {
    let changes: [fn(&mut Bench); 5] = [
        |bench| _ = bench.change_policy(|policy| policy.hot_reset = false),
        |bench| bench.chips[0].codes = vec![PRE_SEPARATE],
        |bench| bench.chips[0].codes.push(SEPARATE),
        |bench| _ = bench.act(0, Action::Cordon { note: None }),
        |bench| {
            bench.chips[0].device.reset = None;
            bench.open_driver();
        },
    ];
    for change in changes {
        let mut bench = faulty();
        change(&mut bench);
        assert_eq!(seconds_to_reset(&mut bench, 400), None);
        assert!(bench.view(1).offered());
    }
}

#[test]
fn a_lost_chip_is_reset_only_once_it_cannot_be_booting() {
    let mut bench = faulty();
    (bench.chips[0].codes, bench.chips[0].gone) = (Vec::new(), true);
    assert_eq!(seconds_to_reset(bench.tick(), 400), Some(180 + 61));
}

#[test]
fn work_or_doubt_calls_a_reset_off_and_the_minute_starts_again() {
    type Change = fn(&mut Truth);
    let cases: [(Change, &str); 3] = [
        (|chip| chip.pod = Some("job".into()), "chip-1 is held by pod default/job"),
        (|chip| chip.pids = Some(vec![7]), "chip-1 runs process 7"),
        (|chip| chip.pids = None, "chip-1 has no current list of processes"),
    ];
    for (change, why) in cases {
        let mut bench = faulty();
        let idle = bench.run(59).chips[1].clone();
        change(&mut bench.chips[1]);
        assert_eq!(seconds_to_reset(&mut bench, 1000), None);
        assert!(bench.view(1).offered(), "a long job must not cost the node its other chips");
        assert_eq!(why_unrepaired(&mut bench), format!("its reset group is not idle: {why}"));
        bench.chips[1] = idle;
        assert_eq!(seconds_to_reset(bench.tick(), 100), Some(61));
    }
}

#[test]
fn a_moment_of_doubt_restarts_the_minute() {
    let mut bench = faulty();
    bench.run(50).input(Input::Holders(Err("kubelet is away".into()))).decide();
    assert_eq!(seconds_to_reset(bench.tick(), 100), Some(61));
}

#[test]
fn an_allocation_that_kubelet_never_lists_is_work_even_across_a_restart() {
    let mut bench = faulty();
    bench
        .run(60)
        .input(Input::Allocated(vec![KubeletId::named_after(&device(1).id)]))
        .tick()
        .restart();
    assert!(bench.view(1).offered());
    assert_eq!(seconds_to_reset(&mut bench, 1000), Some(601 + 61));
}

#[test]
fn nothing_is_reset_unless_the_intent_is_on_disk() {
    let mut bench = faulty();
    bench.run(60).disk_full = true;
    assert_eq!(seconds_to_reset(&mut bench, 500), None);
    assert!(bench.view(1).offered());
    assert_eq!(why_unrepaired(&mut bench), "the intent cannot be stored: no space");
}

#[test]
fn failures_back_off_and_end_in_giving_up_visibly() {
    let mut bench = faulty();
    let mut starts = Vec::new();
    for _ in 0..3 {
        seconds_to_reset(&mut bench, 1000).unwrap();
        starts.push(bench.now.at);
        assert!(boot(&mut bench, false).restart().view(1).offered());
    }
    let gaps: Vec<_> = starts.windows(2).map(|pair| pair[1].since(pair[0]).as_secs()).collect();
    assert_eq!(gaps, [360, 660]);
    assert_eq!(seconds_to_reset(bench.skip(1000 * HOUR), 100), None);
    assert_eq!(
        why_unrepaired(&mut bench),
        "gave up after 3 resets; the last reset failed: the fault is still there"
    );
    bench.act(0, Action::Reset).unwrap();
    assert!(seconds_to_reset(&mut bench, 100).is_some());
}

#[test]
fn successes_spend_the_budget_too() {
    let mut bench = faulty();
    bench.change_policy(|policy| policy.repeat = None);
    for _ in 0..3 {
        seconds_to_reset(&mut bench, 1000).unwrap();
        boot(&mut bench, true).skip(HOUR).chips[0].codes = vec![RESTART];
    }
    assert_eq!(seconds_to_reset(bench.skip(2 * HOUR), 1000), None);
    assert_eq!(why_unrepaired(&mut bench), "3 resets in 6h is the limit");
    assert!(seconds_to_reset(bench.skip(HOUR), 100).is_some());
}

#[test]
fn a_failed_reset_falls_back_to_the_next_channel() {
    let mut bench = faulty();
    bench.chips[0].device.reset.as_mut().unwrap().channels.push(ResetChannel::OutOfBand);
    seconds_to_reset(bench.open_driver(), 100).unwrap();
    assert!(!boot(&mut bench, false).view(1).offered());
    seconds_to_reset(&mut bench, 100).unwrap();
    assert_eq!(bench.resets[1].channel, ResetChannel::OutOfBand);
    assert!(boot(&mut bench, true).chip().offered());
}

#[test]
fn a_chip_that_never_boots_ends_the_reset_and_frees_its_neighbour() {
    let mut bench = faulty();
    seconds_to_reset(&mut bench, 100).unwrap();
    bench.observe(Observation::Reset(ResetReport::Issued)).chips[0].gone = true;
    assert!(!bench.run(180).view(1).offered());
    assert!(bench.run(2).view(1).offered());
    assert!(bench.kinds(0).contains(&"unbooted"));
    assert_eq!(why_unrepaired(&mut bench), "the last reset failed: the chips did not boot in time");
}

#[test]
fn a_chip_that_answers_and_never_finishes_booting_stays_out() {
    let mut bench = faulty();
    seconds_to_reset(&mut bench, 100).unwrap();
    bench.boots = false;
    assert_eq!(boot(&mut bench, true).run(300).restart().kinds(1), ["unbooted"]);
    assert!(bench.decide().snapshot.driver(BackendKind::Ascend).checking_boot);
    assert!(bench.observe(Observation::Booted(device(1).id)).view(1).offered());
}

#[test]
fn doubt_that_keeps_returning_does_not_hold_the_group_for_ever() {
    let mut bench = faulty();
    for _ in 0..5 {
        bench.run(45).input(Input::Holders(Err("kubelet is away".into()))).decide();
    }
    assert!(bench.view(1).offered() && bench.resets.is_empty());
}

#[test]
fn chips_that_a_reset_broke_share_its_budget_and_its_fallback() {
    let mut bench = faulty();
    bench.chips.iter_mut().for_each(|truth| {
        truth.device.reset.as_mut().unwrap().channels.push(ResetChannel::OutOfBand)
    });
    bench.open_driver();
    while seconds_to_reset(&mut bench, 3000).is_some() {
        bench.observe(Observation::Reset(ResetReport::Issued));
        (bench.chips[0].gone, bench.chips[1].gone) = (true, true);
    }
    let channels: Vec<_> = bench.resets.iter().map(|order| order.channel).collect();
    assert_eq!(channels, [ResetChannel::InBand, ResetChannel::OutOfBand].repeat(3));
}

#[test]
fn a_chip_that_turns_up_in_the_group_calls_the_reset_off() {
    let mut bench = faulty();
    let mut late = bench.run(50).chips[1].clone();
    (late.device.id, late.device.physical, late.pod) =
        (DeviceId("late".into()), PhysicalId(9), Some("job".into()));
    bench.chips.push(late);
    assert_eq!(seconds_to_reset(bench.open_driver(), 1000), None);
}

#[test]
fn a_pod_that_is_bound_to_the_node_and_not_yet_running_is_work() {
    let mut bench = faulty();
    let pod = PodName { namespace: "default".into(), name: "next".into() };
    bench.run(59).input(Input::Pods(PodFacts::Arriving(Some(pod))));
    assert_eq!(seconds_to_reset(&mut bench, 1000), None);
}

#[test]
fn no_reset_rests_on_a_listing_that_lacks_a_running_pod() {
    let mut bench = faulty();
    let running = BTreeSet::from([PodName { namespace: "default".into(), name: "job".into() }]);
    bench.input(Input::Listed(BTreeSet::new()));
    for admitted in [None, Some(running.clone())] {
        bench.input(Input::Pods(PodFacts::Admitted(admitted)));
        assert_eq!(seconds_to_reset(&mut bench, 300), None);
    }
    assert!(why_unrepaired(&mut bench).contains("kubelet does not list pod default/job"));
    assert!(seconds_to_reset(bench.input(Input::Listed(running)), 1000).is_some());
}
