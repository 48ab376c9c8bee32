use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use npu_hal_mock::CATALOGUE;
use serde_json::{Value, json};

use crate::node::*;

const LIBRARY: &str = "/usr/local/Ascend/driver/lib64/driver/libdcmi.so";

fn column(status: &Value, field: &str) -> Value {
    status["chips"].as_array().unwrap().iter().map(|chip| chip[field].clone()).collect()
}

#[tokio::test]
async fn every_server_is_recognised_through_both_faces_of_the_mock() {
    // Machine, resource, board, chips, wiring groups, memory in MiB.
    let expected = [
        ("atlas-200t-a2-box16", "Ascend910", "Atlas 200T A2 Box16", 16, 2, 65536),
        ("atlas-300i-a2", "Ascend910", "Atlas 300I A2", 4, 0, 32768),
        ("atlas-300i-duo", "Ascend310P", "Atlas 300I Duo", 6, 3, 44280),
        ("atlas-300i-pro", "Ascend310P", "Atlas 300I Pro or 300V", 4, 0, 21527),
        ("atlas-300i", "Ascend310", "Atlas 300I", 8, 2, 7759),
        ("atlas-300t-a2", "Ascend910", "Atlas 300T A2", 2, 0, 65536),
        ("atlas-300t", "Ascend910", "Atlas 300T", 2, 0, 32768),
        ("atlas-300v", "Ascend310P", "Atlas 300I Pro or 300V", 2, 0, 44250),
        ("atlas-350", "npu", "Atlas 350, in fours", 8, 2, 131072),
        ("atlas-800-9000", "Ascend910", "Atlas 800", 8, 2, 32768),
        ("atlas-800i-a2", "Ascend910", "Atlas 800I A2 without HCCS", 8, 0, 32768),
        ("atlas-800t-a2", "Ascend910", "Atlas 800 or 900 A2", 8, 1, 65536),
        ("atlas-850", "npu", "Atlas 850", 8, 1, 131072),
        ("atlas-900-a3", "Ascend910", "Atlas A3", 16, 8, 65536),
        ("atlas-9000-a3", "Ascend910", "Atlas A3", 8, 4, 65536),
        ("atlas-950-superpod", "npu", "Atlas 950 SuperPoD", 8, 1, 131072),
    ];
    assert_eq!(expected.len(), CATALOGUE.len());
    for (machine, kind, board, chips, groups, memory) in expected {
        for backend in ["--backend=ascend", "--backend=mock"] {
            let node = Node::running(machine, &[backend]).await;
            let ids = node.kubelet.view().borrow().allocatable(&format!("huawei.com/{kind}"));
            assert_eq!((ids.len(), &ids[0]), (chips, &format!("{kind}-0")), "{machine}");

            let read = |status: &Value| {
                status["chips"][0]["readings"]
                    .as_object()
                    .unwrap()
                    .values()
                    .all(|reading| !reading.is_null())
            };
            let status = node.status_when(machine, read).await;
            assert_eq!(column(&status, "board"), json!(vec![board; chips]));
            assert_eq!(status["chips"][0]["readings"]["memory_total_mib"], f64::from(memory));
            let wired = column(&status, "wiring_group");
            let wired: BTreeSet<_> =
                wired.as_array().unwrap().iter().filter_map(Value::as_u64).collect();
            assert_eq!(wired.len(), groups, "{machine}");
            assert_eq!(
                node.metrics().await.node("npu_agent_driver_errors_total"),
                None,
                "{machine}"
            );
        }
    }
}

#[tokio::test]
async fn kubelet_gets_each_chips_numa_node_from_sysfs_and_none_is_made_up() {
    for (machine, expected) in
        [("atlas-800i-a2", vec![6, 0, 6, 0, 4, 2, 4, 2]), ("atlas-9000-a3", vec![])]
    {
        let node = Node::running(machine, &[]).await;
        let devices = node.kubelet.view().borrow().plugins[ASCEND910].devices.clone();
        let nodes = devices
            .into_iter()
            .filter_map(|device| device.topology)
            .flat_map(|topology| topology.nodes);
        assert_eq!(nodes.map(|numa_node| numa_node.id).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn s1_a_late_card_appears_and_the_others_keep_their_ids() {
    let mut node = Node::new("atlas-300i-pro");
    node.mock("drop 2 --as unlisted").await;
    node.start(&[]);
    let status = node.status_when("readiness", |status| status["ready"] == true).await;
    assert_eq!(column(&status, "id"), json!(["Ascend310P-0", "Ascend310P-3", "Ascend310P-5"]));
    assert_eq!(column(&status, "logical_id"), json!([0, 1, 2]));

    node.mock("mend").await;
    node.unhealthy(&[]).await;
    assert_eq!(column(&node.status().await, "logical_id"), json!([0, 1, 2, 3]));
    assert!(node.history().concat().iter().all(|chip| *chip == 2), "{:?}", node.history());
    assert_eq!(node.kubelet.view().borrow().registrations, 1);
}

#[tokio::test]
async fn s1_a_late_950_is_noticed_by_its_device_node_alone() {
    let mut node = Node::new("atlas-350");
    node.mock("drop 0 --as unlisted").await;
    node.start(&[]);
    node.kubelet_sees("7 chips", |view| view.allocatable("huawei.com/npu").len() == 7).await;
    let (_, given) = node.kubelet.admit("job", "huawei.com/npu", 1).await.unwrap();
    assert_eq!(given.devices.last().unwrap().host_path, "/dev/davinci1");
    node.mock("mend").await;
    node.unhealthy(&[]).await;
}

#[tokio::test]
async fn s2_an_unknown_chip_is_offered_by_its_own_name_with_one_warning_and_no_wiring() {
    let mut node = Node::bare(&machine_file("atlas-800-9000").replace("910ProB", "910Z9"));
    node.kubelet.start().unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.mock("crash").await;
    node.metrics_when("a new probe", |page| {
        page.node("npu_agent_probe_restarts_total") == Some(1.0)
    })
    .await;

    let status = node.status().await;
    assert_eq!(column(&status, "model"), json!(vec!["910Z9"; 8]));
    assert_eq!(column(&status, "wiring_group"), json!(vec![(); 8]));
    assert_eq!(node.log().matches("unknown chip or board").count(), 1);
}

#[tokio::test]
async fn s3_a_failed_init_is_not_an_empty_node_and_the_second_interface_is_used() {
    let mut node = Node::new("atlas-850");
    node.mock("fail --call init --status -8009").await;
    node.start(&[]);
    node.not_ready("dcmi_init: not supported (-8255); dcmiv2_init: failed (-8009)").await;
    assert_eq!(node.metrics().await.node("machine_npu_nums"), None);
    assert_eq!(node.kubelet.view().borrow().registrations, 0);

    node.mock("mend").await;
    node.unhealthy(&[]).await;
    node.ready().await;
}

#[tokio::test]
async fn s4_a_library_that_cannot_load_is_named_and_tried_again() {
    let mut node = Node::new(SERVER);
    let library = node.host_path(LIBRARY);
    fs::write(&library, "x".repeat(4096)).unwrap();
    node.start(&[]);
    let why = node.not_ready(&format!("{}: invalid ELF header", library.display())).await;
    assert!(why.contains("/usr/local/dcmi/libdcmi.so: cannot open shared object file"), "{why}");
    assert_eq!(node.get("/healthz").await.0, 200);

    node.machine.install_library(&mock_library()).unwrap();
    node.unhealthy(&[]).await;
    assert_eq!(node.log().matches("invalid ELF header").count(), 1);
}

#[tokio::test]
async fn s5_starting_running_and_stopping_only_read() {
    let mut node = Node::running("atlas-900-a3", &[]).await;
    node.mock("raise 3 80E18000").await;
    node.unhealthy(&[3]).await;
    let asked = || node.calls().contains(&"lq_dcmi_get_fault_info".to_owned());
    eventually("the switches to be read", async || asked().then_some(())).await;
    node.stop(Signal::SIGTERM).await;
    let others: BTreeSet<_> =
        node.calls().into_iter().filter(|call| !call.contains("dcmi_get_")).collect();
    assert_eq!(Vec::from_iter(others), ["dcmi_init", "dcmi_subscribe_fault_event", "lq_dcmi_init"]);
}

#[tokio::test]
async fn without_cap_sys_admin_the_driver_is_never_touched() {
    let mut node = Node::new(SERVER);
    let root = node.machine.dir().metadata().unwrap().uid() == 0;
    let mut command = node.wrapped(if root { "setpriv" } else { BINARY });
    if root {
        command.args(["--bounding-set=-sys_admin", "--inh-caps=-all", BINARY]);
    }
    node.agent = Some(node.spawn(command.args(["run", "--allow-unprivileged=false"])));
    node.not_ready("without CAP_SYS_ADMIN").await;
    assert_eq!(node.calls(), [""; 0]);
}

#[tokio::test]
async fn an_old_library_loses_only_the_features_that_it_lacks() {
    let missing = "missing-symbols: [dcmi_get_device_chip_info_v2, dcmi_subscribe_fault_event, \
                   dcmi_get_device_multi_utilization_rate, dcmi_get_device_voltage]\n";
    let mut node = Node::bare(&(missing.to_owned() + machine_file(SERVER)));
    node.kubelet.start().unwrap();
    node.start(&["--backend=mock"]);
    node.unhealthy(&[]).await;
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[1]).await;

    let page = node
        .metrics_when("readings", |page| page.chip("npu_chip_info_temperature", 0).is_some())
        .await;
    assert_eq!(page.chip("npu_chip_info_overall_utilization", 0), Some(0.0));
    assert_eq!(page.chip("npu_chip_info_voltage", 0), None);
    assert_eq!(page.node("npu_agent_driver_errors_total"), None);
}

#[tokio::test]
async fn an_upgraded_driver_is_loaded_with_its_folders_on_the_library_path() {
    let node = Node::running(SERVER, &[]).await;
    let first = node.probes();
    node.machine.install_library(&mock_library()).unwrap();
    let probe = eventually("one new probe", async || {
        Some(node.probes()).filter(|probes| probes.len() == 1 && *probes != first)
    })
    .await;

    let environment = text(&fs::read(format!("/proc/{}/environ", probe[0])).unwrap());
    let folder = node.host_path("/usr/local/Ascend/driver/lib64");
    assert!(environment.contains(&format!("LD_LIBRARY_PATH={0}:{0}/driver:", folder.display())));
    assert_eq!(node.history(), [NONE]);
}

#[tokio::test]
async fn a_library_can_be_named() {
    let mut node = Node::new(SERVER);
    let moved = node.host_path(LIBRARY).with_file_name("elsewhere.so");
    fs::rename(node.host_path(LIBRARY), &moved).unwrap();
    node.start(&["--driver-library", moved.to_str().unwrap()]);
    node.unhealthy(&[]).await;
}
