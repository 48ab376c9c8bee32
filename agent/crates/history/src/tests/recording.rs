//! The readings that are stored with a fault.

use npu_agent_model::{Observation, Readings, Timing, Uptime};
use npu_hal::{Group, Quantity, Sample};

use super::*;

/// Gives chip 0 a reading each second, whose temperature is its number.
fn read_for(bench: &mut Bench, seconds: u32) {
    let mut readings = Readings::default();
    for second in 1..=seconds {
        let mut sample = Sample::default();
        sample.values = vec![(Quantity::Celsius, second.into()), (Quantity::Volts, 0.85)];
        let now = bench.wait(SECOND).now.at;
        readings
            .record(&Observation::Sample(slot(0), Group::Sensors, sample, Uptime::default()), now);
        bench.recorder.copy(&bench.snapshot, &readings, &Timing::USUAL, now);
    }
}

#[test]
fn a_harmful_fault_has_the_readings_of_the_ten_minutes_before_it() {
    let mut bench = Bench::new(1);
    read_for(&mut bench, 1000);
    bench.blip(0, 7, Level::NotHandle).blip(0, HARMFUL, Level::Separate).write();
    let [harmless, harmful] = &bench.entries("D0", kind::REASON)[..] else { panic!() };
    assert_eq!(harmless.readings, []);
    let points = &harmful.readings;
    let (first, last) = (&points[0], points.last().unwrap());
    assert!((595_000..=600_000).contains(&(harmful.unix_ms - first.unix_ms)));
    assert_eq!((last.celsius, last.volts, last.watts), (Some(1000.0), Some(0.85), None));
    assert!(points.len() <= 142);
    assert!(points.windows(2).all(|pair| pair[1].unix_ms - pair[0].unix_ms <= 5000));
    assert_eq!(points[points.len() - 20].celsius, Some(981.0));
}

#[test]
fn a_storm_gets_a_few_recordings_and_a_new_chip_none_of_its_predecessors() {
    let mut bench = Bench::new(1);
    read_for(&mut bench, 30);
    for code in 0..20 {
        bench.blip(0, code, Level::Restart).write();
    }
    let entries = bench.entries("D0", kind::REASON);
    assert_eq!(entries.iter().filter(|entry| !entry.readings.is_empty()).count(), 8);

    read_for(bench.set_die(0, Some("new")), 2);
    bench.blip(0, HARMFUL, Level::Separate).write();
    assert_eq!(bench.entries("new", kind::REASON)[0].readings.len(), 2);
}
