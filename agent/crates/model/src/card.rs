//! Which physical chip is in a slot.

use std::fmt;

use npu_hal::{Device, DeviceId};

/// The id that stays with a chip when it moves to another slot. An id of only zero or only one bits
/// is a failed reading, and tells no chip from another.
pub fn die_id(device: &Device) -> Option<&str> {
    let id = device.identity.uuid.as_deref()?;
    let is_all = |digit| id.chars().all(|character| character == digit || character == '-');
    (!is_all('0') && !is_all('F')).then_some(id)
}

/// A slot has another chip than before.
#[derive(Clone, Debug, PartialEq)]
pub struct CardChange {
    pub slot: DeviceId,
    pub die_id: String,
    /// Where the chip was last seen. `None` for a chip that is new to the node.
    pub from: Option<DeviceId>,
    /// The chip has brought a separation with it.
    pub separated: bool,
}

impl fmt::Display for CardChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { slot, die_id, from, separated } = self;
        match from {
            None => write!(f, "{slot} is a new chip (hardware id {die_id})")?,
            Some(from) if from == slot => {
                write!(
                    f,
                    "{slot} is back in its slot (hardware id {die_id}), and keeps its record"
                )?;
            }
            Some(from) => {
                write!(
                    f,
                    "{slot} is the chip that was {from} (hardware id {die_id}), and keeps its record"
                )?;
            }
        }
        if *separated {
            f.write_str(": it is still separated")?;
        }
        Ok(())
    }
}
