//! A status, for people.

use std::time::Duration;

use comfy_table::{Table, presets};

use super::status::{Chip, Reason, Status};
use crate::core::{Impact, span};

pub const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Names come from outside, and must not reach a terminal as escape sequences.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

pub fn render(status: &Status) -> String {
    let offered = status.chips.iter().filter(|chip| chip.offered).count();
    let mut lines = vec![match &status.driver_version {
        _ if status.chips.is_empty() => "No chips are known.".to_owned(),
        Some(version) => {
            format!("{offered} of {} chips offered, driver {version}", status.chips.len())
        }
        None => format!("{offered} of {} chips offered", status.chips.len()),
    }];
    lines.extend((!status.ready).then(|| "The agent is not ready.".to_owned()));
    lines.extend(status.idle.then(|| format!("Note: {}", crate::views::IDLE)));
    lines.extend(status.problems.iter().map(|problem| format!("Problem: {problem}")));
    if !status.chips.is_empty() {
        let header = ["CHIP", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "POD"];
        lines.push(String::new());
        lines.extend(columns(header, status.chips.iter().map(row)));
    }
    for chip in status.chips.iter().filter(|chip| !chip.reasons.is_empty()) {
        lines.extend([String::new(), format!("{} is {}:", chip.id, state(chip))]);
        lines.extend(chip.reasons.iter().flat_map(explain));
        if let Some(pod) = chip.pods.first().filter(|_| chip.must_leave) {
            lines.push(format!("  Kubelet will not evict {pod}; move it yourself."));
        }
    }
    lines.iter().map(|line| printable(line).trim_end().to_owned() + "\n").collect()
}

pub fn state(chip: &Chip) -> &'static str {
    let only = |kind| chip.reasons.iter().all(|it| it.impact == Impact::Report || it.kind == kind);
    match (chip.must_leave, chip.offered, chip.reasons.is_empty()) {
        (true, ..) if chip.reasons.iter().any(|it| it.kind == "separation") => "SEPARATED",
        (true, ..) => "FAULTY",
        (_, false, _) if only("cordon") => "CORDONED",
        (_, false, _) if only("resetting") => "RESETTING",
        (_, false, _) => "WITHHELD",
        (.., false) => "degraded",
        _ => "healthy",
    }
}

fn row(chip: &Chip) -> [String; 8] {
    let readings = &chip.readings;
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let measured =
        |value: Option<f64>, unit: &str| or_dash(value.map(|it| format!("{it:.0}{unit}")));
    let memory = readings.memory_used_mib.zip(readings.memory_total_mib);
    [
        chip.id.clone(),
        chip.model.clone(),
        state(chip).to_owned(),
        measured(readings.utilization_percent, "%"),
        or_dash(
            memory.map(|(used, total)| format!("{:.1}/{:.0} GiB", used / 1024.0, total / 1024.0)),
        ),
        measured(readings.celsius, " C"),
        measured(readings.watts, " W"),
        or_dash(chip.pods.first().map(ToString::to_string)),
    ]
}

fn explain(reason: &Reason) -> [String; 2] {
    let what = match (&reason.code, &reason.level) {
        (Some(code), Some(level)) => format!("{} {code} ({level})", reason.kind),
        _ => reason.kind.clone(),
    };
    let age = span(Duration::from_secs(reason.age_seconds));
    [format!("  {what}: {}", reason.meaning), format!("    began {age} ago; {}", reason.way_out)]
}
