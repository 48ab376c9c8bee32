//! Admission where kubelet's ids only count cores or percents, and a lease says what they stand for.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use npu_agent_mindcluster::admission::Admission;
use npu_agent_mindcluster::portions::{Refusal, rank_variables};
use npu_agent_mindcluster::soft_share::Quota;
use npu_agent_model::{KubeletId, Lease, LeaseError, LeasedDevice, Mode, Pod};
use npu_kubelet::device_plugin::{ContainerAllocateResponse, Mount};
use thiserror::Error;
use tracing::info;

use super::allocator::{ALLOCATE_LIMIT, PREFER_LIMIT, Undecided, VolcanoAllocator};
use crate::cdi::SpecError;
use crate::device_plugin::error::AllocateError;
use crate::device_plugin::inject::InjectedDevice;
use crate::device_plugin::preference::PreferenceRequest;
use crate::device_plugin::resource::Resource;
use crate::quota_files::{self, QuotaError};

/// For a CDI spec or a quota file to be written.
pub(super) const WRITE_LIMIT: Duration = Duration::from_secs(2);

/// Why the devices of a lease that has been taken cannot be given to the container.
#[derive(Debug, Error)]
enum ResponseError {
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Quota(#[from] QuotaError),
    #[error("soft sharing is off")]
    SoftSharingOff,
    #[error("the disk of soft-share-dir does not answer")]
    DiskTimeout,
}

impl VolcanoAllocator {
    /// Ids of the chips that Volcano chose, so that they need not stand for other chips. Empty if
    /// the caller is not found, or can get no lease.
    pub async fn prefer_leased(
        &mut self,
        resource: &Resource,
        request: &PreferenceRequest,
    ) -> Vec<KubeletId> {
        let advise = |admission: &Admission, pod: &Pod| -> Result<_, Infallible> {
            let Ok((lease, _)) = admission.lease_for(pod, &request.required, request.size) else {
                return Ok(Vec::new());
            };
            let available = admission.truly_available(pod, &request.available);
            let candidates = admission
                .snapshot
                .units(&resource.name)
                .filter(|unit| lease.items_on(&unit.chip.device.id).next().is_some())
                .map(|unit| unit.id)
                .filter(|id| available.contains(id));
            Ok(request.fill_from(candidates))
        };
        let advice = self.decide_for_caller(resource, request.size, PREFER_LIMIT, advise).await;
        advice.unwrap_or_default()
    }

    /// Takes a lease for the caller, and returns what its container gets.
    pub async fn lease(
        &mut self,
        resource: &Resource,
        ids: &BTreeSet<KubeletId>,
    ) -> Result<ContainerAllocateResponse, AllocateError> {
        let mode = resource.reader.current().mode;
        // The pod that has the room may have ended a moment ago, so that refusal is retried. Any
        // other refusal of the lease is final, and is passed out of the search as its answer.
        let mut why_unavailable = None;
        let plan = |admission: &Admission, pod: &Pod| {
            let planned = admission.lease_for(pod, ids, ids.len());
            if let Err(refusal @ Refusal::Lease(LeaseError::Unavailable(_))) = &planned {
                let why = refusal.words(mode, pod);
                why_unavailable = Some(why.clone());
                return Err(why);
            }
            match admission.unshared(pod, ids) {
                Ok(()) => Ok((pod.clone(), planned)),
                Err(error) => Err(error.to_string()),
            }
        };
        let decision = self.decide_for_caller(resource, ids.len(), ALLOCATE_LIMIT, plan).await;
        let (pod, planned) = match decision {
            Ok(decided) => decided,
            Err(Undecided { uid, why }) => {
                self.record_refusal(uid);
                return Err(match why_unavailable {
                    Some(why) => AllocateError::LeaseRefused(why),
                    None => AllocateError::NotAdmitted(why),
                });
            }
        };
        let response = match planned {
            Ok((lease, quota)) => {
                self.take_lease(resource, &pod, lease, quota).await.map_err(Refusal::Lease)
            }
            Err(refusal) => Err(refusal),
        };
        response.map_err(|refusal| {
            self.record_refusal(Some(pod.uid.clone()));
            AllocateError::LeaseRefused(refusal.words(mode, &pod))
        })
    }

    /// A new lease ends again if its devices cannot be given to the container, or if kubelet
    /// cancels the call.
    async fn take_lease(
        &self,
        resource: &Resource,
        pod: &Pod,
        lease: Lease,
        quota: Option<Quota>,
    ) -> Result<ContainerAllocateResponse, LeaseError> {
        let items: Vec<_> = lease.items.iter().map(ToString::to_string).collect();
        let (call, key) = (resource.engine.begin_lease_call(), lease.key.clone());
        let leased = call.lease(lease, resource.reader.timing.answer_timeout).await?;
        let response = self.response(resource, pod, &leased, quota).await;
        let response = response.map_err(|error| LeaseError::Failed(error.to_string()))?;
        call.confirm(vec![key]);
        info!(pod = %pod.name, parts = items.join(", "), "allocated");
        Ok(response)
    }

    async fn response(
        &self,
        resource: &Resource,
        pod: &Pod,
        leased: &[LeasedDevice],
        quota: Option<Quota>,
    ) -> Result<ContainerAllocateResponse, ResponseError> {
        let injector = &resource.injector;
        let devices: Vec<_> = leased
            .iter()
            .map(|leased| InjectedDevice::new(&leased.device, leased.partition.as_deref()))
            .collect();
        injector.wait_until_injectable(&devices, WRITE_LIMIT).await?;
        let mut response = injector.response(&resource.name, &devices);
        if injector.through_runtime && resource.reader.current().mode == Mode::Cores {
            response.envs.extend(rank_variables(leased.len()));
        }
        if let (Some(quota), [share]) = (quota, leased) {
            response.mounts.extend(self.write_quota(pod, quota, share).await?);
        }
        Ok(response)
    }

    async fn write_quota(
        &self,
        pod: &Pod,
        quota: Quota,
        share: &LeasedDevice,
    ) -> Result<Vec<Mount>, ResponseError> {
        let root = self.soft_share_dir.clone().ok_or(ResponseError::SoftSharingOff)?;
        let uid = pod.uid.clone();
        let share = share.clone();
        let write = move || quota_files::write(&root, &uid, quota, &share);
        Ok(self.quota_writer.run(write).await.map_err(|_| ResponseError::DiskTimeout)??)
    }
}
