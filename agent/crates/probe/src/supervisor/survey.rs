//! Reads the driver once, for commands such as `doctor`.
//!
//! A survey goes through a probe of its own, so it cannot hang or crash the caller. It changes
//! nothing, and works beside a running agent.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use npu_agent_model::{BackendKind, Discovery, Observation};
use npu_hal::{Device, DeviceId, Error, FaultCode, Group, Health, Partition, Sample};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::library_path::library_path;
use super::presence::is_absent;
use super::process::Probe;
use crate::config::DriverConfig;
use crate::protocol::{DriverCommand, ProbeConfig};

/// How long to wait for a killed probe, which may be stuck in the kernel.
const KILL_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    /// Each chip's health, and as much of its description as is needed to offer it.
    Chips,
    /// Also its full description, and each group of readings that the settings leave on.
    Readings,
}

/// All that was observed, however the survey ended.
#[derive(Debug, Default)]
pub struct Survey {
    pub driver: BackendKind,
    /// Absent if the driver never listed its chips.
    pub discovery: Option<Discovery>,
    /// Each chip whose id is known, sorted by physical id.
    pub chips: Vec<SurveyedChip>,
    /// Why the survey is incomplete.
    pub failure: Option<Failure>,
}

#[derive(Debug, Default)]
pub struct SurveyedChip {
    pub device: Device,
    /// If this is false, `device` is the backend's provisional description.
    pub described: bool,
    /// Absent if the chip never answered.
    pub health: Option<Result<Health, Error>>,
    /// Why the card's controller counts as silent.
    pub controller_silent: Option<String>,
    pub partitions: Vec<Partition>,
    pub samples: BTreeMap<Group, Sample>,
    /// The groups that were requested and never reported.
    pub unanswered: Vec<Group>,
    pub fault_texts: BTreeMap<FaultCode, String>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// The driver could not be opened, for this reason.
    #[error("{0}")]
    Unavailable(String),
    /// The driver's process ended, in this way.
    #[error("{0}")]
    Crashed(String),
    /// Some call had not returned after this long.
    #[error("the driver did not answer every call within {}", humantime::format_duration(*.0))]
    Silent(Duration),
}

/// Surveys each configured driver that is present on the host. If none is, it surveys them all.
pub async fn survey_all(config: &DriverConfig, depth: Depth, limit: Duration) -> Vec<Survey> {
    let mut drivers = config.drivers.clone();
    drivers.retain(|driver| !is_absent(*driver, config));
    if drivers.is_empty() {
        drivers.clone_from(&config.drivers);
    }
    let mut tasks = JoinSet::new();
    for driver in drivers {
        let config = config.clone();
        tasks.spawn(async move { survey(driver, &config, depth, limit).await });
    }
    let mut surveys = tasks.join_all().await;
    surveys.sort_by_key(|survey| survey.driver);
    surveys
}

/// Returns as soon as every chip has answered, and soon after `limit` in any case.
pub async fn survey(
    driver: BackendKind,
    config: &DriverConfig,
    depth: Depth,
    limit: Duration,
) -> Survey {
    let mut requested = Vec::new();
    if depth == Depth::Readings {
        let schedule = config.timing.schedule().into_iter().chain(config.timing.link_schedule());
        requested.extend(schedule.map(|(group, _)| group));
    }
    let mut collector = Collector { requested, discovery: None, chips: BTreeMap::new() };
    let mut probe_config = ProbeConfig::for_driver(driver, config, false);
    probe_config.modes = probe_config.modes.names_only();
    let spawned = library_path(&probe_config).and_then(|path| Probe::spawn(&probe_config, &path));
    let failure = match spawned {
        Ok(mut probe) => {
            let outcome = timeout(limit, collector.collect(&mut probe)).await;
            let _ = timeout(KILL_WAIT, probe.kill()).await;
            outcome.unwrap_or(Some(Failure::Silent(limit)))
        }
        Err(error) => {
            Some(Failure::Unavailable(format!("cannot start the driver's process: {error:#}")))
        }
    };
    collector.into_survey(driver, failure)
}

/// The `LD_LIBRARY_PATH` that the Ascend driver's own tools need. This may block.
pub fn ascend_library_path(config: &DriverConfig) -> anyhow::Result<OsString> {
    library_path(&ProbeConfig::for_driver(BackendKind::Ascend, config, false))
}

/// A survey in progress.
struct Collector {
    requested: Vec<Group>,
    discovery: Option<Discovery>,
    /// Each chip, with the number of its descriptions so far. The second one is the full one.
    chips: BTreeMap<DeviceId, (SurveyedChip, usize)>,
}

impl Collector {
    async fn collect(&mut self, probe: &mut Probe) -> Option<Failure> {
        while !self.is_complete() {
            match probe.next().await {
                Some(Observation::Unavailable(why)) => return Some(Failure::Unavailable(why)),
                Some(observation) => {
                    if matches!(observation, Observation::Discovery(_)) && self.discovery.is_none()
                    {
                        // If the probe has died, the next read says how.
                        let _ = probe.send(&DriverCommand::TakeOver);
                    }
                    self.record(observation);
                }
                None => return Some(Failure::Crashed(probe.exit_reason().await)),
            }
        }
        None
    }

    fn chip(&mut self, id: DeviceId) -> &mut SurveyedChip {
        &mut self.chips.entry(id).or_default().0
    }

    fn record(&mut self, observation: Observation) {
        match observation {
            Observation::Described(device) => {
                let (chip, descriptions) = self.chips.entry(device.id.clone()).or_default();
                chip.device = *device;
                chip.described = true;
                *descriptions += 1;
            }
            Observation::Discovery(discovery) => {
                for sketch in &discovery.sketches {
                    let chip = self.chip(sketch.id.clone());
                    if !chip.described {
                        chip.device = sketch.clone();
                    }
                }
                for device in &discovery.unlisted {
                    let chip = self.chip(device.id.clone());
                    chip.device = device.clone();
                    chip.health = Some(Ok(Health::Gone));
                }
                self.discovery = Some(discovery);
            }
            Observation::Health(id, health) => self.chip(id).health = Some(health),
            Observation::ControllerSilent(id, why) => self.chip(id).controller_silent = why,
            Observation::Partitions(id, Ok(listed)) => self.chip(id).partitions = listed,
            Observation::Sample(id, group, sample, _) => {
                self.chip(id).samples.insert(group, sample);
            }
            Observation::FaultText(id, code, text) => {
                self.chip(id).fault_texts.insert(code, text);
            }
            _ => {}
        }
    }

    fn is_complete(&self) -> bool {
        let answered = |(chip, descriptions): &(SurveyedChip, usize)| {
            let fully_read = *descriptions > 1 && self.unanswered(chip).is_empty();
            // Nothing is read from a chip that cannot describe itself.
            chip.health.is_some() && (self.requested.is_empty() || !chip.described || fully_read)
        };
        self.discovery.as_ref().is_some_and(|discovery| discovery.unidentified == 0)
            && self.chips.values().all(answered)
    }

    fn unanswered(&self, chip: &SurveyedChip) -> Vec<Group> {
        if !chip.described {
            return Vec::new();
        }
        let missing = self.requested.iter().filter(|group| !chip.samples.contains_key(group));
        missing.copied().collect()
    }

    fn into_survey(mut self, driver: BackendKind, failure: Option<Failure>) -> Survey {
        let mut chips = Vec::new();
        for (id, (mut chip, _)) in std::mem::take(&mut self.chips) {
            chip.unanswered = self.unanswered(&chip);
            chip.device.id = id;
            chips.push(chip);
        }
        chips.sort_by_key(|chip| chip.device.physical);
        Survey { driver, discovery: self.discovery, chips, failure }
    }
}
