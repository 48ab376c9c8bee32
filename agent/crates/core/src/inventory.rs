//! The node's drivers. Each has a probe of its own, and what befalls one touches only its chips.

use npu_hal::{BackendKind, Device};

use super::chip::Chip;
use super::repair::Repair;
use super::{Core, DriverState, DriverView, Moment, Discovery, Timestamp, ReopenReason};

/// All that the agent assumes of a backend's devices, beyond what each says of itself.
pub struct BackendCapabilities {
    /// The settings that share or split chips apply. Other devices are always given whole.
    pub divisible: bool,
    /// MindCluster's formats, Volcano's handshake and the vendor's series describe them.
    pub in_mindcluster: bool,
    /// The `type` of a whole one, by which a DeviceClass selects it.
    pub claim_type: &'static str,
}

impl BackendCapabilities {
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
    roster: Discovery,
    pub outdated: Option<String>,
    pub slow_until: Option<Moment>,
    /// Its chips have answered since the agent started, or have had their time to.
    pub announced: bool,
}

impl Session {
    fn is_slow(&self, now: Moment) -> bool {
        self.slow_until.is_some_and(|until| now < until)
    }

    /// To the outputs, a driver is being opened until its chips are announced.
    fn shown_state(&self) -> DriverState {
        match self.state {
            DriverState::Open if !self.announced => DriverState::Opening,
            _ => self.state.clone(),
        }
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
        self.drivers.get(&chip.driver()).is_some_and(|it| it.shown_state() == state)
    }

    pub(super) fn any_driver_opening(&self) -> bool {
        self.drivers.values().any(|session| session.shown_state() == DriverState::Opening)
    }

    /// How many cards or chips the host has that are not among the known chips.
    pub(super) fn unaccounted(&self, driver: BackendKind) -> usize {
        let Some(Session { roster, .. }) = self.drivers.get(&driver) else { return 0 };
        let forgotten =
            roster.unlisted.iter().filter(|device| !self.chips.contains_key(&device.id));
        roster.unnamed() + roster.unidentified + forgotten.count()
    }

    /// Describing every chip can take a slow driver longer than a chip has to answer. While the
    /// first descriptions keep coming, the wait goes on.
    fn note_progress(&mut self, driver: BackendKind, now: Timestamp) {
        if self.drivers.get(&driver).is_some_and(|it| !it.announced && it.is_slow(now.at)) {
            self.started = now.at;
            let chips = self.chips.values_mut().filter(|chip| chip.driver() == driver);
            chips.for_each(|chip| chip.contact.wait_longer(now));
        }
    }

    /// Chips start unchecked. Telling kubelet or the cluster so would fail waiting pods, so a
    /// driver's chips are announced together, once all have answered or the time is up.
    pub(super) fn announce_drivers(&mut self, now: Moment) {
        for (driver, session) in self.drivers.iter_mut().filter(|(_, it)| !it.announced) {
            let mut chips = self.chips.values().filter(|chip| chip.driver() == *driver);
            let all_answered = session.state == DriverState::Open
                && session.roster.unidentified == 0
                && !chips.any(|chip| chip.contact.is_unchecked());
            session.announced = all_answered
                || now >= self.timing.answer_deadline(self.started, session.slow_until);
        }
    }

    pub(super) fn leading_driver(&self) -> Option<BackendKind> {
        let present = self.drivers.iter().find(|(_, it)| it.state != DriverState::Absent);
        present.map(|(driver, _)| *driver)
    }

    pub(super) fn know(&mut self, device: Device, now: Timestamp) {
        self.note_progress(device.backend, now);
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

    pub(super) fn take_roster(&mut self, roster: Discovery, now: Timestamp) {
        let session = self.drivers.entry(roster.driver).or_default();
        // One that was unlisted before is known already, or an operator has had it forgotten.
        let is_new = |device: &&Device| session.roster.unlisted.iter().all(|it| it.id != device.id);
        for sketch in roster.sketches.iter().chain(roster.unlisted.iter().filter(is_new)) {
            self.chips.entry(sketch.id.clone()).or_insert_with(|| Chip::new(sketch.clone(), now));
        }
        for (id, chip) in self.chips.iter_mut().filter(|(_, it)| it.driver() == roster.driver) {
            if !roster.described.contains(id) && !roster.awaits(id) {
                chip.contact.unlisted(now);
            }
        }
        (session.state, session.roster, session.outdated) = (DriverState::Open, roster, None);
    }

    pub(super) fn driver_view(&self, driver: BackendKind, now: Moment) -> DriverView {
        let (session, chips) = (&self.drivers[&driver], || self.chips_under(driver));
        let repair = self.repair.as_ref().filter(|it| chips().any(|c| it.involves(&c.device.id)));
        let unbooted = chips().any(|chip| chip.contact.doubts.unbooted.is_some());
        let mid_reset = repair.is_some_and(Repair::in_mid_reset);
        let (state, slow) = (session.shown_state(), session.is_slow(now));
        // A slow driver's readings wait on purpose, and a successor would only add to its load.
        let unread = |chip: &Chip| !slow && chip.readings_stopped(&self.timing, now);
        let (incomplete, empty) = (self.unaccounted(driver), chips().next().is_none());
        let off_bus = chips().filter(|chip| chip.contact.doubts.off_bus.is_some());
        let trouble = match &session.outdated {
            _ if state != DriverState::Open || mid_reset => None,
            _ if repair.is_some_and(Repair::awaits_boot) => Some(ReopenReason::AfterReset),
            Some(change) => Some(ReopenReason::Outdated(change.clone())),
            None if empty && incomplete > 0 => Some(ReopenReason::Incomplete(incomplete)),
            None if empty => Some(ReopenReason::NoChips),
            None if chips().all(|chip| chip.contact.is_silent()) => Some(ReopenReason::DriverSilent),
            None if chips().all(unread) => Some(ReopenReason::NoReadings),
            None if incomplete > 0 => Some(ReopenReason::Incomplete(incomplete)),
            None => (unbooted || chips().any(|it| it.contact.unreachable() || unread(it)))
                .then_some(ReopenReason::ChipUnreachable),
        };
        DriverView {
            state,
            slow,
            version: session.roster.listing.driver_version.clone(),
            no_events: session.roster.no_events.clone(),
            trouble,
            mid_reset,
            reset_in_flight: repair.is_some_and(Repair::is_in_flight),
            off_bus: off_bus.map(|chip| chip.device.clone()).collect(),
            checking_boot: unbooted || repair.is_some_and(Repair::is_checking),
        }
    }
}
