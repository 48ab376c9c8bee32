//! The node's drivers. Each has a probe of its own, and what befalls one touches only its chips.

use npu_hal::{BackendKind, Device};

use super::chip::Chip;
use super::repair::Repair;
use super::{Core, DriverState, DriverView, Moment, Roster, Stamp, Trouble};

/// All that the agent assumes of a backend's devices, beyond what each says of itself.
pub struct Traits {
    /// The settings that share or split chips apply. Other devices are always given whole.
    pub divisible: bool,
    /// MindCluster's formats, Volcano's handshake and the vendor's series describe them.
    pub in_mindcluster: bool,
    /// The `type` of a whole one, by which a DeviceClass selects it.
    pub claim_type: &'static str,
}

impl Traits {
    pub fn of(backend: BackendKind) -> Self {
        match backend {
            BackendKind::Ascend => {
                Self { divisible: true, in_mindcluster: true, claim_type: "chip" }
            }
            other => Self { divisible: false, in_mindcluster: false, claim_type: other.name() },
        }
    }
}

/// What has been heard of one driver.
#[derive(Default)]
pub struct Session {
    pub state: DriverState,
    roster: Roster,
    pub outdated: Option<String>,
}

impl Session {
    fn unaccounted(&self) -> usize {
        self.roster.listing.pending + self.roster.unidentified
    }

    pub fn is_complete(&self) -> bool {
        self.state == DriverState::Open && self.unaccounted() == 0
    }
}

impl Chip {
    pub fn driver(&self) -> BackendKind {
        self.device.backend
    }
}

impl Core {
    pub(super) fn chips_under(&self, driver: BackendKind) -> impl Iterator<Item = &Chip> + Clone {
        self.chips.values().filter(move |chip| chip.driver() == driver)
    }

    pub(super) fn driver_is(&self, chip: &Chip, state: DriverState) -> bool {
        self.drivers.get(&chip.driver()).is_some_and(|it| it.state == state)
    }

    pub(super) fn leading_driver(&self) -> Option<BackendKind> {
        let present = self.drivers.iter().find(|(_, it)| it.state != DriverState::Absent);
        present.map(|(driver, _)| *driver)
    }

    pub(super) fn know(&mut self, device: Device, now: Stamp) {
        // Switching mixed insert on or off renames a chip, and its record must follow.
        let renamed = |id: &_, it: &mut Chip| {
            let [old, new] = [&*it.device, &device].map(|it| it.identity.pci_address.as_ref());
            *id != device.id
                && (it.driver(), it.device.physical) == (device.backend, device.physical)
                && old.zip(new).is_none_or(|(old, new)| old == new)
        };
        if let Some((_, chip)) = self.chips.extract_if(.., renamed).last() {
            self.chips.insert(device.id.clone(), chip);
        }
        match self.chips.get_mut(&device.id) {
            Some(chip) => chip.redescribe(device),
            None => drop(self.chips.insert(device.id.clone(), Chip::new(device, now))),
        }
    }

    pub(super) fn take_roster(&mut self, roster: Roster, now: Stamp) {
        for sketch in &roster.sketches {
            self.chips.entry(sketch.id.clone()).or_insert_with(|| Chip::new(sketch.clone(), now));
        }
        for (id, chip) in self.chips.iter_mut().filter(|(_, it)| it.driver() == roster.driver) {
            if !roster.described.contains(id) && !roster.awaits(id) {
                chip.contact.unlisted(now);
            }
        }
        let driver = roster.driver;
        self.drivers.insert(driver, Session { state: DriverState::Open, roster, outdated: None });
    }

    pub(super) fn driver_view(&self, driver: BackendKind, now: Moment) -> DriverView {
        let (session, chips) = (&self.drivers[&driver], || self.chips_under(driver));
        let repair = self.repair.as_ref().filter(|it| chips().any(|c| it.involves(&c.device.id)));
        let unbooted = chips().any(|chip| chip.contact.doubts.unbooted.is_some());
        let mid_reset = repair.is_some_and(Repair::in_mid_reset);
        let unread = |chip: &Chip| chip.readings_stopped(&self.timing, now);
        let (incomplete, empty) = (session.unaccounted(), chips().next().is_none());
        let trouble = match &session.outdated {
            _ if session.state != DriverState::Open || mid_reset => None,
            _ if repair.is_some_and(Repair::awaits_boot) => Some(Trouble::AfterReset),
            Some(change) => Some(Trouble::Outdated(change.clone())),
            None if empty && incomplete > 0 => Some(Trouble::Incomplete(incomplete)),
            None if empty => Some(Trouble::NoChips),
            None if chips().all(|chip| chip.contact.is_silent()) => Some(Trouble::DriverSilent),
            None if chips().all(unread) => Some(Trouble::NoReadings),
            None if incomplete > 0 => Some(Trouble::Incomplete(incomplete)),
            None => (unbooted || chips().any(|it| it.contact.unreachable() || unread(it)))
                .then_some(Trouble::ChipUnreachable),
        };
        DriverView {
            state: session.state.clone(),
            version: session.roster.listing.driver_version.clone(),
            no_events: session.roster.no_events.clone(),
            trouble,
            mid_reset,
            checking_boot: unbooted || repair.is_some_and(Repair::is_checking),
        }
    }
}
