//! Prepares and unprepares claims. Kubelet may repeat either call, and after its own restart it
//! prepares even the claims of running pods again.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use npu_agent_engine::LeaseCall;
use npu_agent_model::{Extent, Lease, LeaseItem, Owner, Snapshot, printable};
use npu_kubelet::dra::dra_plugin_server::DraPlugin;
use npu_kubelet::dra::{
    Claim, Claims, Device, Prepared, PreparedClaims, Unprepared, UnpreparedClaims,
};
use tokio::time::timeout;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::api_read::{READ_LIMIT, read};
use super::claim::{ClaimedDevice, check_name, check_uid, claimed_devices, lease_notes};
use super::device::ClaimableDevice;
use super::driver::Driver;
use super::pairs::check_pairs;
use super::specs;
use super::truncate::truncated;

/// This and the read of the claim together stay within the 45 s that kubelet allows.
const LEASE_LIMIT: Duration = Duration::from_secs(25);
const STORE_LIMIT: Duration = Duration::from_secs(10);

fn lease_key(uid: &str) -> String {
    format!("claim/{uid}")
}

impl Driver {
    /// `None` if the claim is deleted, or another claim has taken its name.
    pub async fn fetch_claim(&self, claim: &Claim) -> Result<Option<ResourceClaim>> {
        check_name(&claim.namespace, &claim.name)?;
        let client = timeout(READ_LIMIT, self.api.connected()).await;
        let client = client.context("no cluster access")??;
        let claims = kube::Api::<ResourceClaim>::namespaced(client, &claim.namespace);
        let found = read(claims.get_opt(&claim.name)).await?;
        Ok(found.filter(|found| found.metadata.uid.as_ref() == Some(&claim.uid)))
    }

    async fn fetch_devices(&self, claim: &Claim) -> Result<Vec<ClaimedDevice>> {
        let found = self.fetch_claim(claim).await?.context("the API server has no such claim")?;
        claimed_devices(found, &self.node)
    }

    async fn prepare(&self, claim: &Claim, call: &LeaseCall) -> Result<Vec<Device>> {
        check_uid(&claim.uid)?;
        let claimed = self.fetch_devices(claim).await;
        let existing = self.reader.current().leases.get(&lease_key(&claim.uid)).cloned();
        let mut renewal_error = None;
        let notes = match (existing, claimed) {
            // The claim has been allocated anew. Kubelet has lost track of the earlier allocation,
            // which has no pods any more.
            (Some(lease), Ok(claimed)) if lease.notes != lease_notes(&claimed) => {
                self.unprepare(&claim.uid).await?;
                self.take_new_lease(claim, &claimed, call).await?;
                lease_notes(&claimed)
            }
            // After a reboot the lease's vNPUs have to be created again. A failure here counts only
            // if it leaves the claim without a spec.
            (Some(lease), _) => {
                renewal_error = call.lease(Lease::clone(&lease), LEASE_LIMIT).await.err();
                lease.notes.clone()
            }
            (None, claimed) => {
                let claimed = claimed?;
                self.take_new_lease(claim, &claimed, call).await?;
                lease_notes(&claimed)
            }
        };
        let spec_error = match self.specs.sync().await.remove(&claim.uid) {
            Some(Ok(())) => return Ok(self.prepared_devices(&claim.uid, notes)),
            Some(Err(error)) => error.into(),
            None => anyhow!("it has been unprepared"),
        };
        Err(renewal_error.map_or(spec_error, anyhow::Error::from))
    }

    fn prepared_devices(&self, uid: &str, notes: BTreeMap<String, String>) -> Vec<Device> {
        let device = |(device_name, request): (String, String)| Device {
            request_names: vec![request],
            pool_name: self.node.clone(),
            cdi_device_ids: vec![specs::cdi_name(uid, &device_name)],
            device_name,
        };
        notes.into_iter().map(device).collect()
    }

    async fn take_new_lease(
        &self,
        claim: &Claim,
        devices: &[ClaimedDevice],
        call: &LeaseCall,
    ) -> Result<()> {
        let guard = self.static_vnpu_lock.lock().await;
        let snapshot = self.reader.current();
        if let Some(why) = &snapshot.no_attribution {
            bail!("it is not known which chips pods hold: {why}");
        }
        let mut items = Vec::new();
        for claimed in devices {
            items.extend(self.lease_item(claimed, &snapshot)?);
        }
        check_pairs(&items, &snapshot)?;
        // The core keeps other claims off the chips in `items`, so only static vNPUs need the lock.
        let has_static_vnpus = items.len() < devices.len();
        if !has_static_vnpus {
            drop(guard);
        }
        let Claim { namespace, uid, name } = claim.clone();
        let lease = Lease {
            key: lease_key(&uid),
            owner: Owner::Claim { uid, namespace, name },
            items,
            notes: lease_notes(devices),
        };
        call.lease(lease, LEASE_LIMIT).await?;
        Ok(())
    }

    /// Checks that a device can be given. A static vNPU has no item, and is only in the notes.
    fn lease_item(
        &self,
        claimed: &ClaimedDevice,
        snapshot: &Snapshot,
    ) -> Result<Option<LeaseItem>> {
        let name = &claimed.device;
        let device = ClaimableDevice::find(snapshot, name)
            .with_context(|| format!("this node has no device {:?}", truncated(name)))?;
        device.check_claimable(&self.device_plugin_pods.borrow())?;
        if let Some(other) = device.claim(snapshot) {
            bail!("{} has {}", other.owner, device.id());
        }
        if let Some(actual) = device.template() {
            ensure!(
                claimed.template.as_ref().is_none_or(|asked| *asked == actual.name),
                "{name} is a {} already, and cannot be split",
                actual.name
            );
            return Ok(None);
        }
        let extent = match claimed.template.clone() {
            Some(template) => Extent::Partition { template },
            None => Extent::Whole,
        };
        Ok(Some(LeaseItem::new(device.id().clone(), extent)))
    }

    /// Waits for the disk, since a lease that came back after a crash would keep its chips.
    pub async fn unprepare(&self, uid: &str) -> Result<()> {
        check_uid(uid)?;
        self.engine.end_lease(&lease_key(uid)).await?;
        self.specs.remove(specs::path(&self.config.cdi_dir, uid)).await?;
        self.engine.request_pod_listing();
        let stored = self.engine.stored(STORE_LIMIT).await;
        stored.map_err(|why| anyhow!("it cannot be recorded: {why}"))
    }
}

/// `step` is what was to happen to the claim, such as `prepared`.
pub fn log_outcome<T>(claim: &Claim, step: &str, outcome: &Result<T>) {
    let claim = format!("{}/{}", truncated(&claim.namespace), truncated(&claim.name));
    match outcome {
        Ok(_) => info!(claim, "claim {step}"),
        Err(error) => warn!(claim, why = format!("{error:#}"), "claim not {step}"),
    }
}

/// Kubelet takes an empty text for success, and shows any other in the pod's Events.
fn error_text<T>(outcome: &Result<T>) -> String {
    match outcome {
        Ok(_) => String::new(),
        Err(error) => printable(&format!("{error:#}")),
    }
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<PreparedClaims>, Status> {
        let mut claims = BTreeMap::new();
        // If kubelet cancels the call, it learns of none of its claims.
        let call = self.engine.begin_lease_call();
        let mut prepared = Vec::new();
        for claim in request.into_inner().claims {
            let outcome = self.prepare(&claim, &call).await;
            if outcome.is_ok() {
                prepared.push(lease_key(&claim.uid));
            }
            log_outcome(&claim, "prepared", &outcome);
            let error = error_text(&outcome);
            claims.insert(claim.uid, Prepared { devices: outcome.unwrap_or_default(), error });
        }
        call.confirm(prepared);
        Ok(Response::new(PreparedClaims { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<UnpreparedClaims>, Status> {
        let mut claims = BTreeMap::new();
        for claim in request.into_inner().claims {
            let outcome = self.unprepare(&claim.uid).await;
            log_outcome(&claim, "unprepared", &outcome);
            claims.insert(claim.uid, Unprepared { error: error_text(&outcome) });
        }
        Ok(Response::new(UnpreparedClaims { claims }))
    }
}
