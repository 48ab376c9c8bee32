//! How evictions show in `status`, on the page, in metrics and in the log.

use super::*;
use crate::history::history_says;

#[tokio::test]
async fn each_eviction_and_each_hold_is_shown_with_its_chip_and_code() {
    let mut cluster = Cluster::with_pods(&["web", "guarded"]).await;
    cluster.api.objects().refusals.insert("guarded", Refusal::Budget("quorum"));
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.raise(1).await;
    cluster.api.has_evicted(&["web"]).await;
    cluster.api.remove_pod(&cluster.node, "web");

    let node = &cluster.node;
    let has_both = |status: &Value| {
        status["evictions"][0]["hold"] == "budget" && status["evictions"][1]["state"] == "evicted"
    };
    let status = node.status_when("a hold and an eviction", has_both).await;
    let shown = ["pod", "uid", "chip", "code"].map(|key| &status["evictions"][1][key]);
    assert_eq!(shown, ["web", "uid-web", "Ascend910-0", FATAL]);

    for text in [node.succeed("status").await, node.get("/").await.1] {
        for line in [
            format!("default/web, on Ascend910-0 ({FATAL}): evicted "),
            format!("Ascend910-1 ({FATAL}): not evicted yet: the PodDisruptionBudget quorum"),
        ] {
            assert!(text.contains(&line), "{text}");
        }
        assert!(!text.contains("move it yourself"), "{text}");
    }

    history_says(node, "0", "evicted (for the fault of Ascend910-0); pod default/web").await;
    history_says(node, "1", "blocked: the PodDisruptionBudget quorum").await;

    let page = node.metrics().await;
    for (name, chip, label) in [
        ("npu_agent_evictions_total", "Ascend910-0", ("outcome", "evicted")),
        ("npu_agent_evictions_total", "Ascend910-1", ("outcome", "held")),
        ("npu_agent_evictions_held", "Ascend910-1", ("hold", "budget")),
    ] {
        let series = page.find(name, &[("chip", chip), ("code", FATAL), label]);
        assert_eq!(series.map(|series| series.value), Some(1.0), "{name} {label:?}");
    }

    for message in ["pod evicted", "eviction held back"] {
        let is_logged = |line: &str| line.contains(message) && line.contains(FATAL);
        eventually(message, async || node.log().lines().any(is_logged).then_some(())).await;
    }
}
