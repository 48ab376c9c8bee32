//! Plausible sensor readings, which follow a chip's processes and drift over time.

use std::time::{SystemTime, UNIX_EPOCH};

use npu_hal::Throttle;

use crate::spec::Ranges;
use crate::state::ChipState;

/// The temperature of a chip that is throttled for heat.
const TOO_HOT_CELSIUS: f64 = 104.0;

pub struct Readings {
    /// 0 to 1.
    pub load: f64,
    pub watts: f64,
    pub celsius: f64,
    pub megahertz: f64,
    pub volts: f64,
    pub used_memory_mb: u64,
}

impl Readings {
    pub fn now(ranges: &Ranges, physical: u8, chip: &ChipState) -> Self {
        let seconds =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let wave = |period: f64| (seconds / period + f64::from(physical) * 1.7).sin();
        let busy = chip.processes.iter().any(|process| process.busy);
        let load = if busy { 0.82 + 0.1 * wave(3.1) + 0.05 * wave(0.7) } else { 0.0 };
        let load = chip.held.utilization.map_or(load, |percent| percent / 100.0);
        let between = |[idle, full]: [f64; 2], share: f64| idle + (full - idle) * share;
        let process_memory = chip.processes.iter().map(|process| process.memory_mb);
        let watts = between(ranges.watts, load) * (1.0 + 0.02 * wave(1.3));
        let mut celsius = between(ranges.celsius, load) + 1.5 * wave(9.0);
        let mut megahertz = between(ranges.megahertz, f64::from(load > 0.0));
        if let Some(throttle) = &chip.throttle {
            megahertz = megahertz.min(throttle.megahertz);
            if throttle.causes.contains(&Throttle::Heat) {
                celsius = TOO_HOT_CELSIUS;
            }
        }
        Self {
            load,
            watts: chip.held.watts.unwrap_or(watts),
            celsius: chip.held.celsius.unwrap_or(celsius),
            megahertz: chip.held.megahertz.unwrap_or(megahertz),
            volts: chip.held.volts.unwrap_or(ranges.volts),
            used_memory_mb: process_memory.fold(ranges.idle_memory_mb, u64::saturating_add),
        }
    }
}
