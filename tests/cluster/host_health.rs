//! What the cluster is told of the BMC's alarms.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::chart::{in_agent, install};
use crate::image;
use crate::lab::REPOSITORY;
use crate::node::*;

const NODE_INFO: &str = "-n mindx-dl configmap/mindx-dl-nodeinfo-lab";
const DRIVER: &str = "/usr/local/Ascend/driver/lib64/driver";
const ALL: &str = "0,1,2,3,4,5,6,7";

/// The lab has no IPMI driver, so this image preloads the stand-in for it.
fn install_bmc(node: &Node) {
    node.sh(&format!(
        "mkfifo /dev/ipmi0
         mkdir -p rootfs/etc
         cc -shared -fPIC -o rootfs/ipmi.so '-DMOCK_LIBRARY=\"/host{DRIVER}/libdcmi.so\"' \
           '{REPOSITORY}/tests/ipmi_device.c' -ldl
         echo /ipmi.so >rootfs/etc/ld.so.preload"
    ));
    image::load_with_extra_files(node, "npu-agent:bmc");
}

fn condition(object: &Value, name: &str) -> Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == name).cloned().unwrap_or_default()
}

/// Waits for exactly this text, as Go would print it, and its hash.
fn published(node: &Node, level: &str, status: &str) -> Value {
    let info = format!(
        r#"{{"FaultDevList":[{{"DeviceType":"System","DeviceId":4,"FaultCode":["2C000031"],"FaultLevel":"{level}"}}],"NodeStatus":"{status}"}}"#
    );
    let report = format!(r#"{{"NodeInfo":{info},"CheckCode":"{:x}"}}"#, Sha256::digest(&info));
    node.until(NODE_INFO, status, |map| map["data"]["NodeInfo"] == report.as_str())
}

fn withdrawn(node: &Node) {
    node.until("-n mindx-dl configmaps", "no report", |configmaps| {
        configmaps["items"].is_array() && !configmaps.to_string().contains("nodeinfo")
    });
}

#[test]
fn an_alarm_of_the_bmc_reaches_the_cluster_and_clears() {
    let node = Node::bare();
    node.install_driver(SERVER);
    install_bmc(&node);
    install(
        &node,
        "--set image.tag=bmc,settings.host-health=true,settings.poll-interval=50ms,settings.recovery-delay=100ms",
    );
    node.until("node/lab", "a healthy host with a serial number", |node_object| {
        condition(node_object, "HostHealthy")["status"] == "True"
            && node_object["metadata"]["annotations"]["product-serial-number"] == "MOCK0000001"
    });

    // A code in no list is not published.
    node.mock("raise-host 04ABCDEF");
    node.mock("raise-host 2C000031 --number 4");
    let map = published(&node, "PreSeparateFault", "PreSeparate");
    assert_eq!(map["metadata"]["labels"]["mx-consumer-cim"], "true");
    humantime::parse_rfc3339(map["data"]["updateTime"].as_str().unwrap()).unwrap();
    node.reports(&[("", ""), ("-Recovering", ALL), ("-Unhealthy", "")]);
    node.until("node/lab", "the fault", |node_object| {
        condition(node_object, "HostHealthy")["message"] == "2C000031 (PreSeparateNPU) at System 4"
            && condition(node_object, "NPUHealthy")["message"].to_string().contains("host 2C000031")
            && node_object["status"]["allocatable"][ASCEND910] == "0"
    });
    let seen = in_agent(
        &node,
        "sh -c 'npu-agent status; npu-agent doctor; wget -qO- 127.0.0.1:8082/metrics'",
    );
    for words in ["has alarms:", "kinds of request are allowed", "npu_agent_host_healthy 0"] {
        assert!(seen.contains(words), "{words}: {seen}");
    }
    assert!(!seen.contains("Problem:"), "{seen}");
    assert_eq!(node.get(NODE_INFO)["metadata"], map["metadata"], "written with no change");

    let levels = json!({"FaultTypeCode": {"NotHandleFaultCodes": ["2c000031"]}}).to_string();
    let data = json!({"NodeDConfiguration.json": levels});
    node.config_map("mindx-dl", "mindx-dl-node-fault-config", json!({}), data);
    published(&node, "NotHandleFault", "Healthy");
    node.sh("kubectl delete -n mindx-dl configmap/mindx-dl-node-fault-config");
    published(&node, "PreSeparateFault", "PreSeparate");

    node.sh("kubectl label node lab nodeDEnable=off");
    withdrawn(&node);
    assert_eq!(condition(&node.allocatable(8), "HostHealthy"), Value::Null);
    node.sh("kubectl label node lab --overwrite nodeDEnable=on");
    published(&node, "PreSeparateFault", "PreSeparate");
    node.mock("clear-host");
    withdrawn(&node);
    node.until("node/lab", "health", |node_object| {
        ["HostHealthy", "NPUHealthy"]
            .iter()
            .all(|name| condition(node_object, name)["status"] == "True")
    });

    node.mock("raise-host 2C000031 --number 4");
    install(&node, "--reuse-values --set settings.host-eviction=true");
    published(&node, "SeparateFault", "UnHealthy");
    node.until("node/lab", "the level", |node_object| {
        condition(node_object, "HostHealthy")["message"] == "2C000031 (SeparateNPU) at System 4"
    });

    install(&node, "--reuse-values --set cleanup=true");
    withdrawn(&node);
    let left = node.get("node/lab").to_string();
    assert!(!left.contains("HostHealthy") && !left.contains("product-serial-number"), "{left}");

    // The chart has made the namespace, and others may have moved in since.
    let manifest = format!("'{REPOSITORY}/deploy/host-health.yaml'");
    node.sh(&format!(
        "helm uninstall npu-agent -n npu; kubectl apply -f {manifest}; kubectl delete -f {manifest}"
    ));
    assert_eq!(node.get("namespace/mindx-dl")["status"]["phase"], "Active");
}
