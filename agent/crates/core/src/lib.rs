//! Decides which chips are fit for work, by composing health, allocation and remediation. It does
//! no I/O and reads no clock.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod absent_chips;
mod acceptance;
mod checkpoint;
mod command;
mod containers;
mod inventory;
mod leaving;
mod node;
mod parts;
mod publish;
mod records;
#[cfg(test)]
mod tests;
mod transitions;

pub use node::{Core, CoreConfig, Output};
