//! The one gate through which a chip returns to service. Once health has nothing against a chip, it
//! can still be withheld until it has booted after a reset, or until an operator lets it back.

use npu_agent_model::{
    Cause, Check, ChipCondition, EndCondition, Impact, Policy, Reason, Rule, Timestamp,
};
use npu_agent_state::PersistedChip;
use npu_hal::CommonFault;

#[derive(Default)]
pub struct ReturnGate {
    /// Since when the chip has been overdue to report a finished boot.
    pub unbooted: Option<Timestamp>,
    /// With auto-stowing off, since when the chip has needed an operator to return.
    chip_awaits: Option<Timestamp>,
    /// The same for its network.
    network_awaits: Option<Timestamp>,
}

fn is_chip_fault(reason: &Reason) -> bool {
    match reason.cause {
        Cause::Lost => reason.impact == Impact::Evict,
        Cause::Fault { code, .. } if CommonFault::of(code).is_some_and(CommonFault::is_routine) => {
            false
        }
        Cause::Fault { .. } | Cause::Escalation { .. } => {
            !reason.cause.is_network() && reason.impact > Impact::Report
        }
        _ => false,
    }
}

fn is_network_fault(reason: &Reason) -> bool {
    reason.cause.breaks_network()
}

impl ReturnGate {
    pub fn restore(stored: &PersistedChip) -> Self {
        let [chip_awaits, network_awaits] = stored.record.overrides.awaiting;
        Self {
            unbooted: stored.liveness.unbooted.map(Into::into),
            chip_awaits: chip_awaits.map(Into::into),
            network_awaits: network_awaits.map(Into::into),
        }
    }

    pub fn save(&self, stored: &mut PersistedChip) {
        stored.liveness.unbooted = self.unbooted.map(Into::into);
        stored.record.overrides.awaiting =
            [self.chip_awaits.map(Into::into), self.network_awaits.map(Into::into)];
    }

    pub fn set_awaiting(&mut self, network: bool, awaits: bool, now: Timestamp) {
        let since = if network { &mut self.network_awaits } else { &mut self.chip_awaits };
        if awaits {
            since.get_or_insert(now);
        } else {
            *since = None;
        }
    }

    pub fn stop_awaiting(&mut self) {
        self.chip_awaits = None;
        self.network_awaits = None;
    }

    pub fn advance(&mut self, condition: &ChipCondition, policy: &Policy, now: Timestamp) {
        if policy.auto_stowing {
            self.stop_awaiting();
            return;
        }
        // Faults during a boot are expected, and an adopted separation is not a fault seen here.
        if condition.booting {
            return;
        }
        for reason in &condition.reasons {
            if matches!(reason.cause, Cause::Escalation { rule: Rule::Adopted, .. }) {
                continue;
            }
            if is_chip_fault(reason) {
                self.chip_awaits.get_or_insert(now);
            }
            if is_network_fault(reason) {
                self.network_awaits.get_or_insert(now);
            }
        }
    }

    /// Whether the chip will stay withheld after it has recovered.
    pub fn needs_operator(&self, policy: &Policy) -> bool {
        let network_withholds = policy.impact_of(Check::Network) > Impact::Report;
        self.chip_awaits.is_some() || (self.network_awaits.is_some() && network_withholds)
    }

    /// The wait for an operator is shown only once the fault itself has gone.
    pub fn reasons(&self, condition: &ChipCondition, policy: &Policy) -> Vec<Reason> {
        let awaiting = |network, impact, since| Reason {
            cause: Cause::Awaiting { network },
            impact,
            since,
            end_condition: EndCondition::Described(
                "ends when its id is deleted from the node's Recover label, or with `npu-agent release`",
            ),
        };
        let mut reasons = Vec::new();
        if let Some(since) = self.unbooted {
            reasons.push(Reason {
                cause: Cause::Unbooted,
                impact: Impact::Withhold,
                since,
                end_condition: EndCondition::Described(
                    "ends when it does, or with `npu-agent release`",
                ),
            });
        }
        if let Some(since) = self.chip_awaits
            && !condition.reasons.iter().any(is_chip_fault)
        {
            reasons.push(awaiting(false, Impact::Withhold, since));
        }
        if let Some(since) = self.network_awaits
            && !condition.reasons.iter().any(is_network_fault)
        {
            reasons.push(awaiting(true, policy.impact_of(Check::Network), since));
        }
        reasons
    }
}
