//! How near a chip is to being separated by a rule that counts its faults.

use std::fmt;
use std::time::Duration;

use npu_hal::FaultCode;

use crate::level::Level;
use crate::policy::FrequencyRule;
use crate::reason::Rule;
use crate::time::format_duration;

/// The faults of one code that count towards a rule which has not fired.
#[derive(Clone, Debug, PartialEq)]
pub struct FaultCount {
    pub code: FaultCode,
    /// [`Rule::Frequency`] or [`Rule::Repeat`].
    pub rule: Rule,
    /// The faults within the rule's window. It is at least 1.
    pub count: usize,
    /// The rule's threshold and window, and what it does.
    pub terms: FrequencyRule,
    /// Only a fault that lasts longer than this is counted.
    pub lasting: Option<Duration>,
}

impl FaultCount {
    /// How many more faults make the rule fire. A count can be over a threshold that was lowered,
    /// and the rule then fires at the next fault.
    pub fn remaining(&self) -> usize {
        self.terms.times.saturating_sub(self.count).max(1)
    }
}

/// Such as `24 h`.
fn hours(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ 1.. if seconds % 3600 == 0 => format!("{} h", seconds / 3600),
        _ => format_duration(duration),
    }
}

impl fmt::Display for FaultCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, count, terms: FrequencyRule { window, times, level, release }, .. } = self;
        write!(f, "{count} of {times} in {}: ", hours(*window))?;
        let verb_ending = if self.remaining() == 1 { "s" } else { "" };
        match self.remaining() {
            1 => write!(f, "one more {code}")?,
            remaining => write!(f, "{remaining} more {code}")?,
        }
        if let Some(lasting) = self.lasting {
            write!(f, " lasting over {}", format_duration(lasting))?;
        }
        match level {
            Level::ManuallySeparate => write!(f, " separate{verb_ending} it")?,
            level => write!(f, " raise{verb_ending} it to {level}")?,
        }
        match release {
            Some(release) => write!(f, " for {}", hours(*release)),
            None => f.write_str(" for good"),
        }
    }
}
