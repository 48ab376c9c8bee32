//! `npu-agent mock`.

mod bmc;
mod change;
mod fabric;
mod record;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use change::Change;
use clap::{Args, Subcommand};
use npu_hal_mock::{CATALOGUE, Machine, Spec};
use record::record;

use super::{block_on, print};
use crate::config::{Overrides, SettingsFile};
use npu_agent_engine::text_file;

#[derive(Args)]
pub struct Options {
    /// The machine's folder.
    #[arg(
        long,
        global = true,
        env = "NPU_AGENT_MOCK_DIR",
        hide_env_values = true,
        default_value = "npu-mock"
    )]
    dir: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the built-in machines.
    List,
    /// Make a machine.
    Create {
        /// A built-in machine, or the path of a machine file.
        #[arg(default_value = "atlas-800t-a2")]
        machine: String,
        /// Install this build of libnpu_hal_mock.so as the machine's libdcmi.so.
        #[arg(long, value_name = "FILE")]
        library: Option<PathBuf>,
    },
    /// Print this host's real machine as a machine file, without serial numbers or addresses.
    Record {
        /// How long to wait for the driver.
        #[arg(long, default_value = "60s", value_name = "TIME", value_parser = duration)]
        timeout: Duration,
        #[command(flatten)]
        file: SettingsFile,
        #[command(flatten, next_help_heading = "Settings, as for `run`")]
        flags: Box<Overrides>,
    },
    #[command(flatten)]
    Change(Change),
}

fn duration(text: &str) -> Result<Duration> {
    Some(humantime::parse_duration(text)?)
        .filter(|it| it.as_secs() <= 86_400)
        .context("at most a day")
}

fn chip(text: &str) -> Result<u32> {
    let number = text.rsplit_once('-').map_or(text, |(_, number)| number);
    number.parse().ok().context("expected a physical id, such as 3 or Ascend910-3")
}

/// Returns what to print.
pub fn run(Options { dir, action }: Options) -> Result<String> {
    match action {
        Action::List => {
            let line = |(name, yaml): &(&str, &str)| {
                Ok(format!("{name:<22}{}\n", Spec::parse(yaml)?.description))
            };
            CATALOGUE.iter().map(line).collect()
        }
        Action::Create { machine, library } => {
            let machine = Machine::create(&dir, &machine_file(&machine)?)?;
            library.map(|file| machine.install_library(&file)).transpose()?;
            Ok(format!("Made {} in {}\n", machine.spec().description, dir.display()))
        }
        Action::Record { timeout, file, flags } => {
            let settings = file.beneath(*flags)?;
            block_on(async { print(&record(settings, timeout).await?) }).map(|()| String::new())
        }
        Action::Change(change) => {
            change::apply(&Machine::open(&dir)?, change).map(|()| String::new())
        }
    }
}

fn machine_file(machine: &str) -> Result<String> {
    if let Some((_, yaml)) = CATALOGUE.iter().find(|(name, _)| name.eq_ignore_ascii_case(machine)) {
        return Ok((*yaml).to_owned());
    }
    let text = text_file::read(Path::new(machine)).map_err(|why| anyhow!(why));
    text.and_then(|text| text.context("no such file")).with_context(|| {
        format!("{machine} is not in `npu-agent mock list`, and cannot be read as a file")
    })
}
