//! The top level of the state file, and how time carries over from it.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::Moment;
use serde::{Deserialize, Serialize};

use crate::node::PersistedState;

pub const VERSION: u64 = 1;
/// A thousand years. A damaged file must not put the clock at the end of its range, where it stops.
const MAX_AGE: Duration = Duration::from_secs(1000 * 365 * 86_400);

#[derive(Serialize, Deserialize)]
pub struct StateFile {
    pub version: u64,
    pub written: Clocks,
    #[serde(rename = "memory")]
    pub state: PersistedState,
    /// The last good policy documents by name, so that a bad one and a restart together lose nothing.
    #[serde(default)]
    pub policy: BTreeMap<String, String>,
    /// The core's time when the file was written.
    #[serde(default)]
    pub moment: Moment,
}

/// The host's clocks at one time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clocks {
    pub boot_id: String,
    pub uptime_ms: u64,
    pub unix_ms: u64,
}

impl StateFile {
    /// Brings the state up to `now`, and returns the core's present time. That advances only by
    /// the time that has certainly passed.
    pub fn resume(&mut self, now: &Clocks) -> Moment {
        let then = &self.written;
        let same_boot = then.boot_id == now.boot_id && then.uptime_ms <= now.uptime_ms;
        let passed_ms = if same_boot {
            now.uptime_ms - then.uptime_ms
        } else {
            let by_wall_clock = now.unix_ms.saturating_sub(then.unix_ms);
            let measured = now.uptime_ms.min(by_wall_clock);
            self.state.rebooted(Duration::from_millis(by_wall_clock - measured));
            measured
        };
        self.moment.min(Moment::default() + MAX_AGE) + Duration::from_millis(passed_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400_000;

    /// How many milliseconds the agent counts as passed.
    fn passed(boot_id: &str, uptime_ms: u64, unix_ms: u64) -> u128 {
        let written = Clocks { boot_id: "first".into(), uptime_ms: 1000, unix_ms: 100 * DAY };
        let (state, policy, moment) = Default::default();
        let mut file = StateFile { version: VERSION, written, state, policy, moment };
        let now = Clocks { boot_id: boot_id.into(), uptime_ms, unix_ms };
        file.resume(&now).since(moment).as_millis()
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
