//! Seeded failures on a real node, in rounds. In a round, each kind of failure happens once and
//! overlaps the others, while pods come and go. Then the failures end, and every view of the node
//! must agree. The agent may evict pods, empty a reset group, reset it and test its chips.
//!
//! The first half of a long run also kills the agent and changes cards. In the second half one
//! process of the agent lives through all other failures, so that a leak can show.
//! `docs/development/testing.md` lists the variables that control a run.

mod acceptance;
mod admin;
mod api;
mod cards;
mod checker;
mod evictions;
mod expected;
mod failures;
mod faults;
mod growth;
mod jobs;
mod late_chips;
mod pauses;
mod plan;
mod processes;
mod recovery;
mod restrictions;
mod run;
mod settle;
mod testbed;
mod usage;
mod views;

use std::collections::BTreeSet;
use std::time::Duration;

use checker::Checker;
use fastrand::Rng;
use growth::UsageLog;
use plan::Restarts;
use run::Run;
use testbed::Testbed;

const DEFAULT_SEED: u64 = 1;
const TICK: Duration = Duration::from_millis(250);
/// Other failures often keep a reset from happening, so one is made sure of after this many rounds.
const ROUNDS_PER_REPAIR: u32 = 4;

type Chips = BTreeSet<u32>;

fn duration_from(variable: &str) -> Option<Duration> {
    std::env::var(variable).ok().map(|text| humantime::parse_duration(&text).expect(variable))
}

fn round(run: &Run, checker: &mut Checker, restarts: Restarts, random: &mut Rng) {
    let resident = checker.jobs.resident_chip().unwrap();
    let plan = plan::round(random, resident, restarts);
    failures::inject_all(run, checker, plan, random);
    settle::end_failures(run, checker);
    if restarts == Restarts::Allowed {
        cards::swap_and_replace(run, checker, random);
    }
    settle::return_all_chips(run, checker);
    settle::ensure_resident(run, checker, random);
    settle::use_all_free_chips(run, checker);
}

#[test]
fn no_failure_doubles_a_chip_loses_a_separation_or_harms_a_job() {
    let seed = std::env::var("CHAOS_SEED");
    let seed = seed.map_or(DEFAULT_SEED, |seed| seed.parse().expect("CHAOS_SEED"));
    let length = duration_from("CHAOS_FOR");
    let restarts_for = duration_from("CHAOS_RESTARTS_FOR").or(length.map(|length| length / 2));
    let volcano = seed % 2 == 1;
    println!("CHAOS_SEED={seed}, volcano: {volcano}");

    let run = Run::new(Testbed::start(volcano));
    let (mut checker, mut random) = (Checker::new(&run), Rng::with_seed(seed));
    let mut usage = UsageLog::default();
    settle::ensure_resident(&run, &mut checker, &mut random);
    for number in 1.. {
        let is_late = restarts_for.is_some_and(|limit| run.elapsed() >= limit);
        let restarts = if is_late { Restarts::Never } else { Restarts::Allowed };
        run.step("Round", &format!("{number}, restarts of the agent: {restarts:?}"));
        round(&run, &mut checker, restarts, &mut random);
        let is_last = run.elapsed() >= length.unwrap_or_default();
        if is_last || number % ROUNDS_PER_REPAIR == 0 {
            recovery::empty_and_repair_a_group(&run, &mut checker);
        }
        usage.record(&run, restarts);
        if is_last {
            break;
        }
    }
    run.print_counts();
    usage.judge(&run);
    run.say(&format!("CHAOS_SEED={seed} has passed"));
}
