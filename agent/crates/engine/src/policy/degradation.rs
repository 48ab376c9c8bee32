//! The `policy.degradation` section of the settings file. A key that is left out keeps its default.

use std::ops::RangeInclusive;

use npu_agent_document::{Item, Mistake};
use npu_agent_model::{
    Check, Degradation, DegradationLimits, ErrorLimit, FlapLimits, OpticalLimits, ThrottleLimits,
    WearLimits, excerpt,
};

use super::keys;

// The chart's schema repeats these ranges, in `agent/src/config/chart_schema.rs`.
const UP_TO_100: RangeInclusive<u64> = 1..=100;
const UP_TO_999: RangeInclusive<u64> = 1..=999;
const ERRORS: RangeInclusive<u64> = 0..=999_999;
const DBM: RangeInclusive<f64> = -40.0..=40.0;
const DECIBELS: RangeInclusive<f64> = 1.0..=40.0;

pub fn read(section: &Item) -> Result<DegradationLimits, Mistake> {
    let [throttled, wear, link, flapping, pcie, optics] = section.keys(Degradation::KINDS)?;
    let mut limits = DegradationLimits::default();
    let switches = [
        (Check::Throttled, read_throttled(&throttled, &mut limits.throttle)?),
        (Check::MemoryWear, read_wear(&wear, &mut limits.wear)?),
        (Check::LinkDegraded, read_link(&link, &mut limits)?),
        (Check::LinkFlapping, read_flapping(&flapping, &mut limits.flaps)?),
        (Check::PcieDegraded, read_pcie(&pcie, &mut limits.pcie_errors)?),
        (Check::Optics, read_optics(&optics, &mut limits.optics)?),
    ];
    for (check, enabled) in switches {
        if enabled.value()? == Some(false) {
            limits.disabled.insert(check);
        }
    }
    Ok(limits)
}

/// This and the functions like it return the item of the key `enabled`.
fn read_throttled<'a>(map: &Item<'a>, limits: &mut ThrottleLimits) -> Result<Item<'a>, Mistake> {
    let [enabled, after, clock, load, hot, idle_hold] = map.keys(keys::THROTTLED)?;
    *limits = ThrottleLimits {
        after: after.value()?.unwrap_or(limits.after),
        clock_percent: clock.number(UP_TO_100, limits.clock_percent)?,
        load_percent: load.number(UP_TO_100, limits.load_percent)?,
        hot_celsius: hot.number(UP_TO_999, limits.hot_celsius)?,
        idle_hold: idle_hold.value()?.unwrap_or(limits.idle_hold),
    };
    Ok(enabled)
}

fn read_wear<'a>(map: &Item<'a>, limits: &mut WearLimits) -> Result<Item<'a>, Mistake> {
    let [enabled, retired, pages, banks, rows] = map.keys(keys::MEMORY_WEAR)?;
    *limits = WearLimits {
        retired_pages: retired.number(UP_TO_999, limits.retired_pages)?,
        replace_pages: pages.number(UP_TO_999, limits.replace_pages)?,
        replace_banks: banks.number(UP_TO_999, limits.replace_banks)?,
        replace_rows: rows.number(UP_TO_999, limits.replace_rows)?,
    };
    Ok(enabled)
}

fn read_link<'a>(map: &Item<'a>, limits: &mut DegradationLimits) -> Result<Item<'a>, Mistake> {
    let [enabled, lanes, hccs, fec, readings, window] = map.keys(keys::LINK_DEGRADED)?;
    limits.fabric_lanes = lanes.number(UP_TO_100, limits.fabric_lanes)?;
    read_errors([&hccs, &readings, &window], &mut limits.fabric_errors)?;
    read_errors([&fec, &readings, &window], &mut limits.network_errors)?;
    Ok(enabled)
}

fn read_flapping<'a>(map: &Item<'a>, limits: &mut FlapLimits) -> Result<Item<'a>, Mistake> {
    let [enabled, drops, window] = map.keys(keys::LINK_FLAPPING)?;
    *limits = FlapLimits {
        // A port without a cable is down once.
        drops: drops.number(2..=100, limits.drops)?,
        window: window.value()?.unwrap_or(limits.window),
    };
    Ok(enabled)
}

fn read_pcie<'a>(map: &Item<'a>, limit: &mut ErrorLimit) -> Result<Item<'a>, Mistake> {
    let [enabled, errors, readings, window] = map.keys(keys::PCIE_DEGRADED)?;
    read_errors([&errors, &readings, &window], limit)?;
    Ok(enabled)
}

fn read_errors(
    [errors, readings, window]: [&Item; 3],
    limit: &mut ErrorLimit,
) -> Result<(), Mistake> {
    *limit = ErrorLimit {
        errors: errors.number(ERRORS, limit.errors)?,
        readings: readings.number(UP_TO_100, limit.readings)?,
        window: window.value()?.unwrap_or(limit.window),
    };
    Ok(())
}

fn read_optics<'a>(map: &Item<'a>, limits: &mut OpticalLimits) -> Result<Item<'a>, Mistake> {
    let [enabled, min, max, snr, spread] = map.keys(keys::OPTICS)?;
    *limits = OpticalLimits {
        min_dbm: decimal(&min, DBM)?,
        max_dbm: decimal(&max, DBM)?,
        min_snr_db: decimal(&snr, DECIBELS)?.unwrap_or(limits.min_snr_db),
        max_spread_db: decimal(&spread, DECIBELS)?.unwrap_or(limits.max_spread_db),
    };
    if let (Some(low), Some(high)) = (limits.min_dbm, limits.max_dbm)
        && low >= high
    {
        return Err(max.mistake(format_args!("{high} is not above min-dbm, which is {low}")));
    }
    Ok(enabled)
}

fn decimal(item: &Item, range: RangeInclusive<f64>) -> Result<Option<f64>, Mistake> {
    if item.is_absent() {
        return Ok(None);
    }
    let text = item.text()?;
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(Some(number)),
        _ => Err(item.mistake(format_args!(
            "{:?} is not a number from {} to {}, such as 3 or 2.5",
            excerpt(text),
            range.start(),
            range.end()
        ))),
    }
}
