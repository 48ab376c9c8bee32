//! One look at the driver, for commands that do not stay. It goes through a probe of its own, so it
//! cannot hang or crash the caller. It only reads, and works beside a running agent.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_hal::{Device, DeviceId, Error, FaultCode, Group, Health, Partition, Sample};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::ProbeConfig;
use super::drivers::is_absent;
use super::orders::Order;
use super::process::Probe;
use crate::config::Settings;
use npu_agent_model::{BackendKind, Observation, Discovery};

/// How long to wait for a killed probe, which may be stuck in the kernel.
const TIME_TO_DIE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    /// What each chip is, as far as offering it needs, and how it is.
    Chips,
    /// Also its full description, and each group of readings that the settings leave on.
    Readings,
}

/// All that was observed, however the survey ended.
#[derive(Debug, Default)]
pub struct Survey {
    pub driver: BackendKind,
    /// Absent if the driver never listed its chips.
    pub roster: Option<Discovery>,
    /// Each chip whose id is known, by physical id.
    pub chips: Vec<SurveyedChip>,
    /// Why the survey is incomplete.
    pub failure: Option<Failure>,
}

#[derive(Debug, Default)]
pub struct SurveyedChip {
    pub device: Device,
    /// If not, `device` is the backend's guess.
    pub described: bool,
    /// Absent if the chip never answered.
    pub health: Option<Result<Health, Error>>,
    /// Why the card's controller counts as silent.
    pub controller_silent: Option<String>,
    pub partitions: Vec<Partition>,
    pub samples: BTreeMap<Group, Sample>,
    /// The groups that were wanted and never came.
    pub unanswered: Vec<Group>,
    pub fault_texts: BTreeMap<FaultCode, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The driver could not be opened, for this reason.
    Unavailable(String),
    /// The driver's process ended, in this way.
    Crashed(String),
    /// Some call had not returned after this long.
    Silent(Duration),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unavailable(why) | Self::Crashed(why) => f.write_str(why),
            Self::Silent(limit) => {
                let limit = humantime::format_duration(*limit);
                write!(f, "the driver did not answer every call within {limit}")
            }
        }
    }
}

/// One for each driver that the host has anything for, or if there is none, for all that are asked for.
pub async fn survey_all(settings: &Settings, depth: Depth, limit: Duration) -> Vec<Survey> {
    let (present, absent): (Vec<_>, _) =
        settings.drivers().into_iter().partition(|it| !is_absent(*it, settings));
    let start = |driver| {
        let settings = settings.clone();
        async move { survey(driver, &settings, depth, limit).await }
    };
    let chosen = if present.is_empty() { absent } else { present };
    let mut surveys = JoinSet::from_iter(chosen.into_iter().map(start)).join_all().await;
    surveys.sort_by_key(|survey| survey.driver);
    surveys
}

/// Returns as soon as every chip has answered, and soon after `limit` in any case.
pub async fn survey(
    driver: BackendKind,
    settings: &Settings,
    depth: Depth,
    limit: Duration,
) -> Survey {
    let timing = settings.timing();
    let groups = timing.schedule().into_iter().chain(timing.link_schedule());
    let wanted = groups.map(|(group, _)| group).filter(|_| depth == Depth::Readings).collect();
    let mut notes = Notes { wanted, roster: None, chips: BTreeMap::new() };
    let mut assignment = ProbeConfig::for_driver(driver, settings, false);
    assignment.wanted = assignment.wanted.names_only();
    let failure = match Probe::spawn(&assignment) {
        Ok(mut probe) => {
            let heard = timeout(limit, notes.listen(&mut probe)).await;
            let _ = timeout(TIME_TO_DIE, probe.end()).await;
            heard.unwrap_or(Some(Failure::Silent(limit)))
        }
        Err(error) => {
            Some(Failure::Unavailable(format!("cannot start the driver's process: {error:#}")))
        }
    };
    notes.into_survey(driver, failure)
}

struct Notes {
    wanted: Vec<Group>,
    roster: Option<Discovery>,
    /// With the number of descriptions so far. The second one is the full one.
    chips: BTreeMap<DeviceId, (SurveyedChip, usize)>,
}

impl Notes {
    async fn listen(&mut self, probe: &mut Probe) -> Option<Failure> {
        while !self.complete() {
            match probe.next().await {
                Some(Observation::Unavailable(why)) => return Some(Failure::Unavailable(why)),
                Some(observation) => {
                    if matches!(observation, Observation::Discovery(_)) && self.roster.is_none() {
                        // If the probe has died, the next read says how.
                        let _ = probe.order(&Order::TakeOver).await;
                    }
                    self.note(observation);
                }
                None => return Some(Failure::Crashed(probe.ending().await)),
            }
        }
        None
    }

    fn chip(&mut self, id: DeviceId) -> &mut SurveyedChip {
        &mut self.chips.entry(id).or_default().0
    }

    fn note(&mut self, observation: Observation) {
        match observation {
            Observation::Described(device) => {
                let (chip, descriptions) = self.chips.entry(device.id.clone()).or_default();
                (chip.device, chip.described) = (*device, true);
                *descriptions += 1;
            }
            Observation::Discovery(roster) => {
                for sketch in &roster.sketches {
                    let chip = self.chip(sketch.id.clone());
                    if !chip.described {
                        chip.device = sketch.clone();
                    }
                }
                for device in &roster.unlisted {
                    let chip = self.chip(device.id.clone());
                    (chip.device, chip.health) = (device.clone(), Some(Ok(Health::Gone)));
                }
                self.roster = Some(roster);
            }
            Observation::Health(id, health) => self.chip(id).health = Some(health),
            Observation::ControllerSilent(id, why) => self.chip(id).controller_silent = why,
            Observation::Partitions(id, Ok(listed)) => self.chip(id).partitions = listed,
            Observation::Sample(id, group, sample) => {
                self.chip(id).samples.insert(group, sample);
            }
            Observation::FaultText(id, code, text) => {
                self.chip(id).fault_texts.insert(code, text);
            }
            _ => {}
        }
    }

    fn complete(&self) -> bool {
        let answered = |(chip, descriptions): &(SurveyedChip, usize)| {
            let read = *descriptions > 1 && self.unanswered(chip).is_empty();
            // Nothing is read from a chip that cannot describe itself.
            chip.health.is_some() && (self.wanted.is_empty() || !chip.described || read)
        };
        self.roster.as_ref().is_some_and(|roster| roster.unidentified == 0)
            && self.chips.values().all(answered)
    }

    fn unanswered(&self, chip: &SurveyedChip) -> Vec<Group> {
        let missing = self.wanted.iter().filter(|group| !chip.samples.contains_key(group));
        missing.copied().filter(|_| chip.described).collect()
    }

    fn into_survey(mut self, driver: BackendKind, failure: Option<Failure>) -> Survey {
        let heard = std::mem::take(&mut self.chips).into_iter();
        let mut chips: Vec<_> = heard
            .map(|(id, (chip, _))| {
                let mut chip = SurveyedChip { unanswered: self.unanswered(&chip), ..chip };
                chip.device.id = id;
                chip
            })
            .collect();
        chips.sort_by_key(|chip| chip.device.physical);
        Survey { driver, roster: self.roster, chips, failure }
    }
}
