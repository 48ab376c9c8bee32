//! Annotates each pod with the chips that it really has, and adopts the pods that the vendor's
//! plugin admitted.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1 as k8s;
use kube::api::{Patch, PatchParams};
use npu_agent_api::pod_resources::Lister;
use npu_agent_api::{Api, Changes, Outcome, Reconciler, WriteResult, is_forbidden, reconcile_loop};
use npu_agent_engine::{ProblemKind, ProblemReporter};
use npu_agent_mindcluster::admission::Admission;
use npu_agent_mindcluster::pod_annotations;
use npu_agent_model::{HostLink, Input, Mode, Pod, PodListing, Pods, Snapshot};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::pod_update;

pub async fn reconcile_pod_annotations(context: Context) -> Result<Infallible> {
    let annotator = PodAnnotator {
        lister: Lister::new(context.config.pod_resources_socket.clone()),
        changes: context.api.changes(),
        takeover_problem: context.engine.problems.reporter(ProblemKind::Takeover),
        chip_facts: ChipFacts::default(),
        checked: BTreeMap::new(),
        api_by_pod: BTreeMap::new(),
        context,
    };
    reconcile_loop(annotator).await
}

struct PodAnnotator {
    context: Context,
    lister: Lister,
    changes: Changes,
    takeover_problem: ProblemReporter,
    chip_facts: ChipFacts,
    /// By UID, the annotations that each pod had when it was last found to need nothing more.
    checked: BTreeMap<String, BTreeMap<String, String>>,
    /// By UID, for each pod that is due, so that a failed write is that pod's own problem.
    api_by_pod: BTreeMap<String, Api>,
}

/// What the annotations depend on and can change while a pod runs. After a change, every pod is
/// checked again.
#[derive(Default, PartialEq)]
struct ChipFacts {
    /// Each chip's address, its link to the host, and whether its fabric endpoints are known.
    networks: Vec<(Option<IpAddr>, Option<HostLink>, bool)>,
    /// Each vNPU's number and group. A vNPU that is created again can land in another group.
    vnpu_groups: Vec<(u32, u32)>,
}

impl ChipFacts {
    fn of(snapshot: &Snapshot) -> Self {
        let mut facts = Self::default();
        for chip in &snapshot.chips {
            let device = &chip.device;
            let host_link = snapshot.host_links.get(&device.id).cloned();
            facts.networks.push((
                device.port.address,
                host_link,
                device.fabric.endpoints.is_some(),
            ));
            for vnpu in &chip.partitions {
                facts.vnpu_groups.push((vnpu.partition.number, vnpu.partition.group));
            }
        }
        facts
    }
}

impl Reconciler for PodAnnotator {
    async fn reconcile(&mut self) -> Result<Outcome> {
        let snapshot = self.context.reader.mindcluster();
        let pods = self.context.api.pods().unwrap_or_default();
        let chip_facts = ChipFacts::of(&snapshot);
        if chip_facts != self.chip_facts {
            self.chip_facts = chip_facts;
            self.checked.clear();
        }
        self.checked.retain(|uid, _| pods.values().any(|pod| pod.uid == *uid));

        let due = self.due_pods(&pods, &snapshot);
        self.api_by_pod.retain(|uid, _| due.iter().any(|pod| pod.uid == *uid));
        if due.is_empty() {
            self.takeover_problem.report(None);
            return Ok(Outcome::Settled);
        }
        let Ok(listing) = self.lister.list(&snapshot).await else { return Ok(Outcome::Failed) };
        if self.context.config.volcano {
            self.adopt(&pods, &listing).await;
        }
        let done = self.annotate(&due, &pods, &listing).await;
        for pod in &done {
            self.checked.insert(pod.uid.clone(), pod.annotations.clone());
        }
        if done.len() == due.len() {
            Ok(Outcome::RepeatAfter(Duration::ZERO))
        } else {
            Ok(Outcome::Failed)
        }
    }

    async fn wait_for_change(&mut self) -> Result<()> {
        self.changes.next().await
    }

    /// A change of the pods cuts the back-off short, so that one pod that keeps failing does not
    /// delay a new one. The fixed pause limits the rate when pods change all the time.
    async fn wait_to_retry(&mut self, delay: Duration) -> Result<()> {
        sleep(self.context.config.timing.intervals().pod_annotation_retry).await;
        let _ = timeout(delay, self.changes.next_pods()).await;
        Ok(())
    }
}

impl PodAnnotator {
    /// The running pods with chips whose annotations have not been checked.
    fn due_pods<'a>(&self, pods: &'a Pods, snapshot: &Snapshot) -> Vec<&'a Pod> {
        let resources = snapshot.resources();
        pods.values()
            .map(|pod| &**pod)
            .filter(|pod| pod.requests.iter().any(|request| resources.contains(&*request.resource)))
            // Until a pod has started, kubelet may list an earlier pod under its name.
            .filter(|pod| pod.started && !pod.finished && !pod.deleting)
            .filter(|pod| self.checked.get(&pod.uid) != Some(&pod.annotations))
            .collect()
    }

    /// Maps kubelet's ids to the chips that the vendor's plugin really gave to its pods.
    async fn adopt(&self, pods: &Pods, listing: &PodListing) {
        let engine = &self.context.engine;
        let snapshot = self.context.reader.mindcluster();
        for resource in snapshot.resources() {
            let adoptions = Admission { snapshot: &snapshot, resource, listing, pods }.adoptions();
            if adoptions.is_empty() {
                continue;
            }
            let mappings = adoptions.into_iter().map(|(id, mapping)| (id, Some(mapping))).collect();
            engine.send([Input::IdsMapped(mappings)]).await;
            // Wait until the snapshot has the mappings. This fails only while the agent stops.
            let _ = engine.ping().await;
            engine.request_pod_listing();
        }
    }

    /// Returns those of the `due` pods that need nothing more.
    async fn annotate<'a>(
        &mut self,
        due: &[&'a Pod],
        pods: &Pods,
        listing: &PodListing,
    ) -> Vec<&'a Pod> {
        let snapshot = self.context.reader.mindcluster();
        let mut done = Vec::new();
        let mut problem = None;
        for &pod in due {
            let admissions: Vec<_> = snapshot
                .resources()
                .into_iter()
                .filter(|resource| pod.requests_for(resource).next().is_some())
                .map(|resource| Admission { snapshot: &snapshot, resource, listing, pods })
                .collect();
            let holdings: Option<Vec<_>> =
                admissions.iter().map(|admission| admission.holdings(pod)).collect();
            let Some(holdings) = holdings else { continue };
            if pod.host_ip.is_empty() {
                continue;
            }
            // Until such a pod is adopted, its annotation is the only record of its chips, and must
            // not be overwritten.
            if snapshot.mode == Mode::Chips
                && admissions.iter().any(|admission| admission.unadopted(pod))
            {
                if !self.context.config.volcano {
                    problem = Some(format!(
                        "pod {} runs on other chips than kubelet thinks, and only `volcano: true` keeps those from being given out again",
                        pod.name
                    ));
                }
                continue;
            }
            let chips_by_id: BTreeMap<_, _> = holdings.into_iter().flatten().collect();
            let changes = pod_annotations::changes(pod, &chips_by_id, &snapshot);
            if changes.is_empty() || self.write(pod, json!(changes)).await.is_ok() {
                done.push(pod);
            }
        }
        self.takeover_problem.report(problem);
        done
    }

    async fn write(&mut self, pod: &Pod, annotations: Value) -> WriteResult<()> {
        let Context { api, client, .. } = &self.context;
        // With the UID, the patch cannot land on a later pod of the same name.
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": annotations}}));
        let pods = kube::Api::<k8s::Pod>::namespaced(client.clone(), &pod.name.namespace);
        let request = async {
            match pods.patch(&pod.name.name, &PatchParams::default(), &patch).await {
                Err(error) if api.has_vendor_role && is_forbidden(&error) => {
                    pod_update::annotate(client, pod, &annotations).await
                }
                outcome => outcome.map(drop),
            }
        };
        let scoped = self.api_by_pod.entry(pod.uid.clone()).or_insert_with(|| api.scoped());
        scoped.write("annotate pods", request).await
    }
}
