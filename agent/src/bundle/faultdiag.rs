//! The files that the vendor's `ascend-fd` reads, in the forms that its parsers need.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use k8s_openapi::jiff::Timestamp;
use npu_agent_history::{Entry, Point, Report, kind};

use super::agent_facts::ChipFacts;
use super::archive::Item;
use super::queries::MAPPING;
use super::transcript::{Section, Transcript};

/// ascend-fd ignores what happened before the time of the first transcript.
const WINDOW: Duration = Duration::from_secs(7 * 24 * 3600);
const TRANSCRIPT_TIME: &str = "%Y-%m-%d %H:%M:%S%.6f";
const PLUGIN_LOG_TIME: &str = "%Y/%m/%d %H:%M:%S%.6f";
const BEFORE_NOTE: &str = "npu-agent: No tool was run at the time above, which only begins the \
     period to diagnose. The mapping below was read with npu_info_after.txt.";
/// ascend-fd reports the codes that a chip has in the second transcript and not in the first. It
/// reports none at all unless each of the second's health sections has one like this in the first.
const NOT_RUN: &str = "npu-agent: not run at that time, so Error Code : unknown";
const ERROR_CODE: &str = "Error Code ";

pub fn format_utc(time: SystemTime, format: &str) -> String {
    Timestamp::try_from(time).unwrap_or_default().strftime(format).to_string()
}

/// ascend-fd expects the tools' output from before a job and from after it. There is only the
/// present, which is the second.
pub fn transcripts(transcript: &Transcript, now: SystemTime) -> [Item; 2] {
    let heading = |time| format!("Datetime: {}\n", format_utc(time, TRANSCRIPT_TIME));
    let mut before = heading(now.checked_sub(WINDOW).unwrap_or(UNIX_EPOCH)) + BEFORE_NOTE + "\n";
    let mut after = heading(now);
    for Section { command, output } in &transcript.sections {
        let section = format!("\n{command}\n{}\n", output.trim_end());
        // The mapping must be the first command here, and it is the first that is run.
        if command.ends_with(MAPPING) {
            before += &section;
        } else if command.ends_with("-t health") && output.contains(ERROR_CODE) {
            before += &format!("\n{command}\n{NOT_RUN}\n");
        }
        after += &section;
    }
    [
        Item::text("environment_check/npu_info_before.txt", &before),
        Item::text("environment_check/npu_info_after.txt", &after),
    ]
}

/// For each chip, its readings before each recorded fault, and those of the last minutes.
pub fn readings(chips: &[ChipFacts], history: &Report) -> Vec<Item> {
    let mut points = BTreeMap::<&str, BTreeMap<u64, &Point>>::new();
    let entries = history.chips.iter().flat_map(|chip| &chip.entries);
    let recorded = entries.map(|entry| (entry.slot.as_str(), &entry.readings));
    let recent = chips.iter().map(|chip| (chip.device.id.0.as_str(), &chip.recent));
    for (slot, series) in recorded.chain(recent).filter(|(_, series)| !series.is_empty()) {
        let by_second = series.iter().map(|point| (point.unix_ms / 1000, point));
        points.entry(slot).or_default().extend(by_second);
    }

    let mut tables = BTreeMap::new();
    for (slot, by_second) in points {
        let Some(number) = slot.rsplit('-').next().and_then(|end| end.parse::<u32>().ok()) else {
            continue;
        };
        let device = chips.iter().map(|chip| &chip.device).find(|device| device.id.0 == slot);
        let hbm_mib = device.and_then(|device| device.identity.hbm_mib).filter(|mib| *mib > 0);
        let mut text = "time,dev_id,hbm_rate,aicore_rate,rated_freq,freq,temp,power\n".to_owned();
        text.extend(by_second.iter().map(|(second, point)| row(*second, number, point, hbm_mib)));
        // Another backend's device can have the same number. Ascend's names sort first.
        tables.entry(number).or_insert(text);
    }
    let path = |number| format!("environment_check/npu_smi_{number}_details.csv");
    tables.iter().map(|(number, text)| Item::text(path(number), text)).collect()
}

fn row(second: u64, number: u32, point: &Point, hbm_mib: Option<u64>) -> String {
    let hbm_percent = point
        .memory_used_mib
        .zip(hbm_mib)
        .map(|(used, total)| (100.0 * used / total as f64).round());
    let Point { load_percent, rated_megahertz, megahertz, celsius, watts, .. } = *point;
    let cells = [hbm_percent, load_percent, rated_megahertz, megahertz, celsius, watts]
        .map(|value| value.map(|value| value.to_string()).unwrap_or_default());
    format!("{second},{number},{}\n", cells.join(","))
}

/// Takes the place of the log of the vendor's plugin: a line for each start and end of a reason.
/// It has no free text, in which ascend-fd could find the words of some other fault.
pub fn plugin_log(history: &Report) -> Item {
    let mut changes = Vec::new();
    let entries = history.chips.iter().flat_map(|chip| &chip.entries);
    for entry in entries.filter(|entry| entry.kind == kind::REASON) {
        changes.push((entry.last_unix_ms.unwrap_or(entry.unix_ms), true, entry));
        changes
            .extend(entry.ended_unix_ms.filter(|_| !entry.ongoing).map(|end| (end, false, entry)));
    }
    changes.sort_by_key(|(unix_ms, ..)| *unix_ms);
    let lines = changes.iter().map(|&(unix_ms, began, entry)| log_line(unix_ms, began, entry));
    Item::text("dl_log/devicePlugin/devicePlugin.log", &lines.collect::<String>())
}

fn log_line(unix_ms: u64, began: bool, entry: &Entry) -> String {
    let time = UNIX_EPOCH.checked_add(Duration::from_millis(unix_ms)).unwrap_or(UNIX_EPOCH);
    let mut words = vec![entry.slot.clone()];
    words.extend([&entry.name, &entry.code, &entry.level].into_iter().flatten().cloned());
    // ascend-fd knows the code of a switch port that is down only with its fault id left empty.
    if let Some((alarm_id, rest)) = entry.code.as_ref().and_then(|code| code.split_once(",na,"))
        && !alarm_id.contains(',')
    {
        words.push(format!("{alarm_id},,{rest}"));
    }
    format!(
        "[WARN]     {} npu-agent history: {}, Assertion: {}\n",
        format_utc(time, PLUGIN_LOG_TIME),
        words.join(" "),
        u8::from(began)
    )
}
