//! The series that are shaped for the alert rules: one for each alert, so that no rule has to join
//! or count the pods of a shared chip.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use npu_agent_model::Cause;

use super::families::Families;
use super::scrape::{Scrape, ScrapedChip};
use super::series;

pub fn node(families: &mut Families, scrape: &Scrape) {
    series::ASCEND_PRESENT.add(
        families,
        &[],
        scrape.counters.has_ascend_devices.load(Ordering::Relaxed).into(),
    );
}

pub fn chip(families: &mut Families, scrape: &Scrape, chip: &ScrapedChip) {
    let id = &chip.view.device.id;
    for fault in scrape.derived.recent_faults.of(id) {
        series::CHIP_RECENT_FAULT_PODS.add(
            families,
            &chip.labels(&[
                ("code", &fault.code),
                ("meaning", &fault.meaning),
                ("cordoned", if fault.cordoned { "true" } else { "false" }),
                ("namespace", &fault.pod.namespace),
                ("pod_name", &fault.pod.name),
            ]),
            fault.pod_count as f64,
        );
    }

    let mut signs = BTreeSet::new();
    let mut awaits_reset = false;
    for reason in &chip.view.reasons {
        match &reason.cause {
            Cause::Degraded { sign, .. } => {
                signs.insert((sign.kind(), sign.summary(), reason.impact.name()));
            }
            Cause::Unrepaired { .. } => awaits_reset = true,
            Cause::Emptying { target, .. } if target == id => awaits_reset = true,
            _ => {}
        }
    }
    for (kind, meaning, impact) in signs {
        series::CHIP_DEGRADED.add(
            families,
            &chip.labels(&[("kind", kind), ("meaning", meaning), ("impact", impact)]),
            1.0,
        );
    }
    series::CHIP_AWAITS_RESET.add(families, &chip.labels(&[]), awaits_reset.into());
}
