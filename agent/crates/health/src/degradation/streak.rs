//! Counts slow readings in a row that agree, so that one odd reading begins or ends nothing.

use npu_agent_model::Moment;
use npu_hal::Group;

use crate::detector::Context;

/// A link that is training can look narrow or dim in one reading.
const BAD_READINGS_TO_BEGIN: u32 = 2;
const GOOD_READINGS_TO_END: u32 = 3;

#[derive(Default)]
pub struct Streak {
    bad: bool,
    length: u32,
    last_reading: Moment,
}

impl Streak {
    /// A gap in the group's readings starts the count again.
    pub fn add(&mut self, bad: bool, group: Group, context: &Context) {
        let now = context.now.at;
        let continues =
            bad == self.bad && now.since(self.last_reading) <= context.timing.max_age(group);
        let length = if continues { self.length.saturating_add(1) } else { 1 };
        *self = Self { bad, length, last_reading: now };
    }

    pub fn is_bad(&self) -> bool {
        self.bad && self.length >= BAD_READINGS_TO_BEGIN
    }

    pub fn is_good(&self) -> bool {
        !self.bad && self.length >= GOOD_READINGS_TO_END
    }
}
