use std::collections::BTreeSet;
use std::fs;

use crate::node::*;
use crate::page::Page;

const TOOL: &str = "usr/local/Ascend/driver/tools/hccn_tool";
const CONFIGURATION: &str = "metricConfiguration.json";

/// Waits until chip 1 has all these values. A name may be followed by `label=value`s.
async fn shows(node: &Node, expected: &[(&str, f64)]) -> Page {
    let has = |page: &Page, (series, value): &(&str, f64)| {
        let mut words = series.split(' ');
        let name = format!("npu_chip_{}", words.next().unwrap());
        let labels: Vec<_> =
            words.filter_map(|word| word.split_once('=')).chain([("id", "1")]).collect();
        page.find(&name, &labels).is_some_and(|series| series.value == *value)
    };
    for one in expected {
        node.metrics_when(one.0, |page| has(page, one)).await;
    }
    node.metrics().await
}

#[tokio::test]
async fn a_910b_shows_its_links_and_its_port() {
    let node = Node::running(SERVER, &[]).await;
    #[rustfmt::skip]
    let page = shows(&node, &[
        ("info_network_status", 1.0), ("info_link_status", 1.0), ("link_speed", 200_000.0),
        ("link_up_num", 2.0), ("info_bandwidth_tx", 12.5), ("info_bandwidth_rx", 13.5),
        ("mac_rx_pause_num", 1.0), ("roce_tx_all_pkt_num", 4096.0), ("info_rx_fcs_num", 19.0),
        ("optical_state", 1.0), ("optical_vcc", 3280.5), ("optical_temp", 41.0),
        ("optical_tx_power_3", 1.3), ("optical_rx_power_0", 0.9),
        ("info_hccs_statistic_info_tx_cnt_1", 5001.0), ("info_hccs_statistic_info_rx_cnt_7", 6007.0),
        ("info_hccs_statistic_info_crc_err_cnt_2", 2.0), ("info_hccs_bandwidth_info_profiling_time", 200.0),
        ("info_pcie_tx_p_bw pcie_bw_type=minPcieBw", 10.0), ("info_pcie_rx_p_bw pcie_bw_type=maxPcieBw", 48.0),
        ("info_pcie_rx_cpl_bw pcie_bw_type=avgPcieBw", 64.0),
    ]).await;
    assert_eq!(page.node("npu_chip_info_sio_crc_tx_err_cnt"), None);
    assert_eq!(page.node("npu_agent_driver_errors_total"), None);

    node.mock("link 1 down").await;
    let page = shows(&node, &[("info_network_status", 0.0), ("info_link_status", 0.0)]).await;
    assert_eq!(page.chip("npu_chip_info_link_status", 0), Some(1.0));
    node.metrics_when("no speed", |page| page.chip("npu_chip_link_speed", 1).is_none()).await;
}

#[tokio::test]
async fn an_a3_counts_in_64_bits_and_shows_only_the_links_that_it_has() {
    let node = Node::running("atlas-9000-a3", &[]).await;
    let sent = ("info_hccs_statistic_info_tx_cnt_2", 21_474_836_482.0);
    let page = shows(&node, &[("info_sio_crc_rx_err_cnt", 2.0), sent]).await;
    assert_eq!(page.node("npu_chip_info_hccs_statistic_info_tx_cnt_1"), None);
}

#[tokio::test]
async fn a_950_shows_each_port() {
    let node = Node::running("atlas-850", &[]).await;
    #[rustfmt::skip]
    let page = shows(&node, &[
        ("info_link_status udie=0 port=4", 1.0), ("info_link_status udie=0 port=5", 0.0),
        ("info_link_speed udie=1 port=8", 400.0), ("info_bandwidth_tx port=4", 40.5),
        ("info_bandwidth_tx port=5", 0.0), ("info_bandwidth_rx port=8", 81.5),
        ("info_optical_index_num port=8", 4.0), ("info_optical_rx_power_1 port=8", -2.1),
        ("info_ub_ipv4_pkt_cnt_rx port=8", 800.0), ("info_crc_error_sum port=8", 839.0),
        ("info_core_mib_txbadoctets port=4", 447.0),
    ]).await;
    assert!(page.find("npu_chip_info_core_mib_txbadoctets", &[("port", "8")]).is_none());
    assert!(page.find("npu_chip_info_link_speed", &[("port", "5")]).is_none());
}

#[tokio::test]
async fn a_950_with_an_old_library_takes_its_counters_from_the_tool() {
    let missing = "missing-symbols: [dcmiv2_get_port_pkt_stats_info]\n";
    let mut node = Node::bare(&(machine_file("atlas-850").to_owned() + missing));
    node.kubelet.start().unwrap();
    node.start(&["--backend=mock"]);
    node.unhealthy(&[]).await;
    shows(&node, &[("info_crc_error_sum port=8", 7.0)]).await;
}

#[tokio::test]
async fn every_name_of_the_reference_is_shown_by_some_machine() {
    let names = include_str!("../../docs/reference/vendor-metrics.md").lines();
    let names = names.filter_map(|line| line.strip_prefix("| `")?.split(['`', '[']).next());
    let unseen: BTreeSet<_> =
        names.map(|name| name.replace("{1..7}", "7").replace("{0..3}", "3")).collect();
    assert!(unseen.len() > 100);
    let mut nodes = Vec::new();
    for machine in [SERVER, "atlas-850", "atlas-300i-duo"] {
        nodes.push(Node::running(machine, &[]).await);
    }
    nodes[2].mock("make-vnpu 0 vir02").await;
    nodes[2].kubelet.record(
        "infer",
        "huawei.com/Ascend310P-2c",
        vec!["Ascend310P-2c-100-0".into()],
    );
    nodes[0].admit("train", 1).await;
    nodes[0].mock("add-process 0 4242").await;
    nodes[0].mock("raise 3 80E18402").await;
    let unseen = std::cell::RefCell::new(unseen);
    eventually("every name", async || {
        for node in &nodes {
            let page = node.metrics().await;
            unseen.borrow_mut().retain(|name| page.node(name).is_none());
        }
        unseen.borrow().is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_process_is_its_pods_only_if_it_runs_in_a_container() {
    let node = Node::running(SERVER, &[]).await;
    let id = "c0ffee12".repeat(8);
    node.admit("train", 1).await;
    node.mock("add-process 0 4242 --memory-mb 500").await;
    node.mock("add-process 0 4243 --memory-mb 20").await;
    let cgroup = format!("0::/kubepods.slice/cri-containerd-{id}.scope\n");
    fs::write(node.host_path("proc/4242/cgroup"), cgroup).unwrap();

    let container = [("npuID", "0"), ("containerID", &id), ("containerName", "default_train_main")];
    let page = node
        .metrics_when("the job", |page| {
            page.find("npu_container_info", &container).is_some()
                && page.chip("npu_chip_info_process_info_num", 0) == Some(2.0)
                && page.chip("container_npu_used_memory", 0) == Some(3820.0)
        })
        .await;
    let memory =
        |labels: &[_]| page.find("npu_chip_info_process_info", labels).map(|series| series.value);
    let own =
        [("process_id", "4242"), ("container_id", &id), ("container_name", "default_train_main")];
    assert_eq!(memory(&own), Some(500.0));
    assert_eq!(memory(&[("process_id", "4243"), ("pod_name", "")]), Some(20.0));
    assert_eq!(page.chip("container_npu_utilization", 1), None, "nobody holds it");
}

#[tokio::test]
async fn a_stuck_link_reading_or_tool_costs_only_its_own_series() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    shows(&node, &[("info_hccs_bandwidth_info_profiling_time", 200.0)]).await;
    node.mock("hang 1 --call hccs_link").await;
    let gone = |page: &Page| page.chip("npu_chip_info_hccs_bandwidth_info_total_tx", 1).is_none();
    let page = node.metrics_when("no stale value", gone).await;
    assert!(page.chip("npu_chip_info_temperature", 1).is_some());
    assert!(page.chip("npu_chip_info_hccs_bandwidth_info_total_tx", 0).is_some());

    fs::remove_file(node.host_path(TOOL)).unwrap();
    std::os::unix::fs::symlink("/etc/hccn.conf", node.host_path(TOOL)).unwrap();
    let unknown = |page: &Page| page.chip("npu_chip_info_link_status", 0) == Some(-1.0);
    let page = node.metrics_when("an unknown link", unknown).await;
    assert_eq!(page.chip("npu_chip_info_bandwidth_tx", 0), None);
    assert_eq!(node.history(), [NONE]);
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[1]).await;
}

#[tokio::test]
async fn the_vendors_file_chooses_groups_and_the_setting_wins() {
    let mut node = Node::new(SERVER);
    let folder = node.host_path("user/mind-cluster/npu-exporter-config");
    let file = r#"[{"metricsGroup": "HBM", "state": "on", "intervalSeconds": -1},
        {"metricsGroup": "roce", "state": "ON"}, {"metricsGroup": "npu", "state": "OFF"}]"#;
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(CONFIGURATION), format!("\u{feff}{}", file.replace('\n', "\r\n")))
        .unwrap();
    node.start(&["--metric-groups=roce=off, PCIe=1s"]);
    node.unhealthy(&[]).await;

    let page =
        shows(&node, &[("info_pcie_tx_p_bw", 10.0), ("info_hbm_total_memory", 65536.0)]).await;
    for name in ["npu_chip_info_temperature", "npu_chip_mac_rx_pause_num", "node_base_info"] {
        assert_eq!(page.node(name), None, "{name}");
    }
    assert!(
        !node.calls().iter().any(|call| call.contains("hccs")),
        "a group that is off is not read"
    );
    node.status_when("a temperature", |status| {
        status["chips"][0]["readings"]["celsius"].is_number()
    })
    .await;
}

#[tokio::test]
async fn the_vendors_file_is_reloaded_and_a_bad_one_leaves_the_last_good_one_in_force() {
    const LOAD: &str = "npu_chip_info_utilization";
    const HCCS: &str = "npu_chip_info_hccs_statistic_info_tx_cnt_1";
    let mut node = Node::new(SERVER);
    let file = node.path(CONFIGURATION);
    let before_26_1 = r#"[{"metricsGroup": "npu", "state": "ON"},
        {"MetricsGroup": "hbm", "STATE": "on", "stage": "test"}]"#;
    fs::write(&file, before_26_1).unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    let has = |name| move |page: &Page| page.chip(name, 1).is_some();
    node.metrics_when("the load", has(LOAD)).await;
    shows(&node, &[("info_hbm_total_memory", 65536.0)]).await;
    node.problem("is in force, but: line 2: [1].stage: unknown key").await;
    let hccs_calls = || node.calls().iter().filter(|call| call.contains("hccs")).count();
    assert_eq!(hccs_calls(), 0);
    let probes = node.probes();

    let from_26_1 = r#"[{"metricsGroup": "npu", "state": "ON", "intervalSeconds": 5},
        {"metricsGroup": "hccs", "state": "ON", "intervalSeconds": 86400}]"#;
    fs::write(&file, from_26_1).unwrap();
    assert_eq!(node.metrics_when("the new group", has(HCCS)).await.node(LOAD), None);

    fs::write(&file, "[").unwrap();
    node.problem("is ignored: line 1").await;
    let page = node.metrics().await;
    assert!(has(HCCS)(&page) && !has(LOAD)(&page));

    fs::remove_file(&file).unwrap();
    shows(&node, &[("link_speed", 200_000.0)]).await;
    node.status_when("no problem", |status| status["problems"] == serde_json::json!([])).await;
    assert_eq!(node.probes(), probes);
}

#[tokio::test]
async fn a_bad_choice_of_groups_is_named() {
    for (entry, words) in [
        (r#""metricsGroup": "hbn", "state": "ON""#, "is not one of version"),
        (r#""metricsGroup": "hbm", "state": "ON", "intervalSeconds": 0"#, "1 to 86400"),
        (r#""metricsGroup": "hbm", "state": "ON", "interval": 5"#, "interval: unknown key"),
    ] {
        let mut node = Node::new(SERVER);
        fs::write(
            node.path(CONFIGURATION),
            format!(r#"[{{{entry}}}, {{"metricsGroup": "npu", "state": "ON"}}]"#),
        )
        .unwrap();
        node.start(&[]);
        node.status_when(words, |status| status["problems"].to_string().contains(words)).await;
        shows(&node, &[("info_health_status", 1.0)]).await;
    }
    let error = Node::new(SERVER).fail("run --metric-groups=hccs=10").await;
    assert!(error.contains("hccs=10s"), "{error}");
}
