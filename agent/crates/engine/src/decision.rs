//! One output of the core, for a task that must see the snapshot and the transitions together.

use std::sync::Arc;

use npu_agent_model::{ResetCommand, Snapshot, Timestamp, Transition};

#[derive(Default)]
pub struct Decision {
    pub now: Timestamp,
    pub snapshot: Arc<Snapshot>,
    /// What led to this snapshot from the last one.
    pub transitions: Arc<[Transition]>,
    /// The reset that the probe has been told to make.
    pub reset: Option<ResetCommand>,
}
