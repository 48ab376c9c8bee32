//! The readings that show a chip wearing out or slowing down. To keep a scrape short, a chip's HCCS
//! links and optical lanes are summed up, and have no series each.

use npu_agent_model::{MetricGroup, Rate, Rates};
use npu_hal::{EccCounter, Light, Memory, Quantity, Throttle};

use super::families::Families;
use super::pcie;
use super::scrape::ScrapedChip;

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
        let help = "The clock that the AI cores are rated for";
        let name = "npu_agent_chip_rated_frequency_hertz";
        families.gauge(name, help, &chip.labels(&[]), megahertz * 1e6);
    }
    for cause in Throttle::ALL {
        if let Some(value) = chip.fresh.get(Quantity::Throttled(cause)) {
            let help = "1 for each cause that holds a loaded chip below its rated clock";
            let labels = chip.labels(&[("cause", cause.name())]);
            families.gauge("npu_agent_chip_throttled", help, &labels, value);
        }
    }
}

fn memory(families: &mut Families, chip: &ScrapedChip) {
    let retired = |memory| chip.fresh.get(Quantity::Ecc(memory, EccCounter::DoubleBitPagesRetired));
    if let Some(pages) = chip.view.device.main_memory.and_then(retired) {
        let help = "Pages of memory retired after multi-bit errors";
        families.gauge("npu_agent_chip_retired_pages", help, &chip.labels(&[]), pages);
    }
    let Some(records) = chip.fresh.ecc_records() else { return };
    for (kind, multi_bit) in [("single-bit", false), ("multi-bit", true)] {
        families.gauge(
            "npu_agent_chip_ecc_records",
            "Addresses of memory errors that the chip has stored, at most 64 of a kind",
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
        let help = "1 while every HCCS link is up with all its lanes";
        families.gauge("npu_agent_chip_hccs_healthy", help, &chip.labels(&[]), healthy);
    }
    if let Some(lanes) = by_link(Quantity::HccsLanes).reduce(f64::min) {
        let help = "Lanes of the narrowest HCCS link; 4 is normal";
        families.gauge("npu_agent_chip_hccs_lanes", help, &chip.labels(&[]), lanes);
    }
    for (kind, counts) in
        [("crc", by_link(Quantity::HccsCrcErrors)), ("retry", by_link(Quantity::HccsRetries))]
    {
        if let Some(sum) = counts.reduce(|sum, count| sum + count) {
            let (help, labels) = ("Errors on all HCCS links", chip.labels(&[("kind", kind)]));
            families.counter("npu_agent_chip_hccs_errors_total", help, &labels, sum);
        }
    }
}

fn network(families: &mut Families, chip: &ScrapedChip) {
    if let Some(downs) = chip.fresh.get(Quantity::LinkDowns) {
        let help = "Times that the RoCE port has gone down";
        families.counter("npu_agent_chip_link_downs_total", help, &chip.labels(&[]), downs);
    }
    for (quantity, count) in chip.fresh.values() {
        let (result, port) = match quantity {
            Quantity::FecCorrected(port) => ("corrected", port),
            Quantity::FecUncorrected(port) => ("uncorrected", port),
            _ => continue,
        };
        let port = port.map_or("roce".to_owned(), |(die, port)| format!("{die}/{port}"));
        families.counter(
            "npu_agent_chip_fec_errors_total",
            "Codewords with errors on a port; a 950 counts the corrected ones in bits",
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
    let help = "Ports that have an optical module or a cable";
    families.gauge("npu_agent_chip_optical_modules", help, &chip.labels(&[]), present as f64);

    let sent = modules.iter().flat_map(|module| margins(&module.sent)).reduce(f64::min);
    let received = modules.iter().flat_map(|module| margins(&module.received)).reduce(f64::min);
    for (direction, margin) in [("sent", sent), ("received", received)] {
        if let Some(margin) = margin {
            families.gauge(
                "npu_agent_chip_optical_margin_decibels",
                "How far the worst lane's light is inside its module's own limits; negative outside",
                &chip.labels(&[("direction", direction)]),
                (margin * 100.0).round() / 100.0,
            );
        }
    }
    let ratios = modules.iter().flat_map(|module| &module.snr_decibels);
    if let Some(ratio) = ratios.copied().reduce(f64::min) {
        let help = "The worst optical lane's ratio of signal to noise";
        families.gauge("npu_agent_chip_optical_snr_decibels", help, &chip.labels(&[]), ratio);
    }
}
