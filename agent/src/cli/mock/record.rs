//! `npu-agent mock record`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use npu_agent_model::{BackendKind, Rates, Value};
use npu_agent_probe::survey::{Depth, survey};
use npu_hal_mock::{RecordedChip, Recording};

use crate::config::Settings;

/// These readings are slow, and a machine file cannot hold them. What detectors need is still read.
const LINKS_OFF: &str =
    "network=off,roce=off,optical=off,hccs=off,pcie=off,sio=off,ub=off,vnpu=off";

pub async fn record(settings: Settings, limit: Duration) -> Result<String> {
    let metric_groups = Rates::parse(LINKS_OFF).map_err(|why| anyhow!(why))?;
    let settings = Settings { metric_groups, ..settings };
    let survey =
        survey(BackendKind::Ascend, &settings.driver_config(), Depth::Readings, limit).await;
    let failure = survey.failure.as_ref().map(ToString::to_string);
    let Some(discovery) = &survey.discovery else {
        bail!("nothing to record: {}", failure.unwrap_or_default());
    };
    let chips = survey.chips.iter().map(|chip| RecordedChip {
        device: &chip.device,
        described: chip.described,
        health: chip.health.as_ref(),
        partitions: &chip.partitions,
        samples: &chip.samples,
        unanswered: &chip.unanswered,
    });
    let recording = Recording {
        driver_version: discovery.listing.driver_version.as_deref(),
        unlisted: discovery.unnamed() + discovery.unidentified,
        no_events: discovery.no_events.as_ref().map(|error| error.detail.as_str()),
        chips: chips.collect(),
    };
    let heading =
        failure.map(|why| format!("# Cut short: {why}. Calls in flight replay as hung.\n"));
    Ok(heading.unwrap_or_default() + &recording.machine_file().context("nothing to record")?)
}
