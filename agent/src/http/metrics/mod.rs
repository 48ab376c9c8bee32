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
use crate::core::ChipView;
use crate::mindcluster;
use crate::views::Views;

pub fn render(views: &Views) -> String {
    let (snapshot, readings, tallied) =
        (views.current(), views.readings.borrow(), views.tallies.borrow());
    let (now, rates) = (views.clock.now().at, &views.timing.rates);
    let fresh = |chip: &ChipView| readings.fresh(&chip.device.id, &views.timing, now);
    let fresh = Vec::from_iter(snapshot.chips.iter().map(fresh));
    let (covered, others): (Vec<_>, Vec<_>) =
        snapshot.chips.iter().zip(&fresh).partition(|(chip, _)| mindcluster::covers(&chip.device));

    let mut page = page::Page::for_chips(covered.len());
    vendor::node(&mut page, &mindcluster::view(&snapshot), rates);
    vendor::chips(&mut page, &covered, rates);
    others.iter().for_each(|(chip, fresh)| readings::chip(&mut page, chip, fresh));
    process::agent(&mut page);
    process::probe(&mut page, views);
    tallies::node(&mut page, &tallied);
    own::node(&mut page, &snapshot, views);
    host::node(&mut page, &snapshot, views);
    for (chip, fresh) in snapshot.chips.iter().zip(&fresh) {
        // The exporter knows of no cordon or separation, so its verdicts could be wrong.
        if views.program != Program::Exporter {
            own::chip(&mut page, chip, readings.of(&chip.device.id), fresh, now);
        }
        tallies::chip(&mut page, chip, &tallied, fresh, now);
    }
    page.text()
}
