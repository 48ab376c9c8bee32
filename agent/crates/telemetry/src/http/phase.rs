//! How far the agent has started. The server answers before the engine exists.

use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_history::History;

#[expect(clippy::large_enum_variant, reason = "a process has only one value of this type")]
pub enum AgentPhase {
    /// The agent cannot start yet, for this reason.
    Waiting(String),
    Running(EngineHandle, NodeReader, History),
}
