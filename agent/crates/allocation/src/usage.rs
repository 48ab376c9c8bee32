//! Compares the containers that kubelet lists for a chip with the processes that the driver lists.

use std::collections::BTreeMap;
use std::sync::Arc;

use npu_agent_model::{
    Activity, Cause, Check, ContainerRef, EndCondition, Moment, Obstacle, ObstacleKind, Policy,
    Reason, Timestamp, Timing,
};
use npu_agent_state::allocation as stored;
use npu_hal::{Group, Process};

use crate::holders::{Holders, Use};

/// An allocation that kubelet never lists belongs to an init container. It counts as work for this
/// many `reset-idle` periods, which covers a slow image pull. After that its processes show it.
const IDLE_PERIODS_PER_ALLOCATION: u32 = 10;

const ALLOCATED: &str = "was allocated lately";
const NO_PROCESS_LIST: &str = "has no current list of processes";
const NO_POD_LIST: &str = "has no current list of pods";

/// What the leases and the mode say about a chip, and kubelet's listing does not.
#[derive(Clone, Copy)]
pub struct UsageContext {
    /// Several pods can have the chip at once.
    pub divided: bool,
    /// Some lease has no listed container, so an init container may be using the chip.
    pub unlisted_user: bool,
}

#[derive(Default)]
pub struct ChipUsage {
    holders: Holders,
    /// When kubelet was last listed. `None` if the last attempt failed.
    pods_listed: Option<Moment>,
    /// The last Allocate call that no listing has shown a container for.
    allocated: Option<Moment>,
    /// By PID.
    processes: BTreeMap<u32, TrackedProcess>,
    /// When the driver last listed the processes. `None` if the last attempt failed.
    processes_listed: Option<Moment>,
}

#[derive(Default)]
struct TrackedProcess {
    first_seen: Moment,
    owner: Option<ContainerRef>,
    /// The containers that had the chip when the process appeared. It may belong to any of them,
    /// so when its owner leaves, the next of these that is still there becomes the owner.
    candidates: Arc<[ContainerRef]>,
    /// Since when no container accounts for it.
    orphaned: Option<Timestamp>,
}

fn is_current(listed: Option<Moment>, timing: &Timing, now: Moment) -> bool {
    listed.is_some_and(|at| now.since(at) <= timing.max_age(Group::Processes))
}

impl ChipUsage {
    pub fn restore(stored: &stored::ChipUsage) -> Self {
        let processes = stored.orphans.iter().map(|(&pid, process)| {
            let tracked = TrackedProcess {
                first_seen: process.first_seen,
                owner: process.owner.clone().map(Into::into),
                candidates: Arc::default(),
                orphaned: process.orphaned.map(Into::into),
            };
            (pid, tracked)
        });
        Self {
            holders: Holders::restore(stored.succession.iter().cloned().map(Into::into).collect()),
            allocated: stored.allocated,
            processes: processes.collect(),
            ..Self::default()
        }
    }

    /// Only what neither kubelet nor the driver could tell a restarted agent.
    pub fn save(&self) -> stored::ChipUsage {
        let orphans = self.processes.iter().filter(|(_, process)| process.orphaned.is_some());
        let orphans = orphans.map(|(&pid, process)| {
            let saved = stored::Process {
                first_seen: process.first_seen,
                owner: process.owner.clone().map(Into::into),
                orphaned: process.orphaned.map(Into::into),
            };
            (pid, saved)
        });
        stored::ChipUsage {
            allocated: self.allocated,
            succession: self.holders.succession().iter().cloned().map(Into::into).collect(),
            orphans: orphans.collect(),
        }
    }

    pub fn holders(&self) -> &Holders {
        &self.holders
    }

    pub fn note_allocation(&mut self, now: Moment) {
        self.allocated = Some(now);
    }

    /// `None` if kubelet could not be asked.
    pub fn set_holders(&mut self, uses: Option<Vec<Use>>, now: Moment) {
        let had_listing = self.pods_listed.is_some();
        self.pods_listed = uses.is_some().then_some(now);
        let arrived = self.holders.update(uses.unwrap_or_default());
        if had_listing && arrived {
            self.allocated = None;
        }
    }

    /// `None` if the driver could not list them.
    pub fn set_processes(&mut self, processes: Option<&[Process]>, now: Moment) {
        self.processes_listed = processes.is_some().then_some(now);
        let Some(processes) = processes else { return };
        let mut before = std::mem::take(&mut self.processes);
        for process in processes {
            let new = TrackedProcess { first_seen: now, ..TrackedProcess::default() };
            self.processes.insert(process.pid, before.remove(&process.pid).unwrap_or(new));
        }
    }

    pub fn advance(&mut self, context: UsageContext, timing: &Timing, now: Timestamp) {
        let allocation_lasts = timing.reset_idle * IDLE_PERIODS_PER_ALLOCATION;
        self.allocated.take_if(|at| now.at.since(*at) > allocation_lasts);
        let lists_current = is_current(self.pods_listed, timing, now.at)
            && is_current(self.processes_listed, timing, now.at);
        let containers = self.holders.containers();
        for process in self.processes.values_mut() {
            if !lists_current {
                // Its owner can be found only once both lists are current, so it counts as new.
                if process.owner.is_none() && process.orphaned.is_none() {
                    process.first_seen = now.at;
                }
                continue;
            }
            let is_new = now.at.since(process.first_seen) <= timing.intervals().match_process;
            if is_new && !containers.is_empty() {
                process.candidates = containers.clone();
            }
            let mut possible_owners = process.owner.iter().chain(&*process.candidates);
            let present_owner = possible_owners.find(|owner| containers.contains(owner)).cloned();
            if present_owner.is_some() {
                process.owner = present_owner;
                process.orphaned = None;
                continue;
            }
            let after_allocation = self.allocated.is_some_and(|at| at <= process.first_seen);
            let may_be_init_container = (after_allocation || context.unlisted_user)
                && (process.owner.is_none() || context.divided);
            if may_be_init_container {
                process.orphaned = None;
            } else {
                process.orphaned.get_or_insert(now);
            }
        }
    }

    pub fn activity(&self, timing: &Timing, now: Moment) -> Activity {
        if let Some(pod) = self.holders.containers().last() {
            Activity::Busy(format!("is held by pod {pod}"))
        } else if self.allocated.is_some() {
            Activity::Busy(ALLOCATED.to_owned())
        } else if !is_current(self.processes_listed, timing, now) {
            Activity::Unknown(NO_PROCESS_LIST.to_owned())
        } else if let Some(pid) = self.processes.keys().next() {
            Activity::Busy(format!("runs process {pid}"))
        } else if !is_current(self.pods_listed, timing, now) {
            Activity::Unknown(NO_POD_LIST.to_owned())
        } else {
            Activity::Idle
        }
    }

    /// All that [`Self::activity`] could name. A listed pod stands for its own processes too.
    pub fn obstacles(&self, timing: &Timing, now: Moment) -> Vec<Obstacle> {
        use ObstacleKind::{Lasting, Pod, UnnamedPod};

        let containers = self.holders.containers();
        let held = containers.iter().map(|pod| Obstacle::new(Pod, format!("is held by pod {pod}")));
        let mut all: Vec<_> = held.collect();
        if self.allocated.is_some() {
            all.push(Obstacle::new(UnnamedPod, ALLOCATED));
        }
        if !is_current(self.processes_listed, timing, now) {
            all.push(Obstacle::new(Lasting, NO_PROCESS_LIST));
        }
        for (pid, process) in &self.processes {
            if process.owner.as_ref().is_none_or(|owner| !containers.contains(owner)) {
                let kind = if process.orphaned.is_some() { Lasting } else { UnnamedPod };
                all.push(Obstacle::new(kind, format!("runs process {pid}")));
            }
        }
        if !is_current(self.pods_listed, timing, now) {
            all.push(Obstacle::new(Lasting, NO_POD_LIST));
        }
        all
    }

    /// One reason for the processes that outlived a pod, and one for those that never had one.
    pub fn reasons(&self, policy: &Policy, timing: &Timing, now: Moment) -> Vec<Reason> {
        let Some(grace) = timing.process_grace else { return Vec::new() };
        let mut reasons = Vec::new();
        for (check, had_owner) in [(Check::LeftoverProcess, true), (Check::StrayProcess, false)] {
            let mut overdue = Vec::new();
            for (&pid, process) in &self.processes {
                if let Some(since) = process.orphaned
                    && process.owner.is_some() == had_owner
                    && now.since(since.at) >= grace
                {
                    overdue.push((pid, since, &process.owner));
                }
            }
            if let Some(&(_, since, owner)) = overdue.iter().min_by_key(|(_, since, _)| since.at) {
                let pids = overdue.iter().map(|(pid, ..)| *pid).collect();
                reasons.push(Reason {
                    cause: Cause::Processes { pids, left_by: owner.clone() },
                    impact: policy.impact_of(check),
                    since,
                    end_condition: EndCondition::Described(
                        "ends when the processes do; the agent kills none",
                    ),
                });
            }
        }
        reasons
    }
}
