//! Pods that are bound and annotated as Volcano would, on the real kubelet.

use serde_json::{Value, json};

use crate::lab::eventually;
use crate::node::*;

const CONFIGURATION: &str = "ascend.kubectl.kubernetes.io/ascend-910-configuration";

fn bound(name: &str, numbers: &str) -> Value {
    let mut pod = pod(name, numbers.split(',').count() as u32);
    pod["spec"]["nodeName"] = json!("lab");
    pod["metadata"]["annotations"] =
        json!({ASCEND910: chips(numbers), "predicate-time": "1760000000000000000"});
    pod
}

/// The numbers of the device nodes that a container found.
fn found(node: &Node, pod: &str, container: &str) -> String {
    let logged = || {
        node.try_sh(&format!("cat /var/log/pods/default_{pod}_*/{container}/0.log"))
            .ok()
            .filter(|log| !log.is_empty())
    };
    let line = eventually(&format!("{pod} to start"), logged);
    line.split("/dev/davinci").skip(1).map(str::trim).collect::<Vec<_>>().join(",")
}

fn annotations(node: &Node, pod: &str) -> Value {
    let annotated = |pod: &Value| pod["metadata"]["annotations"]["huawei.com/kltDev"].is_string();
    node.until(&format!("pod/{pod}"), "its annotations", annotated)["metadata"]["annotations"]
        .clone()
}

fn refused(node: &Node, pod: &Value, words: &str) {
    node.apply(&pod.to_string());
    let name = format!("pod/{}", pod["metadata"]["name"].as_str().unwrap());
    let status =
        node.until(&name, "a refusal", |pod| pod["status"]["phase"] == "Failed")["status"].clone();
    let message = status["message"].as_str().unwrap();
    assert!(message.contains("not get valid pod") && message.contains(words), "{message}");
    assert_eq!(status["reason"], "UnexpectedAdmissionError");
}

#[test]
fn equal_pods_that_arrive_out_of_order_never_swap_chips() {
    let node = Node::serving(SERVER, "volcano: true");
    let mut random = fastrand::Rng::with_seed(20);
    for burst in 0..20 {
        let mut numbers: Vec<u32> = (0..8).collect();
        random.shuffle(&mut numbers);
        numbers.chunks_mut(2).for_each(<[u32]>::sort_unstable);
        let wanted: Vec<_> = (0..4)
            .map(|at| {
                (format!("b{burst}-{at}"), format!("{},{}", numbers[at * 2], numbers[at * 2 + 1]))
            })
            .collect();
        let pods = wanted.iter().enumerate().map(|(at, (name, numbers))| {
            let mut pod = bound(name, numbers);
            pod["metadata"]["annotations"]["predicate-time"] =
                json!((1_760_000_000 - at).to_string());
            pod
        });
        node.apply(
            &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pods)}).to_string(),
        );
        for (name, numbers) in &wanted {
            assert_eq!(found(&node, name, "main"), *numbers, "{name}");
            assert_eq!(annotations(&node, name)["huawei.com/AscendReal"], chips(numbers), "{name}");
        }
        node.sh("kubectl delete pods --all");
    }
}

#[test]
fn every_shape_of_pod_gets_its_chips_and_bad_annotations_are_refused() {
    let node = Node::serving(SERVER, "volcano: true");
    let container = |name: &str, count: u32, then: &str| {
        let mut container = pod("", count)["spec"]["containers"][0].clone();
        (container["name"], container["command"][2]) =
            (json!(name), json!(format!("echo /dev/davinci[0-9]*; {then}")));
        container
    };
    let mut two = bound("two", "3,6");
    two["spec"]["containers"] =
        json!([container("a", 1, "exec sleep 3600"), container("b", 1, "exec sleep 3600")]);
    let uid = node.run(&two)["metadata"]["uid"].clone();
    assert_eq!([found(&node, "two", "a"), found(&node, "two", "b")], ["3", "6"]);
    let written = annotations(&node, "two");
    assert_eq!(written["predicate-time"], "18446744073709551615");
    let rank = |chip: u32| json!({"device_id": chip.to_string(), "device_ip": format!("192.0.2.1{chip}"), "super_device_id": "0"});
    let expected = json!({
        "pod_name": "two", "server_id": uid, "host_ip": "10.200.0.1", "super_pod_id": -2,
        "devices": [rank(3), rank(6)], "rack_id": 0, "server_index": "-2", "server_ip": "10.200.0.1",
    });
    assert_eq!(embedded(&written[CONFIGURATION]), expected);

    let mut with_init = bound("with-init", "4,7");
    with_init["spec"]["initContainers"] = json!([container("init", 1, "true")]);
    node.run(&with_init);
    assert_eq!(
        [found(&node, "with-init", "init"), found(&node, "with-init", "main")],
        ["4", "4,7"]
    );

    node.run(&pod("foreign", 1));
    assert_eq!(
        annotations(&node, "foreign")["huawei.com/AscendReal"],
        chips(&found(&node, "foreign", "main"))
    );
    node.sh("kubectl delete pod foreign");

    node.mock("raise 5 80E18402");
    node.allocatable(7);
    refused(&node, &bound("busy", "6"), "Ascend910-6 is held by pod default/two");
    refused(&node, &bound("sick", "5"), "Ascend910-5 is unfit");
    refused(&node, &bound("unknown", "9"), "which this node does not have");

    // Each is paused in turn, so that both have the pod, and the agent answers only once the API
    // server has gone.
    let mut late = bound("late", "2");
    late["metadata"]["labels"] = json!({"volcano.sh/job-name": "late"});
    node.config_map(
        "default",
        "reset-config-late",
        json!({"reset": "true"}),
        json!({"reset.json": "{}"}),
    );
    node.sh("kill -STOP $(</run/lab/kubelet.pid)");
    node.apply(&late.to_string());
    let seen = node.scratch("user/restore/reset/default.reset-config-late");
    eventually("the agent to see the pod", || seen.exists().then_some(()));
    node.signal_agent("STOP");
    node.sh("kill -CONT $(</run/lab/kubelet.pid)");
    let handed = "grep -q 'SyncLoop ADD.*default/late' /var/log/kubelet.log";
    eventually("kubelet to see the pod", || node.try_sh(handed).ok());
    node.control("stop-apiserver", &[]);
    assert!(!node.agent_log().contains(r#"allocated chips="Ascend910-2""#));
    node.signal_agent("CONT");
    assert_eq!(found(&node, "late", "main"), "2");
    node.control("start-apiserver", &[]);
    assert_eq!(annotations(&node, "late")["huawei.com/AscendReal"], chips("2"));
}

#[test]
fn taking_over_from_the_vendor_keeps_every_pods_chips_and_every_separation() {
    // Kubelet gives this pod ids 0 and 1. The rest is what the vendor's plugin would have left.
    let node = Node::serving(SERVER, "mindcluster: false");
    let old = Node::incarnation(&node.run(&pod("old", 2)));
    node.sh("kubectl delete -n kube-system ds/npu-agent --cascade=foreground; rm -r /var/lib/npu-agent/*");
    node.sh(&format!("kubectl annotate pod old huawei.com/AscendReal={}", chips("6,7")));
    let reasons = json!({"Ascend910-3": [
        {"upgrade_time": 1_760_000_000_000u64, "fault_code": "80e01801", "fault_level": "ManuallySeparateNPU", "upgrade_type": "FaultFrequency"},
    ]});
    let data =
        json!({"ManuallySeparateNPU": chips("3,4"), "UpgradeFaultReason": reasons.to_string()});
    node.config_map(
        "kube-system",
        "mindx-dl-deviceinfo-lab",
        json!({"mx-consumer-cim": "true"}),
        data,
    );
    node.configure("volcano: true");
    node.deploy();

    let report = node.reports(&[("", "0,1,2,5"), ("-Unhealthy", "3"), ("-Recovering", "4")]);
    assert_eq!(report["data"]["ManuallySeparateNPU"], chips("3,4"));
    assert_eq!(
        embedded(&report["data"]["UpgradeFaultReason"])["Ascend910-3"],
        reasons["Ascend910-3"]
    );
    node.allocatable(6);
    refused(&node, &bound("busy", "7"), "Ascend910-7 is held by pod default/old");
    node.run(&bound("new", "0,1"));
    assert_eq!(found(&node, "new", "main"), "0,1");
    assert_eq!(annotations(&node, "new")["huawei.com/kltDev"], chips("6,7"));

    // From here on only the stored remap can say who has what.
    node.sh("kubectl annotate pod new huawei.com/AscendReal- huawei.com/Ascend910-");
    node.restart_agent();
    let holders = |status: &Value| {
        Vec::from_iter([0, 1, 6, 7].map(|chip| status["chips"][chip]["pods"][0]["pod"].clone()))
    };
    node.status_when("the real holders", |status| holders(status) == ["new", "new", "old", "old"]);
    node.mock("raise 0 80E18402");
    node.allocatable(5);
    node.run(&bound("last", "2,5"));
    assert_eq!(found(&node, "last", "main"), "2,5");
    assert_eq!(Node::incarnation(&node.get("pod/old")), old);
    a_replacement_for_a_pod_on_a_cordoned_chip_waits_and_is_not_failed(&node);
}

/// Every chip that is not separated has a pod, and `last` has chips 2 and 5.
fn a_replacement_for_a_pod_on_a_cordoned_chip_waits_and_is_not_failed(node: &Node) {
    node.mock("mend");
    node.allocatable(6);
    node.agent("cordon 2").unwrap();
    node.apply(&pod("replacement", 2).to_string());
    node.sh("kubectl delete pod last");
    node.allocatable(5);
    let waiting = node.get("pod/replacement");
    assert!(waiting["spec"]["nodeName"].is_null(), "{}", waiting["status"]);
    node.agent("uncordon 2").unwrap();
    node.running("replacement");
    assert_eq!(found(node, "replacement", "main"), "2,5");
}
