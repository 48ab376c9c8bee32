//! Ends the claims that kubelet has forgotten. A kubelet that loses its checkpoint never
//! unprepares what was in it.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::Result;
use npu_agent_model::{Lease, Owner, Snapshot};
use npu_kubelet::dra::Claim;
use tokio::time::sleep;

use super::claim::{claimed_devices, lease_notes};
use super::device::{ClaimableDevice, claim_leases};
use super::driver::Driver;
use super::prepare::log_outcome;

/// A claim is ended once two sweeps in a row have found no pod on its devices, and have found the
/// claim deleted or allocated anew.
pub async fn end_forgotten_claims(driver: Driver) -> Result<Infallible> {
    let mut suspects = BTreeSet::new();
    loop {
        sleep(driver.reader.timing.intervals().claims_sweep).await;
        let snapshot = driver.reader.current();
        let earlier_suspects = std::mem::take(&mut suspects);
        if snapshot.no_attribution.is_some() {
            continue;
        }
        for lease in claim_leases(&snapshot) {
            let Owner::Claim { uid, namespace, name } = lease.owner.clone() else { continue };
            let claim = Claim { namespace, uid, name };
            if is_in_use(lease, &snapshot) || !is_outdated(&driver, &claim, lease).await {
                continue;
            }
            if earlier_suspects.contains(&claim.uid) {
                log_outcome(&claim, "ended without kubelet", &driver.unprepare(&claim.uid).await);
            }
            suspects.insert(claim.uid);
        }
    }
}

fn is_in_use(lease: &Lease, snapshot: &Snapshot) -> bool {
    let mut devices = lease.notes.keys().filter_map(|name| ClaimableDevice::find(snapshot, name));
    devices.any(|device| !device.holders().is_empty())
}

/// Whether the API server says that the claim is gone, or no longer has the lease's devices.
async fn is_outdated(driver: &Driver, claim: &Claim, lease: &Lease) -> bool {
    match driver.fetch_claim(claim).await {
        Ok(Some(found)) => match claimed_devices(found, &driver.node) {
            Ok(devices) => lease_notes(&devices) != lease.notes,
            Err(_) => true,
        },
        Ok(None) => true,
        Err(_) => false,
    }
}
