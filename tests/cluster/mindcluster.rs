//! The objects that ClusterD, Volcano and their operators use.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::lab::eventually;
use crate::node::*;

fn update_time(map: &Value) -> i64 {
    embedded(&map["data"]["DeviceInfoCfg"])["DeviceInfo"]["UpdateTime"].as_i64().unwrap()
}

fn edit(node: &Node, key: &str, value: &str) {
    node.sh(&format!("kubectl patch {DEVICE_INFO} -p '{}'", json!({"data": {key: value}})));
}

fn explains(node: &Node, code: &str, words: &str) {
    eventually(words, || {
        node.agent(&format!("explain {code}"))
            .ok()
            .filter(|explanation| explanation.contains(words))
    });
}

#[test]
fn operators_steer_the_node_through_the_vendors_objects() {
    // ClusterD's ConfigMap is read every 300 polls, and the device info every 100.
    let settings =
        "auto-stowing: false\nhot-reset: true\nrecovery-delay: 100ms\npoll-interval: 100ms";
    let node = Node::serving(SERVER, settings);
    let first = node.reports(&[
        ("", "0,1,2,3,4,5,6,7"),
        ("-Unhealthy", ""),
        ("-Recovering", ""),
        ("-NetworkUnhealthy", ""),
    ]);
    assert_eq!(first["metadata"]["labels"], json!({"mx-consumer-cim": "true"}));
    node.run(&pod("keeps-resets-away", 1));

    // As if the clock had been ahead at the last write.
    let ahead = update_time(&first) + 100_000;
    edit(&node, "DeviceInfoCfg", &json!({"DeviceInfo": {"UpdateTime": ahead}}).to_string());
    assert!(update_time(&node.reports(&[("", "1,2,3,4,5,6,7")])) > ahead);

    node.sh("kubectl create namespace cluster-system");
    let strict = json!({"manually_separate_policy.conf": "enabled: true\nseparate:\n  fault_threshold: 1\n"});
    node.config_map("cluster-system", "clusterd-config-cm", json!({}), strict);
    let levels = json!({"RestartNPUCodes": ["80E00209"], "SubHealthFaultCodes": ["81078603"]});
    node.config_map(
        "kube-system",
        "mindx-dl-fault-config",
        json!({}),
        json!({"faultCode.json": levels.to_string()}),
    );
    explains(&node, "80E00209", "1 times within 24h");
    node.mock("raise 3 80E00209 --once");
    let separated = node.reports(&[("-Unhealthy", "3")]);
    assert_eq!(separated["data"]["ManuallySeparateNPU"], "Ascend910-3");
    assert_eq!(
        embedded(&separated["data"]["UpgradeFaultReason"])["Ascend910-3"][0]["fault_code"],
        "80e00209"
    );
    let to_reset = |node_object: &Value| {
        embedded(&node_object["metadata"]["annotations"]["ResetInfo"])["ManualResetDevs"].clone()
    };
    let entry =
        json!({"CardId": 3, "DeviceId": 0, "AssociatedCardId": 0, "PhyID": 3, "LogicID": 3});
    node.until("node/lab", "ResetInfo", |node_object| to_reset(node_object) == json!([entry]));

    node.sh(&format!("kubectl delete {DEVICE_INFO}"));
    assert_eq!(
        node.reports(&[("-Unhealthy", "3")])["data"]["ManuallySeparateNPU"],
        "Ascend910-3",
        "deleting it releases nothing"
    );
    edit(&node, "ManuallySeparateNPU", "");
    node.allocatable(8);
    node.until("node/lab", "ResetInfo", |node_object| to_reset(node_object) == json!([]));

    node.sh("kubectl delete -n cluster-system configmap clusterd-config-cm");
    explains(&node, "80E00209", "3 times within 24h");
    for change in ["raise 4 80E00209 --once", "raise 6 80E00209 --once", "raise 5 81078603 --once"]
    {
        node.mock(change);
    }
    node.until("node/lab", "the labels", |node_object| {
        let labels = &node_object["metadata"]["labels"];
        labels["huawei.com/Ascend910-Recover"] == "4.6"
            && labels["huawei.com/Ascend910-NetworkRecover"] == "5"
    });
    node.reports(&[("-Recovering", "4,6"), ("-NetworkUnhealthy", "5"), ("-Unhealthy", "")]);
    node.sh("kubectl label --overwrite node lab huawei.com/Ascend910-Recover=6 huawei.com/Ascend910-NetworkRecover-");
    node.reports(&[("-Recovering", "6"), ("-NetworkUnhealthy", "")]);
}

#[test]
fn job_files_are_mirrored_for_this_nodes_pods_and_never_outside_their_folder() {
    let node = Node::serving(SERVER, "poll-interval: 100ms");
    let marked = json!({"reset": "true"});
    let folder = node.scratch("user/restore/reset/default.reset-config-train");
    let trace = node.scratch("user/cluster-info/datatrace-config/default.data-trace-train");
    // What a job that can write to its folder might leave there.
    let outside = node.scratch("user/restore/reset/outside");
    fs::create_dir_all(&folder).unwrap();
    fs::write(&outside, "untouched").unwrap();
    for name in ["reset.json", ".npu-agent.new"] {
        symlink("../outside", folder.join(name)).unwrap();
    }
    let steer = |text| {
        node.config_map(
            "default",
            "reset-config-train",
            marked.clone(),
            json!({"reset.json": text, "restartType": "podReschedule", "other": "x"}),
        )
    };
    steer("first");
    node.config_map(
        "default",
        "reset-config-elsewhere",
        marked.clone(),
        json!({"reset.json": "{}"}),
    );
    node.config_map(
        "default",
        "data-trace-train",
        marked.clone(),
        json!({"profilingSwitch": "on"}),
    );
    let mut job = pod("job", 1);
    job["metadata"]["labels"] = json!({"volcano.sh/job-name": "train"});
    node.run(&job);

    let holds = |file: &std::path::Path, text: Option<&str>| {
        eventually(&format!("{file:?} {text:?}"), || {
            (fs::read_to_string(file).ok().as_deref() == text).then_some(())
        });
    };
    holds(&folder.join("reset.json"), Some("first"));
    holds(&folder.join("restartType"), Some("podReschedule"));
    holds(&trace.join("profilingSwitch"), Some("on"));
    steer("second");
    holds(&folder.join("reset.json"), Some("second"));
    node.sh("kubectl delete configmap data-trace-train");
    holds(&trace.join("profilingSwitch"), None);
    node.sh("kubectl delete pod job");
    eventually("the clean-up", || (!folder.exists()).then_some(()));
    assert_eq!(fs::read_dir(outside.parent().unwrap()).unwrap().count(), 1);
    holds(&outside, Some("untouched"));
}
