//! Cordons and separations that operators set through the cluster's objects. They are stored, so
//! that they survive a restart while the API server is unreachable.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    Cause, EndCondition, Impact, Level, Moment, NO_CODE, Policy, Reason, Rule, Timestamp,
};
use npu_agent_state::health as stored;
use npu_hal::FaultCode;

const MAX_ADOPTED: usize = 64;

#[derive(Default)]
pub struct ClusterOverrides {
    /// Since when the node's annotation has named the chip.
    cordon: Option<Timestamp>,
    /// Separations taken over from the node's ConfigMap.
    adopted: BTreeMap<FaultCode, (Level, Timestamp)>,
}

/// An adopted separation is released like one that the code's frequency rule made.
fn release_time(code: FaultCode, since: Timestamp, policy: &Policy) -> Option<Moment> {
    Some(since.at + policy.frequency.get(&code)?.release?)
}

impl ClusterOverrides {
    pub fn set_cordoned(&mut self, cordoned: bool, now: Timestamp) {
        if cordoned {
            self.cordon.get_or_insert(now);
        } else {
            self.cordon = None;
        }
    }

    pub fn is_cordoned(&self) -> bool {
        self.cordon.is_some()
    }

    /// `unix_ms` is when the separation began, if the ConfigMap says so.
    pub fn adopt(&mut self, code: FaultCode, level: Level, unix_ms: Option<u64>, now: Timestamp) {
        let unix_ms = unix_ms.map_or(now.unix_ms, |began| began.min(now.unix_ms));
        let age = Duration::from_millis(now.unix_ms - unix_ms);
        if self.adopted.len() < MAX_ADOPTED {
            self.adopted.entry(code).or_insert((level, Timestamp { at: now.at - age, unix_ms }));
        }
    }

    /// Lifts the separations. The cordon stays.
    pub fn release(&mut self) {
        self.adopted.clear();
    }

    pub fn advance(&mut self, policy: &Policy, now: Moment) {
        self.adopted.retain(|code, (_, since)| {
            release_time(*code, *since, policy).is_none_or(|release| now < release)
        });
    }

    pub fn cordon_reason(&self) -> Option<Reason> {
        Some(Reason {
            since: self.cordon?,
            cause: Cause::AnnotationCordon,
            impact: Impact::Withhold,
            end_condition: EndCondition::Described("ends when it is taken out of the annotation"),
        })
    }

    pub fn separations(&self, policy: &Policy) -> impl Iterator<Item = Reason> {
        self.adopted.iter().map(move |(&code, &(level, since))| Reason {
            cause: Cause::Escalation {
                code,
                level,
                rule: Rule::Adopted,
                why: policy.about(code, "separated by way of the node's ConfigMap"),
            },
            // Only a fault that the driver reported may make a job leave.
            impact: if code == NO_CODE { Impact::Withhold } else { policy.impact(code, level) },
            since,
            end_condition: release_time(code, since, policy)
                .map_or(EndCondition::OPERATOR, EndCondition::Released),
        })
    }

    pub fn save(&self, stored: &mut stored::ClusterOverrides) {
        let adopted = self.adopted.iter();
        stored.adopted =
            adopted.map(|(&code, &(level, since))| (code, (level.into(), since.into()))).collect();
        stored.cordon = self.cordon.map(Into::into);
    }

    pub fn restore(stored: &stored::ClusterOverrides) -> Self {
        let adopted = stored.adopted.iter();
        Self {
            cordon: stored.cordon.map(Into::into),
            adopted: adopted
                .map(|(&code, &(level, since))| (code, (level.into(), since.into())))
                .collect(),
        }
    }
}
