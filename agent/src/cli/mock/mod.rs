//! `npu-agent mock`.

mod arguments;
mod bmc;
mod change;
mod degradation;
mod fabric;
mod record;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use arguments::duration;
use change::Change;
use clap::{Args, Subcommand};
use npu_agent_engine::text_file;
use npu_hal_mock::{CATALOGUE, Machine, Spec};
use record::record;

use super::output::print;
use super::runtime::block_on;
use crate::config::{Overrides, SettingsFile};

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

pub fn run(Options { dir, action }: Options) -> Result<()> {
    match action {
        Action::List => {
            let mut lines = String::new();
            for (name, yaml) in CATALOGUE {
                lines += &format!("{name:<22}{}\n", Spec::parse(yaml)?.description);
            }
            print(&lines)
        }
        Action::Create { machine, library } => {
            let machine = Machine::create(&dir, &machine_file(&machine)?)?;
            if let Some(library) = library {
                machine.install_library(&library)?;
            }
            print(&format!("Made {} in {}\n", machine.spec().description, dir.display()))
        }
        Action::Record { timeout, file, flags } => {
            let settings = file.resolve(*flags)?;
            block_on(async { print(&record(settings, timeout).await?) })
        }
        Action::Change(change) => change::apply(&Machine::open(&dir)?, change),
    }
}

/// The text of a built-in machine, or else of the file at that path.
fn machine_file(machine: &str) -> Result<String> {
    if let Some((_, yaml)) = CATALOGUE.iter().find(|(name, _)| name.eq_ignore_ascii_case(machine)) {
        return Ok((*yaml).to_owned());
    }
    let text = text_file::read(Path::new(machine)).map_err(|why| anyhow!(why));
    text.and_then(|text| text.context("no such file")).with_context(|| {
        format!("{machine} is not in `npu-agent mock list`, and cannot be read as a file")
    })
}
