//! Kubelet's calls to a plugin, timed one at a time on the connection that kubelet holds.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use npu_kubelet::device_plugin::{AllocateRequest, ContainerAllocateRequest, Empty};
use tokio::time::{sleep, timeout};

use crate::machines::chip_of;
use crate::node::{Node, PATIENCE};
use crate::samples::Samples;

/// Each call finds the program asleep, as a real one does.
const PAUSE: Duration = Duration::from_millis(5);

/// Times `count` round trips of a plugin call that does no work.
pub async fn round_trips(node: &Node, count: usize) -> Result<Samples> {
    let mut client = plugin(node, |plugin| plugin.client.clone())?;
    let mut samples = Samples::default();
    for _ in 0..count {
        sleep(PAUSE).await;
        let began = Instant::now();
        timeout(PATIENCE, client.get_device_plugin_options(Empty {})).await??;
        samples.push(began.elapsed());
    }
    Ok(samples)
}

/// One device each time, and these in turn.
pub async fn allocations(node: &Node, ids: &[String], count: usize) -> Result<Samples> {
    ensure!(!ids.is_empty(), "{}: nothing to allocate", node.label());
    let mut samples = Samples::default();
    for id in ids.iter().cycle().take(count) {
        sleep(PAUSE).await;
        samples.push(allocate(node, id, chip_of(id).context("an id with no chip")?).await?);
    }
    Ok(samples)
}

/// As when kubelet admits several pods in a row, and the program has no time to fall asleep.
pub async fn allocations_in_a_row(node: &Node, ids: &[String], count: usize) -> Result<Samples> {
    let mut samples = Samples::default();
    for id in ids.iter().cycle().take(count) {
        samples.push(allocate(node, id, chip_of(id).context("an id with no chip")?).await?);
    }
    Ok(samples)
}

/// Fails unless the container would get `chip`.
pub async fn allocate(node: &Node, id: &str, chip: u32) -> Result<Duration> {
    let mut client = plugin(node, |plugin| plugin.client.clone())?;
    let container_requests = vec![ContainerAllocateRequest { device_ids: vec![id.to_owned()] }];
    let began = Instant::now();
    let reply = timeout(PATIENCE, client.allocate(AllocateRequest { container_requests })).await?;
    let took = began.elapsed();
    let reply = reply.with_context(|| format!("{}: Allocate {id}", node.label()))?.into_inner();
    let mut given = reply.container_responses.iter().flat_map(|device| &device.devices);
    let wanted = format!("/dev/davinci{chip}");
    ensure!(
        given.any(|device| device.host_path == wanted),
        "{}: no {wanted} in {reply:?}",
        node.label()
    );
    Ok(took)
}

pub fn healthy_ids(node: &Node) -> Vec<String> {
    node.kubelet.view().borrow().allocatable(node.resource)
}

fn plugin<T>(node: &Node, read: impl Fn(&npu_kubelet::simulator::Plugin) -> T) -> Result<T> {
    let found = node.kubelet.view().borrow().plugins.get(node.resource).map(read);
    found.with_context(|| format!("{}: not registered", node.label()))
}
