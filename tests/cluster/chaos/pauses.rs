//! Pauses the node and resumes it. The two ways can overlap, and each must lift only its own pause.

use serde_json::{Value, json};

use super::api::NODE;
use super::expected::Restriction;
use super::run::Run;
use super::testbed::CHIPS;

const LABEL: &str = "npu-agent.io/paused";

#[derive(Clone, Copy, Debug)]
pub enum PausedBy {
    Command,
    Label,
}

impl PausedBy {
    fn restriction(self) -> Restriction {
        match self {
            Self::Command => Restriction::PauseByCommand,
            Self::Label => Restriction::PauseByLabel,
        }
    }
}

/// Returns once the agent says that the driver is closed.
pub fn pause(run: &Run, by: PausedBy) {
    match by {
        PausedBy::Command => run.command("pause"),
        PausedBy::Label => {
            set_label(run, json!("true"));
            run.wait_for("the label to close the driver", || {
                let status = run.bed.status()?;
                // Only the reason's text tells this pause from one by the command.
                let is_by_label = status["chips"][0]["reasons"].to_string().contains(LABEL);
                (is_by_label && status["driver_closed"] == true).then_some(())
            });
        }
    }
    for chip in 0..CHIPS {
        run.expected().restrict(chip, by.restriction());
    }
}

pub fn resume(run: &Run, by: PausedBy) {
    for chip in 0..CHIPS {
        run.expected().lift(chip, by.restriction());
    }
    match by {
        PausedBy::Command => run.command("resume"),
        PausedBy::Label => set_label(run, Value::Null),
    }
}

fn set_label(run: &Run, value: Value) {
    let patch = json!({"metadata": {"labels": {LABEL: value}}}).to_string();
    run.wait_for("a change of the node's label", || run.bed.request("PATCH", NODE, &patch));
}
