//! Chooses between the DRA driver and the device plugin.

use anyhow::Result;
use npu_agent_api::Api;
use npu_agent_engine::{EngineHandle, NodeReader};

use crate::config::PluginConfig;
use crate::{device_plugin, dra};

/// Offers chips to kubelet, and learns from it which pod holds each. Returns only on a failure.
pub async fn serve(
    config: PluginConfig,
    api: Api,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    if config.dra && config.registers {
        dra::serve(config, api, engine, reader).await
    } else {
        device_plugin::serve(config, api, engine, reader).await
    }
}
