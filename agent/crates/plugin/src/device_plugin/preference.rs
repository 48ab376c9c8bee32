//! The ids that the agent advises kubelet to take, where Volcano has not chosen.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use npu_agent_allocation::placement;
use npu_agent_model::{ChipView, KubeletId, Mode, Snapshot};
use npu_kubelet::device_plugin::ContainerPreferredAllocationRequest;

/// Kubelet asks for `size` ids out of `available`, with all of `required` among them.
pub struct PreferenceRequest {
    pub available: BTreeSet<KubeletId>,
    pub required: BTreeSet<KubeletId>,
    pub size: usize,
}

impl From<ContainerPreferredAllocationRequest> for PreferenceRequest {
    fn from(request: ContainerPreferredAllocationRequest) -> Self {
        Self {
            available: request.available_device_ids.into_iter().map(KubeletId).collect(),
            required: request.must_include_device_ids.into_iter().map(KubeletId).collect(),
            size: request.allocation_size.try_into().unwrap_or(0),
        }
    }
}

impl PreferenceRequest {
    /// The required ids, followed by as many of `candidates` as there is room for.
    pub fn fill_from(&self, candidates: impl Iterator<Item = KubeletId>) -> Vec<KubeletId> {
        let others = candidates.filter(|id| !self.required.contains(id));
        self.required.iter().cloned().chain(others).take(self.size).collect()
    }

    /// The available ids of `advice`, followed by as many other available ones as there is room for.
    pub fn complete(&self, mut advice: Vec<KubeletId>) -> Vec<KubeletId> {
        advice.retain(|id| self.available.contains(id));
        let others = self.available.iter().filter(|id| !advice.contains(id));
        self.fill_from(advice.iter().chain(others).cloned())
    }
}

pub fn preferred_ids(
    snapshot: &Snapshot,
    resource: &str,
    request: &PreferenceRequest,
) -> Vec<KubeletId> {
    match snapshot.mode_of(resource) {
        Mode::Shares(_) => least_shared(snapshot, resource, request),
        _ => best_placed(snapshot, resource, request),
    }
}

fn best_placed(snapshot: &Snapshot, resource: &str, request: &PreferenceRequest) -> Vec<KubeletId> {
    let chips_among = |ids: &BTreeSet<KubeletId>| -> Vec<&ChipView> {
        let chips = snapshot.chips_of(resource);
        chips.filter(|chip| ids.contains(&KubeletId::named_after(&chip.device.id))).collect()
    };
    let available = chips_among(&request.available);
    let required = chips_among(&request.required);
    let chosen = placement::choose_fit(&available, &required, request.size);
    chosen.iter().map(KubeletId::named_after).collect()
}

/// Shares of as few chips as possible. The chips of required shares come first, then the chips that
/// are not a second choice, and among equals the one with the most free shares.
fn least_shared(
    snapshot: &Snapshot,
    resource: &str,
    request: &PreferenceRequest,
) -> Vec<KubeletId> {
    let free: Vec<_> =
        snapshot.units(resource).filter(|unit| request.available.contains(&unit.id)).collect();
    let mut by_chip: Vec<_> =
        free.chunk_by(|unit, next| unit.chip.device.id == next.chip.device.id).collect();
    by_chip.sort_by_key(|shares| {
        let has_required = shares.iter().any(|unit| request.required.contains(&unit.id));
        let second_choice = shares.iter().any(|unit| unit.chip.second_choice());
        (!has_required, second_choice, Reverse(shares.len()))
    });
    request.fill_from(by_chip.into_iter().flatten().map(|unit| unit.id.clone()))
}
