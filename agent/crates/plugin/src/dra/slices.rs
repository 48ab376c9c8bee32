//! Keeps the node's ResourceSlices up to date. The scheduler picks only what they list, and device
//! taints are alpha, so a device is withheld by leaving it out.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Device, ResourceSlice};
use kube::api::{ListParams, PostParams};
use kube::{Client, Resource, ResourceExt};
use npu_agent_api::{GATHER, Outcome, Reconciler, reconcile_loop, watch};
use npu_agent_model::{DRA_DRIVER, Input, PodName, Snapshot};
use npu_hal::{DeviceId, Host};
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};

use super::api_read::read;
use super::attributes::describe;
use super::device::ClaimableDevice;
use super::driver::{Driver, Readiness};
use super::pairs::twin;
use super::slice_plan::{Slices, highest_generation, plan, with_name};
use crate::config::PluginConfig;

const WRITE: &str = "write the ResourceSlices";

/// The field selector for a node's slices.
pub fn selector(node: &str) -> String {
    format!("spec.nodeName={node},spec.driver={DRA_DRIVER}")
}

pub async fn reconcile_slices(driver: Driver) -> Result<Infallible> {
    let client = driver.api.connected().await?;
    let slices = kube::Api::all(client.clone());
    let fields = selector(&driver.node);
    let mut watched =
        watch::objects(&driver.api, "watch the ResourceSlices", slices, fields, with_name);
    let writer = SliceWriter {
        current: watched.next().await?,
        watched,
        last_generation: 0,
        withdrawn: BTreeSet::new(),
        snapshots: driver.reader.snapshot.clone(),
        readiness: driver.readiness.subscribe(),
        device_plugin_pods: driver.device_plugin_pods.clone(),
        client,
        driver,
    };
    reconcile_loop(writer).await
}

struct SliceWriter {
    driver: Driver,
    client: Client,
    watched: watch::Many<String, ResourceSlice>,
    /// What the watch last showed, with the agent's own writes since then.
    current: Slices,
    /// The highest that has been seen, so that it keeps rising even if the slices are deleted.
    last_generation: i64,
    /// The chips that the core was last told that no slice lists.
    withdrawn: BTreeSet<DeviceId>,
    snapshots: Receiver<Arc<Snapshot>>,
    readiness: Receiver<Readiness>,
    device_plugin_pods: Receiver<BTreeSet<PodName>>,
}

impl Reconciler for SliceWriter {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let snapshot = self.snapshots.borrow_and_update().clone();
        let why_waiting = self.why_waiting(&snapshot);
        let waiting = why_waiting.is_some();
        let mut wanted = offered_devices(
            &self.driver.config,
            &snapshot,
            &self.device_plugin_pods.borrow_and_update(),
        );
        if waiting {
            wanted.retain(|device| self.is_listed(&device.name));
        }
        self.last_generation = self.last_generation.max(highest_generation(&self.current));
        let written = match self.needed_writes(&wanted, waiting) {
            Some(slices) => self.write(slices).await,
            None => {
                self.driver.api.not_needed(WRITE);
                Ok(())
            }
        };
        if self.driver.reader.recovery.may_evict() {
            self.report_withdrawn(&snapshot).await;
        }
        // An admission webhook may change what is written. The back-off then prevents a busy loop.
        let settled = self.needed_writes(&wanted, waiting).is_none();
        let why_unpublished = match why_waiting {
            Some(why) if self.current.is_empty() => Some(why),
            _ => written.err().map(|error| format!("{error:#}")),
        };
        self.driver.readiness.send_if_modified(|readiness| {
            let changed = readiness.why_unpublished != why_unpublished;
            readiness.why_unpublished = why_unpublished;
            changed
        });
        Ok(if settled { Outcome::Settled } else { Outcome::Failed })
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        tokio::select! {
            changed = self.snapshots.changed() => changed?,
            changed = self.readiness.changed() => changed?,
            changed = self.device_plugin_pods.changed() => changed?,
            slices = self.watched.next() => self.current = slices?,
        }
        self.refresh_after(GATHER).await
    }

    async fn wait_to_retry(&mut self, delay: Duration) -> Result<()> {
        self.refresh_after(delay).await
    }
}

impl SliceWriter {
    /// Until claims can be prepared and the holders are known, devices may only be withdrawn.
    fn why_waiting(&mut self, snapshot: &Snapshot) -> Option<String> {
        if let Some(why) = &self.readiness.borrow_and_update().why_unregistered {
            return Some(why.clone());
        }
        let why = snapshot.no_attribution.as_ref()?;
        Some(format!("it is not known which chips pods hold: {why}"))
    }

    fn is_listed(&self, name: &str) -> bool {
        let mut devices =
            self.current.values().flat_map(|slice| slice.spec.devices.iter().flatten());
        devices.any(|device| device.name == name)
    }

    /// A pod is evicted only once its replacement cannot be given the same chip.
    async fn report_withdrawn(&mut self, snapshot: &Snapshot) {
        let withheld = snapshot.chips.iter().filter(|chip| !chip.offered());
        let mut withdrawn: BTreeSet<_> = withheld.map(|chip| chip.device.id.clone()).collect();
        for device in ClaimableDevice::all(snapshot) {
            if !device.chip.offered() && self.is_listed(&device.name()) {
                withdrawn.remove(&device.chip.device.id);
            }
        }
        if withdrawn != self.withdrawn {
            self.withdrawn.clone_from(&withdrawn);
            self.driver.engine.send([Input::Withdrawn(withdrawn)]).await;
        }
    }

    fn needed_writes(&self, wanted: &[Device], waiting: bool) -> Option<Vec<ResourceSlice>> {
        if waiting && self.current.is_empty() {
            return None;
        }
        plan(&self.driver.node, &self.current, wanted, self.last_generation)
    }

    async fn write(&mut self, slices: Vec<ResourceSlice>) -> Result<()> {
        let objects = kube::Api::<ResourceSlice>::all(self.client.clone());
        let options = PostParams::default();
        for mut slice in slices {
            let name = slice.name_any();
            let written = if self.current.contains_key(&name) {
                self.driver.api.write(WRITE, objects.replace(&name, &options, &slice)).await
            } else {
                // The node is read each time, since one that joins again has a new UID.
                let node = fetch_node(&self.client, &self.driver.node).await?;
                let owner = node.controller_owner_ref(&());
                slice.metadata.owner_references = owner.map(|owner| vec![owner]);
                self.driver.api.write(WRITE, objects.create(&options, &slice)).await
            };
            let (name, written) = with_name(written.map_err(|_| anyhow!("cannot {WRITE}"))?);
            self.current.insert(name, written);
        }
        Ok(())
    }

    /// Sleeps, and then takes in what the watch has seen meanwhile.
    async fn refresh_after(&mut self, delay: Duration) -> Result<()> {
        sleep(delay).await;
        if let Ok(slices) = timeout(Duration::ZERO, self.watched.next()).await {
            self.current = slices?;
        }
        Ok(())
    }
}

fn offered_devices(
    config: &PluginConfig,
    snapshot: &Snapshot,
    device_plugin_pods: &BTreeSet<PodName>,
) -> Vec<Device> {
    let host = Host::new(&config.host_root);
    let mut offered = Vec::new();
    for device in ClaimableDevice::all(snapshot) {
        // Once dynamic-vnpu is off, the agent no longer destroys the vNPUs that it created.
        let stays_split =
            device.partition.is_none() && device.chip.is_split() && !config.dynamic_vnpu;
        // A claim that had this die would be refused, with or without the other.
        let lacks_twin = twin(device.chip, snapshot).is_some_and(|chip| {
            ClaimableDevice { chip, partition: None }.check_claimable(device_plugin_pods).is_err()
        });
        if device.check_claimable(device_plugin_pods).is_ok() && !stays_split && !lacks_twin {
            offered.push(describe(device, &host, config.dynamic_vnpu));
        }
    }
    offered
}

/// This lists, since the agent's role allows that.
async fn fetch_node(client: &Client, name: &str) -> Result<Node> {
    let nodes = kube::Api::<Node>::all(client.clone());
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let mut listed = read(nodes.list(&by_name)).await?;
    listed.items.pop().with_context(|| format!("the API server has no node {name:?}"))
}
