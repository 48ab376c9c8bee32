//! Turns what a driver said into a machine file. Each field is picked by name, so nothing that
//! identifies the machine can come along.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use npu_hal::ascend::abi;
use npu_hal::{
    Device, EccCounter, Error, Group, Health, LogicalId, Memory, Partition, Quantity, Sample,
};

use crate::condition::{Condition, Misbehaviour, Outcome};
use crate::spec::{Chip, Family, Ranges, Spec, SuperPod};
use crate::state::Held;

/// The groups that a machine file can hold, in the order in which the agent reads them, each with
/// its first call.
const GROUPS: [(Group, &[&str]); 5] = [
    (Group::Utilization, &["utilization"]),
    (Group::Sensors, &["temperature"]),
    (Group::Memory, &["hbm_info", "memory_info"]),
    (Group::Processes, PROCESS_CALLS),
    (Group::Ecc, &["ecc_info"]),
];
const PROCESS_CALLS: &[&str] = &["resource_info", "proc_mem_info"];
/// The readings that every family has, each with its call.
const READINGS: [(Group, Quantity, &str); 5] = [
    (Group::Utilization, Quantity::CorePercent, "utilization"),
    (Group::Sensors, Quantity::Celsius, "temperature"),
    (Group::Sensors, Quantity::Watts, "power_info"),
    (Group::Sensors, Quantity::Volts, "voltage"),
    (Group::Sensors, Quantity::CoreMegahertz, "frequency"),
];

/// What a driver said of a machine.
pub struct Recording<'a> {
    pub driver_version: Option<&'a str>,
    /// Cards or chips of which not even the id is known.
    pub unlisted: usize,
    /// The subscription's error.
    pub no_events: Option<&'a str>,
    pub chips: Vec<RecordedChip<'a>>,
}

pub struct RecordedChip<'a> {
    pub device: &'a Device,
    /// If not, `device` is a guess.
    pub described: bool,
    pub health: Option<&'a Result<Health, Error>>,
    pub partitions: &'a [Partition],
    pub samples: &'a BTreeMap<Group, Sample>,
    pub unanswered: &'a [Group],
}

/// The driver's status, which the backend puts in the first brackets of an error's text.
fn outcome(error: &str) -> Option<Outcome> {
    error.split_once('(')?.1.split_once(')')?.0.parse().ok().map(Outcome::Status)
}

fn is_garbled(error: &Error, quantity: Quantity) -> bool {
    error.detail.ends_with(&format!(" {quantity:?}"))
}

/// Numbers values from 0 in the order in which they come, so that only their sharing shows.
fn ordinal<T: PartialEq>(seen: &mut Vec<T>, value: T) -> u8 {
    let known = seen.iter().position(|it| *it == value);
    known.unwrap_or_else(|| {
        seen.push(value);
        seen.len() - 1
    }) as u8
}

impl Recording<'_> {
    pub fn machine_file(mut self) -> Result<String> {
        self.chips.sort_by_key(|chip| (chip.device.logical.is_none(), chip.device.logical));
        let spec = self.spec()?;
        let mut text = "# Replay this with `npu-agent mock create FILE`.\n".to_owned();
        for chip in &self.chips {
            let physical = chip.device.physical;
            let note = |it| format!("# Not replayed: chip {physical}: {it}\n");
            text.extend(chip.beyond_the_format(&spec).into_iter().map(note));
        }
        text += &serde_saphyr::to_string(&spec)?;
        Spec::parse(&text).context("this machine does not fit a machine file")?;
        Ok(text)
    }

    fn values(&self, quantity: Quantity) -> impl Iterator<Item = f64> {
        self.chips.iter().filter_map(move |chip| chip.own(quantity))
    }

    fn range(&self, quantity: Quantity) -> [f64; 2] {
        [f64::min, f64::max].map(|pick| self.values(quantity).reduce(pick).unwrap_or(0.0))
    }

    fn spec(&self) -> Result<Spec> {
        let described = || self.chips.iter().filter(|it| it.described).map(|it| it.device);
        let model = described().next().context("no chip describes itself")?;
        let identity = &model.identity;
        let family = match identity.family.as_str() {
            "Ascend310" => Family::A310,
            "Ascend310P" => Family::A310p,
            "Ascend910" => Family::A910a,
            "Ascend910B" => Family::A910b,
            "Ascend910A3" => Family::A3,
            "Ascend950" => Family::A950,
            other => bail!("the mock cannot simulate the family {other:?}"),
        };
        let ddr_mb = self.values(Quantity::TotalMebibytes(Memory::Ddr)).next().map(|it| it as u64);
        let system_memory = if ddr_mb.is_some() { Memory::Ddr } else { Memory::Hbm };
        let roce = described().any(|it| it.port.address.is_some());
        let events = self.no_events.map(|why| {
            let outcome = outcome(why).unwrap_or(Outcome::Named(Misbehaviour::Unsupported));
            Condition { calls: [("subscribe".to_owned(), outcome)].into(), ..Condition::default() }
        });
        let conditions = self.chips.iter().map(|chip| chip.condition(family, roce));
        let board = identity.board.as_deref().unwrap_or("an unknown board");
        let product = described().find_map(|it| it.identity.product.clone());
        let other_product = |it: &Device| {
            let own = it.identity.product.clone().filter(|own| Some(own) != product.as_ref());
            it.physical.0.try_into().ok().zip(own)
        };
        let mut spec = Spec {
            description: format!("a recording of {} chips on {board}", self.chips.len()),
            family,
            driver_version: self.driver_version.unwrap_or_default().to_owned(),
            chip_name: identity.name.clone(),
            board_id: described().find_map(|it| it.identity.board_id).unwrap_or(0),
            mainboard_id: described().find_map(|it| it.identity.mainboard_id),
            products: described().filter_map(other_product).collect(),
            product,
            single_die: model.modes.single_die && !model.modes.tied_to_group,
            cores: identity.cores,
            hbm_mb: described().find_map(|it| it.identity.hbm_mib),
            ddr_mb,
            super_pod: described().find_map(|it| it.super_pod).map(|pod| SuperPod {
                id: pod.id,
                size: 0,
                server_index: pod.server_index,
                kind: pod.kind,
            }),
            roce,
            missing_symbols: Vec::new(),
            unlisted: self.unlisted.try_into()?,
            readings: Ranges {
                watts: self.range(Quantity::Watts),
                celsius: self.range(Quantity::Celsius),
                megahertz: self.range(Quantity::CoreMegahertz),
                volts: self.range(Quantity::Volts)[1],
                idle_memory_mb: self.range(Quantity::UsedMebibytes(system_memory))[0] as u64,
            },
            chips: self.layout(family).context("an id is too large for a machine file")?,
            conditions: events.into_iter().chain(conditions).collect(),
        };
        let templates = spec.templates();
        for condition in &mut spec.conditions {
            condition.vnpus.retain(|_, name| templates.iter().any(|known| known.0 == name));
        }
        Ok(spec)
    }

    fn layout(&self, family: Family) -> Result<Vec<Chip>> {
        let (mut buses, mut groups) = (Vec::new(), Vec::new());
        let devices = || self.chips.iter().map(|chip| chip.device);
        // For a chip that it does not list the driver gives no card, and perhaps no logical id.
        let is_free = |id: &u32| devices().all(|device| device.logical != Some(LogicalId(*id)));
        let mut free_ids = (0..).filter(is_free);
        let last_card = devices().filter_map(|device| Some(device.card?.card.0)).max();
        let chip = |(index, device): (usize, &Device)| {
            let logical = device.logical.map(|id| id.0).or_else(|| free_ids.next());
            let logical = logical.filter(|id| *id as usize != index);
            let card = match (device.card, last_card) {
                (Some(position), _) => Some(position.card.0),
                (None, _) if family == Family::A3 => Some(device.physical.0 / 2),
                (None, last) => last.map(|last| last + 1 + device.physical.0),
            };
            let address = device.identity.pci_address.clone();
            Ok(Chip {
                physical: device.physical.0.try_into()?,
                logical: logical.map(u8::try_from).transpose()?,
                card: card.map(u16::try_from).transpose()?,
                reset_group: device.reset.as_ref().map(|it| ordinal(&mut groups, it.group)),
                pci_bus: address.map(|it| ordinal(&mut buses, it)),
                numa_node: device.numa_node.map(u8::try_from).transpose()?,
            })
        };
        devices().enumerate().map(chip).collect()
    }
}

impl RecordedChip<'_> {
    fn get(&self, quantity: Quantity) -> Option<f64> {
        self.samples.values().find_map(|sample| sample.get(quantity))
    }

    /// A card has one power, which its first chip stands for. The others read it a moment later.
    fn own(&self, quantity: Quantity) -> Option<f64> {
        let borrowed = self.device.card_power && self.device.card.is_some_and(|it| it.chip > 0);
        self.get(quantity).filter(|_| quantity != Quantity::Watts || !borrowed)
    }

    fn errors(&self) -> impl Iterator<Item = &Error> {
        let health = match self.health {
            Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => Some(error),
            _ => None,
        };
        health.into_iter().chain(self.samples.values().flat_map(|it| &it.errors))
    }

    fn condition(&self, family: Family, roce: bool) -> Condition {
        let (alarm, faults) = match self.health {
            Some(Ok(Health::Present { alarm, codes })) => {
                (*alarm, codes.clone().unwrap_or_default())
            }
            _ => (None, Vec::new()),
        };
        let lost = self.health == Some(&Ok(Health::Gone));
        let processes = self.samples.values().flat_map(|it| it.processes.iter().flatten());
        Condition {
            chip: self.device.physical.0.try_into().ok(),
            lost,
            silent: self.health.is_none(),
            alarm,
            faults,
            link_down: self.get(Quantity::LinkUp) == Some(0.0),
            processes: processes.map(|it| (it.pid.cast_signed(), it.memory_bytes >> 20)).collect(),
            vnpus: self.partitions.iter().map(|it| (it.number, it.template.name.clone())).collect(),
            calls: if lost { BTreeMap::new() } else { self.calls(family, roce) },
            readings: self.readings(),
        }
    }

    fn ecc(&self, counter: EccCounter) -> Option<u32> {
        let count = |memory| self.get(Quantity::Ecc(memory, counter));
        count(Memory::Hbm).or(count(Memory::Ddr)).map(|it| it as u32)
    }

    fn readings(&self) -> Held {
        use EccCounter::*;
        let memory = |quantity: fn(Memory) -> Quantity| {
            self.get(quantity(self.device.main_memory?)).map(|it| it as u64)
        };
        let counters = [
            Enabled,
            SingleBit,
            DoubleBit,
            LifetimeSingleBit,
            LifetimeDoubleBit,
            SingleBitPagesRetired,
            DoubleBitPagesRetired,
        ];
        Held {
            utilization: self.get(Quantity::CorePercent),
            celsius: self.get(Quantity::Celsius),
            watts: self.own(Quantity::Watts),
            volts: self.get(Quantity::Volts),
            megahertz: self.get(Quantity::CoreMegahertz),
            used_memory_mb: memory(Quantity::UsedMebibytes),
            total_memory_mb: memory(Quantity::TotalMebibytes),
            ecc: self.ecc(Enabled).map(|_| counters.map(|it| self.ecc(it).unwrap_or(u32::MAX))),
        }
    }

    /// The calls that failed or hung, and those whose values are missing for no other reason.
    fn calls(&self, family: Family, roce: bool) -> BTreeMap<String, Outcome> {
        let failed = self.errors().filter_map(|it| Some((it.call.clone(), outcome(&it.detail)?)));
        let mut calls = BTreeMap::from_iter(failed);
        if !self.described {
            return calls;
        }
        let mut add = |part: &str, outcome| {
            if !calls.keys().any(|known| known.contains(part)) {
                calls.insert(part.to_owned(), outcome);
            }
        };
        let unsupported = Outcome::Named(Misbehaviour::Unsupported);
        let answered = |group| self.samples.contains_key(&group);
        for (group, quantity, call) in READINGS {
            if answered(group) && self.get(quantity).is_none() {
                let garbled = self.errors().any(|it| is_garbled(it, quantity));
                add(
                    call,
                    if garbled { Outcome::Named(Misbehaviour::Sentinel) } else { unsupported },
                );
            }
        }
        // The groups share a thread, so only the first that is missing has hung.
        let hung = GROUPS.iter().find(|(group, _)| self.unanswered.contains(group));
        for call in hung.into_iter().flat_map(|(_, calls)| *calls) {
            add(call, Outcome::Named(Misbehaviour::Hang));
        }
        let identity = &self.device.identity;
        let all_at_once = matches!(family, Family::A910b | Family::A3);
        let lacks = |group, found: bool| answered(group) && !found;
        let processes = self.samples.values().any(|it| it.processes.is_some());
        let cube = self.get(Quantity::CubePercent).is_some();
        let ecc = self.ecc(EccCounter::Enabled).is_some();
        for (missing, call) in [
            (identity.board_id.is_none(), "board_info"),
            (identity.uuid.is_none(), "device_die"),
            (identity.serial_number.is_none() && hung.is_none(), "elabel"),
            (family != Family::A310 && lacks(Group::Ecc, ecc), "ecc_info"),
            (all_at_once && lacks(Group::Utilization, cube), "multi_utilization"),
            (
                lacks(Group::Processes, processes),
                PROCESS_CALLS[usize::from(family == Family::A950)],
            ),
        ] {
            if missing {
                add(call, unsupported);
            }
        }
        if roce && self.device.port.address.is_none() {
            add("device_ip", Outcome::Status(abi::NOT_CONFIGURED));
        }
        calls
    }

    /// An error's own text is left out, since it may quote the host.
    fn beyond_the_format(&self, spec: &Spec) -> BTreeSet<String> {
        let garbled = |error| READINGS.iter().any(|(_, quantity, _)| is_garbled(error, *quantity));
        let errors = self.errors().filter(|it| outcome(&it.detail).is_none() && !garbled(it));
        let mut notes: BTreeSet<_> = errors.map(|it| format!("the error {:?}", it.call)).collect();
        let (identity, port) = (&self.device.identity, self.device.port);
        let board = identity.board_id.unwrap_or(spec.board_id);
        if (&identity.name, board) != (&spec.chip_name, spec.board_id) {
            notes.insert(format!("it is a {:?} on board {board:#x}", identity.name));
        }
        for name in self.partitions.iter().map(|it| &it.template.name) {
            if !spec.templates().iter().any(|known| known.0 == name) {
                notes.insert(format!("a vNPU of the template {name:?}"));
            }
        }
        if port.configured.is_some_and(|it| Some(it) != port.address) {
            notes.insert("its address is not the configured one".to_owned());
        }
        notes
    }
}
