//! What the agent decides and how it fares, under `npu_agent_`.

use std::sync::atomic::{AtomicU64, Ordering};

use npu_hal::{EccCounter, Memory, Quantity};

use super::page::Page;
use crate::core::{ChipView, DriverState, Moment, Snapshot};
use crate::readings::{ChipReadings, Fresh};
use crate::views::Views;

pub fn node(page: &mut Page, snapshot: &Snapshot, views: &Views) {
    for (name, help, holds) in [
        ("npu_agent_ready", "1 while the agent is serving chips", views.not_ready().is_empty()),
        (
            "npu_agent_driver_open",
            "1 while the driver is open",
            snapshot.driver == DriverState::Open,
        ),
        (
            "npu_agent_attribution_up",
            "1 while kubelet says which pod holds which chip",
            snapshot.no_attribution.is_none(),
        ),
    ] {
        page.gauge(name, help, &[], holds.into());
    }
    for (resource, state) in views.registrations.borrow().iter() {
        let help = "1 while kubelet is watching the resource's list";
        page.gauge(
            "npu_agent_kubelet_registered",
            help,
            &[("resource", resource)],
            state.is_ok().into(),
        );
    }
    let mut count = |name, help, counter: &AtomicU64| {
        page.counter(name, help, &[], counter.load(Ordering::Relaxed) as f64);
    };
    count(
        "npu_agent_probe_restarts_total",
        "Times the driver was opened afresh",
        &views.counters.probe_restarts,
    );
    count(
        "npu_agent_split_placements_total",
        "Allocations that span more wiring groups than their size needs",
        &views.counters.split_placements,
    );
}

pub fn chip(
    page: &mut Page,
    chip: &ChipView,
    readings: Option<&ChipReadings>,
    fresh: &Fresh,
    now: Moment,
) {
    let physical = chip.device.physical.to_string();
    let (name, id) = (("chip", chip.device.id.0.as_str()), ("id", physical.as_str()));
    page.gauge(
        "npu_agent_chip_offered",
        "1 while new work may land on the chip",
        &[name, id],
        chip.offered().into(),
    );
    for (counter, bits) in [(EccCounter::SingleBit, "single"), (EccCounter::DoubleBit, "multiple")]
    {
        if let Some(count) = fresh.get(Quantity::Ecc(Memory::Ddr, counter)) {
            let labels = [name, id, ("bits", bits)];
            page.counter(
                "npu_agent_chip_ddr_ecc_errors_total",
                "DDR errors since boot",
                &labels,
                count,
            );
        }
    }
    let Some(readings) = readings else { return };
    for (group, (taken, _)) in &readings.samples {
        let help = "Time since a group of readings was last taken";
        let labels = [name, id, ("group", group.name())];
        page.gauge("npu_agent_sample_age_seconds", help, &labels, now.since(*taken).as_secs_f64());
    }
    for (call, count) in &readings.errors {
        let help = "Driver calls that failed or gave an invalid value";
        page.counter(
            "npu_agent_driver_errors_total",
            help,
            &[name, id, ("call", call)],
            *count as f64,
        );
    }
}
