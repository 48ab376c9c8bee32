//! The CDI specs of the device plugin: one file for each resource of whole chips.

use npu_agent_model::{ChipView, ReportedHealth, Snapshot};

use crate::cdi::{Fallback, Spec, SpecFile};
use crate::config::PluginConfig;

/// A vNPU is in the spec of its chip, and takes that chip out of the `all` device. The keys of each
/// file are the ids of its chips and vNPUs.
pub fn chip_files(snapshot: &Snapshot, config: &PluginConfig) -> Vec<SpecFile> {
    let in_all = |chip: &ChipView| chip.reported != ReportedHealth::Unknown && !chip.is_split();
    let chips = snapshot.chips.iter().map(|chip| (&*chip.device, in_all(chip)));
    let mut files = Vec::new();
    for mut spec in Spec::of_chips(chips, config.driver_mounts) {
        let resource = spec.kind().to_owned();
        for vnpu in snapshot.chips_of(&resource).flat_map(|chip| &chip.partitions) {
            spec.add(&vnpu.partition.id.0, &vnpu.partition.access, config.driver_mounts);
        }
        files.push(SpecFile {
            path: spec.path_in(&config.cdi_dir),
            keys: spec.names().map(str::to_owned).collect(),
            spec: Ok(spec),
            fallback: Fallback::LastWritten,
        });
    }
    files
}
