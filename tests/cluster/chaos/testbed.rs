//! Sets up the node that the test runs on.

use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use npu_hal_mock::Machine;
use serde_json::{Value, json};

use super::{Chips, acceptance, faults};
use crate::image::{self, IMAGE};
use crate::lab::{Background, REPOSITORY, eventually, node_lab, stdout};
use crate::node::{BINARY, DRIVER, Node};

pub const CHIPS: u32 = 8;
const RESET_GROUP: u32 = 4;
pub const STATE_DIR: &str = "var/lib/npu-agent";
/// The size of the file system that holds [`STATE_DIR`] alone. Each replaced card adds to the state,
/// and the history is written only while there is room for that to double.
pub const STATE_DISK_BYTES: u64 = 2 << 20;
/// This file is mounted over the kernel's boot id, so that the test can change it.
const BOOT_ID: &str = "run/chaos-boot-id";

/// It resets four chips at a time, so one half can be reset while a job runs on the other.
const MACHINE: &str = "atlas-800-9000";
/// Repeat offenders are off, so that a storm separates no chip that we did not choose.
const SETTINGS: &str = "
hot-reset: true
poll-interval: 500ms
answer-timeout: 2s
recovery-delay: 500ms
reset-idle: 2s
boot-grace: 1s
evict-pods: true
evict-delay: 1s
reset-when-busy: evict
reset-hold-timeout: 15s
policy: {repeat-offenders: {enabled: false}}
";
/// Or else kubelet would soon wait 5 minutes before it restarts a killed agent.
const QUICK_RESTARTS: &str = "
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
";
/// The test itself replaces pods. This object only stands for it as their controller.
const CONTROLLER: &str = "chaos";

pub struct Testbed {
    _proxy: Background,
    pub node: Node,
    pub volcano: bool,
    /// The owner reference of our pods.
    pub controller: Value,
    pub machine: Machine,
    /// Held by whoever stops or stalls the API server.
    pub api_server: Mutex<()>,
    pub kubelet: Mutex<()>,
    /// The node's file system, with its `/proc`.
    pub root: PathBuf,
}

pub fn reset_group(chip: u32) -> Chips {
    (0..CHIPS).filter(|other| other / RESET_GROUP == chip / RESET_GROUP).collect()
}

fn root_of(node: &Node) -> PathBuf {
    let exports = stdout(node_lab().arg("env").arg(node.scratch("lab")).output().unwrap()).unwrap();
    exports
        .split_whitespace()
        .find_map(|export| export.strip_prefix("NODE_LAB_ROOT="))
        .unwrap()
        .into()
}

/// Installs the builds that `CHAOS_AGENT` and `CHAOS_DRIVER` name, or else this one. They are copied,
/// so a later build cannot change a run that is under way.
fn install_programs(node: &Node) {
    node.install_driver(MACHINE);
    if let Ok(library) = std::env::var("CHAOS_DRIVER") {
        node.sh(&format!("cp '{library}' {DRIVER}/lib64/driver/libdcmi.so"));
    }
    let other_agent = std::env::var("CHAOS_AGENT").ok();
    if let Some(agent) = &other_agent {
        image::load_with_agent(node, IMAGE, agent);
    }
    node.sh(&format!("cp '{}' npu-agent", other_agent.as_deref().unwrap_or(BINARY)));
    acceptance::install(node);
}

impl Testbed {
    pub fn start(volcano: bool) -> Self {
        let node = Node::bare();
        node.sh(&format!(
            "echo '{QUICK_RESTARTS}' >>/run/lab/kubelet.yaml
             mkdir /{STATE_DIR}
             mount -t tmpfs -o size={STATE_DISK_BYTES} tmpfs /{STATE_DIR}
             cat /proc/sys/kernel/random/boot_id >/{BOOT_ID}
             mount --bind /{BOOT_ID} /proc/sys/kernel/random/boot_id"
        ));
        node.control("restart-kubelet", &[]);
        install_programs(&node);
        let test = acceptance::PROGRAM;
        node.configure(&format!("volcano: {volcano}\nacceptance-test: {test}{SETTINGS}"));
        node.config_map("kube-system", "mindx-dl-fault-config", json!({}), faults::policy());
        node.sh(&format!(
            "cd '{REPOSITORY}/deploy'
             kubectl apply -f eviction.yaml -f eviction-policy.yaml
             kubectl create configmap {CONTROLLER}"
        ));
        let controller_uid = node.get(&format!("configmap/{CONTROLLER}"))["metadata"]["uid"].take();
        let controller = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "name": CONTROLLER, "uid": controller_uid,
            "controller": true,
        });
        node.deploy();
        let _proxy = node.background("kubectl proxy --unix-socket=api.sock");
        let root = root_of(&node);
        let machine = root.join("usr/local/Ascend/driver/lib64/driver/machine");
        let machine = Machine::open(&machine).unwrap();
        machine.update(|state| state.boot_time = Duration::from_secs(1)).unwrap();
        let (api_server, kubelet) = Default::default();
        let bed = Self { _proxy, node, volcano, controller, machine, api_server, kubelet, root };
        eventually("the agent to have the policy", || {
            let explained = bed.command(&format!("explain {:08X}", faults::HARMLESS_BY_POLICY));
            explained.ok().filter(|explanation| explanation.contains("NotHandleFault"))
        });
        bed
    }

    /// Boots the chips, and gives the host a new boot id.
    pub fn reboot_machine(&self) {
        self.machine.reboot().unwrap();
        let id = fs::read("/proc/sys/kernel/random/uuid").unwrap();
        fs::write(self.root.join(BOOT_ID), id).unwrap();
    }
}
