//! The state file's envelope, and how time carries over from it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use npu_agent_model::{Clocks, PersistedState, Moment};
use crate::policy::Documents;

pub const VERSION: u64 = 1;
/// A thousand years. At the end of its range the clock would stand still.
const MAX_AGE: Duration = Duration::from_secs(1000 * 365 * 86_400);

#[derive(Serialize, Deserialize)]
pub struct State {
    pub version: u64,
    pub written: Clocks,
    pub memory: PersistedState,
    /// The last good ones, so that a bad document and a restart together lose nothing.
    #[serde(default)]
    pub policy: Documents,
    #[serde(default)]
    pub moment: Moment,
}

impl State {
    /// Brings the memory up to `now`, and returns the present moment.
    pub fn resume(&mut self, now: &Clocks) -> Moment {
        self.moment.min(Moment::default() + MAX_AGE) + self.memory.resume(&self.written, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400_000;

    /// How many milliseconds have passed, by the agent's reckoning.
    fn passed(boot_id: &str, uptime_ms: u64, unix_ms: u64) -> u128 {
        let written = Clocks { boot_id: "first".into(), uptime_ms: 1000, unix_ms: 100 * DAY };
        let (memory, policy, moment) = Default::default();
        let mut state = State { version: VERSION, written, memory, policy, moment };
        state
            .resume(&Clocks { boot_id: boot_id.into(), uptime_ms, unix_ms })
            .since(moment)
            .as_millis()
    }

    #[test]
    fn the_wall_clock_never_adds_time() {
        for wall in [0, 100 * DAY, 900 * DAY] {
            assert_eq!(passed("first", 5000, wall), 4000);
        }
        assert_eq!(passed("second", 5000, 900 * DAY), 5000);
        assert_eq!(passed("second", 5000, 0), 0);
    }
}
