//! DCMI's C types and numbers (`dcmi_interface_api.h` in hicann/driver). Layouts are the same on
//! x86-64 and aarch64. Enums are received as integers, and `char` as `u8`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_ulong};
use std::mem::offset_of;

pub const INVALID_PARAMETER: c_int = -8001;
pub const NOT_PERMITTED: c_int = -8002;
pub const INNER_ERROR: c_int = -8005;
pub const TIMED_OUT: c_int = -8006;
pub const INVALID_DEVICE_ID: c_int = -8007;
pub const NO_SUCH_DEVICE: c_int = -8008;
pub const NOT_READY: c_int = -8012;
pub const NOT_IN_CONTAINER: c_int = -8013;
pub const FILE_ERROR: c_int = -8014;
pub const RESET_FAILED: c_int = -8015;
pub const UPGRADING: c_int = -8017;
pub const OCCUPIED: c_int = -8020;
pub const NOT_CONFIGURED: c_int = -8023;
pub const NOT_SUPPORTED: c_int = -8255;

/// The health call returns this, with success, for a chip that is not there.
pub const HEALTH_ABSENT: c_uint = 0xFFFF_FFFF;
/// A card's MCU returns these, with success, in place of a reading.
pub const MCU_SENTINELS: [i64; 2] = [0x7ffd, 0x7fff];

/// Where the library, run as root, writes the cause of each failure.
pub const ERROR_LOG: &str = "/var/log/nputools_LOG_ERR.log";
/// The environment variable, defined by this crate, that gives another path for the library's log.
pub const ERROR_LOG_VARIABLE: &str = "NPU_DCMI_LOG";

pub const MAX_CARDS: usize = 64;
pub const MAX_FAULT_CODES: usize = 128;
pub const MAX_ECC_RECORDS: usize = 64;

pub const FREQUENCY_CORE: c_int = 7;
pub const FREQUENCY_CORE_RATED: c_int = 9;
pub const UTILIZATION_CORE: c_int = 2;
pub const UTILIZATION_HBM: c_int = 6;
pub const UTILIZATION_VECTOR: c_int = 12;
pub const UTILIZATION_OVERALL: c_int = 13;
pub const UTILIZATION_CUBE: c_int = 14;
pub const ECC_DDR: c_int = 0;
pub const ECC_HBM: c_int = 2;
pub const ECC_RECORDS_SINGLE_BIT: c_int = 1;
pub const ECC_RECORDS_MULTI_BIT: c_int = 2;
/// The parts of the firmware whose version `npu-smi` shows as that of the whole.
pub const COMPONENT_XLOADER: c_int = 1;
pub const COMPONENT_IMU: c_int = 8;
pub const COMPONENT_HILINK: c_int = 18;
pub const DIE_VDIE: c_int = 1;
pub const DIE_DDIE: c_int = 2;
/// The main and sub command of `dcmi_get_device_info` that fill a [`SuperPodInfo`].
pub const INFO_SUPER_POD: (c_int, c_uint) = (12, 1);
/// Likewise for a [`TotalResource`].
pub const INFO_TOTAL_RESOURCE: (c_int, c_uint) = (52, 1);
/// Likewise for a [`FreeResource`].
pub const INFO_FREE_RESOURCE: (c_int, c_uint) = (52, 2);
/// Likewise for a [`VdevQuery`] whose number is set: what the vNPU is, and what it is doing.
pub const INFO_VDEV: (c_int, c_uint) = (52, 0);
pub const INFO_VDEV_ACTIVITY: (c_int, c_uint) = (52, 5);
/// As a vNPU's number or group, this leaves the choice to the driver.
pub const VDEV_ANY: c_uint = 0xFFFF_FFFF;
/// Likewise for [`HccsCounts`], [`HccsCounts32`] and [`SioErrors`].
pub const INFO_HCCS: (c_int, c_uint) = (16, 5);
pub const INFO_HCCS_32: (c_int, c_uint) = (16, 3);
pub const INFO_SIO: (c_int, c_uint) = (56, 0);
/// Likewise for [`HccsState`], [`HccsLanes`] and [`PcieErrors`].
pub const INFO_HCCS_STATE: (c_int, c_uint) = (16, 0);
pub const INFO_HCCS_LANES: (c_int, c_uint) = (16, 1);
pub const INFO_PCIE_ERRORS: (c_int, c_uint) = (55, 1);
/// Likewise for a `u64` with one bit for each cause of a lower clock.
pub const INFO_THROTTLE_CAUSES: (c_int, c_uint) = (8, 9);
pub const PORT_ROCE: c_int = 1;
pub const BOOT_READY: c_int = 16;
pub const CHANNEL_OUT_OF_BAND: c_int = 0;
pub const CHANNEL_IN_BAND: c_int = 1;
/// The step of `dsmi_hot_reset_atomic` that puts a chip back on the bus.
pub const RESET_STEP_RESCAN: c_int = 6;
pub const EVENT_FAULT: c_int = 0;

pub type EventHandler = unsafe extern "C" fn(*mut Event);

/// Data that C may fill with any bytes.
///
/// # Safety
/// Every bit pattern, all zeros included, must be a valid value.
pub unsafe trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: the trait's own condition.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($integer:ty),*) => {$(
        // SAFETY: an integer.
        unsafe impl Plain for $integer {}
    )*};
}
plain!(u8, u16, i32, u32, u64);

// SAFETY: an array is only its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

// SAFETY: every bit pattern is some float.
unsafe impl Plain for f32 {}
// SAFETY: likewise.
unsafe impl Plain for f64 {}

/// Declares C structs, and fails the build unless each has the size and offsets given.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $c_name:literal, $size:literal bytes {
        $($offset:literal $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[doc(alias = $c_name)]
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }

        // SAFETY: the bounds make every field plain.
        unsafe impl Plain for $name where $($type: Plain,)* {}

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(offset_of!($name, $field) == $offset);)*
        };
    )*};
}

layouts! {
    ChipInfo = "dcmi_chip_info", 100 bytes {
        0 chip_type: [u8; 32],
        32 chip_name: [u8; 32],
        64 chip_ver: [u8; 32],
        96 aicore_cnt: c_uint,
    }
    ChipInfoV2 = "dcmi_chip_info_v2", 132 bytes {
        0 base: ChipInfo,
        100 npu_name: [u8; 32],
    }
    BoardInfo = "dcmi_board_info", 16 bytes {
        0 board_id: c_uint,
        4 pcb_id: c_uint,
        8 bom_id: c_uint,
        12 slot_id: c_uint,
    }
    PcieInfo = "dcmi_pcie_info_all", 64 bytes {
        0 vendor_id: c_uint,
        4 subvendor_id: c_uint,
        8 device_id: c_uint,
        12 subdevice_id: c_uint,
        16 domain: c_int,
        20 bus: c_uint,
        24 device: c_uint,
        28 function: c_uint,
        32 reserved: [u8; 32],
    }
    IpAddress = "dcmi_ip_addr", 20 bytes {
        0 bytes: [u8; 16],
        16 is_v6: c_int,
    }
    DieId = "dcmi_die_id", 20 bytes {
        0 words: [c_uint; 5],
    }
    ElabelInfo = "dcmi_elabel_info", 1280 bytes {
        0 product_name: [u8; 256],
        256 model: [u8; 256],
        512 manufacturer: [u8; 256],
        768 manufacturer_date: [u8; 256],
        1024 serial_number: [u8; 256],
    }
    SuperPodInfo = "dcmi_spod_info", 48 bytes {
        0 sdid: c_uint,
        4 super_pod_size: c_uint,
        8 super_pod_id: c_uint,
        12 server_index: c_uint,
        16 chassis_id: c_uint,
        20 super_pod_type: c_uint,
        24 reserved: [c_uint; 6],
    }
    TotalResource = "dcmi_soc_total_resource", 360 bytes {
        0 vdev_count: c_uint,
        4 vdev_ids: [c_uint; 32],
        132 group_count: c_uint,
        136 group_bitmap: c_uint,
        144 base: [u64; 8],
        208 ai_cores: f32,
        212 other_computing: [u8; 92],
        304 media: [u8; 56],
    }
    FreeResource = "dcmi_soc_free_resource", 224 bytes {
        0 group_count: c_uint,
        4 group_bitmap: c_uint,
        8 base: [u64; 8],
        72 computing: Computing,
        168 media: [u8; 56],
    }
    Computing = "dcmi_computing_resource", 96 bytes {
        0 ai_cores: f32,
        4 other_engines: [u8; 20],
        24 memory_mb: u64,
        32 other_ids: [u8; 22],
        54 ai_cpus: u16,
        56 control_cpu_slots: u16,
        60 core_percent: c_uint,
        64 total_kb: u64,
        72 free_kb: u64,
        80 reserved: [u8; 12],
    }
    VdevQuery = "dcmi_vdev_query_stru", 264 bytes {
        0 number: c_uint,
        4 padding: c_uint,
        8 template: [u8; 16],
        24 status: c_uint,
        28 in_container: c_uint,
        32 function: c_uint,
        36 group: c_uint,
        40 container_id: u64,
        48 base: [u64; 8],
        112 computing: Computing,
        208 media: [u8; 56],
    }
    VdevOrder = "dcmi_create_vdev_res_stru", 104 bytes {
        0 number: c_uint,
        4 group: c_uint,
        8 template: [u8; 32],
        40 reserved: [u8; 64],
    }
    VdevMade = "dcmi_create_vdev_out", 52 bytes {
        0 number: c_uint,
        4 pcie: [c_uint; 3],
        16 group: c_uint,
        20 reserved: [u8; 32],
    }
    /// Some headers add 8 bytes, which land in the spare room at the end of an output buffer.
    EccInfo = "dcmi_ecc_info", 28 bytes {
        0 enable_flag: c_int,
        4 single_bit: c_uint,
        8 double_bit: c_uint,
        12 total_single_bit: c_uint,
        16 total_double_bit: c_uint,
        20 single_bit_isolated_pages: c_uint,
        24 double_bit_isolated_pages: c_uint,
    }
    /// Passed by value, in one register.
    EccRecordKind = "dcmi_ecc_record_type", 8 bytes {
        0 errors: c_int,
        4 memory: c_int,
    }
    /// The C struct is packed. Its `u64` address is bytes here, so that no padding is added.
    EccRecord = "dcmi_ecc_common_data", 28 bytes {
        0 address: [u8; 8],
        8 stack_and_channel: c_uint,
        12 row_and_column: c_uint,
        16 sid_and_bank: c_uint,
        20 count: c_uint,
        24 unix_seconds: c_int,
    }
    HbmInfo = "dcmi_hbm_info", 32 bytes {
        0 size_mb: u64,
        8 megahertz: c_uint,
        16 used_mb: u64,
        24 celsius: c_int,
        28 bandwidth_percent: c_uint,
    }
    DdrInfo = "dcmi_get_memory_info_stru", 112 bytes {
        0 size_mb: u64,
        8 available_mb: u64,
        16 megahertz: c_uint,
        24 huge_page_kb: c_ulong,
        32 huge_pages_total: c_ulong,
        40 huge_pages_free: c_ulong,
        48 used_percent: c_uint,
        52 reserved: [u8; 60],
    }
    MultiUtilization = "dcmi_multi_utilization_info", 48 bytes {
        0 cube: c_uint,
        4 vector: c_uint,
        8 core: c_uint,
        12 overall: c_uint,
        16 reserved: [c_uint; 8],
    }
    ProcessInfo = "dcmi_proc_mem_info", 16 bytes {
        0 pid: c_int,
        8 memory_bytes: c_ulong,
    }
    /// Each row is the minimum, the maximum and the mean.
    PcieBandwidth = "dcmi_pcie_link_bandwidth_info", 88 bytes {
        0 window_ms: c_int,
        4 tx_posted: [c_uint; 3],
        16 tx_non_posted: [c_uint; 3],
        28 tx_completion: [c_uint; 3],
        40 latency_ns: [c_uint; 3],
        52 rx_posted: [c_uint; 3],
        64 rx_non_posted: [c_uint; 3],
        76 rx_completion: [c_uint; 3],
    }
    HccsBandwidth = "dcmi_hccs_bandwidth_info", 280 bytes {
        0 window_ms: c_int,
        8 total_tx: f64,
        16 total_rx: f64,
        24 tx: [f64; 16],
        152 rx: [f64; 16],
    }
    HccsCounts = "dcmi_hccs_statistic_info_u64", 1024 bytes {
        0 tx_rx_crc: [[u64; 16]; 3],
        384 retries: [u64; 16],
        512 reserved: [u64; 64],
    }
    HccsCounts32 = "dcmi_hccs_statistic_info", 512 bytes {
        0 tx_rx_crc: [[c_uint; 16]; 3],
        192 retries: [c_uint; 16],
        256 reserved: [c_uint; 64],
    }
    HccsState = "dcmi_hccs_statues", 12 bytes {
        0 pcs: c_uint,
        4 hdlc: c_uint,
        8 reserved: [u8; 4],
    }
    HccsLanes = "dcmi_hccs_lane_info", 132 bytes {
        0 links_in_use: c_uint,
        4 words: [c_uint; 16],
        68 reserved: [c_uint; 16],
    }
    PcieErrors = "dcmi_pcie_link_error_info", 148 bytes {
        0 sent: c_uint,
        4 received: c_uint,
        8 lcrc: c_uint,
        12 ecrc: c_uint,
        16 retries: c_uint,
        20 reserved: [c_uint; 32],
    }
    PciePhyErrors = "dcmi_chip_pcie_err_rate", 48 bytes {
        0 interrupts: [c_uint; 4],
        16 symbol_unlocks: c_uint,
        20 receive: c_uint,
        24 others: [c_uint; 6],
    }
    FecCounts = "dcmi_extra_statistics_info", 96 bytes {
        0 codewords: u64,
        8 with_errors: u64,
        16 corrected: u64,
        24 uncorrected: u64,
        32 others: [u64; 7],
        88 corrected_bit_rate: f64,
    }
    SioErrors = "dcmi_sio_crc_err_statistic_info", 12 bytes {
        0 tx: u16,
        2 rx: u16,
        4 reserved: [u8; 8],
    }
    UbPort = "dcmi_ub_port_info", 8 bytes {
        0 die: c_int,
        4 port: c_int,
    }
    UbCounts = "dcmi_port_pkt_stats_info", 520 bytes {
        0 port: c_uint,
        4 is_ethernet: c_uint,
        8 counts: [u64; 48],
        392 reserved: [u8; 128],
    }
    /// Passed by value: on the stack on x86-64, through a hidden pointer on aarch64.
    EventFilter = "dcmi_event_filter", 48 bytes {
        0 flags: u64,
        8 event_id: c_uint,
        12 severity: u8,
        13 node_type: u8,
        14 reserved: [u8; 32],
    }
    FaultEvent = "dcmi_dms_fault_event", 352 bytes {
        0 event_id: c_uint,
        4 logical_id: u16,
        6 node_type: u8,
        7 node_id: u8,
        8 sub_node_type: u8,
        9 sub_node_id: u8,
        10 severity: u8,
        11 assertion: u8,
        12 event_serial: c_int,
        16 notify_serial: c_int,
        24 raised_unix_ms: u64,
        32 name: [u8; 256],
        288 additional_info: [u8; 32],
        320 reserved: [u8; 32],
    }
    Event = "dcmi_event", 360 bytes {
        0 kind: c_int,
        8 fault: FaultEvent,
    }
}
