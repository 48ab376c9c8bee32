//! The series of `container-recovery`. They exist only while it is in use.

use npu_agent_model::{ContainerOutcome, ContainersView};

use super::families::Families;
use super::series;

pub fn node(families: &mut Families, view: &ContainersView) {
    series::CONTAINERS_STOPPED.add(
        families,
        &[],
        view.tracked.iter().filter(|container| container.stopped).count() as f64,
    );
    series::CONTAINER_RECOVERY_BLOCKED.add(families, &[], (!view.blocked.is_empty()).into());
    for outcome in ContainerOutcome::ALL {
        series::CONTAINER_RECOVERIES_TOTAL.add(
            families,
            &[("outcome", outcome.into())],
            view.counts.get(outcome).copied().unwrap_or_default() as f64,
        );
    }
}
