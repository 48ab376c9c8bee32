//! Who is calling, and the claim that an ordinary container puts on each chip that it lists.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::statvfs::{FsFlags, statvfs};
use npu_hal::ascend::abi;

use super::reply::Reply;
use crate::machine::mount_namespace;
use crate::state::State;

/// The bytes of the claims file that belong to one chip: one for each possible container.
const REGION: i64 = 1 << 40;

pub enum Caller {
    Administrator,
    Container { id: i64, sees_all: bool },
}

/// Whether a process outside the host's mount namespace is privileged, by the kernel driver's own
/// test (`uda_access.c`).
fn privileged() -> bool {
    const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let remapped = fs::metadata("/proc/self/ns/user")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE);
    let read_only_cgroup = statvfs("/sys/fs/cgroup/memory")
        .is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY));
    has_capabilities() && !remapped && !read_only_cgroup
}

fn has_capabilities() -> bool {
    const CAPABILITIES_0_TO_37: u64 = (1 << 38) - 1;
    // A sandbox may withhold this capability even from privileged containers, so it is not
    // required.
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    held.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).is_some_and(|held| {
        (held | CAP_SYS_RESOURCE) & CAPABILITIES_0_TO_37 == CAPABILITIES_0_TO_37
    })
}

fn region(kind: libc::c_int, start: i64, end: i64) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: start,
        l_len: end - start,
        l_pid: 0,
    }
}

impl Caller {
    pub fn identify(state: &State) -> Self {
        let container = |key: &dyn Fn(&mut DefaultHasher), sees_all| {
            let mut hasher = DefaultHasher::new();
            key(&mut hasher);
            // Never a region's first or last byte: a lock of length 0 would mean "to the end".
            Self::Container {
                id: 1 + hasher.finish().cast_signed().rem_euclid(REGION - 2),
                sees_all,
            }
        };
        let namespace = mount_namespace();
        match std::env::var_os("NPU_MOCK_CONTAINER") {
            Some(name) => container(&|hasher| name.hash(hasher), true),
            None if namespace == state.host_namespace || privileged() => Self::Administrator,
            None => container(&|hasher| namespace.hash(hasher), false),
        }
    }

    pub fn sees(&self, node_number: usize) -> bool {
        !matches!(self, Self::Container { sees_all: false, .. })
            || Path::new(&format!("/dev/davinci{node_number}")).exists()
    }

    /// Whether the caller is a container that has the vNPU's device node. In a container, that node
    /// is named `/dev/davinci<number>`, like a chip's.
    pub fn has_vnpu(&self, number: u32) -> bool {
        matches!(self, Self::Container { sees_all: false, .. }) && self.sees(number as usize)
    }

    /// Claims a chip or vNPU until `claims` is closed. A claim is a read lock, because a pod mounts
    /// the driver's directory read-only and read locks need no write access.
    pub fn claim(&self, claims: &File, what: Claim) -> Reply {
        let Self::Container { id, .. } = self else { return Ok(()) };
        let first = what.first_byte();
        let own = first + id;
        fcntl(claims, FcntlArg::F_OFD_SETLK(&region(libc::F_RDLCK, own, own + 1)))
            .map_err(|_| abi::INNER_ERROR)?;
        if is_locked(claims, first, own)? || is_locked(claims, own + 1, first + REGION)? {
            return Err(abi::OCCUPIED);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub enum Claim {
    Chip(u8),
    Vnpu(u32),
}

impl Claim {
    fn first_byte(self) -> i64 {
        match self {
            Self::Chip(physical) => i64::from(physical) * REGION,
            Self::Vnpu(number) => (256 + i64::from(number)) * REGION,
        }
    }
}

pub fn is_claimed(claims: &File, what: Claim) -> Reply<bool> {
    is_locked(claims, what.first_byte(), what.first_byte() + REGION)
}

fn is_locked(claims: &File, start: i64, end: i64) -> Reply<bool> {
    let mut other = region(libc::F_WRLCK, start, end);
    fcntl(claims, FcntlArg::F_OFD_GETLK(&mut other)).map_err(|_| abi::INNER_ERROR)?;
    Ok(libc::c_int::from(other.l_type) != libc::F_UNLCK)
}
