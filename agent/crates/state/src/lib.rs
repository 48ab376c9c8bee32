//! The format of `state.json`: all that must survive a restart.
//!
//! These types exist only to be stored, so that no rename elsewhere can change the format. Every
//! released file must keep opening: a new field needs a default, and any other change needs a new
//! [`VERSION`] and a migration. Where a key differs from its field's name, the key is the released one.
//!
//! This crate is internal to npu-agent, and has no stable interface.

pub mod acceptance;
pub mod allocation;
mod chip;
pub mod containers;
pub mod degradation;
mod encoding;
mod file;
pub mod health;
mod node;
pub mod remediation;
mod salvage;
mod stand_ins;
pub mod values;

pub use chip::{AbsentChip, PersistedChip, Record};
pub use encoding::{Damage, Decoded};
pub use file::{Clocks, StateFile, VERSION};
pub use node::PersistedState;
pub use salvage::Salvaged;
