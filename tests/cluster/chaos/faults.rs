//! The fault codes that the test raises, and the policy that gives them their levels.

use fastrand::Rng;
use npu_hal::Severity;
use serde_json::{Value, json};
use std::time::SystemTime;

use super::run::Run;

pub const HARMLESS: u32 = 0x80E0_0209;
/// If our policy were lost, this code would make a chip faulty.
pub const HARMLESS_BY_POLICY: u32 = 0x4C4B_A00C;
pub const WITHHOLDS: u32 = 0x8118_043C;
pub const MAKES_FAULTY: u32 = 0x80E1_8402;
pub const NEEDS_RESET: u32 = 0x80E1_8000;
pub const SEPARATES_IF_REPEATED: u32 = 0x80E0_1801;

fn code_list(codes: &[u32]) -> Vec<String> {
    codes.iter().map(|code| format!("{code:08X}")).collect()
}

/// The data of the vendor's policy ConfigMap.
pub fn policy() -> Value {
    let levels = json!({
        "NotHandleFaultCodes": code_list(&[HARMLESS, HARMLESS_BY_POLICY]),
        "PreSeparateNPUCodes": code_list(&[WITHHOLDS]),
        "SeparateNPUCodes": code_list(&[MAKES_FAULTY]),
        "RestartNPUCodes": code_list(&[NEEDS_RESET, SEPARATES_IF_REPEATED]),
    });
    json!({"faultCode.json": levels.to_string(), "faultCustomization.json": null})
}

/// If the agent took any part of this, it would end jobs or lift separations.
pub fn bad_policy(random: &mut Rng) -> Value {
    let levels = [
        format!(r#"{{"SeparateNPUCodes": ["{HARMLESS:08X}", "no code"]}}"#),
        format!(r#"{{"SeparateNPUCodes": ["{HARMLESS:08X}"], "RestartNPU"#),
        "[".repeat(10_000),
    ];
    let rules = [r#"{"FaultFrequency": ["#, r#"{"FaultFrequency": "none"}"#, "\u{0}"];
    json!({"faultCode.json": random.choice(levels), "faultCustomization.json": random.choice(rules)})
}

pub fn raise(run: &Run, chip: u32, code: u32, event: bool) {
    if [MAKES_FAULTY, NEEDS_RESET, SEPARATES_IF_REPEATED].contains(&code) {
        run.expected().note_fault(chip);
    }
    if [NEEDS_RESET, SEPARATES_IF_REPEATED].contains(&code) {
        run.expected().needed_reset.insert(chip, None);
    }
    run.count("faults raised");
    run.bed.machine.raise(chip, code, Severity::Major, event).unwrap();
}

/// A reset or another failure may have cleared it already.
pub fn clear(run: &Run, chip: u32, code: u32, event: bool) {
    let _ = run.bed.machine.clear(chip, Some(code), event);
    if [NEEDS_RESET, SEPARATES_IF_REPEATED].contains(&code) {
        run.expected().needed_reset.insert(chip, Some(SystemTime::now()));
    }
}
