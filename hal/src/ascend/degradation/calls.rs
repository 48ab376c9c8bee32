//! The library's calls for these readings. Values are in its own units, unchecked.

use std::ffi::c_int;

use crate::ascend::abi;
use crate::ascend::binding::{Address, Dcmi, text};
use crate::ascend::functions::{Out, read};
use crate::{Error, ErrorKind};

impl Dcmi {
    pub fn firmware_version(&self, at: Address, component: c_int) -> Result<String, Error> {
        let version = read(|out| {
            self.call.dcmi_get_device_component_static_version(at, component, out, 255)
        })?;
        let version = text(&version);
        if ["", "0", "NA"].contains(&version.as_str()) {
            return Err(Error::new(ErrorKind::Failed, "firmware version", "the chip has none"));
        }
        Ok(version)
    }

    pub fn rated_megahertz(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_frequency(at, abi::FREQUENCY_CORE_RATED, out))
    }

    /// One bit for each cause.
    pub fn throttle_causes(&self, at: Address) -> Result<u64, Error> {
        self.info(at, abi::INFO_THROTTLE_CAUSES)
    }

    /// The library makes one request to the chip for each record, so this can be slow.
    pub fn ecc_records(
        &self,
        at: Address,
        kind: abi::EccRecordKind,
    ) -> Result<Vec<abi::EccRecord>, Error> {
        let (mut count, mut list) = (Out::new(), Out::new());
        self.call.dcmi_get_multi_ecc_record_info_v2(at, kind, &mut count, &mut list)?;
        // The count is of all errors, and can be far above the number of records written.
        let written = abi::MAX_ECC_RECORDS.min(count.value as usize);
        Ok(list.value[..written].to_vec())
    }

    pub fn hccs_state(&self, at: Address) -> Result<abi::HccsState, Error> {
        self.info(at, abi::INFO_HCCS_STATE)
    }

    pub fn hccs_lanes(&self, at: Address) -> Result<abi::HccsLanes, Error> {
        self.info(at, abi::INFO_HCCS_LANES)
    }

    /// CRC errors and retries, by link. They are 32-bit registers, in this call too.
    pub fn hccs_errors(&self, at: Address) -> Result<[[u32; 16]; 2], Error> {
        let counts: abi::HccsCounts = self.info(at, abi::INFO_HCCS)?;
        Ok([counts.tx_rx_crc[2], counts.retries].map(|row| row.map(|count| count as u32)))
    }

    /// The same from the call that older drivers have.
    pub fn hccs_errors_32(&self, at: Address) -> Result<[[u32; 16]; 2], Error> {
        let counts: abi::HccsCounts32 = self.info(at, abi::INFO_HCCS_32)?;
        Ok([counts.tx_rx_crc[2], counts.retries])
    }

    pub fn pcie_errors(&self, at: Address) -> Result<abi::PcieErrors, Error> {
        self.info(at, abi::INFO_PCIE_ERRORS)
    }

    /// For a 950 only.
    pub fn pcie_phy_errors(&self, at: Address) -> Result<abi::PciePhyErrors, Error> {
        read(|out| self.call.dcmiv2_get_device_pcie_error_cnt(at.logical.0.cast_signed(), out))
    }

    pub fn port_fec(&self, at: Address) -> Result<abi::FecCounts, Error> {
        let (card, chip) = at.on_card()?;
        read(|out| self.call.dcmi_get_extra_statistics_info(card, chip, 0, out))
    }
}
