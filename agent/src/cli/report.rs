//! `npu-agent report`.

use anyhow::Result;
use clap::Args;

use super::operate::RunningAgent;
use super::output::{print, print_json};
use crate::admin::{self, Request};
use crate::report::{ChipReport, render};

#[derive(Args)]
pub struct Options {
    /// A physical id such as 3, a device id such as Ascend910-3, or a die id.
    chip: String,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    agent: RunningAgent,
}

pub fn run(Options { chip, json, agent }: Options) -> Result<()> {
    let report: ChipReport = admin::ask(&agent.socket()?, &Request::Report { chip })?;
    if json { print_json(&report) } else { print(&render(&report)) }
}
