//! The `/metrics` page.

mod catalogue;
mod host;
mod own;
mod page;
mod partitions;
mod process;
mod readings;
mod derived;
mod vendor;

pub use page::CONTENT_TYPE;

use crate::config::Program;
use npu_agent_model::ChipView;
use npu_agent_mindcluster as mindcluster;
use npu_agent_engine::NodeReader;

pub fn render(reader: &NodeReader) -> String {
    let (snapshot, readings, tallied) =
        (reader.current(), reader.readings.borrow(), reader.derived.borrow());
    let (now, rates) = (reader.clock.now().at, &reader.timing.rates);
    let fresh = |chip: &ChipView| readings.fresh(&chip.device.id, &reader.timing, now);
    let fresh = Vec::from_iter(snapshot.chips.iter().map(fresh));
    let (covered, others): (Vec<_>, Vec<_>) =
        snapshot.chips.iter().zip(&fresh).partition(|(chip, _)| mindcluster::covers(&chip.device));

    let mut page = page::Page::for_chips(covered.len());
    vendor::node(&mut page, &mindcluster::view(&snapshot), rates);
    vendor::chips(&mut page, &covered, rates);
    others.iter().for_each(|(chip, fresh)| readings::chip(&mut page, chip, fresh));
    process::agent(&mut page);
    process::probe(&mut page, reader);
    derived::node(&mut page, &tallied);
    own::node(&mut page, &snapshot, reader);
    host::node(&mut page, &snapshot, reader);
    for (chip, fresh) in snapshot.chips.iter().zip(&fresh) {
        // The exporter knows of no cordon or separation, so its verdicts could be wrong.
        if reader.program != Program::Exporter {
            own::chip(&mut page, chip, readings.of(&chip.device.id), fresh, now);
        }
        derived::chip(&mut page, chip, &tallied, fresh, now);
    }
    page.text()
}
