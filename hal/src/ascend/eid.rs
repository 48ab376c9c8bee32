//! The driver's struct for one UnifiedBus address (EID).
#![allow(unsafe_code)]

use super::abi::Plain;

pub const MAX_EIDS: usize = 32;

#[doc(alias = "dcmi_urma_eid_info")]
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct EidInfo {
    pub eid: [u8; 16],
    pub index: u32,
}

// SAFETY: only integers.
unsafe impl Plain for EidInfo {}

const _: () = assert!(size_of::<EidInfo>() == 24);
