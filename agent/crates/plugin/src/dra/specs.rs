//! The CDI specs of DRA: one file for each prepared claim.

use std::path::{Path, PathBuf};

use npu_agent_model::{Extent, Lease, Snapshot};

use super::device::{ClaimableDevice, claim_leases};
use crate::cdi::{Fallback, Spec, SpecError, SpecFile, qualified_name};
use crate::config::PluginConfig;

const KIND: &str = "npu.huawei.com/claim";

pub fn path(cdi_dir: &Path, uid: &str) -> PathBuf {
    cdi_dir.join(format!("npu-agent-claim-{uid}.json"))
}

fn entry_name(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// What kubelet asks the runtime for.
pub fn cdi_name(uid: &str, device: &str) -> String {
    qualified_name(KIND, &entry_name(uid, device))
}

/// The key of each file is its claim's UID.
pub fn claim_files(snapshot: &Snapshot, config: &PluginConfig) -> Vec<SpecFile> {
    let file = |lease: &Lease| {
        // An earlier file is still right for whole chips. It may not be for a vNPU, whose number
        // can have gone to another vNPU since.
        let whole_chips = lease.items.iter().filter(|item| item.extent == Extent::Whole).count();
        let only_whole_chips = whole_chips == lease.notes.len();
        SpecFile {
            path: path(&config.cdi_dir, lease.owner.uid()),
            spec: claim_spec(lease, snapshot, config.driver_mounts),
            keys: vec![lease.owner.uid().to_owned()],
            fallback: if only_whole_chips { Fallback::AnyFile } else { Fallback::Never },
        }
    };
    claim_leases(snapshot).map(file).collect()
}

fn claim_spec(lease: &Lease, snapshot: &Snapshot, driver_mounts: bool) -> Result<Spec, SpecError> {
    let mut spec = Spec::new(KIND);
    for name in lease.notes.keys() {
        let device = ClaimableDevice::find(snapshot, name);
        let Some(access) = device.and_then(|device| device.access(lease)) else {
            let owner = lease.owner.to_string();
            return Err(SpecError::DeviceMissing { device: name.clone(), owner });
        };
        spec.add(&entry_name(lease.owner.uid(), name), access, driver_mounts);
    }
    Ok(spec)
}
