//! How soon each side answers.

use std::time::{Duration, Instant};

use anyhow::Result;
use npu_hal::ascend::abi::NOT_SUPPORTED;
use npu_hal_mock::{Effect, Trouble};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::faults::Timings;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::{Row, table, verdict};
use crate::samples::Samples;
use crate::samples::Unit::{Seconds, Size};
use crate::scraper::{Encoding, Scraper};
use crate::side::{Mode, Side};
use crate::{calls, delivery};

const EVENT: Row = Row::new("Fault event to Unhealthy at kubelet, median", Seconds);
const RAISING: Row = Row::new("Of a fault event's time, changing the mock", Seconds);
const DELIVERY: Row = Row::new("The mock alone, from that change to its callback", Seconds);
const NO_EVENT: Row = Row::new("Fault with no event, median", Seconds).target(4);
const ALLOCATE: Row = Row::new("Allocate, median", Seconds);
const ALLOCATE_P99: Row = Row::new("Allocate, p99", Seconds);
const IN_A_ROW: Row = Row::new("Allocate with no pause, median", Seconds);
const IN_A_ROW_P99: Row = Row::new("Allocate with no pause, p99", Seconds);
const FLOOR: Row = Row::new("Bare gRPC round trip, median", Seconds);
const FLOOR_P99: Row = Row::new("Bare gRPC round trip, p99", Seconds);
const RESTART: Row = Row::new("Kubelet restart to registered, median", Seconds).target(50);
const START: Row = Row::new("Start to first device list, median", Seconds).target(3);
const SCRAPE: Row = Row::new("Scrape, median", Seconds).target(4);
const PAGE: Row = Row::new("Page", Size);
const SCRAPE_GZIP: Row = Row::new("Scrape with gzip, median", Seconds);
const PAGE_GZIP: Row = Row::new("Page with gzip", Size);

const CHIPS: usize = 8;
/// For the API server to finish with the node before.
const CALM: Duration = Duration::from_millis(200);

pub async fn measure(bench: &Bench) -> Result<()> {
    let Bench { lab, plan, report, .. } = bench;
    for side in bench.sides() {
        let events = faults(bench, side, true).await?;
        report.median(side, EVENT, &events.whole);
        report.median(side, RAISING, &events.raising);
        report.median(side, NO_EVENT, &faults(bench, side, false).await?.whole);

        let mut node = Node::running(lab, side, TRAINING).await?;
        let mut scraper = Scraper::ready(&node).await?;
        let (plain, page) = scraper.time(Encoding::Plain, plan.scrapes).await?;
        let (gzip, gzip_page) = scraper.time(Encoding::Gzip, plan.scrapes).await?;
        let ids = calls::healthy_ids(&node);
        let allocate = calls::allocations(&node, &ids, plan.calls).await?;
        let in_a_row = calls::allocations_in_a_row(&node, &ids, plan.calls).await?;
        let floor = calls::round_trips(&node, plan.calls).await?;
        if matches!(side, Side::Ours(_)) {
            let delivery = delivery::time()?;
            report.median(side, DELIVERY, &delivery);
            let rows = [
                beside_floor("Fault event", &events.whole, delivery.median() + floor.median(), 1.5),
                beside_floor("Allocate", &allocate, floor.median(), 1.3),
            ];
            let header = ["Against the floor, median", "Ours", "Floor", "Ratio", "Target", ""];
            report.section(table(&header, &rows));
        }
        for (median, p99, samples) in [
            (ALLOCATE, ALLOCATE_P99, allocate),
            (IN_A_ROW, IN_A_ROW_P99, in_a_row),
            (FLOOR, FLOOR_P99, floor),
        ] {
            report.median(side, median, &samples);
            report.figure(side, p99, samples.quantile(0.99));
        }
        report.median(side, RESTART, &restarts(&mut node, plan.phases(plan.restarts)).await?);
        node.check_alive()?;
        drop(node);

        report.median(side, START, &starts(bench, side).await?);
        report.median(side, SCRAPE, &plain);
        report.median(side, SCRAPE_GZIP, &gzip);
        report.figure(side, PAGE, page);
        report.figure(side, PAGE_GZIP, gzip_page);
    }
    Ok(())
}

/// The floor is the time that the mock and gRPC would take if the agent did no work.
fn beside_floor(name: &str, samples: &Samples, floor: f64, target: f64) -> Vec<String> {
    let ratio = samples.median() / floor;
    vec![
        name.to_owned(),
        Seconds.show(samples.median()),
        Seconds.show(floor),
        format!("{ratio:.2}"),
        target.to_string(),
        verdict(ratio / target),
    ]
}

/// A new node for each round, so that no rule about repeated faults comes into play.
async fn faults(bench: &Bench, side: &Side, event: bool) -> Result<Timings> {
    let rounds = bench.plan.fault_rounds;
    let phases = bench.plan.phases(rounds * CHIPS);
    let mut timings = Timings::default();
    for round in 0..rounds {
        let mut node = Node::new(&bench.lab, side, TRAINING).await?;
        if !event {
            // The vendor's plugin polls for faults only if it cannot subscribe.
            let (call, effect) = (Some("subscribe".to_owned()), Effect::Fail(NOT_SUPPORTED));
            node.machine.trouble(Trouble { chip: None, call, effect })?;
        }
        node.start_and_settle(Mode::default()).await?;
        let moments = phases.iter().copied().skip(round).step_by(rounds);
        timings.take(&node, (0..).zip(moments), event).await?;
    }
    Ok(timings)
}

/// From when the new kubelet begins to wipe the sockets, until it has the plugin's stream.
async fn restarts(node: &mut Node, downtimes: Vec<Duration>) -> Result<Samples> {
    let mut samples = Samples::default();
    for downtime in downtimes {
        node.kubelet.stop();
        sleep(downtime).await;
        let (resource, began) = (node.resource, Instant::now());
        node.kubelet.start()?;
        node.until("a registration", |view| view.plugins.contains_key(resource)).await?;
        samples.push(began.elapsed());
        node.until("a new list", |view| view.allocatable(resource).len() == CHIPS).await?;
        sleep(CALM).await;
    }
    Ok(samples)
}

async fn starts(bench: &Bench, side: &Side) -> Result<Samples> {
    let mut samples = Samples::default();
    for _ in 0..bench.plan.starts {
        let mut node = Node::new(&bench.lab, side, TRAINING).await?;
        sleep(CALM).await;
        samples.push(node.start(Mode::default()).await?);
    }
    Ok(samples)
}
