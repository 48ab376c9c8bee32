//! Encodes a scrape in Prometheus's text format.

use std::slice;

use npu_agent_engine::NodeReader;
use npu_agent_mindcluster as mindcluster;
use tracing::warn;

use super::collector::Section;
use super::families::Families;
use super::scrape::Scrape;
use super::vendor::{VendorChip, enabled_rows, has_own_name};

/// About the size of the text for one 910B.
const BYTES_PER_CHIP: usize = 31 << 10;

/// Builds the text on the calling thread.
pub fn render(reader: &NodeReader) -> String {
    let job = prepare(reader);
    job()
}

/// Copies what a scrape needs, and returns the rest of the work as a job for any thread.
pub fn prepare(reader: &NodeReader) -> impl FnOnce() -> String + Send + use<> {
    let scrape = Scrape::capture(reader);
    // glibc keeps freed memory in the arena of the thread that allocated it. If the job allocated
    // this buffer, each thread that has run a job would keep the memory for one.
    let chips = scrape.snapshot.chips.iter().filter(|chip| mindcluster::covers(&chip.device));
    let mut text = String::with_capacity(BYTES_PER_CHIP * (chips.count() + 1));
    move || {
        encode(&scrape, &mut text);
        text
    }
}

/// Encodes each section's families before it collects the next. A `Registry` would hold
/// all of them at once, and with a copy of every label they are several times the text's size.
fn encode(scrape: &Scrape, text: &mut String) {
    let mut families = Families::default();
    let mut append = |section: Section| {
        section.collect(&mut families);
        // The encoder only refuses a family without a name or without series.
        if let Err(error) = families.encode_into(text) {
            warn!(%error, "cannot encode some metrics");
        }
    };
    let chips = scrape.chips();
    // During a pause every chip's health would read as unknown, which users' own alerts fire on.
    let paused = scrape.snapshot.pause.is_some();
    let described = chips.iter().filter(|chip| !paused && mindcluster::covers(&chip.view.device));
    let vendor_chips: Vec<_> = described.map(VendorChip::new).collect();
    let (with_own_name, with_shared_name): (Vec<_>, Vec<_>) =
        enabled_rows(&scrape.timing.rates).partition(|row| has_own_name(row));

    append(Section::VendorNode(scrape));
    for row in &with_own_name {
        append(Section::VendorChips(slice::from_ref(row), &vendor_chips));
    }
    append(Section::VendorChips(&with_shared_name, &vendor_chips));
    append(Section::Agent(scrape, &chips));
}
