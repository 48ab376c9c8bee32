//! The copy of a rule that a separation keeps if only an operator may lift it. With the copy, the
//! separation outlasts any later edit of the policy.

use std::time::Duration;

use npu_agent_model::{FrequencyRule, Impact, Level, LiftedBy, RepeatRule};
use npu_agent_state::health as stored;
use npu_hal::FaultCode;

/// A separation that has ended.
pub type Lifted = (FaultCode, LiftedBy);

#[derive(Clone, Copy)]
pub struct PermanentRule {
    pub window: Duration,
    pub times: usize,
    pub level: Level,
}

impl PermanentRule {
    /// `None` if the rule has a release time, or takes no chip out of service.
    pub fn of_frequency(rule: &FrequencyRule) -> Option<Self> {
        let FrequencyRule { window, times, level, release } = *rule;
        let is_permanent = release.is_none() && level.impact() > Impact::Report;
        is_permanent.then_some(Self { window, times, level })
    }

    /// `None` if the rule has a release time.
    pub fn of_repeat(rule: &RepeatRule) -> Option<Self> {
        let RepeatRule { window, threshold, release } = *rule;
        release.is_none().then_some(Self {
            window,
            times: threshold,
            level: Level::ManuallySeparate,
        })
    }

    pub fn to_frequency(self) -> FrequencyRule {
        FrequencyRule { window: self.window, times: self.times, level: self.level, release: None }
    }

    pub fn to_repeat(self) -> RepeatRule {
        RepeatRule { window: self.window, threshold: self.times, release: None }
    }

    pub fn save(self) -> stored::PermanentRule {
        let Self { window, times, level } = self;
        stored::PermanentRule { window_seconds: window.as_secs(), times, level: level.into() }
    }

    pub fn restore(stored: stored::PermanentRule) -> Self {
        let stored::PermanentRule { window_seconds, times, level } = stored;
        Self { window: Duration::from_secs(window_seconds), times, level: level.into() }
    }
}
