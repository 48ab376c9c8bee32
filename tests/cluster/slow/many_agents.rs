//! Many agent processes against the lab's API server. Each has a Node object, a token that names
//! it, a simulated machine and a simulated kubelet.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use npu_kubelet::simulator::Kubelet;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::lab::{Background, Lab, eventually, stdout};
use crate::node::{ASCEND910, BINARY};

const MACHINE: &str = "atlas-300t-a2";
const CHIP: &str = "Ascend910-0";

pub struct Agents<'a> {
    lab: &'a Lab,
    processes: Vec<Option<Background>>,
    kubelets: Vec<Kubelet>,
}

pub fn node_name(node: usize) -> String {
    format!("node-{node:02}")
}

fn list(items: impl Iterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}).to_string()
}

/// Its thread lasts as long as the test binary.
fn runtime_for_kubelets() -> Arc<Runtime> {
    let runtime = Arc::new(Builder::new_current_thread().enable_all().build().unwrap());
    let shared = runtime.clone();
    thread::spawn(move || shared.block_on(std::future::pending::<()>()));
    runtime
}

impl<'a> Agents<'a> {
    /// The chart must be installed in `npu`, since the agents use its service account.
    pub fn start(lab: &'a Lab, count: usize) -> Self {
        lab.apply(&list((0..count).map(|node| {
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node_name(node)}})
        })));
        lab.sh("kubectl create configmap owner");
        let runtime = runtime_for_kubelets();
        let _context = runtime.enter();
        let mut agents = Self { lab, processes: Vec::new(), kubelets: Vec::new() };
        for node in 0..count {
            let sockets = ["plugins", "pods/kubelet.sock"].map(|name| agents.path(node, name));
            let mut kubelet = Kubelet::new(&sockets[0], &sockets[1]);
            kubelet.start().unwrap();
            agents.kubelets.push(kubelet);
            agents.mock(node, &format!("create {MACHINE}"));
            agents.write_kubeconfig(node);
            agents.processes.push(None);
            agents.run(node);
        }
        agents
    }

    fn path(&self, node: usize, name: &str) -> PathBuf {
        self.lab.scratch(&node_name(node)).join(name)
    }

    fn write_kubeconfig(&self, node: usize) {
        let token = self.lab.sh(&format!(
            "kubectl create token npu-agent -n npu --bound-object-kind=Node --bound-object-name={}",
            node_name(node)
        ));
        let server =
            json!({"server": "https://127.0.0.1", "certificate-authority": "/run/lab/ca.crt"});
        let config = json!({
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "agent"}}],
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "agent", "user": {"token": token}}],
        });
        fs::write(self.path(node, "kubeconfig"), config.to_string()).unwrap();
    }

    pub fn run(&mut self, node: usize) {
        let (name, dir) = (node_name(node), self.path(node, ""));
        let dir = dir.display();
        self.processes[node] = Some(self.lab.background(&format!(
            "env -i KUBECONFIG={dir}kubeconfig '{BINARY}' run --node-name={name} --backend=mock \
             --mock-dir={dir}machine --state-dir={dir}state --admin-socket={dir}admin.sock \
             --device-plugin-dir={dir}plugins --pod-resources-socket={dir}pods/kubelet.sock \
             --policy-dir={dir} --listen=127.0.0.1:0 --mindcluster=false --poll-interval=500ms \
             --answer-timeout=1m --recovery-delay=500ms --evict-pods --evict-delay=1s \
             --evict-slots=npu/npu-agent-eviction"
        )));
    }

    /// Returns once the agent has gone.
    pub fn stop(&mut self, node: usize) {
        self.processes[node] = None;
        eventually("the agent's end", || self.status(node).is_none().then_some(()));
    }

    pub fn mock(&self, node: usize, line: &str) {
        let mut mock = Command::new(BINARY);
        mock.args(["mock", "--dir"]).arg(self.path(node, "machine")).args(line.split(' '));
        stdout(mock.output().unwrap()).unwrap();
    }

    fn status(&self, node: usize) -> Option<String> {
        let mut status = Command::new(BINARY);
        status
            .args(["status", "--json"])
            .env("NPU_AGENT_ADMIN_SOCKET", self.path(node, "admin.sock"));
        stdout(status.output().unwrap()).ok()
    }

    pub fn says(&self, node: usize, words: &str) -> bool {
        self.status(node).is_some_and(|status| status.contains(words))
    }

    /// Gives each node a running pod on its first chip, named `GROUP-NODE` and labelled with its group.
    pub fn add_pods(&self, group: &str, nodes: &[usize]) {
        let uid = &self.lab.get("configmap/owner")["metadata"]["uid"];
        let owner = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid, "controller": true,
        });
        let name = |node: &usize| format!("{group}-{node}");
        self.lab.apply(&list(nodes.iter().map(|node| {
            let mut pod = crate::node::pod(&name(node), 1);
            pod["metadata"]["labels"] = json!({"group": group});
            pod["metadata"]["ownerReferences"] = json!([owner]);
            pod["spec"]["nodeName"] = json!(node_name(*node));
            pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
            pod
        })));
        let running = json!({"status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}});
        let names = Vec::from_iter(nodes.iter().map(name)).join(" ");
        self.lab.sh(&format!("kubectl patch pod {names} --subresource=status -p '{running}'"));
        for node in nodes {
            self.kubelets[*node].record(&name(node), ASCEND910, vec![CHIP.to_owned()]);
        }
    }

    pub fn remove_pods(&self, group: &str) {
        self.lab.sh(&format!("kubectl delete pods -l group={group} --force --wait=false"));
        for (node, kubelet) in self.kubelets.iter().enumerate() {
            kubelet.remove(&format!("{group}-{node}"));
        }
    }

    /// The nodes whose pod of this group has been evicted. With no real kubelet, such a pod stays.
    pub fn evicted(&self, group: &str) -> Vec<usize> {
        let pods = self.lab.get(&format!("pods -l group={group}"));
        let pods = pods["items"].as_array().unwrap().iter();
        pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_string())
            .map(|pod| pod["spec"]["nodeName"].as_str().unwrap()["node-".len()..].parse().unwrap())
            .collect()
    }
}
