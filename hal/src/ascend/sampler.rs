//! Readings: the calls that each group makes, their units, and the invalid values to reject.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::abi;
use super::binding::{Address, Dcmi};
use super::family::{Board, Family};
use crate::{EccCounter, Error, ErrorKind, Group, Host, Memory, Process, Quantity, Sample};

const PERCENT: RangeInclusive<i64> = 0..=100;
const CELSIUS: RangeInclusive<i64> = -275..=i32::MAX as i64 - 1;
const POSITIVE: RangeInclusive<i64> = 0..=i32::MAX as i64 - 1;
/// How long the driver measures a link's bandwidth.
const WINDOW_MS: i32 = 200;
/// How many all-zero combined readings are accepted between cross-checks. Checking every one would
/// double the utilization calls to an idle chip.
const ZEROS_BETWEEN_CHECKS: u8 = 4;

/// Identifies a call, so that a call which the chip refuses is not repeated every second.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Query {
    Value(Quantity),
    Whole(Group),
    NetworkHealth,
    HccsBandwidth,
}

/// Which calls a chip supports, as learnt from its answers so far.
#[derive(Clone, Default)]
pub struct Support {
    pub refused: HashMap<Query, Error>,
    combined_load: CombinedLoad,
}

/// Whether the call that reads all loads at once can be trusted. On firmware that lacks it, the
/// call succeeds and returns zeros, which looks like an idle chip.
#[derive(Clone, Copy, Default, PartialEq)]
enum CombinedLoad {
    #[default]
    Unproven,
    /// A separate call confirmed that the chip is idle. Zeros are accepted this many more times
    /// before the next check.
    Idle(u8),
    Works,
    GivesZeros,
}

impl Support {
    /// Merges in what a sample of `group` has learnt. It does not replace the whole state, because
    /// another group may have been sampled at the same time.
    pub fn update(&mut self, learnt: Self, group: Group) {
        self.refused.extend(learnt.refused);
        if group == Group::Utilization {
            self.combined_load = learnt.combined_load;
        }
    }
}

pub struct Sampler<'a> {
    dcmi: &'a Dcmi,
    at: Address,
    family: &'a Family,
    support: &'a mut Support,
    sample: Sample,
}

pub fn sample(
    dcmi: &Dcmi,
    at: Address,
    (family, board): (&Family, Option<&Board>),
    support: &mut Support,
    group: Group,
) -> Sample {
    let mut sampler = Sampler { dcmi, at, family, support, sample: Sample::default() };
    match group {
        Group::Utilization => sampler.utilization(),
        Group::Sensors => {
            sampler.sensors();
            if family.links.contains(&Group::Traffic) && board.is_none_or(Board::checks_network) {
                sampler.network_health();
            }
        }
        Group::Memory => {
            for memory in family.memories {
                match memory {
                    Memory::Hbm => sampler.hbm(),
                    Memory::Ddr => sampler.ddr(),
                }
            }
        }
        Group::Ecc => sampler.ecc(),
        Group::Hccs => sampler.hccs(board.map_or(1..=7, Board::hccs_links)),
        Group::Pcie => sampler.pcie(),
        Group::Sio => sampler.sio(),
        _ => {}
    }
    sampler.sample
}

impl Sampler<'_> {
    fn ask<T>(
        &mut self,
        query: Query,
        call: impl FnOnce(&Dcmi, Address) -> Result<T, Error>,
    ) -> Option<T> {
        if let Some(refusal) = self.support.refused.get(&query) {
            self.sample.refused.push(refusal.clone());
            return None;
        }
        let error = match call(self.dcmi, self.at) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        if matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Denied) {
            self.support.refused.insert(query, error.clone());
            self.sample.refused.push(error.clone());
        }
        if error.kind != ErrorKind::Unsupported {
            self.sample.errors.push(error);
        }
        None
    }

    fn put(&mut self, quantity: Quantity, raw: impl TryInto<i64>, valid: RangeInclusive<i64>) {
        let raw = raw.try_into().unwrap_or(i64::MAX);
        let (per_unit, through_mcu) = match quantity {
            Quantity::Watts => (10.0, true),
            Quantity::Volts => (100.0, true),
            Quantity::Celsius | Quantity::HbmCelsius => (1.0, true),
            _ => (1.0, false),
        };
        if valid.contains(&raw) && !(through_mcu && abi::MCU_SENTINELS.contains(&raw)) {
            self.sample.values.push((quantity, raw as f64 / per_unit));
        } else {
            let detail = format!("{raw} is no reading of {quantity:?}");
            self.sample.errors.push(Error::new(ErrorKind::Failed, "invalid value", detail));
        }
    }

    fn single<T: TryInto<i64>>(
        &mut self,
        quantity: Quantity,
        valid: RangeInclusive<i64>,
        call: impl FnOnce(&Dcmi, Address) -> Result<T, Error>,
    ) {
        if let Some(raw) = self.ask(Query::Value(quantity), call) {
            self.put(quantity, raw, valid);
        }
    }

    /// Reads all loads in one call. `None` if the call fails or is known to return false zeros.
    fn combined_load(&mut self) -> Option<abi::MultiUtilization> {
        if self.support.combined_load == CombinedLoad::GivesZeros {
            return None;
        }
        let is_zero =
            |all: abi::MultiUtilization| [all.core, all.vector, all.cube, all.overall] == [0; 4];
        let all = self.ask(Query::Whole(Group::Utilization), Dcmi::multi_utilization)?;
        let (dcmi, at) = (self.dcmi, self.at);
        let is_busy = || {
            dcmi.utilization(at, abi::UTILIZATION_CORE).is_ok_and(|load| (1..=100).contains(&load))
        };
        self.support.combined_load = match self.support.combined_load {
            _ if !is_zero(all) => CombinedLoad::Works,
            CombinedLoad::Works => CombinedLoad::Works,
            CombinedLoad::Idle(left @ 1..) => CombinedLoad::Idle(left - 1),
            // Asked again, since a job may have begun between the first two calls.
            _ if is_busy() && dcmi.multi_utilization(at).is_ok_and(is_zero) => {
                CombinedLoad::GivesZeros
            }
            _ => CombinedLoad::Idle(ZEROS_BETWEEN_CHECKS),
        };
        (self.support.combined_load != CombinedLoad::GivesZeros).then_some(all)
    }

    fn utilization(&mut self) {
        let all = self.combined_load();
        for &(quantity, kind) in self.family.loads {
            match (all, quantity) {
                (Some(all), Quantity::CorePercent) => self.put(quantity, all.core, PERCENT),
                (Some(all), Quantity::VectorPercent) => self.put(quantity, all.vector, PERCENT),
                (Some(all), Quantity::CubePercent) => self.put(quantity, all.cube, PERCENT),
                (Some(all), Quantity::OverallPercent) => self.put(quantity, all.overall, PERCENT),
                _ => self.single(quantity, PERCENT, |dcmi, at| dcmi.utilization(at, kind)),
            }
        }
    }

    fn sensors(&mut self) {
        let power =
            if self.family.card_power { Dcmi::card_deciwatts } else { Dcmi::chip_deciwatts };
        self.single(Quantity::Celsius, CELSIUS, Dcmi::celsius);
        self.single(Quantity::Watts, POSITIVE, power);
        self.single(Quantity::Volts, POSITIVE, Dcmi::centivolts);
        self.single(Quantity::CoreMegahertz, POSITIVE, Dcmi::core_megahertz);
    }

    fn network_health(&mut self) {
        const STARTING: i32 = 6;
        let status = match self.ask(Query::NetworkHealth, Dcmi::network_health) {
            Some(0 | STARTING) => 1.0,
            Some(_) => 0.0,
            None if self.support.refused.contains_key(&Query::NetworkHealth) => return,
            None => -1.0,
        };
        self.sample.note("network_status", None, None, status);
    }

    fn hccs(&mut self, links: RangeInclusive<usize>) {
        if let Some(counts) = self.ask(Query::Whole(Group::Hccs), Dcmi::hccs_counts) {
            for (field, row) in ["hccs_tx", "hccs_rx", "hccs_crc"].into_iter().zip(counts) {
                for link in links.clone().filter(|link| row[*link] != u64::MAX) {
                    self.sample.note(field, Some(link), None, row[link] as f64);
                }
            }
        }
        let Some(rates) =
            self.ask(Query::HccsBandwidth, |dcmi, at| dcmi.hccs_bandwidth(at, WINDOW_MS))
        else {
            return;
        };
        let mut note = |field, link, value: f64| {
            if value >= 0.0 {
                self.sample.note(field, link, None, value);
            }
        };
        note("hccs_window", None, rates.window_ms.into());
        note("hccs_total_tx_rate", None, rates.total_tx);
        note("hccs_total_rx_rate", None, rates.total_rx);
        for link in links {
            note("hccs_tx_rate", Some(link), rates.tx[link]);
            note("hccs_rx_rate", Some(link), rates.rx[link]);
        }
    }

    fn pcie(&mut self) {
        let Some(rates) =
            self.ask(Query::Whole(Group::Pcie), |dcmi, at| dcmi.pcie_bandwidth(at, WINDOW_MS))
        else {
            return;
        };
        for (field, row) in [
            ("pcie_tx_p", rates.tx_posted),
            ("pcie_tx_np", rates.tx_non_posted),
            ("pcie_tx_cpl", rates.tx_completion),
            ("pcie_rx_p", rates.rx_posted),
            ("pcie_rx_np", rates.rx_non_posted),
            ("pcie_rx_cpl", rates.rx_completion),
        ] {
            for (index, rate) in row.into_iter().enumerate().filter(|(_, rate)| *rate != u32::MAX) {
                self.sample.note(field, Some(index), None, f64::from(rate));
            }
        }
    }

    fn sio(&mut self) {
        if let Some(errors) = self.ask(Query::Whole(Group::Sio), Dcmi::sio_errors) {
            self.sample.note("sio_tx", None, None, f64::from(errors.tx));
            self.sample.note("sio_rx", None, None, f64::from(errors.rx));
        }
    }

    fn hbm(&mut self) {
        let total = Quantity::TotalMebibytes(Memory::Hbm);
        if let Some(hbm) = self.ask(Query::Value(total), Dcmi::hbm) {
            self.put(total, hbm.size_mb, POSITIVE);
            self.put(Quantity::UsedMebibytes(Memory::Hbm), hbm.used_mb, POSITIVE);
            self.put(Quantity::HbmCelsius, hbm.celsius, POSITIVE);
            self.put(Quantity::HbmBandwidthPercent, hbm.bandwidth_percent, PERCENT);
        }
        self.single(Quantity::HbmUsedPercent, PERCENT, |dcmi, at| {
            dcmi.utilization(at, abi::UTILIZATION_HBM)
        });
    }

    fn ddr(&mut self) {
        let total = Quantity::TotalMebibytes(Memory::Ddr);
        if let Some(ddr) = self.ask(Query::Value(total), Dcmi::ddr) {
            let used = i128::from(ddr.size_mb) - i128::from(ddr.available_mb);
            self.put(total, ddr.size_mb, POSITIVE);
            self.put(Quantity::UsedMebibytes(Memory::Ddr), used, POSITIVE);
        }
    }

    fn ecc(&mut self) {
        let Some(memory) = self.family.ecc else { return };
        let kind = if memory == Memory::Hbm { abi::ECC_HBM } else { abi::ECC_DDR };
        let Some(ecc) = self.ask(Query::Whole(Group::Ecc), |dcmi, at| dcmi.ecc(at, kind)) else {
            return;
        };
        for (counter, count) in [
            (EccCounter::Enabled, u32::from(ecc.enable_flag != 0)),
            (EccCounter::SingleBit, ecc.single_bit),
            (EccCounter::DoubleBit, ecc.double_bit),
            (EccCounter::LifetimeSingleBit, ecc.total_single_bit),
            (EccCounter::LifetimeDoubleBit, ecc.total_double_bit),
            (EccCounter::SingleBitPagesRetired, ecc.single_bit_isolated_pages),
            (EccCounter::DoubleBitPagesRetired, ecc.double_bit_isolated_pages),
        ] {
            self.put(Quantity::Ecc(memory, counter), count, 0..=i64::from(u32::MAX) - 1);
        }
    }
}

/// Lists a chip's processes. The host's kernel answers this call, so the chip need not respond and
/// its family need not be known.
pub fn processes(dcmi: &Dcmi, at: Address, host: &Host) -> Sample {
    let process = |info: abi::ProcessInfo| {
        let pid = info.pid.cast_unsigned();
        Process {
            pid,
            memory_bytes: info.memory_bytes,
            cpu_milliseconds: host.cpu_milliseconds(pid),
            container: host.container(pid),
        }
    };
    match dcmi.processes(at) {
        Ok(all) => {
            Sample { processes: Some(all.into_iter().map(process).collect()), ..Sample::default() }
        }
        Err(error) if error.kind == ErrorKind::Unsupported => {
            Sample { refused: vec![error], ..Sample::default() }
        }
        Err(error) => Sample { errors: vec![error], ..Sample::default() },
    }
}
