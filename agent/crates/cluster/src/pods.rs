//! Watches the node's pods, for the core and for the other tasks.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::Result;
use npu_agent_api::{reduce_pod, watch};
use npu_agent_model::{Input, PodFacts, PodName, Pods, Snapshot};

use crate::context::Context;

pub async fn watch_pods(context: Context) -> Result<Infallible> {
    let Context { api, engine, reader, client, node_name, .. } = context;
    let on_this_node = format!("spec.nodeName={node_name}");
    let mut watch =
        watch::objects(&api, "watch pods", kube::Api::all(client), on_this_node, reduce_pod);
    let mut last_arriving = None;
    engine.send([Input::Pods(PodFacts::Admitted(None))]).await;
    loop {
        let pods = watch.next().await?;
        let arriving = arriving_pod(&pods, &reader.current());
        if arriving != last_arriving {
            last_arriving.clone_from(&arriving);
            engine.send([Input::Pods(PodFacts::Arriving(arriving))]).await;
        }
        let admitted = Input::Pods(PodFacts::Admitted(Some(admitted_pods(&pods))));
        engine.send([admitted, Input::Watched(pods.clone())]).await;
        api.publish_pods(pods);
        engine.request_pod_listing();
    }
}

/// A pod that may be about to use chips that pod-resources does not show.
fn arriving_pod(pods: &Pods, snapshot: &Snapshot) -> Option<PodName> {
    // Only a reset waits for such a pod, so leave out the resources whose chips cannot be reset.
    let mut resources = snapshot.resources();
    resources.retain(|resource| {
        let mut chips = snapshot.chips_of(resource).peekable();
        chips.peek().is_none() || chips.any(|chip| chip.device.reset.is_some())
    });
    pods.values()
        .filter(|pod| pod.requests.iter().any(|request| resources.contains(&*request.resource)))
        .find(|pod| pod.unaccounted())
        .map(|pod| pod.name.clone())
}

fn admitted_pods(pods: &Pods) -> BTreeSet<PodName> {
    pods.values()
        .filter(|pod| pod.started && !pod.finished && !pod.requests.is_empty())
        .map(|pod| pod.name.clone())
        .collect()
}
