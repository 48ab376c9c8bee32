//! The library's entry points, and the buffers that make them safe to call.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;

use super::abi::{self, Plain};
use super::eid::{EidInfo, MAX_EIDS};
use super::error_log::ErrorLog;
use crate::{CardPosition, Error, ErrorKind, LogicalId};

/// The call that lists processes is not told the buffer's capacity, and the most entries that it
/// writes has already grown from 32 to 64, so leave ample room.
const MAX_PROCESSES: usize = 1024;
/// Nor is the call for ECC records, which today writes at most [`abi::MAX_ECC_RECORDS`].
const ROOM_FOR_ECC_RECORDS: usize = 1024;

/// The address of a library's function, or null if it has none of that name.
pub type Resolver<'a> = &'a dyn Fn(&str) -> *const c_void;

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub logical: LogicalId,
    /// `Some` under the old interface, and `None` under the new one.
    pub card: Option<CardPosition>,
}

/// An output buffer: zeroed, and with room behind it in case a newer driver's struct has grown.
#[repr(C)]
pub struct Out<T> {
    pub value: T,
    slack: [u8; 256],
}

impl<T: Plain> Out<T> {
    pub fn new() -> Self {
        Self::holding(T::zeroed())
    }

    pub fn holding(value: T) -> Self {
        Self { value, slack: [0; 256] }
    }
}

/// The value that `call` writes to a fresh buffer.
pub fn read<T: Plain>(call: impl FnOnce(&mut Out<T>) -> Result<(), Error>) -> Result<T, Error> {
    let mut out = Out::new();
    call(&mut out).map(|()| out.value)
}

/// The entries that `call` writes to a fresh array. The count that it reports is not trusted.
pub fn read_list<T: Plain, const N: usize>(
    call: impl FnOnce(&mut Out<[T; N]>, &mut Out<c_int>) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    let (mut list, mut count) = (Out::new(), Out::new());
    call(&mut list, &mut count)?;
    Ok(list.value.iter().take(usize::try_from(count.value).unwrap_or(0)).copied().collect())
}

/// Converts a C string, which may lack its NUL, to text that is safe to print.
pub fn text(bytes: &[u8]) -> String {
    let bytes = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).replace(char::is_control, " ").trim().to_owned()
}

fn check(call: &str, status: c_int) -> Result<(), Error> {
    let (kind, meaning) = match status {
        0 => return Ok(()),
        abi::NOT_SUPPORTED => (ErrorKind::Unsupported, "not supported"),
        abi::NOT_CONFIGURED => (ErrorKind::Unsupported, "not configured"),
        abi::NOT_PERMITTED => (ErrorKind::Denied, "not permitted"),
        abi::INVALID_DEVICE_ID | abi::NO_SUCH_DEVICE => (ErrorKind::Gone, "no such chip"),
        abi::NOT_READY => (ErrorKind::Gone, "chip not ready"),
        abi::INVALID_PARAMETER => (ErrorKind::Failed, "bad argument or unknown chip"),
        abi::INNER_ERROR => (ErrorKind::Failed, "internal error, or no chip is visible"),
        abi::TIMED_OUT => (ErrorKind::Failed, "timed out"),
        abi::NOT_IN_CONTAINER => (ErrorKind::Failed, "busy, or not offered in containers"),
        abi::FILE_ERROR => (ErrorKind::Failed, "cannot open a file or device"),
        abi::RESET_FAILED => (ErrorKind::Failed, "reset failed"),
        abi::UPGRADING => (ErrorKind::Failed, "firmware upgrade running"),
        abi::OCCUPIED => (ErrorKind::Failed, "held by another container or subscriber"),
        _ => (ErrorKind::Failed, "failed"),
    };
    Err(Error::new(kind, call, format!("{meaning} ({status})")))
}

impl Functions {
    /// Makes a call, and adds to its error what the library logged meanwhile.
    fn checked(&self, name: &str, call: impl FnOnce() -> c_int) -> Result<(), Error> {
        let log_offset = self.log.end();
        check(name, call()).map_err(|mut error| {
            if error.kind != ErrorKind::Unsupported
                && let Some(cause) = self.log.cause_since(log_offset)
            {
                error.detail += &format!(", logged as {cause}");
            }
            error
        })
    }
}

fn found<F>(function: Option<F>, name: &str) -> Result<F, Error> {
    function.ok_or_else(|| Error::new(ErrorKind::Unsupported, name, "not in this library"))
}

/// Declares the library's functions. `plain` ones are called as written. `per_chip` ones take
/// `int card, int chip` first under their old name, and `int logical` under their new one.
macro_rules! functions {
    (
        plain { $($name:ident($($arg:ident: $type:ty),*);)* }
        per_chip { $($old:ident | $new:ident($($chip_arg:ident: $chip_type:ty),*);)* }
    ) => {
        pub struct Functions {
            log: ErrorLog,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            $(
                pub $old: Option<unsafe extern "C" fn(c_int, c_int, $($chip_type),*) -> c_int>,
                $new: Option<unsafe extern "C" fn(c_int, $($chip_type),*) -> c_int>,
            )*
        }

        impl Functions {
            #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            pub unsafe fn resolve(find: Resolver) -> Self {
                // SAFETY: the caller promises DCMI's signatures, and null becomes `None`.
                unsafe {
                    Self {
                        log: ErrorLog::locate(),
                        $($name: transmute(find(stringify!($name))),)*
                        $(
                            $old: transmute(find(stringify!($old))),
                            $new: transmute(find(stringify!($new))),
                        )*
                    }
                }
            }

            $(pub fn $name(&self, $($arg: $type),*) -> Result<(), Error> {
                let call = found(self.$name, stringify!($name))?;
                // SAFETY: the library stays loaded, keeps no buffer, and writes no more than
                // each one's type holds. `Dcmi` passes only true lengths.
                self.checked(stringify!($name), || unsafe { call($($arg),*) })
            })*

            $(pub fn $old(&self, at: Address, $($chip_arg: $chip_type),*) -> Result<(), Error> {
                if let Some(CardPosition { card, chip }) = at.card {
                    let call = found(self.$old, stringify!($old))?;
                    let (card, chip) = (card.0.cast_signed(), chip.cast_signed());
                    // SAFETY: as for the plain calls.
                    self.checked(stringify!($old), || unsafe { call(card, chip, $($chip_arg),*) })
                } else {
                    let call = found(self.$new, stringify!($new))?;
                    let logical = at.logical.0.cast_signed();
                    // SAFETY: as for the plain calls.
                    self.checked(stringify!($new), || unsafe { call(logical, $($chip_arg),*) })
                }
            })*
        }
    };
}

type Text = Out<[u8; 256]>;
type Ids = Out<[c_int; abi::MAX_CARDS]>;

functions! {
    plain {
        dcmi_init();
        dcmiv2_init();
        dcmi_get_dcmi_version(out: &mut Text, len: c_uint);
        dcmiv2_get_dcmi_version(out: &mut Text, len: c_uint);
        dcmi_get_card_list(count: &mut Out<c_int>, list: &mut Ids, len: c_int);
        dcmiv2_get_device_list(list: &mut Ids, count: &mut Out<c_int>, len: c_int);
        dcmi_get_device_num_in_card(card: c_int, out: &mut Out<c_int>);
        dcmi_get_device_logic_id(out: &mut Out<c_int>, card: c_int, chip: c_int);
        dcmi_get_device_phyid_from_logicid(logical: c_uint, out: &mut Out<c_uint>);
        dcmiv2_get_chip_phy_id_by_dev_id(logical: c_int, out: &mut Out<c_uint>);
        dcmi_get_device_logicid_from_phyid(physical: c_uint, out: &mut Out<c_uint>);
        dcmiv2_get_dev_id_by_chip_phy_id(physical: c_uint, out: &mut Out<c_uint>);
        dcmi_get_device_chip_info(card: c_int, chip: c_int, out: &mut Out<abi::ChipInfo>);
        dcmi_get_product_type(card: c_int, chip: c_int, out: &mut Text, len: c_int);
        dcmi_get_card_elabel_v2(card: c_int, out: &mut Out<abi::ElabelInfo>);
        dcmiv2_get_device_elabel_info(logical: c_int, out: &mut Out<abi::ElabelInfo>);
        dcmi_create_vdevice(card: c_int, chip: c_int,
            order: &mut Out<abi::VdevOrder>, out: &mut Out<abi::VdevMade>);
        dcmi_set_destroy_vdevice(card: c_int, chip: c_int, number: c_uint);
        dcmi_get_multi_die_policy(out: &mut Out<c_int>);
        dcmi_set_multi_die_policy(policy: c_int);
        dcmi_mcu_get_power_info(card: c_int, out: &mut Out<c_int>);
        dcmi_get_device_memory_info_v3(card: c_int, chip: c_int, out: &mut Out<abi::DdrInfo>);
        dcmi_get_device_errorcode_string(
            card: c_int, chip: c_int, code: c_uint, out: &mut Text, len: c_int);
        dcmiv2_get_device_error_info(logical: c_int, code: c_uint, out: &mut Text, len: c_int);
        dcmiv2_get_device_current_fault_event(logical: c_int,
            list: &mut Out<[abi::Event; abi::MAX_FAULT_CODES]>, len: c_int, count: &mut Out<c_int>);
        dcmi_get_device_ip(card: c_int, chip: c_int, port_kind: c_int, port: c_int,
            address: &mut Out<abi::IpAddress>, mask: &mut Out<abi::IpAddress>);
        dcmi_get_hccs_link_bandwidth_info(
            card: c_int, chip: c_int, out: &mut Out<abi::HccsBandwidth>);
        dcmiv2_get_port_pkt_stats_info(
            logical: c_int, port: &mut Out<abi::UbPort>, out: &mut Out<abi::UbCounts>);
        dcmi_get_extra_statistics_info(
            card: c_int, chip: c_int, port: c_int, out: &mut Out<abi::FecCounts>);
        dcmiv2_get_device_pcie_error_cnt(logical: c_int, out: &mut Out<abi::PciePhyErrors>);
        dcmiv2_get_urma_device_cnt(logical: c_int, out: &mut Out<c_uint>);
        dcmiv2_get_eid_list_by_urma_dev_index(
            logical: c_int, index: c_uint, list: &mut Out<[EidInfo; MAX_EIDS]>, count: &mut Out<c_int>);
        dcmi_pre_reset_soc(card: c_int, chip: c_int);
        dcmi_rescan_soc(card: c_int, chip: c_int);
        dsmi_hot_reset_atomic(logical: c_int, step: c_int);
        dcmi_subscribe_fault_event(
            card: c_int, chip: c_int, filter: abi::EventFilter, handler: abi::EventHandler);
        dcmiv2_subscribe_fault_event(
            logical: c_int, filter: abi::EventFilter, handler: abi::EventHandler);
    }
    per_chip {
        dcmi_get_device_chip_info_v2 | dcmiv2_get_device_chip_info(out: &mut Out<abi::ChipInfoV2>);
        dcmi_get_device_board_info | dcmiv2_get_device_board_info(out: &mut Out<abi::BoardInfo>);
        dcmi_get_mainboard_id | dcmiv2_get_mainboard_id(out: &mut Out<c_uint>);
        dcmi_get_device_die_v2 | dcmiv2_get_device_die_id(kind: c_int, out: &mut Out<abi::DieId>);
        dcmi_get_device_pcie_info_v2 | dcmiv2_get_device_pcie_info(out: &mut Out<abi::PcieInfo>);
        dcmi_get_device_info | dcmiv2_get_device_info(
            main: c_int, sub: c_uint, out: *mut c_void, size: &mut Out<c_uint>);
        dcmi_get_device_share_enable | dcmiv2_get_device_share_enable(out: &mut Out<c_int>);
        dcmi_set_device_share_enable | dcmiv2_set_device_share_enable(on: c_int);
        dcmi_get_device_boot_status | dcmiv2_get_device_boot_status(out: &mut Out<c_int>);
        dcmi_set_device_reset | dcmiv2_reset_device(channel: c_int);
        dcmi_get_device_outband_channel_state | dcmiv2_get_device_outband_channel_state(
            out: &mut Out<c_int>);
        dcmi_set_device_pre_reset | dcmiv2_pre_reset_device();
        dcmi_set_device_rescan | dcmiv2_rescan_device();
        dcmi_get_device_health | dcmiv2_get_device_health(out: &mut Out<c_uint>);
        dcmi_get_device_errorcode_v2 | dcmiv2_get_device_error_code_list(
            count: &mut Out<c_int>, list: &mut Out<[c_uint; abi::MAX_FAULT_CODES]>, len: c_uint);
        dcmi_get_device_temperature | dcmiv2_get_device_temperature(out: &mut Out<c_int>);
        dcmi_get_device_voltage | dcmiv2_get_device_voltage(out: &mut Out<c_uint>);
        dcmi_get_device_power_info | dcmiv2_get_device_power_info(out: &mut Out<c_int>);
        dcmi_get_device_frequency | dcmiv2_get_device_frequency(kind: c_int, out: &mut Out<c_uint>);
        dcmi_get_device_utilization_rate | dcmiv2_get_device_utilization_rate(
            kind: c_int, out: &mut Out<c_uint>);
        dcmi_get_device_multi_utilization_rate | dcmiv2_get_device_multi_utilization_rate(
            out: &mut Out<abi::MultiUtilization>);
        dcmi_get_device_hbm_info | dcmiv2_get_device_hbm_info(out: &mut Out<abi::HbmInfo>);
        dcmi_get_device_ecc_info | dcmiv2_get_device_ecc_info(
            kind: c_int, out: &mut Out<abi::EccInfo>);
        dcmi_get_multi_ecc_record_info_v2 | dcmiv2_get_multi_ecc_record_info(
            kind: abi::EccRecordKind, count: &mut Out<c_uint>,
            list: &mut Out<[abi::EccRecord; ROOM_FOR_ECC_RECORDS]>);
        dcmi_get_device_component_static_version | dcmiv2_get_device_component_static_version(
            component: c_int, out: &mut Text, len: c_uint);
        dcmi_get_device_network_health | dcmiv2_get_device_network_health(out: &mut Out<c_int>);
        dcmi_get_pcie_link_bandwidth_info | dcmiv2_get_pcie_link_bandwidth_info(
            out: &mut Out<abi::PcieBandwidth>);
        dcmi_get_device_resource_info | dcmiv2_get_device_proc_mem_info(
            list: &mut Out<[abi::ProcessInfo; MAX_PROCESSES]>, count: &mut Out<c_int>);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_clamped_to_its_buffer() {
        for (claimed, expected) in [(-1, 0), (2, 2), (1_000_000, 4)] {
            let list = read_list::<u32, 4>(|_, count| {
                count.value = claimed;
                Ok(())
            });
            assert_eq!(list.unwrap().len(), expected);
        }
    }

    #[test]
    fn driver_text_needs_no_nul_and_keeps_no_control_character() {
        assert_eq!(text(b"910B3\0junk"), "910B3");
        assert_eq!(text(b"a\x1b[2J\nb\xff"), "a [2J b\u{fffd}");
    }

    #[test]
    fn any_status_but_zero_is_an_error() {
        assert_eq!(check("call", 7).unwrap_err().to_string(), "call: failed (7)");
    }
}
