//! What `npu-agent mock` can do to wear a chip out, slow it down or damage its links.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Subcommand, ValueEnum, value_parser};
use npu_hal::Throttle;
use npu_hal_mock::{LinkCounters, Machine, Throttling};

use super::arguments::chip;

#[derive(Subcommand)]
pub enum Change {
    /// Hold a chip's clock down, until mended.
    Throttle {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = value_parser!(u16).range(1..))]
        megahertz: u16,
        /// What the driver blames. With heat, the chip also reads 104 degrees.
        #[arg(long, value_delimiter = ',', default_value = "heat", value_parser = cause())]
        cause: Vec<Throttle>,
    },
    /// Give a chip multi-bit memory errors, each of which retires a page for good.
    RetirePages {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = value_parser!(u32).range(1..=1024))]
        count: u32,
        /// Put them all in this bank of one channel. Without it, they are spread out.
        #[arg(long)]
        bank: Option<u32>,
    },
    /// Give a chip single-bit memory errors, for good.
    EccErrors {
        #[arg(value_parser = chip)]
        chip: u32,
        count: u32,
    },
    /// Narrow one of a chip's HCCS links until mended, or add to its errors.
    Hccs {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(value_parser = value_parser!(u8).range(1..=7))]
        link: u8,
        #[arg(long, value_parser = one_of::<u8>(&["0", "1", "2", "4"]))]
        lanes: Option<u8>,
        #[arg(long, value_name = "COUNT", default_value_t = 0)]
        crc_errors: u32,
        #[arg(long, value_name = "COUNT", default_value_t = 0)]
        retries: u32,
    },
    /// Narrow or slow a chip's PCIe link until mended, or add to its errors.
    Pcie {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(long, value_parser = one_of::<u8>(&["1", "2", "4", "8", "16"]))]
        lanes: Option<u8>,
        /// In GT/s.
        #[arg(long, value_parser = one_of::<f64>(&["2.5", "5", "8", "16", "32"]))]
        speed: Option<f64>,
        #[arg(long, value_name = "COUNT", default_value_t = 0)]
        errors: u32,
    },
    /// Add to the FEC errors of a chip's RoCE port, or of a 950's port 1/8.
    Fec {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(long, value_name = "COUNT", default_value_t = 0)]
        corrected: u64,
        #[arg(long, value_name = "COUNT", default_value_t = 0)]
        uncorrected: u64,
    },
    /// Drop a chip's RoCE link so briefly that only its counter shows it.
    Flap {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(default_value_t = 1)]
        count: u32,
    },
    /// Change the optical module of a chip's RoCE port, or of a 950's port 1/8, until mended.
    Optics {
        #[arg(value_parser = chip)]
        chip: u32,
        /// The light received.
        #[arg(long, value_name = "MW", value_parser = milliwatts)]
        rx: Option<f64>,
        /// The light sent.
        #[arg(long, value_name = "MW", value_parser = milliwatts)]
        tx: Option<f64>,
        /// The ratio of signal to noise.
        #[arg(long, value_name = "DB", value_parser = decibels)]
        snr: Option<f64>,
        /// Without it, all four.
        #[arg(long, value_parser = value_parser!(u8).range(0..4))]
        lane: Option<u8>,
        /// Take the module out.
        #[arg(long)]
        absent: bool,
    },
    /// Set the error counters of a chip's links.
    Counters {
        #[arg(value_parser = chip)]
        chip: u32,
        #[arg(ignore_case = true)]
        change: CounterChange,
    },
    /// Set the firmware's version. The agent sees it when it next opens the driver.
    Firmware {
        version: String,
        /// Without it, every chip's.
        #[arg(long, value_parser = chip)]
        chip: Option<u32>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CounterChange {
    /// To zero, as a reset does.
    Restart,
    /// The HCCS and PCIe counters to ten below the point where they wrap.
    NearWrap,
}

fn one_of<T>(choices: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: std::str::FromStr<Err: std::error::Error + Send + Sync> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.iter().copied()).try_map(|text| text.parse::<T>())
}

fn cause() -> impl TypedValueParser<Value = Throttle> {
    PossibleValuesParser::new(Throttle::ALL.map(Throttle::name)).try_map(|name| {
        Throttle::ALL.into_iter().find(|cause| cause.name() == name).context("no such cause")
    })
}

fn number_up_to(text: &str, highest: f64) -> Result<f64> {
    let number = text.parse()?;
    ensure!((0.0..=highest).contains(&number), "expected 0 to {highest}");
    Ok(number)
}

fn milliwatts(text: &str) -> Result<f64> {
    number_up_to(text, 6.5)
}

fn decibels(text: &str) -> Result<f64> {
    number_up_to(text, 100.0)
}

fn set_lanes(readings: &mut BTreeMap<u8, f64>, only: Option<u8>, value: Option<f64>) {
    let Some(value) = value else { return };
    for lane in only.map_or(0..=3, |lane| lane..=lane) {
        readings.insert(lane, value);
    }
}

pub fn apply(machine: &Machine, change: Change) -> Result<()> {
    let spec = machine.spec();
    match change {
        Change::Throttle { chip, megahertz, cause } => machine.update_chip(chip, |chip| {
            chip.throttle = Some(Throttling { megahertz: megahertz.into(), causes: cause });
        }),
        Change::RetirePages { chip, count, bank } => {
            machine.update_chip(chip, |chip| chip.wear.retire_pages(count, bank))
        }
        Change::EccErrors { chip, count } => {
            machine.update_chip(chip, |chip| chip.wear.add_single_bit_errors(count))
        }
        Change::Hccs { chip, link, lanes, crc_errors, retries } => {
            ensure!(spec.has_hccs(), "this machine has no HCCS links");
            machine.update_chip(chip, |chip| {
                chip.links.damage.hccs_lanes.extend(lanes.map(|lanes| (link, lanes)));
                let (counters, link) = (&mut chip.links.counters, usize::from(link));
                counters.hccs_crc_errors[link] =
                    counters.hccs_crc_errors[link].wrapping_add(crc_errors);
                counters.hccs_retries[link] = counters.hccs_retries[link].wrapping_add(retries);
            })
        }
        Change::Pcie { chip, lanes, speed, errors } => {
            let chips = spec.chips_on_pcie_link_of(chip);
            ensure!(!chips.is_empty(), "this machine has no chip {chip} with a PCIe link");
            machine.update(|state| {
                for id in chips {
                    let links = &mut state.chips.entry(id).or_default().links;
                    links.damage.pcie_lanes = lanes.or(links.damage.pcie_lanes);
                    links.damage.pcie_gigatransfers = speed.or(links.damage.pcie_gigatransfers);
                    links.counters.pcie_errors = links.counters.pcie_errors.wrapping_add(errors);
                }
            })
        }
        Change::Fec { chip, corrected, uncorrected } => {
            ensure!(spec.has_network_ports(), "this machine has no network ports");
            machine.update_chip(chip, |chip| {
                let counters = &mut chip.links.counters;
                counters.fec_corrected = counters.fec_corrected.wrapping_add(corrected);
                counters.fec_uncorrected = counters.fec_uncorrected.wrapping_add(uncorrected);
            })
        }
        Change::Flap { chip, count } => {
            ensure!(spec.roce, "this machine has no RoCE ports");
            machine.update_chip(chip, |chip| {
                chip.links.counters.downs = chip.links.counters.downs.saturating_add(count);
            })
        }
        Change::Optics { chip, rx, tx, snr, lane, absent } => {
            ensure!(spec.has_network_ports(), "this machine has no network ports");
            machine.update_chip(chip, |chip| {
                let damage = &mut chip.links.damage;
                damage.no_optical_module = absent;
                set_lanes(&mut damage.received_milliwatts, lane, rx);
                set_lanes(&mut damage.sent_milliwatts, lane, tx);
                set_lanes(&mut damage.snr_decibels, lane, snr);
            })
        }
        Change::Counters { chip, change } => machine.update_chip(chip, |chip| match change {
            CounterChange::Restart => chip.links.counters = LinkCounters::ZERO,
            CounterChange::NearWrap => chip.links.counters.set_near_wrap(),
        }),
        Change::Firmware { version, chip } => {
            ensure!(version.len() < 64, "a version has at most 63 bytes");
            match chip {
                Some(chip) => machine.update_chip(chip, |chip| chip.firmware = Some(version)),
                None => machine.update(|state| {
                    for chip in state.chips.values_mut() {
                        chip.firmware = Some(version.clone());
                    }
                }),
            }
        }
    }
}
