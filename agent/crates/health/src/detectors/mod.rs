//! One file for each detector.

mod address;
mod hang;
mod link_degraded;
mod link_flapping;
mod memory_wear;
mod optics;
mod pcie_degraded;
mod throttled;
mod unprepared;

use crate::degradation::Degraded;
use crate::detector::Detector;

/// A new instance of every detector, for one chip.
pub fn all() -> Vec<Box<dyn Detector>> {
    vec![
        Box::new(address::AddressMismatch::default()),
        Box::new(hang::Hang::default()),
        Box::new(unprepared::Unprepared::default()),
        Box::new(Degraded::<memory_wear::MemoryWear>::default()),
        Box::new(Degraded::<throttled::Throttled>::default()),
        Box::new(Degraded::<link_degraded::LinkDegraded>::default()),
        Box::new(Degraded::<link_flapping::LinkFlapping>::default()),
        Box::new(Degraded::<pcie_degraded::PcieDegraded>::default()),
        Box::new(Degraded::<optics::Optics>::default()),
    ]
}
