//! `why`, case by case, against a loopback API server that holds fixed objects.

mod bound;
mod claims;
mod cluster;
mod eviction;
mod pending;

use cluster::{Cluster, node, pod};
use serde_json::json;

#[tokio::test]
async fn mistakes_and_a_deleted_pod_are_explained() {
    let cluster = Cluster::of([]).await;
    for (line, words) in [
        ("why job", "no pod job in namespace ml; name another namespace with -n"),
        ("why job -n other", "in namespace other"),
        ("why ../secrets/job", "is not a pod's name"),
    ] {
        let error = cluster.run(line).await.unwrap_err();
        assert!(error.contains(words), "{line}: {error}");
    }
    cluster.add(cluster::event("NPUFaulty", "Ascend910-0: lost: it is gone", 1));
    let answer = cluster.why().await;
    answer.has_causes(&["deleted"]).says("NPUFaulty: Ascend910-0: lost");

    cluster.forbid(&["/pods/"]);
    assert!(cluster.run("why pod/job").await.unwrap_err().contains("cannot read pod ml/job"));
}

#[tokio::test]
async fn a_large_cluster_costs_a_bounded_number_of_requests() {
    let mut objects = vec![pod("job", 8, json!({}))];
    for index in 0..1200 {
        let name = format!("node-{index}");
        objects.push(node(&name, json!({})));
        objects.push(cluster::running(&format!("on-{index}"), &name, &[0]));
    }
    // The one node that is worth a look is on the last page.
    objects.push(cluster::with_fault(node("node-last", json!({})), 0));
    objects.push(cluster::running("stuck", "node-last", &[0]));
    let cluster = Cluster::of(objects).await;
    let text = cluster.run("why job").await.unwrap();
    assert!(text.contains("ml/stuck has Ascend910-0"), "{text}");
    assert!(text.contains("The free chips of 1181 more nodes"), "{text}");
    assert_eq!(cluster.requests(), 2 + 3 + 2 * 20);
}
