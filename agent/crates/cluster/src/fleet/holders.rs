//! Finds the pods on the troubled chips of nodes that have no summary, from the annotation that the
//! vendor's plugin and the agent write on each pod.

use std::collections::BTreeMap;

use kube::Client;
use kube::api::ListParams;
use npu_agent_mindcluster::pod_annotations::REAL;
use npu_agent_mindcluster::split;
use serde::Deserialize;
use tokio::task::JoinSet;

use super::ids::chips_of;
use super::list::{self, ListError, Metadata};
use super::member::Member;
use crate::summary::MAX_PODS_PER_CHIP;

/// Each node takes a request.
const MAX_NODES: usize = 100;
const REQUESTS_AT_ONCE: usize = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodObject {
    metadata: Metadata,
}

type PodsByChip = BTreeMap<String, Vec<String>>;

/// Serves the first [`MAX_NODES`] members that need it, and returns how many more there are.
pub async fn add_pods(client: &Client, members: &mut [Member]) -> Result<usize, ListError> {
    let needs_pods = |member: &&mut Member| {
        member.inferred && member.current && member.trouble && !member.reasons.is_empty()
    };
    let mut needing: Vec<_> = members.iter_mut().filter(needs_pods).collect();
    let left_out = needing.len().saturating_sub(MAX_NODES);
    needing.truncate(MAX_NODES);
    for batch in needing.chunks_mut(REQUESTS_AT_ONCE) {
        let mut requests = JoinSet::new();
        for (index, member) in batch.iter().enumerate() {
            let (client, node) = (client.clone(), member.node.clone());
            requests.spawn(async move { (index, pods_on(&client, &node).await) });
        }
        for (index, pods) in requests.join_all().await {
            let member = &mut *batch[index];
            member.pods = pods?;
            let reasons = &member.reasons;
            member.pods.retain(|chip, _| reasons.iter().any(|reason| reason.chips.contains(chip)));
        }
    }
    Ok(left_out)
}

async fn pods_on(client: &Client, node: &str) -> Result<PodsByChip, ListError> {
    let unfinished = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
    // Only the API server's cache has an index of pods by node.
    let options = ListParams::default().fields(&unfinished).match_any();
    let mut by_chip = PodsByChip::new();
    let add = |pod: PodObject| {
        let Metadata { namespace, name, annotations, .. } = pod.metadata;
        for chip in chips_of(annotations.get(REAL).into_iter().flat_map(|ids| split(ids))) {
            let pods = by_chip.entry(chip).or_default();
            if pods.len() < MAX_PODS_PER_CHIP {
                pods.push(format!("{namespace}/{name}"));
            }
        }
    };
    list::for_each(client, "/api/v1/pods", options, add).await?;
    Ok(by_chip)
}
