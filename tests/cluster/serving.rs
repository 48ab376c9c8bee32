use serde_json::{Value, json};

use crate::kubectl_plugin;
use crate::lab::eventually;
use crate::node::{ASCEND910, Node, SERVER, pod};

/// Prints each device node of the driver's that can be opened for reading and writing.
const OPEN_NODES: &str =
    "cd /dev; for node in davinci* devmm* hisi*; do : <>$node; echo $node; done";

#[test]
fn a_pod_gets_exactly_its_chips_and_can_load_the_driver() {
    let node = Node::serving(SERVER, "reset-idle: 100ms\nrecovery-delay: 100ms");
    assert_eq!(node.get("node/lab")["status"]["capacity"][ASCEND910], "8");
    a_reset_works_although_the_hosts_files_are_read_only(&node);
    node.run(&pod("first", 1));
    node.run(&pod("second", 2));

    let opened = node.exec("second", OPEN_NODES).unwrap();
    let expected = ["davinci1", "davinci2", "davinci_manager", "devmm_svm", "hisi_hdc"];
    assert_eq!(opened.lines().collect::<Vec<_>>(), expected);
    assert_eq!(node.exec("second", "list_chips").unwrap(), "Ascend910-1 910B3\nAscend910-2 910B3");
    let address = node.exec("second", "/usr/local/Ascend/driver/tools/hccn_tool -i 2 -ip -g");
    assert!(address.unwrap().starts_with("ipaddr:192.0.2.12\n"));
    let write = node.exec("second", "touch /usr/local/Ascend/driver/lib64/x").unwrap_err();
    assert!(write.contains("Read-only file system"), "{write}");
    let status =
        node.status_when("attribution", |status| status["chips"][2]["pods"][0]["pod"] == "second");
    assert_eq!(status["chips"][0]["pods"][0]["pod"], "first");

    // As recipes written for the vendor's plugin do: a parent of our mounts, and one of the same.
    let mut own_mounts = pod("own-mounts", 1);
    own_mounts["spec"]["volumes"] = json!([
        {"name": "driver", "hostPath": {"path": "/usr/local/Ascend/driver"}},
        {"name": "info", "hostPath": {"path": "/etc/ascend_install.info"}},
    ]);
    own_mounts["spec"]["containers"][0]["volumeMounts"] = json!([
        {"name": "driver", "mountPath": "/usr/local/Ascend/driver", "readOnly": true},
        {"name": "info", "mountPath": "/etc/ascend_install.info"},
    ]);
    node.run(&own_mounts);
    assert_eq!(node.exec("own-mounts", "list_chips").unwrap(), "Ascend910-3 910B3");
    cordoning_busy_chips_costs_no_free_one(&node);
}

/// The pods `first`, `second` and `own-mounts` have chips 0 to 3.
fn cordoning_busy_chips_costs_no_free_one(node: &Node) {
    // Chip 7 is idle, so it shows when kubelet has reported the cordons.
    for chip in [0, 1, 2, 3, 7] {
        node.agent(&format!("cordon {chip}")).unwrap();
    }
    node.allocatable(7);
    node.run(&pod("more", 3));
    assert_eq!(
        node.exec("more", "echo /dev/davinci[0-9]").unwrap(),
        "/dev/davinci4 /dev/davinci5 /dev/davinci6"
    );

    // While kubelet is paused, only the agent can lower the count.
    node.sh("kill -STOP $(</run/lab/kubelet.pid); kubectl delete pod second --wait=false");
    node.allocatable(5);
    node.sh("kill -CONT $(</run/lab/kubelet.pid)");
    node.agent("uncordon 1").unwrap();
    node.run(&pod("next", 1));
    assert_eq!(node.exec("next", "list_chips").unwrap(), "Ascend910-1 910B3");
}

fn a_reset_works_although_the_hosts_files_are_read_only(node: &Node) {
    eventually("the request to be accepted", || node.agent("reset 0").ok());
    let machine = "/usr/local/Ascend/driver/lib64/driver/machine/state.json";
    eventually("the reset", || {
        let log = node.agent_log();
        assert!(!log.contains("-8014"), "{log}");
        node.try_sh(&format!("jq -e '.resets != []' {machine}")).ok()
    });
    node.status_when("every chip to be offered again", |status| {
        status["chips"].as_array().is_some_and(|all| all.iter().all(|chip| chip["offered"] == true))
    });
    node.allocatable(8);
}

#[test]
fn a_job_runs_on_through_a_fault_a_kubelet_restart_a_driver_crash_and_an_upgrade() {
    let node = Node::serving(SERVER, "");
    let job = Node::incarnation(&node.run(&pod("job", 2)));
    let agent = Node::incarnation(&node.agent_pod());
    let fault_comes_and_goes = |chip: u32| {
        node.mock(&format!("raise {chip} 80E18402"));
        assert_eq!(node.allocatable(7)["status"]["capacity"][ASCEND910], "8");
        node.mock("mend");
        node.allocatable(8);
    };
    fault_comes_and_goes(0);

    node.control("restart-kubelet", &[]);
    fault_comes_and_goes(3);

    node.mock("crash");
    let logged = || {
        node.try_sh("kubectl logs -n kube-system ds/npu-agent")
            .ok()
            .filter(|log| log.contains("SIGSEGV"))
    };
    eventually("the crash", logged);
    fault_comes_and_goes(5);
    assert_eq!(Node::incarnation(&node.agent_pod()), agent);

    node.restart_agent();
    node.run(&pod("rest", 6));
    assert_eq!(Node::incarnation(&node.get("pod/job")), job);
    assert_eq!(node.exec("job", "list_chips").unwrap(), "Ascend910-0 910B3\nAscend910-1 910B3");
}

#[test]
fn a_driver_installed_late_is_served() {
    let node = Node::bare();
    node.deploy();
    node.status_when("an idle node", |status| status["idle"] == true && status["ready"] == true);
    node.sh("mknod /dev/davinci_manager_docker c 1 5");
    let unloadable = |status: &Value| {
        status["problems"][0].as_str().is_some_and(|problem| problem.contains("cannot load"))
    };
    node.status_when("the lack of a driver", unloadable);
    eventually("the pod to be unready", || {
        (node.agent_pod()["status"]["containerStatuses"][0]["ready"] == false).then_some(())
    });
    node.install_driver(SERVER);
    node.allocatable(8);
    kubectl_plugin::an_operator_and_a_user_find_out_what_is_wrong(&node);
    node.run(&pod("job", 1));
    assert_eq!(node.exec("job", "list_chips").unwrap(), "Ascend910-0 910B3");
}
