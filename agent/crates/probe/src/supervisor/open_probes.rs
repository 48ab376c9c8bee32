//! The probes that serve one driver's chips.
//!
//! The driver's library lists only the chips that were ready when it was initialised. So a new
//! probe cannot address a chip that has been lost, nor on some boards its healthy sibling. Only an
//! older probe can watch and reset those chips, so one is retained for them alone.

use std::collections::BTreeSet;

use npu_agent_engine::NodeReader;
use npu_agent_model::{Discovery, Observation};
use npu_hal::DeviceId;

use super::process::{Probe, next_observation};
use crate::protocol::DriverCommand;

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
    retained_chips: BTreeSet<DeviceId>,
}

fn addressable(probe: &Probe) -> impl Iterator<Item = &DeviceId> {
    probe.discovery.iter().flat_map(Discovery::addressable)
}

impl OpenProbes {
    pub fn retained_chips(&self) -> &BTreeSet<DeviceId> {
        &self.retained_chips
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Probe> {
        self.serving.iter_mut().chain(&mut self.retained)
    }

    /// The next observation of either probe, or `None` if that probe has ended. Safe to cancel.
    pub async fn next(&mut self) -> (Role, Option<Observation>) {
        tokio::select! {
            observation = next_observation(&mut self.serving) => (Role::Serving, observation),
            observation = next_observation(&mut self.retained) => (Role::Retained, observation),
        }
    }

    /// Whether the core should get this observation from the probe in that role.
    pub fn should_forward(&self, role: Role, observation: &Observation) -> bool {
        role == Role::Serving
            || matches!(observation, Observation::Reset(_))
            || observation.chip().is_some_and(|id| self.retained_chips.contains(id))
    }

    /// The probe to which a command for these chips goes.
    pub fn responsible_for(&mut self, chips: &[DeviceId]) -> Option<&mut Probe> {
        if chips.iter().any(|id| self.retained_chips.contains(id)) {
            self.retained.as_mut()
        } else {
            self.serving.as_mut()
        }
    }

    /// The probe that has a reset in flight.
    pub fn resetting(&self) -> Option<Role> {
        if self.serving.as_ref().is_some_and(|probe| probe.resetting) {
            Some(Role::Serving)
        } else if self.retained.as_ref().is_some_and(|probe| probe.resetting) {
            Some(Role::Retained)
        } else {
            None
        }
    }

    pub fn take(&mut self, role: Role) -> Option<Probe> {
        match role {
            Role::Serving => self.serving.take(),
            Role::Retained => {
                self.retained_chips.clear();
                self.retained.take()
            }
        }
    }

    /// Makes `successor` the serving probe. If it lacks chips, the earlier probe that can address
    /// the most of them is retained. Returns the probes that are no longer needed.
    pub fn promote(&mut self, mut successor: Probe, reader: &NodeReader) -> Vec<Probe> {
        // If the probe has died, that is noticed when it is next read.
        let _ = successor.send(&DriverCommand::TakeOver);
        if self.serving.is_some() {
            successor.distrust_earlier_polls();
        }
        let successor_chips: BTreeSet<_> = addressable(&successor).cloned().collect();
        let snapshot = reader.current();
        let resettable =
            |id: &DeviceId| snapshot.chip(id).is_some_and(|chip| chip.device.reset.is_some());
        // A live probe sends something in each discovery interval.
        let frozen_after = reader.timing.intervals().discovery + reader.timing.answer_timeout;
        let extra_chips = |probe: &Probe| -> BTreeSet<DeviceId> {
            if probe.last_message.elapsed() > frozen_after {
                return BTreeSet::new();
            }
            addressable(probe)
                .filter(|id| !successor_chips.contains(id) && resettable(id))
                .cloned()
                .collect()
        };
        let earlier = [self.serving.replace(successor), self.take(Role::Retained)];
        let mut earlier: Vec<Probe> = earlier.into_iter().flatten().collect();
        // The sort is stable, so on a tie the older probe comes last and is retained.
        earlier.sort_by_key(|probe| extra_chips(probe).len());
        if let Some(mut best) = earlier.pop_if(|probe| !extra_chips(probe).is_empty()) {
            self.retained_chips = extra_chips(&best);
            let _ = best.send(&DriverCommand::ServeOnly(self.retained_chips.clone()));
            self.retained = Some(best);
        }
        earlier
    }

    /// Call this when either probe's discovery has changed. The retained probe keeps only the chips
    /// that it alone can still address. If there are none, it is removed and returned.
    pub fn update_retained(&mut self) -> Option<Probe> {
        let retained = self.retained.as_mut()?;
        let serving_chips: BTreeSet<_> = self.serving.iter().flat_map(addressable).collect();
        let remaining: BTreeSet<_> = addressable(retained)
            .filter(|id| self.retained_chips.contains(id) && !serving_chips.contains(id))
            .cloned()
            .collect();
        if remaining.is_empty() {
            return self.take(Role::Retained);
        }
        if remaining != self.retained_chips {
            let _ = retained.send(&DriverCommand::ServeOnly(remaining.clone()));
            self.retained_chips = remaining;
        }
        None
    }

    /// The serving probe's discovery, with the retained probe's chips added.
    pub fn discovery(&self) -> Option<Discovery> {
        let mut discovery = self.serving.as_ref()?.discovery.clone()?;
        discovery.described.extend(self.retained_chips.iter().cloned());
        discovery.unlisted.retain(|device| !self.retained_chips.contains(&device.id));
        discovery.listing.pending =
            discovery.listing.pending.saturating_sub(self.retained_chips.len());
        Some(discovery)
    }
}
