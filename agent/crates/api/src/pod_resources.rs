//! The client of kubelet's pod-resources API, which says which container holds which device.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use npu_agent_model::{ContainerRef, DRA_DRIVER, KubeletId, PodListing, PodName, Snapshot};
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use npu_kubelet::pod_resources::{ContainerResources, ListPodResourcesRequest, PodResources};
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Channel;

const CALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 16 << 20;

pub const TOO_OLD: &str = "kubelet lacks the v1 pod-resources API, which came in Kubernetes 1.20";

/// Connects when it is first used, and again after any failure.
pub struct Lister {
    socket: PathBuf,
    client: Option<PodResourcesListerClient<Channel>>,
}

impl Lister {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, client: None }
    }

    /// Whether the last call succeeded, so that the next one will reuse its connection.
    pub fn is_connected(&self) -> bool {
        self.client.is_some()
    }

    /// Every pod, with its ids of the snapshot's resources.
    pub async fn list(&mut self, snapshot: &Snapshot) -> Result<PodListing> {
        Ok(ids_by_pod(&self.pods().await?, snapshot))
    }

    /// Kubelet's reply, within a time limit.
    pub async fn pods(&mut self) -> Result<Vec<PodResources>> {
        match timeout(CALL_LIMIT, self.call()).await {
            Ok(reply) => reply,
            Err(_) => bail!("{} gives no answer", self.socket.display()),
        }
    }

    /// Kubelet's reply, however long it takes.
    pub async fn call(&mut self) -> Result<Vec<PodResources>> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => {
                let channel = npu_kubelet::connect(&self.socket)
                    .await
                    .with_context(|| format!("cannot reach {}", self.socket.display()))?;
                PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
            }
        };
        let reply = client.list(ListPodResourcesRequest {}).await;
        let reply = reply.map_err(|status| match status.code() {
            Code::Unimplemented => anyhow!(TOO_OLD),
            _ => anyhow!("kubelet refused: {}", status.message()),
        })?;
        self.client = Some(client);
        Ok(reply.into_inner().pod_resources)
    }
}

pub fn pod_name(pod: &PodResources) -> PodName {
    PodName { namespace: pod.namespace.clone(), name: pod.name.clone() }
}

fn ids_by_pod(pods: &[PodResources], snapshot: &Snapshot) -> PodListing {
    let mut listing = PodListing::new();
    for pod in pods {
        let held = listing.entry(pod_name(pod)).or_default();
        for container in &pod.containers {
            for devices in &container.devices {
                // Another plugin's device may have the same id as one of ours.
                if snapshot.is_ours(&devices.resource_name) {
                    let ids = devices.device_ids.iter().cloned().map(KubeletId);
                    held.extend(ids.map(|id| (id, container.name.clone())));
                }
            }
        }
    }
    listing
}

/// One reply of kubelet's, in the form that the core takes.
#[derive(Clone, Default)]
pub struct ListedResources {
    pub pods: BTreeSet<PodName>,
    /// The pods that got our devices from a device plugin, and not through a claim.
    pub device_plugin_pods: BTreeSet<PodName>,
    pub holders: Vec<(KubeletId, ContainerRef)>,
    /// Each container that uses a claim of ours, with the claim's name.
    pub claimants: Vec<(String, ContainerRef)>,
}

impl ListedResources {
    /// `unleased_id` takes the name of a claimed device. It returns the id under which the device
    /// goes into `holders`, or `None` if a lease already accounts for it.
    pub fn of(
        pods: &[PodResources],
        snapshot: &Snapshot,
        unleased_id: impl Fn(&str) -> Option<KubeletId>,
    ) -> Self {
        let mut listed = Self::default();
        for (pod, held) in ids_by_pod(pods, snapshot) {
            if !held.is_empty() {
                listed.device_plugin_pods.insert(pod.clone());
            }
            for (id, container) in held {
                listed.holders.push((id, container_ref(pod.clone(), container)));
            }
            listed.pods.insert(pod);
        }
        for pod in pods {
            for container in &pod.containers {
                listed.add_claims(pod, container, &unleased_id);
            }
        }
        listed
    }

    fn add_claims(
        &mut self,
        pod: &PodResources,
        container: &ContainerResources,
        unleased_id: impl Fn(&str) -> Option<KubeletId>,
    ) {
        for claim in &container.dynamic_resources {
            // Kubelet lists a device once more each time that it has been prepared.
            let names: BTreeSet<_> = claim
                .claim_resources
                .iter()
                .filter(|device| device.driver_name == DRA_DRIVER)
                .map(|device| device.device_name.as_str())
                .collect();
            if names.is_empty() {
                continue;
            }
            let holder = container_ref(pod_name(pod), container.name.clone());
            for id in names.into_iter().filter_map(&unleased_id) {
                self.holders.push((id, holder.clone()));
            }
            self.claimants.push((claim.claim_name.clone(), holder));
        }
    }

    /// Whether no container has any of our devices.
    pub fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.claimants.is_empty()
    }
}

fn container_ref(pod: PodName, container: String) -> ContainerRef {
    ContainerRef { namespace: pod.namespace, pod: pod.name, container }
}
