//! The symbols of `libdcmi.so`.

use std::ffi::{c_int, c_uint, c_void};

use npu_hal::ascend::abi;
use npu_hal::ascend::fabric::EidInfo;

use super::table::Target;
use super::text::fault_text;
use super::{Call, Reply, driver, error_log, events};

/// A caller's output parameter, which may be null.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    fn set(self, value: T) -> Reply {
        self.fill(&[value], 1)
    }

    /// Fails without writing anything if the buffer is too short.
    fn fill(self, values: &[T], capacity: impl TryInto<usize>) -> Reply {
        if self.0.is_null() || !capacity.try_into().is_ok_and(|room| room >= values.len()) {
            return Err(abi::INVALID_PARAMETER);
        }
        // SAFETY: DCMI's caller promises room for `capacity` values.
        unsafe { self.0.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }

    fn list(self, count: Out<c_int>, values: &[T], capacity: impl TryInto<usize>) -> Reply {
        self.fill(values, capacity)?;
        count.set(values.len() as c_int)
    }
}

impl Out<u8> {
    fn text(self, text: &str, capacity: impl Into<i64>, least: i64) -> Reply {
        let capacity = capacity.into();
        self.fill(&[text.as_bytes(), &[0]].concat(), if capacity < least { 0 } else { capacity })
    }
}

fn status(name: &'static str, body: impl FnOnce(Call) -> Reply) -> c_int {
    let status = driver().and_then(|driver| driver.enter(name)).and_then(body).err().unwrap_or(0);
    if status != 0 && status != abi::NOT_SUPPORTED {
        error_log::record(name, status);
    }
    status
}

/// Defines the functions. `plain` ones are exported as written. A `per_chip` one is exported
/// twice: with `int card, int chip` first under its old name, and `int logical` under its new.
macro_rules! exports {
    (
        |$call:ident, $at:ident|
        plain { $($name:ident($($arg:ident: $type:ty),*) => $body:expr;)* }
        per_chip { $($old:ident | $new:ident($($chip_arg:ident: $chip_type:ty),*) => $chip_body:expr;)* }
    ) => {
        $(
            #[unsafe(no_mangle)]
            #[allow(unused_mut, reason = "only some calls leave the chip table")]
            unsafe extern "C" fn $name($($arg: $type),*) -> c_int {
                status(stringify!($name), |mut $call| $body)
            }
        )*
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $old(card: c_int, chip: c_int, $($chip_arg: $chip_type),*) -> c_int {
                let $at = Target::Card(card, chip);
                status(stringify!($old), |mut $call| $chip_body)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $new(logical: c_int, $($chip_arg: $chip_type),*) -> c_int {
                let $at = Target::Logical(logical);
                status(stringify!($new), |mut $call| $chip_body)
            }
        )*

        /// What `dlsym` would give.
        pub fn symbol(name: &str) -> *const c_void {
            match name {
                $(stringify!($name) => $name as *const c_void,)*
                $(
                    stringify!($old) => $old as *const c_void,
                    stringify!($new) => $new as *const c_void,
                )*
                _ => std::ptr::null(),
            }
        }
    };
}

type Handler = Option<abi::EventHandler>;

exports! {
    |call, at|
    plain {
        dcmi_init() => call.init();
        dcmiv2_init() => call.init();
        dcmi_get_dcmi_version(out: Out<u8>, len: c_uint) => version(&call, out, len);
        dcmiv2_get_dcmi_version(out: Out<u8>, len: c_uint) => version(&call, out, len);
        dcmi_get_card_list(count: Out<c_int>, list: Out<c_int>, len: c_int) =>
            list.list(count, &call.table()?.cards, len);
        dcmiv2_get_device_list(list: Out<c_int>, count: Out<c_int>, len: c_int) =>
            list.list(count, &call.table()?.ids, len);
        dcmiv2_get_all_device_count(out: Out<c_int>) =>
            out.set(call.table()?.ids.iter().filter(|id| **id >= 0).count() as c_int);
        dcmi_get_device_num_in_card(card: c_int, out: Out<c_int>) =>
            out.set(call.table()?.on_card(card)?.len() as c_int);
        dcmi_get_device_logic_id(out: Out<c_int>, card: c_int, chip: c_int) =>
            out.set(call.table()?.logical(Target::Card(card, chip))? as c_int);
        dcmi_get_card_id_device_id_from_logicid(card: Out<c_int>, chip: Out<c_int>, logical: c_uint) => {
            let position = call.table()?.card_position(logical as usize)?;
            card.set(position.0).and(chip.set(position.1))
        };
        dcmi_get_device_phyid_from_logicid(logical: c_uint, out: Out<c_uint>) =>
            out.set(call.physical_id(logical.cast_signed())?);
        dcmiv2_get_chip_phy_id_by_dev_id(logical: c_int, out: Out<c_uint>) =>
            out.set(call.physical_id(logical)?);
        dcmi_get_device_logicid_from_phyid(physical: c_uint, out: Out<c_uint>) =>
            out.set(call.table()?.logical_of(physical, &call.state)? as c_uint);
        dcmiv2_get_dev_id_by_chip_phy_id(physical: c_uint, out: Out<c_uint>) =>
            out.set(call.table()?.logical_of(physical, &call.state)? as c_uint);
        dcmi_get_device_chip_info(card: c_int, chip: c_int, out: Out<abi::ChipInfo>) =>
            out.set(call.chip(Target::Card(card, chip))?.info().base);
        dcmi_get_product_type(card: c_int, chip: c_int, out: Out<u8>, len: c_int) =>
            out.text(call.chip(Target::Card(card, chip))?.product()?, len, 32);
        dcmi_get_card_elabel_v2(card: c_int, out: Out<abi::ElabelInfo>) =>
            out.set(call.label(Target::Card(card, 0))?);
        dcmiv2_get_device_elabel_info(logical: c_int, out: Out<abi::ElabelInfo>) =>
            out.set(call.label(Target::Logical(logical))?);
        dcmi_mcu_get_power_info(card: c_int, out: Out<c_int>) =>
            out.set(call.chip(Target::Card(card, 0))?.deciwatts(true)?);
        dcmi_get_device_memory_info_v3(card: c_int, chip: c_int, out: Out<abi::DdrInfo>) =>
            out.set(call.chip(Target::Card(card, chip))?.ddr()?);
        dcmi_get_device_errorcode_string(card: c_int, chip: c_int, code: c_uint, out: Out<u8>, len: c_int) =>
            call.chip(Target::Card(card, chip)).and_then(|_| out.text(&fault_text(code), len, 48));
        dcmiv2_get_device_error_info(logical: c_int, code: c_uint, out: Out<u8>, len: c_int) =>
            call.chip(Target::Logical(logical)).and_then(|_| out.text(&fault_text(code), len, 48));
        dcmiv2_get_device_current_fault_event(
            logical: c_int, list: Out<abi::Event>, len: c_int, count: Out<c_int>
        ) => list.list(count, &call.current_events(Target::Logical(logical))?, len);
        dcmi_get_device_ip(
            card: c_int, chip: c_int, port_kind: c_int, _port: c_int,
            address: Option<&mut abi::IpAddress>, mask: Out<abi::IpAddress>
        ) => {
            let address = address.filter(|_| port_kind == abi::PORT_ROCE).ok_or(abi::INVALID_PARAMETER)?;
            *address = call.chip(Target::Card(card, chip))?.address(address.is_v6)?;
            mask.set(abi::IpAddress { bytes: std::array::from_fn(|at| if at < 3 { 255 } else { 0 }), is_v6: 0 })
        };
        dcmi_get_hccs_link_bandwidth_info(card: c_int, chip: c_int, out: Option<&mut abi::HccsBandwidth>) => {
            let out = out.ok_or(abi::INVALID_PARAMETER)?;
            call.chip(Target::Card(card, chip))?.hccs_bandwidth(out.window_ms).map(|rates| *out = rates)
        };
        dcmiv2_get_port_pkt_stats_info(logical: c_int, port: Option<&abi::UbPort>, out: Out<abi::UbCounts>) =>
            out.set(call.chip(Target::Logical(logical))?.ub_counts(port.ok_or(abi::INVALID_PARAMETER)?)?);
        dcmi_get_extra_statistics_info(card: c_int, chip: c_int, port: c_int, out: Out<abi::FecCounts>) =>
            out.set(call.chip(Target::Card(card, chip))?.port_fec(port)?);
        dcmiv2_get_device_pcie_error_cnt(logical: c_int, out: Out<abi::PciePhyErrors>) =>
            out.set(call.chip(Target::Logical(logical))?.pcie_phy_errors()?);
        dcmiv2_get_urma_device_cnt(logical: c_int, out: Out<c_uint>) =>
            out.set(call.chip(Target::Logical(logical))?.endpoints()?.len() as c_uint);
        dcmiv2_get_eid_list_by_urma_dev_index(
            logical: c_int, index: c_uint, list: Out<EidInfo>, count: Option<&mut c_int>
        ) => {
            let count = count.ok_or(abi::INVALID_PARAMETER)?;
            let (eids, room) = (call.chip(Target::Logical(logical))?.eids(index)?, *count);
            list.list(Out(count), &eids, room)
        };
        dcmi_pre_reset_soc(card: c_int, chip: c_int) => call.pre_reset(Target::Card(card, chip));
        dcmi_rescan_soc(card: c_int, chip: c_int) => call.rescan(Target::Card(card, chip));
        // In a real driver, this one is in a library that DCMI links.
        dsmi_hot_reset_atomic(logical: c_int, step: c_int) => call.reset_step(logical, step);
        dcmi_create_vdevice(card: c_int, chip: c_int, order: Option<&abi::VdevOrder>, out: Option<&mut abi::VdevMade>) => {
            let (order, out) = order.zip(out).ok_or(abi::INVALID_PARAMETER)?;
            *out = call.rewriting_vnpu_record(|call| call.make_vnpu(Target::Card(card, chip), order))?;
            Ok(())
        };
        dcmi_set_destroy_vdevice(card: c_int, chip: c_int, number: c_uint) =>
            call.rewriting_vnpu_record(|call| call.destroy_vnpu(Target::Card(card, chip), number));
        dcmi_get_multi_die_policy(out: Out<c_int>) => out.set(call.die_policy(None)?);
        dcmi_set_multi_die_policy(policy: c_int) => call.die_policy(Some(policy)).map(drop);
        dcmi_subscribe_fault_event(card: c_int, chip: c_int, filter: abi::EventFilter, handler: Handler) =>
            events::subscribe(call, Target::Card(card, chip), filter, handler);
        dcmiv2_subscribe_fault_event(logical: c_int, filter: abi::EventFilter, handler: Handler) =>
            events::subscribe(call, Target::Logical(logical), filter, handler);
    }
    per_chip {
        dcmi_get_device_type | dcmiv2_get_device_type(out: Out<c_int>) => call.chip(at).and(out.set(0));
        dcmi_get_device_chip_info_v2 | dcmiv2_get_device_chip_info(out: Out<abi::ChipInfoV2>) =>
            out.set(call.chip(at)?.info());
        dcmi_get_device_board_info | dcmiv2_get_device_board_info(out: Out<abi::BoardInfo>) =>
            out.set(call.chip(at)?.board());
        dcmi_get_mainboard_id | dcmiv2_get_mainboard_id(out: Out<c_uint>) =>
            out.set(call.chip(at)?.mainboard_id()?);
        dcmi_get_device_die_v2 | dcmiv2_get_device_die_id(kind: c_int, out: Out<abi::DieId>) =>
            out.set(call.chip(at)?.die_id(kind)?);
        dcmi_get_device_pcie_info_v2 | dcmiv2_get_device_pcie_info(out: Out<abi::PcieInfo>) =>
            out.set(call.chip(at)?.pcie()?);
        dcmi_get_device_info | dcmiv2_get_device_info(
            main: c_int, sub: c_uint, out: *mut c_void, size: Option<&c_uint>
        ) => {
            let chip = call.chip(at)?;
            match (main, sub) {
                abi::INFO_SUPER_POD => exactly(chip.super_pod()?, out, size),
                abi::INFO_TOTAL_RESOURCE => exactly(chip.total_resource()?, out, size),
                abi::INFO_FREE_RESOURCE => exactly(chip.free_resource()?, out, size),
                abi::INFO_VDEV => exactly(chip.vnpu(vnpu_number(out, size)?)?, out, size),
                abi::INFO_VDEV_ACTIVITY => exactly(chip.vnpu_activity(vnpu_number(out, size)?)?, out, size),
                abi::INFO_HCCS => exactly(chip.hccs_counts()?, out, size),
                abi::INFO_HCCS_32 => exactly(chip.hccs_counts_32()?, out, size),
                abi::INFO_HCCS_STATE => exactly(chip.hccs_state()?, out, size),
                abi::INFO_HCCS_LANES => exactly(chip.hccs_lanes()?, out, size),
                abi::INFO_PCIE_ERRORS => exactly(chip.pcie_errors()?, out, size),
                abi::INFO_THROTTLE_CAUSES => exactly(chip.throttle_causes()?, out, size),
                abi::INFO_SIO => exactly(chip.sio_errors()?, out, size),
                _ => Err(abi::NOT_SUPPORTED),
            }
        };
        dcmi_get_device_network_health | dcmiv2_get_device_network_health(out: Out<c_int>) =>
            out.set(call.chip(at)?.network_health()?);
        dcmi_get_pcie_link_bandwidth_info | dcmiv2_get_pcie_link_bandwidth_info(
            out: Option<&mut abi::PcieBandwidth>
        ) => {
            let out = out.ok_or(abi::INVALID_PARAMETER)?;
            call.chip(at)?.pcie_bandwidth(out.window_ms).map(|rates| *out = rates)
        };
        dcmi_get_device_share_enable | dcmiv2_get_device_share_enable(out: Out<c_int>) =>
            out.set(call.share(at, None)?);
        dcmi_set_device_share_enable | dcmiv2_set_device_share_enable(on: c_int) =>
            call.share(at, Some(on)).map(drop);
        dcmi_get_device_boot_status | dcmiv2_get_device_boot_status(out: Out<c_int>) =>
            out.set(call.boot_status(at)?);
        dcmi_set_device_reset | dcmiv2_reset_device(channel: c_int) => call.reset(at, channel);
        dcmi_get_device_outband_channel_state | dcmiv2_get_device_outband_channel_state(out: Out<c_int>) =>
            out.set(call.out_of_band_state(at)?);
        dcmi_set_device_pre_reset | dcmiv2_pre_reset_device() => call.pre_reset(at);
        dcmi_set_device_rescan | dcmiv2_rescan_device() => call.rescan(at);
        dcmi_get_device_health | dcmiv2_get_device_health(out: Out<c_uint>) =>
            out.set(call.health(at)?);
        dcmi_get_device_errorcode_v2 | dcmiv2_get_device_error_code_list(
            count: Out<c_int>, list: Out<c_uint>, len: c_uint
        ) => list.list(count, &call.fault_codes(at)?, len);
        dcmi_get_device_temperature | dcmiv2_get_device_temperature(out: Out<c_int>) =>
            out.set(call.chip(at)?.celsius()?);
        dcmi_get_device_voltage | dcmiv2_get_device_voltage(out: Out<c_uint>) =>
            out.set(call.chip(at)?.centivolts()?);
        dcmi_get_device_power_info | dcmiv2_get_device_power_info(out: Out<c_int>) =>
            out.set(call.chip(at)?.deciwatts(false)?);
        dcmi_get_device_frequency | dcmiv2_get_device_frequency(kind: c_int, out: Out<c_uint>) =>
            out.set(call.chip(at)?.megahertz(kind)?);
        dcmi_get_device_utilization_rate | dcmiv2_get_device_utilization_rate(kind: c_int, out: Out<c_uint>) =>
            out.set(call.chip(at)?.utilization(kind)?);
        dcmi_get_device_multi_utilization_rate | dcmiv2_get_device_multi_utilization_rate(
            out: Out<abi::MultiUtilization>
        ) => out.set(call.multi_utilization(at)?);
        dcmi_get_device_hbm_info | dcmiv2_get_device_hbm_info(out: Out<abi::HbmInfo>) =>
            out.set(call.chip(at)?.hbm()?);
        dcmi_get_device_ecc_info | dcmiv2_get_device_ecc_info(kind: c_int, out: Out<abi::EccInfo>) =>
            out.set(call.chip(at)?.ecc(kind)?);
        // This call has no parameter for the buffer size, and its count can exceed what it writes.
        dcmi_get_multi_ecc_record_info_v2 | dcmiv2_get_multi_ecc_record_info(
            kind: abi::EccRecordKind, count: Out<c_uint>, list: Out<abi::EccRecord>
        ) => {
            let (errors, records) = call.chip(at)?.ecc_records(kind)?;
            list.fill(&records, usize::MAX).and(count.set(errors))
        };
        dcmi_get_device_component_static_version | dcmiv2_get_device_component_static_version(
            component: c_int, out: Out<u8>, len: c_uint
        ) => out.text(call.chip(at)?.firmware_version(component)?, len, 64);
        // This call has no parameter for the buffer size. The host answers it, so it also works for
        // a chip that has dropped out.
        dcmi_get_device_resource_info | dcmiv2_get_device_proc_mem_info(
            list: Out<abi::ProcessInfo>, count: Out<c_int>
        ) => list.list(count, &call.chip_in_any_state(at)?.processes()?, usize::MAX);
    }
}

fn version(call: &Call, out: Out<u8>, len: c_uint) -> Reply {
    out.text(&call.driver.machine.spec().driver_version, len, 16)
}

/// What the caller has put at the start of a query.
fn vnpu_number(query: *mut c_void, size: Option<&c_uint>) -> Reply<c_uint> {
    if query.is_null() || size.is_none_or(|size| *size as usize != size_of::<abi::VdevQuery>()) {
        return Err(abi::INVALID_PARAMETER);
    }
    // SAFETY: DCMI's caller promises `size` bytes.
    Ok(unsafe { query.cast::<c_uint>().read_unaligned() })
}

/// `dcmi_get_device_info` accepts only a size equal to that of the struct.
fn exactly<T: Copy>(value: T, out: *mut c_void, size: Option<&c_uint>) -> Reply {
    let fits = size.is_some_and(|size| *size as usize == size_of::<T>());
    Out(out.cast::<T>()).fill(&[value], usize::from(fits))
}
