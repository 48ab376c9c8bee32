//! Who is using a chip: by kubelet's account, and by the driver's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use npu_hal::{Group, Process};
use serde::{Deserialize, Serialize};

use super::policy::Check;
use super::{Cause, ContainerRef, Moment, Policy, Reason, Timestamp, Timing, EndCondition};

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

/// What a container has of a chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UseKind {
    Whole,
    Share(u32),
    /// A static one, by number.
    Partition(u32),
    /// Whatever a lease says, such as the partition of this number.
    Leased(Option<u32>),
    /// The chip, perhaps through a claim that other containers have too.
    Joint,
}

impl UseKind {
    pub fn is_static(self, partition: u32) -> bool {
        self == Self::Partition(partition)
    }
}

/// What the ledger knows of a chip's users, and kubelet's listing does not show.
pub struct UsageContext {
    /// Several pods can have it at once.
    pub divided: bool,
    /// Some lease has no listed container, so an init container may be using it.
    pub unlisted: bool,
    /// Who has it under another mode.
    pub stranded: Option<String>,
}

#[derive(Default)]
pub struct ChipUsage {
    /// Kubelets before 1.34 list finished pods too, so only the last to take a seat has it.
    seats: Vec<(ContainerRef, UseKind)>,
    /// Those that have a seat, oldest first.
    holders: Arc<[ContainerRef]>,
    /// All that were listed when there last were any, oldest first. A listing has no order, so
    /// only this tells a finished pod from its successor.
    succession: Vec<ContainerRef>,
    listed: Option<Moment>,
    /// The last Allocate that no listing has accounted for.
    pub allocated: Option<Moment>,
    processes: BTreeMap<u32, Tracked>,
    sampled: Option<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tracked {
    first_seen: Moment,
    owner: Option<ContainerRef>,
    /// All that held the chip when it appeared. It may be any one's, so it passes from one to the next.
    #[serde(skip)]
    candidates: Arc<[ContainerRef]>,
    orphaned: Option<Timestamp>,
}

/// The part that neither kubelet nor the driver could tell a restarted agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Leftovers {
    allocated: Option<Moment>,
    orphans: BTreeMap<u32, Tracked>,
    succession: Vec<ContainerRef>,
}

impl ChipUsage {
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

    pub fn holders(&self) -> &Arc<[ContainerRef]> {
        &self.holders
    }

    pub fn seats(&self) -> &[(ContainerRef, UseKind)] {
        &self.seats
    }

    pub fn holders_of(&self, partition: u32) -> Vec<ContainerRef> {
        let on = |seat: UseKind| seat.is_static(partition) || seat == UseKind::Leased(Some(partition));
        self.seats.iter().filter(|(_, seat)| on(*seat)).map(|(it, _)| it.clone()).collect()
    }

    pub fn has_several_pods(&self) -> bool {
        self.holders.windows(2).any(|pair| pair[0].pod_name() != pair[1].pod_name())
    }

    /// `None` if kubelet cannot say.
    pub fn held_by(&mut self, listed: Option<Vec<(ContainerRef, UseKind)>>, now: Moment) {
        let was_known =
            std::mem::replace(&mut self.listed, listed.is_some().then_some(now)).is_some();
        let mut seats = listed.unwrap_or_default();
        // Newcomers are ranked after all that are known, in the order of the listing.
        let mut ranks: BTreeMap<_, _> = self.succession.iter().cloned().zip(0..).collect();
        let known = if self.holders.is_empty() { 0 } else { ranks.len() };
        for (holder, _) in &seats {
            let next = ranks.len();
            let rank = *ranks.entry(holder.clone()).or_insert(next);
            self.allocated.take_if(|_| was_known && rank >= known);
        }
        seats.sort_by_key(|(holder, seat)| (ranks[holder], *seat));
        seats.dedup();
        let distinct = |seats: &[(ContainerRef, UseKind)]| {
            Vec::from_iter(seats.chunk_by(|a, b| a.0 == b.0).map(|run| run[0].0.clone()))
        };
        if !seats.is_empty() {
            self.succession = distinct(&seats);
        }
        let mut taken = BTreeSet::new();
        seats.reverse();
        seats.retain(|(_, it)| matches!(it, UseKind::Leased(_) | UseKind::Joint) || taken.insert(*it));
        seats.reverse();
        (self.holders, self.seats) = (distinct(&seats).into(), seats);
    }

    /// `None` if the driver cannot say.
    pub fn running(&mut self, processes: Option<&[Process]>, now: Moment) {
        self.sampled = processes.map(|_| now);
        let Some(processes) = processes else { return };
        let mut before = std::mem::take(&mut self.processes);
        for process in processes {
            let new = Tracked { first_seen: now, ..Tracked::default() };
            self.processes.insert(process.pid, before.remove(&process.pid).unwrap_or(new));
        }
    }

    fn pods_known(&self, timing: &Timing, now: Moment) -> bool {
        self.listed.is_some_and(|at| now.since(at) <= timing.max_age(Group::Processes))
    }

    fn processes_known(&self, timing: &Timing, now: Moment) -> bool {
        self.sampled.is_some_and(|at| now.since(at) <= timing.max_age(Group::Processes))
    }

    pub fn advance(&mut self, tenancy: &UsageContext, timing: &Timing, now: Timestamp) {
        self.allocated
            .take_if(|at| now.at.since(*at) > timing.reset_idle * IDLE_PERIODS_PER_ALLOCATION);
        let known = self.pods_known(timing, now.at) && self.processes_known(timing, now.at);
        let holders = &self.holders;
        for process in self.processes.values_mut() {
            if !known {
                // Whose it is can be settled only once both lists are current.
                if process.owner.is_none() && process.orphaned.is_none() {
                    process.first_seen = now.at;
                }
                continue;
            }
            if !holders.is_empty()
                && now.at.since(process.first_seen) <= timing.poll_interval * POLLS_TO_MATCH
            {
                process.candidates = holders.clone();
            }
            let mut owners = process.owner.iter().chain(&*process.candidates);
            let owner = owners.find(|it| holders.contains(it)).cloned();
            let at_home = owner.is_some();
            process.owner = owner.or(process.owner.take());
            // It may be an init container's.
            let in_doubt = (self.allocated.is_some_and(|at| at <= process.first_seen)
                || tenancy.unlisted)
                && (process.owner.is_none() || tenancy.divided);
            process.orphaned = process.orphaned.or(Some(now)).filter(|_| !at_home && !in_doubt);
        }
    }

    pub fn usage(&self, timing: &Timing, now: Moment) -> Usage {
        match (self.holders.last(), self.processes.keys().next()) {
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
                    let waiting = it.orphaned.zip(timing.process_grace);
                    waiting.is_some_and(|(since, grace)| now.since(since.at) >= grace)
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
                    end_condition: EndCondition::Described("ends when the processes do; the agent kills none"),
                })
            },
        )
    }
}
