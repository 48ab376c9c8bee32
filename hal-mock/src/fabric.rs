//! The faults of a machine's switches and UnifiedBus ports.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The ports, named as `hccn_tool` lists them, each with the fault code that the driver raises when
/// that port goes down.
pub(crate) const PORTS: [(&str, u32); 3] =
    [("0/4", 0x8107_8607), ("0/5", 0x8107_8607), ("1/8", 0x81B1_8603)];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fabric {
    pub switch_faults: Vec<SwitchFault>,
    /// Every call to the switches' library segfaults.
    pub switches_crash: bool,
    /// Port states, by the chip's physical id and then by `die/port`.
    pub ports: BTreeMap<u32, BTreeMap<String, PortState>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SwitchFault {
    pub alarm_id: u32,
    pub fault_id: u32,
    pub peer_kind: u16,
    pub switch: u16,
    pub port: u16,
    pub raised_unix_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PortState {
    Up,
    Down,
    /// Down, because nothing is wired to it.
    Unused,
}

impl Fabric {
    pub(crate) fn mend(&mut self, only: Option<u32>) {
        match only {
            Some(chip) => {
                self.ports.remove(&chip);
            }
            None => *self = Self::default(),
        }
    }
}
