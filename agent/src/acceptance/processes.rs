//! Tells a test's processes from all others.
//!
//! The keeper is a subreaper, so a process that loses its parent becomes the keeper's child. Every
//! process of the test therefore descends from the keeper, whatever its session or group.

use std::fs;

use nix::unistd::Pid;

/// Ends a walk up the tree that a reused PID has turned into a circle.
const MAX_DEPTH: usize = 1024;

fn parent(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process name comes before the other fields and can contain anything, even brackets.
    let stat = String::from_utf8_lossy(&stat);
    let field = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
    field.parse().ok().map(Pid::from_raw)
}

/// `None` if that cannot be told, because the process or one of its ancestors has just ended.
pub fn descends_from(ancestor: Pid, mut pid: Pid) -> Option<bool> {
    for _ in 0..MAX_DEPTH {
        pid = parent(pid)?;
        if pid == ancestor || pid.as_raw() == 0 {
            return Some(pid == ancestor);
        }
    }
    None
}

pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter(|pid| descends_from(ancestor, *pid) == Some(true)).collect()
}
