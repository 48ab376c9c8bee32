//! Huawei Ascend NPUs, through the driver's `libdcmi.so`.

#[doc(hidden)]
pub mod abi;
mod address;
mod binding;
mod chip_nodes;
mod degradation;
mod eid;
mod error_log;
mod events;
#[doc(hidden)]
pub mod fabric;
mod family;
mod first_line;
mod functions;
#[cfg(test)]
pub(crate) mod fuzz;
mod hccn_tool;
mod health;
#[doc(hidden)]
pub mod host_files;
mod identity;
mod installation;
mod loader;
mod modes;
mod mutex;
mod network;
mod optics;
mod options;
mod partitions;
mod reset;
mod sampler;
#[doc(hidden)]
pub mod switches;
mod table;
mod templates;
mod ub_ports;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use binding::{Address, Dcmi, Generation};
use chip_nodes::ChipNodes;
use degradation::Reader;
use family::{Board, Family};
use hccn_tool::Tool;
use health::Codes;
use identity::Facts;
use installation::Installation;
pub use installation::{library_folders, runtime_detected};
use mutex::lock;
pub use options::Options;
use table::Table;

use crate::{
    Backend, Device, Error, ErrorKind, EventSink, FaultCode, Group, Health, Host, Listing,
    Partition, PhysicalId, ResetChannel, Sample, Slot,
};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    #[error("cannot load the driver library; tried {}", .0.join("; "))]
    Load(Vec<String>),
    #[error("the driver refused both interfaces: {}; {}", .0[0], .0[1])]
    Init(Box<[Error; 2]>),
    #[error("cannot list chips: {0}")]
    List(Error),
}

/// The backend. A [`Slot`] is the chip's logical id, which is also what events carry.
pub struct Ascend {
    dcmi: Dcmi,
    host: Host,
    library: Option<PathBuf>,
    installation: Installation,
    chips: BTreeMap<Slot, Chip>,
    nodes: ChipNodes,
    pending: usize,
    version: Option<String>,
    options: Options,
    setting_die_mode: Mutex<()>,
    /// Serialises vNPU changes. Each one rewrites `/etc/vnpu.cfg`, and the library's own lock on
    /// that file does not exclude other threads.
    changing_partitions: Mutex<()>,
}

/// One chip's state. None of its locks is held across a driver call, since a call may never return.
struct Chip {
    at: Address,
    /// Set by the first successful lookup. The lookup fails while the chip is absent.
    physical: OnceLock<PhysicalId>,
    facts: Mutex<Option<Facts>>,
    support: Mutex<sampler::Support>,
    /// The latest health call is in flight, or has failed.
    health_unanswered: AtomicBool,
    resets: AtomicU64,
    unwired: ub_ports::Unwired,
    answers: network::Answers,
    degradation: degradation::Known,
}

impl Chip {
    fn new(at: Address) -> Self {
        Self {
            at,
            physical: OnceLock::new(),
            facts: Mutex::default(),
            support: Mutex::default(),
            health_unanswered: AtomicBool::new(false),
            resets: AtomicU64::new(0),
            unwired: Default::default(),
            answers: Default::default(),
            degradation: Default::default(),
        }
    }
}

impl Ascend {
    fn new(
        dcmi: Dcmi,
        host: Host,
        library: Option<PathBuf>,
        installation: Installation,
    ) -> Result<Self, OpenError> {
        let table = Table::read(&dcmi).map_err(OpenError::List)?;
        let nodes = ChipNodes::survey(&host, &dcmi, &table.addresses);
        let chips = table.addresses.iter().map(|&at| (Slot(at.logical.0), Chip::new(at)));
        Ok(Self {
            chips: chips.collect(),
            pending: table.unusable.max(nodes.count.saturating_sub(table.addresses.len())),
            nodes,
            version: dcmi.version().ok(),
            dcmi,
            host,
            library,
            installation,
            options: Options::default(),
            setting_die_mode: Mutex::default(),
            changing_partitions: Mutex::default(),
        })
    }

    /// The chip's own facts or, if it has not been described, those that it shares with another
    /// chip.
    fn facts(&self, chip: &Chip) -> Option<Facts> {
        let own = lock(&chip.facts).clone();
        own.or_else(|| self.shared_facts())
    }

    fn shared_facts(&self) -> Option<Facts> {
        self.chips.values().find_map(|chip| lock(&chip.facts).as_ref().map(Facts::shared))
    }

    /// `at` is absent for a chip that is not listed.
    fn device(&self, facts: &Facts, at: Option<Address>, physical: PhysicalId) -> Device {
        let node_number = match (self.nodes.numbers.get(&physical), at) {
            (Some(number), _) => *number,
            (None, Some(at)) if self.dcmi.generation == Generation::Flat => at.logical.0,
            (None, _) => physical.0,
        };
        facts.device(self.dcmi.generation, at, physical, node_number, &self.installation)
    }

    fn reader<'a>(
        &'a self,
        chip: &'a Chip,
        (family, board): (&'a Family, Option<&'a Board>),
    ) -> Reader<'a> {
        Reader { dcmi: &self.dcmi, at: chip.at, family, board, known: &chip.degradation }
    }

    fn link_health(&self, chip: &Chip, physical: PhysicalId, reader: &Reader) -> Sample {
        let has_ports = reader.family.links.contains(&Group::Traffic)
            && reader.board.is_none_or(|board| board.has(Group::Traffic));
        let calls = &chip.degradation.calls;
        let mut sample = Sample::default();
        if has_ports {
            sample = Tool::sample(&self.host, &chip.resets, |tool| match chip.at.card {
                Some(_) => network::count_downs(tool, physical, &chip.answers, calls),
                None => ub_ports::count_fec_errors(tool, chip.at.logical, calls),
            });
        }
        let pci_address = lock(&chip.facts).as_ref().and_then(Facts::pci_address);
        reader.add_link_health(&self.host, pci_address.as_deref(), &mut sample);
        sample
    }

    fn chip(&self, slot: Slot) -> Result<&Chip, Error> {
        let unknown = || Error::new(ErrorKind::Failed, "slot", format!("{} is not listed", slot.0));
        self.chips.get(&slot).ok_or_else(unknown)
    }
}

impl Backend for Ascend {
    fn list(&self) -> Listing {
        Listing {
            slots: self.chips.keys().copied().collect(),
            pending: self.pending,
            driver_version: self.version.clone(),
        }
    }

    fn describe(&self, slot: Slot) -> Result<Device, Error> {
        let chip = self.chip(slot)?;
        let physical = self.identify(chip)?;
        let known = lock(&chip.facts).clone();
        let described_before = known.is_some();
        let mut facts = match known {
            Some(facts) => facts,
            None => Facts::begin(&self.dcmi, chip.at)?,
        };
        facts.complete(&self.dcmi, chip.at, physical, &self.host);
        if self.options.mixed_insert {
            facts.name_by_product(&self.dcmi, chip.at)?;
        }
        if described_before {
            facts.ask_card(&self.dcmi, chip.at);
            let reader = self.reader(chip, facts.classify(self.dcmi.generation));
            facts.ask_firmware(|| reader.firmware_version());
        }
        let device = self.device(&facts, Some(chip.at), physical);
        *lock(&chip.facts) = Some(facts);
        // Retry the calls that were refused: they may work if the chip's mode has changed.
        lock(&chip.support).refused.clear();
        Ok(device)
    }

    fn sketch(&self, slot: Slot) -> Option<Device> {
        let chip = self.chips.get(&slot)?;
        let physical = *chip.physical.get()?;
        // Under mixed insert another chip may be a different product, so its facts could give the
        // wrong id.
        if self.options.mixed_insert && lock(&chip.facts).is_none() {
            return None;
        }
        Some(self.device(&self.facts(chip)?, Some(chip.at), physical))
    }

    fn unlisted(&self) -> Vec<Device> {
        let listed: Option<BTreeSet<_>> =
            self.chips.values().map(|chip| chip.physical.get()).collect();
        // Under mixed insert another chip may be a different product, so its facts could give the
        // wrong id.
        let can_name = self.nodes.count > self.chips.len() && !self.options.mixed_insert;
        let (true, Some(listed), Some(facts)) = (can_name, listed, self.shared_facts()) else {
            return Vec::new();
        };
        let others = self.nodes.numbers.keys().filter(|physical| !listed.contains(physical));
        let guess = |physical: &PhysicalId| Device {
            logical: self.nodes.logical_ids.get(physical).copied(),
            ..self.device(&facts, None, *physical)
        };
        others.map(guess).collect()
    }

    fn health(&self, slot: Slot) -> Result<Health, Error> {
        self.full_health(self.chip(slot)?)
    }

    fn health_needs_controller(&self) -> bool {
        self.dcmi.generation == Generation::Flat
    }

    fn health_without_controller(&self, slot: Slot) -> Result<Health, Error> {
        if self.health_needs_controller() {
            self.own_health(self.chip(slot)?)
        } else {
            self.health(slot)
        }
    }

    fn quick_health(&self, slot: Slot) -> Result<Health, Error> {
        if self.health_needs_controller() {
            self.own_health(self.chip(slot)?)
        } else {
            self.read_health(self.chip(slot)?, Codes::OnlyWithAlarm)
        }
    }

    fn resolve(&self, slot: Slot) -> Result<Slot, Error> {
        self.slot_reached_by(slot)
    }

    fn sample(&self, slot: Slot, group: Group) -> Sample {
        let Some(chip) = self.chips.get(&slot) else { return Sample::default() };
        if group == Group::Processes {
            return sampler::processes(&self.dcmi, chip.at, &self.host);
        }
        if group == Group::Partitions {
            return self
                .partitioner(slot)
                .map(|partitioner| partitioner.sample())
                .unwrap_or_default();
        }
        let known = lock(&chip.facts)
            .as_ref()
            .map(|facts| (facts.classify(self.dcmi.generation), facts.port));
        let Some((((family, board), port), &physical)) = known.zip(chip.physical.get()) else {
            return Sample::default();
        };
        let present = match group {
            Group::Utilization | Group::Sensors | Group::Memory | Group::Ecc => true,
            // A port without an address is not in use, and may well have no cable.
            Group::Network => port.address.is_some(),
            _ => family.links.contains(&group) && board.is_none_or(|board| board.has(group)),
        };
        let reader = self.reader(chip, (family, board));
        match group {
            Group::EccRecords => reader.ecc_records(),
            Group::LinkHealth => self.link_health(chip, physical, &reader),
            Group::Network
                if chip.at.card.is_none()
                    && board.is_none_or(|board| board.has(Group::Traffic)) =>
            {
                let mainboard = lock(&chip.facts).as_ref().and_then(Facts::mainboard_id);
                Tool::sample(&self.host, &chip.resets, |tool| {
                    ub_ports::health(tool, chip.at.logical, mainboard, &chip.unwired)
                })
            }
            _ if !present => Sample::default(),
            Group::Traffic | Group::Optical | Group::Ub if chip.at.card.is_none() => {
                Tool::sample(&self.host, &chip.resets, |tool| {
                    ub_ports::sample(tool, &self.dcmi, chip.at, group)
                })
            }
            Group::Network | Group::Traffic | Group::Roce | Group::Optical => {
                Tool::sample(&self.host, &chip.resets, |tool| {
                    network::sample(tool, physical, &chip.answers, group)
                })
            }
            _ => {
                let mut support = lock(&chip.support).clone();
                let mut sample =
                    sampler::sample(&self.dcmi, chip.at, (family, board), &mut support, group);
                lock(&chip.support).update(support, group);
                reader.follow_up(group, &mut sample);
                sample
            }
        }
    }

    fn subscribe(&self, sink: EventSink) -> Result<(), Error> {
        events::subscribe(&self.dcmi, sink)
    }

    fn fault_text(&self, slot: Slot, code: FaultCode) -> Option<String> {
        let text = self.dcmi.fault_text(self.chips.get(&slot)?.at, code.0.try_into().ok()?);
        text.ok().filter(|text| !text.is_empty())
    }

    fn reset(&self, slot: Slot, channel: ResetChannel) -> Result<(), Error> {
        self.reset_group_of(slot, channel)
    }

    fn rescan(&self, device: &Device) -> Result<(), Error> {
        self.rescan_chip(device)
    }

    fn booted(&self, slot: Slot) -> Result<bool, Error> {
        Ok(self.dcmi.boot_status(self.chip(slot)?.at)? == abi::BOOT_READY)
    }

    fn prepare(&self, slot: Slot) -> Result<(), Error> {
        self.set_modes(slot)
    }

    fn partitions(&self, slot: Slot) -> Result<Vec<Partition>, Error> {
        self.partitioner(slot)?.list()
    }

    fn device_nodes_changed(&self) -> Option<SystemTime> {
        self.host.locate("/dev")?.metadata().ok()?.modified().ok()
    }

    fn make_partition(&self, slot: Slot, number: u32, template: &str) -> Result<(), Error> {
        let offered = self.sketch(slot).map(|device| device.templates).unwrap_or_default();
        self.partitioner(slot)?.make(number, template, &offered)
    }

    fn destroy_partition(&self, slot: Slot, number: u32) -> Result<(), Error> {
        self.partitioner(slot)?.destroy(number)
    }

    fn outdated(&self) -> Option<String> {
        let now = Installation::survey(&self.host, self.library.as_deref());
        self.installation.difference(&now).map(str::to_owned)
    }
}
