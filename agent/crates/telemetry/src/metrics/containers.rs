//! The series of `container-recovery`. They exist only while it is in use.

use npu_agent_model::{ContainerOutcome, ContainersView};

use super::families::Families;

pub fn node(families: &mut Families, view: &ContainersView) {
    families.gauge(
        "npu_agent_containers_stopped",
        "Containers that were stopped for a reset, and wait to be started again",
        &[],
        view.tracked.iter().filter(|container| container.stopped).count() as f64,
    );
    families.gauge(
        "npu_agent_container_recovery_blocked",
        "1 while a chip needs a reset, and containers cannot be stopped for it",
        &[],
        (!view.blocked.is_empty()).into(),
    );
    for outcome in ContainerOutcome::ALL {
        families.counter(
            "npu_agent_container_recoveries_total",
            "Containers that were chosen to be stopped for a reset, by what became of them",
            &[("outcome", outcome.into())],
            view.counts.get(outcome).copied().unwrap_or_default() as f64,
        );
    }
}
