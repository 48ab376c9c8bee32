//! Admission where kubelet's ids only count cores or percents, and a lease says what they stand for.

use std::collections::BTreeSet;
use std::time::Duration;

use npu_hal::DeviceId;
use npu_kubelet::device_plugin::{ContainerAllocateResponse, Mount};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::info;

use super::inject::Item;
use super::plugin::ResourcePlugin;
use super::quota_files;
use super::volcano::{ALLOCATE_LIMIT, VolcanoAllocator, PREFER_LIMIT};
use npu_agent_model::{LeasedDevice, LeaseError, Mode};
use npu_agent_mindcluster::admission::{Admission, refusal};
use npu_agent_mindcluster::portions::{Refusal, rank_variables};
use npu_agent_mindcluster::soft_share::Quota;
use npu_agent_model::Pod;

const WRITE_LIMIT: Duration = Duration::from_secs(2);

impl VolcanoAllocator {
    /// The ids of the chips that Volcano chose, so that they need not stand for others.
    pub async fn prefer_leased(
        &mut self,
        offer: &ResourcePlugin,
        available: &BTreeSet<DeviceId>,
        required: &BTreeSet<DeviceId>,
        size: usize,
    ) -> Vec<DeviceId> {
        let advise = |admission: &Admission, pod: &Pod| {
            let Ok((lease, _)) = admission.lease_for(pod, required, size) else {
                return Ok(Vec::new());
            };
            let available = admission.truly_available(pod, available);
            let units = admission.snapshot.units(&offer.resource);
            let chosen = units.filter(|it| lease.items_on(&it.chip.device.id).next().is_some());
            let free = chosen.map(|it| it.id).filter(|id| available.contains(id));
            let others = free.filter(|id| !required.contains(id));
            Ok(required.iter().cloned().chain(others).take(size).collect())
        };
        self.with_caller(offer, size, PREFER_LIMIT, advise).await.unwrap_or_default()
    }

    pub async fn lease(
        &mut self,
        offer: &ResourcePlugin,
        ids: &BTreeSet<DeviceId>,
    ) -> Result<ContainerAllocateResponse, String> {
        let mode = offer.reader.current().mode;
        // A pod that stands in the way may have ended a moment ago, so only that is tried again.
        let mut taken = None;
        let read = |admission: &Admission, pod: &Pod| match admission.lease_for(pod, ids, ids.len())
        {
            Err(refusal @ Refusal::Lease(LeaseError::Unavailable(_))) => {
                Err(taken.insert(refusal.words(mode, pod)).clone())
            }
            asked => admission.unshared(pod, ids).map(|()| (pod.clone(), asked)),
        };
        let (pod, asked) = match self.with_caller(offer, ids.len(), ALLOCATE_LIMIT, read).await {
            Ok(read) => read,
            Err((uid, why)) => {
                self.note_refused(uid);
                return Err(taken.unwrap_or_else(|| refusal(&why)));
            }
        };
        let served = async {
            let (lease, quota) = asked?;
            let parts = Vec::from_iter(lease.items.iter().map(ToString::to_string)).join(", ");
            let patience = offer.reader.timing.answer_timeout;
            let given = offer.engine.lease(lease, &offer.reader, patience).await;
            let given = given.map_err(Refusal::Lease)?;
            let response = self.respond(offer, &pod, &given, quota).await;
            match &response {
                Ok(_) => info!(pod = %pod.name, parts, "allocated"),
                Err(_) => drop(offer.engine.end_lease(&pod.uid).await),
            }
            response.map_err(|why| Refusal::Lease(LeaseError::Failed(why)))
        };
        served.await.map_err(|refusal| {
            self.note_refused(Some(pod.uid.clone()));
            refusal.words(mode, &pod)
        })
    }

    async fn respond(
        &self,
        offer: &ResourcePlugin,
        pod: &Pod,
        given: &[LeasedDevice],
        quota: Option<Quota>,
    ) -> Result<ContainerAllocateResponse, String> {
        let items = given.iter().map(|it| Item::new(&it.device, it.partition.as_deref()));
        let items: Vec<_> = items.collect();
        offer.injector.until_givable(&items, WRITE_LIMIT).await?;
        let mut response = offer.injector.response(&offer.resource, &items);
        if offer.injector.through_runtime && offer.reader.current().mode == Mode::Cores {
            response.envs.extend(rank_variables(given.len()));
        }
        if let (Some(quota), [share]) = (quota, given) {
            response.mounts.extend(self.write_quota(pod, quota, share).await?);
        }
        Ok(response)
    }

    async fn write_quota(
        &self,
        pod: &Pod,
        quota: Quota,
        share: &LeasedDevice,
    ) -> Result<Vec<Mount>, String> {
        let root = self.soft_share_dir.clone().ok_or("soft sharing is off")?;
        let (uid, share) = (pod.uid.clone(), share.clone());
        let writing = spawn_blocking(move || quota_files::write(&root, &uid, quota, &share));
        let written = timeout(WRITE_LIMIT, writing).await.ok().and_then(Result::ok);
        written.ok_or("the disk of soft-share-dir does not answer")?
    }
}
