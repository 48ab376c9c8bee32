//! The host's BMC, as a source of alarms.

use std::convert::Infallible;
use std::path::PathBuf;
use std::thread::sleep;

use anyhow::{Context, Result};
use npu_hal::bmc::Bmc;
use npu_hal::{Error, ErrorKind, Host};

use super::ProbeConfig;
use super::alarms::{self, Absent, Watched};
use super::reporter::Reporter;
use crate::config::{BackendChoice, Settings};
use npu_agent_model::{Observation, Origin, Source};
use npu_agent_engine::EngineHandle;
use npu_agent_mindcluster::host_faults;
use npu_agent_engine::{ProblemKind, NodeReader};

pub struct HostBmc;

pub async fn watch_host(settings: Settings, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    alarms::watch::<HostBmc>(&settings, &engine, &reader).await
}

fn device(assignment: &ProbeConfig) -> Option<PathBuf> {
    Host::new(&assignment.host_root).locate(&assignment.ipmi_device)
}

fn open(assignment: &ProbeConfig) -> Result<Bmc> {
    match assignment.backend {
        BackendChoice::Mock => npu_hal_mock::open_bmc(&assignment.mock_dir),
        _ => Ok(Bmc::open(&device(assignment).context("the device has gone")?)?),
    }
}

async fn until_ignored_is(ignored: bool, reader: &NodeReader) -> Result<()> {
    let mut policies = reader.policy.subscribe();
    policies.wait_for(|it| it.alarms.ignored.contains(&Source::Host) == ignored).await?;
    Ok(())
}

impl Watched for HostBmc {
    const SOURCE: Source = Source::Host;
    const TOPIC: ProblemKind = ProblemKind::Bmc;
    const NAME: &str = "the BMC";
    /// It is a slow processor that others need too. NodeD refuses to read it more than once a minute.
    const POLLS_PER_READ: u32 = 60;

    async fn wanted(reader: &NodeReader) -> Result<()> {
        until_ignored_is(false, reader).await
    }

    async fn outlived(reader: &NodeReader) -> Result<()> {
        until_ignored_is(true, reader).await
    }

    fn absence(assignment: &ProbeConfig) -> Option<String> {
        let absent = assignment.backend != BackendChoice::Mock && device(assignment).is_none();
        absent.then(|| format!("this host has no BMC at {}", assignment.ipmi_device.display()))
    }

    fn report(assignment: &ProbeConfig, reporter: &Reporter) -> Result<Infallible> {
        let mut bmc = open(assignment).map_err(|error| match error.downcast_ref() {
            Some(Error { kind: ErrorKind::Unsupported, detail, .. }) => {
                Absent(format!("this host's BMC is of another kind ({detail})")).into()
            }
            _ => error,
        })?;
        let mut identified = false;
        loop {
            let alarms = bmc.alarms()?.iter().map(host_faults::alarm).collect();
            reporter.send(&Observation::Alarms(Source::Host, Some(alarms)));
            // Alarms matter more, so they come first and do not depend on this.
            if !identified {
                let read = bmc.serial_number();
                identified = read.is_ok();
                let origin = Origin::Found { serial_number: read.ok().flatten() };
                reporter.send(&Observation::Origin(Source::Host, origin));
            }
            sleep(assignment.timing.poll_interval * Self::POLLS_PER_READ);
        }
    }
}
