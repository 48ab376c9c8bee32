//! The steps of one hot reset.
//!
//! ```text
//! Draining ─ idle throughout ─▶ Storing ─ on disk ─▶ Resetting ─▶ Booting ─▶ Checking ─▶ over
//!    ▲  └─ work shows up: called off                                            │
//!    └───────────────────────── failed, and there is another channel ───────────┘
//! ```

use std::collections::BTreeSet;

use npu_agent_model::{
    Activity, Cause, EndCondition, Impact, Moment, Reason, ResetCommand, Timestamp, Timing,
};
use npu_agent_state::remediation as stored;
use npu_hal::{DeviceId, ResetChannel};

use crate::facts::{ChipFacts, NodeFacts};

pub struct Reset {
    pub command: ResetCommand,
    /// An operator asked for it, so it goes ahead on a healthy chip too.
    requested: bool,
    since: Timestamp,
    phase: Phase,
    phase_since: Moment,
    /// When the wait for an idle group began. Unlike `phase_since`, it does not restart while the
    /// group's activity is unknown.
    waiting_since: Moment,
    /// When the first attempt was issued. What the chips show from then on is caused by the reset.
    pub issued: Option<Moment>,
    /// The error of this attempt's driver call.
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The group is withheld, and must stay idle for `reset-idle`.
    Draining { unknown_since: Option<Moment> },
    /// The intent must be on disk, in the state of this revision, before the call.
    Storing { revision: u64 },
    /// The probe is calling the driver.
    Resetting,
    /// Until the chips answer the old probe, or it is clear that they will not.
    Booting,
    /// A new probe finds the chips again and confirms their boot.
    Checking { booted_since: Option<Moment> },
}

const DRAINING: Phase = Phase::Draining { unknown_since: None };
const CHECKING: Phase = Phase::Checking { booted_since: None };

/// What a step needs its caller to do.
pub enum Step {
    Wait,
    /// Charge the reset to the budgets of its group.
    Charge,
    /// Send the command to the probe.
    Issue,
    /// The driver call has not returned, so the chips may be off the bus.
    CallTimedOut,
    /// Forget which chips have booted, since a new probe is to confirm that.
    StartChecking,
    CallOff,
    Fail(String),
    Succeed,
}

pub struct StepContext<'a> {
    pub facts: &'a NodeFacts,
    pub timing: &'a Timing,
    pub hot_reset: bool,
    /// The chips that a probe started after the reset has seen finish booting.
    pub booted: &'a BTreeSet<DeviceId>,
    pub now: Moment,
}

impl Reset {
    pub fn new(command: ResetCommand, requested: bool, now: Timestamp) -> Self {
        Self {
            command,
            requested,
            since: now,
            phase: DRAINING,
            phase_since: now.at,
            waiting_since: now.at,
            issued: None,
            error: None,
        }
    }

    /// Nothing watched the group while the agent was away, so a wait for idleness starts again. In
    /// any later phase the reset may have been issued, and is checked as if it was.
    pub fn restore(stored: &stored::Reset, now: Moment) -> Self {
        let stored::ResetCommand { target, group, channel } = stored.command.clone();
        let draining = matches!(stored.phase, stored::Phase::Draining { .. });
        Self {
            command: ResetCommand { target, group, channel },
            requested: stored.requested,
            since: stored.since.into(),
            phase: if draining { DRAINING } else { CHECKING },
            phase_since: now,
            waiting_since: now,
            issued: stored.issued.or((!draining).then_some(stored.phase_since)),
            error: stored.error.clone(),
        }
    }

    pub fn save(&self) -> stored::Reset {
        let ResetCommand { target, group, channel } = self.command.clone();
        stored::Reset {
            command: stored::ResetCommand { target, group, channel },
            requested: self.requested,
            since: self.since.into(),
            phase: match self.phase {
                Phase::Draining { unknown_since } => stored::Phase::Draining { unknown_since },
                Phase::Storing { revision } => stored::Phase::Storing { revision },
                Phase::Resetting => stored::Phase::Resetting,
                Phase::Booting => stored::Phase::Booting,
                Phase::Checking { booted_since } => stored::Phase::Checking { booted_since },
            },
            phase_since: self.phase_since,
            waiting_since: self.waiting_since,
            issued: self.issued,
            error: self.error.clone(),
        }
    }

    fn enter(&mut self, phase: Phase, now: Moment) {
        self.phase = phase;
        self.phase_since = now;
    }

    pub fn involves(&self, chip: &DeviceId) -> bool {
        self.command.group.contains(chip)
    }

    /// Whether the probe must not be replaced now.
    pub fn needs_same_probe(&self) -> bool {
        matches!(self.phase, Phase::Storing { .. } | Phase::Resetting | Phase::Booting)
    }

    pub fn is_in_flight(&self) -> bool {
        self.phase == Phase::Resetting
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.phase, Phase::Checking { .. })
    }

    /// Whether a new probe must find the chips again.
    pub fn needs_new_probe(&self) -> bool {
        self.phase == CHECKING
    }

    /// Whether calling it off now leaves a charge to the budget for a reset that was never made.
    pub fn is_charged_and_unused(&self) -> bool {
        let first_attempt = self.issued.is_none_or(|at| at == self.phase_since);
        first_attempt && !matches!(self.phase, Phase::Draining { .. })
    }

    /// The driver call has returned, or has timed out.
    pub fn call_ended(&mut self, error: Option<String>, now: Moment) {
        if error.is_some() {
            self.error = error;
        }
        self.enter(Phase::Booting, now);
    }

    /// Starts again on the target's next channel, and returns whether it has one.
    pub fn try_next_channel(&mut self, target: &ChipFacts, now: Moment) -> bool {
        let channels = target.device.reset.iter().flat_map(|plan| &plan.channels);
        let Some(next) = channels.skip_while(|known| **known != self.command.channel).nth(1) else {
            return false;
        };
        self.command.channel = *next;
        self.error = None;
        self.waiting_since = now;
        self.enter(DRAINING, now);
        true
    }

    pub fn reason(&self) -> Reason {
        let doing = match self.phase {
            Phase::Draining { .. } | Phase::Storing { .. } => "waiting for its group to stay idle",
            Phase::Resetting => "resetting its group",
            Phase::Booting | Phase::Checking { .. } => "waiting for its group to boot",
        };
        let ResetCommand { target, channel, .. } = &self.command;
        let how = if *channel == ResetChannel::OutOfBand { ", out of band" } else { "" };
        Reason {
            cause: Cause::Resetting(format!("to repair {target}{how}: {doing}")),
            impact: Impact::Withhold,
            since: self.since,
            end_condition: EndCondition::Described("ends when the reset is over or called off"),
        }
    }

    pub fn step(&mut self, target: &ChipFacts, context: &StepContext) -> Step {
        let StepContext { timing, now, .. } = *context;
        match self.phase {
            Phase::Draining { .. } | Phase::Storing { .. } if context.facts.paused => Step::CallOff,
            Phase::Draining { unknown_since } => self.drain(unknown_since, target, context),
            Phase::Storing { revision } => self.await_disk(revision, target, context),
            Phase::Resetting if now.since(self.phase_since) > timing.boot_timeout => {
                self.call_ended(Some("the driver's call did not return".to_owned()), now);
                Step::CallTimedOut
            }
            Phase::Resetting => Step::Wait,
            Phase::Booting => self.await_answers(context),
            Phase::Checking { booted_since } => self.check(booted_since, target, context),
        }
    }

    /// A chip that joined the group after the reset began was never withheld, and may have work.
    fn group_changed(&self, target: &ChipFacts, facts: &NodeFacts) -> bool {
        facts.group_of(target) != self.command.group
    }

    fn drain(
        &mut self,
        unknown_since: Option<Moment>,
        target: &ChipFacts,
        context: &StepContext,
    ) -> Step {
        let StepContext { facts, timing, now, .. } = *context;
        let unchecked = !target.answers() && !target.condition.unreachable;
        let may_need_it = unchecked || target.condition.needs_reset_since.is_some();
        let needed = self.requested || self.issued.is_some() || (context.hot_reset && may_need_it);
        // Activity is unknown for a while after any restart, so that gets some time to pass.
        let unknown_limit = timing.answer_timeout * 2;
        let too_long = now.since(self.waiting_since) > timing.reset_idle * 3 + unknown_limit;
        if !needed || too_long || self.group_changed(target, facts) || facts.storage.error.is_some()
        {
            return Step::CallOff;
        }
        match (facts.group_activity(&self.command.group), unknown_since) {
            (Activity::Busy(_), _) => return Step::CallOff,
            (Activity::Unknown(_), Some(since)) if now.since(since) > unknown_limit => {
                return Step::CallOff;
            }
            (Activity::Unknown(_), None) => {
                self.enter(Phase::Draining { unknown_since: Some(now) }, now);
            }
            (Activity::Idle, Some(_)) => self.enter(DRAINING, now),
            (Activity::Idle, None) if now.since(self.phase_since) >= timing.reset_idle => {
                self.enter(Phase::Storing { revision: facts.storage.next_revision() }, now);
                // All channels together count as one reset.
                if self.issued.is_none() {
                    return Step::Charge;
                }
            }
            _ => {}
        }
        Step::Wait
    }

    fn await_disk(&mut self, revision: u64, target: &ChipFacts, context: &StepContext) -> Step {
        let StepContext { facts, timing, now, .. } = *context;
        let disk_fails =
            facts.storage.error.is_some() || now.since(self.phase_since) > timing.answer_timeout;
        let idle = facts.group_activity(&self.command.group) == Activity::Idle;
        if disk_fails || !idle || self.group_changed(target, facts) {
            return Step::CallOff;
        }
        if !facts.storage.is_stored(revision) {
            return Step::Wait;
        }
        self.issued.get_or_insert(now);
        self.enter(Phase::Resetting, now);
        Step::Issue
    }

    fn await_answers(&mut self, context: &StepContext) -> Step {
        let StepContext { facts, timing, now, .. } = *context;
        let members = || facts.members(&self.command.group);
        // A probe that does not list a chip will never get an answer from it.
        let nothing_to_wait_for =
            members().all(ChipFacts::answers) || members().any(|chip| chip.condition.missing);
        let elapsed = now.since(self.phase_since);
        let settled = nothing_to_wait_for && elapsed >= timing.intervals().reset_settle;
        if !settled && elapsed < timing.boot_timeout / 2 {
            return Step::Wait;
        }
        // `phase_since` stays, so that the boot time-out covers both phases.
        self.phase = CHECKING;
        Step::StartChecking
    }

    fn check(
        &mut self,
        booted_since: Option<Moment>,
        target: &ChipFacts,
        context: &StepContext,
    ) -> Step {
        let StepContext { facts, timing, booted, now, .. } = *context;
        let group = &self.command.group;
        let all_booted = facts.members(group).all(ChipFacts::answers)
            && group.iter().all(|id| booted.contains(id));
        if !all_booted {
            self.phase = CHECKING;
            if now.since(self.phase_since) <= timing.boot_timeout {
                return Step::Wait;
            }
            let why = self.error.as_deref().unwrap_or("the chips did not boot in time");
            return Step::Fail(why.to_owned());
        }
        let booted_since = booted_since.unwrap_or(now);
        self.phase = Phase::Checking { booted_since: Some(booted_since) };
        // After this time the faults that the reset itself caused have cleared.
        if now.since(booted_since) < timing.recovery_delay + timing.intervals().reset_settle {
            return Step::Wait;
        }
        let still_faulty = target.condition.needs_reset_since.is_some();
        match &self.error {
            Some(error) if still_faulty || self.requested => Step::Fail(error.clone()),
            _ if still_faulty => Step::Fail("the fault is still there".to_owned()),
            _ => Step::Succeed,
        }
    }
}
