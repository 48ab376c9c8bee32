//! Turns what a real driver reported into a machine file. Fields are copied one by one, so that
//! nothing that identifies the machine is copied by accident.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use npu_hal::ascend::abi;
use npu_hal::{
    Device, EccCounter, Error, Group, Health, LogicalId, Memory, Partition, Quantity, Sample,
    Throttle,
};

use crate::condition::{Condition, Misbehaviour, Outcome};
use crate::spec::{Chip, Family, Ranges, Spec, SuperPod};
use crate::state::{Held, Throttling};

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

/// What a real driver reported about a machine.
pub struct Recording<'a> {
    pub driver_version: Option<&'a str>,
    /// Cards or chips of which not even the id is known.
    pub unlisted: usize,
    /// Why the event subscription failed, if it did.
    pub no_events: Option<&'a str>,
    pub chips: Vec<RecordedChip<'a>>,
}

pub struct RecordedChip<'a> {
    pub device: &'a Device,
    /// Whether the driver described the chip. If not, `device` is a guess.
    pub described: bool,
    pub health: Option<&'a Result<Health, Error>>,
    pub partitions: &'a [Partition],
    pub samples: &'a BTreeMap<Group, Sample>,
    pub unanswered: &'a [Group],
}

/// The driver's status, which the backend puts in the first brackets of an error's text.
fn outcome(error: &str) -> Option<Outcome> {
    let (_, after_bracket) = error.split_once('(')?;
    let (status, _) = after_bracket.split_once(')')?;
    status.parse().ok().map(Outcome::Status)
}

fn is_sentinel_error(error: &Error, quantity: Quantity) -> bool {
    error.detail.ends_with(&format!(" {quantity:?}"))
}

/// Numbers distinct values from 0 in order of appearance. This hides the values but shows which are
/// equal.
fn ordinal<T: PartialEq>(seen: &mut Vec<T>, value: T) -> u8 {
    if let Some(index) = seen.iter().position(|earlier| *earlier == value) {
        return index as u8;
    }
    seen.push(value);
    (seen.len() - 1) as u8
}

impl Recording<'_> {
    pub fn machine_file(mut self) -> Result<String> {
        self.chips.sort_by_key(|chip| (chip.device.logical.is_none(), chip.device.logical));
        let spec = self.spec()?;
        let mut text = "# Replay this with `npu-agent mock create FILE`.\n".to_owned();
        for chip in &self.chips {
            let physical = chip.device.physical;
            let note = |detail| format!("# Not replayed: chip {physical}: {detail}\n");
            text.extend(chip.unreplayable_details(&spec).into_iter().map(note));
        }
        text += &serde_saphyr::to_string(&spec)?;
        Spec::parse(&text).context("this machine does not fit a machine file")?;
        Ok(text)
    }

    fn values(&self, quantity: Quantity) -> impl Iterator<Item = f64> {
        self.chips.iter().filter_map(move |chip| chip.own_reading(quantity))
    }

    fn range(&self, quantity: Quantity) -> [f64; 2] {
        [f64::min, f64::max].map(|pick| self.values(quantity).reduce(pick).unwrap_or(0.0))
    }

    fn spec(&self) -> Result<Spec> {
        let described = || self.chips.iter().filter(|chip| chip.described).map(|chip| chip.device);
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
        let ddr_mb = self
            .values(Quantity::TotalMebibytes(Memory::Ddr))
            .next()
            .map(|mebibytes| mebibytes as u64);
        let system_memory = if ddr_mb.is_some() { Memory::Ddr } else { Memory::Hbm };
        let roce = described().any(|device| device.port.address.is_some());
        let events = self.no_events.map(|why| {
            let outcome = outcome(why).unwrap_or(Outcome::Named(Misbehaviour::Unsupported));
            Condition { calls: [("subscribe".to_owned(), outcome)].into(), ..Condition::default() }
        });
        let conditions = self.chips.iter().map(|chip| chip.condition(family, roce));
        let board = identity.board.as_deref().unwrap_or("an unknown board");
        let product = described().find_map(|device| device.identity.product.clone());
        let other_product = |device: &Device| {
            let own = device.identity.product.clone().filter(|own| Some(own) != product.as_ref());
            device.physical.0.try_into().ok().zip(own)
        };
        let [lowest_clock, highest_clock] = self.range(Quantity::CoreMegahertz);
        let rated_clock = self.values(Quantity::RatedCoreMegahertz).next().unwrap_or(highest_clock);
        let mut spec = Spec {
            description: format!("a recording of {} chips on {board}", self.chips.len()),
            family,
            driver_version: self.driver_version.unwrap_or_default().to_owned(),
            chip_name: identity.name.clone(),
            board_id: described().find_map(|device| device.identity.board_id).unwrap_or(0),
            mainboard_id: described().find_map(|device| device.identity.mainboard_id),
            products: described().filter_map(other_product).collect(),
            product,
            single_die: model.modes.single_die && !model.modes.tied_to_group,
            cores: identity.cores,
            hbm_mb: described().find_map(|device| device.identity.hbm_mib),
            ddr_mb,
            super_pod: described().find_map(|device| device.super_pod).map(|pod| SuperPod {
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
                megahertz: [lowest_clock, rated_clock],
                volts: self.range(Quantity::Volts)[1],
                idle_memory_mb: self.range(Quantity::UsedMebibytes(system_memory))[0] as u64,
            },
            chips: self.layout(family).context("an id is too large for a machine file")?,
            conditions: events.into_iter().chain(conditions).collect(),
        };
        let templates = spec.templates();
        for condition in &mut spec.conditions {
            condition.vnpus.retain(|_, name| templates.iter().any(|(known, ..)| known == name));
        }
        Ok(spec)
    }

    fn layout(&self, family: Family) -> Result<Vec<Chip>> {
        let (mut buses, mut groups) = (Vec::new(), Vec::new());
        let devices = || self.chips.iter().map(|chip| chip.device);
        // For an unlisted chip the driver gives no card id, and perhaps no logical id.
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
                reset_group: device.reset.as_ref().map(|reset| ordinal(&mut groups, reset.group)),
                pci_bus: address.map(|address| ordinal(&mut buses, address)),
                numa_node: device.numa_node.map(u8::try_from).transpose()?,
            })
        };
        devices().enumerate().map(chip).collect()
    }
}

impl RecordedChip<'_> {
    pub(crate) fn get(&self, quantity: Quantity) -> Option<f64> {
        self.samples.values().find_map(|sample| sample.get(quantity))
    }

    /// Like `get`, but reports a card's power only for its first chip. The other chips read the
    /// same sensor a moment later.
    fn own_reading(&self, quantity: Quantity) -> Option<f64> {
        let shares_power =
            self.device.card_power && self.device.card.is_some_and(|position| position.chip > 0);
        self.get(quantity).filter(|_| quantity != Quantity::Watts || !shares_power)
    }

    fn errors(&self) -> impl Iterator<Item = &Error> {
        let health = match self.health {
            Some(Err(error) | Ok(Health::Present { codes: Err(error), .. })) => Some(error),
            _ => None,
        };
        health.into_iter().chain(self.samples.values().flat_map(|sample| &sample.errors))
    }

    fn condition(&self, family: Family, roce: bool) -> Condition {
        let (alarm, faults) = match self.health {
            Some(Ok(Health::Present { alarm, codes })) => {
                (*alarm, codes.clone().unwrap_or_default())
            }
            _ => (None, Vec::new()),
        };
        let lost = self.health == Some(&Ok(Health::Gone));
        let processes = self.samples.values().flat_map(|sample| sample.processes.iter().flatten());
        Condition {
            chip: self.device.physical.0.try_into().ok(),
            lost,
            silent: self.health.is_none(),
            alarm,
            faults,
            link_down: self.get(Quantity::LinkUp) == Some(0.0),
            processes: processes
                .map(|process| (process.pid.cast_signed(), process.memory_bytes >> 20))
                .collect(),
            vnpus: self
                .partitions
                .iter()
                .map(|partition| (partition.number, partition.template.name.clone()))
                .collect(),
            calls: if lost { BTreeMap::new() } else { self.calls(family, roce) },
            readings: self.readings(),
            throttle: self.throttling(),
            links: self.link_damage(),
            firmware: self.device.identity.firmware_version.clone(),
        }
    }

    fn throttling(&self) -> Option<Throttling> {
        let mut causes = Throttle::ALL.to_vec();
        causes.retain(|cause| self.get(Quantity::Throttled(*cause)).is_some());
        let megahertz = self.get(Quantity::CoreMegahertz)?;
        (!causes.is_empty()).then_some(Throttling { megahertz, causes })
    }

    fn ecc(&self, counter: EccCounter) -> Option<u32> {
        let count = |memory| self.get(Quantity::Ecc(memory, counter));
        count(Memory::Hbm).or(count(Memory::Ddr)).map(|count| count as u32)
    }

    fn readings(&self) -> Held {
        use EccCounter::*;
        let memory = |quantity: fn(Memory) -> Quantity| {
            self.get(quantity(self.device.main_memory?)).map(|mebibytes| mebibytes as u64)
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
            watts: self.own_reading(Quantity::Watts),
            volts: self.get(Quantity::Volts),
            megahertz: self.get(Quantity::CoreMegahertz),
            used_memory_mb: memory(Quantity::UsedMebibytes),
            total_memory_mb: memory(Quantity::TotalMebibytes),
            ecc: self
                .ecc(Enabled)
                .map(|_| counters.map(|counter| self.ecc(counter).unwrap_or(u32::MAX))),
        }
    }

    /// The calls that failed or hung, and those whose values are missing for no other reason.
    fn calls(&self, family: Family, roce: bool) -> BTreeMap<String, Outcome> {
        let failed =
            self.errors().filter_map(|error| Some((error.call.clone(), outcome(&error.detail)?)));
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
                let is_sentinel = self.errors().any(|error| is_sentinel_error(error, quantity));
                add(
                    call,
                    if is_sentinel { Outcome::Named(Misbehaviour::Sentinel) } else { unsupported },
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
        let processes = self.samples.values().any(|sample| sample.processes.is_some());
        let cube = self.get(Quantity::CubePercent).is_some();
        let ecc = self.ecc(EccCounter::Enabled).is_some();
        for (missing, call) in [
            (identity.board_id.is_none(), "board_info"),
            (identity.uuid.is_none(), "device_die"),
            (identity.serial_number.is_none() && hung.is_none(), "elabel"),
            (identity.firmware_version.is_none() && hung.is_none(), "static_version"),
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

    /// Describes what a machine file cannot express about this chip. An error's text is omitted,
    /// since it may contain details of the host.
    fn unreplayable_details(&self, spec: &Spec) -> BTreeSet<String> {
        let is_sentinel =
            |error| READINGS.iter().any(|(_, quantity, _)| is_sentinel_error(error, *quantity));
        let errors =
            self.errors().filter(|error| outcome(&error.detail).is_none() && !is_sentinel(error));
        let mut notes: BTreeSet<_> =
            errors.map(|error| format!("the error {:?}", error.call)).collect();
        let (identity, port) = (&self.device.identity, self.device.port);
        let board = identity.board_id.unwrap_or(spec.board_id);
        if (&identity.name, board) != (&spec.chip_name, spec.board_id) {
            notes.insert(format!("it is a {:?} on board {board:#x}", identity.name));
        }
        for name in self.partitions.iter().map(|partition| &partition.template.name) {
            if !spec.templates().iter().any(|(known, ..)| known == name) {
                notes.insert(format!("a vNPU of the template {name:?}"));
            }
        }
        if port.configured.is_some_and(|configured| Some(configured) != port.address) {
            notes.insert("its address is not the configured one".to_owned());
        }
        notes
    }
}
