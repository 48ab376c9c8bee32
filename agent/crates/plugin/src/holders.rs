//! Tells the core which container holds which device. Kubelet has no watch for that, so this polls.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::{ListedResources, Lister, pod_name};
use npu_agent_engine::{EngineHandle, NodeReader};
use npu_agent_model::{Input, PodName, Pods};
use npu_kubelet::pod_resources::PodResources;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::channel::send_if_changed;
use crate::dra::unleased_id;

/// Kubelet records an allocation just after our reply, so a requested listing waits this long.
/// The wait also keeps the agent under kubelet's rate limit.
const AFTER_ALLOCATE: Duration = Duration::from_millis(50);
/// The holders become unknown after this many failures in a row. A restart of kubelet causes
/// fewer, so metrics keep their pod labels through one.
const FAILURES_TO_GIVE_UP: u32 = 3;

/// Some kubelets, such as 1.25, list a finished pod's devices until their next allocation.
#[derive(Default)]
struct FinishedPods(BTreeMap<PodName, FinishedPod>);

struct FinishedPod {
    uid: String,
    /// The number of Allocate calls that there had been when the pod was seen to have finished.
    allocations: u64,
}

impl FinishedPods {
    fn update(&mut self, pods: &Pods, allocations: u64) {
        self.0.retain(|name, finished| pods.get(name).is_some_and(|pod| pod.uid == finished.uid));
        for pod in pods.values().filter(|pod| pod.finished) {
            self.0
                .entry(pod.name.clone())
                .or_insert_with(|| FinishedPod { uid: pod.uid.clone(), allocations });
        }
    }

    /// Removes the devices of finished pods from a listing, unless there has been an allocation
    /// since. A listing has no UIDs, so the name may then belong to a new, running pod that a
    /// stalled watch has not shown yet.
    fn remove_devices(&self, listed: &mut [PodResources], allocations: u64) {
        for pod in listed {
            let finished = self.0.get(&pod_name(pod));
            if finished.is_some_and(|finished| finished.allocations == allocations) {
                for container in &mut pod.containers {
                    container.devices.clear();
                }
            }
        }
    }
}

/// Without `api`, it is not known which pods have finished. `device_plugin_pods` receives the pods
/// that hold chips without a claim.
pub async fn watch_holders(
    socket: PathBuf,
    api: Option<Api>,
    engine: EngineHandle,
    reader: NodeReader,
    device_plugin_pods: watch::Sender<BTreeSet<PodName>>,
) -> Infallible {
    let interval = reader.timing.intervals().pod_resources_listing;
    let allocations = || reader.counters.allocations.load(Ordering::Relaxed);
    let mut lister = Lister::new(socket);
    let mut finished = FinishedPods::default();
    // Before the first success there are no holders to keep, so a failure is reported at once.
    let mut failures = FAILURES_TO_GIVE_UP;
    let mut had_holders = false;
    loop {
        let reconnecting = !lister.is_connected();
        finished.update(&api.as_ref().and_then(Api::pods).unwrap_or_default(), allocations());
        let listed = lister.pods().await.map(|mut pods| {
            finished.remove_devices(&mut pods, allocations());
            let snapshot = reader.current();
            ListedResources::of(&pods, &snapshot, |name| unleased_id(&snapshot, name))
        });
        match listed {
            // A kubelet that has just started may not know its pods yet.
            Ok(listed) if listed.is_empty() && reconnecting && had_holders => {}
            Ok(listed) => {
                failures = 0;
                had_holders = !listed.is_empty();
                send_if_changed(&device_plugin_pods, listed.device_plugin_pods);
                let inputs = [
                    Input::Listed(listed.pods),
                    Input::Claimants(listed.claimants),
                    Input::Holders(Ok(listed.holders)),
                ];
                engine.send(inputs).await;
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_GIVE_UP {
                    engine.send([Input::Holders(Err(format!("{error:#}")))]).await;
                }
            }
        }
        let requested = timeout(interval, engine.pod_listing_requested()).await.is_ok();
        if requested {
            sleep(AFTER_ALLOCATE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use npu_agent_model::Pod;
    use npu_kubelet::pod_resources::{ContainerDevices, ContainerResources};

    use super::*;

    #[test]
    fn a_finished_pod_is_released_unless_a_new_pod_may_have_its_name() {
        let mut known = FinishedPods::default();
        let mut holds = |uid: &str, finished, allocations| {
            let pod = Pod { uid: uid.to_owned(), finished, ..Pod::default() };
            known.update(&Pods::from([(pod.name.clone(), pod.into())]), allocations);
            let devices = vec![ContainerDevices::default()];
            let containers = vec![ContainerResources { devices, ..Default::default() }];
            let mut listed = [PodResources { containers, ..Default::default() }];
            known.remove_devices(&mut listed, allocations);
            !listed[0].containers[0].devices.is_empty()
        };
        assert!(holds("first", false, 1));
        assert!(!holds("first", true, 1));
        assert!(holds("first", true, 2), "the watch may be behind");
        assert!(holds("second", false, 2));
        assert!(!holds("second", true, 2));
    }
}
