//! The sizes into which each family splits, and the vendor's names for them.

use std::ops::Range;

use crate::{Identity, PhysicalId, Template};

const FIRST_NUMBER: u32 = 100;
const NUMBERS_PER_CHIP: u32 = 16;

/// Which table a family's templates come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Splitting {
    Never,
    As310P,
    As910A,
    As910B,
}

/// Name, AI cores, and MiB on the family's usual chip.
type Table = &'static [(&'static str, u32, u64)];

const ASCEND_310P: Table = &[
    ("vir01", 1, 3072),
    ("vir02", 2, 6144),
    ("vir02_1c", 2, 6144),
    ("vir04", 4, 12288),
    ("vir04_3c", 4, 12288),
    ("vir04_3c_ndvpp", 4, 12288),
    ("vir04_4c_dvpp", 4, 12288),
];
const ASCEND_910A: Table =
    &[("vir02", 2, 2048), ("vir04", 4, 4096), ("vir08", 8, 8192), ("vir16", 16, 16384)];
const CORES_24: Table = &[("vir06_1c_16g", 6, 15360), ("vir12_3c_32g", 12, 30720)];
const CORES_20: Table = &[("vir05_1c_16g", 5, 15360), ("vir10_3c_32g", 10, 30720)];
const CORES_20_SMALL: Table = &[
    ("vir05_1c_8g", 5, 7168),
    ("vir10_3c_16g", 10, 14336),
    ("vir10_3c_16g_nm", 10, 14336),
    ("vir10_4c_16g_m", 10, 14336),
];

/// The library chooses a 910B's templates by its board id alone (`dcmi_virtual_intf.c`).
fn of_910b_board(board_id: u32) -> Option<Table> {
    match board_id {
        0x13 | 0x30 | 0x31 | 0x39 | 0x3A | 0x43 | 0x50 | 0x51 => Some(CORES_24),
        0x10 | 0x12 | 0x32 | 0x38 | 0x3B | 0x3E | 0x42 | 0x53 => Some(CORES_20),
        0x11 | 0x28 | 0x29 | 0x33 | 0x34 | 0x37 | 0x3C | 0x3D | 0x40 | 0x41 | 0x52 | 0x54 => {
            Some(CORES_20_SMALL)
        }
        _ => None,
    }
}

impl Splitting {
    /// The partition numbers that a caller may choose for this chip. The kernel refuses all others.
    pub fn numbers(self, physical: PhysicalId) -> Range<u32> {
        let first = FIRST_NUMBER + NUMBERS_PER_CHIP * physical.0;
        if self == Self::Never { 0..0 } else { first..first + NUMBERS_PER_CHIP }
    }

    /// Whether the driver reports each partition's load and memory use.
    pub fn measures_use(self) -> bool {
        self == Self::As310P
    }

    pub fn templates(self, chip: &Identity) -> Vec<Template> {
        let mib = chip.hbm_mib.or(chip.ddr_mib);
        let cores = chip.splittable_cores.or(chip.cores);
        let (table, memory_percent) = match self {
            _ if cores == Some(0) => return Vec::new(),
            Self::Never => return Vec::new(),
            Self::As310P if mib.is_some_and(|mib| mib > 24 << 10) => (ASCEND_310P, 200),
            Self::As310P => (ASCEND_310P, 100),
            Self::As910A if mib.is_some_and(|mib| mib <= 16 << 10) => (ASCEND_910A, 50),
            Self::As910A => (ASCEND_910A, 100),
            Self::As910B => match chip.board_id.and_then(of_910b_board) {
                Some(table) => (table, 100),
                None if cores >= Some(24) => (CORES_24, 100),
                None if mib.is_some_and(|mib| mib <= 32 << 10) => (CORES_20_SMALL, 100),
                None => (CORES_20, 100),
            },
        };
        let template = |&(name, cores, mib): &(&str, u32, u64)| Template {
            name: name.to_owned(),
            cores,
            memory_mib: mib * memory_percent / 100,
        };
        table.iter().map(template).collect()
    }
}

/// The end of a resource's name: `vir04_3c_ndvpp` is `4c.3cpu.ndvpp`. `None` for any other form,
/// since the driver's text must not reach a resource name unchecked.
pub fn size_name(template: &str) -> Option<String> {
    let mut parts = template.strip_prefix("vir")?.split('_');
    let cores: u8 = parts.next()?.parse().ok()?;
    let count = |part: &str, unit| part.strip_suffix(unit)?.parse::<u8>().ok();
    parts.try_fold(format!("{cores}c"), |name, part| {
        Some(match part {
            "ndvpp" | "nm" => format!("{name}.ndvpp"),
            "dvpp" | "m" => format!("{name}.dvpp"),
            _ if part.ends_with('c') => format!("{name}.{}cpu", count(part, 'c')?),
            _ => format!("{name}.{}g", count(part, 'g')?),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_the_vendors_names() {
        for (template, size) in [
            ("vir01", "1c"),
            ("vir16", "16c"),
            ("vir02_1c", "2c.1cpu"),
            ("vir04_3c_ndvpp", "4c.3cpu.ndvpp"),
            ("vir04_4c_dvpp", "4c.4cpu.dvpp"),
            ("vir03_1c_8g", "3c.1cpu.8g"),
            ("vir10_3c_16g_nm", "10c.3cpu.16g.ndvpp"),
            ("vir10_4c_16g_m", "10c.4cpu.16g.dvpp"),
            ("vir12_3c_32g", "12c.3cpu.32g"),
        ] {
            assert_eq!(size_name(template).as_deref(), Some(size));
        }
        for odd in ["", "vir", "vir02_", "vir02_../x", "virtual"] {
            assert_eq!(size_name(odd), None, "{odd}");
        }
    }

    #[test]
    fn cores_memory_and_board_choose_the_table() {
        for (splitting, cores, mib, board, name, memory) in [
            (Splitting::As310P, 8, 21527, 0x64, "vir01", 3072),
            (Splitting::As310P, 8, 44250, 0x6E, "vir01", 6144),
            (Splitting::As910A, 30, 16384, 0x01, "vir02", 1024),
            (Splitting::As910B, 25, 65536, 0x30, "vir06_1c_16g", 15360),
            (Splitting::As910B, 20, 65536, 0x30, "vir06_1c_16g", 15360),
            (Splitting::As910B, 24, 65536, 0xB1, "vir06_1c_16g", 15360),
            (Splitting::As910B, 20, 65536, 0x32, "vir05_1c_16g", 15360),
            (Splitting::As910B, 20, 32768, 0x3C, "vir05_1c_8g", 7168),
            (Splitting::As910B, 20, 65536, 0x29, "vir05_1c_8g", 7168),
        ] {
            let (cores, hbm_mib, board_id) = (Some(cores), Some(mib), Some(board));
            let chip = Identity { cores, hbm_mib, board_id, ..Identity::default() };
            let smallest = &splitting.templates(&chip)[0];
            assert_eq!((&*smallest.name, smallest.memory_mib), (name, memory));
        }
    }
}
