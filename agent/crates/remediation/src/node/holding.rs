//! `reset-when-busy`: begins and ends the hold on a group that only pods keep from being reset.
//!
//! A node has one hold at a time. It lasts until its reset has been made and is over. So a reset
//! that is called off before the driver's call leaves the group withheld, and is tried again.

use npu_agent_model::{
    Activity, Cause, EndCondition, EvictPods, Moment, Obstacle, ObstacleKind, Permit, PermitNeed,
    Policy, Recovery, ResetOutcome, ResetWhenBusy, Timestamp, Transition, format_duration,
};
use npu_hal::DeviceId;

use super::{Chip, Remediation};
use crate::facts::{ChipFacts, NodeFacts};
use crate::hold::GroupHold;
use crate::hold_budget::HoldBudget;
use crate::obstacles;
use crate::reset::Reset;

/// Whether a hold can begin for a chip.
enum Prospect {
    /// No hold is asked for, or something else than a busy group blocks the reset.
    None,
    /// Why the group is not held, and what ends that if it is known.
    Refused(String, Option<EndCondition>),
    /// This group is held as soon as the cluster's limits allow it.
    Ready(Vec<DeviceId>),
}

fn is_dry_run(recovery: &Recovery) -> bool {
    recovery.reset_when_busy == ResetWhenBusy::Evict && recovery.evict_pods == EvictPods::DryRun
}

impl Chip {
    /// Whether a poll has shown that the chip still needs a reset, `evict-delay` after this run of
    /// the agent first saw that. What was read from the state file is not enough.
    pub(super) fn is_need_confirmed(&self, recovery: &Recovery) -> bool {
        self.needs_reset_since.is_some_and(|since| self.last_poll >= since + recovery.evict_delay)
    }
}

impl Remediation {
    /// Call it after the reset's own step, so that a hold can end in the step in which that ends.
    pub(super) fn advance_hold(&mut self, facts: &NodeFacts, policy: &Policy, now: Timestamp) {
        for (id, chip) in &mut self.chips {
            let target = facts.chips.get(id).filter(|target| target.driver_open);
            if target.is_some_and(|target| target.condition.needs_reset_since.is_some()) {
                chip.needs_reset_since.get_or_insert(now.at);
            } else {
                chip.needs_reset_since = None;
            }
        }
        self.hold_permit.wanted = false;
        match self.hold.take() {
            Some(hold) => self.continue_hold(hold, facts, policy, now.at),
            None if policy.hot_reset => self.begin_hold(facts, now),
            None => {}
        }
    }

    fn begin_hold(&mut self, facts: &NodeFacts, now: Timestamp) {
        let ready = facts.chips.iter().find_map(|(id, target)| {
            match self.prospect(target, facts, now.at) {
                Prospect::Ready(group) => Some((id.clone(), group)),
                Prospect::None | Prospect::Refused(..) => None,
            }
        });
        let Some((target, group)) = ready else { return };
        if !facts.permit.is_granted(now.at) {
            self.hold_permit.wanted = true;
            return;
        }
        self.hold_permit.uses += 1;
        let hold = GroupHold::new(target, group, facts.storage.next_revision(), now);
        for chip in self.group_mut(&hold.group) {
            chip.budget.holds.spend(hold.deadline(&facts.recovery));
        }
        self.hold = Some(hold);
    }

    fn prospect(&self, target: &ChipFacts, facts: &NodeFacts, now: Moment) -> Prospect {
        let recovery = &facts.recovery;
        let Some(chip) = self.chips.get(&target.device.id) else { return Prospect::None };
        if recovery.reset_when_busy == ResetWhenBusy::Wait
            || target.condition.needs_reset_since.is_none()
            || chip.budget.refusal(&self.timing, now).is_some()
        {
            return Prospect::None;
        }
        let Some(obstacles) = self.obstacles_alone(target, facts) else { return Prospect::None };
        let group = facts.group_of(target);
        // A group of one is withheld already, and a pod that is only arriving may not want the group.
        let is_busy = |chip: &ChipFacts| matches!(chip.activity, Activity::Busy(_));
        if group.len() == 1 || !facts.members(&group).any(is_busy) {
            return Prospect::None;
        }
        let refused = |why: &str| Prospect::Refused(why.to_owned(), None);
        if obstacles.iter().any(|obstacle| obstacle.kind == ObstacleKind::Lasting) {
            refused("the reset could not follow the end of its pods")
        } else if let Some(why) = target.futile_reset {
            refused(why)
        } else if chip.budget.has_failures() {
            refused("the last reset did not cure the chip")
        } else if let Some((why, end)) = chip.budget.holds.refusal(recovery, now) {
            Prospect::Refused(why, Some(end))
        } else if let Some(other) = &self.hold {
            refused(&format!("the group of {} is being emptied", other.target))
        } else if !chip.is_need_confirmed(recovery) {
            refused("the fault has not lasted for evict-delay yet")
        } else if is_dry_run(recovery) {
            refused(&match eviction_blocker(&group, &obstacles, facts) {
                None => "this is a dry run; it would be withheld, and its pods evicted".to_owned(),
                Some(why) => {
                    format!("this is a dry run; it would be withheld with no eviction: {why}")
                }
            })
        } else {
            Prospect::Ready(group)
        }
    }

    /// What keeps the chip's group busy, if there is something and nothing else blocks its reset.
    fn obstacles_alone(&self, target: &ChipFacts, facts: &NodeFacts) -> Option<Vec<Obstacle>> {
        let blockers = self.plan(target, facts).err()?;
        blockers.only_not_idle().then(|| obstacles::of_group(facts, &facts.group_of(target)))
    }

    /// Puts the hold back, unless it has ended.
    fn continue_hold(
        &mut self,
        mut hold: GroupHold,
        facts: &NodeFacts,
        policy: &Policy,
        now: Moment,
    ) {
        if !self.is_in_reset(&hold.target)
            && let Some(why) = why_over(&hold, facts, policy, now)
        {
            self.end_hold(&hold, why, now);
            return;
        }
        hold.evicts = may_evict(&facts.recovery) && self.why_no_eviction(&hold, facts).is_none();
        self.hold = Some(hold);
    }

    /// A pod on a healthy chip may go only if the reset would follow once all pods have gone.
    fn why_no_eviction(&self, hold: &GroupHold, facts: &NodeFacts) -> Option<String> {
        let chip = self.chips.get(&hold.target);
        let confirmed = chip.is_some_and(|chip| chip.is_need_confirmed(&facts.recovery));
        let Some(target) = facts.chips.get(&hold.target).filter(|_| confirmed) else {
            return Some("the driver has not confirmed the fault yet".to_owned());
        };
        if !facts.storage.is_stored(hold.revision) {
            return Some("the decision to empty the group is not on disk yet".to_owned());
        }
        match self.obstacles_alone(target, facts) {
            Some(obstacles) => eviction_blocker(&hold.group, &obstacles, facts),
            None => Some("more than pods blocks the reset".to_owned()),
        }
    }

    fn end_hold(&mut self, hold: &GroupHold, why: String, now: Moment) {
        for chip in self.group_mut(&hold.group) {
            chip.budget.holds.hold_ended(&why, now);
        }
        self.transitions.push(Transition::HoldEnded { chip: hold.target.clone(), why });
    }

    /// Whether the hold goes on if this reset is called off.
    pub(super) fn hold_outlasts(&self, reset: &Reset) -> bool {
        reset.issued.is_none()
            && self.hold.as_ref().is_some_and(|hold| reset.involves(&hold.target))
    }

    /// A reset that has been issued ends the hold on its group, whatever comes of it.
    pub(super) fn settle_hold(&mut self, reset: &Reset, outcome: ResetOutcome, now: Moment) {
        if reset.issued.is_none() {
            return;
        }
        let hold = self.hold.take_if(|hold| reset.involves(&hold.target));
        if outcome == ResetOutcome::Succeeded {
            for chip in self.group_mut(&reset.command.group) {
                chip.budget.holds = HoldBudget::default();
            }
        } else if let Some(hold) = hold {
            self.end_hold(&hold, "the reset did not succeed".to_owned(), now);
        }
    }

    /// A permit is needed only to begin a hold. Evictions ask for their own.
    pub fn permit_need(&self) -> PermitNeed {
        self.hold_permit
    }

    /// What `reset-when-busy` does about a chip whose reset is blocked, and what ends that if it
    /// is known. `None` if there is nothing to add to the chip's other reasons.
    pub(super) fn explain_hold(
        &self,
        target: &ChipFacts,
        facts: &NodeFacts,
        now: Moment,
    ) -> Option<(String, Option<EndCondition>)> {
        if let Some(hold) = self.hold_on(&target.device.id) {
            let why = self.why_no_eviction(hold, facts).filter(|_| may_evict(&facts.recovery))?;
            return Some((format!("the group's pods are not evicted: {why}"), None));
        }
        let (why, end) = match (self.prospect(target, facts, now), &facts.permit) {
            (Prospect::None, _) => return None,
            (Prospect::Refused(why, end), _) => (why, end),
            (Prospect::Ready(_), Permit::Refused(refusal)) => (refusal.to_string(), None),
            (Prospect::Ready(_), _) => ("the cluster's limits are being checked".to_owned(), None),
        };
        Some((format!("the group is not being emptied: {why}"), end))
    }

    pub(super) fn hold_on(&self, id: &DeviceId) -> Option<&GroupHold> {
        self.hold.as_ref().filter(|hold| hold.group.contains(id))
    }
}

fn may_evict(recovery: &Recovery) -> bool {
    recovery.reset_when_busy == ResetWhenBusy::Evict && recovery.evict_pods == EvictPods::On
}

/// What would still keep the group busy after all the evictions that are allowed.
fn eviction_blocker(
    group: &[DeviceId],
    obstacles: &[Obstacle],
    facts: &NodeFacts,
) -> Option<String> {
    let other = obstacles.iter().find(|obstacle| obstacle.kind != ObstacleKind::Pod);
    let spared = || facts.members(group).find_map(|chip| chip.eviction_obstacle.clone());
    other.map(|obstacle| obstacle.text.clone()).or_else(spared)
}

/// Why a hold must end before its reset has begun.
fn why_over(hold: &GroupHold, facts: &NodeFacts, policy: &Policy, now: Moment) -> Option<String> {
    let (recovery, id) = (&facts.recovery, &hold.target);
    let target = facts.chips.get(id).filter(|target| facts.group_of(target) == hold.group);
    let Some(target) = target else { return Some("the group's chips changed".to_owned()) };
    let condition = &target.condition;
    let is_set_aside = |cause: &Cause| {
        matches!(cause, Cause::Cordon { .. } | Cause::AnnotationCordon)
            || cause.kind() == "separation"
    };
    // After a restart, a chip has some time to answer.
    let unchecked = !target.answers() && !condition.unreachable;
    if facts.paused {
        Some("the node was paused".to_owned())
    } else if !policy.hot_reset
        || recovery.reset_when_busy == ResetWhenBusy::Wait
        || is_dry_run(recovery)
    {
        Some("the settings changed".to_owned())
    } else if condition.reasons.iter().any(|reason| is_set_aside(&reason.cause)) {
        Some(format!("{id} was cordoned or separated"))
    } else if condition.needs_reset_since.is_none() && !unchecked {
        Some(format!("the driver no longer reported a fault of {id} that a reset clears"))
    } else if facts.storage.error.is_some() && !facts.storage.is_stored(hold.revision) {
        // A restart would forget its start, and so could hold the group for ever.
        Some("it could not be stored".to_owned())
    } else if now >= hold.deadline(recovery) {
        let timeout = format_duration(recovery.reset_hold_timeout);
        Some(format!("the group was still busy after {timeout}"))
    } else {
        None
    }
}
