//! One file for each detector.

mod address;
mod hang;
mod unprepared;

use crate::detector::Detector;

/// A new instance of every detector, for one chip.
pub fn all() -> Vec<Box<dyn Detector>> {
    vec![
        Box::new(address::AddressMismatch::default()),
        Box::new(hang::Hang::default()),
        Box::new(unprepared::Unprepared::default()),
    ]
}
