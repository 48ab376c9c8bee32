//! What a node asks of the API server, idle and in a storm of faults.

use std::time::Duration;

use anyhow::Result;
use npu_hal::Severity;
use tokio::time::{Instant, sleep, sleep_until};

use crate::audit::{Requests, summary};
use crate::bench::Bench;
use crate::codes::HARMFUL;
use crate::faults::is_unhealthy;
use crate::machines::TRAINING;
use crate::node::Node;
use crate::report::table;
use crate::samples::Unit::Count;
use crate::side::Mode;

const FLEET: f64 = 5000.0;
/// Between the events of a storm.
const FLAP: Duration = Duration::from_millis(20);
const CHIPS: usize = 8;

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut nodes = Vec::new();
    let mut names = Vec::new();
    for side in bench.sides() {
        for volcano in [false, true] {
            let mut node = Node::new(&bench.lab, side, TRAINING).await?;
            node.start(Mode { volcano, ..Mode::default() }).await?;
            nodes.push(node);
            names.push(format!("{}{}", side.name(), if volcano { ", Volcano" } else { "" }));
        }
    }
    let count = || nodes.iter().map(Requests::of).collect::<Result<Vec<_>>>();
    let (idle, storm) = (bench.plan.minute, bench.plan.storm * 2);
    // The vendor's plugin first writes after 5 s.
    sleep(Duration::from_secs(7)).await;
    let started = count()?;
    sleep(idle).await;
    let calm = count()?;
    let began = Instant::now();
    let events = storm.div_duration_f64(FLAP).round() as u32;
    flap(&nodes, events, bench.plan.random()).await?;
    let storm = began.elapsed();
    let stormy = count()?;
    for node in &mut nodes {
        node.until("word of the storm", |view| {
            (0..CHIPS as u32).any(|chip| is_unhealthy(view, chip))
        })
        .await?;
        node.check_alive()?;
    }

    let (mut rates, mut kinds) = (Vec::new(), Vec::new());
    for (at, name) in names.into_iter().enumerate() {
        let periods =
            [&started[at].received, calm[at].since(&started[at]), stormy[at].since(&calm[at])];
        let idle_rate = periods[1].len() as f64 / idle.as_secs_f64() + calm[at].renewals;
        let storm_rate = periods[2].len() as f64 / storm.as_secs_f64();
        let watches = calm[at].open_watches as f64;
        let figures = [periods[0].len() as f64, watches, idle_rate * 60.0, storm_rate]
            .into_iter()
            .chain([watches, idle_rate, storm_rate].map(|figure| figure * FLEET));
        rates.push(
            [name.clone()].into_iter().chain(figures.map(|figure| Count.show(figure))).collect(),
        );
        kinds.push([name].into_iter().chain(periods.map(summary)).collect());
    }
    let header = [
        "API requests",
        "At start",
        "Watches",
        "Idle, a minute, with renewals of watches",
        "Storm, a second",
        "5,000 nodes: watches",
        "Idle, a second",
        "All in a storm, a second",
    ];
    bench.report.section(table(&header, &rates));
    let (idle, storm) =
        (format!("Idle for {idle:?}"), format!("In a storm of {events} events in {storm:.0?}"));
    bench.report.section(table(&["Which requests", "At start", &idle, &storm], &kinds));
    bench.report.progress("API requests are counted");
    Ok(())
}

/// Each event raises or clears a random chip's fault. A regular pattern could look still to a
/// side that acts once a second.
async fn flap(nodes: &[Node], events: u32, mut random: fastrand::Rng) -> Result<()> {
    let (began, mut faulty) = (Instant::now(), [false; CHIPS]);
    for turn in 1..=events {
        let chip = random.usize(..CHIPS);
        faulty[chip] = !faulty[chip];
        for machine in nodes.iter().map(|node| &node.machine) {
            match faulty[chip] {
                true => machine.raise(chip as u32, HARMFUL, Severity::Critical, true)?,
                false => machine.clear(chip as u32, None, true)?,
            }
        }
        sleep_until(began + FLAP * turn).await;
    }
    Ok(())
}
