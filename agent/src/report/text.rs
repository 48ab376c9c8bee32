//! A report as plain text, to paste into a ticket.

use std::time::Duration;

use npu_agent_model::{format_duration, printable};
use npu_agent_telemetry::status::table::columns;

use super::document::{
    ChipReport, Ecc, EccAddress, EccCounts, Event, Fault, Identity, Past, Range, Recording,
};

const NOT_READ: &str = "not read";
const MAX_LINE_CHARACTERS: usize = 180;
const MAX_REASONS: usize = 3;
const MAX_ADDRESSES: usize = 5;
const MAX_NOTES: usize = 3;
/// The JSON has the readings before the other faults too.
const MAX_RECORDINGS: usize = 3;

pub fn render(report: &ChipReport) -> String {
    let mut sections = vec![identity(report), state(report), ecc(&report.ecc)];
    if let Some(past) = &report.history {
        sections.extend([faults(past), tried(past), changes(past)]);
    }
    let notes = report.notes.iter().take(MAX_NOTES);
    sections.push(notes.map(|note| format!("Note: {note}")).collect());
    sections.retain(|section| !section.is_empty());
    sections.join(&String::new()).iter().map(|line| shortened(line) + "\n").collect()
}

fn shortened(line: &str) -> String {
    let line = printable(line);
    match line.char_indices().nth(MAX_LINE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.trim_end().to_owned(),
    }
}

fn or_not_read<T: ToString>(value: &Option<T>) -> String {
    value.as_ref().map_or(NOT_READ.to_owned(), T::to_string)
}

fn field(name: &str, value: impl AsRef<str>) -> String {
    format!("  {name:<15}{}", value.as_ref())
}

fn identity(report: &ChipReport) -> Vec<String> {
    let chip @ Identity { slot, physical_id, card_id, .. } = &report.chip;
    let mut model = vec![or_not_read(&chip.model)];
    model.extend(chip.board.clone());
    let mut place = vec![slot.clone()];
    place.extend(physical_id.map(|id| format!("physical id {id}")));
    place.extend(card_id.map(|id| format!("card {id}")));
    vec![
        format!("Chip report of {}, by npu-agent {}", report.time, report.version),
        field("Model", model.join(", ")),
        field("Serial number", or_not_read(&chip.serial_number)),
        field("Hardware id", or_not_read(&chip.die_id)),
        field("Node", or_not_read(&report.node)),
        field(if physical_id.is_some() { "Slot" } else { "Last slot" }, place.join(", ")),
        field("PCI address", or_not_read(&chip.pci_address)),
        field("Driver", or_not_read(&chip.driver_version)),
        field("Firmware", or_not_read(&chip.firmware_version)),
    ]
}

fn state(report: &ChipReport) -> Vec<String> {
    if report.state == "left" {
        return vec!["State: the chip has left this node".to_owned()];
    }
    let mut lines = vec![format!("State: {}", report.state)];
    for reason in report.reasons.iter().take(MAX_REASONS) {
        let code = reason.code.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
        lines.push(format!("  {}{code} since {}: {}", reason.kind, reason.since, reason.meaning));
    }
    if report.reasons.len() > MAX_REASONS {
        lines.push(format!("  and {} more reasons", report.reasons.len() - MAX_REASONS));
    }
    lines.extend(report.reasons.first().map(|worst| format!("  To do: {}", worst.advice)));
    lines
}

fn ecc(ecc: &Ecc) -> Vec<String> {
    let mut lines = vec![match (&ecc.counts, &ecc.counts_problem) {
        (Some(counts), Some(why)) => {
            format!("ECC counts as of {} (not read now: {why})", counts.time)
        }
        (None, Some(why)) => format!("ECC counts: {NOT_READ}: {why}"),
        (_, None) => "ECC counts".to_owned(),
    }];
    lines.extend(ecc.counts.iter().flat_map(ecc_counts));
    let addresses = ecc.addresses.as_deref().unwrap_or_default();
    let number = if addresses.is_empty() { "none".to_owned() } else { addresses.len().to_string() };
    lines.push(match (&ecc.addresses, &ecc.addresses_problem) {
        (Some(_), None) => format!("ECC addresses: {number}"),
        (Some(_), Some(why)) => {
            format!("ECC addresses: {number} when last read (not read now: {why})")
        }
        (None, why) => format!("ECC addresses: {NOT_READ}: {}", why.as_deref().unwrap_or_default()),
    });
    if !addresses.is_empty() {
        let header = ["KIND", "ADDRESS", "STACK/PC", "ROW/COLUMN", "SID/BANK", "COUNT", "TIME"];
        let table = columns(header, addresses.iter().take(MAX_ADDRESSES).map(address_row));
        lines.extend(table.iter().map(|line| format!("  {line}")));
    }
    if addresses.len() > MAX_ADDRESSES {
        lines.push(format!("  and {} more, which --json lists", addresses.len() - MAX_ADDRESSES));
    }
    lines
}

fn ecc_counts(counts: &EccCounts) -> Vec<String> {
    let row = |name, values: [Option<u64>; 3]| {
        let [boot, lifetime, retired] = values.map(|value| or_not_read(&value));
        field(name, format!("since boot: {boot}; lifetime: {lifetime}; retired pages: {retired}"))
    };
    let single = [counts.single_bit, counts.lifetime_single_bit, counts.single_bit_retired_pages];
    let multi = [counts.multi_bit, counts.lifetime_multi_bit, counts.multi_bit_retired_pages];
    let mut lines = vec![row("Single-bit", single), row("Multi-bit", multi)];
    if counts.enabled == Some(false) {
        lines.push("  ECC is switched off, so errors are not counted".to_owned());
    }
    lines
}

fn address_row(record: &EccAddress) -> [String; 7] {
    [
        if record.multi_bit { "multi-bit" } else { "single-bit" }.to_owned(),
        record.address.clone(),
        record.stack_and_channel.clone(),
        record.row_and_column.clone(),
        record.sid_and_bank.clone(),
        record.count.to_string(),
        or_not_read(&record.time),
    ]
}

fn faults(past: &Past) -> Vec<String> {
    let since = past.since.as_ref().map(|time| format!(" since {time}")).unwrap_or_default();
    let order = if past.faults.is_empty() { ": none recorded" } else { ", worst first" };
    let mut lines = vec![format!("Faults{since}{order}")];
    let mut recordings = 0;
    for fault in &past.faults {
        let level = fault.level.as_ref().map(|level| format!(" ({level})")).unwrap_or_default();
        lines.push(format!("  {}{level}: {}", fault.what, fault.meaning));
        lines.push(format!("    {}", occurrences(fault)));
        if let Some(recording) =
            fault.readings_before.as_ref().filter(|_| recordings < MAX_RECORDINGS)
        {
            lines.extend(readings(recording));
            recordings += 1;
        }
    }
    if past.faults_omitted > 0 {
        lines.push(format!("  and {} more, which `npu-agent history` lists", past.faults_omitted));
    }
    if past.faults_during_resets > 0 {
        let count = past.faults_during_resets;
        lines.push(format!("  not counted: {count} that began during a reset and passed"));
    }
    lines
}

fn occurrences(Fault { count, first, last, ongoing, slots, .. }: &Fault) -> String {
    let when = if *count == 1 {
        format!("once, at {last}")
    } else {
        format!("{count} times from {first} to {last}")
    };
    let end = if *ongoing { "; not over" } else { "" };
    format!("{when}, as {}{end}", slots.join(" and "))
}

fn readings(recording: &Recording) -> [String; 2] {
    let range = |name: &str, range: Option<Range>, unit: &str| match range {
        None => format!("{name} {NOT_READ}"),
        Some(Range { lowest, highest, .. }) if lowest.round() == highest.round() => {
            format!("{name} {lowest:.0}{unit}")
        }
        Some(Range { lowest, highest, last }) => {
            format!("{name} {lowest:.0}-{highest:.0}{unit} (last {last:.0})")
        }
    };
    let first =
        [range("load", recording.load_percent, "%"), range("clock", recording.megahertz, " MHz")];
    let second = [
        range("chip", recording.celsius, " C"),
        range("memory", recording.memory_celsius, " C"),
        range("power", recording.watts, " W"),
    ];
    let span = format_duration(Duration::from_secs(recording.seconds));
    [
        format!("    in the {span} up to {}: {},", recording.to, first.join(", ")),
        format!("      {}", second.join(", ")),
    ]
}

fn tried(past: &Past) -> Vec<String> {
    let totals = past.tried_counts.iter().map(|(what, count)| format!("{what}: {count}"));
    let heading = if past.tried.is_empty() {
        "Tried: nothing recorded".to_owned()
    } else {
        format!("Tried ({})", totals.collect::<Vec<_>>().join(", "))
    };
    events(heading, &past.tried, past.tried_omitted)
}

fn changes(past: &Past) -> Vec<String> {
    let none = if past.changes.is_empty() { ": nothing recorded" } else { "" };
    events(format!("Slots and versions{none}"), &past.changes, past.changes_omitted)
}

fn events(heading: String, events: &[Event], omitted: usize) -> Vec<String> {
    let mut lines = vec![heading];
    if omitted > 0 {
        lines.push(format!("  {omitted} earlier, which `npu-agent history` lists"));
    }
    for Event { time, kind, text, .. } in events {
        lines.push(format!("  {time}  {kind}: {text}"));
    }
    lines
}

#[cfg(test)]
mod tests {
    use npu_agent_history::{Entry, Point, kind};

    use super::*;
    use crate::report::past::summarise;

    fn entry(kind: &str, name: &str, number: u64) -> Entry {
        Entry {
            kind: kind.to_owned(),
            name: Some(name.to_owned()),
            unix_ms: number * 1000,
            count: 2,
            text: "long\n".repeat(100),
            ..Entry::default()
        }
    }

    #[test]
    fn a_long_history_fits_on_a_page_and_noise_does_not_hide_the_worst_fault() {
        let fault = |code: u64, impact: &str, number| Entry {
            code: Some(format!("{code:08X}")),
            impact: Some(impact.to_owned()),
            readings: vec![Point { celsius: Some(104.0), ..Point::default() }],
            ..entry(kind::REASON, "fault", number)
        };
        let mut entries = vec![fault(0x80E0_1801, "evict", 0), fault(0x80E0_1801, "evict", 1)];
        for number in 2..600 {
            entries.push(fault(number, "report", number));
            entries.push(entry(kind::RESET, "failed", number));
            entries.push(entry(kind::SLOT, "moved", number));
        }
        let text = render(&ChipReport {
            version: String::new(),
            time: String::new(),
            node: None,
            chip: Identity::default(),
            state: "healthy".to_owned(),
            reasons: Vec::new(),
            ecc: Ecc::default(),
            history: Some(summarise(&entries)),
            notes: Vec::new(),
        });
        let lines: Vec<_> = text.lines().collect();
        assert!(lines.len() <= 60, "{text}");
        assert!(lines.iter().all(|line| line.chars().count() <= MAX_LINE_CHARACTERS + 1), "{text}");
        let worst = text.split_once("worst first\n").unwrap().1;
        assert!(worst.starts_with("  fault 80E01801"), "{text}");
        for words in ["4 times from", "load not read", "chip 104 C", "and 593 more", ": 1196)"] {
            assert!(text.contains(words), "no {words} in {text}");
        }
    }
}
