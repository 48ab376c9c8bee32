//! Collects the series of one scrape, a section at a time.

use npu_agent_mindcluster as mindcluster;
use npu_agent_model::Program;

use super::families::Families;
use super::scrape::{Scrape, ScrapedChip};
use super::vendor::{self, Row, VendorChip};
use super::{alerting, degradation, derived, eviction, host, other_devices, own, process};

/// A part of the metrics. No family has series in two sections.
pub enum Section<'a> {
    /// The vendor's series about the whole node.
    VendorNode(&'a Scrape),
    /// Some rows of the vendor's catalogue, for every chip that it describes.
    VendorChips(&'a [&'static Row], &'a [VendorChip<'a>]),
    /// Everything that is not in the vendor's catalogue.
    Agent(&'a Scrape, &'a [ScrapedChip<'a>]),
}

impl Section<'_> {
    pub fn collect(&self, families: &mut Families) {
        match *self {
            Self::VendorNode(scrape) => {
                let snapshot = mindcluster::view(&scrape.snapshot);
                vendor::node(families, &snapshot, &scrape.timing.rates);
            }
            Self::VendorChips(rows, chips) => {
                for row in rows {
                    for chip in chips {
                        chip.add_series(families, row);
                    }
                }
            }
            Self::Agent(scrape, chips) => agent_series(families, scrape, chips),
        }
    }
}

fn agent_series(families: &mut Families, scrape: &Scrape, chips: &[ScrapedChip]) {
    for chip in chips {
        if mindcluster::covers(&chip.view.device) {
            degradation::chip(families, &scrape.timing.rates, chip);
        } else {
            other_devices::chip(families, chip);
        }
    }
    process::agent(families, scrape.started);
    process::probes(families, scrape);
    derived::node(families, scrape);
    own::node(families, scrape);
    alerting::node(families, scrape);
    if let Some(view) = &scrape.snapshot.containers {
        super::containers::node(families, view);
    }
    host::node(families, scrape);
    eviction::node(families, scrape);
    for chip in chips {
        // The exporter does not know of cordons or separations, so its verdicts could be wrong.
        if scrape.program != Program::Exporter {
            own::chip(families, scrape, chip);
            alerting::chip(families, scrape, chip);
        }
        derived::chip(families, scrape, chip);
    }
}
