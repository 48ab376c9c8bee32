//! What metrics, `status`, the page and the log say of vNPUs and of chips with several pods.

use serde_json::json;

use crate::node::*;
use crate::page::Page;
use crate::vnpu::CARDS;

const SEVERAL: &str = "not_displayed_for_multi_pod";
const FAULT: &str = "80E18402";

/// The pod of each of a metric's series for chip 0.
fn pods_in<'a>(page: &'a Page, name: &str) -> Vec<&'a str> {
    let series = page.0.iter().filter(|series| series.name == name);
    let of_chip = series
        .filter(|series| series.labels.get("id").or(series.labels.get("npuID")).unwrap() == "0");
    of_chip.map(|series| series.labels["pod_name"].as_str()).collect()
}

#[tokio::test]
async fn every_pod_on_a_shared_chip_is_named_and_its_use_stands_once() {
    let mut node = Node::new(CARDS);
    for (pod, shares) in [("first", &[0][..]), ("second", &[1, 2])] {
        let ids = shares.iter().map(|share| format!("Ascend310P-0-{share}")).collect();
        node.kubelet.record(pod, "huawei.com/Ascend310P", ids);
    }
    node.start(&["--share-count=4"]);
    let both = ["first", "second"];
    let page = node
        .metrics_when("both pods", |page| pods_in(page, "npu_agent_chip_idle_seconds") == both)
        .await;
    assert_eq!(pods_in(&page, "npu_container_info"), both);
    assert_eq!(pods_in(&page, "npu_chip_info_utilization"), [SEVERAL]);
    assert_eq!(page.node("container_npu_utilization"), None);

    node.mock(&format!("raise 0 {FAULT}")).await;
    assert_eq!(node.reasons(0, &["fault"]).await["mode"], "shares");
    let page = node.metrics().await;
    assert_eq!(pods_in(&page, "npu_agent_chip_reason_start_time_seconds"), both);
    let (table, (_, html)) = (node.succeed("status").await, node.get("/").await);
    assert!(
        table.contains("On Ascend310P-0:\n  pod default/first\n  pod default/second\n"),
        "{table}"
    );
    for pod in both {
        let advice = format!("Kubelet will not evict default/{pod};");
        assert!(table.contains(&advice) && html.contains(&advice), "{table}");
    }
    assert!(node.log().contains("default/first,default/second"));

    node.kubelet.remove("first");
    node.metrics_when("one pod", |page| pods_in(page, "container_npu_utilization") == ["second"])
        .await;
}

#[tokio::test]
async fn a_vnpu_has_its_own_pod_and_readings_and_the_health_of_its_chip() {
    const HELD: &str = "Ascend310P-2c-100-0";
    let node = Node::running(CARDS, &[]).await;
    node.mock("make-vnpu 0 vir02").await;
    node.mock("make-vnpu 0 vir04").await;
    node.mock("use-vnpu 0 100").await;
    node.kubelet.record("infer", "huawei.com/Ascend310P-2c", vec![HELD.into()]);
    let labels = [
        ("v_dev_id", "100"),
        ("aicore_count", "2.00"),
        ("is_virtual", "true"),
        ("pod_name", "infer"),
        ("container_name", "main"),
    ];
    let value = |page: &Page, name| page.find(name, &labels).map(|series| series.value);
    let page = node
        .metrics_when("its load", |page| {
            value(page, "vnpu_pod_aicore_utilization") > Some(0.0)
                && page.chip("npu_agent_chip_idle_seconds", 0) == Some(0.0)
        })
        .await;
    assert_eq!(value(&page, "vnpu_pod_total_memory"), Some(6144.0 * 1024.0));
    assert!(value(&page, "vnpu_pod_used_memory") > Some(0.0));
    assert_eq!(pods_in(&page, "vnpu_pod_total_memory"), ["infer"], "nobody holds the other");
    assert_eq!(page.node("container_npu_utilization"), None);

    node.mock(&format!("raise 0 {FAULT}")).await;
    let status = node.reasons(0, &["fault"]).await;
    let vnpus = status["chips"][0]["vnpus"].as_array().unwrap();
    let facts =
        vnpus.iter().map(|vnpu| json!([vnpu["id"], vnpu["dynamic"], vnpu["pods"][0]["pod"]]));
    let expected = [json!([HELD, false, "infer"]), json!(["Ascend310P-4c-101-0", false, null])];
    assert_eq!(Vec::from_iter(facts), expected);
    let table = node.succeed("status").await;
    let row = table.lines().find(|line| line.contains(HELD)).unwrap();
    assert!(row.contains("vir02") && row.contains("FAULTY") && row.ends_with("default/infer"));
    assert!(node.get("/").await.1.contains(HELD));
    assert!(node.log().lines().any(|line| line.contains("vNPU listed") && line.contains(HELD)));
}

#[tokio::test]
async fn the_vnpu_group_can_be_switched_off() {
    let mut node = Node::new(CARDS);
    node.mock("make-vnpu 0 vir02").await;
    node.kubelet.record("infer", "huawei.com/Ascend310P-2c", vec!["Ascend310P-2c-100-0".into()]);
    node.start(&["--metric-groups=vnpu=off"]);
    node.metrics_when("the pod", |page| pods_in(page, "npu_container_info") == ["infer"]).await;
    node.polls(70).await;
    assert_eq!(node.metrics().await.node("vnpu_pod_total_memory"), None);
}

#[tokio::test]
async fn a_stored_claim_is_shown_and_gets_its_vnpu_back() {
    let mut node = Node::new(CARDS);
    let owner = json!({"claim": {"uid": "u1", "namespace": "team", "name": "infer"}});
    let portion = json!({"partition": {"template": "vir02"}});
    let part = json!({"chip": "Ascend310P-0", "portion": portion, "number": 103});
    let state = json!({
        "version": 1,
        "written": {"boot_id": "an earlier one", "uptime_ms": 0, "unix_ms": 0},
        "memory": {"books": {"leases": {"u1": {"key": "u1", "owner": owner, "parts": [part]}}}},
    });
    std::fs::create_dir_all(node.path("state")).unwrap();
    std::fs::write(node.path("state/state.json"), state.to_string()).unwrap();
    let flags = [("kubelet-root", "kubelet"), ("cdi-dir", "cdi")]
        .map(|(flag, folder)| format!("--{flag}={}", node.path(folder).display()));
    node.start(&["--dra", "--dynamic-vnpu", "--node-name=node", &flags[0], &flags[1]]);
    let made = |status: &serde_json::Value| status["chips"][0]["vnpus"][0]["dynamic"] == true;
    let chip = &node.status_when("the vNPU", made).await["chips"][0];
    assert_eq!(chip["vnpus"][0]["id"], "Ascend310P-2c-103-0");
    assert_eq!(chip["leases"][0]["uid"], "u1");
    let words = "claim team/infer has vNPU 103 (vir02)";
    assert!(node.succeed("status").await.contains(words) && node.get("/").await.1.contains(words));
    assert!(node.fail("reset 0").await.contains("is held by claim team/infer"));
}
