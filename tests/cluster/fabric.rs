//! What ClusterD, Volcano and Ascend Operator are told of an A3's switches and a 950's network.

use serde_json::{Value, json};

use crate::node::*;

const ALL: &str = "0,1,2,3,4,5,6,7";
const LINK_DOWN: &str = "[0x08520003,na,npu,na]";

fn switches(node: &Node, level: &str, status: &str, faults: usize) -> Value {
    let report = |map: &Value| embedded(&map["data"]["SwitchInfoCfg"]);
    report(&node.until(DEVICE_INFO, &format!("{faults} switch faults, {status}"), |map| {
        let report = report(map);
        let count = report["FaultCode"].as_array().map(Vec::len);
        report["FaultLevel"] == level && report["NodeStatus"] == status && count == Some(faults)
    }))
}

fn an_a3_reports_its_switches(node: &Node) {
    switches(node, "", "Healthy", 0);
    node.mock(&format!("raise-switch '{LINK_DOWN}' --switch 2 --port 5"));
    let report = switches(node, "PreSeparate", "PreSeparate", 1);
    let fault = embedded(&report["FaultCode"][0]);
    assert_eq!(fault["AssembledFaultCode"], LINK_DOWN);
    assert_eq!(
        report["FaultTimeAndLevelMap"],
        json!({format!("{LINK_DOWN}_2_5"): {"fault_time": fault["AlarmRaisedTime"], "fault_level": "PreSeparate"}})
    );
    node.reports(&[("", ""), ("-Recovering", ALL), ("-Unhealthy", "")]);
    node.until("node/lab", "the condition", |node_object| {
        node_object["status"]["conditions"].to_string().contains(&format!("switch {LINK_DOWN}"))
    });
    let levels = json!({"NotHandleFaultCodes": [LINK_DOWN]}).to_string();
    let data = json!({"SwitchFaultCode.json": levels});
    node.config_map("kube-system", "mindx-dl-fault-config", json!({}), data);
    switches(node, "NotHandle", "Healthy", 1);
}

fn a_950_has_level_lists(node: &Node) {
    // The agent's pod cannot see this interface.
    node.sh("ip link add ens0f0 type bridge; ip address add 192.0.2.200/32 dev ens0f0");
    let list = |node_object: &Value| {
        embedded(&node_object["metadata"]["annotations"]["baseDeviceInfos"])["npu-0"]["levelList"]
            .clone()
    };
    let with_three_levels =
        node.until("node/lab", "three levels", |node_object| list(node_object)[2]["level"] == 3);
    let list = list(&with_three_levels);
    assert_eq!(list[0]["info"]["UB"]["net_instance_id"], "3_1");
    assert_eq!(
        list[1]["info"]["UB"]["rank_addr_list"][1],
        json!({"addr_type": "EID", "addr": "00000000003f02000000000000000100", "ports": ["0/1", "0/2"], "plane_id": "1"})
    );
    assert_eq!(list[2]["info"]["ROCE"]["rank_addr_list"][0]["addr"], "192.0.2.200");

    node.until("node/lab", "chips", |node_object| {
        node_object["status"]["allocatable"]["huawei.com/npu"] == "8"
    });
    let mut job = pod("job", 8);
    job["spec"]["containers"][0]["resources"] = json!({"limits": {"huawei.com/npu": 8}});
    node.apply(&job.to_string());
    node.until("pod/job", "its configuration", |pod| {
        let key = "ascend.kubectl.kubernetes.io/ascend-npu-configuration";
        embedded(&pod["metadata"]["annotations"][key])["devices"][0]["levelList"] == list
    });
}

#[test]
fn switch_faults_and_level_lists_reach_the_cluster() {
    let node = Node::serving("atlas-9000-a3", "poll-interval: 100ms");
    an_a3_reports_its_switches(&node);
    node.sh(
        "kubectl delete -n kube-system ds/npu-agent --cascade=foreground
             rm -r /usr/local/Ascend /var/lib/npu-agent /dev/davinci* /dev/hisi_hdc /dev/devmm_svm",
    );
    node.install_driver("atlas-950-superpod");
    node.deploy();
    a_950_has_level_lists(&node);
}
