//! Gives eviction what allocation and health know, and adds its decisions to the snapshot.

use npu_agent_eviction::{Decided, Listing};
use npu_agent_model::{Cause, EvictPods, Pods, Snapshot, Timestamp, Transition};
use npu_hal::DeviceId;

use crate::parts::Parts;

/// Kubelet's listing has just been applied. `before` is what the watch showed before it was asked for.
pub fn listed_after(parts: &mut Parts, before: &Pods) {
    let Parts { evictions, allocations, inventory, .. } = parts;
    if !evictions.needs_listing(before) || allocations.no_attribution().is_some() {
        return;
    }
    let Some(pods) = allocations.listed_pods() else { return };
    let chips = inventory
        .devices()
        .iter()
        .filter_map(|(id, device)| Some((device.clone(), allocations.users(id)?.pods())));
    let listing = Listing {
        pods,
        chips: chips.collect(),
        leases: allocations.leases(),
        id_mappings: allocations.id_mappings(),
        mode: allocations.mode(),
    };
    evictions.set_listing(before, &listing);
}

/// Eviction follows from the chips' verdicts, so it decides once the rest of the snapshot is built.
pub fn decide(parts: &mut Parts, snapshot: &mut Snapshot, now: Timestamp) -> Vec<Transition> {
    let confirm = |chip: &DeviceId, cause: &Cause| parts.health.confirmation(chip, cause, now.at);
    let Decided { evictions, conditions, permit_need, transitions } =
        parts.evictions.advance(snapshot, &confirm, &parts.permit, now);
    snapshot.evictions = evictions;
    snapshot.conditions = conditions;
    snapshot.permit_need.wanted |= permit_need.wanted;
    snapshot.permit_need.uses += permit_need.uses;
    transitions
}

/// Why one of a chip's pods would never be evicted.
pub fn obstacle(parts: &Parts, chip: &DeviceId) -> Option<String> {
    if parts.recovery.evict_pods == EvictPods::Off {
        return None;
    }
    parts.allocations.users(chip)?.pods().iter().find_map(|pod| {
        let why = parts.evictions.why_spared(pod)?;
        Some(format!("pod {pod} stays, since {why}"))
    })
}
