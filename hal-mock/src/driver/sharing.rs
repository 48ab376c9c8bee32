//! The calls that split a chip or share it.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::sync::atomic::Ordering;

use npu_hal::ascend::abi::{self, Plain};

use super::caller::{self, Caller, Claim};
use super::queries::ResolvedChip;
use super::table::Target;
use super::text::c_text;
use super::{Call, Reply};
use crate::machine::CLAIMS;
use crate::spec::Family::{A3, A310p, A910a, A910b, A950};
use crate::state::ChipState;

const DESTROY_ALL: c_uint = 65535;

impl Call {
    /// Changes a chip if the caller is an administrator, then applies `HangAfter` and `FailAfter`.
    fn change<T>(
        &mut self,
        resolved: &ResolvedChip,
        change: impl FnOnce(&mut ChipState) -> Reply<T>,
    ) -> Reply<T> {
        if !matches!(Caller::identify(&self.state), Caller::Administrator) {
            return Err(abi::NOT_PERMITTED);
        }
        let chip = resolved.chip.physical;
        let outcome = self.driver.machine.update_chip(chip.into(), change);
        let outcome = outcome.map_err(|_| abi::INNER_ERROR)?;
        self.apply_troubles_after_effect(chip).and(outcome)
    }

    /// Runs a vNPU change. The real driver rewrites its record of all vNPUs on each change, under a
    /// lock that does not exclude threads of the same process. Concurrent changes therefore damage
    /// the record.
    pub fn rewriting_vnpu_record<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Reply<T>,
    ) -> Reply<T> {
        let others = self.driver.vnpu_changes.fetch_add(1, Ordering::SeqCst);
        let outcome = change(self);
        self.driver.vnpu_changes.fetch_sub(1, Ordering::SeqCst);
        if others > 0 {
            let damaged = self.driver.machine.update(|state| state.vnpu_record_damaged = true);
            damaged.map_err(|_| abi::INNER_ERROR)?;
        }
        outcome
    }

    pub fn make_vnpu(&mut self, target: Target, order: &abi::VdevOrder) -> Reply<abi::VdevMade> {
        let resolved = self.chip(target)?;
        // The open driver has no templates for an A3.
        resolved.require_family(&[A310p, A910a, A910b])?;
        let name = order.template.split(|byte| *byte == 0).next().unwrap_or_default();
        let name = str::from_utf8(name).map_err(|_| abi::INVALID_PARAMETER)?;
        let number = Some(order.number).filter(|number| *number != abi::VDEV_ANY);
        self.change(&resolved, |chip| {
            let made = chip.split(resolved.spec, resolved.chip.physical.into(), number, name);
            let number = made.map_err(|_| abi::INVALID_PARAMETER)?;
            Ok(abi::VdevMade { number, group: chip.vnpus[&number].group, ..Plain::zeroed() })
        })
    }

    pub fn destroy_vnpu(&mut self, target: Target, number: c_uint) -> Reply {
        let resolved = self.chip(target)?;
        resolved.require_family(&[A310p, A910a, A910b, A3])?;
        let claims = self.claims()?;
        self.change(&resolved, |chip| {
            let named = |existing: &u32| number == DESTROY_ALL || *existing == number;
            let to_destroy: Vec<_> = chip.vnpus.keys().copied().filter(named).collect();
            if to_destroy.is_empty() {
                return Err(abi::NO_SUCH_DEVICE);
            }
            for number in to_destroy {
                if chip.vnpus[&number].in_use || caller::is_claimed(&claims, Claim::Vnpu(number))? {
                    return Err(abi::INVALID_PARAMETER);
                }
                chip.vnpus.remove(&number);
            }
            Ok(())
        })
    }

    fn claims(&self) -> Reply<File> {
        File::open(self.driver.machine.dir().join(CLAIMS)).map_err(|_| abi::INNER_ERROR)
    }

    /// Reads whether several containers may open the chip, after setting it if `new` is given.
    pub fn share(&mut self, target: Target, new: Option<c_int>) -> Reply<c_int> {
        let resolved = self.chip(target)?;
        resolved.require_family(&[A310p, A910b, A3, A950])?;
        match new {
            None => Ok(resolved.state()?.shared.into()),
            Some(flag @ (0 | 1)) => self.change(&resolved, |chip| {
                chip.shared = flag == 1;
                Ok(flag)
            }),
            Some(_) => Err(abi::INVALID_PARAMETER),
        }
    }
}

impl ResolvedChip {
    pub fn total_resource(&self) -> Reply<abi::TotalResource> {
        self.require_family(&[A310p, A910a, A910b, A3])?;
        let mut numbers = self.state()?.vnpus.keys().copied();
        Ok(abi::TotalResource {
            vdev_count: numbers.len() as c_uint,
            vdev_ids: std::array::from_fn(|_| numbers.next().unwrap_or(0)),
            ai_cores: self.spec.cores.ok_or(abi::NOT_SUPPORTED)? as f32,
            ..Plain::zeroed()
        })
    }

    pub fn free_resource(&self) -> Reply<abi::FreeResource> {
        self.total_resource()?;
        let (cores, cpus) = self.state()?.free_cores_and_cpus(self.spec);
        let taken = self.state()?.vnpus.values().map(|vnpu| vnpu.memory_mb).sum();
        let computing = abi::Computing {
            ai_cores: cores as f32,
            ai_cpus: cpus as u16,
            memory_mb: self.spec.hbm_mb.or(self.spec.ddr_mb).unwrap_or(0).saturating_sub(taken),
            ..Plain::zeroed()
        };
        Ok(abi::FreeResource { computing, ..Plain::zeroed() })
    }

    pub fn vnpu(&self, number: c_uint) -> Reply<abi::VdevQuery> {
        self.total_resource()?;
        let vnpu = self.state()?.vnpus.get(&number).ok_or(abi::INVALID_PARAMETER)?;
        let computing = abi::Computing {
            ai_cores: vnpu.cores as f32,
            ai_cpus: vnpu.cpus as u16,
            memory_mb: vnpu.memory_mb,
            ..Plain::zeroed()
        };
        Ok(abi::VdevQuery {
            number,
            template: c_text(&vnpu.template),
            in_container: vnpu.in_use.into(),
            function: number.saturating_sub(100) % 16 + 1,
            group: vnpu.group,
            computing,
            ..Plain::zeroed()
        })
    }

    pub fn vnpu_activity(&self, number: c_uint) -> Reply<abi::VdevQuery> {
        self.require_family(&[A310p])?;
        let vnpu = self.vnpu(number)?;
        let total_kb = vnpu.computing.memory_mb << 10;
        let (core_percent, free_kb) =
            if vnpu.in_container == 1 { (80, total_kb / 4) } else { (0, total_kb) };
        let computing = abi::Computing { core_percent, total_kb, free_kb, ..Plain::zeroed() };
        Ok(abi::VdevQuery { number, computing, ..Plain::zeroed() })
    }
}
