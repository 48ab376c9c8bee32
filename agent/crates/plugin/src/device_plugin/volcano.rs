//! Gives a pod the chips that Volcano chose. Kubelet names no pod in its calls, but it admits one
//! at a time and already lists it, so the listed pod that still lacks chips is the caller.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;
use std::time::Duration;

use npu_hal::DeviceId;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::plugin::ResourcePlugin;
use super::pod_resources::Lister;
use npu_agent_api::Api;
use crate::config::Settings;
use npu_agent_model::{Input, PodName};
use npu_agent_mindcluster::admission::{Admission, Unsure, refusal};
use npu_agent_model::{Pod, Pods};

/// Advice is optional, and Allocate has its own wait.
pub const PREFER_LIMIT: Duration = Duration::from_secs(1);
pub const ALLOCATE_LIMIT: Duration = Duration::from_secs(3);
const STORE_LIMIT: Duration = Duration::from_secs(2);
const FETCH_LIMIT: Duration = Duration::from_millis(300);
/// Well under kubelet's limit of 100 listings a second.
const RETRY: Duration = Duration::from_millis(50);
const ATTEMPTS_FOR_STRANGERS: u32 = 4;
const MAX_FETCHES: usize = 8;
const MAX_REFUSED: usize = 256;

pub struct VolcanoAllocator {
    lister: Lister,
    api: Api,
    pub soft_share_dir: Option<PathBuf>,
    /// Pods that we have failed, and that kubelet may go on listing for a while.
    refused: VecDeque<String>,
}

impl VolcanoAllocator {
    pub fn new(settings: &Settings, api: Api) -> Self {
        Self {
            lister: Lister::new(settings.pod_resources_socket.clone()),
            api,
            soft_share_dir: settings.soft_share_dir.clone(),
            refused: VecDeque::new(),
        }
    }

    /// Tries `decide` on fresh facts until it gives an answer or the time is up. A chip that is
    /// busy may be free in a moment, so every error is tried again.
    pub async fn with_caller<T>(
        &mut self,
        offer: &ResourcePlugin,
        size: usize,
        limit: Duration,
        mut decide: impl FnMut(&Admission, &Pod) -> Result<T, String>,
    ) -> Result<T, (Option<String>, String)> {
        let deadline = Instant::now() + limit;
        let mut error = (None, "kubelet does not list its pods".to_owned());
        let (mut fetched, mut asked) = (Pods::new(), BTreeSet::<PodName>::new());
        let mut tried = BTreeSet::<PodName>::new();
        let attempts = async {
            for attempt in 0.. {
                let Ok(listing) = self.lister.list(&offer.reader.mindcluster()).await else {
                    // The first failure may only be a connection to a kubelet that has since restarted.
                    sleep(RETRY * attempt.min(1)).await;
                    continue;
                };
                let (snapshot, mut pods) =
                    (offer.reader.mindcluster(), self.api.pods().unwrap_or_default());
                // For one and the same pod, the watch's copy is the one that moves on.
                let newer = fetched
                    .iter()
                    .filter(|(name, pod)| pods.get(name).is_none_or(|it| it.uid != pod.uid));
                pods.extend(newer.map(|(name, pod)| (name.clone(), pod.clone())).collect::<Pods>());
                let admission = Admission {
                    snapshot: &snapshot,
                    resource: &offer.resource,
                    listing: &listing,
                    pods: &pods,
                };
                let outcome = admission.caller(
                    size,
                    |pod| self.refused.contains(&pod.uid),
                    |name| fetched.contains_key(name),
                );
                // Kubelets before 1.34 list rejected pods, so the one we know may not be the caller.
                let strangers = listing.iter().filter(|(name, held)| {
                    held.is_empty() && !pods.contains_key(name) && !tried.contains(*name)
                });
                let strangers: Vec<_> = strangers.map(|(name, _)| name.clone()).collect();
                let outcome = outcome.and_then(|pod| {
                    match strangers.is_empty() || attempt >= ATTEMPTS_FOR_STRANGERS {
                        true => Ok(pod),
                        false => Err(Unsure {
                            why: "kubelet lists pods that have not been seen".to_owned(),
                            ask_about: strangers,
                        }),
                    }
                });
                match outcome {
                    Ok(pod) => match decide(&admission, pod) {
                        Ok(answer) => return Some(answer),
                        Err(why) => {
                            error = (Some(pod.uid.clone()), format!("pod {}: {why}", pod.name))
                        }
                    },
                    Err(Unsure { why, ask_about }) => {
                        error = (None, why);
                        // The watch is usually a few milliseconds behind kubelet's, so it gets one chance.
                        let unasked: Vec<_> = ask_about
                            .into_iter()
                            .filter(|name| attempt > 0 && !asked.contains(name))
                            .collect();
                        for name in unasked.into_iter().take(MAX_FETCHES) {
                            tried.insert(name.clone());
                            if let Ok(Ok(found)) =
                                timeout(FETCH_LIMIT, self.api.fetch_pod(&name)).await
                            {
                                fetched.extend(found.map(|pod| (name.clone(), pod)));
                                asked.insert(name);
                            }
                        }
                    }
                }
                sleep(RETRY).await;
            }
            None
        };
        let answer = timeout_at(deadline, attempts).await.ok().flatten();
        answer.ok_or(error)
    }

    /// An empty answer is harmless, and an error would fail the pod.
    pub async fn prefer(
        &mut self,
        offer: &ResourcePlugin,
        available: &BTreeSet<DeviceId>,
        required: &BTreeSet<DeviceId>,
        size: usize,
    ) -> Vec<DeviceId> {
        let advise =
            |admission: &Admission, pod: &Pod| Ok(admission.advise(pod, available, required, size));
        self.with_caller(offer, size, PREFER_LIMIT, advise).await.unwrap_or_default()
    }

    /// Returns the chips that these ids of kubelet's now stand for.
    pub async fn claim(
        &mut self,
        offer: &ResourcePlugin,
        ids: &BTreeSet<DeviceId>,
    ) -> Result<BTreeSet<DeviceId>, String> {
        let assign = |admission: &Admission, pod: &Pod| {
            Ok((admission.adoptions(), admission.assign(pod, ids)?))
        };
        let (adopted, grants) =
            match self.with_caller(offer, ids.len(), ALLOCATE_LIMIT, assign).await {
                Ok(assigned) => assigned,
                Err((uid, why)) => return Err(self.refuse(uid, &why)),
            };
        let chips = grants.iter().map(|(_, grant)| grant.chip.clone()).collect();
        let uid = grants.first().map(|(_, grant)| grant.uid.clone());
        let remapped = grants.iter().any(|(id, grant)| *id != grant.chip);
        let all = adopted.into_iter().chain(grants).map(|(id, grant)| (id, Some(grant)));
        offer.engine.send([Input::IdsMapped(all.collect())]).await;
        // An id that stands for itself needs no record to be understood after a crash.
        let recorded = if remapped {
            offer.engine.stored(&offer.reader, STORE_LIMIT).await
        } else {
            offer.engine.ping().await.map(drop)
        };
        recorded
            .map(|()| chips)
            .map_err(|why| self.refuse(uid, &format!("its chips cannot be recorded: {why}")))
    }

    fn refuse(&mut self, uid: Option<String>, why: &str) -> String {
        self.note_refused(uid);
        refusal(why)
    }

    pub fn note_refused(&mut self, uid: Option<String>) {
        self.refused.extend(uid);
        self.refused.drain(..self.refused.len().saturating_sub(MAX_REFUSED));
    }
}
