//! The driver upgrade of `docs/maintenance.md`.

use crate::node::*;

/// `observers.rs` runs this on a sound node, and it leaves the node so.
pub fn the_label_closes_the_driver_across_a_restart(node: &Node) {
    let users_of_the_library = || node.sh("grep -l libdcmi.so /proc/[0-9]*/maps || true");
    assert_ne!(users_of_the_library(), "");
    node.agent("cordon 6").unwrap();
    node.sh("kubectl label node lab npu-agent.io/paused=true
             kubectl wait node lab --for=condition=NPUHealthy=Unknown --timeout=60s");
    assert_eq!(users_of_the_library(), "");
    node.allocatable(0);

    node.restart_agent();
    node.status_when("a closed driver", |status| status["driver_closed"] == true);
    assert_eq!(users_of_the_library(), "");
    assert!(node.agent("resume").unwrap().contains("still paused"));
    node.sh(&format!(
        "sed -i 's/^driver-version:.*/driver-version: 25.0.rc1/' {DRIVER}/lib64/driver/machine/machine.yaml"
    ));

    node.sh("kubectl label node lab npu-agent.io/paused-");
    node.allocatable(7);
    node.until("node/lab", "the new version", |object| {
        object["metadata"]["labels"]["huawei.com/driver.version"] == "25.0.rc1"
    });
    node.agent("uncordon 6").unwrap();
    node.sh("kubectl wait node lab --for=condition=NPUHealthy --timeout=60s");
    node.allocatable(8);
}
