//! Removes finished pods' devices from kubelet's listing. Some kubelets, such as 1.25, list them
//! until their next allocation.
//!
//! A listing has names and no UIDs. A pod that the watch shows as finished may long have been
//! replaced by a running one of the same name, since the watch can lag by any amount. So the API
//! server is asked directly, and its answer holds until the next Allocate call.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::pod_name;
use npu_agent_engine::NodeReader;
use npu_agent_model::{PodName, Snapshot};
use npu_kubelet::pod_resources::PodResources;
use tokio::time::{Instant, timeout_at};

/// For all of one listing's questions. A pod without an answer keeps its devices until the next.
const ASK_LIMIT: Duration = Duration::from_secs(1);

pub struct FinishedPods {
    api: Api,
    reader: NodeReader,
    answers: BTreeMap<PodName, Answer>,
}

/// What the API server said about a pod that the watch shows as finished.
struct Answer {
    /// The UID in the watch.
    uid: String,
    /// The number of Allocate calls before the question.
    allocations: u64,
    /// Whether that pod still had the name. Otherwise the listing may show its successor.
    confirmed: bool,
}

impl FinishedPods {
    pub fn new(api: Api, reader: NodeReader) -> Self {
        Self { api, reader, answers: BTreeMap::new() }
    }

    fn allocations(&self) -> u64 {
        self.reader.counters.allocations.load(Ordering::Relaxed)
    }

    pub async fn remove_devices(&mut self, listed: &mut [PodResources]) {
        let (watched, snapshot) = (self.api.pods().unwrap_or_default(), self.reader.current());
        let (allocations, deadline) = (self.allocations(), Instant::now() + ASK_LIMIT);
        self.answers.retain(|name, answer| {
            answer.allocations == allocations
                && watched.get(name).is_some_and(|pod| pod.uid == answer.uid)
        });
        for entry in listed.iter_mut().filter(|entry| has_our_devices(entry, &snapshot)) {
            let Some(pod) = watched.get(&pod_name(entry)).filter(|pod| pod.finished) else {
                continue;
            };
            if !self.answers.contains_key(&pod.name)
                && let Ok(Ok(found)) = timeout_at(deadline, self.api.list_pod(&pod.name)).await
            {
                let confirmed = found.is_some_and(|found| found.uid == pod.uid);
                let answer = Answer { uid: pod.uid.clone(), allocations, confirmed };
                self.answers.insert(pod.name.clone(), answer);
            }
            if self.answers.get(&pod.name).is_some_and(|answer| answer.confirmed) {
                for container in &mut entry.containers {
                    container.devices.clear();
                }
            }
        }
    }
}

fn has_our_devices(pod: &PodResources, snapshot: &Snapshot) -> bool {
    let mut devices = pod.containers.iter().flat_map(|container| &container.devices);
    devices.any(|devices| snapshot.is_ours(&devices.resource_name))
}
