//! Our memory while 1,000 clients ask for a page and never read it.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use npu_hal_mock::Process;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::table;
use crate::samples::Unit;
use crate::scraper::{Encoding, Scraper};
use crate::side::Mode;

const CHIPS: u32 = 16;
const CLIENTS: usize = 1000;
/// Memory must stay under this many times its idle size.
const TARGET: f64 = 2.0;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// Each flood's name, path and encoding.
const FLOODS: [(&str, &str, &str); 3] = [
    ("Metrics", "/metrics", "identity"),
    ("Metrics, gzip", "/metrics", "gzip"),
    ("Page", "/", "identity"),
];

pub async fn measure(bench: &Bench) -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let mut rows = Vec::new();
    for (name, path, encoding) in FLOODS {
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: node\r\nAccept-Encoding: {encoding}\r\n\r\n");
        rows.push([vec![name.to_owned()], flood(bench, &request).await?].concat());
        bench.report.progress(&format!("the flood of {path} in {encoding} is measured"));
    }
    let header = [
        "1,000 clients that never read",
        "Idle PSS",
        "Peak",
        "After",
        "Scrape",
        "Under twice idle",
    ];
    bench.report.section(table(&header, &rows));
    Ok(())
}

async fn flood(bench: &Bench, request: &str) -> Result<Vec<String>> {
    let mut node = busy_node(bench).await?;
    Scraper::ready(&node).await?;
    let idle = node.cgroup.pss()?;

    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        clients.push(ask_and_never_read(node.port, request).await?);
    }
    let scrape = async {
        let began = Instant::now();
        Scraper::connect(&node).await?.time(Encoding::Gzip, 1).await?;
        Ok(began.elapsed())
    };
    let (peak, scrape) = tokio::try_join!(peak_memory(&node, bench.plan.storm), scrape)?;
    drop(clients);
    sleep(bench.plan.storm / 5).await;
    let after = node.cgroup.pss()?;
    node.check_alive()?;

    let mut cells = [idle, peak, after].map(|bytes| Unit::Memory.show(bytes)).to_vec();
    cells.push(Unit::Seconds.show(scrape.as_secs_f64()));
    cells.push(if peak.max(after) < TARGET * idle { "met" } else { "missed" }.to_owned());
    Ok(cells)
}

/// Each chip has a pod and a process.
async fn busy_node(bench: &Bench) -> Result<Node> {
    let mut node = Node::new(&bench.lab, &bench.ours, TRAINING.with_chips(CHIPS as usize)).await?;
    for chip in 0..CHIPS {
        let process = Process { pid: 1, memory_mb: 8192, busy: true };
        node.machine.update_chip(chip, |state| state.processes.push(process))?;
        node.kubelet.record(
            &format!("job-{chip}"),
            node.resource,
            vec![format!("Ascend910-{chip}")],
        );
    }
    node.start_and_settle(Mode::default()).await?;
    Ok(node)
}

async fn ask_and_never_read(port: u16, request: &str) -> Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    // Otherwise loopback's buffers take the whole page.
    socket.set_recv_buffer_size(4096)?;
    let mut stream = socket.connect((Ipv4Addr::LOCALHOST, port).into()).await?;
    stream.write_all(request.repeat(32).as_bytes()).await?;
    Ok(stream)
}

async fn peak_memory(node: &Node, window: Duration) -> Result<f64> {
    let began = Instant::now();
    let mut peak = 0.0;
    while began.elapsed() < window {
        peak = node.cgroup.pss()?.max(peak);
        sleep(SAMPLE_INTERVAL).await;
    }
    Ok(peak)
}
