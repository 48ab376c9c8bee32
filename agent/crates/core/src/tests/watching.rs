//! The detectors, and processes that are where they should not be.

use npu_hal::Memory::Hbm;
use npu_hal::Quantity;

use super::*;

#[derive(Clone, Copy, Debug)]
struct Round {
    load: Option<f64>,
    memory: f64,
    packets: f64,
    cpu_milliseconds: u64,
    pid: u32,
    network_fails: bool,
}

const STILL: Round = Round {
    load: Some(0.0),
    memory: 500.0,
    packets: 0.0,
    cpu_milliseconds: 0,
    pid: 7,
    network_fails: false,
};

fn round(bench: &mut Bench, round: Round) -> bool {
    let values = |values: &[(Quantity, f64)]| {
        let mut sample = Sample::default();
        sample.values = values.to_vec();
        sample
    };
    let mut network = values(&[(Quantity::NetworkPackets, round.packets)]);
    if round.network_fails {
        (network.values, network.errors) =
            (Vec::new(), vec![Error::new(ErrorKind::Failed, "tool", "")]);
    }
    bench.skip(60 * SECOND);
    for (group, sample) in [
        (
            Group::Utilization,
            values(round.load.map(|load| (Quantity::CorePercent, load)).as_slice()),
        ),
        (Group::Utilization, values(&[(Quantity::CorePercent, 0.0)])),
        (
            Group::Memory,
            values(&[
                (Quantity::UsedMebibytes(Hbm), round.memory),
                (Quantity::TotalMebibytes(Hbm), 1000.0),
            ]),
        ),
        (Group::Processes, processes(Some(&[round.pid]), round.cpu_milliseconds)),
        (Group::Network, network),
    ] {
        bench.observe(Observation::Sample(device(0).id, group, sample, Uptime::default()));
    }
    bench.kinds(0).contains(&"hang")
}

fn hung() -> Bench {
    let mut bench = Bench::with(1, |policy| policy.hang = Some(HangRule::default()));
    let verdicts: Vec<_> = (0..6).map(|_| round(&mut bench, STILL)).collect();
    assert_eq!(verdicts, [false, false, false, false, false, true], "a baseline, then five rounds");
    bench
}

#[test]
fn hang_detection_is_off_by_default() {
    let mut bench = Bench::new();
    assert!((0..10).all(|_| !round(&mut bench, STILL)));
}

#[test]
fn any_sign_of_life_or_failed_reading_ends_a_hang() {
    for alive in [
        Round { load: Some(5.0), ..STILL },
        Round { load: None, ..STILL },
        Round { memory: 501.0, ..STILL },
        Round { packets: 100.0, ..STILL },
        Round { network_fails: true, ..STILL },
        Round { cpu_milliseconds: 5000, ..STILL },
        Round { pid: 8, ..STILL },
    ] {
        assert!(!round(&mut hung(), alive), "{alive:?}");
    }
}

#[test]
fn a_hang_reports_or_withholds_and_never_evicts() {
    let mut bench = hung();
    assert_eq!(bench.impact(), Some(Impact::Report));
    bench.change_policy(|policy| _ = policy.withhold.insert(Check::Hang));
    assert!(round(bench.tick().restart(), STILL));
    assert_eq!(bench.impact(), Some(Impact::Withhold));
    bench.change_policy(|policy| _ = policy.levels.insert(JOB_HUNG, Level::Separate));
    assert_eq!(bench.impact(), Some(Impact::Withhold));
}

#[test]
fn a_process_that_outlives_its_pod_is_flagged_after_the_grace_even_under_the_next_pod() {
    let mut bench = Bench::new();
    (bench.chips[0].pod, bench.chips[0].pids) = (Some("first".into()), Some(vec![7]));
    assert_eq!(bench.run(300).kinds(0), [""; 0]);
    bench.chips[0].pod = None;
    assert_eq!(bench.tick().run(59).kinds(0), [""; 0]);
    assert_eq!(bench.run(1).restart().kinds(0), ["leftover-process"]);

    // The new pod's process shows before the listing of pods does.
    bench.chips[0].pids = Some(vec![7, 8]);
    bench.run(4).chips[0].pod = Some("second".into());
    let reasons = bench.run(300).chip().reasons;
    assert_eq!(
        reasons.iter().map(|reason| reason.cause.to_string()).collect::<Vec<_>>(),
        ["PIDs [7] outlived pod default/first"]
    );
}

#[test]
fn no_process_is_stray_while_pods_are_unknown_or_an_init_container_may_own_it() {
    let sample = || {
        Observation::Sample(
            device(0).id,
            Group::Processes,
            processes(Some(&[7]), 0),
            Uptime::default(),
        )
    };
    let mut blind = Bench::new();
    (0..100).for_each(|_| _ = blind.well().observe(sample()).wait(1000));
    assert_eq!(blind.kinds(0), [""; 0]);

    let mut bench = Bench::new();
    bench.tick().input(Input::Allocated(vec![KubeletId::named_after(&device(0).id)])).chips[0]
        .pids = Some(vec![7]);
    assert_eq!(bench.run(600).kinds(0), [""; 0]);
    assert_eq!(bench.run(61).kinds(0), ["stray-process"]);
}
