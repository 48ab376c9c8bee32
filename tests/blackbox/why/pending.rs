//! Pods that have no node.

use serde_json::{Value, json};

use super::cluster::*;
use crate::node::ASCEND910;

fn job(chips: usize, spec: Value) -> Value {
    pod("job", chips, json!({"spec": spec}))
}

fn sound() -> Value {
    node("a", json!({}))
}

fn in_other_namespace(pod: Value) -> Value {
    merged(pod, json!({"metadata": {"namespace": "other"}}))
}

#[tokio::test]
async fn a_request_that_no_node_can_ever_meet() {
    for name in ["huawei.com/ascend910", "nvidia.com/gpu"] {
        let answer = why([job(1, json!({"containers": [asking(name, "1")]})), sound()]).await;
        answer.has_causes(&["unknown-resource"]).says("nodes offer: huawei.com/Ascend910.");
    }
    let sidecar = merged(asking(ASCEND910, "1"), json!({"restartPolicy": "Always"}));
    for (spec, count) in [
        (json!({"containers": [asking(ASCEND910, "1k")]}), 1000),
        (json!({"containers": [asking(ASCEND910, "5"), asking(ASCEND910, "5")]}), 10),
        (json!({"initContainers": [sidecar, asking(ASCEND910, "8")]}), 9),
    ] {
        let answer = why([job(1, spec), sound()]).await;
        answer
            .has_causes(&["too-many-chips"])
            .says(&format!("{count} {ASCEND910}, and the largest node has 8"));
    }
}

#[tokio::test]
async fn a_pod_that_no_scheduler_has_looked_at() {
    let unseen = |spec| pod("job", 1, json!({"spec": spec, "status": {"conditions": []}}));
    let answer = why([unseen(json!({"schedulerName": "vulcano"})), sound()]).await;
    answer.has_causes(&["no-scheduler"]).says("scheduler vulcano has said nothing");
    let answer = why([unseen(json!({"schedulingGates": [{"name": "queue"}]})), sound()]).await;
    answer.has_causes(&["scheduling-gate"]).says("gate queue");
}

#[tokio::test]
async fn each_state_of_a_node_that_keeps_pods_off() {
    let tainted = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
    let with_conditions = |conditions| json!({"status": {"conditions": conditions}});
    for (changes, cause, words) in [
        (tainted("team"), "taint", "tolerations: [{key: team,"),
        (tainted("npu-agent.io/unfit"), "taint", "No chip there is offered"),
        (tainted("node.kubernetes.io/disk-pressure"), "taint", "read `disk`"),
        (json!({"spec": {"unschedulable": true}}), "node-cordoned", "cordoned a"),
        (
            json!({"metadata": {"labels": {"npu-agent.io/paused": "True"}}}),
            "node-paused",
            "maintenance",
        ),
        (
            with_conditions(conditions("True", "Unknown", "Paused", "")),
            "node-paused",
            "maintenance",
        ),
        (
            with_conditions(conditions("Unknown", "True", "AllChipsFit", "")),
            "node-not-ready",
            "kubelet",
        ),
        (json!({"status": {"allocatable": {ASCEND910: "0"}}}), "agent-down", "doctor --node a"),
        (
            json!({"status": {"capacity": {ASCEND910: "0"}, "allocatable": {ASCEND910: "0"}}}),
            "agent-down",
            "not running",
        ),
    ] {
        why([job(1, json!({})), node("a", changes)]).await.has_causes(&[cause]).says(words);
    }
}

#[tokio::test]
async fn tolerations_and_selectors_are_judged_as_the_scheduler_does() {
    let taints = json!([
        {"key": "team", "value": "a", "effect": "NoSchedule"},
        {"key": "soft", "effect": "PreferNoSchedule"},
    ]);
    for (toleration, cause) in [
        (json!({"key": "team", "value": "a"}), "not-the-chips"),
        (json!({"operator": "Exists"}), "not-the-chips"),
        (json!({"key": "team", "value": "b"}), "taint"),
        (json!({"key": "team", "operator": "Exists", "effect": "NoExecute"}), "taint"),
    ] {
        let tainted = node("a", json!({"spec": {"taints": taints}}));
        why([job(1, json!({"tolerations": [toleration]})), tainted]).await.has_causes(&[cause]);
    }

    let answer = why([job(1, json!({"nodeSelector": {"accelerator": "x"}})), sound()]).await;
    answer.has_causes(&["selector"]).says("label accelerator=x").says("`api-server` and `rbac`");
    let term = |operator, value| json!({"matchExpressions": [{"key": "npu-agent.io/healthy", "operator": operator, "values": [value]}]});
    let by_name =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]});
    for (terms, cause) in [
        (json!([term("Gt", "8")]), "selector"),
        (json!([term("NotIn", "8"), term("Lt", "8"), {}]), "selector"),
        (json!([term("In", "7"), term("Gt", "7")]), "not-the-chips"),
        (json!([by_name]), "not-the-chips"),
    ] {
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        why([job(1, json!({"affinity": {"nodeAffinity": required}})), sound()])
            .await
            .has_causes(&[cause]);
    }
}

#[tokio::test]
async fn chips_that_are_taken_or_withheld() {
    let done = merged(running("done", "a", &[4, 5]), json!({"status": {"phase": "Succeeded"}}));
    let answer = why([job(6, json!({})), sound(), running("first", "a", &[0, 1, 2]), done]).await;
    answer.has_causes(&["chips-taken"]).says("at most 5 free on one node: ml/first.");

    let reasons = "Ascend910-1: cordon: fan; call Li; Ascend910-2: separation 80E18402 (ManuallySeparateNPU): 3 times";
    let answer = why([job(8, json!({})), with_unfit(sound(), 6, reasons)]).await;
    answer
        .has_causes(&["chips-withheld"])
        .says("only 6 of its 8")
        .says("Ascend910-1 (cordon: fan; call Li)");
    answer.says("80E18402 means: HBM: 64 rows retired");
}

#[tokio::test]
async fn pods_on_faulty_chips_are_named() {
    let stuck = in_other_namespace(running("stuck", "a", &[0, 1]));
    let objects = [job(5, json!({})), with_fault(sound(), 1), stuck, running("fine", "a", &[2])];
    let answer = why(objects).await;
    answer.has_causes(&["pods-on-faulty-chips", "chips-withheld", "chips-taken"]);
    answer
        .says(&format!("other/stuck has Ascend910-1 ({FAULT})"))
        .says("room for 4. Without those pods it would see room for 6");
    assert_eq!(answer.json["findings"][0]["pods"], json!(["other/stuck"]));

    // A withheld chip counts twice only once its pod has begun to end.
    let cordoned = |allocatable| with_unfit(sound(), allocatable, "Ascend910-0: cordon: fan");
    why([job(8, json!({})), cordoned(8), running("busy", "a", &[0])])
        .await
        .has_causes(&["chips-taken"]);
    let ending = merged(
        running("busy", "a", &[0]),
        json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
    );
    why([job(7, json!({})), cordoned(7), ending])
        .await
        .says("ml/busy, which is being deleted, has");

    // The vendor's plugin sets no condition.
    let vendors = node(
        "a",
        json!({"status": {"allocatable": {ASCEND910: "7"}, "conditions": [{"type": "Ready", "status": "True"}]}}),
    );
    let faults = json!([{"npu_name": "Ascend910-0", "fault_code": "80E18402", "fault_level": "SeparateNPU"}]);
    let lists = json!({"huawei.com/Ascend910-Unhealthy": "Ascend910-0", "huawei.com/Ascend910-Fault": faults.to_string()});
    let answer =
        why([job(7, json!({})), vendors, device_info("a", lists), running("stuck", "a", &[0])])
            .await;
    answer.says("ml/stuck has Ascend910-0 (fault 80E18402 (SeparateNPU) [80E18402 means: HBM");
}

#[tokio::test]
async fn volcano_finds_no_node_though_chips_are_free() {
    let annotations = json!({"scheduling.k8s.io/group-name": "group"});
    let job = || {
        merged(
            job(4, json!({"schedulerName": "volcano"})),
            json!({"metadata": {"annotations": annotations}}),
        )
    };
    why([job(), sound()]).await.has_causes(&["volcano-no-device-info"]).says("`rbac`");

    let scattered =
        node("a", json!({"metadata": {"labels": {"npu-agent.io/largest-free-group": "3"}}}));
    why([job(), scattered, device_info("a", json!({}))]).await.has_causes(&["volcano-no-group"]);

    let group = json!({"kind": "PodGroup", "metadata": {"name": "group", "namespace": "ml"},
        "status": {"conditions": [{"type": "Unschedulable", "status": "True", "message": "queue is full"}]}});
    let answer = why([job(), sound(), device_info("a", json!({})), group]).await;
    answer.has_causes(&["volcano-refuses"]).says("Of its group: queue is full");
}

#[tokio::test]
async fn a_user_with_few_rights_is_told_what_was_not_checked() {
    let stuck = in_other_namespace(running("stuck", "a", &[0]));
    let cluster = Cluster::of([job(7, json!({})), with_fault(sound(), 0), stuck]).await;
    cluster.forbid(&["v1/pods", "/kube-system/"]);
    let answer = cluster.why().await;
    answer
        .has_causes(&["chips-withheld", "chips-unavailable"])
        .says("Other namespaces' pods, which may hold the chips: you may not");

    cluster.confine_to_namespace();
    cluster.why().await.has_causes(&["chips-unavailable"]).says("Not checked:\n  The nodes,");

    let said = "1 node(s) had untolerated taint {a: b}, 1 node(s) didn't match Pod's node affinity/selector.";
    let status =
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": said}]});
    let spec = json!({"containers": [asking("huawei.com/ascend310p", "1")]});
    let cluster = Cluster::of([pod("job", 1, json!({"spec": spec, "status": status}))]).await;
    cluster.confine_to_namespace();
    let answer = cluster.why().await;
    answer
        .has_causes(&["unknown-resource", "taint", "selector"])
        .says("again with huawei.com/Ascend310P.");
}
