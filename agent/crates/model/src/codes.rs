//! The fault codes that the agent treats specially. The levels of all are in `fault_codes.tsv`.

use npu_hal::{CommonFault, FaultCode};

/// Stands in for the code of a separation that was adopted without one.
pub const NO_CODE: FaultCode = FaultCode(0);

/// The driver sends this as a fault event, and it only means that the chip has booted.
pub const BOOT_FINISHED: FaultCode = FaultCode(0x8C2F_A009);
pub const LINK_DOWN: FaultCode = FaultCode(0x8107_8603);
pub const FABRIC_PORT_DOWN: FaultCode = FaultCode(0x81B1_8603);

// The driver never reports the following codes. The agent derives them, as the vendor's plugin does.

pub const CHIP_LOST: FaultCode = FaultCode(0x40F8_4E00);
pub const JOB_HUNG: FaultCode = FaultCode(0x2_0000_1002);
/// Fabric ports are down on this chip, and not on all chips.
pub const FABRIC_CUT_OFF: FaultCode = FaultCode(0x2000_1002);
/// Fabric ports are down on all chips, so traffic takes another route.
pub const FABRIC_REROUTED: FaultCode = FaultCode(0x2000_0002);
pub const ONE_NETWORK_PORT_DOWN: FaultCode = FaultCode(0x1_1000_0002);
pub const BOTH_NETWORK_PORTS_DOWN: FaultCode = FaultCode(0x1_1000_1024);

/// These say that a chip's network is faulty, and never that the chip is.
pub const NETWORK_CODES: [FaultCode; 4] =
    [LINK_DOWN, FaultCode(0x8107_8607), ONE_NETWORK_PORT_DOWN, BOTH_NETWORK_PORTS_DOWN];

/// Whether a harmful fault of this code counts towards the rule for repeat offenders. Derived
/// codes do not count, and neither do codes that healthy hardware also shows.
pub fn counts_as_repeat(code: FaultCode) -> bool {
    let derived =
        [JOB_HUNG, FABRIC_CUT_OFF, FABRIC_REROUTED, ONE_NETWORK_PORT_DOWN, BOTH_NETWORK_PORTS_DOWN];
    !derived.contains(&code) && !CommonFault::of(code).is_some_and(CommonFault::is_routine)
}
