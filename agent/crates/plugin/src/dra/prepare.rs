//! Prepares and unprepares claims. Kubelet repeats both calls, and after its own restart prepares
//! even the claims of running pods again.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use npu_kubelet::dra::dra_plugin_server::DraPlugin;
use npu_kubelet::dra::{
    Claim, Claims, Device, Prepared, PreparedClaims, Unprepared, UnpreparedClaims,
};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::claim::{self, ClaimedDevice, excerpt};
use super::{Driver, READ_LIMIT, ask, specs, unit};
use npu_agent_model::{Lease, Owner, LeaseItem, Extent};

/// With the read of the claim, within kubelet's 45 s.
const LEASE_LIMIT: Duration = Duration::from_secs(25);
const STORE_LIMIT: Duration = Duration::from_secs(10);
const POLLS_PER_SWEEP: u32 = 60;

fn key(uid: &str) -> String {
    format!("claim/{uid}")
}

fn notes(wishes: &[ClaimedDevice]) -> BTreeMap<String, String> {
    wishes.iter().map(|it| (it.device.clone(), it.request.clone())).collect()
}

impl Driver {
    /// `None` if it is deleted, or another has taken its name.
    async fn fetch(&self, claim: &Claim) -> Result<Option<ResourceClaim>> {
        claim::check_name(&claim.namespace, &claim.name)?;
        let client = timeout(READ_LIMIT, self.api.connected()).await;
        let claims = kube::Api::<ResourceClaim>::namespaced(
            client.context("no cluster access")??,
            &claim.namespace,
        );
        let found = ask(claims.get_opt(&claim.name)).await?;
        Ok(found.filter(|it| it.metadata.uid.as_ref() == Some(&claim.uid)))
    }

    async fn wishes(&self, claim: &Claim) -> Result<Vec<ClaimedDevice>> {
        let found = self.fetch(claim).await?.context("the API server has no such claim")?;
        claim::wishes(found, &self.node)
    }

    async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>> {
        claim::check_uid(&claim.uid)?;
        let wishes = self.wishes(claim).await;
        let known = self.reader.current().leases.get(&key(&claim.uid)).cloned();
        let (notes, leased) = match (known, wishes) {
            // Kubelet has lost track of an earlier allocation, which has no pods any more.
            (Some(known), Ok(wishes)) if known.notes != notes(&wishes) => {
                self.end(&claim.uid).await?;
                (self.take(claim, &wishes).await?, Ok(()))
            }
            // After a reboot its partitions have to be made again.
            (Some(known), _) => (known.notes.clone(), self.lease((*known).clone()).await),
            (None, wishes) => (self.take(claim, &wishes?).await?, Ok(())),
        };
        let written = self.specs.sync().await.remove(&claim.uid);
        if let Err(why) = written.unwrap_or_else(|| Err("it has been unprepared".to_owned())) {
            return Err(leased.err().unwrap_or_else(|| anyhow!(why)));
        }
        let device = |(device_name, request): (String, String)| Device {
            request_names: vec![request],
            pool_name: self.node.clone(),
            cdi_device_ids: vec![specs::name(&claim.uid, &device_name)],
            device_name,
        };
        Ok(notes.into_iter().map(device).collect())
    }

    async fn lease(&self, lease: Lease) -> Result<()> {
        Ok(self.engine.lease(lease, &self.reader, LEASE_LIMIT).await.map(drop)?)
    }

    /// Takes a new lease, and gives its notes.
    async fn take(&self, claim: &Claim, wishes: &[ClaimedDevice]) -> Result<BTreeMap<String, String>> {
        let turn = self.static_turn.lock().await;
        let (snapshot, mut parts) = (self.reader.current(), Vec::new());
        if let Some(why) = &snapshot.no_attribution {
            bail!("it is not known which chips pods hold: {why}");
        }
        for ClaimedDevice { device, template, .. } in wishes {
            let unit = unit::find(&snapshot, device);
            let unit =
                unit.with_context(|| format!("this node has no device {:?}", excerpt(device)))?;
            if let Some(why) = unit.obstacle(&self.from_plugin.borrow()) {
                bail!(why);
            }
            if let Some(other) = unit.claim(&snapshot) {
                bail!("{} has {}", other.owner, unit.id());
            }
            match (unit.template(), template.clone()) {
                (Some(own), asked) => ensure!(
                    asked.is_none_or(|asked| asked == own.name),
                    "{device} is a {} already, and cannot be split",
                    own.name
                ),
                (None, asked) => {
                    let portion =
                        asked.map_or(Extent::Whole, |template| Extent::Partition { template });
                    parts.push(LeaseItem::new(unit.id().clone(), portion));
                }
            }
        }
        // The core keeps other claims off the chips, so only static partitions need the turn.
        let _turn = (parts.len() < wishes.len()).then_some(turn);
        let Claim { namespace, uid, name } = claim.clone();
        let lease = Lease::new(key(&uid), Owner::Claim { uid, namespace, name }, parts);
        self.lease(Lease { notes: notes(wishes), ..lease }).await?;
        Ok(notes(wishes))
    }

    /// A lease that came back after a crash would hold its chips, so this waits for the disk.
    async fn end(&self, uid: &str) -> Result<()> {
        claim::check_uid(uid)?;
        self.engine.end_lease(&key(uid)).await.map_err(anyhow::Error::msg)?;
        self.specs.remove(uid).await?;
        self.reader.pods_changed.notify_one();
        let stored = self.engine.stored(&self.reader, STORE_LIMIT).await;
        stored.map_err(|why| anyhow!("it cannot be recorded: {why}"))
    }
}

/// Logs how it went, and gives kubelet's `error`.
fn told<T>(claim: &Claim, step: &str, outcome: &Result<T>) -> String {
    let claim = format!("{}/{}", excerpt(&claim.namespace), excerpt(&claim.name));
    let why = outcome.as_ref().err().map(|error| format!("{error:#}"));
    match &why {
        Some(why) => warn!(claim, why, "claim not {step}"),
        None => info!(claim, "claim {step}"),
    }
    why.unwrap_or_default()
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<PreparedClaims>, Status> {
        let mut claims = BTreeMap::new();
        for claim in request.into_inner().claims {
            let outcome = self.prepare(&claim).await;
            let error = told(&claim, "prepared", &outcome);
            claims.insert(claim.uid, Prepared { devices: outcome.unwrap_or_default(), error });
        }
        Ok(Response::new(PreparedClaims { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<UnpreparedClaims>, Status> {
        let mut claims = BTreeMap::new();
        for claim in request.into_inner().claims {
            let error = told(&claim, "unprepared", &self.end(&claim.uid).await);
            claims.insert(claim.uid, Unprepared { error });
        }
        Ok(Response::new(UnpreparedClaims { claims }))
    }
}

/// A kubelet that loses its checkpoint never unprepares what was in it. Such a claim ends once two
/// sweeps running have found no pod on its devices, and the claim deleted or allocated anew.
pub(super) async fn end_forgotten(driver: Driver) -> Result<Infallible> {
    let mut suspects = BTreeSet::new();
    loop {
        sleep(driver.settings.poll_interval * POLLS_PER_SWEEP).await;
        let (snapshot, before) = (driver.reader.current(), std::mem::take(&mut suspects));
        let in_use =
            |name: &String| unit::find(&snapshot, name).is_some_and(|it| !it.holders().is_empty());
        for lease in unit::claims(&snapshot).filter(|_| snapshot.no_attribution.is_none()) {
            let Owner::Claim { uid, namespace, name } = lease.owner.clone() else { continue };
            let claim = Claim { namespace, uid, name };
            let over = |found: Option<ResourceClaim>| {
                let wishes = found.and_then(|it| claim::wishes(it, &driver.node).ok());
                wishes.is_none_or(|wishes| notes(&wishes) != lease.notes)
            };
            if lease.notes.keys().any(in_use) || !driver.fetch(&claim).await.is_ok_and(over) {
                continue;
            } else if before.contains(&claim.uid) {
                told(&claim, "ended without kubelet", &driver.end(&claim.uid).await);
            }
            suspects.insert(claim.uid);
        }
    }
}
