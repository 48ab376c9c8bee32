//! Tells the core which chips the scheduler no longer counts, so that a pod may be evicted from them.
//!
//! A pod's replacement is scheduled within a second. While `allocatable` is too high, it can be bound
//! to room that is not there, and kubelet then fails it for good.

use std::collections::BTreeSet;
use std::convert::Infallible;

use npu_agent_api::{Api, SchedulersView};
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_mindcluster::covers;
use npu_agent_model::{Input, KubeletId, Snapshot};
use npu_hal::DeviceId;
use tokio::sync::watch;

use super::busy_ids::BusyIds;
use super::device_list::DeviceList;
use super::inject::Injector;
use super::resource::Resource;

pub struct WithdrawnChips {
    pub api: Api,
    pub engine: EngineHandle,
    pub reader: NodeReader,
    pub injector: Injector,
    pub busy_ids: watch::Receiver<BusyIds>,
    pub volcano: bool,
}

impl WithdrawnChips {
    pub async fn report(mut self) -> Infallible {
        let mut snapshots = self.reader.snapshot.clone();
        let mut views = self.api.schedulers_view();
        let mut reported = BTreeSet::new();
        let mut running = true;
        while running {
            let snapshot = snapshots.borrow_and_update().clone();
            let busy = self.busy_ids.borrow_and_update().clone().unwrap_or_default();
            let withdrawn = self.find(&snapshot, &busy, &views.borrow_and_update());
            if withdrawn != reported {
                reported.clone_from(&withdrawn);
                self.engine.send([Input::Withdrawn(withdrawn)]).await;
            }
            running = tokio::select! {
                changed = snapshots.changed() => changed.is_ok(),
                changed = views.changed() => changed.is_ok(),
                changed = self.busy_ids.changed() => changed.is_ok(),
                () = self.injector.changed() => true,
            };
        }
        // The agent is stopping.
        std::future::pending().await
    }

    fn find(
        &self,
        snapshot: &Snapshot,
        busy: &BTreeSet<KubeletId>,
        view: &SchedulersView,
    ) -> BTreeSet<DeviceId> {
        let mut withdrawn = BTreeSet::new();
        let Some(allocatable) = &view.allocatable else { return withdrawn };
        for chip in snapshot.chips.iter().filter(|chip| !chip.offered()) {
            let volcano_may_choose_it = self.volcano
                && covers(&chip.device)
                && !view.withheld_from_volcano.contains(&chip.device.id);
            if !volcano_may_choose_it {
                withdrawn.insert(chip.device.id.clone());
            }
        }
        for name in snapshot.resources() {
            if withdrawn.is_empty() {
                break;
            }
            let resource = Resource {
                name: name.to_owned(),
                engine: self.engine.clone(),
                reader: self.reader.clone(),
                injector: self.injector.clone(),
            };
            let healthy = DeviceList::of(&resource, snapshot, busy).healthy();
            let is_too_high =
                allocatable.get(name).is_some_and(|count| *count > healthy.len() as u64);
            for unit in snapshot.units(name) {
                if is_too_high || healthy.contains(&unit.id.0) {
                    withdrawn.remove(&unit.chip.device.id);
                }
            }
        }
        withdrawn
    }
}
