//! The agent's own series that follow a chip or the driver over time. The exporter has them too.

use npu_agent_model::{Level, PodName, pods};
use npu_hal::Quantity;

use super::families::Families;
use super::scrape::{Scrape, ScrapedChip};
use super::series;

pub fn node(families: &mut Families, scrape: &Scrape) {
    for (operation, latency) in &scrape.derived.latencies.0 {
        series::DRIVER_CALL_SECONDS.add(families, &[("operation", operation)], latency);
    }
}

pub fn chip(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    let id = &chip.view.device.id;
    // Every level has a series from the start, or PromQL's `increase` would miss its first fault.
    for ((level, _), count) in Level::named().into_iter().zip(chip.view.faults) {
        series::CHIP_FAULTS_TOTAL.add(families, &chip.labels(&[("level", level)]), count as f64);
    }
    if let Some(release) = chip.view.release {
        series::CHIP_RELEASE_SECONDS.add(
            families,
            &chip.labels(&[]),
            release.since(scrape.now).as_secs_f64(),
        );
    }
    for pod in pods(&chip.view.holders) {
        if load_is_known(chip, &pod)
            && let Some(idle) = scrape.derived.idle.under(id, &pod)
        {
            series::CHIP_IDLE_SECONDS.add(
                families,
                &chip.labels(&[("namespace", &pod.namespace), ("pod_name", &pod.name)]),
                idle.as_secs_f64(),
            );
        }
    }
    // The series is left out while power cannot be read, since a flat counter would mean 0 W.
    if chip.fresh.get(Quantity::Watts).is_some()
        && let Some(joules) = scrape.derived.energy.joules(id)
    {
        series::CHIP_ENERGY_JOULES_TOTAL.add(families, &chip.labels(&[]), joules);
    }
}

/// Whether there is a fresh reading of the load on what the pod has: the chip, or one of its vNPUs.
fn load_is_known(chip: &ScrapedChip, pod: &PodName) -> bool {
    if !chip.view.is_split() {
        return chip.fresh.get(Quantity::CorePercent).is_some();
    }
    chip.view
        .partitions_of(pod)
        .filter_map(|vnpu| chip.fresh.partition(vnpu.partition.number))
        .any(|usage| usage.core_percent.is_some())
}
