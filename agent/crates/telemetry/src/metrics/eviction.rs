//! Evictions, and those that are held back. There are no series until a pod has had to leave.

use std::collections::BTreeMap;

use super::families::Families;
use super::scrape::Scrape;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let evictions = &scrape.snapshot.evictions;
    for ((chip, code, outcome), count) in &evictions.counts {
        families.counter(
            "npu_agent_evictions_total",
            "Pods that were evicted, would have been under dry-run, or were held back",
            &[("chip", &chip.0), ("code", code), ("outcome", outcome.into())],
            *count as f64,
        );
    }
    let mut held = BTreeMap::<_, u32>::new();
    for view in &evictions.pending {
        if let Some(hold) = view.state.hold() {
            *held.entry((&view.eviction.chip, &view.eviction.code, hold.name())).or_default() += 1;
        }
    }
    for ((chip, code, hold), pods) in held {
        families.gauge(
            "npu_agent_evictions_held",
            "Pods that must leave a chip, and whose eviction is held back now",
            &[("chip", &chip.0), ("code", code), ("hold", hold)],
            pods.into(),
        );
    }
}
