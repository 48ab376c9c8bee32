//! Between rounds: ends the failures, returns the chips as an operator would, and waits for every
//! view of the node to agree.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::Value;

use super::api::PODS;
use super::checker::Checker;
use super::expected::{Expected, Restriction};
use super::jobs::{Cluster, RESIDENT, has_ended, is_deleted};
use super::run::{PATIENCE, Run};
use super::testbed::CHIPS;
use super::{Chips, TICK, acceptance, views};

/// How often a long wait says what it is waiting for.
const PROGRESS_PACE: Duration = Duration::from_secs(30);

/// Separations, cordons and failed tests stay.
pub fn end_failures(run: &Run, checker: &mut Checker) {
    run.step("EndFailures", "");
    run.bed.machine.mend(None).unwrap();
    // A chip that has been faulty is tested only once its pod has gone.
    let faulty = run.expected().may_be_faulty.clone();
    for job in checker.jobs.all.values_mut() {
        job.may_end |=
            job.container.as_ref().is_some_and(|container| !container.chips.is_disjoint(&faulty));
    }
    until_views_agree(run, checker);
}

pub fn return_all_chips(run: &Run, checker: &mut Checker) {
    run.step("ReturnChips", "");
    for chip in 0..CHIPS {
        if run.expected().lift(chip, Restriction::Cordon) {
            run.command(&format!("uncordon {chip}"));
        }
        if run.expected().chips_with(Restriction::Separation).contains(&chip) {
            require_test_in_place_of(run, chip, Restriction::Separation);
            run.command(&format!("release {chip}"));
        }
        if run.expected().chips_with(Restriction::FailsTest).contains(&chip) {
            require_test_in_place_of(run, chip, Restriction::FailsTest);
            run.bed.set_failing(chip, false);
            run.command(&format!("test {chip}"));
        }
    }
    until_views_agree(run, checker);
    start_afresh(run);
}

fn require_test_in_place_of(run: &Run, chip: u32, restriction: Restriction) {
    let mut expected = run.expected();
    expected.lift(chip, restriction);
    expected.restrict(chip, Restriction::NeedsTest);
}

/// For a node whose chips are all offered. A release clears the counts and the reset budget, which
/// a long run would use up.
pub fn start_afresh(run: &Run) {
    for chip in 0..CHIPS {
        run.command(&format!("release {chip}"));
    }
    *run.expected() = Expected::default();
}

pub fn ensure_resident(run: &Run, checker: &mut Checker, random: &mut Rng) {
    if checker.jobs.resident_chip().is_none() {
        let free = until_views_agree(run, checker).report.list("");
        let name = checker.jobs.new_name(RESIDENT);
        run_pod(run, checker, &name, Chips::from([random.choice(free).unwrap()]));
    }
}

/// Shows that a pod can really get the chips that every view calls free.
pub fn use_all_free_chips(run: &Run, checker: &mut Checker) {
    let free = until_views_agree(run, checker).report.list("");
    if !free.is_empty() {
        let name = checker.jobs.new_name("job");
        let pod = run_pod(run, checker, &name, free);
        checker.jobs.delete(&name, &pod);
    }
    let cluster = until_views_agree(run, checker);
    checker.jobs.forget_ended(&cluster);
}

/// Tries again after a refusal, since a starved machine can make chips look silent for a moment.
pub fn run_pod(run: &Run, checker: &mut Checker, name: &str, chips: Chips) -> Value {
    run.wait_for(&format!("{name} to run"), || {
        let pod = checker.look()?.pods.remove(name);
        match &pod {
            None => checker.jobs.create(name, chips.clone(), false),
            Some(pod) if has_ended(pod) => {
                run.say(&format!("{name} is refused: {}", pod["status"]["message"]));
                run.bed.request("DELETE", &format!("{PODS}/{name}"), "");
            }
            Some(_) => {}
        }
        pod.filter(|_| checker.jobs.all[name].container.is_some())
    })
}

/// Meanwhile this deletes the pods that may end, and those that have not started.
pub fn until_views_agree(run: &Run, checker: &mut Checker) -> Cluster {
    let (began, mut last_said) = (Instant::now(), Instant::now());
    loop {
        let cluster = checker.look();
        let differences = cluster.as_ref().and_then(|cluster| {
            delete_ending_pods(checker, cluster);
            let status = run.bed.status()?;
            acceptance::repeat_interrupted_tests(run, &status);
            views::differences(run, checker, cluster, &status)
        });
        let differences = differences.unwrap_or_else(|| vec!["a view cannot be read".to_owned()]);
        if differences.is_empty() || began.elapsed() > PATIENCE {
            let invariant = "all views agree once the failures have ended";
            run.check(invariant, differences.is_empty(), || differences.join("\n"));
            run.say("all views agree");
            return cluster.unwrap();
        }
        if last_said.elapsed() > PROGRESS_PACE {
            last_said = Instant::now();
            run.say(&format!("the views still differ: {}", differences.join("; ")));
        }
        sleep(TICK * 3);
    }
}

fn delete_ending_pods(checker: &mut Checker, cluster: &Cluster) {
    for (name, pod) in cluster.pods.iter().filter(|(_, pod)| !is_deleted(pod)) {
        let job = &checker.jobs.all[name];
        if job.may_end || job.container.is_none() {
            checker.jobs.delete(name, pod);
        }
    }
}
