//! `npu-agent mock record`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use npu_hal_mock::{RecordedChip, Recording};

use crate::config::{Settings, Value};
use npu_agent_model::{BackendKind, Rates};
use npu_agent_probe::survey::{Depth, survey};

/// These readings are slow, and a machine file cannot hold them.
const LINKS_OFF: &str =
    "network=off,roce=off,optical=off,hccs=off,pcie=off,sio=off,ub=off,vnpu=off";

pub async fn record(settings: Settings, limit: Duration) -> Result<String> {
    let metric_groups = Rates::parse(LINKS_OFF).map_err(|why| anyhow!(why))?;
    let settings = Settings { metric_groups, ..settings };
    let survey = survey(BackendKind::Ascend, &settings, Depth::Readings, limit).await;
    let failure = survey.failure.as_ref().map(ToString::to_string);
    let Some(roster) = &survey.roster else {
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
        driver_version: roster.listing.driver_version.as_deref(),
        unlisted: roster.unnamed() + roster.unidentified,
        no_events: roster.no_events.as_ref().map(|error| error.detail.as_str()),
        chips: chips.collect(),
    };
    let ending =
        failure.map(|why| format!("# Cut short: {why}. Calls in flight replay as hung.\n"));
    Ok(ending.unwrap_or_default() + &recording.machine_file().context("nothing to record")?)
}
