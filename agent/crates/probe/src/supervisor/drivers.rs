//! Runs a supervisor for each of the node's drivers.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{PartitionCommand, ResetCommand};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::driver::{self, CoreCommand};
use crate::config::DriverConfig;

/// Starts the supervisors, and passes each command to the one for its chip's driver.
pub async fn supervise(
    config: DriverConfig,
    mut resets: mpsc::UnboundedReceiver<ResetCommand>,
    mut partition_commands: mpsc::UnboundedReceiver<PartitionCommand>,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let mut supervisors = JoinSet::new();
    let mut queues = BTreeMap::new();
    for &kind in &config.drivers {
        let (queue, commands) = mpsc::unbounded_channel();
        queues.insert(kind, queue);
        let supervisor =
            driver::run(kind, config.clone(), commands, engine.clone(), reader.clone());
        supervisors.spawn(supervisor);
    }
    loop {
        let (id, command) = tokio::select! {
            Some(command) = resets.recv() => (command.target.clone(), CoreCommand::Reset(command)),
            Some(command) = partition_commands.recv() => {
                (command.chip().clone(), CoreCommand::Partition(command))
            }
            Some(ended) = supervisors.join_next() => return ended?,
            else => bail!("no driver is supervised"),
        };
        let own_queue =
            reader.current().chip(&id).and_then(|chip| queues.get(&chip.device.backend));
        // If the core has forgotten the chip meanwhile, any probe will answer with a refusal.
        if let Some(queue) = own_queue.or(queues.values().next()) {
            let _ = queue.send(command);
        }
    }
}
