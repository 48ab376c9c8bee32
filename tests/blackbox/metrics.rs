use std::collections::BTreeMap;

use crate::node::*;

#[tokio::test]
async fn a_busy_chip_has_the_vendors_series_labels_and_units() {
    let node = Node::running(SERVER, &[]).await;
    node.admit("train", 1).await;
    node.mock("add-process 0 4242 --memory-mb 50000").await;
    let page = node
        .metrics_when("the job", |page| {
            page.find("npu_chip_info_process_info_num", &[("pod_name", "train")])
                .is_some_and(|series| series.value == 1.0)
                && page.chip("npu_chip_info_hbm_used_memory", 0) == Some(53_300.0)
                && page.chip("npu_chip_info_aicore_current_freq", 0) == Some(1800.0)
        })
        .await;

    let labels = [
        ("container_name", "main"),
        ("id", "0"),
        ("model_name", "910B3-Ascend-V1"),
        ("namespace", "default"),
        ("pcie_bus_info", "0000:C1:00.0"),
        ("pod_name", "train"),
        ("vdie_id", "5EED0000-00000032-0A0B0C0D-00002000-0000C0DE"),
    ];
    let labels: BTreeMap<String, String> =
        labels.map(|(name, value)| (name.into(), value.into())).into();
    for (name, low, high) in [
        ("health_status", 1.0, 1.0),
        ("utilization", 67.0, 97.0),
        ("cube_utilization", 53.0, 78.0),
        ("vector_utilization", 26.0, 39.0),
        ("temperature", 50.0, 70.0),
        ("power", 300.0, 430.0),
        ("voltage", 0.85, 0.85),
        ("hbm_total_memory", 65536.0, 65536.0),
        ("hbm_utilization", 81.0, 81.0),
        ("hbm_ecc_enable_flag", 1.0, 1.0),
    ] {
        let series = page.find(&format!("npu_chip_info_{name}"), &[("id", "0")]).expect(name);
        assert!(series.labels == labels && (low..=high).contains(&series.value), "{series:?}");
    }
    assert_eq!(page.chip("npu_chip_info_hbm_ecc_total_single_bit_error_cnt", 3), Some(3.0));
    assert_eq!(page.chip("npu_chip_info_total_memory", 0), None, "a 910B has no DDR");
    assert_eq!(page.node("machine_healthy_npu_nums"), Some(8.0));
}

#[tokio::test]
async fn a_310p_reports_its_cards_power_and_its_ddr() {
    let node = Node::running("atlas-300i-duo", &[]).await;
    let page = node
        .metrics_when("readings", |page| page.chip("npu_chip_info_used_memory", 1).is_some())
        .await;
    assert_eq!(page.chip("npu_chip_info_used_memory", 1), Some(1500.0));
    assert!((41.0..=43.0).contains(&page.chip("npu_chip_info_power", 1).unwrap()));
    assert_eq!(page.node("machine_card_nums"), Some(3.0));
    assert!(
        page.find("npu_chip_info_product_type", &[("product_type", "Atlas 300I Duo")]).is_some()
    );
}

#[tokio::test]
async fn a_success_that_means_failure_is_no_reading() {
    let node = Node::running(SERVER, &[]).await;
    node.mock("fail 2 --sentinel").await;
    let gone = ["temperature", "power", "voltage", "utilization", "hbm_temperature"];
    let page = node
        .metrics_when("no sentinels", |page| {
            let value = |name, chip| page.chip(&format!("npu_chip_info_{name}"), chip);
            gone.iter().all(|name| value(name, 2).is_none() && value(name, 1).is_some())
        })
        .await;
    assert!(page.chip("npu_agent_driver_errors_total", 2) > Some(0.0));
}

#[tokio::test]
async fn m1_old_readings_are_dropped_readiness_fails_and_the_driver_is_reopened() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    node.metrics_when("readings", |page| page.chip("npu_chip_info_temperature", 0).is_some()).await;
    node.mock("hang --call utilization").await;
    node.not_ready("the driver gives no readings").await;

    let page = node
        .metrics_when("a new probe", |page| page.node("npu_agent_probe_restarts_total") > Some(0.0))
        .await;
    assert_eq!(page.node("npu_chip_info_temperature"), None);
    assert_eq!(page.node("npu_chip_info_utilization"), None);
    assert!(page.chip("npu_agent_sample_age_seconds", 0) > Some(2.0));
    assert_eq!(page.chip("npu_chip_info_health_status", 0), Some(1.0));
    assert_eq!(node.history(), [NONE], "readings never affect the verdict");

    node.mock("mend").await;
    node.ready().await;
    node.metrics_when("readings", |page| page.chip("npu_chip_info_temperature", 0).is_some()).await;
}

#[tokio::test]
async fn outside_text_stays_text_in_labels_logs_and_tables() {
    let mut node = Node::bare(&machine_file(SERVER).replace("\"910B3\"", r#""a\"}\\\n\e[2J""#));
    node.kubelet.start().unwrap();
    node.kubelet.record("x\nERROR\x1b[2J", ASCEND910, vec!["Ascend910-0".into()]);
    node.start(&[]);
    node.status_when("the pod", |status| status["chips"][0]["pods"][0].is_object()).await;
    node.mock("raise 0 80E18402").await;
    node.unhealthy(&[0]).await;

    let labels = [("name", r#"a\"}\\  [2J-Ascend-V1"#), ("pod_name", "x ERROR [2J")];
    assert!(node.metrics().await.find("npu_chip_info_name", &labels).is_some());
    for shown in [node.succeed("status").await, node.log()] {
        assert!(
            shown.contains("ERROR") && !shown.contains(['\x1b']) && !shown.contains("\nERROR"),
            "{shown}"
        );
    }
}
