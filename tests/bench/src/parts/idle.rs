//! What each side costs while nothing happens.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use crate::bench::Bench;
use crate::calls;
use crate::cgroup::WakeUps;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::Row;
use crate::samples::{Samples, Unit};
use crate::scraper::{Encoding, Scraper, scrape_regularly};
use crate::side::Mode;

const MEMORY: Row = Row::new("Memory of all processes at 60 s, PSS", Unit::Memory).target(5);
const CPU: Row =
    Row::new("Idle CPU with children, scraped every 15 s, of one core", Unit::Cores).target(3);
const UNSCRAPED_CPU: Row = Row::new("Idle CPU with children, never scraped", Unit::Cores);
const WAKE_UPS: Row = Row::new("Idle wake-ups a minute, without those of `hccn_tool`", Unit::Count);
const SIZE: Row = Row::new("Stripped binaries", Unit::Size).target(6);

struct Cost {
    cores: f64,
    wake_ups_a_minute: f64,
}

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

        // The agent reads chips more often for its first 10 s.
        sleep_until(began + second * 15).await;
        let (scraped, memory, ()) = tokio::try_join!(
            cost(&node, plan.minute, 2),
            memory(&node, began, second),
            scrape_regularly(&node, plan.minute, 2),
        )?;
        let unscraped = cost(&node, plan.minute, 1).await?;
        node.check_alive()?;
        Scraper::ready(&node).await?;

        report.median(side, MEMORY, &memory);
        report.figure(side, CPU, scraped.cores);
        report.figure(side, WAKE_UPS, scraped.wake_ups_a_minute);
        report.figure(side, UNSCRAPED_CPU, unscraped.cores);
        let programs = side.programs(Mode::default(), node.port);
        let sizes = programs
            .iter()
            .map(|(file, _)| fs::metadata(file).map(|metadata| metadata.len() as f64));
        report.figure(side, SIZE, sizes.sum::<Result<_, _>>()?);
    }
    Ok(())
}

/// What the node's processes use in the next `minutes`.
async fn cost(node: &Node, minute: Duration, minutes: u32) -> Result<Cost> {
    /// Often enough to see each thread of a pool before it ends.
    const READINGS_A_MINUTE: u32 = 12;
    let (began, mut wake_ups) = (Instant::now(), WakeUps::default());
    let (cpu_before, woken_before) = (node.cgroup.cpu_time()?, wake_ups.read(&node.cgroup)?);
    let mut woken = 0;
    for reading in 1..=minutes * READINGS_A_MINUTE {
        sleep_until(began + minute * reading / READINGS_A_MINUTE).await;
        woken = wake_ups.read(&node.cgroup)?.saturating_sub(woken_before);
    }
    Ok(Cost {
        cores: node.cgroup.cpu_time()?.cores_since(cpu_before),
        wake_ups_a_minute: (woken as f64 * 60.0 / began.elapsed().as_secs_f64()).round(),
    })
}

/// Takes several readings, since one might catch a run of `hccn_tool`.
async fn memory(node: &Node, began: Instant, second: Duration) -> Result<Samples> {
    let mut memory = Samples::default();
    for at in 58..=62 {
        sleep_until(began + second * at).await;
        memory.0.push(node.cgroup.pss()?);
    }
    Ok(memory)
}
