//! Watches what connects the chips to each other: the server's switches and the host's links.

use anyhow::Result;
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::Program;

use super::switches::ServerSwitches;
use super::{alarms, host_links};
use crate::config::DriverConfig;

pub async fn watch_fabric(
    config: DriverConfig,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    let reads_switches = config.program != Program::Exporter;
    // The host's links are shown only in the cluster's objects, which need a node name.
    let reads_host_links = config.node_name.is_some();
    tokio::select! {
        ended = alarms::watch::<ServerSwitches>(&config, &engine, &reader), if reads_switches => {
            ended
        }
        ended = host_links::watch(&config, &engine, &reader), if reads_host_links => ended,
        else => std::future::pending().await,
    }
}
