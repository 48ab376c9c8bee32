//! Accelerators that have a kernel driver and no management library. [`Rule`]s say which devices
//! to offer, and sysfs says the rest. Nothing is written to the host.

mod function;
mod nodes;
mod readings;
mod rule;

use std::path::PathBuf;

use function::{DEVICES, Function};
use nodes::Nodes;
pub(crate) use readings::add_link_and_slot;
use rule::Ids;
pub use rule::{Id, ParseIdError, Rule};

use crate::{
    Access, Backend, BackendKind, CommonFault, Device, DeviceId, DeviceNode, Error, ErrorKind,
    EventSink, FaultCode, Group, Health, Host, Identity, Listing, PcieError, PhysicalId, Sample,
    Severity, Slot,
};

/// The PCI backend. It holds the devices that matched a rule when it was opened.
pub struct Pci {
    host: Host,
    rules: Vec<Rule>,
    found: Vec<Found>,
}

/// A device and what a container needs for it. If any of this changes, the backend reports itself
/// as outdated.
#[derive(PartialEq)]
struct Found {
    address: String,
    number: PhysicalId,
    ids: Ids,
    rule: usize,
    nodes: Nodes,
    mounts: Vec<PathBuf>,
}

fn survey(host: &Host, rules: &[Rule]) -> Vec<Found> {
    let look = |address: String| {
        let (number, function) = (function::number(&address)?, Function::at(host, &address)?);
        let ids = function.ids().ok()?;
        let rule = rules.iter().position(|rule| rule.matches(ids))?;
        let nodes = Nodes::find(host, &function, &rules[rule]);
        let mounts = rules[rule].mounts.iter().filter(|path| host.has(path)).cloned().collect();
        Some(Found { address, number, ids, rule, nodes, mounts })
    };
    let addresses = host.locate(DEVICES).map(|directory| function::names(&directory));
    addresses.into_iter().flatten().filter_map(look).collect()
}

impl Pci {
    /// Whether the host has a device that one of the rules matches.
    pub fn is_present(host: &Host, rules: &[Rule]) -> bool {
        !survey(host, rules).is_empty()
    }

    /// A device goes to the first rule that matches it.
    pub fn open(host: Host, rules: Vec<Rule>) -> Result<Self, Error> {
        if !host.has(DEVICES) {
            return Err(Error::new(ErrorKind::Failed, DEVICES, "the host has no such folder"));
        }
        Ok(Self { found: survey(&host, &rules), host, rules })
    }

    fn found(&self, slot: Slot) -> Result<&Found, Error> {
        let unknown = || Error::new(ErrorKind::Failed, "slot", "it is not in the listing");
        self.found.get(slot.0 as usize).ok_or_else(unknown)
    }

    fn function(&self, slot: Slot) -> Option<Function> {
        Function::at(&self.host, &self.found(slot).ok()?.address)
    }

    fn examine(&self, found: &Found, function: &Function) -> Result<Health, Error> {
        let fatal = function.errors(PcieError::Fatal)?.is_some_and(|count| count > 0);
        // An unresponsive device does not count as gone: its own job may have asked for a reset.
        let unresponsive = function.is_unresponsive();
        if function.ids()? != found.ids {
            return Ok(Health::Gone);
        }
        let rule = &self.rules[found.rule];
        let wanted = |bound: String| rule.driver.as_ref().is_none_or(|name| *name == bound);
        let driven = function.driver().is_some_and(wanted);
        // Device nodes are renumbered each time a driver binds, so the nodes described earlier may
        // now belong to another device.
        let nodes = Nodes::find(&self.host, function, rule);
        let faults = [
            (!driven, CommonFault::NoDriver),
            (driven && (nodes.incomplete || nodes != found.nodes), CommonFault::NoDeviceNode),
            (unresponsive, CommonFault::SilentOnBus),
            (fatal, CommonFault::FatalBusError),
        ];
        let codes: Vec<_> =
            faults.iter().filter(|(on, _)| *on).map(|(_, fault)| fault.code()).collect();
        let alarm = (!codes.is_empty()).then_some(Severity::Major);
        Ok(Health::Present { alarm, codes: Ok(codes) })
    }
}

impl Backend for Pci {
    fn list(&self) -> Listing {
        let slots: Vec<_> = (0..self.found.len() as u32).map(Slot).collect();
        let version = |slot: &Slot| self.function(*slot)?.text("driver/module/version");
        Listing { driver_version: slots.iter().find_map(version), slots, pending: 0 }
    }

    fn describe(&self, slot: Slot) -> Result<Device, Error> {
        let gone = || Error::new(ErrorKind::Gone, "describe", "the device has left the bus");
        let (mut device, function) = self.sketch(slot).zip(self.function(slot)).ok_or_else(gone)?;
        device.numa_node = self.host.numa_node(&self.found(slot)?.address);
        device.identity.serial_number = function.text("serial_number");
        Ok(device)
    }

    fn sketch(&self, slot: Slot) -> Option<Device> {
        let Found { address, number, ids, rule, nodes, mounts } = self.found(slot).ok()?;
        let name = format!("{}:{}", ids.vendor, ids.device);
        let node = |path: &PathBuf| DeviceNode { host: path.clone(), container: path.clone() };
        // Each device has its own variable, since a container may be given several devices.
        let variable = format!("PCI_DEVICE_{}", address.replace([':', '.'], "_").to_uppercase());
        Some(Device {
            id: DeviceId(format!("pci-{}", address.replace([':', '.'], "-"))),
            backend: BackendKind::Pci,
            resource: self.rules[*rule].resource.clone(),
            node_labels: self.rules[*rule].labels.clone(),
            physical: *number,
            identity: Identity {
                model: name.clone(),
                name,
                board: Some(format!("{}:{}", ids.subsystem_vendor, ids.subsystem_device)),
                family: "PCI".to_owned(),
                pci_address: Some(address.clone()),
                ..Identity::default()
            },
            access: Access {
                nodes: nodes.found.iter().map(node).collect(),
                files: mounts.clone(),
                env: [(variable, address.clone())].into(),
                runtime: None,
            },
            ..Device::default()
        })
    }

    fn health(&self, slot: Slot) -> Result<Health, Error> {
        let found = self.found(slot)?;
        let health = self.function(slot).map(|function| self.examine(found, &function));
        // Check that the device is still there: values read while it was being removed are
        // meaningless.
        match health.filter(|_| self.function(slot).is_some()) {
            Some(health) => health,
            None if self.host.has(DEVICES) => Ok(Health::Gone),
            None => Err(Error::new(ErrorKind::Failed, DEVICES, "the host's sysfs is out of sight")),
        }
    }

    fn sample(&self, slot: Slot, group: Group) -> Sample {
        let read = match group {
            Group::Sensors => readings::sensors,
            Group::Pcie => readings::link,
            _ => return Sample::default(),
        };
        self.function(slot).as_ref().map(read).unwrap_or_default()
    }

    /// Sysfs has no events, and its counters lose nothing between polls.
    fn subscribe(&self, _sink: EventSink) -> Result<(), Error> {
        Ok(())
    }

    fn fault_text(&self, _slot: Slot, code: FaultCode) -> Option<String> {
        CommonFault::of(code).map(|fault| fault.meaning().to_owned())
    }

    fn outdated(&self) -> Option<String> {
        (survey(&self.host, &self.rules) != self.found)
            .then(|| "the PCI devices, their nodes or their mounts have changed".to_owned())
    }
}
