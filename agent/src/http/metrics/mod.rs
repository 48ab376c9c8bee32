//! The `/metrics` page.

mod catalogue;
mod host;
mod own;
mod page;
mod partitions;
mod process;
mod readings;
mod tallies;
mod vendor;

pub use page::CONTENT_TYPE;

use crate::config::Program;
use crate::mindcluster;
use crate::views::Views;

pub fn render(views: &Views) -> String {
    let mut page = page::Page::default();
    process::agent(&mut page);
    process::probe(&mut page, views);
    let tallied = views.tallies.borrow();
    tallies::node(&mut page, &tallied);
    let (snapshot, readings, now) =
        (views.current(), views.readings.borrow(), views.clock.now().at);
    vendor::node(&mut page, &mindcluster::view(&snapshot), &views.timing.rates);
    own::node(&mut page, &snapshot, views);
    host::node(&mut page, &snapshot, views);
    for chip in &snapshot.chips {
        let fresh = readings.fresh(&chip.device.id, &views.timing, now);
        if mindcluster::covers(&chip.device) {
            vendor::chip(&mut page, chip, &fresh, &views.timing.rates);
        } else {
            readings::chip(&mut page, chip, &fresh);
        }
        // The exporter knows of no cordon or separation, so its verdicts could be wrong.
        if views.program != Program::Exporter {
            own::chip(&mut page, chip, readings.of(&chip.device.id), &fresh, now);
        }
        tallies::chip(&mut page, chip, &tallied, &fresh, now);
    }
    page.text()
}
