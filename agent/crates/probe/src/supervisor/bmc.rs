//! The host's BMC, as a source of alarms.

use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::{EngineHandle, NodeReader, ProblemKind};
use npu_agent_model::{Intervals, Source};

use super::alarms::{self, AlarmSource};
use crate::config::{BackendChoice, DriverConfig};
use crate::protocol::ProbeConfig;

/// Reports the BMC's alarms to the core, unless the policy ignores them.
pub async fn watch_host(
    config: DriverConfig,
    engine: EngineHandle,
    reader: NodeReader,
) -> Result<()> {
    alarms::watch::<HostBmc>(&config, &engine, &reader).await
}

struct HostBmc;

impl AlarmSource for HostBmc {
    const SOURCE: Source = Source::Host;
    const PROBLEM: ProblemKind = ProblemKind::Bmc;
    const NAME: &str = "the BMC";
    const NEEDS_DRIVER: bool = false;

    fn read_interval(intervals: &Intervals) -> Duration {
        intervals.bmc_read
    }

    async fn wait_until_needed(reader: &NodeReader) -> Result<()> {
        let mut policies = reader.policy.clone();
        policies.wait_for(|policy| !policy.alarms.ignored.contains(&Source::Host)).await?;
        Ok(())
    }

    async fn wait_until_obsolete(reader: &NodeReader) -> Result<()> {
        let mut policies = reader.policy.clone();
        policies.wait_for(|policy| policy.alarms.ignored.contains(&Source::Host)).await?;
        Ok(())
    }

    fn why_absent(config: &ProbeConfig) -> Option<String> {
        let absent = config.backend != BackendChoice::Mock && config.locate_ipmi_device().is_none();
        absent.then(|| format!("this host has no BMC at {}", config.ipmi_device.display()))
    }
}
