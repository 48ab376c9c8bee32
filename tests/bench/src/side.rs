//! The programs under test, and how each is started.

use std::path::{Path, PathBuf};

#[derive(Clone)]
pub enum Side {
    Ours(PathBuf),
    Vendor(Vendor),
}

#[derive(Clone)]
pub struct Vendor {
    pub plugin: PathBuf,
    pub exporter: PathBuf,
}

/// Where a run leaves the defaults.
#[derive(Clone, Copy, Default)]
pub struct Mode {
    pub volcano: bool,
    pub share_count: Option<usize>,
    /// The vendor's plugin has no such mode.
    pub evict_pods: bool,
}

impl Side {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ours(_) => "ours",
            Self::Vendor(_) => "vendor",
        }
    }

    pub fn service_account(&self) -> &'static str {
        match self {
            Self::Ours(_) => "npu-agent",
            Self::Vendor(_) => "vendor",
        }
    }

    /// Each program and its arguments. The first one serves kubelet.
    pub fn programs(&self, mode: Mode, port: u16) -> Vec<(&Path, Vec<String>)> {
        match self {
            Self::Ours(agent) => {
                let mut flags = vec!["run".to_owned(), format!("--listen=127.0.0.1:{port}")];
                flags.extend(mode.volcano.then(|| "--volcano".to_owned()));
                flags.extend(mode.share_count.map(|count| format!("--share-count={count}")));
                if mode.evict_pods {
                    // Real pods run in this mode, and the lab's host has no driver files to mount.
                    flags.extend(["--evict-pods", "--driver-mounts=false"].map(String::from));
                }
                vec![(agent, flags)]
            }
            Self::Vendor(Vendor { plugin, exporter }) => {
                let mut flags = vec![format!("-volcanoType={}", mode.volcano)];
                flags.extend(mode.share_count.map(|count| format!("-shareDevCount={count}")));
                let serving =
                    ["-ip=127.0.0.1", &format!("-port={port}"), "-containerMode=containerd"];
                vec![(plugin, flags), (exporter, serving.map(String::from).into())]
            }
        }
    }
}
