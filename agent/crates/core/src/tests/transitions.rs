//! What the core tells the log and Events.

use super::*;

fn changes(bench: &mut Bench) -> Vec<String> {
    let describe = |transition| match transition {
        Transition::ReasonBegan { reason, .. } => format!("{} began", reason.cause.kind()),
        Transition::ReasonEnded { reason, .. } => format!("{} ended", reason.cause.kind()),
        Transition::VerdictChanged { chip, before } => {
            format!("{before:?} to {:?}", chip.verdict())
        }
        Transition::OperatorActed(_) => "operator".to_owned(),
        other => format!("{other:?}"),
    };
    bench.decide().transitions.into_iter().map(describe).collect()
}

#[test]
fn each_change_is_reported_once() {
    let mut bench = Bench::new();
    bench.tick().poll(Some(Severity::Major), &[RESTART]);
    assert_eq!(changes(&mut bench), ["fault began", "Some(Fit) to Faulty"]);
    bench.act(0, Action::Cordon { note: None }).unwrap();
    assert_eq!(changes(&mut bench), ["operator", "cordon began"]);
    assert_eq!(changes(bench.well()), [""; 0], "the fault has only begun to settle");
    bench.now.at = bench.now.at + TIMING.recovery_delay;
    assert_eq!(changes(&mut bench), ["fault ended", "Some(Faulty) to Withheld"]);
    assert_eq!(changes(&mut bench), [""; 0]);
}
