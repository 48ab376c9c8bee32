//! Cordons and separations that operators set through the cluster's objects. They are stored, so
//! that they survive a restart while the API server is unreachable.

use std::collections::BTreeMap;
use std::time::Duration;

use npu_agent_model::{
    Cause, EndCondition, Impact, Level, LiftedBy, Moment, NO_CODE, Policy, Reason, Rule, Timestamp,
};
use npu_agent_state::health as stored;
use npu_hal::FaultCode;

use crate::kept_rule::Lifted;

const MAX_ADOPTED: usize = 64;
/// At a first start, the cluster's policy can arrive just after the separations. So an adopted one
/// becomes permanent only if no rule has given it a release time by then.
const POLICY_WAIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ClusterOverrides {
    /// Since when the node's annotation has named the chip.
    cordon: Option<Timestamp>,
    /// Separations taken over from the node's ConfigMap.
    adopted: BTreeMap<FaultCode, Adopted>,
}

struct Adopted {
    level: Level,
    since: Timestamp,
    /// When this run of the agent first had it.
    known_since: Moment,
    release: Release,
}

/// It is released like a separation that the code's frequency rule made.
#[derive(Clone, Copy)]
enum Release {
    /// No rule has given it a release time yet.
    Unsettled,
    After(Duration),
    ByOperator,
}

impl Adopted {
    /// The release that applies under this policy. Removing the rule changes nothing.
    fn release(&self, code: FaultCode, policy: &Policy) -> Release {
        match (self.release, policy.frequency.get(&code).and_then(|rule| rule.release)) {
            (Release::Unsettled | Release::After(_), Some(time)) => Release::After(time),
            (kept, _) => kept,
        }
    }

    fn release_time(&self, code: FaultCode, policy: &Policy) -> Option<Moment> {
        match self.release(code, policy) {
            Release::After(time) => Some(self.since.at + time),
            Release::Unsettled | Release::ByOperator => None,
        }
    }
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
            let since = Timestamp { at: now.at - age, unix_ms };
            let adopted =
                Adopted { level, since, known_since: now.at, release: Release::Unsettled };
            self.adopted.entry(code).or_insert(adopted);
        }
    }

    /// Lifts the separations, and returns their codes. The cordon stays.
    pub fn release(&mut self) -> Vec<FaultCode> {
        std::mem::take(&mut self.adopted).into_keys().collect()
    }

    /// Returns the separations that have ended.
    pub fn advance(&mut self, policy: &Policy, now: Moment) -> Vec<Lifted> {
        let ended = self.adopted.extract_if(.., |code, adopted| {
            adopted.release = match adopted.release(*code, policy) {
                Release::Unsettled if now.since(adopted.known_since) >= POLICY_WAIT => {
                    Release::ByOperator
                }
                release => release,
            };
            adopted.release_time(*code, policy).is_some_and(|release| now >= release)
        });
        ended.map(|(code, _)| (code, LiftedBy::Time)).collect()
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
        self.adopted.iter().map(move |(&code, adopted)| {
            let Adopted { level, since, .. } = *adopted;
            let why = policy.about(code, "separated by way of the node's ConfigMap");
            Reason {
                cause: Cause::Escalation { code, level, rule: Rule::Adopted, why },
                // Only a fault that the driver reported may make a job leave.
                impact: if code == NO_CODE { Impact::Withhold } else { policy.impact(code, level) },
                since,
                end_condition: adopted
                    .release_time(code, policy)
                    .map_or(EndCondition::OPERATOR, EndCondition::Released),
            }
        })
    }

    /// Fills in the separations and the cordon, which `stored` must not have yet.
    pub fn save(&self, stored: &mut stored::ClusterOverrides) {
        for (&code, adopted) in &self.adopted {
            stored.adopted.insert(code, (adopted.level.into(), adopted.since.into()));
            let seconds = match adopted.release {
                Release::Unsettled => continue,
                Release::After(time) => Some(time.as_secs()),
                Release::ByOperator => None,
            };
            stored.releases.insert(code, seconds);
        }
        stored.cordon = self.cordon.map(Into::into);
    }

    pub fn restore(stored: &stored::ClusterOverrides, now: Moment) -> Self {
        let mut adopted = BTreeMap::new();
        for (&code, &(level, since)) in &stored.adopted {
            let release = match stored.releases.get(&code) {
                None => Release::Unsettled,
                Some(Some(seconds)) => Release::After(Duration::from_secs(*seconds)),
                Some(None) => Release::ByOperator,
            };
            let (level, since) = (level.into(), since.into());
            adopted.insert(code, Adopted { level, since, known_since: now, release });
        }
        Self { cordon: stored.cordon.map(Into::into), adopted }
    }
}
