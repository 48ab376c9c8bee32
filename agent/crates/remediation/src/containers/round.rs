//! A round: choose a group's containers, store that, stop them, and wait for the reset.

use std::collections::BTreeMap;

use npu_agent_model::{ContainerAction, ContainerEvent, ContainerRecovery, Moment, Timestamp};
use npu_agent_state::containers::Round;
use npu_hal::DeviceId;

use super::selection::{Selected, Selector};
use super::tracked::Tracked;
use super::{Containers, HostFacts};
use crate::facts::ChipFacts;
use crate::node::Remediation;

/// This bounds the state file, and the requests that are sent to a runtime at once.
const MAX_TRACKED: usize = 128;

/// The chips that need a reset. Each has the group that the reset would hit, or why there could be
/// no reset even without any process.
pub type Candidates = BTreeMap<DeviceId, Result<Vec<DeviceId>, String>>;

/// Why a round ends.
enum End {
    ResetIsOver,
    FaultIsGone,
    /// By an operator.
    Withdrawn(String),
    Failed(String),
}

/// A chip that has not answered since the agent started may still have its fault.
fn may_need_reset(chip: &ChipFacts) -> bool {
    chip.condition.needs_reset_since.is_some() || (!chip.answers() && !chip.condition.unreachable)
}

impl Containers {
    pub(super) fn candidates(
        &self,
        remediation: &Remediation,
        host: &HostFacts,
        now: Moment,
    ) -> Candidates {
        if self.scope == ContainerRecovery::Never {
            return Candidates::new();
        }
        let faulty = host.emptied.chips.iter().filter(|(id, chip)| {
            chip.condition.needs_reset_since.is_some() && !remediation.is_in_reset(id)
        });
        let prospect = |chip| match host.hot_reset {
            true => remediation.could_reset(chip, host.emptied, now),
            false => Err("hot-reset is off".to_owned()),
        };
        faulty.map(|(id, chip)| (id.clone(), prospect(chip))).collect()
    }

    fn select(
        &self,
        group: &[DeviceId],
        host: &HostFacts,
        now: Moment,
    ) -> Result<Vec<Selected>, String> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let listing = self.current_listing(now).ok_or("the containers have not been listed")?;
        let (scope, facts, processes) = (self.scope, host.node, &self.processes);
        Selector { scope, facts, listing, processes }.select(group)
    }

    /// Begins a round for the first chip that can have one. Otherwise returns why each cannot.
    pub(super) fn begin_round(
        &mut self,
        candidates: &Candidates,
        remediation: &Remediation,
        host: &HostFacts,
        now: Timestamp,
    ) -> BTreeMap<DeviceId, String> {
        let mut blocked = BTreeMap::new();
        if self.awaits_first_listing(now.at) {
            return blocked;
        }
        for target in candidates.keys() {
            match self.plan(target, remediation, host, now.at) {
                Err(why) => {
                    blocked.insert(target.clone(), why);
                }
                Ok((_, selected)) if selected.is_empty() => {}
                // A fault that clears by itself within seconds is not worth any container.
                Ok((group, _)) if !remediation.has_lasting_fault(target, host.node) => {
                    let why = "the fault has not lasted for evict-delay yet";
                    blocked.insert(target.clone(), why.to_owned());
                    self.delayed.extend(group);
                }
                Ok((group, selected)) => {
                    let names = selected.iter().map(|it| it.container.name.clone()).collect();
                    self.events.push(ContainerEvent::Planned { chip: target.clone(), names });
                    self.tracked
                        .extend(selected.iter().map(|it| Tracked::new(it, &host.reasons, now)));
                    self.progress_at = now.at;
                    self.round = Some(Round {
                        target: target.clone(),
                        group,
                        since: now.at,
                        failures_before: remediation.failed_resets(target),
                        has_stopped_any: false,
                        reset_began: false,
                    });
                    self.order_stops(host, now);
                    return BTreeMap::new();
                }
            }
        }
        blocked
    }

    /// The group and the containers of a round that could begin now.
    fn plan(
        &self,
        target: &DeviceId,
        remediation: &Remediation,
        host: &HostFacts,
        now: Moment,
    ) -> Result<(Vec<DeviceId>, Vec<Selected>), String> {
        let group = self.prospect(target, remediation, host, now)?;
        let selected = self.select(&group, host, now)?;
        let is_tracked = |it: &Selected| self.tracked.iter().any(|one| one.key == it.container.key);
        if self.batch.is_some() || !self.all_stopped() || selected.iter().any(is_tracked) {
            Err("the containers of an earlier attempt are still being stopped or started"
                .to_owned())
        } else if self.tracked.len() + selected.len() > MAX_TRACKED {
            Err(format!("more than {MAX_TRACKED} containers would be stopped"))
        } else {
            Ok((group, selected))
        }
    }

    /// The end of a round charges the budget, so this is asked again rather than taken from the
    /// candidates.
    fn prospect(
        &self,
        target: &DeviceId,
        remediation: &Remediation,
        host: &HostFacts,
        now: Moment,
    ) -> Result<Vec<DeviceId>, String> {
        if let Some(kubelet) = &host.kubelet {
            return Err(kubelet.clone());
        }
        let prospect = self.candidates(remediation, host, now).remove(target);
        prospect.unwrap_or_else(|| Err("the chip's fault has not been confirmed".to_owned()))
    }

    pub(super) fn continue_round(
        &mut self,
        remediation: &mut Remediation,
        host: &HostFacts,
        now: Timestamp,
    ) {
        let Some(round) = self.round.clone() else { return };
        if remediation.is_in_reset(&round.target) && self.all_stopped() {
            self.round = Some(Round { reset_began: true, ..round });
            return;
        }
        let end = match self.withdrawal(&round, remediation, host) {
            Some(end) => Some(end),
            None => self.empty_group(&round, remediation, host, now).err().map(End::Failed),
        };
        if let Some(end) = end {
            self.end_round(&round, end, remediation, host, now);
        }
    }

    fn withdrawal(
        &self,
        round: &Round,
        remediation: &Remediation,
        host: &HostFacts,
    ) -> Option<End> {
        let why = if host.node.paused {
            "the node is paused"
        } else if self.scope == ContainerRecovery::Never || !host.hot_reset {
            "it has been switched off"
        } else if round.reset_began {
            return Some(End::ResetIsOver);
        } else if remediation.is_in_reset(&round.target) {
            "an operator's reset has begun"
        } else if !host.node.chips.get(&round.target).is_some_and(may_need_reset) {
            return Some(End::FaultIsGone);
        } else {
            return None;
        };
        Some(End::Withdrawn(why.to_owned()))
    }

    /// Takes the next step towards an idle group. An error ends the round.
    fn empty_group(
        &mut self,
        round: &Round,
        remediation: &Remediation,
        host: &HostFacts,
        now: Timestamp,
    ) -> Result<(), String> {
        let waited = now.at.since(self.progress_at);
        let verdict = self.check_intent(round, remediation, host, now.at);
        if let Some(batch) = &mut self.batch {
            verdict?;
            if batch.awaits_revision.is_some_and(|revision| host.node.storage.is_stored(revision)) {
                batch.awaits_revision = None;
            } else if waited > self.timing.answer_timeout {
                return Err("the intent was not stored in time".to_owned());
            }
            return Ok(());
        }
        if self.listing.is_some()
            && let Some(failure) = self.tracked.iter().find_map(Tracked::stop_failure)
        {
            return Err(failure);
        }
        // Much is unknown after a restart, and the driver lists a process for a while after its end.
        if waited > self.patience() {
            return Err(verdict.err().unwrap_or_else(|| "the reset did not begin".to_owned()));
        }
        if verdict.is_ok() {
            self.order_stops(host, now);
        }
        Ok(())
    }

    /// Whether stopping the tracked containers would still lead to a reset.
    fn check_intent(
        &self,
        round: &Round,
        remediation: &Remediation,
        host: &HostFacts,
        now: Moment,
    ) -> Result<(), String> {
        if self.prospect(&round.target, remediation, host, now)? != round.group {
            return Err("the reset group has changed".to_owned());
        }
        let selected = self.select(&round.group, host, now)?;
        let is_planned = |selected: &&Selected| {
            self.tracked.iter().any(|it| it.key == selected.container.key && !it.is_stopped())
        };
        match selected.iter().find(|selected| !is_planned(selected)) {
            Some(new) => Err(format!("container {} has started meanwhile", new.container.name)),
            None => Ok(()),
        }
    }

    /// Work on a faulty chip is the most likely to hang. So the containers on healthy chips are
    /// stopped only once it has gone.
    fn order_stops(&mut self, host: &HostFacts, now: Timestamp) {
        let faulty_first = self.tracked.iter().any(|it| it.on_faulty_chip() && !it.is_stopped());
        let due = self.tracked.iter_mut().filter(|it| it.on_faulty_chip() || !faulty_first);
        let Some((_, listing)) = &self.listing else { return };
        let mut orders = Vec::new();
        for tracked in due {
            let Some(container) = super::find(listing, &tracked.key) else { continue };
            orders.extend(tracked.order_stop(container, &self.timing, now));
        }
        if orders.is_empty() {
            return;
        }
        if let Some(round) = &mut self.round {
            round.has_stopped_any = true;
        }
        self.progress_at = now.at;
        self.order(ContainerAction::Stop, orders, Some(host.node.storage.next_revision()));
    }

    fn end_round(
        &mut self,
        round: &Round,
        end: End,
        remediation: &mut Remediation,
        host: &HostFacts,
        now: Timestamp,
    ) {
        self.round = None;
        // The client has not been told of a batch that waits for the disk.
        let unsent = self.batch.take_if(|batch| batch.awaits_revision.is_some());
        let unsent = unsent.map(|batch| batch.orders.containers).unwrap_or_default();
        self.update(now, |tracked| {
            tracked.round_ended(unsent.iter().any(|order| order.key == tracked.key))
        });

        let chip = round.target.clone();
        let failure = match end {
            End::ResetIsOver => "it was called off after containers had been stopped".to_owned(),
            End::FaultIsGone => {
                let why = "the chip no longer needs a reset".to_owned();
                self.events.push(ContainerEvent::CalledOff { chip, why: why.clone() });
                why
            }
            End::Withdrawn(why) => {
                self.events.push(ContainerEvent::CalledOff { chip, why });
                return;
            }
            End::Failed(why) => {
                self.events.push(ContainerEvent::CalledOff { chip, why: why.clone() });
                format!("its group could not be emptied: {why}")
            }
        };
        if !round.has_stopped_any {
            return;
        }
        // The round counts as a reset even if it led to none. Otherwise a fault that comes and goes,
        // or a reset that is always called off, would have containers stopped without end.
        remediation.charge_once(&round.group, round.since, now.at);
        let is_uncounted = remediation.failed_resets(&round.target) <= round.failures_before;
        if is_uncounted && host.node.chips.get(&round.target).is_some_and(may_need_reset) {
            remediation.count_failure(&round.group, &failure);
        }
    }
}
