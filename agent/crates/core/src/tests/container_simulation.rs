//! `container-recovery` when the agent is killed at any step, among other mishaps.

use super::container_bench::Host;
use super::*;

const NAMES: [&str; 4] = ["job", "neighbour", "wide", "other"];

#[derive(Clone, Debug)]
enum Event {
    /// One second, up to the point before the client acts.
    Poll,
    Serve,
    Run(u32),
    Kill,
    /// The agent is killed between the runtime's work and the report of it.
    KillAfterOrders,
    Fault(usize),
    Clear(usize),
    DiskFull(bool),
    RuntimeDown(bool),
    OperatorStarts(usize),
    OperatorStops(usize),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => Just(Event::Poll),
        8 => Just(Event::Serve),
        3 => (1..15_u32).prop_map(Event::Run),
        3 => Just(Event::Kill),
        2 => Just(Event::KillAfterOrders),
        1 => (0..2_usize).prop_map(Event::Fault),
        1 => (0..2_usize).prop_map(Event::Clear),
        1 => prop::bool::weighted(0.3).prop_map(Event::DiskFull),
        1 => prop::bool::weighted(0.3).prop_map(Event::RuntimeDown),
        1 => (0..NAMES.len()).prop_map(Event::OperatorStarts),
        1 => (0..NAMES.len()).prop_map(Event::OperatorStops),
    ]
}

fn faulty_host() -> Host {
    let mut host = Host::new(ContainerRecovery::Group);
    for (name, chips) in NAMES.into_iter().zip([&[0][..], &[1], &[1, 2], &[3]]) {
        host.add(name, chips);
    }
    host.fault(0);
    host
}

#[test]
fn one_kill_at_any_step_changes_nothing_about_the_result() {
    for step in 0..56 {
        for loses_report in [false, true] {
            // These steps come before the first stop, the second one and the start.
            if loses_report && ![0, 5, 30].contains(&step) {
                continue;
            }
            let mut host = faulty_host();
            for half_second in 0..step {
                if half_second % 2 == 0 {
                    host.pass(SECOND).poll()
                } else {
                    host.serve()
                };
            }
            if loses_report {
                host.dies_after_orders = true;
            } else {
                host.restart();
            }
            host.run_until(|host| host.jobs["job"].starts > 0 && host.view().tracked.is_empty());
            let handled = NAMES.map(|name| host.handled(name));
            // A kill just before the driver is called counts as a reset that did not help.
            let rounds = handled[1].0;
            assert!((1..=2).contains(&rounds), "step {step}");
            assert_eq!(
                handled,
                [(1, 1), (rounds, rounds), (rounds, rounds), (0, 0)],
                "step {step}"
            );
            assert_eq!(host.bench.resets.len(), 1, "step {step}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn whatever_happens_exactly_what_was_stopped_is_started(events in prop::collection::vec(event(), 0..60)) {
        let mut host = faulty_host();
        // An operator stopped these while the agent's own stop was stored and unanswered, which
        // nothing can tell apart.
        let mut ambiguous = BTreeSet::new();
        for event in events {
            match event {
                Event::Poll => _ = host.pass(SECOND).poll(),
                Event::Serve => _ = host.serve(),
                Event::Run(seconds) => _ = host.run(seconds),
                Event::Kill => _ = host.restart(),
                Event::KillAfterOrders => host.dies_after_orders = true,
                Event::Fault(chip) => _ = host.fault(chip),
                Event::Clear(chip) => host.bench.chips[chip].codes.clear(),
                Event::DiskFull(full) => host.bench.disk_full = full,
                Event::RuntimeDown(down) => host.runtime_is_down = down,
                Event::OperatorStarts(index) => host.job(NAMES[index]).begin_run(),
                Event::OperatorStops(index) => {
                    let (name, now) = (NAMES[index], host.bench.now);
                    if host.view().tracked.iter().any(|it| it.name == name && !it.stopped) {
                        ambiguous.insert(name);
                    }
                    host.job(name).end_run(now);
                }
            }
        }
        (host.bench.disk_full, host.runtime_is_down) = (false, false);
        host.bench.chips.iter_mut().for_each(|chip| chip.codes.clear());
        host.run(2).run_until(|host| host.view().tracked.is_empty());

        prop_assert!(host.wrongly_started.iter().all(|name| ambiguous.contains(name)));
        prop_assert_eq!(host.handled("other"), (0, 0));
        for (name, job) in &host.jobs {
            prop_assert!(!job.stopped_by_agent, "{} was left stopped", name);
        }
    }
}
