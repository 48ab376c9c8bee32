//! The `pause` and `resume` commands, inside the agent.

use std::time::Duration;

use npu_agent_engine::{EngineError, EngineHandle, NodeReader};
use npu_agent_model::{Input, OperatorEdit, PauseSource};
use thiserror::Error;
use tokio::time::timeout;

/// Together these stay below the time that a client waits.
const STORE_LIMIT: Duration = Duration::from_secs(5);
const CLOSE_LIMIT: Duration = Duration::from_secs(8);

#[derive(Debug, Error)]
pub enum PauseError {
    #[error("not stored, so the change holds for now, and a restart would undo it: {0}")]
    NotStored(EngineError),
    #[error(
        "the node is paused, but the driver is not closed yet, because a reset is under way or a \
         driver call or acceptance test is stuck. Run `npu-agent pause` again until it succeeds"
    )]
    StillOpen,
}

async fn set(engine: &EngineHandle, paused: bool) -> Result<(), PauseError> {
    engine.send([Input::Operator(OperatorEdit::Paused(PauseSource::Command, paused))]).await;
    engine.stored_twice(STORE_LIMIT).await.map_err(PauseError::NotStored)
}

/// Succeeds only once the driver is closed, so that a script can go on to its installer.
pub async fn pause(engine: &EngineHandle, reader: &NodeReader) -> Result<String, PauseError> {
    set(engine, true).await?;
    let mut snapshots = reader.snapshot.clone();
    let closed = snapshots.wait_for(|snapshot| snapshot.closed_for_pause());
    if !matches!(timeout(CLOSE_LIMIT, closed).await, Ok(Ok(_))) {
        return Err(PauseError::StillOpen);
    }
    let busy = reader.current().chips.iter().filter(|chip| !chip.holders.is_empty()).count();
    let mut text = "The node is paused, and the driver is closed.".to_owned();
    if busy > 0 {
        text +=
            &format!(" Pods still have {busy} of its chips, and no fault of theirs will be seen.");
    }
    Ok(text)
}

pub async fn resume(engine: &EngineHandle, reader: &NodeReader) -> Result<String, PauseError> {
    let was_paused = reader.current().pause.is_some();
    set(engine, false).await?;
    Ok(match reader.current().pause {
        Some(pause) => format!("The node is still paused. That {}.", pause.way_out()),
        None if was_paused => "The node has resumed. Chips are offered as they answer.".to_owned(),
        None => "The node was not paused.".to_owned(),
    })
}
