//! Stresses that the vendor's programs do not bear, where no other test has the very same one.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use tokio::task::JoinSet;

use crate::node::*;
use crate::page::Page;

#[tokio::test]
async fn a_hung_chip_delays_no_allocation_and_hides_no_other_chips_health() {
    let node = Node::running(SERVER, &[QUICK_TIMEOUT]).await;
    node.mock("hang 0").await;
    node.unhealthy(&[0]).await;
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[0, 1]).await;

    assert_eq!(node.admit("job", 6).await, [2, 3, 4, 5, 6, 7]);
    node.metrics_when("each chip's own health", |page| {
        let health = (0..8).map(|chip| page.chip("npu_chip_info_health_status", chip));
        health.eq([-1.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0].map(Some))
    })
    .await;
}

#[tokio::test]
async fn it_registers_and_reports_faults_though_the_api_server_is_down_from_the_start() {
    let mut node = Node::new(SERVER);
    drop(node.api_listener().await);
    node.start(&VOLCANO);
    node.unhealthy(&[]).await;
    node.status_when("the outage", |status| status["problems"].to_string().contains("API server"))
        .await;
    node.mock("raise 3 80E18402").await;
    node.unhealthy(&[3]).await;
    node.ready().await;
}

#[tokio::test]
async fn fault_after_fault_reaches_kubelet_while_a_request_to_the_api_server_hangs() {
    let mut node = Node::new(SERVER);
    let listener = node.api_listener().await;
    node.start(&VOLCANO);
    let _unanswered = tokio::time::timeout(PATIENCE, listener.accept()).await.unwrap().unwrap();
    node.unhealthy(&[]).await;
    for chip in 0..8 {
        node.mock(&format!("raise {chip} 80E18402")).await;
        node.unhealthy(&Vec::from_iter(0..=chip)).await;
    }
    let errors = node.metrics().await.node("npu_agent_api_errors_total");
    assert_eq!(errors, Some(0.0), "no fault waited for a request to time out");
}

#[tokio::test]
async fn without_a_driver_it_is_not_ready_says_why_and_serves_once_there_is_one() {
    let mut node = Node::new(SERVER);
    fs::remove_file(node.host_path("/usr/local/Ascend/driver/lib64/driver/libdcmi.so")).unwrap();
    node.start(&[]);
    node.not_ready("libdcmi.so: cannot open shared object file").await;
    assert_eq!(node.get("/healthz").await.0, 200);
    assert_eq!(node.metrics().await.node("npu_agent_driver_open"), Some(0.0));

    node.machine.install_library(&mock_library()).unwrap();
    node.unhealthy(&[]).await;
    assert!(node.stop(Signal::SIGTERM).await.success(), "it is still the first process");
}

#[tokio::test]
async fn it_registers_again_when_kubelets_socket_is_replaced_under_an_open_stream() {
    let mut node = Node::running(SERVER, &[]).await;
    node.kubelet.replace_sockets().unwrap();
    node.kubelet_sees("a second registration", |view| view.registrations >= 2).await;
    node.mock("raise 2 80E18402").await;
    node.unhealthy(&[2]).await;
}

#[tokio::test]
async fn burst_after_burst_of_scrapes_from_one_address_is_served_whole() {
    let node = Node::running(SERVER, &[]).await;
    let address = node.status().await["http_address"].as_str().unwrap().to_owned();
    for size in [2, 10, 10, 1] {
        let scrape = |address: String| async move { get(&address, "/metrics").await };
        let burst = JoinSet::from_iter((0..size).map(|_| scrape(address.clone())));
        for (status, body) in burst.join_all().await {
            assert_eq!(status, 200);
            assert_eq!(Page::parse(&body).chip("npu_agent_chip_offered", 7), Some(1.0));
        }
    }
}

/// As after a restart of kubelet while the API server is away.
#[tokio::test]
async fn no_chip_is_reset_while_kubelet_may_not_know_its_pods() {
    let mut node = Node::new(SERVER);
    let listener = node.api_listener().await;
    node.mock("raise 3 80E18000").await;
    node.start(&["--node-name=node", "--hot-reset", "--reset-idle=200ms"]);
    let unrepaired = async |words| {
        node.status_when(words, |status| status["chips"][3]["reasons"].to_string().contains(words))
            .await
    };
    unrepaired("the API server has not named this node's pods").await;

    let pods = json!({"metadata": {"resourceVersion": "1"}, "items": [{
        "metadata": {"namespace": "default", "name": "job"},
        "spec": {"containers": [{"name": "main", "resources": {"limits": {ASCEND910: "1"}}}]},
        "status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"},
    }]});
    let answer = move |uri: axum::http::Uri| async move {
        if uri.path() != "/api/v1/pods" || uri.to_string().contains("watch=true") {
            std::future::pending::<()>().await;
        }
        pods.to_string()
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    unrepaired("kubelet does not list pod default/job").await;
    assert_eq!(node.machine.state().unwrap().resets, []);

    // Once kubelet says that the pod has none of these chips, the doubt is over.
    node.kubelet.record("job", "example.com/other", Vec::new());
    eventually("the reset", async || node.machine.state().unwrap().resets.pop()).await;
}

/// Separate heaps made the memory grow by the largest piece of file work for each thread.
#[tokio::test]
async fn the_agents_threads_share_one_heap() {
    // glibc starts each further heap at a multiple of this.
    const HEAP_ALIGNMENT: u64 = 64 << 20;
    let node = Node::running(SERVER, &[]).await;
    node.succeed("cordon 1").await;

    let maps = fs::read_to_string(format!("/proc/{}/maps", node.pid())).unwrap();
    let is_further_heap = |line: &&str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let start = u64::from_str_radix(fields[0].split('-').next().unwrap(), 16).unwrap();
        let has_no_name = fields.len() == 5;
        has_no_name && fields[1] == "rw-p" && start % HEAP_ALIGNMENT == 0
    };
    assert_eq!(maps.lines().find(is_further_heap), None);
}
