//! What joins the chips to each other, watched beside the chips themselves.

use anyhow::Result;

use super::switches::ServerSwitches;
use super::{alarms, host_links};
use crate::config::{Program, Settings};
use npu_agent_engine::EngineHandle;
use npu_agent_engine::NodeReader;

pub async fn watch_fabric(settings: Settings, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    tokio::select! {
        ended = alarms::watch::<ServerSwitches>(&settings, &engine, &reader), if settings.program != Program::Exporter => ended,
        // Only the cluster's objects show these.
        ended = host_links::watch(&settings, &engine, &reader), if settings.node_name.is_some() => ended,
        else => std::future::pending().await,
    }
}
