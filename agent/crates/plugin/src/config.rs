//! What this crate needs of the agent's settings.

use std::path::PathBuf;

/// A field without a comment is the setting of the same name.
#[derive(Clone, Debug)]
pub struct PluginConfig {
    pub kubelet: bool,
    pub dra: bool,
    pub volcano: bool,
    pub dynamic_vnpu: bool,
    pub driver_mounts: bool,
    pub node_name: Option<String>,
    pub host_root: PathBuf,
    pub kubelet_root: PathBuf,
    pub device_plugin_dir: PathBuf,
    pub pod_resources_socket: PathBuf,
    pub runtime_sockets: Vec<PathBuf>,
    pub cdi_dir: PathBuf,
    pub soft_share_dir: Option<PathBuf>,
    /// Whether chips are offered to kubelet. Otherwise the agent only learns who holds them.
    pub registers: bool,
    /// Whether the device plugin names a container's chips to the vendor's runtime.
    pub inject_through_runtime: bool,
    /// Whether the device plugin gives a container its chips by their CDI names.
    pub inject_through_cdi: bool,
}
