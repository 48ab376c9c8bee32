//! The replies to queries about a chip's links. Each field has a different value, so that tests
//! catch a caller that swaps two.

use std::array::from_fn;
use std::ffi::c_int;
use std::thread::sleep;
use std::time::Duration;

use npu_hal::ascend::abi::{self, Plain};

use super::queries::ResolvedChip;
use super::reply::Reply;
use crate::spec::Family::{A3, A910b, A950};

const UNREACHABLE: c_int = 3;

/// The driver blocks for as long as it measures.
fn measure(window_ms: c_int, longest: c_int) -> Reply {
    if !(1..=longest).contains(&window_ms) {
        return Err(abi::INVALID_PARAMETER);
    }
    sleep(Duration::from_millis(window_ms.cast_unsigned().into()));
    Ok(())
}

impl ResolvedChip {
    pub fn network_health(&self) -> Reply<c_int> {
        if !self.spec.roce && self.spec.super_pod.is_none() {
            return Err(abi::NOT_SUPPORTED);
        }
        Ok(if self.state()?.link_down { UNREACHABLE } else { 0 })
    }

    pub fn pcie_bandwidth(&self, window_ms: c_int) -> Reply<abi::PcieBandwidth> {
        self.require_family(&[A910b, A950])?;
        measure(window_ms, 2000)?;
        let row = |least| [least, least + 8, least + 4];
        Ok(abi::PcieBandwidth {
            window_ms,
            tx_posted: row(10),
            tx_non_posted: row(20),
            tx_completion: row(30),
            latency_ns: row(700),
            rx_posted: row(40),
            rx_non_posted: row(50),
            rx_completion: row(60),
        })
    }

    pub fn hccs_bandwidth(&self, window_ms: c_int) -> Reply<abi::HccsBandwidth> {
        self.require_family(&[A910b, A3])?;
        measure(window_ms, 1000)?;
        let load = self.readings()?.load;
        let row =
            |full: f64| from_fn(|link| if (1..8).contains(&link) { load * full } else { 0.0 });
        let (tx, rx) = (row(20.0), row(10.0));
        let (total_tx, total_rx) = (tx.iter().sum(), rx.iter().sum());
        Ok(abi::HccsBandwidth { window_ms, total_tx, total_rx, tx, rx })
    }

    /// The simulated 910B behaves like an older driver, which has only the 32-bit counters.
    pub fn hccs_counts(&self) -> Reply<abi::HccsCounts> {
        self.require_family(&[A3])?;
        let [tx, rx] = [5 << 32, 6 << 32].map(|base: u64| from_fn(|link| base + link as u64));
        let [crc, retries] = self.hccs_errors()?.map(|row| row.map(u64::from));
        Ok(abi::HccsCounts { tx_rx_crc: [tx, rx, crc], retries, ..Plain::zeroed() })
    }

    pub fn hccs_counts_32(&self) -> Reply<abi::HccsCounts32> {
        self.require_family(&[A910b, A3])?;
        let [tx, rx] = [5000, 6000].map(|base: u32| from_fn(|link| base + link as u32));
        let [crc, retries] = self.hccs_errors()?;
        Ok(abi::HccsCounts32 { tx_rx_crc: [tx, rx, crc], retries, ..Plain::zeroed() })
    }

    /// CRC errors and retries. The driver fills 8 of the 16 places.
    fn hccs_errors(&self) -> Reply<[[u32; 16]; 2]> {
        let counters = &self.state()?.links.counters;
        let rows = [counters.hccs_crc_errors, counters.hccs_retries];
        Ok(rows.map(|row| from_fn(|link| row.get(link).copied().unwrap_or(0))))
    }

    pub fn sio_errors(&self) -> Reply<abi::SioErrors> {
        self.require_family(&[A3, A950])?;
        Ok(abi::SioErrors { tx: 1, rx: 2, ..Plain::zeroed() })
    }

    /// As in `hccn_tool`, the Ethernet ports are on die 0.
    pub fn ub_counts(&self, at: &abi::UbPort) -> Reply<abi::UbCounts> {
        self.require_family(&[A950])?;
        let port = at.port.cast_unsigned();
        Ok(abi::UbCounts {
            port,
            is_ethernet: (at.die == 0).into(),
            counts: from_fn(|index| u64::from(port) * 100 + index as u64),
            ..Plain::zeroed()
        })
    }
}
