//! What a node asks of the API server: its watches, its periodic reads, and its retries.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::api_server::ApiServer;
use crate::api_server::outage::Outage;
use crate::node::*;
use crate::vnpu::volcano::Volcano;

const POLICY: &str = "mindx-dl-fault-config";
const CLUSTERD: &str = "clusterd-config-cm";
const DEVICE_INFO: &str = "mindx-dl-deviceinfo-node";
const SEPARATED: &str = "ManuallySeparateNPU";
const READ_DEVICE_INFO: &[&str] = &["GET", DEVICE_INFO];
const LIST_PODS: &[&str] = &["GET", "/pods?"];
const WRITE_DEVICE_INFO: &[&str] = &["PUT", DEVICE_INFO];
const UNHEALTHY: &str = "huawei.com/Ascend910-Unhealthy";
const RECOVERING: &str = "huawei.com/Ascend910-Recovering";
/// By default this code makes a chip faulty.
const CODE: &str = "80E18402";

async fn watching(poll_interval: &str) -> (Node, Volcano) {
    watching_on(machine_file(SERVER), poll_interval).await
}

async fn watching_on(machine: &str, poll_interval: &str) -> (Node, Volcano) {
    let mut node = Node::bare(machine);
    node.kubelet.start().unwrap();
    node.remove_tool();
    let cluster = Volcano::serve(&node).await;
    node.start(&["--node-name=node", &format!("--poll-interval={poll_interval}")]);
    stored_separations(&cluster.0, "").await;
    three_watches(&cluster.0).await;
    (node, cluster)
}

async fn three_watches(api: &ApiServer) {
    eventually("three watches", async || (api.traffic.open_watches() == 3).then_some(())).await;
}

/// Waits for `count` such requests, and returns when each arrived.
async fn arrivals(api: &ApiServer, words: &[&str], count: usize) -> Vec<Instant> {
    eventually(&format!("{count} of {words:?}"), async || {
        Some(api.traffic.arrivals(words)).filter(|times| times.len() >= count)
    })
    .await
}

async fn stored_separations(api: &ApiServer, expected: &str) {
    eventually(&format!("separations {expected:?}"), async || {
        (api.objects().config_maps.get(DEVICE_INFO)?["data"][SEPARATED] == expected).then_some(())
    })
    .await;
}

fn assert_apart(times: &[Instant], least: Duration) {
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= least), "{times:?}");
}

/// One parameter of each watch so far.
fn watch_parameters(api: &ApiServer, name: &str) -> Vec<String> {
    let requests = &api.objects().requests;
    let watches = requests.iter().filter(|request| request.contains("watch="));
    let values = watches.map(|watch| watch.split('&').find_map(|part| part.strip_prefix(name)));
    values.map(|value| value.unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_node_has_three_watches_and_one_of_them_follows_the_policy() {
    let (node, cluster) = watching("50ms").await;
    let api = &cluster.0;
    node.mock(&format!("raise 3 {CODE}")).await;
    cluster.reports(UNHEALTHY, "Ascend910-3").await;
    let levels = json!({"NotHandleFaultCodes": [CODE]}).to_string();
    api.edit_config_map(POLICY, "faultCode.json", &levels);
    node.unhealthy(&[]).await;

    three_watches(api).await;
    assert_eq!(api.traffic.arrivals(&[POLICY, "resourceVersion=0"]).len(), 1);
    let selectors = BTreeSet::from_iter(watch_parameters(api, "fieldSelector="));
    let expected =
        ["metadata.name%3Dmindx-dl-fault-config", "metadata.name%3Dnode", "spec.nodeName%3Dnode"];
    assert_eq!(Vec::from_iter(selectors), expected);
}

#[tokio::test]
async fn under_volcano_the_device_info_is_watched_too_and_not_polled() {
    let mut node = Node::new(SERVER);
    let cluster = Volcano::serve(&node).await;
    let api = &cluster.0;
    node.start(&VOLCANO);
    stored_separations(api, "").await;
    api.edit_config_map(DEVICE_INFO, SEPARATED, "Ascend910-2");
    node.unhealthy(&[2]).await;
    eventually("four watches", async || (api.traffic.open_watches() == 4).then_some(())).await;
    assert_eq!(api.traffic.arrivals(READ_DEVICE_INFO).len(), 1);
}

#[tokio::test]
async fn rare_reads_repair_the_device_info_and_find_clusterds_rule() {
    let (node, cluster) = watching("20ms").await;
    let api = &cluster.0;
    api.objects().config_maps.remove(DEVICE_INFO).unwrap();
    stored_separations(api, "").await;

    arrivals(api, &[CLUSTERD], 1).await;
    let rule = "enabled: true\nseparate:\n  fault_threshold: 7\n";
    api.edit_config_map(CLUSTERD, "manually_separate_policy.conf", rule);
    eventually("the rule", async || {
        node.succeed(&format!("explain {CODE}")).await.contains("7 times within").then_some(())
    })
    .await;
    assert_apart(&arrivals(api, &[CLUSTERD], 2).await, Duration::from_millis(20) * 225);
    // A write that finds the ConfigMap deleted can bring the second read forward.
    assert_apart(&arrivals(api, READ_DEVICE_INFO, 3).await[1..], Duration::from_millis(20) * 75);
}

/// A node with no separation reads again after 75 s at the earliest, which no test waits for.
#[tokio::test]
async fn a_write_takes_in_an_unseen_edit_and_a_release_is_read_soon() {
    let (node, cluster) = watching("1s").await;
    let api = &cluster.0;
    api.edit_config_map(DEVICE_INFO, SEPARATED, "Ascend910-2");
    node.mock(&format!("raise 3 {CODE}")).await;
    node.unhealthy(&[2, 3]).await;
    eventually("the fault in the ConfigMap", async || {
        let data = &api.objects().config_maps[DEVICE_INFO]["data"];
        data["DeviceInfoCfg"].as_str()?.contains(CODE).then_some(())
    })
    .await;
    stored_separations(api, "Ascend910-2").await;

    api.edit_config_map(DEVICE_INFO, SEPARATED, "");
    node.unhealthy(&[3]).await;
}

#[tokio::test]
async fn nodes_that_fail_at_the_same_moment_of_a_long_outage_return_at_different_times() {
    const NODES: usize = 8;
    // One chip each keeps so many agents from starving the other tests.
    let (one_chip, _) = machine_file(SERVER).split_once("  - { physical: 1,").unwrap();
    let mut nodes = Vec::new();
    for _ in 0..NODES {
        nodes.push(watching_on(one_chip, "100ms").await);
    }
    let servers: Vec<_> = nodes.iter().map(|(_, cluster)| &cluster.0).collect();
    let lengths = servers.iter().flat_map(|api| watch_parameters(api, "timeoutSeconds="));
    assert!(BTreeSet::from_iter(lengths).len() > 3, "the watches would be renewed together");

    // After the first listing and four that fail, the delay is up to 60 polls, which is 6 s.
    for api in &servers {
        // This server keeps no labels, so the agent writes them again and again. A write that is
        // answered would end the delay.
        api.objects().forbidden.push("/nodes/node");
        api.traffic.set_outage(Some(Outage::Down));
    }
    for api in &servers {
        arrivals(api, LIST_PODS, 5).await;
    }
    let mut counts = Vec::new();
    for api in &servers {
        api.traffic.set_outage(Some(Outage::ReadsHang));
        counts.push(api.traffic.arrivals(LIST_PODS).len());
    }
    for (api, count) in servers.iter().zip(&mut counts) {
        *count = arrivals(api, LIST_PODS, *count + 1).await.len();
    }
    // Every node now waits for a listing, and all of those fail at once.
    for (api, count) in servers.iter().zip(&mut counts) {
        api.traffic.set_outage(None);
        *count = api.traffic.arrivals(LIST_PODS).len();
    }
    let mut returns = Vec::new();
    for (api, count) in servers.iter().zip(counts) {
        returns.push(arrivals(api, LIST_PODS, count + 1).await[count]);
        three_watches(api).await;
    }
    returns.sort();
    // Eight random times in 6 s are this close together in one run of about 5 million.
    assert!(returns[NODES - 1] - returns[0] > Duration::from_millis(500), "{returns:?}");
}

#[tokio::test]
async fn a_fault_is_reported_after_an_outage_before_any_watch_is_back() {
    let (node, cluster) = watching("1s").await;
    let api = &cluster.0;
    api.traffic.set_outage(Some(Outage::Down));
    node.mock(&format!("raise 3 {CODE}")).await;
    node.problem("API server, write the device info").await;
    api.traffic.set_outage(Some(Outage::ReadsHang));
    cluster.reports(UNHEALTHY, "Ascend910-3").await;
    assert_eq!(api.traffic.open_watches(), 0);
}

/// The next periodic read is at least 75 s away, which no test waits for.
#[tokio::test]
async fn a_write_that_took_effect_unanswered_is_undone_when_its_cause_has_ended() {
    let (node, cluster) = watching("1s").await;
    let api = &cluster.0;
    node.succeed("cordon 2").await;
    cluster.reports(RECOVERING, "Ascend910-2").await;
    api.traffic.set_outage(Some(Outage::WritesTimeOut));
    let writes = api.traffic.arrivals(WRITE_DEVICE_INFO).len();
    node.succeed("uncordon 2").await;
    arrivals(api, WRITE_DEVICE_INFO, writes + 1).await;
    // The agent now wants what its copy shows, before it has tried again.
    node.succeed("cordon 2").await;
    api.traffic.set_outage(None);
    cluster.reports(RECOVERING, "Ascend910-2").await;
}

#[tokio::test]
async fn reads_and_writes_wait_as_long_as_an_overloaded_server_asks() {
    let (node, cluster) = watching("50ms").await;
    let api = &cluster.0;
    api.traffic.set_outage(Some(Outage::Overloaded(2)));
    let requests = [LIST_PODS, WRITE_DEVICE_INFO];
    let counts_before = requests.map(|words| api.traffic.arrivals(words).len());
    node.mock(&format!("raise 3 {CODE}")).await;
    for (words, before) in requests.into_iter().zip(counts_before) {
        let times = arrivals(api, words, before + 2).await;
        assert!(times[before + 1] - times[before] >= Duration::from_secs(2), "{words:?}");
    }
    api.traffic.set_outage(None);
    cluster.reports(UNHEALTHY, "Ascend910-3").await;
}
