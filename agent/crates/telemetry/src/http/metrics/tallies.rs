//! The agent's own series that follow a chip or the driver over time.

use npu_hal::Quantity;

use super::page::Page;
use npu_agent_model::{ChipView, Level, Moment, pods};
use npu_agent_model::Fresh;
use npu_agent_engine::DerivedMetrics;

pub fn node(page: &mut Page, derived: &DerivedMetrics) {
    for (operation, latency) in &derived.latencies.0 {
        let help = "Time that the driver took over one chip's health, or one group of its readings";
        page.histogram("npu_agent_driver_call_seconds", help, &[("operation", operation)], latency);
    }
}

pub fn chip(page: &mut Page, chip: &ChipView, derived: &DerivedMetrics, fresh: &Fresh, now: Moment) {
    let (device, physical) = (&chip.device.id, chip.device.physical.to_string());
    let (name, id) = (("chip", device.0.as_str()), ("id", physical.as_str()));
    // Every level starts at 0, or `increase` would miss its first fault.
    for ((level, _), count) in Level::named().into_iter().zip(chip.faults) {
        let help = "Occurrences of faults, by their level when first seen";
        let labels = [name, id, ("level", level)];
        page.counter("npu_agent_chip_faults_total", help, &labels, count as f64);
    }
    if let Some(at) = chip.release {
        let help = "Time until a withheld chip is offered again, if nothing else happens";
        page.gauge(
            "npu_agent_chip_release_seconds",
            help,
            &[name, id],
            at.since(now).as_secs_f64(),
        );
    }
    for pod in pods(&chip.holders) {
        let mut own = chip.partitions_of(&pod).map(|it| fresh.partition(it.partition.number));
        let load = match chip.is_split() {
            true => own.find_map(|used| used?.core_percent),
            false => fresh.get(Quantity::CorePercent),
        };
        if let Some(idle) = load.and(derived.idle.under(device, &pod)) {
            let help = "Time for which an allocated chip has had no load under its pod";
            let labels = [name, id, ("namespace", &pod.namespace), ("pod_name", &pod.name)];
            page.gauge("npu_agent_chip_idle_seconds", help, &labels, idle.as_secs_f64());
        }
    }
    // A counter that stood still would read as no power drawn.
    if let Some(joules) = fresh.get(Quantity::Watts).and(derived.energy.joules(device)) {
        let help = "Energy used while power could be read; chips with one sensor share it equally";
        page.counter("npu_agent_chip_energy_joules_total", help, &[name, id], joules);
    }
}
