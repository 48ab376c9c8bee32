//! Builds the fault policy from the defaults, the vendor's documents and the settings file.

mod degradation;
pub mod explain;
#[cfg(test)]
mod fuzz;
mod keys;
mod overrides;
mod sources;

pub use overrides::{PolicyOverrides, SECTION};
pub use sources::{Documents, FromCluster, OverridesFile, PolicyConfig, Sources};
