//! A slow chip, and what all detectors of degradation have in common.

use npu_hal::{Quantity, Throttle};

use super::degradation_bench::{MINUTE, NO_KINDS, Rig};
use super::*;

#[test]
fn a_minute_below_the_rated_clock_under_load_is_reported_with_its_evidence() {
    let mut rig = Rig::new();
    rig.overheat().stays_well(60).play(5);
    assert_eq!(rig.kinds(), ["throttled"]);
    assert_eq!(
        rig.play(5 * MINUTE + 30).evidence(),
        "800 of 1800 MHz for 6m at 104 °C: too hot; its neighbours run at 1800"
    );
    let chip = rig.bench.chip();
    assert!(chip.offered() && chip.second_choice());
}

#[test]
fn without_a_cause_from_the_driver_heat_is_blamed_only_from_105_degrees() {
    let mut rig = Rig::new();
    rig.work(100.0, 800.0, &[]).set(Group::Sensors, Quantity::Celsius, 104.0).play(70);
    assert!(rig.evidence().contains("at 104 °C: the driver gives no cause"));
    rig.set(Group::Sensors, Quantity::Celsius, 105.0).play(5);
    assert!(rig.evidence().contains("at 105 °C: too hot"));
}

#[test]
fn a_chip_that_saves_power_or_is_slow_only_briefly_is_not_throttled() {
    let mut rig = Rig::new();
    rig.idle().stays_well(3 * MINUTE);
    rig.work(3.0, 800.0, &[Throttle::Idle]).stays_well(3 * MINUTE);
    rig.work(40.0, 1400.0, &[Throttle::LoadManagement]).stays_well(3 * MINUTE);
    for _ in 0..3 {
        rig.overheat().stays_well(55).work(100.0, 1800.0, &[]).stays_well(5);
    }
    for _ in 0..3 {
        rig.overheat().stays_well(40).gap(30);
    }
    rig.samples.remove(&Group::Utilization);
    rig.stays_well(3 * MINUTE);
}

#[test]
fn it_ends_after_five_minutes_at_full_speed_or_ten_without_readings() {
    let mut rig = Rig::new();
    rig.overheat().play(70).work(100.0, 1800.0, &[]);
    assert_eq!(rig.play(4 * MINUTE + 50).kinds(), ["throttled"]);
    assert_eq!(rig.play(10).kinds(), NO_KINDS);
    assert_eq!(rig.overheat().play(70).gap(10 * MINUTE).kinds(), ["throttled"]);
    assert_eq!(rig.gap(20).kinds(), NO_KINDS);
}

#[test]
fn a_withheld_chip_that_goes_idle_gets_two_more_chances_and_then_waits_for_an_operator() {
    let mut rig = Rig::withholding(Check::Throttled);
    for _ in 0..2 {
        rig.overheat().play(70).idle().play(29 * MINUTE);
        assert!(!rig.bench.chip().offered());
        assert!(rig.play(2 * MINUTE).bench.restart().chip().offered());
    }
    rig.overheat().play(70).idle().play(90 * MINUTE);
    let reason = rig.reason();
    assert_eq!(reason.impact, Impact::Withhold);
    assert!(reason.cause.detailed().ends_with("throttled 3 times in a row"));
    assert!(format!("{:?}", reason.end_condition).contains("npu-agent release"));

    rig.bench.act(0, Action::Release).unwrap();
    assert!(rig.bench.chip().offered());
    assert!(!rig.overheat().play(70).evidence().contains("in a row"));
}

#[test]
fn changing_evidence_causes_no_transition_no_write_and_few_snapshots() {
    let mut rig = Rig::withholding(Check::Throttled);
    rig.overheat().play(70);
    let first = rig.bench.decide();
    let (mut last, mut snapshots) = (first.snapshot.clone(), 0);
    for step in 0..120 {
        let cause = [Throttle::PowerCap, Throttle::Heat, Throttle::Other][step % 3];
        let output = rig.work(100.0, 800.0 + step as f64, &[cause]).play(5).bench.decide();
        assert_eq!(output.revision, first.revision);
        assert_eq!(crate::transitions::between(&last, &output.snapshot), []);
        assert_eq!(output.snapshot.chips[0].unfit(), first.snapshot.chips[0].unfit());
        snapshots += usize::from(output.snapshot != last);
        last = output.snapshot;
    }
    assert_eq!(snapshots, 20);
}

#[test]
fn a_finding_outlasts_a_restart_a_reboot_and_a_pause_and_leaves_with_its_chip() {
    let mut rig = Rig::new();
    rig.bench.chips[0].device.identity.uuid = Some("AAAA0001".to_owned());
    rig.bench.open_driver();
    let reason = rig.overheat().play(70).reason();
    rig.bench.restart().reboot();
    assert_eq!(rig.reason(), reason);
    let pause = |on| Input::Operator(OperatorEdit::Paused(PauseSource::Command, on));
    rig.bench.input(pause(true)).wait(3_600_000).input(pause(false));
    assert_eq!(rig.gap(2 * MINUTE).reason(), reason);

    rig.bench.chips[0].device.identity.uuid = Some("BBBB0002".to_owned());
    rig.bench.open_driver();
    assert_eq!(rig.kinds(), NO_KINDS);
}

#[test]
fn a_withheld_chip_keeps_its_work_and_is_not_reset() {
    let mut rig = Rig::withholding(Check::Throttled);
    rig.bench.change_policy(|policy| policy.hot_reset = true);
    rig.overheat().play(10 * MINUTE);
    assert_eq!(rig.bench.kinds(0), ["throttled"]);
    assert_eq!(rig.bench.chip().verdict(), Verdict::Withheld);
    assert!(rig.bench.resets.is_empty());
}

#[test]
fn switching_a_detector_off_ends_its_reason() {
    let mut rig = Rig::new();
    assert_eq!(rig.overheat().play(70).kinds(), ["throttled"]);
    rig.bench.change_policy(|policy| _ = policy.degradation.disabled.insert(Check::Throttled));
    rig.stays_well(3 * MINUTE);
}
