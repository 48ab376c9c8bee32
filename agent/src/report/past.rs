//! Reduces a chip's history, of any length, to what fits on one page.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use npu_agent_history::{ChipHistory, Entry, Point, kind, time_text};
use npu_agent_model::Degradation;

use super::document::{Event, Fault, Past, Range, Recording};

const MAX_FAULTS: usize = 6;
const MAX_TRIED: usize = 6;
const MAX_CHANGES: usize = 4;
const MAX_SLOTS: usize = 4;
/// The reasons without a code that point to the hardware, apart from those of degradation.
const HARDWARE_REASONS: [&str; 5] = ["lost", "missing", "no-answer", "unbooted", "alarm"];

/// `entries` are oldest first.
pub fn summarise(entries: &[Entry]) -> Past {
    let resets = resets(entries);
    let (during_resets, own): (Vec<_>, Vec<_>) = entries
        .iter()
        .filter(|entry| is_about_hardware(entry))
        .partition(|entry| is_side_effect(entry, &resets));
    let mut faults = faults(&own);
    let faults_omitted = faults.len().saturating_sub(MAX_FAULTS);
    faults.truncate(MAX_FAULTS);

    let mut tried_counts = BTreeMap::<_, u64>::new();
    for entry in entries.iter().filter(|entry| entry.is_attempt()) {
        let name = entry.name.as_deref().unwrap_or_default();
        let count = tried_counts.entry(format!("{} {name}", entry.kind)).or_default();
        *count = count.saturating_add(entry.count);
    }
    let (tried, tried_omitted) = newest(entries, MAX_TRIED, Entry::is_attempt);
    let is_change = |entry: &Entry| [kind::SLOT, kind::VERSIONS].contains(&entry.kind.as_str());
    let (changes, changes_omitted) = newest(entries, MAX_CHANGES, is_change);
    Past {
        since: entries.iter().map(|entry| entry.unix_ms).min().map(time_text),
        faults,
        faults_omitted,
        faults_during_resets: during_resets.len(),
        tried_counts,
        tried,
        tried_omitted,
        changes,
        changes_omitted,
    }
}

/// Says so if the counts may be too low.
pub fn notes(record: &ChipHistory) -> Option<String> {
    let gaps = record.entries.iter().filter(|entry| entry.kind == kind::GAP).count() as u64;
    let losses = [
        (record.omitted, "entries beyond what a report reads"),
        (record.dropped, "entries dropped for space"),
        (record.damaged, "damaged entries"),
        (gaps, "gaps in the record"),
    ];
    let losses = losses.iter().filter(|(count, _)| *count > 0);
    let losses: Vec<_> = losses.map(|(count, what)| format!("{what}: {count}")).collect();
    (!losses.is_empty()).then(|| format!("the counts may be too low ({})", losses.join(", ")))
}

fn is_degradation(entry: &Entry) -> bool {
    entry.name.as_deref().is_some_and(|name| Degradation::KINDS.contains(&name))
}

fn is_about_hardware(entry: &Entry) -> bool {
    let has_hardware_name = entry.name.as_deref().is_some_and(|it| HARDWARE_REASONS.contains(&it));
    entry.kind == kind::REASON
        && (entry.code.is_some() || entry.summary || has_hardware_name || is_degradation(entry))
}

/// When the entry last began.
fn latest_ms(entry: &Entry) -> u64 {
    entry.last_unix_ms.unwrap_or(entry.unix_ms)
}

/// The times from each reset's call to the driver until its chips were checked.
fn resets(entries: &[Entry]) -> Vec<RangeInclusive<u64>> {
    let named = |name| entries.iter().filter(move |entry| entry.name.as_deref() == Some(name));
    let span = |issued: &Entry| {
        let mut ends = named("resetting")
            .filter(|reason| reason.unix_ms <= issued.unix_ms)
            .map(|reason| if reason.ongoing { u64::MAX } else { reason.latest_unix_ms() });
        Some(issued.unix_ms..=ends.rfind(|end| *end >= issued.unix_ms)?)
    };
    named("issued").filter_map(span).collect()
}

/// A reset makes its chips vanish and their links drop for a moment, which is no fault of theirs.
fn is_side_effect(entry: &Entry, resets: &[RangeInclusive<u64>]) -> bool {
    let in_reset = |unix_ms| resets.iter().any(|reset| reset.contains(&unix_ms));
    let was_passing = !entry.ongoing && entry.impact.as_deref() != Some("evict");
    was_passing && in_reset(entry.unix_ms) && in_reset(latest_ms(entry))
}

fn faults(entries: &[&Entry]) -> Vec<Fault> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &entry in entries {
        groups.entry((&entry.name, &entry.code, entry.summary)).or_default().push(entry);
    }
    let rank = |entry: &&Entry| {
        let ends_jobs = entry.impact.as_deref() == Some("evict");
        (ends_jobs, entry.is_harmful() || is_degradation(entry), latest_ms(entry))
    };
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.iter().map(rank).max()));
    groups.iter().filter_map(|group| fault(group)).collect()
}

fn fault(occurrences: &[&Entry]) -> Option<Fault> {
    let latest = occurrences.iter().max_by_key(|entry| latest_ms(entry))?;
    let slots: BTreeSet<_> = occurrences.iter().map(|entry| entry.slot.clone()).collect();
    // A reason whose impact changes gets another entry with the same start, and counts once.
    let mut counts = BTreeMap::new();
    for entry in occurrences {
        let count = counts.entry(entry.unix_ms).or_default();
        *count = entry.count.max(*count);
    }
    Some(Fault {
        what: latest.what(),
        code: latest.code.clone(),
        level: latest.level.clone(),
        meaning: if latest.summary { latest.describe() } else { latest.text.clone() },
        count: counts.into_values().fold(0, u64::saturating_add),
        first: time_text(occurrences.iter().map(|entry| entry.unix_ms).min()?),
        last: time_text(latest_ms(latest)),
        ongoing: occurrences.iter().any(|entry| entry.ongoing),
        slots: slots.into_iter().take(MAX_SLOTS).collect(),
        readings_before: occurrences.iter().rev().find_map(|entry| recording(&entry.readings)),
    })
}

fn recording(points: &[Point]) -> Option<Recording> {
    let (first, last) = (points.first()?.unix_ms, points.last()?.unix_ms);
    let range = |value: fn(&Point) -> Option<f64>| {
        let values = || points.iter().filter_map(value);
        Some(Range {
            lowest: values().reduce(f64::min)?,
            highest: values().reduce(f64::max)?,
            last: values().next_back()?,
        })
    };
    Some(Recording {
        from: time_text(first),
        to: time_text(last),
        seconds: last.saturating_sub(first) / 1000,
        load_percent: range(|point| point.load_percent),
        celsius: range(|point| point.celsius),
        memory_celsius: range(|point| point.memory_celsius),
        megahertz: range(|point| point.megahertz),
        watts: range(|point| point.watts),
        single_bit_errors: range(|point| point.single_bit_errors),
        multi_bit_errors: range(|point| point.double_bit_errors),
    })
}

/// The newest of the wanted entries, and how many older ones there are.
fn newest(entries: &[Entry], limit: usize, wanted: fn(&Entry) -> bool) -> (Vec<Event>, usize) {
    let mut entries: Vec<_> = entries.iter().filter(|entry| wanted(entry)).collect();
    entries.sort_by_key(|entry| latest_ms(entry));
    let omitted = entries.len().saturating_sub(limit);
    let event = |entry: &Entry| Event {
        time: time_text(latest_ms(entry)),
        kind: entry.kind.clone(),
        name: entry.name.clone(),
        text: entry.describe(),
        count: entry.count,
    };
    (entries.into_iter().skip(omitted).map(event).collect(), omitted)
}
