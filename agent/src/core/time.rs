use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Rates;

/// Milliseconds on a clock that never steps, and runs on across restarts. Every decision uses this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(i64);

impl Moment {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

/// To the second, and in no more than two units.
pub fn span(duration: Duration) -> String {
    let (hours, minutes, seconds) =
        (duration.as_secs() / 3600, duration.as_secs() / 60 % 60, duration.as_secs() % 60);
    let units =
        if hours > 0 { [(hours, 'h'), (minutes, 'm')] } else { [(minutes, 'm'), (seconds, 's')] };
    let words: Vec<_> = units
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect();
    if words.is_empty() { "0s".to_owned() } else { words.join(" ") }
}

/// A moment, with what the wall clock said then. That is only ever shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub at: Moment,
    pub unix_ms: u64,
}

/// What the host's clocks said at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Clocks {
    pub boot_id: String,
    pub uptime_ms: u64,
    pub unix_ms: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub poll_interval: Duration,
    pub answer_timeout: Duration,
    pub recovery_delay: Duration,
    /// Absent on a host without pods, where no process is out of place.
    pub process_grace: Option<Duration>,
    pub boot_grace: Duration,
    pub boot_timeout: Duration,
    pub reset_idle: Duration,
    pub rates: Rates,
}

impl Timing {
    /// How long a chip has to answer while the driver is slow, and how long the driver counts as
    /// slow after its last slow answer.
    pub fn slow_timeout(&self) -> Duration {
        self.answer_timeout * 6
    }

    /// When a wait for an answer ends, if the driver counts as slow until `slow_until`.
    pub fn answer_deadline(&self, since: Moment, slow_until: Option<Moment>) -> Moment {
        let (usual, longest) = (since + self.answer_timeout, since + self.slow_timeout());
        slow_until.map_or(usual, |until| until.clamp(usual, longest))
    }
}
