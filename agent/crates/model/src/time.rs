//! Points in time. The core is given the time, and never reads a clock.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const HOUR: Duration = Duration::from_secs(3600);

/// Milliseconds on a clock that never jumps and continues across restarts. Every decision uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(i64);

impl Moment {
    /// The time from `earlier` to this moment, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

/// A moment with its wall-clock time. The wall clock can jump, so that is only for display.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timestamp {
    pub at: Moment,
    pub unix_ms: u64,
}

/// The time since the host booted, which the agent and its probes read from the same clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Uptime(pub Duration);

/// Formats a duration in at most two units, such as `2h 5m` or `30s`.
pub fn format_duration(duration: Duration) -> String {
    let total = duration.as_secs();
    let (hours, minutes, seconds) = (total / 3600, total / 60 % 60, total % 60);
    let units =
        if hours > 0 { [(hours, 'h'), (minutes, 'm')] } else { [(minutes, 'm'), (seconds, 's')] };
    let words: Vec<_> = units
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect();
    if words.is_empty() { "0s".to_owned() } else { words.join(" ") }
}
