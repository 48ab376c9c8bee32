//! The `pci` section of the settings file, checked at start.

use std::path::{Component, Path};

use npu_hal::pci::Rule;

use super::node::check_label;

const MAX_RULES: usize = 256;
/// For each of a rule's lists.
const MAX_ENTRIES: usize = 64;

pub fn check(rules: &[Rule]) -> Result<(), String> {
    if rules.len() > MAX_RULES {
        return Err(format!("pci has over {MAX_RULES} rules"));
    }
    for (at, rule) in rules.iter().enumerate() {
        let name = format!("pci rule {} ({}:{})", at + 1, rule.vendor, rule.device);
        check_rule(rule).map_err(|why| format!("{name}: {why}"))?;
        if let Some(earlier) = rules[..at].iter().position(|it| it.overlaps(rule)) {
            return Err(format!(
                "{name} overlaps rule {}; tell them apart by subsystem-vendor or subsystem-device",
                earlier + 1
            ));
        }
    }
    Ok(())
}

fn check_rule(rule: &Rule) -> Result<(), String> {
    let Rule { labels, nodes, shared_nodes, mounts, .. } = rule;
    if labels.len().max(nodes.len()).max(shared_nodes.len()).max(mounts.len()) > MAX_ENTRIES {
        return Err(format!("a list has over {MAX_ENTRIES} entries"));
    }
    check_resource(&rule.resource)?;
    for (key, value) in labels {
        check_label(key, value).map_err(|why| format!("labels: {why}"))?;
        if key.starts_with("npu-agent.io/") {
            return Err(format!("labels: {key} has the agent's own prefix"));
        }
    }
    let in_name = |c: char| c.is_ascii_graphic() && c != '/';
    if let Some(driver) =
        rule.driver.as_ref().filter(|it| it.is_empty() || !it.chars().all(in_name))
    {
        return Err(format!("driver: {driver:?} is not a name such as xocl"));
    }
    if nodes.is_empty() && shared_nodes.is_empty() {
        return Err("a container would get no device: give nodes, such as drm/renderD*".to_owned());
    }
    if let Some(pattern) = nodes.iter().find(|it| !is_plain(Path::new(&it.replace('*', "x")))) {
        return Err(format!(
            "nodes: {pattern:?} is not a path under the device's sysfs folder, such as \
             drm/renderD*, with * as its only wildcard; a path in /dev belongs in shared-nodes"
        ));
    }
    let is_under = |root, path: &Path| path.strip_prefix(root).is_ok_and(is_plain);
    if let Some(path) = shared_nodes.iter().find(|it| !is_under("/dev", it)) {
        return Err(format!(
            "shared-nodes: {path:?} is not a path in /dev without .. or wildcards"
        ));
    }
    match mounts.iter().find(|it| !is_under("/", it)) {
        Some(path) => {
            Err(format!("mounts: {path:?} is not a path below / without .. or wildcards"))
        }
        None => Ok(()),
    }
}

/// Whether it is relative, and names one thing below where it starts.
fn is_plain(path: &Path) -> bool {
    let text = path.to_string_lossy();
    !text.is_empty()
        && !text.contains(|c: char| c.is_control() || "*?[{\\".contains(c))
        && path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// It must suit both kubelet, as an extended resource, and runtimes, as a CDI kind.
fn check_resource(resource: &str) -> Result<(), String> {
    let (domain, kind) = resource.split_once('/').unwrap_or_default();
    let lettered = |part: &str| part.starts_with(|c: char| c.is_ascii_alphabetic());
    let why = if check_label(resource, "").is_err() || !lettered(domain) || !lettered(kind) {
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
    Err(format!("resource: {resource:?} {why}"))
}

#[cfg(test)]
mod tests {
    use npu_hal::pci::Id;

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
        settings.map(|it| it.pci).map_err(|error| format!("{error:#}"))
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
    fn a_bad_rule_is_refused_with_its_cause() {
        let swapped = |from, to| RULE.replace(from, to);
        let with = |line| format!("{RULE}    {line}");
        for (text, cause) in [
            (swapped("5010", "10ee:5010"), "\"10ee:5010\" is not a PCI id"),
            (swapped("5010", "20496"), "is not a PCI id"),
            (swapped("    device: 5010\n", ""), "missing field `device`"),
            (with("subsystem: 000e"), "unknown field `subsystem`"),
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
