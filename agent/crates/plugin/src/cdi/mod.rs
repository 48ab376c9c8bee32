//! The Container Device Interface: specs from which a runtime gives a container its devices.

mod keeper;
mod spec;

pub(crate) use keeper::{Availability, Fallback, SpecError, SpecFile, SpecKeeper};
pub use spec::{ALL, Spec, qualified_name};
