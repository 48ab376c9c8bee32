//! Hot reset: one at a time, of a group that is surely idle.
//!
//! ```text
//! Draining ─ idle throughout ─▶ Storing ─ on disk ─▶ Resetting ─▶ Booting ─▶ Checking ─▶ over
//!    ▲  └─ work shows up: called off                                            │
//!    └───────────────────────── failed, and there is another channel ───────────┘
//! ```

use npu_hal::{DeviceId, ResetChannel};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::chip::Chip;
use super::occupancy::Usage;
use super::{ReportedHealth, Cause, Core, DriverState, Impact, Moment, Reason, Timestamp, EndCondition};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResetCommand {
    pub target: DeviceId,
    /// Every chip that the reset hits, the target included.
    pub group: Vec<DeviceId>,
    pub channel: ResetChannel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ResetReport {
    Issued,
    /// Nothing was done, for this reason.
    Refused(String),
    /// The chips may be resetting all the same.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repair {
    order: ResetCommand,
    /// An operator asked for it, so it goes ahead on a healthy chip too.
    requested: bool,
    since: Timestamp,
    phase: Phase,
    phase_since: Moment,
    /// When the wait for idleness began. Doubt restarts the phase, and not this.
    waiting_since: Moment,
    /// When the first reset was issued. What the chips do from then on is our doing.
    issued: Option<Moment>,
    error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Phase {
    Draining {
        doubt_since: Option<Moment>,
    },
    Storing {
        revision: u64,
    },
    Resetting,
    /// Until the chips answer the old probe, or it is plain that they will not.
    Booting,
    /// A new probe finds the chips again and confirms their boot.
    Checking {
        booted_since: Option<Moment>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResetCounts {
    pub succeeded: u64,
    pub failed: u64,
    pub called_off: u64,
}

/// After a reset is called off, in idle periods.
const PAUSE: u32 = 5;
const DRAINING: Phase = Phase::Draining { doubt_since: None };
const CHECKING: Phase = Phase::Checking { booted_since: None };

impl Repair {
    fn enter(&mut self, phase: Phase, now: Moment) {
        (self.phase, self.phase_since) = (phase, now);
    }

    /// Nothing was watched while the agent was away, and a reset that was due may have been issued.
    /// Returns the chips of a reset that may have been cut short.
    pub fn resume(&mut self, now: Moment) -> Vec<DeviceId> {
        let cut_short = matches!(self.phase, Phase::Storing { .. } | Phase::Resetting);
        self.waiting_since = now;
        match self.phase {
            Phase::Draining { .. } => self.enter(DRAINING, now),
            _ => {
                self.issued.get_or_insert(self.phase_since);
                self.enter(CHECKING, now);
            }
        }
        if cut_short { self.order.group.clone() } else { Vec::new() }
    }

    pub fn involves(&self, chip: &DeviceId) -> bool {
        self.order.group.contains(chip)
    }

    pub fn issued(&self, chip: &DeviceId) -> Option<Moment> {
        self.issued.filter(|_| self.involves(chip))
    }

    /// Whether opening the driver afresh must wait.
    pub fn in_mid_reset(&self) -> bool {
        matches!(self.phase, Phase::Storing { .. } | Phase::Resetting | Phase::Booting)
    }

    pub fn is_in_flight(&self) -> bool {
        self.phase == Phase::Resetting
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.phase, Phase::Checking { .. })
    }

    /// Whether a new probe must find the chips again.
    pub fn awaits_boot(&self) -> bool {
        self.phase == CHECKING
    }

    pub fn reason(&self) -> Reason {
        let doing = match self.phase {
            Phase::Draining { .. } | Phase::Storing { .. } => "waiting for its group to stay idle",
            Phase::Resetting => "resetting its group",
            Phase::Booting | Phase::Checking { .. } => "waiting for its group to boot",
        };
        let how = if self.order.channel == ResetChannel::OutOfBand { ", out of band" } else { "" };
        Reason {
            cause: Cause::Resetting(format!("to repair {}{how}: {doing}", self.order.target)),
            impact: Impact::Withhold,
            since: self.since,
            end_condition: EndCondition::Described("ends when the reset is over or called off"),
        }
    }
}

fn group_number(chip: &Chip) -> Option<u32> {
    chip.device.reset.as_ref().map(|plan| plan.group)
}

enum Outcome {
    Succeeded,
    Failed(String),
    CalledOff,
}

impl Core {
    fn members<'a>(&'a self, group: &'a [DeviceId]) -> impl Iterator<Item = &'a Chip> {
        group.iter().filter_map(|id| self.chips.get(id))
    }

    fn usage_of(&self, chip: &Chip, now: Moment) -> Usage {
        let id = &chip.device.id;
        match (self.leases_on(id).next(), chip.partitions.listed.first()) {
            (Some(lease), _) => Usage::Busy(format!("is held by {}", lease.owner)),
            (_, Some(partition)) => Usage::Busy(format!("has the vNPU {}", partition.id)),
            _ if self.is_changing(id) => Usage::Busy("has a vNPU being made or destroyed".into()),
            _ => chip.occupancy.usage(&self.timing, now),
        }
    }

    /// A kubelet that restarts while the API server is away lists none of the pods that run on.
    fn doubt_about_listing(&self) -> Option<Usage> {
        let Some(admitted) = &self.admitted else {
            return Some(Usage::Unknown(
                "the API server has not named this node's pods".to_owned(),
            ));
        };
        let unlisted = admitted.difference(self.ledger.listed.as_ref()?).next()?;
        Some(Usage::Unknown(format!("kubelet does not list pod {unlisted}")))
    }

    fn usage(&self, group: &[DeviceId], now: Moment) -> Usage {
        let named = |chip: &Chip| match self.usage_of(chip, now) {
            Usage::Idle | Usage::Unknown(_) if chip.contact.is_missing() => {
                Usage::Unknown(format!("the driver does not list {}", chip.device.id))
            }
            Usage::Idle => Usage::Idle,
            Usage::Unknown(why) => Usage::Unknown(format!("{} {why}", chip.device.id)),
            Usage::Busy(why) => Usage::Busy(format!("{} {why}", chip.device.id)),
        };
        let unseen = self.members(group).any(|chip| {
            !self.driver_is(chip, DriverState::Open)
                || self.unaccounted(chip.driver()) > 0 && !self.has_full_group(chip)
        });
        let unseen = unseen.then(|| Usage::Unknown("not every chip is accounted for".to_owned()));
        let arriving = self
            .arriving
            .as_ref()
            .map(|pod| Usage::Busy(format!("pod {pod} is starting on this node")));
        let unplaced = |pod| Usage::Busy(format!("pod {pod} has cores on some chip"));
        let others = unseen.into_iter().chain(arriving).chain(self.unplaced.as_ref().map(unplaced));
        self.members(group)
            .map(named)
            .chain(others)
            .chain(self.doubt_about_listing())
            .max()
            .unwrap_or(Usage::Idle)
    }

    /// Whether every place in a chip's reset group is taken by a known chip.
    fn has_full_group(&self, chip: &Chip) -> bool {
        let members =
            self.chips_under(chip.driver()).filter(|it| group_number(it) == group_number(chip));
        group_number(chip).is_some() && chip.device.reset_group_size == Some(members.count())
    }

    /// A chip whose own group is unknown may be in any of its driver's that is not full.
    fn group_of(&self, target: &Chip) -> Vec<DeviceId> {
        let has_room = !self.has_full_group(target);
        let hit = |chip: &&Chip| match group_number(chip) {
            None => has_room,
            known => known == group_number(target),
        };
        self.chips_under(target.driver()).filter(hit).map(|chip| chip.device.id.clone()).collect()
    }

    pub(super) fn mark_off_bus(&mut self, chips: &[DeviceId], now: Moment) {
        for (_, chip) in self.chips.iter_mut().filter(|(id, _)| chips.contains(id)) {
            chip.contact.doubts.off_bus = Some(now);
        }
    }

    /// A reset of `target` that could start now, or else why not.
    fn plan(&self, target: &Chip, now: Moment) -> Result<ResetCommand, String> {
        let channel = target.device.reset.as_ref().and_then(|plan| plan.channels.first().copied());
        let channel = channel.ok_or("it is not known what a reset would hit on this board")?;
        let group = self.group_of(target);
        match (self.usage(&group, now), &self.repair, &self.store_error) {
            (_, Some(other), _) => Err(format!("a reset of {} is under way", other.order.target)),
            (Usage::Busy(why) | Usage::Unknown(why), ..) => {
                Err(format!("its reset group is not idle: {why}"))
            }
            (.., Some(error)) => Err(format!("the intent cannot be stored: {error}")),
            _ => Ok(ResetCommand { target: target.device.id.clone(), group, channel }),
        }
    }

    pub(super) fn begin_repair(
        &mut self,
        target: &DeviceId,
        requested: bool,
        now: Timestamp,
    ) -> Result<usize, String> {
        let order = self.plan(self.chips.get(target).ok_or("no such chip")?, now.at)?;
        let size = order.group.len();
        let (phase, phase_since) = (DRAINING, now.at);
        self.repair = Some(Repair {
            order,
            requested,
            since: now,
            phase,
            phase_since,
            waiting_since: now.at,
            issued: None,
            error: None,
        });
        Ok(size)
    }

    /// Why a chip that needs a reset is not getting one.
    pub(super) fn unrepaired(&self, chip: &Chip, now: Moment) -> Option<Reason> {
        let under_way = self.repair.as_ref().is_some_and(|repair| repair.involves(&chip.device.id));
        let since = chip
            .needs_reset(&self.policy, &self.timing, now)
            .filter(|_| self.policy.hot_reset && !under_way)?;
        let needs_help = chip.record.budget.exhausted(now);
        let (why, end_condition) = match chip.record.budget.refusal(&self.timing, now) {
            Some((why, Some(until))) => (why, EndCondition::Released(until)),
            Some((why, None)) => {
                (why, EndCondition::Described("needs an operator: `npu-agent reset` tries again"))
            }
            None => (
                self.plan(chip, now).err()?,
                EndCondition::Described("the chip is reset once that changes"),
            ),
        };
        Some(Reason {
            cause: Cause::Unrepaired { why, needs_help },
            impact: Impact::Report,
            since,
            end_condition,
        })
    }

    pub(super) fn reset_reported(&mut self, report: ResetReport, now: Moment) {
        let Some(mut repair) = self.repair.take_if(|repair| repair.phase == Phase::Resetting)
        else {
            return;
        };
        match report {
            ResetReport::Refused(_) => return self.call_off(&repair, now),
            ResetReport::Failed(why) => {
                repair.error = Some(why);
                self.mark_off_bus(&repair.order.group, now);
            }
            ResetReport::Issued => {}
        }
        repair.enter(Phase::Booting, now);
        self.repair = Some(repair);
    }

    /// A reset is charged to every chip that it hits, or one that it broke would start afresh.
    fn budgets<'a>(&'a mut self, repair: &'a Repair) -> impl Iterator<Item = &'a mut Budget> {
        self.chips
            .iter_mut()
            .filter(|(id, _)| repair.involves(id))
            .map(|(_, chip)| &mut chip.record.budget)
    }

    fn hold_unbooted(&mut self, repair: &Repair, now: Timestamp) {
        let unbooted = self
            .chips
            .iter_mut()
            .filter(|(id, _)| repair.issued(id).is_some() && !self.booted.contains(id));
        unbooted.for_each(|(_, chip)| chip.contact.doubts.unbooted = Some(now));
    }

    fn call_off(&mut self, repair: &Repair, now: Moment) {
        let spent_for_nothing = repair.issued.is_none_or(|at| at == repair.phase_since)
            && !matches!(repair.phase, Phase::Draining { .. });
        let until = now + self.timing.reset_idle * PAUSE;
        for budget in self.budgets(repair) {
            budget.postpone(until);
            if spent_for_nothing {
                budget.refund();
            } else if repair.issued.is_some() {
                budget
                    .failed("it did not help, and the next channel could not be tried".to_owned());
            }
        }
        self.chips
            .get_mut(&repair.order.target)
            .into_iter()
            .for_each(|chip| chip.resets.called_off += 1);
    }

    /// Returns a reset to carry out now.
    pub(super) fn advance_repair(&mut self, now: Timestamp) -> Option<ResetCommand> {
        let Some(mut repair) = self.repair.take() else {
            let due = |chip: &&Chip| {
                chip.needs_reset(&self.policy, &self.timing, now.at).is_some()
                    && chip.record.budget.refusal(&self.timing, now.at).is_none()
                    && self.plan(chip, now.at).is_ok()
            };
            let target =
                self.chips.values().filter(|_| self.policy.hot_reset).find(due)?.device.id.clone();
            return self.begin_repair(&target, false, now).ok().and(None);
        };
        let before = repair.phase;
        let outcome = self.step(&mut repair, now.at);
        let order = (repair.phase == Phase::Resetting && before != Phase::Resetting)
            .then(|| repair.order.clone());
        let Some(target) = self.chips.get_mut(&repair.order.target) else { return order };
        let mut channels = target.device.reset.iter().flat_map(|plan| &plan.channels);
        let fallback =
            channels.by_ref().skip_while(|it| **it != repair.order.channel).nth(1).copied();
        match (outcome, fallback) {
            (None, _) => self.repair = Some(repair),
            (Some(Outcome::CalledOff), _) => {
                self.call_off(&repair, now.at);
                self.hold_unbooted(&repair, now);
            }
            (Some(Outcome::Failed(_)), Some(channel)) => {
                (repair.order.channel, repair.error) = (channel, None);
                repair.enter(DRAINING, now.at);
                repair.waiting_since = now.at;
                self.repair = Some(repair);
            }
            (Some(Outcome::Failed(why)), None) => {
                target.resets.failed += 1;
                self.budgets(&repair).for_each(|budget| budget.failed(why.clone()));
                self.hold_unbooted(&repair, now);
            }
            (Some(Outcome::Succeeded), _) => target.resets.succeeded += 1,
        }
        order
    }

    fn step(&mut self, repair: &mut Repair, now: Moment) -> Option<Outcome> {
        let (timing, elapsed) = (self.timing, now.since(repair.phase_since));
        let target = self.chips.get(&repair.order.target)?;
        // A chip that has turned up meanwhile was never withheld.
        let regrouped = self.group_of(target) != repair.order.group;
        let answering =
            self.members(&repair.order.group).all(|chip| chip.contact.answer() != ReportedHealth::Unknown);
        match repair.phase {
            Phase::Draining { doubt_since } => {
                let checked =
                    target.contact.answer() != ReportedHealth::Unknown || target.contact.unreachable();
                let needed = repair.requested
                    || repair.issued.is_some()
                    || self.policy.hot_reset
                        && (!checked || target.needs_reset(&self.policy, &timing, now).is_some());
                let endless = now.since(repair.waiting_since)
                    > timing.reset_idle * 3 + timing.answer_timeout * 2;
                match self.usage(&repair.order.group, now) {
                    _ if !needed || regrouped || endless || self.store_error.is_some() => {
                        return Some(Outcome::CalledOff);
                    }
                    Usage::Busy(_) => return Some(Outcome::CalledOff),
                    // Doubt breaks the idleness. It is normal after a restart, so it gets time to pass.
                    Usage::Unknown(_) => match doubt_since.unwrap_or(now) {
                        since if now.since(since) > timing.answer_timeout * 2 => {
                            return Some(Outcome::CalledOff);
                        }
                        since if doubt_since.is_none() => {
                            repair.enter(Phase::Draining { doubt_since: Some(since) }, now)
                        }
                        _ => {}
                    },
                    Usage::Idle if doubt_since.is_some() => repair.enter(DRAINING, now),
                    Usage::Idle if elapsed >= timing.reset_idle => {
                        if repair.issued.is_none() {
                            self.budgets(repair).for_each(|budget| budget.spend(now));
                        }
                        repair.enter(Phase::Storing { revision: self.revision + 1 }, now);
                    }
                    Usage::Idle => {}
                }
            }
            Phase::Storing { revision } => {
                let stuck = self.store_error.is_some() || elapsed > timing.answer_timeout;
                if stuck || regrouped || self.usage(&repair.order.group, now) != Usage::Idle {
                    return Some(Outcome::CalledOff);
                } else if self.stored >= revision {
                    repair.issued.get_or_insert(now);
                    repair.enter(Phase::Resetting, now);
                }
            }
            Phase::Resetting if elapsed > timing.boot_timeout => {
                repair.error = Some("the driver's call did not return".to_owned());
                self.mark_off_bus(&repair.order.group, now);
                repair.enter(Phase::Booting, now);
            }
            Phase::Resetting => {}
            Phase::Booting => {
                // A probe that does not list a chip will never hear from it.
                let unlisted =
                    self.members(&repair.order.group).any(|chip| chip.contact.is_missing());
                if (answering || unlisted) && elapsed >= timing.poll_interval * 2
                    || elapsed >= timing.boot_timeout / 2
                {
                    self.booted.clear();
                    repair.phase = CHECKING;
                }
            }
            Phase::Checking { booted_since } => {
                let booted =
                    answering && repair.order.group.iter().all(|id| self.booted.contains(id));
                let booted_since = booted_since.or(Some(now)).filter(|_| booted);
                repair.phase = Phase::Checking { booted_since };
                // By then, what the reset itself caused has cleared.
                if booted_since.is_some_and(|at| {
                    now.since(at) >= timing.recovery_delay + timing.poll_interval * 2
                }) {
                    let sick = target.needs_reset(&self.policy, &timing, now).is_some();
                    let why = repair.error.clone().filter(|_| sick || repair.requested);
                    let why = why.or_else(|| sick.then(|| "the fault is still there".to_owned()));
                    return Some(why.map_or(Outcome::Succeeded, Outcome::Failed));
                } else if !booted && elapsed > timing.boot_timeout {
                    return Some(Outcome::Failed(
                        repair
                            .error
                            .clone()
                            .unwrap_or_else(|| "the chips did not boot in time".to_owned()),
                    ));
                }
            }
        }
        None
    }
}
