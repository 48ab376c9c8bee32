//! The ways in which a node can give out its chips.

use npu_hal::{BackendKind, Device};

use crate::lease::Owner;

pub const CORE_RESOURCE: &str = "huawei.com/npu-core";
/// Under [`Mode::Claims`], the one name by which kubelet knows the agent.
pub const DRA_DRIVER: &str = "npu.huawei.com";
/// One for each percent.
pub const SOFT_SHARES: u32 = 100;
/// Far more than any chip has. Each core takes an id, so a wrong count must not be believed.
const MAX_CORES: u32 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    /// Whole chips. In this mode and both share modes, a chip with vNPUs offers those instead.
    #[default]
    Chips,
    /// This many ids for each chip.
    Shares(u32),
    /// An id for each percent. A lease says which chip a pod's ids stand for.
    SoftShares,
    /// An id for each core. A lease says which chips or vNPU a pod's ids stand for.
    Cores,
    /// Dynamic Resource Allocation: there are no ids, and each claim takes a lease.
    Claims { partitions: bool },
    /// The agent only watches. Another program gives the chips out, if any does.
    Observed,
}

impl Mode {
    /// How one device is given out on a node in this mode.
    pub fn of(self, device: &Device) -> Self {
        let divides = matches!(self, Self::Shares(_) | Self::SoftShares | Self::Cores);
        let divisible = BackendCapabilities::of(device.backend).divisible;
        if divides && !divisible { Self::Chips } else { self }
    }

    pub fn makes_partitions(self) -> bool {
        matches!(self, Self::Cores | Self::Claims { partitions: true })
    }

    /// Whether this mode gives leases to this kind of owner.
    pub fn serves(self, owner: &Owner) -> bool {
        match owner {
            Owner::Pod { .. } => matches!(self, Self::Cores | Self::SoftShares),
            Owner::Claim { .. } => matches!(self, Self::Claims { .. }),
        }
    }
}

/// The number of cores that a chip can be split into.
pub fn splittable_cores(device: &Device) -> u32 {
    device.identity.splittable_cores.unwrap_or(0).min(MAX_CORES)
}

/// All that the agent assumes about a backend's devices, beyond each device's own description.
pub struct BackendCapabilities {
    /// The settings that share or split chips apply. Other devices are always given whole.
    pub divisible: bool,
    /// The devices appear in MindCluster's formats, Volcano's annotations and the vendor's metrics.
    pub in_mindcluster: bool,
    /// `acceptance-test` is run on the devices.
    pub testable: bool,
    /// The `type` attribute of a whole device, by which a DeviceClass selects it.
    pub claim_type: &'static str,
}

impl BackendCapabilities {
    pub fn of(backend: BackendKind) -> Self {
        match backend {
            BackendKind::Ascend => {
                Self { divisible: true, in_mindcluster: true, testable: true, claim_type: "chip" }
            }
            other => Self {
                divisible: false,
                in_mindcluster: false,
                testable: false,
                claim_type: other.name(),
            },
        }
    }
}
