//! Escalation, repeat offenders, and what counts as one fault.

use super::*;

fn running(chips: u32, change: impl FnOnce(&mut Policy)) -> Bench {
    let mut bench = Bench::with(chips, change);
    bench.tick();
    bench
}

fn with_defaults() -> Bench {
    running(1, |_| {})
}

fn outage(bench: &mut Bench, seconds: u32) -> &mut Bench {
    bench.chips[0].codes = vec![LINK_DOWN];
    bench.tick().run(seconds).chips[0].codes.clear();
    bench
}

#[test]
fn two_strikes_in_a_day_separate_for_good_and_two_in_two_days_do_not() {
    let mut bench = running(1, |policy| policy.repeat = None);
    assert!(!bench.blip(0, TWO_STRIKES).skip(24 * HOUR).blip(0, TWO_STRIKES).separated());
    assert!(bench.skip(23 * HOUR).blip(0, TWO_STRIKES).separated());
    assert!(bench.skip(10_000 * HOUR).chip().must_leave());

    bench.act(0, Action::Release).unwrap();
    assert!(bench.blip(0, TWO_STRIKES).chip().offered(), "the count starts again");
}

#[test]
fn a_fault_counts_once_however_it_is_seen() {
    let raise =
        |bench: &mut Bench| _ = bench.event(TWO_STRIKES, Assertion::Raised, Severity::Major);
    let mut bench = with_defaults();
    bench.chips[0].codes = vec![TWO_STRIKES];
    raise(bench.tick());
    raise(bench.run(3));
    raise(bench.restart().run(3).reboot().run(100));
    bench.event(TWO_STRIKES, Assertion::Recovered, Severity::Major).run(1);
    bench.chips[0].codes.clear();
    assert!(bench.run(10).chip().offered());
    assert!(bench.restart().blip(0, TWO_STRIKES).separated(), "and that once is remembered");
}

#[test]
fn a_quick_return_counts_again_by_events_or_by_polls() {
    let mut by_events = with_defaults();
    for assertion in [Assertion::Raised, Assertion::Recovered, Assertion::Raised] {
        by_events.event(TWO_STRIKES, assertion, Severity::Major);
    }
    assert!(by_events.separated());
    let alarm = Some(Severity::Major);
    assert!(
        with_defaults().poll(alarm, &[TWO_STRIKES]).well().poll(alarm, &[TWO_STRIKES]).separated()
    );
}

#[test]
fn a_frequency_escalation_is_refreshed_and_released_even_for_one_off_events() {
    let rule =
        FrequencyRule { window: HOUR, times: 2, level: Level::PreSeparate, release: Some(HOUR) };
    let mut bench = running(1, |policy| _ = policy.frequency.insert(FaultCode(HARMLESS), rule));
    let once = |bench: &mut Bench| {
        bench.event(HARMLESS, Assertion::OneOff, Severity::Minor).tick().impact()
    };
    assert_eq!(once(&mut bench), Some(Impact::Report));
    assert_eq!(once(&mut bench), Some(Impact::Withhold));
    once(bench.skip(HOUR / 2));
    assert_eq!(bench.skip(HOUR).impact(), Some(Impact::Withhold));
    assert_eq!(bench.wait(1).impact(), None);
    assert_eq!(once(&mut bench), Some(Impact::Report), "nothing accumulated while it was raised");
}

#[test]
fn a_changed_rule_rewrites_its_timed_escalations_and_without_it_they_run_to_their_time() {
    let code = FaultCode(TWO_STRIKES);
    let mut bench =
        running(1, |policy| policy.frequency.get_mut(&code).unwrap().release = Some(HOUR));
    bench
        .blip(0, TWO_STRIKES)
        .change_policy(|policy| policy.frequency.get_mut(&code).unwrap().window = 48 * HOUR);
    assert!(bench.blip(0, TWO_STRIKES).separated(), "a surviving rule keeps its count");
    bench.change_policy(|policy| {
        policy.frequency.get_mut(&code).unwrap().level = Level::PreSeparate
    });
    assert_eq!(bench.impact(), Some(Impact::Withhold));
    bench.change_policy(|policy| policy.frequency.get_mut(&code).unwrap().release = None).tick();
    bench.change_policy(|policy| policy.frequency.clear()).restart();
    assert_eq!(bench.skip(HOUR - 60 * SECOND).impact(), Some(Impact::Withhold));
    assert_eq!(bench.skip(60 * SECOND).impact(), None);
}

#[test]
fn a_link_is_unhealthy_after_over_20_seconds_down_and_until_over_60_up() {
    let mut bench = with_defaults();
    for _ in 0..3 {
        assert!(
            outage(&mut bench, 20).run(1).chip().network_healthy(),
            "short outages do not add up"
        );
    }
    let chip = outage(&mut bench, 21).tick().run(60).chip();
    assert!(!chip.network_healthy() && chip.offered());
    assert!(bench.run(1).chip().network_healthy());
}

#[test]
fn five_long_outages_separate_the_link_for_48_hours_and_withhold_only_by_policy() {
    let mut bench = with_defaults();
    for _ in 0..9 {
        outage(&mut bench, 5).run(70);
    }
    for outages in 1..=5 {
        assert_eq!(outage(&mut bench, 30).run(70).separated(), outages == 5);
    }
    assert!(bench.chip().offered());
    bench.change_policy(|policy| _ = policy.withhold.insert(Check::Network));
    assert_eq!(bench.skip(47 * HOUR).impact(), Some(Impact::Withhold));
    assert_eq!(bench.skip(HOUR).impact(), None);
}

#[test]
fn a_fault_that_ended_while_the_agent_was_away_did_not_last() {
    let mut bench = with_defaults();
    outage(&mut bench, 2).now.at = bench.now.at + HOUR;
    assert!(bench.restart().chip().network_healthy());
}

#[test]
fn a_stall_of_the_agent_does_not_lengthen_a_fault() {
    let mut bench = with_defaults();
    bench.chips[0].codes = vec![LINK_DOWN];
    bench.tick().run(2);
    bench.now.at = bench.now.at + HOUR;
    assert!(bench.input(Input::Stalled(HOUR)).tick().run(18).chip().network_healthy());
    assert!(!bench.run(1).chip().network_healthy());
}

#[test]
fn the_echoes_of_an_hbm_error_that_is_ridden_out_kill_no_job() {
    const ECHO: u64 = 0x80C9_8009;
    let riding_out = || {
        running(1, |policy| {
            let rule = DurationRule {
                timeout: 30 * SECOND,
                recover: SECOND,
                level: Level::RestartBusiness,
            };
            policy.duration.insert(FaultCode(TWO_STRIKES), rule);
            policy.levels.insert(FaultCode(TWO_STRIKES), Level::NotHandle);
        })
    };
    for (source, impact) in [(vec![ECHO, TWO_STRIKES], Impact::Report), (vec![ECHO], Impact::Evict)]
    {
        let mut bench = riding_out();
        bench.chips[0].codes = vec![ECHO];
        assert_eq!(bench.run(4).impact(), Some(Impact::Withhold));
        bench.chips[0].codes = source;
        assert_eq!(bench.run(5).impact(), Some(impact));
    }
}

#[test]
fn three_faults_of_one_code_within_the_window_separate_until_48_hours_after() {
    let mut bench = with_defaults();
    bench.blip(0, RESTART).blip(0, SEPARATE).blip(0, PRE_SEPARATE);
    assert!(!bench.skip(12 * HOUR).blip(0, RESTART).skip(12 * HOUR).blip(0, RESTART).separated());
    assert!(bench.blip(0, RESTART).separated());
    assert!(bench.skip(48 * HOUR - 11 * SECOND).separated());
    assert!(bench.run(1).chip().offered());
}

#[test]
fn reaching_the_threshold_again_moves_the_release_and_an_active_fault_outlasts_it() {
    let mut bench = with_defaults();
    bench.blip(0, RESTART).blip(0, RESTART).blip(0, RESTART).skip(40 * HOUR);
    bench.blip(0, RESTART).blip(0, RESTART).chips[0].codes = vec![RESTART];
    assert!(bench.tick().skip(47 * HOUR).separated());
    assert_eq!(bench.skip(HOUR).kinds(0), ["fault"]);
    assert!(bench.chip().must_leave());
}

#[test]
fn never_means_never_whatever_becomes_of_the_rule() {
    let mut bench = running(1, |policy| policy.repeat.as_mut().unwrap().release = None);
    bench.blip(0, RESTART).blip(0, RESTART).blip(0, RESTART);
    assert!(bench.skip(100_000 * HOUR).separated());
    bench.change_policy(|policy| policy.repeat_disabled = true);
    assert!(bench.change_policy(|policy| policy.repeat = None).tick().restart().separated());
    bench.change_policy(|policy| policy.repeat = Some(Default::default()));
    assert!(bench.skip(100 * HOUR).chip().must_leave());
}

#[test]
fn losing_the_rule_for_repeat_offenders_keeps_the_counts_and_lets_separations_run_to_their_time() {
    let mut bench = with_defaults();
    bench.blip(0, RESTART).blip(0, RESTART).blip(0, RESTART);
    bench.skip(47 * HOUR).blip(0, SEPARATE).blip(0, SEPARATE);
    assert!(bench.change_policy(|policy| policy.repeat = None).restart().separated());
    assert!(bench.skip(HOUR).chip().offered());
    bench.change_policy(|policy| policy.repeat = Some(Default::default()));
    assert!(bench.blip(0, SEPARATE).separated());
}

#[test]
fn harmless_codes_do_not_count() {
    const SUB_HEALTH: u64 = 0x80E2_0207;
    let mut bench = running(1, |policy| policy.repeat.as_mut().unwrap().threshold = 1);
    assert!(bench.blip(0, HARMLESS).blip(0, SUB_HEALTH).chip().offered());
    assert!(bench.blip(0, PRE_SEPARATE).separated());
}

#[test]
fn a_code_that_hits_several_chips_of_one_pod_within_30_seconds_does_not_count() {
    for (second_pod, gap, counts) in [("job", 20, false), ("job", 21, true), ("other", 0, true)] {
        let mut bench = running(3, |policy| policy.repeat.as_mut().unwrap().threshold = 1);
        for (truth, pod) in bench.chips.iter_mut().zip(["job", second_pod, "job"]) {
            truth.pod = Some(pod.into());
        }
        bench.tick().blip(0, RESTART);
        assert_eq!(
            bench.impact(),
            Some(Impact::Withhold),
            "nothing lands there until it is settled"
        );
        bench.restart().run(gap).blip(1, RESTART).run(30);
        assert_eq!(
            [bench.view(0).must_leave(), bench.view(1).must_leave()],
            [counts; 2],
            "{second_pod} {gap}"
        );
    }
}

#[test]
fn three_reboots_in_a_day_separate_nothing() {
    let mut bench = with_defaults();
    for _ in 0..6 {
        bench.chips[0].gone = true;
        bench.reboot().run(40).event(RESTART, Assertion::OneOff, Severity::Major).chips[0].gone =
            false;
        outage(bench.blip(0, TWO_STRIKES), 45).run(10).skip(HOUR);
        // The chip may also be up before the agent is.
        bench.reboot().blip(0, TWO_STRIKES).skip(HOUR);
        assert_eq!(bench.kinds(0), [""; 0]);
    }
    assert!(bench.blip(0, TWO_STRIKES).blip(0, TWO_STRIKES).separated(), "later faults do count");
}

#[test]
fn a_replaced_chip_starts_afresh_but_stays_cordoned() {
    let mut bench = with_defaults();
    bench.chips[0].device.identity.uuid = Some("old".into());
    bench.open_driver().blip(0, TWO_STRIKES).blip(0, TWO_STRIKES);
    bench.act(0, Action::Cordon { note: None }).unwrap();
    assert_eq!(bench.tick().reboot().kinds(0), ["separation", "cordon"]);
    bench.chips[0].device.identity.uuid = Some("new".into());
    assert_eq!(bench.reboot().kinds(0), ["cordon"]);
}

#[test]
fn with_auto_stowing_off_a_recovered_chip_or_link_waits_for_an_operator() {
    let mut bench = running(1, |policy| policy.auto_stowing = false);
    outage(bench.blip(0, HARMLESS), 5).run(70);
    assert_eq!(bench.kinds(0), [""; 0]);
    let chip = outage(bench.blip(0, RESTART), 30).run(70).restart().chip();
    assert_eq!((chip.offered(), chip.must_leave(), chip.network_healthy()), (false, false, false));
    bench.input(Input::Operator(OperatorEdit::Awaiting {
        chip: device(0).id,
        network: false,
        held: false,
    }));
    assert!(bench.chip().offered() && !bench.chip().network_healthy());
}
