//! Splitting a chip into vNPUs. The mock has its own template tables, so that tests catch a mistake
//! in the HAL's.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::spec::{Family, Spec};
use crate::state::{ChipState, Vnpu};

/// A template's name, AI cores, AI CPUs and memory in MB.
type Template = (&'static str, u32, u32, u64);

const CORES_24: [Template; 2] = [("vir06_1c_16g", 6, 1, 15360), ("vir12_3c_32g", 12, 3, 30720)];
const CORES_20: [Template; 2] = [("vir05_1c_16g", 5, 1, 15360), ("vir10_3c_32g", 10, 3, 30720)];
const CORES_20_SMALL: [Template; 4] = [
    ("vir05_1c_8g", 5, 1, 7168),
    ("vir10_3c_16g", 10, 3, 14336),
    ("vir10_3c_16g_nm", 10, 3, 14336),
    ("vir10_4c_16g_m", 10, 4, 14336),
];

pub(crate) fn numbers(physical: u32) -> Range<u32> {
    100 + 16 * physical..116 + 16 * physical
}

impl Spec {
    pub(crate) fn templates(&self) -> Vec<Template> {
        let large = self.hbm_mb.or(self.ddr_mb).is_some_and(|mb| mb > 32768);
        match self.family {
            Family::A310 | Family::A950 => Vec::new(),
            Family::A310p => {
                let per_core = if large { 6144 } else { 3072 };
                let rows = [
                    ("vir01", 1, 1),
                    ("vir02", 2, 2),
                    ("vir02_1c", 2, 1),
                    ("vir04", 4, 4),
                    ("vir04_3c", 4, 3),
                    ("vir04_3c_ndvpp", 4, 3),
                    ("vir04_4c_dvpp", 4, 4),
                ];
                rows.map(|(name, cores, cpus)| (name, cores, cpus, u64::from(cores) * per_core))
                    .into()
            }
            Family::A910a => {
                let per_core = self.hbm_mb.unwrap_or(32768) / 32;
                [("vir02", 2, 1), ("vir04", 4, 1), ("vir08", 8, 3), ("vir16", 16, 7)]
                    .map(|(name, cores, cpus)| (name, cores, cpus, u64::from(cores) * per_core))
                    .into()
            }
            Family::A3 if self.cores >= Some(24) => CORES_24.into(),
            Family::A3 => CORES_20.into(),
            Family::A910b => match self.board_id {
                0x13 | 0x30 | 0x31 | 0x39 | 0x3A | 0x43 | 0x50 | 0x51 => CORES_24.into(),
                0x10 | 0x12 | 0x32 | 0x38 | 0x3B | 0x3E | 0x42 | 0x53 => CORES_20.into(),
                0x11 | 0x28 | 0x29 | 0x33 | 0x34 | 0x37 | 0x3C | 0x3D | 0x40 | 0x41 | 0x52
                | 0x54 => CORES_20_SMALL.into(),
                _ => Vec::new(),
            },
        }
    }

    pub(crate) fn ai_cpus(&self) -> u32 {
        if self.family == Family::A910a { 16 } else { 7 }
    }
}

impl ChipState {
    /// The AI cores and AI CPUs that no vNPU has.
    pub(crate) fn free_cores_and_cpus(&self, spec: &Spec) -> (u32, u32) {
        let all = (spec.cores.unwrap_or(0), spec.ai_cpus());
        self.vnpus.values().fold(all, |(cores, cpus), vnpu| {
            (cores.saturating_sub(vnpu.cores), cpus.saturating_sub(vnpu.cpus))
        })
    }

    /// Creates a vNPU and returns its number. If `number` is `None`, takes the lowest free one.
    pub(crate) fn split(
        &mut self,
        spec: &Spec,
        physical: u32,
        number: Option<u32>,
        template: &str,
    ) -> Result<u32> {
        let templates = spec.templates();
        ensure!(!templates.is_empty(), "chip {physical} cannot be split");
        let Some(&(name, cores, cpus, memory_mb)) =
            templates.iter().find(|(name, ..)| *name == template)
        else {
            let names: Vec<_> = templates.iter().map(|(name, ..)| *name).collect();
            bail!("chip {physical} has no template {template:?}; it has {}", names.join(", "));
        };
        let (free_cores, free_cpus) = self.free_cores_and_cpus(spec);
        ensure!(
            cores <= free_cores && cpus <= free_cpus,
            "{name} needs {cores} AI cores and {cpus} AI CPUs; chip {physical} has {free_cores} \
             and {free_cpus} left"
        );
        let allowed = numbers(physical);
        let fits = |candidate: &u32| {
            !self.vnpus.contains_key(candidate) && number.is_none_or(|wanted| wanted == *candidate)
        };
        let number = allowed.clone().find(fits).with_context(|| {
            format!(
                "chip {physical} needs a free number from {} to {}",
                allowed.start,
                allowed.end - 1
            )
        })?;
        // A group has at least two cores, so two single-core vNPUs share a group.
        let cores_in = |group| -> u32 {
            self.vnpus.values().filter(|vnpu| vnpu.group == group).map(|vnpu| vnpu.cores).sum()
        };
        let half_full = (0..16).find(|group| cores == 1 && cores_in(*group) == 1);
        let group = half_full.or((0..16).find(|group| cores_in(*group) == 0)).unwrap_or(0);
        let template = name.to_owned();
        self.vnpus.insert(number, Vnpu { template, cores, cpus, memory_mb, group, in_use: false });
        Ok(number)
    }
}
