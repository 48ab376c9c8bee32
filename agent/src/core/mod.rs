//! Decides which chips are fit for work. It does no I/O and reads no clock.

mod catalogue;
mod chip;
mod contact;
mod faults;
mod level;
mod observation;
pub mod placement;
mod reason;
mod snapshot;
#[cfg(test)]
mod tests;
mod time;

use std::collections::BTreeMap;

use catalogue::Catalogue;
use chip::Chip;
pub use level::Level;
use npu_hal::{Device, DeviceId};
pub use observation::{Holder, Input, Observation, Roster};
pub use reason::{Cause, Impact, Reason, WayOut};
pub use snapshot::{Answer, ChipView, DriverState, Snapshot, Trouble};
pub use time::{Moment, Stamp, Timing};

pub struct Core {
    timing: Timing,
    table: Catalogue,
    chips: BTreeMap<DeviceId, Chip>,
    driver: DriverState,
    roster: Roster,
    outdated: Option<String>,
    no_attribution: Option<String>,
}

impl Core {
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            table: Catalogue::built_in(),
            chips: BTreeMap::new(),
            driver: DriverState::Opening,
            roster: Roster::default(),
            outdated: None,
            no_attribution: Some("kubelet has not been asked yet".to_owned()),
        }
    }

    pub fn handle(&mut self, input: Input, now: Stamp) {
        match input {
            Input::Driver(observation) => self.observe(observation, now),
            Input::Holders(listed) => {
                self.no_attribution = listed.as_ref().err().cloned();
                let mut by_chip = BTreeMap::<_, Vec<_>>::new();
                for (id, holder) in listed.unwrap_or_default() {
                    by_chip.entry(id).or_default().push(holder);
                }
                for (id, chip) in &mut self.chips {
                    chip.held_by(by_chip.remove(id).unwrap_or_default());
                }
            }
        }
    }

    fn observe(&mut self, observation: Observation, now: Stamp) {
        match observation {
            Observation::Described(device) => self.know(*device, now),
            Observation::Roster(roster) => self.take_roster(roster, now),
            Observation::Health(id, health) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.checked(health, &self.table, &self.timing, now);
                }
            }
            Observation::Event(id, event) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.faults.event(event, &self.table, now);
                }
            }
            Observation::Sample(id, _, sample) => {
                if let Some(chip) = self.chips.get_mut(&id) {
                    chip.sampled(&sample, now.at);
                }
            }
            Observation::Outdated(change) => self.outdated = Some(change),
            Observation::Unavailable(why) => self.driver = DriverState::Unavailable(why),
        }
    }

    fn know(&mut self, device: Device, now: Stamp) {
        match self.chips.get_mut(&device.id) {
            Some(chip) => chip.redescribe(device),
            None => drop(self.chips.insert(device.id.clone(), Chip::new(device, now))),
        }
    }

    fn take_roster(&mut self, roster: Roster, now: Stamp) {
        for sketch in &roster.sketches {
            self.chips.entry(sketch.id.clone()).or_insert_with(|| Chip::new(sketch.clone(), now));
        }
        for (id, chip) in &mut self.chips {
            if !roster.described.contains(id) && !roster.awaits(id) {
                chip.contact.unlisted(now);
            }
        }
        (self.driver, self.roster, self.outdated) = (DriverState::Open, roster, None);
    }

    /// Applies all that is due by `now`. Also says when more will be, if no input comes first.
    pub fn advance(&mut self, now: Stamp) -> (Snapshot, Option<Moment>) {
        let timing = &self.timing;
        let mut chips = Vec::with_capacity(self.chips.len());
        let mut deadlines = Vec::new();
        for chip in self.chips.values_mut() {
            chip.contact.advance(timing, now);
            chip.faults.expire(timing.recovery_delay, now.at);
            let view = chip.view(&self.table, timing);
            deadlines.extend(chip.contact.silent_at(timing));
            deadlines.push(chip.readings_stop_at(timing));
            deadlines.extend(view.reasons.iter().filter_map(|reason| match reason.way_out {
                WayOut::Settles(at) => Some(at),
                _ => None,
            }));
            chips.push(view);
        }
        chips.sort_by(|a, b| {
            (&a.device.resource, a.device.physical).cmp(&(&b.device.resource, b.device.physical))
        });
        let snapshot = Snapshot {
            driver: self.driver.clone(),
            driver_version: self.roster.listing.driver_version.clone(),
            no_events: self.roster.no_events.clone(),
            trouble: self.trouble(now.at),
            no_attribution: self.no_attribution.clone(),
            chips,
        };
        (snapshot, deadlines.into_iter().filter(|at| *at > now.at).min())
    }

    fn trouble(&self, now: Moment) -> Option<Trouble> {
        let chips = || self.chips.values();
        let unread = |chip: &Chip| now >= chip.readings_stop_at(&self.timing);
        let incomplete = self.roster.listing.pending + self.roster.unidentified;
        Some(match &self.outdated {
            _ if self.driver != DriverState::Open => return None,
            Some(change) => Trouble::Outdated(change.clone()),
            None if self.chips.is_empty() && incomplete > 0 => Trouble::Incomplete(incomplete),
            None if self.chips.is_empty() => Trouble::NoChips,
            None if chips().all(|chip| chip.contact.is_silent()) => Trouble::DriverSilent,
            None if chips().all(unread) => Trouble::NoReadings,
            None if incomplete > 0 => Trouble::Incomplete(incomplete),
            None if chips().any(|it| it.contact.unreachable() || unread(it)) => {
                Trouble::ChipUnreachable
            }
            None => return None,
        })
    }
}
