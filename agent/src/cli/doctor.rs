//! `npu-agent doctor`.

use anyhow::{Result, ensure};
use npu_agent_api::Access;

use super::output::{print, print_json};
use crate::config::{Overrides, SettingsFile};
use crate::doctor;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    file: SettingsFile,
    #[command(flatten)]
    flags: Box<Overrides>,
}

pub fn run(Options { json, file, flags }: Options, access: &Access) -> Result<()> {
    let report = doctor::examine(file.resolve(*flags)?.detect_drop_in(), access.clone());
    let printed = if json { print_json(&report) } else { print(&report.text()) };
    // A closed pipe counts as success, so a failed check must be reported first.
    ensure!(report.ok, "failed: {}", report.failures().join(", "));
    printed
}
