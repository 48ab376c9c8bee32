//! `npu-agent cleanup`.

use anyhow::Result;
use npu_agent_api::Access;

use super::output::print;
use super::runtime::block_on;
use crate::cleanup;
use crate::config::{Overrides, SettingsFile};

/// The settings of `run`, since they say where it wrote.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten)]
    flags: Box<Overrides>,
}

pub fn run(Options { file, flags }: Options, access: &Access) -> Result<()> {
    let settings = file.resolve(*flags)?;
    block_on(async {
        let mut removed = Vec::new();
        let outcome = cleanup::run(&settings, access, &mut removed).await;
        if outcome.is_ok() && removed.is_empty() {
            return print("Nothing to remove\n");
        }
        let lines: String = removed.iter().map(|what| format!("Removed {what}\n")).collect();
        // What was removed is printed even after a failure.
        let printed = print(&lines);
        outcome?;
        printed
    })
}
