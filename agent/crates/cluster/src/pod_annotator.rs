//! Tells each pod which chips it really has, and takes over the pods that the vendor's plugin admitted.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1 as k8s;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Session;
use npu_agent_api::retries;
use npu_agent_model::{Input, Mode};
use crate::kubelet::pod_resources::Lister;
use npu_agent_mindcluster::admission::Admission;
use npu_agent_mindcluster::pod_annotations;
use npu_agent_model::{Pod, Pods};
use npu_agent_engine::ProblemKind;

pub async fn keep(session: Session) -> Result<Infallible> {
    let link = &session.link;
    let mut lister = Lister::new(link.settings.pod_resources_socket.clone());
    let (mut changes, mut delays) = (link.api.changes(), retries());
    let mut groups = Vec::new();
    // The annotations that each pod had when it was last found right.
    let mut checked = BTreeMap::<String, BTreeMap<String, String>>::new();
    let mut addresses = Vec::new();
    loop {
        let (snapshot, pods) = (link.reader.mindcluster(), link.api.pods().unwrap_or_default());
        let now: Vec<_> = snapshot
            .chips
            .iter()
            .map(|chip| {
                (
                    chip.device.port.address,
                    snapshot.host_links.get(&chip.device.id).cloned(),
                    chip.device.fabric.endpoints.is_some(),
                )
            })
            .collect();
        let same_addresses = std::mem::replace(&mut addresses, now) == addresses;
        checked.retain(|uid, _| same_addresses && pods.values().any(|pod| pod.uid == *uid));
        // A vNPU that is made again can land in another group.
        let now: Vec<_> = (snapshot.chips.iter().flat_map(|chip| &chip.partitions))
            .map(|it| (it.partition.number, it.partition.group))
            .collect();
        if std::mem::replace(&mut groups, now) != groups {
            checked.clear();
        }
        let resources = snapshot.resources();
        // Until it has started, what kubelet lists under its name may be its predecessor.
        let due = |pod: &&Arc<Pod>| {
            let ours = pod.requests.iter().any(|ask| resources.contains(&*ask.resource));
            ours && pod.started
                && !pod.finished
                && !pod.deleting
                && checked.get(&pod.uid) != Some(&pod.annotations)
        };
        let due: Vec<_> = pods.values().filter(due).collect();
        if due.is_empty() {
            link.reader.notice(ProblemKind::Takeover, None);
            delays.reset();
            changes.next().await?;
            continue;
        }
        let right = annotate(&session, &mut lister, &pods, &due).await;
        let settled = right.len() == due.len();
        checked.extend(right.into_iter().map(|pod| (pod.uid.clone(), pod.annotations.clone())));
        if !settled {
            // One pod that cannot be settled must not delay the next, nor may a storm hurry us.
            sleep(link.settings.poll_interval / 2).await;
            let _ = timeout(delays.jittered(), changes.next_pods()).await;
        }
    }
}

/// Returns the pods that need nothing more.
async fn annotate<'a>(
    session: &Session,
    lister: &mut Lister,
    pods: &Pods,
    due: &[&'a Arc<Pod>],
) -> Vec<&'a Pod> {
    let link = &session.link;
    let Ok(listing) = lister.list(&link.reader.mindcluster()).await else { return Vec::new() };
    let snapshot = link.reader.mindcluster();
    for resource in snapshot.resources().into_iter().filter(|_| link.settings.volcano) {
        let adopted =
            Admission { snapshot: &snapshot, resource, listing: &listing, pods }.adoptions();
        if !adopted.is_empty() {
            link.engine
                .send([Input::IdsMapped(
                    adopted.into_iter().map(|(id, grant)| (id, Some(grant))).collect(),
                )])
                .await;
            let _ = link.engine.ping().await;
            link.reader.pods_changed.notify_one();
        }
    }
    let (snapshot, mut right) = (link.reader.mindcluster(), Vec::new());
    let mut unadopted = None;
    for &pod in due {
        let asked = snapshot.resources().into_iter().filter(|it| pod.requests_for(it).next().is_some());
        let admissions: Vec<_> = asked
            .map(|resource| Admission { snapshot: &snapshot, resource, listing: &listing, pods })
            .collect();
        let held: Option<Vec<_>> = admissions.iter().map(|it| it.holdings(pod)).collect();
        let Some(held) = held.filter(|_| !pod.host_ip.is_empty()) else { continue };
        let held: BTreeMap<_, _> = held.into_iter().flatten().collect();
        // Its annotation is the only record of its chips.
        if snapshot.mode == Mode::Chips && admissions.iter().any(|it| it.unadopted(pod)) {
            unadopted = Some(format!(
                "pod {} runs on other chips than kubelet thinks, and only `volcano: true` keeps those from being given out again",
                pod.name
            ));
            continue;
        }
        let changes = pod_annotations::changes(pod, &held, &snapshot);
        // With the UID, the patch cannot land on a successor of the same name.
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": changes}}));
        let (api, options) = (
            kube::Api::<k8s::Pod>::namespaced(session.client.clone(), &pod.name.namespace),
            PatchParams::default(),
        );
        if changes.is_empty()
            || link
                .api
                .write("annotate pods", api.patch(&pod.name.name, &options, &patch))
                .await
                .is_ok()
        {
            right.push(&**pod);
        }
    }
    link.reader.notice(ProblemKind::Takeover, unadopted.filter(|_| !link.settings.volcano));
    right
}
