//! The alert rules and the dashboard in the chart, against a real Prometheus.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::lab::{REPOSITORY, eventually, node_lab};
use crate::node::{Node, pod};

/// The vendor's names that break Prometheus conventions, and are kept for its dashboards.
const UNCONVENTIONAL: [&str; 6] = [
    "node_base_info",
    "npu_chip_info_crc_error_sum",
    "npu_chip_info_retry_ack_sum",
    "npu_chip_info_retry_req_sum",
    "npu_container_info",
    "npu_exporter_version_info",
];

fn alert_rules() -> Vec<Value> {
    let file: Value =
        serde_saphyr::from_str(&read("deploy/helm/npu-agent/files/alerts.yaml")).unwrap();
    items(&file["groups"]).flat_map(|group| items(&group["rules"])).cloned().collect()
}

#[test]
fn the_alert_rules_pass_their_tests() {
    let tests = format!("{REPOSITORY}/tests/monitoring/alerts.yaml");
    let rules = format!("{REPOSITORY}/deploy/helm/npu-agent/files/alerts.yaml");
    for arguments in [&["test", "rules", &tests][..], &["check", "rules", "--lint-fatal", &rules]] {
        let output = node_lab().arg("promtool").args(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

/// `observers.rs` runs this, with worn memory on chip 5. It leaves a job on chip 0 and a fault on chip 4.
pub fn the_alerts_and_the_dashboard_work_on_a_real_prometheus(node: &Node) {
    let rules = alert_rules();
    let address = format!("{}:8082", text(&node.agent_pod()["status"]["podIP"]));
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{REPOSITORY}/deploy/helm/npu-agent/files/alerts.yaml")],
        "scrape_configs": [{"job_name": "npu", "static_configs": [{"targets": [address]}]}],
    });
    fs::write(node.scratch("prometheus.yaml"), settings.to_string()).unwrap();
    // This fault is over before Prometheus starts, so no scrape sees it.
    node.run(&pod("job", 1));
    let is_active = |status: &Value| status["chips"][0]["reasons"][0]["impact"] == "evict";
    node.mock("raise 0 80E18402");
    node.status_when("the short fault", is_active);
    node.mock("clear 0");
    node.status_when("its end", |status| !is_active(status));
    let _prometheus = node.background(
        "prometheus --config.file=prometheus.yaml --storage.tsdb.path=tsdb --web.listen-address=127.0.0.1:9090",
    );
    node.mock("raise 4 80E01801");

    for (query, expected) in [
        ("up", "1"),
        (r#"sum(npu_chip_info_health_status{id!="0"})"#, "6"),
        ("sum(npu_chip_info_hbm_total_memory)", "524288"),
        ("count(npu_chip_info_temperature{pod_name=\"job\",id=\"0\"} > 20)", "1"),
        (r#"ALERTS{severity="critical",code="80E18402",namespace="default",pod_name="job"}"#, "1"),
        (r#"ALERTS{alertname="NPUChipFaulty",severity="warning",id="4",code="80E01801"}"#, "1"),
        (r#"ALERTS{alertname="NPUChipDegraded",id="5",kind="memory-wear"}"#, "1"),
        (r#"max_over_time(npu_agent_chip_must_leave{id="0"}[1h])"#, "0"),
        ("npu_agent_ascend_present", "1"),
        (r#"count(ALERTS{alertstate="firing"})"#, "3"),
    ] {
        eventually(query, || (ask(node, query)?[0]["value"][1] == expected).then_some(()));
    }

    let alerts = node.sh("busybox wget -qO- http://127.0.0.1:9090/api/v1/alerts");
    assert!(alerts.contains("had a fault under default/job"), "{alerts}");
    assert!(alerts.contains("Reasons: memory-wear (the chip has retired"), "{alerts}");

    let scrape = format!("busybox wget -qO- http://{address}/metrics");
    let words = rules.iter().flat_map(|rule| {
        text(&rule["expr"])
            .split(|character: char| !character.is_ascii_alphanumeric() && character != '_')
    });
    // This node evicts nothing. The black-box tests of eviction check that series.
    let names = words.filter(|word| word.contains("npu_") && *word != "npu_agent_evictions_held");
    for name in names.collect::<BTreeSet<_>>() {
        eventually(name, || node.sh(&scrape).contains(&format!("# TYPE {name} ")).then_some(()));
    }
    each_dashboard_query_has_data(node);

    // Last, so that the slow groups are on the page too.
    let objections = node.try_sh(&format!("{scrape} | promtool check metrics")).unwrap_err();
    assert!(objections.contains("node_base_info"), "{objections}");
    for line in objections.lines() {
        assert!(UNCONVENTIONAL.contains(&line.split(' ').next().unwrap()), "{line}");
    }
}

#[test]
fn each_alert_has_a_runbook_and_a_test() {
    let rules = alert_rules();
    let alerts: BTreeSet<_> = rules.iter().map(|rule| text(&rule["alert"])).collect();
    let runbook = read("docs/alerts.md");
    assert_eq!(alerts, runbook.lines().filter_map(|line| line.strip_prefix("### ")).collect());

    let tests: Value = serde_saphyr::from_str(&read("tests/monitoring/alerts.yaml")).unwrap();
    let checks: Vec<_> = items(&tests["tests"])
        .filter_map(|test| test["alert_rule_test"].as_array())
        .flatten()
        .collect();
    let fires = |check: &Value| items(&check["exp_alerts"]).next().is_some();
    let cleared = checks.windows(2).filter(|pair| {
        pair[0]["alertname"] == pair[1]["alertname"] && fires(pair[0]) && !fires(pair[1])
    });
    assert_eq!(alerts, cleared.map(|pair| text(&pair[0]["alertname"])).collect());
}

fn each_dashboard_query_has_data(node: &Node) {
    let dashboard: Value =
        serde_json::from_str(&read("deploy/helm/npu-agent/files/dashboard.json")).unwrap();
    let mut values = vec![("$__rate_interval".to_owned(), "1m".to_owned())];
    values.push(("$__range".to_owned(), "1h".to_owned()));
    let series = |query: &str, values: &[(String, String)]| {
        let query =
            values.iter().fold(query.to_owned(), |query, (name, to)| query.replace(name, to));
        eventually(&query, || ask(node, &query).filter(|answer| answer[0].is_object()))
    };
    // Each variable takes the first value that its own query offers.
    for variable in
        items(&dashboard["templating"]["list"]).filter(|variable| variable["type"] == "query")
    {
        let call = text(&variable["query"]).strip_prefix("label_values(").unwrap();
        let (selector, label) = call.strip_suffix(')').unwrap().rsplit_once(", ").unwrap();
        let value = text(&series(selector, &values)[0]["metric"][label]).to_owned();
        values.push((format!("${}", text(&variable["name"])), value));
    }
    for panel in items(&dashboard["panels"]).filter(|panel| panel["type"] != "row") {
        for target in items(&panel["targets"]) {
            series(text(&target["expr"]), &values);
        }
    }
}

/// Nothing while Prometheus is starting. A query that it cannot parse fails at once.
fn ask(node: &Node, query: &str) -> Option<Value> {
    match node.try_sh(&format!("promtool query instant -o json http://127.0.0.1:9090 '{query}'")) {
        Ok(reply) => Some(serde_json::from_str(&reply).unwrap()),
        Err(error) => {
            assert!(!error.contains("bad_data"), "{query}: {error}");
            None
        }
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/{path}")).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
