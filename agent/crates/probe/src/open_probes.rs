//! The probes that serve one driver's chips.
//!
//! A library lists only the chips that were ready when it was initialised. So a successor cannot
//! address a chip that has been lost, nor on some boards its healthy sibling, and only an older
//! probe can watch and reset them. That one is retained, for those chips alone.

use std::collections::BTreeSet;

use npu_hal::DeviceId;

use super::child::POLLS_PER_SURVEY;
use super::orders::Order;
use super::process::{Probe, next_of};
use npu_agent_model::{Observation, Discovery};
use npu_agent_engine::NodeReader;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Serving,
    Retained,
}

#[derive(Default)]
pub struct OpenProbes {
    pub serving: Option<Probe>,
    retained: Option<Probe>,
    /// The chips that the retained probe serves.
    left_out: BTreeSet<DeviceId>,
}

fn addressable(probe: &Probe) -> impl Iterator<Item = &DeviceId> {
    probe.roster.iter().flat_map(Discovery::addressable)
}

impl OpenProbes {
    pub fn left_out(&self) -> &BTreeSet<DeviceId> {
        &self.left_out
    }

    /// `None` once the probe has ended. Safe to cancel.
    pub async fn next(&mut self) -> (Role, Option<Observation>) {
        tokio::select! {
            observation = next_of(&mut self.serving) => (Role::Serving, observation),
            observation = next_of(&mut self.retained) => (Role::Retained, observation),
        }
    }

    /// Whether the agent should hear this from the probe in that role.
    pub fn concerns(&self, role: Role, observation: &Observation) -> bool {
        role == Role::Serving
            || matches!(observation, Observation::Reset(_))
            || observation.chip().is_some_and(|id| self.left_out.contains(id))
    }

    /// The probe to which an order for these chips goes.
    pub fn responsible_for(&mut self, chips: &[DeviceId]) -> Option<&mut Probe> {
        match chips.iter().any(|id| self.left_out.contains(id)) {
            true => self.retained.as_mut(),
            false => self.serving.as_mut(),
        }
    }

    pub fn resetting(&self) -> Option<Role> {
        let roles = [(Role::Serving, &self.serving), (Role::Retained, &self.retained)];
        let busy =
            roles.into_iter().find(|(_, probe)| probe.as_ref().is_some_and(|it| it.resetting));
        busy.map(|(role, _)| role)
    }

    pub fn take(&mut self, role: Role) -> Option<Probe> {
        match role {
            Role::Serving => self.serving.take(),
            Role::Retained => {
                self.left_out.clear();
                self.retained.take()
            }
        }
    }

    /// Lets a successor serve. Of the earlier probes, the one that can address the most of the chips
    /// that it lacks is retained. Returns those that are no longer needed.
    pub async fn promote(&mut self, mut successor: Probe, reader: &NodeReader) -> Vec<Probe> {
        // A probe that has died is noticed when it is next read.
        let _ = successor.order(&Order::TakeOver).await;
        let listed: BTreeSet<_> = addressable(&successor).cloned().collect();
        let (snapshot, timing) = (reader.current(), &reader.timing);
        let resettable =
            |id: &DeviceId| snapshot.chip(id).is_some_and(|it| it.device.reset.is_some());
        let frozen_after = timing.poll_interval * POLLS_PER_SURVEY + timing.answer_timeout;
        let lacking = |probe: &Probe| -> BTreeSet<DeviceId> {
            if probe.last_heard.elapsed() > frozen_after {
                return BTreeSet::new();
            }
            addressable(probe)
                .filter(|id| !listed.contains(id) && resettable(id))
                .cloned()
                .collect()
        };
        let earlier = [self.serving.replace(successor), self.take(Role::Retained)];
        let mut earlier: Vec<Probe> = earlier.into_iter().flatten().collect();
        // The sort is stable, so on a tie the older one stays.
        earlier.sort_by_key(|probe| lacking(probe).len());
        if let Some(mut best) = earlier.pop_if(|probe| !lacking(probe).is_empty()) {
            self.left_out = lacking(&best);
            let _ = best.order(&Order::ServeOnly(self.left_out.clone())).await;
            self.retained = Some(best);
        }
        earlier
    }

    /// Follows a change of either probe's roster. Returns the retained one if it is no longer needed.
    pub async fn review(&mut self) -> Option<Probe> {
        let (serving, retained) = (self.serving.as_ref(), self.retained.as_mut()?);
        let listed =
            |id: &DeviceId| serving.is_some_and(|probe| addressable(probe).any(|own| own == id));
        let still = addressable(retained).filter(|id| self.left_out.contains(id) && !listed(id));
        let still: BTreeSet<_> = still.cloned().collect();
        if still.is_empty() {
            return self.take(Role::Retained);
        }
        if still != self.left_out {
            let _ = retained.order(&Order::ServeOnly(still.clone())).await;
            self.left_out = still;
        }
        None
    }

    /// The serving probe's, with the chips of the retained one.
    pub fn roster(&self) -> Option<Discovery> {
        let mut roster = self.serving.as_ref()?.roster.clone()?;
        roster.described.extend(self.left_out.iter().cloned());
        roster.unlisted.retain(|device| !self.left_out.contains(&device.id));
        roster.listing.pending = roster.listing.pending.saturating_sub(self.left_out.len());
        Some(roster)
    }
}
