//! Finds the chips behind the vendor's resource names and ids.

use std::collections::BTreeSet;

const VENDOR: &str = "huawei.com/";

/// Whether it names Ascend chips, or the vNPUs, cores or cards that are named after them.
pub fn is_ascend_resource(resource: &str) -> bool {
    let kind = resource.strip_prefix(VENDOR).and_then(|name| name.split('-').next());
    kind.is_some_and(|kind| kind == "npu" || kind.starts_with("Ascend"))
}

/// Whether it is a resource of vNPUs, such as `huawei.com/Ascend310P-2c`.
pub fn is_vnpu_resource(resource: &str) -> bool {
    resource.split('-').nth(1).is_some_and(starts_with_digit)
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
}

/// The chip that an id names, or is a share or a vNPU of.
pub fn chip_of(id: &str) -> String {
    match id.split('-').collect::<Vec<_>>()[..] {
        [family, chip, _share] if starts_with_digit(chip) => format!("{family}-{chip}"),
        [family, template, _vnpu, chip] if starts_with_digit(template) => {
            let chip = chip.split_once('_').map_or(chip, |(chip, _group)| chip);
            format!("{family}-{chip}")
        }
        _ => id.to_owned(),
    }
}

/// The number of the share that an id names, if it names one.
pub fn share_number(id: &str) -> Option<u16> {
    match id.split('-').collect::<Vec<_>>()[..] {
        [_family, chip, share] if starts_with_digit(chip) => share.parse().ok(),
        _ => None,
    }
}

/// The chips of these ids, each once and in the order of their numbers.
pub fn chips_of(ids: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let chips = ids.into_iter().map(|id| chip_of(id.as_ref()));
    let sorted: BTreeSet<_> = chips.map(|chip| (chip.len(), chip)).collect();
    sorted.into_iter().map(|(_, chip)| chip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_id_leads_to_its_chip() {
        for (id, chip) in [
            ("Ascend910-12", "Ascend910-12"),
            ("Ascend310P-3-99", "Ascend310P-3"),
            ("Ascend310P-4c.3cpu-100-2", "Ascend310P-2"),
            ("Ascend310P-2c-100-5_1", "Ascend310P-5"),
            ("Ascend310P-VPro-3", "Ascend310P-VPro-3"),
            ("pci-0000-3b-00-1", "pci-0000-3b-00-1"),
        ] {
            assert_eq!(chip_of(id), chip);
        }
    }
}
