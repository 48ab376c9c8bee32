//! A status, for people.

use std::time::Duration;

use comfy_table::{Table, presets};

use super::status::{Chip, Reason, Status, span};

/// Names come from outside, and must not reach a terminal as escape sequences.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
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
    let heading = if status.ready { "Note" } else { "Not ready" };
    lines.extend(status.problems.iter().map(|problem| format!("{heading}: {problem}")));
    if !status.chips.is_empty() {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(["CHIP", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "POD"]);
        table.add_rows(status.chips.iter().map(|chip| row(chip).map(|cell| printable(&cell))));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        lines.push(String::new());
        lines.extend(table.lines());
    }
    for chip in status.chips.iter().filter(|chip| !chip.reasons.is_empty()) {
        lines.extend([String::new(), format!("{} is {}:", chip.id, state(chip))]);
        lines.extend(chip.reasons.iter().flat_map(explain));
        if let Some(pod) = chip.pods.first().filter(|_| chip.must_leave) {
            lines.push(format!(
                "  Kubelet will not evict {}/{}; move it yourself.",
                pod.namespace, pod.pod
            ));
        }
    }
    lines.iter().map(|line| printable(line).trim_end().to_owned() + "\n").collect()
}

fn state(chip: &Chip) -> &'static str {
    match (chip.must_leave, chip.offered, chip.reasons.is_empty()) {
        (true, ..) => "FAULTY",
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
        or_dash(chip.pods.first().map(|it| format!("{}/{}", it.namespace, it.pod))),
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
