//! The time and memory of `npu-agent fleet` on a large cluster.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use npu_hal::Severity;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::bench::Bench;
use crate::codes::HARMFUL;
use crate::copies::{Original, SELECTOR};
use crate::machines::TRAINING;
use crate::node::Node;
use crate::proxy::Proxy;
use crate::report::table;
use crate::samples::{Samples, Unit};
use crate::side::Side;

const TIME_LIMIT: f64 = 5.0;
const MEMORY_LIMIT: f64 = 200.0 * 1024.0 * 1024.0;
const CHIPS: usize = 8;
/// One node in this many has a faulty chip.
const TROUBLED: usize = 20;
const WRITERS: usize = 8;
const RUNS: usize = 5;
/// For the agent's writes after a fault.
const SETTLING: Duration = Duration::from_secs(3);

pub async fn measure(bench: &Bench) -> Result<()> {
    let Side::Ours(agent) = &bench.ours else { bail!("only the agent has this command") };
    let nodes = bench.plan.fleet_nodes;
    let bytes = fill_cluster(bench, nodes).await?;
    bench.report.progress(&format!("{nodes} nodes are in the API server"));

    let fit = nodes * CHIPS - nodes.div_ceil(TROUBLED);
    let mut rows = Vec::new();
    for (flags, expected) in [
        (&[][..], format!("{fit} of {} chips fit on {nodes} nodes", nodes * CHIPS)),
        (&["--json"], "\"unread\": []".to_owned()),
    ] {
        let (mut times, mut memory) = (Samples::default(), 0.0_f64);
        for _ in 0..RUNS {
            let (time, peak, output) = run(agent, flags).await?;
            ensure!(output.contains(&expected), "fleet did not say {expected}: {output:.500}");
            times.push(time);
            memory = memory.max(peak);
        }
        let name = [&["fleet"], flags].concat().join(" ");
        bench.report.keep(&name, &times);
        let met = times.median() < TIME_LIMIT && memory < MEMORY_LIMIT;
        rows.push(vec![
            format!("`{name}`"),
            Unit::Seconds.show(times.median()),
            Unit::Seconds.show(times.quantile(1.0)),
            Unit::Memory.show(memory),
            if met { "met" } else { "missed" }.to_owned(),
        ]);
    }
    let title = format!("{nodes} nodes, {} of objects", Unit::Size.show(bytes as f64));
    let header = [&title, "Median", "Slowest", "Peak memory", "Under 5 s and 200 MiB"];
    bench.report.section(table(&header, &rows));
    Ok(())
}

/// Returns the bytes that the objects have as JSON.
async fn fill_cluster(bench: &Bench, nodes: usize) -> Result<usize> {
    let proxy = Proxy::start().await?;
    let mut api = proxy.connect().await?;
    let node = Node::running(&bench.lab, &bench.ours, TRAINING).await?;
    sleep(SETTLING).await;
    let healthy = Original::read(&mut api, &node.name, node.resource, CHIPS).await?;
    node.machine.raise(0, HARMFUL, Severity::Critical, true)?;
    sleep(SETTLING).await;
    let troubled = Original::read(&mut api, &node.name, node.resource, CHIPS - 1).await?;
    drop(node);

    let mut writers = JoinSet::new();
    for first in 0..WRITERS {
        let (mut api, healthy, troubled) =
            (proxy.connect().await?, healthy.clone(), troubled.clone());
        writers.spawn(async move {
            let mut bytes = 0;
            for number in (first..nodes).step_by(WRITERS) {
                let original = if number % TROUBLED == 0 { &troubled } else { &healthy };
                bytes += original.copy(&mut api, &format!("npu-worker-{number:04}")).await?;
            }
            anyhow::Ok(bytes)
        });
    }
    writers.join_all().await.into_iter().sum()
}

/// The time, the peak resident memory in bytes, and the output.
async fn run(agent: &Path, flags: &[&str]) -> Result<(Duration, f64, String)> {
    let began = Instant::now();
    let mut command = Command::new(agent);
    command.args(["fleet", "--selector", SELECTOR]).args(flags).stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let mut stdout = child.stdout.take().context("no output")?;
    // The command writes once it has its whole output, which is more than a pipe holds. So it is
    // past its peak after the first byte, and cannot have ended.
    let mut output = vec![stdout.read_u8().await.context("fleet printed nothing")?];
    let peak = peak_memory(child.id().context("fleet has ended")?)?;
    stdout.read_to_end(&mut output).await?;
    ensure!(child.wait().await?.success(), "fleet failed");
    Ok((began.elapsed(), peak, String::from_utf8(output)?))
}

fn peak_memory(pid: u32) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes: f64 = line.context("no peak memory")?.trim_end_matches("kB").trim().parse()?;
    Ok(kibibytes * 1024.0)
}
