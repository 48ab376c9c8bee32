//! The server's switches, as a source of alarms.

use std::time::Duration;

use anyhow::Result;
use npu_agent_engine::{NodeReader, ProblemKind};
use npu_agent_model::{Intervals, Snapshot, Source};
use npu_hal::ascend::switches::LIBRARY;

use super::alarms::AlarmSource;
use crate::config::BackendChoice;
use crate::protocol::ProbeConfig;

pub struct ServerSwitches;

impl AlarmSource for ServerSwitches {
    const SOURCE: Source = Source::Switch;
    const PROBLEM: ProblemKind = ProblemKind::Switches;
    const NAME: &str = "the switches";
    const NEEDS_DRIVER: bool = true;

    fn read_interval(intervals: &Intervals) -> Duration {
        intervals.switch_read
    }

    async fn wait_until_needed(reader: &NodeReader) -> Result<()> {
        let mut snapshots = reader.snapshot.clone();
        snapshots.wait_for(|snapshot| should_be_read(snapshot)).await?;
        Ok(())
    }

    /// The switches' library comes with the driver, so a new driver version needs a new probe.
    async fn wait_until_obsolete(reader: &NodeReader) -> Result<()> {
        let version = reader.current().driver_version.clone();
        let mut snapshots = reader.snapshot.clone();
        snapshots
            .wait_for(|snapshot| snapshot.driver_version != version || !should_be_read(snapshot))
            .await?;
        Ok(())
    }

    fn why_absent(config: &ProbeConfig) -> Option<String> {
        let absent =
            config.backend != BackendChoice::Mock && config.locate_switch_library().is_none();
        absent.then(|| format!("the driver has no {LIBRARY}"))
    }
}

/// Their library is part of the driver, so they are not read during a pause.
fn should_be_read(snapshot: &Snapshot) -> bool {
    snapshot.pause.is_none() && snapshot.chips.iter().any(|chip| chip.device.fabric.switched)
}
