//! The checks of the driver, the chips and their device nodes.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::{Report, doctor, put};
use crate::node::*;

#[tokio::test]
async fn a_sound_node_passes_and_is_only_read() {
    let node = Node::new(SERVER);
    (doctor(&node, &[]).await)
        .has("privileges", "pass", &[])
        .has("driver", "pass", &["loads and starts"])
        .has("chips", "pass", &["8 x 910B3 as huawei.com/Ascend910"])
        .has("driver-calls", "pass", &["all chips: answered health, utilization"])
        .has("device-nodes", "pass", &["all 11"])
        .has("agent", "skipped", &[])
        .has("kubelet", "pass", &[])
        .has("pod-resources", "pass", &[])
        .has("other-plugin", "pass", &[]);
    let others: BTreeSet<_> =
        node.calls().into_iter().filter(|call| !call.starts_with("dcmi_get_")).collect();
    assert_eq!(Vec::from_iter(others), ["dcmi_init", "dcmi_subscribe_fault_event"]);
    assert!(!node.path("state").exists() && !node.path("admin.sock").exists());
    assert!(node.kubelet.view().borrow().plugins.is_empty());
}

#[tokio::test]
async fn a_missing_library_and_a_missing_dependency_have_their_own_cures() {
    let node = Node::new(SERVER);
    let flag = format!("--driver-library={}", node.path("libdcmi.so").display());
    (doctor(&node, &[&flag]).await)
        .has("driver", "fail", &["No such file", "Install the Ascend driver"])
        .has("chips", "skipped", &[]);
    let build = "cc -shared -xc /dev/null -o libgone.so &&
                 cc -shared -xc /dev/null -o libdcmi.so -Wl,--no-as-needed -L. -lgone && rm libgone.so";
    assert!(node.wrapped("sh").args(["-c", build]).status().await.unwrap().success());
    doctor(&node, &[&flag]).await.has("driver", "fail", &["The library needs libgone.so."]);
}

#[tokio::test]
async fn without_privileges_the_driver_is_left_alone() {
    let node = Node::new(SERVER);
    let unprivileged = async |flag| {
        let root = node.machine.dir().metadata().unwrap().uid() == 0;
        let mut command = node.wrapped(if root { "setpriv" } else { BINARY });
        if root {
            command.args(["--bounding-set=-sys_admin", "--inh-caps=-all", BINARY]);
        }
        Report::of(command.args(["doctor", "--json", flag])).await
    };
    (unprivileged("--allow-unprivileged=false").await)
        .has("privileges", "fail", &["privileged: true"])
        .has("driver", "fail", &["`privileges`"]);
    assert_eq!(node.calls(), [""; 0]);

    fs::create_dir_all(node.host_path("/proc/1/ns")).unwrap();
    symlink("mnt:[1]", node.host_path("/proc/1/ns/mnt")).unwrap();
    unprivileged("--allow-unprivileged").await.has("privileges", "warn", &["lock workloads out"]);
}

#[tokio::test]
async fn faults_and_calls_are_named_with_their_chips() {
    let node = Node::new(SERVER);
    node.mock("fail --call voltage --status=-8255").await;
    let unsupported = "all chips: dcmi_get_device_voltage: not supported";
    doctor(&node, &[]).await.has("driver-calls", "pass", &[unsupported]);
    node.mock("mend").await;
    for line in ["raise 1 80E18402", "raise 2 80E18402", "drop 3", "fail 4 --call temperature"] {
        node.mock(line).await;
    }
    node.mock("fail 5 --call device_health").await;
    (doctor(&node, &[]).await)
        .has("chips", "fail", &["chips 1,2: fault 80E18402", "explain 80E18402", "lspci"])
        .has("driver-calls", "fail", &["chip 4: dcmi_get_device_temperature: "])
        .has("driver-calls", "fail", &["chip 5: dcmi_get_device_health: ", "npu-smi info"]);
}

#[tokio::test]
async fn a_driver_that_hangs_or_crashes_is_reported() {
    let node = Node::new(SERVER);
    node.mock("hang 2 --call device_health").await;
    node.mock("hang 6 --call ecc").await;
    (doctor(&node, &["--answer-timeout=5s"]).await)
        .has("driver-calls", "fail", &["chip 2: no answer to the health call", "dmesg"])
        .has("driver-calls", "fail", &["chip 6: no answer to the readings of ecc"]);
    node.mock("hang").await;
    doctor(&node, &[QUICK_TIMEOUT]).await.has("driver", "fail", &["no answer", "dcmi_init"]);
    node.mock("mend").await;
    node.mock("crash --always").await;
    doctor(&node, &[]).await.has("driver", "fail", &["SIGSEGV", "Reinstall"]);
}

#[tokio::test]
async fn i4_the_group_that_a_hardened_pod_needs_is_named() {
    let node = Node::new(SERVER);
    let chmod = |mode| {
        for entry in fs::read_dir(node.host_path("/dev")).unwrap() {
            fs::set_permissions(entry.unwrap().path(), Permissions::from_mode(mode)).unwrap();
        }
    };
    let gid = node.host_path("/dev/davinci0").metadata().unwrap().gid();
    put(&node, "/etc/group", &format!("other:x:{}:\nHwHiAiUser:x:{gid}:\n", gid + 1));
    chmod(0o660);
    let words = [format!("group {gid} (HwHiAiUser)"), format!("supplementalGroups: [{gid}]")];
    doctor(&node, &[]).await.has("device-group", "warn", &[&words[0], &words[1]]);
    chmod(0o600);
    doctor(&node, &[]).await.has("device-group", "warn", &["/dev/davinci7", "0660"]);
    chmod(0o666);
    fs::remove_file(node.host_path("/dev/davinci_manager")).unwrap();
    (doctor(&node, &[]).await).has("device-group", "pass", &["any user"]).has(
        "device-nodes",
        "fail",
        &["/dev/davinci_manager", "host-root"],
    );
}
