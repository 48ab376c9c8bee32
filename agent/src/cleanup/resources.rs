//! Tells the agent's resources from those of other device plugins.

use crate::config::Settings;

const VENDOR: &str = "huawei.com/";
/// The names of our resources after the vendor's prefix. Our sockets' names also start with these.
const KINDS: [&str; 4] = ["Ascend310", "Ascend310P", "Ascend910", "npu"];

/// Whether it names whole Ascend chips, or the vNPUs, cores or cards that are named after them.
pub fn is_ascend_kind(name: &str) -> bool {
    name.split('-').next().is_some_and(|kind| KINDS.contains(&kind))
}

pub fn is_our_resource(resource: &str, settings: &Settings) -> bool {
    resource.strip_prefix(VENDOR).is_some_and(is_ascend_kind)
        || settings.pci.iter().any(|rule| rule.resource == resource)
}
