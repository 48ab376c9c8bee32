//! Keeps the node's ResourceSlices true. The scheduler picks only what they list, and device
//! taints are alpha, so leaving a device out is how it is withheld.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{ListParams, PostParams};
use kube::{Client, Resource, ResourceExt};
use npu_hal::Host;
use sha2::{Digest, Sha256};
use tokio::time::{sleep, timeout};

use super::unit::{self, Unit};
use super::{DRIVER, Driver, attributes};
use npu_agent_api::{GATHER, retries, watch};
use npu_agent_model::{PodName, Snapshot};

/// Kubernetes' limit.
const DEVICES_PER_SLICE: usize = 128;
const WRITE: &str = "write the ResourceSlices";

/// By name.
type Slices = BTreeMap<String, ResourceSlice>;

pub fn selector(node: &str) -> String {
    format!("spec.nodeName={node},spec.driver={DRIVER}")
}

/// A node's name may be as long as a slice's, so it is not part of that.
fn prefix(node: &str) -> String {
    let tag: String = Sha256::digest(node)[..10].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("npu-agent-{tag}-")
}

/// The vendor's driver has the same name as ours, and may have left slices.
pub fn is_our_slice(node: &str, name: &str) -> bool {
    name.starts_with(&prefix(node))
}

fn keyed(mut slice: ResourceSlice) -> (String, ResourceSlice) {
    slice.metadata.managed_fields = None;
    (slice.name_any(), slice)
}

pub(super) async fn keep(driver: Driver) -> Result<Infallible> {
    let mut from_plugin = driver.from_plugin.clone();
    let client = driver.api.connected().await?;
    let (kind, fields) = (kube::Api::all(client.clone()), selector(&driver.node));
    let mut watched = watch::objects(&driver.api, "watch the ResourceSlices", kind, fields, keyed);
    let (mut snapshots, mut progress) =
        (driver.reader.snapshot.clone(), driver.progress.subscribe());
    let mut current = watched.next().await?;
    let (mut generation, mut delays) = (0, retries());
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        // Until claims can be prepared and holders are known, devices may only be withdrawn.
        let waiting = progress.borrow_and_update().registered.clone().err().or_else(|| {
            let why = snapshot.no_attribution.as_ref()?;
            Some(format!("it is not known which chips pods hold: {why}"))
        });
        let listed = |name: &String| {
            let slices = current.values().flat_map(|it| it.spec.devices.iter().flatten());
            slices.into_iter().any(|device| device.name == *name)
        };
        let mut wanted = offered(&driver, &snapshot, &from_plugin.borrow_and_update());
        wanted.retain(|device| waiting.is_none() || listed(&device.name));
        generation = current.values().map(|it| it.spec.pool.generation).fold(generation, i64::max);
        let plan = |current: &Slices| {
            let premature = waiting.is_some() && current.is_empty();
            plan(&driver.node, current, &wanted, generation).filter(|_| !premature)
        };
        let mut outcome = Ok(());
        if let Some(slices) = plan(&current) {
            outcome = write(&driver, &client, slices, &mut current).await;
        }
        // Something may change what we write, which must not make us spin.
        let settled = plan(&current).is_none();
        let published = match waiting {
            Some(why) if current.is_empty() => Err(why),
            _ => outcome.map_err(|error| format!("{error:#}")),
        };
        driver
            .progress
            .send_if_modified(|it| std::mem::replace(&mut it.published, published) != it.published);
        if settled {
            delays.reset();
            tokio::select! {
                changed = snapshots.changed() => changed?,
                changed = progress.changed() => changed?,
                changed = from_plugin.changed() => changed?,
                slices = watched.next() => current = slices?,
            }
        }
        sleep(if settled { GATHER } else { delays.jittered() }).await;
        if let Ok(slices) = timeout(Duration::ZERO, watched.next()).await {
            current = slices?;
        }
    }
}

fn offered(driver: &Driver, snapshot: &Snapshot, from_plugin: &BTreeSet<PodName>) -> Vec<Device> {
    let host = Host::new(&driver.settings.host_root);
    let describe = |unit: Unit| {
        let address = unit.chip.device.identity.pci_address.as_deref();
        let root = address.and_then(|address| attributes::pcie_root(&host, address));
        attributes::describe(unit, root.as_deref(), driver.settings.dynamic_vnpu)
    };
    // Once dynamic-vnpu is off, a partition that we made stays.
    let stuck =
        |it: &Unit| it.partition.is_none() && it.chip.is_split() && !driver.settings.dynamic_vnpu;
    let free = unit::all(snapshot).filter(|it| it.obstacle(from_plugin).is_none() && !stuck(it));
    free.map(describe).collect()
}

/// The slices to write, unless the pool is right as it is. A slice that is no longer needed stays,
/// empty, and one that is not ours is outranked, so the agent needs no right to delete.
fn plan(
    node: &str,
    current: &Slices,
    wanted: &[Device],
    generation: i64,
) -> Option<Vec<ResourceSlice>> {
    let prefix = prefix(node);
    let ours = current.keys().filter(|name| name.starts_with(&prefix)).count();
    let count = wanted.len().div_ceil(DEVICES_PER_SLICE).max(ours).max(1);
    let slice = |index: usize, generation: i64| {
        let name = format!("{prefix}{index}");
        let mut metadata = current.get(&name).map(|it| it.metadata.clone()).unwrap_or_default();
        metadata.name = Some(name);
        let pool =
            ResourcePool { name: node.to_owned(), generation, resource_slice_count: count as i64 };
        let spec = ResourceSliceSpec {
            driver: DRIVER.to_owned(),
            node_name: Some(node.to_owned()),
            pool,
            devices: wanted.chunks(DEVICES_PER_SLICE).nth(index).map(<[_]>::to_vec),
            ..ResourceSliceSpec::default()
        };
        ResourceSlice { metadata, spec }
    };
    let highest = current.values().map(|it| it.spec.pool.generation).max().unwrap_or_default();
    let in_force = current.values().filter(|it| it.spec.pool.generation == highest).count();
    let right = (0..count)
        .map(|index| slice(index, highest))
        .all(|slice| current.get(&slice.name_any()).is_some_and(|found| found.spec == slice.spec));
    (!right || in_force != count)
        .then(|| (0..count).map(|index| slice(index, generation.saturating_add(1))).collect())
}

async fn write(
    driver: &Driver,
    client: &Client,
    slices: Vec<ResourceSlice>,
    current: &mut Slices,
) -> Result<()> {
    let (kind, options) = (kube::Api::<ResourceSlice>::all(client.clone()), PostParams::default());
    for mut slice in slices {
        let name = slice.name_any();
        let written = if current.contains_key(&name) {
            driver.api.write(WRITE, kind.replace(&name, &options, &slice)).await
        } else {
            // Asked each time, since a node that joins again has a new uid.
            let owner = node(client, &driver.node).await?.controller_owner_ref(&());
            slice.metadata.owner_references = owner.map(|owner| vec![owner]);
            driver.api.write(WRITE, kind.create(&options, &slice)).await
        };
        current.extend([keyed(written.map_err(|_| anyhow!("cannot {WRITE}"))?)]);
    }
    Ok(())
}

/// By listing, which the agent's role allows.
async fn node(client: &Client, name: &str) -> Result<Node> {
    let (nodes, only) = (kube::Api::<Node>::all(client.clone()), format!("metadata.name={name}"));
    let listed = super::ask(nodes.list(&ListParams::default().fields(&only))).await;
    listed?.items.pop().with_context(|| format!("the API server has no node {name:?}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Whatever was there, and wherever earlier rounds of writes broke off.
        #[test]
        fn one_round_of_writes_makes_the_newest_generation_whole(
            foreign in 0..3_i64,
            rounds in prop::collection::vec((0..400_usize, 0..4_usize), 1..5),
        ) {
            let mut theirs = ResourceSlice::default();
            theirs.spec.pool.generation = foreign;
            let mut current = Slices::from([("theirs".to_owned(), theirs)]);
            let newest = |all: &Slices| all.values().map(|it| it.spec.pool.generation).max().unwrap();
            let mut wanted = Vec::new();
            for (count, writes) in rounds.iter().copied().chain([(rounds[0].0, usize::MAX)]) {
                wanted = (0..count).map(|it| Device { name: it.to_string(), ..Device::default() }).collect();
                let slices = plan("node", &current, &wanted, newest(&current));
                current.extend(slices.into_iter().flatten().take(writes).map(keyed));
            }
            let generation = newest(&current);
            prop_assert!(plan("node", &current, &wanted, generation).is_none());
            current.retain(|_, it| it.spec.pool.generation == generation);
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
