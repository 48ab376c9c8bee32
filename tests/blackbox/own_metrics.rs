use std::time::{Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::Signal;

use crate::node::*;
use crate::page::Page;

const ENERGY: &str = "npu_agent_chip_energy_joules_total";
const IDLE: &str = "npu_agent_chip_idle_seconds";
const RELEASE: &str = "npu_agent_chip_release_seconds";
const ATTRIBUTION: &str = "npu_agent_attribution_up";
const LOAD: &str = "npu_chip_info_utilization";

fn value(page: &Page, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    page.find(name, labels).map(|series| series.value)
}

fn sum(page: &Page, name: &str) -> f64 {
    page.0.iter().filter(|series| series.name == name).map(|series| series.value).sum()
}

fn holder(page: &Page) -> Option<&str> {
    page.find(LOAD, &[("id", "0")]).map(|series| series.labels["pod_name"].as_str())
}

fn hold(node: &Node, pod: &str) {
    node.kubelet.record(pod, ASCEND910, vec!["Ascend910-0".into()]);
}

#[tokio::test]
async fn a_fault_counts_once_however_it_is_seen() {
    const FAULTS: &str = "npu_agent_chip_faults_total";
    let node = Node::running(SERVER, &[]).await;
    let count = |page: &Page| value(page, FAULTS, &[("id", "1"), ("level", "RestartBusiness")]);
    assert_eq!(count(&node.metrics().await), Some(0.0));
    for (how, expected) in [("", 1.0), (" --no-event", 2.0), (" --once", 3.0)] {
        node.mock(&format!("raise 1 80E01801{how}")).await;
        node.metrics_when("the fault", |page| count(page) >= Some(expected)).await;
        node.polls(5).await;
        assert_eq!(sum(&node.metrics().await, FAULTS), expected, "{how}");
        node.mock("clear 1").await;
        let active = |status: &serde_json::Value| {
            status["chips"][1]["reasons"].to_string().contains(r#""kind":"fault""#)
        };
        node.status_when("its end", |status| !active(status)).await;
    }
}

#[tokio::test]
async fn the_time_until_release_is_shown_only_when_time_alone_will_do() {
    let node = Node::running(SERVER, &["--recovery-delay=10m"]).await;
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[1]).await;
    assert_eq!(node.metrics().await.node(RELEASE), None);

    node.mock("clear 1").await;
    let page = node.metrics_when("a time", |page| page.chip(RELEASE, 1).is_some()).await;
    let first = page.chip(RELEASE, 1).unwrap();
    assert!((500.0..=600.0).contains(&first), "{first}");
    assert_eq!(page.chip(RELEASE, 0), None);
    node.metrics_when("less", |page| page.chip(RELEASE, 1).is_some_and(|seconds| seconds < first))
        .await;

    node.succeed("cordon 1").await;
    node.metrics_when("no time", |page| page.node(RELEASE).is_none()).await;
}

#[tokio::test]
async fn a_chip_that_will_wait_for_an_operator_has_no_time_until_release() {
    let mut node = Node::new(SERVER);
    node.start(&["--auto-stowing=false", "--recovery-delay=10m"]);
    node.mock("raise 1 80E18402").await;
    node.unhealthy(&[1]).await;
    node.mock("clear 1").await;
    node.status_when("its end", |status| {
        status["chips"][1]["reasons"][0]["ends_in_seconds"].is_u64()
    })
    .await;
    assert_eq!(node.metrics().await.node(RELEASE), None);
}

#[tokio::test]
async fn idle_time_is_that_of_one_pod_on_a_chip_whose_load_is_known() {
    let node = Node::running(SERVER, &[]).await;
    let idle = |page: &Page, pod| {
        value(page, IDLE, &[("id", "0"), ("namespace", "default"), ("pod_name", pod)])
    };
    hold(&node, "first");
    let page = node.metrics_when("idleness", |page| idle(page, "first") > Some(1.0)).await;
    assert_eq!(page.chip(IDLE, 1), None, "no pod holds it");

    let handed_over = Instant::now();
    hold(&node, "second");
    node.kubelet.remove("first");
    let page = node.metrics_when("the next pod", |page| idle(page, "second").is_some()).await;
    assert!(idle(&page, "second") <= Some(handed_over.elapsed().as_secs_f64()));

    node.mock("add-process 0 4242").await;
    node.metrics_when("load", |page| page.chip(LOAD, 0) > Some(0.0)).await;
    node.polls(5).await;
    assert_eq!(idle(&node.metrics().await, "second"), Some(0.0));

    node.mock("fail 0 --call utilization").await;
    let page = node.metrics_when("no load", |page| page.chip(LOAD, 0).is_none()).await;
    assert_eq!(page.node(IDLE), None);
}

/// Bounds on the mean power of `chips` together, worked out from their energy.
async fn watts(node: &Node, chips: &[u32]) -> (f64, f64) {
    let joules = |page: &Page| chips.iter().map(|id| page.chip(ENERGY, *id)).sum::<Option<f64>>();
    // The total at some reading, and two times that the reading lies between.
    let step = async || {
        let before = Instant::now();
        let old = joules(&node.metrics_when("energy", |page| joules(page).is_some()).await);
        let moved = |page: &Page| joules(page) > old;
        let new = joules(&node.metrics_when("more energy", moved).await).unwrap();
        (new, before, Instant::now())
    };
    let (start, earliest_start, latest_start) = step().await;
    node.polls(80).await;
    let (end, earliest_end, latest_end) = step().await;
    let over = |from: Instant, to: Instant| (end - start) / (to - from).as_secs_f64();
    (over(earliest_start, latest_end), over(latest_start, earliest_end))
}

#[tokio::test]
async fn energy_follows_power_and_is_absent_without_it() {
    let node = Node::running(SERVER, &[]).await;
    let (low, high) = watts(&node, &[0]).await;
    let page = node.metrics().await;
    let power = page.chip("npu_chip_info_power", 0).unwrap();
    assert!((low * 0.9..high * 1.1).contains(&power), "{power} W against {low} to {high}");

    node.mock("fail 0 --call power").await;
    node.metrics_when("no energy", |page| page.chip(ENERGY, 0).is_none()).await;
    node.mock("mend").await;
    let after = node.metrics_when("energy", |page| page.chip(ENERGY, 0).is_some()).await;
    assert!(after.chip(ENERGY, 0) >= page.chip(ENERGY, 0));
}

#[tokio::test]
async fn the_energy_of_a_310p_card_counts_once_in_a_sum() {
    let node = Node::running("atlas-300i-duo", &[]).await;
    let (low, high) = watts(&node, &[0, 1]).await;
    assert!((low * 0.85..high * 1.15).contains(&42.0), "{low} to {high} W");
}

#[tokio::test]
async fn slow_driver_calls_show_in_the_histogram_which_outlives_a_probe() {
    let node = Node::running(SERVER, &[]).await;
    let part = |page: &Page, part: &str, labels: &[(&str, &str)]| {
        value(page, &format!("npu_agent_driver_call_seconds_{part}"), labels)
    };
    let health = [("operation", "health")];
    let slow = |page: &Page| {
        let quick = part(page, "bucket", &[health[0], ("le", "0.1")])?;
        Some(part(page, "count", &health)? - quick)
    };
    node.metrics_when("each operation", |page| {
        (["health", "utilization", "sensors", "memory"].iter()).all(|operation| {
            part(page, "bucket", &[("operation", operation), ("le", "10")]) > Some(0.0)
        })
    })
    .await;
    node.mock("slow 110ms").await;
    let before = node.metrics_when("slow calls", |page| slow(page) >= Some(16.0)).await;
    assert!(part(&before, "sum", &health) > Some(1.6));

    node.mock("slow 0s").await;
    node.mock("crash").await;
    let restarted = |page: &Page| page.node("npu_agent_probe_restarts_total") > Some(0.0);
    assert!(slow(&node.metrics_when("a new probe", restarted).await) >= slow(&before));
}

#[tokio::test]
async fn the_agent_and_its_probe_show_what_they_cost() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let before = now();
    let node = Node::running(SERVER, &[]).await;
    let cpu = ["process_cpu_seconds_total", "npu_agent_probe_cpu_seconds_total"];
    let page =
        node.metrics_when("CPU", |page| cpu.iter().all(|cpu| page.node(cpu) > Some(0.0))).await;
    for (name, range) in [
        // The kernel gives the time of boot in whole seconds.
        ("process_start_time_seconds", before - 2.0..now() + 1.0),
        ("process_resident_memory_bytes", 1e6..1e9),
        ("npu_agent_probe_resident_memory_bytes", 1e6..1e9),
        ("process_virtual_memory_bytes", 1e6..1e12),
        ("process_threads", 1.0..100.0),
        ("process_open_fds", 4.0..page.node("process_max_fds").unwrap()),
    ] {
        assert!(range.contains(&page.node(name).expect(name)), "{:?}", page.find(name, &[]));
    }
    node.mock("crash --always").await;
    node.metrics_when("no probe", |page| page.node(cpu[1]).is_none()).await;
}

#[tokio::test]
async fn m2_a_finished_pod_that_is_still_listed_has_no_series() {
    let mut node = Node::running(SERVER, &[]).await;
    // The new owner's name sorts first, so that the order of names cannot pass for that of time.
    hold(&node, "old");
    node.metrics_when("the first pod", |page| holder(page) == Some("old")).await;
    hold(&node, "new");
    let page = node.metrics_when("the second", |page| holder(page) == Some("new")).await;
    let of_old = |series: &&crate::page::Series| series.labels.values().any(|label| label == "old");
    assert_eq!(page.0.iter().filter(of_old).count(), 0);
    let loads = page.0.iter().filter(|series| series.name == LOAD && series.labels["id"] == "0");
    assert_eq!(loads.count(), 1);

    let held = |page: &Page| holder(page).is_some_and(|pod| !pod.is_empty());
    node.kubelet.stop();
    node.metrics_when("no attribution", |page| page.node(ATTRIBUTION) == Some(0.0)).await;
    node.kubelet.start().unwrap();
    assert_eq!(holder(&node.metrics_when("a pod", held).await), Some("new"), "after a break");

    node.stop(Signal::SIGTERM).await;
    node.start(&[]);
    assert_eq!(holder(&node.metrics_when("a pod", held).await), Some("new"), "after a restart");
}

#[tokio::test]
async fn m3_readings_need_no_pod_resources_socket_and_pods_return_with_it() {
    let mut node = Node::new(SERVER);
    hold(&node, "train");
    node.start(&["--pod-resources-socket=elsewhere/kubelet.sock"]);
    node.ready().await;
    let unattributed =
        |page: &Page| page.node(ATTRIBUTION) == Some(0.0) && holder(page) == Some("");
    let attributed =
        |page: &Page| page.node(ATTRIBUTION) == Some(1.0) && holder(page) == Some("train");
    node.metrics_when("readings with no pod", unattributed).await;

    std::os::unix::fs::symlink(node.path("pods"), node.path("elsewhere")).unwrap();
    node.metrics_when("the pod", attributed).await;

    node.kubelet.stop();
    let page = node.metrics_when("readings with no pod", unattributed).await;
    assert_eq!(page.node(IDLE), None);
    node.kubelet.start().unwrap();
    node.metrics_when("the pod again", attributed).await;
}
