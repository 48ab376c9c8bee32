//! The settings that this crate needs.

use std::path::PathBuf;

use npu_agent_model::{Labels, Program, Recovery, SlotSet, Taint, Timing};

/// Apart from `program`, `timing`, `recovery` and `simulated`, each field is the setting of the same name.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    /// `None` outside a cluster.
    pub node_name: Option<String>,
    pub program: Program,
    pub timing: Timing,
    pub recovery: Recovery,
    /// The chips are the mock backend's.
    pub simulated: bool,
    pub state_dir: PathBuf,
    pub mindcluster: bool,
    pub volcano: bool,
    pub host_health: bool,
    pub auto_stowing: bool,
    pub hot_reset: bool,
    pub evict_slots: SlotSet,
    pub node_labels: Labels,
    pub taint: Option<Taint>,
    pub taint_when_unfit: bool,
    pub job_files_root: PathBuf,
    pub pod_resources_socket: PathBuf,
}
