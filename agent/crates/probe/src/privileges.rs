//! Whether this process can open the driver without claiming the chips.
//!
//! The kernel driver (`uda_access.c`) gives each chip that a process opens to that process's mount
//! namespace, and locks other containers out of it. It exempts the host's mount namespace, and any
//! process that has capabilities 0 to 37, is in the initial user namespace, and does not see
//! `/sys/fs/cgroup/memory` read-only.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};

const CAP_SYS_ADMIN: u32 = 21;
const CAP_AUDIT_READ: u32 = 37;
const MEMORY_CGROUP: &str = "/sys/fs/cgroup/memory";
// Fixed inode numbers, from linux/proc_ns.h.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Privileges {
    /// The effective set, one bit for each.
    capabilities: u64,
    /// This kernel's highest capability. Before Linux 3.16 it is below 37, and the driver then
    /// requires only those that exist.
    last_capability: u32,
    /// Also false if it cannot be determined.
    in_host_mount_namespace: bool,
    in_initial_user_namespace: bool,
    read_only_cgroup: bool,
}

fn namespace(process: &str, kind: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/{kind}")).ok().map(|file| file.ino())
}

/// The driver takes the host's namespace from a kernel thread. Process 2 is one, but only in the
/// initial PID namespace.
fn in_host_mount_namespace() -> bool {
    namespace("self", "pid") == Some(INITIAL_PID_NAMESPACE)
        && namespace("2", "mnt").is_some_and(|host| namespace("self", "mnt") == Some(host))
}

impl Privileges {
    pub fn of_this_process() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status").context("cannot read capabilities")?;
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or("0");
        let last = fs::read_to_string("/proc/sys/kernel/cap_last_cap").unwrap_or_default();
        Ok(Self {
            last_capability: last.trim().parse().unwrap_or(CAP_AUDIT_READ),
            capabilities: u64::from_str_radix(effective.trim(), 16)?,
            in_host_mount_namespace: in_host_mount_namespace(),
            // A kernel without user namespaces has no such file.
            in_initial_user_namespace: namespace("self", "user")
                .is_none_or(|inode| inode == INITIAL_USER_NAMESPACE),
            read_only_cgroup: statvfs(MEMORY_CGROUP)
                .is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY)),
        })
    }

    fn has(&self, capability: u32) -> bool {
        self.capabilities & (1 << capability) != 0
    }

    /// Why the driver is not to be opened, worded to follow "the agent runs". The agent asks for
    /// `CAP_SYS_ADMIN` on the host too, so that only `allow-unprivileged` lets an ordinary user in.
    pub fn shortfall(&self) -> Option<String> {
        if !self.has(CAP_SYS_ADMIN) {
            return Some("without CAP_SYS_ADMIN".to_owned());
        }
        if self.in_host_mount_namespace {
            return None;
        }
        let missing = (0..=CAP_AUDIT_READ.min(self.last_capability))
            .filter(|capability| !self.has(*capability));
        let missing: Vec<_> = missing.map(|capability| capability.to_string()).collect();
        let mut reasons = Vec::new();
        if !missing.is_empty() {
            reasons.push(format!("without the capabilities numbered {}", missing.join(",")));
        }
        if !self.in_initial_user_namespace {
            reasons.push("in a user namespace".to_owned());
        }
        if self.read_only_cgroup {
            reasons.push(format!("where {MEMORY_CGROUP} is read-only"));
        }
        (!reasons.is_empty()).then(|| reasons.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_or_a_fully_privileged_container_may_open_the_driver() {
        let container = || Privileges {
            capabilities: (1 << 38) - 1,
            last_capability: 40,
            in_host_mount_namespace: false,
            in_initial_user_namespace: true,
            read_only_cgroup: false,
        };
        assert_eq!(container().shortfall(), None);
        let old_kernel =
            Privileges { capabilities: (1 << 37) - 1, last_capability: 36, ..container() };
        assert_eq!(old_kernel.shortfall(), None);
        for capability in 0..=37 {
            let capabilities = u64::MAX ^ (1 << capability);
            assert!(Privileges { capabilities, ..container() }.shortfall().is_some());
        }
        for lesser in [
            Privileges { capabilities: 1 << CAP_SYS_ADMIN, ..container() },
            Privileges { in_initial_user_namespace: false, ..container() },
            Privileges { read_only_cgroup: true, ..container() },
        ] {
            assert!(lesser.shortfall().is_some());
            assert_eq!(Privileges { in_host_mount_namespace: true, ..lesser }.shortfall(), None);
        }
    }
}
