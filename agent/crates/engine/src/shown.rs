//! The snapshot as metrics and `status` show it, with the containers that only the container runtime
//! has named.
//!
//! A pod can make the runtime name it for any chip, and the runtime misses some users of a chip. So
//! what it says never reaches the core, and nothing may be decided from a [`ShownSnapshot`].

use std::collections::BTreeSet;
use std::sync::Arc;

use npu_agent_model::{ChipView, ContainerRef, Program, Snapshot};
use npu_hal::DeviceId;

/// A container that has a chip, or a vNPU of it, according to the runtime.
#[derive(Clone, Debug, PartialEq)]
pub struct RuntimeHolder {
    pub chip: DeviceId,
    /// The vNPU's number.
    pub vnpu: Option<u32>,
    pub container: ContainerRef,
    pub container_id: String,
}

pub struct ShownSnapshot {
    pub snapshot: Arc<Snapshot>,
    /// The holders in `snapshot` that are from the runtime.
    pub from_runtime: Vec<RuntimeHolder>,
    pub runtime_answers: bool,
}

impl ShownSnapshot {
    /// `listed` is `None` while the runtime is not asked, or does not answer. Kubelet's word comes
    /// first: a chip or a container that it accounts for stays as it is.
    pub(crate) fn new(
        mut snapshot: Arc<Snapshot>,
        listed: Option<&[RuntimeHolder]>,
        program: Program,
    ) -> Self {
        let Some(listed) = listed else {
            return Self { snapshot, from_runtime: Vec::new(), runtime_answers: false };
        };
        let placed: BTreeSet<_> = snapshot.chips.iter().flat_map(|chip| &*chip.holders).collect();
        let is_unexplained = |holder: &&RuntimeHolder| {
            !placed.contains(&holder.container)
                && snapshot.chip(&holder.chip).is_some_and(|chip| is_unheld(chip, holder.vnpu))
        };
        let from_runtime: Vec<_> = listed.iter().filter(is_unexplained).cloned().collect();

        let shown = Arc::make_mut(&mut snapshot);
        for chip in &mut shown.chips {
            add_holders(chip, &from_runtime);
        }
        // The exporter needs kubelet's listing for nothing but labels.
        if program == Program::Exporter {
            shown.no_attribution = None;
        }
        Self { snapshot, from_runtime, runtime_answers: true }
    }
}

fn is_unheld(chip: &ChipView, vnpu: Option<u32>) -> bool {
    match vnpu {
        None => chip.holders.is_empty(),
        Some(number) => {
            let mut vnpus = chip.partitions.iter();
            vnpus.any(|vnpu| vnpu.partition.number == number && vnpu.holders.is_empty())
        }
    }
}

fn add_holders(chip: &mut ChipView, from_runtime: &[RuntimeHolder]) {
    let mut holders = chip.holders.to_vec();
    for added in from_runtime.iter().filter(|holder| holder.chip == chip.device.id) {
        if !holders.contains(&added.container) {
            holders.push(added.container.clone());
        }
        for vnpu in &mut chip.partitions {
            if added.vnpu == Some(vnpu.partition.number) && !vnpu.holders.contains(&added.container)
            {
                vnpu.holders.push(added.container.clone());
            }
        }
    }
    chip.holder = holders.last().cloned();
    chip.holders = holders.into();
}
