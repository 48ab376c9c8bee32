//! The host's files: those that the driver needs, and those that containers are given.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::allocation::allocate;
use crate::doctor::doctor;
use crate::node::*;

const ROOT_INFO: &str = "/etc/hccl_rootinfo.json";
const TOOL: &str = "/usr/local/Ascend/driver/tools/hccn_tool";

async fn mounts(node: &Node, id: &str) -> BTreeSet<String> {
    let response = allocate(node, &[id]).await.unwrap();
    response.mounts.into_iter().map(|mount| mount.host_path).collect()
}

/// An Atlas 850 whose driver needs UMDK, with the agent's temporary files inside the node.
async fn unified_bus_node(flags: &[&str]) -> Node {
    let mut node = Node::new("atlas-850");
    let mut build =
        node.wrapped(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/packaging/ub-driver"));
    assert!(build.arg(node.machine.host_root()).status().await.unwrap().success());
    let mut command = node.command(&["run"]);
    node.agent = Some(node.spawn(command.args(flags).env("TMPDIR", node.path(""))));
    node.unhealthy(&NONE).await;
    node
}

#[tokio::test]
async fn the_driver_and_its_tool_get_the_hosts_umdk_but_not_its_libc() {
    let node = unified_bus_node(&[]).await;
    let from_tool = [("id", "1"), ("port", "8")];
    node.metrics_when("a reading from hccn_tool", |page| {
        page.find("npu_chip_info_link_speed", &from_tool).is_some()
    })
    .await;

    let umdk = mounts(&node, "npu-1").await;
    let umdk = umdk.iter().filter(|path| !path.contains("Ascend") && path.starts_with("/usr"));
    let expected = [
        "/usr/bin/urma_admin",
        "/usr/lib64/libnl-3.so.200",
        "/usr/lib64/libummu.so.1",
        "/usr/lib64/liburma.so.0",
        "/usr/lib64/liburma.so.0.0.3",
        "/usr/lib64/urma",
    ];
    assert_eq!(Vec::from_iter(umdk), expected);
}

#[tokio::test]
async fn a_library_that_is_named_beside_the_hosts_libc_does_not_bring_that_libc() {
    let mut node = Node::new(SERVER);
    let library = node.host_path("/usr/lib64/libdcmi.so");
    fs::create_dir_all(node.host_path("/usr/lib64")).unwrap();
    fs::copy(mock_library(), &library).unwrap();
    fs::write(node.host_path("/usr/lib64/libc.so.6"), "another system's").unwrap();
    let mut command = node.command(&["run", "--driver-library"]);
    node.agent = Some(node.spawn(command.arg(library).env("NPU_MOCK_DIR", node.machine.dir())));
    node.unhealthy(&NONE).await;
}

#[tokio::test]
async fn a_host_without_umdk_keeps_its_libnl_to_itself() {
    let mut node = Node::new("atlas-850");
    fs::create_dir_all(node.host_path("/usr/lib64")).unwrap();
    fs::write(node.host_path("/usr/lib64/libnl-3.so.200"), "").unwrap();
    node.start(&[]);
    node.unhealthy(&NONE).await;
    assert!(!mounts(&node, "npu-0").await.iter().any(|path| path.starts_with("/usr/lib64")));

    doctor(&node, &[]).await.has("host-files", "pass", &[]);
    fs::create_dir_all(node.host_path("/sys/class/unified_bus")).unwrap();
    doctor(&node, &[]).await.has("host-files", "warn", &["liburma", "umdk-urma-lib"]);
}

#[tokio::test]
async fn a_950_is_not_given_a_root_info_file_that_would_break_its_jobs() {
    let node = Node::running("atlas-850", &[]).await;
    let becomes = async |given: bool| {
        eventually("the mounts to follow the file", async || {
            let response = allocate(&node, &["npu-0"]).await.ok()?;
            (response.mounts.iter().any(|mount| mount.host_path == ROOT_INFO) == given)
                .then_some(())
        })
        .await;
    };
    let (file, current) = (node.host_path(ROOT_INFO), r#"{"version": "2.0", "rank_list": []}"#);
    fs::write(&file, current).unwrap();
    becomes(true).await;

    fs::write(&file, "\u{feff}{\r\n\"a\": {\"version\": \"2.0\"},\r\n\"version\": \"1.0\"}")
        .unwrap();
    becomes(false).await;
    doctor(&node, &[]).await.has("host-files", "warn", &["version 1.0", "not given it"]);
    let through_runtime = doctor(&node, &["--inject=runtime"]).await;
    through_runtime.has("host-files", "fail", &["version 1.0", "Ascend Docker Runtime mounts"]);

    fs::write(&file, current).unwrap();
    becomes(true).await;
    // Docker makes a directory when it is asked to mount a file that is missing.
    fs::remove_file(&file).unwrap();
    fs::create_dir(&file).unwrap();
    becomes(false).await;
    doctor(&node, &[]).await.has("host-files", "warn", &["not a regular file"]);
}

#[tokio::test]
async fn an_older_server_gets_its_root_info_file_and_the_tool_that_gives_addresses() {
    let mut node = Node::new(SERVER);
    fs::write(node.host_path(ROOT_INFO), r#"{"version": "1.0"}"#).unwrap();
    fs::remove_file(node.host_path("/etc/hccn.conf")).unwrap();
    node.start(&[]);
    node.unhealthy(&NONE).await;
    let given = mounts(&node, "Ascend910-0").await;
    assert!(given.contains(ROOT_INFO) && given.contains(TOOL), "{given:?}");
    doctor(&node, &[]).await.has("host-files", "pass", &[]);
}

#[tokio::test]
async fn every_inject_mode_gives_the_same_nodes_files_and_variables() {
    let node = unified_bus_node(&["--inject=devices"]).await;
    let devices = allocate(&node, &["npu-1"]).await.unwrap();
    let nodes =
        BTreeSet::from_iter(devices.devices.iter().map(|device| device.container_path.clone()));
    let files = mounts(&node, "npu-1").await;

    let printed = node.command(&["cdi", "--print"]).env("TMPDIR", node.path("")).output().await;
    let spec: Value = serde_json::from_slice(&printed.unwrap().stdout).unwrap();
    let entry = spec["devices"].as_array().unwrap().iter().find(|device| device["name"] == "npu-1");
    let edits = &entry.unwrap()["containerEdits"];
    let listed = |list: &str, key: &str| -> BTreeSet<String> {
        let entries = edits[list].as_array().unwrap().iter();
        entries.map(|entry| entry[key].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(listed("deviceNodes", "path"), nodes);
    assert_eq!(listed("mounts", "hostPath"), files);
    let variables = devices.envs.iter().map(|(name, value)| format!("{name}={value}"));
    assert_eq!(edits["env"], Value::from_iter(variables));

    let node = unified_bus_node(&["--inject=runtime"]).await;
    let runtime = allocate(&node, &["npu-1"]).await.unwrap();
    assert_eq!(runtime.devices, devices.devices);
    assert!(devices.envs.iter().all(|(name, value)| runtime.envs.get(name) == Some(value)));
    // What is left over is in the runtime's base.list and ub_driver.list.
    let from_agent = mounts(&node, "npu-1").await;
    let left_over = [
        "/usr/bin/urma_admin",
        "/usr/lib64/libnl-3.so.200",
        "/usr/lib64/libummu.so.1",
        "/usr/lib64/liburma.so.0",
        "/usr/lib64/liburma.so.0.0.3",
        "/usr/lib64/urma",
        "/usr/local/Ascend/driver/lib64",
    ];
    assert_eq!(Vec::from_iter(files.symmetric_difference(&from_agent)), left_over);
}
