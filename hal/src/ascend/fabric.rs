//! A chip's UnifiedBus endpoints, which the driver calls URMA devices.

use super::binding::{Address, Dcmi};
pub use super::eid::{EidInfo, MAX_EIDS};
use super::family::Family;
use crate::{ErrorKind, Fabric};

const MAX_ENDPOINTS: u32 = 128;

pub type Endpoints = Option<Vec<Vec<String>>>;

/// Reads the chip's endpoints again. The driver may refuse to read some of the endpoints that it
/// counts, so a partial result never replaces a longer list.
pub(super) fn refresh(known: &mut Endpoints, dcmi: &Dcmi, at: Address) {
    if at.card.is_some() {
        return;
    }
    let count = match dcmi.endpoint_count(at) {
        Ok(count) => count.min(MAX_ENDPOINTS),
        Err(error) if error.kind == ErrorKind::Unsupported => 0,
        Err(_) => return,
    };
    let to_hex = |info: &EidInfo| format!("{:032x}", u128::from_be_bytes(info.eid));
    let read: Vec<Vec<_>> = (0..count)
        .filter_map(|index| Some(dcmi.eids(at, index).ok()?.iter().map(to_hex).collect()))
        .collect();
    if read.len() == count as usize || read.len() >= known.as_ref().map_or(1, Vec::len) {
        *known = Some(read);
    }
}

pub(super) fn describe(family: &Family, endpoints: &Endpoints) -> Fabric {
    Fabric { switched: family.name == "Ascend910A3", endpoints: endpoints.clone() }
}
