//! The ids that are not a chip's. A chip's id is [`DeviceId`].

use std::fmt;

use npu_hal::DeviceId;

/// An id that kubelet is offered. By the node's mode it stands for a chip, a share, a core or a
/// static vNPU, and under Volcano it may stand for another chip than the one it is named after.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KubeletId(pub String);

const CORE_PREFIX: &str = "npu-core-";

impl KubeletId {
    /// The id that is named after a chip or a static vNPU.
    pub fn named_after(id: &DeviceId) -> Self {
        Self(id.0.clone())
    }

    pub fn is_named_after(&self, id: &DeviceId) -> bool {
        self.0 == id.0
    }

    /// The id of the chip that this is named after, if it is named after a chip.
    pub fn namesake(&self) -> DeviceId {
        DeviceId(self.0.clone())
    }

    pub fn core(number: usize) -> Self {
        Self(format!("{CORE_PREFIX}{number}"))
    }

    pub fn is_core(&self) -> bool {
        self.0.starts_with(CORE_PREFIX)
    }
}

impl fmt::Display for KubeletId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One share of a chip. Kubelet knows it as `<chip>-<number>`.
#[derive(Clone, Debug, PartialEq)]
pub struct ShareId {
    pub chip: DeviceId,
    pub number: u32,
}

impl ShareId {
    /// Splits an id at its last number. The caller must check that such a chip exists.
    pub fn parse(id: &KubeletId) -> Option<Self> {
        let (chip, number) = id.0.rsplit_once('-')?;
        Some(Self { chip: DeviceId(chip.to_owned()), number: number.parse().ok()? })
    }

    pub fn kubelet_id(&self) -> KubeletId {
        KubeletId(format!("{}-{}", self.chip, self.number))
    }
}

/// A vNPU, by its chip and the number of its device node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VnpuId {
    pub chip: DeviceId,
    pub number: u32,
}

impl VnpuId {
    pub fn new(chip: &DeviceId, number: u32) -> Self {
        Self { chip: chip.clone(), number }
    }
}
