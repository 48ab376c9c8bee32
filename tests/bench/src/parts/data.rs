//! Whether both sides export the same series, how old the data gets, and what it asks of the driver.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use npu_hal::Severity;
use npu_hal_mock::{ChipState, Process};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::codes::HARMLESS;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::Row;
use crate::samples::Samples;
use crate::samples::Unit::{Count, Seconds};
use crate::scraper::{Scraper, scrape_regularly};
use crate::side::{Mode, Side};

const CALLS: Row = Row::new("Idle driver calls a minute", Count).target(1);
const BUSY_CALLS: Row = Row::new("Driver calls a minute with a job on every chip", Count);
const TOOL_RUNS: Row = Row::new("Idle `hccn_tool` runs a minute", Count);
const SERIES: Row = Row::new("Series", Count);
const JOB: Process = Process { pid: 1, memory_mb: 8192, busy: true };
const LONGEST_WAIT: Duration = Duration::from_secs(130);

/// A reading that is switched between two values. Each is on a chip of its own.
struct Reading {
    usual: &'static str,
    oldest: &'static str,
    metric: &'static str,
    values: [u32; 2],
    set: fn(&mut ChipState, u32),
}

#[derive(Default)]
struct Watch {
    turn: usize,
    changed: Option<Instant>,
    /// From each change until a page showed it.
    waits: Samples,
    /// From a change to the last request that was answered with the value before. A delay in the
    /// harness cannot add to this.
    oldest: Duration,
}

const READINGS: [Reading; 4] = [
    Reading {
        usual: "Time between readings of utilisation, median",
        oldest: "Oldest utilisation",
        metric: "npu_chip_info_utilization",
        values: [20, 70],
        set: |chip, percent| chip.held.utilization = Some(percent.into()),
    },
    Reading {
        usual: "Time between readings of health, median",
        oldest: "Oldest health",
        metric: "npu_chip_info_health_status",
        values: [1, 0],
        set: |chip, well| {
            chip.faults = (well == 0).then_some((HARMLESS, Severity::Minor)).into_iter().collect();
        },
    },
    Reading {
        usual: "Time between readings of HBM use, median",
        oldest: "Oldest HBM use",
        metric: "npu_chip_info_hbm_used_memory",
        values: [4000, 9000],
        set: |chip, megabytes| chip.held.used_memory_mb = Some(megabytes.into()),
    },
    Reading {
        usual: "Time between readings of link status, median",
        oldest: "Oldest link status",
        metric: "npu_chip_info_link_status",
        values: [1, 0],
        set: |chip, up| chip.link_down = up == 0,
    },
];

pub async fn measure(bench: &Bench) -> Result<()> {
    let side = async |side: Option<&Side>| match side {
        Some(side) => tokio::try_join!(ages(bench, side), driver_use(bench, side))
            .map(|(page, ())| Some(kinds_of_series(&page))),
        None => Ok(None),
    };
    let both = tokio::try_join!(side(Some(&bench.ours)), side(bench.vendor.as_ref()))?;
    if let (Some(ours), Some(vendor)) = both {
        let missing: Vec<_> =
            vendor.difference(&ours).map(|name| format!("- `{name}`\n")).collect();
        bench.report.section(format!(
            "Of the vendor's {} kinds of series (a name and its labels' names), we lack {}.\n{}",
            vendor.len(),
            missing.len(),
            missing.concat()
        ));
    }
    Ok(())
}

/// Changes each reading as soon as the page shows its last change. That is just after it was read,
/// so the wait for the next is as old as the data gets. Gives a page of a node with work and a fault.
async fn ages(bench: &Bench, side: &Side) -> Result<String> {
    let mut node = Node::new(&bench.lab, side, TRAINING).await?;
    for (chip, reading) in (0..).zip(&READINGS) {
        node.machine.update_chip(chip, |chip| (reading.set)(chip, reading.values[0]))?;
    }
    node.machine.update_chip(6, |chip| chip.processes.push(JOB))?;
    node.machine.raise(7, HARMLESS, Severity::Minor, false)?;
    node.start(Mode::default()).await?;
    let mut scraper = Scraper::connect(&node).await?;

    let began = Instant::now();
    let mut watches = READINGS.map(|reading| (reading, Watch::default()));
    while began.elapsed() < bench.plan.minute
        || watches.iter().any(|(_, watch)| watch.waits.0.is_empty())
    {
        let page = scraper.page().await?;
        for (chip, (reading, watch)) in (0..).zip(&mut watches) {
            let shown = value(&page, reading.metric, chip);
            if shown == Some(reading.values[watch.turn % 2].into()) {
                watch.waits.0.extend(watch.changed.map(|at| at.elapsed().as_secs_f64()));
                watch.turn += 1;
                let next = reading.values[watch.turn % 2];
                node.machine.update_chip(chip, |chip| (reading.set)(chip, next))?;
                watch.changed = Some(Instant::now());
            } else if let Some(changed) = watch.changed {
                watch.oldest = watch.oldest.max(scraper.asked - changed);
            }
            let waited = watch.changed.unwrap_or(began).elapsed();
            ensure!(waited < LONGEST_WAIT, "{}: {} stays {shown:?}", node.label(), reading.metric);
        }
    }
    for (reading, watch) in watches {
        bench.report.median(side, Row::new(reading.usual, Seconds), &watch.waits);
        bench.report.figure(side, Row::new(reading.oldest, Seconds), watch.oldest.as_secs_f64());
    }
    let page = Scraper::ready(&node).await?.page().await?;
    bench.report.figure(side, SERIES, series(&page).count() as f64);
    Ok(page)
}

async fn driver_use(bench: &Bench, side: &Side) -> Result<()> {
    let (idle, busy) =
        tokio::try_join!(count_calls(bench, side, false), count_calls(bench, side, true))?;
    bench.report.figure(side, CALLS, idle.driver);
    bench.report.figure(side, TOOL_RUNS, idle.tool);
    bench.report.figure(side, BUSY_CALLS, busy.driver);
    Ok(())
}

struct CallsAMinute {
    driver: f64,
    tool: f64,
}

/// Counts for a minute on a node that is scraped regularly. `busy` puts a job on every chip.
async fn count_calls(bench: &Bench, side: &Side, busy: bool) -> Result<CallsAMinute> {
    let mut node = Node::new(&bench.lab, side, TRAINING).await?;
    if busy {
        node.machine.update(|state| {
            for chip in state.chips.values_mut() {
                chip.processes.push(JOB);
            }
        })?;
    }
    let trace = node.trace()?;
    node.start_and_settle(Mode::default()).await?;
    Scraper::ready(&node).await?;
    // The agent reads chips more often for its first 10 s.
    sleep(bench.plan.minute / 4).await;
    let before = fs::read_to_string(&trace)?.lines().count();
    scrape_regularly(&node, bench.plan.minute, 1).await?;
    let all = fs::read_to_string(&trace)?;
    node.check_alive()?;
    let (runs, calls): (Vec<_>, Vec<_>) =
        all.lines().skip(before).partition(|program| *program == "hccn_tool");
    let minutes = bench.plan.minute.as_secs_f64() / 60.0;
    Ok(CallsAMinute { driver: calls.len() as f64 / minutes, tool: runs.len() as f64 / minutes })
}

/// Each as its name, its labels and its value.
fn series(page: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (name, rest) = line.split_once(['{', ' '])?;
        let (labels, numbers) = rest.rsplit_once("} ").unwrap_or(("", rest));
        Some((name, labels, numbers.split(' ').next()?))
    })
}

fn labels(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.trim_end_matches('"').split("\",").filter_map(|label| label.split_once('='))
}

fn value(page: &str, metric: &str, chip: u32) -> Option<f64> {
    let id = format!("\"{chip}");
    let mut all = series(page).filter(|(name, ..)| *name == metric);
    all.find(|(_, text, _)| labels(text).any(|label| label == ("id", &id)))?.2.parse().ok()
}

fn kinds_of_series(page: &str) -> BTreeSet<String> {
    let kind = |(name, text, _)| {
        let names: BTreeSet<_> = labels(text).map(|(name, _)| name).collect();
        format!("{name}{{{}}}", Vec::from_iter(names).join(","))
    };
    series(page).map(kind).collect()
}
