//! Asks kubelet which container holds which of its ids. There is no watch, so it polls.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_hal::DeviceId;
use npu_kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use npu_kubelet::pod_resources::{ListPodResourcesRequest, PodResources};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::Code;
use tonic::transport::Channel;

use npu_agent_api::Api;
use npu_agent_model::{ContainerRef, Input, PodName, Snapshot};
use crate::dra;
use npu_agent_engine::EngineHandle;
use npu_agent_model::{PodListing, Pods};
use npu_agent_engine::NodeReader;

const POLLS_PER_LIST: u32 = 5;
const CALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Kubelet records an allocation just after our reply. This also keeps us under its rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// A kubelet restart is over by then, and pods keep their labels through it.
const FAILURES_TO_GIVE_UP: u32 = 3;

pub const TOO_OLD: &str = "kubelet lacks the v1 pod-resources API, which came in Kubernetes 1.20";

pub struct Lister {
    socket: PathBuf,
    client: Option<PodResourcesListerClient<Channel>>,
}

impl Lister {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, client: None }
    }

    pub async fn list(&mut self, snapshot: &Snapshot) -> Result<PodListing> {
        Ok(by_pod(&self.pods().await?, snapshot))
    }

    async fn pods(&mut self) -> Result<Vec<PodResources>> {
        let listed = timeout(CALL_LIMIT, self.call()).await;
        listed.unwrap_or_else(|_| Err(anyhow!("{} gives no answer", self.socket.display())))
    }

    /// It has no time limit. The connection is kept only after a call that worked.
    pub async fn call(&mut self) -> Result<Vec<PodResources>> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => {
                let channel = npu_kubelet::connect(&self.socket).await;
                let channel =
                    channel.with_context(|| format!("cannot reach {}", self.socket.display()))?;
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

fn by_pod(pods: &[PodResources], snapshot: &Snapshot) -> PodListing {
    let mut listing = PodListing::new();
    for pod in pods {
        let name = PodName { namespace: pod.namespace.clone(), name: pod.name.clone() };
        let held = listing.entry(name).or_default();
        for container in &pod.containers {
            // Another plugin's device may have the same id as one of ours.
            let ours = container.devices.iter().filter(|it| snapshot.is_ours(&it.resource_name));
            let ids = ours.flat_map(|it| &it.device_ids);
            held.extend(ids.map(|id| (DeviceId(id.clone()), container.name.clone())));
        }
    }
    listing
}

/// Who holds what, in the core's terms.
#[derive(Default)]
struct ListedResources {
    pods: BTreeSet<PodName>,
    from_plugin: BTreeSet<PodName>,
    holders: Vec<(DeviceId, ContainerRef)>,
    /// With the claim's name.
    claimants: Vec<(String, ContainerRef)>,
}

impl ListedResources {
    fn of(pods: &[PodResources], snapshot: &Snapshot) -> Self {
        let mut account = Self::default();
        let holder = |namespace: &String, pod: &String, container| ContainerRef {
            namespace: namespace.clone(),
            pod: pod.clone(),
            container,
        };
        for (pod, held) in by_pod(pods, snapshot) {
            account.from_plugin.extend((!held.is_empty()).then(|| pod.clone()));
            let held = held.into_iter().map(|(id, it)| (id, holder(&pod.namespace, &pod.name, it)));
            account.holders.extend(held);
            account.pods.insert(pod);
        }
        for (pod, container) in
            pods.iter().flat_map(|pod| pod.containers.iter().map(move |it| (pod, it)))
        {
            for claim in &container.dynamic_resources {
                let holder = holder(&pod.namespace, &pod.name, container.name.clone());
                let ours = claim.claim_resources.iter().filter(|it| it.driver_name == dra::DRIVER);
                // Kubelet lists a device once more each time that it has been prepared.
                let devices = BTreeSet::from_iter(ours.map(|it| &it.device_name));
                let ids = devices.iter().filter_map(|name| dra::unleased_id(snapshot, name));
                account.holders.extend(ids.map(|id| (id, holder.clone())));
                account
                    .claimants
                    .extend(devices.first().map(|_| (claim.claim_name.clone(), holder)));
            }
        }
        account
    }

    fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.claimants.is_empty()
    }
}

/// Some kubelets, such as 1.25, list a finished pod's devices until they next allocate.
/// By name: the pod's UID, and how many allocations there had been when its end was seen.
#[derive(Default)]
struct Finished(BTreeMap<PodName, (String, u64)>);

impl Finished {
    fn note(&mut self, pods: &Pods, allocations: u64) {
        self.0.retain(|name, (uid, _)| pods.get(name).is_some_and(|pod| pod.uid == *uid));
        for pod in pods.values().filter(|pod| pod.finished) {
            self.0.entry(pod.name.clone()).or_insert_with(|| (pod.uid.clone(), allocations));
        }
    }

    /// A listing has no UIDs, so after an allocation the name may be that of a running pod which
    /// a stalled watch has not shown. Kubelet's word stands then.
    fn release(&self, listed: &mut [PodResources], allocations: u64) {
        for pod in listed {
            let name = PodName { namespace: pod.namespace.clone(), name: pod.name.clone() };
            if self.0.get(&name).is_some_and(|(_, seen)| *seen == allocations) {
                pod.containers.iter_mut().for_each(|container| container.devices.clear());
            }
        }
    }
}

/// Without `api`, finished pods are not known. `from_plugin` is told which pods hold chips without
/// a claim.
pub async fn follow(
    socket: PathBuf,
    api: Option<Api>,
    engine: EngineHandle,
    reader: NodeReader,
    from_plugin: watch::Sender<BTreeSet<PodName>>,
) -> Infallible {
    let mut lister = Lister::new(socket);
    let mut finished = Finished::default();
    let allocations = || reader.counters.allocations.load(Ordering::Relaxed);
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = lister.client.is_none();
        finished.note(&api.as_ref().and_then(Api::pods).unwrap_or_default(), allocations());
        let account = lister.pods().await.map(|mut pods| {
            finished.release(&mut pods, allocations());
            ListedResources::of(&pods, &reader.current())
        });
        match account {
            // A kubelet that has just started may not know its pods yet.
            Ok(account) if account.is_empty() && reconnecting && had_holders => {}
            Ok(account) => {
                (failures, had_holders) = (0, !account.is_empty());
                from_plugin.send_if_modified(|known| {
                    std::mem::replace(known, account.from_plugin) != *known
                });
                let (listed, claimants) =
                    (Input::Listed(account.pods), Input::Claimants(account.claimants));
                engine.send([listed, claimants, Input::Holders(Ok(account.holders))]).await;
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_GIVE_UP {
                    engine.send([Input::Holders(Err(format!("{error:#}")))]).await;
                }
            }
        }
        if timeout(reader.timing.poll_interval * POLLS_PER_LIST, reader.pods_changed.notified())
            .await
            .is_ok()
        {
            sleep(AFTER_ALLOCATE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use npu_kubelet::pod_resources::{ContainerDevices, ContainerResources};

    use super::*;
    use npu_agent_model::Pod;

    #[test]
    fn a_finished_pod_is_released_unless_its_name_may_have_a_new_bearer() {
        let mut known = Finished::default();
        let mut holds = |uid: &str, finished, allocations| {
            let pod = Pod { uid: uid.to_owned(), finished, ..Pod::default() };
            known.note(&Pods::from([(pod.name.clone(), pod.into())]), allocations);
            let devices = vec![ContainerDevices::default()];
            let containers = vec![ContainerResources { devices, ..Default::default() }];
            let mut listed = [PodResources { containers, ..Default::default() }];
            known.release(&mut listed, allocations);
            !listed[0].containers[0].devices.is_empty()
        };
        assert!(holds("first", false, 1));
        assert!(!holds("first", true, 1));
        assert!(holds("first", true, 2), "the watch may be behind");
        assert!(holds("second", false, 2));
        assert!(!holds("second", true, 2));
    }
}
