//! The host's `/dev/davinciN`. A chip has its node before it is ready and keeps it when it is lost,
//! so the nodes show the chips that the library leaves out.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::sys::stat::minor;

use super::binding::{Address, Dcmi, Generation};
use crate::{Host, LogicalId, PhysicalId};

pub struct ChipNodes {
    pub count: usize,
    /// The number in the name of each node whose chip is known.
    pub numbers: BTreeMap<PhysicalId, u32>,
    /// Looked up only if there are more nodes than listed chips.
    pub logical_ids: BTreeMap<PhysicalId, LogicalId>,
}

struct Node {
    number: u32,
    /// The node's minor number. `None` for a plain file, as in a simulated or copied `/dev`.
    minor: Option<u32>,
}

impl ChipNodes {
    pub fn survey(host: &Host, dcmi: &Dcmi, listed: &[Address]) -> Self {
        let nodes = nodes(host);
        let numbers: BTreeMap<_, _> = match dcmi.generation {
            Generation::Cards => {
                nodes.iter().map(|node| (PhysicalId(node.number), node.number)).collect()
            }
            Generation::Flat => by_minor(&nodes).unwrap_or_else(|| {
                let ids = nodes.iter().map(|node| LogicalId(node.number));
                let unlisted = ids.filter(|id| listed.iter().all(|at| at.logical != *id));
                unlisted.filter_map(|id| Some((dcmi.physical_id(id).ok()?, id.0))).collect()
            }),
        };
        let chips = numbers.keys().filter(|_| nodes.len() > listed.len());
        let logical_ids =
            chips.filter_map(|chip| Some((*chip, dcmi.logical_id(*chip).ok()?))).collect();
        Self { count: nodes.len(), numbers, logical_ids }
    }
}

fn nodes(host: &Host) -> Vec<Node> {
    let node = |path: std::path::PathBuf| {
        let number = path.file_name()?.to_str()?.strip_prefix("davinci")?.parse::<u8>().ok()?;
        // A runtime that is asked to mount a missing node leaves a directory in its place.
        let file = host.locate(&path)?.metadata().ok().filter(|file| !file.is_dir())?;
        let minor = file.file_type().is_char_device().then(|| minor(file.rdev()) as u32);
        Some(Node { number: number.into(), minor })
    };
    host.entries("/dev").into_iter().filter_map(node).collect()
}

/// A 950's node is named after the host's logical id, which need not be ours. Its minor number is
/// the physical id. `None` unless each node has a minor number of its own.
fn by_minor(nodes: &[Node]) -> Option<BTreeMap<PhysicalId, u32>> {
    let mut seen = BTreeSet::new();
    let owner = |node: &Node| {
        let minor = node.minor.filter(|minor| *minor <= u8::MAX.into() && seen.insert(*minor))?;
        Some((PhysicalId(minor), node.number))
    };
    nodes.iter().map(owner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minor_numbers_name_the_chips_only_if_each_node_has_its_own() {
        let owners = |minors: [Option<u32>; 3]| {
            let nodes = (0..).zip(minors).map(|(number, minor)| Node { number, minor });
            let found = by_minor(&Vec::from_iter(nodes))?;
            Some(Vec::from_iter(found.into_iter().map(|(chip, number)| (chip.0, number))))
        };
        assert_eq!(owners([Some(0), Some(2), Some(1)]), Some(vec![(0, 0), (1, 2), (2, 1)]));
        assert_eq!(owners([Some(5), Some(5), Some(5)]), None);
        assert_eq!(owners([Some(0), None, Some(1)]), None);
    }
}
