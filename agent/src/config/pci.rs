//! The `pci` section of the settings file, checked at start.

use std::path::{Component, Path, PathBuf};

use npu_agent_document::{Item, Mistake};
use npu_agent_model::check_label;
use npu_hal::pci::{Id, Rule};
use serde_json::{Map, json};
use thiserror::Error;

const MAX_RULES: usize = 256;
/// For each of a rule's lists.
const MAX_ENTRIES: usize = 64;

/// Rules are numbered from 1.
#[derive(Debug, Error)]
enum PciError {
    #[error("rule {number} ({vendor}:{device}): {why}")]
    BadRule { number: usize, vendor: Id, device: Id, why: RuleError },
    #[error(
        "rule {number} ({vendor}:{device}) overlaps rule {earlier}; tell them apart by \
         subsystem-vendor or subsystem-device"
    )]
    Overlap { number: usize, vendor: Id, device: Id, earlier: usize },
}

#[derive(Debug, Error)]
enum RuleError {
    #[error("a list has over {MAX_ENTRIES} entries")]
    TooManyEntries,
    #[error("resource: {resource:?} {why}")]
    Resource { resource: String, why: &'static str },
    #[error("labels: {0}")]
    Label(String),
    #[error("labels: {0} has the agent's own prefix")]
    ReservedLabel(String),
    #[error("driver: {0:?} is not a name such as xocl")]
    Driver(String),
    #[error("a container would get no device: give nodes, such as drm/renderD*")]
    NoNodes,
    #[error(
        "nodes: {0:?} is not a path under the device's sysfs folder, such as drm/renderD*, with * \
         as its only wildcard; a path in /dev belongs in shared-nodes"
    )]
    Node(String),
    #[error("shared-nodes: {0:?} is not a path in /dev without .. or wildcards")]
    SharedNode(PathBuf),
    #[error("mounts: {0:?} is not a path below / without .. or wildcards")]
    Mount(PathBuf),
}

pub fn read(section: &Item) -> Result<Option<Vec<Rule>>, Mistake> {
    if section.is_absent() {
        return Ok(None);
    }
    let items = section.list();
    if items.len() > MAX_RULES {
        return Err(section.mistake(format_args!("there are over {MAX_RULES} rules")));
    }
    let mut rules = Vec::new();
    for item in items {
        let rule = read_rule(&item)?;
        check(&rule, &rules).map_err(|why| item.mistake(why))?;
        rules.push(rule);
    }
    Ok(Some(rules))
}

fn read_rule(item: &Item) -> Result<Rule, Mistake> {
    let [resource, vendor, device, sub_vendor, sub_device, driver, labels, nodes, shared, mounts] =
        item.keys([
            "resource",
            "vendor",
            "device",
            "subsystem-vendor",
            "subsystem-device",
            "driver",
            "labels",
            "nodes",
            "shared-nodes",
            "mounts",
        ])?;
    let id = |item: &Item| item.text()?.parse::<Id>().map_err(|why| item.mistake(why));
    let optional_id = |item: &Item| (!item.is_absent()).then(|| id(item)).transpose();
    let texts = |list: &Item| -> Result<Vec<String>, Mistake> {
        list.list().iter().map(Item::required).collect()
    };
    let mut label_values = Map::new();
    for (key, value) in labels.distinct_entries()? {
        label_values.insert(key.to_owned(), value.value::<String>()?.unwrap_or_default().into());
    }
    // Outside its own crate, a `Rule` can only be made by deserializing one.
    let rule = json!({
        "resource": resource.text()?,
        "vendor": id(&vendor)?,
        "device": id(&device)?,
        "subsystem-vendor": optional_id(&sub_vendor)?,
        "subsystem-device": optional_id(&sub_device)?,
        "driver": driver.value::<String>()?,
        "labels": label_values,
        "nodes": texts(&nodes)?,
        "shared-nodes": texts(&shared)?,
        "mounts": texts(&mounts)?,
    });
    serde_json::from_value(rule).map_err(|why| item.mistake(why))
}

fn check(rule: &Rule, earlier_rules: &[Rule]) -> Result<(), PciError> {
    let number = earlier_rules.len() + 1;
    let Rule { vendor, device, .. } = *rule;
    check_rule(rule).map_err(|why| PciError::BadRule { number, vendor, device, why })?;
    match earlier_rules.iter().position(|earlier| earlier.overlaps(rule)) {
        Some(index) => Err(PciError::Overlap { number, vendor, device, earlier: index + 1 }),
        None => Ok(()),
    }
}

fn check_rule(rule: &Rule) -> Result<(), RuleError> {
    let Rule { labels, nodes, shared_nodes, mounts, .. } = rule;
    if labels.len().max(nodes.len()).max(shared_nodes.len()).max(mounts.len()) > MAX_ENTRIES {
        return Err(RuleError::TooManyEntries);
    }
    check_resource(&rule.resource)?;
    for (key, value) in labels {
        check_label(key, value).map_err(RuleError::Label)?;
        if key.starts_with("npu-agent.io/") {
            return Err(RuleError::ReservedLabel(key.clone()));
        }
    }
    if let Some(driver) = &rule.driver
        && !is_driver_name(driver)
    {
        return Err(RuleError::Driver(driver.clone()));
    }
    if nodes.is_empty() && shared_nodes.is_empty() {
        return Err(RuleError::NoNodes);
    }
    if let Some(pattern) =
        nodes.iter().find(|pattern| !is_plain(Path::new(&pattern.replace('*', "x"))))
    {
        return Err(RuleError::Node(pattern.clone()));
    }
    if let Some(path) = shared_nodes.iter().find(|path| !is_under("/dev", path)) {
        return Err(RuleError::SharedNode(path.clone()));
    }
    if let Some(path) = mounts.iter().find(|path| !is_under("/", path)) {
        return Err(RuleError::Mount(path.clone()));
    }
    Ok(())
}

fn is_driver_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && c != '/')
}

fn is_under(root: &str, path: &Path) -> bool {
    path.strip_prefix(root).is_ok_and(is_plain)
}

/// Whether the path is relative, and has no `..` and no wildcards.
fn is_plain(path: &Path) -> bool {
    let text = path.to_string_lossy();
    !text.is_empty()
        && !text.contains(|c: char| c.is_control() || "*?[{\\".contains(c))
        && path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// It must suit both kubelet, as an extended resource, and runtimes, as a CDI kind.
fn check_resource(resource: &str) -> Result<(), RuleError> {
    let (domain, kind) = resource.split_once('/').unwrap_or_default();
    let starts_with_letter = |part: &str| part.starts_with(|c: char| c.is_ascii_alphabetic());
    let why = if check_label(resource, "").is_err()
        || !starts_with_letter(domain)
        || !starts_with_letter(kind)
    {
        "is not a name such as xilinx.com/fpga"
    } else if kind.contains('.') {
        "may have no dot after the slash, since CDI allows none"
    } else if domain.ends_with("kubernetes.io") || domain.starts_with("requests.") {
        "is reserved by Kubernetes"
    } else if domain == "huawei.com" && (kind.starts_with("Ascend") || kind.starts_with("npu")) {
        "is reserved for Ascend chips"
    } else {
        return Ok(());
    };
    Err(RuleError::Resource { resource: resource.to_owned(), why })
}

#[cfg(test)]
mod tests {
    use super::super::{Overrides, Settings, SettingsFile};
    use super::*;

    const RULE: &str = "pci:
  - resource: xilinx.com/fpga
    vendor: 10ee
    device: 5010
    nodes: [drm/renderD*]
";

    fn rules(text: &str) -> Result<Vec<Rule>, String> {
        let file = SettingsFile::default().parse(&Ok(Some(text.to_owned())));
        let settings = file.and_then(|file| Settings::resolve(Overrides::default(), file));
        settings.map(|settings| settings.pci).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn an_id_is_hexadecimal_however_it_is_typed() {
        for (typed, id) in [
            ("10ee", 0x10EE),
            ("0x10EE", 0x10EE),
            ("'0X10ee'", 0x10EE),
            ("5010", 0x5010),
            ("1e24", 0x1E24),
            ("0010", 0x10),
            ("0b11", 0xB11),
            ("000e", 0xE),
        ] {
            let text = RULE.replace("5010", typed) + &format!("    subsystem-device: {typed}");
            let rules = rules(&text).unwrap();
            assert_eq!((rules[0].device, rules[0].subsystem_device), (Id(id), Some(Id(id))));
            let sent = serde_json::to_string(&rules).unwrap();
            assert_eq!(serde_json::from_str::<Vec<Rule>>(&sent).unwrap(), rules);
        }
    }

    #[test]
    fn empty_keys_and_unquoted_label_values_are_taken() {
        assert_eq!(rules("pci:"), Ok(Vec::new()));
        let rules = rules(&format!("{RULE}    mounts:\n    labels: {{a: true, b: 1.10}}")).unwrap();
        assert_eq!(Vec::from_iter(rules[0].labels.values()), ["true", "1.10"]);
    }

    #[test]
    fn a_single_rule_or_node_stands_for_a_list_of_one() {
        let single = RULE.replace("- ", "  ").replace("[drm/renderD*]", "drm/renderD*");
        assert_eq!(rules(&single).unwrap(), rules(RULE).unwrap());
    }

    #[test]
    fn a_bad_rule_is_refused_with_its_cause() {
        let swapped = |from, to| RULE.replace(from, to);
        let with = |line| format!("{RULE}    {line}");
        for (text, cause) in [
            (swapped("5010", "10ee:5010"), "\"10ee:5010\" is not a PCI id"),
            (swapped("5010", "20496"), "is not a PCI id"),
            (swapped("    device: 5010\n", ""), "line 2: pci[0].device: expected a single value"),
            (with("subsystem: 000e"), "line 6: pci[0].subsystem: unknown key; the keys here are"),
            (swapped("xilinx.com/", ""), "rule 1 (10ee:5010): resource: \"fpga\" is not a name"),
            (swapped("xilinx", "Xilinx"), "is not a name such as"),
            (swapped("fpga", "fpga=a"), "is not a name such as"),
            (swapped("fpga", "fpga-5.0"), "no dot"),
            (swapped("xilinx.com", "kubernetes.io"), "reserved by Kubernetes"),
            (swapped("xilinx.com/fpga", "huawei.com/Ascend910"), "reserved for Ascend"),
            (with("labels: {a b: c}"), "labels: \"a b\" is not a key"),
            (with("labels: {a: b/c}"), "labels: \"b/c\" is not a value"),
            (with("labels: {npu-agent.io/a: b}"), "own prefix"),
            (with("driver: xocl, xdma"), "is not a name such as xocl"),
            (swapped("[drm/renderD*]", "[]"), "would get no device"),
            (swapped("drm/", "/dev/dri/"), "belongs in shared-nodes"),
            (swapped("drm/", "../*/drm/"), "not a path under"),
            (swapped("D*", "D12?"), "only wildcard"),
            (with("shared-nodes: [/dev/../etc/shadow]"), "not a path in /dev"),
            (with("shared-nodes: [/dev/xclmgmt*]"), "not a path in /dev"),
            (with("mounts: [opt/xilinx]"), "not a path below /"),
            (with("mounts: [/]"), "not a path below /"),
        ] {
            let error = rules(&text).unwrap_err();
            assert!(error.contains(cause), "{text}\n{error}");
        }
    }

    #[test]
    fn two_rules_may_not_match_one_device() {
        let two = |a, b| rules(&format!("{RULE}    {a}\n{}    {b}", &RULE["pci:\n".len()..]));
        for (a, b) in [
            ("", ""),
            ("subsystem-device: 1", ""),
            ("subsystem-device: 1", "subsystem-device: 0x0001"),
            ("subsystem-device: 1", "subsystem-vendor: 2"),
        ] {
            assert!(two(a, b).unwrap_err().contains("rule 2 (10ee:5010) overlaps rule 1"));
        }
        assert_eq!(two("subsystem-device: 1", "subsystem-device: 2").unwrap().len(), 2);
    }
}
