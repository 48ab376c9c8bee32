//! The clients of Docker and containerd that carry out `container-recovery`. The core decides what
//! to stop and start.

mod containerd;
mod containerd_tasks;
mod docker;
mod host;
mod http;
mod runtimes;
mod task;

pub use runtimes::{ContainersConfig, Runtimes};
pub use task::recover_containers;

use std::time::Duration;

use npu_agent_model::{abridged, printable};

/// Of one runtime. A host with more is not listed at all, since a partial list could mislead.
const MAX_CONTAINERS: usize = 1024;
/// Docker's own default.
const USUAL_STOP_GRACE: Duration = Duration::from_secs(10);
const LONGEST_STOP_GRACE: Duration = Duration::from_secs(120);
/// Kubelet puts this label on every container and sandbox.
const POD_LABEL: &str = "io.kubernetes.pod.uid";

/// From a container's own stop time-out in seconds, where a negative one means "for ever".
fn stop_grace(seconds: Option<i64>) -> Duration {
    match seconds.map(u64::try_from) {
        None => USUAL_STOP_GRACE,
        Some(Ok(seconds)) => Duration::from_secs(seconds).min(LONGEST_STOP_GRACE),
        Some(Err(_)) => LONGEST_STOP_GRACE,
    }
}

/// A runtime's names and errors are untrusted text.
fn shown(text: &str) -> String {
    printable(&abridged(text.trim()))
}
