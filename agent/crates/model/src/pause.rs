//! A pause for maintenance: the node's chips are withheld, and the driver is closed.

use crate::time::Timestamp;

pub const PAUSED_LABEL: &str = "npu-agent.io/paused";

/// Each source sets and lifts its own pause, and the node is paused while either has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PauseSource {
    Label,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pause {
    pub since: Timestamp,
    pub by_label: bool,
    pub by_command: bool,
}

impl Pause {
    /// The pause that follows from `current` once `source` has said `paused`.
    pub fn after(
        current: Option<Self>,
        source: PauseSource,
        paused: bool,
        now: Timestamp,
    ) -> Option<Self> {
        let mut pause = current.unwrap_or(Self { since: now, by_label: false, by_command: false });
        match source {
            PauseSource::Label => pause.by_label = paused,
            PauseSource::Command => pause.by_command = paused,
        }
        (pause.by_label || pause.by_command).then_some(pause)
    }

    pub fn way_out(&self) -> &'static str {
        match (self.by_label, self.by_command) {
            (true, true) => {
                "ends with `npu-agent resume` and the removal of the node's label npu-agent.io/paused"
            }
            (true, false) => "ends when the node's label npu-agent.io/paused is removed",
            (false, _) => "ends with `npu-agent resume`",
        }
    }
}
