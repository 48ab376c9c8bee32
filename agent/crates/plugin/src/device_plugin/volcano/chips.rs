//! Admission for whole chips, where kubelet's ids are mapped to the chips that Volcano chose.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use npu_agent_mindcluster::admission::Admission;
use npu_agent_model::{Input, KubeletId, Pod};
use npu_hal::DeviceId;

use super::allocator::{ALLOCATE_LIMIT, PREFER_LIMIT, Undecided, VolcanoAllocator};
use crate::device_plugin::error::AllocateError;
use crate::device_plugin::preference::PreferenceRequest;
use crate::device_plugin::resource::Resource;

const STORE_LIMIT: Duration = Duration::from_secs(2);

impl VolcanoAllocator {
    /// The ids that need the least mapping. Empty if the caller is not found.
    pub async fn prefer_chips(
        &mut self,
        resource: &Resource,
        request: &PreferenceRequest,
    ) -> Vec<KubeletId> {
        let PreferenceRequest { available, required, size } = request;
        let advise = |admission: &Admission, pod: &Pod| {
            Ok::<_, Infallible>(admission.advise(pod, available, required, *size))
        };
        self.decide_for_caller(resource, *size, PREFER_LIMIT, advise).await.unwrap_or_default()
    }

    /// Returns the chips that `ids` stand for from now on.
    pub async fn map_to_chips(
        &mut self,
        resource: &Resource,
        ids: &BTreeSet<KubeletId>,
    ) -> Result<BTreeSet<DeviceId>, AllocateError> {
        let assign = |admission: &Admission, pod: &Pod| {
            admission.assign(pod, ids).map(|assigned| (admission.adoptions(), assigned))
        };
        let decision = self.decide_for_caller(resource, ids.len(), ALLOCATE_LIMIT, assign).await;
        let (adopted, assigned) = match decision {
            Ok(mappings) => mappings,
            Err(Undecided { uid, why }) => {
                self.record_refusal(uid);
                return Err(AllocateError::NotAdmitted(why));
            }
        };
        let chips = assigned.iter().map(|(_, mapping)| mapping.chip.clone()).collect();
        let uid = assigned.first().map(|(_, mapping)| mapping.uid.clone());
        let remapped = assigned.iter().any(|(id, mapping)| !id.is_named_after(&mapping.chip));
        let mappings = adopted.into_iter().chain(assigned).map(|(id, mapping)| (id, Some(mapping)));
        resource.engine.send([Input::IdsMapped(mappings.collect())]).await;
        // An id that stands for its own chip is read correctly after a crash even without a record,
        // so then there is no need to wait for the disk.
        let error = if remapped {
            resource.engine.stored(STORE_LIMIT).await.err()
        } else {
            resource.engine.ping().await.err()
        };
        if let Some(error) = error {
            self.record_refusal(uid);
            return Err(AllocateError::NotAdmitted(format!(
                "its chips cannot be recorded: {error}"
            )));
        }
        Ok(chips)
    }
}
