//! A probe that reads one source of node-wide alarms: the switches or the BMC.

use std::convert::Infallible;
use std::thread::sleep;

use anyhow::{Context, Result};
use npu_agent_mindcluster::{host_faults, switch_faults};
use npu_agent_model::{Observation, Origin, Source};
use npu_hal::ascend::switches::Switches;
use npu_hal::bmc::Bmc;
use npu_hal::{Error, ErrorKind};

use super::reporter::Reporter;
use crate::config::BackendChoice;
use crate::protocol::ProbeConfig;

/// The source is of a kind that the agent cannot read. This does not count as a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Absent(String);

/// Returns at the first failure. The supervisor then starts a new probe.
pub fn serve(source: Source, config: &ProbeConfig, reporter: &Reporter) {
    let Err(error) = match source {
        Source::Switch => report_switches(config, reporter),
        Source::Host => report_bmc(config, reporter),
    };
    let last_message = match error.downcast() {
        Ok(Absent(why)) => Observation::Origin(source, Origin::Absent(why)),
        Err(error) => Observation::Unavailable(format!("{error:#}")),
    };
    reporter.send(&last_message);
}

fn report_switches(config: &ProbeConfig, reporter: &Reporter) -> Result<Infallible> {
    let switches = match config.backend {
        BackendChoice::Mock => npu_hal_mock::open_switches(&config.mock_dir)?,
        _ => Switches::open(config.locate_switch_library().context("the library has gone")?)?,
    };
    loop {
        let alarms = switch_faults::alarms(&switches.faults()?);
        reporter.send(&Observation::Alarms(Source::Switch, Some(alarms)));
        sleep(config.timing.intervals().switch_read);
    }
}

fn report_bmc(config: &ProbeConfig, reporter: &Reporter) -> Result<Infallible> {
    let mut bmc = open_bmc(config).map_err(|error| match error.downcast_ref() {
        Some(Error { kind: ErrorKind::Unsupported, detail, .. }) => {
            Absent(format!("this host's BMC is of another kind ({detail})")).into()
        }
        _ => error,
    })?;
    let mut identified = false;
    loop {
        let alarms = bmc.alarms()?.iter().map(host_faults::alarm).collect();
        reporter.send(&Observation::Alarms(Source::Host, Some(alarms)));
        // Alarms matter more than the serial number, so they come first and do not depend on it.
        if !identified {
            let serial_number = bmc.serial_number();
            identified = serial_number.is_ok();
            let origin = Origin::Found { serial_number: serial_number.ok().flatten() };
            reporter.send(&Observation::Origin(Source::Host, origin));
        }
        // The BMC is a slow processor that other software needs too. Huawei's NodeD refuses to
        // read it more than once a minute.
        sleep(config.timing.intervals().bmc_read);
    }
}

fn open_bmc(config: &ProbeConfig) -> Result<Bmc> {
    match config.backend {
        BackendChoice::Mock => npu_hal_mock::open_bmc(&config.mock_dir),
        _ => Ok(Bmc::open(&config.locate_ipmi_device().context("the device has gone")?)?),
    }
}
