//! Our Allocate for pods whose chips Volcano chose.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::Row;
use crate::samples::{Samples, Unit};
use crate::side::Mode;
use crate::{calls, lab};

const MEDIAN: Row = Row::new("Allocate under Volcano, median", Unit::Seconds);
const SLOWEST: Row = Row::new("Allocate under Volcano, slowest", Unit::Seconds);
const CHIPS: u32 = 8;
/// For the annotations that follow the pod before.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut samples = Samples::default();
    for _ in 0..bench.plan.volcano_rounds {
        let mut node = Node::new(&bench.lab, &bench.ours, TRAINING).await?;
        let pods = Vec::from_iter((0..CHIPS).map(|chip| bound_pod(&node, chip)));
        lab::create(&json!({"apiVersion": "v1", "kind": "List", "items": pods})).await?;
        node.start_and_settle(Mode { volcano: true, ..Mode::default() }).await?;
        for chip in 0..CHIPS {
            // Kubelet asks for another id than Volcano chose, which the agent must store first.
            let (pod, id) = (pod_name(&node, chip), format!("Ascend910-{}", (chip + 1) % CHIPS));
            node.kubelet.record(&pod, node.resource, Vec::new());
            samples.push(calls::allocate(&node, &id, chip).await?);
            node.kubelet.remove(&pod);
            node.kubelet.record(&pod, node.resource, vec![id]);
            sleep(PAUSE).await;
        }
    }
    bench.report.median(&bench.ours, MEDIAN, &samples);
    bench.report.figure(&bench.ours, SLOWEST, samples.quantile(1.0));
    Ok(())
}

fn pod_name(node: &Node, chip: u32) -> String {
    format!("{}-job-{chip}", node.name)
}

fn bound_pod(node: &Node, chip: u32) -> Value {
    let annotations =
        json!({node.resource: format!("Ascend910-{chip}"), "predicate-time": chip.to_string()});
    let container = json!({
        "name": "main", "image": "localhost/busybox:lab", "resources": {"limits": {node.resource: 1}},
    });
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": pod_name(node, chip), "annotations": annotations},
        "spec": {"nodeName": node.name, "schedulerName": "volcano", "containers": [container]},
    })
}
