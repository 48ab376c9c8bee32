//! After the last round: the agent still empties a reset group, and only that group, and repairs it.

use super::abuse::{NEEDS_RESET, clear, raise, reset_group};
use super::calm::{agree, run_pod};
use super::invariants::Witness;
use super::jobs::RESIDENT;
use super::stage::CHIPS;
use super::{Chips, Run};
use crate::lab::eventually;

pub fn empty_and_repair_a_group(run: &Run, witness: &mut Witness) {
    run.step("EmptyAGroup", "");
    for (_, job) in witness.jobs.all.iter_mut().filter(|(name, _)| *name != RESIDENT) {
        job.may_end = true;
    }
    agree(run, witness);

    // Without Volcano, placement fills the resident's group first.
    let resident = witness.jobs.resident_chip();
    let near = reset_group(resident);
    let mut far = (0..CHIPS).filter(|chip| !near.contains(chip));
    run_pod(run, witness, "bystander", &near - &Chips::from([resident]));
    for name in ["on-a-healthy-chip", "on-the-faulty-chip"] {
        run_pod(run, witness, name, far.by_ref().take(1).collect());
    }
    let container = witness.jobs.all["on-the-faulty-chip"].container.as_ref().unwrap();
    let chip = *container.chips.first().unwrap();

    raise(run, chip, NEEDS_RESET, true);
    eventually("two evictions and a reset", || {
        witness.look()?;
        let faults = &run.stage.machine.state().unwrap().chips[&chip].faults;
        let evicted = ["on-a-healthy-chip", "on-the-faulty-chip"]
            .iter()
            .all(|name| witness.jobs.all[*name].evicted);
        (evicted && !faults.contains_key(&NEEDS_RESET)).then_some(())
    });
    clear(run, chip, NEEDS_RESET, true);
    agree(run, witness);

    let status = eventually("a status", || run.stage.status());
    let test = &status["chips"][chip as usize]["last_test"];
    run.check("a repaired chip has passed its test", test["outcome"] == "passed", || {
        test.to_string()
    });
    let bystander = &witness.jobs.all["bystander"];
    run.check("a pod on another group stays", !bystander.may_end, || "it has gone".to_owned());
}
