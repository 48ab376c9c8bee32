//! Chooses which of the reasons that only report get an Event.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{Cause, Impact, Moment, Reason};
use npu_hal::DeviceId;

/// A reason gets at most one Event in this time, however often it comes and goes. Kubernetes keeps
/// an Event for this long by default.
const QUIET_FOR: Duration = Duration::from_secs(3600);
/// In that time, a node has at most this many Events for codes. Other reasons need no such limit,
/// since they have few kinds, and so a storm of codes cannot hide them.
const MAX_CODES: usize = 16;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    /// `None` for an alarm of the whole node, which every chip shows.
    chip: Option<DeviceId>,
    kind: &'static str,
    code: Option<String>,
    /// Worn memory that becomes worn out is news, although its kind stays the same.
    sign: Option<&'static str>,
}

#[derive(Default)]
pub struct ReportLimit {
    announced: BTreeMap<Subject, Moment>,
}

impl ReportLimit {
    /// Whether the reason is to get an Event now. If so, it is counted.
    pub fn admit(&mut self, chip: &DeviceId, reason: &Reason, now: Moment) -> bool {
        let cause = &reason.cause;
        // These change the chip's verdict, which has its own Event.
        if reason.impact > Impact::Report || cause.breaks_network() {
            return false;
        }
        self.announced.retain(|_, at| now.since(*at) < QUIET_FOR);
        let subject = Subject {
            chip: (!matches!(cause, Cause::NodeAlarm { .. })).then(|| chip.clone()),
            kind: cause.kind(),
            code: cause.coded().map(|(code, _)| code),
            sign: match cause {
                Cause::Degraded { sign, .. } => Some(sign.summary()),
                _ => None,
            },
        };
        let codes = self.announced.keys().filter(|other| other.code.is_some()).count();
        if self.announced.contains_key(&subject) || (subject.code.is_some() && codes >= MAX_CODES) {
            return false;
        }
        self.announced.insert(subject, now);
        true
    }
}

#[cfg(test)]
mod tests {
    use npu_agent_model::{Degradation, EndCondition, Level, Timestamp};
    use npu_hal::FaultCode;

    use super::*;

    fn admit(limit: &mut ReportLimit, cause: Cause, minute: u64) -> bool {
        let (since, end_condition) = (Timestamp::default(), EndCondition::Clears);
        let reason = Reason { cause, impact: Impact::Report, since, end_condition };
        let now = Moment::default() + Duration::from_secs(60 * minute);
        limit.admit(&DeviceId::default(), &reason, now)
    }

    fn hot(evidence: u64) -> Cause {
        Cause::Degraded { sign: Degradation::Overheated, evidence: evidence.to_string() }
    }

    #[test]
    fn a_reason_that_flaps_with_changing_text_has_one_event_an_hour() {
        let mut limit = ReportLimit::default();
        let admitted = (0..130).filter(|minute| admit(&mut limit, hot(*minute), *minute));
        assert_eq!(Vec::from_iter(admitted), [0, 60, 120]);
    }

    #[test]
    fn a_storm_of_codes_is_bounded_and_hides_no_degradation() {
        let mut limit = ReportLimit::default();
        let harmless = |code| Cause::Fault {
            code: FaultCode(code),
            level: Level::NotHandle,
            meaning: String::new(),
        };
        let admitted = (0..500).filter(|code| admit(&mut limit, harmless(*code), 0));
        assert_eq!(admitted.count(), MAX_CODES);
        assert!(admit(&mut limit, hot(0), 0));
    }
}
