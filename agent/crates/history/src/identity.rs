//! Which chip a history is of. Like an entry's, these keys may be added to and never changed.

use npu_agent_model::{excerpt, printable};
use npu_hal::Device;
use serde::{Deserialize, Serialize};

use crate::entry::{Entry, is_false, kind};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// The device id that the chip has, or had last.
    pub slot: String,
    pub die_id: Option<String>,
    pub serial_number: Option<String>,
    pub model: String,
    pub driver_version: Option<String>,
    pub firmware_version: Option<String>,
    /// The chip is no longer in the node.
    #[serde(skip_serializing_if = "is_false")]
    pub left: bool,
    /// It has had a harmful fault, so its history is among the last to be deleted.
    #[serde(skip_serializing_if = "is_false")]
    pub had_faults: bool,
}

pub fn short(text: &str) -> String {
    printable(&excerpt(text))
}

impl Identity {
    /// Takes over what is known of the chip now, and returns an entry for each change. A value
    /// that cannot be read at present is no change.
    pub(crate) fn update(&mut self, device: &Device, driver_version: Option<&str>) -> Vec<Entry> {
        let mut entries = Vec::new();
        let (from, slot) = (&self.slot, &device.id.0);
        let arrival = if from.is_empty() {
            Some(("first-seen", format!("first seen, as {slot}")))
        } else if from != slot {
            Some(("moved", format!("moved from {from} to {slot}")))
        } else {
            self.left.then(|| ("returned", format!("back in the node, as {slot}")))
        };
        entries.extend(arrival.map(|(name, text)| Entry::new(kind::SLOT, Some(name), &text)));
        self.slot.clone_from(slot);
        self.left = false;
        if !device.identity.name.is_empty() {
            self.model = short(&device.identity.name);
        }
        if let Some(serial_number) = &device.identity.serial_number {
            self.serial_number = Some(short(serial_number));
        }
        let versions = [
            ("driver", &mut self.driver_version, driver_version),
            ("firmware", &mut self.firmware_version, device.identity.firmware_version.as_deref()),
        ];
        for (name, known, read) in versions {
            let Some(new) = read.map(short).filter(|new| known.as_ref() != Some(new)) else {
                continue;
            };
            let text = match known {
                Some(old) => format!("{name} changed from {old} to {new}"),
                None => format!("{name} {new}"),
            };
            entries.push(Entry::new(kind::VERSIONS, Some(name), &text));
            *known = Some(new);
        }
        entries
    }
}
