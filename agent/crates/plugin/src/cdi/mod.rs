//! The Container Device Interface: specs from which a runtime gives a container its devices.

mod keeper;
mod spec;

pub use keeper::{Entries, POLLS_PER_CHECK, keep};
pub use spec::{ALL, Spec, qualified_name};
