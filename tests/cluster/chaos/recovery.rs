//! On a healthy node, one fault must make the agent empty that reset group alone, and repair it.

use std::time::SystemTime;

use super::Chips;
use super::checker::Checker;
use super::faults::{NEEDS_RESET, clear, raise};
use super::jobs::is_resident;
use super::run::Run;
use super::settle::{run_pod, start_afresh, until_views_agree};
use super::testbed::{CHIPS, reset_group};

pub fn empty_and_repair_a_group(run: &Run, checker: &mut Checker) {
    run.step("EmptyAGroup", "");
    for (_, job) in checker.jobs.all.iter_mut().filter(|(name, _)| !is_resident(name)) {
        job.may_end = true;
    }
    until_views_agree(run, checker);

    // Without Volcano, placement fills the resident's group first.
    let resident = checker.jobs.resident_chip().unwrap();
    let near = reset_group(resident);
    let mut far = (0..CHIPS).filter(|chip| !near.contains(chip));
    let [bystander, on_healthy, on_faulty] =
        ["bystander", "on-a-healthy-chip", "on-the-faulty-chip"]
            .map(|start| checker.jobs.new_name(start));
    run_pod(run, checker, &bystander, &near - &Chips::from([resident]));
    for name in [&on_healthy, &on_faulty] {
        run_pod(run, checker, name, far.by_ref().take(1).collect());
    }
    let container = checker.jobs.all[&on_faulty].container.as_ref().unwrap();
    let chip = *container.chips.first().unwrap();

    let raised = SystemTime::now();
    raise(run, chip, NEEDS_RESET, true);
    run.wait_for("two evictions and a reset", || {
        checker.look()?;
        let faults = &run.bed.machine.state().unwrap().chips[&chip].faults;
        let evicted = [&on_healthy, &on_faulty].iter().all(|name| checker.jobs.all[*name].evicted);
        (evicted && !faults.contains_key(&NEEDS_RESET)).then_some(())
    });
    clear(run, chip, NEEDS_RESET, true);
    until_views_agree(run, checker);

    for chip in reset_group(chip) {
        let status = run.wait_for("a status", || run.bed.status());
        let test = &status["chips"][chip as usize]["last_test"];
        let passed = test["outcome"] == "passed" && run.bed.has_passed_since(chip, raised);
        run.check("a chip that was reset has passed its test", passed, || test.to_string());
    }
    let stays = !checker.jobs.all[&bystander].may_end;
    run.check("a pod on another group stays", stays, || "it has gone".to_owned());
    start_afresh(run);
}
