//! The node's drivers and the chips that they have shown. Each driver has its own probe, and a
//! failure of one affects only its own chips.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use npu_agent_model::{
    BackendKind, Discovery, DriverState, InventoryChange, Moment, Timestamp, die_id,
};
use npu_hal::{Device, DeviceId};

pub struct Inventory {
    devices: BTreeMap<DeviceId, Arc<Device>>,
    /// When each slot was first described, since the agent started.
    described: BTreeMap<DeviceId, Timestamp>,
    /// The slots that an operator has released although their die ids are unknown.
    trusted: BTreeSet<DeviceId>,
    /// The slots whose chip has been found in another slot, and whose new one is not known yet.
    vacated: BTreeSet<DeviceId>,
    /// Some stored chip had a die id.
    had_chips: bool,
    drivers: BTreeMap<BackendKind, DriverStatus>,
    /// When the wait for the chips' first answers began, less any time in which the agent did not run.
    first_wait_since: Moment,
}

#[derive(Default)]
pub struct DriverStatus {
    pub state: DriverState,
    pub discovery: Discovery,
    /// How the host has changed since the driver was opened.
    pub outdated: Option<String>,
    /// Its chips are published, because all have answered since the agent started or the time is up.
    pub announced: bool,
}

impl DriverStatus {
    /// To the outputs, a driver is being opened until its chips are announced.
    pub fn shown_state(&self) -> DriverState {
        match self.state {
            DriverState::Open if !self.announced => DriverState::Opening,
            _ => self.state.clone(),
        }
    }
}

/// The order in which chips are shown.
pub fn display_order(device: &Device) -> impl Ord {
    (device.backend, &device.resource, device.physical)
}

/// Whether two descriptions with different ids are of one chip.
fn is_renamed(old: &Device, new: &Device) -> bool {
    let addresses = old.identity.pci_address.as_ref().zip(new.identity.pci_address.as_ref());
    old.id != new.id
        && old.backend == new.backend
        && old.physical == new.physical
        && addresses.is_none_or(|(old, new)| old == new)
}

impl Inventory {
    pub fn new(
        drivers: &[BackendKind],
        stored: impl Iterator<Item = Arc<Device>>,
        now: Moment,
    ) -> Self {
        let devices: BTreeMap<_, _> = stored.map(|device| (device.id.clone(), device)).collect();
        Self {
            had_chips: devices.values().any(|device| die_id(device).is_some()),
            devices,
            described: BTreeMap::new(),
            trusted: BTreeSet::new(),
            vacated: BTreeSet::new(),
            drivers: drivers.iter().map(|driver| (*driver, DriverStatus::default())).collect(),
            first_wait_since: now,
        }
    }

    pub fn devices(&self) -> &BTreeMap<DeviceId, Arc<Device>> {
        &self.devices
    }

    pub fn die_id(&self, slot: &DeviceId) -> Option<&str> {
        die_id(self.devices.get(slot)?)
    }

    pub fn slots_with<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a DeviceId> {
        self.devices
            .values()
            .filter(move |device| die_id(device) == Some(id))
            .map(|device| &device.id)
    }

    pub fn is_described(&self, slot: &DeviceId) -> bool {
        self.described.contains_key(slot)
    }

    /// Since when the driver has shown a chip in this slot without a die id, if it does.
    pub fn unidentified_since(&self, slot: &DeviceId) -> Option<Timestamp> {
        let is_unknown = self.die_id(slot).is_none() && !self.trusted.contains(slot);
        self.described.get(slot).copied().filter(|_| is_unknown)
    }

    pub fn trust(&mut self, slot: &DeviceId) {
        if self.unidentified_since(slot).is_some() {
            self.trusted.insert(slot.clone());
        }
    }

    pub fn is_vacated(&self, slot: &DeviceId) -> bool {
        self.vacated.contains(slot)
    }

    pub fn had_chips(&self) -> bool {
        self.had_chips
    }

    pub fn drivers(&self) -> &BTreeMap<BackendKind, DriverStatus> {
        &self.drivers
    }

    pub fn driver_mut(&mut self, driver: BackendKind) -> &mut DriverStatus {
        self.drivers.entry(driver).or_default()
    }

    pub fn driver_is(&self, driver: BackendKind, state: DriverState) -> bool {
        self.drivers.get(&driver).is_some_and(|status| status.shown_state() == state)
    }

    pub fn is_announced(&self, driver: BackendKind) -> bool {
        self.drivers.get(&driver).is_none_or(|status| status.announced)
    }

    /// The first driver that the host has devices for.
    pub fn primary(&self) -> Option<BackendKind> {
        let present = self.drivers.iter().find(|(_, status)| status.state != DriverState::Absent);
        present.map(|(driver, _)| *driver)
    }

    /// How many cards or chips the host has that are not among the known chips.
    pub fn unaccounted(&self, driver: BackendKind) -> usize {
        let Some(DriverStatus { discovery, .. }) = self.drivers.get(&driver) else { return 0 };
        let forgotten =
            discovery.unlisted.iter().filter(|device| !self.devices.contains_key(&device.id));
        discovery.unnamed() + discovery.unidentified + forgotten.count()
    }

    pub fn first_wait_since(&self) -> Moment {
        self.first_wait_since
    }

    pub fn restart_first_wait(&mut self, now: Moment) {
        self.first_wait_since = now;
    }

    pub fn discount_stall(&mut self, stall: Duration) {
        self.first_wait_since = self.first_wait_since + stall;
    }

    /// Moves a known chip to the id that `device` gives it, if that is another.
    pub fn rename_to(&mut self, device: &Device) -> Vec<InventoryChange> {
        let mut changes = Vec::new();
        let mut renamed: Vec<_> =
            self.devices.extract_if(.., |_, old| is_renamed(old, device)).collect();
        if let Some((from, old)) = renamed.pop() {
            let mut moved = Arc::unwrap_or_clone(old);
            moved.id = device.id.clone();
            self.devices.insert(device.id.clone(), Arc::new(moved));
            changes.push(InventoryChange::Renamed { from, to: device.id.clone() });
        }
        changes.extend(renamed.into_iter().map(|(id, _)| InventoryChange::Removed(id)));
        changes
    }

    pub fn describe(&mut self, mut device: Device, now: Timestamp) -> InventoryChange {
        self.described.entry(device.id.clone()).or_insert(now);
        if die_id(&device).is_some() {
            self.vacated.remove(&device.id);
            self.trusted.remove(&device.id);
        }
        let Some(old) = self.devices.get(&device.id) else {
            return InventoryChange::Added(self.insert(device));
        };
        match (die_id(old), die_id(&device)) {
            (Some(before), Some(after)) if before != after => {
                return InventoryChange::Replaced(self.insert(device));
            }
            (Some(_), None) => device.identity.uuid = None,
            _ => {}
        }
        // A new probe reads these only later.
        let (old, new) = (&old.identity, &mut device.identity);
        new.uuid = new.uuid.take().or_else(|| old.uuid.clone());
        new.serial_number = new.serial_number.take().or_else(|| old.serial_number.clone());
        new.product = new.product.take().or_else(|| old.product.clone());
        InventoryChange::Updated(self.insert(device))
    }

    /// Forgets which chip is in a slot.
    pub fn vacate(&mut self, slot: &DeviceId) -> Option<InventoryChange> {
        let mut device = Device::clone(self.devices.get(slot)?);
        device.identity.uuid = None;
        device.identity.serial_number = None;
        self.vacated.insert(slot.clone());
        Some(InventoryChange::Replaced(self.insert(device)))
    }

    /// Gives this die id to a slot whose own is unknown. `None` if there is no such slot.
    pub fn assume_die_id(&mut self, slot: &DeviceId, id: &str) -> Option<InventoryChange> {
        let unidentified = self.devices.get(slot).filter(|device| die_id(device).is_none())?;
        let mut device = Device::clone(unidentified);
        device.identity.uuid = Some(id.to_owned());
        Some(InventoryChange::Updated(self.insert(device)))
    }

    fn insert(&mut self, device: Device) -> Arc<Device> {
        let device = Arc::new(device);
        self.devices.insert(device.id.clone(), device.clone());
        device
    }

    pub fn discovered(&mut self, discovery: &Discovery) -> Vec<InventoryChange> {
        let status = self.drivers.entry(discovery.driver).or_default();
        // A chip that was unlisted before is known already, or an operator has had it forgotten.
        let earlier = &status.discovery.unlisted;
        let newly_unlisted =
            discovery.unlisted.iter().filter(|new| earlier.iter().all(|old| old.id != new.id));
        let mut new_devices = Vec::new();
        for device in discovery.sketches.iter().chain(newly_unlisted) {
            if !self.devices.contains_key(&device.id) {
                new_devices.push(device.clone());
            }
        }
        status.state = DriverState::Open;
        status.discovery = discovery.clone();
        status.outdated = None;
        new_devices.into_iter().map(|device| InventoryChange::Added(self.insert(device))).collect()
    }

    pub fn forget(&mut self, id: &DeviceId) -> InventoryChange {
        self.devices.remove(id);
        self.described.remove(id);
        InventoryChange::Removed(id.clone())
    }
}
