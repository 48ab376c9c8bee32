//! The `history` command.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use npu_agent_history::{
    ChipHistory, Entry, MAX_ENTRIES, MAX_RECORDINGS, Query, Report, time_text,
};
use npu_agent_model::{parse_duration, printable};
use npu_agent_telemetry::status::table::columns;

use super::operate::RunningAgent;
use super::output::{print, print_json};
use crate::admin::{self, Request};

#[derive(Args)]
pub struct Options {
    /// A physical id such as 3, a device id such as Ascend910-3, or a hardware id [default: every chip]
    chip: Option<String>,
    /// Show only what went on within this time, such as 12h or 7d.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print JSON. For one chip, it has the readings before each fault.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    agent: RunningAgent,
}

pub fn run(Options { chip, since, json, agent }: Options) -> Result<()> {
    let mut query = Query { chip, since, ..Query::default() };
    if query.chip.is_some() {
        query.limit = MAX_ENTRIES;
        query.recordings = if json { MAX_RECORDINGS } else { 0 };
    }
    let report: Report = admin::ask(&agent.socket()?, &Request::History(query))?;
    if json { print_json(&report) } else { print(&render(&report)) }
}

pub fn render(report: &Report) -> String {
    let mut paragraphs: Vec<_> = report.chips.iter().map(chip_lines).collect();
    if paragraphs.is_empty() {
        paragraphs.push(vec!["No chips are known.".to_owned()]);
    }
    if !report.notes.is_empty() {
        paragraphs.push(report.notes.iter().map(|note| format!("Note: {note}")).collect());
    }
    paragraphs.join(&String::new()).iter().map(|line| printable(line) + "\n").collect()
}

fn chip_lines(history: &ChipHistory) -> Vec<String> {
    let ChipHistory { chip, present, entries, omitted, dropped, damaged } = history;
    let mut facts = vec![match &chip.die_id {
        Some(die_id) => format!("hardware id {die_id}"),
        None => "no hardware id of its own, so this is the slot's history".to_owned(),
    }];
    facts.extend(chip.serial_number.iter().map(|number| format!("serial number {number}")));
    let name = if *present { chip.slot.clone() } else { format!("Formerly {}", chip.slot) };
    let mut lines = vec![format!("{name}: {}", facts.join(", "))];

    let row = |entry: &Entry| [time_text(entry.unix_ms), entry.what(), entry.describe()];
    if entries.is_empty() {
        lines.push("  Nothing happened in this time.".to_owned());
    } else {
        let table = columns(["TIME", "WHAT", "DETAILS"], entries.iter().map(row));
        lines.extend(table.iter().map(|line| format!("  {line}")));
    }
    let losses = [
        (omitted, "Older entries not shown (name one chip to see more)"),
        (dropped, "Entries dropped for lack of room"),
        (damaged, "Lines lost to damage"),
    ];
    for (count, what) in losses.into_iter().filter(|(count, _)| **count > 0) {
        lines.push(format!("  {what}: {count}"));
    }
    lines
}
