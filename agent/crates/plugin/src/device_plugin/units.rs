//! Checks that what kubelet's ids stand for can be given to a container.

use std::collections::BTreeSet;

use npu_agent_model::{ContainerRef, KubeletId, Mode, PodName, Snapshot, Unit};
use npu_hal::DeviceId;
use thiserror::Error;

use super::inject::InjectedDevice;
use super::resource::Resource;
use crate::cdi::SpecError;

#[derive(Debug, Error)]
pub enum UnitError {
    #[error("{0} is no longer on offer")]
    Withdrawn(KubeletId),
    #[error("a container can have one vNPU, and this asks for {0}")]
    SeveralVnpus(usize),
    #[error("{0}")]
    Unfit(String),
    #[error("{0} has vNPUs")]
    Split(DeviceId),
    #[error("{chip} is held whole by pod {pod}")]
    HeldWhole { chip: DeviceId, pod: PodName },
    #[error(transparent)]
    Spec(#[from] SpecError),
}

/// One unit for each chip or vNPU that `ids` name. Each is checked again, since kubelet can act on
/// a list that is a moment old.
pub fn checked_units<'a>(
    resource: &Resource,
    snapshot: &'a Snapshot,
    ids: &BTreeSet<KubeletId>,
) -> Result<Vec<Unit<'a>>, UnitError> {
    let mut units: Vec<_> =
        snapshot.units(&resource.name).filter(|unit| ids.contains(&unit.id)).collect();
    // Any mapping of ids has been applied by now. So an id that is named after a chip means that
    // chip, whichever chip it stands for in kubelet's list.
    for unit in &mut units {
        if let Some(namesake) = snapshot.chip(&unit.id.namesake()) {
            unit.chip = namesake;
        }
    }
    if let Some(missing) = ids.iter().find(|id| units.iter().all(|unit| unit.id != **id)) {
        return Err(UnitError::Withdrawn(missing.clone()));
    }
    if units.len() > 1 && units.iter().any(|unit| unit.partition.is_some()) {
        return Err(UnitError::SeveralVnpus(units.len()));
    }
    // Several shares of one chip give that chip once.
    units.dedup_by(|unit, previous| unit.chip.device.id == previous.chip.device.id);
    for unit in &units {
        if let Some(why) = unit.chip.unfit() {
            return Err(UnitError::Unfit(why));
        }
        check_no_overlap(snapshot, unit)?;
        resource.injector.check(InjectedDevice::of_unit(unit).id)?;
    }
    Ok(units)
}

/// Whether what an id stands for can be given to a new container.
pub fn takes_new_work(resource: &Resource, snapshot: &Snapshot, unit: &Unit) -> bool {
    unit.chip.offered()
        && check_no_overlap(snapshot, unit).is_ok()
        && matches!(resource.injector.injectable(InjectedDevice::of_unit(unit).id), Some(Ok(())))
}

/// A chip must not be given both whole and as vNPUs.
fn check_no_overlap(snapshot: &Snapshot, unit: &Unit) -> Result<(), UnitError> {
    let chip = unit.chip;
    if unit.partition.is_some() {
        let has_vnpu = |holder: &ContainerRef| {
            chip.partitions.iter().any(|vnpu| vnpu.holders.contains(holder))
        };
        if let Some(holder) = chip.holders.iter().find(|holder| !has_vnpu(holder)) {
            return Err(UnitError::HeldWhole {
                chip: chip.device.id.clone(),
                pod: holder.pod_name(),
            });
        }
    } else if chip.is_split() && snapshot.mode != Mode::Cores {
        return Err(UnitError::Split(chip.device.id.clone()));
    }
    Ok(())
}
