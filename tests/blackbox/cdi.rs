use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::allocation::allocate;
use crate::node::*;

const CDI: [&str; 2] = ["--inject=cdi", "--cdi-dir=cdi"];
const FILE: &str = "npu-agent-huawei.com-Ascend910.json";

fn file(node: &Node) -> PathBuf {
    node.path("cdi").join(FILE)
}

fn spec(node: &Node) -> Value {
    fs::read(file(node)).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap())
}

fn edits<'a>(spec: &'a Value, name: &str) -> &'a Value {
    let entry =
        spec["devices"].as_array().into_iter().flatten().find(|device| device["name"] == name);
    entry.map_or(&Value::Null, |entry| &entry["containerEdits"])
}

fn chip_nodes(spec: &Value, name: &str) -> Vec<u32> {
    let nodes = edits(spec, name)["deviceNodes"].as_array().into_iter().flatten();
    nodes
        .filter_map(|node| node["path"].as_str()?.strip_prefix("/dev/davinci")?.parse().ok())
        .collect()
}

#[tokio::test]
async fn a_container_is_given_names_that_the_spec_resolves() {
    let node = Node::running(SERVER, &CDI).await;
    let response = allocate(&node, &["Ascend910-3", "Ascend910-0"]).await.unwrap();
    let names = ["huawei.com/Ascend910=Ascend910-0", "huawei.com/Ascend910=Ascend910-3"];
    assert_eq!(
        Vec::from_iter(response.cdi_devices.iter().map(|device| device.name.as_str())),
        names
    );
    let annotation = ("cdi.k8s.io/huawei.com_Ascend910".to_owned(), names.join(","));
    assert_eq!(response.annotations, [annotation].into());
    assert!(response.devices.is_empty() && response.mounts.is_empty() && response.envs.is_empty());

    let spec = spec(&node);
    assert_eq!([&spec["cdiVersion"], &spec["kind"]], ["0.5.0", ASCEND910]);
    let nodes = ["/dev/davinci3", "/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"];
    let files = [
        "/etc/ascend_install.info",
        "/etc/hccn.conf",
        "/usr/local/Ascend/driver/lib64",
        "/usr/local/Ascend/driver/tools/hccn_tool",
        "/usr/local/Ascend/driver/version.info",
    ];
    let options = ["rbind", "ro", "nosuid", "nodev"];
    let expected = json!({
        "deviceNodes": nodes.map(|path| {
            json!({"path": path, "hostPath": path, "permissions": "rw"})
        }),
        "mounts": files.map(|path| {
            json!({"hostPath": path, "containerPath": path, "options": options})
        }),
    });
    assert_eq!(edits(&spec, "Ascend910-3"), &expected);
}

#[tokio::test]
async fn k6_after_a_reboot_every_name_is_back_before_the_agent_registers() {
    let mut node = Node::running(SERVER, &CDI).await;
    let before = spec(&node);
    node.stop(Signal::SIGTERM).await;
    assert_eq!(spec(&node), before);

    // The folder is gone, and for now cannot be made. One chip does not come back.
    fs::remove_dir_all(node.path("cdi")).unwrap();
    fs::write(node.path("cdi"), "").unwrap();
    node.mock("drop 5 --as unlisted").await;
    node.start(&CDI);
    node.not_ready("cannot write the CDI spec").await;
    node.polls(5).await;
    assert_eq!(node.kubelet.view().borrow().open_streams, 0);

    fs::remove_file(node.path("cdi")).unwrap();
    node.unhealthy(&[5]).await;
    assert_eq!(edits(&spec(&node), "Ascend910-5"), edits(&before, "Ascend910-5"));
    assert_eq!(chip_nodes(&spec(&node), "all"), [0, 1, 2, 3, 4, 6, 7]);
}

#[tokio::test]
async fn k6_the_spec_follows_the_host_and_chips_without_one_are_withheld() {
    let mut node = Node::new(SERVER);
    node.mock("drop 7 --as unlisted").await;
    node.start(&CDI);
    node.kubelet_sees("7 chips", |view| {
        view.plugins.values().any(|plugin| plugin.devices.len() == 7)
    })
    .await;
    assert_eq!(chip_nodes(&spec(&node), "Ascend910-7"), NONE);
    node.mock("mend").await;
    node.unhealthy(&[]).await;
    assert_eq!(chip_nodes(&spec(&node), "Ascend910-7"), [7]);

    fs::create_dir_all(node.host_path("/usr/local/dcmi")).unwrap();
    let mounted = async || {
        edits(&spec(&node), "Ascend910-0").to_string().contains("/usr/local/dcmi").then_some(())
    };
    eventually("a new mount", mounted).await;
    fs::remove_file(file(&node)).unwrap();
    eventually("the file again", mounted).await;

    // Only a folder in the file's place stops root too.
    eventually("a blocked path", async || {
        let _ = fs::remove_file(file(&node));
        fs::create_dir(file(&node)).ok()
    })
    .await;
    node.unhealthy(&[0, 1, 2, 3, 4, 5, 6, 7]).await;
    let refusal = allocate(&node, &["Ascend910-0"]).await.unwrap_err();
    assert!(refusal.message().starts_with("cannot write the CDI spec"), "{refusal}");
    assert!(node.status().await["problems"].to_string().contains(FILE));
    fs::remove_dir(file(&node)).unwrap();
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn the_command_writes_a_spec_with_no_agent_and_says_how_to_use_it() {
    let node = Node::bare(machine_file(SERVER));
    node.mock("drop 2").await;
    let printed: Value =
        serde_json::from_str(&node.succeed("cdi --print --cdi-dir=cdi").await).unwrap();
    assert!(!node.path("cdi").exists());
    assert_eq!(chip_nodes(&printed, "all"), [0, 1, 3, 4, 5, 6, 7]);
    assert_eq!(chip_nodes(&printed, "Ascend910-2"), [2]);

    let output = node.output("cdi --cdi-dir=cdi").await;
    assert!(text(&output.stdout).contains("--device huawei.com/Ascend910=Ascend910-0 "));
    assert!(text(&output.stderr).contains("Ascend910-2 does not answer"));
    assert_eq!(spec(&node), printed);
    assert_eq!(fs::read_dir(node.path("cdi")).unwrap().count(), 1);
    assert_eq!(file(&node).metadata().unwrap().mode() & 0o777, 0o644);

    node.mock("hang").await;
    assert!(node.fail("cdi --cdi-dir=cdi --timeout=300ms").await.contains("within 300ms"));
    node.mock("crash --always").await;
    assert!(node.fail("cdi --cdi-dir=cdi").await.contains("SIGSEGV"));
    assert_eq!(spec(&node), printed);
}

#[tokio::test]
async fn a_950s_entry_has_its_logical_node_and_its_variable() {
    let node = Node::bare(machine_file("atlas-850"));
    let spec: Value =
        serde_json::from_str(&node.succeed("cdi --print --driver-mounts=false").await).unwrap();
    assert_eq!(chip_nodes(&spec, "npu-1"), [5]);
    let variable = "HCCL_TOPO_FILE_PATH=/usr/local/Ascend/driver/topo/950/atlas_850_1.json";
    assert_eq!(edits(&spec, "npu-1")["env"], json!([variable]));
    assert_eq!(edits(&spec, "npu-1")["mounts"], Value::Null);
}
