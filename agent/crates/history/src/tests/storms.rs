//! What comes too fast, or is too much.

use npu_agent_model::CommandOutcome;

use super::*;

fn total(entries: &[Entry]) -> u64 {
    entries.iter().map(|entry| entry.count).sum()
}

#[test]
fn a_flapping_code_becomes_a_count() {
    let mut bench = Bench::new(1);
    for _ in 0..1000 {
        bench.blip(0, 7, Level::NotHandle);
    }
    let counts: Vec<_> =
        bench.write().entries("D0", kind::REASON).iter().map(|it| it.count).collect();
    assert_eq!(counts, [1, 1, 998]);
}

#[test]
fn a_fault_that_returns_within_the_recovery_delay_is_counted() {
    let mut bench = Bench::new(1);
    // With a second fault of its level, the core's count does not say which one has returned.
    bench.raise(0, HARMFUL, Level::Separate).raise(0, 7, Level::Separate).decide();
    for end in [EndCondition::Settles(bench.now.at), EndCondition::Clears].repeat(4) {
        bench.snapshot.chips[0].reasons[0].end_condition = end;
        bench.decide();
    }
    let expected = ["a meaning; SeparateNPU; 5 times; ongoing", "a meaning; SeparateNPU; ongoing"];
    assert_eq!(bench.write().descriptions("D0", kind::REASON), expected);
}

#[test]
fn many_codes_and_pods_become_summaries_and_a_real_fault_among_them_stands_alone() {
    let mut bench = Bench::new(1);
    for number in 0..2000 {
        bench.run_pods(0, &[&format!("pod-{number}")]).blip(0, number, Level::NotHandle);
        if number == 1500 {
            bench.blip(0, HARMFUL, Level::Separate);
        }
    }
    let reasons = bench.write().entries("D0", kind::REASON);
    assert_eq!((reasons.len(), total(&reasons)), (34, 2001));
    assert_eq!(reasons[33].describe(), "a meaning; SeparateNPU; pod team/pod-1500; for 0s");
    let pods = bench.entries("D0", kind::POD);
    assert_eq!((pods.len(), total(&pods)), (33, 2000));
}

#[test]
fn a_restart_does_not_count_the_members_of_a_summary_again() {
    let mut bench = Bench::new(1);
    for code in 0..100 {
        bench.raise(0, code, Level::NotHandle);
    }
    bench.decide().write().restart().decide().clear(0).decide().write();
    let reasons = bench.entries("D0", kind::REASON);
    assert_eq!(total(&reasons), 100);
    assert!(reasons.iter().all(|entry| !entry.ongoing));
}

#[test]
fn a_long_storm_stays_within_its_share_and_displaces_only_itself() {
    let mut bench = Bench::new(2);
    bench.max_bytes = 1 << 20;
    let cordon = CommandOutcome::Cordoned { chip: slot(0), running: Vec::new() };
    bench.blip(0, HARMFUL, Level::Separate).blip(1, HARMFUL, Level::Separate).write();
    let neighbour = fs::read(bench.path("D1")).unwrap();
    bench.wait(DAY);
    for number in 0..900 {
        bench.run_pods(0, &[&format!("pod-{number}")]).blip(0, number, Level::Restart);
        bench.blip(0, number, Level::NotHandle).wait(60 * SECOND);
        if number == 300 {
            bench.decide_with(vec![Transition::OperatorActed(cordon.clone())]);
        }
        if number % 30 == 0 {
            assert!(bench.write().path("D0").metadata().unwrap().len() <= 44 << 10);
        }
    }
    assert!(bench.stored("D0").dropped > 2000);
    assert_eq!(bench.entries("D0", kind::REASON)[0].what(), "fault 80E01801");
    assert_eq!(bench.entries("D0", kind::OPERATOR).len(), 1);
    assert_eq!(fs::read(bench.path("D1")).unwrap(), neighbour);
}

#[test]
fn a_stream_of_new_die_ids_stays_within_the_limit_and_spares_a_chip_with_faults() {
    let mut bench = Bench::new(1);
    bench.max_bytes = 512 << 10;
    bench.blip(0, HARMFUL, Level::Separate);
    for number in 0..80 {
        bench.set_die(0, Some(&format!("other-{number}")));
        for code in 0..30 {
            bench.blip(0, code, Level::NotHandle);
        }
        let sizes = bench.write().directory().sizes().unwrap();
        assert!(sizes.len() <= 65 && sizes.values().sum::<u64>() <= bench.max_bytes);
    }
    assert!(bench.tracker.records.len() <= 65);
    assert_eq!(bench.entries("D0", kind::REASON).len(), 1);
}

#[test]
fn a_limited_answer_leaves_out_pods_before_faults() {
    let mut bench = Bench::new(1);
    bench.blip(0, HARMFUL, Level::Separate).wait(HOUR);
    for number in 0..20 {
        bench.run_pods(0, &[&format!("pod-{number}")]).decide();
    }
    let bytes = fs::read(bench.write().path("D0")).unwrap();
    let labels = |query: Query| {
        let history = query.select(crate::contents::Contents::parse(&bytes), bench.now);
        (history.entries.iter().map(Entry::what).collect::<Vec<_>>().join(", "), history.omitted)
    };
    let query = Query { limit: 3, ..Query::default() };
    assert_eq!(labels(query.clone()), ("slot, fault 80E01801, pod".to_owned(), 19));
    assert_eq!(labels(Query { since: Some(SECOND), ..query }), ("pod, pod, pod".to_owned(), 17));
}
