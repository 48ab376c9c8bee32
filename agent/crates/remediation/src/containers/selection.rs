//! Which containers have which chips, and which of them must stop so that a group can be reset.

use std::collections::{BTreeMap, BTreeSet};

use npu_agent_model::{ContainerListing, ContainerRecovery, HostContainer};
use npu_hal::{Device, DeviceId};

use crate::facts::NodeFacts;

/// A process that the driver lists on a chip.
pub struct Process {
    pub pid: u32,
    /// The container id in its cgroup's path.
    pub container: Option<String>,
}

impl Process {
    fn is_in(&self, container: &HostContainer) -> bool {
        container.pids.contains(&self.pid) || self.container.as_ref() == Some(&container.key.id)
    }
}

pub struct Selected {
    pub container: HostContainer,
    /// All of its chips, in any group.
    pub chips: BTreeSet<DeviceId>,
    pub on_faulty_chip: bool,
}

pub struct Selector<'a> {
    pub scope: ContainerRecovery,
    pub facts: &'a NodeFacts,
    pub listing: &'a ContainerListing,
    pub processes: &'a BTreeMap<DeviceId, Vec<Process>>,
}

impl Selector<'_> {
    /// The containers to stop. It is an error if the group would not be idle without them.
    pub fn select(&self, group: &[DeviceId]) -> Result<Vec<Selected>, String> {
        if let Some(error) = &self.listing.error {
            return Err(format!("the containers cannot be listed: {error}"));
        }
        let faulty =
            self.facts.members(group).filter(|it| it.condition.needs_reset_since.is_some());
        let faulty: BTreeSet<_> = faulty.map(|chip| &chip.device.id).collect();
        let mut selected = Vec::new();
        for container in self.running().filter(|container| container.obstacle.is_none()) {
            let chips = self.chips_of(container);
            let on_faulty_chip = chips.iter().any(|chip| faulty.contains(chip));
            let on_group = chips.iter().any(|chip| group.contains(chip));
            if on_faulty_chip || (on_group && self.scope == ContainerRecovery::Group) {
                selected.push(Selected { container: container.clone(), chips, on_faulty_chip });
            }
        }
        for chip in group {
            let would_stay = |it: &&Process| !selected.iter().any(|one| it.is_in(&one.container));
            if let Some(process) = self.processes_on(chip).iter().find(would_stay) {
                return Err(self.why_it_stays(process, chip));
            }
        }
        Ok(selected)
    }

    fn why_it_stays(&self, process: &Process, chip: &DeviceId) -> String {
        match self.running().find(|container| process.is_in(container)) {
            None => format!("{chip} runs process {}, which is in no container", process.pid),
            Some(HostContainer { name, obstacle: Some(obstacle), .. }) => {
                format!("container {name} uses {chip}, and {obstacle}")
            }
            Some(HostContainer { name, .. }) => format!(
                "container {name} uses {chip}, which the reset would hit, and container-recovery \
                 is chip"
            ),
        }
    }

    fn running(&self) -> impl Iterator<Item = &HostContainer> {
        self.listing.containers.iter().filter(|container| container.running)
    }

    fn processes_on(&self, chip: &DeviceId) -> &[Process] {
        self.processes.get(chip).map_or(&[], Vec::as_slice)
    }

    fn devices(&self) -> impl Iterator<Item = &Device> {
        self.facts.chips.values().map(|chip| &*chip.device)
    }

    /// Any image can set the vendor's variable. So it counts only for a container that was given no
    /// chip in another way, and for a chip that no container was.
    fn chips_of(&self, container: &HostContainer) -> BTreeSet<DeviceId> {
        let was_given_any = self.devices().any(|device| is_given(container, device));
        let has = |device: &&Device| {
            let by_variable = !was_given_any
                && is_named(container, device)
                && !self.running().any(|other| is_given(other, device));
            let runs_on_it = self.processes_on(&device.id).iter().any(|it| it.is_in(container));
            is_given(container, device) || by_variable || runs_on_it
        };
        self.devices().filter(has).map(|device| device.id.clone()).collect()
    }
}

/// By its device node or through CDI.
fn is_given(container: &HostContainer, device: &Device) -> bool {
    // The nodes that all chips share come before the device's own.
    let by_node = device.access.nodes.last().is_some_and(|own| container.nodes.contains(&own.host));
    let mut cdi_names = container.cdi_devices.iter().filter_map(|name| name.split_once('='));
    by_node
        || cdi_names
            .any(|(kind, name)| kind == device.resource && (name == device.id.0 || name == "all"))
}

fn is_named(container: &HostContainer, device: &Device) -> bool {
    let Some(hook) = &device.access.runtime else { return false };
    container.numbers.iter().any(|range| range.contains(&hook.number))
}
