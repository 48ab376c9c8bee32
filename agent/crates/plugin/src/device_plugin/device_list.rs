//! The list of ids and their health that kubelet watches.

use std::collections::BTreeSet;
use std::time::Duration;

use npu_agent_model::{ChipView, EvictPods, KubeletId, Snapshot, Verdict};
use npu_hal::DeviceId;
use npu_kubelet::device_plugin::{
    Device, HEALTHY, ListAndWatchResponse, NumaNode, TopologyInfo, UNHEALTHY,
};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tonic::Status;

use super::inject::InjectedDevice;
use super::plugin::ResourcePlugin;
use super::resource::Resource;
use super::units::takes_new_work;

/// How long the first list waits to learn which ids are busy, if that matters.
const BUSY_IDS_LIMIT: Duration = Duration::from_secs(1);

type ListSender = mpsc::Sender<Result<ListAndWatchResponse, Status>>;

pub async fn stream_lists(plugin: ResourcePlugin, lists: &ListSender) {
    let (lowered, counts) = watch::channel(0);
    tokio::select! {
        () = send_lists(plugin.clone(), lists, lowered) => {}
        _ = plugin.allocatable.write_counts(&plugin.resource.name, counts) => {}
    }
}

/// Each list makes kubelet rewrite its checkpoint, so a list is sent only if it has changed.
/// `lowered` gets the number of healthy ids whenever a withheld chip's busy ids turn Unhealthy, and
/// whenever those of a chip do from which pods may be evicted.
async fn send_lists(plugin: ResourcePlugin, lists: &ListSender, lowered: watch::Sender<usize>) {
    let ResourcePlugin { mut resource, mut busy_ids, .. } = plugin;
    let mut snapshots = resource.reader.snapshot.clone();
    if resource.reader.current().chips.iter().any(|chip| chip.verdict() == Verdict::Withheld) {
        let _ = timeout(BUSY_IDS_LIMIT, busy_ids.wait_for(Option::is_some)).await;
    }
    let mut sent = None::<ListAndWatchResponse>;
    let (mut kept, mut healthy) = (BTreeSet::new(), BTreeSet::new());
    while let Ok(permit) = lists.reserve().await {
        let busy = busy_ids.borrow_and_update().clone().unwrap_or_default();
        let list = DeviceList::of(&resource, &snapshots.borrow_and_update(), &busy);
        let eviction_will_wait = !list.to_vacate.is_disjoint(&healthy);
        healthy = list.healthy();
        if eviction_will_wait || list.unhealthy().any(|id| kept.contains(id)) {
            lowered.send_replace(healthy.len());
        }
        kept = list.kept;
        if sent.as_ref() != Some(&list.message) {
            sent = Some(list.message.clone());
            permit.send(Ok(list.message));
        }
        tokio::select! {
            changed = snapshots.changed() => if changed.is_err() { break },
            changed = busy_ids.changed() => if changed.is_err() { break },
            () = resource.injector.changed() => {}
        }
    }
}

#[derive(Default)]
pub struct DeviceList {
    message: ListAndWatchResponse,
    /// The ids that are Healthy only because they are busy.
    kept: BTreeSet<String>,
    /// The Unhealthy ids of the chips from which pods may be evicted.
    to_vacate: BTreeSet<String>,
}

impl DeviceList {
    pub fn of(resource: &Resource, snapshot: &Snapshot, busy: &BTreeSet<KubeletId>) -> Self {
        let mut list = Self::default();
        let recovery = &resource.reader.recovery;
        let losing_pods = match recovery.evict_pods {
            EvictPods::On => chips_losing_pods(snapshot),
            EvictPods::Off | EvictPods::DryRun => BTreeSet::new(),
        };
        let is_vacated =
            |chip: &ChipView| chip.must_leave() || losing_pods.contains(&chip.device.id);
        for unit in snapshot.units(&resource.name) {
            // An id is left out until it is known whether its CDI spec can be written.
            if resource.injector.injectable(InjectedDevice::of_unit(&unit).id).is_none() {
                continue;
            }
            let health = if takes_new_work(resource, snapshot, &unit) {
                HEALTHY
            } else if is_vacated(unit.chip) {
                list.to_vacate.extend(recovery.may_evict().then(|| unit.id.0.clone()));
                UNHEALTHY
            } else if busy.contains(&unit.id) {
                list.kept.insert(unit.id.0.clone());
                HEALTHY
            } else {
                UNHEALTHY
            };
            let topology = unit
                .numa_node
                .map(|node| TopologyInfo { nodes: vec![NumaNode { id: node.into() }] });
            let device = Device { id: unit.id.0, health: health.to_owned(), topology };
            list.message.devices.push(device);
        }
        list
    }

    pub fn healthy(&self) -> BTreeSet<String> {
        let devices = self.message.devices.iter();
        devices.filter(|device| device.health == HEALTHY).map(|device| device.id.clone()).collect()
    }

    fn unhealthy(&self) -> impl Iterator<Item = &String> {
        let devices = self.message.devices.iter();
        devices.filter(|device| device.health == UNHEALTHY).map(|device| &device.id)
    }
}

/// The withheld chips of the pods that are to be evicted. Such a pod can be gone, and its replacement
/// bound, before the agent has seen it end, so its ids must not stay Healthy until then.
fn chips_losing_pods(snapshot: &Snapshot) -> BTreeSet<&DeviceId> {
    let intended = snapshot.evictions.pending.iter().filter(|view| view.state.is_intended());
    let pods: BTreeSet<_> = intended.map(|view| &view.eviction.pod).collect();
    let loses_a_pod = |chip: &&ChipView| {
        !chip.offered() && chip.holders.iter().any(|holder| pods.contains(&holder.pod_name()))
    };
    snapshot.chips.iter().filter(loses_a_pod).map(|chip| &chip.device.id).collect()
}
