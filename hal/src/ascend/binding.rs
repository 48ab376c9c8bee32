//! Wrappers that return the library's results as values, the same for both interface generations.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::net::IpAddr;

use super::abi::{self, Plain};
use super::eid::{EidInfo, MAX_EIDS};
pub use super::functions::{Address, Resolver, text};
use super::functions::{Functions, Out, read, read_list};
use crate::{CardId, CardPosition, Error, ErrorKind, LogicalId, PhysicalId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// `dcmi_*`, which addresses a chip by its card.
    Cards,
    /// `dcmiv2_*`, which addresses a chip by its logical id.
    Flat,
}

/// An initialised library. Values are in its own units, unchecked.
pub struct Dcmi {
    pub(super) call: Functions,
    pub generation: Generation,
}

impl Address {
    /// For the calls that only the old interface has.
    pub(super) fn on_card(self) -> Result<(c_int, c_int), Error> {
        let at = self.card.map(|at| (at.card.0.cast_signed(), at.chip.cast_signed()));
        at.ok_or_else(|| Error::new(ErrorKind::Unsupported, "dcmiv2", "has no cards"))
    }
}

impl Dcmi {
    /// Initialises whichever interface accepts the call. A 950's library has both, and refuses the
    /// old one.
    ///
    /// # Safety
    /// `find` must give functions with DCMI's signatures, which stay loaded for good, and no
    /// other call into the library may be in flight.
    pub unsafe fn init(find: Resolver) -> Result<Self, [Error; 2]> {
        // SAFETY: the caller's promise.
        let call = unsafe { Functions::resolve(find) };
        let generation = match call.dcmi_init() {
            Ok(()) => Generation::Cards,
            Err(old) => call.dcmiv2_init().map(|()| Generation::Flat).map_err(|new| [old, new])?,
        };
        Ok(Self { call, generation })
    }

    pub fn version(&self) -> Result<String, Error> {
        let version = read(|out| match self.generation {
            Generation::Cards => self.call.dcmi_get_dcmi_version(out, 255),
            Generation::Flat => self.call.dcmiv2_get_dcmi_version(out, 255),
        })?;
        Ok(text(&version))
    }

    /// The table that init built. `None` stands for a card or chip that was not up.
    pub fn chips(&self) -> Result<Vec<Option<Address>>, Error> {
        let len = abi::MAX_CARDS as c_int;
        if self.generation == Generation::Flat {
            let ids = read_list(|list, count| self.call.dcmiv2_get_device_list(list, count, len))?;
            let address = |id| Address { logical: LogicalId(id), card: None };
            return Ok(ids.into_iter().map(|id| id.try_into().ok().map(address)).collect());
        }
        let cards = read_list(|list, count| self.call.dcmi_get_card_list(count, list, len))?;
        Ok(cards.into_iter().flat_map(|card| self.chips_of(card).unwrap_or(vec![None])).collect())
    }

    fn chips_of(&self, raw_card: c_int) -> Option<Vec<Option<Address>>> {
        const MAX_CHIPS_ON_CARD: c_int = 4;
        let card = CardId(raw_card.try_into().ok()?);
        let count = read(|out| self.call.dcmi_get_device_num_in_card(raw_card, out)).ok()?;
        let address = |chip: c_int| {
            let logical = read(|out| self.call.dcmi_get_device_logic_id(out, raw_card, chip));
            Some(Address {
                logical: LogicalId(logical.ok()?.try_into().ok()?),
                card: Some(CardPosition { card, chip: chip.cast_unsigned() }),
            })
        };
        (count > 0).then(|| (0..count.min(MAX_CHIPS_ON_CARD)).map(address).collect())
    }

    /// The host answers this call and `logical_id` itself, even for a chip that is lost or not in
    /// the table.
    pub fn physical_id(&self, LogicalId(logical): LogicalId) -> Result<PhysicalId, Error> {
        let id = read(|out| match self.generation {
            Generation::Cards => self.call.dcmi_get_device_phyid_from_logicid(logical, out),
            Generation::Flat => {
                self.call.dcmiv2_get_chip_phy_id_by_dev_id(logical.cast_signed(), out)
            }
        })?;
        if id > 255 {
            return Err(Error::new(ErrorKind::Failed, "physical id", format!("{id} is over 255")));
        }
        Ok(PhysicalId(id))
    }

    pub fn logical_id(&self, PhysicalId(physical): PhysicalId) -> Result<LogicalId, Error> {
        let id = read(|out| match self.generation {
            Generation::Cards => self.call.dcmi_get_device_logicid_from_phyid(physical, out),
            Generation::Flat => self.call.dcmiv2_get_dev_id_by_chip_phy_id(physical, out),
        })?;
        Ok(LogicalId(id))
    }

    pub fn chip_info(&self, at: Address) -> Result<abi::ChipInfo, Error> {
        match (read(|out| self.call.dcmi_get_device_chip_info_v2(at, out)), at.on_card()) {
            (Err(_), Ok((card, chip))) => {
                read(|out| self.call.dcmi_get_device_chip_info(card, chip, out))
            }
            (info, _) => info.map(|info| info.base),
        }
    }

    pub fn board_id(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_board_info(at, out)).map(|board| board.board_id)
    }

    pub fn mainboard_id(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_mainboard_id(at, out))
    }

    pub fn die_id(&self, at: Address) -> Result<abi::DieId, Error> {
        let kind = if at.card.is_some() { abi::DIE_VDIE } else { abi::DIE_DDIE };
        read(|out| self.call.dcmi_get_device_die_v2(at, kind, out))
    }

    /// In lower case, as sysfs has it.
    pub fn pci_address(&self, at: Address) -> Result<String, Error> {
        let pci = read(|out| self.call.dcmi_get_device_pcie_info_v2(at, out))?;
        Ok(format!("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.device, pci.function))
    }

    pub fn product(&self, at: Address) -> Result<String, Error> {
        let (card, chip) = at.on_card()?;
        read(|out| self.call.dcmi_get_product_type(card, chip, out, 64)).map(|name| text(&name))
    }

    pub fn serial_number(&self, at: Address) -> Result<String, Error> {
        let label = read(|out| match at.on_card() {
            Ok((card, _)) => self.call.dcmi_get_card_elabel_v2(card, out),
            Err(_) => self.call.dcmiv2_get_device_elabel_info(at.logical.0.cast_signed(), out),
        })?;
        match text(&label.serial_number) {
            // The library's answer, with success, when the card's MCU has timed out.
            unread if unread == "NA" => Err(Error::new(ErrorKind::Failed, "serial number", "NA")),
            blank if blank.is_empty() => {
                Err(Error::new(ErrorKind::Failed, "serial number", "blank"))
            }
            serial_number => Ok(serial_number),
        }
    }

    pub fn super_pod(&self, at: Address) -> Result<abi::SuperPodInfo, Error> {
        self.info(at, abi::INFO_SUPER_POD)
    }

    pub fn splittable_cores(&self, at: Address) -> Result<u32, Error> {
        self.info(at, abi::INFO_TOTAL_RESOURCE)
            .map(|total: abi::TotalResource| total.ai_cores as u32)
    }

    pub fn partition_numbers(&self, at: Address) -> Result<Vec<u32>, Error> {
        let total: abi::TotalResource = self.info(at, abi::INFO_TOTAL_RESOURCE)?;
        let listed = total.vdev_ids.into_iter().take(total.vdev_count as usize);
        Ok(listed.collect::<BTreeSet<_>>().into_iter().collect())
    }

    pub fn partition(
        &self,
        at: Address,
        command: (c_int, c_uint),
        number: u32,
    ) -> Result<abi::VdevQuery, Error> {
        self.info_given(at, command, abi::VdevQuery { number, ..Plain::zeroed() })
    }

    /// Returns the number that the driver gave the new partition.
    pub fn make_partition(&self, at: Address, number: u32, template: &str) -> Result<u32, Error> {
        let (card, chip) = at.on_card()?;
        let mut order = abi::VdevOrder { number, group: abi::VDEV_ANY, ..Plain::zeroed() };
        // The last byte stays NUL.
        for (target, byte) in order.template[..31].iter_mut().zip(template.bytes()) {
            *target = byte;
        }
        read(|out| self.call.dcmi_create_vdevice(card, chip, &mut Out::holding(order), out))
            .map(|made| made.number)
    }

    pub fn destroy_partition(&self, at: Address, number: u32) -> Result<(), Error> {
        let (card, chip) = at.on_card()?;
        self.call.dcmi_set_destroy_vdevice(card, chip, number)
    }

    pub fn shared(&self, at: Address) -> Result<bool, Error> {
        read(|out| self.call.dcmi_get_device_share_enable(at, out)).map(|flag| flag == 1)
    }

    pub fn share(&self, at: Address) -> Result<(), Error> {
        self.call.dcmi_set_device_share_enable(at, 1)
    }

    pub fn single_die(&self) -> Result<bool, Error> {
        read(|out| self.call.dcmi_get_multi_die_policy(out)).map(|policy| policy == 1)
    }

    pub fn set_single_die(&self, on: bool) -> Result<(), Error> {
        self.call.dcmi_set_multi_die_policy(on.into())
    }

    pub(super) fn info<T: Plain>(&self, at: Address, command: (c_int, c_uint)) -> Result<T, Error> {
        self.info_given(at, command, T::zeroed())
    }

    fn info_given<T: Plain>(
        &self,
        at: Address,
        (main, sub): (c_int, c_uint),
        input: T,
    ) -> Result<T, Error> {
        // The driver wants the struct's exact size, without the spare bytes that `Out` adds.
        let mut size = Out::holding(size_of::<T>() as c_uint);
        read(|out: &mut Out<T>| {
            out.value = input;
            self.call.dcmi_get_device_info(at, main, sub, std::ptr::from_mut(out).cast(), &mut size)
        })
    }

    pub fn health(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_health(at, out))
    }

    pub fn fault_codes(&self, at: Address) -> Result<Vec<u32>, Error> {
        let len = abi::MAX_FAULT_CODES as c_uint;
        read_list(|list, count| self.call.dcmi_get_device_errorcode_v2(at, count, list, len))
    }

    /// A 950's own active faults. Unlike the two calls above, it does not ask the card's MCU.
    pub fn current_events(&self, at: Address) -> Result<Vec<abi::Event>, Error> {
        let (logical, len) = (at.logical.0.cast_signed(), abi::MAX_FAULT_CODES as c_int);
        read_list(|list, count| {
            self.call.dcmiv2_get_device_current_fault_event(logical, list, len, count)
        })
    }

    pub fn celsius(&self, at: Address) -> Result<i32, Error> {
        read(|out| self.call.dcmi_get_device_temperature(at, out))
    }

    pub fn centivolts(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_voltage(at, out))
    }

    pub fn chip_deciwatts(&self, at: Address) -> Result<i32, Error> {
        read(|out| self.call.dcmi_get_device_power_info(at, out))
    }

    pub fn card_deciwatts(&self, at: Address) -> Result<i32, Error> {
        let (card, _) = at.on_card()?;
        read(|out| self.call.dcmi_mcu_get_power_info(card, out))
    }

    pub fn core_megahertz(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_frequency(at, abi::FREQUENCY_CORE, out))
    }

    pub fn utilization(&self, at: Address, kind: c_int) -> Result<u32, Error> {
        read(|out| self.call.dcmi_get_device_utilization_rate(at, kind, out))
    }

    pub fn multi_utilization(&self, at: Address) -> Result<abi::MultiUtilization, Error> {
        read(|out| self.call.dcmi_get_device_multi_utilization_rate(at, out))
    }

    pub fn hbm(&self, at: Address) -> Result<abi::HbmInfo, Error> {
        read(|out| self.call.dcmi_get_device_hbm_info(at, out))
    }

    pub fn ddr(&self, at: Address) -> Result<abi::DdrInfo, Error> {
        let (card, chip) = at.on_card()?;
        read(|out| self.call.dcmi_get_device_memory_info_v3(card, chip, out))
    }

    pub fn ecc(&self, at: Address, kind: c_int) -> Result<abi::EccInfo, Error> {
        read(|out| self.call.dcmi_get_device_ecc_info(at, kind, out))
    }

    pub fn network_health(&self, at: Address) -> Result<i32, Error> {
        read(|out| self.call.dcmi_get_device_network_health(at, out))
    }

    /// Blocks for `window_ms`, as does `hccs_bandwidth`.
    pub fn pcie_bandwidth(&self, at: Address, window_ms: i32) -> Result<abi::PcieBandwidth, Error> {
        read(|out: &mut Out<abi::PcieBandwidth>| {
            out.value.window_ms = window_ms;
            self.call.dcmi_get_pcie_link_bandwidth_info(at, out)
        })
    }

    pub fn hccs_bandwidth(&self, at: Address, window_ms: i32) -> Result<abi::HccsBandwidth, Error> {
        let (card, chip) = at.on_card()?;
        read(|out: &mut Out<abi::HccsBandwidth>| {
            out.value.window_ms = window_ms;
            self.call.dcmi_get_hccs_link_bandwidth_info(card, chip, out)
        })
    }

    /// Counts for each link: sent, received and CRC errors. Older drivers have only 32-bit
    /// counters.
    pub fn hccs_counts(&self, at: Address) -> Result<[[u64; 16]; 3], Error> {
        self.info(at, abi::INFO_HCCS).map(|counts: abi::HccsCounts| counts.tx_rx_crc).or_else(
            |_| {
                let narrow: abi::HccsCounts32 = self.info(at, abi::INFO_HCCS_32)?;
                let widen = |count: u32| if count == u32::MAX { u64::MAX } else { count.into() };
                Ok(narrow.tx_rx_crc.map(|row| row.map(widen)))
            },
        )
    }

    pub fn sio_errors(&self, at: Address) -> Result<abi::SioErrors, Error> {
        self.info(at, abi::INFO_SIO)
    }

    pub fn ub_counts(&self, at: Address, (die, port): (u8, u8)) -> Result<abi::UbCounts, Error> {
        let mut port = Out::holding(abi::UbPort { die: die.into(), port: port.into() });
        let logical = at.logical.0.cast_signed();
        read(|out| self.call.dcmiv2_get_port_pkt_stats_info(logical, &mut port, out))
    }

    pub fn endpoint_count(&self, at: Address) -> Result<u32, Error> {
        read(|out| self.call.dcmiv2_get_urma_device_cnt(at.logical.0.cast_signed(), out))
    }

    pub fn eids(&self, at: Address, endpoint: u32) -> Result<Vec<EidInfo>, Error> {
        let logical = at.logical.0.cast_signed();
        read_list(|list, count| {
            count.value = MAX_EIDS as c_int;
            self.call.dcmiv2_get_eid_list_by_urma_dev_index(logical, endpoint, list, count)
        })
    }

    pub fn processes(&self, at: Address) -> Result<Vec<abi::ProcessInfo>, Error> {
        read_list(|list, count| self.call.dcmi_get_device_resource_info(at, list, count))
    }

    pub fn fault_text(&self, at: Address, code: u32) -> Result<String, Error> {
        let logical = at.logical.0.cast_signed();
        let words = read(|out| match at.on_card() {
            Ok((card, chip)) => {
                self.call.dcmi_get_device_errorcode_string(card, chip, code, out, 256)
            }
            Err(_) => self.call.dcmiv2_get_device_error_info(logical, code, out, 256),
        })?;
        Ok(text(&words))
    }

    /// The RoCE port's IPv4 address, or else its IPv6 one.
    pub fn port_address(&self, at: Address) -> Result<IpAddr, Error> {
        let (card, chip) = at.on_card()?;
        let ask = |is_v6| {
            let fresh = || Out::holding(abi::IpAddress { bytes: [0; 16], is_v6 });
            let mut address = fresh();
            self.call.dcmi_get_device_ip(
                card,
                chip,
                abi::PORT_ROCE,
                0,
                &mut address,
                &mut fresh(),
            )?;
            Ok(address.value.bytes)
        };
        ask(0)
            .map(|[a, b, c, d, ..]| IpAddr::from([a, b, c, d]))
            .or_else(|_: Error| ask(1).map(IpAddr::from))
    }

    pub fn boot_status(&self, at: Address) -> Result<i32, Error> {
        read(|out| self.call.dcmi_get_device_boot_status(at, out))
    }

    pub fn reset(&self, at: Address, channel: c_int) -> Result<(), Error> {
        self.call.dcmi_set_device_reset(at, channel)
    }

    pub fn out_of_band_usable(&self, at: Address) -> Result<bool, Error> {
        read(|out| self.call.dcmi_get_device_outband_channel_state(at, out)).map(|state| state == 1)
    }

    /// Takes the chip off the bus. Older libraries export this call and the rescan call under other
    /// names.
    pub fn detach(&self, at: Address) -> Result<(), Error> {
        match at.on_card() {
            Ok((card, chip)) if self.call.dcmi_set_device_pre_reset.is_none() => {
                self.call.dcmi_pre_reset_soc(card, chip)
            }
            _ => self.call.dcmi_set_device_pre_reset(at),
        }
    }

    pub fn rescan(&self, at: Address) -> Result<(), Error> {
        match at.on_card() {
            Ok((card, chip)) if self.call.dcmi_set_device_rescan.is_none() => {
                self.call.dcmi_rescan_soc(card, chip)
            }
            _ => self.call.dcmi_set_device_rescan(at),
        }
    }

    /// The low-level call behind [`Self::rescan`]. It is the only one that works for a chip that is
    /// not in the library's table.
    pub fn rescan_unlisted(&self, logical: LogicalId) -> Result<(), Error> {
        self.call.dsmi_hot_reset_atomic(logical.0.cast_signed(), abi::RESET_STEP_RESCAN)
    }

    /// Subscribes to every event of every chip. The library allows one attempt per process. On a
    /// 950 it first reads a die id, and a failure at that step does not use up the attempt.
    pub fn subscribe(&self, handler: abi::EventHandler) -> Result<(), Error> {
        let everything = abi::EventFilter::zeroed();
        match self.generation {
            Generation::Cards => self.call.dcmi_subscribe_fault_event(-1, -1, everything, handler),
            Generation::Flat => self.call.dcmiv2_subscribe_fault_event(-1, everything, handler),
        }
    }
}
