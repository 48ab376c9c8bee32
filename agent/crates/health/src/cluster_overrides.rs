//! Holds that operators place and lift through the cluster's objects. They are remembered, so
//! that they outlast a restart while the API server is away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use npu_hal::{CommonFault, DeviceId, FaultCode};
use serde::{Deserialize, Serialize};

use super::{Cause, Core, Impact, Level, Moment, PodName, Policy, Reason, Rule, Timestamp, EndCondition};

/// Stands in where a separation was taken over without a reason.
pub const NO_CODE: FaultCode = FaultCode(0);
const MAX_ADOPTED: usize = 64;

/// What the cluster says.
#[derive(Debug, PartialEq)]
pub enum OperatorEdit {
    /// Exactly these chips are cordoned by the node's annotation.
    Cordoned(BTreeSet<DeviceId>),
    /// A separation that someone else made.
    Adopt {
        chip: DeviceId,
        code: FaultCode,
        level: Level,
        unix_ms: Option<u64>,
    },
    Release(DeviceId),
    /// Whether a mended chip, or its network, waits for an operator.
    Awaiting {
        chip: DeviceId,
        network: bool,
        held: bool,
    },
    /// A pod that is bound to the node and may be about to use any chip.
    Arriving(Option<PodName>),
    /// The unfinished pods with devices that kubelet has admitted. `None` until that has been read.
    Admitted(Option<BTreeSet<PodName>>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterOverrides {
    pub cordon: Option<Timestamp>,
    adopted: BTreeMap<FaultCode, (Level, Timestamp)>,
    /// Set from when the chip, or its network, was faulty with auto-stowing off.
    awaiting: [Option<Timestamp>; 2],
}

/// Whether the chip, and its network, are faulty now.
fn faulty(reasons: &[Reason]) -> [bool; 2] {
    let of_chip = |it: &Reason| match it.cause {
        Cause::Lost => it.impact == Impact::Evict,
        Cause::Fault { code, .. } if CommonFault::of(code).is_some_and(CommonFault::is_routine) => {
            false
        }
        Cause::Fault { .. } | Cause::Escalation { .. } => {
            !it.cause.is_network() && it.impact > Impact::Report
        }
        _ => false,
    };
    [
        reasons.iter().any(of_chip),
        reasons.iter().any(|it| it.cause.graded().is_some() && it.cause.breaks_network()),
    ]
}

impl ClusterOverrides {
    pub fn release(&mut self) {
        (self.adopted, self.awaiting) = Default::default();
    }

    fn ends(code: FaultCode, since: Timestamp, policy: &Policy) -> Option<Moment> {
        Some(since.at + policy.frequency.get(&code)?.release?)
    }

    /// `reasons` are the chip's, and are needed only with auto-stowing off.
    pub fn advance(&mut self, reasons: Option<Vec<Reason>>, policy: &Policy, now: Timestamp) {
        self.adopted.retain(|code, (_, since)| {
            Self::ends(*code, *since, policy).is_none_or(|end| now.at < end)
        });
        let faulty = reasons.as_deref().map(faulty).unwrap_or_default();
        for (awaiting, faulty) in self.awaiting.iter_mut().zip(faulty) {
            *awaiting = awaiting.or(faulty.then_some(now)).filter(|_| !policy.auto_stowing);
        }
    }

    /// Whether the chip will stay withheld once it has recovered.
    pub fn needs_operator(&self, policy: &Policy) -> bool {
        let [chip, network] = self.awaiting.map(|since| since.is_some());
        chip || network && policy.impact_of(super::policy::Check::Network) > Impact::Report
    }

    pub fn add_reasons(&self, reasons: &mut Vec<Reason>, policy: &Policy) {
        reasons.extend(self.adopted(policy));
        let mended = faulty(reasons).map(|faulty| !faulty);
        let end_condition = EndCondition::Described(
            "ends when its id is deleted from the node's Recover label, or with `npu-agent release`",
        );
        for network in [false, true] {
            let impact = if network {
                policy.impact_of(super::policy::Check::Network)
            } else {
                Impact::Withhold
            };
            let since =
                self.awaiting[usize::from(network)].filter(|_| mended[usize::from(network)]);
            reasons.extend(since.map(|since| Reason {
                cause: Cause::Awaiting { network },
                impact,
                since,
                end_condition,
            }));
        }
        reasons.extend(self.cordon.map(|since| Reason {
            cause: Cause::Cordon {
                note: Some("named in the node's annotation npu-agent.io/cordon".to_owned()),
            },
            impact: Impact::Withhold,
            since,
            end_condition: EndCondition::Described("ends when it is taken out of the annotation"),
        }));
    }

    pub fn adopted(&self, policy: &Policy) -> impl Iterator<Item = Reason> {
        self.adopted.iter().map(move |(&code, &(level, since))| Reason {
            cause: Cause::Escalation {
                code,
                level,
                rule: Rule::Adopted,
                why: policy.about(code, "separated by way of the node's ConfigMap"),
            },
            // Without a fault of the driver's behind it, it may not kill a job.
            impact: if code == NO_CODE { Impact::Withhold } else { policy.impact(code, level) },
            since,
            end_condition: Self::ends(code, since, policy).map_or(EndCondition::OPERATOR, EndCondition::Released),
        })
    }
}

impl Core {
    pub(super) fn hear(&mut self, word: OperatorEdit, now: Timestamp) {
        match word {
            OperatorEdit::Arriving(pod) => self.arriving = pod,
            OperatorEdit::Admitted(pods) => self.admitted = pods,
            OperatorEdit::Cordoned(chips) => {
                for (id, chip) in &mut self.chips {
                    let cordon = &mut chip.record.holds.cordon;
                    *cordon = cordon.or(Some(now)).filter(|_| chips.contains(id));
                }
            }
            OperatorEdit::Adopt { chip, code, level, unix_ms } => {
                let Some(holds) = self.chips.get_mut(&chip).map(|chip| &mut chip.record.holds)
                else {
                    return;
                };
                let unix_ms = unix_ms.map_or(now.unix_ms, |then| then.min(now.unix_ms));
                let since =
                    Timestamp { at: now.at - Duration::from_millis(now.unix_ms - unix_ms), unix_ms };
                if holds.adopted.len() < MAX_ADOPTED {
                    holds.adopted.entry(code).or_insert((level, since));
                }
            }
            OperatorEdit::Release(chip) => {
                if let Some(chip) = self.chips.get_mut(&chip) {
                    chip.record.release();
                }
            }
            OperatorEdit::Awaiting { chip, network, held } => {
                if let Some(chip) = self.chips.get_mut(&chip) {
                    let awaiting = &mut chip.record.holds.awaiting[usize::from(network)];
                    *awaiting = awaiting.or(Some(now)).filter(|_| held);
                }
            }
        }
    }
}
