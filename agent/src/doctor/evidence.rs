//! What several checks need from the drivers and the API server, gathered once.

use npu_agent_api::Access;
use npu_agent_probe::survey::{Depth, Failure, Survey, SurveyedChip, survey_all};
use npu_hal::Host;

use super::api::ApiEvidence;
use super::report::Finding;
use super::timed_task::{TaskError, TimedTask, block_on};
use crate::config::{MetricChoice, Settings};

pub struct Evidence {
    pub settings: Settings,
    pub host: Host,
    /// One for each driver, the primary one first. Empty if the drivers must stay closed.
    pub surveys: Vec<Survey>,
    pub api: ApiEvidence,
}

impl Evidence {
    pub fn gather(settings: Settings, access: Access, opens_drivers: bool) -> Self {
        let limit = settings.answer_timeout;
        let driver_task = TimedTask::start(limit, {
            let settings = settings.clone();
            move || if opens_drivers { survey_drivers(settings) } else { Ok(Vec::new()) }
        });
        let api_task = TimedTask::start(limit, {
            let settings = settings.clone();
            move || block_on(ApiEvidence::gather(&settings, &access))
        });
        let surveys = driver_task
            .finish()
            .flatten()
            .unwrap_or_else(|error| failed_surveys(&settings, &error));
        let api =
            api_task.finish().flatten().unwrap_or_else(|error| ApiEvidence::failed(error.into()));
        Self { host: Host::new(&settings.host_root), surveys, api, settings }
    }

    pub fn chips(&self) -> impl Iterator<Item = &SurveyedChip> {
        self.surveys.iter().flat_map(|survey| &survey.chips)
    }

    /// Combines the findings of all drivers. Lines about any but the primary one start with its
    /// name.
    pub fn check_each_driver(&self, check: fn(&Survey, &Settings) -> Finding) -> Finding {
        let findings = self.surveys.iter().enumerate().map(|(index, survey)| {
            let mut finding = check(survey, &self.settings);
            if index > 0 {
                for line in &mut finding.seen {
                    *line = format!("{}: {line}", survey.driver.name());
                }
            }
            finding
        });
        Finding::combine(findings).unwrap_or_else(|| Finding::skipped("no driver was opened"))
    }

    pub fn expects_kubelet(&self) -> bool {
        let Settings { kubelet, node_name, device_plugin_dir, .. } = &self.settings;
        *kubelet && (node_name.is_some() || device_plugin_dir.exists())
    }
}

fn survey_drivers(mut settings: Settings) -> Result<Vec<Survey>, TaskError> {
    settings.metric_groups = MetricChoice::of(&settings).read_once();
    block_on(survey_all(&settings.driver_config(), Depth::Readings, settings.answer_timeout))
}

fn failed_surveys(settings: &Settings, error: &TaskError) -> Vec<Survey> {
    let failure = Some(Failure::Unavailable(error.to_string()));
    let failed = |driver| Survey { driver, failure: failure.clone(), ..Survey::default() };
    settings.drivers().into_iter().map(failed).collect()
}
