//! The states of nodes and agents, the vendor's plugin, the filters, and missing rights.

use std::time::{SystemTime, UNIX_EPOCH};

use super::*;

fn two_hours_ago() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - 2 * 3600
}

/// A node with 8 chips under the agent, of which the first is faulty if `faulty` says so.
fn agent_node(name: &str, faulty: bool) -> Value {
    let fit = 8 - usize::from(faulty);
    let resource = json!({"name": ASCEND910, "model": "910B3", "chips": 8, "fit": fit, "free": 2, "whole": true});
    let mut summary =
        json!({"version": 1, "mindcluster": true, "driver": "25.2.0", "resources": [resource]});
    if faulty {
        summary["faulty"] = json!(["Ascend910-0"]);
        summary["reasons"] = json!([{
            "chips": ["Ascend910-0"], "kind": "fault", "code": "80E18402", "level": "SeparateNPU",
            "meaning": "HBM: 64 rows retired", "since": two_hours_ago(),
        }]);
    }
    let mut node = ready_node(name);
    node["metadata"]["labels"] =
        json!({"accelerator": "huawei-Ascend910", "npu-agent.io/healthy": fit.to_string()});
    node["metadata"]["annotations"] =
        json!({SUMMARY: summary.to_string(), "npu-agent.io/managed": r#"{"summary": true}"#});
    node["status"]["capacity"] = json!({ASCEND910: "8"});
    node["status"]["allocatable"] = json!({ASCEND910: fit.to_string()});
    node
}

impl Cluster {
    /// Adds a node and its agent's pod, and returns them to be changed.
    fn add(&mut self, name: &str, faulty: bool) -> (&mut Value, &mut Value) {
        (self.nodes.push_mut(agent_node(name, faulty)), self.pods.push_mut(agent_pod(name)))
    }

    /// Adds a node whose agent's pod has this status, and has left kubelet with nothing to offer.
    fn add_dead(&mut self, name: &str, status: Value) {
        let (node, pod) = self.add(name, false);
        node["status"]["allocatable"][ASCEND910] = json!("0");
        pod["status"] = status;
    }

    fn add_vendors(&mut self, node: Value, lists: Value) {
        let name = node["metadata"]["name"].as_str().unwrap();
        let report = json!({"DeviceInfo": {"DeviceList": lists, "UpdateTime": 1}});
        let labels = json!({"mx-consumer-cim": "true"});
        self.config_maps.push(json!({
            "metadata": {"name": format!("mindx-dl-deviceinfo-{name}"), "labels": labels},
            "data": {"DeviceInfoCfg": report.to_string()},
        }));
        let pod = self.pods.push_mut(agent_pod(name));
        pod["metadata"]["labels"] = json!({"name": "ascend-device-plugin-ds"});
        self.nodes.push(node);
    }

    async fn names(&self, flags: &str) -> Vec<Value> {
        let document = self.json(flags).await;
        document["nodes"].as_array().unwrap().iter().map(|row| row["node"].clone()).collect()
    }

    async fn has_rows(&self, rows: Value) {
        let document = self.json("").await;
        assert!(has(&document["nodes"], &rows), "{document:#}");
    }
}

fn crash_loop() -> Value {
    let container = json!({
        "restartCount": 7,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}},
    });
    json!({"phase": "Running", "containerStatuses": [container]})
}

#[tokio::test]
async fn a_dead_node_or_agent_says_why_and_its_last_report_does_not_count() {
    let mut cluster = Cluster::default();
    cluster.add("well", false);
    cluster.add("sick", true);
    cluster.add("drained", false).0["spec"] = json!({"unschedulable": true});
    let since = k8s_openapi::jiff::Timestamp::from_second(two_hours_ago() as i64).unwrap();
    cluster.add("lost", true).0["status"]["conditions"] =
        json!([{"type": "Ready", "status": "Unknown", "lastTransitionTime": since.to_string()}]);
    cluster.add_dead("crashing", crash_loop());
    cluster.add_dead("unready", json!({"phase": "Running"}));
    let pulling =
        json!({"state": {"waiting": {"reason": "ErrImagePull", "message": "no such tag"}}});
    cluster.add_dead("pulling", json!({"phase": "Pending", "containerStatuses": [pulling]}));
    cluster.add_dead("bare", json!({}));
    // A pod that only has the agent's labels is not the agent.
    cluster.pods.last_mut().unwrap()["spec"]["volumes"] = json!([]);
    // The agent runs on nodes without chips too, and those matter only if it fails there.
    cluster.nodes.extend(["cpu", "new"].map(ready_node));
    cluster.pods.push(agent_pod("cpu"));
    cluster.pods.push_mut(agent_pod("new"))["status"] = crash_loop();
    // A second release's pod waits for the first one's.
    cluster.pods.push_mut(agent_pod("well"))["status"] = json!({"phase": "Running"});

    let expected = "\
23 of 64 chips fit on 9 nodes, 4 free, 40 unknown; 8 nodes need attention

NODE      STATE     AGENT      DRIVER  FAULTY  RESET  MODEL  FIT  FREE
lost      NotReady  Unknown    25.2.0  ?       ?      910B3  ?/8  ?
bare      Ready     NoPod      25.2.0  ?       ?      910B3  ?/8  ?
crashing  Ready     CrashLoop  25.2.0  ?       ?      910B3  ?/8  ?
pulling   Ready     NotReady   25.2.0  ?       ?      910B3  ?/8  ?
unready   Ready     NotReady   25.2.0  ?       ?      910B3  ?/8  ?
new       Ready     CrashLoop  -       ?       ?      -      ?    ?
sick      Ready     Running    25.2.0  1       -      910B3  7/8  2
drained   Cordoned  Running    25.2.0  -       -      910B3  8/8  2
well      Ready     Running    25.2.0  -       -      910B3  8/8  2

lost:
  The node has not been ready for 2h
  Last reported, and perhaps no longer so:
    Ascend910-0: fault 80E18402 (SeparateNPU) for 2h: HBM: 64 rows retired

bare:
  NoPod: no agent or device plugin has a pod here

crashing:
  CrashLoop: pod kube-system/agent-crashing keeps exiting (restarts: 7), last with code 137
      (OOMKilled)

pulling:
  NotReady: pod kube-system/agent-pulling is waiting (ErrImagePull): no such tag

unready:
  NotReady: pod kube-system/agent-unready is not ready; `npu-agent doctor` in it says why

new:
  CrashLoop: pod kube-system/agent-new keeps exiting (restarts: 7), last with code 137 (OOMKilled)

sick:
  Ascend910-0: fault 80E18402 (SeparateNPU) for 2h: HBM: 64 rows retired

drained:
  The node is cordoned, and takes no new pods
";
    assert_eq!(cluster.text("").await, expected);
    let lost = cluster.json("").await["nodes"][0].take();
    assert!(has(&lost, &json!({"current": false, "chips": 8, "fit": 0, "free": 0})), "{lost}");
}

#[tokio::test]
async fn kubelet_is_believed_over_a_summary_that_is_out_of_date() {
    let mut cluster = Cluster::default();
    cluster.add("cut-off", false).0["status"]["allocatable"][ASCEND910] = json!("1");
    cluster.add("deaf", false).0["metadata"]["labels"]["npu-agent.io/paused"] = json!("true");
    let kubelet = "Kubelet offers 1 of huawei.com/Ascend910, and the agent last reported 8 fit";
    let label = "The node has the label npu-agent.io/paused, and has not paused";
    let rows = json!([{"fit": 1, "free": 1, "notes": [kubelet]}, {"fit": 8, "notes": [label]}]);
    cluster.has_rows(rows).await;
}

#[tokio::test]
async fn nodes_are_selected_by_label_and_by_trouble() {
    let mut cluster = Cluster::default();
    for (name, faulty, pool) in [("a", false, "x"), ("b", true, "x"), ("c", true, "y")] {
        cluster.add(name, faulty).0["metadata"]["labels"]["pool"] = json!(pool);
    }
    assert_eq!(cluster.names("-l pool=x").await, ["b", "a"]);
    assert_eq!(cluster.names("--trouble").await, ["b", "c"]);
    assert_eq!(cluster.names("--trouble --selector pool=x").await, ["b"]);
    assert!(cluster.text("--trouble").await.starts_with("22 of 24 chips fit on 3 nodes"));
    assert_eq!(cluster.text("-l pool=z").await, "0 of 0 chips fit on 0 nodes, 0 free\n");
}

#[tokio::test]
async fn the_vendors_plugin_is_believed_over_what_an_agent_left() {
    let mut node = agent_node("back", true);
    node["metadata"]["labels"]["huawei.com/driver.version"] = json!("24.1.0");
    let details = json!({"fault_time": two_hours_ago() * 1000, "fault_level": "RestartNPU"});
    let fault = json!({
        "npu_name": "Ascend910-5", "fault_code": "80E18000", "fault_level": "RestartNPU",
        "fault_time_and_level_map": {"80E18000": details},
    });
    let lists = json!({
        ASCEND910: "Ascend910-0,Ascend910-1,Ascend910-2",
        "huawei.com/Ascend910-Unhealthy": "Ascend910-5",
        "huawei.com/Ascend910-Fault": json!([fault]).to_string(),
    });
    let mut cluster = Cluster::default();
    cluster.add_vendors(node, lists);
    let annotations = json!({"huawei.com/AscendReal": "Ascend910-4,Ascend910-5"});
    let metadata = json!({"namespace": "team", "name": "job", "annotations": annotations});
    cluster.pods.push(json!({"metadata": metadata, "spec": {"nodeName": "back"}}));

    let text = words(&cluster.text("").await);
    let expected = "back Ready Vendor 24.1.0 1 1 Ascend910 7/8 3 back: Ascend910-5: fault 80E18000 \
        (RestartNPU) for 2h: HBM controller: internal failure; used by team/job \
        Waiting for a reset: Ascend910-5";
    assert!(text.ends_with(expected), "{text}");
}

#[tokio::test]
async fn the_vendors_shares_vnpus_and_cores_are_counted_as_chips() {
    let vendors_node = |name: &str, ids: Value| {
        let mut node = ready_node(name);
        node["metadata"]["labels"] = json!({"servertype": "Ascend310P-8"});
        node["status"]["capacity"] = ids.clone();
        node["status"]["allocatable"] = ids;
        node
    };
    let shares = |chip| Vec::from_iter((0..100).map(|share| format!("Ascend310P-{chip}-{share}")));
    let (whole, unhealthy) = ("huawei.com/Ascend310P", "huawei.com/Ascend310P-Unhealthy");
    let vnpus = "huawei.com/Ascend310P-2c";
    let mut cluster = Cluster::default();
    cluster.add_vendors(
        vendors_node("shares", json!({whole: "1k"})),
        json!({whole: shares(0).join(","), unhealthy: shares(1).join(",")}),
    );
    cluster.add_vendors(vendors_node("cores", json!({"huawei.com/npu-core": "32"})), json!({}));
    cluster.add_vendors(
        vendors_node("vnpus", json!({whole: "3", vnpus: "2"})),
        json!({vnpus: "Ascend310P-2c-100-0,Ascend310P-2c-101-0"}),
    );
    // As an early release of the plugin writes it.
    cluster.config_maps[0]["metadata"]["labels"] = json!({});
    cluster
        .has_rows(json!([
            {"node": "shares", "chips": 10, "fit": 9, "faulty": ["Ascend310P-1"], "free": null},
            {"node": "cores", "chips": 4, "fit": 4},
            {"node": "vnpus", "chips": 4, "fit": 4},
        ]))
        .await;
}

#[tokio::test]
async fn only_nodes_must_be_readable_and_the_rest_is_named_if_not() {
    let mut cluster = Cluster::default();
    cluster.add("sick", true);
    cluster.add_dead("dead", crash_loop());
    cluster.forbidden = vec!["/v1/pods"];
    cluster.has_rows(json!([{"agent": {"state": "CrashLoop"}}, {"fit": 7}])).await;

    cluster.forbidden = vec!["/pods", "/configmaps"];
    let sick = json!({"agent": {"state": "Running"}, "fit": 7, "faulty": ["Ascend910-0"]});
    cluster.has_rows(json!([{"agent": {"state": "Unknown"}, "current": false}, sick])).await;
    let text = words(&cluster.text("").await);
    assert!(text.contains("Cannot list all pods"), "{text}");
    assert!(text.contains("Cannot list ConfigMaps in kube-system"), "{text}");
    assert_eq!(text.matches("no such right").count(), 2, "{text}");

    cluster.forbidden = vec!["/nodes"];
    let refusal = cluster.output("").await;
    assert!(!refusal.status.success());
    let message = crate::node::text(&refusal.stderr);
    assert!(
        message.contains("cannot list nodes") && message.contains("no such right"),
        "{message}"
    );
}

#[tokio::test]
async fn a_damaged_summary_is_ignored_and_a_hostile_one_is_contained() {
    let counts = json!([{"chips": u64::MAX, "fit": u64::MAX}, {"chips": 1, "fit": 5, "free": 9}]);
    let reason = json!({"chips": ["\u{1b}[2J"], "meaning": "a\nb ".repeat(200), "since": u64::MAX});
    let hostile = json!({"version": 1, "driver": "\u{1b}".repeat(99), "resources": counts, "reasons": [reason]});
    let mut cluster = Cluster::default();
    for (name, summary) in [
        ("hostile", hostile.to_string()),
        ("broken", "{".to_owned()),
        ("huge", json!({"version": 1, "driver": "x".repeat(5000)}).to_string()),
        ("newer", json!({"version": 2}).to_string()),
    ] {
        cluster.add(name, false).0["metadata"]["annotations"][SUMMARY] = json!(summary);
    }
    let inferred = json!({"chips": 8, "fit": 8});
    cluster.has_rows(json!([{"chips": 4097, "fit": 4097}, inferred, inferred, inferred])).await;
    for line in cluster.text("").await.lines() {
        assert!(line.chars().count() <= 100 && !line.contains(char::is_control), "{line:?}");
    }
}
