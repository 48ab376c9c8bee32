//! The reasons `testing`, `test-failed` and `untested`. They only withhold a chip.

use npu_agent_model::{Cause, EndCondition, Impact, Reason, Timestamp};
use npu_hal::DeviceId;

use super::readiness::occasion;
use super::record::Occasion;
use super::run::Phase;
use super::{Acceptance, Chip};

const PASS_OR_RELEASE: &str = "ends when the acceptance test passes, or with `npu-agent release`";

fn withholding(cause: Cause, since: Timestamp, way_out: &'static str) -> Reason {
    let end_condition = EndCondition::Described(way_out);
    Reason { cause, impact: Impact::Withhold, since, end_condition }
}

impl Acceptance {
    /// `others` are the chip's other reasons.
    pub fn reasons(&self, id: &DeviceId, others: &[Reason]) -> Vec<Reason> {
        let Some(chip) = self.chips.get(id) else { return Vec::new() };
        let failure = chip.record.failed.map(|since| {
            let way_out = "ends when `npu-agent test` passes, or with `npu-agent release`";
            withholding(Cause::TestFailed, since, way_out)
        });
        let progress = self.testing(id, chip).or_else(|| untested(chip, others));
        failure.into_iter().chain(progress).collect()
    }

    fn testing(&self, id: &DeviceId, chip: &Chip) -> Option<Reason> {
        let (since, doing) = match (self.run_on(id), &chip.aftermath) {
            (Some(run), _) => match &run.phase {
                Phase::Stopping(interruption) => {
                    (run.since, format!("is being stopped, because {}", interruption.why))
                }
                _ => (run.since, "is running".to_owned()),
            },
            (None, Some(aftermath)) if aftermath.pass.is_some() => {
                (aftermath.since, "has ended, and the chip is being checked for faults".to_owned())
            }
            _ => return None,
        };
        Some(withholding(Cause::Testing(doing), since, PASS_OR_RELEASE))
    }
}

/// This is shown only once the fault, separation or reset that calls for the test has ended.
fn untested(chip: &Chip, others: &[Reason]) -> Option<Reason> {
    let since = chip.record.waiting_since()?;
    let is_not_over =
        |other: &Reason| occasion(other).is_some() || matches!(other.cause, Cause::Resetting(_));
    if others.iter().any(is_not_over) {
        return None;
    }
    let mut text = match chip.record.needed.map(|need| need.after) {
        Some(Occasion::Fault) => "it needs an acceptance test after its fault",
        Some(Occasion::Separation) => "it needs an acceptance test after its separation",
        Some(Occasion::Reset) => "it needs an acceptance test after its reset",
        Some(Occasion::Arrival) => "it is new in its slot, and needs an acceptance test",
        None => "an operator has asked for an acceptance test",
    }
    .to_owned();
    if let Some(why) = &chip.delayed_by {
        text += &format!(", which waits because {why}");
    }
    Some(withholding(Cause::Untested(text), since, PASS_OR_RELEASE))
}
