//! The readings that show a chip wearing out or slowing down. To keep a scrape short, a chip's HCCS
//! links and optical lanes are summed up, and have no series each.

use npu_agent_model::{MetricGroup, Rate, Rates};
use npu_hal::{EccCounter, Light, Memory, Quantity, Throttle};

use super::families::Families;
use super::pcie;
use super::scrape::ScrapedChip;
use super::series;

/// The least light that a module can measure. It keeps the margin of a dark lane finite.
const LEAST_MILLIWATTS: f64 = 0.0001;

type AddSeries = fn(&mut Families, &ScrapedChip);

pub fn chip(families: &mut Families, rates: &Rates, chip: &ScrapedChip) {
    let has_ddr = chip.view.device.main_memory == Some(Memory::Ddr);
    let sections: [(MetricGroup, AddSeries); 6] = [
        (MetricGroup::Npu, clock),
        (if has_ddr { MetricGroup::Ddr } else { MetricGroup::Hbm }, memory),
        (MetricGroup::Hccs, hccs),
        (MetricGroup::Pcie, pcie::chip),
        (MetricGroup::Network, network),
        (MetricGroup::Optical, optics),
    ];
    for (group, add_series) in sections {
        if rates.of(group) != Rate::Off {
            add_series(families, chip);
        }
    }
}

fn clock(families: &mut Families, chip: &ScrapedChip) {
    if let Some(megahertz) = chip.fresh.get(Quantity::RatedCoreMegahertz) {
        series::CHIP_RATED_FREQUENCY_HERTZ.add(families, &chip.labels(&[]), megahertz * 1e6);
    }
    for cause in Throttle::ALL {
        if let Some(value) = chip.fresh.get(Quantity::Throttled(cause)) {
            let labels = chip.labels(&[("cause", cause.name())]);
            series::CHIP_THROTTLED.add(families, &labels, value);
        }
    }
}

fn memory(families: &mut Families, chip: &ScrapedChip) {
    let retired = |memory| chip.fresh.get(Quantity::Ecc(memory, EccCounter::DoubleBitPagesRetired));
    if let Some(pages) = chip.view.device.main_memory.and_then(retired) {
        series::CHIP_RETIRED_PAGES.add(families, &chip.labels(&[]), pages);
    }
    let Some(records) = chip.fresh.ecc_records() else { return };
    for (kind, multi_bit) in [("single-bit", false), ("multi-bit", true)] {
        series::CHIP_ECC_RECORDS.add(
            families,
            &chip.labels(&[("kind", kind)]),
            records.iter().filter(|record| record.multi_bit == multi_bit).count() as f64,
        );
    }
}

fn hccs(families: &mut Families, chip: &ScrapedChip) {
    let by_link = |quantity: fn(u8) -> Quantity| {
        (0..8).filter_map(move |link| chip.fresh.get(quantity(link)))
    };
    if let Some(healthy) = chip.fresh.get(Quantity::HccsHealthy) {
        series::CHIP_HCCS_HEALTHY.add(families, &chip.labels(&[]), healthy);
    }
    if let Some(lanes) = by_link(Quantity::HccsLanes).reduce(f64::min) {
        series::CHIP_HCCS_LANES.add(families, &chip.labels(&[]), lanes);
    }
    for (kind, counts) in
        [("crc", by_link(Quantity::HccsCrcErrors)), ("retry", by_link(Quantity::HccsRetries))]
    {
        if let Some(sum) = counts.reduce(|sum, count| sum + count) {
            let labels = chip.labels(&[("kind", kind)]);
            series::CHIP_HCCS_ERRORS_TOTAL.add(families, &labels, sum);
        }
    }
}

fn network(families: &mut Families, chip: &ScrapedChip) {
    if let Some(downs) = chip.fresh.get(Quantity::LinkDowns) {
        series::CHIP_LINK_DOWNS_TOTAL.add(families, &chip.labels(&[]), downs);
    }
    for (quantity, count) in chip.fresh.values() {
        let (result, port) = match quantity {
            Quantity::FecCorrected(port) => ("corrected", port),
            Quantity::FecUncorrected(port) => ("uncorrected", port),
            _ => continue,
        };
        let port = port.map_or("roce".to_owned(), |(die, port)| format!("{die}/{port}"));
        series::CHIP_FEC_ERRORS_TOTAL.add(
            families,
            &chip.labels(&[("port", &port), ("result", result)]),
            count,
        );
    }
}

/// For each lane and limit, how far the light is inside the limit, in dB.
fn margins(light: &Light) -> impl Iterator<Item = f64> {
    light.milliwatts.iter().flat_map(|milliwatts| {
        let milliwatts = milliwatts.max(LEAST_MILLIWATTS);
        let ratios =
            [light.low.map(|low| milliwatts / low), light.high.map(|high| high / milliwatts)];
        ratios.into_iter().flatten().map(|ratio| 10.0 * ratio.log10())
    })
}

fn optics(families: &mut Families, chip: &ScrapedChip) {
    let modules = Vec::from_iter(chip.fresh.optics());
    if modules.is_empty() {
        return;
    }
    let present = modules.iter().filter(|module| module.present).count();
    series::CHIP_OPTICAL_MODULES.add(families, &chip.labels(&[]), present as f64);

    let sent = modules.iter().flat_map(|module| margins(&module.sent)).reduce(f64::min);
    let received = modules.iter().flat_map(|module| margins(&module.received)).reduce(f64::min);
    for (direction, margin) in [("sent", sent), ("received", received)] {
        if let Some(margin) = margin {
            series::CHIP_OPTICAL_MARGIN_DECIBELS.add(
                families,
                &chip.labels(&[("direction", direction)]),
                (margin * 100.0).round() / 100.0,
            );
        }
    }
    let ratios = modules.iter().flat_map(|module| &module.snr_decibels);
    if let Some(ratio) = ratios.copied().reduce(f64::min) {
        series::CHIP_OPTICAL_SNR_DECIBELS.add(families, &chip.labels(&[]), ratio);
    }
}
