//! The socket through which the command line reaches a running agent: one line of JSON each way.

mod client;
mod host;
mod pcie;
mod server;
pub mod sharing;
pub mod status;
pub mod table;

pub use client::ask;
use serde::{Deserialize, Serialize};
pub use server::Server;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Status,
    Explain { code: npu_hal::FaultCode },
    Act { chip: String, action: crate::core::Action },
}
