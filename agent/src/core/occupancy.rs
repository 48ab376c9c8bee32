//! Who is using a chip: by kubelet's account, and by the driver's.

use std::collections::BTreeMap;

use npu_hal::{Group, Process};
use serde::{Deserialize, Serialize};

use super::policy::Check;
use super::{Cause, Holder, Moment, Policy, Reason, Stamp, Timing, WayOut};

/// An allocation that kubelet never lists is an init container's. It counts as work for this many
/// idle periods, which covers a slow image pull; after that its processes show it.
const IDLE_PERIODS_PER_ALLOCATION: u32 = 10;
/// Listings of pods and of processes each lag by up to 5 polls.
const POLLS_TO_MATCH: u32 = 15;

/// Worst last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    Idle,
    Unknown(String),
    Busy(String),
}

#[derive(Default)]
pub struct Occupancy {
    /// Oldest first. Kubelets before 1.34 list finished pods too, so only the last one counts.
    holders: Vec<Holder>,
    /// `holders` when there last were any. A listing has no order, so after a break in listings
    /// only this tells a finished pod from its successor.
    succession: Vec<Holder>,
    listed: Option<Moment>,
    /// The last Allocate that no listing has accounted for.
    pub allocated: Option<Moment>,
    processes: BTreeMap<u32, Tracked>,
    sampled: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Tracked {
    first_seen: Moment,
    owner: Option<Holder>,
    orphaned: Option<Stamp>,
}

/// The part that neither kubelet nor the driver could tell a restarted agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Leftovers {
    allocated: Option<Moment>,
    orphans: BTreeMap<u32, Tracked>,
    succession: Vec<Holder>,
}

impl Occupancy {
    pub fn recall(Leftovers { allocated, orphans, succession }: Leftovers) -> Self {
        Self { allocated, processes: orphans, succession, ..Self::default() }
    }

    pub fn remember(&self) -> Leftovers {
        let orphans = self.processes.iter().filter(|(_, it)| it.orphaned.is_some());
        Leftovers {
            allocated: self.allocated,
            succession: self.succession.clone(),
            orphans: orphans.map(|(pid, it)| (*pid, it.clone())).collect(),
        }
    }

    pub fn holder(&self) -> Option<&Holder> {
        self.holders.last()
    }

    /// `None` if kubelet cannot say.
    pub fn held_by(&mut self, listed: Option<Vec<Holder>>, now: Moment) {
        let was_known =
            std::mem::replace(&mut self.listed, listed.is_some().then_some(now)).is_some();
        let mut listed = listed.unwrap_or_default();
        listed.sort_by_key(|it| {
            self.succession.iter().position(|known| known == it).unwrap_or(usize::MAX)
        });
        self.holders.retain(|known| listed.contains(known));
        for holder in listed {
            if !self.holders.contains(&holder) {
                self.holders.push(holder);
                self.allocated = self.allocated.filter(|_| !was_known);
            }
        }
        if !self.holders.is_empty() {
            self.succession.clone_from(&self.holders);
        }
    }

    /// `None` if the driver cannot say.
    pub fn running(&mut self, processes: Option<&[Process]>, now: Moment) {
        self.sampled = processes.map(|_| now);
        let Some(processes) = processes else { return };
        let mut before = std::mem::take(&mut self.processes);
        for process in processes {
            let new = Tracked { first_seen: now, owner: None, orphaned: None };
            self.processes.insert(process.pid, before.remove(&process.pid).unwrap_or(new));
        }
    }

    fn pods_known(&self, timing: &Timing, now: Moment) -> bool {
        self.listed.is_some_and(|at| now.since(at) <= timing.max_age(Group::Processes))
    }

    fn processes_known(&self, timing: &Timing, now: Moment) -> bool {
        self.sampled.is_some_and(|at| now.since(at) <= timing.max_age(Group::Processes))
    }

    pub fn advance(&mut self, timing: &Timing, now: Stamp) {
        self.allocated
            .take_if(|at| now.at.since(*at) > timing.reset_idle * IDLE_PERIODS_PER_ALLOCATION);
        let known = self.pods_known(timing, now.at) && self.processes_known(timing, now.at);
        let holder = self.holders.last();
        for process in self.processes.values_mut() {
            if !known {
                // Whose it is can be settled only once both lists are current.
                if process.owner.is_none() && process.orphaned.is_none() {
                    process.first_seen = now.at;
                }
                continue;
            }
            if holder.is_some()
                && now.at.since(process.first_seen) <= timing.poll_interval * POLLS_TO_MATCH
            {
                process.owner = holder.cloned();
            }
            let at_home = holder.is_some() && process.owner.as_ref() == holder;
            // It may be an init container's.
            let in_doubt = self.allocated.is_some_and(|at| at <= process.first_seen)
                && process.owner.is_none();
            process.orphaned = process.orphaned.or(Some(now)).filter(|_| !at_home && !in_doubt);
        }
    }

    pub fn usage(&self, timing: &Timing, now: Moment) -> Usage {
        match (self.holder(), self.processes.keys().next()) {
            (Some(pod), _) => Usage::Busy(format!("is held by pod {pod}")),
            _ if self.allocated.is_some() => Usage::Busy("was allocated lately".to_owned()),
            _ if !self.processes_known(timing, now) => {
                Usage::Unknown("has no current list of processes".to_owned())
            }
            (_, Some(pid)) => Usage::Busy(format!("runs process {pid}")),
            _ if !self.pods_known(timing, now) => {
                Usage::Unknown("has no current list of pods".to_owned())
            }
            _ => Usage::Idle,
        }
    }

    pub fn reasons(
        &self,
        policy: &Policy,
        timing: &Timing,
        now: Moment,
    ) -> impl Iterator<Item = Reason> {
        [(Check::LeftoverProcess, true), (Check::StrayProcess, false)].into_iter().filter_map(
            move |(check, owned)| {
                let overdue = |it: &Tracked| {
                    it.orphaned.is_some_and(|since| now.since(since.at) >= timing.process_grace)
                };
                let found: Vec<_> = self
                    .processes
                    .iter()
                    .filter(|(_, it)| it.owner.is_some() == owned && overdue(it))
                    .collect();
                let (_, first) =
                    found.iter().min_by_key(|(_, it)| it.orphaned.map(|since| since.at))?;
                Some(Reason {
                    cause: Cause::Processes {
                        pids: found.iter().map(|(pid, _)| **pid).collect(),
                        left_by: first.owner.clone(),
                    },
                    impact: policy.impact_of(check),
                    since: first.orphaned?,
                    way_out: WayOut::Described("ends when the processes do; the agent kills none"),
                })
            },
        )
    }
}
