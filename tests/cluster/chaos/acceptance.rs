//! The acceptance test's program. It leaves a record of its runs, and fails on the chips we choose.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::Value;

use super::admin::reasons;
use super::expected::Restriction;
use super::faults::{MAKES_FAULTY, clear, raise};
use super::run::Run;
use super::testbed::{CHIPS, Testbed};
use crate::node::Node;

pub const PROGRAM: &str = "/usr/local/bin/chaos-test";
const RECORDS: &str = "run/chaos-test";

pub fn install(node: &Node) {
    node.sh(&format!(
        "mkdir /{RECORDS}
cat >{PROGRAM} <<'END'
#!/bin/sh -e
cd /{RECORDS}
touch started-$NPU_PHYSICAL_ID
sleep 0.3
[ ! -e broken-$NPU_PHYSICAL_ID ] || exit 1
touch passed-$NPU_PHYSICAL_ID
END
chmod +x {PROGRAM}"
    ));
}

impl Testbed {
    fn test_record(&self, what: &str, chip: u32) -> PathBuf {
        self.root.join(format!("{RECORDS}/{what}-{chip}"))
    }

    pub fn last_test_start(&self, chip: u32) -> Option<SystemTime> {
        fs::metadata(self.test_record("started", chip)).ok()?.modified().ok()
    }

    pub fn has_passed_since(&self, chip: u32, time: SystemTime) -> bool {
        let passed = fs::metadata(self.test_record("passed", chip));
        passed.is_ok_and(|file| file.modified().unwrap() > time)
    }

    pub fn set_failing(&self, chip: u32, failing: bool) {
        let marker = self.test_record("broken", chip);
        if failing {
            fs::write(marker, "").unwrap();
        } else if marker.exists() {
            fs::remove_file(marker).unwrap();
        }
    }
}

/// Gives the chip a fault that clears, after which the chip fails every test.
pub fn break_chip(run: &Run, chip: u32) {
    run.bed.set_failing(chip, true);
    let code = format!("{MAKES_FAULTY:08X}");
    run.wait_for("the fault that calls for a test", || {
        // A reset or the end of a storm can clear it before the agent has seen it.
        raise(run, chip, MAKES_FAULTY, true);
        let status = run.bed.status()?;
        reasons(&status, chip).iter().any(|reason| reason["code"] == code.as_str()).then_some(())
    });
    run.expected().restrict(chip, Restriction::FailsTest);
    clear(run, chip, MAKES_FAULTY, true);
}

/// After tests that a failure has interrupted, the agent waits for up to hours, or for an operator.
/// This asks for those tests. Every other test must start by itself.
pub fn repeat_interrupted_tests(run: &Run, status: &Value) {
    let waits_long = |reason: &Value| {
        let meaning = reason["meaning"].as_str().unwrap();
        reason["kind"] == "untested"
            && ["was inconclusive", "only `npu-agent test`"].iter().any(|why| meaning.contains(why))
    };
    for chip in (0..CHIPS).filter(|chip| reasons(status, *chip).iter().any(waits_long)) {
        if run.bed.command(&format!("test {chip}")).is_ok() {
            run.step("RepeatTest", &chip.to_string());
        }
    }
}
