//! A job's life on whole clusters of older versions, down to the oldest that is supported.

use serde_json::{Value, json};

use crate::lab::{Lab, REPOSITORY, eventually};
use crate::node::*;

#[test]
fn the_manifest_serves_kubernetes_1_20() {
    let node = server_of("1.20");
    node.deploy_unconfined();
    serves_a_job(&node);
}

#[test]
fn the_chart_serves_kubernetes_1_25() {
    let node = server_of("1.25");
    node.sh(&format!("helm install npu-agent '{REPOSITORY}/deploy/helm/npu-agent' -n kube-system"));
    serves_a_job(&node);
}

fn server_of(version: &str) -> Node {
    let node = Node::on(Lab::of_version(version));
    let kubelet = node.get("node/lab")["status"]["nodeInfo"]["kubeletVersion"].clone();
    let server = embedded(&node.sh("kubectl get --raw /version").into())["gitVersion"].clone();
    for found in [kubelet, server] {
        assert!(found.as_str().unwrap().starts_with(&format!("v{version}.")), "{found}");
    }
    node.install_driver(SERVER);
    node
}

/// Waits until `status` names just these pods, by chip.
fn held(node: &Node, expected: &[(usize, &str)]) -> Value {
    node.status_when(&format!("{expected:?}"), |status| {
        let chips = status["chips"].as_array().unwrap().iter().enumerate();
        let pods = chips.flat_map(|(number, chip)| {
            let pods = chip["pods"].as_array().into_iter().flatten();
            pods.map(move |holder| (number, holder["pod"].as_str().unwrap()))
        });
        pods.eq(expected.iter().copied())
    })
}

fn serves_a_job(node: &Node) {
    node.allocatable(8);
    let job = Node::incarnation(&node.run(&pod("job", 1)));
    let mut brief = pod("brief", 1);
    brief["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "until [ -e /tmp/done ]; do sleep 1; done"]);
    node.run(&brief);
    held(node, &[(0, "job"), (1, "brief")]);
    node.exec("brief", "touch /tmp/done").unwrap();

    node.mock("raise 0 80E18402");
    node.allocatable(7);
    node.until("node/lab", "the fault in a label and a condition", |node_object| {
        let mut conditions = node_object["status"]["conditions"].as_array().unwrap().iter();
        node_object["metadata"]["labels"]["npu-agent.io/healthy"] == "7"
            && conditions.any(|condition| {
                condition["type"] == "NPUHealthy" && condition["status"] == "False"
            })
    });
    node.until("events --field-selector reason=NPUFaulty", "the node's and the job's", |listing| {
        let events = listing["items"].as_array().into_iter().flatten();
        let names: Vec<_> = events.map(|event| &event["involvedObject"]["name"]).collect();
        ["lab", "job"].iter().all(|name| names.iter().any(|involved| involved == name))
    });

    // Kubelet 1.25 goes on listing the chips of the pod that it admitted last.
    node.until("pod/brief", "its end", |pod| pod["status"]["phase"] == "Succeeded");
    held(node, &[(0, "job")]);
    node.reports(&[("", "1,2,3,4,5,6,7"), ("-Unhealthy", "0")]);

    // Only a new registration can bring the chip back, and only a new listing can name the heir.
    let agent = node.agent_pod();
    node.control("restart-kubelet", &[]);
    node.mock("mend");
    node.allocatable(8);
    node.run(&pod("heir", 1));
    let status = held(node, &[(0, "job"), (1, "heir")]);
    assert_eq!(status["problems"], json!([]));
    let scrape = format!(
        "busybox wget -qO- http://{}:8082/metrics",
        agent["status"]["podIP"].as_str().unwrap()
    );
    eventually("the pods in the metrics", || {
        let page = node.sh(&scrape);
        let names = |pod| page.contains(&format!("pod_name=\"{pod}\""));
        (names("job") && names("heir") && !names("brief")).then_some(())
    });

    assert_eq!(Node::incarnation(&node.agent_pod()), Node::incarnation(&agent));
    assert_eq!(Node::incarnation(&node.get("pod/job")), job);
    assert_eq!(node.exec("job", "echo /dev/davinci[0-9]*").unwrap(), "/dev/davinci0");
    assert_eq!(node.exec("job", "list_chips").unwrap(), "Ascend910-0 910B3");
}
