//! What the host knows about each chip's network.

use std::collections::BTreeMap;
use std::net::IpAddr;

use npu_hal::DeviceId;

/// What the host, and not the driver, knows of a chip's network. The core only passes it on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostLink {
    /// That of the host's interface that serves the chip.
    pub address: Option<IpAddr>,
    /// The chip's ports that the topology file joins to a switch, as `die/port`.
    pub switch_ports: Vec<String>,
}

/// It lacks the chips that need none, and those that have not been looked at yet.
pub type HostLinks = BTreeMap<DeviceId, HostLink>;
