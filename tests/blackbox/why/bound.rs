//! Pods that have a node.

use serde_json::{Value, json};

use super::cluster::*;

fn job(changes: Value) -> Value {
    merged(running("job", "a", &[0, 1]), changes)
}

fn sound() -> Value {
    node("a", json!({}))
}

fn in_state(phase: &str, state: Value) -> Value {
    job(
        json!({"status": {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}}),
    )
}

fn on_node(event: Value) -> Value {
    let about = json!({"kind": "Node", "name": "a", "uid": "a"});
    merged(event, json!({"metadata": {"namespace": "default"}, "involvedObject": about}))
}

#[tokio::test]
async fn a_pod_with_nothing_wrong() {
    let log = "step-8020 loss -8020.5\n/data: Permission denied";
    let earlier_pods = merged(
        event("NPUFaulty", "Ascend910-7: lost: gone", 1),
        json!({"involvedObject": {"uid": "earlier"}}),
    );
    let answer = why([job(json!({"log": log})), with_fault(sound(), 7), earlier_pods]).await;
    let expected = "Pod ml/job is Running on node a. It was given Ascend910-0, Ascend910-1.\n\nNothing is wrong with its chips.\n";
    assert_eq!(answer.has_causes(&[]).text, expected);

    let no_chips = job(json!({"spec": {"containers": [{"name": "main"}]}}));
    why([no_chips, sound()]).await.has_causes(&["no-chips-requested"]);
    let unrecorded = job(json!({"metadata": {"annotations": null}}));
    why([unrecorded, sound()]).await.says("in what could be checked").says("`pod-resources`");
    let not_root = job(json!({"spec": {"securityContext": {"runAsUser": 1000}}}));
    why([not_root, sound()]).await.has_causes(&[]).says("Whether user 1000 may open");
}

#[tokio::test]
async fn each_refusal_by_kubelet() {
    let unexpected = "UnexpectedAdmissionError";
    for (reason, message, cause, words) in [
        (unexpected, "no healthy devices present", "admission-no-healthy-chips", "after a reboot"),
        (
            unexpected,
            "requested number of devices unavailable",
            "admission-no-healthy-chips",
            "upgrade",
        ),
        ("OutOfhuawei.com/Ascend910", "not enough", "admission-no-healthy-chips", "too few chips"),
        (unexpected, "Ascend910-3 is unfit: fan", "admission-chip-unfit", "is unfit: fan"),
        (unexpected, "not get valid pod: unseen", "admission-volcano", "schedulerName: volcano"),
        (unexpected, "NPUSegmentFailed", "admission-vnpu", "vNPU"),
        (unexpected, "something new", "admission-other", "something new"),
    ] {
        let status = json!({"phase": "Failed", "reason": reason, "message": message});
        let refused = pod("job", 1, json!({"spec": {"nodeName": "a"}, "status": status}));
        let answer =
            why([refused, sound(), on_node(event("NPUWithheld", "Ascend910-3: cordon: fan", 1))])
                .await;
        answer
            .has_causes(&[cause])
            .says(words)
            .says("delete the pod")
            .says("NPUWithheld: Ascend910-3");
    }
}

#[tokio::test]
async fn a_pod_that_does_not_start() {
    for (reason, message, cause, words) in [
        ("CreateContainerError", "unresolvable CDI devices huawei.com/x=0", "cdi", "read `cdi`"),
        (
            "CreateContainerError",
            "lstat /dev/davinci0: no such file or directory",
            "device-node-missing",
            "`device-nodes`",
        ),
        ("ImagePullBackOff", "no such image", "not-the-chips", "ImagePullBackOff"),
        ("ContainerCreating", "", "not-the-chips", "still being started"),
    ] {
        let waiting =
            in_state("Pending", json!({"waiting": {"reason": reason, "message": message}}));
        why([waiting, sound()]).await.has_causes(&[cause]).says(words);
    }
    let killed =
        in_state("Failed", json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}));
    why([killed, sound()]).await.has_causes(&["not-the-chips"]).says("137 (OOMKilled)");
}

#[tokio::test]
async fn a_pod_that_cannot_use_its_chip() {
    for (line, cause, words) in [
        ("open /dev/davinci0: Permission denied\x1b[2J", "device-permission", "supplementalGroups"),
        (
            "dcmi module initialize failed. ret is -8020",
            "chip-claimed-elsewhere",
            "process that has no pod",
        ),
        ("libascend_hal.so: cannot open shared object file", "driver-library", "LD_LIBRARY_PATH"),
    ] {
        let answer = why([job(json!({"log": format!("start\n{line}\nend")})), sound()]).await;
        assert!(!answer.has_causes(&[cause]).says(words).text.contains('\x1b'));
    }
    let paused = node("a", json!({"metadata": {"labels": {"npu-agent.io/paused": "true"}}}));
    why([job(json!({})), paused]).await.has_causes(&["node-paused"]);
    why([job(json!({}))]).await.has_causes(&["node-not-ready"]);
}

#[tokio::test]
async fn the_health_of_its_chips_now() {
    why([job(json!({})), with_fault(sound(), 1)]).await.has_causes(&["chip-faulty"]).says(FAULT);
    let cordoned = with_unfit(sound(), 8, "Ascend910-0: cordon: fan");
    why([job(json!({})), cordoned]).await.has_causes(&["chip-withheld"]).says("may run on");
    let lists = json!({"huawei.com/Ascend910-NetworkUnhealthy": "Ascend910-1"});
    why([job(json!({})), sound(), device_info("a", lists)]).await.has_causes(&["chip-network"]);
    for id in ["Ascend910-3-17", "Ascend910-2c-100-3_1", "Ascend910-5c.1cpu.16g-148-3"] {
        let sharing = job(json!({"metadata": {"annotations": {"huawei.com/AscendReal": id}}}));
        why([sharing, with_fault(sound(), 3)])
            .await
            .has_causes(&["chip-faulty"])
            .says("Ascend910-3 is faulty");
    }
}

#[tokio::test]
async fn what_may_be_out_of_date_is_not_taken_for_the_present() {
    let shares = || {
        let lists = json!({"huawei.com/Ascend910-Unhealthy": "Ascend910-1-0,Ascend910-1-1"});
        device_info("a", lists)
    };
    why([job(json!({})), sound(), shares()]).await.has_causes(&["chip-faulty"]);
    let summary = json!({"npu-agent.io/summary": r#"{"version":1,"mindcluster":false}"#});
    let without_config_map = node("a", json!({"metadata": {"annotations": summary}}));
    why([job(json!({})), without_config_map, shares()]).await.has_causes(&[]);

    let without_agent =
        node("a", json!({"status": {"allocatable": {"huawei.com/Ascend910": "0"}}}));
    why([job(json!({})), without_agent]).await.has_causes(&["agent-down"]);
}

#[tokio::test]
async fn another_plugins_device_is_not_taken_for_a_chip() {
    let limits = json!({"huawei.com/Ascend910": "2", "rdma/hca": "1"});
    let containers = json!([{"name": "main", "resources": {"limits": limits}}]);
    why([job(json!({"spec": {"containers": containers}})), sound()]).await.has_causes(&[]);
}

#[tokio::test]
async fn events_tell_what_happened_even_to_a_user_who_cannot_read_the_node() {
    let fault =
        event("NPUFaulty", &format!("Ascend910-1: {FAULT}. Kubelet will not evict this pod"), 5);
    let cluster = Cluster::of([
        job(json!({})),
        sound(),
        fault.clone(),
        on_node(fault),
        on_node(event("NPUWithheld", "Ascend910-0: no-answer: no answer from the chip", 1)),
        on_node(event("NPUWithheld", "Ascend910-7: cordon: not this pod's", 2)),
        // This is later than the fault, and must not be taken for the chip's verdict.
        event("NPUReported", "Ascend910-1: memory-wear: 20 retired pages", 6),
    ])
    .await;
    // The node says that the chips are fit now, which outranks an old Event.
    let answer = cluster.why().await;
    let history = answer.has_causes(&[]).json["history"].as_array().unwrap();
    let times: Vec<_> = history.iter().map(|incident| &incident["time"]).collect();
    assert_eq!(times, ["2026-01-01T00:01:00Z", "2026-01-01T00:05:00Z", "2026-01-01T00:06:00Z"]);

    cluster.confine_to_namespace();
    cluster
        .why()
        .await
        .has_causes(&["chip-faulty"])
        .says("The node, and its chips' health now: you may not");
    cluster.add(event("NPUFit", "Ascend910-1 is fit again", 9));
    cluster.why().await.has_causes(&[]).says("NPUFit: Ascend910-1 is fit again");
}

#[tokio::test]
async fn a_failed_pod_is_judged_by_its_chips_at_that_time() {
    let failed = || in_state("Failed", json!({"terminated": {"exitCode": 1}}));
    let fault = event("NPUFaulty", &format!("Ascend910-1: {FAULT}"), 5);
    why([failed(), sound(), fault])
        .await
        .has_causes(&["chip-faulty"])
        .says("Ascend910-1 was faulty");
    why([failed(), with_fault(sound(), 1)]).await.has_causes(&["not-the-chips"]);
}
