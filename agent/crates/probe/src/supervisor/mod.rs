//! The code that runs in the agent: it starts probes, replaces them, and relays their reports.

mod alarms;
mod bmc;
mod channel;
mod driver;
mod driver_problems;
mod drivers;
mod fabric;
mod host_addresses;
mod host_links;
mod library_path;
mod open_probes;
mod presence;
mod process;
pub mod survey;
mod switches;
mod umdk_links;

pub use bmc::watch_host;
pub use drivers::supervise;
pub use fabric::watch_fabric;
