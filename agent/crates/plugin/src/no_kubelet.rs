//! A host without Kubernetes, where no pod can hold a chip.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use npu_agent_engine::EngineHandle;
use npu_agent_model::Input;
use npu_kubelet::device_plugin::KUBELET_SOCKET;
use tokio::time::sleep;

/// The files that show that the host has a kubelet. While kubelet is merely down, its pods keep
/// running and its checkpoint stays.
const KUBELET_FILES: [&str; 2] = [KUBELET_SOCKET, "kubelet_internal_checkpoint"];

/// The first of those files that exists.
#[expect(clippy::disallowed_methods, reason = "this is kubelet's own directory")]
pub fn kubelet_file(device_plugin_dir: &Path) -> Option<PathBuf> {
    KUBELET_FILES.iter().map(|name| device_plugin_dir.join(name)).find(|path| path.exists())
}

/// Tells the core at every `interval` that there are no pods. If one of kubelet's files exists, it
/// says instead that the pods are unknown, and then no chip counts as idle.
pub async fn report_no_pods(
    device_plugin_dir: &Path,
    interval: Duration,
    engine: EngineHandle,
) -> Infallible {
    loop {
        let holders = match kubelet_file(device_plugin_dir) {
            Some(path) => {
                Err(format!("kubelet is off in the settings, but {} exists", path.display()))
            }
            None => Ok(Vec::new()),
        };
        engine.send([Input::Holders(holders)]).await;
        sleep(interval).await;
    }
}
