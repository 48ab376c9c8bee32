//! What a container's configuration says about its devices. Its environment is untrusted and may
//! hold secrets, so only the numbers in one variable are kept.

use std::ops::RangeInclusive;
use std::path::PathBuf;

/// Of device nodes, and of entries in the variable.
const MAX_ENTRIES: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub struct Devices {
    /// The character devices that the runtime made in the container. A pod cannot choose them.
    pub nodes: Vec<PathBuf>,
    /// The chips that it asks the vendor's runtime for. Any pod or image can set that variable.
    pub numbers: Vec<RangeInclusive<u32>>,
}

impl Devices {
    /// `environment` has entries of the form `NAME=value`, and the last one of a name counts.
    pub(crate) fn new(
        nodes: impl Iterator<Item = PathBuf>,
        environment: &[String],
        variable: &str,
    ) -> Self {
        let mut entries = environment.iter().rev();
        let value = entries.find_map(|entry| entry.strip_prefix(variable)?.strip_prefix('='));
        Self {
            nodes: nodes.take(MAX_ENTRIES).collect(),
            numbers: value.and_then(parse_numbers).unwrap_or_default(),
        }
    }
}

/// Reads a list such as `0,2-3` or `Ascend910-0,Ascend910-1`. One bad entry voids the list.
fn parse_numbers(list: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let entries: Vec<_> = list.split(',').take(MAX_ENTRIES + 1).collect();
    if entries.len() > MAX_ENTRIES {
        return None;
    }
    entries.into_iter().map(|entry| parse_entry(entry.trim())).collect()
}

fn parse_entry(entry: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = match entry.split_once('-') {
        Some((name, number)) if name.starts_with(char::is_alphabetic) => (number, number),
        Some(range) => range,
        None => (entry, entry),
    };
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(environment: &[&str]) -> Vec<RangeInclusive<u32>> {
        let environment: Vec<_> = environment.iter().map(|&entry| entry.to_owned()).collect();
        Devices::new(std::iter::empty(), &environment, "CHIPS").numbers
    }

    #[test]
    fn numbers_ranges_and_ids_are_read_from_the_last_entry_of_exactly_that_name() {
        assert_eq!(numbers(&["CHIPS=0, 2-3,Ascend910-5,npu-7"]), [0..=0, 2..=3, 5..=5, 7..=7]);
        assert_eq!(numbers(&["CHIPS=0", "CHIPS=1", "CHIPS_OLD=2", "MY_CHIPS=3"]), [1..=1]);
        assert_eq!(numbers(&["CHIPS=0-4294967295"]), [0..=u32::MAX]);
    }

    #[test]
    fn a_list_that_is_malformed_or_too_long_names_no_chip() {
        let long = ["1"; MAX_ENTRIES + 1].join(",");
        for list in ["", "void", "0,", "0,x", "-1", "1-", "0-1-2", "4294967296", "风-", &long] {
            assert_eq!(numbers(&["CHIPS=0", &format!("CHIPS={list}")]), [], "{list}");
        }
    }
}
