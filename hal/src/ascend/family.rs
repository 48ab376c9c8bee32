//! The chip families and the boards they come on. A new server is a row in [`BOARDS`].

use std::ffi::c_int;
use std::ops::RangeInclusive;

use super::abi::{
    COMPONENT_HILINK, COMPONENT_IMU, COMPONENT_XLOADER, UTILIZATION_CORE, UTILIZATION_CUBE,
    UTILIZATION_OVERALL, UTILIZATION_VECTOR,
};
use super::binding::Generation;
use super::templates::Splitting;
use crate::{
    CardPosition, Device, Group, Memory, Packing, PhysicalId, Quantity, ResetChannel, ResetPlan,
    Wiring,
};

#[derive(Debug, PartialEq)]
pub struct Family {
    /// The resource's name after `huawei.com/`, and the prefix of device ids.
    pub kind: &'static str,
    pub name: &'static str,
    pub memories: &'static [Memory],
    pub ecc: Option<Memory>,
    pub loads: &'static [(Quantity, c_int)],
    /// Only the card's MCU measures power.
    pub card_power: bool,
    /// The groups of readings about its links and ports.
    pub links: &'static [Group],
    pub splitting: Splitting,
    pub sharing: Sharing,
    /// A card's two dies go to one container, unless the driver is told otherwise.
    pub paired_dies: bool,
    pub firmware_component: c_int,
    pub tells_throttle_cause: bool,
    /// The library has the FEC counters of its RoCE port.
    pub counts_fec: bool,
}

/// How the vendor's software lets containers share a whole chip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Never,
    Freely,
    ByQuota,
}

const CORE: (Quantity, c_int) = (Quantity::CorePercent, UTILIZATION_CORE);
const VECTOR: (Quantity, c_int) = (Quantity::VectorPercent, UTILIZATION_VECTOR);
const CUBE: (Quantity, c_int) = (Quantity::CubePercent, UTILIZATION_CUBE);
const OVERALL: (Quantity, c_int) = (Quantity::OverallPercent, UTILIZATION_OVERALL);

const ASCEND_310: Family = Family {
    kind: "Ascend310",
    name: "Ascend310",
    memories: &[Memory::Ddr],
    ecc: None,
    loads: &[CORE, VECTOR],
    card_power: false,
    links: &[],
    splitting: Splitting::Never,
    sharing: Sharing::Never,
    paired_dies: false,
    firmware_component: COMPONENT_XLOADER,
    tells_throttle_cause: false,
    counts_fec: false,
};
const ASCEND_310P: Family = Family {
    kind: "Ascend310P",
    name: "Ascend310P",
    ecc: Some(Memory::Ddr),
    card_power: true,
    splitting: Splitting::As310P,
    sharing: Sharing::Freely,
    firmware_component: COMPONENT_HILINK,
    ..ASCEND_310
};
const ASCEND_910A: Family = Family {
    name: "Ascend910",
    memories: &[Memory::Hbm, Memory::Ddr],
    loads: &[CORE],
    links: &[Group::Traffic, Group::Roce, Group::Optical],
    splitting: Splitting::As910A,
    sharing: Sharing::Never,
    firmware_component: COMPONENT_IMU,
    tells_throttle_cause: false,
    counts_fec: false,
    ..ASCEND_910B
};
const ASCEND_910B: Family = Family {
    kind: "Ascend910",
    name: "Ascend910B",
    memories: &[Memory::Hbm],
    ecc: Some(Memory::Hbm),
    loads: &[CORE, VECTOR, CUBE, OVERALL],
    card_power: false,
    links: &[Group::Traffic, Group::Roce, Group::Optical, Group::Hccs, Group::Pcie],
    splitting: Splitting::As910B,
    sharing: Sharing::ByQuota,
    paired_dies: false,
    firmware_component: COMPONENT_HILINK,
    tells_throttle_cause: true,
    counts_fec: true,
};
const ASCEND_A3: Family = Family {
    name: "Ascend910A3",
    links: &[Group::Traffic, Group::Roce, Group::Optical, Group::Hccs, Group::Sio],
    paired_dies: true,
    ..ASCEND_910B
};
const ASCEND_950: Family = Family {
    kind: "npu",
    name: "Ascend950",
    links: &[Group::Traffic, Group::Optical, Group::Pcie, Group::Sio, Group::Ub],
    splitting: Splitting::Never,
    counts_fec: false,
    ..ASCEND_910B
};

/// The kinds of chip that a name, and for A3 a board id, can tell apart.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Chip {
    A310,
    A310P,
    A910A,
    A910B,
    A3,
    A950,
}

type Ids = &'static [RangeInclusive<u32>];

#[derive(Debug)]
enum Match {
    Any,
    Board(Ids),
    Mainboard(Ids),
}

#[derive(Debug)]
enum Links {
    None,
    /// The chips of one card form a wiring group.
    Card(Packing),
    /// Each run of this many consecutive physical ids forms a wiring group.
    Runs(u32, Packing),
}

/// The chips that one in-band reset affects.
#[derive(Clone, Copy, Debug)]
enum ResetScope {
    One,
    /// A card of this many chips.
    WholeCard(usize),
    /// A run of this many consecutive physical ids.
    Run(u32),
    Server,
    /// Both dies of cards k and k + 4.
    CardPair,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Network {
    Absent,
    /// The board has network ports, but the driver does not report their health.
    Unchecked,
    Checked,
}

const IN_BAND: &[ResetChannel] = &[ResetChannel::InBand];
const OUT_OF_BAND: &[ResetChannel] = &[ResetChannel::OutOfBand];
/// The driver allows an out-of-band reset on the Arm A3 servers and on 950 mainboards below 0x40.
const EITHER: &[ResetChannel] = &[ResetChannel::InBand, ResetChannel::OutOfBand];

#[derive(Debug)]
pub struct Board {
    pub name: &'static str,
    chip: Chip,
    when: Match,
    links: Links,
    reset_scope: ResetScope,
    channels: &'static [ResetChannel],
    network: Network,
    /// Whether the driver has figures for its PCIe link.
    pcie: bool,
    first_hccs_link: usize,
    /// The stem of a 950 card's topology file. Servers name theirs by super pod type.
    pub topology_file: Option<&'static str>,
}

const fn board(
    name: &'static str,
    chip: Chip,
    when: Match,
    links: Links,
    reset_scope: ResetScope,
    channels: &'static [ResetChannel],
) -> Board {
    Board {
        name,
        chip,
        when,
        links,
        reset_scope,
        channels,
        network: Network::Checked,
        pcie: true,
        first_hccs_link: 1,
        topology_file: None,
    }
}

const A3_BOARDS: Ids = &[0xB0..=0xB4, 0xD1..=0xD1, 0xD3..=0xD3, 0x81..=0x81, 0x83..=0x83];

/// The first row that matches wins. Board ids repeat across families.
#[rustfmt::skip]
const BOARDS: &[Board] = {
    use {ResetScope::*, Chip::*, Links::{Card, Runs}, Network::{Absent, Unchecked}, Packing::*};
    use Match::{Any, Board as Id, Mainboard};
    &[
        board("Atlas 300I", A310, Any, Card(SinglesKeepPairs), WholeCard(4), IN_BAND),
        board("Atlas 300I Duo", A310P, Id(&[0x97..=0x97, 0x99..=0x99]), Card(Tightest), WholeCard(2), IN_BAND),
        board("Atlas 300I Pro or 300V", A310P, Id(&[0x64..=0x64, 0x68..=0x68, 0x6E..=0x6E]), Links::None, One, IN_BAND),
        board("Atlas 300T", A910A, Id(&[0x01..=0x01, 0x03..=0x03, 0x06..=0x06]), Links::None, Run(4), IN_BAND),
        board("Atlas 800", A910A, Id(&[0x02..=0x02, 0x21..=0x21, 0x24..=0x24, 0x27..=0x28]), Runs(4, KeepPairs), Run(4), IN_BAND),
        Board { network: Absent, ..board("Atlas 300I A2", A910B, Id(&[0x28..=0x29]), Links::None, One, OUT_OF_BAND) },
        board("Atlas 300T A2", A910B, Id(&[0x10..=0x13]), Links::None, One, OUT_OF_BAND),
        board("Atlas 800I A2 without HCCS", A910B, Id(&[0x33..=0x33, 0x3C..=0x3C]), Links::None, One, IN_BAND),
        // The vendor's driver and plugin disagree on which chips a reset affects here, so assume
        // the worse case.
        board("Atlas 800I A2 without HCCS", A910B, Id(&[0x37..=0x37]), Links::None, Server, IN_BAND),
        board("Atlas 800 or 900 A2", A910B, Id(&[0x30..=0x34, 0x38..=0x3E, 0x40..=0x43]), Runs(8, Tightest), Server, IN_BAND),
        board("Atlas 200T A2 Box16", A910B, Id(&[0x50..=0x54]), Runs(8, Mirrored), Server, IN_BAND),
        // The 9000 A3.
        Board { first_hccs_link: 2, ..board("Atlas A3", A3, Mainboard(&[0x1C..=0x1D]), Runs(2, Tightest), Run(2), EITHER) },
        board("Atlas A3", A3, Mainboard(&[0x14..=0x14, 0x18..=0x19]), Runs(2, Tightest), CardPair, EITHER),
        board("Atlas A3", A3, Any, Runs(2, Tightest), CardPair, IN_BAND),
        Board { network: Absent, topology_file: Some("350_1"), ..board("Atlas 350", A950, Mainboard(&[0x68..=0x68]), Links::None, One, IN_BAND) },
        Board { network: Unchecked, ..board("Atlas 350, in pairs", A950, Mainboard(&[0x6A..=0x6B]), Runs(2, Tightest), One, IN_BAND) },
        Board { network: Unchecked, topology_file: Some("350_3"), ..board("Atlas 350, in fours", A950, Mainboard(&[0x6C..=0x6C]), Runs(4, Tightest), One, IN_BAND) },
        Board { pcie: false, ..board("Atlas 850", A950, Mainboard(&[0x21..=0x2F]), Runs(8, Tightest), One, EITHER) },
        Board { pcie: false, ..board("Atlas 850", A950, Mainboard(&[0x40..=0x40, 0x42..=0x42]), Runs(8, Tightest), One, IN_BAND) },
        Board { pcie: false, ..board("Atlas 950 SuperPoD", A950, Mainboard(&[0x03..=0x03, 0x05..=0x05, 0x07..=0x07]), Runs(8, Tightest), One, EITHER) },
        board("Ascend 950 server", A950, Mainboard(&[0x44..=0x44, 0x46..=0x46, 0x48..=0x48]), Links::None, One, IN_BAND),
    ]
};

fn among(ids: Ids, id: Option<u32>) -> bool {
    id.is_some_and(|id| ids.iter().any(|range| range.contains(&id)))
}

fn recognise(name: &str, board_id: Option<u32>) -> Option<Chip> {
    let numbered = |prefix| {
        name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    // `I2` and `A2G` are the names in rebranded drivers. A bare `910B` is a first-generation chip.
    Some(match name {
        _ if name == "Ascend910" || among(A3_BOARDS, board_id) => Chip::A3,
        _ if name.starts_with("Ascend950") => Chip::A950,
        _ if name.starts_with("310P") || name.starts_with("I2") => Chip::A310P,
        "310" => Chip::A310,
        _ if numbered("910B") || numbered("A2G") => Chip::A910B,
        "910" | "910A" | "910B" | "910ProA" | "910ProB" | "910PremiumA" => Chip::A910A,
        _ => return None,
    })
}

/// A chip that is not recognised gets the nearest family, so that it can be offered, and no board.
pub fn classify(
    generation: Generation,
    name: &str,
    board_id: Option<u32>,
    mainboard_id: Option<u32>,
) -> (&'static Family, Option<&'static Board>) {
    let chip = recognise(name, board_id);
    let family = match chip {
        _ if generation == Generation::Flat => &ASCEND_950,
        Some(Chip::A310) => &ASCEND_310,
        Some(Chip::A310P) => &ASCEND_310P,
        Some(Chip::A910A) => &ASCEND_910A,
        Some(Chip::A910B) => &ASCEND_910B,
        Some(Chip::A3) => &ASCEND_A3,
        Some(Chip::A950) => &ASCEND_950,
        None if name.contains("310") => &ASCEND_310,
        None => &ASCEND_910B,
    };
    let board = BOARDS.iter().filter(|row| Some(row.chip) == chip).find(|row| match row.when {
        Match::Any => true,
        Match::Board(ids) => among(ids, board_id),
        Match::Mainboard(ids) => among(ids, mainboard_id),
    });
    (family, board)
}

/// Whether a reset of this chip takes it off the bus in one step, and back in another. An A3's
/// in-band reset does so too, inside the library.
pub fn can_be_left_off_bus(device: &Device) -> bool {
    let channels = device.reset.as_ref().map_or(&[][..], |plan| &plan.channels);
    device.identity.family == ASCEND_A3.name || channels.contains(&ResetChannel::OutOfBand)
}

impl Board {
    pub fn reset_plan(
        &self,
        physical: PhysicalId,
        card: Option<CardPosition>,
    ) -> Option<ResetPlan> {
        let group = match self.reset_scope {
            ResetScope::One => physical.0,
            ResetScope::WholeCard(_) => card?.card.0,
            ResetScope::Run(size) => physical.0 / size,
            ResetScope::Server => 0,
            ResetScope::CardPair => physical.0 / 2 % 4,
        };
        Some(ResetPlan { group, channels: self.channels.to_vec() })
    }

    pub fn reset_group_size(&self) -> Option<usize> {
        match self.reset_scope {
            ResetScope::One => Some(1),
            ResetScope::WholeCard(size) => Some(size),
            ResetScope::Run(size) => Some(size as usize),
            ResetScope::Server => None,
            ResetScope::CardPair => Some(4),
        }
    }

    /// Whether this board has the hardware that `group`, one of its family's groups, reads.
    pub fn has(&self, group: Group) -> bool {
        match group {
            Group::Traffic | Group::Roce | Group::Optical => self.network != Network::Absent,
            Group::Pcie => self.pcie,
            _ => true,
        }
    }

    /// Whether the driver checks the network of this board's chips.
    pub fn checks_network(&self) -> bool {
        self.network == Network::Checked
    }

    /// Whether its chips have links of their own to each other.
    pub fn joins_chips(&self) -> bool {
        !matches!(self.links, Links::None)
    }

    /// The HCCS links that lead to other chips.
    pub fn hccs_links(&self) -> RangeInclusive<usize> {
        self.first_hccs_link..=7
    }

    /// The vendor splits a 910A only by hand, and likewise a 300I Duo, whose chips must be alike.
    pub fn splits_on_demand(&self) -> bool {
        self.chip != Chip::A910A && !matches!(self.links, Links::Card(_))
    }

    /// A 300I Duo refuses a reset that names its second chip.
    pub fn resets_by_first_chip(&self) -> bool {
        self.chip == Chip::A310P
    }

    pub fn wiring(&self, physical: PhysicalId, card: Option<CardPosition>) -> Option<Wiring> {
        match self.links {
            Links::None => None,
            Links::Card(packing) => card.map(|at| Wiring {
                group: at.card.0,
                domain: at.card.0,
                position: at.chip,
                packing,
            }),
            Links::Runs(size, packing) => {
                // All of an A3's cards are connected to one switch.
                let domain = if self.chip == Chip::A3 { 0 } else { physical.0 / size };
                Some(Wiring {
                    group: physical.0 / size,
                    domain,
                    position: physical.0 % size,
                    packing,
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_decides_before_a_board_id_that_families_share() {
        for (name, board_id, kind, board) in [
            ("910B", 0x28, "Ascend910", Some("Atlas 800")),
            ("910ProB", 0x28, "Ascend910", Some("Atlas 800")),
            ("910B4", 0x28, "Ascend910", Some("Atlas 300I A2")),
            ("910B2C", 0x51, "Ascend910", Some("Atlas 200T A2 Box16")),
            ("A2G3", 0x3C, "Ascend910", Some("Atlas 800I A2 without HCCS")),
            ("Ascend910", 0xEE, "Ascend910", Some("Atlas A3")),
            ("9392", 0xB1, "Ascend910", Some("Atlas A3")),
            ("I2", 0x97, "Ascend310P", Some("Atlas 300I Duo")),
            ("310B1", 0x01, "Ascend310", None),
            ("910C1", 0x28, "Ascend910", None),
            ("910B9", 0xEE, "Ascend910", None),
        ] {
            let (family, found) = classify(Generation::Cards, name, Some(board_id), None);
            assert_eq!((family.kind, found.map(|row| row.name)), (kind, board), "{name}");
        }
    }
}
