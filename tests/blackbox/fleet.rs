//! `npu-agent fleet`, on the objects that the real agent writes and on those of other programs.

mod cluster;
mod modes;
mod states;

use serde_json::{Value, json};

use self::cluster::{Cluster, agent_pod, ready_node};
use crate::api_server::ApiServer;
use crate::node::*;

const SUMMARY: &str = "npu-agent.io/summary";

/// A running agent, and the API server that it writes to.
struct Served {
    node: Node,
    api: ApiServer,
}

impl Served {
    async fn start(mut node: Node, flags: &[&str]) -> Self {
        let api = ApiServer::serve(&node).await;
        node.start(&[&["--node-name=node"], flags].concat());
        Self { node, api }
    }

    /// The objects as the agent's writes and kubelet's lists have left them, with a ready pod.
    fn cluster(&self) -> Cluster {
        let mut object = ready_node("node");
        let mut config_maps = Vec::new();
        for written in &self.api.objects().written {
            if written["data"]["DeviceInfoCfg"].is_string() {
                config_maps = vec![written.clone()];
            } else if written["status"]["conditions"][0]["type"] == "NPUHealthy" {
                object["status"]["conditions"] =
                    json!([object["status"]["conditions"][0], written["status"]["conditions"][0]]);
            } else if written["metadata"]["annotations"][SUMMARY].is_string() {
                // This server forgets each patch, so the last one has everything.
                for section in ["labels", "annotations"] {
                    let mut entries =
                        written["metadata"][section].as_object().cloned().unwrap_or_default();
                    entries.retain(|_, value| value.is_string());
                    object["metadata"][section] = entries.into();
                }
            }
        }
        let view = self.node.kubelet.view();
        let view = view.borrow();
        for (resource, plugin) in &view.plugins {
            object["status"]["capacity"][resource] = json!(plugin.devices.len().to_string());
            object["status"]["allocatable"][resource] =
                json!(view.allocatable(resource).len().to_string());
        }
        let pods = vec![agent_pod("node")];
        Cluster { nodes: vec![object], pods, config_maps, ..Cluster::default() }
    }

    /// Waits until the node's row has these values.
    async fn shows(&self, expected: Value) -> Cluster {
        self.shows_after(|_| {}, expected).await
    }

    /// The same for an agent from before the summary, which writes all the other objects alike.
    async fn released_shows(&self, expected: Value) -> Cluster {
        let as_released = |cluster: &mut Cluster| {
            // After a rollback the newer agent's summary is still there.
            let stale = json!({"version": 1, "resources": [{"chips": 99, "fit": 99}]});
            let annotations = &mut cluster.nodes[0]["metadata"]["annotations"];
            annotations[SUMMARY] = json!(stale.to_string());
            annotations["npu-agent.io/managed"] = json!("{}");
            cluster.pods[0]["metadata"]["labels"] = json!({"app.kubernetes.io/name": "npu-agent"});
        };
        self.shows_after(as_released, expected).await
    }

    async fn shows_after(&self, edit: impl Fn(&mut Cluster), expected: Value) -> Cluster {
        eventually(&expected.to_string(), async || {
            let mut cluster = self.cluster();
            edit(&mut cluster);
            let row = cluster.json("").await["nodes"][0].take();
            let matches = has(&row, &expected);
            if !matches {
                eprintln!("not yet: {row}");
            }
            matches.then_some(cluster)
        })
        .await
    }
}

/// Whether `actual` is `expected`, apart from further keys of objects.
fn has(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (_, Value::Object(entries)) => entries.iter().all(|(key, value)| has(&actual[key], value)),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(actual, expected)| has(actual, expected))
        }
        _ => actual == expected,
    }
}

/// The text with every run of white space as one space.
fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[tokio::test]
async fn a_fault_has_its_meaning_age_and_pod_with_or_without_mindcluster() {
    for mindcluster in ["--mindcluster=true", "--mindcluster=false"] {
        let served = Served::start(Node::new(SERVER), &[mindcluster]).await;
        served.node.unhealthy(&[]).await;
        assert_eq!(served.node.admit("job", 2).await, [0, 1]);
        served.node.mock("raise 1 80E18402").await;
        served.node.mock("raise 4 80E18000").await;
        served.node.succeed("cordon 6 --note fan").await;
        let mut expected = json!({
            "chips": 8, "fit": 5, "current": true, "trouble": true, "model": "910B3",
            "faulty": ["Ascend910-1", "Ascend910-4"], "held": ["Ascend910-6"],
            "awaiting_reset": ["Ascend910-4"],
            "faults": [
                {"chip": "Ascend910-1", "codes": ["80E18402"], "level": "SeparateNPU"},
                {"chip": "Ascend910-4", "codes": ["80E18000"], "level": "RestartNPU"},
            ],
            "reasons": [
                {"meaning": "HBM: 64 rows retired"},
                {"meaning": "HBM controller: internal failure"},
                {"kind": "cordon", "meaning": "fan"},
            ],
        });
        served.released_shows(expected.clone()).await;
        expected["free"] = json!(4);
        expected["pods"] = json!({"Ascend910-1": ["default/job"]});
        let cluster = served.shows(expected).await;

        let text = words(&cluster.text("").await);
        let driver = served.node.status().await["driver_version"].take();
        let row = format!("node Ready Running {} 2 1 910B3 5/8 4", driver.as_str().unwrap());
        for part in [
            "5 of 8 chips fit on 1 node, 4 free; 1 node needs attention",
            &row,
            "Ascend910-1: fault 80E18402 (SeparateNPU) for ",
            "s: HBM: 64 rows retired; used by default/job",
            "Waiting for a reset: Ascend910-4",
        ] {
            assert!(text.contains(part), "{part}: {text}");
        }
        let summary = cluster.nodes[0]["metadata"]["annotations"][SUMMARY].to_string();
        assert_eq!(summary.matches("default/job").count(), 1, "only a troubled chip names its pod");
    }
}

#[tokio::test]
async fn a_chip_that_waits_for_a_reset_says_what_it_waits_for() {
    let served = Served::start(Node::new(SERVER), &["--hot-reset"]).await;
    served.node.unhealthy(&[]).await;
    served.node.admit("job", 1).await;
    served.node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    served.node.mock("raise 0 80E18000").await;
    let why = "its reset group is not idle: Ascend910-0 is held by pod default/job";
    let reasons = json!([{"kind": "fault"}, {"kind": "unrepaired", "meaning": why}]);
    served.shows(json!({"awaiting_reset": ["Ascend910-0"], "reasons": reasons})).await;
}

#[tokio::test]
async fn neither_time_nor_a_harmless_code_changes_the_summary() {
    let served = Served::start(Node::new(SERVER), &[]).await;
    served.node.unhealthy(&[]).await;
    served.node.mock("raise 1 80E18402").await;
    served.shows(json!({"fit": 7, "faulty": ["Ascend910-1"]})).await;
    let before = served.api.objects().written.len();
    served.node.blip(2, "80818200").await;
    served.node.mock("raise 3 80818200").await;
    let faults =
        json!([{"chip": "Ascend910-1"}, {"chip": "Ascend910-3", "level": "NotHandleFault"}]);
    served.shows(json!({"fit": 7, "faults": faults})).await;
    served.node.polls(25).await;

    let written = &served.api.objects().written[before..];
    let summaries =
        written.iter().filter_map(|patch| patch["metadata"]["annotations"].get(SUMMARY));
    let mut summaries = Vec::from_iter(summaries);
    assert!(summaries.len() > 1, "the server forgets each patch, so it is sent again");
    summaries.dedup();
    assert_eq!(summaries.len(), 1, "{summaries:#?}");
}

#[tokio::test]
async fn a_driver_that_has_never_loaded_is_named() {
    let node = Node::new(SERVER);
    let library = node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so");
    std::fs::write(library, "x".repeat(4096)).unwrap();
    let served = Served::start(node, &[]).await;
    let not_ready = |cluster: &mut Cluster| cluster.pods[0]["status"] = json!({"phase": "Running"});
    let expected = json!({"agent": {"state": "NoDriver"}, "fit": 0, "trouble": true});
    let text = words(&served.shows_after(not_ready, expected).await.text("").await);
    assert!(text.contains("the driver does not load: "), "{text}");
    assert!(text.contains("libdcmi.so"), "{text}");
}

#[tokio::test]
async fn a_paused_node_says_so_once() {
    let served = Served::start(Node::new(SERVER), &[]).await;
    served.node.unhealthy(&[]).await;
    served.node.succeed("pause").await;
    let expected = json!({"agent": {"state": "Paused"}, "chips": 8, "fit": 0, "current": true});
    let text = served.shows(expected).await.text("").await;
    assert!(text.ends_with("node:\n  Paused: the node is paused for maintenance\n"), "{text}");
}
