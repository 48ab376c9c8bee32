//! The time from a fatal fault under a Deployment's pod until a pod on a healthy chip is Ready, with
//! the real kubelet, scheduler and controllers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::Severity;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::bench::Bench;
use crate::codes::HARMFUL;
use crate::lab::{self, kubectl};
use crate::machines::TRAINING;
use crate::node::{Node, PATIENCE};
use crate::proxy::{Connection, Proxy};
use crate::report::table;
use crate::samples::{Samples, Unit};
use crate::side::{Mode, Side};

const PODS: &str = "/api/v1/namespaces/default/pods";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices\
                      ?labelSelector=kubernetes.io/service-name=service";
const POLL: Duration = Duration::from_millis(20);
const FIRST_POD_PATIENCE: Duration = Duration::from_secs(90);
/// A pod that has not moved by then counts as staying.
const MOVE_PATIENCE: Duration = Duration::from_secs(60);

/// Both are empty if the pod stays where it is.
#[derive(Default)]
struct Times {
    out_of_service: Samples,
    replaced: Samples,
}

struct ReadyPod {
    name: String,
    chip: u32,
}

pub async fn measure(bench: &Bench) -> Result<()> {
    // The chart makes the rights and the Leases. Its DaemonSet gets no node.
    let chart = bench.lab.repository.join("deploy/helm/npu-agent");
    let values = "--set=settings.evict-pods=true,nodeSelector.nowhere=set";
    helm(&["install", "npu-agent", &chart.to_string_lossy(), values]).await?;
    kubectl("create serviceaccount -n kube-system vendor", "").await?;
    let binding = "--clusterrole=cluster-admin --serviceaccount=kube-system:vendor";
    kubectl(&format!("create clusterrolebinding vendor {binding}"), "").await?;

    let proxy = Proxy::start().await?;
    let mut rows = Vec::new();
    for side in bench.sides() {
        let Times { out_of_service, replaced } =
            recoveries(bench, side, &mut proxy.connect().await?).await?;
        let mut row = vec![side.name().to_owned()];
        for (name, times, goal) in [("gate", out_of_service, 1.0), ("recovery", replaced, 15.0)] {
            bench.report.keep(&format!("{}: {name}", side.name()), &times);
            row.push(describe(&times, goal));
        }
        bench.report.progress(&format!("recovery: {}", row.join(", ")));
        rows.push(row);
    }
    let header = [
        "From a fatal fault, median and slowest",
        "Out of the Service, within 1 s",
        "A Ready pod on another chip, within 15 s",
    ];
    bench.report.section(table(&header, &rows));

    kubectl("delete -n kube-system serviceaccount/vendor clusterrolebinding/vendor", "").await?;
    helm(&["uninstall", "npu-agent"]).await
}

fn describe(times: &Samples, goal_seconds: f64) -> String {
    if times.0.is_empty() {
        return format!("not in {} s", MOVE_PATIENCE.as_secs());
    }
    let (median, slowest) = (times.median(), times.quantile(1.0));
    let verdict = if slowest <= goal_seconds { "met" } else { "missed" };
    format!("{}, {}: {verdict}", Unit::Seconds.show(median), Unit::Seconds.show(slowest))
}

/// Breaks the pod's chip again and again.
async fn recoveries(bench: &Bench, side: &Side, api: &mut Connection) -> Result<Times> {
    let mode = Mode { evict_pods: true, ..Mode::default() };
    // The Node shows the last side's chips for a while, and kubelet would refuse a pod for them.
    until_allocatable(api, false).await?;
    let mut node = Node::real(&bench.lab, side, TRAINING, mode).await?;
    until_allocatable(api, true).await?;
    lab::create(&workload(node.resource, matches!(side, Side::Ours(_)))).await?;
    let first = timeout(FIRST_POD_PATIENCE, ready_pod(api, None)).await;
    let (_, mut pod) = first.with_context(|| format!("{}: no pod runs", node.label()))??;
    let mut times = Times::default();
    for phase in bench.plan.phases(bench.plan.recoveries) {
        until_in_service(api, true).await?;
        sleep(phase).await;
        let began = Instant::now();
        node.machine.raise(pod.chip, HARMFUL, Severity::Critical, true)?;
        let moving = async {
            until_in_service(api, false).await?;
            times.out_of_service.push(began.elapsed());
            ready_pod(api, Some(&pod.name)).await
        };
        let Ok(next) = timeout(MOVE_PATIENCE, moving).await else {
            ensure!(times.out_of_service.0.is_empty(), "{}: the pod is stuck", node.label());
            break;
        };
        let (ready_at, next) = next?;
        ensure!(next.chip != pod.chip, "{}: the new pod has the faulty chip", node.label());
        times.replaced.push(ready_at - began);
        pod = next;
    }
    node.check_alive()?;
    kubectl("delete deployment/service service/service --cascade=foreground", "").await?;
    Ok(times)
}

/// Waits until the Node has allocatable chips or, with `false`, has none.
async fn until_allocatable(api: &mut Connection, wanted: bool) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let node = api.get(&format!("/api/v1/nodes/{}", lab::REAL_NODE)).await?;
        let chips = node["status"]["allocatable"][TRAINING.resource].as_str().unwrap_or("0");
        if (chips != "0") == wanted {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "the Node still has {chips} allocatable chips");
        sleep(POLL).await;
    }
}

/// Waits until the Service has a ready endpoint or, with `false`, has none.
async fn until_in_service(api: &mut Connection, wanted: bool) -> Result<()> {
    loop {
        let slices = api.get(SLICES).await?;
        let mut endpoints = slices["items"][0]["endpoints"].as_array().into_iter().flatten();
        if endpoints.any(|endpoint| endpoint["conditions"]["ready"] == true) == wanted {
            return Ok(());
        }
        sleep(POLL).await;
    }
}

/// Waits for a Ready pod with another name than `except`, and returns when it was seen.
async fn ready_pod(api: &mut Connection, except: Option<&str>) -> Result<(Instant, ReadyPod)> {
    loop {
        let pods = api.get(PODS).await?;
        for pod in pods["items"].as_array().into_iter().flatten() {
            let name = pod["metadata"]["name"].as_str().context("a pod has no name")?;
            if pod["status"]["reason"] == "UnexpectedAdmissionError" {
                bail!("kubelet refused pod {name}: {}", pod["status"]["message"]);
            }
            if Some(name) != except
                && pod["metadata"]["deletionTimestamp"].is_null()
                && is_ready(pod)
            {
                let seen = Instant::now();
                return Ok((seen, ReadyPod { name: name.to_owned(), chip: chip_of(name).await? }));
            }
        }
        sleep(POLL).await;
    }
}

fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

async fn chip_of(pod: &str) -> Result<u32> {
    let devices = kubectl(&format!("exec {pod} -- ls /dev"), "").await?;
    let chip = devices.lines().find_map(|name| name.strip_prefix("davinci")?.parse().ok());
    chip.with_context(|| format!("pod {pod} has no chip"))
}

async fn helm(arguments: &[&str]) -> Result<()> {
    let output =
        Command::new("helm").arg("--namespace=kube-system").args(arguments).output().await?;
    ensure!(output.status.success(), "helm: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// A Deployment whose pod ends at once on SIGTERM, and its Service. Under the vendor's plugin a pod
/// with the gate would never be Ready.
fn workload(resource: &str, gated: bool) -> Value {
    let container = json!({
        "name": "main", "image": "localhost/busybox:lab", "imagePullPolicy": "Never",
        "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"],
        "resources": {"limits": {resource: 1}},
    });
    let gates =
        Vec::from_iter(gated.then(|| json!({"conditionType": "npu-agent.io/chips-healthy"})));
    let (labels, pod) =
        (json!({"app": "service"}), json!({"containers": [container], "readinessGates": gates}));
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "service"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    });
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "service"},
        "spec": {"selector": labels, "ports": [{"port": 80}]},
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [deployment, service]})
}
