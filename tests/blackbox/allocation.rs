use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use npu_kubelet::device_plugin::{
    AllocateRequest, ContainerAllocateRequest, ContainerAllocateResponse,
};
use serde_json::json;
use tonic::Status;

use crate::node::*;

const CONTROL: [&str; 3] = ["/dev/davinci_manager", "/dev/hisi_hdc", "/dev/devmm_svm"];

pub async fn allocate(node: &Node, ids: &[&str]) -> Result<ContainerAllocateResponse, Status> {
    let mut plugin = node.kubelet.view().borrow().plugins.values().next().unwrap().client.clone();
    let device_ids = ids.iter().map(|id| id.to_string()).collect();
    let request =
        AllocateRequest { container_requests: vec![ContainerAllocateRequest { device_ids }] };
    Ok(plugin.allocate(request).await?.into_inner().container_responses.remove(0))
}

fn nodes(response: &ContainerAllocateResponse) -> Vec<&str> {
    assert!(
        response
            .devices
            .iter()
            .all(|device| device.permissions == "rw" && device.host_path == device.container_path)
    );
    response.devices.iter().map(|device| device.host_path.as_str()).collect()
}

fn mounts(response: &ContainerAllocateResponse) -> Vec<&str> {
    assert!(
        response
            .mounts
            .iter()
            .all(|mount| mount.read_only && mount.host_path == mount.container_path)
    );
    response.mounts.iter().map(|mount| mount.host_path.as_str()).collect()
}

#[tokio::test]
async fn i1_each_kind_of_id_goes_where_it_belongs() {
    let node = Node::running("atlas-300i-pro", &["--inject=runtime"]).await;
    let response = allocate(&node, &["Ascend310P-5"]).await.unwrap();
    assert_eq!(nodes(&response).last(), Some(&"/dev/davinci5"));
    assert_eq!(response.envs["ASCEND_VISIBLE_DEVICES"], "5");
    let chip = &node.status().await["chips"][3];
    assert_eq!(json!([chip["physical_id"], chip["logical_id"], chip["card_id"]]), json!([5, 3, 7]));
    let labels = [("id", "5"), ("pcie_bus_info", "0000:82:00.0")];
    assert!(node.metrics().await.find("npu_chip_info_name", &labels).is_some());
}

#[tokio::test]
async fn i1_a_950_is_named_by_its_physical_id_and_opened_by_its_logical_one() {
    let node = Node::running("atlas-850", &["--inject=runtime"]).await;
    fs::write(node.host_path("/dev/devmm_svm"), "").unwrap();
    node.metrics_when("a new probe", |page| {
        page.node("npu_agent_probe_restarts_total") == Some(1.0)
    })
    .await;
    let response = allocate(&node, &["npu-1"]).await.unwrap();
    let expected = [
        "/dev/davinci_manager",
        "/dev/hisi_hdc",
        "/dev/uburma/udma0",
        "/dev/ummu/tid",
        "/dev/davinci5",
    ];
    assert_eq!(nodes(&response), expected);
    assert_eq!(response.envs["ASCEND_VISIBLE_DEVICES"], "5");
}

#[tokio::test]
async fn a_950_is_told_its_topology_file() {
    for (machine, stem) in
        [("atlas-350", "350_3"), ("atlas-850", "850_1"), ("atlas-950-superpod", "950_1")]
    {
        let node = Node::running(machine, &[]).await;
        let file = format!("/usr/local/Ascend/driver/topo/950/atlas_{stem}.json");
        let expected = BTreeMap::from([("HCCL_TOPO_FILE_PATH".to_owned(), file)]);
        assert_eq!(allocate(&node, &["npu-0"]).await.unwrap().envs, expected);
    }
}

#[tokio::test]
async fn i2_under_the_vendors_runtime_nodes_are_declared_beside_its_variables() {
    let mut node = Node::new("atlas-900-a3");
    node.agent = Some(node.spawn(node.command(&["run"]).env("ASCEND_DOCKER_RUNTIME", "True")));
    node.unhealthy(&[]).await;
    let response = allocate(&node, &["Ascend910-10", "Ascend910-2"]).await.unwrap();

    let variables = [("ASCEND_RUNTIME_OPTIONS", ""), ("ASCEND_VISIBLE_DEVICES", "2,10")];
    assert_eq!(response.envs, variables.map(|(name, value)| (name.into(), value.into())).into());
    assert_eq!(nodes(&response), [&CONTROL[..], &["/dev/davinci2", "/dev/davinci10"]].concat());
    let not_in_the_runtimes_lists = [
        "/etc/ascend_install.info",
        "/etc/hccn.conf",
        "/usr/local/Ascend/driver/tools/hccn_tool",
        "/usr/local/Ascend/driver/version.info",
    ];
    assert_eq!(mounts(&response), not_in_the_runtimes_lists);
}

#[tokio::test]
async fn i3_a_stock_runtime_gets_nodes_and_the_driver_files_that_exist() {
    let mut node = Node::new(SERVER);
    for folder in ["/usr/local/bin", "/usr/local/sbin"] {
        fs::create_dir_all(node.host_path(folder)).unwrap();
    }
    symlink("/usr/local/Ascend/driver/version.info", node.host_path("/usr/local/bin/npu-smi"))
        .unwrap();
    symlink("/nowhere", node.host_path("/usr/local/sbin/npu-smi")).unwrap();
    fs::remove_file(node.host_path("/dev/hisi_hdc")).unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;

    let response = allocate(&node, &["Ascend910-3", "Ascend910-0"]).await.unwrap();
    assert_eq!(
        nodes(&response),
        ["/dev/davinci_manager", "/dev/devmm_svm", "/dev/davinci0", "/dev/davinci3"]
    );
    let expected = [
        "/etc/ascend_install.info",
        "/etc/hccn.conf",
        "/usr/local/Ascend/driver/lib64",
        "/usr/local/Ascend/driver/tools/hccn_tool",
        "/usr/local/Ascend/driver/version.info",
        "/usr/local/bin/npu-smi",
    ];
    assert_eq!(mounts(&response), expected);
    assert_eq!(response.envs, BTreeMap::new());
}

#[tokio::test]
async fn mounts_can_be_switched_off() {
    let node = Node::running(SERVER, &["--driver-mounts=false"]).await;
    let response = allocate(&node, &["Ascend910-1"]).await.unwrap();
    assert_eq!((mounts(&response).len(), nodes(&response).len()), (0, 4));
}

#[tokio::test]
async fn the_mock_backend_asks_nothing_of_the_real_host() {
    let node = Node::running(SERVER, &["--backend=mock"]).await;
    let response = allocate(&node, &["Ascend910-1"]).await.unwrap();
    assert!(
        response.mounts.is_empty()
            && response.devices.iter().all(|device| device.host_path == "/dev/null")
    );
    assert_eq!(response.devices[3].container_path, "/dev/davinci1");
}

#[tokio::test]
async fn an_unknown_or_unfit_chip_is_refused_by_name() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("raise 2 80E0020B").await;
    node.unhealthy(&[2]).await;
    let refusal =
        async |id| allocate(&node, &["Ascend910-0", id]).await.unwrap_err().message().to_owned();
    assert_eq!(refusal("Ascend910-2").await, "Ascend910-2 is unfit: HBM critically hot");
    assert_eq!(
        refusal("Ascend910-8").await,
        "this node has no huawei.com/Ascend910 \"Ascend910-8\""
    );
}

#[tokio::test]
async fn status_follows_which_pod_holds_each_chip() {
    let mut node = Node::running(SERVER, &[]).await;
    node.kubelet.record("other", "example.com/other", vec!["Ascend910-7".into()]);
    node.admit("train", 2).await;
    let holder = json!([{"namespace": "default", "pod": "train", "container": "main"}]);
    let status = node.status_when("the pod", |status| status["chips"][1]["pods"] == holder).await;
    assert_eq!(status["chips"][7]["pods"], json!([]));

    node.kubelet.start().unwrap();
    node.kubelet.remove("train");
    node.status_when("no pod", |status| {
        status["chips"][1]["pods"] == json!([]) && status["problems"] == json!([])
    })
    .await;
}
