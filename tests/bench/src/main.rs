//! The harness behind `tests/bench/run`, which starts it inside a lab.

mod audit;
mod bench;
mod calls;
mod cgroup;
mod codes;
mod copies;
mod delivery;
mod faults;
mod lab;
mod machines;
mod node;
mod parts;
mod plan;
mod pods_port;
mod proxy;
mod report;
mod samples;
mod scraper;
mod side;
mod storm;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::bench::Bench;
use crate::lab::Lab;
use crate::plan::Plan;
use crate::report::Report;
use crate::side::{Side, Vendor};

#[derive(Parser)]
struct Options {
    #[arg(long)]
    repository: PathBuf,
    #[arg(long)]
    agent: PathBuf,
    #[arg(long)]
    library: PathBuf,
    #[arg(long, requires = "vendor_exporter")]
    vendor_plugin: Option<PathBuf>,
    #[arg(long, requires = "vendor_plugin")]
    vendor_exporter: Option<PathBuf>,
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    #[arg(long)]
    quick: bool,
    #[arg(long)]
    samples: Option<PathBuf>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Only check the options.
    #[arg(long)]
    check: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Recovery,
    Latency,
    Idle,
    Data,
    Api,
    Volcano,
    Growth,
    Flood,
    Fleet,
}

impl Bench {
    async fn measure(&self, wanted: impl Fn(Part) -> bool) -> Result<()> {
        let run = async |part| match part {
            _ if !wanted(part) => Ok(()),
            Part::Recovery => parts::recovery::measure(self).await,
            Part::Latency => parts::latency::measure(self).await,
            Part::Idle => parts::idle::measure(self).await,
            Part::Data => parts::data::measure(self).await,
            Part::Api => parts::api::measure(self).await,
            Part::Volcano => parts::volcano::measure(self).await,
            Part::Growth => parts::growth::measure(self).await,
            Part::Flood => parts::flood::measure(self).await,
            Part::Fleet => parts::fleet::measure(self).await,
        };
        run(Part::Recovery).await?;
        self.lab.stop_real_node().await?;
        run(Part::Latency).await?;
        run(Part::Idle).await?;
        // These two mostly wait, and time nothing short.
        tokio::try_join!(run(Part::Data), run(Part::Api))?;
        run(Part::Volcano).await?;
        run(Part::Growth).await?;
        run(Part::Flood).await?;
        // This one leaves thousands of objects behind.
        run(Part::Fleet).await
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if options.check {
        return Ok(());
    }
    let vendor = options.vendor_plugin.zip(options.vendor_exporter);
    let bench = Bench {
        lab: Lab::enter(options.repository, options.library).await?,
        plan: Plan::new(options.quick, options.seed),
        report: Report::default(),
        ours: Side::Ours(options.agent),
        vendor: vendor.map(|(plugin, exporter)| Side::Vendor(Vendor { plugin, exporter })),
    };
    let outcome =
        bench.measure(|part| options.only.is_empty() || options.only.contains(&part)).await;
    if options.quick {
        println!("A quick run: too few samples and too short a wait for figures to quote.\n");
    }
    print!("{}", bench.report.markdown());
    if let Some(file) = options.samples {
        std::fs::write(&file, bench.report.samples()?)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    outcome
}
