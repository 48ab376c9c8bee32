//! Node-wide alarms, and ports that are down.

use npu_hal::Quantity;

use super::*;

pub const PORT_DOWN: u64 = 0x81B1_8603;

fn worst(bench: &mut Bench, chip: usize) -> Option<(String, Impact)> {
    let view = bench.view(chip);
    view.reasons.first().map(|reason| {
        (reason.cause.coded().unwrap_or_else(|| panic!("{reason:?}")).0, reason.impact)
    })
}

fn is(code: &str, impact: Impact) -> Option<(String, Impact)> {
    Some((code.to_owned(), impact))
}

fn ports_up(chip: u32) -> Observation {
    let mut sample = Sample::default();
    sample.values.push((Quantity::FabricPortsDown, 0.0));
    Observation::Sample(device(chip).id, Group::Network, sample, Uptime::default())
}

pub fn alarms(places: std::ops::Range<u32>) -> Observation {
    let alarm = |place: u32| Alarm {
        code: "A".into(),
        place: place.to_string(),
        meaning: "broken".into(),
        level: Level::Separate,
        record: serde_json::Value::Null,
    };
    Observation::Alarms(Source::Switch, Some(places.map(alarm).collect()))
}

#[test]
fn an_alarm_is_one_reason_on_every_chip_and_outlives_a_restart() {
    let mut bench = Bench::with(2, |_| {});
    bench.observe(alarms(0..3)).run(1).restart().run(1);
    let reasons = bench.view(1).reasons;
    assert_eq!((reasons.len(), reasons[0].impact), (1, Impact::Withhold));
    assert_eq!(reasons[0].cause.to_string(), "broken, at 0 and 2 more");
    bench.change_policy(|policy| policy.alarms.evicting = [Source::Switch].into());
    assert_eq!(worst(&mut bench, 0), is("A", Impact::Evict));
    assert_eq!(worst(bench.observe(alarms(0..0)).run(4), 0), is("A", Impact::Evict));
    assert_eq!(worst(bench.run(1), 0), None);
}

#[test]
fn an_alarm_that_comes_with_a_reset_is_harmless_unless_it_stays() {
    let mut bench = Bench::with(4, |policy| policy.alarms.evicting = [Source::Switch].into());
    bench.run(2).act(0, Action::Reset).unwrap();
    bench.boots = false;
    for _ in 0..100 {
        if bench.core.parts.remediation.active_reset().is_none() {
            bench.run(1);
        }
    }
    assert_eq!(worst(bench.observe(alarms(0..1)), 3), is("A", Impact::Report));
    bench.boots = true;
    assert_eq!(worst(bench.run(200), 3), is("A", Impact::Report));
    assert_eq!(worst(bench.observe(alarms(0..1)), 3), is("A", Impact::Evict));
}

#[test]
fn a_port_that_stays_down_on_one_chip_makes_its_work_leave() {
    let mut bench = Bench::with(3, |_| {});
    bench.observe(ports_up(0)).run(1).chips[1].codes = vec![PORT_DOWN];
    assert_eq!(worst(bench.run(13), 1), is("20001002", Impact::Withhold), "the reading is older");
    assert_eq!(worst(bench.observe(ports_up(0)).run(1), 1), is("20001002", Impact::Evict));
    assert_eq!(worst(bench.restart().run(1), 1), is("20001002", Impact::Evict));
    assert_eq!(worst(&mut bench, 0), None);
    bench.chips[1].codes.clear();
    assert_eq!(worst(bench.run(8), 1), None);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn ports_that_go_down_on_every_chip_end_no_job_in_any_order(
        outages in prop::collection::vec((0..8u32, 12..50u32), 3)
    ) {
        let mut bench = Bench::with(3, |_| {});
        for second in 0..60 {
            for (chip, (down, up)) in outages.iter().enumerate() {
                bench.chips[chip].codes = Vec::from_iter((*down..*up).contains(&second).then_some(PORT_DOWN));
                if bench.chips[chip].codes.is_empty() {
                    bench.observe(ports_up(chip as u32));
                }
            }
            bench.run(1);
            prop_assert!((0..3).all(|chip| !bench.view(chip).must_leave()));
            if second == 10 {
                prop_assert_eq!(worst(&mut bench, 0), is("20000002", Impact::Report));
            }
        }
        prop_assert!((0..3).all(|chip| bench.view(chip).offered()));
    }
}

#[test]
fn a_port_that_only_a_reading_shows_down_withholds_until_readings_stop() {
    let mut bench = Bench::with(2, |_| {});
    let (mut down, mut failed) = (Sample::default(), Sample::default());
    down.values.push((Quantity::FabricPortsDown, 1.0));
    failed.errors.push(Error::new(ErrorKind::Failed, "tool", "failed"));
    let read = |sample: &Sample| {
        Observation::Sample(device(0).id, Group::Network, sample.clone(), Uptime::default())
    };
    bench.observe(read(&down));
    for _ in 0..5 {
        assert_eq!(worst(bench.run(20), 0), is("20001002", Impact::Withhold));
        bench.observe(read(&failed));
    }
    assert_eq!(worst(bench.run(7), 0), None);
}
