//! The fuzz target for what `hccn_tool` prints and what a BMC replies.

use npu_agent_fuzz::{choose, join, lossy, target};

use crate::ascend::fuzz::{GROUPS, OUTPUTS, check_fields, check_roce_port, ub_ports};
use crate::bmc;

const ROCE_PORT: u8 = 0;
const UB_PORTS: u8 = 1;
const BMC: u8 = 2;

#[test]
fn fuzz_target() {
    let seed = |answers: Vec<u8>, choices: &[u8]| join(&[&answers[..], choices]);
    let mut seeds = Vec::from_iter((0..4).map(|group| seed(join(&OUTPUTS), &[ROCE_PORT, group])));
    seeds.push(seed(join(&ub_ports::OUTPUTS), &[UB_PORTS]));
    // A BMC has two answers fewer than the tool.
    seeds.push(seed(join(&[join(&bmc::fuzz::replies()), Vec::new(), Vec::new()]), &[BMC]));

    target(200, seeds, |[answers @ .., choices]: [&[u8]; 7]| {
        match choose(choices, 0, &[ROCE_PORT, UB_PORTS, BMC]) {
            ROCE_PORT => {
                let outputs = answers.map(lossy);
                check_fields(&outputs.concat());
                check_roce_port(choose(choices, 1, &GROUPS), &outputs)
            }
            UB_PORTS => ub_ports::check(&answers.map(lossy)),
            _ => bmc::fuzz::check(std::array::from_fn(|index| answers[index].to_vec())),
        }
    });
}
