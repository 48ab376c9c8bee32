//! The real clock, in the core's terms.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};
use npu_agent_model::{Moment, Timestamp, Uptime};

/// It follows the kernel's time since boot, which no one can set.
#[derive(Clone, Copy)]
pub struct Clock {
    at_boot: Moment,
}

pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

/// The time until the next multiple of `period` since the host booted. Regular checks that wait for
/// this wake the agent together, which costs less than waking it once for each.
pub fn until_tick(period: Duration) -> Duration {
    let into_period = uptime().as_nanos().checked_rem(period.as_nanos()).unwrap_or(0);
    period - Duration::from_nanos(into_period as u64)
}

pub fn unix_time() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

pub fn rfc3339(stamp: Timestamp) -> String {
    const END_OF_9999: u64 = 253_402_300_799_000;
    let wall = SystemTime::UNIX_EPOCH + Duration::from_millis(stamp.unix_ms.min(END_OF_9999));
    humantime::format_rfc3339_seconds(wall).to_string()
}

impl Clock {
    /// A clock on which the host booted at `at_boot`.
    pub fn new(at_boot: Moment) -> Self {
        Self { at_boot }
    }

    pub fn at(self, uptime: Uptime) -> Moment {
        self.at_boot + uptime.0
    }

    pub fn now(self) -> Timestamp {
        Timestamp { at: self.at_boot + uptime(), unix_ms: unix_time().as_millis() as u64 }
    }

    pub async fn reach(self, moment: Moment) {
        tokio::time::sleep(moment.since(self.now().at)).await;
    }
}
