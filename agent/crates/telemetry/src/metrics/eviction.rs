//! Evictions, and those that are held back. There are no series until a pod has had to leave.

use std::collections::BTreeMap;

use super::families::Families;
use super::scrape::Scrape;
use super::series;

pub fn node(families: &mut Families, scrape: &Scrape) {
    let evictions = &scrape.snapshot.evictions;
    for ((chip, code, outcome), count) in &evictions.counts {
        series::EVICTIONS_TOTAL.add(
            families,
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
        series::EVICTIONS_HELD.add(
            families,
            &[("chip", &chip.0), ("code", code), ("hold", hold)],
            pods.into(),
        );
    }
}
