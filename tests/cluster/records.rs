//! What the cluster's objects say about one machine must not be applied to another.

use serde_json::{Value, json};

use crate::chart::{in_agent, install};
use crate::lab::eventually;
use crate::node::*;

fn labelled(node: &Node, what: &str, condition: impl Fn(&Value) -> bool) {
    node.until("node/lab", what, |object| condition(&object["metadata"]["labels"]));
}

fn separated(node: &Node, ids: &str) {
    node.until(DEVICE_INFO, &format!("separated: {ids}"), |map| {
        map["data"]["ManuallySeparateNPU"] == chips(ids) && map["data"]["DeviceInfoCfg"].is_string()
    });
}

#[test]
fn separations_and_labels_apply_only_to_the_machine_that_they_were_written_for() {
    let node = Node::bare();
    node.sh("kubectl label node lab host-arch=by-hand");
    install(&node, "--set mock=atlas-300i-duo,settings.poll-interval=200ms");
    labelled(&node, "a Duo's labels", |labels| labels["infer-card-type"] == "card-300i-duo");

    install(&node, &format!("--reuse-values --set mock={SERVER}"));
    labelled(&node, "a 910B's labels alone", |labels| {
        labels["servertype"] == "Ascend910B-20" && labels["infer-card-type"].is_null()
    });
    in_agent(&node, "sh -c 'for _ in 1 2; do npu-agent mock raise 3 80E01801 --once; done'");
    separated(&node, "3");

    install(&node, "--reuse-values --set mock=false");
    labelled(&node, "no labels of ours", |labels| {
        let has_ours = labels.to_string().contains("npu") || labels["servertype"].is_string();
        !has_ours && labels["host-arch"] == "by-hand"
    });
    assert!(!node.get("node/lab")["status"]["conditions"].to_string().contains("NPUHealthy"));
    assert_eq!(node.get(DEVICE_INFO)["metadata"]["labels"], Value::Null);

    // These chips even have the die ids that the simulated ones had.
    node.install_driver(SERVER);
    node.sh("kubectl delete pods -n npu --all");
    separated(&node, "");
    node.allocatable(8);

    for chip in [2, 2, 5, 5] {
        node.mock(&format!("raise {chip} 80E01801 --once"));
    }
    separated(&node, "2,5");
    let selector = |selector: Value| {
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}});
        node.sh(&format!("kubectl patch -n npu ds/npu-agent --type=merge -p '{patch}'"));
    };
    selector(json!({"reimaged": "yes"}));
    node.until("pods -n npu", "none", |pods| pods["items"] == json!([]));
    node.sh("rm -r /var/lib/npu-agent/*");
    node.mock("swap 2 3");
    node.mock("replace 5");
    selector(Value::Null);
    separated(&node, "3");
    node.allocatable(7);
    eventually("a word about chip 5", || {
        node.agent_log().contains("has left its slot").then_some(())
    });
}
