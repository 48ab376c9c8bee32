//! The replies to chip queries, in DCMI's units, and which families support each query.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use npu_hal::Assertion;
use npu_hal::ascend::abi::{self, Plain};

use super::events::fault_event;
use super::table::Target;
use super::text::c_text;
use super::{Call, Reply};
use crate::cards::FIRST_SPARE;
use crate::readings::Readings;
use crate::spec::Family::{self, A3, A310, A310p, A910a, A910b, A950};
use crate::spec::{Chip, Spec};
use crate::state::{ChipState, Effect, Presence, State};

const MCU_READ_FAILED: c_int = 0x7fff;
const MAX_PROCESSES: usize = 64;

/// The chip that a call's target refers to, with the machine's state at that time.
pub struct ResolvedChip {
    pub spec: &'static Spec,
    pub chip: Chip,
    pub index_on_card: u32,
    state: Arc<State>,
    returns_sentinel: bool,
}

impl Call {
    /// Resolves the target and makes the round trip to its chip, whether or not the chip is up.
    pub fn chip_in_any_state(&mut self, target: Target) -> Reply<ResolvedChip> {
        let table = self.table()?;
        let chip = table.chip(table.logical(target)?, &self.state)?;
        self.round_trip(Some(chip.physical))?;
        let spec = self.driver.machine.spec();
        let earlier = spec.chips.iter().take_while(|other| other.physical != chip.physical);
        let before_it_on_card =
            earlier.filter(|other| chip.card.is_some() && other.card == chip.card);
        Ok(ResolvedChip {
            spec,
            chip,
            index_on_card: before_it_on_card.count() as u32,
            state: self.state.clone(),
            returns_sentinel: self.state.effect(self.name, Some(chip.physical.into()))
                == Some(Effect::Sentinel),
        })
    }

    pub fn chip(&mut self, target: Target) -> Reply<ResolvedChip> {
        let resolved = self.chip_in_any_state(target)?;
        match self.state.presence(resolved.chip.physical) {
            Presence::Up => Ok(resolved),
            Presence::Absent => Err(abi::NO_SUCH_DEVICE),
            Presence::NotReady | Presence::Unlisted => Err(abi::NOT_READY),
        }
    }

    /// The kernel answers this call, so it does not block on a hung chip, and it works for a chip
    /// that the table omits.
    pub fn physical_id(&mut self, logical: c_int) -> Reply<c_uint> {
        let logical = logical.try_into().map_err(|_| abi::INVALID_PARAMETER)?;
        let physical = self.table()?.chip(logical, &self.state)?.physical;
        self.round_trip(None)?;
        match self.state.presence(physical) {
            Presence::Unlisted => Err(abi::NO_SUCH_DEVICE),
            _ => Ok(physical.into()),
        }
    }

    pub fn health(&mut self, target: Target) -> Reply<c_uint> {
        match self.chip(target) {
            Ok(resolved) => {
                self.ask_mcu_of_950(resolved.chip.physical)?;
                let chip = resolved.state()?;
                let severities = chip.faults.values().chain(chip.mcu_faults.values());
                Ok(severities.max().map_or(0, |worst| *worst as c_uint))
            }
            Err(abi::NO_SUCH_DEVICE) => Ok(abi::HEALTH_ABSENT),
            Err(status) => Err(status),
        }
    }

    /// The chip's own active faults, as events. The MCU's are not among them.
    pub fn current_events(&mut self, target: Target) -> Reply<Vec<abi::Event>> {
        let logical = self.table()?.logical(target)?;
        let resolved = self.chip(target)?;
        let faults = resolved.state()?.faults.iter();
        let raised = |(&code, &severity)| fault_event(logical, code, severity, Assertion::Raised);
        Ok(faults.map(raised).collect())
    }

    /// Succeeds with zeros where the firmware does not support it.
    pub fn multi_utilization(&mut self, target: Target) -> Reply<abi::MultiUtilization> {
        match self.chip(target) {
            Err(abi::NOT_SUPPORTED) => Ok(Plain::zeroed()),
            resolved => resolved?.multi_utilization(),
        }
    }

    /// Reads the host-wide policy, after setting it if one is given.
    pub fn die_policy(&mut self, new: Option<c_int>) -> Reply<c_int> {
        let machine = &self.driver.machine;
        if machine.spec().family != A3 {
            return Err(abi::NOT_SUPPORTED);
        }
        self.round_trip(None)?;
        let Some(policy) = new else { return Ok(self.state.dies_independent.into()) };
        machine
            .update(|state| state.dies_independent = policy == 1)
            .map_err(|_| abi::INNER_ERROR)?;
        Ok(policy)
    }

    /// The driver reports every failure to read the codes as the generic `INNER_ERROR`.
    pub fn fault_codes(&mut self, target: Target) -> Reply<Vec<c_uint>> {
        self.table()?.logical(target)?;
        let chip = self.chip(target).map_err(|_| abi::INNER_ERROR)?;
        self.ask_mcu_of_950(chip.chip.physical).map_err(|_| abi::INNER_ERROR)?;
        let chip = chip.state()?;
        Ok(chip.faults.keys().chain(chip.mcu_faults.keys()).copied().collect())
    }
}

fn or_unsupported<T>(value: Option<T>) -> Reply<T> {
    value.ok_or(abi::NOT_SUPPORTED)
}

impl ResolvedChip {
    pub fn state(&self) -> Reply<&ChipState> {
        self.state.chips.get(&self.chip.physical.into()).ok_or(abi::INNER_ERROR)
    }

    /// The number in the chip's die id: the physical id of its first slot, unless it is a spare.
    pub fn die(&self) -> u32 {
        self.state.die(self.chip.physical.into())
    }

    pub fn require_family(&self, families: &[Family]) -> Reply {
        if families.contains(&self.spec.family) { Ok(()) } else { Err(abi::NOT_SUPPORTED) }
    }

    pub fn readings(&self) -> Reply<Readings> {
        Ok(Readings::now(&self.spec.readings, self.chip.physical, self.state()?))
    }

    fn measured(&self, value: f64) -> c_int {
        if self.returns_sentinel { MCU_READ_FAILED } else { value.round() as c_int }
    }

    pub fn info(&self) -> abi::ChipInfoV2 {
        let base = abi::ChipInfo {
            chip_type: c_text("Ascend"),
            chip_name: c_text(&self.spec.chip_name),
            chip_ver: c_text("V1"),
            aicore_cnt: self.spec.cores.unwrap_or(0),
        };
        abi::ChipInfoV2 { base, npu_name: c_text(if self.spec.family == A3 { "9372" } else { "" }) }
    }

    pub fn board(&self) -> abi::BoardInfo {
        let slot_id = self.chip.card.map_or(self.chip.physical.into(), u32::from);
        abi::BoardInfo { board_id: self.spec.board_id, slot_id, ..Plain::zeroed() }
    }

    pub fn mainboard_id(&self) -> Reply<c_uint> {
        or_unsupported(self.spec.mainboard_id)
    }

    pub fn product(&self) -> Reply<&str> {
        or_unsupported(self.spec.products.get(&self.chip.physical).or(self.spec.product.as_ref()))
            .map(String::as_str)
    }

    pub fn die_id(&self, kind: c_int) -> Reply<abi::DieId> {
        match kind {
            0 => self.require_family(&[A910a]),
            abi::DIE_VDIE => self.require_family(&[A310, A310p, A910a, A910b, A3]),
            abi::DIE_DDIE => self.require_family(&[A950]),
            _ => Err(abi::INVALID_PARAMETER),
        }?;
        let die = self.die();
        Ok(abi::DieId {
            words: [0x5EED_0000 | die, self.spec.board_id, 0x0A0B_0C0D, 0x2000, 0xC0DE],
        })
    }

    pub fn pcie(&self) -> Reply<abi::PcieInfo> {
        let bus = or_unsupported(self.chip.pci_bus)?.into();
        Ok(abi::PcieInfo { vendor_id: 0x19e5, bus, ..Plain::zeroed() })
    }

    pub fn super_pod(&self) -> Reply<abi::SuperPodInfo> {
        let pod = or_unsupported(self.spec.super_pod)?;
        let (card, die) = (u32::from(self.chip.card.unwrap_or(0)), self.index_on_card);
        Ok(abi::SuperPodInfo {
            sdid: pod.server_index << 22 | card << 18 | die << 16 | (card * 2 + die),
            super_pod_size: pod.size,
            super_pod_id: pod.id,
            server_index: pod.server_index,
            super_pod_type: pod.kind,
            ..Plain::zeroed()
        })
    }

    pub fn address(&self, is_v6: c_int) -> Reply<abi::IpAddress> {
        if !self.spec.roce {
            return Err(abi::NOT_SUPPORTED);
        }
        let [a, b, c, d] = self.chip.address();
        let bytes = [a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        if is_v6 == 0 { Ok(abi::IpAddress { bytes, is_v6 }) } else { Err(abi::NOT_CONFIGURED) }
    }

    pub fn celsius(&self) -> Reply<c_int> {
        Ok(self.measured(self.readings()?.celsius))
    }

    pub fn centivolts(&self) -> Reply<c_uint> {
        Ok(self.measured(self.readings()?.volts * 100.0).cast_unsigned())
    }

    pub fn deciwatts(&self, through_mcu: bool) -> Reply<c_int> {
        self.require_family(if through_mcu {
            &[A310, A310p]
        } else {
            &[A310, A910a, A910b, A3, A950]
        })?;
        Ok(self.measured(self.readings()?.watts * 10.0))
    }

    pub fn megahertz(&self, kind: c_int) -> Reply<c_uint> {
        match kind {
            abi::FREQUENCY_CORE => Ok(self.readings()?.megahertz as c_uint),
            abi::FREQUENCY_CORE_RATED => Ok(self.spec.readings.megahertz[1] as c_uint),
            _ => Err(abi::NOT_SUPPORTED),
        }
    }

    pub fn utilization(&self, kind: c_int) -> Reply<c_uint> {
        let load = self.readings()?.load;
        let share = match kind {
            abi::UTILIZATION_CORE => load,
            abi::UTILIZATION_HBM => {
                self.hbm().map(|hbm| hbm.used_mb as f64 / hbm.size_mb as f64)?
            }
            abi::UTILIZATION_VECTOR => {
                self.require_family(&[A310p, A910b, A3, A950]).map(|()| load * 0.4)?
            }
            abi::UTILIZATION_OVERALL => {
                self.require_family(&[A910b, A3, A950]).map(|()| load * 0.95)?
            }
            abi::UTILIZATION_CUBE => self.require_family(&[A950]).map(|()| load * 0.8)?,
            _ => return Err(abi::NOT_SUPPORTED),
        };
        Ok(self.measured(share * 100.0).cast_unsigned())
    }

    fn multi_utilization(&self) -> Reply<abi::MultiUtilization> {
        self.require_family(&[A910b, A3, A950])?;
        let load = self.readings()?.load;
        let [cube, vector, core, overall] =
            [80.0, 40.0, 100.0, 95.0].map(|full| self.measured(load * full).cast_unsigned());
        Ok(abi::MultiUtilization { cube, vector, core, overall, ..Plain::zeroed() })
    }

    pub fn hbm(&self) -> Reply<abi::HbmInfo> {
        let (size_mb, now) = (or_unsupported(self.spec.hbm_mb)?, self.readings()?);
        let held = self.state()?.held;
        let size_mb = held.total_memory_mb.unwrap_or(size_mb);
        // On a chip that also has DDR, the chip's operating system uses DDR and not HBM.
        let system = self.spec.ddr_mb.map_or(0, |_| self.spec.readings.idle_memory_mb);
        Ok(abi::HbmInfo {
            size_mb,
            megahertz: 1600,
            used_mb: size_mb.min(held.used_memory_mb.unwrap_or(now.used_memory_mb - system)),
            celsius: self.measured(now.celsius - 2.0),
            bandwidth_percent: (now.load * 60.0) as c_uint,
        })
    }

    pub fn ddr(&self) -> Reply<abi::DdrInfo> {
        let size_mb = or_unsupported(self.spec.ddr_mb)?;
        let held = self.state()?.held;
        let (size_mb, used) = match self.spec.hbm_mb {
            Some(_) => (size_mb, self.spec.readings.idle_memory_mb),
            None => (
                held.total_memory_mb.unwrap_or(size_mb),
                held.used_memory_mb.unwrap_or(self.readings()?.used_memory_mb),
            ),
        };
        Ok(abi::DdrInfo { size_mb, available_mb: size_mb.saturating_sub(used), ..Plain::zeroed() })
    }

    pub fn ecc(&self, kind: c_int) -> Reply<abi::EccInfo> {
        match kind {
            abi::ECC_HBM => self.require_family(&[A910a, A910b, A3, A950]),
            abi::ECC_DDR => self.require_family(&[A310p]),
            _ => Err(abi::NOT_SUPPORTED),
        }?;
        let first_errors = if self.die() < FIRST_SPARE { self.die() % 4 } else { 0 };
        let before = self.state()?.held.ecc.unwrap_or([1, 0, 0, first_errors, 0, 0, 0]);
        let wear = &self.state()?.wear;
        let ([single, double], retired) = (wear.since_boot, wear.retired.len() as u32);
        let added = [0, single, double, wear.single_bit_errors, retired, 0, retired];
        let counts: [u32; 7] =
            std::array::from_fn(|index| before[index].saturating_add(added[index]));
        Ok(abi::EccInfo {
            enable_flag: (counts[0] != 0).into(),
            single_bit: counts[1],
            double_bit: counts[2],
            total_single_bit: counts[3],
            total_double_bit: counts[4],
            single_bit_isolated_pages: counts[5],
            double_bit_isolated_pages: counts[6],
        })
    }

    pub fn processes(&self) -> Reply<Vec<abi::ProcessInfo>> {
        let all = self.state()?.processes.iter().take(MAX_PROCESSES);
        Ok(all
            .map(|process| abi::ProcessInfo {
                pid: process.pid,
                memory_bytes: process.memory_mb << 20,
            })
            .collect())
    }
}
