//! `npu-agent cdi`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use npu_agent_model::{Value, printable};
use npu_agent_plugin::cdi::{ALL, Spec, qualified_name};
use npu_agent_probe::survey::{Depth, Survey, survey_all};
use npu_hal::Health;

use super::output::print;
use super::runtime::block_on;
use crate::config::{Overrides, Settings, SettingsFile};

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
    let settings = options.file.resolve(*options.flags)?;
    block_on(async {
        // A driver that fails does not keep the other drivers' specs from being written.
        let mut first_error = None;
        for survey in survey_all(&settings.driver_config(), Depth::Chips, options.timeout).await {
            match specs(survey, &settings) {
                Ok(specs) => {
                    for spec in &specs {
                        let text =
                            if options.print { spec.json()? } else { install(spec, &settings)? };
                        print(&text)?;
                    }
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(()), Err)
    })
}

fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "npu-agent: {}", printable(text));
}

fn specs(survey: Survey, settings: &Settings) -> Result<Vec<Spec>> {
    let discovery = match &survey.discovery {
        Some(discovery) if survey.chips.iter().any(|chip| chip.described) => discovery,
        _ => {
            let why =
                survey.failure.map_or("no chip answers".to_owned(), |failure| failure.to_string());
            bail!("{why}; no spec was written for the {} backend", survey.driver.name());
        }
    };
    let unknown = discovery.unnamed() + discovery.unidentified;
    if unknown > 0 {
        warn(&format!("{unknown} of the driver's cards or chips are not up, and are left out"));
    }
    let chips = survey.chips.iter().map(|chip| {
        let answers = matches!(chip.health, Some(Ok(Health::Present { .. })));
        if !answers {
            warn(&format!("{} does not answer, and is left out of `{ALL}`", chip.device.id));
        }
        (&chip.device, answers)
    });
    Ok(Spec::of_chips(chips, settings.driver_mounts))
}

/// Writes the spec, and returns the text that tells the user how to use it.
fn install(spec: &Spec, settings: &Settings) -> Result<String> {
    let path = spec.path_in(&settings.cdi_dir);
    spec.write(&path)?;
    let names: Vec<_> = spec.names().map(|name| qualified_name(spec.kind(), name)).collect();
    let mut text = format!("Wrote {}, with these devices:\n", path.display());
    for name in &names {
        text += &format!("  {name}\n");
    }
    if let Some(name) = names.first() {
        text += &format!(
            "Use one with podman, Docker or nerdctl:\n  podman run --device {name} IMAGE\n"
        );
    }
    if ["/run", "/var/run"].iter().any(|volatile| path.starts_with(volatile)) {
        text += "This folder is emptied at boot. To keep the spec, add `--cdi-dir /etc/cdi`.\n";
    }
    Ok(text)
}
