//! The socket through which the command line reaches a running agent: one line of JSON each way.

mod client;
mod server;

pub use client::ask;
use serde::{Deserialize, Serialize};
pub use server::Server;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Status,
    Explain { code: npu_hal::FaultCode },
    Act { chip: String, action: npu_agent_model::Action },
}
