//! Both backends on one node.

use std::collections::BTreeSet;

use super::*;
use crate::api_server::ApiServer;

async fn both(machine: &str, flags: &[&str]) -> (Node, [PciCard; 3]) {
    let mut node = Node::new(machine);
    let cards = equip(&node);
    node.start(&[&[RULES], flags].concat());
    node.offers(FPGA, 3).await;
    (node, cards)
}

/// The one probe that has the Ascend library, or that lacks it.
async fn probe(node: &Node, ascend: bool) -> u32 {
    let has_library = |pid: &u32| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        maps.contains("libdcmi") || maps.contains("libnpu_hal_mock")
    };
    eventually("one probe for each backend", async || {
        let (with, without): (Vec<_>, Vec<_>) = node.probes().into_iter().partition(has_library);
        let ([with], [without]) = (&with[..], &without[..]) else { return None };
        Some(if ascend { *with } else { *without })
    })
    .await
}

fn lists(node: &Node, resource: &str) -> usize {
    node.kubelet.view().borrow().lists.iter().filter(|(name, _)| name == resource).count()
}

#[tokio::test]
async fn a_probe_that_is_killed_or_hangs_costs_the_other_backend_nothing() {
    let (node, _) = both(SERVER, &[QUICK_TIMEOUT]).await;
    node.offers(ASCEND910, 8).await;
    for (ascend, own, count, other) in [(true, ASCEND910, 8, FPGA), (false, FPGA, 3, ASCEND910)] {
        let (spared, told) = (probe(&node, !ascend).await, lists(&node, other));
        let killed = probe(&node, ascend).await;
        signal(killed, Signal::SIGKILL);
        eventually("a successor", async || (probe(&node, ascend).await != killed).then_some(()))
            .await;
        node.ready().await;
        signal(probe(&node, ascend).await, Signal::SIGSTOP);
        node.offers(own, 0).await;
        node.offers(own, count).await;
        assert_eq!((probe(&node, !ascend).await, lists(&node, other)), (spared, told));
    }
}

#[tokio::test]
async fn fpgas_are_served_while_the_ascend_driver_hangs_at_start_or_is_left_out() {
    let (mut node, _) = both(SERVER, &[]).await;
    node.offers(ASCEND910, 8).await;
    node.succeed("cordon 1").await;
    node.stop(Signal::SIGTERM).await;

    node.start(&ALONE);
    node.offers(FPGA, 3).await;
    assert_eq!(node.status().await["chips"].as_array().unwrap().len(), 3);
    node.stop(Signal::SIGTERM).await;

    node.mock("hang --call init").await;
    node.start(&[RULES, "--answer-timeout=10m"]);
    node.offers(FPGA, 3).await;
    node.not_ready("being opened").await;
    assert_eq!(lists(&node, ASCEND910), 0, "unchecked chips would fail waiting pods");
    node.mock("mend").await;
    assert!(!node.offers(ASCEND910, 7).await.contains(&"Ascend910-1".to_owned()));
}

#[tokio::test]
async fn a_reset_hits_no_fpga_and_waits_for_none() {
    let (node, _) = both(SERVER, &["--reset-idle=100ms"]).await;
    node.offers(ASCEND910, 8).await;
    node.kubelet.admit("job", FPGA, 3).await.unwrap();
    let (pid, told) = (probe(&node, false).await, lists(&node, FPGA));
    eventually("a reset", async || node.output("reset 0").await.status.success().then_some(()))
        .await;
    let done = [("chip", "Ascend910-0"), ("outcome", "succeeded")];
    node.metrics_when("its end", |page| {
        page.find("npu_agent_chip_resets_total", &done).is_some_and(|series| series.value == 1.0)
    })
    .await;
    assert_eq!((probe(&node, false).await, lists(&node, FPGA)), (pid, told));
}

#[tokio::test]
async fn sharing_modes_and_volcano_leave_fpgas_whole() {
    let cores = [&VOLCANO[..], &["--dynamic-vnpu"]].concat();
    for (flags, resource) in
        [(&["--share-count=2"][..], "huawei.com/Ascend310P"), (&cores, "huawei.com/npu-core")]
    {
        let (node, _) = both("atlas-300i-pro", flags).await;
        let chips = node.machine.spec().chips.len();
        node.kubelet_sees("parts of chips", |view| view.allocatable(resource).len() > chips).await;
        assert_eq!(node.kubelet.admit("job", FPGA, 1).await.unwrap().0, [IDS[0]]);
        let held = |status: &Value| status["chips"][chips]["pods"][0]["pod"] == "job";
        assert_eq!(node.status_when("the pod", held).await["chips"][chips]["reasons"], json!([]));
    }
}

#[tokio::test]
async fn the_vendors_series_and_objects_are_of_ascend_chips_alone() {
    let mut node = Node::new(SERVER);
    let (cards, api) = (equip(&node), ApiServer::serve(&node).await);
    cards[0].set_errors(PcieError::Fatal, 1).unwrap();
    node.start(&[RULES, "--node-name=node"]);
    node.offers(ASCEND910, 8).await;
    node.offers(FPGA, 2).await;
    let page = node.metrics().await;
    assert_eq!(
        [page.node("machine_npu_nums"), page.chip("npu_chip_info_health_status", 0)],
        [Some(8.0), Some(1.0)]
    );
    let named = page.0.iter().filter(|series| series.name.starts_with("npu_chip"));
    assert_eq!(
        BTreeSet::from_iter(named.filter_map(|series| series.labels.get("model_name"))).len(),
        1
    );
    assert!(page.find("npu_agent_probe_cpu_seconds_total", &[("backend", "pci")]).is_some());

    let written = async |what: &str, wanted: fn(&Value) -> bool| {
        eventually(what, async || api.objects().written.iter().rfind(|body| wanted(body)).cloned())
            .await
    };
    let patch = written("both backends' labels", |patch| {
        let labels = &patch["metadata"]["labels"];
        labels["example.com/board"] == "f3" && labels["accelerator"] == "huawei-Ascend910"
    })
    .await;
    let metadata = &patch["metadata"];
    let labels = ["accelerator-type", "npu-agent.io/healthy"].map(|key| &metadata["labels"][key]);
    assert_eq!(labels, ["module-910b-8", "8"]);
    let base = metadata["annotations"]["baseDeviceInfos"].as_str().unwrap();
    assert!(base.contains("Ascend910-7") && !base.contains("pci-"), "{base}");
    let report = written("the device info", |body| body["data"]["DeviceInfoCfg"].is_string()).await;
    assert!(!report.to_string().contains("pci-"), "{report}");
    written("the condition", |body| body["status"]["conditions"].to_string().contains(IDS[0]))
        .await;
    doctor(&node, &[RULES]).await.has("driver", "pass", &["the library loads", "pci: sysfs"]);
}
