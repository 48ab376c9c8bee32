use super::*;

#[test]
fn a_chip_is_offered_only_after_a_real_check() {
    let mut bench = Bench::new();
    assert_eq!(bench.wait(9999).decide().snapshot.chips, []);
    assert_eq!(bench.wait(1).impact(), Some(Impact::Withhold));
    assert_eq!(Bench::new().well().impact(), None);
}

#[test]
fn a_slow_driver_gives_its_chips_a_minute_and_a_hung_one_does_not() {
    let slow = || Observation::Slow(BackendKind::Ascend);
    let mut bench = Bench::new();
    assert_eq!(bench.observe(slow()).wait(59_000).decide().snapshot.chips, []);
    assert_eq!(bench.observe(slow()).open_driver().wait(59_000).decide().snapshot.chips, []);
    assert_eq!(bench.well().observe(slow()).wait(50_000).impact(), None);
    assert_eq!(bench.observe(slow()).wait(9999).impact(), None);
    assert_eq!(bench.wait(1).kinds(0), ["no-answer"]);

    assert_eq!(bench.wait(60_000).well().wait(9999).impact(), None);
    assert_eq!(bench.wait(1).kinds(0), ["no-answer"]);
}

#[test]
fn a_chip_returns_exactly_five_seconds_after_a_poll_finds_it_clear() {
    let mut bench = Bench::new();
    bench.poll(Some(Severity::Major), &[RESTART]).wait(1000).well();
    assert_eq!(bench.wait(4500).decide().deadline, bench.now.at + Duration::from_millis(500));
    assert_eq!(bench.wait(499).impact(), Some(Impact::Evict));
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
    assert_eq!(bench.chip().reasons.len(), 257);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn without_the_drivers_word_no_job_is_evicted_and_a_well_chip_returns(
        steps in prop::collection::vec((0..7u8, 0..12_000u64), 0..40),
    ) {
        let mut bench = Bench::with(1, |policy| policy.repeat = None);
        for (step, pause) in steps {
            match step {
                0 => bench.well(),
                1 => bench.fail(),
                2 => bench.discover(Vec::new()),
                3 => bench.input(crash()),
                4 => bench.poll(Some(Severity::Critical), &[HARMLESS, PRE_SEPARATE]),
                5 => bench.well().health(Ok(Health::Gone)),
                _ => bench.poll(Some(Severity::Critical), &[]),
            };
            prop_assert!(!bench.wait(pause).decide().snapshot.chips.iter().any(ChipView::must_leave));
        }
        prop_assert_eq!(bench.open_driver().well().wait(5000).impact(), None);
    }
}

#[test]
fn every_row_of_the_table_loads() {
    let policy = Policy::default();
    assert_eq!(policy.levels.len(), 802);
    assert_eq!(policy.level(FaultCode(0x80E0_1801)), Some(Level::RestartBusiness));
    assert_eq!(policy.meaning(FaultCode(0x80E0_020B)), Some("HBM critically hot"));
    assert_eq!(policy.meaning(FaultCode(0x1234_5678)), None);
}

#[test]
fn each_of_the_nine_levels_has_its_impact() {
    use Impact::*;
    let impacts = Level::named().map(|(_, level)| {
        let mut bench =
            Bench::with(1, |policy| _ = policy.levels.insert(FaultCode(UNKNOWN), level));
        bench.poll(Some(Severity::Minor), &[UNKNOWN]).impact().unwrap()
    });
    assert_eq!(impacts, [Report, Report, Evict, Evict, Evict, Evict, Withhold, Evict, Evict]);
}

#[test]
fn pre_separation_does_not_hide_a_restart_level() {
    assert!(Bench::new().poll(Some(Severity::Major), &[PRE_SEPARATE, RESTART]).chip().must_leave());
}

#[test]
fn a_network_code_never_speaks_of_the_chip() {
    let link = FaultCode(LINK_DOWN);
    for (level, healthy) in [
        (Some(Level::Restart), true),
        (Some(Level::SubHealth), false),
        (Some(Level::Separate), false),
        (None, false),
    ] {
        let mut bench = Bench::with(1, |policy| {
            policy.levels = level.map(|level| (link, level)).into_iter().collect()
        });
        let chip = bench.poll(Some(Severity::Critical), &[LINK_DOWN]).chip();
        assert_eq!((chip.network_healthy(), chip.offered()), (healthy, true), "{level:?}");
    }
}
