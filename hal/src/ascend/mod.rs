//! Huawei Ascend NPUs, through the driver's `libdcmi.so`.

#[doc(hidden)]
pub mod abi;
mod binding;
mod events;
#[doc(hidden)]
pub mod fabric;
mod family;
mod functions;
#[cfg(test)]
mod fuzz;
mod hccn_tool;
#[doc(hidden)]
pub mod host_files;
mod identity;
mod installation;
mod loader;
mod modes;
mod network;
mod partitions;
mod reset;
mod sampler;
#[doc(hidden)]
pub mod switches;
mod templates;
mod ub_ports;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use binding::{Address, Dcmi};
use hccn_tool::Tool;
use identity::Facts;
use installation::Installation;
pub use installation::{library_folders, runtime_detected};
pub use modes::Options;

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
    pending: usize,
    version: Option<String>,
    options: Options,
    setting_die_mode: Mutex<()>,
}

/// No lock here is held across a driver call, which may never return.
struct Chip {
    at: Address,
    /// The driver looks this up live, and cannot once the chip has dropped.
    physical: OnceLock<PhysicalId>,
    facts: Mutex<Option<Facts>>,
    refused: Mutex<HashMap<sampler::Query, Error>>,
    resets: AtomicU64,
    unwired: ub_ports::Unwired,
    answers: network::Answers,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Ascend {
    fn new(
        dcmi: Dcmi,
        host: Host,
        library: Option<PathBuf>,
        installation: Installation,
    ) -> Result<Self, OpenError> {
        let table = dcmi.chips().map_err(OpenError::List)?;
        let chips = table.iter().flatten().map(|&at| {
            let (physical, facts, refused, resets, unwired, answers) = Default::default();
            (Slot(at.logical.0), Chip { at, physical, facts, refused, resets, unwired, answers })
        });
        Ok(Self {
            chips: chips.collect(),
            pending: table.iter().filter(|entry| entry.is_none()).count(),
            version: dcmi.version().ok(),
            dcmi,
            host,
            library,
            installation,
            options: Options::default(),
            setting_die_mode: Mutex::default(),
        })
    }

    /// The chip's own facts, or else a neighbour's.
    fn facts(&self, chip: &Chip) -> Option<Facts> {
        let own = lock(&chip.facts).clone();
        own.or_else(|| {
            self.chips.values().find_map(|it| lock(&it.facts).as_ref().map(Facts::shared))
        })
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
        let physical = match chip.physical.get() {
            Some(known) => *known,
            None => self.dcmi.physical_id(chip.at).map(|id| *chip.physical.get_or_init(|| id))?,
        };
        let known = lock(&chip.facts).clone();
        let again = known.is_some();
        let mut facts = known.map_or_else(|| Facts::begin(&self.dcmi, chip.at), Ok)?;
        facts.complete(&self.dcmi, chip.at, physical, &self.host);
        if self.options.mixed_insert {
            facts.name_by_product(&self.dcmi, chip.at)?;
        }
        if again {
            facts.ask_card(&self.dcmi, chip.at);
        }
        let device = facts.device(self.dcmi.generation, chip.at, physical, &self.installation);
        *lock(&chip.facts) = Some(facts);
        // A refusal can end with a change of the chip's mode.
        lock(&chip.refused).clear();
        Ok(device)
    }

    fn sketch(&self, slot: Slot) -> Option<Device> {
        let chip = self.chips.get(&slot)?;
        let physical = *chip.physical.get()?;
        // A neighbour may be another product, and so give the wrong id.
        if self.options.mixed_insert && lock(&chip.facts).is_none() {
            return None;
        }
        Some(self.facts(chip)?.device(self.dcmi.generation, chip.at, physical, &self.installation))
    }

    fn health(&self, slot: Slot) -> Result<Health, Error> {
        let at = self.chip(slot)?.at;
        let alarm = match self.dcmi.health(at) {
            Ok(0) => None,
            Ok(level @ 1..=3) => Some(events::severity(level)),
            Ok(abi::HEALTH_ABSENT) => return Ok(Health::Gone),
            Ok(other) => {
                return Err(Error::new(
                    ErrorKind::Failed,
                    "health",
                    format!("{other} is no level"),
                ));
            }
            Err(error) if error.kind == ErrorKind::Gone => return Ok(Health::Gone),
            Err(error) => return Err(error),
        };
        let codes = self.dcmi.fault_codes(at).map(|codes| {
            codes.into_iter().filter(|code| *code != 0).map(|code| FaultCode(code.into())).collect()
        });
        Ok(Health::Present { alarm, codes })
    }

    fn sample(&self, slot: Slot, group: Group) -> Sample {
        let Some(chip) = self.chips.get(&slot) else { return Sample::default() };
        if group == Group::Processes {
            return sampler::processes(&self.dcmi, chip.at, &self.host);
        }
        if group == Group::Partitions {
            return self.splitter(slot).map(|it| it.sample()).unwrap_or_default();
        }
        let known =
            lock(&chip.facts).as_ref().map(|it| (it.classify(self.dcmi.generation), it.port));
        let Some((((family, board), port), &physical)) = known.zip(chip.physical.get()) else {
            return Sample::default();
        };
        let present = match group {
            Group::Utilization | Group::Sensors | Group::Memory | Group::Ecc => true,
            // A port without an address is not in use, and may well have no cable.
            Group::Network => port.address.is_some(),
            _ => family.links.contains(&group) && board.is_none_or(|it| it.has(group)),
        };
        match group {
            Group::Network
                if chip.at.card.is_none() && board.is_none_or(|it| it.has(Group::Traffic)) =>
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
                let mut refused = lock(&chip.refused).clone();
                let sample =
                    sampler::sample(&self.dcmi, chip.at, (family, board), &mut refused, group);
                lock(&chip.refused).extend(refused);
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
        let chip = self.chip(slot)?;
        let plan = |slot| self.sketch(slot)?.reset;
        let board = self.facts(chip).and_then(|facts| facts.classify(self.dcmi.generation).1);
        let (Some(board), Some(own)) = (board, plan(slot)) else {
            return Err(Error::new(ErrorKind::Unsupported, "reset", "the board is not known"));
        };
        let members =
            self.chips.iter().filter(|(other, _)| plan(**other).is_some_and(|it| it == own));
        let mut group = Vec::new();
        for (_, member) in members {
            member.resets.fetch_add(1, Ordering::Relaxed);
            group.push(member.at);
        }
        match (channel, group.first()) {
            (ResetChannel::OutOfBand, _) => reset::out_of_band(&self.dcmi, &group),
            (_, Some(first)) if board.resets_by_first_chip() => reset::in_band(&self.dcmi, *first),
            (ResetChannel::InBand, _) => reset::in_band(&self.dcmi, chip.at),
        }
    }

    fn booted(&self, slot: Slot) -> Result<bool, Error> {
        Ok(self.dcmi.boot_status(self.chip(slot)?.at)? == abi::BOOT_READY)
    }

    fn prepare(&self, slot: Slot) -> Result<(), Error> {
        self.set_modes(slot)
    }

    fn partitions(&self, slot: Slot) -> Result<Vec<Partition>, Error> {
        self.splitter(slot)?.list()
    }

    fn make_partition(&self, slot: Slot, number: u32, template: &str) -> Result<(), Error> {
        let offered = self.sketch(slot).map(|it| it.templates).unwrap_or_default();
        self.splitter(slot)?.make(number, template, &offered)
    }

    fn destroy_partition(&self, slot: Slot, number: u32) -> Result<(), Error> {
        self.splitter(slot)?.destroy(number)
    }

    fn outdated(&self) -> Option<String> {
        let now = Installation::survey(&self.host, self.library.as_deref());
        self.installation.difference(&now).map(str::to_owned)
    }
}
