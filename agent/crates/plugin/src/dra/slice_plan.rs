//! Decides, without I/O, which ResourceSlices to write so that the node's pool lists given devices.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::ResourceExt;
use npu_agent_model::DRA_DRIVER;
use sha2::{Digest, Sha256};

/// Kubernetes' limit.
const DEVICES_PER_SLICE: usize = 128;

/// By name.
pub type Slices = BTreeMap<String, ResourceSlice>;

/// A node's name may be as long as a slice's name may be, so the prefix has a hash of it instead.
fn name_prefix(node: &str) -> String {
    let digest = Sha256::digest(node);
    let hash: String = digest[..10].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("npu-agent-{hash}-")
}

/// The vendor's driver has the same name as ours, and may have left slices.
pub fn is_our_slice(node: &str, name: &str) -> bool {
    name.starts_with(&name_prefix(node))
}

/// An entry of [`Slices`].
pub fn with_name(mut slice: ResourceSlice) -> (String, ResourceSlice) {
    slice.metadata.managed_fields = None;
    (slice.name_any(), slice)
}

pub fn highest_generation(slices: &Slices) -> i64 {
    slices.values().map(|slice| slice.spec.pool.generation).max().unwrap_or_default()
}

/// The slices to write, or `None` if the pool is right as it is. They get the generation after
/// `last_generation`.
///
/// The agent needs no right to delete. A slice that is no longer needed stays, empty, and the
/// scheduler ignores another program's slice once ours have a higher generation.
pub fn plan(
    node: &str,
    current: &Slices,
    wanted: &[Device],
    last_generation: i64,
) -> Option<Vec<ResourceSlice>> {
    let prefix = name_prefix(node);
    let existing = current.keys().filter(|name| name.starts_with(&prefix)).count();
    let count = wanted.len().div_ceil(DEVICES_PER_SLICE).max(existing).max(1);
    let wanted_slice = |index: usize, generation: i64| {
        let name = format!("{prefix}{index}");
        let mut metadata =
            current.get(&name).map(|slice| slice.metadata.clone()).unwrap_or_default();
        metadata.name = Some(name);
        let pool =
            ResourcePool { name: node.to_owned(), generation, resource_slice_count: count as i64 };
        let spec = ResourceSliceSpec {
            driver: DRA_DRIVER.to_owned(),
            node_name: Some(node.to_owned()),
            pool,
            devices: wanted.chunks(DEVICES_PER_SLICE).nth(index).map(<[Device]>::to_vec),
            ..ResourceSliceSpec::default()
        };
        ResourceSlice { metadata, spec }
    };
    let highest = highest_generation(current);
    let in_force = current.values().filter(|slice| slice.spec.pool.generation == highest).count();
    let all_match = (0..count).all(|index| {
        let slice = wanted_slice(index, highest);
        current.get(&slice.name_any()).is_some_and(|found| found.spec == slice.spec)
    });
    if all_match && in_force == count {
        return None;
    }
    let generation = last_generation.saturating_add(1);
    Some((0..count).map(|index| wanted_slice(index, generation)).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// This holds whatever slices there were, and wherever earlier rounds of writes broke off.
        #[test]
        fn one_round_of_writes_makes_the_newest_generation_whole(
            foreign in 0..3_i64,
            rounds in prop::collection::vec((0..400_usize, 0..4_usize), 1..5),
        ) {
            let mut theirs = ResourceSlice::default();
            theirs.spec.pool.generation = foreign;
            let mut current = Slices::from([("theirs".to_owned(), theirs)]);
            let newest = |all: &Slices| all.values().map(|slice| slice.spec.pool.generation).max().unwrap();
            let mut wanted = Vec::new();
            for (count, writes) in rounds.iter().copied().chain([(rounds[0].0, usize::MAX)]) {
                wanted = (0..count).map(|number| Device { name: number.to_string(), ..Device::default() }).collect();
                let slices = plan("node", &current, &wanted, newest(&current));
                current.extend(slices.into_iter().flatten().take(writes).map(with_name));
            }
            let generation = newest(&current);
            prop_assert!(plan("node", &current, &wanted, generation).is_none());
            current.retain(|_, slice| slice.spec.pool.generation == generation);
            let mut listed = Vec::new();
            for ResourceSlice { spec, .. } in current.values() {
                prop_assert_eq!(spec.pool.resource_slice_count, current.len() as i64);
                prop_assert!(spec.devices.iter().flatten().count() <= 128);
                listed.extend(spec.devices.iter().flatten().cloned());
            }
            prop_assert_eq!(listed, wanted);
        }
    }
}
