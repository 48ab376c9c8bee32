//! A status as text for a terminal.

use comfy_table::{Table, presets};
use npu_agent_engine::IDLE;
use npu_agent_model::{ContainerRef, PodName, pods, printable};

use super::chip::{Chip, ChipState};
use super::node::Status;
use super::reason::Reason;

pub const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// The lines of a table without borders.
pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

pub fn render(status: &Status) -> String {
    let mut lines = summary(status);
    if !status.chips.is_empty() {
        let header = ["CHIP", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "POD"];
        lines.push(String::new());
        lines.extend(columns(header, status.chips.iter().flat_map(chip_rows)));
    }
    let links: Vec<_> = status.chips.iter().filter_map(link_row).collect();
    if !links.is_empty() {
        let header = ["PCIE LINK", "SPEED", "LANES", "CORRECTABLE", "NONFATAL", "FATAL"];
        lines.push(String::new());
        lines.extend(columns(header, links.into_iter()));
    }
    for chip in &status.chips {
        let users = users_not_in_table(chip);
        if !users.is_empty() {
            lines.extend([String::new(), format!("On {}:", chip.id)]);
            lines.extend(users.iter().map(|line| format!("  {line}")));
        }
    }
    for chip in status.chips.iter().filter(|chip| !chip.reasons.is_empty()) {
        lines.extend([String::new(), format!("{} is {}:", chip.id, state(chip))]);
        lines.extend(chip.reasons.iter().flat_map(Reason::lines));
        for pod in status.pods_to_move(chip) {
            lines.push(format!("  Kubelet will not evict {pod}; move it yourself."));
        }
    }
    let counts: Vec<_> = status.chips.iter().flat_map(count_lines).collect();
    if !counts.is_empty() {
        lines.extend([String::new(), "Faults that count towards a separation:".to_owned()]);
        lines.extend(counts);
    }
    if !status.evictions.is_empty() {
        lines.extend([String::new(), "Evictions:".to_owned()]);
        lines.extend(status.evictions.iter().map(|eviction| format!("  {}", eviction.line())));
    }
    lines.extend(status.container_recovery.iter().flat_map(|recovery| recovery.lines()));
    let tested = |chip: &Chip| chip.last_test.as_ref().map(|test| test.lines(&chip.id));
    let tests: Vec<_> = status.chips.iter().filter_map(tested).flatten().collect();
    if !tests.is_empty() {
        lines.extend([String::new(), "Last acceptance tests:".to_owned()]);
        lines.extend(tests);
    }
    lines.iter().map(|line| printable(line).trim_end().to_owned() + "\n").collect()
}

fn count_lines(chip: &Chip) -> Vec<String> {
    chip.nearest_counts().iter().map(|count| format!("  {}: {}", chip.id, count.text)).collect()
}

/// The word in the STATE column. It is in capitals if the chip is not offered.
pub fn state(chip: &Chip) -> &'static str {
    match chip.state() {
        ChipState::Healthy => "healthy",
        ChipState::Degraded => "degraded",
        ChipState::Cordoned => "CORDONED",
        ChipState::Paused => "PAUSED",
        ChipState::Resetting => "RESETTING",
        ChipState::Testing => "TESTING",
        ChipState::Withheld => "WITHHELD",
        ChipState::Faulty => "FAULTY",
        ChipState::Separated => "SEPARATED",
    }
}

/// The lines above the table.
fn summary(status: &Status) -> Vec<String> {
    let total = status.chips.len();
    let offered = status.chips.iter().filter(|chip| chip.offered).count();
    let headline = match &status.driver_version {
        _ if total == 0 => "No chips are known.".to_owned(),
        Some(version) => format!("{offered} of {total} chips offered, driver {version}"),
        None => format!("{offered} of {total} chips offered"),
    };
    let mut lines = vec![headline];
    if !status.ready {
        lines.push("The agent is not ready.".to_owned());
    }
    if status.driver_closed {
        lines.push("The node is paused, and the driver is closed.".to_owned());
    } else if status.paused {
        lines.push("The node is paused, and the driver is not closed yet.".to_owned());
    }
    if status.idle {
        lines.push(format!("Note: {IDLE}"));
    }
    lines.extend(status.notes.iter().map(|note| format!("Note: {note}")));
    lines.extend(status.problems.iter().map(|problem| format!("Problem: {problem}")));
    if let Some(host) = &status.host {
        lines.extend(host.lines());
    }
    lines
}

/// A line for each lease, and for each other pod if the POD column cannot name them all.
fn users_not_in_table(chip: &Chip) -> Vec<String> {
    let mut lines: Vec<_> = chip.leases.iter().map(|lease| lease.describe()).collect();
    let pods = pods(&chip.pods);
    let named_by_vnpu_rows =
        !chip.vnpus.is_empty() && chip.vnpus.iter().all(|vnpu| vnpu.pods.len() <= 1);
    if pods.len() > 1 && !named_by_vnpu_rows {
        let without_lease = pods.iter().filter(|pod| !has_lease(chip, pod));
        lines.extend(without_lease.map(|pod| format!("pod {pod}")));
    }
    lines
}

fn has_lease(chip: &Chip, pod: &PodName) -> bool {
    chip.leases.iter().any(|lease| {
        lease.kind == "pod" && lease.namespace == pod.namespace && lease.name == pod.name
    })
}

/// The chip's row, followed by one for each of its vNPUs.
fn chip_rows(chip: &Chip) -> Vec<[String; 8]> {
    let readings = &chip.readings;
    let mut rows = vec![[
        chip.id.clone(),
        chip.model.clone(),
        state(chip).to_owned(),
        reading_cell(readings.utilization_percent, "%"),
        memory_cell(readings.memory_used_mib, readings.memory_total_mib),
        reading_cell(readings.celsius, " C"),
        reading_cell(readings.watts, " W"),
        pod_cell(&chip.pods),
    ]];
    for vnpu in &chip.vnpus {
        rows.push([
            format!("  {}", vnpu.id),
            vnpu.template.clone(),
            state(chip).to_owned(),
            reading_cell(vnpu.utilization_percent, "%"),
            memory_cell(vnpu.memory_used_mib, Some(vnpu.memory_mib as f64)),
            String::new(),
            String::new(),
            pod_cell(&vnpu.pods),
        ]);
    }
    rows
}

fn link_row(chip: &Chip) -> Option<[String; 6]> {
    let [speed, lanes, correctable, nonfatal, fatal] = chip.readings.pcie.as_ref()?.cells();
    Some([chip.id.clone(), speed, lanes, correctable, nonfatal, fatal])
}

fn reading_cell(value: Option<f64>, unit: &str) -> String {
    match value {
        Some(value) => format!("{value:.0}{unit}"),
        None => "-".to_owned(),
    }
}

fn memory_cell(used_mib: Option<f64>, total_mib: Option<f64>) -> String {
    match (used_mib, total_mib) {
        (Some(used), Some(total)) => format!("{:.1}/{:.0} GiB", used / 1024.0, total / 1024.0),
        _ => "-".to_owned(),
    }
}

fn pod_cell(holders: &[ContainerRef]) -> String {
    match &pods(holders)[..] {
        [] => "-".to_owned(),
        [pod] => pod.to_string(),
        several => format!("{} pods", several.len()),
    }
}
