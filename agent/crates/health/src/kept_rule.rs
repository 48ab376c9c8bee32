//! The copy of its rule that a separation keeps, so that no mistake in the policy can lift it.

use std::time::Duration;

use npu_agent_model::{FrequencyRule, Impact, Level, LiftedBy, RepeatRule};
use npu_agent_state::health as stored;
use npu_hal::FaultCode;

/// A separation that has ended.
pub type Lifted = (FaultCode, LiftedBy);

/// The rule that applies to a separation, given the one that did until now and the policy's.
///
/// An edit applies only if both give a release time. Otherwise the separation keeps its rule, so
/// one without a release time stays for good, and any other runs to its time. An escalation that
/// takes no chip out of service simply follows the policy.
pub fn in_force(
    kept: Option<FrequencyRule>,
    current: Option<FrequencyRule>,
) -> Option<FrequencyRule> {
    match (kept, current) {
        (Some(kept), Some(current)) if kept.release.is_some() && current.release.is_some() => {
            Some(current)
        }
        (Some(kept), _) if kept.level.impact() > Impact::Report => Some(kept),
        _ => current,
    }
}

/// The rule for repeat offenders is kept in the same form.
pub fn of_repeat(rule: RepeatRule) -> FrequencyRule {
    let RepeatRule { window, threshold, release } = rule;
    FrequencyRule { window, times: threshold, level: Level::ManuallySeparate, release }
}

pub fn save(rule: FrequencyRule) -> stored::KeptRule {
    stored::KeptRule {
        window_seconds: rule.window.as_secs(),
        times: rule.times,
        level: rule.level.into(),
        release_seconds: rule.release.map(|release| release.as_secs()),
    }
}

pub fn restore(stored: stored::KeptRule) -> FrequencyRule {
    FrequencyRule {
        window: Duration::from_secs(stored.window_seconds),
        times: stored.times,
        level: stored.level.into(),
        release: stored.release_seconds.map(Duration::from_secs),
    }
}
