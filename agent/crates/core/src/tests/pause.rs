//! A pause for maintenance.

use super::*;

impl Bench {
    fn pause(&mut self, source: PauseSource, paused: bool) -> &mut Self {
        self.input(Input::Operator(OperatorEdit::Paused(source, paused)))
    }

    fn must_close(&mut self) -> bool {
        self.decide().snapshot.driver(BackendKind::Ascend).must_close
    }
}

#[test]
fn a_paused_chip_is_only_withheld_however_long_it_is_silent_and_keeps_its_record() {
    let mut bench = Bench::new();
    bench.tick().blip(0, TWO_STRIKES).pause(PauseSource::Label, true);
    assert!(bench.must_close());
    assert_eq!(bench.wait(3_600_000).kinds(0), ["paused"]);
    assert_eq!(bench.impact(), Some(Impact::Withhold));

    assert_eq!(bench.wait(60_000).pause(PauseSource::Label, false).kinds(0), ["unchecked"]);
    assert!(bench.tick().chip().offered());
    assert!(!bench.blip(0, TWO_STRIKES).separated(), "a new driver boots the chips");
    assert!(bench.run(60).blip(0, TWO_STRIKES).separated());
}

#[test]
fn each_source_lifts_only_its_own_pause_and_both_outlast_a_reboot() {
    let mut bench = Bench::new();
    bench.pause(PauseSource::Label, true).pause(PauseSource::Command, true).tick().reboot();
    assert!(bench.pause(PauseSource::Command, false).must_close());
    assert!(!bench.pause(PauseSource::Label, false).must_close());
}

#[test]
fn a_pause_calls_off_a_reset_that_waits_and_lets_one_that_has_begun_end() {
    let resetting = |seconds| {
        let mut bench = Bench::with(2, |policy| policy.hot_reset = true);
        bench.chips[0].codes = vec![RESTART];
        bench.run(seconds).pause(PauseSource::Label, true);
        bench
    };
    let mut waiting = resetting(10);
    assert!(waiting.must_close());
    assert_eq!(waiting.run(600).resets, []);
    let refusal = waiting.act(0, Action::Reset).unwrap_err();
    let CommandError::CannotReset { blockers, .. } = refusal else { panic!("{refusal:?}") };
    assert_eq!(blockers.0[0], ResetBlocker::Paused);

    let mut begun = resetting(70);
    assert_eq!(begun.resets.len(), 1);
    assert!(!begun.must_close());
    begun.chips[0].codes.clear();
    begun.observe(Observation::Reset(ResetReport::Issued)).run(30);
    assert!(begun.must_close());
    assert_eq!(begun.chip().resets.succeeded, 1);
}
