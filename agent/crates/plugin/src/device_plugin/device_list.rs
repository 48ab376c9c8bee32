//! The list of ids and their health that kubelet watches.

use npu_agent_model::{Mode, Snapshot, Unit};
use npu_kubelet::device_plugin::{
    Device, HEALTHY, ListAndWatchResponse, NumaNode, TopologyInfo, UNHEALTHY,
};
use tokio::sync::mpsc;
use tonic::Status;

use super::inject::InjectedDevice;
use super::plugin::ResourcePlugin;
use super::units::check_no_overlap;

/// Each list makes kubelet rewrite its checkpoint, so a list is sent only if it has changed.
pub async fn stream_lists(
    mut plugin: ResourcePlugin,
    lists: &mpsc::Sender<Result<ListAndWatchResponse, Status>>,
) {
    let mut snapshots = plugin.resource.reader.snapshot.clone();
    let mut sent = None;
    while let Ok(permit) = lists.reserve().await {
        let list = device_list(&plugin, &snapshots.borrow_and_update());
        if sent.as_ref() != Some(&list) {
            sent = Some(list.clone());
            permit.send(Ok(list));
        }
        tokio::select! {
            changed = snapshots.changed() => if changed.is_err() { break },
            () = plugin.resource.injector.changed() => {}
        }
    }
}

fn device_list(plugin: &ResourcePlugin, snapshot: &Snapshot) -> ListAndWatchResponse {
    let resource = &plugin.resource;
    let mut devices = Vec::new();
    for unit in snapshot.units(&resource.name) {
        // An id is left out until it is known whether its CDI spec can be written.
        let Some(injectable) = resource.injector.injectable(InjectedDevice::of_unit(&unit).id)
        else {
            continue;
        };
        let fit =
            injectable.is_ok() && unit.chip.offered() && check_no_overlap(snapshot, &unit).is_ok();
        let healthy = fit || (plugin.volcano.is_some() && is_busy_and_may_stay(snapshot, &unit));
        let health = if healthy { HEALTHY } else { UNHEALTHY };
        let topology =
            unit.numa_node.map(|node| TopologyInfo { nodes: vec![NumaNode { id: node.into() }] });
        devices.push(Device { id: unit.id.0, health: health.to_owned(), topology });
    }
    ListAndWatchResponse { devices }
}

/// Under Volcano such an id stays healthy. Volcano refuses a whole node on which kubelet has fewer
/// idle chips than Volcano counts, and a busy chip that is unhealthy lowers only kubelet's count.
fn is_busy_and_may_stay(snapshot: &Snapshot, unit: &Unit) -> bool {
    let busy = match snapshot.mode {
        Mode::Chips => unit.partition.is_none() && unit.chip.holder.is_some(),
        _ => unit.lease.is_some(),
    };
    busy && !unit.chip.must_leave()
}
