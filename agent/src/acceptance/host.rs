//! Moves the keeper from the agent's container to the host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use npu_hal::Host;

/// The cgroups stay the agent's, so that the runtime kills the test with the agent's container.
const NAMESPACES: [&str; 4] = ["ipc", "uts", "net", "mnt"];

/// Enters the host, and returns the path under which `program` is found afterwards. The process
/// must have only one thread.
///
/// There is nothing to enter if the agent runs on the host itself, or if `root` is only a directory
/// of files, as the mock's is.
pub fn enter(root: &Path, program: &Path) -> Result<PathBuf> {
    let first_process = root.join("proc/1");
    if root == Path::new("/") || !first_process.exists() {
        let found = Host::new(root).locate(program);
        let found = found.with_context(|| format!("{} does not exist", program.display()))?;
        let found = std::path::absolute(found)?;
        std::env::set_current_dir("/")?;
        return Ok(found);
    }
    join_namespaces(&first_process.join("ns")).context("cannot enter the host")?;
    Ok(program.to_owned())
}

fn join_namespaces(directory: &Path) -> Result<()> {
    let open = |name: &str| {
        let path = directory.join(name);
        File::open(&path).with_context(|| format!("cannot open {}", path.display()))
    };
    // Otherwise the PIDs in the host's /proc would not be the ones to kill.
    let shares_pids = open("pid")?.metadata()?.ino() == fs::metadata("/proc/self/ns/pid")?.ino();
    ensure!(shares_pids, "the agent's pod needs hostPID");
    // The mount namespace comes last, since `directory` cannot be reached from it.
    for name in NAMESPACES {
        setns(open(name)?, CloneFlags::empty())
            .with_context(|| format!("cannot join its {name} namespace"))?;
    }
    Ok(())
}
