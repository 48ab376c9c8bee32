//! The server's switches, as a source of alarms.

use std::convert::Infallible;
use std::path::PathBuf;
use std::thread::sleep;

use anyhow::{Context, Result};
use npu_hal::Host;
use npu_hal::ascend::switches::{LIBRARY, Switches};

use super::ProbeConfig;
use super::alarms::Watched;
use super::reporter::Reporter;
use crate::config::BackendChoice;
use npu_agent_model::{Observation, Source};
use npu_agent_mindcluster::switch_faults;
use npu_agent_engine::{ProblemKind, NodeReader};

pub struct ServerSwitches;

fn library(assignment: &ProbeConfig) -> Option<PathBuf> {
    Switches::locate(&Host::new(&assignment.host_root), assignment.driver_library.as_deref())
}

impl Watched for ServerSwitches {
    const SOURCE: Source = Source::Switch;
    const TOPIC: ProblemKind = ProblemKind::Switches;
    const NAME: &str = "the switches";
    const POLLS_PER_READ: u32 = 1;

    async fn wanted(reader: &NodeReader) -> Result<()> {
        let mut snapshots = reader.snapshot.clone();
        snapshots.wait_for(|it| it.chips.iter().any(|chip| chip.device.fabric.switched)).await?;
        Ok(())
    }

    /// The library comes with the driver.
    async fn outlived(reader: &NodeReader) -> Result<()> {
        let version = reader.current().driver_version.clone();
        reader.snapshot.clone().wait_for(|it| it.driver_version != version).await?;
        Ok(())
    }

    fn absence(assignment: &ProbeConfig) -> Option<String> {
        let absent = assignment.backend != BackendChoice::Mock && library(assignment).is_none();
        absent.then(|| format!("the driver has no {LIBRARY}"))
    }

    fn report(assignment: &ProbeConfig, reporter: &Reporter) -> Result<Infallible> {
        let switches = match assignment.backend {
            BackendChoice::Mock => npu_hal_mock::open_switches(&assignment.mock_dir)?,
            _ => Switches::open(library(assignment).context("the library has gone")?)?,
        };
        loop {
            let alarms = switch_faults::alarms(&switches.faults()?);
            reporter.send(&Observation::Alarms(Source::Switch, Some(alarms)));
            sleep(assignment.timing.poll_interval * Self::POLLS_PER_READ);
        }
    }
}
