//! A host with no Kubernetes, where no pod can hold a chip.

use anyhow::Result;
use npu_kubelet::device_plugin::KUBELET_SOCKET;
use tokio::time::sleep;

use crate::config::Settings;
use npu_agent_model::Input;
use npu_agent_engine::EngineHandle;

/// The checkpoint outlasts a kubelet that is merely down, as its pods do.
const TRACES: [&str; 2] = [KUBELET_SOCKET, "kubelet_internal_checkpoint"];

/// Keeps telling the core that there are no pods, unless a kubelet has left a trace. Then they
/// are unknown, and no chip counts as idle.
pub async fn report_no_pods(settings: Settings, engine: EngineHandle) -> Result<()> {
    loop {
        let mut traces = TRACES.iter().map(|name| settings.device_plugin_dir.join(name));
        let holders = match traces.find(|path| path.exists()) {
            Some(path) => {
                Err(format!("kubelet is off in the settings, but {} exists", path.display()))
            }
            None => Ok(Vec::new()),
        };
        engine.send([Input::Holders(holders)]).await;
        sleep(settings.poll_interval).await;
    }
}
