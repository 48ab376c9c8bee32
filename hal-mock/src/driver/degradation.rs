//! The replies that show wear, throttling and damaged links.

use std::ffi::{c_int, c_uint};

use npu_hal::Throttle;
use npu_hal::ascend::abi::{self, Plain};

use super::queries::ResolvedChip;
use super::reply::Reply;
use crate::spec::Family::{A3, A310, A310p, A910a, A910b, A950};

const USUAL_FIRMWARE: &str = "7.5.0.2.220";
/// The time of the errors that a chip starts with.
const LONG_AGO: u64 = 1_700_000_000;

fn throttle_bit(cause: Throttle) -> u64 {
    1 << match cause {
        Throttle::Idle => 0,
        Throttle::Heat => 2,
        Throttle::Current => 3,
        Throttle::BoardPower => 5,
        Throttle::SupplyNoise => 8,
        Throttle::PowerCap => 10,
        Throttle::LoadManagement => 11,
        Throttle::Other => 20,
    }
}

/// The driver's code for a number of HCCS lanes, and one bit for each lane.
fn lane_mode_and_bits(lanes: u8) -> (c_uint, c_uint) {
    match lanes {
        0 => (0, 0),
        1 => (1, 0b1),
        2 => (3, 0b11),
        _ => (2, 0b1111),
    }
}

impl ResolvedChip {
    /// Only the component that `npu-smi` shows as the firmware is simulated.
    pub fn firmware_version(&self, component: c_int) -> Reply<&str> {
        let shown = match self.spec.family {
            A310 => 1,
            A910a => 8,
            _ => 18,
        };
        if component != shown {
            return Err(abi::NOT_SUPPORTED);
        }
        Ok(self.state()?.firmware.as_deref().unwrap_or(USUAL_FIRMWARE))
    }

    pub fn throttle_causes(&self) -> Reply<u64> {
        self.require_family(&[A910b, A3, A950])?;
        let [idle_clock, rated] = self.spec.readings.megahertz;
        let idle = (self.readings()?.load == 0.0 && idle_clock < rated).then_some(Throttle::Idle);
        let injected = self.state()?.throttle.iter().flat_map(|throttle| &throttle.causes);
        Ok(injected.copied().chain(idle).fold(0, |mask, cause| mask | throttle_bit(cause)))
    }

    /// The count of all errors, and at most 64 records. The records are made up from the counts, so
    /// the two always agree.
    pub fn ecc_records(&self, kind: abi::EccRecordKind) -> Reply<(c_uint, Vec<abi::EccRecord>)> {
        self.require_family(&[A310p, A910a, A910b, A3, A950])?;
        let counts = self.ecc(kind.memory)?;
        let (count, pages) = match kind.errors {
            abi::ECC_RECORDS_SINGLE_BIT => (counts.total_single_bit, &[][..]),
            abi::ECC_RECORDS_MULTI_BIT => {
                (counts.double_bit_isolated_pages, &self.state()?.wear.retired[..])
            }
            _ => return Err(abi::NOT_SUPPORTED),
        };
        let record = |index: u32| {
            let page = pages.get(index as usize);
            let bank = page.and_then(|page| page.bank);
            let row = 0x100 * kind.errors.cast_unsigned() + 2 * index;
            let address = 0x12_0000_0000 + (u64::from(self.die()) << 24) + (u64::from(row) << 12);
            abi::EccRecord {
                address: address.to_ne_bytes(),
                stack_and_channel: if bank.is_some() { 0 } else { index + 1 },
                row_and_column: row << 16,
                sid_and_bank: bank.unwrap_or(index % 16),
                count: 1,
                unix_seconds: page.map_or(LONG_AGO, |page| page.unix_seconds) as c_int,
            }
        };
        Ok((count, (0..count).take(abi::MAX_ECC_RECORDS).map(record).collect()))
    }

    /// Each link in use, with its lanes. A board without HCCS answers too, and no link has a lane.
    fn hccs_links(&self) -> Reply<Vec<(u8, u8)>> {
        self.require_family(&[A910b, A3])?;
        let first = if matches!(self.spec.mainboard_id, Some(0x1C | 0x1D)) { 2 } else { 1 };
        let usual = if self.spec.has_hccs() { 4 } else { 0 };
        let damaged = &self.state()?.links.damage.hccs_lanes;
        Ok((first..8).map(|link| (link, damaged.get(&link).copied().unwrap_or(usual))).collect())
    }

    /// It describes only the first link that lacks a lane.
    pub fn hccs_state(&self) -> Reply<abi::HccsState> {
        let links = self.hccs_links()?;
        let pcs = links.iter().find(|(_, lanes)| *lanes < 4).map_or(0, |&(link, lanes)| {
            let (mode, bits) = lane_mode_and_bits(lanes);
            1 | c_uint::from(link) << 8 | mode << 16 | bits << 24
        });
        let hdlc = if links.iter().any(|(_, lanes)| *lanes == 0) { 0 } else { 3 };
        Ok(abi::HccsState { pcs, hdlc, ..Plain::zeroed() })
    }

    pub fn hccs_lanes(&self) -> Reply<abi::HccsLanes> {
        let mut reply = abi::HccsLanes::zeroed();
        for (index, (link, lanes)) in self.hccs_links()?.into_iter().enumerate() {
            let (mode, bits) = lane_mode_and_bits(lanes);
            reply.links_in_use |= 1 << link;
            reply.words[index] = if lanes == 0 { 0 } else { 1 | bits << 1 | mode << 9 };
        }
        Ok(reply)
    }

    /// The driver fills only these two counters.
    pub fn pcie_errors(&self) -> Reply<abi::PcieErrors> {
        self.require_family(&[A910b, A950])?;
        let count = self.state()?.links.counters.pcie_errors;
        Ok(abi::PcieErrors { lcrc: count, retries: count, ..Plain::zeroed() })
    }

    pub fn pcie_phy_errors(&self) -> Reply<abi::PciePhyErrors> {
        self.pcie()?;
        let receive = self.state()?.links.counters.pcie_errors;
        Ok(abi::PciePhyErrors { receive, ..Plain::zeroed() })
    }

    pub fn port_fec(&self, port: c_int) -> Reply<abi::FecCounts> {
        if port != 0 {
            return Err(abi::INVALID_PARAMETER);
        }
        self.require_family(&[A910b, A3])?;
        if matches!(self.spec.board_id, 0x28 | 0x29) {
            return Err(abi::NOT_SUPPORTED);
        }
        let counters = &self.state()?.links.counters;
        Ok(abi::FecCounts {
            codewords: 1 << 40,
            with_errors: counters.fec_corrected.wrapping_add(counters.fec_uncorrected),
            corrected: counters.fec_corrected,
            uncorrected: counters.fec_uncorrected,
            ..Plain::zeroed()
        })
    }
}
