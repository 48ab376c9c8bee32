//! The fault codes that the benchmark raises.

/// `SeparateNPU` by default on both sides.
pub const HARMFUL: u32 = 0x80E1_8402;
/// `NotHandleFault` likewise.
pub const HARMLESS: u32 = 0x8081_8200;
