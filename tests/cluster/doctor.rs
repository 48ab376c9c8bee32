//! `doctor` in the agent's pod. `observers.rs` runs these checks.

use serde_json::Value;

use crate::lab::eventually;
use crate::node::{BINARY, Node, built, embedded};

/// The real disk may be full, so the exit code is left to the black-box tests.
fn doctor(node: &Node, flags: &str) -> Value {
    let line =
        format!("kubectl exec -n kube-system ds/npu-agent -- npu-agent doctor --json {flags}");
    let report: Value = serde_json::from_str(&node.sh(&format!("{line} || true"))).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    checks.map(|check| (check["name"].as_str().unwrap(), check.clone())).collect()
}

pub fn passes_in_the_pod(node: &Node) {
    let checks = doctor(node, "--inject=cdi");
    for (name, check) in checks.as_object().unwrap() {
        match name.as_str() {
            "disk" => assert!(check["seen"].to_string().contains("% full"), "{check:#}"),
            // The lab's host may itself lack a capability.
            "privileges" => assert_ne!(check["status"], "fail", "{check:#}"),
            // Their settings are off.
            "acceptance" | "dra" | "clusterd" | "containers" | "eviction-slots" => {
                assert_eq!(check["status"], "skipped", "{check:#}")
            }
            _ => assert_eq!(check["status"], "pass", "{checks:#}"),
        }
    }
    let clusterd = doctor(node, "--volcano --driver-library=/dev/null")["clusterd"].to_string();
    assert!(clusterd.contains("no pod with the label app=clusterd runs"), "{clusterd}");
}

/// This takes a right away from the agent, and does not give it back.
pub fn finds_a_lost_rule_and_a_full_disk(node: &Node) {
    let mut role = node.get("clusterrole/npu-agent");
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "nodes/status");
    node.apply(&role.to_string());
    let rbac = eventually("the refusal", || {
        Some(doctor(node, "")["rbac"].clone()).filter(|check| check["status"] == "fail")
    });
    assert_eq!(rbac["seen"], serde_json::json!(["may not patch nodes/status"]));

    node.sh("kubectl exec -n kube-system ds/npu-agent -- sh -ec 'mkdir /tmp/small; mount -t tmpfs -o size=1m small /tmp/small'");
    let disk = || doctor(node, "--host-root=/tmp/small --driver-library=/dev/null")["disk"].clone();
    assert_eq!(disk()["status"], "pass");
    node.sh("kubectl exec -n kube-system ds/npu-agent -- dd if=/dev/zero of=/tmp/small/f bs=1k count=960");
    let full = disk();
    assert!(full["status"] == "fail" && full["seen"].to_string().contains("93.8%"), "{full:#}");
}

/// Each of these processes has CAP_SYS_ADMIN, and would claim the chips all the same.
pub fn cap_sys_admin_is_not_enough_for_the_driver(node: &Node) {
    let read_only_cgroup =
        r#"unshare -m sh -c 'mount -o remount,bind,ro /sys/fs/cgroup/memory; exec "$@"' sh"#;
    for (wrapper, reason) in [
        ("unshare -Urm", "user namespace"),
        (read_only_cgroup, "/sys/fs/cgroup/memory is read-only"),
        ("unshare -m setpriv --bounding-set=-sys_time", "25"),
    ] {
        let flags = "--json --kubelet=false --allow-unprivileged=false";
        let report =
            embedded(&node.sh(&format!("{wrapper} '{BINARY}' doctor {flags} || true")).into());
        for check in &report["checks"].as_array().unwrap()[..2] {
            assert!(
                check["status"] == "fail" && check["seen"].to_string().contains(reason),
                "{check}"
            );
        }

        // The mock agrees: it shows such a process only the chips whose nodes it has.
        let own_dev = r#"mount -t tmpfs tmpfs /dev; touch /dev/davinci3; exec "$0""#;
        let program = built("examples/list_chips");
        let listed = node.sh(&format!("{wrapper} sh -ec '{own_dev}' '{}'", program.display()));
        assert_eq!(listed, "Ascend910-3 910B3", "{wrapper}");
    }
}
