//! What the agent does about an unhealthy chip: hot reset, its budget, and the return to service.
//!
//! This crate is internal to npu-agent, and has no stable interface.

mod acceptance;
mod budget;
mod containers;
mod facts;
mod hold;
mod hold_budget;
mod node;
mod obstacles;
mod reset;
mod return_gate;

pub use acceptance::{Acceptance, TestSubject};
pub use containers::{Containers, HostFacts};
pub use facts::{ChipFacts, NodeFacts};
pub use node::{Remediation, ResetProgress};
