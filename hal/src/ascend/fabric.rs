//! A chip's UnifiedBus endpoints, which the driver calls URMA devices.
#![allow(unsafe_code)]

use super::abi::Plain;
use super::binding::{Address, Dcmi};
use super::family::Family;
use crate::{ErrorKind, Fabric};

pub const MAX_EIDS: usize = 32;
const MAX_ENDPOINTS: u32 = 128;

pub type Endpoints = Option<Vec<Vec<String>>>;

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

/// The driver may refuse some of the endpoints that it counts. That must not cost known ones.
pub(super) fn refresh(known: &mut Endpoints, dcmi: &Dcmi, at: Address) {
    if at.card.is_some() {
        return;
    }
    let count = match dcmi.endpoint_count(at) {
        Ok(count) => count.min(MAX_ENDPOINTS),
        Err(error) if error.kind == ErrorKind::Unsupported => 0,
        Err(_) => return,
    };
    let spell = |it: &EidInfo| format!("{:032x}", u128::from_be_bytes(it.eid));
    let read: Vec<Vec<_>> = (0..count)
        .filter_map(|index| Some(dcmi.eids(at, index).ok()?.iter().map(spell).collect()))
        .collect();
    if read.len() == count as usize || read.len() >= known.as_ref().map_or(1, Vec::len) {
        *known = Some(read);
    }
}

pub(super) fn describe(family: &Family, endpoints: &Endpoints) -> Fabric {
    Fabric { switched: family.name == "Ascend910A3", endpoints: endpoints.clone() }
}
