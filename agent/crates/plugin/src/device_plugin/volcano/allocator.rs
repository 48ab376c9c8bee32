//! Finds the pod that a call of kubelet's is for.
//!
//! Kubelet names no pod in its calls. But it admits one pod at a time and already lists it in
//! pod-resources, so the listed pod that still lacks chips is the caller.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use npu_agent_api::Api;
use npu_agent_api::pod_resources::Lister;
use npu_agent_engine::BlockingWorker;
use npu_agent_mindcluster::admission::{Admission, Unsure};
use npu_agent_model::{Pod, PodListing, PodName, Pods};
use tokio::time::{sleep, timeout};

use super::leases::WRITE_LIMIT;
use crate::config::PluginConfig;
use crate::device_plugin::resource::Resource;

/// This is short because a preference is optional, and Allocate has its own wait.
pub const PREFER_LIMIT: Duration = Duration::from_secs(1);
pub const ALLOCATE_LIMIT: Duration = Duration::from_secs(3);
const FETCH_LIMIT: Duration = Duration::from_millis(300);
/// Well under kubelet's limit of 100 listings a second.
const RETRY: Duration = Duration::from_millis(50);
/// For this many attempts, a pod that only kubelet knows keeps any other from being the caller.
const ATTEMPTS_WITH_UNSEEN_PODS: u32 = 4;
const MAX_FETCHES_PER_ATTEMPT: usize = 8;
const MAX_REFUSED: usize = 256;

pub struct VolcanoAllocator {
    lister: Lister,
    api: Api,
    pub(super) soft_share_dir: Option<PathBuf>,
    pub(super) quota_writer: BlockingWorker,
    /// The UIDs of the latest pods that were refused. Kubelet may go on listing them for a while.
    refused: VecDeque<String>,
}

/// Why the last attempt gave no answer.
pub(super) struct Undecided {
    /// The caller's UID, if the caller was found.
    pub uid: Option<String>,
    pub why: String,
}

/// What the API server has been asked during one call, about pods that the watch may lag on.
#[derive(Default)]
struct FetchedPods {
    found: Pods,
    /// Every name that was asked for.
    tried: BTreeSet<PodName>,
    /// The names that got an answer, even if it was that there is no such pod.
    answered: BTreeSet<PodName>,
}

impl FetchedPods {
    async fn fetch(&mut self, api: &Api, mut names: Vec<PodName>) {
        names.retain(|name| !self.answered.contains(name));
        for name in names.into_iter().take(MAX_FETCHES_PER_ATTEMPT) {
            self.tried.insert(name.clone());
            if let Ok(Ok(found)) = timeout(FETCH_LIMIT, api.fetch_pod(&name)).await {
                if let Some(pod) = found {
                    self.found.insert(name.clone(), pod);
                }
                self.answered.insert(name);
            }
        }
    }

    /// Where both have the same pod, the watch's copy is kept, since only that one is updated.
    fn merged_with(&self, mut watched: Pods) -> Pods {
        for (name, pod) in &self.found {
            if watched.get(name).is_none_or(|known| known.uid != pod.uid) {
                watched.insert(name.clone(), pod.clone());
            }
        }
        watched
    }

    /// The pods without devices that kubelet lists, and that are neither known nor asked for yet.
    fn unseen(&self, listing: &PodListing, known: &Pods) -> Vec<PodName> {
        let mut unseen = Vec::new();
        for (name, held) in listing {
            if held.is_empty() && !known.contains_key(name) && !self.tried.contains(name) {
                unseen.push(name.clone());
            }
        }
        unseen
    }
}

impl VolcanoAllocator {
    pub fn new(config: &PluginConfig, api: Api) -> Self {
        Self {
            lister: Lister::new(config.pod_resources_socket.clone()),
            api,
            soft_share_dir: config.soft_share_dir.clone(),
            quota_writer: BlockingWorker::new(WRITE_LIMIT),
            refused: VecDeque::new(),
        }
    }

    /// Finds the pod that asks for `size` ids, and calls `decide` for it. That is repeated with new
    /// listings until it succeeds or `limit` has passed. A busy chip may be free in a moment, so
    /// every error is retried.
    pub(super) async fn decide_for_caller<T, E: Display>(
        &mut self,
        resource: &Resource,
        size: usize,
        limit: Duration,
        mut decide: impl FnMut(&Admission, &Pod) -> Result<T, E>,
    ) -> Result<T, Undecided> {
        let mut undecided =
            Undecided { uid: None, why: "kubelet does not list its pods".to_owned() };
        let mut fetched = FetchedPods::default();
        let attempts = async {
            for attempt in 0.. {
                let Ok(listing) = self.lister.list(&resource.reader.mindcluster()).await else {
                    // The first failure may only mean that the connection was to a kubelet that has
                    // restarted since.
                    sleep(if attempt == 0 { Duration::ZERO } else { RETRY }).await;
                    continue;
                };
                let snapshot = resource.reader.mindcluster();
                let pods = fetched.merged_with(self.api.pods().unwrap_or_default());
                let admission = Admission {
                    snapshot: &snapshot,
                    resource: &resource.name,
                    listing: &listing,
                    pods: &pods,
                };
                match self.find_caller(&admission, size, &fetched, attempt) {
                    Ok(pod) => match decide(&admission, pod) {
                        Ok(answer) => return Some(answer),
                        Err(error) => {
                            let why = format!("pod {}: {error}", pod.name);
                            undecided = Undecided { uid: Some(pod.uid.clone()), why };
                        }
                    },
                    Err(Unsure { why, ask_about }) => {
                        undecided = Undecided { uid: None, why };
                        // The watch is usually only a few milliseconds behind kubelet's own, so it
                        // gets one retry to catch up before the API server is asked.
                        if attempt > 0 {
                            fetched.fetch(&self.api, ask_about).await;
                        }
                    }
                }
                sleep(RETRY).await;
            }
            None
        };
        let answer = timeout(limit, attempts).await.ok().flatten();
        answer.ok_or(undecided)
    }

    fn find_caller<'a>(
        &self,
        admission: &Admission<'a>,
        size: usize,
        fetched: &FetchedPods,
        attempt: u32,
    ) -> Result<&'a Pod, Unsure> {
        let caller = admission.caller(
            size,
            |pod| self.refused.contains(&pod.uid),
            |name| fetched.found.contains_key(name),
        )?;
        // Kubelets before 1.34 also list the pods that they have rejected. So the pod that was
        // found may be one of those, and the real caller one that the watch has not shown yet.
        let unseen = fetched.unseen(admission.listing, admission.pods);
        if unseen.is_empty() || attempt >= ATTEMPTS_WITH_UNSEEN_PODS {
            return Ok(caller);
        }
        let why = "kubelet lists pods that have not been seen".to_owned();
        Err(Unsure { why, ask_about: unseen })
    }

    /// Keeps a refused pod from being taken for the caller of a later call.
    pub(super) fn record_refusal(&mut self, uid: Option<String>) {
        if let Some(uid) = uid {
            self.refused.push_back(uid);
        }
        if self.refused.len() > MAX_REFUSED {
            self.refused.pop_front();
        }
    }
}
