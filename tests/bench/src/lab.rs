//! The lab that the harness runs in: its API server, and what all nodes share.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::codes::{HARMFUL, HARMLESS};
use crate::pods_port;

pub const FOLDER: &str = "/run/lab";
pub const API_ADDRESS: &str = "10.200.1.1";
pub const NODE_ADDRESS: &str = "10.200.0.1";
pub const REAL_NODE: &str = "lab";
/// What `container.sh` mounts over.
const MOUNTED_FOLDERS: [&str; 5] = [
    "/usr/local/Ascend",
    "/var/lib/npu-agent",
    "/var/log/mindx-dl",
    "/run/npu-agent",
    "/run/secrets/kubernetes.io/serviceaccount",
];
const MOUNTED_FILES: [&str; 2] = ["/etc/hccn.conf", "/etc/ascend_install.info"];

pub struct Lab {
    pub repository: PathBuf,
    pub library: PathBuf,
    /// As the real kubelet left it.
    node_status: Value,
    nodes: Cell<u16>,
}

impl Lab {
    pub async fn enter(repository: PathBuf, library: PathBuf) -> Result<Self> {
        ensure!(Path::new(FOLDER).is_dir(), "not inside a lab; use tests/bench/run");
        // The vendor's image has a table here, without which its plugin takes no events.
        let codes = |code: u32| [format!("{code:08X}")];
        let levels =
            json!({"SeparateNPUCodes": codes(HARMFUL), "NotHandleFaultCodes": codes(HARMLESS)});
        fs::write("/usr/local/faultCode.json", levels.to_string())?;
        for folder in MOUNTED_FOLDERS {
            fs::create_dir_all(folder)?;
        }
        for file in MOUNTED_FILES {
            fs::write(file, "")?;
        }
        let node: Value = serde_json::from_str(&kubectl("get node lab -o json", "").await?)?;
        Ok(Self { repository, library, node_status: node["status"].clone(), nodes: Cell::new(0) })
    }

    /// Stops kubelet, the scheduler and the controllers, which would disturb short measurements.
    pub async fn stop_real_node(&self) -> Result<()> {
        let status = Command::new(self.repository.join("tests/bench/prepare-lab")).status().await?;
        ensure!(status.success(), "prepare-lab failed");
        pods_port::serve(FOLDER, NODE_ADDRESS).await
    }

    /// Makes a Node that nothing has touched, and gives its number and name.
    pub async fn add_node(&self) -> Result<(u16, String)> {
        let number = self.nodes.replace(self.nodes.get() + 1);
        let name = format!("node-{number}");
        let metadata = json!({
            "name": name,
            "labels": {"kubernetes.io/hostname": name},
            "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
        });
        create(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": self.node_status,
        }))
        .await?;
        Ok((number, name))
    }
}

pub async fn create(object: &Value) -> Result<()> {
    kubectl("create --validate=false -f -", &object.to_string()).await.map(drop)
}

/// Like a pod's token, it names the node, which is how the audit log tells nodes apart.
pub async fn token(account: &str, node: &str) -> Result<String> {
    let bound = format!("--bound-object-kind=Node --bound-object-name={node}");
    kubectl(&format!("create token -n kube-system {account} {bound}"), "").await
}

pub async fn kubectl(words: &str, input: &str) -> Result<String> {
    let mut command = Command::new("kubectl");
    command.args(words.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot run kubectl")?;
    child.stdin.take().context("no input")?.write_all(input.as_bytes()).await?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "kubectl {words} failed");
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
