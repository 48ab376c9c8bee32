//! The library's entry points as safe calls, alike for both interface generations.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;

use super::abi::{self, Plain};
use crate::{CardId, CardPosition, Error, ErrorKind, LogicalId, PhysicalId};

/// The process call takes no capacity, and what it writes has already grown from 32 to 64.
const MAX_PROCESSES: usize = 1024;

/// The address of a library's function, or null if it has none of that name.
pub type Resolver<'a> = &'a dyn Fn(&str) -> *const c_void;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// `dcmi_*`, which addresses a chip by its card.
    Cards,
    /// `dcmiv2_*`, which addresses a chip by its logical id.
    Flat,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub logical: LogicalId,
    /// Present exactly under [`Generation::Cards`].
    pub card: Option<CardPosition>,
}

/// An output buffer: zeroed, and with room behind it in case a newer driver's struct has grown.
#[repr(C)]
struct Out<T> {
    value: T,
    slack: [u8; 256],
}

impl<T: Plain> Out<T> {
    fn new() -> Self {
        Self { value: T::zeroed(), slack: [0; 256] }
    }
}

/// The value that `call` writes to a fresh buffer.
fn read<T: Plain>(call: impl FnOnce(&mut Out<T>) -> Result<(), Error>) -> Result<T, Error> {
    let mut out = Out::new();
    call(&mut out).map(|()| out.value)
}

/// The entries that `call` writes to a fresh array, by a count that is not trusted.
fn read_list<T: Plain, const N: usize>(
    call: impl FnOnce(&mut Out<[T; N]>, &mut Out<c_int>) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    let (mut list, mut count) = (Out::new(), Out::new());
    call(&mut list, &mut count)?;
    Ok(list.value.iter().take(usize::try_from(count.value).unwrap_or(0)).copied().collect())
}

/// A C string that may lack its NUL, made harmless to print.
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
        abi::UPGRADING => (ErrorKind::Failed, "firmware upgrade running"),
        abi::OCCUPIED => (ErrorKind::Failed, "held by another container or subscriber"),
        _ => (ErrorKind::Failed, "failed"),
    };
    Err(Error::new(kind, call, format!("{meaning} ({status})")))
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
        struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            $(
                $old: Option<unsafe extern "C" fn(c_int, c_int, $($chip_type),*) -> c_int>,
                $new: Option<unsafe extern "C" fn(c_int, $($chip_type),*) -> c_int>,
            )*
        }

        impl Functions {
            #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            unsafe fn resolve(find: Resolver) -> Self {
                // SAFETY: the caller promises DCMI's signatures, and null becomes `None`.
                unsafe {
                    Self {
                        $($name: transmute(find(stringify!($name))),)*
                        $(
                            $old: transmute(find(stringify!($old))),
                            $new: transmute(find(stringify!($new))),
                        )*
                    }
                }
            }

            $(fn $name(&self, $($arg: $type),*) -> Result<(), Error> {
                let call = found(self.$name, stringify!($name))?;
                // SAFETY: the library stays loaded, keeps no buffer, and writes no more than
                // each one's type holds. This module passes only true lengths.
                check(stringify!($name), unsafe { call($($arg),*) })
            })*

            $(fn $old(&self, at: Address, $($chip_arg: $chip_type),*) -> Result<(), Error> {
                if let Some(CardPosition { card, chip }) = at.card {
                    let call = found(self.$old, stringify!($old))?;
                    let (card, chip) = (card.0.cast_signed(), chip.cast_signed());
                    // SAFETY: as for the plain calls.
                    check(stringify!($old), unsafe { call(card, chip, $($chip_arg),*) })
                } else {
                    let call = found(self.$new, stringify!($new))?;
                    let logical = at.logical.0.cast_signed();
                    // SAFETY: as for the plain calls.
                    check(stringify!($new), unsafe { call(logical, $($chip_arg),*) })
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
        dcmi_get_device_chip_info(card: c_int, chip: c_int, out: &mut Out<abi::ChipInfo>);
        dcmi_get_product_type(card: c_int, chip: c_int, out: &mut Text, len: c_int);
        dcmi_get_card_elabel_v2(card: c_int, out: &mut Out<abi::ElabelInfo>);
        dcmiv2_get_device_elabel_info(logical: c_int, out: &mut Out<abi::ElabelInfo>);
        dcmi_mcu_get_power_info(card: c_int, out: &mut Out<c_int>);
        dcmi_get_device_memory_info_v3(card: c_int, chip: c_int, out: &mut Out<abi::DdrInfo>);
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
        dcmi_get_device_resource_info | dcmiv2_get_device_proc_mem_info(
            list: &mut Out<[abi::ProcessInfo; MAX_PROCESSES]>, count: &mut Out<c_int>);
    }
}

/// An initialised library. Values are in its own units, unchecked.
pub struct Dcmi {
    call: Functions,
    pub generation: Generation,
}

impl Address {
    /// For the calls that only the old interface has.
    fn on_card(self) -> Result<(c_int, c_int), Error> {
        let at = self.card.map(|at| (at.card.0.cast_signed(), at.chip.cast_signed()));
        at.ok_or_else(|| Error::new(ErrorKind::Unsupported, "dcmiv2", "has no cards"))
    }
}

impl Dcmi {
    /// Initialises whichever interface accepts. A 950's library has both, and refuses the old.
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

    pub fn physical_id(&self, at: Address) -> Result<PhysicalId, Error> {
        let logical = at.logical.0;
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

    pub fn pcie(&self, at: Address) -> Result<abi::PcieInfo, Error> {
        read(|out| self.call.dcmi_get_device_pcie_info_v2(at, out))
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
        Ok(text(&label.serial_number))
    }

    pub fn super_pod(&self, at: Address) -> Result<abi::SuperPodInfo, Error> {
        self.info(at, abi::INFO_SUPER_POD)
    }

    fn info<T: Plain>(&self, at: Address, (main, sub): (c_int, c_uint)) -> Result<T, Error> {
        // The driver wants the struct's exact size, without our slack.
        let mut size = Out { value: size_of::<T>() as c_uint, ..Out::new() };
        read(|out: &mut Out<T>| {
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

    pub fn processes(&self, at: Address) -> Result<Vec<abi::ProcessInfo>, Error> {
        read_list(|list, count| self.call.dcmi_get_device_resource_info(at, list, count))
    }

    /// Subscribes to every event of every chip. The library allows one attempt per process.
    pub fn subscribe(&self, handler: abi::EventHandler) -> Result<(), Error> {
        let everything = abi::EventFilter::zeroed();
        match self.generation {
            Generation::Cards => self.call.dcmi_subscribe_fault_event(-1, -1, everything, handler),
            Generation::Flat => self.call.dcmiv2_subscribe_fault_event(-1, everything, handler),
        }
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
