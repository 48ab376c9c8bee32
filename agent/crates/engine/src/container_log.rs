//! Logs the steps of `container-recovery`.

use npu_agent_model::{ContainerEvent, ContainerOutcome, FinishedContainer};
use tracing::{info, warn};

pub fn event(event: &ContainerEvent) {
    match event {
        ContainerEvent::Blocked { chip, why } => {
            warn!(chip = chip.0, why, "no containers are stopped for the reset");
        }
        ContainerEvent::Planned { chip, names } => {
            warn!(chip = chip.0, containers = names.join(","), "stopping containers for a reset");
        }
        ContainerEvent::CalledOff { chip, why } => {
            warn!(chip = chip.0, why, "container recovery called off");
        }
        ContainerEvent::Stopped { key, name } => {
            info!(container = name, id = key.id, "container stopped");
        }
        ContainerEvent::AttemptFailed { key, name, why } => {
            warn!(container = name, id = key.id, why, "cannot stop or start a container");
        }
        ContainerEvent::Finished(FinishedContainer { key, name, outcome, why, .. }) => {
            let (container, id) = (name, &key.id);
            match outcome {
                ContainerOutcome::Restarted => info!(container, id, "container started again"),
                ContainerOutcome::NotStopped => info!(container, id, why, "container not stopped"),
                ContainerOutcome::TakenOver => info!(container, id, why, "container left alone"),
                ContainerOutcome::LeftStopped => {
                    warn!(container, id, why, "container left stopped")
                }
            }
        }
    }
}
