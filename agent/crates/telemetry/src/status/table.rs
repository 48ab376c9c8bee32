//! A status, for people.

use std::time::Duration;

use comfy_table::{Table, presets};

use super::sharing::Vnpu;
use super::{Chip, Reason, Status};
use npu_agent_model::{ContainerRef, Impact, PodName, pods, format_duration};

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
    lines.extend(status.idle.then(|| format!("Note: {}", npu_agent_engine::IDLE)));
    lines.extend(status.notes.iter().map(|note| format!("Note: {note}")));
    lines.extend(status.problems.iter().map(|problem| format!("Problem: {problem}")));
    lines.extend(status.host.iter().flat_map(|host| host.lines()));
    if !status.chips.is_empty() {
        let header = ["CHIP", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "POD"];
        lines.push(String::new());
        lines.extend(columns(header, status.chips.iter().flat_map(rows)));
    }
    let links: Vec<_> = status.chips.iter().filter_map(link).collect();
    if !links.is_empty() {
        let header = ["PCIE LINK", "SPEED", "LANES", "CORRECTABLE", "NONFATAL", "FATAL"];
        lines.push(String::new());
        lines.extend(columns(header, links.into_iter()));
    }
    for chip in &status.chips {
        let tenants = tenants(chip);
        if !tenants.is_empty() {
            lines.extend([String::new(), format!("On {}:", chip.id)]);
            lines.extend(tenants.iter().map(|line| format!("  {line}")));
        }
    }
    for chip in status.chips.iter().filter(|chip| !chip.reasons.is_empty()) {
        lines.extend([String::new(), format!("{} is {}:", chip.id, state(chip))]);
        lines.extend(chip.reasons.iter().flat_map(explain));
        for pod in pods(&chip.pods).iter().filter(|_| chip.must_leave) {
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

/// What the table's one cell cannot say of a chip's users.
fn tenants(chip: &Chip) -> Vec<String> {
    let mut pods = pods(&chip.pods);
    let leased = |pod: &PodName| {
        let mut own = chip.leases.iter().filter(|it| it.kind == "pod");
        own.any(|it| it.namespace == pod.namespace && it.name == pod.name)
    };
    let in_table =
        pods.len() <= 1 || !chip.vnpus.is_empty() && chip.vnpus.iter().all(|it| it.pods.len() <= 1);
    pods.retain(|pod| !in_table && !leased(pod));
    let leases = chip.leases.iter().map(|lease| lease.describe());
    leases.chain(pods.iter().map(|pod| format!("pod {pod}"))).collect()
}

fn measured(value: Option<f64>, unit: &str) -> String {
    value.map_or_else(|| "-".to_owned(), |it| format!("{it:.0}{unit}"))
}

fn memory(used_mib: Option<f64>, total_mib: Option<f64>) -> String {
    let text =
        |(used, total): (f64, f64)| format!("{:.1}/{:.0} GiB", used / 1024.0, total / 1024.0);
    used_mib.zip(total_mib).map_or_else(|| "-".to_owned(), text)
}

fn users(holders: &[ContainerRef]) -> String {
    match &pods(holders)[..] {
        [] => "-".to_owned(),
        [pod] => pod.to_string(),
        several => format!("{} pods", several.len()),
    }
}

/// The chip's, and under it one for each vNPU.
fn rows(chip: &Chip) -> impl Iterator<Item = [String; 8]> {
    let readings = &chip.readings;
    let own = [
        chip.id.clone(),
        chip.model.clone(),
        state(chip).to_owned(),
        measured(readings.utilization_percent, "%"),
        memory(readings.memory_used_mib, readings.memory_total_mib),
        measured(readings.celsius, " C"),
        measured(readings.watts, " W"),
        users(&chip.pods),
    ];
    let vnpu = |vnpu: &Vnpu| {
        [
            format!("  {}", vnpu.id),
            vnpu.template.clone(),
            state(chip).to_owned(),
            measured(vnpu.utilization_percent, "%"),
            memory(vnpu.memory_used_mib, Some(vnpu.memory_mib as f64)),
            String::new(),
            String::new(),
            users(&vnpu.pods),
        ]
    };
    std::iter::once(own).chain(chip.vnpus.iter().map(vnpu))
}

fn link(chip: &Chip) -> Option<[String; 6]> {
    let [speed, lanes, correctable, nonfatal, fatal] = chip.readings.pcie.as_ref()?.cells();
    Some([chip.id.clone(), speed, lanes, correctable, nonfatal, fatal])
}

pub(super) fn explain(reason: &Reason) -> [String; 2] {
    let what = match (&reason.code, &reason.level) {
        (Some(code), Some(level)) => format!("{} {code} ({level})", reason.kind),
        _ => reason.kind.clone(),
    };
    let age = format_duration(Duration::from_secs(reason.age_seconds));
    [format!("  {what}: {}", reason.meaning), format!("    began {age} ago; {}", reason.way_out)]
}
