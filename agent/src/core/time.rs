use std::ops::Add;
use std::time::{Duration, SystemTime};

use npu_hal::Group;
use serde::{Deserialize, Serialize};

/// Milliseconds on a clock that never steps. Every decision uses this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// A moment, with what the wall clock said then. That is only ever shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub at: Moment,
    pub wall: SystemTime,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub poll_interval: Duration,
    pub answer_timeout: Duration,
    pub recovery_delay: Duration,
}

impl Timing {
    /// How often each group of readings is taken.
    pub fn schedule(&self) -> [(Group, Duration); 5] {
        [
            (Group::Utilization, 1),
            (Group::Sensors, 5),
            (Group::Memory, 5),
            (Group::Processes, 5),
            (Group::Ecc, 60),
        ]
        .map(|(group, polls)| (group, self.poll_interval * polls))
    }

    /// The age past which a reading is no longer shown.
    pub fn max_age(&self, group: Group) -> Duration {
        let interval = self.schedule().into_iter().find(|(known, _)| *known == group);
        interval.map_or(Duration::ZERO, |(_, interval)| interval) + self.answer_timeout
    }
}
