//! A chip's ECC counts and addresses. The chip in a ticket often no longer answers, so this falls
//! back on the last values that the agent has, and says so.

use std::cmp::Reverse;

use npu_agent_engine::NodeReader;
use npu_agent_history::{Entry, Point, kind, time_text};
use npu_agent_model::{Cause, ChipView};
use npu_hal::{EccCounter, EccRecord, Group, Memory, Quantity, Sample};

use super::document::{Ecc, EccAddress, EccCounts};

/// A chip's first readings can come this long before its die id.
const IDENTIFICATION_MS: u64 = 10_000;

/// The latest sample of one group.
struct Latest {
    sample: Sample,
    unix_ms: u64,
    is_current: bool,
}

pub fn ecc(view: Option<&ChipView>, reader: &NodeReader, entries: &[Entry]) -> Ecc {
    let Some(view) = view else {
        let problem = Some("the node does not list the chip".to_owned());
        return Ecc {
            counts: recorded_counts(entries),
            counts_problem: problem.clone(),
            addresses: None,
            addresses_problem: problem,
        };
    };
    let for_counts = latest(view, Group::Ecc, reader, entries);
    let counts = for_counts.as_ref().and_then(counts);
    let for_addresses = latest(view, Group::EccRecords, reader, entries);
    let records = for_addresses.as_ref().and_then(|latest| latest.sample.ecc_records.as_deref());
    Ecc {
        counts_problem: problem(view, for_counts.as_ref(), counts.is_some()),
        counts: counts.or_else(|| recorded_counts(entries)),
        addresses_problem: problem(view, for_addresses.as_ref(), records.is_some()),
        addresses: records.map(addresses),
    }
}

fn latest(view: &ChipView, group: Group, reader: &NodeReader, entries: &[Entry]) -> Option<Latest> {
    let readings = reader.readings.borrow();
    let (taken, sample) = readings.of(&view.device.id)?.samples.get(&group)?;
    let now = reader.clock.now();
    let age = now.at.since(*taken);
    let unix_ms = now.unix_ms.saturating_sub(age.as_millis() as u64);
    let is_current = age <= reader.current_timing().max_age(group);
    // Readings are kept by slot, so one from before this chip came there is another chip's.
    let came_later = |entry: &Entry| {
        entry.kind == kind::SLOT
            && entry.latest_unix_ms().saturating_sub(unix_ms) > IDENTIFICATION_MS
    };
    let latest = Latest { sample: Sample::clone(sample), unix_ms, is_current };
    (!entries.iter().any(came_later)).then_some(latest)
}

/// Why there are no current values, if so.
fn problem(view: &ChipView, latest: Option<&Latest>, has_values: bool) -> Option<String> {
    let silence = view.reasons.iter().map(|reason| &reason.cause).find(|cause| {
        matches!(cause, Cause::Paused | Cause::Lost | Cause::Missing | Cause::NoAnswer { .. })
    });
    if let Some(cause) = silence {
        return Some(cause.to_string());
    }
    let Some(Latest { sample, is_current, .. }) = latest else {
        return Some("the chip has given none".to_owned());
    };
    match sample.errors.iter().chain(&sample.refused).next() {
        _ if !is_current => Some("the chip has given none lately".to_owned()),
        // Single-bit and multi-bit addresses are read apart, so a sample can have only one kind.
        Some(error) => Some(error.to_string()),
        None if has_values => None,
        None => Some("this kind of chip does not report them".to_owned()),
    }
}

fn counts(Latest { sample, unix_ms, .. }: &Latest) -> Option<EccCounts> {
    // A chip has ECC counters for one of its memories.
    let get = |counter| {
        let of = |memory| sample.get(Quantity::Ecc(memory, counter));
        of(Memory::Hbm).or(of(Memory::Ddr)).map(|count| count as u64)
    };
    (!sample.values.is_empty()).then(|| EccCounts {
        time: time_text(*unix_ms),
        enabled: get(EccCounter::Enabled).map(|flag| flag != 0),
        single_bit: get(EccCounter::SingleBit),
        multi_bit: get(EccCounter::DoubleBit),
        lifetime_single_bit: get(EccCounter::LifetimeSingleBit),
        lifetime_multi_bit: get(EccCounter::LifetimeDoubleBit),
        single_bit_retired_pages: get(EccCounter::SingleBitPagesRetired),
        multi_bit_retired_pages: get(EccCounter::DoubleBitPagesRetired),
    })
}

/// The newest counts that the history stored with a fault.
fn recorded_counts(entries: &[Entry]) -> Option<EccCounts> {
    let has_counts = |point: &&Point| point.single_bit_errors.or(point.double_bit_errors).is_some();
    let points = entries.iter().flat_map(|entry| &entry.readings).filter(has_counts);
    let newest = points.max_by_key(|point| point.unix_ms)?;
    Some(EccCounts {
        time: time_text(newest.unix_ms),
        single_bit: newest.single_bit_errors.map(|count| count as u64),
        multi_bit: newest.double_bit_errors.map(|count| count as u64),
        ..EccCounts::default()
    })
}

fn addresses(records: &[EccRecord]) -> Vec<EccAddress> {
    let mut records = records.to_vec();
    records.sort_by_key(|record| Reverse((record.multi_bit, record.count, record.unix_seconds)));
    let address = |record: EccRecord| {
        let seconds = u64::try_from(record.unix_seconds).ok().filter(|seconds| *seconds > 0);
        EccAddress {
            multi_bit: record.multi_bit,
            address: format!("{:#x}", record.address),
            stack_and_channel: format!("{:#x}", record.stack_and_channel),
            row_and_column: format!("{:#x}", record.row_and_column),
            sid_and_bank: format!("{:#x}", record.sid_and_bank),
            count: record.count,
            time: seconds.map(|seconds| time_text(seconds.saturating_mul(1000))),
        }
    };
    records.into_iter().map(address).collect()
}
