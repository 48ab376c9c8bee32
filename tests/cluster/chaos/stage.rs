//! The node under abuse, and ways to reach it that start few processes.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use npu_hal_mock::Machine;
use serde_json::{Value, json};

use super::Chips;
use crate::lab::{Background, REPOSITORY, eventually, stdout};
use crate::node::{ASCEND910, BINARY, Node, embedded};

pub const CHIPS: u32 = 8;
pub const STATE_DIR: &str = "var/lib/npu-agent";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SYSTEM: &str = "/api/v1/namespaces/kube-system";
/// In the environment of our pods' containers, with the pod's name.
pub const JOB_VARIABLE: &str = "CHAOS_JOB";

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
acceptance-test: /bin/true
policy: {repeat-offenders: {enabled: false}}
";
/// Or else kubelet would soon wait 5 minutes before it restarts a killed agent.
const QUICK_RESTARTS: &str = "
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
";
/// The test itself replaces pods. This object only stands for it as their controller.
const CONTROLLER: &str = "chaos";
const API_PATIENCE: Duration = Duration::from_secs(1);

pub struct Stage {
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

/// A live container of one of our pods, as the kernel has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub pod: String,
    pub pid: i32,
    /// Containerd's.
    pub id: String,
    /// By its device nodes.
    pub chips: Chips,
}

/// The device-info ConfigMap.
pub struct Report {
    pub written: SystemTime,
    pub separated: Chips,
    lists: Value,
}

/// The numbers in a list such as `Ascend910-0,Ascend910-3`.
pub fn numbers(list: &Value) -> Chips {
    let ids = list.as_str().unwrap_or_default().split(',');
    ids.filter_map(|id| id.rsplit_once('-')?.1.parse().ok()).collect()
}

pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

impl Report {
    pub fn list(&self, suffix: &str) -> Chips {
        numbers(&self.lists[format!("{ASCEND910}{suffix}")])
    }

    /// The chips whose jobs Volcano or ClusterD would end.
    pub fn condemned(&self) -> Chips {
        let mild = ["NotHandleFault", "SubHealthFault", "PreSeparateNPU"];
        let faults = embedded(&self.lists[format!("{ASCEND910}-Fault")]);
        let grave = items(&faults)
            .iter()
            .filter(|fault| mild.iter().all(|level| fault["fault_level"] != *level));
        grave.flat_map(|fault| numbers(&fault["npu_name"])).chain(self.list("-Unhealthy")).collect()
    }
}

fn root_of(node: &Node) -> PathBuf {
    let mut script = Command::new(Path::new(REPOSITORY).join("tests/lab/node-lab"));
    let exports = stdout(script.arg("env").arg(node.scratch("lab")).output().unwrap()).unwrap();
    exports
        .split_whitespace()
        .find_map(|export| export.strip_prefix("NODE_LAB_ROOT="))
        .unwrap()
        .into()
}

/// What kubelet has on disk about its ids.
pub struct Checkpoint {
    pub written: SystemTime,
    pub healthy: Chips,
    pub allocated: Chips,
}

impl Stage {
    pub fn set(volcano: bool) -> Self {
        let node = Node::bare();
        node.sh(&format!(
            "echo '{QUICK_RESTARTS}' >>/run/lab/kubelet.yaml
             mkdir /{STATE_DIR}
             mount -t tmpfs -o size=1m tmpfs /{STATE_DIR}"
        ));
        node.control("restart-kubelet", &[]);
        node.install_driver(MACHINE);
        node.configure(&format!("volcano: {volcano}{SETTINGS}"));
        node.config_map("kube-system", "mindx-dl-fault-config", json!({}), super::abuse::policy());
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
        let stage = Self { _proxy, node, volcano, controller, machine, api_server, kubelet, root };
        eventually("the agent to have the policy", || {
            let explained = stage.agent(&format!("explain {:08X}", super::abuse::PARDONED));
            explained.ok().filter(|explanation| explanation.contains("NotHandleFault"))
        });
        stage
    }

    /// The body of a success. A request that gets none may take effect all the same.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Option<String> {
        let mut stream = UnixStream::connect(self.node.scratch("api.sock")).ok()?;
        stream.set_read_timeout(Some(API_PATIENCE)).unwrap();
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut reply = String::new();
        stream
            .write_all(request.as_bytes())
            .and_then(|()| stream.read_to_string(&mut reply))
            .ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        head.starts_with("HTTP/1.0 2").then(|| body.to_owned())
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        serde_json::from_str(&self.request("GET", path, "")?).ok()
    }

    pub fn report(&self) -> Option<Report> {
        let data = &self.get(&format!("{SYSTEM}/configmaps/mindx-dl-deviceinfo-lab"))?["data"];
        let info = &embedded(&data["DeviceInfoCfg"])["DeviceInfo"];
        let since_epoch = Duration::from_secs(info["UpdateTime"].as_u64().unwrap());
        Some(Report {
            written: SystemTime::UNIX_EPOCH + since_epoch,
            separated: numbers(&data["ManuallySeparateNPU"]),
            lists: info["DeviceList"].clone(),
        })
    }

    pub fn kubelets_checkpoint(&self) -> Option<Checkpoint> {
        let path = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
        let file = fs::File::open(self.root.join(path)).ok()?;
        let written = file.metadata().ok()?.modified().ok()?;
        let record: Value = serde_json::from_str(&std::io::read_to_string(file).ok()?).ok()?;
        let ids = items(&record["Data"]["RegisteredDevices"][ASCEND910]);
        let entries = items(&record["Data"]["PodDeviceEntries"]).iter();
        let by_numa_node = entries.filter_map(|entry| entry["DeviceIDs"].as_object()).flatten();
        let allocated = by_numa_node.flat_map(|(_, ids)| items(ids)).flat_map(numbers).collect();
        Some(Checkpoint { written, healthy: ids.iter().flat_map(numbers).collect(), allocated })
    }

    fn process_file(&self, pid: i32, name: &str) -> PathBuf {
        self.root.join(format!("proc/{pid}/{name}"))
    }

    /// The node's processes whose arguments, each ended by a NUL, are `wanted`.
    fn processes(&self, wanted: impl Fn(&str) -> bool) -> Vec<i32> {
        let entries = fs::read_dir(self.root.join("proc")).unwrap().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let arguments = |pid| fs::read_to_string(self.process_file(pid, "cmdline"));
        pids.filter(|pid| arguments(*pid).is_ok_and(|command_line| wanted(&command_line))).collect()
    }

    /// The PID on the node of `npu-agent VERB`.
    pub fn pid_of(&self, verb: &str) -> Option<i32> {
        let wanted = |line: &str| line.split('\0').nth(1) == Some(verb);
        self.processes(wanted).into_iter().min()
    }

    pub fn containers(&self) -> Vec<Container> {
        let container = |pid| {
            let read = |name| fs::read_to_string(self.process_file(pid, name)).ok();
            let environment = read("environ")?;
            let mut variables =
                environment.split('\0').filter_map(|variable| variable.split_once('='));
            let pod = variables.find(|(name, _)| *name == JOB_VARIABLE)?.1.to_owned();
            let groups = read("cgroup")?;
            let id = groups.lines().find(|line| line.contains(":memory:"))?.rsplit('/').next()?;
            let nodes = fs::read_dir(self.process_file(pid, "root/dev")).ok()?.flatten();
            let chips = nodes.filter_map(|entry| {
                entry.file_name().to_str()?.strip_prefix("davinci")?.parse().ok()
            });
            let found = Container { pod, pid, id: id.to_owned(), chips: chips.collect() };
            // A process that is exiting gives incomplete reads. Keep the result only if its
            // environment still reads the same.
            read("environ").filter(|reread| *reread == environment).map(|_| found)
        };
        self.processes(|command_line| command_line.starts_with("sleep\0"))
            .into_iter()
            .filter_map(container)
            .collect()
    }

    /// Runs the command line against the agent's socket, with no need of kubelet or the API server.
    pub fn agent(&self, line: &str) -> Result<String, String> {
        let pid = self.pid_of("run").ok_or("no agent is running")?;
        let mut command = Command::new(BINARY);
        let socket = self.process_file(pid, "root/run/npu-agent/admin.sock");
        stdout(
            command.args(line.split(' ')).env("NPU_AGENT_ADMIN_SOCKET", socket).output().unwrap(),
        )
    }

    /// Absent too while the agent lists no chips.
    pub fn status(&self) -> Option<Value> {
        let status: Value = serde_json::from_str(&self.agent("status --json").ok()?).unwrap();
        (!items(&status["chips"]).is_empty()).then_some(status)
    }
}

pub fn has_reason(status: &Value, chip: u32, kind: &str) -> bool {
    items(&status["chips"][chip as usize]["reasons"]).iter().any(|reason| reason["kind"] == kind)
}
