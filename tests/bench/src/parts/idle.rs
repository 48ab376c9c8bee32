//! What each side costs while nothing happens.

use std::fs;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use crate::bench::Bench;
use crate::calls;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::Row;
use crate::samples::{Samples, Unit};
use crate::scraper::{Encoding, Scraper};
use crate::side::Mode;

const MEMORY: Row = Row::new("Memory of all processes at 60 s, PSS", Unit::Memory).target(5);
const CPU: Row = Row::new("Idle CPU with children, of one core", Unit::Cores).target(3);
const SIZE: Row = Row::new("Stripped binaries", Unit::Size).target(6);

pub async fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, plan, report, .. } = bench;
    let second = plan.minute / 60;
    for side in bench.sides() {
        let mut node = Node::new(lab, side, TRAINING).await?;
        let began = Instant::now();
        node.start(Mode::default()).await?;
        // Every real node has been scraped and has had a pod, so that memory counts.
        Scraper::ready(&node).await?.time(Encoding::Gzip, 1).await?;
        calls::allocations(&node, &calls::healthy_ids(&node), 1).await?;

        let window = Instant::now() + second * 3;
        sleep_until(window).await;
        let before = node.cgroup.cpu_time()?;
        // Several readings, since one might catch a run of `hccn_tool`.
        let mut memory = Samples::default();
        for at in 58..=62 {
            sleep_until(began + second * at).await;
            memory.0.push(node.cgroup.pss()?);
        }
        sleep_until(window + plan.minute * 2).await;
        let cores = node.cgroup.cpu_time()?.cores_since(before);
        node.check_alive()?;
        Scraper::ready(&node).await?;

        report.median(side, MEMORY, &memory);
        report.figure(side, CPU, cores);
        let programs = side.programs(Mode::default(), node.port);
        let sizes = programs
            .iter()
            .map(|(file, _)| fs::metadata(file).map(|metadata| metadata.len() as f64));
        report.figure(side, SIZE, sizes.sum::<Result<_, _>>()?);
    }
    Ok(())
}
