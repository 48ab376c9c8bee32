use serde_json::{Value, json};

use crate::lab::eventually;
use crate::node::*;

const SPEC: &str = "/run/cdi/npu-agent-huawei.com-Ascend910.json";
const OPEN: &str = "for node in /dev/davinci* /dev/hisi_hdc; do : <>$node; done";

fn hardened(name: &str) -> Value {
    let mut pod = pod(name, 1);
    pod["spec"]["restartPolicy"] = json!("Always");
    pod["spec"]["containers"][0]["securityContext"] = json!({
        "runAsNonRoot": true,
        "runAsUser": 4000,
        "runAsGroup": 4000,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    pod
}

#[test]
fn i4_a_non_root_pod_without_capabilities_opens_its_chip_through_cdi() {
    let node = Node::bare();
    node.install_driver(SERVER);
    node.sh("cd /dev; chown 1001:1001 davinci* hisi_hdc devmm_svm; chmod 660 davinci* hisi_hdc devmm_svm");
    node.configure("inject: cdi");
    node.deploy();
    node.allocatable(8);

    let first = node.run(&hardened("hardened"));
    let exec = |line| node.exec("hardened", line).unwrap();
    assert_eq!(exec("id -G; grep CapEff /proc/self/status"), "4000\nCapEff:\t0000000000000000");
    assert_eq!(exec("echo /dev/davinci[0-9]*"), "/dev/davinci0");
    exec(OPEN);
    assert!(exec("grep Ascend/driver/lib64 /proc/mounts").contains(" ro,"));
    assert_eq!(node.sh("stat -c '%u:%g %a' /dev/davinci0"), "1001:1001 660");

    // Kubelet restarts a container under the names that it remembers, with no word to the agent.
    node.sh(&format!("rm {SPEC}"));
    eventually("the spec again", || node.try_sh(&format!("test -f {SPEC}")).ok());
    let id = first["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
    node.sh(&format!("ctr tasks kill -s KILL {}", id.trim_start_matches("containerd://")));
    node.until("pod/hardened", "restarted", |pod| {
        let container = &pod["status"]["containerStatuses"][0];
        container["restartCount"] == 1 && container["state"]["running"].is_object()
    });
    assert_eq!(exec("echo /dev/davinci[0-9]*"), "/dev/davinci0");
    exec(OPEN);
}
