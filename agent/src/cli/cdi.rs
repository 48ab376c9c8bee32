//! `npu-agent cdi`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use npu_hal::Health;

use super::{block_on, print};
use crate::cdi::{ALL, Spec, qualified_name};
use crate::config::{Overrides, Settings, SettingsFile, Value};
use npu_agent_probe::survey::{Depth, Survey, survey_all};
use npu_agent_telemetry::status::table::printable;

#[derive(clap::Args)]
pub struct Options {
    /// Print the spec, and write nothing.
    #[arg(long)]
    print: bool,
    /// How long to wait for the driver.
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = Duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten, next_help_heading = "Settings, as for `run`")]
    flags: Box<Overrides>,
}

pub fn run(options: Options) -> Result<()> {
    let settings = options.file.beneath(*options.flags)?;
    block_on(async {
        // One driver's failure costs only its own specs.
        let mut outcome = Ok(());
        for survey in survey_all(&settings, Depth::Chips, options.timeout).await {
            match specs(survey, &settings) {
                Ok(specs) => specs.iter().try_for_each(|spec| {
                    print(&if options.print { spec.json()? } else { install(spec, &settings)? })
                })?,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    })
}

fn specs(survey: Survey, settings: &Settings) -> Result<Vec<Spec>> {
    let (Some(roster), true) = (&survey.roster, survey.chips.iter().any(|it| it.described)) else {
        let why = survey.failure.map_or("no chip answers".to_owned(), |it| it.to_string());
        bail!("{why}; no spec was written for the {} backend", survey.driver.name());
    };
    let warn = |text: String| drop(writeln!(io::stderr(), "npu-agent: {}", printable(&text)));
    let unknown = roster.unnamed() + roster.unidentified;
    if unknown > 0 {
        warn(format!("{unknown} of the driver's cards or chips are not up, and are left out"));
    }
    let chips = survey.chips.iter().map(|chip| {
        let answers = matches!(chip.health, Some(Ok(Health::Present { .. })));
        if !answers {
            warn(format!("{} does not answer, and is left out of `{ALL}`", chip.device.id));
        }
        (&chip.device, answers)
    });
    Ok(Spec::of_chips(chips, settings.driver_mounts))
}

/// Returns what to print.
fn install(spec: &Spec, settings: &Settings) -> Result<String> {
    let path = spec.path_in(&settings.cdi_dir);
    spec.write(&path)?;
    let names: Vec<_> = spec.names().map(|name| qualified_name(spec.kind(), name)).collect();
    let mut text = format!("Wrote {}, with these devices:\n", path.display());
    text.extend(names.iter().map(|name| format!("  {name}\n")));
    text.extend(names.first().map(|name| {
        format!("Use one with podman, Docker or nerdctl:\n  podman run --device {name} IMAGE\n")
    }));
    if ["/run", "/var/run"].iter().any(|volatile| path.starts_with(volatile)) {
        text += "This folder is emptied at boot. To keep the spec, add `--cdi-dir /etc/cdi`.\n";
    }
    Ok(text)
}
