//! The device nodes that belong to a function.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::Rule;
use super::function::{Function, names};
use crate::Host;

#[derive(Debug, Default, PartialEq)]
pub struct Nodes {
    /// The nodes that were found, as paths on the host.
    pub found: Vec<PathBuf>,
    /// Whether a node that the rule requires is missing.
    pub incomplete: bool,
}

impl Nodes {
    pub fn find(host: &Host, function: &Function, rule: &Rule) -> Self {
        let own = rule.nodes.iter().map(|pattern| named_under(&function.directory, pattern));
        let shared = rule.shared_nodes.iter().map(|path| vec![path.clone()]);
        // A runtime that is asked to mount a missing node leaves a directory in its place.
        let exists = |path: &PathBuf| host.locate(path).is_some_and(|located| !located.is_dir());
        let mut nodes = Self::default();
        for wanted in own.chain(shared) {
            nodes.incomplete |= wanted.is_empty() || !wanted.iter().all(exists);
            nodes.found.extend(wanted.into_iter().filter(exists));
        }
        nodes.found.sort();
        nodes.found.dedup();
        nodes
    }
}

/// Links are not followed: `subsystem` and `driver` lead to other devices' directories.
fn named_under(directory: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut directories = vec![directory.to_owned()];
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        let children = |parent: &PathBuf| {
            let matching = names(parent).into_iter().filter(|name| fits(part, name));
            matching.map(|name| parent.join(name)).collect::<Vec<_>>()
        };
        directories = directories.iter().flat_map(children).collect();
        directories.retain(|path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()));
    }
    directories.iter().filter_map(|directory| node_of(directory)).collect()
}

fn node_of(directory: &Path) -> Option<PathBuf> {
    let uevent = fs::read_to_string(directory.join("uevent")).ok()?;
    let name = Path::new(uevent.lines().find_map(|line| line.strip_prefix("DEVNAME="))?);
    let stays_in_dev = name.components().all(|part| matches!(part, Component::Normal(_)));
    stays_in_dev.then(|| Path::new("/dev").join(name))
}

/// `*` stands for any run of characters.
fn fits(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    let rest = pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::fits;

    #[test]
    fn a_star_stands_for_any_run_of_characters() {
        for pattern in ["xdma0_user", "*", "xdma*", "*_user", "xdma*_user", "x*0*r", "xdma0_user*"]
        {
            assert!(fits(pattern, "xdma0_user"), "{pattern}");
        }
        for pattern in ["xdma", "user*", "*xdma", "xdma0_*_user", "x*1*r", "xdma0_user*r"] {
            assert!(!fits(pattern, "xdma0_user"), "{pattern}");
        }
    }
}
