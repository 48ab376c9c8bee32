use std::time::{Duration, SystemTime};

use npu_hal::{Assertion, Error, ErrorKind, FaultCode, FaultEvent, Health, PhysicalId, Severity};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

pub const TIMING: Timing = Timing {
    poll_interval: Duration::from_secs(1),
    answer_timeout: Duration::from_secs(10),
    recovery_delay: Duration::from_secs(5),
};
const HARMLESS: u64 = 0x80E0_0209;
const PRE_SEPARATE: u64 = 0x8118_043C;
const RESTART: u64 = 0x80E1_8000;
const UNKNOWN: u64 = 0x1234_5678;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(910),
        failure_persistence: None,
        ..Default::default()
    }
}

pub fn device(number: u32) -> Device {
    let mut device = Device::default();
    (device.id, device.physical) = (DeviceId(format!("chip-{number}")), PhysicalId(number));
    device
}

/// A core with one chip, on a clock that the test moves.
struct Bench {
    core: Core,
    now: Stamp,
}

impl Bench {
    fn new() -> Self {
        let now = Stamp { at: Moment::default(), wall: SystemTime::UNIX_EPOCH };
        let mut bench = Self { core: Core::new(TIMING), now };
        bench.observe(Observation::Described(Box::new(device(0))));
        bench.roster(vec![device(0).id]);
        bench
    }

    fn observe(&mut self, observation: Observation) -> &mut Self {
        self.core.handle(Input::Driver(observation), self.now);
        self
    }

    fn roster(&mut self, described: Vec<DeviceId>) -> &mut Self {
        self.observe(Observation::Roster(Roster { described, ..Roster::default() }))
    }

    fn health(&mut self, health: Result<Health, Error>) -> &mut Self {
        self.observe(Observation::Health(device(0).id, health))
    }

    fn poll(&mut self, alarm: Option<Severity>, codes: &[u64]) -> &mut Self {
        let codes = Ok(codes.iter().copied().map(FaultCode).collect());
        self.health(Ok(Health::Present { alarm, codes }))
    }

    fn well(&mut self) -> &mut Self {
        self.poll(None, &[])
    }

    fn fail(&mut self) -> &mut Self {
        self.health(Err(Error::new(ErrorKind::Failed, "health", "timed out")))
    }

    fn event(&mut self, code: u64, assertion: Assertion, severity: Severity) -> &mut Self {
        let event = FaultEvent { code: FaultCode(code), assertion, severity, text: String::new() };
        self.observe(Observation::Event(device(0).id, event))
    }

    fn wait(&mut self, milliseconds: u64) -> &mut Self {
        self.now.at = self.now.at + Duration::from_millis(milliseconds);
        self.core.advance(self.now);
        self
    }

    fn impact(&mut self) -> Option<Impact> {
        self.core.advance(self.now).0.chips[0].reasons.first().map(|reason| reason.impact)
    }
}

#[test]
fn a_chip_is_offered_only_after_a_real_check() {
    let mut bench = Bench::new();
    assert_eq!(bench.impact(), Some(Impact::Withhold));
    assert_eq!(bench.well().impact(), None);
}

#[test]
fn a_chip_returns_exactly_five_seconds_after_a_poll_finds_it_clear() {
    let mut bench = Bench::new();
    bench.poll(Some(Severity::Major), &[RESTART]).wait(1000).well();
    assert_eq!(bench.wait(4999).impact(), Some(Impact::Evict));
    assert_eq!(bench.wait(1).impact(), None);
}

#[test]
fn a_poll_that_was_under_way_does_not_clear_a_new_fault() {
    let mut bench = Bench::new();
    bench.well().event(RESTART, Assertion::Raised, Severity::Major).well();
    assert_eq!(bench.wait(9000).impact(), Some(Impact::Evict));
    assert_eq!(bench.well().wait(5000).impact(), None);
}

#[test]
fn a_recovery_event_alone_returns_nothing() {
    let mut bench = Bench::new();
    bench.poll(Some(Severity::Major), &[RESTART]).event(
        RESTART,
        Assertion::Recovered,
        Severity::Major,
    );
    assert_eq!(bench.wait(9000).impact(), Some(Impact::Evict));
}

#[test]
fn a_known_code_is_graded_by_the_table_whatever_its_severity() {
    for (code, impact) in
        [(HARMLESS, Impact::Report), (PRE_SEPARATE, Impact::Withhold), (RESTART, Impact::Evict)]
    {
        for severity in [Severity::Minor, Severity::Critical] {
            assert_eq!(Bench::new().poll(Some(severity), &[code]).impact(), Some(impact));
        }
    }
}

#[test]
fn an_unknown_code_evicts_only_on_a_severity_that_is_surely_its_own() {
    let polled =
        |alarm, codes| Bench::new().poll(Some(alarm), codes).poll(Some(alarm), codes).impact();
    let blip = Bench::new()
        .poll(Some(Severity::Minor), &[UNKNOWN])
        .poll(Some(Severity::Major), &[UNKNOWN])
        .impact();
    assert_eq!(blip, Some(Impact::Withhold));
    assert_eq!(polled(Severity::Minor, &[UNKNOWN]), Some(Impact::Report));
    assert_eq!(polled(Severity::Major, &[UNKNOWN]), Some(Impact::Evict));
    assert_eq!(polled(Severity::Major, &[HARMLESS, UNKNOWN]), Some(Impact::Withhold));

    for (severity, impact) in
        [(Severity::Minor, Impact::Report), (Severity::Critical, Impact::Evict)]
    {
        let mut bench = Bench::new();
        bench
            .event(UNKNOWN, Assertion::Raised, severity)
            .poll(Some(Severity::Critical), &[HARMLESS, UNKNOWN]);
        assert_eq!(bench.impact(), Some(impact));
    }
}

#[test]
fn silence_withholds_after_exactly_ten_seconds() {
    let mut bench = Bench::new();
    assert_eq!(bench.well().wait(9999).fail().impact(), None);
    assert_eq!(bench.wait(1).impact(), Some(Impact::Withhold));
}

#[test]
fn work_must_leave_only_when_the_chip_is_gone_twice_running() {
    let mut bench = Bench::new();
    bench.well().health(Ok(Health::Gone)).health(Ok(Health::Gone));
    assert_eq!(bench.impact(), Some(Impact::Withhold), "two reports of one instant");
    bench.wait(1000).well().wait(1000).health(Ok(Health::Gone));
    assert_eq!(bench.impact(), Some(Impact::Withhold), "not running");
    assert_eq!(bench.wait(1000).health(Ok(Health::Gone)).impact(), Some(Impact::Evict));
}

#[test]
fn a_serious_alarm_without_a_code_withholds_when_it_lasts() {
    let unreadable = || {
        Ok(Health::Present {
            alarm: Some(Severity::Critical),
            codes: Err(Error::new(ErrorKind::Failed, "codes", "")),
        })
    };
    let mut bench = Bench::new();
    assert_eq!(bench.well().health(unreadable()).impact(), None);
    assert_eq!(bench.wait(1000).health(unreadable()).impact(), Some(Impact::Withhold));
    assert_eq!(Bench::new().health(unreadable()).impact(), Some(Impact::Withhold));

    let mut bench = Bench::new();
    bench.poll(Some(Severity::Minor), &[HARMLESS]).health(unreadable()).health(unreadable());
    assert_eq!(bench.impact(), Some(Impact::Withhold), "a harmless code does not explain it");
}

#[test]
fn a_flood_of_harmless_codes_is_bounded_and_hides_no_harmful_one() {
    let mut bench = Bench::new();
    for code in 1..5000 {
        bench.event(code, Assertion::Raised, Severity::Minor);
    }
    assert_eq!(
        bench.well().event(RESTART, Assertion::Raised, Severity::Major).impact(),
        Some(Impact::Evict)
    );
    assert_eq!(bench.core.advance(bench.now).0.chips[0].reasons.len(), 257);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn without_the_drivers_word_no_job_is_evicted_and_a_well_chip_returns(
        steps in prop::collection::vec((0..7u8, 0..12_000u64), 0..40),
    ) {
        let mut bench = Bench::new();
        for (step, pause) in steps {
            match step {
                0 => bench.well(),
                1 => bench.fail(),
                2 => bench.roster(Vec::new()),
                3 => bench.observe(Observation::Unavailable("crashed".into())),
                4 => bench.poll(Some(Severity::Critical), &[HARMLESS, PRE_SEPARATE]),
                5 => bench.well().health(Ok(Health::Gone)),
                _ => bench.poll(Some(Severity::Critical), &[]),
            };
            let (before, deadline) = bench.core.advance(bench.now);
            let quiet = deadline.is_none_or(|at| at > bench.now.at + Duration::from_millis(pause));
            prop_assert_ne!(bench.wait(pause).impact(), Some(Impact::Evict));
            prop_assert!(!quiet || bench.core.advance(bench.now).0 == before, "a change that no deadline announced");
        }
        prop_assert_eq!(bench.well().wait(5000).impact(), None);
    }
}
