//! Our figures at one size and at ten times that.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::calls;
use crate::faults::{Timings, is_unhealthy};
use crate::machines::{INFERENCE, Model, TRAINING, chip_of};
use crate::node::Node;
use crate::report::table;
use crate::samples::{Samples, Unit};
use crate::scraper::{Encoding, Scraper};
use crate::side::{Mode, Side};
use crate::storm::Storm;

const STORMY_CHIPS: Range<u32> = 0..2;
const TIMED_CHIPS: Range<u32> = 2..8;
const SHARED_CHIPS: usize = 16;
const FAULT_SPACING: Duration = Duration::from_millis(130);

struct Size {
    name: String,
    model: Model,
    mode: Mode,
    /// Each holds one id.
    pods: usize,
}

fn sizes() -> Vec<Size> {
    let chips = |count| Size {
        name: format!("{count} chips"),
        model: TRAINING.with_chips(count),
        mode: Mode::default(),
        pods: 0,
    };
    let shared = |name: &str, share_count, pods| Size {
        name: name.to_owned(),
        model: INFERENCE.with_chips(SHARED_CHIPS),
        mode: Mode { share_count: Some(share_count), ..Mode::default() },
        pods,
    };
    vec![
        chips(16),
        chips(160),
        shared("160 shared ids", 10, 0),
        shared("1,600 shared ids", 100, 0),
        shared("100 pods on 1,600 ids", 100, 100),
        shared("1,000 pods on 1,600 ids", 100, 1000),
    ]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut rows = Vec::new();
    let outcome = add_rows(bench, &mut rows).await;
    let header = ["Growth", "PSS", "CPU", "Scrape", "Page", "Allocate", "Fault event"];
    bench.report.section(table(&header, &rows));
    outcome
}

async fn add_rows(bench: &Bench, rows: &mut Vec<Vec<String>>) -> Result<()> {
    let sizes = sizes();
    for (size, cost) in sizes.iter().zip(idle_costs(bench, &sizes).await?) {
        let node = start(bench, &bench.ours, size).await?;
        let times = times(bench, &node, &size.name, size.pods).await?;
        rows.push([vec![size.name.clone()], cost, times].concat());
    }
    for (name, rate) in [("1,000 events a second", 1000), ("10,000 events a second", 10_000)] {
        rows.push([vec![name.to_owned()], in_storm(bench, name, rate).await?].concat());
    }
    Ok(())
}

fn share_of(pod: usize) -> String {
    format!("Ascend310P-{}-{}", pod % SHARED_CHIPS, pod / SHARED_CHIPS)
}

async fn start(bench: &Bench, side: &Side, size: &Size) -> Result<Node> {
    let mut node = Node::new(&bench.lab, side, size.model).await?;
    for pod in 0..size.pods {
        node.kubelet.record(&format!("job-{pod}"), node.resource, vec![share_of(pod)]);
    }
    node.start_and_settle(size.mode).await?;
    let page = Scraper::ready(&node).await?.page().await?;
    let shown = page.matches("\nnpu_container_info{").count();
    ensure!(shown == size.pods, "{}: the page has {shown} of {} pods", node.label(), size.pods);
    Ok(node)
}

/// Memory and CPU, of all sizes in the same minute.
async fn idle_costs(bench: &Bench, sizes: &[Size]) -> Result<Vec<Vec<String>>> {
    let mut nodes = Vec::new();
    for (at, size) in sizes.iter().enumerate() {
        // Or the agents would share their program's pages, and each show a part of them.
        let copy = format!("/run/agent-{at}");
        fs::copy(bench.ours.programs(size.mode, 0)[0].0, &copy)?;
        nodes.push(start(bench, &Side::Ours(copy.into()), size).await?);
    }
    let before = nodes.iter().map(|node| node.cgroup.cpu_time()).collect::<Result<Vec<_>>>()?;
    sleep(bench.plan.minute).await;
    let cost = |(node, before): (&mut Node, _)| {
        node.check_alive()?;
        let cores = node.cgroup.cpu_time()?.cores_since(before);
        Ok(vec![Unit::Memory.show(node.cgroup.pss()?), Unit::Cores.show(cores)])
    };
    nodes.iter_mut().zip(before).map(cost).collect()
}

/// The medians of a scrape, an Allocate and a fault event.
async fn times(bench: &Bench, node: &Node, name: &str, pods: usize) -> Result<Vec<String>> {
    let mut scraper = Scraper::ready(node).await?;
    let (scrapes, page) = scraper.time(Encoding::Plain, bench.plan.scrapes / 4).await?;
    let held = BTreeSet::from_iter((0..pods).map(share_of));
    let mut ids = calls::healthy_ids(node);
    ids.retain(|id| {
        chip_of(id).is_some_and(|chip| TIMED_CHIPS.contains(&chip)) && !held.contains(id)
    });
    let allocations = calls::allocations(node, &ids, bench.plan.calls / 6).await?;
    let mut faults = Timings::default();
    faults.take(node, TIMED_CHIPS.zip((1..).map(|turn| FAULT_SPACING * turn)), true).await?;
    let median = |what, samples: &Samples| {
        bench.report.keep(&format!("{name}: {what}"), samples);
        Unit::Seconds.show(samples.median())
    };
    bench.report.progress(&format!("{name} is measured"));
    Ok(vec![
        median("Scrape", &scrapes),
        Unit::Size.show(page),
        median("Allocate", &allocations),
        median("Fault event", &faults.whole),
    ])
}

/// CPU is read first, then the times, and memory last, while the storm goes on.
async fn in_storm(bench: &Bench, name: &str, rate: u32) -> Result<Vec<String>> {
    let mut node = Node::running(&bench.lab, &bench.ours, TRAINING).await?;
    let before = node.cgroup.cpu_time()?;
    let storm = Storm::begin(node.machine.clone(), STORMY_CHIPS, rate);
    sleep(bench.plan.storm / 2).await;
    let cores = node.cgroup.cpu_time()?.cores_since(before);
    node.until("word of the storm", |view| is_unhealthy(view, 0)).await?;
    let times = times(bench, &node, name, 0).await?;
    let memory = node.cgroup.pss()?;
    storm.end()?;
    node.check_alive()?;
    Ok([vec![Unit::Memory.show(memory), Unit::Cores.show(cores)], times].concat())
}
