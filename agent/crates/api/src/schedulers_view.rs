//! What the API server tells schedulers about the node's chips.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use npu_hal::DeviceId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SchedulersView {
    /// The node's allocatable extended resources. `None` until the node has been read.
    pub allocatable: Option<BTreeMap<String, u64>>,
    /// The chips that the device-info ConfigMap, which Volcano reads, shows as withheld or faulty.
    pub withheld_from_volcano: BTreeSet<DeviceId>,
}

pub fn allocatable_of(node: &Node) -> BTreeMap<String, u64> {
    let all = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    let extended = all.filter(|(resource, _)| resource.contains('/'));
    extended.map(|(resource, quantity)| (resource.clone(), count_of(quantity))).collect()
}

/// The API server writes 1000 as `1k`.
pub fn count_of(Quantity(text): &Quantity) -> u64 {
    let (digits, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let factor = match suffix {
        "" => 1,
        "k" => 1000,
        "Ki" => 1024,
        // More than any node has.
        _ => 1_000_000,
    };
    digits.parse::<u64>().unwrap_or(0).saturating_mul(factor)
}
