//! What has gone wrong in other systems that evict. See `docs/development/failures.md`.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{Cluster, FATAL};
use crate::api_server::pods::Refusal;
use crate::node::*;

const PAUSED: &str = "npu-agent.io/paused";
/// A fault that has cleared stays in the verdict for the rest of the test.
const SLOW_RECOVERY: &str = "--recovery-delay=10m";

#[tokio::test]
async fn e1_a_hung_chip_a_cordon_and_a_lost_library_evict_nothing() {
    let mut cluster = Cluster::with_pods(&["hung", "cordoned"]).await;
    cluster.node.remove_tool();
    cluster.start(&[QUICK_TIMEOUT]).await;
    let node = &cluster.node;
    node.succeed("cordon 1").await;
    node.mock("hang 0").await;
    node.reasons(0, &["no-answer"]).await;
    cluster.evicts_only_the_witness().await;

    fs::remove_file(node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so")).unwrap();
    for probe in node.probes() {
        // The agent may have replaced it already, for its hung call.
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(probe as i32), Signal::SIGKILL);
    }
    node.reasons(2, &["no-answer"]).await;
    node.machine.install_library(&mock_library()).unwrap();
    node.reasons(2, &[]).await;
    assert!(cluster.requests_for("hung").is_empty() && cluster.requests_for("cordoned").is_empty());
}

#[tokio::test]
async fn e3_faults_that_take_turns_do_not_start_the_delay_again() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.start(&["--evict-delay=1500ms"]).await;
    let codes = [FATAL, "80E18000"];
    cluster.node.mock(&format!("raise 0 {}", codes[1])).await;
    eventually("the eviction", async || {
        for (ending, beginning) in [(codes[1], codes[0]), (codes[0], codes[1])] {
            cluster.node.mock(&format!("raise 0 {beginning}")).await;
            cluster.node.mock(&format!("clear 0 {ending}")).await;
            cluster.node.polls(6).await;
        }
        (cluster.api.objects().evicted == ["web"]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn e4_faults_that_cleared_during_a_pause_evict_nothing_after_it() {
    let mut cluster = Cluster::with_pods(&["before", "during"]).await;
    cluster.api.objects().refusals.insert("before", Refusal::Budget("web"));
    cluster.start(&[SLOW_RECOVERY]).await;
    cluster.raise(0).await;
    cluster.has_asked("before", 1).await;
    cluster.node.succeed("pause").await;
    cluster.api.objects().refusals.clear();
    cluster.raise(1).await;
    cluster.node.mock("clear 0").await;
    cluster.node.mock("clear 1").await;
    cluster.node.succeed("resume").await;
    cluster.told("before", "NPUEvictionHeld", "(cleared)").await;
    cluster.evicts_only_the_witness().await;
}

#[tokio::test]
async fn e5_a_fault_that_cleared_while_the_agent_was_stopped_evicts_nothing() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.start(&["--evict-delay=10m"]).await;
    cluster.raise(0).await;
    cluster.node.reasons(0, &["fault"]).await;
    cluster.node.stop(Signal::SIGTERM).await;
    cluster.node.mock("clear 0").await;
    cluster.start(&[SLOW_RECOVERY]).await;
    cluster.told("web", "NPUEvictionHeld", "(cleared)").await;
    cluster.evicts_only_the_witness().await;
    assert!(cluster.requests_for("web").is_empty());
}

#[tokio::test]
async fn e6_a_pod_that_is_created_again_between_retries_survives_and_the_retries_end() {
    let mut cluster = Cluster::with_pods(&["web-0"]).await;
    cluster.api.objects().refusals.insert("web-0", Refusal::Budget("web"));
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.has_asked("web-0", 1).await;

    // Neither the watch nor kubelet's listing shows the new pod.
    cluster.api.hold_watches_at(Some(cluster.api.version()));
    cluster.api.change_pod("MODIFIED", "web-0", |pod| pod["metadata"]["uid"] = json!("successor"));
    let refused = {
        let mut objects = cluster.api.objects();
        objects.refusals.clear();
        objects.evictions.len()
    };
    cluster.has_asked("web-0", refused + 1).await;
    cluster.node.kubelet.remove("web-0");
    cluster.node.kubelet.record("web-0", ASCEND910, vec!["Ascend910-1".to_owned()]);
    cluster.api.hold_watches_at(None);
    cluster.evicts_only_the_witness().await;
    assert_eq!(cluster.requests_for("web-0").len(), refused + 1);
}

#[tokio::test]
async fn e7_a_budget_is_named_and_waited_for_and_is_no_problem_of_the_agents() {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.api.objects().refusals.insert("web", Refusal::Budget("keep-two"));
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.told("web", "NPUEvictionHeld", "the PodDisruptionBudget keep-two").await;
    cluster.has_asked("web", 3).await;
    let status = cluster.node.status().await;
    assert!(status.to_string().contains("keep-two"), "{status}");
    assert_eq!(status["problems"], json!([]));
    // No other way to end the pod has been tried.
    let requests = cluster.api.objects().requests.clone();
    let mut about_it = requests.iter().filter(|request| request.contains("/pods/web"));
    assert!(about_it.all(|request| request.contains("/eviction") || request.ends_with("/web?")));
    assert!(cluster.api.objects().pods["web"]["metadata"]["deletionTimestamp"].is_null());

    cluster.api.objects().refusals.clear();
    cluster.api.has_evicted(&["web"]).await;
}

#[tokio::test]
async fn e10_retries_make_no_further_events() {
    let pods = ["one", "other"];
    let mut cluster = Cluster::with_pods(&pods).await;
    cluster.api.objects().refusals.extend(pods.map(|pod| (pod, Refusal::Budget("web"))));
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.raise(1).await;
    for pod in pods {
        cluster.has_asked(pod, 5).await;
    }
    cluster.api.objects().refusals.clear();
    for pod in pods {
        // Pods' Events are created in their order, so this one is the last.
        cluster.told(pod, "NPUEvicted", FATAL).await;
        let count = |reason| cluster.events(pod, reason).len();
        assert_eq!(["NPUFaulty", "NPUEvictionHeld", "NPUEvicted"].map(count), [1, 1, 1]);
    }
}

/// An agent whose eviction of `web` waits only for a budget.
async fn about_to_evict() -> Cluster {
    let mut cluster = Cluster::with_pods(&["web"]).await;
    cluster.api.set_allocatable(ASCEND910, "7");
    cluster.api.objects().refusals.insert("web", Refusal::Budget("web"));
    cluster.start(&[]).await;
    cluster.raise(0).await;
    cluster.has_asked("web", 1).await;
    cluster
}

#[tokio::test]
async fn e11_a_pod_stays_for_an_annotation_that_the_watch_has_not_shown() {
    let cluster = about_to_evict().await;
    cluster.api.hold_watches_at(Some(cluster.api.version()));
    cluster.api.change_pod("MODIFIED", "web", |pod| {
        pod["metadata"]["annotations"]["npu-agent.io/evict"] = json!("false");
    });
    cluster.api.objects().refusals.clear();
    cluster.told("web", "NPUEvictionHeld", "the pod has just been changed").await;
    cluster.api.hold_watches_at(None);
    cluster.told("web", "NPUEvictionHeld", "(opted-out)").await;
    cluster.evicts_only_the_witness().await;
}

#[tokio::test]
async fn e11_a_pod_stays_for_a_pause_that_the_watch_has_not_shown() {
    let cluster = about_to_evict().await;
    cluster.api.hold_node_watches();
    // The answer to one of the agent's own patches would show the label too.
    cluster.api.objects().forbidden.push("/nodes/node");
    let pause = |value: &str| {
        cluster.api.change_node(|node| node["metadata"]["labels"][PAUSED] = json!(value));
    };
    pause("true");
    cluster.api.objects().refusals.clear();
    cluster.told("web", "NPUEvictionHeld", "the node has just been paused").await;
    assert!(cluster.api.objects().evicted.is_empty());
    pause("false");
    cluster.api.has_evicted(&["web"]).await;
}
