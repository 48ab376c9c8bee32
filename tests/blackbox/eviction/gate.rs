//! The readiness gate, which needs no setting.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Cluster, FATAL};
use crate::node::*;

const GATE: &str = "npu-agent.io/chips-healthy";
const NO_EVICTION: &str = "--evict-pods=false";

/// The witness does not declare the gate.
async fn with_gates(pods: &[&str]) -> Cluster {
    let cluster = Cluster::with_pods(pods).await;
    for name in pods {
        cluster.api.change_pod("MODIFIED", name, |pod| {
            pod["spec"]["readinessGates"] = json!([{"conditionType": GATE}]);
        });
    }
    cluster
}

impl Cluster {
    async fn gate_is(&self, pod: &str, status: &str) -> Value {
        eventually(&format!("the gate of {pod} to be {status}"), async || {
            let condition = self.api.objects().pods[pod]["status"]["conditions"][0].clone();
            (condition["type"] == GATE && condition["status"] == status).then_some(condition)
        })
        .await
    }

    /// The status in each patch for the pod with this UID.
    fn gate_writes(&self, uid: &str) -> Vec<Value> {
        let written = self.api.objects().written.clone();
        let patches = written.iter().filter(|body| body["metadata"]["uid"] == uid);
        let statuses = patches.map(|patch| patch["status"]["conditions"][0]["status"].clone());
        statuses.filter(Value::is_string).collect()
    }
}

#[tokio::test]
async fn the_gate_follows_the_pods_own_chips_and_a_restart_changes_no_condition() {
    let mut cluster = with_gates(&["faulty", "cordoned", "later"]).await;
    cluster.start(&[NO_EVICTION]).await;
    for pod in ["faulty", "cordoned", "later"] {
        assert_eq!(cluster.gate_is(pod, "True").await["reason"], "ChipsHealthy");
    }
    cluster.node.succeed("cordon 1").await;
    cluster.raise(7).await;
    cluster.raise(0).await;
    let closed = cluster.gate_is("faulty", "False").await;
    assert_eq!(closed["reason"], "ChipFaulty");
    assert!(closed["lastTransitionTime"].is_string());
    let words = format!("Ascend910-0 is faulty ({FATAL}");
    assert!(closed["message"].as_str().unwrap().starts_with(&words), "{closed}");

    cluster.node.stop(Signal::SIGKILL).await;
    cluster.api.objects().written.clear();
    cluster.start(&[NO_EVICTION]).await;
    cluster.raise(2).await;
    cluster.gate_is("later", "False").await;
    cluster.node.polls(5).await;
    for uid in ["uid-faulty", "uid-cordoned", "uid-witness"] {
        assert_eq!(cluster.gate_writes(uid), [""; 0], "{uid}");
    }
    cluster.node.mock("clear 0").await;
    cluster.gate_is("faulty", "True").await;
    assert!(cluster.api.objects().pods["witness"]["status"]["conditions"].is_null());
}

#[tokio::test]
async fn a_lagging_watch_neither_hides_a_change_nor_lets_a_successor_be_touched() {
    let mut cluster = with_gates(&["blip", "web-0"]).await;
    cluster.start(&[NO_EVICTION]).await;
    cluster.gate_is("blip", "True").await;
    let healthy = cluster.gate_is("web-0", "True").await;
    cluster.api.hold_watches_at(Some(cluster.api.version()));

    cluster.raise(0).await;
    cluster.gate_is("blip", "False").await;
    cluster.node.mock("clear 0").await;
    cluster.gate_is("blip", "True").await;

    cluster.api.change_pod("MODIFIED", "web-0", |pod| pod["metadata"]["uid"] = json!("successor"));
    cluster.raise(1).await;
    let was_tried =
        async || cluster.gate_writes("uid-web-0").contains(&json!("False")).then_some(());
    eventually("a write for the earlier pod", was_tried).await;
    assert_eq!(cluster.api.objects().pods["web-0"]["status"]["conditions"][0], healthy);
    assert_eq!(cluster.node.status().await["problems"], json!([]));
}

#[tokio::test]
async fn a_refused_write_names_the_charts_value_and_delays_no_other_pod() {
    let mut cluster = with_gates(&["refused", "web"]).await;
    cluster.api.objects().forbidden.push("/pods/refused/status");
    cluster.start(&[NO_EVICTION]).await;
    cluster.node.problem("readinessGate").await;
    cluster.gate_is("web", "True").await;
    cluster.api.objects().forbidden.clear();
    cluster.gate_is("refused", "True").await;
    cluster.node.status_when("no problem", |status| status["problems"] == json!([])).await;

    cluster.api.change_pod("MODIFIED", "web", |pod| pod["status"]["conditions"] = json!([]));
    cluster.gate_is("web", "True").await;
}
