//! `doctor`.

use anyhow::{Result, ensure};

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

pub fn run(Options { json, file, flags }: Options) -> Result<()> {
    let report = doctor::examine(file.beneath(*flags)?.or_drop_in());
    let text = if json { serde_json::to_string_pretty(&report)? + "\n" } else { report.text() };
    // A reader that leaves early must not turn a failure into success.
    let printed = super::print(&text);
    ensure!(report.ok, "failed: {}", report.failures().join(", "));
    printed
}
